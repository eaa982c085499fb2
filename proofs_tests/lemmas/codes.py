"""Rounding to a grid as a part of what is true: the codes of the ends enclose every code."""

from lemmas.model import around, inside, off_by
from lemmas.prover import Mutant, assume, lemma, replace
from lemmas.symbolic import fresh, implies, larger, real, smaller
from truestep.bounds import error_rules
from truestep.bounds.error_rules import _on_grid, quantized
from truestep.bounds.rounding import INTEGERS, Rounding

DIRECTIONS = ("nearest", "down", "up", "zero")


def is_preferred(y, other, x, direction):
    """y is x rounded so, and not `other`, which is another number of the grid."""
    down = (y <= x) & implies(other <= x, other <= y)
    up = (y >= x) & implies(other >= x, other >= y)
    nearest = abs(y - x) <= abs(other - x)
    zero = implies(x >= 0, down) & implies(x <= 0, up)
    return {"nearest": nearest, "down": down, "up": up, "zero": zero}[direction]


def grid_with(y, x, largest, direction):
    """Any grid that is symmetric about 0 and ends at `largest`, on which x rounds to y."""
    x = larger(smaller(x, largest), -largest)
    grid, y_is_even, found = Rounding(0, 0, largest, 1, 2, False), fresh() > 0, []
    assume(largest > 0, off_by(y, largest), is_preferred(y, real(0), x, direction))

    def above(self, each):
        number = fresh()
        if self.precision == grid.precision:
            found.append(number)
            assume(number >= each, *(implies(z >= each, z >= number) for z in (y, -y, real(0))))
            assume(*(is_preferred(y, z, x, direction) for z in (number, -number)))
            return number
        # The grid of one bit less has every other number, and a tie goes to one of those.
        down, up = -found[-2], found[-1]
        is_even = number == up
        assume(number >= up, implies(y == up, is_even | ~y_is_even))
        assume(implies((y == down) & (down < up), ~is_even | ~y_is_even))
        assume(implies((down < up) & (2 * x == down + up), y_is_even))
        return number

    replace(Rounding, "above", above)
    return grid


@lemma(
    Mutant(quantized, "low if value.is_point else", "low if value else"),
    Mutant(_on_grid, "(x >= middle) & is_even", "x >= middle"),
    Mutant(_on_grid, "(x > middle) | ((x >= middle) & is_even)", "x > middle"),
    Mutant(_on_grid, "lesser(numbers, grid.largest)", "numbers"),
    Mutant(_on_grid, "x < ZERO", "x > ZERO", direction="zero"),
    direction=DIRECTIONS,
)
def codes_of_a_format(x, y, largest, direction):
    return inside(y, quantized(around(x), grid_with(y, x, largest, direction), direction))


@lemma(Mutant(quantized, "value.widened(ONE)", "value"), direction=DIRECTIONS)
def integer_codes(x, y, code, direction):
    """Within the range of `INTEGERS`, y is the `code` that that grid gives."""
    largest = real(INTEGERS.largest)
    replace(error_rules, "INTEGERS", grid_with(code, x, largest, direction))
    assume(off_by(y - x, 1), implies(off_by(x, largest), y == code))
    return inside(y, quantized(around(x), None, direction))
