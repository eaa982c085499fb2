"""Building a graph: the ops, the operators, and each way to get it wrong."""

import inspect
from fractions import Fraction

import numpy as np
import pytest
from graph_support import mlp, normal, refused

import truestep
from truestep import TensorType, nn, ops, rationals, trace
from truestep.core.op_table import OPS


def exactly(function, *inputs):
    graph = trace(function, *inputs)
    return rationals(graph.forward(graph.init("exact"), *inputs).output)


def test_every_op_of_the_table_is_offered_with_its_signature():
    assert dir(ops) == sorted(OPS)
    for name, op in OPS.items():
        assert inspect.signature(getattr(ops, name)) == op.signature
    assert ops.cat is ops.concatenate
    with pytest.raises(AttributeError, match="did you mean 'softmax'"):
        ops.sofmax  # noqa: B018


def test_operators_take_numbers_on_either_side_as_exact_constants():
    def function(x):
        return x + "1/10", 1 - x, Fraction(1, 3) * x, 2 / x, x**2, 2**x, -x, abs(+x), x - 0.1

    expected = ("-29/10", 4, -1, "-2/3", 9, "1/8", 3, 3, -3 - Fraction(0.1))
    assert exactly(function, -3) == tuple(map(Fraction, expected))


def test_a_constant_array_is_copied_when_it_is_traced():
    matrix = np.array([[1.0, 2.0], [3.0, 4.0]])
    graph = trace(lambda x: (matrix @ x, x @ matrix, ops.where([True, False], x, 0)), (2,))
    matrix[:] = 0
    output = graph.forward(graph.init("float32"), [1, 10]).output
    assert rationals(output) == ([21, 43], [31, 42], [1, 0])


def test_the_two_zeros_are_different_constants():
    graph = trace(lambda x: (x / 0.0, x / -0.0), ())
    assert graph.forward(graph.init("float64"), 1).output == (np.inf, -np.inf)


KEYS = [1, -1, (0, 2), np.s_[:, 1:], np.s_[..., ::2], np.s_[None, 1, ..., None], np.s_[5:], ...]


@pytest.mark.parametrize("key", KEYS, ids=str)
def test_indexing_is_numpys_for_reals_and_for_indices(key):
    x, counts = normal(2, 3, 4), np.arange(24).reshape(2, 3, 4)
    graph = trace(lambda x, counts: (x[key], counts[key], x.T, counts.T), x, counts)
    run = graph.vjp(graph.init("float64"), x, counts, (x[key], None, None, None))
    for ours, theirs in zip(run.output, (x[key], counts[key], x.T, counts.T), strict=True):
        np.testing.assert_array_equal(ours, theirs, strict=True)
    expected = np.zeros_like(x)
    expected[key] = x[key]
    np.testing.assert_array_equal(run.input_grads[0], expected)


def test_values_unpack_and_indices_concatenate():
    def function(x, at):
        first, second = x
        return (first * second).gather(0, ops.concatenate([at, [0]]))

    assert exactly(function, [[1, 2], [3, 4]], np.array([1])) == [8, 3]


def test_a_function_is_called_once_whatever_is_run():
    calls, model = [], nn.Sequential(nn.Linear(2, 2), nn.Dropout())
    graph = trace(lambda x: calls.append(x) or model(x).sum(), (2,))
    for format in ("exact", "float32"):
        for training in (True, False):
            graph.vjp(graph.init(format), [1, 2], training=training, seed=0)
    assert len(calls) == 1


def test_a_shape_error_names_the_node_and_both_shapes():
    message = "node %2 (matmul) of %0 'a', %1 'b': the shapes (2, 3) and (4, 5) do not multiply"
    refused(message, trace, lambda a, b: a @ b, (2, 3), (4, 5))
    model = nn.Sequential(nn.Linear(3, 4), nn.Sequential(nn.Linear(5, 2)))
    refused("(linear in layer '1.0')", trace, model, (7, 3))
    refused("shape (7, 4) does not fit a weight of shape (2, 5)", trace, model, (7, 3))


def test_declared_formats_must_agree_with_each_other_and_with_the_state():
    single, half = TensorType(2, format="fp32"), TensorType(2, format="bf16")
    message = "node %3 (add) of %2, %1 'b': the declared formats float32 and bfloat16 differ"
    refused(message, trace, lambda a, b: -a + b, single, half)
    refused("float32 and bfloat16 differ", trace, lambda a, b: (a, b), single, half)
    graph = trace(lambda a: 2 * a, single)
    assert graph.output_types == (single,)
    refused("declared in float32, and cannot run in float64", graph.init, "float64")
    refused("cannot run in float16", graph.forward, trace(abs, ()).init("float16"), [1, 2])
    assert rationals(graph.forward(graph.init("exact"), ["1/3", 1]).output)[0] == Fraction(2, 3)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: x if x else -x, "cannot decide an `if`"),
        (lambda x: x if x == 0 else -x, "cannot be compared"),
        (lambda x: x if x != 0 else -x, "cannot be compared"),
        (lambda x: 0 < x, "cannot be compared"),  # noqa: SIM300
        (lambda x: float(x), "cannot become a number"),
        (lambda x: np.asarray(x), "cannot become a number or an array"),
        (lambda x: x + [x, x], "cannot become a number or an array"),  # noqa: RUF005
        (lambda x: x + "many", "other must be a finite number, not 'many'"),
        (lambda x: x + None, "add takes 2 input(s)"),
        (lambda x: x * 1j, "must be a finite number"),
        (lambda x: x * [[1], [2, 3]], "not a number or a rectangular array"),
        (lambda x: x[2], "index 2 is out of range"),
        (lambda x: x[0, 0, 0], "too many indices"),
        (lambda x: x[[0, 1]], "not by list"),
        (lambda x: x[::-1], "step must be at least 1"),
        (lambda x: x.sum(axis=0), "unknown sum attribute 'axis'"),
        (lambda x: x.sum(2), "node %1 (sum) of %0 'x': dim 2 is out of range"),
        (lambda x: ops.where(x, x, x), "condition must be a mask, but is real"),
        (lambda x: ops.cross_entropy(x, x[0]), "target must be an index, but is real"),
        (lambda x: ops.cross_entropy(x, [0.5, 1]), "target must hold integers"),
        (lambda x: x.named(""), "a name must be text"),
        (lambda x: None, "must return a value or a tuple"),
        (lambda x: {"loss": x}, "must return a value or a tuple"),
        (lambda x, y: x, "cannot take 1 input(s)"),
        (lambda x: nn.by_mode(x, x[0]), "the types real[2, 2] and real[2] differ"),
        (lambda x: x * nn.Parameter(2), "needs a name="),
        (lambda x: nn.Linear(2, 2)(nn.Linear(2, 2)(x)), "two parameters are named 'weight'"),
        (lambda x: trace(lambda y: x + y, ()), "two traces cannot mix"),
        (nn.Module(), "needs a forward method"),
        (nn.ReLU, "only a function or a module can be traced"),
    ],
)
def test_a_mistake_in_a_function_is_named(function, message):
    refused(message, trace, function, (2, 2))


def test_values_and_layers_do_nothing_outside_a_trace():
    leaked = []
    trace(lambda x: leaked.append(x) or x, ())
    refused("works only inside a function", lambda: leaked[0] + 1)
    refused("two traces cannot mix", trace, lambda y: leaked[0], ())
    refused("works only inside a function", mlp(), normal(1, 3))
    refused("works only inside a function", ops.relu, [1])


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: nn.Linear(0, 2), "in_features must be at least 1"),
        (lambda: nn.Conv2d(3, 4, 3, groups=2), "in_channels, 3, is no multiple of groups"),
        (lambda: nn.Embedding(3, 4, padding_idx=3), "padding_idx 3 is no row"),
        (lambda: nn.Dropout(1.5), "p must be from 0 to 1"),
        (lambda: nn.MaxPool2d(), "kernel_size"),
        (lambda: nn.GELU("fast"), "approximate must be"),
        (lambda: nn.SelfAttention(6, 4), "no multiple of num_heads"),
        (lambda: nn.Sequential(nn.ReLU), "takes layers such as ReLU()"),
        (lambda: TensorType((2, -1)), "negative size"),
        (lambda: TensorType(2, "float32"), "kind must be"),
        (lambda: TensorType(2, "index", "float32"), "only a real has a format"),
    ],
)
def test_a_bad_declaration_is_refused_at_once(make, message):
    refused(message, make)


class Tied(nn.Module):
    def __init__(self):
        self.first = nn.Linear(1, 1, bias=False)
        self.more = {"again": self.first, "unused": [nn.Parameter(2, [1, "1/3"])]}

    def forward(self, x):
        return self.more["again"](self.first(x))


def test_entries_are_named_by_their_first_path_whatever_is_called_first():
    model, scale = Tied(), nn.Parameter((), 5, name="scale")
    graph = trace(lambda x: (model.first.weight + model.first(x) + scale * model(x)).sum(), (1,))
    state = graph.init("exact").replace({"first.weight": 3})
    assert list(state) == ["first.weight", "more.unused.0", "scale"]
    assert rationals(state["more.unused.0"]) == [1, Fraction(1, 3)]
    # w + wx + sw²x, at w = 3, x = 2 and s = 5
    grads = {"first.weight": [[63]], "more.unused.0": [0, 0], "scale": 18}
    assert rationals(graph.grad(state, [2]).grads) == grads
    assert rationals(truestep.trace(model.forward, (1,)).forward(state, [2]).output) == [18]
