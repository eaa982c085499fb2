"""What a target takes of an op's cases, and the fitting of any case to that."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from truestep.adapters.forms import aspects_of
from truestep.adapters.inputs.cases import OpCase
from truestep.adapters.resizing import Frame, resize
from truestep.core.errors import UsageError
from truestep.core.shapes import Shape, with_size
from truestep.core.signatures import OpSignature

# The exact side takes seconds over this many terms.
MOST_WORK = 2**16


@dataclass(frozen=True)
class Limits:
    held: Mapping[str, Any] = field(default_factory=dict)  # attributes with one value
    defaulted: frozenset[str] = frozenset()  # attributes that stay at the op's default
    ranks: tuple[int, ...] = ()  # of the first input; none means any
    sizes: Mapping[str, Shape] = field(default_factory=dict)  # inputs with one shape
    absent: frozenset[str] = frozenset()  # optional inputs that are never given
    required: frozenset[str] = frozenset()  # and those that always are
    forms: Mapping[str, Sequence[str]] = field(default_factory=dict)  # what is taken of an aspect
    without: frozenset[str] = frozenset()  # "vjp", or such as "target-gradient"

    def wanted(self, inputs: Sequence[str]) -> list[str]:
        return [name for name in inputs if f"{name}-gradient" not in self.without]

    def fit(self, op: OpSignature, case: OpCase) -> OpCase | None:
        """Keeps the length of a row and the kind of values wherever that is possible."""
        if replace(self, without=frozenset()) == Limits():
            return case
        kept = {name: x for name, x in case.attributes.items() if name not in self.defaulted}
        own = len(case.shapes[0] or ())
        rank = min(self.ranks, key=lambda each: abs(each - own), default=None)
        frame = Frame(self.held, rank, self.sizes, self.absent, self.required)
        fitted = resize(op, case, kept | dict(self.held), frame)
        for name, aspect in aspects_of(op).items():
            if name in self.forms and aspect.form(fitted) not in self.forms[name]:
                fitted = aspect.convert(fitted, self.forms[name][0], frame)
        work = _work(op, fitted)
        if work is None or not frame.admits(op, fitted):
            return None
        return _trimmed(op, fitted) if self.sizes and work > MOST_WORK else fitted

    def _fixed(self, op: OpSignature) -> list[str]:
        unnamed = [x for x in op.attributes.values() if x.name in self.defaulted]
        values = {each.name: each.default for each in unnamed} | dict(self.held)
        fixed = [f"{name}={value}" for name, value in values.items()]
        fixed += [f"{name} of shape {shape}" for name, shape in self.sizes.items()]
        fixed += [f"no {each.name}" for each in op.inputs if each.name in self.absent]
        return fixed + [f"rank {' or '.join(map(str, self.ranks))}"] * bool(self.ranks)

    def why_nothing_fits(self, op: OpSignature) -> str:
        return f"{op.name} has no case with {', '.join(self._fixed(op))}"

    def describe(self, op: OpSignature) -> list[str]:
        notes = [f"not varied: {', '.join(fixed)}"] if (fixed := self._fixed(op)) else []
        for name, aspect in aspects_of(op).items():
            left = [each for each in aspect.forms if each not in self.forms.get(name, aspect.forms)]
            notes += [f"not taken: {name} {' or '.join(left)}"] if left else []
        return notes


def _work(op: OpSignature, case: OpCase) -> int | None:
    """None if it is no valid case."""
    try:
        return op.work(case.shapes, case.attributes)
    except UsageError:
        return None


def _trimmed(op: OpSignature, case: OpCase) -> OpCase | None:
    """With the first input's free axes halved until the case is affordable."""
    while (_work(op, case) or 0) > MOST_WORK:
        first, *others = case.shapes
        assert first is not None
        axes = sorted(range(len(first)), key=first.__getitem__, reverse=True)
        halved = (with_size(first, at, math.ceil(first[at] / 2)) for at in axes if first[at] > 1)
        smaller = (replace(case, shapes=(each, *others)) for each in halved)
        if (found := next((x for x in smaller if _work(op, x) is not None), None)) is None:
            return None
        case = found
    return case
