"""The built-in update rules, by name and dialect.

A rule is built in when a file of this package declares it, and its name begins with that file's.
"""

import importlib
import pkgutil
from collections.abc import Iterator, Mapping
from functools import cache

from truestep.core.errors import unknown
from truestep.spec.optim.rule import Rule

# The flag by which one class of torch's is either of two rules.
DECOUPLED = "decoupled_weight_decay"
_FILES = [each.name for each in pkgutil.iter_modules(__path__)]


@cache
def _declared_in(file: str) -> dict[str, Rule]:
    values = vars(importlib.import_module(f"{__name__}.{file}")).values()
    return {x.name: x for x in values if isinstance(x, Rule) and x.name.startswith(file)}


class _BuiltIn(Mapping[str, Rule]):
    """To look up one rule imports its file alone. The shortest names come first, from "sgd" on."""

    def __getitem__(self, name: str) -> Rule:
        for file in (each for each in _FILES if isinstance(name, str) and name.startswith(each)):
            if rule := _declared_in(file).get(name):
                return rule
        raise KeyError(name)

    def __iter__(self) -> Iterator[str]:
        names = (name for file in _FILES for name in _declared_in(file))
        return iter(sorted(names, key=lambda name: (len(name), name)))

    def __len__(self) -> int:
        return sum(len(_declared_in(file)) for file in _FILES)


RULES: Mapping[str, Rule] = _BuiltIn()


def get_rule(name: str | Rule) -> Rule:
    """From text such as "adam", "adam@keras" or "adam@keras+decay=coupled"."""
    if isinstance(name, Rule):
        return name
    plain, at, label = name.partition("@") if isinstance(name, str) else ("", "", "")
    if plain not in RULES:
        raise unknown("rule", plain or name, RULES)
    return RULES[plain].in_dialect(label) if at else RULES[plain]


def is_built_in(rule: Rule) -> bool:
    """A user's rule may have the name of one of ours."""
    return rule.name in RULES and RULES[rule.name].family is rule.family


def kin(rule: Rule) -> list[Rule]:
    """The plain rules with its options, state and switches, as Adam and AdamW are to each other.

    One run of a target serves them all. The rule's own plain form is among them.
    """
    return _built_in_kin(rule.name) if is_built_in(rule) else [rule.family.rule()]


@cache
def _built_in_kin(name: str) -> list[Rule]:
    def outline(each: Rule) -> tuple[object, ...]:
        return [*each.options.options], [*each.family.state], [*each.switches]

    return [each for each in RULES.values() if outline(each) == outline(RULES[name])]


def by_decay_flag(rule: Rule, is_decoupled: object) -> Rule | None:
    """The plain rule among its kin that `DECOUPLED` selects. None if the flag selects no rule."""
    by_decay = {each.switches.get("decay"): each for each in kin(rule)}
    return by_decay.get("decoupled" if is_decoupled else "coupled") if len(by_decay) > 1 else None
