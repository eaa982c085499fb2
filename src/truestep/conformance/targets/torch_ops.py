"""torch's own ops."""

import math
from typing import Any

import torch

from truestep.conformance.targets.base import Attributes
from truestep.conformance.targets.torch_library import TorchLibrary
from truestep.conformance.targets.written_op import Scope, WrittenOp, signature_call
from truestep.core import families
from truestep.core.signatures import OpSignature, Shapes


class TorchOp(WrittenOp):
    def __init__(self, op: OpSignature) -> None:
        super().__init__(op, TorchLibrary(), Scope({"torch": torch}, ()))

    def _expression(self, shapes: Shapes, attributes: Attributes, is_vjp: bool) -> str:
        spelled = _as_torch_spells(self.op, shapes, attributes)
        return signature_call(f"torch.{self.op.torch_name}", self.op, shapes, spelled)


def _as_torch_spells(op: OpSignature, shapes: Shapes, attributes: Attributes) -> dict[str, Any]:
    """The attributes, with what we leave to a None written out."""
    spelled, resolved = dict(attributes), op.resolve(attributes)
    if op.family is families.MASKED:
        p = spelled.pop("p")
        spelled["scale"] = 0.0 if p == 1 else 1 / (1 - p)
    if op.family is families.SELECTION and not resolved["dim"]:
        spelled["dim"] = tuple(range(len(shapes[0] or ()))) or 0
    if op.family is families.NORM:
        spelled["normalized_shape"] = families.normalized_shape(shapes, resolved)
    if op.family is families.RESHAPE:
        spelled["shape"] = resolved["shape"]
    if spelled.get("threshold", 0) is None:
        spelled["threshold"] = math.inf
    return spelled
