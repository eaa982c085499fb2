"""The conformance suite: one row for each subject, path and format."""

import time
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from numbers import Integral, Real
from typing import Any

import numpy as np

from truestep.conformance.environment import environment
from truestep.conformance.failure import Refusal
from truestep.conformance.inputs.cases import FEATURES
from truestep.conformance.offer import starting_options
from truestep.conformance.op_row import OpRow
from truestep.conformance.results import Report, Result
from truestep.conformance.row import Setup
from truestep.conformance.step_row import StepRow
from truestep.conformance.targets.base import OpTarget, OptimizerTarget
from truestep.conformance.targets.catalog import NotOffered, Request, Target, find_targets
from truestep.core.errors import UsageError, unknown
from truestep.core.formats import HARDWARE_FORMATS, Format, get_format
from truestep.core.profiles import Profile, resolve_profile
from truestep.core.signatures import get_op
from truestep.spec.optim import get_rule

# Called before each row with the number of rows done, the number in all, and the row's title.
Progress = Callable[[int, int, str], None]


def check(
    target: Any = "numpy",
    *,
    rule: str | Iterable[str] | None = None,
    op: str | Iterable[str] | None = None,
    dtype: Any = None,
    options: Mapping[str, Any] | None = None,
    names: Mapping[str, str] | None = None,
    without: str | Iterable[str] | None = None,
    profile: Profile | str | None = None,
    device: str = "cpu",
    budget: float | None = None,
    seed: int = 0,
    huge: bool = False,
    progress: Progress | None = None,
) -> Report:
    """Judges a target against the spec on generated inputs.

    target: "numpy", "torch", "file.py:name", "module:name", a torch optimizer class, or a function.
    rule, op, dtype: one or several. The default is all that the target has, in four formats.
    options: arguments to hold fixed, such as {"fused": True}.
    names: the target's own names for options and state, such as {"lr": "learning_rate"}.
    without: kinds of input to leave out, such as "absent-gradients". The report says so.
    budget: seconds after which generation and shrinking stop. The fixed cases always run.
    huge: add one tensor of more than 2³¹ elements to each rule.
    """
    _check_arguments(device, budget, seed)
    dropped = frozenset(_several(without))
    for each in dropped - set(FEATURES):
        raise unknown("kind of input", each, FEATURES)
    formats = dict.fromkeys(map(get_format, _several(dtype))) or HARDWARE_FORMATS
    setups = [Setup(resolve_profile(profile, x), int(seed), dropped, huge, None) for x in formats]
    rules, ops = [*map(get_rule, _several(rule))], [*map(get_op, _several(op))]
    request = Request(rules, ops, _mapping(options, "options"), _mapping(names, "names"))
    name, targets = find_targets(target, request)
    rows = [_Planned(*part, setup) for each in targets for part in _parts(each) for setup in setups]
    # What a target warns of, or overflows on, at the edge of the range is the verdict's business.
    with warnings.catch_warnings(), np.errstate(all="ignore"):
        warnings.simplefilter("ignore")
        results = list(_run(rows, budget, progress))
    return Report(results=results, target=name, seed=int(seed), environment=environment())


@dataclass(frozen=True)
class _Planned:
    target: Target
    subject: str
    variant: str
    setup: Setup

    @property
    def format(self) -> Format:
        return self.setup.assumptions.storage

    def run(self) -> Result:
        try:
            result = self._row().run()
        except Refusal as why:
            return self.skipped(str(why))
        notes = [f"without {each}" for each in sorted(self.setup.without)]
        return replace(result, notes=[*result.notes, *notes])

    def skipped(self, reason: str) -> Result:
        subject, variant, dtype = self.subject, self.variant, self.format.name
        return Result(subject=subject, variant=variant, dtype=dtype, verdict="skip", reason=reason)

    def _row(self) -> StepRow | OpRow:
        if isinstance(self.target, NotOffered):
            raise Refusal(self.target.reason)
        if not self.format.has_dtype:
            raise Refusal(f"no array dtype stores {self.format}")
        if isinstance(self.target, OpTarget):
            return OpRow(self.target, self.variant == "vjp", self.setup)
        return StepRow(self.target, self.setup)


def _parts(target: Target) -> Iterator[tuple[Target, str, str]]:
    """The subject and the variant of each row that a target gives."""
    if isinstance(target, OpTarget):
        yield from ((target, target.op.name, x) for x in ("forward", "vjp")[: 1 + target.has_vjp])
    elif isinstance(target, OptimizerTarget):
        starting_options(target.binding)  # settings that conflict are an error before any row
        yield target, target.binding.rule.name, target.variant
    else:
        yield target, target.rule.name, target.variant


def _run(
    rows: Sequence[_Planned], budget: float | None, progress: Progress | None
) -> Iterator[Result]:
    began = time.monotonic()
    for done, row in enumerate(rows):
        if progress:
            progress(done, len(rows), row.skipped("").title)
        if budget is not None:  # each row gets an equal share of what is left
            now = time.monotonic()
            deadline = now + (began + budget - now) / (len(rows) - done)
            row = replace(row, setup=replace(row.setup, deadline=deadline))
        yield row.run()


def _check_arguments(device: Any, budget: Any, seed: Any) -> None:
    if str(device) != "cpu":
        raise UsageError(f"the device {str(device)!r} is not supported; use 'cpu'")
    if budget is not None and not (isinstance(budget, Real) and float(budget) >= 0):
        raise UsageError(f"the budget must be a number of seconds, at least 0, not {budget!r}")
    if not isinstance(seed, Integral) or int(seed) < 0:
        raise UsageError(f"the seed must be an integer, at least 0, not {seed!r}")


def _several(value: Any) -> list[Any]:
    if value is None:
        return []
    if isinstance(value, str | type) or not isinstance(value, Iterable):
        return [value]
    return list(dict.fromkeys(sorted(value, key=str) if isinstance(value, set) else value))


def _mapping(value: Any, what: str) -> dict[str, Any]:
    if not isinstance(value, Mapping | None):
        raise UsageError(f"{what} must be a dict, not {type(value).__name__}")
    return dict(value or {})
