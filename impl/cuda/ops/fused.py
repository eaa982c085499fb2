"""The fused kernels on a GPU: softmax, cross-entropy and the norms, in the storage dtype.

Groups of elements are shared out among threads as team.cuh describes. The choice depends on the
shape and dtype alone, so that every GPU sums in the same order.
"""

import math
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from truestep.core.backend import Kernel
from truestep.core.families import class_axis, normalized_shape
from truestep.core.shapes import Shape, axis_of
from truestep.impl.cuda.ops.launching import (
    MOST_THREADS,
    THREADS,
    VECTOR_BYTES,
    BoundKernel,
    empty,
    packed,
    source,
)
from truestep.impl.numbers import Array, double
from truestep.impl.ops.kernels import KernelCall, checked

_WARP = 32
_SECTOR_BYTES = 32  # the least that a GPU reads from memory
_ACCESSES = 4  # for a thread, where its team can grow
_ACCESSES_OF_A_PART = 8  # for a thread; with fewer, parts do not pay for their launches
_ENOUGH_THREADS = 2**18  # to keep a large GPU busy


class _Groups(NamedTuple):
    """A tensor in row order, which is reduced over its second and fourth axes."""

    outer: int
    pieces: int
    width: int
    run: int

    @property
    def number(self) -> int:
        return self.outer * self.width


def _groups_along(shape: Shape, axis: int) -> _Groups:
    outer, length, inner = math.prod(shape[:axis]), shape[axis], math.prod(shape[axis + 1 :])
    return _Groups(outer, 1, 1, length) if inner == 1 else _Groups(outer, length, inner, 1)


class _TeamKernel(BoundKernel):
    """A kernel that makes `links` reductions, and takes `width` elements at a time."""

    def __init__(self, teams: "_Teams", name: str, groups: _Groups, links: int, width: int) -> None:
        blocks, threads, grid = _grid(groups, width, teams.call.dtype.itemsize)
        self._device, self._links = teams.call.device, links if grid["parts"] > 1 else 0
        self._partials = 2 * self._links * grid["parts"] * groups.number
        super().__init__(self._device, teams.source, name, blocks, threads, **grid, **teams.numbers)

    def __call__(self, **arrays: Array | None) -> None:
        if self._links:
            arrays["partials"] = empty(self._device, self._partials, np.float64)
        for stage in range(self._links + 1):
            self._fields["stage"] = stage
            super().__call__(**arrays)


class _Teams:
    """Binds the kernels of one .cuh file to a call. They all take the same `numbers`."""

    def __init__(self, call: KernelCall, file: str, groups: _Groups, **numbers: Any) -> None:
        vector = VECTOR_BYTES // call.dtype.itemsize
        self._groups, self._width = groups, 1 if groups.run % vector else vector
        self.call, self.numbers = call, numbers
        self.source = source(file, call.dtype, self._width)

    def kernel(self, name: str, links: int) -> _TeamKernel:
        return _TeamKernel(self, name, self._groups, links, self._width)

    def summing(self, name: str, groups: _Groups) -> _TeamKernel:
        """For a kernel that makes one reduction of other groups, an element at a time."""
        return _TeamKernel(self, name, groups, 1, 1)


def _new_gradients(call: KernelCall) -> Sequence[Array | None]:
    return [
        empty(call.device, call.shape(at), call.dtype) if is_wanted else None
        for at, is_wanted in enumerate(call.wanted)
    ]


@lru_cache(maxsize=1024)
def _grid(groups: _Groups, width: int, itemsize: int) -> tuple[int, int, dict[str, int]]:
    """The blocks, the threads of a block, and the fields of team.cuh's Grid."""
    count = groups.pieces * groups.run
    accesses = count // width
    size = _power_of_two(accesses / _ACCESSES)
    is_across = groups.width > 1 and groups.run * itemsize < _SECTOR_BYTES
    if is_across:
        size = min(size, THREADS // min(_power_of_two(groups.width), _WARP))
    else:  # even a short group's team reads whole sectors
        least = min(_power_of_two(accesses), _SECTOR_BYTES // (width * itemsize))
        size = min(max(size, least), MOST_THREADS)
    threads = max(size, THREADS)
    blocks = -(-groups.number // (threads // size))
    parts = (
        min(_ENOUGH_THREADS // (blocks * threads), accesses // (size * _ACCESSES_OF_A_PART)) or 1
    )
    runs, rest = divmod(parts * size * width, groups.run)
    fields = {"groups": groups.number, "count": count, "width": groups.width, "run": groups.run}
    fields |= {"team_size": size, "parts": parts, "is_across": is_across, "rest": rest}
    return blocks * parts, threads, fields | {"jump": runs * groups.width * groups.run + rest}


def _power_of_two(least: float) -> int:
    return 1 << (math.ceil(least) - 1).bit_length()


class _Softmax:
    def __init__(self, call: KernelCall) -> None:
        shape = call.shape(0) or (1,)
        groups = _groups_along(shape, axis_of(len(shape), call.attributes["dim"]))
        is_log = call.op.name == "log_softmax"
        teams = _Teams(call, "softmax", groups, rows=groups.number, is_log=is_log)
        self._call, self._rows = call, groups.number
        self._forward, self._backward = teams.kernel("softmax", 2), teams.kernel("softmax_vjp", 1)

    def forward(self, *inputs: Any) -> Array:
        call = self._call
        notes = empty(call.device, 2 * self._rows, np.float64)
        self._kept = {"input": packed(inputs[0]), "notes": notes}
        out = empty(call.device, call.shape(0), call.dtype)
        self._forward(out=out, **self._kept)
        return out

    def backward(self, cotangent: Array, *inputs: Any) -> Sequence[Array | None]:
        gradients = _new_gradients(self._call)
        if gradients[0] is not None:
            self._backward(out=gradients[0], cotangent=packed(cotangent), **self._kept)
        return gradients


class _CrossEntropy:
    def __init__(self, call: KernelCall) -> None:
        shape, given = call.shape(0), call.attributes
        smoothing, ignored = given["label_smoothing"], given["ignore_index"]
        axis = class_axis(shape)
        groups = _groups_along(shape, axis)
        self._call, self._rows, self._is_soft = call, groups.number, call.shape(1) == shape
        self._is_reduced = given["reduction"] != "none"
        teams = _Teams(
            call,
            "softmax",
            groups,
            rows=self._rows,
            ignored=ignored if -(2**63) <= ignored < 2**63 else -1,  # no label is either
            own=float(1 - smoothing),
            even=float(smoothing / shape[axis]),
            is_smoothed=smoothing > 0,
            is_reduced=self._is_reduced,
            is_mean=given["reduction"] == "mean",
        )
        self._forward = teams.kernel("cross_entropy", 3 if self._is_soft or smoothing else 2)
        self._reduce = teams.summing("reduce_losses", _Groups(1, 1, 1, self._rows))
        self._backward = teams.kernel("cross_entropy_vjp", 0)

    def forward(self, *inputs: Any) -> Array:
        call, (input, target) = self._call, inputs
        notes = empty(call.device, 4 * self._rows + 1, np.float64)
        self._kept = {"input": packed(input), "notes": notes}
        if self._is_soft:
            self._kept["target"] = packed(target)
        else:
            self._kept["labels"] = packed(checked(call.op, 1, target, call.shapes, call.attributes))
        out = empty(call.device, call.output_shape, call.dtype)
        self._forward(out=out, **self._kept)
        if self._is_reduced:
            self._reduce(out=out, **self._kept)
        return out

    def backward(self, cotangent: Array, *inputs: Any) -> Sequence[Array | None]:
        out, by_target = gradients = _new_gradients(self._call)
        if any(self._call.wanted):
            self._backward(out=out, by_target=by_target, cotangent=packed(cotangent), **self._kept)
        return gradients


class _Norm:
    def __init__(self, call: KernelCall) -> None:
        shape, is_by_group = call.shape(0), call.op.name == "batch_norm"
        if is_by_group:
            groups = _Groups(1, shape[0], shape[1], math.prod(shape[2:]))
        else:
            length = math.prod(normalized_shape(call.shapes, call.attributes))
            groups = _Groups(math.prod(shape) // length, 1, 1, length)
        is_centered = call.op.name != "rms_norm"
        is_running = is_by_group and not call.attributes["training"]
        flags = {"is_by_group": is_by_group, "is_centered": is_centered, "is_running": is_running}
        teams = _Teams(call, "norms", groups, eps=double(call.attributes["eps"]), **flags)
        self._call, self._groups = call, groups.number
        self._names = [each.name for each in call.op.inputs]  # the struct has the same
        self._forward = teams.kernel("normalize", 0 if is_running else 1 + is_centered)
        self._backward = []
        if call.wanted[0] or (is_by_group and any(call.wanted)):
            self._backward.append(teams.kernel("normalize_vjp", 1))
        if not is_by_group and any(call.wanted[1:]):
            columns = _Groups(1, groups.outer, groups.run, 1)
            self._backward.append(teams.summing("affine_vjp", columns))

    def forward(self, *inputs: Any) -> Array:
        call = self._call
        self._kept = dict(zip(self._names, map(packed, inputs), strict=True))
        self._kept["saved"] = empty(call.device, 2 * self._groups, np.float64)
        out = empty(call.device, call.shape(0), call.dtype)
        self._forward(out=out, **self._kept)
        return out

    def backward(self, cotangent: Array, *inputs: Any) -> Sequence[Array | None]:
        gradients, cotangent = _new_gradients(self._call), packed(cotangent)
        by = dict(zip(self._names, gradients, strict=True))
        outs = {"out": by["input"], "by_weight": by["weight"], "by_bias": by.get("bias")}
        for kernel in self._backward:
            kernel(cotangent=cotangent, **outs, **self._kept)
        return gradients


FUSED: dict[str, Callable[[KernelCall], Kernel]] = {
    "softmax": _Softmax,
    "log_softmax": _Softmax,
    "cross_entropy": _CrossEntropy,
    "layer_norm": _Norm,
    "rms_norm": _Norm,
    "batch_norm": _Norm,
}


def cuda_kernel(call: KernelCall) -> Kernel | None:
    """None for a call that is left to the array form."""
    bind = FUSED.get(call.op.name)
    return bind(call) if bind and 0 not in call.shape(0) else None
