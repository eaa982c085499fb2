"""Steps a rule that has sums or matrix products, one tensor at a time, on any device.

The CPU has a compiled loop for each pass. Elsewhere a pass runs as an ordinary elementwise update,
on operands that are spread out to one shape, and the array library takes the sums.
"""

import math
import signal
import threading
from array import array
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, Protocol

import numpy as np

from truestep.core.formats import FLOAT32, FLOAT64, Format
from truestep.core.shapes import Shape
from truestep.impl import interpreter
from truestep.impl.cpu.passes import CompiledPass
from truestep.impl.cuda.ops import launching
from truestep.impl.cuda.updates import bits
from truestep.impl.devices import CPU, Device
from truestep.impl.holding import computing_in, holder, unlocked
from truestep.impl.numbers import Array, DType
from truestep.impl.optim.engines import INTERPRETER, Engine
from truestep.impl.overlap import byte_bounds, reaches_into
from truestep.impl.stages import Pass, Product, Stages
from truestep.impl.tracing import Axes, Program

_GRADIENT = 1


class PassKernel(Protocol):
    def __call__(
        self, operands: list[Array], shape: Shape, coefficients: list[Any], key: int, index: int
    ) -> None:
        """The operands have three axes, in C order. `key` and `index` are as in a `Batch`."""


class _SpreadPass:
    """A `PassKernel` from an engine that has only elementwise updates."""

    def __init__(
        self, engine: Engine, program: Program, formats: Sequence[Format], arithmetic: Format
    ) -> None:
        self._engine, self._kernel = engine, engine.kernel(program, formats, arithmetic)
        self._stored = {operand for operand, _ in program.stores}
        self._sum_dtype = holder(FLOAT64 if arithmetic == FLOAT32 else arithmetic)

    def __call__(
        self, operands: list[Array], shape: Shape, coefficients: list[Any], key: int, index: int
    ) -> None:
        device, spread = self._engine.device, operands.copy()
        smaller = [at for at, each in enumerate(operands) if each.shape != shape]
        for at in smaller:
            spread[at] = device.xp.empty(shape, operands[at].dtype)
            if at not in self._stored:
                _copy(device, spread[at], operands[at])
        batch = self._engine.batch()
        batch.add(call := batch.add_call(self._kernel, coefficients), spread[0], spread[2:], index)
        batch.seal()
        batch.set_key(call, key)
        batch.set_gradients(spread[1:2])
        batch.run()
        for at in self._stored.intersection(smaller):
            out = operands[at]
            axes = tuple(axis for axis, length in enumerate(out.shape) if length == 1)
            sums = _cast(device, spread[at], self._sum_dtype).sum(axes, keepdims=True)
            _copy(device, out, _cast(device, sums, out.dtype))


def _copy(device: Device, target: Array, source: Array) -> None:
    if device is not CPU:
        target, source = bits(target), bits(source)
    target[...] = source


def _cast(device: Device, values: Array, dtype: DType) -> Array:
    if device is CPU:
        return values.astype(dtype, copy=False)
    return launching.converted(device, values, dtype)


def _multiply(device: Device, stage: Product, left: Array, right: Array, out: Array) -> None:
    pairs = zip((left, right), stage.transposed, strict=True)
    left, right = (x.mT if is_transposed else x for x, is_transposed in pairs)
    if device is not CPU:
        device.xp.matmul(left, right, out=out)
        return
    from truestep.impl.fused.rough_products import multiply  # it loads the ops

    for each in zip(left, right, out, strict=True):
        multiply(*each, is_symmetric=any(stage.transposed))


class StagedKernel:
    """`program` for operands that have these formats and axes."""

    def __init__(
        self,
        engine: Engine,
        program: Program,
        formats: Sequence[Format],
        arithmetic: Format,
        axes: Sequence[Axes],
    ) -> None:
        plan = Stages(program, axes)
        self._device, self._arithmetic, self._axes = engine.device, arithmetic, plan.axes
        self._stages, self._stored = plan.stages, [operand for operand, _ in program.stores]
        self._last_use = {x: at for at, stage in enumerate(plan.stages) for x in stage.places}

        def build(stage: Pass) -> PassKernel:
            own = [formats[x] if x < len(formats) else arithmetic for x in stage.places]
            if engine is INTERPRETER or engine.device is not CPU:
                return _SpreadPass(engine, stage.program, own, arithmetic)
            operands = [plan.axes[x] for x in stage.places]
            return CompiledPass(stage.program, own, operands, stage.axes)

        self._kernels = {at: build(x) for at, x in enumerate(plan.stages) if isinstance(x, Pass)}

    def read(self, coefficients: list[Any]) -> list[Any]:
        """Each pass reads them for itself."""
        return coefficients

    def run(self, operands: list[Array], coefficients: list[Any], key: int, index: int) -> None:
        device, dtype = self._device, holder(self._arithmetic)
        shape: Shape = (1, 1, *operands[0].shape)
        lengths = 1, math.prod(shape[:-2]), *shape[-2:]
        shapes = {axes: tuple(lengths[x] for x in axes) for axes in set(self._axes)}
        dense = [x if x.flags.c_contiguous else self._dense(x) for x in operands]
        arrays = {at: x.reshape(shapes[self._axes[at]]) for at, x in enumerate(dense)}
        with computing_in(self._arithmetic):
            for at, stage in enumerate(self._stages):
                for place in stage.places:
                    if place not in arrays:
                        arrays[place] = device.xp.empty(shapes[self._axes[place]], dtype)
                given = [arrays[place] for place in stage.places]
                if isinstance(stage, Product):
                    _multiply(device, stage, *given)
                else:
                    self._kernels[at](given, shapes[stage.axes], coefficients, key, index)
                arrays = {place: x for place, x in arrays.items() if self._last_use[place] > at}
        for at in self._stored:
            if dense[at] is not operands[at]:
                _copy(device, operands[at], dense[at])

    def _dense(self, operand: Array) -> Array:
        copy: Array = self._device.xp.empty(operand.shape, operand.dtype)
        _copy(self._device, copy, operand)
        return copy


class StagedBatch(interpreter.Batch):
    """As `engines.Batch` describes, but a buffer has the shape that its axes give it."""

    def __init__(self, device: Device) -> None:
        super().__init__()
        self._device = device

    def gradients_inside(self, edges: "array[int]") -> list[int]:
        numbered = enumerate(self._gradients)
        return [at for at, x in numbered if x.size and reaches_into(edges, *byte_bounds(x))]

    def run(self) -> None:
        pairs, self._gradients = zip(self._tensors, self._gradients, strict=True), ()
        with _uninterrupted(), np.errstate(all="ignore"), self._device.current():
            for (call, param, buffers, index), grad in pairs:
                if param.size:
                    own = unlocked(np.asarray(param)) if self._device is CPU else param
                    call.kernel.run([own, grad, *buffers], call.coefficients, call.key, index)


@contextmanager
def _uninterrupted() -> Iterator[None]:
    """Ctrl-C arrives after the whole step, as it does with one compiled kernel."""
    is_main = threading.current_thread() is threading.main_thread()
    if not (is_main and callable(handler := signal.getsignal(signal.SIGINT))):
        yield
        return
    arrived: list[Any] = []
    signal.signal(signal.SIGINT, lambda *arguments: arrived.append(arguments))
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, handler)
        if arrived:
            handler(*arrived[0])
