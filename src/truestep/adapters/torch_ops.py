"""torch's own ops."""

from typing import Any

from truestep.adapters.limits import Limits
from truestep.adapters.torch_library import TorchLibrary
from truestep.adapters.written_op import Scope, Site, WrittenOp, written_out
from truestep.core import families
from truestep.core.signatures import OpSignature


class TorchOp(WrittenOp):
    def __init__(self, op: OpSignature, limits: Limits | None = None) -> None:
        super().__init__(op, TorchLibrary(), Scope("import torch"), limits or Limits())

    def _expression(self, site: Site) -> str:
        return site.as_declared(f"torch.{self.op.torch_name}", _as_torch_takes(site))


def _as_torch_takes(site: Site) -> dict[str, Any]:
    attributes = written_out(site)
    if site.op.family is families.MASKED:
        p = attributes.pop("p")
        attributes["scale"] = 0.0 if p == 1 else 1 / (1 - p)
    if site.op.family is families.SELECTION and not site.resolved["dim"]:
        attributes["dim"] = tuple(range(len(site.shapes[0]))) or 0
    return attributes
