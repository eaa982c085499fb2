"""`truestep.identify`."""

import warnings
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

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
from truestep.core.formats import FLOAT32, FLOAT64, Format, get_format
from truestep.core.profiles import Assumptions, Profile, resolve_profile
from truestep.judge.failure import Failure, Refusal
from truestep.spec.optim import RULES, rule_of
from truestep.suite.catalog import BlackBox, black_box
from truestep.suite.programs import connected
from truestep.suite.request import Request, as_mapping
from truestep.suite.row import Setup
from truestep.suite.rule_catalog import OMISSIONS

# Past this distance, a rule has little in common with the target.
_FAR = 0.5
_FORMATS = (FLOAT64, FLOAT32)


def identify(
    target: Any,
    *,
    dtype: Any = None,
    options: Mapping[str, Any] | None = None,
    names: Mapping[str, str] | None = None,
    profile: Profile | str | None = None,
) -> Identity:
    """Says which rule and dialect an optimizer follows, from its parameters alone.

    The arguments are those of `check`. With no `dtype`, it tries float64, which tells dialects
    apart best, and then float32. A fit on these few short runs is no verdict.
    """
    formats = _FORMATS if dtype is None else [get_format(dtype)]
    if formats[0] not in _FORMATS:
        raise UsageError(f"identify needs float32 or float64; in {formats[0]} the dialects blur")
    request = Request((), (), as_mapping(options, "options"), as_mapping(names, "names"))
    with connected(target):
        return identity_of(black_box(target, request), formats, profile)


def identity_of(
    box: BlackBox, formats: Sequence[Format] = _FORMATS, profile: Profile | str | None = None
) -> Identity:
    fittings: list[Fitting] = []
    problems: list[str] = []
    with warnings.catch_warnings(action="ignore"), np.errstate(all="ignore"):
        for assumed in (resolve_profile(profile, each) for each in formats):
            if identity := _by_own_rows(box, assumed):
                return identity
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


def _by_own_rows(box: BlackBox, assumed: Assumptions) -> Identity | None:
    """A subject with no switches to search is told by its rows, on their ordinary cases."""
    setup = Setup(assumed, 0, frozenset({*OMISSIONS, "layouts"}), False, deadline=0)

    def fits(name: str) -> bool:
        try:
            return all(each.run(setup).verdict == "pass" for each in box.subjects[name]())
        except (Refusal, UsageError):
            return False

    if names := list(filter(fits, box.subjects)):
        return Identity(
            target=box.name, dtype=assumed.storage.name, rule=names[0], coinciding=names[1:]
        )
    return None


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
