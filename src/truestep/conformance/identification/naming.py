"""`truestep.identify`."""

import warnings
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from truestep.conformance.failure import Failure, Refusal
from truestep.conformance.identification.fitting import Fitting
from truestep.conformance.identification.identity import Identity
from truestep.conformance.identification.search import Found, nearest, search
from truestep.conformance.programs import connected
from truestep.conformance.targets.catalog import BlackBox, black_box
from truestep.conformance.targets.request import Request, as_mapping
from truestep.core.dialects import Dialect
from truestep.core.errors import UsageError
from truestep.core.formats import FLOAT32, FLOAT64, Format, get_format
from truestep.core.profiles import Assumptions, Profile, resolve_profile
from truestep.spec.optim import RULES, rule_of

# Past this distance, a rule has little in common with the target.
_FAR = 0.5


def identify(
    target: Any,
    *,
    dtype: Any = "float32",
    options: Mapping[str, Any] | None = None,
    names: Mapping[str, str] | None = None,
    profile: Profile | str | None = None,
) -> Identity:
    """Says which rule and dialect an optimizer follows, from its parameters alone.

    The arguments are those of `check`. A fit on these few short runs is no verdict.
    """
    format = get_format(dtype)
    if format not in (FLOAT32, FLOAT64):
        raise UsageError(f"identify needs float32 or float64; in {format} the dialects blur")
    request = Request((), (), as_mapping(options, "options"), as_mapping(names, "names"))
    with connected(target):
        return identity_of(black_box(target, request), resolve_profile(profile, format))


def identity_of(box: BlackBox, assumed: Assumptions) -> Identity:
    with warnings.catch_warnings(), np.errstate(all="ignore"):
        warnings.simplefilter("ignore")
        fittings = []
        for fitting in _fittings(box, assumed):
            if found := search(fitting):
                return _identity(box.name, assumed.storage, found)
            fittings.append(fitting)
        dialect, distance = nearest(fittings)
    near: dict[str, Any] = {"nearest": rule_of(dialect).title, "distance": distance}
    return Identity(
        target=box.name, dtype=assumed.storage.name, **(near if distance < _FAR else {})
    )


def _fittings(box: BlackBox, assumed: Assumptions) -> Iterator[Fitting]:
    """One for each family that the target runs as, from the one that names most of its options."""
    targets, problems = [], []
    for rule in (each for name, each in RULES.items() if name != "adamw"):
        try:
            targets.append(box.target(rule))
        except (Refusal, UsageError) as error:
            problems.append(f"as {rule.name}, {error}")
    targets.sort(key=lambda each: -len(each.binding.free))
    failures = []
    for target in targets:
        try:
            yield Fitting(target, assumed, box.without)
        except (Failure, Refusal, UsageError) as error:
            problem = error.problem if isinstance(error, Failure) else error
            failures.append(f"as {target.binding.rule.name}, {problem}")
    if len(failures) == len(targets):
        raise UsageError(f"{box.name} cannot be run as an optimizer: {[*failures, *problems][0]}")


def _identity(name: str, format: Format, found: Found) -> Identity:
    first, *others = map(rule_of, found.dialects)
    return Identity(
        target=name,
        dtype=format.name,
        rule=first.title,
        coinciding=[each.title for each in others],
        differences=found.differences(Dialect(first.name)),
        ignored=found.fitting.ignored,
        assumed={each: first.options.defaults[each] for each in found.fitting.assumed},
    )
