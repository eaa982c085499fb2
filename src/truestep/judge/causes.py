"""Known variants of a rule that would explain a failure."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

from truestep.core.profiles import Assumptions
from truestep.judge.steps import Oracle, StepQuery
from truestep.spec.optim.compensation import COMPENSATION
from truestep.spec.optim.option_values import dyadic, zero
from truestep.spec.optim.rule import Rule

Vary = Callable[[StepQuery], StepQuery]
Conforms = Callable[[Oracle], bool]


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
        if conforms(Oracle(assumptions, vary))
    ]


def without_refuted(
    causes: Iterable[str], rule: Rule, assumptions: Assumptions, conforms: Conforms
) -> list[str]:
    """Drops the variants that fitted a part of the results, and do not fit the whole."""
    known = {text: Oracle(assumptions, vary) for text, vary, _ in _variants(rule)}
    return [each for each in causes if each not in known or conforms(known[each])]


def _variants(rule: Rule) -> Iterator[_Variant]:
    for name in rule.options.options:
        option = rule.options.options[name]
        if name not in ("lr", "alpha") and option.kind != "pair":
            text = f"it steps as if {name} were {'off' if option.kind == 'flag' else 0}"
            yield _Variant(text, _setting(name, option.read(name, zero(rule, name))), name)
    if "maximize" in rule.options.options and "weight_decay" in rule.options.options:
        yield _Variant("maximize negates the weight decay too", _negated_decay)
    if rule.uses_step(dyadic(rule)):
        yield _Variant(
            "the step count is one too high", lambda q: replace(q, steps_taken=q.steps_taken + 1)
        )
    summed = "it sums the gradients of a window, and the rule takes their mean"
    yield _Variant(summed, partial(replace, sums_window=True))
    if COMPENSATION not in rule.buffers:
        for other in rule.neighbours(1):
            (name,) = (name for name, x in other.switches.items() if x != rule.switches[name])
            yield _Variant(other.meaning(name), partial(replace, rule=other))


def _changed(query: StepQuery, **options: Any) -> StepQuery:
    return replace(query, options={**query.options, **options})


def _setting(name: str, value: Any) -> Vary:
    return lambda query: _changed(query, **{name: value})


def _negated_decay(query: StepQuery) -> StepQuery:
    sign = -1 if query.options["maximize"] else 1
    return _changed(query, weight_decay=sign * query.options["weight_decay"])
