"""The model of one rounding, on every number and every midpoint of each format of up to 8 bits.

Each check takes a model, and a `Machine` that names the format and says whether it may flush. It
must hold for the checker's model, and fail for each weakened twin.
"""

import operator
from dataclasses import replace
from functools import cache
from itertools import permutations

import numpy as np
import pytest
from forms import Machine
from gmpy2 import mpfr, mpq
from small_formats import E4M3, E5M2, every_value, midpoints, up_to, with_one_beyond

from truestep import spec
from truestep.bounds import rounding
from truestep.bounds.bounded import bound
from truestep.bounds.compiled import functions  # noqa: F401 (it registers its overrides)
from truestep.bounds.compiled.leaves import raw
from truestep.bounds.compiled.programs import Program, working_at
from truestep.bounds.interval import ZERO, Interval, points
from truestep.bounds.rounding import Rounding, rounding_to
from truestep.bounds.stages import Stages
from truestep.core.formats import BINARY128, FLOAT32, FLOAT64, get_format
from truestep.core.profiles import resolve_profile
from truestep.spec.arithmetic.expression import variable

pytestmark = pytest.mark.usefixtures("upward_rounding")

X87 = get_format("e15m63")
WIDER = (BINARY128, X87, FLOAT64, FLOAT32)


def machines(formats):
    both = [Machine(format, flushes) for format in formats for flushes in (False, True)]
    return pytest.mark.parametrize("fl", both, ids=lambda x: x.format.name + "-ftz" * x.flushes)


def model_of(fl):
    return rounding_to(fl.format, fl.flushes)


def numbers(values):
    return np.array([*map(mpfr, values)], dtype=object)


@cache
def hard_points(format):
    """Numbers and midpoints, and beside them points that each wider format moves onto them."""
    grid = with_one_beyond(format)
    centres = numbers([*grid, *midpoints(grid), 2.0**-140, -(2.0**-1060)])
    nudges = [way * mpfr(2) ** -(each.precision + 1) for each in WIDER for way in (-1, 1)]
    return np.concatenate([centres * (1 + each) for each in (0, *nudges)])


def outcomes(found, chain):
    """Each set of `found`, with what any choice among the roundings of `chain` makes of it."""
    for fl in chain:
        nearest = spec.Rounded(fl.format).number
        lost = mpfr(mpq(fl.format.smallest_normal)) if fl.flushes else ZERO
        found = [
            {*each, *map(nearest, each), *(ZERO for x in each if abs(x) < lost)} for each in found
        ]
    return found


def extremes(found):
    """The least and the greatest of each set. No bound holds the NaN of an overflow."""
    found = [each if all(x == x for x in each) else {np.inf} for each in found]
    return numbers(map(min, found)), numbers(map(max, found))


@cache
def wide_outcomes(format):
    return outcomes([{x} for x in hard_points(format)], [Machine(x, True) for x in WIDER])


@cache
def hard_extremes(fl):
    return extremes(outcomes(wide_outcomes(fl.format), [fl]))


def assert_holds(allowed, least, greatest):
    allowed = allowed.rearranged()
    assert ((allowed.low <= least) & (greatest <= allowed.high))[allowed.is_bounded].all(), (
        "unsound"
    )


def assert_is_tight(allowed, low, high, fl):
    """No more than a roundoff and an underflow past the exact result, and decided in range."""
    format, allowed = fl.format, allowed.rearranged()
    underflow = format.smallest_normal if fl.flushes else format.smallest_subnormal / 2
    size = np.maximum(abs(low), abs(high))
    error = 1.001 * float(format.roundoff) * (size + float(underflow)) + float(underflow)
    assert allowed.is_bounded[size + error <= float(format.largest)].all(), "undecided"
    is_near = (low - error <= allowed.low) & (allowed.high <= high + error)
    keeps_sign = ((low < 0) | (allowed.low >= 0)) & ((high > 0) | (allowed.high <= 0))
    assert (is_near & keeps_sign)[allowed.is_bounded].all(), "too wide"


def is_stored(exact, fl):
    values = set(every_value(fl.format))
    return np.array([each in values for each in exact])


def is_lost(values, fl):
    """Where a stored number may be taken for zero."""
    return fl.flushes & (abs(values) < float(fl.format.smallest_normal))


def with_zero(low, high, where):
    return np.where(where, np.minimum(low, 0), low), np.where(where, np.maximum(high, 0), high)


def spans(values):
    """The ends of each interval from a value to itself, the next, and one far above it."""
    gaps = (0, 1, len(values) // 3)
    return np.concatenate([[values[: len(values) - gap], values[gap:]] for gap in gaps], axis=1)


def check_apply(model, fl):
    exact, (least, greatest) = hard_points(fl.format), hard_extremes(fl)
    allowed = model.apply(Interval(exact, exact))
    assert_holds(allowed, least, greatest)
    assert_is_tight(allowed, *[exact.astype(float)] * 2, fl)


def check_apply_to_intervals(model, fl):
    """Every rounding is monotone, so the ends of an interval have its extreme outcomes."""
    grid = with_one_beyond(fl.format)
    low, high = spans(np.sort([*grid, *midpoints(grid)]))
    for apply in (model.apply, model.apply_to_exact):
        allowed = apply(points(low).hull(points(high)))
        assert_holds(allowed, np.minimum(low, fl(low)), np.maximum(high, fl(high)))
        assert_is_tight(allowed, low, high, fl)


def check_apply_to_exact(model, fl):
    exact, (least, greatest) = hard_points(fl.format), hard_extremes(fl)
    allowed = model.apply_to_exact(Interval(exact, exact))
    assert_holds(allowed, least, greatest)
    stays = is_stored(exact, fl) & (least == greatest)
    assert np.array_equal((allowed.low == allowed.high) & allowed.is_bounded, stays)


def check_has(model, fl):
    exact = hard_points(fl.format)
    assert np.array_equal(model.has(exact), is_stored(exact, fl))


def enclosing_numbers(exact, fl):
    """The numbers of the format at or below, and at or above, each point in its range."""
    values = numbers(every_value(fl.format))
    below, above = np.searchsorted(values, exact, "right") - 1, np.searchsorted(values, exact)
    return values[below], values[above]


def check_above(model, fl):
    exact = hard_points(fl.format)
    exact = exact[abs(exact) <= float(fl.format.largest)]
    assert np.array_equal(model.above(exact), enclosing_numbers(exact, fl)[1])


def check_neighbours(model, fl):
    exact = hard_points(fl.format)
    allowed = model.neighbours(Interval(exact, exact))
    is_bounded = abs(exact) <= float(fl.format.largest)
    assert np.array_equal(allowed.is_bounded, is_bounded)
    below, above = enclosing_numbers(exact[is_bounded], fl)
    expected = with_zero(below, above, is_lost(below, fl) | is_lost(above, fl))
    assert np.array_equal((allowed.low[is_bounded], allowed.high[is_bounded]), expected)


def check_read(model, fl):
    low, high = spans(every_value(fl.format))
    allowed = model.read(points(low).hull(points(high)))
    expected = with_zero(low, high, is_lost(low, fl) | is_lost(high, fl))
    assert np.array_equal((allowed.low, allowed.high), expected)
    assert np.all(allowed.is_bounded)


def check_compiled_grid(model, fl):
    """Machine code has a `has` and an `above` of its own, in doubles or in pairs of them."""
    grid = with_one_beyond(fl.format)
    centres = np.concatenate([grid, midpoints(grid)])
    exact = np.concatenate([centres, *(np.nextafter(centres, x) for x in (-np.inf, np.inf))])
    in_range = abs(exact) <= float(fl.format.largest)
    for precision in (fl.format.precision, FLOAT64.precision):
        with working_at(precision):
            x = points(raw(exact)).low
            roots = [model.has(x), model.above(x), -model.above(x)]
            (has,), (high,), (minus_low,) = Program(roots, brief=True).evaluate()
        assert np.array_equal(has, is_stored(exact, fl))
        expected = enclosing_numbers(exact[in_range], fl)[1]
        assert np.array_equal((-minus_low[in_range], high[in_range]), (expected, expected))


CHECKS = [check_apply, check_apply_to_intervals, check_apply_to_exact]
CHECKS += [check_has, check_above, check_neighbours, check_read, check_compiled_grid]


@machines(up_to(8))
def test_the_model_is_sound_and_tight(fl):
    for check in CHECKS:
        check(model_of(fl), fl)


def scaled(**factors):
    """A twin of a model, with these of its numbers multiplied."""
    return lambda model: replace(model, **{x: getattr(model, x) * factors[x] for x in factors})


class Signless(Rounding):
    def apply(self, value):
        result = super().apply(value)
        return result.hull(value.widened(self.absolute))


TWINS = {
    "no underflow": scaled(absolute=0),
    "less underflow": scaled(absolute=0.25),
    "less roundoff": scaled(relative=0.5),
    "twice the roundoff": scaled(relative=2),
    "no overflow": scaled(largest=2),
    "early overflow": scaled(largest=0.5),
    "finer subnormals": scaled(smallest_normal=0.5),
    "coarser subnormals": scaled(smallest_normal=2),
    "one more bit": lambda model: replace(model, precision=model.precision + 1),
    "no flushing": lambda model: replace(model, flushes=False),
    "signs may change": lambda model: Signless(**vars(model)),
}
REFUTED_BY = {
    check_apply: [
        *("no underflow", "less underflow", "less roundoff", "no overflow"),
        *("twice the roundoff", "early overflow", "signs may change"),
    ],
    check_apply_to_intervals: ["no underflow", "less roundoff", "no overflow"],
    check_apply_to_exact: ["no underflow", "one more bit", "no flushing", "no overflow"],
    check_has: ["one more bit", "finer subnormals", "coarser subnormals", "no overflow"],
    check_above: ["one more bit", "finer subnormals", "coarser subnormals"],
    check_neighbours: ["one more bit", "no flushing", "no overflow"],
    check_compiled_grid: ["one more bit", "finer subnormals", "no overflow"],
    check_read: ["no flushing", "finer subnormals", "coarser subnormals"],
}


@pytest.mark.parametrize(("check", "twin"), [(x, y) for x in CHECKS for y in REFUTED_BY[x]])
def test_a_weakened_model_is_refuted(check, twin):
    fl = Machine(E4M3, flushes=True)
    with pytest.raises(AssertionError):
        check(TWINS[twin](model_of(fl)), fl)


def test_gradual_underflow_needs_its_term_too():
    fl = Machine(E4M3)
    with pytest.raises(AssertionError, match="unsound"):
        check_apply(scaled(absolute=0.75)(model_of(fl)), fl)


def check_double_rounding(model, exact, chain):
    assert_holds(
        model.apply(Interval(exact, exact)), *extremes(outcomes([{x} for x in exact], chain))
    )


def without_double_rounding(model, format):
    """Each of the two terms for it, taken out in turn."""
    yield replace(model, relative=mpfr(mpq(format.roundoff)))
    yield replace(model, absolute=mpfr(mpq(format.smallest_subnormal / 2)))


@machines([get_format("float8_e4m3")])
def test_double_rounding_by_way_of_formats_that_are_barely_wider(fl, monkeypatch):
    """Beside 8 bits float32 is so wide that the terms for it never count. These formats are not."""
    same_range, more_range = get_format("e4m4"), get_format("e5m5")
    monkeypatch.setattr(rounding, "_WIDER", (same_range, more_range))
    model, grid = rounding_to.__wrapped__(fl.format, fl.flushes), with_one_beyond(fl.format)
    exact = numbers(np.linspace(grid[:-1], grid[1:], 16, endpoint=False).flat)
    chain = [Machine(more_range, True), Machine(same_range, fl.flushes), fl]
    check_double_rounding(model, exact, chain)
    for twin in without_double_rounding(model, fl.format):
        with pytest.raises(AssertionError, match="unsound"):
            check_double_rounding(twin, exact, chain)


def test_float64_by_way_of_x87_errs_by_more_than_its_roundoff():
    """1 + 2⁻⁵³ + 2⁻⁶⁴ becomes the tie 1 + 2⁻⁵³, and then 1."""
    exact, chain = numbers([1 + mpq(1, 2**53) + mpq(1, 2**64)]), [Machine(X87), Machine(FLOAT64)]
    model = rounding_to(FLOAT64, False)
    check_double_rounding(model, exact, chain)
    with pytest.raises(AssertionError, match="unsound"):
        check_double_rounding(next(without_double_rounding(model, FLOAT64)), exact, chain)


def check_covers_both(model, *both):
    for fl in both:
        exact = hard_points(fl.format)
        for apply in (model.apply, model.apply_to_exact):
            assert_holds(apply(Interval(exact, exact)), *hard_extremes(fl))
        values = every_value(fl.format)
        assert_holds(model.read(points(values)), *with_zero(values, values, is_lost(values, fl)))


@pytest.mark.parametrize("flushes", [(False, False), (True, False), (False, True)])
def test_or_coarser_covers_both_and_neither_does_alone(flushes):
    one, other = map(Machine, (E4M3, E5M2), flushes)
    both = model_of(one).or_coarser(model_of(other))
    assert both == model_of(other).or_coarser(model_of(one))
    check_covers_both(both, one, other)
    for alone in (one, other):
        with pytest.raises(AssertionError, match="unsound"):
            check_covers_both(model_of(alone), one, other)


def check_conversions(flushes):
    stages = Stages(resolve_profile(f"flush_to_zero={flushes}", FLOAT32))
    for source, target in permutations(up_to(8), 2):
        values = every_value(source)
        results = [values, Machine(target)(values), Machine(target, flushes)(values)]
        allowed = stages.convert(stages.rounding(source).read(points(values)), source, target)
        assert_holds(allowed, np.min(results, 0), np.max(results, 0))
        assert allowed.rearranged().is_bounded[abs(values) <= float(target.largest) / 2].all()


def weaken(monkeypatch, twin):
    """In every walk from here on."""
    honest = Stages.rounding
    monkeypatch.setattr(Stages, "rounding", lambda *given: TWINS[twin](honest(*given)))


@pytest.mark.parametrize("flushes", [False, True])
def test_every_conversion_between_two_formats(flushes, monkeypatch):
    check_conversions(flushes)
    weaken(monkeypatch, "one more bit")
    with pytest.raises(AssertionError, match="unsound"):
        check_conversions(flushes)


OPERATIONS = [operator.add, operator.sub, operator.mul, operator.truediv]


def check_every_pair(operation, fl):
    """Through the checker's walk. Either operand and the result may each be flushed or not.

    A double holds each sum and product. It rounds a quotient, but never onto a number or a midpoint
    of the format, nor across one.
    """
    values, assumed = every_value(fl.format), f"flush_to_zero={fl.flushes}"
    a, b = values[:, None], values[None, :]
    output = operation(variable("a", a.shape), variable("b", b.shape))
    inputs = {"a": points(a), "b": points(b)}
    (allowed,) = bound([output], inputs, resolve_profile(assumed, fl.format))
    exact = [operation(x, y) for x in (a, fl(a)) for y in (b, fl(b))]
    results = [*exact, *(way(x) for x in exact for way in (fl, Machine(fl.format)))]
    if operation is operator.truediv:
        reciprocals = [way(1 / y) for y in (b, fl(b)) for way in (fl, Machine(fl.format))]
        results += [way(a * y) for y in reciprocals for way in (fl, Machine(fl.format))]
    assert_holds(allowed, np.min(results, 0), np.max(results, 0))
    if operation is operator.truediv:
        assert allowed.is_bounded.mean() > 0.5
    else:
        assert_is_tight(allowed, np.min(exact, 0), np.max(exact, 0), fl)


@pytest.mark.sampled(3)
@machines([E4M3, E5M2])
@pytest.mark.parametrize("operation", OPERATIONS)
def test_every_pair_of_operands(operation, fl):
    check_every_pair(operation, fl)


@pytest.mark.parametrize("operation", OPERATIONS)
def test_a_weakened_model_is_refuted_by_some_pair(operation, monkeypatch):
    fl = Machine(get_format("float6_e3m2fn"), flushes=True)
    check_every_pair(operation, fl)
    for twin in ("no underflow", "less roundoff", "no overflow", "no flushing"):
        with monkeypatch.context() as patch, pytest.raises(AssertionError, match="unsound"):
            weaken(patch, twin)
            check_every_pair(operation, fl)
