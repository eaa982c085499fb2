"""The three arithmetics on the same rule, in formats that no array type holds too."""

from fractions import Fraction

import gmpy2
import numpy as np
import pytest
from gmpy2 import mpq
from op_calls import calls

from truestep import Bounded, spec
from truestep.core.formats import get_format
from truestep.core.op_table import OPS
from truestep.core.options import with_epsilon
from truestep.core.profiles import resolve_profile
from truestep.judge.ops import OpCall
from truestep.spec.arithmetic import arrays
from truestep.spec.arithmetic.exact import Exact, ends
from truestep.spec.arithmetic.expression import variable
from truestep.spec.ops import trace
from truestep.spec.optim import RULES
from truestep.spec.optim.option_values import corners


def numbers(format, rng, size=6):
    rounded = spec.Rounded(format)
    return [rounded.number(mpq(int(each), 3 << 20)) for each in rng.integers(-(2**23), 2**23, size)]


@pytest.mark.sampled(3)
@pytest.mark.parametrize("format", ["e6m9", "bfloat16", "float64", "binary128"])
@pytest.mark.parametrize("rule", RULES)
def test_a_rounded_run_stays_within_narrow_bounds(rule, format):
    rng = np.random.default_rng(0)
    # Muon's iteration has a bound only in the format of its storage, and for few passes.
    name, few = ("muon@iteration=storage", {"ns_steps": 0}) if rule == "muon" else (rule, {})
    for options in (each | few for each in corners(RULES[rule])):
        param, state = np.reshape(numbers(format, rng), (2, 3)), None
        for _ in range(2):
            arguments = (name, param, np.reshape(numbers(format, rng), (2, 3)), state)
            allowed, _ = spec.step(*arguments, arithmetic=Bounded(format), **options)
            param, state = spec.step(*arguments, arithmetic=spec.Rounded(format), **options)
            for got, interval in zip(param.flat, allowed.flat, strict=True):
                assert interval.low <= got <= interval.high
            widths = sorted(each.high - each.low for each in allowed.flat)
            # Schedule-Free's weight is a quotient of powers, and each may be 8 ulp off.
            # The steps of LAMB and Adafactor grow with the parameter, and have two norms in them.
            most = 2048 if RULES[rule].running else 512 if rule in ("lamb", "adafactor") else 128
            assert widths[3] < most * mpq(get_format(format).roundoff)


@pytest.mark.sampled(3)
@pytest.mark.parametrize("format", ["e8m23", "binary128"])
@pytest.mark.parametrize("name", OPS)
def test_a_rounded_op_stays_within_narrow_bounds(name, format):
    op, widths = OPS[name], []
    for inputs, attributes, cotangent in list(calls(op, np.random.default_rng(0), 50))[::3]:
        got, allowed = (
            [
                spec.forward(name, inputs, arithmetic=arithmetic, **attributes),
                *spec.vjp(name, inputs, cotangent, arithmetic=arithmetic, **attributes),
            ]
            for arithmetic in (spec.Rounded(format), Bounded(format))
        )
        for values, intervals in zip(got, allowed, strict=True):
            for value, each in zip(np.ravel(values), np.ravel(intervals), strict=True):
                if value is not None and each.high < np.inf:
                    assert each.low <= value <= each.high
                    widths.append((each.high - each.low) / max(1, abs(value)))
    assert sorted(widths)[len(widths) // 2] < 2048 * mpq(get_format(format).roundoff)


def test_an_undecided_element_has_no_finite_bound():
    quotients = spec.forward("divide", ([1, 1], [0, 2]), arithmetic=Bounded("float32"))
    assert (quotients[0].low, quotients[0].high) == (-np.inf, np.inf)
    assert 0.4999 < quotients[1].low < 0.5 < quotients[1].high < 0.5001


@pytest.mark.parametrize("name", ["divide", "var", "softmax", "layer_norm", "cross_entropy"])
def test_skipping_repeats_changes_no_bound(name, monkeypatch):
    op, rng = OPS[name], np.random.default_rng(0)

    def array(shape):
        values = rng.choice((-1.5, -0.0, 0.0, 1e-40, 2.0), shape)
        values[np.arange(values.size).reshape(shape) == 7] = np.nan
        return values.astype(np.float32)

    inputs = [array((2, 150)) for each in op.inputs if not each.optional]
    cotangent = array(op.output_shape([each.shape for each in inputs], {}))

    def expected():
        call = OpCall(op, op.complete(inputs), {}, cotangent)
        found = call.expected(resolve_profile(None, get_format("float32"))).values()
        intervals = [x for each in found for x in (each.true, each.allowed)]
        return [
            (x.is_bounded.tolist(), x.low[x.is_bounded].tolist(), x.high[x.is_bounded].tolist())
            for x in intervals
        ]

    with_repeats_skipped = expected()
    monkeypatch.setattr(arrays, "LEAST_SIZE", 10**9)
    assert with_repeats_skipped == expected()


def choices_in(outputs):
    seen, waiting = set(), list(outputs)
    while waiting:
        node = waiting.pop()
        if node not in seen:
            seen.add(node)
            waiting += node.arguments
    return [each for each in seen if each.primitive == "any_of"]


def assert_forms_are_equal(traced, inputs):
    """Gives the number of elements compared."""
    choices = [
        [each for each in node.arguments if each.primitive != "interpolate"]
        for node in choices_in(traced.values())
    ]
    values, compared = iter(Exact().evaluate([x for each in choices for x in each], inputs)), 0
    for forms in choices:
        first, *others = np.broadcast_arrays(*(next(values) for _ in forms))
        for other in others:
            for a, b in zip(first.flat, other.flat, strict=True):
                if not any(gmpy2.is_nan(ends(each)[0]) for each in (a, b)):
                    assert abs(mpq(ends(a)[0]) - mpq(ends(b)[0])) < mpq(1, 2**140)
                    compared += 1
    return compared


# A form with a slip in it would widen a bound, and nothing else would notice.
def test_the_admitted_forms_of_a_rule_are_equal():
    rng, compared = np.random.default_rng(0), 0
    for rule in RULES.values():
        for options in corners(rule):
            shape = (2, 2) if rule.name in ("muon", "adafactor") else ()
            options = rule.options.resolve(
                options | {"ns_steps": 1} if shape and "ns_steps" in options else options
            )
            options = with_epsilon(options, Fraction(1, 8))
            shapes = {"param": shape, "grad": shape, **dict.fromkeys(rule.buffers, shape)}
            shapes |= rule.buffer_shapes(shape, options)
            inputs = {name: rng.uniform(1, 2, each) for name, each in shapes.items()}
            traced = rule.trace(shape, options, 3, dict.fromkeys(rule.buffers, True))
            compared += assert_forms_are_equal(traced, inputs)
    assert compared > 50


def test_the_admitted_forms_of_an_op_are_equal():
    rng, compared = np.random.default_rng(0), 0
    for op in OPS.values():
        for inputs, attributes, cotangent in calls(op, rng, 64):
            traced = trace(op, inputs, attributes)
            outputs = traced.forward() | traced.vjp(cotangent.shape)
            compared += assert_forms_are_equal(outputs, {**traced.reals, "cotangent": cotangent})
    assert compared > 10_000


def test_a_rule_cannot_branch_on_a_value():
    with pytest.raises(TypeError, match="may branch on an option"):
        bool(variable("x", ()) + 1)
