"""One request, and what may answer it."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from truestep.bounds.verdict import Expected
from truestep.core.formats import Format
from truestep.judge.arrays import Array
from truestep.suite.programs.messages import Message
from truestep.suite.programs.rounding import allowed_ends, nearest


@dataclass(frozen=True)
class Answer:
    """Flat arrays. Where an element is not decided, the other three hold zero."""

    decided: Array
    low: Array
    high: Array
    true: Array


def _answer(expected: Expected, format: Format) -> Answer:
    allowed = expected.allowed
    decided = np.broadcast_to(allowed.is_bounded, np.shape(allowed.low))
    low, high, true = (
        np.where(decided, each, 0).ravel()
        for each in (allowed.low, allowed.high, expected.true.low)
    )
    return Answer(decided.ravel(), *allowed_ends(low, high, format), nearest(true, format))


class Vector:
    def __init__(self, message: Message, expected: Mapping[str, Expected]) -> None:
        """`expected` is under the keys of the reply."""
        self.message = message
        self.answers = {
            key: _answer(expected[key], format) for key, (format, _) in message.answers.items()
        }

    @property
    def can_fail(self) -> bool:
        """An empty case can still crash a program."""
        return any(x.decided.any() or not x.decided.size for x in self.answers.values())

    def line(self, id: int) -> str:
        more: dict[str, Any] = {
            f"{part}.{key}": values
            for key, answer in self.answers.items()
            for part, values in vars(answer).items()
        }
        return self.message.line(id, **more)
