"""torch's `attn_mask` and `enable_gqa`, for a user's attention that names them.

The op has neither. But a triangular mask must give causal attention, and grouped queries must give
what repeated keys and values do, so each is another way to write a call that the op has.
"""

import copy
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from truestep.adapters.inputs.cases import OpCase
from truestep.adapters.inputs.layouts import place
from truestep.adapters.limits import Limits
from truestep.adapters.op_calls import CallSite, plain_arrays, problem_of
from truestep.adapters.users.arguments import Variable
from truestep.adapters.users.conventions import TORCH
from truestep.adapters.users.target import BoundOp, PlainCall
from truestep.adapters.watching import FATAL_KINDS
from truestep.bounds.verdict import Tally
from truestep.core import families
from truestep.core.formats import get_format
from truestep.core.profiles import resolve_profile
from truestep.judge.arrays import Array
from truestep.judge.failure import Failure
from truestep.judge.ops import OpCall, judge_op

_MOST_WORK = 2048
_XP = "query.__array_namespace__()"
# For torch and for the other libraries: True where a query may look, True where not, and added.
_MASKS = {
    True: (
        "query.new_ones({}, dtype=bool).tril()",
        "query.new_ones({}, dtype=bool).triu(1)",
        "query.new_full({}, float('-inf')).triu(1)",
    ),
    False: (
        f"{_XP}.tril({_XP}.ones({{}}, bool))",
        f"{_XP}.triu({_XP}.ones({{}}, bool), 1)",
        f"{_XP}.triu({_XP}.full({{}}, float('-inf'), query.dtype), 1)",
    ),
}


class _Rewritten(BoundOp):
    """The target on a few small cases, with one more argument."""

    argument: str

    def __init__(self, taken: PlainCall, limits: Limits, value: Any) -> None:
        super().__init__(taken.callee, taken.library, limits)
        self._taken, self._value = taken, value

    def fit(self, case: OpCase) -> OpCase | None:
        is_plain = case.values in ("ones", "small") and set(case.layouts) <= {"contiguous"}
        is_small = 0 < self.op.work(case.shapes, case.attributes) <= _MOST_WORK
        has_elements = all(0 not in each for each in case.shapes if each)
        return super().fit(case) if is_plain and is_small and has_elements else None

    def problem(self) -> Failure | None:
        """With one plain call."""
        dtype, plain = self._taken.dtype, OpCase(((1, 4, 4, 4),) * 3)
        if (case := self.fit(plain)) is None:
            return Failure("raised", "no case fits")
        placed = plain_arrays(self.op, case, dtype)[0]
        inputs = self.fit_values([x if x is None else x.array for x in placed])

        def judge() -> None:
            results = self.call(
                [x if x is None else place(x) for x in inputs], None, case.attributes
            )
            assumed = resolve_profile(None, get_format(dtype))
            judge_op(OpCall(self.op, inputs, case.attributes), results, assumed, Tally(), 1)

        return problem_of(judge)

    def _with(self, value: Any, site: CallSite) -> str:
        callee = copy.copy(self._callee)
        first, *others = callee.bound
        callee.bound = [replace(first, extra={**first.extra, self.argument: value}), *others]
        return callee.expression(site)


class _Masked(_Rewritten):
    argument = "attn_mask"

    def fit(self, case: OpCase) -> OpCase | None:
        fitted = super().fit(case)
        return fitted and replace(fitted, attributes={**fitted.attributes, "is_causal": True})

    def _expression(self, site: CallSite) -> str:
        query, key, _ = site.shapes
        mask = self._value.format((*[1] * (len(query) - 2), query[-2], key[-2]))
        return self._with(Variable(mask), replace(site, given={**site.given, "is_causal": False}))


class _Grouped(_Rewritten):
    """Of four heads, each two share a key and a value, and the target gets one of them."""

    argument = "enable_gqa"

    def fit(self, case: OpCase) -> OpCase | None:
        shapes = tuple(each and (1, 4, *each[-2:]) for each in case.shapes)
        fitted = super().fit(replace(case, shapes=shapes))
        return fitted if fitted and fitted.shapes[0] and fitted.shapes[0][:2] == (1, 4) else None

    def fit_values(self, inputs: Sequence[Array | None]) -> Sequence[Array | None]:
        query, *shared = inputs
        return [query, *(x if x is None else np.repeat(x[:, ::2], 2, 1) for x in shared)]

    def _expression(self, site: CallSite) -> str:
        heads = "[:, ::2]" if self._convention is TORCH else "[:, :, ::2]"
        dense = f"{heads}.{'contiguous' if self.is_torch else 'copy'}()"
        return f"(lambda key, value: {self._with(self._value, site)})(key{dense}, value{dense})"


def _is_fault(problem: Failure) -> bool:
    return problem.violation is not None or problem.kind in FATAL_KINDS


def rewritten_calls(taken: PlainCall, limits: Limits) -> Iterator[tuple[str, BoundOp]]:
    """Each argument that can be judged, with its target. One that the target refuses cannot."""
    callee = taken.callee
    names = [x.name for x in callee.bound[0].unbound] * (callee.op.family is families.ATTENTION)
    if "attn_mask" in names and not limits.held.get("is_causal"):
        forms = [_Masked(taken, limits, each) for each in _MASKS[taken.library.name == "torch"]]
        problems = [each.problem() for each in forms]
        right = [form for form, x in zip(forms, problems, strict=True) if x is None]
        wrong = [form for form, x in zip(forms, problems, strict=True) if x and _is_fault(x)]
        yield from (("attn_mask", each) for each in (right or wrong)[:1])
    if "enable_gqa" in names:
        grouped, ungrouped = (_Grouped(taken, limits, each) for each in (True, False))
        grouped.has_vjp = False  # the gradients of shared heads are summed
        problem, without = grouped.problem(), ungrouped.problem()
        # An error that the argument does not change shows that it is ignored.
        if not problem or _is_fault(problem) or (without and without.problem == problem.problem):
            yield "enable_gqa", grouped
