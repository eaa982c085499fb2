"""How the options of a rule are declared, read into exact numbers and checked."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from fractions import Fraction
from numbers import Rational
from typing import Any, Literal

import numpy as np

from truestep.core.errors import UsageError, unknown

# A real option is a Fraction, `betas` a tuple of them, a count an int and a flag a bool.
Options = Mapping[str, Any]


def rational(value: Any, what: str) -> Fraction:
    """The number that `value` means: a float's exact binary value, or the ratio or decimal text."""
    if isinstance(value, bool | np.bool_):
        raise UsageError(f"{what} must be a number, not {value!r}")
    if isinstance(value, str) and re.search(r"[eE][-+]?[0-9_]{6,}", value):
        raise UsageError(f"{what} has an exponent of more than five digits: {value!r}")
    try:
        if isinstance(value, str):
            return Fraction(value)
        if isinstance(value, Rational):
            return Fraction(int(value.numerator), int(value.denominator))
        # Arrays of one element, from any library, and ml_dtypes scalars have no ratio of their own.
        number = value if hasattr(value, "as_integer_ratio") else value.item()
        return Fraction(*map(int, number.as_integer_ratio()))
    except (ArithmeticError, AttributeError, RuntimeError, TypeError, ValueError):
        raise UsageError(f"{what} must be a finite number, not {value!r}") from None


def flag(name: str, value: Any) -> bool:
    if not isinstance(value, bool | np.bool_):
        raise UsageError(f"{name} must be true or false, not {value!r}")
    return bool(value)


def not_negative(name: str, value: Any) -> Fraction:
    if (number := rational(value, name)) < 0:
        raise UsageError(f"{name} must be at least 0, not {value!r}")
    return number


@dataclass(frozen=True)
class Option:
    """A flag, a number that is at least 0, a tuple of as many as its default has, or a choice."""

    kind: Literal["flag", "real", "count", "tuple", "choice"]
    default: Any
    signed: bool = False  # a real that may be negative too
    choices: tuple[Any, ...] = ()  # for another kind, what it takes beside numbers
    tries: tuple[Any, ...] = ()  # the values that the suite gives it, beside 0 and the default
    is_below_one: bool = False  # a tuple of decay factors

    def read(self, name: str, value: Any) -> Any:
        """`value` in exact form, if it is valid."""
        if self.kind == "tuple":
            return self._read_tuple(name, value)
        if isinstance(value, str | None) and value in self.choices:
            return value
        if self.kind == "choice":
            raise UsageError(
                f"{name} must be {' or '.join(map(repr, self.choices))}, not {value!r}"
            )
        if self.kind == "flag":
            return flag(name, value)
        number = rational(value, name) if self.signed else not_negative(name, value)
        if self.kind == "count" and number.denominator != 1:
            raise UsageError(f"{name} must be a whole number, not {value!r}")
        return int(number) if self.kind == "count" else number

    def _read_tuple(self, name: str, value: Any) -> tuple[Any, ...]:
        count = len(self.default)
        if not isinstance(value, tuple | list) or len(value) != count:
            wanted = "a pair of" if count == 2 else count
            raise UsageError(f"{name} must be {wanted} numbers, not {value!r}")
        part = Option("real", None, self.signed or self.is_below_one, self.choices)
        numbers = tuple(part.read(name, each) for each in value)
        if self.is_below_one and not all(0 <= each < 1 for each in numbers):
            each = "both" if count == 2 else "all"
            raise UsageError(f"{name} must {each} be at least 0 and below 1, not {value!r}")
        return numbers


@dataclass(frozen=True, eq=False)
class RuleOptions:
    """The options that a rule takes. `conflict` says what is wrong with a combination, if any."""

    rule: str
    options: Mapping[str, Option]
    conflict: Callable[[Options], str | None] = lambda options: None

    @property
    def defaults(self) -> dict[str, Any]:
        return {name: option.default for name, option in self.options.items()}

    def option(self, name: str) -> Option:
        if name not in self.options:
            raise unknown(f"{self.rule} option", name, self.options)
        return self.options[name]

    def resolve(self, given: Options) -> dict[str, Any]:
        """Every option in exact form: `given` where it speaks, the default elsewhere."""
        for name in given:
            self.option(name)
        resolved = {
            name: option.read(name, given.get(name, option.default))
            for name, option in self.options.items()
        }
        if problem := self.conflict(resolved):
            raise UsageError(problem)
        return resolved


def as_floats(options: Options) -> dict[str, Any]:
    """Resolved options with each real as a Python float."""

    def plain(name: str, value: Any) -> Any:
        if isinstance(value, tuple):
            return tuple(plain(name, each) for each in value)
        try:
            return value if isinstance(value, int | str | None) else float(value)
        except OverflowError:
            raise UsageError(f"{name} is too large for a float") from None

    return {name: plain(name, value) for name, value in options.items()}


def with_epsilon(options: Options, epsilon: Any) -> dict[str, Any]:
    """None in a tuple stands for the gap above 1 in the parameter's format, as in Adafactor's ε."""
    return {
        name: tuple(epsilon if x is None else x for x in value)
        if isinstance(value, tuple)
        else value
        for name, value in options.items()
    }


def declare(**defaults: Any) -> dict[str, Option]:
    """Each option's kind follows from its default. A tuple that starts in [0, 1) stays there."""

    def option(default: Any) -> Option:
        if isinstance(default, Option):
            return default
        if isinstance(default, bool):
            return Option("flag", default)
        if not isinstance(default, tuple):
            return Option("real", default)
        if None in default:
            return Option("tuple", default, choices=(None,))
        is_below_one = all(0 <= each < 1 for each in default)
        return Option("tuple", default, min(default, default=0) < 0, is_below_one=is_below_one)

    return {name: option(default) for name, default in defaults.items()}
