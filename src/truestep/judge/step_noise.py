"""The steps that a bound says little about: those with long sums, or a part in a narrow format.

The noise engine judges the parameter's change, since the parameter itself would hide it.
"""

from collections.abc import Mapping
from dataclasses import replace
from functools import lru_cache, reduce
from typing import Any

import numpy as np

from truestep.bounds.expansion import expand
from truestep.bounds.expected import expect
from truestep.bounds.noise.statistics import Origin
from truestep.bounds.verdict import Evidence, Tally
from truestep.core.formats import Format
from truestep.core.options import with_epsilon
from truestep.core.profiles import Assumptions, at_least, narrowest
from truestep.judge.arrays import floats
from truestep.judge.elements import Sample
from truestep.judge.noise import Question, judge_noise, noise_failure, truth_and_noise
from truestep.judge.rounded_stores import Traced
from truestep.spec.arithmetic.expression import Expression, nodes_of, substituted, variable
from truestep.spec.arithmetic.forms import saved
from truestep.spec.optim.compensation import change
from truestep.spec.optim.rule import RANKED_SHAPES, Rule


@lru_cache(maxsize=64)
def narrow_parts(output: Expression) -> list[Expression]:
    """What is `computed_in` a format of its own, on the way to this output."""
    return [x for x in nodes_of([output]) if x.primitive == "any_of" and x.attribute]


def has_narrow_parts(rule: Rule) -> bool:
    """At its defaults. A bound through those says next to nothing."""
    if rule.is_elementwise:
        return False
    options = with_epsilon(rule.options.resolve({}), 0)
    return bool(narrow_parts(rule.trace(RANKED_SHAPES[rule.ranks[-1]], options, 0, {})["param"]))


@lru_cache(maxsize=64)
def outgrows_bounds(output: Expression) -> bool:
    """A worst case multiplies through matrix products, and is wide at once in a narrow format."""
    dots = (each for each in nodes_of([output]) if each.primitive == "dot")
    return bool(narrow_parts(output)) or any(len(set(x.arguments[:2])) == 2 for x in dots)


def _narrowed(assumed: Assumptions, format: Format) -> Assumptions:
    floors = dict.fromkeys(("storage", "compute"), format)
    floors |= dict.fromkeys(("accumulator", "coefficient"), at_least(format))
    roles: dict[str, Any] = {k: narrowest([getattr(assumed, k), x]) for k, x in floors.items()}
    return replace(assumed, rounding="nearest", **roles)


def with_parts_bounded(
    traced: Traced, inputs: Mapping[str, Any], assumed: Assumptions
) -> tuple[Traced, Mapping[str, Any]]:
    """The same step, in which each narrow part is an input that is known by its bound."""
    if not (parts := narrow_parts(traced["param"])):
        return traced, inputs
    bounds = {
        f"part{at}": expect({"": x.arguments[0]}, inputs, _narrowed(assumed, x.attribute))[""]
        for at, x in enumerate(parts)
    }
    return _cut(tuple(traced.items())), {**inputs, **bounds}


@lru_cache(maxsize=64)
def _cut(traced: tuple[tuple[str, Expression], ...]) -> Traced:
    parts = narrow_parts(dict(traced)["param"])
    return substituted(
        dict(traced), {x: variable(f"part{at}", x.shape) for at, x in enumerate(parts)}
    )


@lru_cache(maxsize=8)
def _change(traced: tuple[tuple[str, Expression], ...]) -> tuple[Expression, int]:
    """With each buffer as it may be read back, and the most terms that meet the parameter."""
    new = dict(traced)["param"]
    forms = new.arguments if new.primitive == "any_of" else [new]
    terms = max(len(expand(each, ())) for each in forms)
    stored = {x: saved(x) for name, x in traced if name != "param"}
    return substituted({"": change(new, variable("param", new.shape))}, stored)[""], terms


def distance(traced: Traced, sample: Sample, assumed: Assumptions) -> float:
    """Of the new parameter from the truth. It costs far less than a verdict."""
    due = _change(tuple(traced.items()))[0]
    true = truth_and_noise(due, sample.inputs, _of_parts(traced, assumed), 1)[0]
    moved = floats(sample.outputs["param"]) - floats(sample.inputs["param"])
    with np.errstate(all="ignore"):
        return float(np.linalg.norm(np.nan_to_num(moved - true)))


def _of_parts(traced: Traced, assumed: Assumptions) -> Assumptions:
    return reduce(_narrowed, (x.attribute for x in narrow_parts(traced["param"])), assumed)


def judge_change(traced: Traced, sample: Sample, assumed: Assumptions, tally: Tally) -> None:
    """Raises Failure. `tally` has what the bounds said of this step alone, and keeps the better."""
    moved, terms = _change(tuple(traced.items()))
    # Each term may be added apart, and a factor such as 1 − ηλ is rounded too.
    coarsest = narrowest([assumed.storage, assumed.compute, assumed.coefficient])
    origin = Origin(sample.inputs["param"], terms * float(coarsest.roundoff))
    got = sample.outputs["param"]
    narrow = replace(_of_parts(traced, assumed), result=assumed.storage)
    question = Question({"param": moved}, sample.inputs, {"param": got}, narrow, origin=origin)
    evidence = Evidence(got.size, undecided=got.size)
    if question.suits_noise and assumed.parameter_rounding == "nearest":
        outcome = judge_noise(question)
        tally.noise_ratio = max(tally.noise_ratio, outcome.ratio)
        if found := outcome.failure:
            failure = noise_failure(found, got.shape)
            old, element = float(origin.values[found.element.index]), found.element
            ends = {x: old + getattr(element, x) for x in ("true", "low", "high")}
            shown = replace(element, got=float(got[element.index]), **ends)
            problem = f"the step of {failure.problem}"
            raise replace(failure, problem=problem, tensor=sample.tensor, violation=shown)
        evidence = outcome.evidence["param"]
    tally.outputs["param"] = min(tally.outputs.get("param", evidence), evidence, key=Evidence.merit)
