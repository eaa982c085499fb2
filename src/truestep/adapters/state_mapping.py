"""How a row is run on a target that keeps its state under names of its own, or hides it."""

from dataclasses import dataclass, field, replace

from truestep.adapters.base import OptimizerTarget
from truestep.adapters.inputs.cases import StepCase
from truestep.adapters.inputs.edge_cases import long_run
from truestep.adapters.inputs.space import Space
from truestep.adapters.probed import ProbedTarget
from truestep.adapters.state_search import Unconfirmed, find_state, follows_its_params
from truestep.core.formats import FLOAT32
from truestep.judge.steps import Oracle


@dataclass(frozen=True)
class Probed:
    """How a row is to be run, once its target has been probed."""

    target: OptimizerTarget
    space: Space
    mapping: dict[str, str] | None = None
    notes: list[str] = field(default_factory=list)
    caveats: list[str] = field(default_factory=list)  # notes on what a pass leaves out
    extra_cases: list[StepCase] = field(default_factory=list)


def probe(target: OptimizerTarget, space: Space, oracle: Oracle, without: frozenset[str]) -> Probed:
    """Maps the target's state if it is not shown. Failing that, a long run reaches late steps."""
    if space.window > 1:
        note = f"it steps once in {space.window} calls: judged on their mean gradient, from fresh"
        return Probed(target, space, notes=[note], caveats=["late steps were not exercised"])
    if target.shows_state or not isinstance(target, ProbedTarget):
        return Probed(target, space)
    format = oracle.assumptions.storage
    try:
        found = find_state(target, space, oracle)
    except Unconfirmed as why:
        note = f"no state mapping ({why}): judged from fresh, on parameters alone"
        hidden = Probed(target, space, notes=[note])
        if not format.contains(FLOAT32):
            if oracle.assumptions.parameter_rounding == "nearest":
                hidden.caveats.append("if it uses Kahan's summation, give --profile rounding=kahan")
            hidden.caveats.append("late steps were not exercised: the carried bound is too wide")
        elif "late-states" not in without:
            rezero = follows_its_params(target, space, format)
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
