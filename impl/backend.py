"""The backends that run a graph on `truestep.impl`'s kernels."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from truestep.core.backend import Backend, Kernel, Tensor
from truestep.core.errors import UsageError
from truestep.core.formats import BINARY128, FLOAT32, FLOAT64, HARDWARE_FORMATS, Format
from truestep.core.op_table import OPS
from truestep.core.recipes import Recipe, is_emulated, working_format
from truestep.core.signatures import OpSignature, Shapes
from truestep.impl import holding
from truestep.impl.cuda.ops.launching import converted
from truestep.impl.devices import CPU, Device, device_of, to_host
from truestep.impl.numbers import COMPUTE_DTYPE, QUAD, DType, from_exact, rounded, to_exact
from truestep.impl.ops.arrays import asarray, product, rows
from truestep.impl.ops.kernels import ArrayKernel, KernelCall, RoundingKernel, kernel
from truestep.impl.scaled_linear import ScaledLinear
from truestep.impl.sums import ACCUMULATOR

__all__ = ["AccumulatingBackend", "ScaledBackend", "backend_for", "gpu_backend"]


@dataclass(frozen=True)
class _ArrayBackend:
    """Holds numbers of `format` in arrays of `dtype`, which is wider if the format is emulated."""

    format: Format
    dtype: DType
    is_emulated: bool = False

    @property
    def accumulator(self) -> Format | None:
        return working_format(self.format)

    def tensor(self, values: Any) -> Tensor:
        if type(values) is np.ndarray and values.dtype == self.dtype and not self.is_emulated:
            return values
        if type(values) is np.ndarray and values.dtype == QUAD:
            return holding.converted(values, self.format)
        return from_exact(values, self.format).astype(self.dtype, copy=False)

    def rationals(self, tensor: Tensor) -> Tensor:
        return to_exact(tensor)

    def admit(self, work: int) -> None:
        """Numbers of a fixed size have no limit on work."""

    def kernel(
        self,
        op: OpSignature,
        shapes: Shapes,
        attributes: Mapping[str, Any],
        wanted: Sequence[bool],
    ) -> Kernel:
        call = KernelCall(op, shapes, attributes, wanted, self.dtype)
        if self.is_emulated:
            return RoundingKernel(call, partial(rounded, format=self.format))
        return kernel(call)


@dataclass(frozen=True)
class _GpuBackend:
    """As `host`, with its tensors on `gpu`."""

    host: _ArrayBackend
    gpu: Device

    @property
    def format(self) -> Format:
        return self.host.format

    @property
    def accumulator(self) -> Format | None:
        return self.host.accumulator

    def tensor(self, values: Any) -> Tensor:
        if device_of(values) is self.gpu and values.dtype in COMPUTE_DTYPE:
            return converted(self.gpu, values, self.host.dtype)
        tensor: Tensor = self.gpu.put(self.host.tensor(to_host(values)))
        return tensor

    def rationals(self, tensor: Tensor) -> Tensor:
        return to_exact(to_host(tensor))

    def admit(self, work: int) -> None:
        self.host.admit(work)

    def kernel(
        self,
        op: OpSignature,
        shapes: Shapes,
        attributes: Mapping[str, Any],
        wanted: Sequence[bool],
    ) -> Kernel:
        return kernel(KernelCall(op, shapes, attributes, wanted, self.host.dtype, self.gpu))


def gpu_backend(host: Backend, gpu: Device) -> Backend:
    """What `host` is on the CPU."""
    if host.format not in HARDWARE_FORMATS:
        raise UsageError(
            f"{host.format or 'exact arithmetic'} runs only on {CPU}; "
            f"{gpu} takes float64, float32, float16 and bfloat16"
        )
    if not isinstance(host, _ArrayBackend):
        raise UsageError(
            f"{host.format} with sums in {host.accumulator} runs only on {CPU}, not on {gpu}"
        )
    return _GpuBackend(host, gpu)


def backend_for(format: Format) -> Backend | None:
    """None if only the spec can run `format`."""
    if format in HARDWARE_FORMATS:
        return _ArrayBackend(format, format.dtype)
    if format == BINARY128:
        return _ArrayBackend(format, holding.holder(format))
    if is_emulated(format):
        return _ArrayBackend(format, FLOAT64.dtype, is_emulated=True)
    return None


@dataclass(frozen=True)
class AccumulatingBackend:
    """Holds numbers as `usual` does. An op runs in float64, but for its partial sums."""

    usual: Backend
    format: Format
    accumulator: Format

    def tensor(self, values: Any) -> Tensor:
        return self.usual.tensor(values)

    def rationals(self, tensor: Tensor) -> Tensor:
        return self.usual.rationals(tensor)

    def admit(self, work: int) -> None:
        self.usual.admit(work)

    def kernel(
        self,
        op: OpSignature,
        shapes: Shapes,
        attributes: Mapping[str, Any],
        wanted: Sequence[bool],
    ) -> Kernel:
        call, dtype = (
            KernelCall(op, shapes, attributes, wanted, FLOAT64.dtype),
            self.tensor(0).dtype,
        )
        inner = _Accumulating(ArrayKernel(call), self.accumulator)
        return RoundingKernel(
            call, lambda x: rounded(x, self.format).astype(dtype, copy=False), inner
        )


@dataclass(frozen=True)
class ScaledBackend:
    """As `usual`, but its linear layers quantise their operands as the recipe says."""

    usual: Backend
    recipe: Recipe

    def __getattr__(self, name: str) -> Any:
        return getattr(self.usual, name)

    def linear_kernel(self, layer: str, shapes: Shapes, wanted: Sequence[bool]) -> Kernel | None:
        """None for a layer that the recipe keeps."""
        if not (scheme := self.recipe.products_in(layer)):
            return None
        call = KernelCall(OPS["linear"], shapes, {}, wanted, FLOAT32.dtype)
        narrow = partial(asarray, dtype=self.recipe.compute.dtype)
        return RoundingKernel(call, narrow, _ScaledKernel(scheme, layer, wanted))


@dataclass
class _ScaledKernel:
    scheme: str
    layer: str
    wanted: Sequence[bool]

    def forward(self, *inputs: Any) -> Any:
        input, weight, bias = inputs
        self._call = ScaledLinear(self.scheme, self.layer, product)
        output = self._call.forward(rows(input), weight).reshape(*input.shape[:-1], len(weight))
        return output if bias is None else output + bias

    def backward(self, cotangent: Tensor, *inputs: Any) -> Any:
        by_input, by_weight = self._call.backward(rows(cotangent), self.wanted)
        by_bias = rows(cotangent).sum(0) if self.wanted[2] else None
        return None if by_input is None else by_input.reshape(inputs[0].shape), by_weight, by_bias


class _Accumulating:
    def __init__(self, inner: Kernel, accumulator: Format) -> None:
        self._inner = inner
        self._narrow = None if accumulator == FLOAT64 else accumulator

    def forward(self, *inputs: Tensor | None) -> Any:
        return self._run(self._inner.forward, *inputs)

    def backward(self, cotangent: Tensor, *inputs: Tensor | None) -> Any:
        return self._run(self._inner.backward, cotangent, *inputs)

    def _run(self, method: Callable[..., Any], *arguments: Tensor | None) -> Any:
        token = ACCUMULATOR.set(self._narrow)
        try:
            return method(*arguments)
        finally:
            ACCUMULATOR.reset(token)
