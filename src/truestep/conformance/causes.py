"""Known variants of a rule that would explain a failure."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

from truestep.conformance.failure import Failure, Refusal
from truestep.conformance.identification.fitting import Fitting
from truestep.conformance.identification.search import neighbours, search
from truestep.conformance.inputs.option_values import sharp, zero
from truestep.conformance.step_judge import Question, Standard
from truestep.conformance.targets.base import OptimizerTarget
from truestep.core.errors import UsageError
from truestep.core.formats import FLOAT32
from truestep.core.profiles import Assumptions, resolve_profile
from truestep.spec.optim import rule_of
from truestep.spec.optim.compensation import COMPENSATION
from truestep.spec.optim.rule import Rule

Vary = Callable[[Question], Question]
Conforms = Callable[[Standard], bool]


def fitting_variants(rule: Rule, assumptions: Assumptions, conforms: Conforms) -> list[str]:
    return [text for text, vary in _variants(rule) if conforms(Standard(assumptions, vary))]


def identified_cause(
    target: OptimizerTarget,
    assumed: Assumptions,
    without: frozenset[str],
    passes: Callable[[Rule], bool],
) -> list[str]:
    """What `identify` finds, if the target ignores an option or is another dialect."""
    asked = target.binding.rule
    if asked.choice is None:
        return []
    try:
        is_wide = assumed.storage.contains(FLOAT32)
        fitting = Fitting(target, assumed if is_wide else resolve_profile(None, FLOAT32), without)
    except (Failure, Refusal, UsageError):
        return []
    found = None if fitting.fits(asked.choice) else search(fitting)
    differences = found.differences(asked.choice) if found else []
    text = "; ".join([*differences, *(f"{name} is ignored" for name in fitting.ignored)])
    if found and not fitting.ignored:
        if passes(other := rule_of(found.dialects[0])):
            return [
                f"it fails {asked.title}, conforms to {other.title}: {text or 'a default differs'}"
            ]
        text = text and f"{text} (and more is wrong)"
        if found.dialects[0].switches.get("count") == "shared" != asked.switches["count"]:
            text += "; --without absent-gradients checks the rest"
    return [text] if text else []


def _variants(rule: Rule) -> Iterator[tuple[str, Vary]]:
    """Each is the rule itself, asked a changed question."""
    for name in rule.options.options:
        option = rule.options.options[name]
        if name not in ("lr", "alpha") and option.kind != "pair":
            yield f"{name} is ignored", _setting(name, option.read(name, zero(rule, name)))
    if "maximize" in rule.options.options and "weight_decay" in rule.options.options:
        yield "maximize negates the weight decay too", _negated_decay
    if rule.uses_step(sharp(rule)):
        yield "the step count is one too high", lambda q: replace(q, steps_taken=q.steps_taken + 1)
    if rule.choice and COMPENSATION not in rule.buffers:
        for other in neighbours(rule.choice, 1):
            (name,) = (name for name, x in other.switches.items() if x != rule.switches[name])
            yield other.meaning(name), partial(replace, rule=rule_of(other))


def _changed(question: Question, **options: Any) -> Question:
    return replace(question, options={**question.options, **options})


def _setting(name: str, value: Any) -> Vary:
    return lambda question: _changed(question, **{name: value})


def _negated_decay(question: Question) -> Question:
    sign = -1 if question.options["maximize"] else 1
    return _changed(question, weight_decay=sign * question.options["weight_decay"])
