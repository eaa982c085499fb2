"""The bounds of the library functions, on every 8-bit operand and on intervals of them.

The bounds come from MPFR, through the checker's walk. The truth comes from mpmath, which works its
functions out in integers. With float32 storage the profile's ulps set a bound's width, and with
8-bit storage the last rounding does.
"""

import math
from dataclasses import dataclass
from functools import cache, partial

import mpmath
import numpy as np
import pytest
from forms import Machine
from small_formats import E4M3, E5M2, every_value

import truestep
from truestep import spec
from truestep.bounds import error_rules
from truestep.bounds.bounded import bound
from truestep.bounds.interval import points
from truestep.core.formats import FLOAT32, get_format
from truestep.core.profiles import resolve_profile
from truestep.spec.arithmetic import primitives
from truestep.spec.arithmetic.enclosure import Enclosure, Outward
from truestep.spec.arithmetic.exact import ends
from truestep.spec.arithmetic.expression import apply, variable

pytestmark = pytest.mark.usefixtures("upward_rounding")

DOUBLE, FINE = mpmath.mp.clone(), mpmath.mp.clone()
DOUBLE.prec, FINE.prec = 64, 256


@dataclass(frozen=True)
class Function:
    traced: object
    truth: object  # of an mpmath context, and then the operands
    setting: str  # of the profile, for its ulps
    has_other_forms: bool = False  # which round more often, and so widen the bound


def library(name, setting):
    return Function(partial(apply, name), lambda mp, *x: getattr(mp, name)(*x), setting)


UNARY = {
    **{name: library(name, name) for name in ("sqrt", "exp", "log", "tanh", "erf", "cos")},
    "sin": library("sin", "cos"),
    "log1p": library("log1p", "log"),
    "erfc": library("erfc", "erf"),
    "rsqrt": Function(primitives.rsqrt, lambda mp, x: 1 / mp.sqrt(x), "power", True),
    "square": Function(lambda x: x**2, lambda mp, x: mp.mpf(x) ** 2, "power", True),
    "cube": Function(lambda x: x**3, lambda mp, x: mp.mpf(x) ** 3, "power", True),
}
POWER = library("power", "power")


def true_value(function, mp, *operands):
    """None where there is no real one."""
    try:
        value = function.truth(mp, *operands)
    except ZeroDivisionError:
        return None
    return value if isinstance(value, mp.mpf) and mp.isfinite(value) else None


def as_double(value):
    """Far outside float32's range only the sign matters."""
    if value is None:
        return math.nan
    return float(DOUBLE.sign(value)) * min(max(abs(float(value)), 2.0**-900), 2.0**900)


@cache
def table(function, operands):
    """The true values as doubles, with an axis for each operand."""
    values = every_value(operands).tolist()
    if function is not POWER:
        return np.array([as_double(true_value(function, DOUBLE, x)) for x in values])
    powers = {x: [true_value(POWER, DOUBLE, x, y) for y in values] for x in values if x >= 0}
    positive = np.array([[*map(as_double, powers[abs(x)])] for x in values])
    base, exponent = np.meshgrid(values, values, indexing="ij")
    signs = np.select([base >= 0, exponent % 2 == 0, exponent % 2 == 1], [1, 1, -1], math.nan)
    return signs * positive


def ulp(values, format):
    exponent = np.where(values, np.frexp(values)[1] - 1, format.min_exponent)
    return np.ldexp(1.0, np.maximum(exponent, format.min_exponent) - format.fraction_bits)


def conforming(true, ulps, assumed):
    """The least and the greatest of the truth and of all that conforms, stored or not.

    That is each float32 number within `ulps` that has the true sign, and with a flush zero too. The
    margins cover the rounding of `true` to a double.
    """
    step, storage = ulp(true, FLOAT32), assumed.storage
    nearest = np.ceil(abs(true) / step - ulps - 2**-28) * step
    furthest = np.floor(abs(true) / step + ulps + 2**-28) * step
    sizes = [np.maximum(nearest, 0), furthest, abs(true) * (1 - 2**-52), abs(true) * (1 + 2**-52)]
    sizes += [Machine(storage, x)(y) for x in (False, assumed.flushes(storage)) for y in sizes]
    results = np.where(true, np.sign(true) * sizes, 0)
    return results.min(axis=0), results.max(axis=0)


def furthest_admitted(true, ulps, assumed):
    """Nothing beyond these may be inside: twice the ulps and one, and one ulp of narrow storage."""
    step, storage = ulp(true, FLOAT32), assumed.storage
    if assumed.flushes(FLOAT32):
        step = step + 2 * float(FLOAT32.smallest_normal)
    error = (2 * ulps + 1) * step
    if storage != FLOAT32:
        underflow = storage.smallest_subnormal / 2
        underflow = float(storage.smallest_normal if assumed.flushes(storage) else underflow)
        error = error + 1.001 * float(storage.roundoff) * (abs(true) + underflow) + underflow
    return true - error, true + error


def spans(operands, gaps, assumed):
    """The positions of the ends of each interval, as they are given and as they may be read."""
    values = every_value(operands)
    first = np.concatenate([np.arange(len(values) - gap) for gap in gaps])
    last = np.concatenate([np.arange(gap, len(values)) for gap in gaps])
    is_small = abs(values) < float(assumed.storage.smallest_normal)
    is_lost = assumed.flushes(assumed.storage) & (is_small[first] | is_small[last])
    zero = len(values) // 2
    read = np.where(is_lost, [np.minimum(first, zero), np.maximum(last, zero)], [first, last])
    return points(values[first]).hull(points(values[last])) if any(gaps) else points(values), read


def over(combine, values, positions):
    """`values` combined over each span of positions, along each axis in turn."""
    for axis, (first, last) in enumerate(positions):
        padded = np.concatenate([values, values], axis)  # `reduceat` stops before an end
        cuts = np.stack([first, last + 1], axis=1).ravel()
        values = combine.reduceat(padded, cuts, axis).take(np.arange(0, len(cuts), 2), axis)
    return values


def limits(limit, function, operands, positions):
    """A lower and an upper `limit` over all that the function takes in each interval."""
    low, high = limit(table(function, operands))
    low, high = over(np.minimum, low, positions), over(np.maximum, high, positions)
    first, last = every_value(operands)[positions[-1]]
    if function in (UNARY["cos"], UNARY["sin"]):  # its turns are π apart
        offset = 0.5 * (function is UNARY["sin"])
        for half_turns, turn in ((offset, 1.0), (offset + 1, -1.0)):
            start, end = ((x / math.pi - half_turns) / 2 for x in (first, last))
            has_turn, (least, most) = np.ceil(start) <= end, limit(np.array([turn]))
            low = np.where(has_turn, np.minimum(low, least), low)
            high = np.where(has_turn, np.maximum(high, most), high)
    if function is POWER:  # between two exponents there are some that are no integers
        is_negative = every_value(operands)[positions[0][0]] < 0
        low, high = np.where(is_negative[:, None] & (first < last), math.nan, [[low], [high]])[:, 0]
    return low, high


def check(function, operands, storage, profile=None, gaps=(0,), checker_profile=None):
    assumed = resolve_profile(profile, storage)
    ulps, (given, read) = float(assumed.ulps[function.setting]), spans(operands, gaps, assumed)
    inputs = {"x": given}
    if function is POWER:
        inputs = {"x": given.rearranged(lambda array: array[:, None]), "y": given}
    output = function.traced(*(variable(name, x.low.shape) for name, x in inputs.items()))
    (allowed,) = bound([output], inputs, resolve_profile(checker_profile or profile, storage))

    def ends_of(limit):
        at_points = partial(limit, ulps=ulps, assumed=assumed)
        return limits(at_points, function, operands, [read] * len(inputs))

    least, greatest = ends_of(conforming)
    assert ((allowed.low <= least) & (greatest <= allowed.high))[allowed.is_bounded].all(), (
        "unsound"
    )
    low, high = ends_of(furthest_admitted)
    is_in_range = np.maximum(-low, high) * (1 + function.has_other_forms) <= float(storage.largest)
    assert allowed.is_bounded[is_in_range].all(), "undecided"
    if not function.has_other_forms or (storage == FLOAT32 and ulps >= 8):
        assert ((low <= allowed.low) & (allowed.high <= high))[allowed.is_bounded].all(), "too wide"


def test_every_function_has_a_reference():
    assert set(primitives.FUNCTIONS) <= set(UNARY)


CORRECTLY_ROUNDED = ",".join(f"{name}=0.5" for name in resolve_profile(None, FLOAT32).ulps)
eight_bits = pytest.mark.parametrize("operands", [E4M3, E5M2], ids=str)


@eight_bits
@pytest.mark.parametrize("name", UNARY)
def test_every_operand(name, operands):
    for storage in (operands, FLOAT32):
        for profile in ("flush_to_zero=false", "flush_to_zero=true", "cuda", CORRECTLY_ROUNDED):
            check(UNARY[name], operands, storage, profile)


@eight_bits
@pytest.mark.parametrize("name", UNARY)
def test_intervals_of_operands(name, operands):
    check(UNARY[name], operands, FLOAT32, gaps=(1, 2, 5, 13, 34, 89, 200))


@pytest.mark.parametrize(("operands", "storage"), [(E4M3, FLOAT32), (E5M2, E5M2)], ids=str)
def test_every_base_and_exponent(operands, storage):
    check(POWER, operands, storage)


def test_intervals_of_bases_and_exponents():
    check(POWER, get_format("float6_e3m2fn"), FLOAT32, gaps=(0, 7, 40))


@pytest.mark.parametrize("name", [*UNARY, "power"])
def test_a_bound_for_other_ulps_is_refuted(name):
    function = UNARY.get(name, POWER)
    operands = get_format("float6_e3m2fn") if function is POWER else E4M3
    honest = partial(check, function, operands, FLOAT32, f"{function.setting}=8")
    honest()
    for ulps, words in ((4, "unsound"), (16, "too wide")):
        with pytest.raises(AssertionError, match=words):
            honest(checker_profile=f"{function.setting}={ulps}")


def test_a_bound_with_no_underflow_is_refuted(monkeypatch):
    def relative_only(exact, ulps, rounding):
        return exact.perturbed(2 * ulps * rounding.relative, 0 * ulps).undecided_unless(
            exact.high < 2**100
        )

    monkeypatch.setattr(error_rules, "function_result", relative_only)
    for name in ("exp", "erfc"):
        with pytest.raises(AssertionError, match="unsound"):
            check(UNARY[name], E4M3, FLOAT32, "flush_to_zero=false")


def test_a_cosine_that_is_taken_only_at_the_ends_is_refuted(monkeypatch):
    honest = Outward.cos

    def at_the_ends(outward, value):
        one, other = (honest(outward, Enclosure(x, x)) for x in (value.low, value.high))
        return Enclosure(min(one.low, other.low), max(one.high, other.high))

    monkeypatch.setattr(Outward, "cos", at_the_ends)
    with pytest.raises(AssertionError, match="unsound"):
        check(UNARY["cos"], E4M3, FLOAT32, gaps=(1,))


def exactly(number):
    """An MPFR number or a rational whose denominator is a power of two, as mpmath's."""
    if hasattr(number, "as_mantissa_exp"):
        return FINE.ldexp(*map(int, number.as_mantissa_exp()))
    return FINE.mpf(int(number.numerator)) / int(number.denominator)


def check_encloses(enclosure, true):
    low, high = map(exactly, ends(enclosure))
    assert low <= true <= high, "unsound"
    assert high - low <= abs(true) * 2**-188 + FINE.ldexp(1, -(2**29)), "too wide"


def evaluated(function, operands, arithmetic):
    values = every_value(operands)
    return arithmetic.evaluate([function.traced(variable("x", values.shape))], {"x": values})[0]


@eight_bits
@pytest.mark.parametrize("name", ["sqrt", *primitives.FUNCTIONS])
def test_the_specs_own_values_are_true_and_correctly_rounded(name, operands):
    function = UNARY[name]
    for x, got in zip(
        every_value(operands), evaluated(function, operands, spec.Exact()), strict=True
    ):
        if (true := true_value(function, FINE, float(x))) is None:
            assert not got.is_defined
        else:
            check_encloses(got, true)
    expected = Machine(operands)(table(function, operands))
    for arithmetic in (spec.Rounded(operands), spec.Nearest(operands)):
        got = evaluated(function, operands, arithmetic).astype(float)
        assert np.array_equal(got[np.isfinite(expected)], expected[np.isfinite(expected)])
        assert not np.isfinite(got[~np.isfinite(expected)]).any()


def test_pi_is_enclosed_and_neither_end_alone_is_pi():
    enclosure = spec.Exact().evaluate([primitives.PI], {})[0].item()
    check_encloses(enclosure, +FINE.pi)
    for end in ends(enclosure):
        with pytest.raises(AssertionError, match="unsound"):
            check_encloses(end, +FINE.pi)
    allowed = truestep.Bounded(FLOAT32).evaluate([primitives.PI], {})[0].item()
    below, nearest, above = (float(np.float32(math.pi)) + k * 2**-22 for k in (-2, 0, 1))
    assert below < allowed.low <= math.pi < nearest <= allowed.high < above
