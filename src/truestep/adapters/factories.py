"""What optax and Keras have in common: an optimizer is built from its options alone."""

import inspect
from collections import Counter
from collections.abc import Container, Iterable, Mapping
from contextlib import AbstractContextManager
from dataclasses import replace
from typing import Any

import numpy as np

from truestep.adapters.binding import Binding, bind
from truestep.adapters.classes import refusing
from truestep.adapters.inputs.actions import Inject, Start
from truestep.adapters.inputs.layouts import GuardedArray
from truestep.adapters.origin import Origin
from truestep.adapters.probed import StateMap
from truestep.adapters.scripts import call_source, literal
from truestep.adapters.signatures import signature_of
from truestep.core.errors import UsageError
from truestep.core.options import Options
from truestep.judge.failure import REFUSALS, Refusal
from truestep.spec.optim.rule import Rule

# The tensor that a piece of state belongs to, or None if it is shared, and its name.
Place = tuple[int | None, str]


def factory_signature(origin: Origin) -> list[inspect.Parameter]:
    if (signature := signature_of(origin.value)) is None:
        raise UsageError(f"{origin.name} cannot be called as (**options)")
    return signature


def bind_factory(
    origin: Origin, rule: Rule, settings: Options, renames: Mapping[str, str]
) -> Binding:
    """Bound as a class is, but for the parameters, which a factory does not take."""
    first = inspect.Parameter("_params", inspect.Parameter.POSITIONAL_ONLY)
    signature = inspect.Signature([first, *factory_signature(origin)])
    as_class = replace(origin, value=type("Factory", (), {"__signature__": signature}))
    return replace(bind(as_class, rule, settings, renames), origin=origin)


def widest_dtype(start: Start) -> np.dtype[Any]:
    """Which decides whether the library is run with 64-bit numbers."""
    dtypes: list[np.dtype[Any]] = [each.array.dtype for each in start.params]
    return max(dtypes, key=lambda each: each.itemsize)


def construction_source(binding: Binding, keywords: Mapping[str, Any]) -> str:
    return call_source(binding.origin.name, [], {k: literal(x) for k, x in keywords.items()})


def constructing() -> AbstractContextManager[None]:
    return refusing(*REFUSALS)


def numbered(places: Iterable[Place]) -> list[Place]:
    """Each tensor's names for its state, with a repeated name as "name#2" and so on."""
    seen: Counter[Place] = Counter()
    unique = []
    for tensor, name in places:
        seen[tensor, name] += 1
        unique.append((tensor, f"{name}#{seen[tensor, name]}".removesuffix("#1")))
    return unique


def late_values(
    found: StateMap, late: Inject, held: Container[Place]
) -> dict[Place, GuardedArray | int]:
    """What to set for a late state, among the places that are `held`."""
    values: dict[Place, GuardedArray | int] = {}
    for tensor, buffers in enumerate(late.buffers):
        for name, each in buffers.items():
            if (tensor, found.buffers[name]) not in held:
                raise Refusal(f"its initial state has no {name} to set")
            values[tensor, found.buffers[name]] = each
        for count in found.counts:
            if (place := (None if count.shared else tensor, count.key)) in held:
                values[place] = late.steps_taken + count.offset
    return values
