"""Calls on NumPy arrays. NumPy has no autograd, so with a cotangent the call is the VJP itself."""

from typing import Any

from truestep.conformance.failure import Failure, require_array, target_code
from truestep.conformance.inputs.layouts import Placed
from truestep.conformance.targets.base import Results
from truestep.conformance.targets.scripts import numpy_imports, numpy_source
from truestep.conformance.targets.written_op import Call, Library, Scope


class NumpyLibrary(Library):
    name = "numpy"
    features = frozenset({"layouts", "negative-strides"})

    def run(self, call: Call, scope: Scope) -> Results:
        arguments = _arguments(call)
        function = scope.function(list(arguments), call.expression)
        with target_code():
            result = function(*(each.array for each in arguments.values()))
        if call.cotangent is None:
            return [require_array("the result", result)]
        return _gradients(call, result)

    def imports(self, call: Call) -> list[str]:
        return max(map(numpy_imports, call.present.values()), key=len)

    def lines(self, call: Call) -> list[str]:
        lines = [f"{name} = {numpy_source(each)}" for name, each in _arguments(call).items()]
        results = f"[{call.expression}]" if call.cotangent is None else call.expression
        return [*lines, f"results = {results}"]


def _arguments(call: Call) -> dict[str, Placed]:
    return call.present | ({} if call.cotangent is None else {"cotangent": call.cotangent})


def _gradients(call: Call, result: Any) -> Results:
    """A None where a gradient is wanted is a failure."""
    if not isinstance(result, tuple | list) or len(result) != len(call.inputs):
        raise Failure("form", f"the VJP must give one entry for each of {', '.join(call.inputs)}")
    found = dict(zip(call.inputs, result, strict=True))
    return call.spread([require_array(f"the gradient of {x}", found[x]) for x in call.wanted])
