"""Picks the backend that runs a format."""

from dataclasses import dataclass
from functools import cache
from typing import Any

from truestep.core.backend import Backend
from truestep.core.errors import UsageError
from truestep.core.formats import Format, get_format
from truestep.core.recipes import Recipe, accumulator_for
from truestep.impl.devices import CPU, get_device
from truestep.spec.backend import SpecBackend


def get_backend(format: object, accumulator: object = None, device: object = CPU) -> Backend:
    """The fast one where there is one, and otherwise the spec. "exact" and None mean no format."""
    if (place := get_device(device)) is not CPU:
        from truestep.impl.backend import gpu_backend

        return gpu_backend(get_backend(format, accumulator), place)
    is_exact = format is None or (isinstance(format, str) and format.strip().lower() == "exact")
    if is_exact:
        if accumulator is not None:
            raise UsageError("exact numbers take no accumulator format; their sums are exact")
        return _backend(None)
    chosen = get_format(format)
    usual = _backend(chosen)
    if accumulator is None or (own := accumulator_for(chosen, accumulator)) == usual.accumulator:
        return usual
    from truestep.impl.backend import AccumulatingBackend

    return AccumulatingBackend(usual, chosen, get_format(own))


@dataclass(frozen=True)
class ScaledBackends:
    """As `get_backend`, with the quantised products of a recipe."""

    recipe: Recipe

    def __call__(self, format: object, accumulator: object = None, device: object = CPU) -> Any:
        from truestep.impl.backend import ScaledBackend

        return ScaledBackend(get_backend(format, accumulator, device), self.recipe)


@cache
def _backend(format: Format | None) -> Backend:
    if format is None:
        return SpecBackend(None)
    from truestep.impl.backend import backend_for  # slow to import, and not always needed

    return backend_for(format) or SpecBackend(format)
