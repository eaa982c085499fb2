"""The lengths that a target takes along its named axes, and the moving of a case to them."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import islice
from numbers import Integral
from typing import Any

from truestep.adapters.axes import axis_called, axis_names, lengths_of, twins_of, with_lengths
from truestep.adapters.inputs.cases import OpCase
from truestep.core.errors import UsageError
from truestep.core.signatures import OpSignature

MOST_ELEMENTS = 2**24  # in a tensor that can be judged
_MOST_LISTED = 8  # a shorter range is treated as a list
_LONGEST_SAMPLE = 2**16
_TEXT = re.compile(
    r"(?:(?P<step>[0-9]{1,9})n|(?P<powers>2\^n))?:?"
    r"(?:(?P<least>[0-9]{1,18})(?:\+|\.\.(?P<most>[0-9]{1,18})))?"
)
POWERS = tuple(2**each for each in range(MOST_ELEMENTS.bit_length()))


@dataclass(frozen=True)
class Admitted:
    """The lengths of one axis, in rising order, with their text for `--sizes` and in words."""

    values: Sequence[int]
    text: str
    words: str
    is_listed: bool = False

    def above(self, length: int) -> int:
        """The least that is at least `length`, or else the greatest."""
        return self.values[min(self._count_below(length), len(self.values) - 1)]

    def below(self, length: int) -> int:
        """The greatest that is at most `length`, or else the least."""
        return self.values[max(self._count_below(length + 1) - 1, 0)]

    def _count_below(self, length: int) -> int:
        if isinstance(values := self.values, range):
            return len(range(values.start, min(length, values.stop), values.step))
        return sum(each < length for each in values)

    def __contains__(self, length: int) -> bool:
        """An empty input stays among the cases of a pattern, and a target may raise on it."""
        return length in self.values or not (length or self.is_listed)

    @property
    def samples(self) -> list[int]:
        """Those that some case must have."""
        if self.is_listed:
            return list(self.values)
        return [*islice(self.values, 3), *[self.values[-1]] * (self.values[-1] <= _LONGEST_SAMPLE)]


Sizes = Mapping[str, Admitted]


def listed(values: Iterable[int]) -> Admitted:
    ordered = tuple(sorted(set(values)))
    texts = list(map(str, ordered))
    words = " or ".join(filter(None, [", ".join(texts[:-1]), texts[-1]]))
    return Admitted(ordered, ",".join(texts), words, is_listed=True)


def pattern(step: int | None, least: int = 1, most: int | None = None) -> Admitted | None:
    """Multiples of `step`, or powers of two without one. None if there are none."""
    end = min(MOST_ELEMENTS if most is None else most, MOST_ELEMENTS) + 1
    values: Sequence[int] = tuple(each for each in POWERS if least <= each < end)
    text, words = "2^n", "a power of two"
    if step is not None:
        values = range(-(-max(least, 1) // step) * step, end, step)
        text, words = (f"{step}n", f"a multiple of {step}") if step > 1 else ("", "any length")
    if not values or (most is not None and len(values) <= _MOST_LISTED):
        return listed(values) if values else None
    if most is not None or values[0] != (step or 1) or not text:
        span = f"{values[0]}+" if most is None else f"{values[0]}..{values[-1]}"
        text = ":".join(filter(None, [text, span]))
        words += f" from {values[0]}" + f" to {values[-1]}" * (most is not None)
    return Admitted(values, text, words)


def read_sizes(op: OpSignature, given: Mapping[str, Any]) -> dict[str, Admitted]:
    sizes = {}
    for word, value in given.items():
        if (name := axis_called(op, word)) is None:
            names = ", ".join(axis_names(op))
            known = f"choose from {names}" if names else "none of its axes has a name"
            raise UsageError(f"{op.name} has no axis {word!r}; {known}")
        if name in sizes:
            raise UsageError(f"the sizes of {name} are given twice, once as {word!r}")
        if (admitted := _read(value)) is None:
            raise UsageError(
                f"the sizes of {word} must be integers from 1 to {MOST_ELEMENTS:,}, as in 64 or "
                f"64,128, or a text such as 16n, 2^n or 8n:8..256, not {value!r}"
            )
        sizes[name] = admitted
    return sizes


def _read(value: Any) -> Admitted | None:
    if isinstance(value, str):
        return _read_text(value.replace(" ", ""))
    if isinstance(value, range):
        rising = value if value.step > 0 else value[::-1]
        if not rising or rising[0] < 1 or rising[0] > MOST_ELEMENTS:
            return None
        if rising[0] % rising.step == 0:
            return pattern(rising.step, rising[0], rising[-1])
        value = islice(rising, MOST_ELEMENTS + 1)
    try:
        values = list(value)
    except TypeError:
        values = [value]
    are_whole = all(isinstance(x, Integral) and not isinstance(x, bool) for x in values)
    if not (values and are_whole and 1 <= min(values) <= max(values) <= MOST_ELEMENTS):
        return None
    return listed(map(int, values))


def _read_text(text: str) -> Admitted | None:
    if re.fullmatch(r"[0-9]{1,9}(,[0-9]{1,9})*", text):
        return _read(list(map(int, text.split(","))))
    found = _TEXT.fullmatch(text)
    if found is None or not any(found.groups()) or (step := int(found["step"] or 1)) < 1:
        return None
    most = int(found["most"]) if found["most"] else None
    return pattern(None if found["powers"] else step, int(found["least"] or 1), most)


def in_words(sizes: Sizes) -> str:
    return "; ".join(f"{name} is {each.words}" for name, each in sizes.items())


def as_flags(sizes: Sizes) -> str:
    return " ".join(f"--sizes {name}={each.text}" for name, each in sizes.items())


def has_sizes(op: OpSignature, case: OpCase, sizes: Sizes) -> bool:
    lengths = lengths_of(op, case)
    return all(lengths[name] in each for name, each in sizes.items())


def at_sizes(op: OpSignature, case: OpCase, sizes: Sizes) -> Iterator[OpCase]:
    """The case at admitted lengths near its own, the best first. Some may be invalid.

    A new case grows, so that a long axis stays long. One that is being shrunk must not grow back.
    """
    old = lengths_of(op, case)
    near = Admitted.below if case.is_sized else Admitted.above
    alone = {x: old[x] if old[x] in each else near(each, old[x]) for x, each in sizes.items()}
    paired = dict(alone)
    for twins in (each for each in twins_of(op) if set(each) & set(sizes)):
        paired |= _like_twins(sorted(twins, key=old.__getitem__), old, old | alone, sizes)
    for lengths in (alone, paired) if case.is_sized else (paired, alone):
        yield with_lengths(op, case, lengths)
    # Such as channels that the groups must divide.
    for name, each in sizes.items():
        length = paired[name]
        for _ in range(0 if case.is_sized else _MOST_LISTED):
            length = each.above(length + 1)
            yield with_lengths(op, case, paired | {name: length})


def _like_twins(
    twins: Sequence[str], old: Mapping[str, int], new: Mapping[str, int], sizes: Sizes
) -> dict[str, int]:
    """Lengths that are equal if they were, and differ if they did, where the sizes allow it."""
    shorter, longer = twins
    if old[shorter] == old[longer]:
        limits = [sizes[name] for name in twins if name in sizes]
        choices = sorted((new[name] for name in twins), reverse=True)
        shared = (x for x in choices if all(x in each for each in limits))
        return {name: length for length in islice(shared, 1) for name in twins}
    if new[shorter] == new[longer] and longer in sizes:
        return {longer: sizes[longer].above(new[longer] + 1)}
    return {}
