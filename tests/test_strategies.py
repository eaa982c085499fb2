"""`truestep.strategies`, in tests that are written as docs/ci.md says."""

import copy
import inspect
import runpy
from pathlib import Path

import hypothesis
import numpy as np
import pytest
from hypothesis import assume, given
from hypothesis import strategies as st

import truestep
from truestep import UsageError, spec, strategies
from truestep.adapters.loading import find_rule
from truestep.core.op_table import OPS
from truestep.spec.optim import RULES

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")
EXAMPLES = Path(__file__).parent.parent / "examples"
ADAMW = runpy.run_path(str(EXAMPLES / "my_adamw.py"))


def run(strategy, test, count=100):
    settings = strategies.settings(max_examples=count, database=None)
    hypothesis.seed(0)(settings(given(strategy)(lambda case: test(case))))()


def drawn(strategy, count):
    found = []
    run(strategy, found.append, count)
    return found


def judged(strategy, check, count=100):
    """Each example that was decided, with its verdict. If one failed, the last is the smallest."""
    seen = []

    def test(case):
        report = check(case)
        assume(report.verdict != "undecided")
        seen.append((case, report.verdict))
        report.assert_passed()

    try:
        run(strategy, test, count)
    except AssertionError:
        assert seen[-1][1] == "fail"
    return seen


def judged_steps(step, rule, count=100, **arguments):
    def check(case):
        old = copy.deepcopy(case)
        new = step(*case[:3], **case.options)
        return truestep.check_step(rule, *old[:3], *new, **case.options)

    only = list(inspect.signature(step).parameters)[3:]
    return judged(strategies.steps(rule, only=only, **arguments), check, count)


def smallest(seen):
    case, verdict = seen[-1]
    assert verdict == "fail"
    return case


def plain_sgd(p, g, state, *, lr):
    p[...] = p.astype(np.float64) - lr * g.astype(np.float64)
    return p, state


def test_a_right_step_passes_on_as_many_decided_examples_as_were_asked_for():
    seen = judged_steps(ADAMW["right"], "adamw", 40, dtype="float32")
    # Here most updates are lost to rounding, which would trip Hypothesis's health check.
    seen += judged_steps(plain_sgd, "sgd", 40, dtype="float16", lr=3e-5)
    assert [verdict for _, verdict in seen] == ["pass"] * 80


def test_a_test_that_decides_nothing_fails():
    with pytest.raises(hypothesis.errors.Unsatisfiable):
        judged_steps(plain_sgd, "sgd", 1, dtype="float16", shape=1, values="ones", lr=1e-9)


def test_a_wrong_rule_shrinks_to_one_element_of_a_first_step():
    case = smallest(judged_steps(ADAMW["wrong"], "adamw", dtype="float32"))
    assert (case.param.size, case.param, case.grad, case.state["step"]) == (1, 1, 1, 0)


def test_a_fault_of_layout_keeps_its_layout_and_says_so():
    def by_memory_order(p, g, state, *, lr):
        return p - lr * g.ravel("K").reshape(p.shape), state

    def test(case):
        new = by_memory_order(*case[:3], **case.options)
        assert truestep.check_step("sgd", *case[:3], *new, **case.options).verdict != "fail"

    with pytest.raises(AssertionError) as raised:
        run(strategies.steps("sgd", dtype="float32", only="lr"), test, 2000)  # it ends at the first
    assert [x for x in raised.value.__notes__ if " is " in x] == ["grad is transposed"]


def test_a_late_fault_keeps_its_late_state():
    def count_in_a_byte(p, g, state, *, lr, lr_decay):
        total = state["sum"] + g * g
        rate = lr / (1 + state["step"] % 256 * lr_decay)
        return p - rate * g / (np.sqrt(total) + 1e-10), {"sum": total}

    case = smallest(judged_steps(count_in_a_byte, "adagrad", dtype="float32"))
    assert (case.param.size, case.state["step"]) == (1, 256)


def softmax(x, shift):
    e = np.exp(x - shift * x.max(-1, keepdims=True))
    return e / e.sum(-1, keepdims=True)


def test_an_unshifted_softmax_is_found_and_a_shifted_one_passes():
    def check(shift):
        return lambda x: truestep.check_op("softmax", x.inputs, softmax(*x.inputs, shift), dim=-1)

    calls = strategies.calls("softmax", dtype="float32", rank=2, dim=-1)
    assert {verdict for _, verdict in judged(calls, check(1), 20)} == {"pass"}
    assert smallest(judged(calls, check(0))).inputs[0].size <= 8


def test_a_vjp_that_loses_repeated_indices_is_found():
    def check(scatter):
        def check(call):
            index, weight = call.inputs
            scatter(gradient := np.zeros_like(weight), index, call.cotangent)
            return truestep.check_vjp("embedding", call.inputs, call.cotangent, (None, gradient))

        return check

    calls = strategies.calls("embedding", dtype="float32", only=())
    assert {verdict for _, verdict in judged(calls, check(np.add.at), 20)} == {"pass"}
    index, weight = smallest(judged(calls, check(np.ndarray.__setitem__))).inputs
    assert (index.size, weight.size) == (2, 1)


@pytest.mark.parametrize("op", OPS)
def test_every_call_is_one_that_its_op_takes(op):
    for call in drawn(strategies.calls(op), 4):
        shapes = [None if each is None else each.shape for each in call.inputs]
        assert OPS[op].output_shape(shapes, call.attributes) == call.cotangent.shape
        assert set(call.attributes) == {k for k, x in OPS[op].attributes.items() if not x.is_extra}


def test_attributes_are_fixed_restricted_or_left_out():
    calls = strategies.calls("sum", rank=3, only=(), dim=st.sampled_from((0, -1)))
    found = {(x.inputs[0].ndim, *x.attributes.items()) for x in drawn(calls, 15)}
    assert found == {(3, ("dim", 0)), (3, ("dim", -1))}


@pytest.mark.parametrize("rule", [*RULES, "adam@keras", f"{EXAMPLES / 'lion.py'}:lion"])
def test_every_state_is_one_that_its_rule_takes(rule):
    @st.composite
    def parts(draw):
        param = draw(strategies.tensors(shape=(2, 1), values="normal"))
        options = draw(strategies.options(rule))
        return param, options, draw(strategies.states(rule, options, param))

    chosen, found = find_rule(rule), drawn(parts(), 12)
    for param, options, state in found:
        arrays = {name: x for name, x in state.items() if isinstance(x, np.ndarray)}
        shapes = dict.fromkeys(arrays, param.shape) | {"col_var": (1, 1)}
        assert all((x.shape, x.dtype) == (shapes[name], param.dtype) for name, x in arrays.items())
        steps_taken, buffers = chosen.split_state(
            state, chosen.options.resolve(options), param.shape
        )
        assert set(chosen.running_numbers(state)) <= set(state)
        assert not steps_taken or list(buffers) == list(chosen.buffer_shapes(param.shape, options))
    assert {state["step"] > 0 for *_, state in found} == {False, True}


def test_a_state_is_one_that_a_run_could_reach():
    options, param = {"centered": True}, np.zeros(7)
    states = strategies.states("rmsprop", options, param, steps_taken=5, values="normal")
    for state in drawn(states, 10):
        assert state["step"] == 5 and not state["momentum_buffer"].any()
        assert np.all(state["square_avg"] >= state["grad_avg"] ** 2)


def test_options_are_fixed_restricted_or_left_out_and_never_conflict():
    rates = st.sampled_from((1, "1/4"))
    options = strategies.options("sgd", only=["momentum", "dampening"], lr=rates, nesterov=True)
    found = drawn(options, 30)
    assert {tuple(each) for each in found} == {("lr", "momentum", "dampening", "nesterov")}
    assert {each["lr"] for each in found} == {1.0, 0.25}
    assert all(each["nesterov"] and each["momentum"] and not each["dampening"] for each in found)
    for each in found:
        spec.step("sgd", [1], [1], None, **each)


def test_tensors_vary_in_all_that_is_not_fixed():
    found = drawn(strategies.tensors(), 100)
    assert {each.dtype.name for each in found} == {"float64", "float32", "float16", "bfloat16"}
    assert {each.ndim for each in found} == {0, 1, 2, 3, 4}
    assert {each.flags.c_contiguous for each in found} == {False, True}
    assert all(x.size and np.isfinite(x).all() and min(x.strides, default=0) >= 0 for x in found)
    fixed = strategies.tensors(dtype="fp8", shape=(2, 3), values="integers", layout="reversed")
    for each in drawn(fixed, 5):
        assert (each.dtype.name, each.strides) == ("float8_e4m3fn", (-3, -1))
        assert set(abs(each.astype(float)).flat) <= {1, 2}


def test_the_settings_start_from_the_profile_and_take_changes():
    settings = strategies.settings(deadline=5)
    assert settings.max_examples == hypothesis.settings().max_examples
    assert settings.deadline and hypothesis.Phase.explain not in settings.phases


@pytest.mark.parametrize(
    ("call", "message"),
    [
        ("tensors(dtype='float23')", "did you mean 'float32'"),
        ("tensors(dtype='binary128')", "no array dtype stores binary128"),
        ("tensors(dtype=['fp32', 'bf16'])", "one dtype, or a strategy"),
        ("tensors(shape=(2, -1))", "a shape must be"),
        ("tensors(shape=(2**20, 2**20))", "past the limit"),
        ("tensors(values='normals')", "did you mean 'normal'"),
        ("tensors(layout='stride')", "did you mean 'strided'"),
        ("options('adamv')", "did you mean 'adam"),
        ("options('lbfgs')", "no elementwise rule"),
        ("options('adam', weight_decy=0)", "did you mean 'weight_decay'"),
        ("options('adam', only=['beta'])", "did you mean 'betas'"),
        ("options('adam', lr=-1)", "lr must be at least 0"),
        ("options('sgd', only='lr', nesterov=True)", "nesterov needs"),
        ("states('adam', None, [1.0])", "param must be an array"),
        ("states('adam', {}, np.arange(3))", "floating-point"),
        ("states('adam', st.just({}), np.ones(3))", "options must be a dict"),
        ("steps('adam', steps_taken=-1)", "at least 0"),
        ("steps('adam', dtyp='float32')", "unknown adam option 'dtyp'"),
        ("calls('rulu')", "did you mean 'relu'"),
        ("calls('softmax', dims=1)", "did you mean 'dim'"),
        ("calls('softmax', dim='x')", "dim must be an integer"),
        ("calls('conv2d', rank=2)", "conv2d has no case with rank 2"),
        ("calls('relu', rank=-1)", "from 0 to 8"),
    ],
)
def test_a_bad_argument_is_refused_before_anything_is_drawn(call, message):
    with pytest.raises(UsageError, match=message):
        eval(f"strategies.{call}")


def test_a_bad_value_from_a_strategy_is_refused_when_it_is_drawn():
    with pytest.raises(UsageError, match="lr must be at least 0"):
        drawn(strategies.options("adam", lr=st.just(-1)), 1)
