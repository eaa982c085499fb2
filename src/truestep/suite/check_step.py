"""Judges one step that the caller has already run."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from fractions import Fraction
from typing import Any

import numpy as np

from truestep.adapters.loading import find_rule
from truestep.core.errors import UsageError
from truestep.core.formats import format_of
from truestep.core.options import Options, rational
from truestep.core.profiles import Profile, resolve_profile
from truestep.core.subnormals import keeping_subnormals
from truestep.judge.arrays import Array, common_format, is_on_gpu, to_numpy
from truestep.judge.recorded_step import Moment, RecordedStep
from truestep.judge.results import Report
from truestep.judge.rounded_stores import rule_under
from truestep.spec.optim import DECOUPLED, by_decay_flag
from truestep.spec.optim.rule import Rule

# Entries of a torch parameter group that have no bearing on the result.
_NO_OPTIONS = (
    "params",
    "param_names",
    "initial_lr",
    "foreach",
    "fused",
    "capturable",
    "differentiable",
)


@keeping_subnormals()
def check_step(
    rule: str | Rule,
    param: Any,
    grad: Any,
    state: Mapping[str, Any] | None,
    new_param: Any,
    new_state: Mapping[str, Any] | None,
    *,
    profile: Profile | str | None = None,
    **options: Any,
) -> Report:
    """Judges one optimizer step, element by element.

    `state` is the one before the step, with torch's names; None or empty if there was none. If
    `new_state` is None, only the parameter is judged. Options left out take the rule's defaults.
    """
    given = _arrays({"param": param, "grad": grad})
    assumptions = resolve_profile(profile, common_format(given), is_on_gpu(param))
    chosen = rule_under(find_rule(rule), assumptions)
    resolved = chosen.options.resolve(_rule_options(chosen, options))
    before = _before(chosen, resolved, given, state)
    in_use = chosen.buffer_shapes(given["param"].shape, resolved)
    after = _after(chosen, in_use, new_param, new_state)
    report = RecordedStep(chosen, assumptions, resolved, before, after).report()
    if report.verdict == "fail":
        for name in (each for each in before.arrays if each in after.arrays):
            if np.shares_memory(before.arrays[name], after.arrays[name]):
                raise UsageError(
                    f"the old and the new {name} are one array; copy it before the step"
                )
    if new_state is None and in_use:
        notes = [*report.results[0].notes, "not judged: the new state, which was left out"]
        return replace(report, results=[replace(report.results[0], notes=notes)])
    return report


def _before(
    rule: Rule, options: Options, given: Mapping[str, Array], state: Mapping[str, Any] | None
) -> Moment:
    steps_taken, buffers = rule.split_state(state, options, given["param"].shape)
    arrays = {**given, **_state_arrays(buffers)}
    for name, each in arrays.items():
        format_of(each, name)
    rule.require_shapes(arrays)
    running = {name: each.attribute for name, each in rule.running_numbers(state).items()}
    return Moment(arrays, {"step": Fraction(steps_taken), **running})


def _after(
    rule: Rule, in_use: Iterable[str], param: Any, state: Mapping[str, Any] | None
) -> Moment:
    held = rule.known_state(state)
    names = [] if state is None else list(in_use)
    for name in names:
        if held.get(name) is None:
            raise UsageError(f"new_state has no {name!r}; pass None to judge the parameter alone")
    numbers = {x: rational(held[x], f"the new {x}") for x in ("step", *rule.running) if x in held}
    buffers = _state_arrays({name: held[name] for name in names})
    return Moment({**_arrays({"param": param}), **buffers}, numbers)


def _rule_options(rule: Rule, given: Options) -> Options:
    """So that a torch group can be passed whole."""
    options = {name: value for name, value in given.items() if name not in _NO_OPTIONS}
    if DECOUPLED in options and (meant := by_decay_flag(rule, options[DECOUPLED])):
        del options[DECOUPLED]
        if meant.name != rule.name:
            raise UsageError(f"with that {DECOUPLED}, the rule is {meant.name}")
    return options


def _state_arrays(named: Mapping[str, Any]) -> dict[str, Array]:
    """A buffer that is one number may be a Python float."""
    return _arrays({name: np.array(x) if type(x) is float else x for name, x in named.items()})


def _arrays(named: Mapping[str, Any]) -> dict[str, Array]:
    return {name: to_numpy(each, name) for name, each in named.items()}
