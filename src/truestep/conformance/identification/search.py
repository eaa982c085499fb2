"""Searches the named dialects of a family, and then its switches."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from truestep.conformance.identification.fitting import Fitting
from truestep.core.dialects import ROWS, SWITCHES, Dialect
from truestep.spec.optim import rule_of

# They take the same options, so one run of a target serves both.
_KIN = (("adam", "adamw"),)
# Parameters alone cannot tell these from another value of their switch.
_UNSEEN = (("rate", "inside_negated"), ("holds", "y_to_x"), ("zero_sum", "skip"))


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


def neighbours(dialect: Dialect, count: int) -> Iterator[Dialect]:
    """Those that differ from it in so many switches."""
    others = [
        [(name, x) for x in values if x != dialect.switches[name] and (name, x) not in _UNSEEN]
        for name, values in SWITCHES[dialect.rule].items()
    ]
    for chosen in itertools.combinations(others, count):
        yield from (dialect.changed(dict(each)) for each in itertools.product(*chosen))
