"""The ops of `truestep.impl.ops`, and their VJPs."""

from truestep.conformance.inputs.layouts import Placed
from truestep.conformance.targets.base import (
    Attributes,
    Inputs,
    Results,
    require_hardware_format,
)
from truestep.conformance.targets.numpy_library import NumpyLibrary
from truestep.conformance.targets.written_op import Scope, WrittenOp, signature_call
from truestep.core.signatures import OpSignature, Shapes


class ImplOp(WrittenOp):
    def __init__(self, op: OpSignature) -> None:
        from truestep.impl import ops

        super().__init__(op, NumpyLibrary(), Scope({"ops": ops}, ["from truestep.impl import ops"]))

    def call(self, inputs: Inputs, cotangent: Placed | None, attributes: Attributes) -> Results:
        for each in filter(None, inputs):
            require_hardware_format(each, "truestep.impl")
        return super().call(inputs, cotangent, attributes)

    def _expression(self, shapes: Shapes, attributes: Attributes, is_vjp: bool) -> str:
        function, leading = ("_vjp", ["cotangent"]) if is_vjp else ("", [])
        return signature_call(
            f"ops.{self.op.name}{function}", self.op, shapes, attributes, leading=leading
        )
