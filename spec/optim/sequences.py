"""Schedules that are joined by name. `a+b` takes one after the other, and `a*b` both at once.

The result is a schedule like any other. It follows the step, which its parts also take as their
epoch, and its options are theirs.
"""

import ast
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import lru_cache
from itertools import accumulate, count
from typing import Any

from truestep.core.errors import UsageError, unknown
from truestep.core.options import Options
from truestep.spec.arithmetic.expression import Expression, lift
from truestep.spec.arithmetic.forms import no_reassociation
from truestep.spec.optim.schedules import DIALECTS, RATES, SCHEDULES, Phases, Schedule, plain_name

_Part = tuple[Schedule, Mapping[str, str]]


def is_joined(name: str) -> bool:
    """A dialect may hold a `+` too, and so may the path in `file.py:rule`."""
    return ":" not in name and not {"+", "*"}.isdisjoint(name.partition("@")[0])


def is_sequence(schedule: Schedule) -> bool:
    """A chain has parts too, but no milestones of its own."""
    taken = (name for _, names in schedule.parts for name in names.values())
    return bool(schedule.parts) and "milestones" in set(schedule.options) - set(taken)


def get_schedule(name: str) -> Schedule:
    known = SCHEDULES | DIALECTS
    if isinstance(name, str) and is_joined(name):
        return _parsed(name)
    if not isinstance(name, str) or name not in known:
        raise unknown("schedule", name, known)
    return known[name]


@lru_cache(maxsize=64)
def _parsed(name: str) -> Schedule:
    problem = UsageError(f"{name!r} must be names of schedules, with no dialect, joined by + or *")

    def operands(node: ast.expr, kind: type) -> list[ast.expr]:
        if isinstance(node, ast.BinOp) and isinstance(node.op, kind):
            return [*operands(node.left, kind), node.right]
        return [node]

    def built(node: ast.expr) -> Schedule:
        if isinstance(node, ast.Name):
            return get_schedule(node.id)
        if not (isinstance(node, ast.BinOp) and isinstance(node.op, ast.Add | ast.Mult)):
            raise problem
        join = sequence if isinstance(node.op, ast.Add) else chain
        parts = [built(each) for each in operands(node, type(node.op))]
        return join(ast.unparse(node).replace(" ", ""), parts)

    try:
        return built(ast.parse(name.strip(), mode="eval").body)
    except SyntaxError:
        raise problem from None


def sequence(name: str, schedules: Sequence[Schedule]) -> Schedule:
    """Each part takes over at its milestone, and counts its steps from there."""
    parts = _named(schedules, ["milestones"])
    own: dict[str, None] = {"milestones": None}
    lengths = [names.get(each.length or "") for each, names in parts]
    # `total_steps` may give the whole length in place of the last part's.
    stretched = None if any("total_steps" in x.options for x in schedules) else lengths[-1]
    if stretched:
        own |= {"total_steps": None, stretched: None}

    def starts(options: Options) -> list[int]:
        given = options["milestones"]
        return [
            0,
            *(accumulate(options[x or ""] for x in lengths[:-1]) if given is None else given),
        ]

    def filled(options: Options) -> Options:
        if not stretched or options["total_steps"] is None:
            return options
        return {**options, stretched: options["total_steps"] - starts(options)[-1]}

    def current(arguments: Options) -> tuple[Schedule, dict[str, Any]]:
        since = [arguments["step"] - each for each in starts(arguments)]
        at = max(index for index, steps in enumerate(since) if steps >= 0)
        return schedules[at], _arguments(parts[at], filled(arguments), since[at])

    def rate(arguments: Options) -> Expression:
        part, given = current(arguments)
        return part.rate(given)

    def onward(arguments: Options) -> Expression | None:
        part, given = current(arguments)
        return part.onward(given) if given["step"] else None

    def phases(options: Options) -> Phases:
        found, begins = [], starts(options)
        for part, begin, end in zip(parts, begins, [*begins[1:], None], strict=True):
            inner = part[0].phases(_arguments(part, filled(options), 0))
            moved = [(begin + first, begin + last) for first, last in inner]
            if end is not None:  # what a part would do after its time does not count
                moved = [(begin, end), *((a, min(b, end)) for a, b in moved if a < end)]
            found += moved
        return found

    def conflict(options: Options) -> str | None:
        for part, length in zip(schedules[:-1], lengths, strict=False):
            if options["milestones"] is None and options.get(length or "") is None:
                return f"{name} needs milestones, since {part.name} has no length of its own"
        begins = starts(options)
        if len(begins) != len(parts) or begins != sorted(begins):
            return f"{name} needs {len(parts) - 1} milestone(s), in rising order"
        if stretched and (steps := filled(options)[stretched]) is None:
            return f"{name} needs {stretched} or total_steps"
        if stretched and (steps or 0) < (plain_name(stretched) == "t_max"):
            return f"total_steps leaves no steps for {schedules[-1].name}"
        return _conflict(parts, filled(options))

    whole = _joined(name, parts, rate=rate, onward=onward, phases=phases, conflict=conflict)
    return replace(
        whole,
        options=tuple(dict.fromkeys([*whole.options, *own])),
        defaults={**whole.defaults, **own},
        alternatives=whole.alternatives + (((stretched, "total_steps"),) if stretched else ()),
        may_end=schedules[-1].may_end,
    )


def chain(name: str, schedules: Sequence[Schedule]) -> Schedule:
    """`lr` times each part's factor., which is its rate for an `lr` of 1."""
    parts = _named(schedules, [])

    def rate(arguments: Options) -> Expression:
        value: Expression = arguments["lr"]
        for part in parts:
            given = _arguments(part, arguments, arguments["step"])
            value = value * no_reassociation(part[0].rate({**given, "lr": lift(1)}))
        return value

    def onward(arguments: Options) -> Expression | None:
        """Only by ratios: a part that needs `lr` would leave out the others' factors."""
        last: Expression | None = arguments["last"]
        for part in parts:
            if last is not None:
                given = _arguments(part, arguments, arguments["step"])
                last = part[0].onward({**given, "last": last, "lr": None})
        return last

    def phases(options: Options) -> Phases:
        return [each for x in parts for each in x[0].phases(_arguments(x, options, 0))]

    def conflict(options: Options) -> str | None:
        for option in (x for x in options if plain_name(x) in RATES and options[x]):
            return f"{name} multiplies factors, so it can have no {option}"
        return _conflict(parts, options)

    return _joined(name, parts, rate=rate, onward=onward, phases=phases, conflict=conflict)


def _named(schedules: Sequence[Schedule], taken: list[str]) -> list[_Part]:
    def unused(option: str) -> str:
        numbered = (f"{plain_name(option)}_{number}" for number in count(2))
        taken.append(next(x for x in numbered if x not in taken) if option in taken else option)
        return taken[-1]

    return [(each, {option: unused(option) for option in each.options}) for each in schedules]


def _joined(name: str, parts: Sequence[_Part], **functions: Any) -> Schedule:
    return Schedule(
        name,
        follows=("step",),
        options=tuple(ours for _, names in parts for ours in names.values()),
        defaults={names[x]: value for each, names in parts for x, value in each.defaults.items()},
        alternatives=tuple((x[a], x[b]) for each, x in parts for a, b in each.alternatives),
        parts=tuple(parts),
        **functions,
    )


def _arguments(part: _Part, whole: Options, step: int) -> dict[str, Any]:
    shared = {name: whole[name] for name in ("lr", "last") if name in whole}
    own = {theirs: whole[ours] for theirs, ours in part[1].items()}
    return {**shared, **own, "step": step, "epoch": step}


def _conflict(parts: Sequence[_Part], options: Options) -> str | None:
    return next(filter(None, (x[0].conflict(_arguments(x, options, 0)) for x in parts)), None)
