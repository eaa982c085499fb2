"""From one example of a call, the others that the suite may make of a kernel and its reference.

Only what the example leaves free is varied. Axes of one length keep one length, and tensors whose
values may have a structure, such as a rotary table, stay as they are.
"""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import lru_cache
from typing import Any

import numpy as np

from truestep.adapters.references.op import Outline, Recorded, Reference, op_of, role_of
from truestep.adapters.references.recording import deep_recursion
from truestep.core.errors import TruestepError, UsageError
from truestep.core.formats import get_format
from truestep.core.named_axes import BATCH, Axis, NamedAxes, Pattern
from truestep.core.profiles import resolve_profile
from truestep.core.shapes import Shape
from truestep.core.signatures import Input
from truestep.judge.arrays import Array, floats, is_real
from truestep.judge.failure import Refusal
from truestep.judge.noise import truth_and_noise

_MOST_UNIT = 256  # of a length: a kernel's tile
_MOST_WORK, _MOST_NODES = 2**26, 2**13  # of a call that is larger than the example
_ALONE = 16  # a length at which the growth is measured while the other axes are short
_MOST_PROBED = 2**20
_FEWEST_REPEATS = 5  # that chance would give, for their absence to be no chance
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
        self._probabilities = [at for at in range(len(example)) if self._must_be_below_one(at)]
        self._axis_of = dict[int, Axis]()
        self._find_axes(sorted(lengths - {int(example[at].max()) for at in offsets}))
        self.axes = self._named(self._axis_of)
        self._outlines = lru_cache(512)(self._outline_at)
        self._growth = dict(self._growths())
        self._distinct = [
            at
            for at, x in enumerate(example)
            if role_of(x) == "index" and at not in self.held and self._must_differ(at)
        ]
        inputs = [self._input(*each) for each in enumerate(reference.names)]
        if self._takes_masks(first := [*map(is_real, example)].index(True)):
            inputs[first] = replace(inputs[first], domain="logits")
        self.op = op_of(reference, self.recorded, self._recorded, self._outline, self.axes, inputs)

    def _must_be_below_one(self, at: int) -> bool:
        """Whether it is so in the example, and the kernel raises otherwise."""
        x = self._example[at]
        if not is_real(x) or _sign(x) != 1 or floats(x).max() > 1:
            return False
        larger = [*self._example[:at], np.full_like(x, 2), *self._example[at + 1 :]]
        return not self._kernel_takes(larger)

    def _must_differ(self, at: int) -> bool:
        """Whether those of each row do in the example, by need or by far more than chance."""
        rows = np.sort(np.atleast_1d(indices := self._example[at]))
        if rows.shape[-1] < 2 or not np.diff(rows).all() or indices.min() < 0:
            return False
        pairs = indices.size * (rows.shape[-1] - 1) / 2
        is_chance = pairs < _FEWEST_REPEATS * self._limit(at)
        return not (is_chance and self._takes([each.shape for each in self._example]))

    def _takes_masks(self, at: int) -> bool:
        """Whether −∞ in that input leaves each output finite, as it does before a softmax."""
        x, shapes = self._example[at], self.axes.shapes(dict.fromkeys(self.axes.names, 3))
        if at in self.held or self._distinct or _sign(x) or x.shape[-1:] < (2,):
            return False
        with suppress(TruestepError), deep_recursion():
            if self._outline(shapes).work > _MOST_PROBED:
                return False
            inputs = self._blanks(shapes)
            inputs[at][..., 1] = -np.inf
            found = self._reference.record(inputs)
            assumed = resolve_profile(None, found.recording.storage)
            noises = (truth_and_noise(y, found.reals, assumed)[1] for y in found.meaning.forward)
            return all(np.isfinite(each).all() for each in noises)
        return False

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
        """The power of each length by which the work and the count of nodes grow.

        It may be higher where that axis is the only long one, as with a convolution's padding.
        """
        short = dict.fromkeys(self.axes.names, 2)
        for name in self.axes.names:
            found = list[Any]()
            for others, size in (({}, self.axes.example[name]), (short, _ALONE)):
                with suppress(TruestepError):
                    sizes = ({**others, name: each} for each in (size, size + 1))
                    less, more = (_cost(self._outlines(self.axes.shapes(x))) for x in sizes)
                    found.append(np.ceil(np.log(more / less) / math.log1p(1 / size) - 0.1))
            yield name, np.max([[1, 0], *(found or [[2, 1]])], 0)

    def _outline(self, shapes: Sequence[Any]) -> Outline:
        """The reference really runs, so a call that would be far too large is refused first."""
        cost = usual = _cost(self.recorded.outline)
        for name, size in self.axes.sizes(shapes).items():
            ratio, power = max(size, 1) / self.axes.example[name], self._growth[name]
            cost = cost * ratio ** (power if ratio > 1 else np.minimum(power, 1))
        cost = np.maximum(cost, (max(map(math.prod, shapes)), 0))
        usual = np.maximum(usual, (max(each.size for each in self._example), 0))
        if (cost > np.maximum(usual, (_MOST_WORK, _MOST_NODES))).any():
            raise UsageError("the call is too large")
        return self._outlines(tuple(shapes))

    def _outline_at(self, shapes: Sequence[Any]) -> Outline:
        return self._reference.record(self._blanks(shapes)).outline

    def _recorded(self, inputs: Sequence[Array]) -> Recorded:
        try:
            return self._reference.record(inputs)
        except UsageError as error:
            raise Refusal(str(error)) from None

    def _limit(self, at: int) -> int:
        """The length of the axis that an index runs along: the first that it may not reach."""
        most = int(self._example[at].max(initial=0))
        lengths: list[int] = sorted({n for x in self._example for n in x.shape if n > most})
        for length in lengths if lengths[1:] else ():
            inputs = [*self._example[:at], self._example[at].copy(), *self._example[at + 1 :]]
            inputs[at].flat[:1] = min(length, np.iinfo(inputs[at].dtype).max)
            try:
                self._reference.record(inputs)
            except TruestepError:
                return length
        return min(lengths, default=most + 1)

    def _input(self, at: int, name: str) -> Input:
        if (role := role_of(self._example[at])) != "index":
            return Input(name, role)
        length = self._limit(at)
        axis = self._axis_of.get(length, Axis(None, length))

        def limit(shapes: Sequence[Any], attributes: Any) -> int:
            return int(axis.times * (self.axes.sizes(shapes)[axis.name] if axis.name else 1))

        return Input(name, role, limit=limit)

    def fitted(self, drawn: Sequence[Any]) -> list[Array]:
        """Values with what the example's have in common."""
        shapes, found = [each.shape for each in drawn], []
        for at, (values, example) in enumerate(zip(drawn, self._example, strict=True)):
            if limit := self.op.inputs[at].limit:
                if at in self._distinct:
                    values = _distinct(values, example, limit(shapes, {}))
                if (marker := example.min(initial=0)) < 0:  # such as −100, which stays in use
                    values = np.where(np.resize((0, 1, 0), values.shape), marker, values)
                values = values.astype(example.dtype)
            elif is_real(example):
                if sign := _sign(example):
                    values = abs(values) if sign > 0 else -abs(values)
                if at in self._probabilities:
                    sizes = floats(values)
                    values = np.minimum(sizes, 1 / np.maximum(sizes, 1)).astype(values.dtype)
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
        kept = [f"the values of {names[at]}" for at in self.held]
        kept += [f"{names[at]} has no repeats" for at in self._distinct]
        kept += [
            f"{name} is {'from 0 to 1' if at in self._probabilities else signs[sign]}"
            for at, (name, x) in enumerate(zip(names, self._example, strict=True))
            if at not in self.held and is_real(x) and (sign := _sign(x))
        ]
        return [
            f"shapes: {', '.join(shapes)}",
            *[f"as in the example: {', '.join(kept)}"] * bool(kept),
        ]


def _cost(outline: Outline) -> Array:
    return np.array([max(outline.work, 1), outline.nodes], float)


def _sign(example: Array) -> int:
    values = floats(example)
    return (
        0 if values.size < _FEWEST_SIGNED else int((values >= 0).all()) - int((values <= 0).all())
    )


def _are_offsets(values: Array, lengths: set[int]) -> bool:
    """As those of packed sequences, which end at the length of an axis."""
    is_vector = values.dtype.kind in "iu" and values.ndim == 1 and values.size > 0
    return is_vector and bool((np.diff(values) >= 0).all()) and int(values[-1]) in lengths


def _distinct(values: Array, example: Array, limit: int) -> Array:
    """Within each row, or throughout if the example's are."""
    width = values.size if len(np.unique(example)) == example.size else values.shape[-1]
    if width > limit:
        raise Refusal("too many indices to be distinct, as those of the example are")
    steps = np.random.default_rng(0).permutation(limit)[:width]
    starts = values.reshape(-1, width)[:, :1] if values.size else values.reshape(0, 1)
    return np.asarray((starts + steps) % limit).reshape(values.shape)
