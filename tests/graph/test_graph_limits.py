"""Long chains, and runs that would pass the work limit. Nothing here is timed."""

import gc
import sys
import weakref
from fractions import Fraction

import numpy as np
import pytest
from graph_support import mlp, normal

from truestep import WorkLimitError, nn, ops, rationals, sgd_step, trace
from truestep.spec.arithmetic.exact import Exact

ADVICE = "; use binary128 or float64"


def chain(nodes):
    def function(x):
        for _ in range(nodes // 2):
            x = -(x + 1)
        return x

    return trace(function, ())


def run_and_print(graph, format):
    run = graph.vjp(graph.init(format), 3, keep=["x"])
    return run, str(graph), run.tree()


@pytest.mark.parametrize("nodes", [3000, pytest.param(100_000, marks=pytest.mark.full)])
@pytest.mark.parametrize("format", ["exact", "float32"])
def test_a_chain_past_the_recursion_limit_is_differentiated_printed_and_freed(format, nodes):
    graph = chain(nodes)
    run, listing, tree = run_and_print(graph, format)
    assert rationals((run.output, *run.input_grads)) == (3, 1)
    assert listing.endswith(f"return %{nodes + 1}")
    assert tree.endswith("%1: constant") and len(tree) < 200 * nodes
    program = weakref.ref(graph._program)
    del graph, run
    gc.collect()
    assert program() is None


@pytest.mark.parametrize("format", ["exact", "float32"])
def test_each_further_node_takes_the_same_number_of_python_lines(format):
    def lines_run(nodes):
        count, before = 0, sys.gettrace()

        def counter(*_):
            nonlocal count
            count += 1
            return counter

        sys.settrace(counter)
        try:
            run_and_print(chain(nodes), format)
        finally:
            sys.settrace(before)
        return count

    _, small, middle, large = map(lines_run, (48, 48, 96, 480))
    assert large - middle == pytest.approx(8 * (middle - small), rel=0.01)


@pytest.mark.parametrize("format", ["exact", "e16m200"])
def test_a_large_run_is_refused_before_any_arithmetic(format, monkeypatch):
    graph = trace(lambda x: (x @ x).sum(), (200, 200))
    state, wide = graph.init(format), trace(nn.Linear(3000, 3000), (3000,))
    monkeypatch.setattr(Exact, "evaluate", None)
    with pytest.raises(WorkLimitError, match=f"terms of work, past the limit of 4,194,304{ADVICE}"):
        graph.forward(state, np.ones((200, 200)))
    with pytest.raises(WorkLimitError, match=ADVICE):
        wide.init(format)


@pytest.mark.parametrize("square", [lambda x: x * x, lambda x: x**2, lambda x: x.mse_loss(0)])
def test_repeated_squaring_is_exact_until_it_is_refused(square):
    def squared(times):
        graph = trace(nn.Sequential(*[square] * times), ())
        return rationals(graph.forward(graph.init("exact"), "4/3").output)

    assert squared(14) == Fraction(4, 3) ** 2**14
    with pytest.raises(WorkLimitError, match=rf"bits in \w+, past the limit of 65,536{ADVICE}"):
        squared(100)


def test_a_power_is_refused_by_the_length_of_its_result():
    graph = trace(lambda a, b: a**b, (), ())
    state = graph.init("exact")
    assert rationals(graph.vjp(state, -1, 10**9 + 1).output) == -1
    for exponent in (10**9, -(10**6000)):
        with pytest.raises(WorkLimitError, match="bits in power"):
            graph.forward(state, 3, exponent)


def test_many_long_rationals_count_as_work_and_the_next_run_starts_afresh():
    graph = trace(lambda x: x @ x, (40, 40))
    state = graph.init("exact")
    with pytest.raises(WorkLimitError, match="in matmul, which take it past the limit"):
        graph.forward(state, np.full((40, 40), 3**10_000))
    assert graph.forward(state, np.ones((40, 40))).output[0, 0] == 40


def test_exact_training_stays_rational_until_it_is_refused_and_goes_on_in_binary128():
    model, x, y = mlp(), normal(4, 3), normal(4, 2, seed=1)
    graph = trace(lambda x: ops.mse_loss(model(x), y), x)
    state, losses = graph.init("exact"), []
    with pytest.raises(WorkLimitError, match=ADVICE):
        for _ in range(20):
            run = graph.grad(state, x)
            losses.append(rationals(run.output))
            state = sgd_step(state, run.grads, "1/10")
    assert len(losses) > 2 and all(type(each) is Fraction for each in losses)
    assert rationals(graph.grad(state.to("binary128"), x).output) < losses[0]


def test_exact_training_on_enclosures_is_refused_before_they_say_nothing():
    weight = nn.Parameter((), 1, name="w")
    graph = trace(lambda: (4 * weight).tanh() ** 2 + 7 * weight**2)
    state, steps = graph.init("exact"), 0
    with pytest.raises(WorkLimitError, match=f"leaves 'w' in an enclosure .* wide.*{ADVICE}"):
        while (steps := steps + 1) < 1000:
            state = sgd_step(state, graph.grad(state).grads, "1/25")
    assert steps > 20 and state["w"].item().high - state["w"].item().low <= 2**-53
