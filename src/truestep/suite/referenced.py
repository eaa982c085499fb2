"""Judges one call against a reference, which may choose among computed values, as top-k does.

A choice conforms if rounding could have made it. Where the results show it, the rest is judged from
the choice that was made. Where they do not, what depends on a close one cannot fail.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from truestep.adapters.references.arguments import Path
from truestep.adapters.references.op import Recorded, Reference, op_of, output_name
from truestep.adapters.references.recording import Choice, deep_recursion
from truestep.bounds.noise.statistics import ELEMENT_LIMIT
from truestep.bounds.verdict import Tally
from truestep.core.errors import UsageError
from truestep.core.profiles import Profile, resolve_profile
from truestep.core.subnormals import keeping_subnormals
from truestep.judge.arrays import Array, floats, is_discrete, is_real, to_numpy
from truestep.judge.failure import Failure
from truestep.judge.noise import truth_and_noise
from truestep.judge.ops import OpCall
from truestep.judge.recorded_op import judge_recorded
from truestep.judge.results import Result, counterexample_of, result_of

_MOST_RIVALS = (
    8  # past so many values that could be chosen in one row, all is taken to depend on it
)


class Referenced:
    """`outputs` are the kernel's. Without them, only its gradients can be judged."""

    def __init__(
        self,
        reference: Reference,
        outputs: Mapping[Path, Array] | None,
        profile: Profile | str | None,
    ) -> None:
        self._reference, self._profile = reference, profile
        self._made: dict[int, Array] = {}
        self._recorded = reference.recorded
        self._paths = self.matched(outputs or {})
        self._outputs = {self._paths[path]: x for path, x in (outputs or {}).items() if self._paths}
        self._problem = None
        try:
            if outputs is not None:
                self._follow(len(outputs))
        except Failure as failure:
            self._problem = failure

    def matched(self, given: Mapping[Path, Any]) -> dict[Path, Path]:
        """The reference's result for each of these, by its key or else in order."""
        own = self._recorded.results
        if given.keys() == own.keys():
            return {path: path for path in own}
        return dict(zip(given, own, strict=True)) if len(given) == len(own) else {}

    def _follow(self, count: int) -> None:
        if not self._paths:
            raise Failure("form", f"there are {count} result(s), not {len(self._recorded.results)}")
        at = 0
        while at < len(choices := self._recorded.recording.choices):
            for path, true in self._integers().items():
                got = self._outputs[path]
                shows = np.array_equal(true.ravel(), choices[at].indices.ravel())
                if shows and is_discrete(got) and got.shape == true.shape and at not in self._made:
                    self._made[at] = got.reshape(choices[at].indices.shape).astype(np.int64)
                    _require_possible(choices[at], self._made[at], output_name(path))
                    if not np.array_equal(got, true):
                        self._recorded = self._reference.record(self._reference.example, self._made)
            at += 1
        for path, true in self._integers().items():
            if (got := self._outputs[path]).shape != true.shape:
                raise Failure(
                    "form", f"{output_name(path)} has shape {got.shape}, not {true.shape}"
                )
            if (got != true).any() and not self._doubts():
                index = tuple(np.argwhere(got != true)[0].tolist())
                place = f"{output_name(path)}{list(index) or ''}"
                raise Failure("value", f"{place} is {got[index]}, and should be {true[index]}")

    def _integers(self) -> dict[Path, Array]:
        return {path: x for path, x in self._recorded.results.items() if isinstance(x, np.ndarray)}

    @property
    def has_their_form(self) -> bool:
        """Whether the kernel's outputs can have cotangents that the reference's take."""
        pairs = self._recorded.outputs.items()
        return not self._problem and all(self._outputs[x].shape == y.shape for x, y in pairs)

    def forward(self) -> Result:
        if self._problem:
            assumed = resolve_profile(self._profile, self._recorded.recording.storage)
            shapes = [each.shape for each in self._reference.example]
            found = counterexample_of(self._problem, assumed.storage, shapes)
            names: dict[str, Any] = {"subject": self._reference.name, "variant": "forward"}
            return result_of(Tally(), assumed, found, cases=1, **names)
        got = [self._outputs[path] for path in self._recorded.outputs]
        result = self._judged(None, [x if is_real(x) else floats(x) for x in got])
        wrong = [path for path, x in self._integers().items() if (self._outputs[path] != x).any()]
        if wrong and result.verdict == "pass":
            reason = f"{output_name(wrong[0])} differs, as a close choice may explain"
            return replace(result, verdict="undecided", reason=reason)
        return result

    def vjp(self, cotangents: Mapping[Path, Array], gradients: Sequence[Any]) -> Result:
        """An output that has no cotangent gets zeros."""
        outputs, paths = self._recorded.outputs, self._paths or self.matched(cotangents)
        if not paths and len(cotangents) != len(outputs):
            raise UsageError(
                f"it takes a cotangent for each of {', '.join(map(output_name, outputs))}"
            )
        paths = paths or dict(zip(cotangents, outputs, strict=True))
        given = {paths[path]: x for path, x in cotangents.items() if is_real(x)}
        seeds = [given.get(path, np.zeros(x.shape)) for path, x in outputs.items()]
        result = self._judged(
            seeds, [x if x is None else to_numpy(x, "a result") for x in gradients]
        )
        notes = [
            f"not judged: the gradient through {output_name(x)}" for x in outputs if x not in given
        ]
        return replace(result, notes=[*result.notes, *notes])

    def _call(self, recorded: Recorded, seeds: Sequence[Array] | None) -> OpCall:
        op = op_of(self._reference, recorded)
        return OpCall(op, self._reference.example, {}, seeds and op.packed(seeds))

    @keeping_subnormals()
    def _judged(self, seeds: Sequence[Array] | None, got: Sequence[Array | None]) -> Result:
        call, given = self._call(self._recorded, seeds), self._reference.arguments.tensors
        autocast = self._recorded.recording.autocast
        with deep_recursion():
            result = judge_recorded(call, got, self._profile, given, autocast)
            if result.verdict != "fail" or not (doubts := self._doubts()):
                return result
            apart = self._affected(call, seeds, doubts)
            rest = [
                np.where(apart[name], np.zeros((), x.dtype), x)
                if name in apart and x is not None and x.shape == apart[name].shape
                else x
                for name, x in zip(call.result_names, got, strict=True)
            ]
            result = judge_recorded(
                replace(call, apart=apart), rest, self._profile, given, autocast
            )
        if result.verdict == "fail":
            return result
        reason = "rounding may have changed a choice that no result shows; return its indices too"
        return replace(result, verdict="undecided", reason=reason, resolution={})

    def _doubts(self) -> dict[int, Array]:
        """For each hidden choice that is close, how many further values each row could take."""
        choices = enumerate(self._recorded.recording.choices)
        found = {at: _rivals(each) for at, each in choices if at not in self._made}
        return {at: each for at, each in found.items() if each.any()}

    def _affected(
        self, call: OpCall, seeds: Sequence[Array] | None, doubts: Mapping[int, Array]
    ) -> dict[str, Array]:
        """The elements whose true values change with those choices."""
        assumed = resolve_profile(None, self._recorded.recording.storage)

        def truths(call: OpCall) -> dict[str, Array]:
            return {k: truth_and_noise(x, call.reals, assumed)[0] for k, x in call.outputs.items()}

        true, is_wide = truths(call), max(each.max() for each in doubts.values()) > _MOST_RIVALS
        affected = {name: np.full(each.shape, is_wide) for name, each in true.items()}
        for at, rivals in () if is_wide else doubts.items():
            scores, _, indices, axis, _ = self._recorded.recording.choices[at]
            order = np.argsort(-scores, axis, kind="stable")
            for shift in range(1, rivals.max() + 1):
                shifted = np.roll(order, -shift, axis).take(range(indices.shape[axis]), axis)
                made = self._made | {at: np.where(rivals >= shift, shifted, indices)}
                other = self._reference.record(self._reference.example, made)
                for name, each in truths(self._call(other, seeds)).items():
                    affected[name] |= ~np.isclose(each, true[name], 1e-12, 0, equal_nan=True)
        return affected


def _ends(choice: Choice) -> tuple[Array, Array]:
    room = ELEMENT_LIMIT * np.nan_to_num(choice.noise, nan=np.inf)
    with np.errstate(invalid="ignore"):
        low, high = choice.scores - room, choice.scores + room
    return np.fmax(low, -np.inf), np.fmin(high, np.inf)


def _rivals(choice: Choice) -> Array:
    """How many values of each row could be chosen in place of the last, or could change places."""
    (low, high), axis = _ends(choice), choice.axis
    count = choice.indices.shape[axis]
    lows, highs = (np.take_along_axis(each, choice.indices, axis) for each in (low, high))
    others = (high >= lows.min(axis, keepdims=True, initial=np.inf)).sum(
        axis, keepdims=True
    ) - count
    may_swap = lows.take(range(count - 1), axis) <= highs.take(range(1, count), axis)
    return np.asarray(
        np.maximum(others, may_swap.sum(axis, keepdims=True) + (not choice.is_sorted))
    )


def _require_possible(choice: Choice, indices: Array, name: str) -> None:
    low, high, indices = (np.moveaxis(each, choice.axis, -1) for each in (*_ends(choice), indices))
    is_wrong = ((indices < 0) | (indices >= low.shape[-1])).any(-1)
    is_wrong |= (np.diff(np.sort(indices)) == 0).any(-1)
    if not is_wrong.any():
        highs, rest = np.take_along_axis(high, indices, -1), low.copy()
        np.put_along_axis(rest, indices, -np.inf, -1)
        is_wrong = highs.min(-1, initial=np.inf) < rest.max(-1)
        if choice.is_sorted:
            is_wrong |= (
                np.minimum.accumulate(highs, -1) < np.take_along_axis(low, indices, -1)
            ).any(-1)
    if is_wrong.any():
        row = tuple(np.argwhere(is_wrong)[0].tolist())
        true = np.moveaxis(choice.indices, choice.axis, -1)[row][:8].tolist()
        problem = (
            f"chooses {indices[row][:8].tolist()}, where no rounding explains other than {true}"
        )
        raise Failure("value", f"{name} in the row {list(row)} {problem}")
