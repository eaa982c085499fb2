"""A check's report as a page."""

import base64
import io
import math
from dataclasses import replace
from html.parser import HTMLParser

import numpy as np
import pytest
from matplotlib.colors import to_hex
from matplotlib.image import imread

from truestep import UsageError
from truestep.auditing.report import AuditReport, Skipped
from truestep.judge.results import Counterexample, ErrorMap, Expectations, Report, Result
from truestep.reports.heat_map import NOT_FINITE, SCALE, HeatMap


def errors(shape, bad, cell=(1, 1)):
    """A map in which only the elements at the subscript `bad` are over the limit."""
    ratios = np.full(shape, 0.5)
    ratios[bad] = 30
    ratios = ratios.reshape(-1, shape[-1] if shape else 1)
    for axis, size in enumerate(cell):
        ratios = np.maximum.reduceat(ratios, range(0, ratios.shape[axis], size), axis)
    return ErrorMap("out", shape, cell, ratios)


TILE = errors((2, 4, 256, 64), np.s_[1, 2, 64:128, 32:48], (16, 1))
CASE = Counterexample(
    problem="out[1] is too large",
    kind="wrong value",
    basis="noise",
    shapes=[(2,)],
    elements=2,
    causes=["a missing scale"],
    reproduction="x = 1\nprint(x < 2)",
    maps=[TILE],
)
PASSED = Result(subject="relu", variant="vjp", dtype="float32", verdict="pass", elements=1200)
FAILED = replace(PASSED, subject="gelu", verdict="fail", counterexample=CASE)


class Page(HTMLParser):
    def __init__(self, source):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(source)

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.text += data

    def values(self, name):
        return [attributes[name] for _, attributes in self.tags if name in attributes]


@pytest.fixture
def shown(tmp_path):
    def written(*results, kind=Report, **fields):
        kind(results=results, **fields).write_html(tmp_path / "r.html")
        return Page((tmp_path / "r.html").read_text("utf-8"))

    return written


def test_the_page_has_the_failures_first_and_then_all_that_the_report_says(shown):
    passed = replace(PASSED, resolution={"dx": 0.02}, notes=["a note"], hazards=["a hazard"])
    undecided = replace(PASSED, dtype="float16", verdict="undecided", reason="too wide")
    text = shown(passed, undecided, FAILED, target="k.py:f", seed=3).text
    in_order = (
        *("k.py:f, seed 3", "1 pass, 1 fail, 1 undecided", "gelu vjp float32: out[1] is too large"),
        *("noise, which is no proof", "shape (2,)", "a missing scale", "of shape (2, 4, 256, 64)"),
        *(CASE.reproduction, "1,200", "dx 2%", "undecided: too wide", "a note", "a hazard"),
    )
    places = list(map(text.index, in_order))
    assert places == sorted(places)


def test_a_users_text_stays_text_and_the_page_refers_to_nothing_outside(shown):
    name = '"><script src=x>{{ 1 }}\x1b\udc80'
    case = replace(CASE, problem=name, reproduction=name, maps=[replace(TILE, output=name)])
    row = replace(FAILED, subject=name, notes=[name], counterexample=case)
    page = shown(row, target=name, environment={"gpu": name})
    assert page.text.count(r'"><script src=x>{{ 1 }}\x1b\udc80') == 11
    assert not {"script", "link"} & {tag for tag, _ in page.tags}
    assert [each[:15] for each in page.values("src")] == ["data:image/png;"]
    assert set(page.values("href")) == {f"#{each}" for each in page.values("id")}


def test_a_long_report_keeps_every_row_and_folds_most_failures(shown):
    rows = [replace(PASSED if at % 40 else FAILED, subject=f"op{at}.") for at in range(400)]
    page = shown(*rows)
    assert all(page.text.count(each.subject) >= 2 for each in rows)
    assert (len(page.values("src")), len(page.values("open"))) == (10, 4)
    assert page.text.index("op360.") < page.text.index("op1.")


@pytest.mark.parametrize(
    ("surprises", "headline"), [([], "Fail, as expected"), (["a surprise"], "and not as expected")]
)
def test_the_headline_follows_the_expected_failures(shown, surprises, headline):
    found = Expectations(file="known.toml", surprises=surprises, not_run=["tanh"], changes=[])
    text = shown(replace(FAILED, expected="an old bug"), expectations=found).text
    assert all(each in text for each in (headline, "fail: an old bug", "tanh", *surprises))


def test_an_audits_page_says_what_was_skipped(shown):
    skipped = Skipped(tensor="w", reason="it is sparse", first_step=1, steps=1)
    text = shown(PASSED, kind=AuditReport, skipped=[skipped], steps=1, audited_steps=1).text
    assert "Undecided" in text and "it is sparse" in text


def test_a_missing_folder_is_named(tmp_path):
    with pytest.raises(UsageError, match="absent does not exist"):
        Report(results=[]).write_html(tmp_path / "absent" / "r.html")


def test_the_colours_break_just_above_one():
    ratios = np.array([[0, 0.5, 1, np.nextafter(1, 2)], [50, 1e300, math.inf, math.nan]])
    address = HeatMap(ErrorMap("out", (2, 4), (1, 1), ratios)).picture()
    pixels = imread(io.BytesIO(base64.b64decode(address.partition(",")[2]))).reshape(8, 4)
    colours = list(SCALE)
    expected = [*(colours[at] for at in (0, 3, 3, 4, 5, -1)), NOT_FINITE]
    assert list(map(to_hex, pixels[:7])) == expected
    assert pixels[:, 3].tolist() == [1] * 7 + [0]


@pytest.mark.parametrize(
    ("made", "finding"),
    [
        (TILE, "64 of 8,192 cells, within out[1, 2, 64:128, 32:48]. The worst error is 30 times"),
        (errors((1000,), np.s_[-1], (1, 16)), "1 of 63 cells, within out[992:1000]."),
        (errors((3, 5, 4), np.s_[1, 0, 2], (2, 1)), "within out[0:2, :, 2]."),
        (errors((3, 5), np.s_[:, 1]), "3 of 15 elements, within out[:, 1]."),
        (errors((), ()), "1 of 1 element. The"),
    ],
)
def test_the_caption_names_a_slice_that_holds_every_bad_element(shown, made, finding):
    assert finding in shown(replace(FAILED, counterexample=replace(CASE, maps=[made]))).text


def test_the_axes_are_in_the_outputs_own_indices():
    drawn = HeatMap(TILE)
    assert drawn.row_ticks()[12:14] == [("75.000%", "1, 2, 0"), ("81.250%", "1, 2, 128")]
    assert drawn.column_ticks()[4] == ("50.781%", "32")
    assert list(drawn.dividers()) == [(f"{at / 8:.3%}", at == 4) for at in range(1, 8)]
    assert drawn.frame() == ["78.125%", "25.000%", "18.750%", "50.000%"]


@pytest.mark.parametrize("leading", [(2, 3, 131), (1, 1, 9), (70, 1), (2**20, 2**11), (5, 1, 33)])
def test_the_labels_of_rows_never_overlap(leading):
    size = -(-math.prod(leading) // 128)
    ratios = np.full((-(-math.prod(leading) // size), 1), 2.0)
    drawn = HeatMap(ErrorMap("out", (*leading, 1), (size, 1), ratios))
    places = [float(each.place[:-1]) / 100 * drawn.height for each in drawn.row_ticks()]
    assert len(places) > 4 and np.diff(places).min() > 20
