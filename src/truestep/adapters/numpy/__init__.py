"""Calls on NumPy or CuPy arrays. They have no autograd, so with a cotangent the call is the VJP."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from truestep.adapters.base import Results, require_hardware_format, require_own
from truestep.adapters.devices import current_device, transferring
from truestep.adapters.inputs.layouts import GuardedArray
from truestep.adapters.limits import Limits
from truestep.adapters.op_calls import Call, Library, Scope, Site, WrittenOp
from truestep.adapters.transcript import numpy_imports, numpy_source, view_source
from truestep.adapters.watching import target_code
from truestep.core.signatures import OpSignature
from truestep.impl.devices import get_device
from truestep.judge.arrays import Array
from truestep.judge.failure import Failure


class NumpyLibrary(Library):
    name = "numpy"
    features = frozenset({"layouts", "negative-strides"})

    def __init__(self, order: Sequence[str] | None = None) -> None:
        """`order` lists the inputs as a VJP returns their gradients, if not as the op has them."""
        self._order = order

    def __str__(self) -> str:
        return super().__str__() if current_device() == "cpu" else "cupy arrays"

    def run(self, call: Call, scope: Scope) -> Results:
        arguments = call.site.arrays
        function = scope.function(list(arguments), call.expression)
        given, kinds = list(map(as_array, arguments.values())), array_kinds()
        with target_code():
            result = function(*given)
        if call.site.cotangent is None:
            return [require_own("the result", result, kinds)]
        found = self._by_name(call, result)
        return call.spread(
            [require_own(f"the gradient of {x}", found[x], kinds) for x in call.wanted]
        )

    def _by_name(self, call: Call, result: Any) -> dict[str, Any]:
        order = self._order or list(call.site.inputs)
        if isinstance(result, array_kinds()) and len(call.wanted) == 1:
            return {call.wanted[0]: result}
        if not isinstance(result, tuple | list) or len(result) != len(order):
            raise Failure("form", f"the VJP must return one entry for each of {', '.join(order)}")
        return dict(zip(order, result, strict=True))

    def imports(self, site: Site) -> list[str]:
        return numpy_imports(site.example)

    def lines(self, call: Call) -> list[str]:
        lines = [f"{name} = {numpy_source(x)}" for name, x in call.site.arrays.items()]
        if call.site.cotangent is None:
            return [*lines, f"results = [{call.expression}]"]
        if self._order is None and len(call.wanted) > 1:
            return [*lines, f"results = {call.expression}"]
        order = self._order or list(call.site.inputs)
        entries = [f"grads[{order.index(name)}]" for name in call.wanted]
        if len(entries) == 1:
            entries = [f"{entries[0]} if isinstance(grads, (tuple, list)) else grads"]
        listed = ", ".join(map(str, call.spread(entries)))
        return [*lines, f"grads = {call.expression}", f"results = [{listed}]"]


def array_kinds() -> tuple[type, ...]:
    """The types that such a target's results may have."""
    device = current_device()
    return (np.ndarray, np.generic) if device == "cpu" else (get_device(device).xp.ndarray,)


def moved(values: Array) -> Any:
    with transferring():
        return get_device(current_device()).put(values)


def as_array(placed: GuardedArray) -> Any:
    """With the same strides and offset, in the same memory or in a copy of all of it."""
    if current_device() == "cpu":
        return placed.array
    buffer = moved(placed.buffer)
    placed.follow(buffer)
    if placed.layout == "expanded":
        cell = buffer[placed.offset : placed.offset + 1].reshape(())
        return get_device(current_device()).xp.broadcast_to(cell, placed.array.shape)
    return eval(f"buffer{view_source(placed)}", {"buffer": buffer})


class ImplOp(WrittenOp):
    def __init__(self, op: OpSignature, limits: Limits | None = None) -> None:
        scope = Scope("from truestep.impl import ops")
        super().__init__(op, NumpyLibrary(), scope, limits or Limits())

    def _expression(self, site: Site) -> str:
        require_hardware_format(site.example, "truestep.impl")
        if site.cotangent is None:
            return site.as_declared(f"ops.{self.op.name}", site.attributes)
        return site.as_declared(f"ops.{self.op.name}_vjp", site.attributes, "cotangent")
