"""Every op, as a function of traced values. `docs/rules-and-ops.md` has the signatures."""

from collections.abc import Callable as _Callable

from truestep.core import op_table as _table
from truestep.core.errors import UsageError as _UsageError
from truestep.graph import values as _values

__all__ = list(_table.OPS)


def __getattr__(name: str) -> _Callable[..., _values.Value]:
    try:
        return _values.function_of(_table.get_op(name))
    except _UsageError as error:
        raise AttributeError(str(error)) from None


def __dir__() -> list[str]:
    return __all__
