"""The compiled arithmetic never contradicts the exact one, and leaves little to it.

Results are placed on the numbers just inside each end of the exact bound, and just outside.
TRUESTEP_SEEDS=20 runs every case of every op, in all four formats, on twenty seeds.
"""

import itertools
from dataclasses import replace

import numpy as np
import pytest
from extent import IS_QUICK, SEEDS, in_formats

from truestep.adapters.inputs.values import draw, stored
from truestep.bounds.compiled.accepting import fast_accept
from truestep.bounds.compiled.boxes import bounded_box
from truestep.bounds.compiled.leaves import raw
from truestep.bounds.compiled.narrowing import Narrowing
from truestep.bounds.compiled.outcomes import Outcomes, outcome_nodes
from truestep.bounds.compiled.programs import Named, Program, working_at
from truestep.bounds.expected import expect
from truestep.bounds.interval import upward
from truestep.bounds.rounding import rounding_to
from truestep.core.formats import FLOAT32, get_format
from truestep.core.op_table import OPS
from truestep.core.profiles import resolve_profile
from truestep.judge.arrays import floats
from truestep.judge.ops import OpCall
from truestep.judge.rounded_stores import NEW_PARAM
from truestep.judge.steps import Oracle, StepQuery
from truestep.spec.arithmetic.expression import lift
from truestep.spec.optim import RULES, get_rule
from truestep.spec.optim.compensation import compensated
from truestep.spec.optim.option_values import corners, zeroed
from truestep.suite.inputs.op_cases import op_cases
from truestep.suite.inputs.op_values import op_values

KINDS = ("normal", "small", "zeros", "spread", "whole_range")
# The engines meet the other rules as they meet ops. test_whole_tensor_steps.py has those.
ELEMENTWISE = [each for each in RULES if each not in ("lamb", "adafactor", "muon")]
DIALECTS = ["adam@keras", "adamw@optax", "rmsprop@optax", "sgd@keras"]
PROFILES = ["default", "strict", "loose", "compute=bfloat16", "flush_to_zero=false"]


def around_the_ends(expected, format):
    """Results in `format`: at each end, the last number inside, and the two on each side of it."""
    above, allowed = rounding_to(format, False).above, expected.allowed
    largest = np.float64(format.largest)
    with upward():
        ends = above(allowed.low), -above(-allowed.high), expected.true.low
    for end in (np.nan_to_num(np.asarray(x).astype(float)).clip(-largest, largest) for x in ends):
        nearest = end.astype(format.dtype)
        yield nearest
        for direction in (np.inf, -np.inf):
            with np.errstate(all="ignore"):
                beside = np.nextafter(nearest, np.array(direction, format.dtype))
            yield beside
    yield np.full(allowed.low.shape, np.nan, format.dtype)


def compare(exact, compiled, got, before):
    """Asserts that they agree, and gives where the compiled one left the verdict open."""
    allowed, true, wide = exact.allowed, exact.true, floats(got)
    with upward():
        inside = np.asarray((allowed.low <= wide) & (wide <= allowed.high), bool)
        changing = np.asarray((before < true.low) | (before > true.high), bool)
        excluded = np.asarray((before < allowed.low) | (before > allowed.high), bool)
    implied = {
        "passed": allowed.is_bounded & inside,
        "failed": allowed.is_bounded & ~inside,
        "undecided": ~allowed.is_bounded,
        "telling": allowed.is_bounded & changing & excluded,
        "misses_truth": False,
    }
    for name, holds in implied.items():
        assert not np.any(getattr(compiled, name) & ~np.asarray(holds)), name
    return ~(compiled.passed | compiled.failed | compiled.undecided)


def step_inputs(rule, options, format, state_format, rng):
    """Each kind of value on its own, and then all kinds mixed."""
    inputs = {}
    for name in ("param", "grad", *rule.buffers_in_use(options)):
        own = state_format if name in rule.buffers else format
        values = np.concatenate([draw(kind, rng, 12, own) for kind in KINDS])
        values = np.concatenate([values, rng.permutation(values)])
        is_square = name in rule.squares
        inputs[name] = stored(np.abs(values) if is_square else values, own)
        inputs[name][rng.integers(60, 120, 2)] = rng.choice([np.nan, np.inf, -1.0], 2)
    return inputs


def check_step(rule, options, assumed, state_format, rng):
    """The share of the first elements, which are ordinary, that was left open and was screened."""
    oracle, format, options = Oracle(assumed), assumed.storage, rule.options.resolve(options)
    running = {name: lift(0.5) for name in rule.running}
    query = StepQuery(rule, options, int(rng.choice([1, 7, 5000])), previous=running)
    inputs = step_inputs(rule, options, format, state_format, rng)
    if assumed.rounding == "kahan":
        inputs[NEW_PARAM] = inputs["param"]
    exact = oracle.expect(query, {name: floats(x) for name, x in inputs.items()})
    left_open, screened = [], []
    with working_at(format.precision):
        leaves = {name: raw(Named(name, x.dtype)) for name, x in inputs.items()}
        compiled, traced = oracle.expect(query, leaves), oracle.trace(query, leaves)[1]
        squares = rule.squares
        for name, expected in exact.items():
            own = inputs[name].dtype
            result = raw(Named("got", own))
            whole = Program(outcome_nodes(compiled[name], result, leaves[name]), brief=True)
            quick = fast_accept(traced, leaves, {name: result}, assumed, squares)
            for at, got in enumerate(around_the_ends(expected, get_format(own))):
                vectors = {**inputs, "got": got}
                found = Outcomes(*whole.run(vectors, got.size))
                left_open.append(compare(expected, found, got, floats(inputs[name]))[:12])
                if assumed.rounding == "nearest":
                    (passed,) = quick.run(vectors, got.size)
                    compare(expected, found._replace(passed=passed), got, floats(inputs[name]))
                    screened += [(passed | ~found.passed)[:12]] * (at == 6)  # beside the truth
    return np.mean(left_open), np.mean(screened or [1])


@pytest.mark.sampled(9)
@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize(("name", "format"), in_formats([*ELEMENTWISE, *DIALECTS]), ids=str)
def test_steps(name, format, seed):
    rule, rng = get_rule(name), np.random.default_rng([seed, *name.encode(), format.precision])
    others = [*corners(rule), *(zeroed(rule) if not rule.modes else ())]
    usual = resolve_profile(None, format)
    left_open, screened = check_step(rule, rule.options.defaults, usual, format, rng)
    assert left_open < 0.01 and screened > 0.8
    for at in rng.choice(len(others), 2):
        profile = rng.choice(PROFILES)
        check_step(rule, others[at], resolve_profile(profile, format), format, rng)


@pytest.mark.sampled(4)
@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("format", ["float16", "bfloat16", "float8_e5m2"])
@pytest.mark.parametrize("rounding", ["nearest", "kahan", "stochastic"])
def test_wide_state_and_other_roundings(rounding, format, seed):
    rule, rng = get_rule("adamw"), np.random.default_rng(seed)
    rule = compensated(rule) if rounding == "kahan" else rule
    assumed = resolve_profile(f"rounding={rounding}", get_format(format))
    assert check_step(rule, {"lr": 0.01, "eps": 0.001}, assumed, FLOAT32, rng)[0] < 0.02


@pytest.mark.sampled(3)
@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("name", ["adamw", "adam@keras", "sgd", "rmsprop", "adagrad"])
@pytest.mark.parametrize(("state", "scale"), [("float16", 1), ("float32", 1), ("float16", 16)])
def test_what_is_accepted_in_a_box_passes(name, state, scale, seed):
    """Beside ordinary values, at the box's corners and just beyond them."""
    rule, rng, half = get_rule(name), np.random.default_rng(seed), get_format("float16")
    oracle = Oracle(assumed := resolve_profile(None, half))
    query = StepQuery(rule, options := rule.options.resolve({"lr": 0.01}), 2)
    inputs = {}
    for key in ("param", "grad", *rule.buffers_in_use(options)):
        values = rng.standard_normal(100) * scale
        values = values**2 / 300 if key in rule.squares else values
        inputs[key] = values.astype(state if key in rule.buffers else "float16")
    with working_at(half.precision):
        leaves = {key: raw(Named(key, x.dtype)) for key, x in inputs.items()}
        traced = oracle.trace(query, leaves)[1]
        box = bounded_box(traced, inputs, assumed, rule.squares)
        assert box or scale > 1
        for key, low, high in box or ():
            edges = rng.choice([low, high, low, high, 0, low / 2, 8 * high], 100)
            inputs[key] = np.append(inputs[key], edges.clip(-6e4, 6e4).astype(inputs[key].dtype))
        exact = oracle.expect(query, {key: floats(x) for key, x in inputs.items()})
        for key, expected in exact.items() if box else ():
            own = inputs[key].dtype
            result = {key: raw(Named("got", own))}
            quick = fast_accept(traced, leaves, result, assumed, rule.squares, box)
            allowed = expected.allowed
            for at, got in enumerate(around_the_ends(expected, get_format(own))):
                (passed,) = quick.run({**inputs, "got": got}, got.size)
                inside = np.asarray(
                    (allowed.low <= floats(got)) & (floats(got) <= allowed.high), bool
                )
                assert not np.any(passed & ~(inside & allowed.is_bounded))
                assert at != 6 or scale > 1 or passed[:100].mean() > 0.7  # beside the truth


def op_calls(op, format, seed):
    """CI takes a few cases of each op, and other ones in each format."""
    rng = np.random.default_rng([seed, format.precision])
    for is_vjp in (False, True):
        cases = [x for x in op_cases(op, is_vjp) if 0 < op.work(x.shapes, x.attributes) <= 600]
        for at in rng.permutation(len(cases))[: 2 if IS_QUICK else None]:
            inputs, cotangent = op_values(op, replace(cases[at], seed=seed), format)
            yield OpCall(op, inputs, cases[at].attributes, cotangent if is_vjp else None)


@pytest.mark.sampled(3)
@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize(("op", "format"), in_formats(OPS), ids=str)
def test_ops(op, format, seed):
    check_op(op, resolve_profile(None, format), seed)


@pytest.mark.sampled(3)
@pytest.mark.parametrize("op", ["linear", "scaled_dot_product_attention"])
@pytest.mark.parametrize(
    ("format", "profile"),
    [("float16", "cuda,compute=float32,partial_sums=float16"), ("float32", "cuda,compute=tf32")],
)
def test_products_on_a_gpu(op, format, profile):
    check_op(op, resolve_profile(profile, get_format(format)), 0)


def check_op(op, assumed, seed):
    format, judged = assumed.storage, 0
    for call in op_calls(OPS[op], format, seed):
        with working_at(format.precision):
            leaves = {name: raw(each) for name, each in call.reals.items()}
            compiled = expect(call.outputs, leaves, assumed)
            for name, expected in call.expected(assumed).items():
                nodes = outcome_nodes(compiled[name], raw(Named("got", format.dtype)), 0)
                program = Program(nodes, brief=True)
                for got in around_the_ends(expected, format):
                    found = Outcomes(*(x for (x,) in program.evaluate({"got": np.asarray(got)})))
                    judged += np.count_nonzero(~compare(expected, found, got, 0.0))
    assert judged


@pytest.mark.parametrize("op", OPS)
def test_an_element_has_the_same_bound_in_the_narrowed_op(op):
    assumed, rng = resolve_profile(None, get_format("bfloat16")), np.random.default_rng(0)
    calls = list(op_calls(OPS[op], assumed.storage, 1))
    for call in calls[:: max(len(calls) // 4, 1)]:
        for name, whole in call.expected(assumed).items():
            every = list(np.ndindex(whole.allowed.low.shape))
            for index in itertools.islice(map(every.__getitem__, rng.permutation(len(every))), 2):
                small = Narrowing(set(call.outputs.values()), call.reals, 10**6)
                small.to_element(call.outputs[name], index)
                values = {key: floats(each) for key, each in small.inputs.items()}
                part, allowed = expect(small.outputs, values, assumed)[""].allowed, whole.allowed
                assert part.is_bounded.item() == allowed.is_bounded[index]
                ends = (allowed.low[index], allowed.high[index])
                assert not allowed.is_bounded[index] or (part.low.item(), part.high.item()) == ends
