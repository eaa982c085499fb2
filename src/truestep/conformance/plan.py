"""Which rows a call asks for: one for each subject, path and format."""

import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from truestep.conformance.failure import Refusal
from truestep.conformance.offer import starting_options
from truestep.conformance.op_row import OpRow
from truestep.conformance.results import Result
from truestep.conformance.row import RowTarget, Setup
from truestep.conformance.step_row import StepRow
from truestep.conformance.targets.base import OpTarget, OptimizerTarget
from truestep.conformance.targets.catalog import NotOffered, Request, Target, find_targets
from truestep.core.formats import Format


@dataclass(frozen=True)
class PlannedRow:
    target: Target
    subject: str
    variant: str
    setup: Setup

    @property
    def format(self) -> Format:
        return self.setup.assumptions.storage

    @property
    def title(self) -> str:
        return self._skipped("").title

    def run(self, deadline: float | None = None) -> Result:
        try:
            # What a target warns of at the edge of the range is the verdict's business.
            with warnings.catch_warnings(), np.errstate(all="ignore"):
                warnings.simplefilter("ignore")
                result = self._result(replace(self.setup, deadline=deadline))
        except Refusal as why:
            return self._skipped(str(why))
        notes = [f"without {each}" for each in sorted(self.setup.without)]
        return replace(result, notes=[*result.notes, *notes])

    def _skipped(self, reason: str) -> Result:
        subject, variant, dtype = self.subject, self.variant, self.format.name
        return Result(subject=subject, variant=variant, dtype=dtype, verdict="skip", reason=reason)

    def _result(self, setup: Setup) -> Result:
        if isinstance(self.target, NotOffered):
            raise Refusal(self.target.reason)
        if not self.format.has_dtype:
            raise Refusal(f"no array dtype stores {self.format}")
        if isinstance(self.target, RowTarget):
            return self.target.run(setup)
        if isinstance(self.target, OpTarget):
            return OpRow(self.target, self.variant == "vjp", setup).run()
        return StepRow(self.target, setup).run()


@dataclass(frozen=True)
class Plan:
    """With the target given as text, this is plain data that another process can take."""

    target: Any
    request: Request
    setups: Sequence[Setup]

    def rows(self) -> tuple[str, list[PlannedRow]]:
        """The target's name, and its rows."""
        name, targets = find_targets(self.target, self.request)
        parts = [(target, *part) for target in targets for part in _parts(target)]
        return name, [PlannedRow(*part, setup) for part in parts for setup in self.setups]


def _parts(target: Target) -> Iterator[tuple[str, str]]:
    """The subject and the variant of each row that a target gives."""
    if isinstance(target, OpTarget):
        yield from ((target.op.name, x) for x in ("forward", "vjp")[: 1 + target.has_vjp])
    elif isinstance(target, OptimizerTarget):
        starting_options(target.binding)  # settings that conflict are an error before any row
        yield target.binding.rule.name, target.variant
    elif isinstance(target, RowTarget):
        yield target.subject, target.variant
    else:
        yield target.rule.name, target.variant
