"""The shapes that a user's op takes, written as axes with names: "... k" and "n k"."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

from truestep.core.errors import UsageError
from truestep.core.shapes import Shape

BATCH = "..."  # any number of leading axes, which are the same in each input that has them
# The size of each name, and the shape of the batch.
Sizes = Mapping[str, Any]

_AXIS = re.compile(r"(?:([1-9][0-9]*)\*)?([^\W\d]\w*)|([0-9]+)")


class Axis(NamedTuple):
    """Its length is `times` that of `name`. Without a name it is `times` itself."""

    name: str | None
    times: int


class Pattern(NamedTuple):
    text: str
    has_batch: bool
    axes: tuple[Axis, ...]

    def shape(self, sizes: Sizes) -> Shape:
        lengths = (x.times * sizes[x.name] if x.name else x.times for x in self.axes)
        return (*(sizes[BATCH] if self.has_batch else ()), *lengths)


def read_pattern(name: str, text: str) -> Pattern:
    words = text.replace(",", " ").split()
    has_batch, axes = words[:1] == [BATCH], []
    for word in words[has_batch:]:
        if (found := _AXIS.fullmatch(word)) is None:
            raise UsageError(
                f"{name}={text!r} has the axis {word!r}; write a name, a number or such as 2*d, "
                f"and {BATCH} only at the start"
            )
        axes.append(Axis(found[2], int(found[1] or found[3] or 1)))
    return Pattern(" ".join(words), has_batch, tuple(axes))


@dataclass(frozen=True, eq=False)
class NamedAxes:
    """The pattern of each input, in order. `example` are sizes that the op is known to take."""

    patterns: Mapping[str, Pattern]
    example: Sizes

    @cached_property
    def names(self) -> list[str]:
        every = (axis.name for each in self.patterns.values() for axis in each.axes)
        return list(dict.fromkeys(filter(None, every)))

    @property
    def has_batch(self) -> bool:
        return any(each.has_batch for each in self.patterns.values())

    def shapes(self, sizes: Sizes, like: Sequence[Shape | None] = ()) -> tuple[Shape | None, ...]:
        """An input that is absent in `like` stays so."""
        absent = [at for at, each in enumerate(like) if each is None]
        patterns = enumerate(self.patterns.values())
        return tuple(
            None if at in absent else x.shape({**self.example, **sizes}) for at, x in patterns
        )

    def sizes(self, shapes: Sequence[Shape | None]) -> dict[str, Any]:
        """The reverse of `shapes`, or an error that names the input at fault."""
        sizes: dict[str, Any] = {}
        for (name, pattern), shape in zip(self.patterns.items(), shapes, strict=True):
            if shape is None:
                continue
            split = max(len(shape) - len(pattern.axes), 0)
            own: dict[str, Any] = {BATCH: shape[:split]} if pattern.has_batch else {}
            pairs = zip(pattern.axes, shape[split:], strict=False)
            own |= {axis.name: length // axis.times for axis, length in pairs if axis.name}
            if len(shape) < len(pattern.axes) or pattern.shape(own | sizes) != shape:
                known = [f"{x} = {size}" for x, size in sizes.items() if x in own]
                given = f", with {' and '.join(known)}" if known else ""
                raise UsageError(f'{name} has shape {shape}, but must be "{pattern.text}"{given}')
            sizes |= own
        return sizes
