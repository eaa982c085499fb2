"""jax's own ops, and optax's losses."""

from dataclasses import replace

from truestep.adapters.base import Attributes, Inputs, Results
from truestep.adapters.inputs.layouts import GuardedArray
from truestep.adapters.jax_library import JaxLibrary
from truestep.adapters.jax_table import TABLE, Entry
from truestep.adapters.limits import Limits
from truestep.adapters.loading import require_installed
from truestep.adapters.probing import refusing_unsupported_formats
from truestep.adapters.written_op import Scope, Site, WrittenOp
from truestep.core.errors import UsageError
from truestep.core.signatures import OpSignature
from truestep.judge.failure import Refusal


def _not_listed(site: Site) -> str:
    raise Refusal(f"truestep knows no jax function for {site.op.name}")


class JaxOp(WrittenOp):
    def __init__(self, op: OpSignature, limits: Limits | None = None) -> None:
        self._entry = entry = TABLE.get(op.name, Entry(_not_listed))
        scope = Scope("import jax", "import jax.numpy as jnp")
        if entry.needs_optax:
            require_installed("optax", f"{op.name} in jax")
            scope.run("import optax")
        super().__init__(op, JaxLibrary(), scope, _narrowed(op, limits or Limits(), entry))
        if entry.is_composed:
            self.notes = [*self.notes, "jax has no such function, so this is a composition"]

    def call(
        self, inputs: Inputs, cotangent: GuardedArray | None, attributes: Attributes
    ) -> Results:
        return refusing_unsupported_formats(self, super().call, inputs, cotangent, attributes)

    def _expression(self, site: Site) -> str:
        return self._entry.write(site)


def _narrowed(op: OpSignature, limits: Limits, entry: Entry) -> Limits:
    for name, value in entry.held.items():
        read = op.attributes[name].read
        if read(name, limits.held.get(name, value)) != read(name, value):
            raise UsageError(f"jax's {op.name} has no {name}; it behaves as with {name}={value}")
    return replace(limits, held={**limits.held, **entry.held}, forms=entry.forms)
