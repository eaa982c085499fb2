"""A user's op as a target: its bare call, a probe of it, and the call that the suite judges."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from truestep.adapters.base import Attributes, Cotangent, Inputs, Results
from truestep.adapters.inputs.cases import OpCase
from truestep.adapters.inputs.layouts import place
from truestep.adapters.libraries import Library
from truestep.adapters.limits import Limits
from truestep.adapters.op_calls import (
    CallSite,
    WrittenCall,
    WrittenOp,
    plain_arrays,
    plain_case,
    probe,
    problem_of,
    refusing_unsupported_formats,
    require_shapes,
    site_of,
)
from truestep.adapters.users.callee import Callee, gradient_order
from truestep.adapters.users.conventions import RESULT, TORCH
from truestep.adapters.watching import FATAL_KINDS
from truestep.judge.arrays import Array
from truestep.judge.failure import Failure, Refusal


class BoundOp(WrittenOp):
    keeps_format = False

    def __init__(self, callee: Callee, library: Library, limits: Limits) -> None:
        super().__init__(callee.op, library, callee.scope, limits)
        self.has_vjp &= library.name != "numpy" or callee.vjp is not None
        self._callee, self._convention = callee, callee.convention
        self.draws_dropout = callee.draws_dropout
        self._order = gradient_order(callee) if library.name == "numpy" else None

    def _expression(self, site: CallSite) -> str:
        is_forward = site.cotangent is None or not self._callee.vjp
        return self._callee.expression(site) + "[0]" * (self._callee.gives_more and is_forward)

    def fit_values(self, inputs: Sequence[Array | None]) -> Sequence[Array | None]:
        pairs = zip(self.op.declared(len(inputs)), inputs, strict=True)
        return [x if x is None else self._convention.fit_values(each.name, x) for each, x in pairs]

    def _write(self, inputs: Inputs, cotangent: Cotangent, attributes: Attributes) -> WrittenCall:
        call = super()._write(inputs, cotangent, attributes)
        return replace(call, site=self._convention.their_site(call.site), order=self._order)

    def _run(self, call: WrittenCall) -> Results:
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

    def _lines(self, call: WrittenCall) -> list[str]:
        lines = super()._lines(call)
        method = "permute" if self._library.name == "torch" else "transpose"
        for at, name in enumerate(_result_names(call)):
            if name in self._convention.orders and name in (*call.wanted, RESULT):
                rank = call.site.arrays.get(name, call.site.example).array.ndim
                moved = f"results[{at}].{method}({self._convention.our_order(name, rank)})"
                lines.append(f"results = [*results[:{at}], {moved}, *results[{at + 1}:]]")
        return lines


def _result_names(call: WrittenCall) -> list[str]:
    """For each result, the array whose axes it has."""
    site = call.site
    return [RESULT, *site.op.outputs[1:]] if site.cotangent is None else list(site.inputs)


class UsersOp(BoundOp):
    """Tells what it does not offer from what it gets wrong. `plain` is a case that it took."""

    def __init__(
        self,
        callee: Callee,
        library: Library,
        limits: Limits,
        plain: OpCase,
        notes: Sequence[str],
        causes: Sequence[str],
    ) -> None:
        super().__init__(callee, library, limits)
        self.notes, self.causes = [*notes, *self.notes], causes
        self._plain = plain

    def call(self, inputs: Inputs, cotangent: Cotangent, attributes: Attributes) -> Results:
        site, bare = site_of(self.op, inputs, cotangent, attributes), super().call
        try:
            results = refusing_unsupported_formats(
                self, bare, inputs, cotangent, attributes, self._plain
            )
            if cotangent is None:
                require_shapes(self.op, results, self.op.output_shapes(site.shapes, attributes))
        except Failure as failure:
            if failure.kind in FATAL_KINDS:  # no other call was tried, so there is no hint
                raise
            if failure.kind == "raised" and (untaken := self._untaken(site)):
                raise Refusal(f"it raises on {untaken}") from None
            raise replace(failure, problem=failure.problem + self._hint(site)) from failure
        return results

    def _untaken(self, site: CallSite) -> str | None:
        """What the forward does not offer here. A backward must take whatever its forward does."""
        inputs = list(site.inputs.values())
        if self._takes(inputs, site.given):
            return None
        if edge := _edge(site):
            return edge
        is_plain = all(each.layout == "contiguous" for each in site.present.values())
        if not is_plain and self._takes([x and place(x.array) for x in inputs], site.given):
            return "an input that is not contiguous and aligned"
        used = [name for name in site.extras if name not in (*self.limits.held, "dropout_mask")]
        if "enable_gqa" in used and self._ignores_groups(inputs, site.given):
            return None
        return " with ".join(used + ["is_causal"] * site.resolved["is_causal"]) if used else None

    def _ignores_groups(self, inputs: Inputs, attributes: Attributes) -> bool:
        """An error that `enable_gqa` does not change shows that it is ignored."""
        call = partial(BoundOp.call, self, inputs, None)
        on, off = (
            problem_of(partial(call, {**attributes, "enable_gqa": x})) for x in (True, False)
        )
        is_grouped = len({each.array.shape[:-2] for each in inputs[:2] if each}) > 1
        return bool(is_grouped and on and off and on.problem == off.problem)

    def _takes(self, inputs: Inputs, attributes: Attributes) -> bool:
        return problem_of(partial(super().call, inputs, None, attributes)) is None

    def _hint(self, site: CallSite) -> str:
        """Each limit is named only if the same call then gets through."""
        plain, hints = self._plain, []
        if len(site.shapes[0]) != (rank := len(plain.shapes[0] or ())):
            limits = replace(self.limits, ranks=(rank,))
            hints += [f"one rank, give --rank {rank}"] * self._works(site, limits)
        usual = {name: x.default for name, x in self.op.attributes.items()} | dict(plain.attributes)
        if "dim" in usual and site.attributes["dim"] != usual["dim"]:
            limits = replace(self.limits, held={**self.limits.held, "dim": usual["dim"]})
            hints += [f"one axis, give --set dim={usual['dim']}"] * self._works(site, limits)
        return f" (if it takes only {'; if only '.join(hints)})" if hints else ""

    def _works(self, site: CallSite, limits: Limits) -> bool:
        case = limits.fit(self.op, OpCase(tuple(site.shapes), attributes=site.given))
        dtype, is_vjp = site.example.array.dtype, site.cotangent is not None
        if case is None:
            return False
        return problem_of(partial(probe, self.op, super().call, case, dtype, is_vjp)) is None


def _edge(site: CallSite) -> str | None:
    """NumPy and jax refuse much here that torch allows, such as an axis of a scalar."""
    if any(not each.array.size for each in site.present.values()):
        return "an empty input"
    return None if all(each.array.ndim for each in site.present.values()) else "a scalar"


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
