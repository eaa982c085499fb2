"""Which rows a call asks for: one for each subject, path and format."""

import warnings
from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from truestep.adapters.base import OpTarget, OptimizerTarget
from truestep.adapters.devices import on_device
from truestep.adapters.probe_options import starting_options
from truestep.adapters.references.recording import deep_recursion
from truestep.bounds.interpreted.stored import keeping_bounds
from truestep.core.formats import Format
from truestep.judge.failure import Refusal
from truestep.judge.results import Result, row_title, with_dialect
from truestep.suite.catalog import find_targets
from truestep.suite.dropout_row import DropoutRow
from truestep.suite.request import Request, Target
from truestep.suite.row import RowTarget, Setup
from truestep.suite.sized_row import SizedOpRow
from truestep.suite.step_row import StepRow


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
    def name(self) -> str:
        return with_dialect(self.subject, _dialect(self.target))

    @property
    def title(self) -> str:
        return row_title(self.name, self.variant, self.format.name)

    def run(self, deadline: float | None = None) -> Result:
        try:
            # What a target warns of at the edge of the range is the verdict's business.
            with warnings.catch_warnings(), np.errstate(all="ignore"), on_device(self.setup.device):
                warnings.simplefilter("ignore")
                with keeping_bounds((self.title, self.setup.assumptions)):
                    result = self._result(replace(self.setup, deadline=deadline))
        except Refusal as why:
            return self.skipped(str(why))
        notes = [f"without {each}" for each in sorted(self.setup.without)]
        return replace(result, notes=[*result.notes, *notes])

    def skipped(self, reason: str) -> Result:
        return Result(
            subject=self.subject,
            dialect=_dialect(self.target),
            variant=self.variant,
            dtype=self.format.name,
            verdict="skip",
            reason=reason,
        )

    def _result(self, setup: Setup) -> Result:
        if not self.format.has_dtype:
            raise Refusal(f"no array dtype stores {self.format}")
        if isinstance(self.target, RowTarget):
            return self.target.run(setup)
        if isinstance(self.target, OpTarget):
            is_vjp = self.variant == "vjp"
            target = (self.target.backward if is_vjp else None) or self.target
            kind = DropoutRow if target.draws_dropout else SizedOpRow
            with nullcontext() if target.op.is_built_in else deep_recursion():
                return kind(target, is_vjp, setup).run()
        return StepRow(self.target, setup).run()


@dataclass(frozen=True)
class Plan:
    """With the target given as text, this is plain data that another process can take."""

    target: Any
    request: Request
    setups: Sequence[Setup]
    are_formats_named: bool

    @property
    def device(self) -> str:
        return self.setups[0].device

    def rows(self) -> tuple[str, list[PlannedRow]]:
        """The target's name, and its rows."""
        with on_device(self.device):
            name, targets = find_targets(self.target, self.request)
        parts = [(target, *part) for target in targets for part in _parts(target)]
        rows = (PlannedRow(*part, setup) for part in parts for setup in self.setups)
        return name, [row for row in rows if self.are_formats_named or _has_format(row)]


def _has_format(row: PlannedRow) -> bool:
    formats = None if isinstance(row.target, OptimizerTarget) else row.target.formats
    return formats is None or row.format in formats


def _dialect(target: Target) -> str:
    if isinstance(target, OptimizerTarget):
        return target.binding.rule.dialect
    return target.dialect if isinstance(target, RowTarget) else ""


def _parts(target: Target) -> Iterator[tuple[str, str]]:
    """The subject and the variant of each row that a target gives."""
    if isinstance(target, OpTarget):
        yield from ((target.op.name, x) for x in ("forward", "vjp")[: 1 + target.has_vjp])
    elif isinstance(target, OptimizerTarget):
        starting_options(target.binding)  # settings that conflict are an error before any row
        yield target.binding.rule.name, target.variant
    else:
        yield target.subject, target.variant
