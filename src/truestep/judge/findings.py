"""Turns a tally and a failure into a result and a counterexample."""

import math
from collections.abc import Sequence
from typing import Any

from truestep.bounds.verdict import Tally
from truestep.core.formats import Format
from truestep.core.profiles import Assumptions
from truestep.core.shapes import Shape
from truestep.judge.failure import Failure
from truestep.judge.results import Counterexample, Result


def result_of(
    tally: Tally,
    assumptions: Assumptions,
    counterexample: Counterexample | None,
    earning: Tally | None = None,
    **fields: Any,
) -> Result:
    """`earning` holds the evidence that a pass rests on, if that is not all of it."""
    earning = earning or tally
    shortfall = earning.shortfall()
    return Result(
        dtype=assumptions.storage.name,
        verdict="fail" if counterexample else "undecided" if shortfall else "pass",
        reason=counterexample.problem if counterexample else shortfall or "",
        elements=tally.total("elements"),
        undecided=tally.total("undecided"),
        worst_ratio=tally.worst_ratio,
        telling_share=tally.total("telling") / max(tally.total("changing"), 1),
        resolution={} if counterexample else earning.resolutions(),
        profile=assumptions.describe(),
        counterexample=counterexample,
        **fields,
    )


def counterexample_of(
    failure: Failure, format: Format, shapes: Sequence[Shape], **fields: Any
) -> Counterexample:
    if found := failure.violation:
        fields |= {
            "output": found.output,
            "index": found.index,
            "true": decimal(found.true, format),
            "allowed": (decimal(found.low, format), decimal(found.high, format)),
            "got": found.got,
        }
    return Counterexample(
        problem=failure.problem,
        kind=failure.public_kind,
        shapes=list(shapes),
        elements=sum(map(math.prod, shapes)),
        tensor=failure.tensor,
        inputs={name: value for name, value in failure.inputs.items() if name},
        **fields,
    )


def decimal(number: Any, format: Format) -> str:
    """With enough digits to tell the number from its neighbours in the format."""
    digits = math.ceil(format.precision * math.log10(2)) + 3
    return f"{number:.{digits}g}"


def expectation_comment(failure: Failure, format: Format) -> str:
    """What the last line of a reproduction should have printed."""
    if (found := failure.violation) is None:
        return failure.problem
    return f"{found.got!r}, not in [{decimal(found.low, format)}, {decimal(found.high, format)}]"


def element_source(array: str, failure: Failure) -> str:
    """Source text for the element at fault, or for the whole array if no one element is."""
    if failure.violation is None:
        return array
    return f"{array}{list(failure.violation.index) or ''}.item()"
