"""Finds out, by probing, where an optimizer keeps the rule's state and whether it can be set.

A name proves nothing: real optimizers keep debiased moments under torch's names. A mapping holds
only if the values fit the rule under every kind of options, no other tensor of state changes, and
a new optimizer that is given the mapped state goes on bit for bit as the old one does.
"""

import math
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from truestep.adapters.base import OptimizerTarget, Run
from truestep.adapters.inputs.actions import Inject, Start, TakeStep, actions_of, start_of
from truestep.adapters.inputs.cases import StepCase, Tensor
from truestep.adapters.inputs.edge_cases import FALL_AND_RISE, fullest, long_run
from truestep.adapters.inputs.layouts import GuardedArray, place
from truestep.adapters.inputs.space import Space, fit_shape
from truestep.adapters.probed import Count, ProbedRun, ProbedTarget, StateMap
from truestep.adapters.quantisation import LARGEST, Quantisation, find_quantisation
from truestep.bounds.expected import Expected
from truestep.bounds.verdict import Tally
from truestep.core.errors import UsageError, unknown
from truestep.core.formats import FLOAT32, Format
from truestep.core.options import Options
from truestep.core.shapes import Shape
from truestep.judge.arrays import Array, floats, same_values
from truestep.judge.elements import Sample
from truestep.judge.failure import Failure, Refusal
from truestep.judge.steps import CarriedJudge, Oracle, StepQuery
from truestep.spec.optim.compensation import COMPENSATION
from truestep.spec.optim.option_values import corners, zeroed
from truestep.spec.optim.rule import RANKED_SHAPES

_SHAPE = (2, 3)
_LARGE_SHAPE = (128, 129)  # for state that only a large matrix has
_RANDOM = "its results do not repeat"


class _Unconfirmed(Exception):
    """No mapping holds. The message says why."""


@dataclass(frozen=True)
class _Snapshot:
    """After one step: what the rule says, and the tensors and numbers that the target holds."""

    shapes: dict[str, Shape]  # of the rule's buffers
    expected: dict[str, Expected]
    running: dict[str, Expected]
    tensors: dict[Any, Array]
    shared_tensors: dict[Any, Array]
    numbers: dict[tuple[bool, Any], float]
    is_quantised: bool  # and then `expected` has only the plain buffers


def _find_state(target: ProbedTarget, space: Space, oracle: Oracle) -> StateMap:
    """Raises _Unconfirmed if no mapping holds."""
    rule, format = space.rule, oracle.assumptions.storage
    if COMPENSATION in rule.buffers:
        raise _Unconfirmed("each library keeps its compensation in a form of its own")
    runs = list(_runs(target, space, oracle))
    try:
        return _mapping(target, space, format, runs)
    except _Unconfirmed:
        if not all(_repeats(target, space, oracle, *each) for each in runs):
            raise _Unconfirmed(_RANDOM) from None
        raise


def _repeats(
    target: ProbedTarget, space: Space, oracle: Oracle, case: StepCase, history: list[_Snapshot]
) -> bool:
    """Whether a second run of the case holds the same tensors after each step."""
    try:
        again = list(_watch(target, space, case, oracle))
    except (Failure, Refusal):
        return False
    return all(
        key in new.tensors and same_values(each, new.tensors[key])
        for old, new in zip(history, again, strict=True)
        for key, each in old.tensors.items()
        if each.size > 1
    )


def _mapping(
    target: ProbedTarget, space: Space, format: Format, runs: list[tuple[StepCase, list[_Snapshot]]]
) -> StateMap:
    histories = [history for _, history in runs]
    buffers, running = _find_buffers(target, histories), _find_running(target, histories)
    counts = _find_counts(target, histories, running.values())
    can_be_set = len(running) == len(space.rule.running)
    found = StateMap(buffers, next(iter(counts), None), tuple(counts[1:]), can_be_set, running)
    found = replace(found, layouts=target.state_map.layouts if target.state_map else {})
    for case, history in runs:
        if any(each.is_quantised for each in history):
            continue  # the search for its codes has ruled out other state, and codes are not set
        _require_no_other_state(found, history)
        if not can_be_set:
            continue
        try:
            _require_resumes(replace(target, state_map=found), space, case, format)
        except (Failure, Refusal):
            raise _Unconfirmed("it does not take a state from outside") from None
    return found


def _runs(
    target: ProbedTarget, space: Space, oracle: Oracle
) -> Iterator[tuple[StepCase, list[_Snapshot]]]:
    """At each kind of options, and at any other value that brings a further buffer into use."""
    rule, unseen = space.rule, set(space.rule.buffers)
    usual = {repr(x): x for x in map(space.options, (*corners(rule), *zeroed(rule)))}
    others = ({**space.base, name: x} for name, values in space.varied.items() for x in values)
    for key, options in (usual | {repr(x): x for x in map(space.options, others)}).items():
        in_use = rule.buffers_in_use(options)
        if key not in usual and unseen.isdisjoint(in_use):
            continue
        # A rule may keep other state for another rank. A scalar's cannot be told from a count.
        shapes = RANKED_SHAPES[1:] if rule.may_read_shape and key == next(iter(usual)) else [_SHAPE]
        of_small = {name for each in shapes for name in rule.buffer_shapes(each)}
        if shapes[1:] and not rule.buffer_shapes(_LARGE_SHAPE).keys() <= of_small:
            shapes = [*shapes, _LARGE_SHAPE]
        for shape in dict.fromkeys(fit_shape(rule, each) for each in shapes):
            case = _case(options, shape)
            try:
                history = list(_watch(target, space, case, oracle))
            except Refusal:
                continue
            except Failure as failure:
                raise _Unconfirmed(failure.problem) from None
            unseen -= set(in_use)
            yield case, history


def _case(options: Options, shape: Shape) -> StepCase:
    return StepCase((options,), (Tensor(shape),), FALL_AND_RISE, "normal")


def _gradients(case: StepCase, space: Space, format: Format) -> list[GuardedArray]:
    steps = (each for each in actions_of(case, space.rule, format) if isinstance(each, TakeStep))
    return [grad for step in steps for grad in step.grads if grad is not None]


def _watch(
    target: ProbedTarget, space: Space, case: StepCase, oracle: Oracle
) -> Iterator[_Snapshot]:
    (options,), shape, format = case.groups, case.tensors[0].shape, oracle.assumptions.storage
    run = target.start(start_of(case, space.rule, format))
    judge = CarriedJudge(oracle, Tally(), case.period)
    for steps_taken, grad in enumerate(_gradients(case, space, format)):
        query = StepQuery(space.rule, space.rule.options.resolve(options), steps_taken)
        # From the target's own parameter, so that a wrong update does not hide a right state.
        judge.forget_params()
        inputs = {"param": run.params()[0], "grad": grad.array}
        expected = judge.advance(query, Sample(0, shape, inputs, {}))
        run.step([grad])
        encoded = run.encoded(0)
        expected = {k: x for k, x in expected.items() if k != "param" and k not in encoded}
        shapes, tensors = space.rule.buffer_shapes(shape), (_tensors(run, x) for x in (False, True))
        running = judge.running_numbers(0)
        yield _Snapshot(
            shapes, expected, running, next(tensors), next(tensors), _numbers(run), bool(encoded)
        )


def _tensors(run: ProbedRun, shared: bool) -> dict[Any, Array]:
    return {key: each.copy() for key, each in run.held(0, shared).items()}


def _numbers(run: ProbedRun) -> dict[tuple[bool, Any], float]:
    return {
        (shared, key): float(each.real.item())
        for shared in (False, True)
        for key, each in run.held(0, shared).items()
        if each.size == 1
    }


def _find_buffers(target: ProbedTarget, histories: list[list[_Snapshot]]) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for name in target.binding.rule.buffers:
        uses = [each for history in histories for each in history if name in each.expected]
        if not uses:
            continue
        is_single = math.prod(uses[0].shapes[name]) == 1
        candidates = (key for key, x in uses[0].tensors.items() if is_single or x.size > 1)
        keys = [key for key in candidates if key not in found.values()]
        if (told := target.binding.state_names.get(name)) is not None:
            if told not in keys:
                raise unknown("state", told, map(str, keys))
            found[name] = told
            continue
        fitting = [key for key in keys if all(_fits(each, name, key) for each in uses)]
        if not fitting:
            raise _Unconfirmed(f"no tensor in its state has the values of {name}")
        found[name] = name if name in fitting else fitting[0]
    return found


def _find_running(target: ProbedTarget, histories: list[list[_Snapshot]]) -> dict[str, Any]:
    """By its name, or else as the one number that goes through its values, if those change."""
    every, found = [each for history in histories for each in history], {}

    def number(snapshot: _Snapshot, key: Any) -> float | None:
        return snapshot.numbers.get((False, key), snapshot.numbers.get((True, key)))

    def follows(name: str, key: Any) -> bool:
        for each in every:
            got = np.array([number(each, key)], float)
            if Tally().judge(name, each.running[name].take(None), got, 0.0):
                return False
        return any(len({number(each, key) for each in history}) > 1 for history in histories)

    for name in target.binding.rule.running:
        own = target.binding.state_names.get(name, name)
        if all(number(each[-1], own) is not None for each in histories):
            found[name] = own
        elif keys := [key for _, key in every[0].numbers if follows(name, key)]:
            found[name] = keys[0]
    return found


def _fits(snapshot: _Snapshot, name: str, key: Any) -> bool:
    held = snapshot.tensors.get(key)
    if held is None or held.shape != snapshot.shapes[name] or held.dtype.kind in "biuc":
        return False
    return Tally().judge(name, snapshot.expected[name], floats(held).ravel(), 0.0) is None


def _find_counts(
    target: ProbedTarget, histories: list[list[_Snapshot]], running: Collection[Any]
) -> list[Count]:
    """The numbers that rise by one with each step. A tensor's own come before shared ones."""
    counts = []
    for (shared, key), first in histories[0][0].numbers.items() if histories else ():
        rises = all(
            snapshot.numbers.get((shared, key)) == first + index
            for history in histories
            for index, snapshot in enumerate(history)
        )
        if rises and first.is_integer() and key not in running:
            counts.append(Count(key, shared, int(first) - 1))
    told = target.binding.state_names.get("step")
    if told is not None and all(each.key != told for each in counts):
        raise UsageError(f"neither the state nor the group counts steps under {told!r}")
    return sorted(counts, key=lambda each: each.key != told)


def _require_no_other_state(found: StateMap, history: list[_Snapshot]) -> None:
    first, last = history[0], history[-1]
    own = {key: x for key, x in last.tensors.items() if key not in found.buffers.values()}
    for old, new in ((first.tensors, own), (first.shared_tensors, last.shared_tensors)):
        for key, each in new.items():
            if each.size > 1 and (key not in old or not same_values(old[key], each)):
                raise _Unconfirmed(f"its state {key!r} is no part of the rule")


def _require_resumes(target: ProbedTarget, space: Space, case: StepCase, format: Format) -> None:
    if not _resumes(target, space, case, format):
        is_random = _resumes(target, space, case, format)
        raise _Unconfirmed(
            _RANDOM if is_random else "its steps depend on more than the state that was found"
        )


def _resumes(target: ProbedTarget, space: Space, case: StepCase, format: Format) -> bool:
    start = start_of(case, space.rule, format)
    old = target.start(start)
    for grad in _gradients(case, space, format):
        old.step([grad])
    new = target.start(Start([place(old.params()[0])], start.groups))
    (state,), in_use = old.states(), space.rule.buffer_shapes(case.tensors[0].shape, case.groups[0])
    held, running = state.buffers, {name: floats(x).item() for name, x in state.numbers.items()}
    new.inject(Inject(len(case.steps), [{name: place(held[name]) for name in in_use}], running))
    return _go_on_alike(old, new, case, space, format)


def _go_on_alike(a: Run, b: Run, case: StepCase, space: Space, format: Format) -> bool:
    for run in (a, b):
        for grad in _gradients(case, space, format):
            run.step([grad])
    return same_values(a.params()[0], b.params()[0])


def _follows_its_params(target: ProbedTarget, space: Space, format: Format) -> bool:
    """Whether the target forgets a parameter that is overwritten; a master copy would not."""
    shape = fit_shape(space.rule, _SHAPE)
    case = _case(space.options({**fullest(space.rule), "weight_decay": 0.0}), shape)
    start = start_of(case, space.rule, format)
    zeros = Start([place(np.zeros(shape, format.dtype))], start.groups)
    try:
        runs = [target.start(start), target.start(zeros)]
        for run in runs:
            run.step(_gradients(case, space, format)[:1])
            run.zero_params()
        return _go_on_alike(runs[0], runs[1], case, space, format)
    except (Failure, Refusal):
        return False


@dataclass(frozen=True)
class Probed:
    """How a row is to be run, once its target has been probed."""

    target: OptimizerTarget
    space: Space
    mapping: dict[str, str] | None = None
    notes: list[str] = field(default_factory=list)
    caveats: list[str] = field(default_factory=list)  # notes on what a pass leaves out
    extra_cases: list[StepCase] = field(default_factory=list)
    quantisation: Quantisation | None = None


def probe(target: OptimizerTarget, space: Space, oracle: Oracle, without: frozenset[str]) -> Probed:
    """Maps the target's state if it is not shown. Failing that, a long run reaches late steps."""
    if space.window > 1:
        note = f"it steps once in {space.window} calls: judged on their mean gradient, from fresh"
        return Probed(target, space, notes=[note], caveats=["late steps were not exercised"])
    if target.shows_state or not isinstance(target, ProbedTarget):
        return Probed(target, space)
    found = _state_or_reason(target, space, oracle)
    plain = found if isinstance(found, StateMap) else None
    try:
        codes = find_quantisation(replace(target, state_map=plain), space, oracle)
    except (Failure, Refusal):  # which the row is to show
        probed = _probed(target, space, oracle, without, found)
        probed.extra_cases.append(_case(space.base, LARGEST))
        return probed
    if codes and not codes.problem:
        if plain:
            found = replace(plain, layouts=codes.layouts)
        else:  # small tensors may be quantised too
            only_codes = replace(target, state_map=StateMap({}, None, layouts=codes.layouts))
            found = _state_or_reason(only_codes, space, oracle)
        if isinstance(found, str):
            codes = replace(codes, problem=f"it has no state mapping ({found})")
    return replace(_probed(target, space, oracle, without, found), quantisation=codes)


def _state_or_reason(target: ProbedTarget, space: Space, oracle: Oracle) -> StateMap | str:
    try:
        return _find_state(target, space, oracle)
    except _Unconfirmed as why:
        return str(why)


def _probed(
    target: ProbedTarget,
    space: Space,
    oracle: Oracle,
    without: frozenset[str],
    found: StateMap | str,
) -> Probed:
    format = oracle.assumptions.storage
    if isinstance(found, str):
        note = f"no state mapping ({found}): judged from fresh, on parameters alone"
        hidden = Probed(target, space, notes=[note])
        if not format.contains(FLOAT32):
            if oracle.assumptions.parameter_rounding == "nearest":
                hidden.caveats.append("if it uses Kahan's summation, give --profile rounding=kahan")
            hidden.caveats.append("late steps were not exercised: the carried bound is too wide")
        elif "late-states" not in without:
            rezero = _follows_its_params(target, space, format)
            hidden.extra_cases.append(long_run(space.rule, rezero))
            if not rezero:
                hidden.caveats.append("it remembers its parameters, so late bounds are wide")
        return hidden
    hidden_features, target = target.features, replace(target, state_map=found)
    features = space.features | (target.features - hidden_features - without)
    mapped = Probed(target, replace(space, features=features), found.describe(target.sharer))
    if not found.can_be_set and "late-states" not in without:
        mapped.notes.append("its running sums were not found, so a long run reached late steps")
        mapped.extra_cases.append(long_run(space.rule, rezero=False))
    return mapped
