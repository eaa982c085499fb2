"""The terminal, JSON and HTML forms of a comparison."""

import dataclasses
import io
import json
import math
import re
from collections import Counter
from html.parser import HTMLParser
from pathlib import Path

import matplotlib
import pytest
from rich.console import Console

from truestep import UsageError
from truestep.comparison.recommending import recommend
from truestep.comparison.results import (
    Bits,
    Event,
    LossGap,
    LostUpdates,
    Memory,
    Point,
    Progress,
    RecipeResult,
    Reference,
    StepError,
)
from truestep.reports import comparison_page
from truestep.reports import comparison_text as text
from truestep.reports.comparison_report import ComparisonReport

STEPS = 120
TRUE = tuple(2 * 0.97**step for step in range(STEPS))
AWKWARD = [
    "<b>&amp;</b>\"'",
    "[bold red]x[/]:smile:",
    r"$\frac{1}{$ {{7*7}}",
    "\x1b[2J\u202e\udc80",
    "two\nlines",
    "層🙂é",
]


def step_error(bits=8.0, small=0.0, recovered=0.0):
    lost = LostUpdates(small, recovered if small else None, small * (1 - recovered), 0.0)
    return StepError(Bits(bits), Bits(bits / 2), lost)


def result(name, size, gap, error=None, **changes):
    error = error or step_error()
    made = RecipeResult(
        name,
        f"all in {name}",
        tuple(each * (1 + gap) for each in TRUE),
        {"val_accuracy": 0.975},
        LossGap(gap, gap / 10),
        tuple(Point(step, Bits(12 - step / 20), error) for step in (1, 60, STEPS)),
        error,
        {"first": error, "last": error},
        (),
        Memory(size, size, 2 * size, 0),
        progress=Progress(1 - gap, gap / 10),
    )
    return dataclasses.replace(made, **changes)


def report(*recipes, losses=TRUE, subject="an MLP on digits", notes=()):
    known = "float64", 40.0, "exact", math.inf, math.inf, "The reference is good."
    reference = Reference("binary128", losses, {"val_accuracy": 0.98}, *known)
    advice = recommend(recipes, reference, len(losses) < STEPS, 0.01)
    return ComparisonReport(subject, STEPS, reference, recipes, advice, notes)


ENDED = {"metrics": {}, "loss_gap": LossGap(math.inf, 0.0), "points": (), "progress": None}
NAN = (Event("overflow", 2, "backward", "exp", "last"), Event("nan", 2, "update", "adamw", ""))
USUAL = report(
    result("float32", 4096, 1e-6, StepError(Bits(math.inf), Bits(20.0, True), None)),
    result("bfloat16+kahan", 2560, 0.002, step_error(small=0.6, recovered=0.95)),
    result("bfloat16", 2048, 0.25, step_error(small=0.6)),
    result("e8m9", 2304, 0.0101),
    result("float16", 2048, 0, losses=(2.0, math.nan), events=NAN, diverged_at=2, **ENDED),
    dataclasses.replace(
        result("e5m5", 8, 0, losses=(), failure="no kernel", layers={}, **ENDED), error=None
    ),
)


def awkward():
    layers = {name: step_error(small=0.5) for name in AWKWARD}
    recipes = [
        result(
            name,
            100 + at,
            0.5 if at < len(AWKWARD) - 1 else 0.001,
            metrics={name: 0.5},
            layers={name: layers[name], "other": step_error()},
            events=(Event("underflow", 1, "forward", name, name),),
        )
        for at, name in enumerate(AWKWARD)
    ]
    return report(*recipes, subject=" ".join(AWKWARD), notes=tuple(AWKWARD))


def large():
    """Ten recipes on 200 modules, of which the 138th loses the most."""

    def layers(bits):
        shares = [0.9 if at == 137 else at % 7 / 20 for at in range(200)]
        return {
            f"model.encoder.layers.{at}.self_attention.query_projection": step_error(bits, share)
            for at, share in enumerate(shares)
        }

    names = [f"float8_e4m3fn+stochastic+accumulator=e8m{at}" for at in range(10)]
    return report(
        *(result(x, 2**30 + at, 4.0**-at, layers=layers(3.0 + at)) for at, x in enumerate(names))
    )


def words(lines):
    return [each.split() for each in str(lines).splitlines()]


def test_the_table_gives_each_recipe_its_verdict_and_figures_cheapest_first():
    assert words(USUAL)[4:11] == words(
        """bfloat16 misses 25% 75% 8.0 KiB 0.9750
        float16 diverged – – 8.0 KiB –
        e8m9 too close 1% 99% 9.0 KiB 0.9750
        bfloat16+kahan use 0.2% 100% 10.0 KiB 0.9750
        float32 meets 0.0001% 100% 16.0 KiB 0.9750
        e5m5 failed – – – –
        binary128 reference 0.9800"""
    )
    for line in (
        "bfloat16 6.0 8.0 4.0 60% 0% 60%",
        "bfloat16+kahan 6.0 8.0 4.0 60% 95% 3%",
        "last 8.0 4.0 60% 95% 3%",
        "float32 6.0 exact ≥20.0 – – –",
        "float16 overflow in step 2, the backward pass: exp in layer 'last'",
        "NaN in step 2, the update: adamw",
        "Use bfloat16+kahan",
    ):
        assert line.split() in words(USUAL)


def test_the_terminal_ends_with_the_advice_and_why_each_cheaper_recipe_fails():
    advice, shown = USUAL.recommendation, " ".join(str(USUAL).split())
    ending = shown[shown.index("Use bfloat16+kahan") :]
    assert advice.reason in ending
    assert ending.endswith(" ".join(f"{name} {why}" for name, why in advice.rejected.items()))


@pytest.mark.parametrize("made", [USUAL, awkward(), large()], ids=["usual", "awkward", "large"])
def test_nothing_is_cut_short_at_80_columns(made):
    shown = str(made)
    assert max(map(len, shown.splitlines())) <= 80
    assert "…" not in shown
    for row in text.summary_rows(made):
        assert re.search(
            rf"{row.verdict} +{re.escape(row.gap)} +{row.progress} +{row.memory}", shown
        )


def test_many_metrics_are_all_shown():
    metrics = {f"a_long_name_for_metric_{at}": 1234.0 + at for at in range(12)}
    shown = str(report(result("float32", 1, 0, metrics=metrics)))
    assert all(f"{each:.0f}" in shown for each in metrics.values())


def test_a_terminal_that_has_only_ascii_gets_the_report_too():
    stream = io.TextIOWrapper(io.BytesIO(), encoding="ascii")
    for each in (USUAL, awkward()):
        each.show(Console(file=stream, width=80))
    assert b">=20.0" in stream.buffer.getvalue()


def test_names_stay_text_in_the_terminal():
    shown = io.StringIO()
    awkward().show(Console(file=shown, width=400, force_terminal=True))
    plain = re.sub(r"\x1b\[[\d;]*m", "", shown.getvalue())
    assert all(each.isprintable() for each in plain.split("\n"))
    for name in (*AWKWARD[:3], r"\x1b[2J\u202e\udc80", r"two\nlines", AWKWARD[-1]):
        assert plain.count(name) >= 7


class Page(HTMLParser):
    def __init__(self, made):
        super().__init__()
        self.tags, self.attributes, self.texts, self.rows, self.cell = [], [], [], [], None
        self.source = made.as_html()
        self.feed(self.source)

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.attributes += attributes
        if tag == "tr":
            self.rows.append([])
        if tag in ("th", "td"):
            self.cell = ""

    def handle_endtag(self, tag):
        if tag in ("th", "td"):
            self.rows[-1].append(self.cell.strip())
            self.cell = None

    def handle_data(self, data):
        self.texts.append(data)
        if self.cell is not None:
            self.cell += data

    def values(self, name):
        return [value for each, value in self.attributes if each == name]


@pytest.fixture(scope="module")
def page():
    return Page(USUAL)


def test_the_page_has_the_advice_the_figures_and_a_plot_of_each_run(page):
    shown = "".join(page.texts)
    advice = USUAL.recommendation
    assert shown.index("Use bfloat16+kahan") < shown.index("recipe, cheapest first")
    assert all(x in shown for x in (advice.reason, *advice.rejected.values(), "is good."))
    assert ["bfloat16", "✗ misses", "25%", "", "75%", "8.0 KiB", "60%", "0.9750"] in page.rows
    assert ["float16", "✗ diverged", "–", "", "–", "8.0 KiB", "–", "–"] in page.rows
    assert ["last", "60%", "3%"] in page.rows
    plots = [each.partition(" of ")[0] for each in page.values("aria-label")]
    counts = {"Lost updates": 2, "The loss": 5, "The distance": 4, "The correct bits": 4}
    assert Counter(plots) == counts


def test_the_plots_draw_the_reports_own_figures(monkeypatch):
    drawn = []
    monkeypatch.setattr(comparison_page, "_plot", lambda _, x, y, *__, **___: drawn.append((x, y)))
    plots, (_, kahan, pure, *_) = comparison_page.Plots(USUAL), USUAL.recipes
    for draw, run in (
        (plots.loss, pure),
        (plots.distance, pure),
        (plots.lost, kahan),
        (plots.bits, pure),
    ):
        draw(run)
    true, loss, _, distance, lost, small, gradient, _, update, _, drift, _ = drawn
    assert (true[0][0], true[1][0], loss[1][0]) == pytest.approx((1.5, 1.97, 1.97 * 1.25))
    assert distance[1] == pytest.approx([math.log10(0.25 / 0.01)] * 60)
    assert lost[0] == [1, 60, STEPS]
    firsts = [each[1][0] for each in (lost, small, gradient, update, drift)]
    assert firsts == pytest.approx([0.03, 0.6, 8, 4, 11.95])


def test_the_page_refers_to_nothing_outside_itself(page):
    assert not {"script", "link", "img", "iframe", "object", "a"} & set(page.tags)
    assert not any("//" in (value or "") for _, value in page.attributes)
    assert not re.search(r"@import|url\(", "".join(page.texts))
    ids = page.values("id")
    used = page.values("href") + [each[4:-1] for each in page.values("clip-path")]
    assert len(ids) == len(set(ids))
    assert used and set(used) <= {f"#{each}" for each in ids}


def test_names_stay_text_in_the_page_and_its_plots():
    page = Page(awkward())
    names = (*AWKWARD[:3], r"\x1b[2J\u202e\udc80", AWKWARD[-1])
    for name in names:
        assert page.texts.count(name) >= 10
        assert f"The loss of {name}, by step" in page.values("aria-label")
    assert page.source.encode().count(b"<b>&amp;") == 0


def test_the_worst_of_200_layers_come_first_and_none_is_missing():
    made = dataclasses.replace(large(), recipes=large().recipes[:2])
    layers, rows = list(made.recipes[0].layers), Page(made).rows
    first = next(at for at, row in enumerate(rows) if row[0] == "layer")
    assert rows[first + 1] == [layers[137], "90%", "90%"]
    assert [row[0] for row in rows[first + 14 : first + 214]] == layers
    assert re.search(r"layers\.137\.\S* +3\.0 +1\.5 +90%", str(made))


@pytest.mark.parametrize(
    "losses",
    [(0.0,) * STEPS, (-3.0, 1e308) * 60, (math.nan,), (math.inf, -math.inf), (1e-320, 1.0) * 60],
    ids=["zero", "huge", "nan", "infinite", "tiny"],
)
@pytest.mark.filterwarnings("error")
def test_any_loss_curve_can_be_plotted(losses):
    page = Page(report(result("float32", 1, 0, losses=losses), losses=losses))
    assert "The loss of float32, by step" in page.values("aria-label")
    assert not any("nan" in each or "inf" in each for each in page.values("d"))


def test_with_a_diverged_reference_no_recipe_is_judged():
    made = report(result("float32", 1, 0, loss_gap=LossGap(math.inf, 0.0)), losses=(1.0, math.nan))
    for shown in (str(made), made.as_html()):
        assert "No recipe is recommended" in shown
        assert "unknown" in shown and "misses" not in shown
    assert made.as_dict()["recipes"][0]["verdict"] == "unknown"


def test_the_page_ignores_the_users_matplotlib_settings_and_keeps_them():
    made = report(result("float32", 1, 0))
    plain = made.as_html()
    with matplotlib.rc_context({"text.usetex": True, "axes.facecolor": "black"}):
        assert made.as_html() == plain
        assert matplotlib.rcParams["text.usetex"]


def test_json_is_strict_and_keeps_every_figure_and_name(tmp_path):
    def written(made):
        made.write_json(tmp_path / "out.json")
        return json.loads((tmp_path / "out.json").read_text("ascii"), parse_constant=pytest.fail)

    data = written(USUAL)
    assert data == USUAL.as_dict()
    assert (data["schema"], data["recommendation"]["recipe"]) == (1, "bfloat16+kahan")
    single, *_, half, _ = data["recipes"]
    assert single["error"]["gradient"] == {"value": "inf", "is_capped": False}
    assert (single["verdict"], single["memory"]["total"]) == ("meets", 16384)
    assert single["losses"] == list(USUAL.recipes[0].losses)
    assert (half["losses"], half["drift"], half["verdict"]) == ([2, "nan"], None, "diverged")
    assert [each["name"] for each in written(awkward())["recipes"]] == AWKWARD


def test_the_docs_name_every_key_of_the_json():
    def keys(value, name=""):
        if isinstance(value, list):
            return set().union(*map(keys, value))
        if not isinstance(value, dict):
            return set()
        own = set() if name in ("layers", "metrics", "rejected") else set(value)
        return own.union(*(keys(each, key) for key, each in value.items()))

    docs = (Path(__file__).parents[2] / "docs" / "formats.md").read_text("utf-8")
    assert keys(USUAL.as_dict()) <= set(re.findall(r"`(\w+)`", docs))


def test_a_page_is_written_whole_or_refused(tmp_path):
    made = report(result("層", 1, 0))
    made.write_html(tmp_path / "out.html")
    assert (tmp_path / "out.html").read_text("utf-8") == made.as_html()
    with pytest.raises(UsageError, match="does not exist"):
        made.write_html(tmp_path / "absent" / "out.html")


def test_a_share_is_never_rounded_to_all_or_nothing():
    figures = text.step_figures(step_error(small=0.9999, recovered=0.9999))
    assert figures[2:] == [">99%", ">99%", "<0.1%"]
