"""Plain calls that show how a user's attention reads its mask, and what else it takes.

Code gives `mask` several meanings. One that it follows consistently is taken as meant, and is
reported. Under any other wrong result, the rows fail.
"""

import copy
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from truestep.adapters.attention import ADDITIVE, BOOLEAN, EMPTY_ROWS, KEPT, MASK
from truestep.adapters.inputs.cases import OpCase
from truestep.adapters.inputs.layouts import place
from truestep.adapters.limits import Limits
from truestep.adapters.op_calls import plain_arrays, problem_of
from truestep.adapters.users.callee import Callee
from truestep.adapters.users.target import PlainCall
from truestep.bounds.verdict import Tally
from truestep.core.errors import UsageError
from truestep.core.formats import get_format
from truestep.core.op_table import ATTENTION_WITH_LSE
from truestep.core.profiles import resolve_profile
from truestep.judge.arrays import Array, floats, same_values
from truestep.judge.failure import Failure, Refusal
from truestep.judge.ops import OpCall, judge_op


@dataclass
class Findings:
    limits: Limits
    notes: list[str] = field(default_factory=list)
    causes: list[str] = field(default_factory=list)

    def leave_out(self, kind: str, note: str) -> None:
        if kind not in self.limits.without:
            self.limits = replace(self.limits, without=self.limits.without | {kind})
            self.notes.append(note)


class _Probe:
    """One small call, which is repeated with other masks."""

    def __init__(self, taken: PlainCall, case: OpCase) -> None:
        self.taken, self.case, self._op = taken, case, taken.callee.op
        placed, self._cotangent = plain_arrays(self._op, case, taken.dtype)
        self._inputs = [None if each is None else each.array for each in placed]

    def run(self, mask: Array | None, is_vjp: bool = False) -> list[Any]:
        inputs = [None if each is None else place(each) for each in self._with(mask)]
        cotangent = self._cotangent if is_vjp else None
        with np.errstate(all="ignore"):
            return self.taken.target.call(inputs, cotangent, self.case.attributes)

    def raises(self, mask: Array | None) -> bool:
        return problem_of(lambda: self.run(mask)) is not None

    def acts_as(self, mask: Array | None, meant: Array | None, **attributes: Any) -> bool:
        """Whether, given `mask`, its output is that of the op with `meant`."""
        call = OpCall(self._op, self._with(meant), {**self.case.attributes, **attributes})
        assumed = resolve_profile(None, get_format(self.taken.dtype))

        def judge() -> None:
            judge_op(call, self.run(mask), assumed, Tally(), 1)

        return problem_of(judge) is None

    def acts_only_as(self, **attributes: Any) -> bool:
        mask = self._inputs[MASK]
        return not self.acts_as(mask, mask) and self.acts_as(mask, mask, **attributes)

    def _with(self, mask: Array | None) -> Sequence[Array | None]:
        return [*self._inputs[:MASK], mask, self._inputs[KEPT]]


def probe_attention(taken: PlainCall, limits: Limits) -> Findings:
    found, names = Findings(limits), taken.callee.names

    def probe(queries: int, keys: int, mask: Any = None, **attributes: Any) -> _Probe | None:
        shapes = (*((1, 1, x, 4) for x in (queries, keys, keys)), mask, None)
        case = limits.fit(taken.callee.op, OpCase(shapes, attributes=attributes))
        return _Probe(taken, case) if case else None

    if "dropout_p" not in limits.defaulted and "dropout_mask" not in names:
        _probe_dropout(probe(16, 16, dropout_p=0.5), found)
    if limits.held.get("dropout_p"):  # no single call then shows anything else
        return found
    if "attn_mask" in names and (masked := probe(4, 4, (1, 1, 4, 4))):
        _probe_mask(masked, found)
    causal = probe(2, 4, is_causal=True) if "alignment" in limits.defaulted else None
    if causal and causal.acts_only_as(alignment="bottom_right"):
        found.causes.append(
            "its causal mask is aligned bottom-right; if that is meant, "
            "give --set alignment=bottom_right"
        )
    narrow = probe(4, 4, window=2) if "window" in names and "window" not in limits.held else None
    if narrow and narrow.acts_only_as(window=3):
        found.causes.append(
            f"its {names['window']} leaves the query's own key out of the count; "
            "if that is meant, check a function that passes it window - 1"
        )
    return found


def with_lse(taken: PlainCall) -> Callee | None:
    """The same code as an op with two outputs, if its second has the shape of a logsumexp."""
    callee = copy.copy(taken.callee)
    callee.op, callee.gives_more = ATTENTION_WITH_LSE, False
    return None if problem_of(replace(taken, callee=callee).run) else callee


def _probe_dropout(probe: _Probe | None, found: Findings) -> None:
    """Its mask can be read only if the same call draws the same one again."""
    if probe is None or probe.raises(None):
        return
    callee, why = probe.taken.callee, None
    first, second = (probe.run(None)[0] for _ in range(2))
    if not same_values(first, second):
        why = "its mask differs from call to call, and so cannot be read; fix its seed with --set"
    elif callee.may_not_train and probe.acts_as(None, None, dropout_p=0):
        why = "it drops nothing in this mode"
    if why and found.limits.held.get("dropout_p"):
        raise UsageError(f"the dropout of {callee.origin.name} cannot be judged: {why}")
    if why:
        found.limits = replace(found.limits, defaulted=found.limits.defaulted | {"dropout_p"})
        found.notes.append(f"not judged: dropout, since {why}")


def _probe_mask(probe: _Probe, found: Findings) -> None:
    callee, shape = probe.taken.callee, probe.case.shapes[MASK]
    assert shape is not None
    name, dtype = callee.names["attn_mask"], probe.taken.dtype
    # Each query sees its own key and the first, and some keys are hidden on either side.
    rows, columns = np.indices(shape)[-2:]
    seen = (columns == 0) | (columns % 2 == rows % 2)
    ones, bias = seen.astype(dtype), np.where(seen, columns % 3, -np.inf).astype(dtype)
    if not probe.acts_as(seen, seen) and probe.acts_as(~seen, seen):
        callee.hides_by_true = True
        found.notes.append(f"a True in {name} hides a key")
    elif not probe.acts_as(seen, seen) and (probe.raises(seen) or probe.acts_as(seen, ones)):
        found.leave_out(BOOLEAN, f"not taken: {name} as booleans")
    as_flags = (~seen if callee.hides_by_true else seen).astype(dtype)
    if not probe.acts_as(bias, bias) and (probe.raises(bias) or probe.acts_as(as_flags, seen)):
        found.leave_out(ADDITIVE, f"not taken: {name} as reals that are added")
    is_added = ADDITIVE not in found.limits.without
    if is_added and "bias" not in name and not _has_gradient(lambda: probe.run(bias, True)):
        found.leave_out("attn_mask-gradient", f"not judged: the gradient of {name}, which it lacks")
    usual, hidden = (bias, -np.inf) if is_added else (seen, False)
    empty = np.where(rows == 0, hidden, usual).astype(usual.dtype)
    is_open = EMPTY_ROWS not in found.limits.without
    if is_open and probe.acts_as(usual, usual) and not probe.acts_as(empty, empty):
        found.notes.append(
            f"if it is never given a query that sees no key, give --without {EMPTY_ROWS}"
        )


def _has_gradient(backward: Callable[[], list[Any]]) -> bool:
    """Few kernels treat a mask as something to learn."""
    try:
        gradient = backward()[MASK]
    except (Failure, Refusal):
        return False
    return gradient is not None and bool(np.any(floats(gradient)))
