"""What a check returns: reports, results and counterexamples, and how they follow from a tally."""

import math
import platform
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from functools import cache
from importlib import metadata
from typing import Any

from truestep.bounds.verdict import Tally, Verdict
from truestep.core.cores import usable_cores
from truestep.core.errors import escaped
from truestep.core.files import PathLike, write_atomically
from truestep.core.formats import Format
from truestep.core.profiles import Assumptions
from truestep.core.shapes import Shape
from truestep.judge.arrays import Array
from truestep.judge.failure import Failure
from truestep.judge.phrasing import as_python

SCHEMA = 1
LATE_STATE = "a state set to step"  # begins the condition of a case that does not start fresh


@dataclass(frozen=True, eq=False)
class ErrorMap:
    """Where the errors of one output lie. Its leading axes are merged into rows."""

    output: str
    shape: Shape
    cell: tuple[int, int]  # the rows and the columns that one entry of `ratios` covers
    # The largest error in each cell over the error allowed. NaN where nothing was decided.
    ratios: Array


@dataclass(frozen=True, kw_only=True)
class Counterexample:
    """The smallest failing case that was found. Fields that do not apply are None or empty."""

    problem: str
    kind: str  # such as "wrong value" or "exception"
    basis: str | None = None  # of a wrong value: "bound", which is a proof, or "noise"
    shapes: Sequence[tuple[int, ...]]
    elements: int
    options: Sequence[Mapping[str, Any]] = ()  # one mapping for each group
    step: int | None = None  # the call that failed, counted from 1
    tensor: int | None = None
    output: str | None = None
    index: tuple[int, ...] | None = None
    region: str | None = None  # around all that is at fault, such as "output[2, 64:128, :]"
    inputs: Mapping[str, float] = field(default_factory=dict)  # of that element
    true: str | None = None  # decimal text, with more digits than the format has
    allowed: tuple[str, str] | None = None
    got: float | None = None
    conditions: Sequence[str] = ()  # what the case could not do without
    causes: Sequence[str] = ()
    looser_profile: str | None = None
    reproduction: str = ""
    # Of each failing output, in the case that failed first. They are no part of the JSON.
    maps: Sequence[ErrorMap] = field(default=(), compare=False, repr=False)

    def facts(self) -> list[tuple[str, str]]:
        """Labelled lines for a reader, all but the problem and the reproduction."""
        shapes = ", ".join(map(str, self.shapes))
        is_late = any(each.startswith(LATE_STATE) for each in self.conditions)
        where = f"step {self.step}{' after the state was set' * is_late}, " if self.step else ""
        where += f"tensor {self.tensor} of " if self.tensor is not None and self.shapes[1:] else ""
        facts = [("case", f"{where}shape{'s' * (len(self.shapes) > 1)} {shapes}")] * bool(shapes)
        facts += [("options", _pairs(each)) for each in self.options if each]
        facts += [("inputs", _pairs(self.inputs))] if self.inputs else []
        element = f"{self.output}{list(self.index or ()) or ''}"
        if self.basis == "noise" and self.index is not None:
            facts.append(("basis", f"noise; one such element is {element}"))
        elif self.region not in (None, element):
            facts.append(("errors in", str(self.region)))
        if self.allowed:
            low, high = self.allowed
            facts += [
                ("true", str(self.true)),
                ("allowed", f"[{low}, {high}]"),
                ("got", repr(self.got)),
            ]
        facts += [("shows with", "; ".join(self.conditions))] if self.conditions else []
        facts += [("likely cause", ", or ".join(self.causes))] if self.causes else []
        if self.looser_profile:
            facts.append(("conforms with", f"--profile {self.looser_profile}"))
        return facts

    def __str__(self) -> str:
        return self.text(as_python)

    def text(self, reword: Callable[[str], str] = str) -> str:
        """As the command prints it, unless `reword` changes its flags."""
        lines = [reword(self.problem), *(f"  {x:<14}{reword(text)}" for x, text in self.facts())]
        if self.reproduction:
            lines += ["  to reproduce", *(f"    {each}" for each in self.reproduction.splitlines())]
        return "\n".join(map(escaped, lines))


@dataclass(frozen=True, kw_only=True)
class Result:
    """One row: a rule or an op, on one path of the target, in one format."""

    subject: str
    dialect: str = ""  # what follows the @ in the rule's name
    variant: str  # torch's "loop", "foreach" or "fused"; an op's "forward" or "vjp"; or ""
    dtype: str
    verdict: Verdict
    reason: str = ""  # for any verdict but "pass"
    expected: str | None = None  # the user's reason, if their file lists the row with this outcome
    cases: int = 0
    elements: int = 0
    undecided: int = 0
    # The largest error over the error allowed. Above 1 is a failure.
    worst_ratio: float = 0.0
    noise_ratio: float = 0.0  # the same for the tests of the noise alone
    # Of the elements that should change, the share whose bound excludes "no change".
    telling_share: float = 0.0
    # For each output, about the smallest relative error that would fail in any eighth of its rows.
    resolution: Mapping[str, float] = field(default_factory=dict)
    hazards: Sequence[str] = ()
    notes: Sequence[str] = ()
    options: Mapping[str, Any] = field(default_factory=dict)
    state_mapping: Mapping[str, str] | None = None
    profile: Mapping[str, Any] = field(default_factory=dict)
    counterexample: Counterexample | None = None

    @property
    def name(self) -> str:
        """As `--rule` or `--op` takes it."""
        return with_dialect(self.subject, self.dialect)

    @property
    def title(self) -> str:
        return row_title(self.name, self.variant, self.dtype)

    @property
    def resolutions(self) -> str:
        return ", ".join(f"{name} {percent(each)}" for name, each in self.resolution.items())

    def reworded(self, reword: Callable[[str], str]) -> "Result":
        found = self.counterexample
        if found:
            causes, conditions = (list(map(reword, x)) for x in (found.causes, found.conditions))
            found = replace(
                found, problem=reword(found.problem), causes=causes, conditions=conditions
            )
        notes, hazards = (list(map(reword, each)) for each in (self.notes, self.hazards))
        reason = reword(self.reason)
        return replace(self, reason=reason, notes=notes, hazards=hazards, counterexample=found)

    def remarks(self) -> Iterator[str]:
        """What a reader should know of how the row was checked."""
        if self.state_mapping:
            yield "state: " + ", ".join(f"{ours} is {x}" for ours, x in self.state_mapping.items())
        if held := self.options.get("not_varied"):
            yield "not varied: " + _pairs({name: each["value"] for name, each in held.items()})
        if refused := self.options.get("refused"):
            yield "refused: " + _pairs(refused)
        yield from self.notes

    def __str__(self) -> str:
        detail = self.counterexample or escaped(self.reason)
        mark = "" if self.expected is None else f", as expected ({escaped(self.expected)})"
        lines = [f"{self.title}: {self.verdict}{mark}" + (f": {detail}" if detail else "")]
        remarks = [f"resolution: {self.resolutions}"] * bool(self.resolution) + [*self.remarks()]
        remarks += [f"hazard: {each}" for each in self.hazards]
        return "\n  ".join([*lines, *map(escaped, remarks)])


@dataclass(frozen=True, kw_only=True)
class Expectations:
    """How a run compares with a file of expected failures."""

    file: str
    surprises: Sequence[str]  # a line for each row whose outcome is not the expected one
    not_run: Sequence[str]  # the titles of listed rows that this run left out
    changes: Sequence[str]  # what would have been surprises, had the file not been updated


@dataclass(frozen=True, kw_only=True)
class Report:
    results: Sequence[Result]
    target: str = ""
    seed: int | None = None
    environment: Mapping[str, Any] = field(default_factory=dict)
    expectations: Expectations | None = None

    @property
    def verdict(self) -> Verdict:
        """The worst row's. A skipped row counts only if every row is skipped."""
        seen = {each.verdict for each in self.results}
        order: tuple[Verdict, ...] = ("fail", "undecided", "pass")
        return next((each for each in order if each in seen), "skip")

    def assert_passed(self) -> None:
        """For a test: raises AssertionError, with the shrunk cases, unless it passed.

        With a file of expected failures, it raises on a surprise, or if no row passed or failed.
        """
        __tracebackhide__ = True
        if self.expectations and self.expectations.surprises:
            heading = [f"not as {self.expectations.file} expects:", *self.expectations.surprises]
            rows = (x for x in self.results if x.verdict != "pass" and x.expected is None)
            raise AssertionError("\n\n".join(["\n  ".join(heading), *map(str, rows)]))
        if not (is_decided(self) if self.expectations else self.verdict == "pass"):
            worst = (each for each in self.results if each.verdict == self.verdict)
            raise AssertionError("\n\n".join(map(str, worst)))

    def as_dict(self) -> dict[str, Any]:
        """The report as plain data that strict JSON can hold."""
        data = _plain({"schema": SCHEMA, "verdict": self.verdict, **asdict(self)})
        for row, result in zip(data["results"], self.results, strict=True):
            for ratio in ("worst_ratio", "noise_ratio"):
                row[ratio] = min(getattr(result, ratio), sys.float_info.max)
            (row["counterexample"] or {}).pop("maps", None)
        return dict(data)

    def write_html(self, path: PathLike) -> None:
        """One page, with a map of each failure's errors. It needs no network and runs no script."""
        from truestep.reports.check_page import render  # a layer above, which loads jinja2

        write_atomically(path, render(self).encode())

    def __str__(self) -> str:
        return "\n".join(map(str, self.results))


def is_decided(report: Report) -> bool:
    """Whether any row passed or failed."""
    return any(each.verdict in ("pass", "fail") for each in report.results)


def with_dialect(subject: str, dialect: str) -> str:
    return f"{subject}@{dialect}" if dialect else subject


def row_title(name: str, variant: str, dtype: str) -> str:
    return " ".join(filter(None, (name, variant, dtype)))


def percent(share: float) -> str:
    """Small shares are clearer with an exponent."""
    if share > 1:
        return "over 100%"
    return (
        "exact"
        if not share
        else f"{share:.0e}"
        if share < 1e-4
        else f"{float(f'{100 * share:.2g}'):g}%"
    )


def _pairs(values: Mapping[str, Any]) -> str:
    return ", ".join(f"{name}={value}" for name, value in values.items())


def _plain(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {name: _plain(each) for name, each in value.items()}
    if isinstance(value, tuple | list):
        return [_plain(each) for each in value]
    return str(value) if isinstance(value, float) and not math.isfinite(value) else value


def environment(device: str = "cpu") -> dict[str, Any]:
    names = ["truestep", "numpy", "ml_dtypes", "gmpy2"]
    optional = ("hypothesis", "llvmlite", "numba", "torch", "jax", "jaxlib", "optax", "keras")
    names += [each for each in optional if each in sys.modules]
    threads = {"cores": usable_cores()}
    if "torch" in sys.modules:
        threads["torch"] = sys.modules["torch"].get_num_threads()
    versions = {"python": platform.python_version(), **{x: version(x) for x in names}}
    if device == "cuda" and "cupy" in sys.modules:  # its distribution has several names
        versions["cupy"] = sys.modules["cupy"].__version__
    return {
        "versions": versions,
        "device": device,
        **({"gpu": _gpu_model()} if device == "cuda" else {}),
        "machine": platform.machine(),
        "threads": threads,
    }


def _gpu_model() -> str:
    if (torch := sys.modules.get("torch")) and torch.cuda.is_available():
        return str(torch.cuda.get_device_name())
    from truestep.impl.cuda.device import find_gpu

    return find_gpu(None).model


@cache
def version(distribution: str) -> str:
    try:
        return metadata.version(distribution)
    except metadata.PackageNotFoundError:
        return "unknown"


def result_of(
    tally: Tally,
    assumptions: Assumptions,
    counterexample: Counterexample | None,
    earning: Tally | None = None,
    **fields: Any,
) -> Result:
    """`earning` holds the evidence that a pass rests on, if that is not all of it."""
    earning = earning or tally
    shortfall = earning.shortfall()
    return Result(
        dtype=assumptions.storage.name,
        verdict="fail" if counterexample else "undecided" if shortfall else "pass",
        reason=counterexample.problem if counterexample else shortfall or "",
        elements=tally.total("elements"),
        undecided=tally.total("undecided"),
        worst_ratio=max(tally.worst_ratio, tally.noise_ratio),
        noise_ratio=tally.noise_ratio,
        telling_share=tally.total("telling") / max(tally.total("changing"), 1),
        resolution={} if counterexample else earning.resolutions(),
        profile=assumptions.describe(),
        counterexample=counterexample,
        **fields,
    )


def counterexample_of(
    failure: Failure, format: Format, shapes: Sequence[Shape], **fields: Any
) -> Counterexample:
    if found := failure.violation:
        fields |= {
            "output": found.output,
            "index": found.index,
            "true": decimal(found.true, format),
            "allowed": (decimal(found.low, format), decimal(found.high, format)),
            "got": found.got,
        }
    return Counterexample(
        problem=failure.problem,
        kind=failure.public_kind,
        basis=failure.basis,
        shapes=list(shapes),
        elements=sum(map(math.prod, shapes)),
        tensor=failure.tensor,
        inputs={name: value for name, value in failure.inputs.items() if name},
        **fields,
    )


def decimal(number: Any, format: Format) -> str:
    """With enough digits to tell the number from its neighbours in the format."""
    digits = math.ceil(format.precision * math.log10(2)) + 3
    return f"{number:.{digits}g}"


def expectation_comment(failure: Failure, format: Format) -> str:
    """What the last line of a reproduction should have printed."""
    if (found := failure.violation) is None:
        return failure.problem
    return f"{found.got!r}, not in [{decimal(found.low, format)}, {decimal(found.high, format)}]"


def element_source(array: str, failure: Failure) -> str:
    """Source text for the element at fault, or for the whole array if no one element is."""
    if failure.violation is None:
        return array
    return f"{array}{list(failure.violation.index) or ''}.item()"
