"""What the lemmas speak of: membership, and the model of a rounding."""

from lemmas.prover import assume, use
from lemmas.run import current
from lemmas.symbolic import all_of, fresh, implies, real, value_of
from truestep.bounds.interval import Interval
from truestep.bounds.rounding import Rounding


def within(x, low, high):
    return (real(x) >= low) & (real(x) <= high)


def off_by(x, most):
    return within(x, -most, most)


def inside(x, interval):
    """What an interval claims of a number."""
    return implies(interval.is_bounded, within(x, interval.low, interval.high))


def around(x):
    """Any interval that holds x, or that claims nothing. A twin's pinned number is a point."""
    if current().purpose == "find" and value_of(x) is not None:
        return Interval(x, x)
    interval = Interval(fresh(), fresh(), fresh() > 0)
    assume(inside(x, interval))
    return interval


def keeps_sign(y, x):
    return implies(real(x) >= 0, y >= 0) & implies(real(x) <= 0, y <= 0)


def near(y, x, relative, absolute):
    """y = x·(1+δ) + e for some |δ| ≤ relative and |e| ≤ absolute, and y has the sign of x."""
    return off_by(y - x, relative * abs(real(x)) + absolute) & keeps_sign(y, x)


def any_format(u, a):
    """Roundoff u and underflow a, with any range."""
    rounding = Rounding(u, a, fresh(), fresh(), 24, False)
    assume(u >= 0, u < 1, a >= 0, rounding.smallest_normal > 0, rounding.smallest_normal <= 1)
    use(growth_of_one, u, rounding.growth(1))
    return rounding


def growth_of_one(u, g):
    return implies((u >= 0) & (u < 1) & (g * (1 - u) == 1), g >= 1 + u)


def rounds(y, x, rounding):
    """y is x after one rounding, or x itself."""
    return near(y, x, rounding.relative, rounding.absolute)


def fl(x, rounding):
    y = fresh()
    assume(rounds(y, x, rounding))
    return y


def fl_in_parts(x, rounding):
    """fl(x) and its δ."""
    slip, underflow = fresh(), fresh()
    y = x * (1 + slip) + underflow
    assume(keeps_sign(y, x))
    assume(off_by(slip, rounding.relative), off_by(underflow, rounding.absolute))
    return y, slip


def never_passes(y, x, *numbers):
    """Rounding x to y steps over no number of the format."""
    return all_of(*(keeps_sign(y - each, x - each) for each in numbers))


def underflows_only_below(y, x, relative, normal):
    """A normal result has no underflow, and a smaller one is rounded to no more than normal."""
    return implies(abs(x) >= normal, near(y, x, relative, 0)) & implies(
        abs(x) <= normal, abs(y) <= normal
    )
