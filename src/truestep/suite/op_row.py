"""A row for an op or its VJP."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import cached_property, lru_cache, partial
from typing import Any

import numpy as np

from truestep.adapters.base import Cotangent, Inputs, OpTarget
from truestep.adapters.inputs.cases import OpCase
from truestep.adapters.inputs.layouts import GuardedArray, place
from truestep.adapters.inputs.space import fit_layouts
from truestep.adapters.limits import MOST_WORK
from truestep.bounds.interpreted.stored import is_keeping, kept
from truestep.bounds.verdict import Tally
from truestep.core.formats import Format
from truestep.core.lru_cache import LruCache
from truestep.core.profiles import Assumptions
from truestep.judge.accuracy import accuracy_hazards
from truestep.judge.arrays import Array, floats, same_values
from truestep.judge.causes import causes_of, flag_for
from truestep.judge.elements import outside_bound
from truestep.judge.failure import Failure, Refusal, require_form, require_real
from truestep.judge.ops import OpCall, Results, judge_op, locate
from truestep.judge.results import Counterexample, counterexample_of, expectation_comment
from truestep.judge.steps import Oracle
from truestep.suite.huge_ops import (
    batched,
    distinct_repeats,
    huge_case,
    repeated,
    whole_shapes,
)
from truestep.suite.inputs.large_cases import probe_cases, tiled_cases
from truestep.suite.inputs.op_cases import generated_op_cases, op_cases
from truestep.suite.inputs.op_values import PERIOD, PROBES, op_values
from truestep.suite.inputs.shrinking import simpler_op_cases
from truestep.suite.row import Row, Setup

# Up to so many terms, a case is cheap enough for a second bound, or for bounds beside its noise.
_SMALL = 1024
_MOST_HASHED = 2**24  # bytes
_text = lru_cache(maxsize=64)(repr)

# An op's VJP meets the values that its forward has met, a few rows later.
_values: LruCache[tuple[list[Array | None], Any]] = LruCache(512)


class OpRow(Row[OpCase]):
    def __init__(self, target: OpTarget, is_vjp: bool, setup: Setup) -> None:
        super().__init__(setup)
        self._target, self._op, self._is_vjp = target, target.op, is_vjp
        self._has_products = self._op.has_products
        self._notes += target.notes
        self._last: tuple[OpCase, OpCall] | None = None
        every = list(op_cases(self._op, is_vjp))
        self._fixed = list(self._fitted(every))
        if not self._fixed:
            raise Refusal("no case fits what the target takes")
        if dropped := len(every) - len(self._fixed):
            self._notes.append(f"{dropped} of {len(every)} fixed cases do not fit the target")
        self._probes = list(self._fitted(probe_cases(self._op, self._format)))
        # What the first failure and the latest were seen on.
        self._failed: list[tuple[OpCase, OpCall, Results, Failure]] = []
        self._huge = huge_case(target, self._format, is_vjp) if setup.huge else None
        if self._huge:
            self._notes.append(f"the huge case has shape {whole_shapes(self._huge)[0]}")
        elif setup.huge:
            self._notes.append("no huge case was run: the op has no batch axis to repeat")
        flag, is_on_cuda = flag_for(self._op, self._format), setup.device == "cuda"
        self._flag = flag if flag and is_on_cuda and target.is_torch and flag.is_on() else None

    def _fixed_cases(self) -> Iterable[OpCase]:
        return self._fixed

    def _costly_cases(self) -> Iterable[OpCase]:
        probes, huge = self._probes * self._setup.has_time(), filter(None, [self._huge])
        return [*self._fitted(tiled_cases(self._op)), *probes, *self._fitted(huge)]

    def _is_huge(self, case: OpCase) -> bool:
        return case.repeats > 1

    def _may_replay(self, case: OpCase) -> bool:
        return not self._is_huge(case)

    def _generated_cases(self) -> Iterable[OpCase]:
        return self._fitted(generated_op_cases(self._op, self._setup.seed))

    def _fitted(self, cases: Iterable[OpCase]) -> Iterator[OpCase]:
        features = self._target.features - self._setup.without
        for case in filter(None, map(self._target.fit, cases)):
            frozen = case.frozen if "frozen-inputs" in features else ()
            layouts = fit_layouts(case.layouts, features)
            yield replace(case, layouts=layouts, frozen=frozen, seed=self._setup.seed)

    @cached_property
    def _output_formats(self) -> list[Format]:
        """Those of the cotangents, which may not be the inputs': a loss is often in float32."""
        usual = [self._format] * len(self._op.outputs)
        if self._target.keeps_format:
            return usual
        case = self._fixed[0]
        inputs = self._target.fit_values(op_values(self._op, case, self._format)[0])
        try:
            placed = [None if each is None else place(each) for each in inputs]
            outputs = self._target.call(placed, None, case.attributes)
            return [
                self._format if x is None else require_real("output", x, x.shape) for x in outputs
            ]
        except (Failure, Refusal):
            return usual

    def _call(self, case: OpCase) -> OpCall:
        """Cases that differ only in how they are passed share one call and its bounds."""
        is_expanded = case.layout(len(case.shapes)) == "expanded"
        plain = replace(case, layouts=("expanded",) * is_expanded, frozen=())
        if self._last is None or self._last[0] != plain:
            key = self._op, repr(replace(case, layouts=(), frozen=())), self._format
            drawing = partial(op_values, self._op, case, self._format)
            is_kept = self._op.work(case.shapes, case.attributes) <= MOST_WORK
            inputs, drawn = _values.get(key, drawing) if is_kept else drawing()
            cotangent = None
            if self._is_vjp:
                arrays = self._op.per_output(drawn, "cotangent")
                for at, format in enumerate(self._output_formats):
                    arrays[at] = np.ones_like(arrays[at]) if is_expanded else arrays[at]
                    if format != self._format:
                        arrays[at] = floats(arrays[at]).astype(format.dtype)
                cotangent = self._op.packed(arrays)
            given = self._target.fit_values(inputs)
            self._last = plain, OpCall(self._op, given, case.attributes, cotangent)
        return self._last[1]

    def _prepare(self, case: OpCase) -> tuple[OpCall, list[GuardedArray | None], Cotangent]:
        """The call as the judge sees it, and the copies of its arrays that the target gets."""
        call = self._call(case)
        inputs = [
            None if each is None else place(each, case.layout(at), at in case.frozen)
            for at, each in enumerate(call.inputs)
        ]
        cotangents = [place(x, case.layout(len(inputs))) for x in call.cotangents.values()]
        return call, inputs, self._op.packed(cotangents) if cotangents else None

    def _arrays(self, inputs: Inputs, cotangent: Cotangent) -> list[GuardedArray]:
        return [*filter(None, inputs), *self._op.by_cotangent(cotangent).values()]

    def _play(self, case: OpCase, oracle: Oracle, tally: Tally) -> None:
        if self._is_huge(case):
            return self._play_huge(case, oracle, tally)
        call, inputs, cotangent = self._prepare(case)
        if case in self._probes:
            results = self._probed(inputs, cotangent, case)
        else:
            results = self._target.call(inputs, cotangent, case.attributes)
        try:
            self._judge(call, results, oracle, tally, case)
        except Failure as failure:
            if oracle is self._oracle:
                self._failed[1:] = [(case, call, results, failure)]
            raise
        given = self._arrays(inputs, cotangent)
        for (name, values), placed in zip(call.arrays.items(), given, strict=True):
            if not placed.is_intact():
                raise Failure("stray", f"the call wrote outside {name}")
            if not same_values(placed.array, values):
                self._hazards.add(f"the call overwrites {name}")
        is_probe = case.values in PROBES and oracle is self._oracle
        if is_probe and call.work <= _SMALL:
            self._hazards.update(accuracy_hazards(call, results, oracle.assumptions))

    def _probed(self, inputs: Inputs, cotangent: Cotangent, case: OpCase) -> list[Array | None]:
        """A target need not take so large a call. What it returns is judged."""
        try:
            return self._target.call(inputs, cotangent, case.attributes)
        except Failure as failure:
            if failure.kind != "raised":
                raise
            raise Refusal(f"it raises on an input of shape {case.shapes[0]}") from None

    def _judge(
        self, call: OpCall, results: Results, oracle: Oracle, tally: Tally, case: OpCase
    ) -> None:
        is_large = case.is_large or (
            case.is_sized and call.work > MOST_WORK and not call.is_elementwise
        )
        how = (1, call.work > _SMALL) if is_large else (PERIOD, False)
        for name, got in zip(call.result_names, results, strict=False):
            if got is not None and name in call.outputs and got.dtype != self._format.dtype:
                self._note_format(name, got, call)
        if self._flag is None:
            return self._judge_once(call, results, oracle.assumptions, tally, how)
        try:
            judge_op(call, results, oracle.assumptions, strict := Tally(), *how)
        except Failure:
            judge_op(call, results, oracle.assumptions.changed(self._flag.setting), tally, *how)
            self._hazards.add(str(self._flag))
        else:
            tally.add(strict)

    def _judge_once(
        self, call: OpCall, results: Results, assumed: Assumptions, tally: Tally, how: Any
    ) -> None:
        """Results that conformed in another layout or an earlier run are not judged again."""
        given = [*call.inputs, *call.cotangents.values(), *results]
        arrays = [each for each in given if each is not None]
        is_small = sum(each.nbytes for each in arrays) <= _MOST_HASHED
        if not (is_small and tally.is_hasty and self._op.is_built_in and is_keeping()):
            return judge_op(call, results, assumed, tally, *how)

        def work_out() -> bytes:
            own = Tally(is_hasty=True)
            try:
                judge_op(call, results, assumed, own, *how)
            except Failure:
                tally.add(own)
                raise
            return own.as_bytes()

        absent = [each is None for each in given]
        question = self._op.name, self._is_vjp, call.attributes, absent, _text(assumed), how
        tally.add(Tally.from_bytes(kept(question, arrays, work_out)))

    def _note_format(self, name: str, got: Array, call: OpCall) -> None:
        """An output may be narrower than the inputs, as under autocast. A gradient may not."""
        shape = call.outputs[name].shape
        format = require_real(name, got, shape)
        is_narrower = not format.contains(self._format)
        if self._target.keeps_format or (is_narrower and self._is_vjp):
            require_form(name, got, shape, next(iter(call.reals.values())))
        elif is_narrower:
            self._hazards.add(f"{name} is in {format}, and so was held only to that precision")
        elif (note := f"{name} is in {format}") not in self._notes:
            self._notes.append(note)

    def _play_huge(self, case: OpCase, oracle: Oracle, tally: Tally) -> None:
        """A gradient that is summed over the batch is not the small call's, and is left out."""
        call, has_batch = self._call(case), batched(case)
        inputs: list[GuardedArray | None] = [None] * len(has_batch)
        for at, each in enumerate(call.inputs):
            if each is not None:
                inputs[at] = (
                    repeated(each, case.repeats) if has_batch[at] else place(each, is_frozen=True)
                )
        cotangents = [repeated(each, case.repeats) for each in call.cotangents.values()]
        cotangent = self._op.packed(cotangents) if cotangents else None
        results = self._target.call(inputs, cotangent, case.attributes)
        for at, (name, got) in enumerate(zip(call.result_names, results, strict=False)):
            if got is None or name not in call.outputs or (self._is_vjp and not has_batch[at]):
                continue
            length, *others = call.outputs[name].shape
            require_form(name, got, (length * case.repeats, *others), None)
            for repeat, part in distinct_repeats(got, case.repeats):
                alone = [part if each == at else None for each in range(len(results))]
                try:
                    self._judge(call, alone, oracle, tally, case)
                except Failure as failure:
                    if (found := failure.violation) is None or not found.index:
                        raise
                    index = (found.index[0] + repeat * length, *found.index[1:])
                    raise outside_bound(replace(found, index=index), None, failure.inputs) from None

    def _simpler(self, case: OpCase) -> Iterable[OpCase]:
        return () if self._is_huge(case) else self._fitted(simpler_op_cases(case, self._op))

    def _counterexample(self, case: OpCase, failure: Failure, first: OpCase) -> Counterexample:
        failure = replace(failure, tensor=None)
        shapes = [each for each in whole_shapes(case) if each is not None]
        if self._is_huge(case):
            conditions = [f"{max(map(math.prod, shapes)):,} elements, as --huge gives"]
            fields = {"options": [case.attributes], "conditions": conditions}
            return counterexample_of(failure, self._format, shapes, **fields)
        call, inputs, cotangent = self._prepare(case)
        lines = self._target.source(inputs, cotangent, case.attributes)
        if failure.kind != "raised":
            comment = expectation_comment(failure, self._format)
            lines.append(f"print({_shown(failure, call)})  # {comment}")
        causes = self._target.causes if failure.violation else ()
        looser = self._looser_profile(case) if failure.violation and not causes else None
        failure, places = self._located(case, failure)
        given = list(zip(call.arrays, self._arrays(inputs, cotangent), strict=True))
        conditions = [f"{x.layout} {name}" for name, x in given if x.layout != "contiguous"]
        conditions += [f"no gradient wanted of {name}" for name, x in given if x.is_frozen]
        return counterexample_of(
            failure,
            self._format,
            shapes,
            options=[case.attributes],
            conditions=conditions,
            causes=[*causes, *places.pop("causes"), *causes_of(self._op, self._format, looser)],
            looser_profile=looser,
            reproduction="\n".join(lines),
            **places,
        )

    def _located(self, case: OpCase, failure: Failure) -> tuple[Failure, dict[str, Any]]:
        """A tile shows best in the case that failed first, so the maps are of that."""
        found: dict[str, Any] = {"causes": []}
        for failed, call, results, own in self._failed:
            located, fields = locate(call, results, self._setup.assumptions, own)
            found = {"maps": fields.get("maps", ())} | found
            found["causes"] = found["causes"] or fields["causes"]
            if failed == case and own.kind == failure.kind:
                found["region"], failure = fields.get("region"), replace(located, tensor=None)
        return failure, found

    def _fields(self, has_failed: bool) -> dict[str, Any]:
        return {"subject": self._op.name, "variant": "vjp" if self._is_vjp else "forward"}


def _shown(failure: Failure, call: OpCall) -> str:
    """Source text for the value at fault, or for all results if no one value is."""
    if failure.violation is None:
        return failure.shown or "results"
    elements, terms = failure.summed or [(failure.violation.output, failure.violation.index)], []
    for name in dict.fromkeys(name for name, _ in elements):
        result = f"results[{call.result_names.index(name)}]"
        indices = [index for each, index in elements if each == name]
        if len(indices) == 1:
            terms.append(f"{result}{list(indices[0]) or ''}.item()")
        elif len(indices) == math.prod(call.outputs[name].shape):
            terms.append(f"sum({result}.reshape(-1).tolist())")
        else:
            terms.append(f"sum({result}[at].item() for at in {indices})")
    return " + ".join(terms)
