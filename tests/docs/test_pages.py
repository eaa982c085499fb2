"""Every code block of the README and the docs is run or checked, and every link leads somewhere."""

import dataclasses
import functools
import re
import sys

import hypothesis
import numpy as np
import pytest
from doc_blocks import PAGES, ROOT, blocks_of
from doc_commands import first_missing
from doc_reader import Reader

import truestep
from truestep.impl import optim
from truestep.judge import results

DOCS = ROOT / "docs"


def unchecked(page):
    def is_checked(block):
        if not block.tested_by:
            return block.kind
        file, test = block.tested_by
        source = (ROOT / file).read_text("utf-8")
        return f"\ndef {test}(" in source and page.name in source

    return [str(each) for each in blocks_of(page) if not is_checked(each)]


def test_no_block_goes_unchecked():
    found = [each for page in PAGES for each in unchecked(page)]
    assert not found, "write it as a kind in doc_blocks.py, or under <!-- tested by FILE::TEST -->"


@pytest.mark.parametrize(
    "text",
    [
        "```rust\nfn main() {}\n```",
        "~~~\nx = 1\n~~~",
        "Words.\n\n    x = 1",
        "- An item.\n  ```sh\n  make benchmark\n  ```",
        "```python\nprint(1)\n```\n\nWords.\n\n```text\n1\n```",
        "```console\noutput of no command\n```",
        "```sh\ntruestep check\npython other.py\n```",
        "<!-- tested by tests/docs/test_pages.py::test_that_is_gone -->\n```text\n1\n```",
    ],
)
def test_a_block_that_nothing_checks_is_noticed(tmp_path, text):
    (page := tmp_path / "new.md").write_text(text)
    assert len(unchecked(page)) == 1


def test_stale_output_is_noticed():
    printed = "sgd float32 pass 1,000\n  got 1.0\nend"
    assert not first_missing(["sgd  float32  pass  1,000", "...", "end"], printed, "check")
    for stale in ("sgd float32 pass 100", "sgd float16 pass 1,000", "got 1.1"):
        assert first_missing(["...", stale], printed, "check") == stale
    assert first_missing(["got 1.0"], printed, "check")


@pytest.fixture
def few_examples(monkeypatch):
    """Checks run their fixed cases only, and the property tests that the docs show run 20."""
    monkeypatch.setattr(truestep, "check", functools.partial(truestep.check, budget=0))
    before = hypothesis.settings.get_current_profile_name()
    hypothesis.settings.register_profile("docs", max_examples=20, derandomize=True, database=None)
    hypothesis.settings.load_profile("docs")
    yield
    hypothesis.settings.load_profile(before)


@pytest.mark.parametrize("page", list(filter(blocks_of, PAGES)), ids=lambda x: x.name)
def test_a_page_does_what_it_says(page, cli, capsys, few_examples):
    Reader(cli, capsys).read(page)


def test_the_training_library_runs_on_a_gpu(device, cli, monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "cupy", device.xp)
    assert Reader(cli, capsys, device).read(DOCS / "training.md")["w"].get().any()


def test_torchs_faults_on_a_gpu_show_without_truestep(gpu, cli, capsys):
    names = Reader(cli, capsys, gpu).read(DOCS / "findings.md")
    assert "torch" in names and "truestep" not in names


def test_only_the_pages_that_those_tests_read_have_blocks_for_a_gpu():
    marked = {page.name for page in PAGES for each in blocks_of(page) if each.is_on_a_gpu}
    assert marked == {"training.md", "findings.md"}


def test_the_saved_state_has_the_keys_that_are_shown():
    (block,) = (x for x in blocks_of(DOCS / "training.md") if x.tested_by)
    shown = eval(block.text.replace(", ...}", "}"), {"array": None})
    saved = optim.AdamW([np.ones(1), np.ones(1)]).state_dict()
    assert set(shown) == set(saved)
    assert set(shown["state"][0]) == set(saved["state"][0])
    assert shown["param_groups"][0].items() <= saved["param_groups"][0].items()
    assert all(shown[key] == saved[key] for key in ("version", "rule", "rounding", "seed"))


def test_the_page_on_the_report_names_every_field():
    named = set(re.findall(r'[`"](\w+)[`"]', (DOCS / "formats.md").read_text("utf-8")))
    for each in (results.Report, results.Result, results.Counterexample, results.Expectations):
        assert {field.name for field in dataclasses.fields(each)} <= named


@pytest.mark.parametrize("page", [*PAGES, ROOT / "CHANGELOG.md"], ids=lambda x: x.name)
def test_links_lead_somewhere(page):
    prose = re.sub(r"(`+).*?\1", "", page.read_text("utf-8"), flags=re.S)
    for path, anchor in re.findall(r"\]\(([\w./-]*)(?:#([\w-]+))?\)", prose):
        text = (page.parent / path if path else page).read_text("utf-8")
        headings = re.findall(r"^#+ (.*)", re.sub("```.*?```", "", text, flags=re.S), re.M)
        anchors = [re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings]
        assert not anchor or anchors.count(anchor) == 1, f"{path}#{anchor}"
