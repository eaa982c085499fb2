"""`interpolate`, in both of its forms."""

from lemmas.composing import Members
from lemmas.model import any_format, fl, fl_in_parts, inside, near, never_passes, off_by, rounds
from lemmas.prover import Mutant, assume, lemma, use
from lemmas.symbolic import all_of, implies, larger
from truestep.bounds.error_rules import interpolate

SOME = {"u": 1 / 8, "a": 1 / 64, "coefficient_u": 1 / 16, "coefficient_a": 1 / 64}
HALF = {**SOME, "keep": 1 / 2, "weight": 1 / 2}


def lerp(start, end, weight, rounding, is_number):
    """start + weight·(end − start) before its last rounding, and the weight that it has in effect.

    Where `start` is a number of the format, no rounding steps over its negation.
    """
    gap, first = fl_in_parts(end - start, rounding)
    step, second = fl_in_parts(weight * gap, rounding)
    stops = never_passes(gap, end - start, -start) & never_passes(step, weight * gap, -start)
    assume(implies(is_number, stops))
    slip = (1 + first) * (1 + second) - 1
    g, u = rounding.growth(1), rounding.relative
    use(two_slips, first, second, u, g)
    use(slipped, weight, slip, g * g - 1)
    return start + step, weight * (1 + slip)


def two_slips(first, second, u, g):
    given = off_by(first, u) & off_by(second, u) & (g >= 1 + u) & (u < 1)
    both = (1 + first) * (1 + second)
    return implies(given, (both > 0) & off_by(both - 1, g * g - 1))


def slipped(x, slip, most):
    return implies(off_by(slip, most) & (slip > -1), near(x * (1 + slip), x, most, 0))


@lemma(
    Mutant(interpolate, "rounding.growth(2)", "rounding.growth(1)", **HALF, old=-64, new=64),
    Mutant(interpolate, "2 * both.absolute", "0", **HALF, old=1 / 16, new=-1 / 16),
    Mutant(
        interpolate,
        "if old_is_wider:",
        "if False:",
        **SOME,
        keep=0,
        weight=1,
        old=1,
        new=0,
        is_wider=True,
    ),
    Mutant(
        interpolate,
        "first.hull(second)",
        "first",
        **SOME,
        keep=7 / 8,
        weight=1 / 8,
        old=0,
        new=64,
        form="from new",
    ),
    form=("from old", "from new", "from new, small keep"),
    is_wider=(False, True),
)
def interpolation(old, new, keep, weight, u, a, coefficient_u, coefficient_a, form, is_wider):
    rounding, coefficient = any_format(u, a), any_format(coefficient_u, coefficient_a)
    members = Members()
    operands = [members.around(each) for each in (old, new, keep, weight)]
    # Each is a rounding of 1 less the other.
    assume(implies(keep >= 0, weight <= 1), implies(weight >= 0, keep <= 1))
    if form == "from old":
        total, w = lerp(old, new, weight, rounding, not is_wider)
        members.pick(w, None, w)
    elif form == "from new":
        total, kept = lerp(new, old, keep, coefficient, True)
        members.pick(None, kept, 1 - kept)
    else:
        assume(weight >= 1 / 2, weight <= 1, 3 * u <= 1)
        total, kept = lerp(new, old, 1 - weight, rounding, True)
        members.pick(1 - kept, None, 1 - kept)
    y = fl(total, rounding)
    members.pick(total, y)
    result = interpolate(*operands, rounding, coefficient, is_wider)
    assume(result.is_bounded)
    return inside(y, result)


@lemma(Mutant(fl, "assume(rounds(y, x, rounding))", "pass"))
def a_small_keep_is_cast_as_its_weight_is(keep, u, a):
    """So `weight` holds 1 less the keep that the third form uses."""
    rounding = any_format(u, a)
    cast = fl(keep, rounding)
    assume(keep >= 0, keep <= 1 / 2, never_passes(cast, keep, 1 / 2))
    return rounds(1 - cast, 1 - keep, rounding) & (1 - cast >= 1 / 2) & (1 - cast <= 1)


@lemma(Mutant(interpolate, "gap.magnitude() * reach", "gap.magnitude()", **HALF, old=-64, new=64))
def interpolation_stays_in_range(old, new, keep, weight, u, a, coefficient_u, coefficient_a):
    """The difference, and its product with either coefficient, after two roundings."""
    formats, members = (any_format(u, a), any_format(coefficient_u, coefficient_a)), Members()
    operands = [members.around(each) for each in (old, new, keep, weight)]
    members.pick(*[None] * 5)
    assume(interpolate(*operands, *formats).is_bounded)
    size = abs(new - old) * larger(1, larger(abs(keep), abs(weight)))
    return all_of(*(size * each.growth(2) <= each.largest for each in formats))
