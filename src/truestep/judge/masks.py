"""Lets the bounds judge inputs that are masked with −∞ or with their format's lowest number.

No bound holds an infinity, and arithmetic on the lowest number may overflow. So each mask is
replaced by a finite stand-in that gives the same result, and a result that should itself be a mask
is judged apart.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from truestep.bounds.verdict import Tally, Violation
from truestep.core.families import class_axis
from truestep.core.formats import get_format
from truestep.core.profiles import Assumptions
from truestep.core.shapes import reduced_axes
from truestep.core.signatures import OpSignature
from truestep.judge.arrays import Array, floats, is_discrete
from truestep.judge.elements import outside_bound

Inputs = Sequence[Array | None]

# To these, −∞ is no more than the least number: they move it, compare it or take its exponential.
_MOVES = ("reshape", "transpose", "slice", "concatenate", "gather", "where")
_ORDERED = (*_MOVES, "max", "maximum", "max_pool2d", "relu", "exp")
_SHIFTED = ("softmax", "log_softmax", "logsumexp", "cross_entropy")
_SIGNS = {"add": 1, "subtract": -1}
_NEAR_LOWEST = 7 / 8  # a score that is added to a float16 mask moves it
_ROUNDINGS = 8  # more than any admitted form has between a mask and its result


@dataclass(frozen=True)
class Masks:
    """`apart` says which elements of an output depend on a mask's own value.

    `true` is the output at those elements. Without it they are undecided.
    """

    inputs: Inputs
    apart: Mapping[str, Array] = field(default_factory=dict)
    true: Array | None = None
    lowest: float | None = None  # what stands in for −∞ in the results too

    def results(self, outputs: Mapping[str, Array]) -> dict[str, Array]:
        """As they would be for the stand-ins, with 0 for what is judged apart."""
        found = dict(outputs)
        for name, got in outputs.items():
            if name in self.apart:
                found[name] = _replaced(got, self.apart[name], 0)
            elif self.lowest is not None:
                found[name] = _replaced(got, got == -np.inf, self.lowest)
        return found

    def judge(self, outputs: Mapping[str, Array], assumed: Assumptions, tally: Tally) -> None:
        """A mask must stay about as low as it is. It may overflow to −∞."""
        for name in outputs.keys() & self.apart.keys():
            where = self.apart[name]
            if self.true is None:
                tally.outputs[name].undecided += int(np.count_nonzero(where))
                continue
            formats = (assumed.storage, assumed.compute, get_format(outputs[name].dtype))
            roundoff = float(max(each.roundoff for each in formats))
            high, got = self.true * (1 - roundoff) ** _ROUNDINGS, floats(outputs[name])
            for at in map(tuple, np.argwhere(where & ~(got <= high))[:1].tolist()):
                tally.worst_ratio = np.inf
                found = Violation(name, at, self.true[at], -np.inf, high[at], float(got[at]))
                raise outside_bound(found, None, {})


def find_masks(
    op: OpSignature, inputs: Inputs, attributes: Mapping[str, Any], is_vjp: bool
) -> Masks | None:
    if not op.is_built_in:
        return None
    reals = [each for each in inputs if each is not None and not is_discrete(each)]
    with np.errstate(all="ignore"):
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


def _in_rows(op: OpSignature, inputs: Inputs, given: Mapping[str, Any], is_vjp: bool) -> Masks:
    """The stand-in is 2¹³ or more below its row's greatest value, so its exponential is 0 too."""
    x, *others = inputs
    assert x is not None
    axes = (class_axis(x.shape),) if others else reduced_axes(x.ndim, given["dim"])
    values, stand_in = floats(x), -(2.0 ** (get_format(x.dtype).max_exponent - 1))
    top = values.max(axes, keepdims=True)
    hidden = _is_mask(x) & (top >= stand_in / 2) & (top < np.inf)
    apart, true = {}, None
    if others and (target := others[0]) is not None:
        # Where the loss itself reads a mask it has no finite value, or is NaN as 0·∞.
        is_read: Array
        if is_discrete(target):
            is_read = np.indices(x.shape, sparse=True)[axes[0]] == np.expand_dims(target, axes)
        else:
            is_read = (target != 0) | (values == -np.inf)
        is_read = is_read | bool(given["label_smoothing"])
        hidden &= ~(hidden & is_read).any(axes, keepdims=True)
        apart = {"grad_target": hidden} if is_vjp and not is_discrete(target) else {}
    elif op.name == "log_softmax" and not is_vjp:
        apart, true = {"output": hidden}, values - top
    return Masks([_replaced(x, hidden, stand_in), *others], apart, true)


def _in_a_sum(operands: Sequence[Array], sign: int) -> Masks:
    left, right = operands
    true = floats(left) + sign * floats(right)
    is_low = true <= -min(map(_largest, operands)) * _NEAR_LOWEST
    return Masks(operands, {"output": is_low & (_is_mask(left) | _is_mask(right))}, true)


def _largest(values: Array) -> float:
    return float(get_format(values.dtype).largest)


def _has_mask(values: Array) -> bool:
    """A format of short range has no number that is low enough to be one."""
    format = get_format(values.dtype)
    is_wide = format.max_exponent >= 15 and format.precision >= 8
    return is_wide and values.size > 0 and bool(_is_mask(np.fmin.reduce(values, axis=None)))


def _is_mask(values: Array) -> Array:
    return np.asarray(values <= -_largest(values) * _NEAR_LOWEST)


def _replaced(values: Array, where: Array, number: float) -> Array:
    return np.where(where, np.array(number).astype(values.dtype), values) if where.any() else values
