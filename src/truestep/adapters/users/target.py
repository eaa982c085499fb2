"""A user's op as a target."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from truestep.adapters.base import Attributes, Inputs, Results
from truestep.adapters.inputs.cases import OpCase
from truestep.adapters.inputs.layouts import GuardedArray, place
from truestep.adapters.limits import Limits
from truestep.adapters.probing import probe, problem_of, refusing_unsupported_formats
from truestep.adapters.users.bound_op import BoundOp
from truestep.adapters.users.callee import Callee
from truestep.adapters.watching import FATAL_KINDS
from truestep.adapters.written_op import Library, Site, site_of
from truestep.judge.failure import Failure, Refusal, require_form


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

    def call(
        self, inputs: Inputs, cotangent: GuardedArray | None, attributes: Attributes
    ) -> Results:
        site, bare = site_of(self.op, inputs, cotangent, attributes), super().call
        try:
            results = refusing_unsupported_formats(
                self, bare, inputs, cotangent, attributes, self._plain
            )
            if cotangent is None and results[0] is not None:
                shape = self.op.output_shape(site.shapes, attributes)
                require_form("the result", results[0], shape, None)
        except Failure as failure:
            if failure.kind in FATAL_KINDS:  # no other call was tried, so there is no hint
                raise
            if failure.kind == "raised" and (untaken := self._untaken(site)):
                raise Refusal(f"it raises on {untaken}") from None
            raise replace(failure, problem=failure.problem + self._hint(site)) from failure
        return results

    def _untaken(self, site: Site) -> str | None:
        """What the forward does not offer here. A backward must take whatever its forward does."""
        inputs = list(site.inputs.values())
        if self._takes(inputs, site.given):
            return None
        if edge := _edge(site):
            return edge
        is_plain = all(each.layout == "contiguous" for each in site.present.values())
        if not is_plain and self._takes([x and place(x.array) for x in inputs], site.given):
            return "an input that is not contiguous and aligned"
        return None

    def _takes(self, inputs: Inputs, attributes: Attributes) -> bool:
        try:
            super().call(inputs, None, attributes)
        except (Failure, Refusal):
            return False
        return True

    def _hint(self, site: Site) -> str:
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

    def _works(self, site: Site, limits: Limits) -> bool:
        case = limits.fit(self.op, OpCase(tuple(site.shapes), attributes=site.given))
        dtype, is_vjp = site.example.array.dtype, site.cotangent is not None
        if case is None:
            return False
        return problem_of(partial(probe, self.op, super().call, case, dtype, is_vjp)) is None


def _edge(site: Site) -> str | None:
    """NumPy and jax refuse much here that torch allows, such as an axis of a scalar."""
    if any(not each.array.size for each in site.present.values()):
        return "an empty input"
    return None if all(each.array.ndim for each in site.present.values()) else "a scalar"
