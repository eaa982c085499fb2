"""The bare call of a user's op, with its tensors in its own convention."""

from collections.abc import Sequence
from dataclasses import replace

from truestep.adapters.base import Attributes, Inputs, Results
from truestep.adapters.inputs.layouts import GuardedArray
from truestep.adapters.limits import Limits
from truestep.adapters.users.callee import Callee
from truestep.adapters.users.conventions import RESULT, TORCH
from truestep.adapters.written_op import Call, Library, Site, WrittenOp
from truestep.judge.arrays import Array
from truestep.judge.failure import Failure


class BoundOp(WrittenOp):
    keeps_format = False

    def __init__(self, callee: Callee, library: Library, limits: Limits) -> None:
        super().__init__(callee.op, library, callee.scope, limits)
        self.has_vjp &= library.name != "numpy" or callee.vjp is not None
        self._callee, self._convention = callee, callee.convention

    def _expression(self, site: Site) -> str:
        return self._callee.expression(site)

    def fit_values(self, inputs: Sequence[Array | None]) -> Sequence[Array | None]:
        pairs = zip(self.op.declared(len(inputs)), inputs, strict=True)
        return [x if x is None else self._convention.fit_values(each.name, x) for each, x in pairs]

    def _write(
        self, inputs: Inputs, cotangent: GuardedArray | None, attributes: Attributes
    ) -> Call:
        call = super()._write(inputs, cotangent, attributes)
        return replace(call, site=self._convention.their_site(call.site))

    def _run(self, call: Call) -> Results:
        results = super()._run(call)
        if self._convention is TORCH:
            return results
        # The row looks at its own arrays, which are not those that the target got.
        for name in (name for name, each in call.site.arrays.items() if not each.is_intact()):
            raise Failure("stray", f"the call wrote outside {name}")
        return [
            x if x is None else x.transpose(self._convention.our_order(name, x.ndim))
            for name, x in zip(_result_names(call), results, strict=True)
        ]

    def _lines(self, call: Call) -> list[str]:
        lines = super()._lines(call)
        method = "permute" if self._library.name == "torch" else "transpose"
        for at, name in enumerate(_result_names(call)):
            if name in self._convention.orders and name in (*call.wanted, RESULT):
                rank = call.site.arrays.get(name, call.site.example).array.ndim
                moved = f"results[{at}].{method}({self._convention.our_order(name, rank)})"
                lines.append(f"results = [*results[:{at}], {moved}, *results[{at + 1}:]]")
        return lines


def _result_names(call: Call) -> list[str]:
    """For each result, the array whose axes it has."""
    return [RESULT] if call.site.cotangent is None else list(call.site.inputs)
