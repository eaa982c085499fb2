"""Arrays of binary128 come from numpy-quaddtype, which is an extra since it needs NumPy 2.4."""

from functools import cache
from importlib import import_module

from truestep.core.errors import UsageError
from truestep.core.formats import BINARY128, Format, get_format

HOW_TO_GET = 'install the "binary128" extra, or pip install numpy-quaddtype'


@cache
def has_binary128() -> bool:
    try:
        import_module("numpy_quaddtype")
    except Exception:  # it may also be there, with a NumPy that is too old for it
        return False
    return True


def require_binary128() -> None:
    if not has_binary128():
        raise UsageError(f"binary128 needs numpy-quaddtype and NumPy 2.4; {HOW_TO_GET}")


def wider_than_a_double() -> Format:
    """For our own use: binary128, or else a format that holds it and runs one number at a time."""
    return BINARY128 if has_binary128() else get_format("e15m113")
