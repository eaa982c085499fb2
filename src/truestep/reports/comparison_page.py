"""A comparison as one HTML page, which needs no network and runs no script.

Its plots are inline SVG. Names stay out of them and in the captions, where matplotlib cannot read
them as markup. Lines differ in dashes and markers as well as in colour.
"""

import io
import math
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import matplotlib.style
import numpy as np
from markupsafe import Markup
from matplotlib import ticker
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from truestep.comparison.recommending import percent
from truestep.comparison.results import Bits, Comparison, ProductError, RecipeResult, StepError
from truestep.reports import comparison_text as text
from truestep.reports.pages import page

_DECADES = (-3, 2)  # of the scale of distances from the reference's loss, around the tolerance
_MOST_POINTS = 60
_LARGEST = 1e30  # matplotlib overflows on an axis near the ends of a double's range
_STYLE: dict[Any, Any] = {
    "svg.fonttype": "none",
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.edgecolor": "#8a9099",
    "axes.grid": True,
    "axes.grid.axis": "y",
    "grid.color": "#e8eaed",
    "xtick.color": "#565d66",
    "ytick.color": "#565d66",
    "lines.markersize": 4,
}
_RECOVERED = "#cfe8f7"

_MOST_LAYERS = 12  # the rest are folded away
_BREAKS = re.compile(r"(?=\+)|(?<=[.=])")  # where a long name may go on to the next line
_ENOUGH_BITS = 16  # a cell with as many is not shaded
_ENOUGH_PRODUCT_BITS = 6


class _LineStyle(NamedTuple):
    """The colours are from Okabe and Ito's palette for colour-blind readers."""

    color: str
    linewidth: float = 1.5
    dashes: tuple[float, ...] = ()
    marker: str = ""


_LINES = {
    "reference": _LineStyle("#c3c8cf", 4.5),
    "recipe": _LineStyle("#0072b2"),
    "tolerance": _LineStyle("#222222", 1, dashes=(4, 3)),
    "gradient": _LineStyle("#0072b2", marker="o"),
    "update": _LineStyle("#d55e00", dashes=(3, 1.5), marker="s"),
    "drift": _LineStyle("#222222", dashes=(1, 1.5), marker="^"),
    "small": _LineStyle("#222222", dashes=(3, 1.5)),
    "lost": _LineStyle("#d55e00", 2, marker="o"),
}


class Plots:
    """Draws the plots of one page. Each method gives the inline SVG of one recipe's plot."""

    def __init__(self, comparison: Comparison) -> None:
        self._comparison, self._count = comparison, 0
        self.window = math.ceil(comparison.steps / _MOST_POINTS)  # steps in a point of a loss curve
        self._loss_range = self._find_loss_range()
        self.is_logarithmic = 0 < 5 * self._loss_range[0] < self._loss_range[1]

    def loss(self, result: RecipeResult) -> Markup:
        def draw(axes: Axes) -> None:
            low, high = self._loss_range
            if self.is_logarithmic:
                axes.set(yscale="log", ylim=(low / 1.3, high * 1.3))
                few = (1, 2, 5) if high < 50 * low else (1,)
                axes.yaxis.set_major_locator(ticker.LogLocator(subs=few, numticks=6))
                axes.yaxis.set_minor_locator(ticker.NullLocator())
            else:
                margin = 0.08 * ((high - low) or abs(high) or 1)
                axes.set_ylim(low - margin, high + margin)
            axes.yaxis.set_major_formatter(ticker.StrMethodFormatter("{x:.4g}"))
            runs = {"reference": self._comparison.reference.losses, "recipe": result.losses}
            for name, losses in runs.items():
                _plot(axes, *self._curve(losses), _LINES[name])

        return self._svg(result, draw)

    def distance(self, result: RecipeResult) -> Markup:
        tolerance, true = (
            self._comparison.recommendation.tolerance,
            self._comparison.reference.losses,
        )
        steps, distances = self._curve(
            [abs(x - y) for x, y in zip(result.losses, true, strict=False)]
        )
        sizes = self._curve([abs(each) for each in true[: len(result.losses)]])[1]
        with np.errstate(all="ignore"):
            decades = np.clip(np.log10(np.divide(distances, sizes) / tolerance), *_DECADES)

        def draw(axes: Axes) -> None:
            ticks = range(_DECADES[0] + 1, _DECADES[1] + 1, 2)
            axes.set_yticks(ticks, [percent(tolerance * 10.0**each) for each in ticks])
            axes.set_ylim(_DECADES[0] - 0.2, _DECADES[1] + 0.2)
            _plot(axes, (0, self._comparison.steps), (0, 0), _LINES["tolerance"])
            _plot(axes, steps, decades, _LINES["recipe"])

        return self._svg(result, draw)

    def bits(self, result: RecipeResult) -> Markup:
        steps = [each.step for each in result.points]
        series: dict[str, list[Bits | None]] = {
            "gradient": [x.error.gradient if x.error else None for x in result.points],
            "update": [x.error.update if x.error else None for x in result.points],
            "drift": [x.drift for x in result.points],
        }
        finite = (x.value for each in series.values() for x in each if x and x.value < math.inf)
        top = 8 * math.ceil((max(finite, default=0) + 1) / 8)

        def draw(axes: Axes) -> None:
            axes.set(ylim=(0, top), yticks=np.linspace(0, top, 5))
            for name, figures in series.items():
                values = np.array([min(x.value, top) if x else np.nan for x in figures])
                _plot(axes, steps, values, _LINES[name])
                is_floor = [bool(x and (x.is_capped or x.value > top)) for x in figures]
                floors, hollow = (
                    np.where(is_floor, values, np.nan),
                    _LINES[name]._replace(linewidth=0, dashes=()),
                )
                _plot(axes, steps, floors, hollow, markerfacecolor="white")

        return self._svg(result, draw)

    def lost(self, result: RecipeResult) -> Markup:
        found = [(x.step, x.error.lost) for x in result.points if x.error and x.error.lost]
        steps = [step for step, _ in found]
        small, lost = [x.small for _, x in found], [x.lost for _, x in found]

        def draw(axes: Axes) -> None:
            axes.set(ylim=(0, 1), yticks=(0, 0.25, 0.5, 0.75, 1))
            axes.yaxis.set_major_formatter(ticker.PercentFormatter(1))
            axes.fill_between(steps, lost, small, color=_RECOVERED, linewidth=0)
            _plot(axes, steps, lost, _LINES["lost"])
            _plot(axes, steps, small, _LINES["small"])

        return self._svg(result, draw)

    def _curve(self, losses: Sequence[float]) -> tuple[list[float], list[float]]:
        """Means over windows of steps. One that is not finite leaves a gap."""
        starts = range(0, len(losses), self.window)
        parts = [losses[at : at + self.window] for at in starts]
        means = [sum(each) / len(each) for each in parts]
        steps = [at + (1 + len(each)) / 2 for at, each in zip(starts, parts, strict=True)]
        return steps, [x if abs(x) < _LARGEST else math.nan for x in means]

    def _find_loss_range(self) -> tuple[float, float]:
        """The range of all the curves, but one that explodes does not flatten the rest."""
        runs = (self._comparison.reference.losses, *(x.losses for x in self._comparison.recipes))
        true, *others = ([x for x in self._curve(each)[1] if math.isfinite(x)] for each in runs)
        if not true:
            return 0.0, 1.0
        span = (max(true) - min(true)) or abs(true[0])
        near = [x for each in others for x in each if min(true) - span <= x <= max(true) + span]
        return min(true + near), max(true + near)

    def _svg(self, result: RecipeResult, draw: Callable[[Axes], None]) -> Markup:
        self._count += 1
        drawn = io.StringIO()
        with _own_style(salt=str(self._count)):
            figure = Figure(figsize=(2.4, 1.6))
            axes = figure.add_axes((0.23, 0.14, 0.71, 0.8))
            axes.set_xlim(0, self._comparison.steps)
            axes.xaxis.set_major_locator(ticker.MaxNLocator(4, steps=[1, 2, 5, 10], integer=True))
            axes.xaxis.set_major_formatter(ticker.EngFormatter(sep=""))
            draw(axes)
            if result.drift is None:
                end = len(result.losses)
                axes.axvspan(end, self._comparison.steps, color="#f0f1f3", linewidth=0, zorder=0)
            figure.savefig(drawn, format="svg", transparent=True)
        return _inline(drawn.getvalue())


def _plot(axes: Axes, steps: Any, values: Any, line: _LineStyle, **more: Any) -> None:
    is_clipped = not line.marker  # a marker at the edge of the plot is drawn whole
    if len(steps) == 1:
        line = line._replace(marker=line.marker or "o")
    axes.plot(steps, values, **line._asdict(), clip_on=is_clipped, **more)


@contextmanager
def _own_style(salt: str) -> Iterator[None]:
    """Overrides the user's style. The salt keeps ids apart, and the page reproducible."""
    with matplotlib.style.context(["default", {**_STYLE, "svg.hashsalt": salt}]):
        yield


def _inline(svg: str) -> Markup:
    """Strips an SVG file's prolog, size and fonts, and ids that the next plot would repeat."""
    box = re.findall(r'viewBox="[^"]*"', svg)[0]
    body = svg[svg.index("<g ") :]
    body = re.sub(r'<g id="[^"]*"', "<g", body).replace("xlink:href", "href")
    body = re.sub(r"font-family:[^;\"]*;?", "", body)
    return Markup(" ".join([f"<svg {box}>", *body.split()]))


class _ShadedCell(NamedTuple):
    text: str
    shade: float  # from 0, harmless, to 1


class _LayerTable(NamedTuple):
    """One measure for each layer and recipe. `worst` is empty if all layers fit."""

    recipes: list[str]
    layers: dict[str, list[_ShadedCell]]
    worst: list[str]


def render(comparison: Comparison) -> str:
    recipes = text.by_cost(comparison)
    lossy = list(filter(text.has_small_updates, recipes))
    tolerance = comparison.recommendation.tolerance
    return page(
        "comparison.html",
        comparison=comparison,
        advice=comparison.recommendation,
        text=text,
        parts_of=lambda name: _BREAKS.split(text.short_name(name)),
        lines=_LINES,
        recovered=_RECOVERED,
        plots=Plots(comparison),
        recipes=recipes,
        lossy=lossy,
        troubled=[each for each in recipes if any(text.event_lines(each))],
        place=lambda gap: _place(gap / tolerance),
        lost_grid=_layer_table(_steps_of(lossy), _lost_cell),
        gradient_grid=_layer_table(_steps_of(recipes), lambda error: _bits_cell(error.gradient)),
        product_grids=_product_tables(recipes),
        update_grid=_layer_table(_steps_of(recipes), lambda error: _bits_cell(error.update)),
    )


def _place(ratio: float) -> str:
    """Where a multiple of the tolerance lies on the logarithmic scale."""
    low, high = _DECADES
    decade = min(max(math.log10(ratio) if ratio > 0 else low, low), high)
    return f"{(decade - low) / (high - low):.1%}"


def _lost_cell(error: StepError) -> _ShadedCell:
    return _ShadedCell(text.lost(error.lost), error.lost.lost if error.lost else 0.0)


def _bits_cell(figure: Bits) -> _ShadedCell:
    # A capped figure is a floor, and tells of no harm.
    shade = 0.0 if figure.is_capped else max(1 - figure.value / _ENOUGH_BITS, 0)
    return _ShadedCell(text.bits(figure), shade**2)


def _steps_of(recipes: Sequence[RecipeResult]) -> dict[str, Mapping[str, StepError]]:
    return {each.name: each.layers for each in recipes}


def _product_tables(recipes: Sequence[RecipeResult]) -> dict[str, _LayerTable]:
    products = {each.name: each.products for each in recipes}

    def table(at: int, shade: Callable[[ProductError], float]) -> _LayerTable:
        return _layer_table(products, lambda x: _ShadedCell(text.product_figures(x)[at], shade(x)))

    def lacking(figure: Bits | None) -> float:
        return max(1 - figure.value / _ENOUGH_PRODUCT_BITS, 0) ** 2 if figure else 0.0

    return {
        "Correct bits in the forward product": table(2, lambda x: lacking(x.forward)),
        "Correct bits in the input's gradient": table(3, lambda x: lacking(x.input_gradient)),
        "Correct bits in the weight's gradient": table(4, lambda x: lacking(x.weight_gradient)),
        "Operands that saturate": table(0, lambda x: min(4 * x.saturated, 1)),
        "Operands that underflow to zero": table(1, lambda x: x.underflowed),
    }


def _layer_table(
    recipes: Mapping[str, Mapping[str, Any]], cell: Callable[[Any], _ShadedCell]
) -> _LayerTable:
    measured = {name: each for name, each in recipes.items() if each}
    layers = {
        layer: [
            cell(x[layer]) if layer in x else _ShadedCell(text.ABSENT, 0) for x in measured.values()
        ]
        for layer in dict.fromkeys(layer for each in measured.values() for layer in each)
    }
    worst = sorted(layers, key=lambda layer: -sum(each.shade for each in layers[layer]))
    is_long = len(layers) > _MOST_LAYERS * 1.5
    return _LayerTable(list(measured), layers, worst[: _MOST_LAYERS * is_long])
