"""What users pass in, checked: parameter groups and their options, numbers, arrays, saved dicts."""

from collections.abc import Callable, Iterable, Iterator, Mapping, MutableMapping, Sequence
from typing import Any, NoReturn

import gmpy2
import numpy as np

from truestep.core.attributes import is_integer
from truestep.core.errors import UsageError
from truestep.core.formats import Format, get_format
from truestep.core.options import Option, Options, RuleOptions, as_floats, rational
from truestep.impl.devices import CPU, Device, common_device, device_of
from truestep.impl.holding import FORMAT_OF_DTYPE, OBJECT, arithmetic_for, holder
from truestep.impl.numbers import QUAD_SCALAR, Array, DType, float_array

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
        if option.is_below_one:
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


_MAX_COUNT = 2**63 - 1


def read_count(value: Any, what: str, least: int = 0) -> int:
    if not is_integer(value) or not least <= value <= _MAX_COUNT:
        raise UsageError(f"{what} must be an integer from {least} to 2**63 - 1, not {value!r}")
    return int(value)


def read_real(value: object, what: str) -> float:
    """A finite number that is at least 0."""
    return float(as_floats({what: Option("real", None).read(what, value)})[what])


def read_exact(value: object, what: str) -> Any:
    """As `read_real`, but a number that no double holds is a Fraction."""
    near, exact = read_real(value, what), rational(value, what)
    return near if near == exact else exact


def read_positive(value: object, what: str) -> float:
    if (number := read_real(value, what)) == 0:
        raise UsageError(f"{what} must be above 0, not {value!r}")
    return number


def read_format(name: object) -> Format | None:
    return None if name is None else get_format(name)


def real_array(value: Any, what: str) -> Array:
    """As `float_array`, but on the CPU any array that holds a format's numbers will do."""
    if isinstance(value, (QUAD_SCALAR, np.generic, gmpy2.mpfr)):
        value = np.array(value, object if isinstance(value, gmpy2.mpfr) else None)
    if type(value) is not np.ndarray:
        return float_array(value, what)
    if value.dtype == OBJECT and all(type(each) is gmpy2.mpfr for each in value.flat):
        return value
    return value if value.dtype in FORMAT_OF_DTYPE else float_array(value, what)


def format_in(array: Array, format: Format | None, what: str) -> Format:
    """The format of a `real_array`. Where one is named, the array must be able to hold it."""
    own = FORMAT_OF_DTYPE.get(array.dtype)
    if format is None:
        if own is None:
            raise UsageError(f"{what} holds mpfr numbers; name their format with format=")
        return own
    if own != format and array.dtype != holder(format):
        raise UsageError(f"{what} has dtype {array.dtype}, but {format} needs {holder(format)}")
    if own != format and device_of(array) is not CPU:
        raise UsageError(f"{format} runs only on the CPU, but {what} is on {device_of(array)}")
    return format


def compute_format(format: Format) -> Format:
    return arithmetic_for(format, format)


def compute_dtype(array: Array) -> DType:
    """Of a `real_array`, whatever format it holds."""
    format = FORMAT_OF_DTYPE.get(array.dtype)
    return OBJECT if format is None else holder(compute_format(format))


def field(mapping: object, key: str | int, what: str) -> Any:
    if not isinstance(mapping, Mapping):
        raise UsageError(f"{what} must be a dict, not {type(mapping).__name__}")
    if key not in mapping:
        raise UsageError(f"{what} is missing the entry {key!r}")
    return mapping[key]


def check_version(saved: object, newest: int) -> None:
    version = field(saved, "version", "the state dict")
    if not is_integer(version) or version < 1:
        raise UsageError(f"the state dict's version must be a positive integer, not {version!r}")
    if version > newest:
        raise UsageError(
            f"the state dict has version {version}, from a newer truestep; this one reads {newest}"
        )


def read_gradients(grads: object) -> list[Array | None]:
    """Each entry of a list as an array that shares its memory, or None."""
    return [
        None if grad is None else real_array(grad, f"gradient {index}")
        for index, grad in enumerate(listed(grads, "grads"))
    ]


def gradients_device(grads: Sequence[Array | None]) -> Device:
    return common_device((f"gradient {index}", grad) for index, grad in enumerate(grads))
