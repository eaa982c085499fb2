"""Refuses a file that is about another target, or that lists a row which no run can give."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

from truestep.core.errors import UsageError, escaped, unknown
from truestep.core.op_table import OPS
from truestep.judge.results import row_title
from truestep.suite.expected.reading import Entry, ExpectedFile
from truestep.suite.plan import Plan, PlannedRow
from truestep.suite.programs import Program
from truestep.suite.request import Request
from truestep.suite.rule_catalog import RULE_NAMES

RowPath = tuple[str, str]  # a subject with its dialect, and one of its paths


def require_fit(file: ExpectedFile, plan: Plan, name: str, rows: Sequence[PlannedRow]) -> None:
    """`name` and `rows` are the plan's."""
    with file.source.at("target"):
        # Two targets have rows of the same names, and one's update would drop the other's entries.
        if _own_name(file.target, plan) != _own_name(escaped(name), plan):
            raise UsageError(
                f"the file is for the target {file.target}, not {name}; keep one for each target"
            )
    known = _paths(rows)
    for entry in file.entries.values():
        if (entry.subject, entry.path) not in known:
            known |= _paths_of(entry.subject, plan)
        if (entry.subject, entry.path) not in known:
            with file.source.at(entry.key):
                raise _no_such_row(entry, known, name)


def _own_name(target: str, plan: Plan) -> str:
    """The command says mine.py:step or mine:step, where Python is given the function."""
    return target if isinstance(plan.target, Program) else target.rpartition(":")[2]


def _paths(rows: Sequence[PlannedRow]) -> set[RowPath]:
    return {(each.name, each.variant) for each in rows}


def _paths_of(subject: str, plan: Plan) -> set[RowPath]:
    """Settings can pick one path of a library, and a user's target may not bind without them."""
    rules, ops = ([], [subject]) if subject in OPS else ([subject], [])
    with_settings = replace(plan.request, rules=rules, ops=ops, without=frozenset())
    for request in (Request(rules, ops, {}, {}), with_settings):
        with suppress(UsageError):
            return _paths(replace(plan, request=request, are_formats_named=True).rows()[1])
    return set()


def _no_such_row(entry: Entry, known: set[RowPath], target: str) -> UsageError:
    rule = entry.subject.partition("@")[0]
    near = sorted(row_title(*x, entry.dtype) for x in known if x[0].partition("@")[0] == rule)
    if near:
        return UsageError(f"{target} has no row {entry.title}, but it has {', '.join(near)}")
    if rule in (*RULE_NAMES, *OPS):
        return UsageError(f"{target} has no row {entry.title}, nor any other of {rule}")
    return unknown("rule or op", rule, dict.fromkeys([*RULE_NAMES, *OPS, *(x for x, _ in known)]))
