"""Known variants and looser profiles that would explain a failure."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from fractions import Fraction
from math import sqrt
from typing import Any

import numpy as np

from truestep.conformance.inputs.option_values import sharp, zero
from truestep.conformance.step_judge import Question, Standard
from truestep.core.formats import BFLOAT16, FLOAT32, TF32
from truestep.core.profiles import DEFAULT_ULPS, Assumptions
from truestep.spec.optim import RULES
from truestep.spec.optim.rule import Rule

Vary = Callable[[Question], Question]
Conforms = Callable[[Standard], bool]


def fitting_variants(rule: Rule, assumptions: Assumptions, conforms: Conforms) -> list[str]:
    return [text for text, vary in _variants(rule) if conforms(Standard(assumptions, vary))]


def looser_profile(assumptions: Assumptions, conforms: Conforms) -> str | None:
    """The mildest setting of `--profile` under which the target conforms, if there is one."""
    storage = assumptions.storage
    settings = ["flush_to_zero=true", ",".join(f"{name}=64" for name in DEFAULT_ULPS)]
    narrower = {
        "coefficient": (FLOAT32, storage),
        "accumulator": (FLOAT32, storage),
        "compute": dict.fromkeys((storage, FLOAT32, TF32, BFLOAT16)),
    }
    for role, formats in narrower.items():
        now = getattr(assumptions, role)
        settings += [f"{role}={each}" for each in formats if each != now and now.contains(each)]
    return next((each for each in settings if conforms(Standard(assumptions.changed(each)))), None)


def _variants(rule: Rule) -> Iterator[tuple[str, Vary]]:
    """Each is the rule itself, asked a changed question."""
    for name in rule.options.options:
        if name not in ("lr", "betas", "alpha"):
            yield f"{name} is ignored", _setting(name, zero(rule, name))
    yield "maximize negates the weight decay too", _negated_decay
    if rule.uses_step(sharp(rule)):
        yield "the step count is one too high", lambda q: replace(q, steps_taken=q.steps_taken + 1)
    if rule.name == "sgd":
        yield "the first momentum step is damped", _damped_first_step
    if "betas" in rule.options.options:
        yield "ε is added before the bias correction", _eps_before_correction
        yield "there is no bias correction", lambda q: replace(q, steps_taken=2**23)
    if rule.name == "adam":
        yield "the decay is decoupled, as in adamw", lambda q: replace(q, rule=RULES["adamw"])
    if rule.name == "adamw":
        yield (
            "the decay is added to the gradient, as in adam",
            lambda q: replace(q, rule=RULES["adam"]),
        )
        yield "the decay is not scaled by the rate", _unscaled_decay
        yield "the decay is applied after the step", _decay_after_step


def _changed(question: Question, **options: Any) -> Question:
    return replace(question, options={**question.options, **options})


def _setting(name: str, value: Any) -> Vary:
    return lambda question: _changed(
        question, **{name: value if value is False else Fraction(value)}
    )


def _negated_decay(question: Question) -> Question:
    sign = -1 if question.options["maximize"] else 1
    return _changed(question, weight_decay=sign * question.options["weight_decay"])


def _damped_first_step(question: Question) -> Question:
    zeros = np.zeros_like(question.inputs["grad"])
    return replace(question, inputs={"momentum_buffer": zeros, **question.inputs})


def _eps_before_correction(question: Question) -> Question:
    correction = 1 - float(question.options["betas"][1]) ** (question.steps_taken + 1)
    return _changed(question, eps=question.options["eps"] / Fraction(sqrt(correction) or 1))


def _unscaled_decay(question: Question) -> Question:
    lr, decay = question.options["lr"], question.options["weight_decay"]
    return _changed(question, weight_decay=decay / (lr or 1))


def _decay_after_step(question: Question) -> Question:
    """(p − ηd)(1 − ηλ) is the rule at the rate η(1 − ηλ) with the decay λ/(1 − ηλ)."""
    lr, decay = question.options["lr"], question.options["weight_decay"]
    factor = 1 - lr * decay or Fraction(1, 2**80)
    return _changed(question, lr=lr * factor, weight_decay=decay / factor)
