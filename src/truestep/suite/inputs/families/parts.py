"""What the families make their cases from."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from hypothesis import strategies as st

from truestep.adapters.inputs.cases import OpCase
from truestep.core.shapes import Shape

# Longer than the block of a kernel, and half of it is more than float16 can count to.
LONG = 4099
ROWS = ((2, 1), (3, 2), (2, 8), (2, 17), (1, 33), (0, 3), (2, 2, 3), (5,))
MASKED = ((4, 5), (1, 259))  # the second begins with whole blocks of masks

Structure = tuple[list[Shape | None], dict[str, Any]]


@dataclass(frozen=True)
class Cases:
    usual: Sequence[OpCase]  # each is run with every kind of value, and every option tried
    others: Sequence[OpCase] = ()
    long: Sequence[OpCase] = ()  # with long sums, for the kinds of value that test those
    longest: Sequence[OpCase] = ()  # past a kernel's block, with values at the ends alone
    masked: Sequence[OpCase] = ()  # each is run with both kinds of mask


def case_of(*shapes: Shape | None, **attributes: Any) -> OpCase:
    return OpCase(shapes, attributes=attributes)


class Draw:
    """The choices that the families have in common."""

    def __init__(self, draw: st.DrawFn) -> None:
        self.of = draw

    def pick(self, *choices: Any) -> Any:
        return self.of(st.sampled_from(choices))

    def size(self, most: int = 3) -> int:
        return self.of(st.integers(1, most))

    def sizes(self, least: int, most: int) -> Shape:
        """A shape with no empty axis, for the ops whose bounds cost most."""
        return tuple(self.size() for _ in range(self.of(st.integers(least, most))))

    def dim(self, shape: Shape) -> int:
        rank = max(len(shape), 1)
        return self.of(st.integers(-rank, rank - 1))

    def pair(self, *choices: int) -> Any:
        first, second = self.pick(*choices), self.pick(*choices)
        return first if first == second else (first, second)

    def operand(self, shape: Shape) -> Shape:
        """A shape that broadcasts to `shape`."""
        kept = shape[self.of(st.integers(0, len(shape))) :]
        return tuple(self.pick(size, size, 1) for size in kept)

    def maybe(self, shape: Shape) -> Shape | None:
        return shape if self.pick(True, True, False) else None
