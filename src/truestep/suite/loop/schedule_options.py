"""The options at which a schedule is tried, and the steps that matter for them."""

import math
import random
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any

from truestep.adapters.binding import OptionBinding, named, signature_of
from truestep.core.errors import UsageError
from truestep.core.options import Options
from truestep.spec.optim.schedules import COUNTS, Schedule, plain_name
from truestep.spec.optim.sequences import is_sequence

# The first of each rounds nowhere, and the second is usual. `total_steps` counts only the steps
# that the other phases leave.
_CHOICES: dict[str, tuple[Any, ...]] = {
    "lr": (1.0, 1e-3, 0.3, 3e-7, 10.0),
    "warmup_steps": (4, 100, 1, 7, 2000),
    "step_size": (2, 30, 1, 7, 1000),
    "gamma": (0.5, 0.95, 1.0, 0.1, 1.01),
    "min_lr": (0.25, 1e-6, 0.0, 1e-2, 0.0),
    "t_max": (4, 100, 1, 7, 90000),
    "max_lr": (4.0, 1e-2, 0.1, 1.0, 25.0),
    "pct_start": (0.25, 0.3, 0.5, 0.999, 0.01),
    "total_steps": (8, 1000, 1, 7, 100000),
    "factor": (0.25, 0.1, 1.0, 1 / 3, 0.9),
    "start_factor": (0.25, 0.01, 1.0, 1 / 3, 1e-8),
    "end_factor": (0.75, 1.0, 0.1, 0.5, 1.0),
    "total_iters": (4, 500, 1, 7, 20000),
    "power": (2.0, 1.0, 0.5, 0.9, 3.0),
    "milestones": ((2, 5), (30, 60, 80), (1,), (7, 3, 7), (1000, 50000)),
    "t_0": (2, 50, 1, 7, 3000),
    "t_mult": (2, 1, 3, 1, 2),
    "div_factor": (4.0, 25.0, 1.0, 10.0, 3.0),
    "final_div_factor": (8.0, 1e4, 100.0, 1.0, 3.0),
    "num_cycles": (0.5, 0.5, 1.0, 1.5, 0.3),
    "min_lr_ratio": (0.25, 0.1, 0.0, 0.01, 0.5),
    "timescale": (None, 300, 1, 3, None),
    "stable_steps": (3, 700, 1, 5, 80000),
    "decay_steps": (8, 200, 1, 6, 9000),
    "warmup_type": ("linear", "linear", "cosine", "1-sqrt", "cosine"),
    "decay_type": ("linear", "cosine", "1-sqrt", "cosine", "1-sqrt"),
    "init_lr": (0.125, 0.0, 1e-3, 1e-8, 0.0),
    "transition_steps": (4, 1000, 1, 7, 90000),
    "transition_begin": (3, 0, 1, 0, 500),
}
# Each is laid over the first choices. Most make a phase of length zero.
_EDGES: tuple[Options, ...] = (
    {"warmup_steps": 2, "t_max": 10},
    {"warmup_type": "cosine", "decay_type": "1-sqrt"},
    {"warmup_type": "1-sqrt", "decay_type": "cosine", "num_cycles": 1.25},
    {"pct_start": 1.0},
    {"milestones": (0, 3)},
    *({name: 0} for name in ("warmup_steps", "stable_steps", "decay_steps", "total_steps")),
    *({name: 0} for name in ("total_iters", "transition_steps")),
    *({name: 0.0} for name in ("pct_start", "min_lr", "factor", "start_factor")),
    {"end_factor": 0.0, "start_factor": 0.1},  # whose rounding may take the rate below 0
)
_SHORT = 12  # steps in a phase


def within(
    schedule: Schedule, names: Mapping[str, str] | None = None
) -> Iterator[tuple[Schedule, Mapping[str, str]]]:
    """The schedule and every part of it, each with the whole's names for its options."""
    names = names or {name: name for name in schedule.options}
    yield schedule, names
    for part, own in schedule.parts:
        yield from within(part, {theirs: names[ours] for theirs, ours in own.items()})


class ScheduleOptions:
    """Each set holds `lr` and every option, and fits the schedule and the target.

    For a target that must take each step in turn, `is_stepped` keeps most phases short.
    """

    def __init__(self, schedule: Schedule, binding: OptionBinding, is_stepped: bool) -> None:
        self._schedule, self._binding, self._is_stepped = schedule, binding, is_stepped
        self._free = [name for name in ("lr", *schedule.options) if name not in binding.fixed]
        listed = named(signature_of(binding.origin.value) or ())
        # The target's own default for each option that may be left out of a call.
        self._defaults = {
            ours: listed[theirs].default if theirs in listed else None
            for ours, (theirs, *_) in binding.arguments.items()
            if theirs not in listed or listed[theirs].default is not listed[theirs].empty
        }
        self._milestones = {
            names["milestones"]: len(each.parts) - 1
            for each, names in within(schedule)
            if is_sequence(each)
        }
        # This raises UsageError if what the user set fits no schedule.
        self.plain = self._fitted(self._diagonal(0), 0)

    def fixed(self) -> list[Options]:
        """Edges come last, so that a fault there hides no other."""
        chosen = [(self._diagonal(at), at) for at in range(5)]
        for edge in ({}, *_EDGES):
            for names in self._overlays(edge):
                chosen += [({**self._diagonal(0), **names}, turn) for turn in (0, 1)]
        found = {repr(each): each for x in chosen for each in self._if_valid(*x)}
        return sorted(found.values(), key=self.is_edge)

    def drawn(self, source: random.Random) -> Iterator[Options]:
        """One set, or none if the choices do not fit together."""
        choices = {name: self._choice(name, source.randrange(5), True) for name in self._free}
        return self._if_valid(choices, source.randrange(2))

    def simpler(self, options: Options) -> Iterator[Options]:
        yield self.plain
        for name in (x for x in self._free if None not in (options[x], self.plain[x])):
            with suppress(UsageError):
                if self._overlap(other := self._valid({**options, name: self.plain[name]})) <= 0:
                    yield other

    def ends(self, options: Options) -> list[int]:
        """The steps at which the formula changes, or one for a schedule that has none."""
        found = [max(math.floor(end), 0) for _, end in self._schedule.phases(options)]
        return found if any(found) else [*found, 50]

    def turning_points(self, options: Options) -> list[int]:
        ends = self.ends(options)
        near = [max(end + side, 0) for end in ends for side in (-1, 0, 1)]
        inside = [int(a + 2 * b) // 3 for a, b in self._schedule.phases(options) if b > a >= 0]
        return list(dict.fromkeys([1, 0, *near, max(ends) // 2, *inside, 2 * max(ends) + 1, 2]))

    def end(self, options: Options) -> float:
        """Of the last phase, or in a chain of the first cosine to end."""
        last = max((end for _, end in self._schedule.phases(options)), default=math.inf)
        if self._schedule.parts and not is_sequence(self._schedule):
            return float(
                min([last, *(x for k, x in options.items() if plain_name(k) == "t_max" and x)])
            )
        return float(last)

    def has_empty_phase(self, options: Options) -> bool:
        return any(end <= start for start, end in self._schedule.phases(options))

    def is_edge(self, options: Options) -> bool:
        zeros = (plain_name(name) for name in self._free if options[name] == 0)
        return self.oddity(options) is not None or "end_factor" in zeros

    def oddity(self, options: Options) -> str | None:
        """What we chose that a target need not take: an empty phase, or a factor of 0."""
        is_empty = self.has_empty_phase(options) and not self.has_empty_phase(self.plain)
        for name in (x for x in self._free if options[x] == 0):
            if plain_name(name) in (
                (*COUNTS, "pct_start") if is_empty else ("factor", "start_factor")
            ):
                return f"{name}={options[name]}"
        return "an empty phase" if is_empty else None

    def passed(self, options: Options) -> dict[str, Any]:
        """As the target takes them. A lone milestone is a number, unless its name is a plural."""
        given = {name: x for name, x in options.items() if x is not None}
        for name in (x for x in given if x in self._binding.arguments and type(given[x]) is tuple):
            is_list = self._binding.arguments[name][0].startswith(("milestones", "boundaries"))
            is_lone = self._milestones.get(name) == 1 and not is_list
            given[name] = given[name][0] if is_lone else list(given[name])
        return given

    def _diagonal(self, at: int) -> dict[str, Any]:
        """Parts of one kind get different values. Only the usual case is long for every target."""
        return {
            name: self._choice(name, at if plain_name(name) == name else (at + 3) % 5, at != 1)
            for name in self._free
        }

    def _choice(self, name: str, at: int, may_shorten: bool) -> Any:
        def fitted(value: Any) -> Any:
            if isinstance(value, tuple):
                return tuple(map(fitted, value))
            is_long = isinstance(value, int) and value > _SHORT
            return 5 + value % 7 if is_long and self._is_stepped and may_shorten else value

        value = _CHOICES[plain_name(name)][at]
        return 5 if value is None and self._defaults.get(name, 0) is not None else fitted(value)

    def _overlays(self, edge: Options) -> Iterator[Options]:
        """The edge in each part that has its first option, and in no other."""
        first = next(iter(edge), "lr")
        for name in (each for each in self._free if plain_name(each) == first):
            renamed = {each + name.removeprefix(first): x for each, x in edge.items()}
            yield {each: x for each, x in renamed.items() if each in self._free}

    def _if_valid(self, choices: Options, turn: int) -> Iterator[Options]:
        with suppress(UsageError):
            yield self._fitted(choices, turn)

    def _fitted(self, choices: Options, turn: int) -> Options:
        """`turn` picks one of two options that say the same thing."""
        options: dict[str, Any] = dict.fromkeys(("lr", *self._schedule.options))
        options |= {**choices, **self._binding.fixed}
        for pair in self._schedule.alternatives:
            spare = [x for x in pair if x in self._free and x in self._defaults]
            if spare and None not in map(options.get, pair):
                options[spare[turn % len(spare)]] = None
        # Where a length is missing there are no phases, and the schedule says which one it is.
        with suppress(KeyError, TypeError, ValueError):
            self._lengthen(options)
        return self._valid(options)

    def _lengthen(self, options: dict[str, Any]) -> None:
        """So that no phase ends before it starts, as far as the lengths are ours to choose."""
        for name, count in self._milestones.items():
            if name in self._free:
                known = options[name]
                options[name] = tuple(
                    sorted(known[at % len(known)] + 3 * (at // len(known)) for at in range(count))
                )
        lengths = [x for x in self._free if plain_name(x) in COUNTS and options[x] is not None]
        totals = {x: options[x] for x in lengths if plain_name(x) == "total_steps"}
        options |= dict.fromkeys(totals, 2**40)
        for name, slack in totals.items():
            options[name] = max(math.ceil(self._overlap({**options, name: 0})), 0) + slack
        shrinkable = [x for x in (*lengths, *self._milestones) if x in self._free]
        for _ in range(20 * (not totals)):
            if self._overlap(options) > 0:
                options |= {name: _halved(options[name]) for name in shrinkable}

    def _overlap(self, options: Options) -> float:
        return float(max((a - b for a, b in self._schedule.phases(options)), default=0))

    def _valid(self, options: Options) -> Options:
        self._schedule.resolve({name: x for name, x in options.items() if name != "lr"})
        return options


def _halved(length: Any) -> Any:
    return (
        tuple(map(_halved, length)) if isinstance(length, tuple) else length and (length + 1) // 2
    )
