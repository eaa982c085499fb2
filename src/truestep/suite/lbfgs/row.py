"""The rows of `--rule lbfgs`, with and without its line search."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from truestep.adapters.binding import argument_names, bind_options, interface_of
from truestep.adapters.libraries import get_library
from truestep.adapters.loading import Origin, is_subclass
from truestep.bounds.verdict import Tally
from truestep.core.errors import UsageError, unknown
from truestep.core.formats import HARDWARE_FORMATS
from truestep.core.options import as_floats
from truestep.judge.failure import Failure, Refusal
from truestep.judge.results import Counterexample, Result, counterexample_of
from truestep.judge.steps import Oracle
from truestep.spec.optim.lbfgs import LBFGS, NAMES
from truestep.suite.lbfgs.cases import LbfgsCase, fixed_cases, generated_cases, simpler_cases
from truestep.suite.lbfgs.reading import Reader
from truestep.suite.lbfgs.record import (
    STATE_NAMES,
    RunRecord,
    StepRecord,
    check_end,
    check_start,
)
from truestep.suite.lbfgs.target import LbfgsClass, LbfgsRun
from truestep.suite.row import Row, RowTarget, Setup

# What `--without` can leave out of this row, beside "layouts" and "absent-gradients".
OMISSIONS = ("non-finite", "small-budgets")
# Without "small-budgets", `max_eval` is at least this.
_AMPLE_BUDGET = 25
# The kinds of failure that another budget for the search can explain.
_OF_BUDGETS = ("budget", "go on", "search")
_HIDDEN = "the state is not under torch's names, so only the evaluations were judged"
OPTION_NAMES = tuple(LBFGS.options)
_VARIANTS = {"fixed": None, "wolfe": "strong_wolfe"}


class LbfgsRow(Row[LbfgsCase]):
    def __init__(self, target: LbfgsClass, variant: str, setup: Setup) -> None:
        super().__init__(setup)
        if self._format not in HARDWARE_FORMATS:
            raise Refusal(f"L-BFGS is not judged in {self._format}")
        self._target, self._variant = target, variant
        self._has_read_state, self._reads_state = False, True
        self._options: dict[str, Any] = {}
        self._notes += filter(None, [target.binding.advice])
        if target.is_users:
            self._probe_state()

    def _probe_state(self) -> None:
        """A class may give torch's names other meanings. Its evaluations then show it right."""
        # One pair is enough to show the meanings, and too few to hide a fault of the history.
        case = replace(next(iter(self._fixed_cases())), calls=2)
        if not self._conforms([case], self._oracle):
            self._reads_state = False
            passes_unread = self._conforms([case], self._oracle)
            self._reads_state = True  # a failure that does not repeat was not one of meanings
            self._reads_state = not passes_unread or self._conforms([case], self._oracle)
        self._has_read_state = False

    def _fixed_cases(self) -> Iterable[LbfgsCase]:
        return self._fitted(fixed_cases())

    def _generated_cases(self) -> Iterable[LbfgsCase]:
        return self._fitted(generated_cases(self._setup.seed))

    def _simpler(self, case: LbfgsCase) -> Iterable[LbfgsCase]:
        return self._fitted(simpler_cases(case))

    def _fitted(self, cases: Iterable[LbfgsCase]) -> Iterator[LbfgsCase]:
        without, free = self._setup.without, self._target.binding.free
        for case in cases:
            options = dict(case.options)
            if "small-budgets" in without:
                options["max_eval"] = max(options.get("max_eval") or 0, _AMPLE_BUDGET)
            can_omit = "absent-gradients" not in without and len(case.shapes) > 1
            yield replace(
                case,
                options={name: value for name, value in options.items() if name in free},
                unused=case.unused if can_omit else None,
                layout="contiguous" if "layouts" in without else case.layout,
            )

    def _play(self, case: LbfgsCase, oracle: Oracle, tally: Tally) -> None:
        session = LbfgsRun(self._target, case, self._format)
        try:
            self._judge(session, oracle, tally)
        except Failure as failure:
            failure.reproduce = partial(session.reproduction, failure)
            raise

    def _judge(self, session: LbfgsRun, oracle: Oracle, tally: Tally) -> None:
        self._options = as_floats(session.options)
        calls: list[StepRecord] = []
        late: Failure | None = None
        try:
            for call in session.calls(self._reads_state):
                check_start(call)
                if not self._can_be_judged(session):
                    break
                check_end(call)
                calls.append(call)
        except Failure as failure:
            failure.calls = len(calls) + 1
            late = failure if self._can_be_judged(session) else None
        self._has_read_state |= any(each.state for each in calls)
        run = RunRecord(self._target.name, session.options, calls)
        Reader(run, oracle.assumptions, self._target.state_source).judge(tally)
        if late:
            raise late
        if any(not np.isfinite(each.end).all() for each in calls):
            self._hazards.add("an overflow in the last iteration leaves the parameters not finite")

    def _can_be_judged(self, session: LbfgsRun) -> bool:
        """A call is not, if it begins where the objective is not finite."""
        evaluations = session.evaluations
        matter = evaluations if "non-finite" in self._setup.without else evaluations[:1]
        return all(each.is_finite for each in matter)

    def _counterexample(
        self, case: LbfgsCase, failure: Failure, first: LbfgsCase
    ) -> Counterexample:
        conditions = [f"the objective {case.objective}"]
        conditions += [f"{case.layout} parameters"] * (case.layout != "contiguous")
        conditions += ["a tensor with no gradient"] * (case.unused is not None)
        return counterexample_of(
            failure,
            self._format,
            case.shapes,
            options=[self._target.keywords(case)],
            step=failure.calls or None,
            conditions=conditions,
            causes=self._other_dialects(case, first) if failure.kind in _OF_BUDGETS else (),
            looser_profile=self._looser_profile(case) if failure.violation else None,
            reproduction=failure.reproduce and failure.reproduce(),
        )

    def _other_dialects(self, *cases: LbfgsCase) -> list[str]:
        """Those that fit these cases and every fixed one, if the first case fails again."""
        own, causes = self._target, list[str]()
        if self._conforms(cases[:1], self._oracle):
            return causes
        for name in (each for each in NAMES if each != own.name):
            self._target = replace(own, name=name)
            if self._conforms(cases, self._oracle) and self._passes(self._fixed_cases()):
                causes.append(f"its search has the budget of {name}")
        self._target = own
        return causes

    def _fields(self, has_failed: bool) -> dict[str, Any]:
        target, mapping = self._target, None
        if self._has_read_state:
            mapping = {name: f"state[{target.state_key(name)!r}]" for name in STATE_NAMES}
        elif not has_failed or not self._reads_state:
            self._notes.append(_HIDDEN)
        held = {
            name: {"value": self._options.get(name), "reason": reason}
            for name, reason in target.binding.held.items()
            if name != "line_search_fn" or not self._variant
        }
        subject, _, dialect = target.name.partition("@")
        return {
            "subject": subject,
            "dialect": dialect,
            "variant": self._variant,
            "options": {"not_varied": held},
            "state_mapping": mapping if target.is_users else None,
        }


class LbfgsTarget(RowTarget):
    def __init__(self, target: LbfgsClass, variant: str) -> None:
        self._target, self.variant = target, variant
        self.subject, _, self.dialect = target.name.partition("@")

    def run(self, setup: Setup) -> Result:
        return LbfgsRow(self._target, self.variant, setup).run()


def lbfgs_targets(
    source: str | Origin, name: str, settings: Mapping[str, Any], renames: Mapping[str, str]
) -> list[RowTarget]:
    """`source` is "numpy", "torch" or a user's class. torch itself is held to its own dialect."""
    if name not in NAMES:
        raise unknown("rule", name, NAMES)
    origin, library = _origin(source)
    interface = interface_of(LBFGS, ("params",), state=STATE_NAMES, through_kwargs=settings)
    binding = bind_options(origin, interface, settings, renames)
    LBFGS.resolve(binding.fixed)  # settings that conflict are an error before any row
    name = "lbfgs@torch" if source == "torch" else name
    target = LbfgsClass(name, binding, library, isinstance(source, Origin))
    if "line_search_fn" in binding.fixed:
        return [LbfgsTarget(target, "wolfe" if binding.fixed["line_search_fn"] else "fixed")]
    if "line_search_fn" not in binding.free:
        return [LbfgsTarget(target, "")]
    chosen = {x: {**binding.fixed, "line_search_fn": value} for x, value in _VARIANTS.items()}
    return [
        LbfgsTarget(replace(target, binding=replace(binding, fixed=fixed)), variant)
        for variant, fixed in chosen.items()
    ]


def candidates(origin: Origin) -> list[str]:
    """The dialects differ in the budget of the search alone, and most classes are torch's."""
    if not origin.is_class or not {"max_iter", "history_size"} & set(argument_names(origin)):
        return []
    return list(NAMES)[:: -1 if is_subclass(origin.unwrapped, "torch.optim", "Optimizer") else 1]


def _origin(source: str | Origin) -> tuple[Origin, str]:
    """The class, and the library whose arrays it takes."""
    if not isinstance(source, Origin):
        return get_library(source).member("LBFGS"), source
    if is_subclass(source.unwrapped, "torch.optim", "Optimizer"):
        return source, "torch"
    if source.is_class and hasattr(source.unwrapped, "step"):
        return source, "numpy"
    raise UsageError(f"{source.name} must be a class with step(closure) to be checked as lbfgs")
