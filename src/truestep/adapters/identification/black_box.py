"""Says which rule and dialect an optimizer follows, from its parameters alone."""

import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from truestep.adapters.base import OptimizerTarget
from truestep.adapters.identification.fitting import Fitting
from truestep.adapters.identification.identity import Identity
from truestep.adapters.identification.search import (
    Found,
    is_random,
    nearest,
    search,
)
from truestep.core.dialects import Dialect
from truestep.core.errors import UsageError
from truestep.core.formats import FLOAT32, FLOAT64, Format
from truestep.core.profiles import Assumptions, Profile, resolve_profile
from truestep.judge.failure import Failure, Refusal
from truestep.spec.optim import RULES, rule_of
from truestep.spec.optim.rule import Rule

# Past this distance, a rule has little in common with the target.
_FAR = 0.5
FORMATS = (FLOAT64, FLOAT32)


@dataclass(frozen=True)
class BlackBox:
    """An optimizer that can be run as any rule. `target` raises if it does not bind."""

    name: str
    target: Callable[[Rule], OptimizerTarget]
    without: frozenset[str] = frozenset()
    # Those that it conforms to, of the subjects that have no switches to search, such as L-BFGS.
    other_fits: Callable[[Assumptions], Sequence[str]] = lambda assumed: ()


def identity_of(
    box: BlackBox, formats: Sequence[Format] = FORMATS, profile: Profile | str | None = None
) -> Identity:
    fittings: list[Fitting] = []
    problems: list[str] = []
    with warnings.catch_warnings(action="ignore"), np.errstate(all="ignore"):
        for assumed in (resolve_profile(profile, each) for each in formats):
            if names := box.other_fits(assumed):
                first, *others = names
                dtype = assumed.storage.name
                return Identity(target=box.name, dtype=dtype, rule=first, coinciding=others)
            for fitting in _fittings(box, assumed, problems):
                if is_random(fitting):
                    return Identity(target=box.name, dtype=fitting.format.name, repeats=False)
                if found := search(fitting):
                    return _identity(box.name, found)
                fittings.append(fitting)
        if not fittings:
            raise UsageError(f"{box.name} cannot be run as an optimizer: {problems[0]}")
        format = fittings[-1].format
        # Any rule runs as any family on the options that they share, which says little.
        most = max(len(each.binding.free) for each in fittings)
        likely = [x for x in fittings if x.format == format and len(x.binding.free) >= most - 1]
        dialect, distance = nearest(likely or fittings)
    near: dict[str, Any] = {"nearest": rule_of(dialect).title, "distance": distance}
    return Identity(target=box.name, dtype=format.name, **(near if distance < _FAR else {}))


def _fittings(box: BlackBox, assumed: Assumptions, problems: list[str]) -> Iterator[Fitting]:
    """One for each family that the target runs as, from the one that names most of its options."""
    targets, unbound = [], []
    for rule in (each for name, each in RULES.items() if name != "adamw"):
        try:
            targets.append(box.target(rule))
        except (Refusal, UsageError) as error:
            unbound.append(str(error))
    for target in sorted(targets, key=lambda each: -len(each.binding.free)):
        try:
            yield Fitting(target, assumed, box.without)
        except (Failure, Refusal, UsageError) as error:
            problem = error.problem if isinstance(error, Failure) else error
            problems.append(f"as {target.binding.rule.name}, {problem}")
    problems += unbound


def _identity(name: str, found: Found) -> Identity:
    first, *others = map(rule_of, found.dialects)
    return Identity(
        target=name,
        dtype=found.fitting.format.name,
        rule=first.title,
        coinciding=[each.title for each in others],
        differences=found.differences(Dialect(first.name)),
        ignored=found.fitting.ignored,
        assumed={each: first.options.defaults[each] for each in found.fitting.assumed},
    )
