"""Lets the bounds judge inputs that are masked with −∞ or with their format's lowest number.

No bound holds an infinity, and arithmetic on the lowest number may overflow. So each mask is
replaced by a finite stand-in that gives the same result, and a result that should itself be a mask
is judged apart.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from truestep.bounds.verdict import Tally, Violation
from truestep.core.families import ATTENTION, class_axis
from truestep.core.formats import get_format
from truestep.core.profiles import Assumptions
from truestep.core.shapes import Shape, reduced_axes
from truestep.core.signatures import OpSignature
from truestep.judge.arrays import Array, bits, floats, is_discrete
from truestep.judge.elements import outside_bound
from truestep.judge.failure import Failure
from truestep.spec.ops.attention import visible_keys
from truestep.spec.ops.op import visible_in

Inputs = Sequence[Array | None]

# To these, −∞ is no more than the least number: they move it, compare it or take its exponential.
_MOVES = ("reshape", "transpose", "slice", "concatenate", "gather", "where")
_ORDERED = (*_MOVES, "max", "maximum", "max_pool2d", "relu", "exp")
_SHIFTED = ("softmax", "log_softmax", "logsumexp", "cross_entropy")
_SIGNS = {"add": 1, "subtract": -1}
NEAR_LOWEST = 7 / 8  # a score that is added to a float16 mask moves it
_ROUNDINGS = 8  # more than any admitted form has between a mask and its result
_PIECE = 2**20  # elements that are held in float64 at a time


@dataclass(frozen=True)
class _Sum:
    """left + sign·right, which is worked out in pieces."""

    left: Array
    right: Array
    sign: int = 1

    def at(self, piece: tuple[slice, ...], shape: Shape) -> Array:
        left, right = (floats(np.broadcast_to(x, shape)[piece]) for x in (self.left, self.right))
        with np.errstate(all="ignore"):
            return np.asarray(left + self.sign * right)


_INFINITE = _Sum(np.array(-np.inf), np.zeros(()))


@dataclass(frozen=True)
class Masks:
    """`apart` says which elements of an output depend on a mask's own value.

    `true` is the output at those elements. Without it they are undecided.
    """

    inputs: Inputs
    apart: Mapping[str, Array] = field(default_factory=dict)
    true: _Sum | None = None
    lowest: float | None = None  # what stands in for −∞ in the results too
    is_traced: bool = False  # the trace holds the stand-ins, and says if a row is undefined

    def results(self, outputs: Mapping[str, Array]) -> dict[str, Array]:
        """As they would be for the stand-ins, with 0 for what is judged apart."""
        found = dict(outputs)
        for name, got in outputs.items():
            if name in self.apart:
                found[name] = _replaced(got, self.apart[name] & ~self._is_left(got), 0)
            elif self.lowest is not None:
                found[name] = _replaced(got, got == -np.inf, self.lowest)
        return found

    def _is_left(self, got: Array) -> Any:
        """A NaN may be the mask plus an overflow, which the bound of its stand-in knows."""
        return np.isnan(got) if self.is_traced else np.False_

    @contextmanager
    def restating(self) -> Iterator[None]:
        """A failure at the stand-in for −∞ gives the true value, and not the stand-in's."""
        try:
            yield
        except Failure as failure:
            found = failure.violation
            if not (found and found.output in self.apart and self.apart[found.output][found.index]):
                raise
            own = Violation(found.output, found.index, -np.inf, -np.inf, -np.inf, np.nan)
            raise outside_bound(own, None, {}) from None

    def judge(self, outputs: Mapping[str, Array], assumed: Assumptions, tally: Tally) -> None:
        """A mask must stay about as low as it is. It may overflow to −∞."""
        for name in outputs.keys() & self.apart.keys():
            where = self.apart[name]
            if self.true is None:
                tally.outputs[name].undecided += int(np.count_nonzero(where))
                continue
            formats = (assumed.storage, assumed.compute, get_format(outputs[name].dtype))
            roundoff = float(max(each.roundoff for each in formats))
            for piece in (x for x in _pieces(where.shape) if where[x].any()):
                true, got = self.true.at(piece, where.shape), floats(outputs[name][piece])
                high = true * (1 - roundoff) ** _ROUNDINGS
                # FlashAttention marks a row with no visible key by +∞.
                is_right = (got <= high) | (
                    (got == np.inf) & (name == "lse" and not self.is_traced)
                )
                is_wrong = where[piece] & ~is_right & ~self._is_left(got)
                for at in map(tuple, np.argwhere(is_wrong)[:1].tolist()):
                    index = tuple(x + each.start for x, each in zip(at, piece, strict=True))
                    tally.worst_ratio = np.inf
                    found = Violation(name, index, true[at], -np.inf, high[at], float(got[at]))
                    raise outside_bound(found, None, {})


def find_masks(
    op: OpSignature, inputs: Inputs, attributes: Mapping[str, Any], is_vjp: bool
) -> Masks | None:
    """For a built-in op."""
    reals = [each for each in inputs if each is not None and not is_discrete(each)]
    with np.errstate(all="ignore"):
        if op.family is ATTENTION:
            return _in_attention(inputs, op.resolve(attributes), "lse" in op.outputs and not is_vjp)
        if op.name not in (*_ORDERED, *_SHIFTED, *_SIGNS) or not any(map(_has_mask, reals)):
            return None
        if op.name in _SHIFTED:
            return _in_rows(op, inputs, op.resolve(attributes), is_vjp)
        if op.name in _SIGNS:
            return None if is_vjp else _in_a_sum(reals, _SIGNS[op.name])
    if not any((each == -np.inf).any() for each in reals):
        return None
    lowest = -min(map(_largest, reals))
    given = [x if x is None else _replaced(x, x == -np.inf, lowest) for x in inputs]
    return Masks(given, lowest=None if is_vjp else lowest)


def traced_masks(inputs: Inputs, infinite: Mapping[str, Array]) -> Masks | None:
    return Masks(inputs, infinite, _INFINITE, is_traced=True) if infinite else None


def _in_rows(op: OpSignature, inputs: Inputs, given: Mapping[str, Any], is_vjp: bool) -> Masks:
    """The stand-in is 2¹³ or more below its row's greatest value, so its exponential is 0 too."""
    x, *others = inputs
    assert x is not None
    if not _has_mask(x):
        return Masks(inputs)
    axes = (class_axis(x.shape),) if others else reduced_axes(x.ndim, given["dim"])
    top, stand_in = _greatest(x, axes), -(2.0 ** (get_format(x.dtype).max_exponent - 1))
    hidden = _is_mask(x)
    hidden &= (top >= stand_in / 2) & (top < np.inf)
    apart, true = {}, None
    if others and (target := others[0]) is not None:
        # Where the loss itself reads a mask it has no finite value, or is NaN as 0·∞.
        is_read: Any
        if given["label_smoothing"]:
            is_read = hidden.any(axes, keepdims=True)
        elif is_discrete(target):
            labels = np.expand_dims(target, axes)
            inside = np.clip(labels, 0, x.shape[axes[0]] - 1)
            is_read = np.take_along_axis(hidden, inside, axes[0]) & (labels == inside)
        else:
            is_read = (hidden & ((target != 0) | (x == -np.inf))).any(axes, keepdims=True)
        hidden &= ~is_read
        apart = {"grad_target": hidden} if is_vjp and not is_discrete(target) else {}
    elif op.name == "log_softmax" and not is_vjp:
        apart, true = {"output": hidden}, _Sum(x, top, -1)
    return Masks([_replaced(x, hidden, stand_in), *others], apart, true)


def _in_a_sum(operands: Sequence[Array], sign: int) -> Masks:
    left, right = operands
    true, low = _Sum(left, right, sign), -min(map(_largest, operands)) * NEAR_LOWEST
    where = np.asarray(_is_mask(left) | _is_mask(right))
    for piece in _pieces(where.shape):
        where[piece] &= true.at(piece, where.shape) <= low
    return Masks(operands, {"output": where}, true)


def _in_attention(inputs: Inputs, given: Mapping[str, Any], has_lse: bool) -> Masks | None:
    """Its trace reads −∞ itself. A row that sees no key has that for its logsumexp."""
    query, key, value, mask, kept = inputs
    assert query is not None and key is not None
    rows, lengths = query.shape[:-1], (query.shape[-2], key.shape[-2])
    plain = mask if mask is None or is_discrete(mask) else _infinite(query, key, mask, given)
    apart = {}
    if has_lse and (visible := visible_keys(lengths, visible_in(plain), **given)) is not None:
        is_empty = np.broadcast_to(~visible.any(-1), rows)
        apart = {"lse": is_empty} if is_empty.any() else {}
    if plain is mask and not apart:
        return None
    return Masks([query, key, value, plain, kept], apart, _INFINITE)


def _infinite(query: Array, key: Array, mask: Array, given: Mapping[str, Any]) -> Array:
    """With −∞ for the lowest number, wherever a score 2¹⁵ or more above it leaves it no weight."""
    if not _has_mask(mask) or not query.size:
        return mask
    far = 2.0 ** (get_format(mask.dtype).max_exponent - 2)
    sizes = (float(_greatest(abs(each), tuple(range(each.ndim))).item()) for each in (query, key))
    features = query.shape[-1]
    largest = math.prod(sizes) * features * float(given["scale"] or features**-0.5)
    if not min(largest, float(given["softcap"] or math.inf)) < far:
        return mask
    high = visible_keys((query.shape[-2], key.shape[-2]), np.asarray(mask >= -far), **given)
    assert high is not None
    has_high: Any = high.any(-1, keepdims=True)
    if np.atleast_2d(mask).shape[-2] == 1:  # all queries share it
        has_high = has_high.all(-2, keepdims=True)
    is_finite = _is_mask(mask) & (mask != -np.inf)
    return _replaced(mask, (is_finite & has_high).reshape(mask.shape), -np.inf)


def _pieces(shape: Shape) -> Iterator[tuple[slice, ...]]:
    if not shape:
        yield ()
        return
    step = max(_PIECE // max(math.prod(shape[1:]), 1), 1)
    for start in range(0, shape[0], step):
        yield from ((slice(start, start + step), *rest) for rest in _pieces(shape[1:]))


def _largest(values: Array) -> float:
    return float(get_format(values.dtype).largest)


# NumPy is slow to reduce bfloat16. As unsigned integers, the negative numbers come last, in the
# order of their sizes: the masks are among the highest, and only a NaN is above −∞.


def _pattern(number: float, like: Array) -> Array:
    return bits(np.array(number).astype(like.dtype))


def _is_wide(values: Array) -> bool:
    """A format of short range has no number that is low enough to be a mask."""
    format = get_format(values.dtype)
    return format.max_exponent >= 15 and format.precision >= 8


def _highest_mask(values: Array) -> Array:
    return _pattern(-2 * NEAR_LOWEST * 2.0 ** get_format(values.dtype).max_exponent, values)


def masks_in(values: Array) -> Array | None:
    """Where they are, if it has any."""
    with np.errstate(invalid="ignore"):
        return _is_mask(values) if _has_mask(values) else None


def _has_mask(values: Array) -> bool:
    if not values.size or not _is_wide(values) or bits(values).max() < _highest_mask(values):
        return False
    return bool(_is_mask(values).any())


def _is_mask(values: Array) -> Array:
    if not _is_wide(values):
        return np.asarray(values <= -_largest(values) * NEAR_LOWEST)
    found = np.asarray(bits(values) >= _highest_mask(values))
    found &= bits(values) <= _pattern(-np.inf, values)
    return found


def _greatest(values: Array, axes: tuple[int, ...]) -> Array:
    """In float64, with the axes kept. It is NaN where one of the values is."""
    if not _is_wide(values):
        return np.asarray(floats(values).max(axes, keepdims=True))
    unsigned, signed = bits(values), values.view(f"i{values.itemsize}")
    positive = np.asarray(signed.max(axes, keepdims=True))
    top = np.where(positive >= 0, bits(positive), unsigned.min(axes, keepdims=True))
    has_nan = unsigned.max(axes, keepdims=True) > _pattern(-np.inf, values)
    return np.where(has_nan, np.nan, floats(top.view(values.dtype)))


def _replaced(values: Array, where: Array, number: float) -> Array:
    return np.where(where, np.array(number).astype(values.dtype), values) if where.any() else values
