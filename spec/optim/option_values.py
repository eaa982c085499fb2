"""The values that a rule's options take in the suite, and the combinations of them."""

import itertools
from typing import Any

from truestep.core.options import Option, Options
from truestep.spec.optim.rule import Rule

_ZEROS = {"flag": False, "real": 0.0, "count": 0}
# For an option that declares none: by its kind, or by a name that most rules give it. The first is
# dyadic, so that bounds stay tight, and is large enough for its term to matter.
_BY_KIND: dict[str, tuple[Any, ...]] = {
    "flag": (False, True),
    "real": (0.375, 0.5, 0.1),
    "count": (2, 3),
}
# The first two of a tuple of decay factors. Any others go through `_FURTHER_FACTORS`.
_FACTORS = ((0.5, 0.75), (0.75, 0.5), (0.0, 0.75), (0.25, 0.0), (0.9, 0.95), (0.99, 0.99999))
_FURTHER_FACTORS = (0.875, 0.25, 0.625, 0.375, 0.999, 0.0)
_BY_NAME = {
    "lr": (0.5, 1.0, 0.1, 1e-3, 3e-5, 4.0),
    "eps": (0.125, 1.0, 1e-3, 1e-6, 1e-15),
    "weight_decay": (0.25, 1.0, 0.1, 1e-4),
    "momentum": (0.625, 1.0, 0.9, 0.99),
}


def usual_tries(name: str, option: Option) -> tuple[Any, ...]:
    if option.is_below_one:
        count = len(option.default)
        further = _FURTHER_FACTORS * (count + 1)
        return tuple((*x, *further[at:])[:count] for at, x in enumerate(_FACTORS))
    if option.kind == "tuple":
        return tuple(
            tuple(x * 2**at for at in range(len(option.default))) for x in _BY_KIND["real"]
        )
    return _BY_NAME[name] if option.kind == "real" and name in _BY_NAME else _BY_KIND[option.kind]


def zero(rule: Rule, name: str) -> Any:
    """A choice has none, and keeps its default."""
    option = rule.options.options[name]
    if option.kind == "tuple":
        return (0.0,) * len(option.default)
    return _ZEROS.get(option.kind, option.default)


def choices(rule: Rule, name: str) -> tuple[Any, ...]:
    """Every value tried, the dyadic one first."""
    option = rule.options.options[name]
    return tuple(dict.fromkeys((*option.tries, option.default, zero(rule, name))))


def dyadic(rule: Rule) -> dict[str, Any]:
    """Options at which every term matters, with every flag off."""
    return {name: choices(rule, name)[0] for name in rule.options.options}


def non_dyadic(rule: Rule, options: Options) -> Options:
    """With values that round in every format, where a coefficient that is too narrow shows."""

    def rounds(value: Any) -> bool:
        parts = value if isinstance(value, tuple) else [value]
        return any(isinstance(each, float) and each * 256 % 1 for each in parts)

    return {k: x and next(filter(rounds, choices(rule, k)), x) for k, x in options.items()}


def corners(rule: Rule) -> list[Options]:
    """The dyadic options with each valid choice of flags, and of terms that zero switches off."""
    base = dyadic(rule)
    switches = {
        name: (False, True) if isinstance(default, bool) else (base[name], zero(rule, name))
        for name, default in rule.options.defaults.items()
        if default is True or default == 0 or name == "weight_decay"
    }
    mixes = (
        dict(zip(switches, each, strict=True)) for each in itertools.product(*switches.values())
    )
    return [base | mix for mix in mixes if not rule.options.conflict(base | mix)]


def zeroed(rule: Rule) -> list[Options]:
    """The dyadic options with each one in turn at zero, and each part of a tuple."""
    base = dyadic(rule)
    changes = (
        {name: value}
        for name in base
        for value in choices(rule, name)
        if value != base[name] and (0 in value if isinstance(value, tuple) else value == 0)
    )
    return [base | change for change in changes]
