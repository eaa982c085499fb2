"""Turns a failure in a large tensor into a small case, with its place and its likely cause."""

import itertools
import logging
import math
from dataclasses import replace
from pathlib import Path

from truestep.auditing.recorder import Seen
from truestep.auditing.report import BadStep
from truestep.core.errors import TruestepError, UsageError
from truestep.judge.case_files import SUFFIX, SavedCase, save_case
from truestep.judge.failure import Failure
from truestep.judge.results import Counterexample

LOG = logging.getLogger("truestep")
# A case is an aligned run of this many elements, so that each keeps its lane of a vector.
_WINDOW = 64


def explain(
    seen: Seen, failure: Failure, number: int, rank: int | None, folder: Path | None
) -> tuple[BadStep, Counterexample]:
    """`number` is the step's. The case is saved in `folder`."""
    start = failure.violation.index[0] // _WINDOW * _WINDOW if failure.violation else 0
    start, end = (0, None) if seen.step.reduces else (start, start + _WINDOW)
    small = seen.step.take(slice(start, end))
    if (found := small.result().counterexample) is None:
        raise TruestepError(f"{failure.problem} in {seen.name}, but conforms when judged alone")
    found = seen.step.confirmed(found)
    if found.index:
        index = seen.index(start + found.index[0])
        problem = found.problem.replace(str(list(found.index)), str(list(index) or ""), 1)
        found = replace(found, index=index, problem=problem)
    bad = BadStep(
        step=number,
        tensor=seen.name,
        output=found.output,
        index=found.index,
        problem=found.problem,
        causes=found.causes,
        case=None,
        rank=rank,
    )
    if folder:
        bad = replace(
            bad, case=_save(SavedCase(small, str(bad), _offset(seen, start)), bad, folder)
        )
    whole = {"shapes": [seen.shape], "elements": math.prod(seen.shape)}
    return bad, replace(found, problem=str(bad), step=number, **whole)  # type: ignore[arg-type]


def explain_bias(
    seen: Seen, failure: Failure, number: int, rank: int | None
) -> tuple[BadStep, Counterexample]:
    """It is a fault of many steps together, so no case could replay it."""
    bad = BadStep(
        step=number,
        tensor=seen.name,
        output="param",
        index=None,
        problem=failure.problem,
        causes=(),
        case=None,
        rank=rank,
    )
    size, kind = math.prod(seen.shape), failure.public_kind
    return bad, Counterexample(
        problem=str(bad), kind=kind, shapes=[seen.shape], elements=size, step=number, output="param"
    )


def _offset(seen: Seen, start: int) -> int:
    """Where a case begins in its parameter. A sample, or a shard, has no such place."""
    return start if seen.step.size == math.prod(seen.step.param_shape) else 0


def _save(case: SavedCase, bad: BadStep, folder: Path) -> str | None:
    """Under a name that is free. A full disk does not cost the verdict."""
    stem = f"truestep-case-step{bad.step}" + ("" if bad.rank is None else f"-rank{bad.rank}")
    paths = (folder / f"{stem}{f'-{n}' * (n > 1)}{SUFFIX}" for n in itertools.count(1))
    try:
        path = next(each for each in paths if not each.exists())
        save_case(path, case)
    except (OSError, UsageError) as error:
        LOG.warning("truestep: the case was not saved: %s", error)
        return None
    return str(path)
