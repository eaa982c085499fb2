"""What `check_model` returns: a tree of modules, each with its verdict."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from truestep.bounds.verdict import Verdict
from truestep.core.errors import escaped, some_of
from truestep.judge.results import Report, Result, percent

_WORST_FIRST: tuple[Verdict, ...] = ("fail", "undecided", "skip", "pass")
_MOST_LINES = 60  # past so many, a block in which all passed takes one line


@dataclass(frozen=True, kw_only=True)
class BadModule:
    module: str  # its qualified name, "" for the model itself, or "(loss)"
    phase: str  # "forward" or "backward"
    source: str  # the file and line of the code that is at fault
    problem: str
    case: str | None = None  # the file that holds the tensors of that call

    def __str__(self) -> str:
        return f"{self.module or 'the model'}, {self.phase}: {self.problem}"


@dataclass(frozen=True, kw_only=True)
class Layer:
    """A module that ran. Its verdict is on its own code, and not on its children's."""

    name: str
    kind: str  # its class
    verdict: Verdict
    # For each phase, the coarsest of its outputs'. It has none if it only hands tensors on.
    resolution: dict[str, float]
    children: Sequence["Layer"] = ()

    def walk(self) -> Iterator["Layer"]:
        yield self
        for each in self.children:
            yield from each.walk()


class Line(NamedTuple):
    depth: int
    label: str
    layer: Layer
    resolutions: list[str]  # forward and backward


@dataclass(frozen=True, kw_only=True)
class ModelReport(Report):
    """`results` has a row for each phase of each call of a module that computes anything."""

    modules: Sequence[Layer] = ()  # the model, and then the loss
    failures: Sequence[BadModule] = ()  # in the order in which the step ran
    notes: Sequence[str] = ()

    @property
    def failure(self) -> BadModule | None:
        return next(iter(self.failures), None)

    @property
    def skipped(self) -> list[Result]:
        return [each for each in self.results if each.verdict == "skip"]

    @property
    def verdict(self) -> Verdict:
        """A pass only if nothing was skipped."""
        judged = super().verdict
        return "undecided" if judged == "pass" and self.skipped else judged

    def assert_passed(self) -> None:
        __tracebackhide__ = True
        if self.verdict != "pass":
            raise AssertionError(str(self))

    def as_dict(self) -> dict[str, Any]:
        data = super().as_dict()
        return data | {"failure": next(iter(data["failures"]), None)}

    def lines(self, most: float = float("inf")) -> list[Line]:
        """The tree. If it is long, each block that has the name of a list's item may be folded."""
        folds = sum(1 for top in self.modules for _ in top.walk()) > most

        def lines(layer: Layer, depth: int, above: str) -> Iterator[Line]:
            every, name = list(layer.walk()), layer.name.removeprefix(f"{above}.")
            is_block = folds and name.rpartition(".")[2].isdigit() and len(every) > 1
            is_folded = is_block and all(each.verdict == "pass" for each in every)
            count = f", {len(every)} modules" * is_folded
            label = f"{name} ({layer.kind}{count})" if name and layer.kind else name or layer.kind
            shown = every if is_folded else [layer]
            figures = [[x.resolution[k] for x in shown if k in x.resolution] for k in PHASES]
            yield Line(depth, label, layer, [percent(max(x)) if x else "" for x in figures])
            for each in () if is_folded else layer.children:
                yield from lines(each, depth + 1, layer.name)

        return [each for top in self.modules for each in lines(top, 0, "")]

    def __str__(self) -> str:
        rows = [("module", "verdict", *PHASES)] + [
            (escaped("  " * x.depth + x.label), x.layer.verdict, *x.resolutions)
            for x in self.lines(_MOST_LINES)
        ]
        widths = [max(map(len, column)) + 2 for column in zip(*rows, strict=True)]
        parts = [
            f"check of {escaped(self.target)}: {self.verdict}",
            "\n".join("".join(map(str.ljust, row, widths)).rstrip() for row in rows),
        ]
        if first := self.failure:
            (row, *_) = (
                x for x in self.results if (x.subject, x.reason) == (first.module, first.problem)
            )
            facts = [("source", first.source), *([("saved in", first.case)] * bool(first.case))]
            details = [f"  {label:<14}{escaped(str(text))}" for label, text in facts]
            own = str(row.counterexample).splitlines()[1:]
            parts.append("\n".join([f"FAIL {escaped(str(first))}", *details, *own]))
        others = [f"also fails: {each}" for each in self.failures[1:]]
        return "\n\n".join([*parts, "\n".join(map(escaped, [*others, *self.remarks()]))])

    def remarks(self) -> list[str]:
        """What was not judged, and the hazards. Modules that share a remark share its line."""
        places = defaultdict[tuple[str, str], dict[str, None]](dict)
        found: list[tuple[str, str, Result]] = [(x.verdict, x.reason, x) for x in self.open_rows()]
        found += [("hazard", each, x) for x in self.results for each in x.hazards]
        found += [("note", each, x) for x in self.results for each in x.notes]
        for kind, text, row in found:
            places[kind, text][f"{row.subject or 'the model'} {row.variant}"] = None
        lines = [f"{kind}: {some_of([*x])}: {text}" for (kind, text), x in places.items()]
        return [*lines, *self.notes]

    def open_rows(self) -> list[Result]:
        return [each for each in self.results if each.verdict in ("undecided", "skip")]


PHASES = ("forward", "backward")


def worst(rows: Sequence[Result]) -> Verdict:
    return min((each.verdict for each in rows), key=_WORST_FIRST.index, default="pass")
