"""Picks the backend that runs a format."""

from functools import cache

from truestep.core.backend import Backend
from truestep.core.formats import Format, get_format
from truestep.spec.backend import SpecBackend


def get_backend(format: object) -> Backend:
    """The fast one where there is one, and otherwise the spec. "exact" and None mean no format."""
    is_exact = format is None or (isinstance(format, str) and format.strip().lower() == "exact")
    return _backend(None if is_exact else get_format(format))


@cache
def _backend(format: Format | None) -> Backend:
    if format is None:
        return SpecBackend(None)
    from truestep.impl.backend import backend_for  # it loads numba

    return backend_for(format) or SpecBackend(format)
