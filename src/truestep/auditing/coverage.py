"""Finds the parameters of a model whose changes the audit of its optimizers would not see."""

import math
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Literal

import numpy as np

from truestep.auditing.recording import Sampler, gather
from truestep.auditing.views import Unjudged
from truestep.judge.arrays import to_numpy

# "held": by the optimizer that is stepping. "loose": it is meant to be trained, but none holds it.
Role = Literal["held", "loose", "frozen"]
Parameters = Callable[[], Iterable[tuple[str, Any, Role]]]

_LOOSE = Unjudged(
    "the optimizer does not hold it",
    "add it to an optimizer, or freeze it; if another optimizer holds it, audit both in one list",
)
_MOVED = Unjudged(
    "it moved outside the optimizer's step",
    "find what writes to it between steps; if that is meant, as a clamp is, leave out model=",
)


class Coverage:
    """The optimizers of an audit share it, since one may move a parameter that another holds."""

    def __init__(self, sampler: Sampler) -> None:
        self._sampler = sampler
        self._marks: dict[str, tuple[int, bytes]] = {}

    def uncovered(
        self, parameters: Parameters, is_audited: bool, with_unheld: bool
    ) -> Iterator[tuple[str, Unjudged]]:
        """Before each step: the names of such parameters, each with its reason."""
        with_unheld &= is_audited
        for name, array, role in parameters() if is_audited or self._marks else ():
            if role == "loose" and with_unheld:
                yield name, _LOOSE
            elif (role == "frozen" and with_unheld) or (role == "held" and name in self._marks):
                mark = self._fingerprint(name, array)
                if self._marks.pop(name, mark) != mark:
                    yield name, _MOVED
                if role == "frozen":
                    self._marks[name] = mark

    def mark(self, parameters: Parameters) -> None:
        """After an audited step."""
        for name, array, role in parameters():
            if role == "held":
                self._marks[name] = self._fingerprint(name, array)

    def _fingerprint(self, name: str, array: Any) -> tuple[int, bytes]:
        """A sum of the bits, which any one changed element changes. It needs no copy."""
        positions = self._sampler.positions(name, math.prod(array.shape), 0)
        values = to_numpy(array, name) if positions is None else gather(array, positions)
        data = np.ascontiguousarray(values).reshape(-1).view(np.uint8)
        whole = len(data) // 8 * 8
        return int(data[:whole].view(np.uint64).sum()), data[whole:].tobytes()
