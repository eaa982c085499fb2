"""Convolution and pooling of (N, C, H, W) images."""

from itertools import product as pairs
from typing import Any, Literal

import numpy as np

from truestep.core.windows import Sweep, sweeps
from truestep.impl import sums
from truestep.impl.numbers import Array
from truestep.impl.ops.arrays import largest, namespace, product, total
from truestep.impl.ops.calling import Sizes, op, vjp
from truestep.impl.ops.kernels import Linearized

__all__ = ["avg_pool2d", "avg_pool2d_vjp", "conv2d", "conv2d_vjp", "max_pool2d", "max_pool2d_vjp"]

_TAPS = 2  # the axis of unfolded windows that runs through one window, in row order


class _Windows:
    """Unfolds images to (N, C, taps, height, width), and folds them back."""

    def __init__(self, input: Array, kernel: Any, **attributes: Any) -> None:
        self.sweeps = sweeps(input.shape, kernel, attributes)
        self._xp = namespace(input)
        self._padded = [max(x.before + x.size, _tap(x, x.kernel - 1).stop) for x in self.sweeps]
        self._inside: Any = (..., *(slice(x.before, x.before + x.size) for x in self.sweeps))
        taps = ([_tap(x, at) for at in range(x.kernel)] for x in self.sweeps)
        self._taps: list[Any] = [(..., *both) for both in pairs(*taps)]

    def unfold(self, images: Array, padding: float) -> Array:
        padded = self._xp.full((*images.shape[:2], *self._padded), padding, images.dtype)
        padded[self._inside] = images
        return np.stack([padded[each] for each in self._taps], _TAPS)

    def fold(self, windows: Array) -> Array:
        """Each cell gets the sum over the windows that hold it."""
        padded = self._xp.zeros((*windows.shape[:2], *self._padded), windows.dtype)
        for at, each in enumerate(self._taps):
            if not sums.add_at(padded, each, windows[:, :, at]):
                padded[each] += windows[:, :, at]
        inside: Array = padded[self._inside]
        return inside

    def is_inside(self) -> Array:
        """Which taps are in the image, and not in the padding."""
        return self.unfold(self._xp.ones((1, 1, *(x.size for x in self.sweeps)), bool), False)


def _tap(sweep: Sweep, at: int) -> slice:
    """Where tap `at` of each window lies on the padded axis."""
    start = at * sweep.dilation
    return slice(start, start + (sweep.count - 1) * sweep.stride + 1, sweep.stride)


@op
def conv2d(
    input: Array,
    weight: Array,
    bias: Array | None = None,
    stride: Sizes = 1,
    padding: Sizes | Literal["same", "valid"] = 0,
    dilation: Sizes = 1,
    groups: int = 1,
) -> Linearized:
    """Cross-correlation with a weight of shape (out, C/groups, height, width)."""
    windows = _Windows(input, weight.shape[2:], stride=stride, padding=padding, dilation=dilation)
    unfolded = windows.unfold(input, 0)
    filters = weight.reshape(groups, len(weight) // groups, -1)
    columns = unfolded.reshape(len(input), groups, filters.shape[-1], -1)
    grouped = product(filters, columns)
    value = grouped.reshape(len(input), len(weight), *unfolded.shape[-2:])
    return Linearized(
        value if bias is None else value + bias[:, None, None],
        lambda u: windows.fold(product(filters.mT, u).reshape(unfolded.shape)),
        lambda u: total(product(u, columns.mT), (0,)).reshape(weight.shape),
        lambda u: total(u, (0, 3)).reshape(-1),
        prepare=lambda u: u.reshape(grouped.shape),
    )


@op
def max_pool2d(
    input: Array,
    kernel_size: Sizes,
    stride: Sizes | None = None,
    padding: Sizes = 0,
    dilation: Sizes = 1,
    ceil_mode: bool = False,
) -> Linearized:
    """NaN wins. Of tied maxima, the first in row order gets the cotangent."""
    windows = _Windows(
        input, kernel_size, stride=stride, padding=padding, dilation=dilation, ceil_mode=ceil_mode
    )
    taps = windows.unfold(input, -np.inf)
    top = largest(taps, (_TAPS,))

    def pullback(u: Array) -> Array:
        wins = ((taps == top) | np.isnan(taps)) & windows.is_inside()
        first = wins & (np.cumsum(wins, _TAPS) == 1)
        return windows.fold(np.where(first, u[:, :, None], 0))

    return Linearized(top[:, :, 0], pullback)


@op
def avg_pool2d(
    input: Array,
    kernel_size: Sizes,
    stride: Sizes | None = None,
    padding: Sizes = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
) -> Linearized:
    """The divisor never counts the overhang of `ceil_mode`."""
    windows = _Windows(input, kernel_size, stride=stride, padding=padding, ceil_mode=ceil_mode)
    taps = windows.unfold(input, 0)
    cells = namespace(input).asarray(counted_cells(windows.sweeps, count_include_pad), input.dtype)
    return Linearized(
        total(taps, (_TAPS,))[:, :, 0] / cells,
        lambda u: windows.fold(np.broadcast_to((u / cells)[:, :, None], taps.shape)),
    )


def counted_cells(both: tuple[Sweep, Sweep], with_padding: bool) -> Array:
    """The divisor of each window of an average."""
    return np.outer(*(_cells(each, with_padding) for each in both))


def _cells(sweep: Sweep, with_padding: bool) -> Array:
    """How many cells each window counts along one axis."""
    low, high = (-sweep.before, sweep.size + sweep.after) if with_padding else (0, sweep.size)
    starts = np.arange(sweep.count) * sweep.stride - sweep.before
    return np.asarray(np.minimum(starts + sweep.kernel, high) - np.maximum(starts, low))


conv2d_vjp = vjp(conv2d)
max_pool2d_vjp = vjp(max_pool2d)
avg_pool2d_vjp = vjp(avg_pool2d)
