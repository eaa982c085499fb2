"""Reruns rows of the table in docs/findings.md: python benchmarks/survey.py [LIBRARY]...

The table is the list of targets. This rewrites each row's version and verdicts, and ends with
status 1 if a row fails and links to no reason, or the reverse. With no library named, it runs the
rows whose target is `module:name`.
"""

import argparse
import io
import json
import re
import shlex
import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import chdir, redirect_stdout, suppress
from dataclasses import dataclass, replace
from importlib.metadata import version
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any
from unittest import mock

from truestep.cli.main import main as truestep

ROOT = Path(__file__).parent.parent
PAGE = ROOT / "docs" / "findings.md"
FORMATS = ("float64", "float32", "float16", "bfloat16")

# A row with prose for its target or its arguments is no command, and does not match.
_COMMAND = re.compile(r"\| ([\w-]+) \| (\S*) \| `([^`]+)` \| `([^`]+)` \| (.*) \|")

Result = Mapping[str, Any]


@dataclass(frozen=True)
class Row:
    library: str
    version: str
    target: str
    arguments: str
    verdicts: Mapping[str, str]
    why: str

    def __str__(self) -> str:
        command = f"`{self.target}`", f"`{self.arguments}`"
        cells = self.library, self.version, *command, *self.verdicts.values(), self.why
        return f"| {' | '.join(cells)} |"

    @property
    def is_in_a_module(self) -> bool:
        return ":" in self.target and ".py:" not in self.target

    @property
    def is_explained(self) -> bool:
        """Whether it has a link just if it fails."""
        return any("fail" in each for each in self.verdicts.values()) == ("](" in self.why)


def rows() -> Iterator[Row]:
    for found in filter(None, map(_COMMAND.fullmatch, PAGE.read_text("utf-8").splitlines())):
        *verdicts, why = found[5].split(" | ")
        cells = dict(zip(FORMATS, verdicts, strict=True))
        yield Row(found[1], found[2], found[3], found[4], cells, why)


def verdicts(row: Row, *flags: str) -> dict[str, str]:
    """Runs its command in this process, which spares importing each library again."""
    with TemporaryDirectory() as folder:
        report = Path(folder, "report.json")
        words = ["truestep", "check", row.target, *shlex.split(row.arguments), *flags]
        with (
            mock.patch("sys.argv", [*words, "--in-process", "--json", str(report)]),
            redirect_stdout(io.StringIO()),
            suppress(SystemExit),
        ):
            truestep()
        if not report.exists():
            raise SystemExit(f"{shlex.join(words)} gave no report")
        results = json.loads(report.read_bytes())["results"]
    grouped = {name: [each for each in results if each["dtype"] == name] for name in FORMATS}
    return {name: _cell(each) for name, each in grouped.items() if each}


def _cell(results: Sequence[Result]) -> str:
    """The one verdict of all, or else the paths that do not pass."""
    seen = sorted({each["verdict"] for each in results})
    if len(seen) == 1:
        return str(seen[0])
    return "; ".join(f"{x}: {', '.join(_paths(results, x))}" for x in seen if x != "pass")


def _paths(results: Sequence[Result], verdict: str) -> list[str]:
    """A path is named with its subject only if the subjects differ on it."""
    mixed = {each["variant"] for each in results if each["verdict"] != verdict}
    names = (
        f"{each['subject']} {each['variant']}" if each["variant"] in mixed else each["variant"]
        for each in results
        if each["verdict"] == verdict
    )
    return list(dict.fromkeys(each.strip() for each in names))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("libraries", nargs="*", metavar="LIBRARY")
    named = parser.parse_args().libraries
    if unknown := set(named) - {each.library for each in rows()}:
        parser.error(f"the table has no command for {', '.join(sorted(unknown))}")
    status = 0
    for old in [x for x in rows() if (x.library in named if named else x.is_in_a_module)]:
        start, installed = time.process_time(), version(old.library).partition("+")[0]
        new = replace(old, version=installed, verdicts=dict.fromkeys(FORMATS, "–") | verdicts(old))
        PAGE.write_text(PAGE.read_text("utf-8").replace(str(old), str(new)), "utf-8")
        print(f"{time.process_time() - start:4.0f} s {new}", flush=True)
        if not new.is_explained:
            print("its last cell must have a link if the row fails, and only then", file=sys.stderr)
            status = 1
    return status


if __name__ == "__main__":
    with chdir(ROOT):  # the rows name examples/lion.py
        sys.exit(main())
