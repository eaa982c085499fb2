"""The update rules, by name and dialect."""

from dataclasses import replace
from functools import cache
from types import SimpleNamespace

from truestep.core import options as declared
from truestep.core.dialects import Dialect, read_dialect
from truestep.spec.optim import adagrad, adam, rmsprop, schedule_free, sgd
from truestep.spec.optim.rule import Rule

_FAMILIES = {
    options.rule: (options, build)
    for options, build in (
        (declared.SGD, sgd.rule),
        (declared.ADAGRAD, adagrad.rule),
        (declared.ADAM, adam.rule),
        (declared.ADAMW, adam.rule),
        (declared.RMSPROP, rmsprop.rule),
        (declared.SCHEDULE_FREE_SGD, schedule_free.sgd_rule),
        (declared.SCHEDULE_FREE_ADAMW, schedule_free.adamw_rule),
    )
}


@cache
def rule_of(dialect: Dialect) -> Rule:
    options, build = _FAMILIES[dialect.rule]
    own = {name: replace(options.options[name], default=x) for name, x in dialect.defaults.items()}
    options = replace(options, options={**options.options, **own})
    return replace(build(options, SimpleNamespace(**dialect.switches)), choice=dialect)


RULES = {name: rule_of(Dialect(name)) for name in _FAMILIES}


def get_rule(name: str | Rule) -> Rule:
    return name if isinstance(name, Rule) else rule_of(read_dialect(name))
