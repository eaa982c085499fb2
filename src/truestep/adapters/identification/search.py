"""Says which rule and dialect an optimizer follows: it tries the named rows, then the switches."""

import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any

import numpy as np

from truestep.adapters.base import OptimizerTarget
from truestep.adapters.identification.fitting import Fitting
from truestep.core.errors import UsageError
from truestep.core.formats import FLOAT32, FLOAT64, Format
from truestep.core.profiles import Assumptions, Profile, resolve_profile
from truestep.judge.failure import Failure, Refusal
from truestep.judge.results import SCHEMA
from truestep.spec.optim import RULES, kin
from truestep.spec.optim.rule import Rule


@dataclass(frozen=True, kw_only=True)
class Identity:
    """Each name of a rule is one that `--rule` takes."""

    target: str
    dtype: str
    rule: str | None = None  # None if nothing fits
    coinciding: list[str] = field(default_factory=list)  # other named dialects that fit as well
    differences: list[str] = field(default_factory=list)  # from the plain rule
    ignored: list[str] = field(default_factory=list)  # options that it takes to no effect
    assumed: Mapping[str, Any] = field(default_factory=dict)  # options that it does not take
    nearest: str | None = None  # if nothing fits, and something is near
    distance: float | None = None  # of the nearest, as a share of the step
    repeats: bool = True  # false if nothing fits, and the same inputs gave other results

    def as_dict(self) -> dict[str, Any]:
        return {"schema": SCHEMA, **asdict(self)}

    @property
    def headline(self) -> str:
        if self.rule:
            return f"{self.target} follows {self.rule}"
        if not self.repeats:
            return f"{self.target} fits no known rule; its results do not repeat"
        near = f"the nearest is {self.nearest}, off by {self.distance or 0:.2%} of a step"
        return f"{self.target} fits no known rule; {near if self.nearest else 'none is near'}"

    def _facts(self) -> Iterator[tuple[str, str]]:
        yield from (("difference", each) for each in self.differences)
        yield "ignores", ", ".join(self.ignored)
        yield "also fits", ", ".join(self.coinciding)
        yield "taken to have", ", ".join(f"{name}={each}" for name, each in self.assumed.items())

    def __str__(self) -> str:
        return "\n".join(
            [self.headline, *(f"  {x:<15}{text}" for x, text in self._facts() if text)]
        )


@dataclass(frozen=True)
class Found:
    """The first of `dialects` is the likeliest. The others cannot be told from it."""

    dialects: Sequence[Rule]
    fitting: Fitting

    def differences(self, other: Rule) -> list[str]:
        """The meaning of each switch in which the target is seen to differ from `other`."""
        own = self.dialects[0]
        differing = [name for name, value in other.switches.items() if own.switches[name] != value]
        seen = [x for x in differing if not self.fitting.fits(own.changed({x: other.switches[x]}))]
        return list(map(own.meaning, seen))


def _is_random(fitting: Fitting) -> bool:
    """A search of the switches could fit such a target only by chance."""
    return not any(map(fitting.fits, _named(fitting))) and not fitting.repeats()


def search(fitting: Fitting) -> Found | None:
    named = _named(fitting)
    if fitting_rows := list(filter(fitting.fits, named)):
        return Found(fitting_rows, fitting)
    rule = fitting.binding.rule
    if fitting.couples() == rule.is_elementwise:
        return None  # no switch changes that
    # With sums and products, each dialect costs some twenty times as much to try.
    for count in range(1, len(rule.switches) + 1 if rule.is_elementwise else 2):
        changed = (x for row in named for x in row.neighbours(count) if not _is_misnamed(x))
        if found := next(filter(fitting.fits, changed), None):
            return Found([found], fitting)
    return None


def _is_misnamed(dialect: Rule) -> bool:
    """Adam with a decay of any other kind is named as AdamW."""
    if dialect.row or "decay" not in dialect.changes:
        return False
    first, *others = kin(dialect)
    return bool(others) and dialect.family is first.family


def nearest(fittings: Sequence[Fitting]) -> tuple[Rule, float]:
    """From the nearest family's nearest row, one switch at a time while that clearly helps."""
    fitting = min(fittings, key=lambda each: each.distance(each.binding.rule.family.rule()))
    scored = ((fitting.distance(row), row) for row in _named(fitting))
    distance, best = min(scored, key=lambda each: round(each[0], 4))
    while True:
        closer, other = min(
            ((fitting.distance(x), x) for x in best.neighbours(1)),
            key=lambda x: x[0],
            default=(distance, best),
        )
        if closer >= distance / 2:
            return _shortest(best, fitting, distance), distance
        distance, best = closer, other


def _shortest(dialect: Rule, fitting: Fitting, distance: float) -> Rule:
    """The plain rule with the same changes, if the row adds nothing."""
    plain = (x.changed(dialect.changes) for x in _named(fitting) if not x.row)
    return next((each for each in plain if fitting.distance(each) <= distance), dialect)


def _named(fitting: Fitting) -> list[Rule]:
    """The plain rules first, and then by how many of the target's own defaults each has."""
    families = [each.family for each in kin(fitting.binding.rule)]

    def rank(dialect: Rule) -> tuple[bool, int]:
        defaults = dialect.options.defaults
        return bool(dialect.row), sum(
            defaults[k] != x for k, x in fitting.binding.own_defaults.items()
        )

    return sorted((x.rule(row) for x in families for row in ("", *x.dialects)), key=rank)


def identified_cause(
    target: OptimizerTarget,
    assumed: Assumptions,
    without: frozenset[str],
    passes: Callable[[Rule], bool],
    explains: Callable[[Rule], bool],
) -> list[str]:
    """What `identify` finds, if the target ignores an option or is another dialect.

    Under a dialect, `passes` plays every fixed case, and `explains` the one that failed.
    """
    asked = target.binding.rule
    if not (asked.switches or asked.family.dialects):
        return []
    try:
        is_wide = assumed.storage.contains(FLOAT32)
        fitting = Fitting(target, assumed if is_wide else resolve_profile(None, FLOAT32), without)
    except (Failure, Refusal, UsageError):
        return []
    if _is_random(fitting):
        return []
    found = None if fitting.fits(plain := asked.changed({})) else search(fitting)  # with no Kahan
    differences = found.differences(plain) if found else []
    text = "; ".join([*differences, *(f"{name} is ignored" for name in fitting.ignored)])
    if found and not fitting.ignored:
        if not explains(other := found.dialects[0]):
            return []
        if passes(other):
            return [
                f"it fails {asked.title}, conforms to {other.title}: {text or 'a default differs'}"
            ]
        text = text and f"{text} (and more is wrong)"
        if found.dialects[0].switches.get("count") == "shared" != asked.switches.get("count"):
            text += "; --without absent-gradients checks the rest"
    return [text] if text else []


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
                if _is_random(fitting):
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
    near: dict[str, Any] = {"nearest": dialect.title, "distance": distance}
    return Identity(target=box.name, dtype=format.name, **(near if distance < _FAR else {}))


def _fittings(box: BlackBox, assumed: Assumptions, problems: list[str]) -> Iterator[Fitting]:
    """One for each family that the target runs as, from the one that names most of its options."""
    targets, unbound = [], []
    for rule in (each for each in RULES.values() if kin(each)[0] is each):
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
    first, *others = found.dialects
    return Identity(
        target=name,
        dtype=found.fitting.format.name,
        rule=first.title,
        coinciding=[each.title for each in others],
        differences=found.differences(first.family.rule()),
        ignored=found.fitting.ignored,
        assumed={each: first.options.defaults[each] for each in found.fitting.assumed},
    )
