"""Running a graph: modes, masks, cotangents, buffers and threads."""

import sys
from concurrent.futures import ThreadPoolExecutor
from fractions import Fraction
from itertools import combinations, starmap

import numpy as np
import pytest
import torch
from graph_support import cnn, mlp, normal, refused

import truestep
from truestep import TensorType, nn, ops, rationals, trace
from truestep.backends import get_backend

X, Y = normal(5, 3), np.array([0, 1, 1, 0, 1])
MODEL = mlp()
LOSS = trace(lambda x, y: ops.cross_entropy(MODEL(x), y), X, Y)


def arrays_of(run):
    kept = [each for node in run.nodes for each in (node.value, node.grad)]
    given = [run.output, *run.grads.values(), *run.input_grads, *run.state.statistics.values()]
    return [each for each in (*given, *kept) if each is not None]


@pytest.mark.parametrize("format", ["float32", "bfloat16", "fp8"])
def test_results_outlive_later_runs_and_share_no_memory(format):
    x = normal(2, 2, 6, 6).astype(np.float32)
    graph = trace(cnn(), x)
    state = graph.init(format)
    before, given = state.copy(), x.copy()
    first = arrays_of(graph.vjp(state, x, normal(2, 2), training=True, keep=True))
    saved = [each.copy() for each in first]
    graph.vjp(state, x + 1, normal(2, 2, seed=1), training=True, keep=True)
    assert all(map(np.array_equal, first, saved))
    assert not any(starmap(np.shares_memory, combinations([*first, x, *state.values()], 2)))
    assert state == before and np.array_equal(x, given)


def test_reuse_lends_only_the_gradients():
    state = LOSS.init("float32")
    plain, lent = LOSS.grad(state, X, Y), LOSS.grad(state, X, Y, reuse=True)
    assert rationals(plain.grads) == rationals(lent.grads)
    LOSS.grad(state, X + 1, Y, reuse=True)
    assert lent.output == plain.output


def test_only_the_gradients_that_are_asked_for_are_computed(monkeypatch):
    backend, asked = get_backend("exact"), []
    kernel = backend.kernel
    monkeypatch.setattr(backend, "kernel", lambda *x: asked.append(list(x[3])) or kernel(*x))
    model = mlp()
    graph = trace(lambda x: model(x).sum(), X)
    state = graph.init("exact").freeze("0", "2.bias")
    for _ in range(2):
        graph.grad(state, X)
    assert asked == [[False] * 3, [False], [False, True, False], [True]]


def test_threads_share_a_graph():
    state, inputs = LOSS.init("float64"), [normal(5, 3, seed=seed) for seed in range(200)]

    def gradient(x):
        return LOSS.grad(state, x, Y, reuse=True).grads["0.weight"].tolist()

    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-6)
    try:
        with ThreadPoolExecutor(4) as pool:
            assert list(pool.map(gradient, inputs)) == list(map(gradient, inputs))
    finally:
        sys.setswitchinterval(interval)


def test_a_dropout_mask_follows_the_seed_in_every_format_and_in_the_vjp():
    ones = np.ones(400)
    graph = trace(nn.Dropout("3/4"), ones)
    outputs = []
    for format in ("exact", "float32", "fp8", "binary128"):
        run = graph.vjp(graph.init(format), ones, ones, training=True, seed=5)
        assert rationals(run.output) == rationals(run.input_grads[0])
        outputs.append(rationals(run.output))
    assert outputs == [outputs[0]] * 4 and set(outputs[0]) == {0, 4}
    assert 70 < outputs[0].count(4) < 130
    state, generator = graph.init("float32"), np.random.default_rng(5)
    first, second = (graph.forward(state, ones, training=True, seed=generator) for _ in range(2))
    assert rationals(first.output) == outputs[0] != rationals(second.output)
    assert np.array_equal(graph.forward(state, ones, training=False).output, ones)
    refused("say training=True or False", graph.forward, state, ones)
    refused("it needs seed=", graph.forward, state, ones, training=True)


def test_statistics_are_returned_and_a_layer_used_twice_updates_twice():
    norm = nn.BatchNorm(1, momentum="1/2")
    graph = trace(lambda a, b: norm(a) + norm(b), (2, 1), (2, 1))
    state, batches = graph.init("exact"), ([[0], [4]], [[5], [7]])
    new = graph.forward(state, *batches, training=True).state
    # The means are 2 and 6, and the unbiased variances 8 and 2.
    assert rationals(new.statistics) == {"running_mean": [3.5], "running_var": [3.25]}
    assert rationals(state.statistics) == {"running_mean": [0], "running_var": [1]}
    assert new["weight"] is state["weight"]
    assert graph.forward(state, *batches, training=False).state is state


def test_a_batch_of_one_can_be_evaluated_but_not_trained():
    graph = trace(nn.BatchNorm(1, eps=3), (1, 1))
    state = graph.init("exact")
    assert rationals(graph.forward(state, [[8]], training=False).output) == [[4]]
    refused("needs two values in a channel", graph.forward, state, [[8]], training=True)


def test_cotangents_of_several_outputs_add_up():
    def function(x, unused):
        square = x * x
        return square, square, x, x.detach() * x, 7

    graph = trace(function, (), (2,))
    state = graph.init("exact")
    run = graph.vjp(state, 3, [0, 0], cotangent=(1, 10, 1000, "1/2", 5))
    assert rationals(run.output) == (9, 9, 3, 9, 7)
    assert rationals(run.input_grads) == (Fraction(2135, 2), [0, 0])
    assert rationals(graph.vjp(state, 3, [0, 0]).input_grads) == (6, [0, 0])
    refused("a tuple of 5", graph.vjp, state, 3, [0, 0], 1)


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        ((X,), "('x', 'y')"),
        ((X[:4], Y), "the input 'x' has shape (4, 3), but must have shape (5, 3)"),
        ((X, Y / 2), "the input 'y' must hold integers"),
        ((X, Y + 1), "node %9 (cross_entropy): target holds 2"),
        (([["a"] * 3] * 5, Y), "the input 'x'"),
        (([[None] * 3] * 5, Y), "the input 'x'"),
        ((X * 1j, Y), "the input 'x'"),
        (([[1], [2, 3]], Y), "not a number or a rectangular array"),
        ((torch.ones(5, 3, requires_grad=True), Y), "'x' does not convert to NumPy"),
    ],
)
@pytest.mark.parametrize("format", ["float32", "exact"])
def test_a_bad_input_is_named(inputs, message, format):
    refused(message, LOSS.grad, LOSS.init(format), *inputs)


def test_a_gradient_needs_a_scalar_or_a_cotangent():
    graph = trace(MODEL, X)
    state = graph.init("float32")
    refused("needs a real scalar, but the output is real[5, 2]", graph.grad, state, X)
    refused("vjp needs a cotangent", graph.vjp, state, X)
    refused("the cotangent has shape (5, 3), but must have shape (5, 2)", graph.vjp, state, X, X)
    refused("training must be true or false", graph.forward, state, X, training="yes")
    graph = trace(lambda at: at, TensorType((), "index"))
    refused("real output", graph.vjp, graph.init("exact"), 1, 1)


def test_grad_takes_its_format_from_the_arguments():
    cube = truestep.grad(lambda x: (x**3).sum())
    assert rationals(cube("1/3")) == Fraction(1, 3)
    assert rationals(cube(np.array([1, 2]))) == [3, 12]
    assert cube(0.5).dtype == np.float64
    assert cube(np.float16([1, 2, 3])).dtype == np.float16
    assert truestep.grad(lambda x: x * x, format="bf16")(3).dtype.name == "bfloat16"
    a = 1 + Fraction(1, 2**100)
    quad = trace(nn.Linear(1, 1), (1,)).init("binary128", fill=a)["bias"]
    square = truestep.grad(lambda x: x @ x)(quad)
    assert square.dtype == quad.dtype and rationals(square) == [2 * a]
    product = truestep.value_and_grad(lambda a, b: a * b, (1, 0))
    assert rationals(product(2, 5)) == (10, (2, 5))
    refused("choose one with format=", product, np.float32(1), np.float64(1))
    refused("do not fit 1 argument(s)", product, 1)
    refused("inside a trace", truestep.grad(cube), 1)


def test_a_gradient_follows_what_its_function_closes_over():
    data, w = np.array([1.0, 2.0]), np.zeros(2)
    slope = truestep.grad(lambda w: (w * data).sum())
    assert slope(w).tolist() == [1, 2]
    data = np.array([10.0, 20.0])
    assert slope(w).tolist() == [10, 20]
    data[0] = 5
    assert slope(w).tolist() == [5, 20]
    options = {"power": 2, "is_negated": False}
    both = truestep.value_and_grad(
        lambda x: (-x if options["is_negated"] else x) ** options["power"]
    )
    assert rationals(both(2)) == (4, 4)
    options.update(power=3, is_negated=True)
    assert rationals(both(2)) == (-8, -12)


def test_value_and_grad_takes_a_state_and_any_shape():
    state = LOSS.init("float32")

    def loss(x, y):
        return ops.cross_entropy(MODEL(x), y)

    both, run = truestep.value_and_grad(loss, (0, 1)), LOSS.vjp(state, X, Y)
    for _ in range(2):
        assert rationals(both(state, X, Y)) == rationals(
            (run.output, (run.grads, run.input_grads[0]))
        )
        assert both(state, X[:2], Y[:2])[1][1].shape == (2, 3)
    refused("its first argument must be a State", truestep.grad(loss), X, Y)
    refused("the state is in float32", truestep.grad(loss, format="fp16"), state, X, Y)
    norm = nn.BatchNorm(3)
    summed, state = truestep.grad(lambda x: norm(x).sum()), trace(norm, X).init("float32")
    refused("statistics would be lost", summed, state, X, training=True)
    assert rationals(summed(state, X, training=False)["bias"]) == [5] * 3
