"""Parameter groups: a fixed list of parameters, with options that are checked when they are set."""

from collections.abc import Callable, Iterable, Iterator, Mapping, MutableMapping
from typing import Any, NoReturn

import numpy as np

from truestep.core.errors import UsageError
from truestep.core.options import Options, RuleOptions, as_floats
from truestep.impl.devices import device_of
from truestep.impl.numbers import Array

Params = Iterable[Array] | Iterable[Mapping[str, Any]]
Change = Callable[[Options, Options], Options]  # `changed_options` for one rule

_FIXED = "an optimizer's groups and parameters are fixed; build a new optimizer"


def changed_options(
    declared: RuleOptions, is_exact: bool, options: Options, changes: Options
) -> dict[str, Any]:
    """Valid `options` with `changes` made, as floats and bools. Only the changes are read again.

    `is_exact`: a number that no double holds stays a Fraction.
    """
    result = dict(options)
    for name, value in changes.items():
        option = declared.option(name)
        result.update(as_floats({name: (exact := option.read(name, value))}))
        if option.kind == "pair":
            option.read(name, result[name])  # a ratio just below 1 may have rounded to 1
        if is_exact and exact != result[name]:
            result[name] = exact
    if problem := declared.conflict(result):
        raise UsageError(problem)
    return result


def listed(values: object, what: str) -> list[Any]:
    """The items of an ordered collection. An array is not one: it would give its rows."""
    if isinstance(values, list):
        return values.copy()
    if device_of(values) and not isinstance(values, np.generic):
        raise UsageError(f"{what} must be a list of arrays, not a bare array; put it in a list")
    if not isinstance(values, Iterable) or isinstance(values, str | Mapping | set | frozenset):
        raise UsageError(f"{what} must be a list of arrays, not {type(values).__name__}")
    return list(values)


class FixedList(list[Any]):
    """A list that refuses changes, which the optimizer would otherwise silently ignore."""

    def _refuse(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise UsageError(_FIXED)

    append = clear = extend = insert = pop = remove = reverse = sort = _refuse
    __setitem__ = __delitem__ = __iadd__ = __imul__ = _refuse

    def __reduce__(self) -> tuple[Any, ...]:
        return list, (list(self),)


class Unscaled(list[Any]):
    """Gradients from `LossScaler.unscale`: float32 where the parameter has 16 bits."""


class ParamGroup(MutableMapping[str, Any]):
    """A mapping of "params" and every option. A refused change leaves it as it was."""

    def __init__(self, change: Change, params: list[Array], options: Options) -> None:
        self._change = change
        self._params = params
        self.options = options

    def __getitem__(self, name: str) -> Any:
        return FixedList(self._params) if name == "params" else self.options[name]

    def __setitem__(self, name: str, value: Any) -> None:
        self.update({name: value})

    def __delitem__(self, name: str) -> NoReturn:
        raise UsageError(f"{name!r} cannot be removed from a parameter group")

    def __iter__(self) -> Iterator[str]:
        return iter(("params", *self.options))

    def __len__(self) -> int:
        return 1 + len(self.options)

    def __repr__(self) -> str:
        return repr(dict(self))

    def update(self, other: Any = (), /, **named: Any) -> None:
        """Changes several options together, or none of them."""
        changes = dict(other, **named)
        if "params" in changes:
            raise UsageError(_FIXED)
        self.options = self._change(self.options, changes)


def read_groups(params: Params) -> list[tuple[list[Array], Options]]:
    """Each group's arrays and own options, from a list of arrays or of dicts with "params"."""
    entries = listed(params, "params")
    if not any(isinstance(entry, Mapping) for entry in entries):
        entries = [{"params": entries}]
    groups: list[tuple[list[Array], Options]] = []
    for number, entry in enumerate(entries):
        if not isinstance(entry, Mapping):
            raise UsageError("params must be all arrays or all groups, not a mixture")
        if "params" not in entry:
            raise UsageError(f"group {number} has no 'params'")
        changes = {name: value for name, value in entry.items() if name != "params"}
        members = listed(entry["params"], f"'params' of group {number}")
        groups.append((members, changes))
    return groups
