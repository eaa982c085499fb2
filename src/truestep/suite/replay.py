"""Judges a saved case again: as it was recorded, or as a target steps it now."""

import math
from collections.abc import Mapping
from dataclasses import replace
from fractions import Fraction
from typing import Any

import numpy as np

from truestep.adapters.base import OptimizerTarget
from truestep.adapters.inputs.actions import Group, Inject, Start
from truestep.adapters.inputs.layouts import place
from truestep.adapters.inputs.values import tile
from truestep.adapters.loading import find_rule
from truestep.adapters.probe_options import find_space
from truestep.adapters.state_mapping import probe
from truestep.core.errors import UsageError
from truestep.core.files import PathLike
from truestep.core.options import Options, as_floats, rational
from truestep.core.profiles import Profile
from truestep.judge.arrays import Array
from truestep.judge.case_files import load_case
from truestep.judge.failure import Failure, Refusal, require_form
from truestep.judge.recorded_step import Moment, RecordedStep
from truestep.judge.results import Report, environment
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
    shift, options = -offset % max(step.size, 1), as_floats(step.options)
    arrays = {name: tile(x, step.shape_of(name), shift) for name, x in step.before.arrays.items()}
    whole = _taken(target, step, options, arrays)
    for name, each in whole.arrays.items():
        require_form(name, each, step.shape_of(name), None)
    window = slice(None) if step.couples else slice(offset, offset + step.size)
    return replace(whole, arrays={x: y.reshape(-1)[window] for x, y in whole.arrays.items()})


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
    run.step([None if step.is_idle else place(arrays["grad"].astype(arrays["param"].dtype))])
    after = {"param": run.params()[0]}
    if not target.shows_state:
        return Moment(after, {})
    (state,) = run.states()
    for name in () if step.is_idle else step.rule.buffer_shapes(step.param_shape, step.options):
        if name not in state.buffers:
            raise Refusal(f"its state has no {name}")
    after |= {name: x for name, x in state.buffers.items() if name in step.after.arrays}
    numbers = {} if step.is_idle else {k: rational(x, k) for k, x in state.numbers.items()}
    return Moment(after, numbers | ({} if state.count is None else {"step": Fraction(state.count)}))


def _is_fresh(step: RecordedStep) -> bool:
    starts = {name: each.start(step.options) for name, each in step.rule.buffers.items()}
    return all(
        starts[name] is not None and np.all(each == each.dtype.type(float(starts[name])))
        for name, each in step.before.arrays.items()
        if name in starts
    )
