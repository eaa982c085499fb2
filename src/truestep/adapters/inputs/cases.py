"""The structure of a case. Values follow from the seeds, so one case serves every format."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from truestep.core.formats import Format, get_format
from truestep.core.options import Options
from truestep.core.shapes import Shape

# What a case can use beside options, shapes and values. A target offers some; a user drops some.
FEATURES = (
    "layouts",
    "groups",
    "absent-gradients",
    "rate-changes",
    "late-states",
    "reloads",
    "modes",
    "mixed-dtypes",
    "accumulation",
    "encodings",
    "frozen-inputs",
)


@dataclass(frozen=True)
class Tensor:
    """One parameter. The layouts are those of the parameter, its gradient and injected state."""

    shape: Shape
    group: int = 0
    layouts: tuple[str, ...] = ("contiguous",) * 3
    seed: int = 0
    dtype: str | None = None  # where it is not the row's

    def format(self, usual: Format) -> Format:
        return get_format(self.dtype) if self.dtype else usual


@dataclass(frozen=True)
class Step:
    """One step of the optimizer, and what happens just before it."""

    scale: float = 1.0  # of the gradients
    absent: frozenset[int] = frozenset()  # tensors with no gradient
    rate: float | None = None  # a new rate for the first group
    reload: bool = False  # the state is saved, and loaded into a new optimizer
    seed: int = 0
    evaluate: bool = False  # the optimizer goes into eval mode, and back


@dataclass(frozen=True)
class StepCase:
    """A short run of an optimizer. Each tensor repeats a pattern of `period` values."""

    groups: tuple[Options, ...]
    tensors: tuple[Tensor, ...]
    steps: tuple[Step, ...] = (Step(),)
    values: str = "small"
    start: int = 0  # steps already taken; above 0, the state is injected
    period: int = 7
    shift: int = 0  # where in the pattern a tensor starts
    rounds: int = 1  # how often `steps` is played
    rezero: bool = False  # parameters are zeroed before each step, so that they hide no error
    seed: int = 0
    window: int = 1  # the calls that make one step, of an optimizer that accumulates by itself


@dataclass(frozen=True)
class OpCase:
    """One call of an op or its VJP. An absent input has the shape None."""

    shapes: tuple[Shape | None, ...]
    values: str = "small"
    attributes: Mapping[str, Any] = field(default_factory=dict)
    layouts: tuple[str, ...] = ()  # of the inputs and then the cotangent; the rest are contiguous
    shift: int = 0
    variation: int = 0
    seed: int = 0
    frozen: tuple[int, ...] = ()  # the inputs that need no gradient
    is_large: bool = False  # while it is large, only a result that looks wrong gets its bound
    repeats: int = 1  # of the whole call, along its batch axis
    booleans: tuple[int, ...] = ()  # the inputs that may be boolean, and are
    has_empty_row: bool = False  # attention's mask hides every key from one query
    # It was fitted to a target's sizes, or derives from a case that was.
    is_sized: bool = field(default=False, repr=False, compare=False)

    def layout(self, position: int) -> str:
        return self.layouts[position] if position < len(self.layouts) else "contiguous"
