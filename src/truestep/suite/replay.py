"""Judges a saved case again: as it was recorded, or as a target steps it now."""

import math
from collections.abc import Mapping
from dataclasses import replace
from fractions import Fraction
from typing import Any

import numpy as np

from truestep.adapters.base import OptimizerTarget, Run
from truestep.adapters.inputs.actions import Group, Inject, Start
from truestep.adapters.inputs.layouts import place
from truestep.adapters.inputs.sparse import with_terms
from truestep.adapters.inputs.values import tile
from truestep.adapters.loading import find_rule
from truestep.adapters.probe_options import find_space
from truestep.adapters.probed import ProbedRun
from truestep.adapters.state_mapping import probe
from truestep.core.errors import UsageError
from truestep.core.files import PathLike
from truestep.core.options import Options, as_floats, rational
from truestep.core.profiles import Profile
from truestep.judge.arrays import Array, same_values
from truestep.judge.case_files import load_case
from truestep.judge.failure import Failure, Refusal, require_form
from truestep.judge.recorded_step import Moment, RecordedStep
from truestep.judge.results import Report, environment
from truestep.judge.sparse import TERMS
from truestep.judge.steps import Oracle
from truestep.suite.catalog import black_box
from truestep.suite.programs import connected
from truestep.suite.request import Request

_MOST_ELEMENTS = 2**31


def replay(path: PathLike, target: Any, request: Request, profile: Profile | str | None) -> Report:
    """With a `target` of None, the results in the file are judged."""
    if len(request.rules) > 1:
        raise UsageError("a case is judged by one rule")
    if target is None and (request.settings or request.renames):
        raise UsageError("--set and --map need a target: truestep check TARGET --case FILE")
    case = load_case(path, next(map(find_rule, request.rules), None), profile)
    step, name = case.step, str(path)
    if target is not None:
        with connected(target):
            box = black_box(target, request)
            try:
                after = _stepped(box.target(step.rule), step, case.offset)
                step, name = replace(step, after=after), box.name
            except (Failure, Refusal) as error:
                why = error.problem if isinstance(error, Failure) else error
                raise UsageError(f"{box.name} cannot take the step in {path}: {why}") from None
    note = f"{step.size:,} element(s), saved from an earlier failure ({case.source})"
    result = replace(step.result(), notes=[note])
    return Report(results=[result], target=name, seed=0, environment=environment())


def _stepped(target: OptimizerTarget, step: RecordedStep, offset: int) -> Moment:
    """What the target makes of the step's inputs, in their place in a parameter of its shape."""
    if (elements := math.prod(step.param_shape)) > _MOST_ELEMENTS:
        raise Refusal(f"its parameter has {elements:,} elements, past the limit of 2³¹")
    coded = [*step.before.encoded.values(), *step.after.encoded.values()]
    # Codes lie at their own places, which in a sample are not side by side.
    places = coded[0].positions if coded else None
    shift, options = -offset % max(step.size, 1), as_floats(step.options)
    arrays = {name: tile(x, step.shape_of(name), shift) for name, x in step.before.arrays.items()}
    for name, each in arrays.items() if places is not None and not step.couples else ():
        each.reshape(-1)[places] = step.before.arrays[name]
    whole = _taken(target, step, options, arrays)
    for name, each in whole.arrays.items():
        require_form(name, each, step.shape_of(name), None)
    flat = replace(whole, arrays={name: each.reshape(-1) for name, each in whole.arrays.items()})
    if step.couples:
        return flat
    return flat.take(slice(offset, offset + step.size) if places is None else places)


def _taken(
    target: OptimizerTarget, step: RecordedStep, options: Options, arrays: Mapping[str, Array]
) -> Moment:
    space = find_space(target, step.assumptions.storage, frozenset())
    for name in (each for each in options if each not in space.varied):
        if space.base[name] != options[name]:
            raise Refusal(f"it has {name}={space.base[name]}, and the case has {options[name]}")
    target = probe(target, space, Oracle(step.assumptions), frozenset({"late-states"})).target
    run = target.start(Start([place(arrays["param"])], [Group(options, [0])]))
    buffers = {name: place(x) for name, x in arrays.items() if name in step.rule.buffers}
    if step.steps_taken or not _is_fresh(step):
        if "late-states" not in target.features:
            raise Refusal("its state was not found, so it cannot be set")
        saved = {k: float(x) for k, x in step.before.numbers.items() if k in step.rule.running}
        running = step.rule.numbers_after(options, 0) | saved
        run.inject(Inject(step.steps_taken, [buffers], running))
        _set_codes(run, step.before)
    grad = None if step.is_idle else place(arrays["grad"].astype(arrays["param"].dtype))
    if grad and "grad" + TERMS in arrays and target.takes_sparse:
        grad = with_terms(grad.array, arrays["grad" + TERMS])
    run.step([grad])
    after = {"param": run.params()[0]}
    if not target.shows_state:
        return Moment(after, {})
    (state,) = run.states()
    for name in () if step.is_idle else step.rule.buffer_shapes(step.param_shape, step.options):
        if name not in state.buffers:
            raise Refusal(f"its state has no {name}")
    after |= {name: x for name, x in state.buffers.items() if name in step.after.arrays}
    numbers = {} if step.is_idle else {k: rational(x, k) for k, x in state.numbers.items()}
    numbers |= {} if state.count is None else {"step": Fraction(state.count)}
    return Moment(after, numbers, {name: x for name, x in state.encoded.items() if name in after})


def _set_codes(run: Run, saved: Moment) -> None:
    if not isinstance(run, ProbedRun):
        return
    run.set_encoded(0, saved.encoded)
    for name, now in run.states()[0].encoded.items():
        old = saved.encoded.get(name)
        if old is None or not same_values(now.take(old.positions).values(), saved.arrays[name]):
            raise Refusal(f"its quantised {name} cannot be set to that of the case")


def _is_fresh(step: RecordedStep) -> bool:
    starts = {name: each.start(step.options) for name, each in step.rule.buffers.items()}
    return all(
        starts[name] is not None and np.all(each == each.dtype.type(float(starts[name])))
        for name, each in step.before.arrays.items()
        if name in starts
    )
