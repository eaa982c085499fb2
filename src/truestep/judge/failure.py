"""What stops a case."""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from truestep.bounds.verdict import Violation
from truestep.core.errors import UsageError
from truestep.core.formats import Format, format_of
from truestep.core.shapes import Shape
from truestep.judge.arrays import Array, to_numpy

if TYPE_CHECKING:
    from truestep.bounds.noise.statistics import Finding

# As a report names them. Users keep these words in their files of expected failures.
_NAMED_KINDS = {
    "wrong value": ("value", "number", "tie", "bias", "encoding"),
    "wrong form": ("form", "type"),
    "stray write": ("stray", "overwritten"),
    "exception": ("raised",),
    "crash": ("crash",),
    "timeout": ("timeout",),
}
_OTHER_KIND = "wrong behaviour"
PUBLIC_KINDS = (*_NAMED_KINDS, _OTHER_KIND)
# What a constructor raises to turn down a value. Any other exception is a fault in it.
REFUSALS = (AssertionError, RuntimeError, TypeError, ValueError)
# As NumPy, CuPy, torch and JAX say it, and as the system ends a process that has taken too much.
_NO_MEMORY = re.compile(r"(?i)MemoryError|out of memory|allocate memory|died of signal 9\b")


@dataclass(eq=False)
class Failure(Exception):
    """The target did not conform. Shrinking keeps to failures of one `kind`."""

    kind: str
    problem: str
    tensor: int | None = None
    violation: Violation | None = None
    inputs: Mapping[str, float] = field(default_factory=dict)  # of the element at fault
    calls: int = 0  # how many steps the case had begun
    summed: Sequence[tuple[str, Shape]] = ()  # the elements, if it is their sum that is at fault
    shown: str = ""  # source text for what is at fault, if that is no result
    reproduce: Callable[[], str] | None = None  # writes the script of what was run up to it
    finding: "Finding | None" = None  # the test of the noise that failed
    is_proved: bool = False  # beside that, an element is outside its bound

    @property
    def basis(self) -> str | None:
        if self.kind == "bias" or (self.finding and not self.is_proved):
            return "noise"
        return "bound" if self.kind in _NAMED_KINDS["wrong value"] else None

    @property
    def public_kind(self) -> str:
        return next((name for name, own in _NAMED_KINDS.items() if self.kind in own), _OTHER_KIND)

    @property
    def lacks_memory(self) -> bool:
        return self.kind in ("raised", "crash") and bool(_NO_MEMORY.search(self.problem))


class Refusal(Exception):
    """The target does not offer this. The message says why."""


def excuse_mix(failure: Failure, other: str, play_alone: Callable[[], None]) -> None:
    """Raises Refusal if a mix of dtypes is turned down, or if the fault is the `other` dtype's."""
    if failure.kind == "raised" and isinstance(failure.__cause__, REFUSALS):
        raise Refusal(f"beside a tensor of {other}, {failure.problem}")
    try:
        play_alone()
    except Failure:
        raise Refusal(f"a mix with {other} does not pass in {other} alone either") from None


def require_form(name: str, got: Array, shape: Shape, like: Array | None) -> None:
    """Fails unless `got` has this shape, and the dtype of `like` if that is given."""
    if got.shape != shape:
        raise Failure("form", f"{name} has shape {got.shape}, not {shape}")
    if like is not None and got.dtype != like.dtype:
        raise Failure("form", f"{name} has dtype {got.dtype}, not {like.dtype}")


def require_real(name: str, got: Array, shape: Shape) -> Format:
    """For state or an op's result, which may be in any floating-point format."""
    require_form(name, got, shape, None)
    with as_failure():
        return format_of(got, name)


def require_array(name: str, got: Any) -> Array:
    with as_failure():
        return to_numpy(got, name)


@contextmanager
def as_failure() -> Iterator[None]:
    """What would be the caller's mistake in an argument is the target's fault in a result."""
    try:
        yield
    except UsageError as error:
        raise Failure("form", str(error)) from None
