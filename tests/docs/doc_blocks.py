"""The code blocks of the README and the docs, and the kind of each."""

import re
from dataclasses import dataclass
from pathlib import Path

from markdown_it import MarkdownIt

ROOT = Path(__file__).parent.parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
_TESTED_BY = re.compile(r"<!-- tested by (\S+)::(\w+) -->")
_ON_A_GPU = "<!-- on a GPU -->"
_COMMAND = re.compile(r"(truestep|pip install|cc|\./\w+)( |$)")


@dataclass
class Block:
    page: Path
    line: int
    language: str
    text: str
    tested_by: tuple[str, str] | None = None  # a file and a test in it
    is_on_a_gpu: bool = False
    output: str | None = None  # of Python: the text block that comes directly after it

    def __str__(self):
        return f"{self.page.name}:{self.line}"

    @property
    def kind(self):
        """None if nothing checks it."""
        if self.tested_by:
            return "tested elsewhere"
        if self.language in ("python", "toml", "jsonl"):
            return self.language
        if self.language not in ("console", "sh", "text"):
            return None
        if re.match(r"truestep .*\[--", self.text):
            return "synopsis"
        lines = [line for line, _ in self.commands()]
        return "commands" if lines and all(map(_COMMAND.match, lines)) else None

    def commands(self):
        """Each command, with the lines of output that are shown below it."""
        text = self.text.replace("\\\n", " ")
        if self.language != "console":
            return [(line, []) for line in text.splitlines() if line.strip()]
        before, *parts = re.split(r"^\$ ", text, flags=re.M)
        return [] if before else [(first, rest) for first, *rest in map(str.splitlines, parts)]


def blocks_of(page):
    found, before = [], None
    for token in MarkdownIt().parse(page.read_text("utf-8")):
        if token.type in ("fence", "code_block"):
            if token.info == "text" and before and before.info == "python":
                found[-1].output = token.content
            else:
                above = before.content.strip() if before else ""
                marker = _TESTED_BY.match(above)
                block = (page, token.map[0] + 1, token.info, token.content)
                found.append(Block(*block, marker and marker.groups(), above == _ON_A_GPU))
        before = token
    return found
