"""Searches the named dialects of a family, and then its switches."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from truestep.adapters.base import OptimizerTarget
from truestep.adapters.identification.fitting import Fitting
from truestep.core.dialects import ROWS, SWITCHES, Dialect, neighbours
from truestep.core.errors import UsageError
from truestep.core.formats import FLOAT32
from truestep.core.profiles import Assumptions, resolve_profile
from truestep.judge.failure import Failure, Refusal
from truestep.spec.optim import rule_of
from truestep.spec.optim.rule import Rule

# They take the same options, so one run of a target serves both.
_KIN = (("adam", "adamw"),)


@dataclass(frozen=True)
class Found:
    """The first of `dialects` is the likeliest. The others cannot be told from it."""

    dialects: Sequence[Dialect]
    fitting: Fitting

    def differences(self, other: Dialect) -> list[str]:
        """The meaning of each switch in which the target is seen to differ from `other`."""
        own = self.dialects[0]
        differing = [name for name, value in other.switches.items() if own.switches[name] != value]
        seen = [x for x in differing if not self.fitting.fits(own.changed({x: other.switches[x]}))]
        return list(map(own.meaning, seen))


def is_random(fitting: Fitting) -> bool:
    """A search of the switches could fit such a target only by chance."""
    return not any(map(fitting.fits, _named(fitting))) and not fitting.repeats()


def search(fitting: Fitting) -> Found | None:
    named = _named(fitting)
    if fitting_rows := list(filter(fitting.fits, named)):
        return Found(fitting_rows, fitting)
    for count in range(1, len(SWITCHES[fitting.family]) + 1):
        changed = (each for row in named for each in neighbours(row, count) if not _is_adamw(each))
        if found := next(filter(fitting.fits, changed), None):
            return Found([found], fitting)
    return None


def _is_adamw(dialect: Dialect) -> bool:
    """Adam with a decay of any other kind is named as AdamW."""
    return dialect.rule == "adam" and not dialect.row and "decay" in dict(dialect.changes)


def nearest(fittings: Sequence[Fitting]) -> tuple[Dialect, float]:
    """From the nearest family's nearest row, one switch at a time while that clearly helps."""
    fitting = min(fittings, key=lambda each: each.distance(Dialect(each.family)))
    scored = ((fitting.distance(row), row) for row in _named(fitting))
    distance, best = min(scored, key=lambda each: round(each[0], 4))
    while True:
        closer, other = min(
            ((fitting.distance(x), x) for x in neighbours(best, 1)), key=lambda x: x[0]
        )
        if closer >= distance / 2:
            return _shortest(best, fitting, distance), distance
        distance, best = closer, other


def _shortest(dialect: Dialect, fitting: Fitting, distance: float) -> Dialect:
    """The plain rule with the same changes, if the row adds nothing."""
    plain = (x.changed(dict(dialect.changes)) for x in _named(fitting) if not x.row)
    return next((each for each in plain if fitting.distance(each) <= distance), dialect)


def _named(fitting: Fitting) -> list[Dialect]:
    """The plain rules first, and then by how many of the target's own defaults each has."""
    rules = next((each for each in _KIN if fitting.family in each), (fitting.family,))

    def rank(dialect: Dialect) -> tuple[bool, int]:
        defaults = rule_of(dialect).options.defaults
        return bool(dialect.row), sum(
            defaults[k] != x for k, x in fitting.binding.own_defaults.items()
        )

    return sorted((Dialect(rule, row) for rule in rules for row in ("", *ROWS[rule])), key=rank)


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
    if asked.choice is None:
        return []
    try:
        is_wide = assumed.storage.contains(FLOAT32)
        fitting = Fitting(target, assumed if is_wide else resolve_profile(None, FLOAT32), without)
    except (Failure, Refusal, UsageError):
        return []
    if is_random(fitting):
        return []
    found = None if fitting.fits(asked.choice) else search(fitting)
    differences = found.differences(asked.choice) if found else []
    text = "; ".join([*differences, *(f"{name} is ignored" for name in fitting.ignored)])
    if found and not fitting.ignored:
        if not explains(other := rule_of(found.dialects[0])):
            return []
        if passes(other):
            return [
                f"it fails {asked.title}, conforms to {other.title}: {text or 'a default differs'}"
            ]
        text = text and f"{text} (and more is wrong)"
        if found.dialects[0].switches.get("count") == "shared" != asked.switches["count"]:
            text += "; --without absent-gradients checks the rest"
    return [text] if text else []
