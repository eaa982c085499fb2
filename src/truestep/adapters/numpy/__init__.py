"""Code for NumPy arrays, which on a GPU is given CuPy's: a user's, and `truestep.impl`.

These arrays have no autograd, so an op's call with a cotangent is a call of its VJP.
"""

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from truestep.adapters.base import (
    OpTarget,
    OptimizerTarget,
    Results,
    require_hardware_format,
    require_own,
)
from truestep.adapters.binding import Names, bind
from truestep.adapters.devices import current_device, transferring
from truestep.adapters.inputs.layouts import SENTINEL, GuardedArray
from truestep.adapters.libraries import Library
from truestep.adapters.limits import Limits
from truestep.adapters.loading import Origin
from truestep.adapters.numpy.optimizers import FunctionTarget, ImplTarget
from truestep.adapters.op_calls import CallSite, WrittenCall, WrittenOp
from truestep.adapters.transcript import Scope, Transcript, array_source
from truestep.core.options import Options
from truestep.core.signatures import OpSignature
from truestep.impl.devices import get_device
from truestep.judge.arrays import is_discrete
from truestep.judge.failure import Failure
from truestep.spec.optim.rule import Rule

_CUPY_IMPORTS = {
    "cpu": (),
    "cuda": ("import cupy",),
    "cuda-host": ("from truestep.impl.cuda.host import namespace as cupy",),
}


class NumpyLibrary(Library):
    name, has_ops = "numpy", True
    features = frozenset({"layouts", "negative-strides"})
    optimizer_module = ("truestep.impl.optim", "optim", "from truestep.impl import optim")

    def __str__(self) -> str:
        return super().__str__() if current_device() == "cpu" else "cupy arrays"

    def require_device(self) -> None:
        get_device(current_device())

    def array(self, placed: GuardedArray) -> Any:
        """In the same memory, or on a GPU in a copy of all of it."""
        if current_device() == "cpu":
            return placed.array
        device = get_device(current_device())
        with transferring():
            buffer = device.put(placed.buffer)
        placed.follow(buffer)
        if placed.layout == "expanded":
            cell = buffer[placed.offset : placed.offset + 1].reshape(())
            return device.xp.broadcast_to(cell, placed.array.shape)
        return eval(f"buffer{_view_source(placed)}", {"buffer": buffer})

    def source(self, placed: GuardedArray) -> str:
        array, is_on_cpu = placed.array, current_device() == "cpu"
        if placed.layout == "expanded":
            module = "np" if is_on_cpu else "cupy"
            return f"{module}.broadcast_to({self.source(placed.cell)}, {array.shape})"
        dtype = f"{_module_of(array.dtype)}.{array.dtype}"
        values = array_source("np.array", array, dtype)
        if placed.layout == "contiguous" or not array.size:
            return values if is_on_cpu else f"cupy.asarray({values})"
        buffer = f"np.full({placed.buffer.size}, {SENTINEL}, {dtype})"
        where = f"{placed.offset * array.itemsize}, {array.strides}"
        copy = "ceil" if is_discrete(array) else "positive"  # which refuses booleans
        filled = f"np.{copy}({values}, out=np.ndarray({array.shape}, {dtype}, {buffer}, {where}))"
        return filled if is_on_cpu else f"cupy.asarray({filled}.base){_view_source(placed)}"

    def imports(self) -> tuple[str, ...]:
        return ("import numpy as np", *_CUPY_IMPORTS[current_device()])

    def preamble(self, dtypes: Collection[np.dtype[Any]]) -> Sequence[str]:
        return [*["import ml_dtypes"] * ("ml_dtypes" in map(_module_of, dtypes)), *self.imports()]

    def array_types(self) -> tuple[type, ...]:
        device = current_device()
        return (np.ndarray, np.generic) if device == "cpu" else (get_device(device).xp.ndarray,)

    def op(self, op: OpSignature, limits: Limits) -> OpTarget:
        return ImplOp(op, limits)

    def op_lines(self, call: WrittenCall) -> list[str]:
        if call.site.cotangent is None:
            return [call.results_line(call.expression)]
        order = call.order or list(call.site.inputs)
        entries = [f"grads[{order.index(name)}]" for name in call.wanted]
        if len(entries) == 1:
            entries = [f"{entries[0]} if isinstance(grads, (tuple, list)) else grads"]
        return [f"grads = {call.expression}", call.spread_line(entries)]

    def run_op(self, call: WrittenCall, scope: Scope) -> Results:
        transcript, kinds = Transcript(self, scope), self.array_types()
        transcript.names |= {name: self.array(x) for name, x in call.site.arrays.items()}
        transcript.run(self.op_lines(call)[0])
        if call.site.cotangent is None:
            return call.results(transcript.names["results"], kinds)
        grads, order = transcript.names["grads"], call.order or list(call.site.inputs)
        if isinstance(grads, kinds) and len(call.wanted) == 1:
            grads, order = [grads], call.wanted
        extra = {x.name for x in call.site.op.inputs if x.is_extra} - {*call.wanted}
        needed = [name for name in order if name not in extra]
        if not isinstance(grads, tuple | list) or not len(needed) <= len(grads) <= len(order):
            raise Failure("form", f"the VJP must return one entry for each of {', '.join(needed)}")
        found = dict(zip(order, grads, strict=False))
        return call.spread(
            [require_own(f"the gradient of {x}", found.get(x), kinds) for x in call.wanted]
        )

    def own_targets(
        self, rule: Rule, settings: Options, renames: Names
    ) -> Mapping[str, OptimizerTarget | str]:
        binding = bind(self.optimizer(rule), rule, settings, renames)
        return {"": ImplTarget(replace(binding, advice=None))}

    def users_target(
        self, origin: Origin, rule: Rule, settings: Options, renames: Names
    ) -> OptimizerTarget:
        kind = ImplTarget if origin.is_class else FunctionTarget
        return kind(bind(origin, rule, settings, renames))


LIBRARY = NumpyLibrary()


class ImplOp(WrittenOp):
    """An op of `truestep.impl.ops`, and its VJP."""

    def __init__(self, op: OpSignature, limits: Limits | None = None) -> None:
        super().__init__(op, LIBRARY, Scope(), limits or Limits())
        self._scope.include("from truestep.impl import ops")

    def _expression(self, site: CallSite) -> str:
        require_hardware_format(site.example, "truestep.impl")
        if site.cotangent is None:
            return site.as_declared(f"ops.{self.op.name}", site.attributes)
        return site.as_declared(f"ops.{self.op.name}_vjp", site.attributes, "cotangent")


def _module_of(dtype: np.dtype[Any]) -> str:
    is_builtin = dtype.kind in "iub" or (dtype.kind == "f" and dtype.itemsize > 1)
    return "np" if is_builtin else "ml_dtypes"


def _view_source(placed: GuardedArray) -> str:
    """The subscripts and calls that take the array out of its buffer."""
    shape, size, first = placed.array.shape, placed.array.size, placed.offset
    if size and shape and placed.layout == "strided":
        rows = (*shape[:-1], 2 * shape[-1] + 1)
        return f"[{first}:{first + math.prod(rows)}].reshape({rows})[..., :-1:2]"
    if size and shape and placed.layout == "reversed":
        backwards = ", ".join(["::-1"] * len(shape))
        return f"[{first - size + 1}:{first + 1}].reshape({shape})[{backwards}]"
    if placed.layout == "transposed":
        return f"[{first}:{first + size}].reshape({shape[::-1]}).T"
    return f"[{first}:{first + size}].reshape({shape})"
