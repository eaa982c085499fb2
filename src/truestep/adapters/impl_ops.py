"""The ops of `truestep.impl.ops`, and their VJPs."""

from truestep.adapters.base import require_hardware_format
from truestep.adapters.limits import Limits
from truestep.adapters.numpy_library import NumpyLibrary
from truestep.adapters.written_op import Scope, Site, WrittenOp
from truestep.core.signatures import OpSignature


class ImplOp(WrittenOp):
    def __init__(self, op: OpSignature, limits: Limits | None = None) -> None:
        scope = Scope("from truestep.impl import ops")
        super().__init__(op, NumpyLibrary(), scope, limits or Limits())

    def _expression(self, site: Site) -> str:
        require_hardware_format(site.example, "truestep.impl")
        if site.cotangent is None:
            return site.as_declared(f"ops.{self.op.name}", site.attributes)
        return site.as_declared(f"ops.{self.op.name}_vjp", site.attributes, "cotangent")
