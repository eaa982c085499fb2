"""Finds the parameters of a model whose changes the audit of its optimizer would not see."""

import math
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Literal

import numpy as np

from truestep.auditing.sampling import Sampler
from truestep.auditing.snapshots import gather
from truestep.judge.arrays import to_numpy

# "loose": it is meant to be trained, but the optimizer does not hold it.
Role = Literal["held", "loose", "frozen"]
Parameters = Callable[[], Iterable[tuple[str, Any, Role]]]


class Coverage:
    def __init__(self, parameters: Parameters, sampler: Sampler) -> None:
        self._parameters, self._sampler = parameters, sampler
        self._marks: dict[str, tuple[int, bytes]] = {}

    def uncovered(self, is_audited: bool) -> Iterator[tuple[str, str]]:
        """Before each step: the names of such parameters, each with its reason."""
        for name, array, role in self._parameters() if is_audited or self._marks else ():
            if role == "loose" and is_audited:
                yield name, "the optimizer does not hold it"
            elif (role == "frozen" and is_audited) or (role == "held" and name in self._marks):
                mark = self._fingerprint(name, array)
                if self._marks.pop(name, mark) != mark:
                    yield name, "it moved outside the optimizer's step"
                if role == "frozen":
                    self._marks[name] = mark

    def mark(self) -> None:
        """After an audited step."""
        for name, array, role in self._parameters():
            if role == "held":
                self._marks[name] = self._fingerprint(name, array)

    def _fingerprint(self, name: str, array: Any) -> tuple[int, bytes]:
        """A sum of the bits, which any one changed element changes. It needs no copy."""
        positions = self._sampler.positions(name, math.prod(array.shape), 0)
        values = to_numpy(array, name) if positions is None else gather(array, positions)
        data = np.ascontiguousarray(values).reshape(-1).view(np.uint8)
        whole = len(data) // 8 * 8
        return int(data[:whole].view(np.uint64).sum()), data[whole:].tobytes()
