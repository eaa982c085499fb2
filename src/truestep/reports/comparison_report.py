"""A comparison, with its three forms: the terminal, JSON and a page."""

import io
import json
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import asdict
from typing import Any

from rich.console import Console, RenderableType
from rich.padding import Padding
from rich.table import Table
from rich.text import Text

from truestep.comparison.results import Comparison
from truestep.core.files import PathLike, require_writable, write_atomically, write_json
from truestep.reports import comparison_text as text
from truestep.reports.terminal import bare_table, fits, printable

SCHEMA = 1
_NOT_FINITE = {"NaN": "nan", "Infinity": "inf", "-Infinity": "-inf"}


class ComparisonReport(Comparison):
    """What `truestep.compare` returns. Printing it gives the tables of the terminal."""

    def show(self, console: Console | None = None) -> None:
        """Prints the tables in colour, at the terminal's width."""
        console = console or Console()
        sections = _Sections(self, console)
        figures = sections.summary, sections.steps, sections.products
        for section in (*figures, sections.events, sections.advice):
            for each in section():
                console.print(each)

    def as_dict(self) -> dict[str, Any]:
        """The report as plain data that strict JSON can hold."""
        data = {"schema": SCHEMA, **asdict(self)}
        for row, result in zip(data["recipes"], self.recipes, strict=True):
            row["verdict"] = text.verdict_under(self.recommendation, result)
            row["drift"] = result.drift and asdict(result.drift)
            row["memory"]["total"] = result.memory.total
        return dict(json.loads(json.dumps(data), parse_constant=_NOT_FINITE.get))

    def as_html(self) -> str:
        """One page with its plots, which needs no network and runs no script."""
        from truestep.reports.comparison_page import render  # it loads matplotlib

        return render(self)

    def write_json(self, path: PathLike) -> None:
        write_json(self.as_dict(), path)

    def write_html(self, path: PathLike) -> None:
        require_writable(path)
        write_atomically(path, self.as_html().encode())

    def __str__(self) -> str:
        lines = io.StringIO()
        self.show(Console(file=lines, width=80, color_system=None, force_jupyter=False))
        return "\n".join(each.rstrip() for each in lines.getvalue().splitlines())

    def __repr__(self) -> str:
        return f"<ComparisonReport: {text.headline(self.recommendation)}>"


_STYLES = {"use": "bold green", "meets": "green", "too close": "yellow", "unknown": "yellow"}
_MOST_LAYERS = 3  # of one recipe
_WIDEST_NAME = 24  # beside sentences
_KEY = (
    "Drift is the correct bits in the last weights; gradient and update are those in one step from "
    "the run's own state. Rounding to nearest drops a small update."
)
_PRODUCT_KEY = (
    "The layers with the fewest correct bits in their forward product, and in those for the "
    "gradients of the input and the weight. The page and the JSON have all."
)
_IN_ASCII = str.maketrans({text.ABSENT: "-", "≥": ">=", "±": "+/-"})


class _Sections:
    """The report's parts for a terminal. What comes from a user is printed as plain text."""

    def __init__(self, comparison: Comparison, console: Console) -> None:
        self._comparison, self._console = comparison, console
        self._rows = text.summary_rows(comparison)
        self._recipes = [each.result for each in self._rows]
        self._metrics = text.metric_names(comparison)

    def summary(self) -> Iterator[RenderableType]:
        """Metrics that do not fit beside the verdicts go on in further tables."""
        comparison, count = self._comparison, len(self._metrics)
        yield self._plain(f"{comparison.subject}; {text.length(comparison)}", "bold")
        start, is_first = 0, True
        while is_first or start < count:
            least = start if is_first else start + 1
            tables = {end: self._results(start, end, is_first) for end in range(least, count + 1)}
            start = max(
                (end for end, each in tables.items() if fits(each, self._console)), default=least
            )
            yield from ("", tables[start])
            is_first = False
        reference = comparison.reference.name
        key = (
            f"The loss gap is the distance from the {reference} run's curve. Progress is the fall "
            "in the loss, as a share of that run's."
        )
        yield self._plain(key, "dim")

    def steps(self) -> Iterator[RenderableType]:
        shares = ["small", "recovered", "lost"]
        table = self._table(["recipe"], ["drift", "gradient", "update", *shares])
        is_abridged = False
        for each in self._recipes:
            cells = (
                text.short_name(each.name),
                text.bits(each.drift),
                *text.step_figures(each.error),
            )
            table.add_row(*map(self._plain, cells))
            if text.has_small_updates(each) and len(each.layers) > 1:
                worst = sorted(each.layers, key=lambda x: text.harm(each.layers[x]))[-_MOST_LAYERS:]
                is_abridged |= len(worst) < len(each.layers)
                for layer in (x for x in each.layers if x in worst):
                    figures = map(self._plain, text.step_figures(each.layers[layer]))
                    name = self._plain(f"layer {layer}" if layer.isdigit() else layer)
                    table.add_row(_indented(name), "", *figures, style="dim")
        yield from self._heading("Correct bits and lost updates")
        yield table
        yield self._plain(_KEY, "dim")
        if is_abridged:
            more = f"The {_MOST_LAYERS} worst layers are shown. The page and the JSON have all."
            yield self._plain(more, "dim")

    def products(self) -> Iterator[RenderableType]:
        if not (quantised := [each for each in self._recipes if each.products]):
            return
        table = self._table(["recipe"], ["saturated", "underflowed", "fwd", "dx", "dw"])
        for each in quantised:
            table.add_row(self._plain(text.short_name(each.name)))
            worst = sorted(each.products, key=lambda x: text.least_bits(each.products[x]))
            for layer in worst[:_MOST_LAYERS]:
                figures = map(self._plain, text.product_figures(each.products[layer]))
                table.add_row(_indented(self._plain(layer)), *figures, style="dim")
        yield from self._heading("Quantised products")
        yield table
        yield self._plain(_PRODUCT_KEY, "dim")
        if remedies := [(x.name, [x.remedy.statement]) for x in quantised if x.remedy]:
            yield from self._heading("Layers to keep")
            yield self._listing(remedies)

    def events(self) -> Iterator[RenderableType]:
        found = [(x.name, lines) for x in self._recipes if (lines := list(text.event_lines(x)))]
        if found:
            yield from self._heading("First overflow, underflow and NaN")
            yield self._listing(found)

    def advice(self) -> Iterator[RenderableType]:
        advice = self._comparison.recommendation
        sections = {
            "Reference and notes": (self._comparison.reference.statement, *self._comparison.notes),
            text.headline(advice): (advice.reason, *advice.cautions),
        }
        for heading, lines in sections.items():
            yield from self._heading(heading)
            yield from (_indented(self._plain(each)) for each in lines)
        if advice.rejected:
            yield from self._heading(text.objections_heading(advice))
            yield self._listing((name, [why]) for name, why in advice.rejected.items())

    def _results(self, start: int, end: int, has_verdicts: bool) -> Table:
        """With the metrics from `start` to `end`."""
        figures = ["loss gap", "progress", "memory"] * has_verdicts + self._metrics[start:end]
        table = self._table(["recipe", *["verdict"] * has_verdicts], figures)
        for row in self._rows:
            style = _STYLES.get(row.verdict, "red")
            name = self._plain(
                text.short_name(row.result.name), style if row.verdict == "use" else ""
            )
            cells = [row.gap, row.progress, row.memory] * has_verdicts
            verdict = [self._plain(row.verdict, style)] * has_verdicts
            table.add_row(name, *verdict, *map(self._plain, cells + row.metrics[start:end]))
        if start < end and not text.lists_the_reference(self._comparison):
            reference = self._comparison.reference
            true = text.metrics(self._comparison, reference.metrics)[start:end]
            cells = [f"{reference.name} reference", *[""] * 4 * has_verdicts, *true]
            table.add_row(*map(self._plain, cells), style="dim")
        return table

    def _table(self, names: Sequence[str], figures: Sequence[str]) -> Table:
        """The widest columns are folded if need be. Those are names, and nothing is cut short."""
        table = bare_table()
        for heading in names:
            table.add_column(self._plain(heading), overflow="fold")
        for heading in figures:
            table.add_column(self._plain(heading), justify="right", overflow="fold")
        return table

    def _listing(self, entries: Iterable[tuple[str, Sequence[str]]]) -> Padding:
        grid = Table.grid(padding=(0, 2, 0, 0))
        grid.add_column(overflow="fold", max_width=_WIDEST_NAME)
        grid.add_column(overflow="fold")
        for name, lines in entries:
            grid.add_row(
                self._plain(text.short_name(name)), Text("\n").join(map(self._plain, lines))
            )
        return _indented(grid)

    def _heading(self, line: str) -> tuple[str, Text]:
        return "", self._plain(line, "bold")

    def _plain(self, line: str, style: str = "") -> Text:
        line, encoding = printable(line).replace("\n", "\\n"), self._console.encoding
        if self._console.options.ascii_only:
            line = line.translate(_IN_ASCII).encode(encoding, "backslashreplace").decode(encoding)
        return Text(line, style, overflow="fold")


def _indented(content: RenderableType) -> Padding:
    return Padding(content, (0, 0, 0, 2), expand=False)
