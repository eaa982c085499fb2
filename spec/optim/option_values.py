"""The values that each option takes in the suite."""

import itertools
from typing import Any

from truestep.core.options import Options
from truestep.spec.optim.rule import Rule

# The first value is the *sharp* one: it rounds nowhere, so bounds stay tight, and it is large
# enough for its term to matter. The defaults and zero are added to these.
_VALUES: dict[str, tuple[Any, ...]] = {
    "lr": (0.5, 1.0, 0.1, 1e-3, 3e-5, 4.0),
    "betas": ((0.5, 0.75), (0.75, 0.5), (0.0, 0.75), (0.25, 0.0), (0.9, 0.95), (0.99, 0.99999)),
    "eps": (0.125, 1.0, 1e-3, 1e-6, 1e-15),
    "weight_decay": (0.25, 1.0, 0.1, 1e-4),
    "momentum": (0.625, 1.0, 0.9, 0.99),
    "dampening": (0.125, 1.0, 0.1, 0.9),
    "lr_decay": (0.75, 1.0, 1e-3),
    "initial_accumulator_value": (1.5, 0.1),
    "alpha": (0.75, 0.5, 0.25, 1.0, 0.9, 0.999),
    "warmup_steps": (4, 1, 2, 1000),
    "r": (1.0, 0.5, 2.0),
    "weight_lr_power": (1.0, 0.5, 3.0),
}
# For an option of a user's own rule that has another name.
_BY_KIND = {
    "flag": (False, True),
    "real": (0.375, 0.5, 0.1),
    "count": (2, 3),
    "pair": _VALUES["betas"],
}


def zero(rule: Rule, name: str) -> Any:
    return {"flag": False, "real": 0.0, "count": 0, "pair": (0.0, 0.0)}[
        rule.options.options[name].kind
    ]


def choices(rule: Rule, name: str) -> tuple[Any, ...]:
    """Every value tried, the sharp one first."""
    option = rule.options.options[name]
    listed = _VALUES.get(name, ())
    is_same_kind = bool(listed) and type(listed[0]) is type(zero(rule, name))
    values = (
        *(listed if is_same_kind else _BY_KIND[option.kind]),
        option.default,
        zero(rule, name),
    )
    return tuple(dict.fromkeys(values))


def dyadic(rule: Rule) -> dict[str, Any]:
    """Options at which every term matters, with every flag off."""
    return {name: choices(rule, name)[0] for name in rule.options.options}


def non_dyadic(rule: Rule, options: Options) -> Options:
    """With values that round in every format, where a coefficient that is too narrow shows."""

    def rounds(value: Any) -> bool:
        return any(each * 256 % 1 for each in (value if isinstance(value, tuple) else [value]))

    return {k: x and next(filter(rounds, choices(rule, k)), x) for k, x in options.items()}


def corners(rule: Rule) -> list[Options]:
    """The sharp options with each valid choice of flags, and of terms that zero switches off."""
    base = dyadic(rule)
    switches = {
        name: (False, True) if isinstance(default, bool) else (base[name], zero(rule, name))
        for name, default in rule.options.defaults.items()
        if default == 0 or name == "weight_decay"
    }
    mixes = (
        dict(zip(switches, each, strict=True)) for each in itertools.product(*switches.values())
    )
    return [base | mix for mix in mixes if not rule.options.conflict(base | mix)]


def zeroed(rule: Rule) -> list[Options]:
    """The sharp options with each one in turn at zero, and each half of a pair."""
    base = dyadic(rule)
    changes = (
        {name: value}
        for name in base
        for value in choices(rule, name)
        if value != base[name] and (0 in value if isinstance(value, tuple) else value == 0)
    )
    return [base | change for change in changes]
