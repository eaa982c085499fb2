"""Judges one step that the caller has already run."""

from collections.abc import Mapping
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
    after = _after(chosen, resolved, new_param, new_state)
    report = RecordedStep(chosen, assumptions, resolved, before, after).report()
    if report.verdict == "fail":
        for name in (each for each in before.arrays if each in after.arrays):
            if np.shares_memory(before.arrays[name], after.arrays[name]):
                raise UsageError(
                    f"the old and the new {name} are one array; copy it before the step"
                )
    if new_state is None and chosen.buffers_in_use(resolved):
        notes = [*report.results[0].notes, "not judged: the new state, which was left out"]
        return replace(report, results=[replace(report.results[0], notes=notes)])
    return report


def _before(
    rule: Rule, options: Options, given: Mapping[str, Array], state: Mapping[str, Any] | None
) -> Moment:
    steps_taken, buffers = rule.split_state(state, options)
    arrays, shape = {**given, **_arrays(buffers)}, given["param"].shape
    for name, each in arrays.items():
        format_of(each, name)
        if each.shape != shape:
            raise UsageError(f"{name} has shape {each.shape}, but param has shape {shape}")
    running = {name: each.attribute for name, each in rule.running_numbers(state).items()}
    return Moment(arrays, {"step": Fraction(steps_taken), **running})


def _after(rule: Rule, options: Options, param: Any, state: Mapping[str, Any] | None) -> Moment:
    held = rule.known_state(state)
    names = [] if state is None else rule.buffers_in_use(options)
    for name in names:
        if held.get(name) is None:
            raise UsageError(f"new_state has no {name!r}; pass None to judge the parameter alone")
    numbers = {x: rational(held[x], f"the new {x}") for x in ("step", *rule.running) if x in held}
    return Moment(_arrays({"param": param, **{name: held[name] for name in names}}), numbers)


def _rule_options(rule: Rule, given: Options) -> Options:
    """So that a torch group can be passed whole."""
    options = {name: value for name, value in given.items() if name not in _NO_OPTIONS}
    if "betas" in rule.options.options and "decoupled_weight_decay" in options:
        meant = "adamw" if options.pop("decoupled_weight_decay") else "adam"
        if meant != rule.name:
            raise UsageError(f"with that decoupled_weight_decay, the rule is {meant}")
    return options


def _arrays(named: Mapping[str, Any]) -> dict[str, Array]:
    return {name: to_numpy(each, name) for name, each in named.items()}
