"""The kernel of an op, which both a graph and the op's public function run."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from truestep.core.backend import Kernel
from truestep.core.shapes import Shape
from truestep.core.signatures import OpSignature, Shapes
from truestep.impl.devices import CPU, Device
from truestep.impl.numbers import COMPUTE_DTYPE, Array, DType
from truestep.impl.ops.arrays import asarray, gpu_of, total

Pullback = Callable[[Any], Array]


class Linearized:
    """What an array form gives: the value, and for each input a function from the cotangent to
    its gradient, or None. A gradient may be left broadcast, or in a wider dtype.

    Work that the gradients share goes in `prepare`, whose result then stands for the cotangent.
    """

    def __init__(
        self,
        value: Array,
        *pullbacks: Pullback | None,
        prepare: Callable[[Array], Any] = lambda cotangent: cotangent,
    ) -> None:
        self.value = value
        self.pullbacks = pullbacks
        self.prepare = prepare


# Each op on checked arrays of one dtype, float32 or wider, and on resolved attributes.
ARRAY_FORMS: dict[str, Callable[..., Linearized]] = {}


@dataclass(frozen=True)
class KernelCall:
    """An op at checked shapes and resolved attributes. `wanted` picks the gradients.

    Whoever runs its kernel has entered `device`.
    """

    op: OpSignature
    shapes: Shapes
    attributes: Mapping[str, Any]
    wanted: Sequence[bool]
    dtype: DType
    device: Device = CPU

    @cached_property
    def output_shape(self) -> Shape:
        return self.op.output_shape(self.shapes, self.attributes)

    @cached_property
    def result_shape(self) -> Shape:
        """Of a kernel's one array. A second output, a number for each row, is its last column."""
        shape = self.output_shape
        return (*shape[:-1], shape[-1] + 1) if self.op.outputs[1:] else shape

    def shape(self, position: int) -> Shape:
        """Of an input that is present."""
        shape = self.shapes[position]
        assert shape is not None
        return shape

    def positions(self, *roles: str) -> list[int]:
        """Of the inputs that have one of these roles."""
        return [at for at, role in enumerate(self.op.roles(self.shapes)) if role in roles]


class ArrayKernel:
    """Runs an op's array form."""

    def __init__(self, call: KernelCall) -> None:
        self._call = call
        self._shape = call.result_shape
        self._indices = call.positions("index")

    @np.errstate(all="ignore")
    def forward(self, *inputs: Array | None) -> Array:
        call = self._call
        for at in self._indices:
            checked(call.op, at, inputs[at], call.shapes, call.attributes)
        if 0 in self._shape:
            return asarray(call.device.xp.zeros(self._shape, call.dtype))
        self._result = ARRAY_FORMS[call.op.name](**call.op.keywords(inputs, call.attributes))
        return asarray(self._result.value, call.dtype)

    @np.errstate(all="ignore")
    def backward(self, cotangent: Array, *inputs: Array | None) -> Sequence[Array | None]:
        call = self._call
        wanted = [
            x if is_wanted else None for x, is_wanted in zip(inputs, call.wanted, strict=True)
        ]
        if 0 in self._shape:
            return [
                None if x is None else call.device.xp.zeros(x.shape, call.dtype) for x in wanted
            ]
        shared = self._result.prepare(cotangent)
        return [
            None
            if x is None or pullback is None
            else asarray(unbroadcast(pullback(shared), x.shape), call.dtype)
            for x, pullback in zip(wanted, self._result.pullbacks, strict=True)
        ]


def unbroadcast(value: Array, shape: Shape) -> Array:
    """Sums `value` over the axes along which an input of `shape` was repeated."""
    if value.shape == shape:
        return value
    padded = (1,) * (value.ndim - len(shape)) + shape
    axes = tuple(axis for axis, length in enumerate(padded) if length != value.shape[axis])
    return total(value, axes).reshape(shape)


class RoundingKernel:
    """A kernel for a format that is narrower than its arithmetic: each result is rounded once."""

    def __init__(
        self, call: KernelCall, narrow: Callable[[Array], Array], inner: Kernel | None = None
    ) -> None:
        self._inner = inner or kernel(call)
        self._dtype = call.dtype
        self._reals = call.positions("real", "statistic")
        self._narrow = narrow

    @np.errstate(all="ignore")
    def forward(self, *inputs: Array | None) -> Array:
        self._wide = [
            asarray(x, self._dtype) if at in self._reals and not _is_boolean(x) else x
            for at, x in enumerate(inputs)
        ]
        return self._narrow(self._inner.forward(*self._wide))

    @np.errstate(all="ignore")
    def backward(self, cotangent: Array, *inputs: Array | None) -> Sequence[Array | None]:
        gradients = self._inner.backward(asarray(cotangent, self._dtype), *self._wide)
        return [None if each is None else self._narrow(each) for each in gradients]


def _is_boolean(given: Array | None) -> bool:
    """A call's shapes do not say whether attention's mask is."""
    return given is not None and given.dtype == bool


def kernel(call: KernelCall) -> Kernel:
    """For arrays of `call.dtype`: the compiled kernel where there is one, else the array form."""
    compute = COMPUTE_DTYPE.get(call.dtype, call.dtype)
    # The tables build on this file, and importing the ops is to load no compiler.
    if call.device is not CPU:
        from truestep.impl.cuda.ops.fused import cuda_kernel

        if fused := cuda_kernel(call):
            return fused
    if compute != call.dtype:
        return RoundingKernel(replace(call, dtype=compute), lambda wide: asarray(wide, call.dtype))
    if call.device is not CPU:
        return ArrayKernel(call)
    from truestep.impl.fused.table import fused_kernel

    return fused_kernel(call) or ArrayKernel(call)


_CHEAP_TO_COPY = 2**16  # elements


def checked(
    op: OpSignature, position: int, values: Any, shapes: Shapes, attributes: Mapping[str, Any]
) -> Array:
    """As `op.discrete`, on any device. CuPy would wrap an index that is out of range."""
    if gpu_of(values) is None:
        return op.discrete(position, values, shapes, attributes)
    is_long = values.size > _CHEAP_TO_COPY and values.dtype == np.int64
    sample = _extremes(values, attributes.get("ignore_index", 0)) if is_long else values
    dtype = op.discrete(position, sample.get(), shapes, attributes).dtype
    return values.astype(dtype, copy=False)  # type: ignore[no-any-return]


def _extremes(index: Array, ignored: int) -> Any:
    if ignored and -(2**63) <= ignored < 2**63:
        index = np.where(index == ignored, 0, index)
    return np.stack([index.min(), index.max()])
