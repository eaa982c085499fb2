"""Which optimizer a run uses, and with what options."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from fractions import Fraction
from typing import Any, ClassVar, Self

import numpy as np

from truestep.core import attributes as read
from truestep.core import options as rules
from truestep.core.errors import UsageError, unknown
from truestep.core.shapes import Shape
from truestep.impl.optim import OPTIMIZERS
from truestep.training.settings import (
    DecimalText,
    Settings,
    choice,
    decimal,
    flag,
    is_none,
    real,
    setting,
)

# Each of our optimizers is a kind, by its rule's name. Only SGD is two, without and with momentum.
KINDS = dict(sorted({**OPTIMIZERS, "sgd_momentum": OPTIMIZERS["sgd"]}.items()))
_FIELD_FOR = {"lr": "learning_rate", "betas": "beta1 and beta2", "eps": "epsilon"}


class Options(Mapping[str, Any]):
    """A dict that cannot change, and so has a hash."""

    def __init__(self, items: Mapping[str, Any]) -> None:
        self._items = dict(items)

    def __getitem__(self, name: str) -> Any:
        return self._items[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._items)

    def __len__(self) -> int:
        return len(self._items)

    def __hash__(self) -> int:
        return hash(frozenset(self._items.items()))

    def __repr__(self) -> str:
        return repr(self._items)


def _decay_factor(name: str, value: Any) -> Fraction:
    if not 0 <= (number := read.real(name, value)) < 1:
        raise UsageError(f"{name} must be at least 0 and below 1, not {value!r}")
    return number


def _as_written(value: Any) -> Any:
    if isinstance(value, tuple | list):
        return type(value)(map(_as_written, value))
    return None if is_none(value) else decimal(value)


def _table(name: str, value: Any) -> Mapping[str, Any]:
    if not isinstance(value, Mapping):
        raise UsageError(f"{name} must be a table, not {value!r}")
    return value


@dataclass(frozen=True)
class OptimizerConfig(Settings):
    """A kind reads the fields that its rule has. `options` holds the rest of the rule's options."""

    kind: str = setting("adamw", choice("optimizer", *KINDS))
    learning_rate: Fraction = setting(0.001, real(read.positive))
    momentum: Fraction = setting(0.9, real(read.probability))
    beta1: Fraction = setting(0.9, real(_decay_factor))
    beta2: Fraction = setting(0.999, real(_decay_factor))
    epsilon: Fraction = setting(1e-8, real(read.positive))
    weight_decay: Fraction = setting(0.01, real(read.not_negative))
    options: Mapping[str, Any] = setting(Options({}), _table)

    _DEPENDENT: ClassVar = {"kind": ("options",)}

    def __post_init__(self) -> None:
        super().__post_init__()
        self._settle("options", Options({x: self._option(x, y) for x, y in self.options.items()}))
        rules.as_floats(self.arguments())

    @classmethod
    def sgd(cls, learning_rate: Any) -> Self:
        return cls("sgd", learning_rate)

    @classmethod
    def sgd_momentum(cls, learning_rate: Any, momentum: Any) -> Self:
        return cls("sgd_momentum", learning_rate, momentum)

    @classmethod
    def adam(cls, learning_rate: Any) -> Self:
        return cls("adam", learning_rate)

    @classmethod
    def adamw(cls, learning_rate: Any, weight_decay: Any) -> Self:
        return cls("adamw", learning_rate, weight_decay=weight_decay)

    def arguments(self) -> dict[str, Any]:
        """Every option of the rule, exactly, under the name that its constructor takes."""
        rule = KINDS[self.kind].declared_options()
        defaults = {name: _as_written(value) for name, value in rule.defaults.items()}
        return rule.resolve({**defaults, **self._from_fields(), **self.options})

    def for_shape(self, shape: Shape) -> Self:
        """What steps a parameter of this shape. Muon leaves all but matrices to AdamW."""
        return self.updated({"kind": "adamw"}) if self.kind == "muon" and len(shape) != 2 else self

    def _unread(self) -> list[str]:
        """The fields that this kind has no use for."""
        taken = self._from_fields() | self.for_shape(())._from_fields()
        option_of = {"momentum": "momentum", "beta1": "betas", "beta2": "betas", "epsilon": "eps"}
        if self.kind != "lbfgs":  # whose decay the trainer adds to the loss
            option_of["weight_decay"] = "weight_decay"
        return [name for name, option in option_of.items() if option not in taken]

    def _from_fields(self) -> dict[str, Any]:
        offered: dict[str, Any] = {
            "lr": self.learning_rate,
            "betas": (self.beta1, self.beta2),
            "eps": self.epsilon,
            "weight_decay": self.weight_decay,
        }
        rule = KINDS[self.kind].declared_options()
        if self.kind == "sgd_momentum" or rule.defaults.get("momentum"):
            offered["momentum"] = self.momentum
        # A field cannot stand for more numbers than it has, such as AdEMAMix's three betas.
        lengths = {name: np.size(default) for name, default in rule.defaults.items()}
        return {x: y for x, y in offered.items() if np.size(y) == lengths.get(x)}

    def _option(self, name: str, value: Any) -> Any:
        rule, taken = KINDS[self.kind].declared_options(), self._from_fields()
        if name in taken:
            raise UsageError(f"{name} is not for options; set {_FIELD_FOR.get(name, name)}")
        if self.kind == "sgd" and name in ("momentum", "dampening", "nesterov"):
            raise UsageError(f"sgd has no {name}; the kind sgd_momentum has")
        if name not in rule.options:
            raise unknown(f"{self.kind} option", name, (x for x in rule.options if x not in taken))
        if rule.options[name].kind == "flag":
            return flag(name, value)
        if rule.options[name].kind == "tuple" and isinstance(value, str):  # as --set gives it
            value = [DecimalText(each.strip()) for each in value.strip("[]() ").split(",")]
        return rule.options[name].read(name, _as_written(value))
