"""One probe of a user's op."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from truestep.adapters.inputs.cases import OpCase
from truestep.adapters.probing import plain_arrays, plain_case, probe, problem_of
from truestep.adapters.users.bound_op import BoundOp
from truestep.adapters.users.callee import Callee
from truestep.adapters.written_op import Library, site_of


@dataclass(frozen=True)
class PlainCall:
    """At one rank, and with each aspect in one form."""

    callee: Callee
    library: Library
    dtype: Any
    rank: int
    forms: Mapping[str, str]

    @property
    def case(self) -> OpCase | None:
        forms = {name: (form,) for name, form in self.forms.items()}
        limits = replace(self.callee.limits, ranks=(self.rank,), forms=forms)
        return limits.fit(self.callee.op, plain_case(self.callee.op))

    @property
    def target(self) -> BoundOp:
        return BoundOp(self.callee, self.library, self.callee.limits)

    def run(self, is_vjp: bool = False) -> Any:
        assert self.case is not None
        return probe(self.callee.op, self.target.call, self.case, self.dtype, is_vjp)

    def raises(self, is_vjp: bool = False) -> bool:
        problem = problem_of(lambda: self.run(is_vjp))
        return problem is not None and problem.kind == "raised"

    def __str__(self) -> str:
        op, case = self.callee.op, self.case
        assert case is not None
        site = site_of(op, plain_arrays(op, case, self.dtype)[0], None, case.attributes)
        shapes = ", ".join(f"{name} {x.array.shape}" for name, x in site.present.items())
        return f"{self.callee.expression(site)} on {self.library} ({shapes})"
