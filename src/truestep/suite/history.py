"""Plays one optimizer case on a target, and fails at the first thing that does not conform."""

from collections.abc import Hashable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import partial

import numpy as np

from truestep.adapters.base import OptimizerTarget, Run, State
from truestep.adapters.inputs import actions
from truestep.adapters.inputs.cases import StepCase
from truestep.adapters.inputs.layouts import GuardedArray
from truestep.adapters.inputs.space import Space
from truestep.adapters.inputs.sparse import thinned
from truestep.bounds.verdict import Tally, Violation
from truestep.core.formats import Format
from truestep.judge.arrays import Array, floats, same_values
from truestep.judge.elements import Sample
from truestep.judge.encoded import Encoded
from truestep.judge.failure import Failure, require_form, require_real
from truestep.judge.rounded_stores import LEAST_FOR_BIAS, NEW_PARAM, judge_bias
from truestep.judge.sparse import is_sparse
from truestep.judge.steps import (
    EARLIER_GRAD,
    CarriedJudge,
    Observed,
    Oracle,
    Running,
    StepQuery,
)
from truestep.judge.stored_steps import StoredJudge, StoredSample
from truestep.spec.arithmetic.expression import constant


@dataclass(frozen=True)
class _Known:
    """What a tensor held after its last step. `buffers` is empty while they are fresh or hidden."""

    param: Array
    steps_taken: int = 0
    buffers: dict[str, Array] = field(default_factory=dict)
    has_stepped: bool = False  # where the count is shared, it may rise before the first gradient
    numbers: Mapping[str, Array] = field(default_factory=dict)  # the running ones that show
    encoded: Mapping[str, Encoded] = field(default_factory=dict)  # what `buffers` has decoded


class History:
    def __init__(
        self,
        target: OptimizerTarget,
        space: Space,
        oracle: Oracle,
        tally: Tally,
        hazards: set[str],
    ) -> None:
        self._target, self._space, self._hazards = target, space, hazards
        self._rule, self._format = space.rule, oracle.assumptions.storage
        self._oracle, self._tally = oracle, tally
        self._rounding = oracle.assumptions.parameter_rounding

    def play(self, case: StepCase) -> None:
        """Raises Failure, or Refusal if the target does not take the case."""
        self._calls = 0
        try:
            self._begin(case)
            for action in actions.actions_of(case, self._rule, self._format):
                self._perform(action)
        except Failure as failure:
            failure.calls = self._calls
            if failure.reproduce is None:
                format = self._formats[failure.tensor or 0]
                failure.reproduce = partial(self._run.reproduction, failure, format)
            raise

    def _begin(self, case: StepCase) -> None:
        start = actions.start_of(case, self._rule, self._format)
        self._shows_state, self._period = self._target.shows_state and case.window == 1, case.period
        self._formats = [each.format(self._format) for each in case.tensors]
        self._judges = {each: self._judge_for(each) for each in self._formats}
        self._window, self._earlier = case.window, list[dict[int, Array]]()
        self._groups = [each.group for each in case.tensors]
        self._options = [self._rule.options.resolve(each) for each in case.groups]
        self._guarded = [("param", index, each) for index, each in enumerate(start.params)]
        self._known = [_Known(each.array.copy()) for each in start.params]
        self._previous: list[StepQuery | Running | None] = [None] * len(start.params)
        self._narrowed: dict[int, list[str]] = {}  # the running numbers that a load has narrowed
        self._source: tuple[Run, list[_Known]] | None = None
        self._run = self._target.start(start)

    def _judge_for(self, format: Format) -> StoredJudge | CarriedJudge:
        """A tensor of another dtype can fail the row, but is no evidence for its pass."""
        kind = StoredJudge if self._shows_state else CarriedJudge
        if format == self._format:
            return kind(self._oracle, self._tally, self._period)
        return kind(self._oracle.in_format(format), Tally(), self._period)

    def _judge(self, observed: Observed) -> None:
        for format, judge in self._judges.items():
            judge.judge([each for each in observed if self._formats[each[1].tensor] == format])

    def _perform(self, action: actions.Action) -> None:
        match action:
            case actions.TakeStep(grads, only_accumulates=True):
                self._accumulate(grads)
            case actions.TakeStep(grads):
                self._step(grads)
            case actions.Inject():
                self._inject(action)
            case actions.Reload():
                self._reload()
            case actions.Switch(mode):
                self._switch(mode)
            case actions.SetRate(rate):
                self._run.set_rate(rate)
                self._options[0] = self._rule.options.resolve({**self._options[0], "lr": rate})
            case actions.ZeroParams():
                self._run.zero_params()
                for judge in self._judges.values():
                    judge.forget_params()
                self._known = [replace(x, param=np.zeros_like(x.param)) for x in self._known]

    def _inject(self, action: actions.Inject) -> None:
        self._run.inject(action)
        for index, buffers in enumerate(action.buffers):
            self._guarded += [(name, index, each) for name, each in buffers.items()]
        self._known = [replace(x, has_stepped=True) for x in self._known]
        self._known = self._observe([action.steps_taken] * len(self._known))
        running = {name: constant(each, name) for name, each in action.running.items()}
        self._previous = [running] * len(self._known)

    def _switch(self, mode: str) -> None:
        """The second call must change nothing."""
        before, counts = self._known, [each.steps_taken for each in self._known]
        self._run.switch(mode)
        self._known = self._observe(counts)
        for index, old in enumerate(before):
            if changed := self._judge_move(index, old, mode):
                raise Failure("mode", f"{mode}() changed {changed}", index)
        self._run.switch(mode)
        for index, pair in enumerate(zip(self._known, self._observe(counts), strict=True)):
            if changed := _difference(*pair):
                raise Failure("mode", f"a second {mode}() changed {changed}", index)

    def _judge_move(self, index: int, old: _Known, mode: str) -> str | None:
        """Only the parameter may move, once it has state. Gives the name of what else did."""
        new = self._known[index]
        if not (old.has_stepped and old.param.size):
            return _difference(old, new)
        query = StepQuery(
            self._rule, self._options[self._groups[index]], old.steps_taken, mode=mode
        )
        inputs = {"param": old.param, "grad": np.zeros_like(old.param), **old.buffers}
        self._judge([(query, Sample(index, old.param.shape, inputs, {"param": new.param}))])
        return _difference(replace(old, param=new.param), new)

    def _queries(self, counted: Iterable[int]) -> dict[int, StepQuery]:
        """Tensors that have had the same steps share one, so that they are judged together."""
        shared: dict[Hashable, StepQuery] = {}
        queries = {}
        for index in counted:
            group, count, previous = (
                self._groups[index],
                self._known[index].steps_taken,
                self._previous[index],
            )
            query = StepQuery(self._rule, self._options[group], count, previous=previous)
            query = query.about(self._known[index].param.shape)
            queries[index] = shared.setdefault((group, count, id(previous), query.shape), query)
        self._previous = [queries.get(at, each) for at, each in enumerate(self._previous)]
        return queries

    def _call(self, grads: list[GuardedArray | None]) -> dict[int, Array]:
        """Gives copies of the gradients as they were before it."""
        self._calls += 1
        given = {i: each.array.copy() for i, each in enumerate(grads) if each is not None}
        self._run.step(grads)
        return given

    def _accumulate(self, grads: list[GuardedArray | None]) -> None:
        """No parameter may move before the window ends."""
        self._earlier.append(self._call(grads))
        seen = self._observe([each.steps_taken for each in self._known])
        for index, (old, new) in enumerate(zip(self._known, seen, strict=True)):
            was, now, format = floats(old.param), floats(new.param), self._formats[index]
            # What is not finite stays so. It is judged at the end, as the rule may be undefined.
            has_moved = np.isfinite(now) & (now != was)
            if self._oracle.assumptions.flushes(format):
                has_moved &= (now != 0) | (abs(was) >= float(format.smallest_normal))
            for at in map(tuple, np.argwhere(has_moved)[:1].tolist()):
                found = Violation("param", at, was[at], was[at], was[at], float(now[at]))
                call = f"call {len(self._earlier)} of a window of {self._window}"
                inputs = {"param": float(was[at]), "grad": float(self._earlier[-1][index][at])}
                raise Failure(
                    "early", f"param{list(at) or ''} moved in {call}", index, found, inputs
                )

    def _step(self, grads: list[GuardedArray | None]) -> None:
        terms = {}
        if is_sparse(self._rule) and self._shows_state:
            sparse = [None if x is None else thinned(x, self._calls) for x in grads]
            terms = {i: each.terms().dense("grad") for i, each in enumerate(sparse) if each}
            grads = [*sparse]
        given, before = self._call(grads), self._known
        earlier, self._earlier = self._earlier, []
        queries = self._queries(range(len(grads)) if self._rule.shares_count else given)
        self._known = [
            replace(x, has_stepped=True) if i in given else x for i, x in enumerate(before)
        ]
        self._known = self._observe([x.steps_taken + (i in queries) for i, x in enumerate(before)])
        observed = []
        for index, (old, new) in enumerate(zip(before, self._known, strict=True)):
            if index in given and old.param.size:
                inputs = {"param": old.param, "grad": given[index], **old.buffers}
                inputs |= {k: x.reshape(old.param.shape) for k, x in terms.get(index, {}).items()}
                inputs |= {f"{EARLIER_GRAD}{n}": x[index] for n, x in enumerate(earlier, 1)}
                inputs |= {NEW_PARAM: new.param} if self._rounding == "kahan" else {}
                written = new.encoded if "encodings" in self._space.features else {}
                left_out = new.encoded.keys() - written.keys()
                outputs = {"param": new.param}
                outputs |= {name: x for name, x in new.buffers.items() if name not in left_out}
                sample = StoredSample(
                    index, old.param.shape, inputs, outputs, read=old.encoded, written=written
                )
                observed.append((queries[index], sample))
            elif changed := (
                self._judge_move(index, old, "idle") if self._rule.idle else _difference(old, new)
            ):
                raise Failure("absent", f"{changed} changed though it had no gradient", index)
        self._judge(observed)
        self._judge_numbers()
        if self._rounding == "stochastic" and self._calls == 1:
            self._judge_bias(observed)
        placed = [("grad", index, each) for index, each in enumerate(grads) if each is not None]
        for name, index, each in (*self._guarded, *placed):
            if not each.is_intact():
                raise Failure("stray", f"the step wrote outside {name}", index)
        if any(not same_values(each.array, given[index]) for _, index, each in placed):
            self._hazards.add("the step overwrites the gradient")
        self._check_source()

    def _judge_numbers(self) -> None:
        """The bound of each is carried from step to step, so that a narrow copy of it shows."""
        for index, (known, query) in enumerate(zip(self._known, self._previous, strict=True)):
            if known.numbers and isinstance(query, StepQuery):
                oracle, stored = (
                    self._judges[self._formats[index]].oracle,
                    self._narrowed.get(index),
                )
                try:
                    oracle.require_numbers(query, _as_floats(known.numbers), stored or ())
                except Failure as failure:
                    failure.tensor = index
                    raise
                if stored:
                    self._go_on_from_shown(index)

    def _go_on_from_shown(self, index: int) -> None:
        shown = _as_floats(self._known[index].numbers)
        self._previous[index] = {name: constant(each, name) for name, each in shown.items()}

    def _judge_bias(self, observed: Observed) -> None:
        """Before the first step, the elements of a tensor still repeat."""
        for query, sample in observed:
            asked = query.about(sample.shape)
            if sample.outputs["param"].size >= LEAST_FOR_BIAS and not asked.couples:
                inputs = {x: floats(y.flat[: self._period]) for x, y in sample.inputs.items()}
                traced = self._oracle.trace(asked, inputs)[1]
                judge_bias(traced, inputs, sample.outputs["param"], self._oracle.assumptions)

    def _observe(self, counts: list[int]) -> list[_Known]:
        """Copies of what the target holds now, which should be the result of `counts` steps."""
        states = self._run.states() if self._shows_state else [None] * len(counts)
        observed = []
        for index, (param, state) in enumerate(zip(self._run.params(), states, strict=True)):
            try:
                old = self._known[index].param
                require_form("param", param, old.shape, old)
                buffers = self._buffers(state, index, counts[index])
            except Failure as failure:
                failure.tensor = index
                raise
            has_stepped = self._known[index].has_stepped
            shown = state.numbers if state and has_stepped and param.size else {}
            numbers = {name: each.copy() for name, each in shown.items()}
            encoded = {k: x for k, x in state.encoded.items() if k in buffers} if state else {}
            observed.append(
                _Known(param.copy(), counts[index], buffers, has_stepped, numbers, encoded)
            )
        return observed

    def _buffers(self, state: State | None, index: int, count: int) -> dict[str, Array]:
        param = self._known[index].param
        if state is None or not param.size:
            return {}
        options = self._options[self._groups[index]]
        if self._rule.uses_step(options) and state.count not in (None, count):
            raise Failure("count", f"the step count is {state.count:.10g}, not {count}")
        buffers = {}
        shapes = self._rule.buffer_shapes(param.shape, options)
        for name, shape in shapes.items() if self._known[index].has_stepped else ():
            if name not in state.buffers:
                raise Failure("form", f"the state has no {name}")
            require_real(name, state.buffers[name], shape)
            buffers[name] = state.buffers[name].copy()
        return buffers

    def _reload(self) -> None:
        saved = self._known
        self._source = (self._run, saved)
        self._run = self._run.reloaded(self._space)
        self._known = self._observe([each.steps_taken for each in saved])
        for index, (old, new) in enumerate(zip(saved, self._known, strict=True)):
            self._check_loaded_numbers(index, old, new)
            if not (changed := _difference(old, new)):
                continue
            with np.errstate(all="ignore"):
                cast = {name: x.astype(old.param.dtype) for name, x in old.buffers.items()}
            if _difference(replace(old, buffers=cast), new):
                raise Failure("reload", f"{changed} changed when it was saved and loaded", index)
            self._load_fault("loading narrows the state to the parameter's dtype", index)

    def _check_loaded_numbers(self, index: int, old: _Known, new: _Known) -> None:
        """torch's loader casts them to the parameter's dtype, in which they then stay."""
        for name, was in old.numbers.items():
            if (now := new.numbers.get(name)) is None or not (
                same_values(now, was) or same_values(now, was.astype(old.param.dtype))
            ):
                raise Failure("reload", f"{name} changed when it was saved and loaded", index)
            if now.itemsize < was.itemsize or not same_values(now, was):
                self._load_fault(f"loading narrows {name} to the parameter's dtype", index)
                self._narrowed.setdefault(index, []).append(name)
                self._go_on_from_shown(index)

    def _check_source(self) -> None:
        """A step of the optimizer that loaded the state must leave the one that saved it alone."""
        if self._source is None:
            return
        (source, saved), self._source = self._source, None
        for index, (old, now) in enumerate(zip(saved, source.states(), strict=True)):
            if any(not same_values(x, now.buffers[name]) for name, x in old.buffers.items()):
                self._load_fault("loaded state shares memory with its source", index)

    def _load_fault(self, problem: str, index: int) -> None:
        if not self._target.loads_as_torch_does:
            raise Failure("reload", problem, index)
        self._hazards.add(problem)


def _as_floats(numbers: Mapping[str, Array]) -> dict[str, float]:
    return {name: floats(each).item() for name, each in numbers.items()}


def _difference(old: _Known, new: _Known) -> str | None:
    """The name of something that changed."""
    pairs = {"param": (old.param, new.param)}
    pairs |= {name: (each, new.buffers[name]) for name, each in old.buffers.items()}
    return next((name for name, pair in pairs.items() if not same_values(*pair)), None)
