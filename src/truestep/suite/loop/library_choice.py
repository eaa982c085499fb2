"""Finds whose arrays a user's clipping or accumulation takes."""

import warnings
from dataclasses import replace

from truestep.adapters.users.library_choice import likely_libraries
from truestep.core.errors import UsageError
from truestep.core.formats import FLOAT32
from truestep.core.profiles import resolve_profile
from truestep.judge.failure import Failure, Refusal
from truestep.suite.loop import accumulation_row, clipping_row
from truestep.suite.loop.base import LoopTarget
from truestep.suite.row import Setup

_PLAIN = {"clip_grad_norm": clipping_row.PLAIN, "accumulation": accumulation_row.PLAIN}
_NO_RESULT = 3


def with_library(target: LoopTarget) -> LoopTarget:
    """The first library on whose arrays a plain call gives a result, right or wrong."""
    if target.subject not in _PLAIN:
        return target
    problems = []
    for library in (x for x in likely_libraries(target.callee.origin) if x != "jax"):
        ways = [replace(target, library=library)]
        if (library, target.subject) == ("torch", "clip_grad_norm"):
            ways.append(replace(target, library=library, reads_grad=True))
        tried = [(each, *_try_out(each)) for each in ways]
        best, rank, problem = min(tried, key=lambda each: each[1])
        if rank < _NO_RESULT:
            return best
        problems.append(f"on {library} arrays, {problem}")
    raise UsageError(f"{target.callee.origin.name} is no {target.subject}: {problems[0]}")


def _try_out(target: LoopTarget) -> tuple[int, str]:
    """How well a plain call went, from 0 for the best, and what was wrong."""
    setup = Setup(resolve_profile(None, FLOAT32), 0, frozenset(), False)
    try:
        with warnings.catch_warnings(action="ignore"):
            target.row(target, setup).try_out(_PLAIN[target.subject])
    except Refusal:
        pass
    except Failure as failure:
        if failure.kind in ("raised", "type"):
            return _NO_RESULT, failure.problem
        is_unchanged = failure.violation and failure.violation.got == failure.inputs.get("grad")
        return 2 if is_unchanged else 1, failure.problem
    return 0, ""
