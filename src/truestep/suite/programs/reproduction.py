"""A failure as the request that shows it, ready to pipe into the program."""

import re
import shlex
from collections.abc import Callable

import numpy as np

from truestep.judge.failure import Failure
from truestep.judge.findings import expectation_comment
from truestep.suite.programs.messages import Message
from truestep.suite.programs.program import Program
from truestep.suite.programs.rounding import allowed_ends
from truestep.suite.programs.wire import patterns

_REPEATS = re.compile(r"\b((?:[0-9a-f]+ ){1,32}?)\1{31,}")


def piped(
    program: Program, message: Message, failure: Failure, key_of: Callable[[str], str] = str
) -> str:
    """`key_of` gives the key under which an output is sent."""
    command = f"echo {_quoted(message.line(1))} | {program}"
    if (found := failure.violation) is None:
        return f"{command}\n# {failure.problem}"
    elements = [(key_of(name), at) for name, at in failure.summed or [(found.output, found.index)]]
    places = " + ".join(
        f'element {np.ravel_multi_index(at, message.answers[key][1]) if at else 0} of "{key}"'
        for key, at in elements
    )
    format = message.answers[elements[0][0]][0]
    lines = [command, f"# {places} is {expectation_comment(failure, format)}"]
    if not failure.summed:
        low, high = map(patterns, allowed_ends(found.low, found.high, format))
        got = patterns(np.array(found.got).astype(format.dtype))
        lines.append(f"# as bits, it is {got} and should be from {low} to {high}")
    return "\n".join(lines)


def _quoted(line: str) -> str:
    """For a shell, which also writes out long repeats: a large tensor would fill the screen."""

    def repeated(found: re.Match[str]) -> str:
        return f"""'"$(printf '{found[1]}%.0s' $(seq {len(found[0]) // len(found[1])}))"'"""

    return _REPEATS.sub(repeated, shlex.quote(line))
