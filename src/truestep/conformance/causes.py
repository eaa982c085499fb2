"""Known variants of a rule that would explain a failure."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

from truestep.conformance.failure import Failure, Refusal
from truestep.conformance.identification.fitting import Fitting
from truestep.conformance.identification.search import is_random, neighbours, search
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


class _Variant(NamedTuple):
    """The rule itself, asked a changed question."""

    text: str
    vary: Vary
    option: str | None = None  # the one that it leaves out


def fitting_variants(
    rule: Rule,
    assumptions: Assumptions,
    conforms: Conforms,
    ignores: Callable[[str], bool] = lambda option: False,
) -> list[str]:
    """`ignores` runs the target with an option changed. Results alone cannot show that."""
    return [
        f"{option} is ignored" if option and ignores(option) else text
        for text, vary, option in _variants(rule)
        if conforms(Standard(assumptions, vary))
    ]


def without_refuted(
    causes: Iterable[str], rule: Rule, assumptions: Assumptions, conforms: Conforms
) -> list[str]:
    """Drops the variants that fitted a part of the results, and do not fit the whole."""
    known = {text: Standard(assumptions, vary) for text, vary, _ in _variants(rule)}
    return [each for each in causes if each not in known or conforms(known[each])]


def identified_cause(
    target: OptimizerTarget,
    assumed: Assumptions,
    without: frozenset[str],
    passes: Callable[[Rule], bool],
    explains: Callable[[Rule], bool],
) -> list[str]:
    """What `identify` finds, if the target ignores an option or is another dialect.

    Under a dialect, `passes` plays every fixed case, and `explains` the one that failed.
    """
    asked = target.binding.rule
    if asked.choice is None:
        return []
    try:
        is_wide = assumed.storage.contains(FLOAT32)
        fitting = Fitting(target, assumed if is_wide else resolve_profile(None, FLOAT32), without)
    except (Failure, Refusal, UsageError):
        return []
    if is_random(fitting):
        return []
    found = None if fitting.fits(asked.choice) else search(fitting)
    differences = found.differences(asked.choice) if found else []
    text = "; ".join([*differences, *(f"{name} is ignored" for name in fitting.ignored)])
    if found and not fitting.ignored:
        if not explains(other := rule_of(found.dialects[0])):
            return []
        if passes(other):
            return [
                f"it fails {asked.title}, conforms to {other.title}: {text or 'a default differs'}"
            ]
        text = text and f"{text} (and more is wrong)"
        if found.dialects[0].switches.get("count") == "shared" != asked.switches["count"]:
            text += "; --without absent-gradients checks the rest"
    return [text] if text else []


def _variants(rule: Rule) -> Iterator[_Variant]:
    for name in rule.options.options:
        option = rule.options.options[name]
        if name not in ("lr", "alpha") and option.kind != "pair":
            text = f"it steps as if {name} were {'off' if option.kind == 'flag' else 0}"
            yield _Variant(text, _setting(name, option.read(name, zero(rule, name))), name)
    if "maximize" in rule.options.options and "weight_decay" in rule.options.options:
        yield _Variant("maximize negates the weight decay too", _negated_decay)
    if rule.uses_step(sharp(rule)):
        yield _Variant(
            "the step count is one too high", lambda q: replace(q, steps_taken=q.steps_taken + 1)
        )
    summed = "it sums the gradients of a window, and the rule takes their mean"
    yield _Variant(summed, partial(replace, sums_window=True))
    if rule.choice and COMPENSATION not in rule.buffers:
        for other in neighbours(rule.choice, 1):
            (name,) = (name for name, x in other.switches.items() if x != rule.switches[name])
            yield _Variant(other.meaning(name), partial(replace, rule=rule_of(other)))


def _changed(question: Question, **options: Any) -> Question:
    return replace(question, options={**question.options, **options})


def _setting(name: str, value: Any) -> Vary:
    return lambda question: _changed(question, **{name: value})


def _negated_decay(question: Question) -> Question:
    sign = -1 if question.options["maximize"] else 1
    return _changed(question, weight_decay=sign * question.options["weight_decay"])
