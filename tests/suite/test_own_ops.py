"""A user's own op, from `define_op` to a verdict."""

import runpy
from fractions import Fraction
from pathlib import Path

import jax
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from reproductions import printed_by

import truestep
from truestep import UsageError, spec, strategies
from truestep.spec import equations as eq
from truestep.spec.equations import define_op

EXAMPLE = Path(__file__).parents[2] / "examples" / "swiglu.py"
SWIGLU, FUSED = map(runpy.run_path(str(EXAMPLE)).get, ("swiglu", "FusedSwiGLU"))


def verdicts(target, op, dtype="float32", **arguments):
    report = truestep.check(target, op=op, dtype=dtype, budget=0, **arguments)
    return [each.verdict for each in report.results]


def steeper(x, factor):
    """The same values, with a gradient that is too large by this factor."""
    return x.detach() + factor * (x - x.detach())


@define_op(x="... k", weight="n k", bias="n")
def pooled(x, weight, bias=None, *, scale=0.125):
    h = x @ weight.T * scale
    return eq.mean(eq.tanh(h if bias is None else h + bias), axis=-1)


@define_op(x="... d", residual="... d", weight="d", outputs=("out", "hidden"))
def add_norm(x, residual, weight, eps=1e-6):
    hidden = x + residual
    return eq.rms_norm(hidden, weight=weight, eps=eps), hidden


def torch_add_norm(x, residual, weight, eps=1e-6):
    hidden = x + residual
    return F.rms_norm(hidden, hidden.shape[-1:], weight, eps), hidden


def test_the_example_passes_forward_and_backward():
    assert verdicts(FUSED, SWIGLU, ["float32", "bfloat16"]) == ["pass"] * 4


def test_a_backward_that_lacks_a_term_fails_on_one_element():
    def lacking(gate, up):
        return gate * torch.sigmoid(gate).detach() * up

    forward, vjp = truestep.check(lacking, op=SWIGLU, dtype="bfloat16", budget=1).results
    assert (forward.verdict, vjp.verdict, vjp.subject) == ("pass", "fail", "swiglu")
    assert vjp.counterexample.problem == "grad_gate[0] is outside its bound"
    assert printed_by(vjp.counterexample.reproduction, lacking=lacking) == [0.73046875]


@pytest.mark.parametrize(("factor", "verdict"), [(1, "pass"), (1.02, "fail")])
def test_two_percent_in_bfloat16_at_a_real_size(factor, verdict):
    random = torch.Generator().manual_seed(0)
    gate, up, cotangent = torch.randn(3, 64, 4096, generator=random).bfloat16()
    inputs, profile = [gate.requires_grad_(), up.requires_grad_()], "compute=float32"
    output = FUSED.apply(steeper(gate, factor), up)
    gradients = torch.autograd.grad(output, inputs, cotangent)
    assert truestep.check_op(SWIGLU, inputs, output, profile=profile).verdict == "pass"
    report = truestep.check_vjp(SWIGLU, inputs, cotangent, gradients, profile=profile)
    assert report.verdict == verdict


def test_the_command_takes_an_op_from_a_file_into_its_workers(cli):
    Path("mine.py").write_text(
        "import numpy as np\n"
        "from truestep.spec.equations import define_op\n"
        "@define_op\n"
        "def square(x): return x * x\n"
        "def kernel(a): return a * a\n"
        "def kernel_vjp(cotangent, a): return cotangent * a\n"
    )
    status, out, _ = cli("check mine.py:kernel --op mine.py:square --dtype float32 --jobs 2")
    assert status == 1 and "1 fail" in out and "1 pass" in out and "grad_x[0]" in out
    status, _, error = cli("check mine.py:kernel --op mine.py:np")
    assert status == 2 and "must be a function, not module" in error
    status, _, error = cli("check numpy --op mine.py:square")
    assert status == 2 and "an op of your own needs a function of your own" in error


def test_a_product_and_a_reduction_pass_in_numpy_with_a_hand_written_vjp():
    def inner(x, weight, bias, scale):
        return np.tanh(x @ weight.T * scale + (0 if bias is None else bias))

    def kernel(x, weight, bias=None, scale=0.125):
        return inner(x, weight, bias, scale).mean(-1)

    def vjp(cotangent, x, weight, bias=None, scale=0.125):
        g = cotangent[..., None] / len(weight) * (1 - inner(x, weight, bias, scale) ** 2)
        rows = range(x.ndim - 1)
        return g @ weight * scale, np.tensordot(g, x, (rows, rows)) * scale, g.sum(tuple(rows))

    kernel.vjp = vjp
    assert verdicts(kernel, pooled) == ["pass", "pass"]


def test_an_attribute_is_varied_and_a_failure_shrinks_along_a_named_axis():
    def fixed_scale(x, weight, bias, scale=0.125):
        return np.tanh(x @ weight.T * 0.125 + bias).mean(-1)

    def short(x, weight, bias, scale):
        return np.tanh(x[..., :16] @ weight[:, :16].T * scale + bias).mean(-1)

    assert verdicts(fixed_scale, pooled) == ["fail"]
    (result,) = truestep.check(short, op=pooled, dtype="float32").results
    assert [tuple(x) for x in result.counterexample.shapes] == [(17,), (1, 17), (1,)]


def test_two_outputs_pass_and_a_lost_cotangent_fails():
    def lost(x, residual, weight, eps=1e-6):
        out, hidden = torch_add_norm(x, residual, weight, eps)
        return out, hidden.detach()

    assert verdicts(torch_add_norm, add_norm) == ["pass", "pass"]
    forward, vjp = truestep.check(lost, op=add_norm, dtype="bfloat16", budget=0).results
    assert (forward.verdict, vjp.verdict) == ("pass", "fail")
    (value,) = printed_by(vjp.counterexample.reproduction, lost=lost)
    assert value < 0.5  # the second cotangent, 1, is missing from it
    with pytest.raises(UsageError, match="the result must be a tuple of out, hidden"):
        verdicts(lambda x, residual, weight: x, add_norm, library="numpy")


def test_a_module_gets_its_sizes_from_the_axes_or_fixes_them():
    @define_op(x="... d", weight="d")
    def one_plus(x, weight):
        return x * (1 + weight)

    class Scale(torch.nn.Module):
        def __init__(self, width):
            super().__init__()
            self.weight = torch.nn.Parameter(torch.zeros(width))

        def forward(self, x):
            return x * (1 + self.weight)

    for target in (Scale, Scale(7)):
        report = truestep.check(target, op=one_plus, dtype="float32", budget=0, without="vjp")
        assert [(x.verdict, x.cases > 40) for x in report.results] == [("pass", True)]


def test_two_outputs_in_jax():
    def both(a, b):
        return [a + b, jax.numpy.multiply(a, b)]

    def ours(a, b):
        return a + b, a * b

    assert verdicts(both, define_op(ours), library="jax") == ["pass", "pass"]


def test_two_outputs_directly_and_in_the_spec():
    inputs = [torch.linspace(-1, 2, n).requires_grad_() for n in (6, 6, 6)]
    outputs = torch_add_norm(*inputs)
    cotangents = tuple(x.detach().flip(0) for x in outputs)
    gradients = torch.autograd.grad(outputs, inputs, cotangents)
    assert truestep.check_op(add_norm, inputs, outputs).verdict == "pass"
    assert truestep.check_op(add_norm, inputs, (outputs[0], outputs[0])).verdict == "fail"
    assert truestep.check_vjp(add_norm, inputs, cotangents, gradients).verdict == "pass"
    assert truestep.check_vjp(add_norm, inputs, cotangents[::-1], gradients).verdict == "fail"
    with pytest.raises(UsageError, match="must be a tuple, for its outputs out, hidden"):
        truestep.check_op(add_norm, inputs, outputs[0])
    out, hidden = spec.forward(add_norm, ([1, 1], [1, -3], [5, 7]), eps=0)
    assert (out.tolist(), hidden.tolist()) == ([5, -7], [2, -2])
    by_x, _, by_weight = spec.vjp(add_norm, ([1, 1], [1, -3], [5, 7]), ([1, 0], [0, 1]), eps=0)
    assert (by_x.tolist(), by_weight.tolist()) == ([Fraction(5, 4), Fraction(9, 4)], [1, 0])


def test_indices_masks_and_constants_have_no_gradient():
    @define_op(x="n c", labels="index < c: n", keep="mask: n", weight="constant: n")
    def picked(x, labels, keep, weight):
        return eq.where(keep, x[np.arange(len(labels)), labels] * weight, 0)

    def kernel(x, labels, keep, weight):
        return x.gather(1, labels[:, None])[:, 0] * weight.detach() * keep

    inputs = [[1, 2], [3, 4]], [1, 0], [True, False], [5, 7]
    assert spec.forward(picked, inputs).tolist() == [10, 0]
    by_x, *others = spec.vjp(picked, inputs, [1, 1])
    assert (by_x.tolist(), others) == ([[0, 5], [0, 0]], [None] * 3)
    with pytest.raises(UsageError, match="labels holds 2, but must be at least 0 and below 2"):
        spec.forward(picked, (inputs[0], [2, 0], *inputs[2:]))

    def selecting(x, labels, keep, weight):
        return torch.where(keep, kernel(x, labels, True, weight), 0)

    assert verdicts(selecting, picked, library="torch") == ["pass", "pass"]


def test_a_stated_vjp_replaces_the_derived_one_and_goes_with_the_op():
    @define_op
    def binarized(x):
        return eq.sign(x)

    @binarized.define_vjp
    def straight_through(cotangent, x):
        return cotangent

    @define_op
    def scaled(x, y):
        return binarized(x) * y + eq.detach(x * y)

    assert [each.tolist() for each in spec.vjp(scaled, ([-3], [5]), [2])] == [[10], [-2]]
    with pytest.raises(UsageError, match=r"its gradient of x has shape \(2, 3\)"):
        binarized.define_vjp(lambda cotangent, x: eq.total(cotangent, -1))
    assert spec.vjp(binarized, ([4],), [7])[0].tolist() == [7]


@pytest.mark.parametrize(
    ("definition", "kernel"),
    [
        (lambda x: x / x.shape[-1], lambda x: x / x.shape[-1]),
        (lambda x: x - eq.greatest(x, 0), lambda x: x - x.max(0)),
        (lambda x: x[::-1], lambda x: x[::-1]),
    ],
)
def test_an_op_that_only_looks_elementwise_is_judged_in_its_own_shape(definition, kernel):
    x = np.random.default_rng(0).standard_normal((5, 8), np.float32)
    assert truestep.check_op(define_op(definition), [x], kernel(x)).verdict == "pass"


def test_the_name_of_a_built_in_op_means_nothing():
    def exp(x):
        return x + x

    x = np.float32([1, -np.inf])
    (result,) = truestep.check_op(define_op(exp), [x], np.float32([2, 0])).results
    assert (result.verdict != "fail", result.undecided) == (True, 1)


@settings(max_examples=5, derandomize=True, deadline=None, database=None)
@given(strategies.calls(add_norm, dtype="float32"))
def test_the_strategies_draw_its_calls(call):
    x, residual, weight = call.inputs
    assert [each.shape for each in (residual, *call.cotangent)] == [x.shape] * 3
    assert weight.shape == x.shape[-1:]


@pytest.mark.parametrize(
    ("described", "definition", "message"),
    [
        ({"y": "n"}, lambda x: x, "unknown argument of <lambda> 'y'"),
        ({"x": "n ..."}, lambda x: x, "has the axis '...'"),
        ({"x": "n k"}, lambda x, w: x, "give the axes of w too"),
        ({"x": "postive: n"}, lambda x: x, "did you mean 'positive'"),
        ({"x": "n", "i": "index < m: n"}, lambda x, i: x, "unknown axis 'm'"),
        ({"x": "n k", "w": "n k"}, lambda x, w: x @ w, "have no matrix product"),
        ({"outputs": ("a", "b")}, lambda x: x, "it gives 1 result"),
        ({"mode": "a"}, lambda x, mode="b": x, "give its test values as a tuple"),
        ({}, lambda x: 1, "it must return an expression"),
        ({}, lambda x: x if x > 0 else -x, "use where"),
        ({}, lambda x, flip=False: x.missing if flip else x, "AttributeError"),
        ({}, lambda x, *, scale=None: x, "scale needs a default or test values"),
        ({}, lambda *x: x, "must take each argument by name"),
        ({}, lambda scale=1.0: scale, "must have a real input"),
    ],
)
def test_a_bad_definition_is_refused_at_once(described, definition, message):
    with pytest.raises(UsageError, match=message):
        define_op(**described)(definition)


def test_a_call_that_does_not_fit_is_refused():
    x = np.ones((2, 3), np.float32)
    with pytest.raises(
        UsageError, match=r'weight has shape \(4, 5\), but must be "n k", with k = 3'
    ):
        truestep.check_op(pooled, (x, np.ones((4, 5), np.float32)), x)
    with pytest.raises(UsageError, match=r"the reference torch_add_norm: .* missing 2 required"):
        truestep.check_op(torch_add_norm, (x,), x)


def test_expected_failures_keep_a_name_that_is_an_alias_of_a_built_in_op(tmp_path):
    @define_op
    def attention(x):
        return 2 * x

    def kernel(x):
        return 3 * x

    given = {"op": attention, "dtype": "float32", "budget": 0, "expected": tmp_path / "known.toml"}
    truestep.check(kernel, **given, update_expected=True)
    assert "attention forward float32" in given["expected"].read_text()
    truestep.check(kernel, **given).assert_passed()


@define_op
def reversed_gradient(x):
    return x


@reversed_gradient.define_vjp
def _(u, x):
    return -u


@pytest.mark.parametrize(
    ("equation", "right", "wrong"),
    [
        (
            lambda x: x / eq.detach(1 + eq.exp(-x)),
            lambda x: x / (1 + (-x).exp()).detach(),
            F.silu,
        ),
        (
            lambda x: x / (1 + eq.detach(eq.exp(-x))),
            lambda x: x / (1 + (-x).exp().detach()),
            F.silu,
        ),
        (
            lambda x: x / eq.sqrt(eq.detach((x * x + 1) / 8)),
            lambda x: x / ((x * x + 1) / 8).detach().sqrt(),
            lambda x: x / ((x * x + 1) / 8).sqrt(),
        ),
        (lambda x: reversed_gradient(x) * 2, lambda x: steeper(x, -1) * 2, lambda x: x * 2),
    ],
    ids=["a sigmoid's divisor", "its exponential", "a root's quotient", "an op that is its input"],
)
def test_a_detach_or_a_stated_vjp_holds_inside_any_form(equation, right, wrong):
    op, x = define_op(equation), torch.linspace(-2, 2, 16, requires_grad=True)
    reports = (truestep.check_call(each, op, (x,)) for each in (right, wrong))
    assert [each.verdict for each in reports] == ["pass", "fail"]
