"""The update rules, by name."""

from truestep.core.errors import unknown
from truestep.spec.optim.adagrad import ADAGRAD
from truestep.spec.optim.adam import ADAM, ADAMW
from truestep.spec.optim.rmsprop import RMSPROP
from truestep.spec.optim.rule import Rule
from truestep.spec.optim.sgd import SGD

RULES = {rule.name: rule for rule in (SGD, ADAGRAD, ADAM, ADAMW, RMSPROP)}


def get_rule(name: str) -> Rule:
    if not isinstance(name, str) or name not in RULES:
        raise unknown("rule", name, RULES)
    return RULES[name]
