"""From one example of a call, the others that the suite may make of a kernel and its reference.

Only what the example leaves free is varied. Axes of one length keep one length, and tensors whose
values may have a structure, such as a rotary table, stay as they are.
"""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import lru_cache
from typing import Any

import numpy as np

from truestep.adapters.references.op import Recorded, Reference, op_of, role_of
from truestep.adapters.references.recording import Meaning
from truestep.core.errors import TruestepError, UsageError
from truestep.core.formats import get_format
from truestep.core.named_axes import BATCH, Axis, NamedAxes, Pattern
from truestep.core.shapes import Shape
from truestep.core.signatures import Input
from truestep.judge.arrays import Array, floats, is_real
from truestep.judge.failure import Refusal

_MOST_UNIT = 256  # of a length: a kernel's tile
_MOST_WORK, _MOST_NODES = 2**26, 2**13  # of a call that is larger than the example
_FEWEST_SIGNED = 16  # elements, for their one sign to be no chance


class Variations:
    """`kernel_takes` tells whether the kernel runs on some inputs. `held` are places of inputs."""

    def __init__(
        self,
        reference: Reference,
        held: Sequence[int],
        kernel_takes: Callable[[Sequence[Array]], bool],
    ) -> None:
        self._reference, self._kernel_takes = reference, kernel_takes
        self._example = example = reference.example
        self.recorded = reference.recorded
        if self.recorded.recording.choices or len(self.recorded.outputs) < len(
            self.recorded.results
        ):
            raise UsageError(
                f"{reference.name} sorts or returns integers, which only check_call judges"
            )
        lengths = {length for each in example for length in each.shape}
        offsets = [at for at, x in enumerate(example) if _are_offsets(x, lengths)]
        self.held = sorted({*held, *offsets})
        self.format = get_format(next(x.dtype for x in example if is_real(x)))
        fixed = [*self.held, *range(len(reference.arguments.names), len(example))]
        lengths -= {0, 1, *(n for at in fixed for n in example[at].shape)}
        self._axis_of = dict[int, Axis]()
        self._find_axes(sorted(lengths - {int(example[at].max()) for at in offsets}))
        self.axes = self._named(self._axis_of)
        self._meanings = lru_cache(512)(self._meaning_at)
        self._growth = dict(self._growths())
        inputs = list(map(self._input, reference.names, example))
        self.op = op_of(reference, self.recorded, self._recorded, self._outline, self.axes, inputs)

    def _find_axes(self, lengths: list[int]) -> None:
        """A length varies alone or with its multiples, in the least steps that both take."""
        for length in (each for each in lengths if each not in self._axis_of):
            name = next(
                f"{name}_{x.shape.index(length)}"
                for name, x in zip(self._reference.names, self._example, strict=True)
                if length in x.shape
            )
            multiples = [x for x in lengths if x % length == 0 and x not in self._axis_of]
            units = [2**at for at in range(_MOST_UNIT.bit_length()) if length % 2**at == 0]
            groups = dict.fromkeys(
                [(length,), *((length, x) for x in multiples[1:]), tuple(multiples)]
            )
            for group, unit in ((group, unit) for unit in units for group in groups):
                own = {each: Axis(name, each // length * unit) for each in group}
                if self._takes(self._named(own).shapes({name: length // unit + 1})):
                    self._axis_of |= own
                    break

    def _named(self, axis_of: Mapping[int, Axis]) -> NamedAxes:
        def pattern(shape: Shape) -> Pattern:
            axes = tuple(axis_of.get(each, Axis(None, each)) for each in shape)
            words = (
                f"{x.times}*{x.name}".removeprefix("1*") if x.name else str(x.times) for x in axes
            )
            return Pattern(" ".join(words), False, axes)

        patterns = zip(self._reference.names, self._example, strict=True)
        sizes = {axis.name or "": length // axis.times for length, axis in axis_of.items()}
        return NamedAxes({name: pattern(x.shape) for name, x in patterns}, {BATCH: (), **sizes})

    def _blanks(self, shapes: Sequence[Any]) -> list[Array]:
        """An index is 0, which any size admits."""
        return [
            x if at in self.held else np.resize(x, shape) * (x.dtype.kind not in "iu")
            for at, (x, shape) in enumerate(zip(self._example, shapes, strict=True))
        ]

    def _takes(self, shapes: Sequence[Any]) -> bool:
        with suppress(TruestepError):
            self._reference.record(blanks := self._blanks(shapes))
            return self._kernel_takes(blanks)
        return False

    def _growths(self) -> Iterator[tuple[str, Array]]:
        """The power of each length by which the work and the count of nodes grow."""
        usual = _cost(self.recorded.meaning)
        for name in self.axes.names:
            size, powers = self.axes.example[name], np.array([2, 1])
            with suppress(TruestepError):
                other = _cost(self._meanings(self.axes.shapes({name: size + 1})))
                powers = np.ceil(np.log(other / usual) / math.log1p(1 / size) - 0.1)
            yield name, np.maximum(powers, [1, 0])

    def _outline(self, shapes: Sequence[Shape]) -> Meaning:
        """The reference really runs, so a call that would be far too large is refused first."""
        cost = usual = _cost(self.recorded.meaning)
        for name, size in self.axes.sizes(shapes).items():
            cost = cost * (max(size, 1) / self.axes.example[name]) ** self._growth[name]
        if (cost > np.maximum(usual, (_MOST_WORK, _MOST_NODES))).any():
            raise UsageError("the call is too large")
        return self._meanings(tuple(shapes))

    def _meaning_at(self, shapes: Sequence[Any]) -> Meaning:
        return self._reference.record(self._blanks(shapes)).meaning

    def _recorded(self, inputs: Sequence[Array]) -> Recorded:
        try:
            return self._reference.record(inputs)
        except UsageError as error:
            raise Refusal(str(error)) from None

    def _input(self, name: str, example: Array) -> Input:
        """An index is taken to run along the shortest axis that is longer than its values."""
        if (role := role_of(example)) != "index":
            return Input(name, role)
        most = int(example.max(initial=0))
        length = min((n for x in self._example for n in x.shape if n > most), default=most + 1)
        axis = self._axis_of.get(length, Axis(None, length))

        def limit(shapes: Sequence[Any], attributes: Any) -> int:
            return int(axis.times * (self.axes.sizes(shapes)[axis.name] if axis.name else 1))

        return Input(name, role, limit=limit)

    def fitted(self, drawn: Sequence[Any]) -> list[Array]:
        """Values with what the example's have in common."""
        shapes, found = [each.shape for each in drawn], []
        for at, (values, example) in enumerate(zip(drawn, self._example, strict=True)):
            if limit := self.op.inputs[at].limit:
                values = _like_indices(values, example, limit(shapes, {})).astype(example.dtype)
            elif is_real(example):
                values = (
                    values
                    if (sign := _sign(example)) == 0
                    else abs(values)
                    if sign > 0
                    else -abs(values)
                )
                if example.dtype != self.format.dtype:
                    values = floats(values).astype(example.dtype)
            if at in self.held:
                is_cast = example.dtype == self.format.dtype
                values = floats(example).astype(values.dtype) if is_cast else example
            found.append(np.asarray(values))
        return found

    @property
    def notes(self) -> list[str]:
        names, signs = self._reference.names, {1: "positive", -1: "negative"}
        shapes = (f"{name} ({x.text.replace(' ', ', ')})" for name, x in self.axes.patterns.items())
        kept = [f"the values of {names[at]}" for at in self.held] + [
            f"{name} is {signs[sign]}"
            for at, (name, x) in enumerate(zip(names, self._example, strict=True))
            if at not in self.held and is_real(x) and (sign := _sign(x))
        ]
        return [
            f"shapes: {', '.join(shapes)}",
            *[f"as in the example: {', '.join(kept)}"] * bool(kept),
        ]


def _cost(meaning: Meaning) -> Array:
    return np.array([max(meaning.work, 1), len(meaning.nodes)], float)


def _sign(example: Array) -> int:
    values = floats(example)
    return (
        0 if values.size < _FEWEST_SIGNED else int((values >= 0).all()) - int((values <= 0).all())
    )


def _are_offsets(values: Array, lengths: set[int]) -> bool:
    """As those of packed sequences, which end at the length of an axis."""
    is_vector = values.dtype.kind in "iu" and values.ndim == 1 and values.size > 0
    return is_vector and bool((np.diff(values) >= 0).all()) and int(values[-1]) in lengths


def _like_indices(values: Array, example: Array, limit: int) -> Array:
    """Distinct ones stay distinct, and a negative marker such as −100 stays in use."""
    rows = np.sort(np.atleast_1d(example))
    if values.size and rows.shape[-1] > 1 and np.diff(rows).all() and example.min() >= 0:
        width = values.size if len(np.unique(example)) == example.size else values.shape[-1]
        if width > limit:
            raise Refusal("too many indices to be distinct, as those of the example are")
        steps = np.random.default_rng(0).permutation(limit)[:width]
        values = ((values.reshape(-1, width)[:, :1] + steps) % limit).reshape(values.shape)
    if (marker := example.min(initial=0)) < 0:
        values = np.where(np.arange(values.size).reshape(values.shape) % 3 == 1, marker, values)
    return values
