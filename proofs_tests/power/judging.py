"""Puts one candidate before each judge. A verdict of True means that the judge raised an alarm."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any
from unittest import mock

import truestep
from power import op_trials
from power.candidates import Candidate
from power.helpers import helpers
from power.op_runs import array_forms, written_call
from power.oracle import classify
from power.source import installed
from power.subjects import SUBJECTS, OpSubject, Subject
from power.torch_judges import is_close, passes_gradcheck
from power.trials import Outputs, Trial
from truestep.core.formats import FLOAT32, HARDWARE_FORMATS, Format
from truestep.suite.row import Row
from truestep.suite.step_row import StepRow

Record = dict[str, Any]


def judge_mutant(mutant: Candidate, format: Format) -> Record:
    subject = SUBJECTS[mutant.subject]
    probes, agreed, smooth = subject.probes, _agreed(subject, format), _differentiable(subject)
    with _running(mutant, FLOAT32):
        truth = classify(subject.ours, probes)
    if truth == "broken":
        return {"truth": truth}
    with _running(mutant, format):
        # With no budget only the fixed cases run, which come first anyway, and none is shrunk.
        report = _checked(mutant, format, budget=0 if truth == "differs" else None)
        if truth == "differs" and report.verdict != "fail":
            report = _checked(mutant, format)
        closeness = _alarm(is_close(subject.ours, *each) for each in agreed)
        gradients = _gradcheck(mutant, smooth)
    found = {"assert_close": closeness, "gradcheck": gradients}
    return {"truth": truth, "truestep": report.verdict == "fail", **found, **_rows(report)}


def judge_rewriting(rewriting: Candidate, seed: int) -> Record:
    """The format follows the seed. The other judges have none, so they meet each format once."""
    subject, format = SUBJECTS[rewriting.subject], HARDWARE_FORMATS[seed % len(HARDWARE_FORMATS)]
    run = (
        subject.written(rewriting.target, rewriting.arguments) if rewriting.target else subject.ours
    )
    smooth = _differentiable(subject) if seed == 0 else []
    with _running(rewriting, format):
        report = _checked(rewriting, format, seed=seed)
        found = {"truestep": report.verdict == "fail", **_rows(report)}
        if seed < len(HARDWARE_FORMATS):
            found["assert_close"] = _alarm(is_close(run, *x) for x in subject.expected(format))
        if seed == 0:
            found["gradcheck"] = _gradcheck(rewriting, smooth)
    return found


def judge_ours(subject: str, format: Format) -> Record:
    """Our compiled kernels, whose errors count towards the widths."""
    named: dict[str, Any] = {SUBJECTS[subject].group: subject}
    report = truestep.check(dtype=format, **named)
    return {"truestep": report.verdict == "fail", **_rows(report)}


@contextmanager
def _running(candidate: Candidate, format: Format) -> Iterator[None]:
    with array_forms(), unexplained(), installed(candidate.patch, helpers(format)):
        yield


@contextmanager
def unexplained() -> Iterator[None]:
    """The search for a failure's cause follows the verdict, and would take most of the time."""
    with (
        mock.patch.object(Row, "_looser_profile", return_value=None),
        mock.patch.object(StepRow, "_identified", return_value=[]),
        mock.patch.object(StepRow, "_variants", return_value=[]),
        mock.patch.object(StepRow, "_compensation", return_value=None),
        mock.patch.object(StepRow, "_symptoms", return_value=[]),
    ):
        yield


def _checked(candidate: Candidate, format: Format, **more: Any) -> truestep.Report:
    subject = SUBJECTS[candidate.subject]
    arguments = {subject.group: subject.title, **candidate.arguments, **more}
    return truestep.check(candidate.target or subject.target, dtype=format, **arguments)


def _rows(report: truestep.Report) -> Record:
    failures = (each.counterexample for each in report.results if each.counterexample)
    return {
        "dtype": report.results[0].dtype,
        "verdict": report.verdict,
        "problem": next((each.problem for each in failures), None),
        "worst": {x.variant: x.worst_ratio for x in report.results if x.verdict == "pass"},
    }


def _alarm(passes: Iterable[bool | None]) -> bool | None:
    """None if no trial fits the code."""
    found = None
    for each in (each for each in passes if each is not None):
        if found := not each:
            break
    return found


@cache
def _agreed(subject: Subject, format: Format) -> list[tuple[Trial, Outputs]]:
    """A trial that the unmutated code fails tells nothing of a mutant."""
    with array_forms():
        return [each for each in subject.expected(format) if is_close(subject.ours, *each)]


@cache
def _differentiable(subject: Subject) -> list[Trial]:
    """gradcheck fails the unmutated code where a gradient is 0 by definition, as for padding."""
    if not isinstance(subject, OpSubject):
        return []
    with array_forms():
        trials = op_trials.grid(subject.op, [op_trials.normal])
        return [each for each in trials if passes_gradcheck(subject.op, subject.call, each)]


def _gradcheck(candidate: Candidate, trials: Iterable[Trial]) -> bool | None:
    if not isinstance(subject := SUBJECTS[candidate.subject], OpSubject):
        return None
    op, call = subject.op, subject.call
    if candidate.target:
        call = written_call(op, candidate.target, candidate.arguments.get("options", {}))
    return _alarm(passes_gradcheck(op, call, each) for each in trials)
