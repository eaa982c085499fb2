"""Ops as functions of NumPy arrays: ours, with their VJPs, or a user's."""

import inspect
from collections.abc import Mapping, Sequence
from typing import Any

from truestep.conformance.arrays import Array
from truestep.conformance.failure import Refusal, require_array, target_code
from truestep.conformance.inputs.layouts import Placed
from truestep.conformance.targets.base import OpTarget, require_hardware_format
from truestep.conformance.targets.binding import Origin
from truestep.conformance.targets.scripts import keywords_source, numpy_imports, numpy_source
from truestep.core.errors import UsageError
from truestep.core.signatures import OpSignature


class NumpyOp(OpTarget):
    """`forward(*inputs, **attributes)`, and `vjp(cotangent, *inputs, **attributes)` if given."""

    def __init__(self, op: OpSignature, forward: Origin, vjp: Origin | None = None) -> None:
        super().__init__(op)
        self._forward, self._vjp = forward, vjp
        self.has_vjp = vjp is not None
        self._names = _attribute_names(forward, op)

    def call(
        self, inputs: Sequence[Placed], cotangent: Placed | None, attributes: Mapping[str, Any]
    ) -> list[Array]:
        origin, placed, keywords = self._arguments(inputs, cotangent, attributes)
        with target_code():
            result = origin.value(*(each.array for each in placed), **keywords)
            results = [result] if cotangent is None else list(result)
        return [require_array("a result", each) for each in results]

    def source(
        self, inputs: Sequence[Placed], cotangent: Placed | None, attributes: Mapping[str, Any]
    ) -> list[str]:
        origin, placed, keywords = self._arguments(inputs, cotangent, attributes)
        call = f"{origin.name}(*inputs{keywords_source(keywords)})"
        return [
            *numpy_imports(inputs[0]),
            *origin.imports,
            f"inputs = [{', '.join(map(numpy_source, placed))}]",
            f"results = [{call}]" if cotangent is None else f"results = {call}",
        ]

    def _arguments(
        self, inputs: Sequence[Placed], cotangent: Placed | None, attributes: Mapping[str, Any]
    ) -> tuple[Origin, Sequence[Placed], dict[str, Any]]:
        for name, value in attributes.items():
            if name not in self._names and value != self.op.attributes[name]:
                raise Refusal(f"the signature does not name {name}")
        keywords = {name: value for name, value in attributes.items() if name in self._names}
        if cotangent is None or self._vjp is None:
            return self._forward, inputs, keywords
        return self._vjp, [cotangent, *inputs], keywords


def _attribute_names(origin: Origin, op: OpSignature) -> set[str]:
    """The attributes that the function names. It must take the op's inputs by position."""
    try:
        signature = inspect.signature(origin.value)
    except (TypeError, ValueError):
        return set()  # a built-in that publishes no signature
    names = set(op.attributes) & set(signature.parameters)
    try:
        signature.bind(*op.inputs, **dict.fromkeys(names))
    except TypeError as error:
        wanted = f"{op.name}({', '.join(op.inputs)})"
        raise UsageError(f"{origin.name} cannot be called as {wanted}: {error}") from None
    return names


class ImplOp(NumpyOp):
    """An op of `truestep.impl.ops`."""

    def call(
        self, inputs: Sequence[Placed], cotangent: Placed | None, attributes: Mapping[str, Any]
    ) -> list[Array]:
        require_hardware_format(inputs[0], "truestep.impl")
        return super().call(inputs, cotangent, attributes)
