"""A reader who does what each block of one page says, in order, in a folder of their own."""

import gzip
import re
import shlex
import shutil
import subprocess
import tomllib
from pathlib import Path

import pytest
from doc_blocks import ROOT, blocks_of
from doc_commands import first_missing, shortened

import truestep

# A command with one of these finds a fault, unless it expects it.
FAULTY = (
    ":wrong",
    ":Wrong",
    "torch --rule sgd --dtype bfloat16",
    "judge the recorded results again",
)


class Reader:
    def __init__(self, cli, capsys, device=None):
        self.cli, self.capsys, self.device, self.names = cli, capsys, device, {}

    def read(self, page):
        """With a device it runs the blocks that are marked for a GPU, and otherwise the rest."""
        _make_files()
        for block in blocks_of(page):
            if block.kind and not block.tested_by and block.is_on_a_gpu == bool(self.device):
                try:
                    getattr(self, block.kind)(block)
                except Exception as error:
                    error.add_note(f"in the block at {block}")
                    raise
        return self.names

    def python(self, block):
        before = set(self.names)
        exec(compile("\n" * block.line + block.text, block.page, "exec"), self.names)
        printed = self.capsys.readouterr().out
        if block.output and "\n...\n" in block.output:
            assert not first_missing(block.output.splitlines(), printed, "python"), printed
        else:
            assert block.output in (None, printed), printed
        for name in sorted(set(self.names) - before):
            if name.startswith("test_"):
                self.names[name]()

    def toml(self, block):
        """A file that names itself in its first line is for the commands below; else a config."""
        named = re.match(r"# (\w+\.toml)\n", block.text)
        (path := Path(named[1] if named else "config.toml")).write_text(block.text, "utf-8")
        if named:
            assert re.search(rf"^(\$ )?truestep .* {path}", _below(block), re.M)
        else:
            truestep.TrainingConfig.load(path)

    def jsonl(self, block):
        """An exchange with the example program, or the start of the file of vectors."""
        lines = block.text.splitlines()
        if not block.text.startswith("> "):
            header = Path("cases.jsonl").read_text().partition("\n")[0]
            assert not first_missing(lines, header, "vectors"), header
            return
        requests = "\n".join(each.removeprefix("> ") for each in lines[::2])
        replies = subprocess.check_output(["./adamw"], input=requests, text=True)
        assert [f"< {each}" for each in replies.splitlines()] == lines[1::2]

    def synopsis(self, block):
        for name, text in re.findall(r"^truestep (\w+)(.*(?:\n .*)*)", block.text, re.M):
            usage = self.cli(f"{name} --help")[1]
            flags = [set(re.findall(r"--[a-z-]+", each)) for each in (text, usage)]
            assert flags[0] == flags[1] - {"--help"}

    def commands(self, block):
        for line, shown in block.commands():
            if line.startswith("truestep"):
                self._truestep(line, shown)
            elif line.startswith("pip"):
                assert not shown
                _check_install(line)
            else:
                if not shutil.which("cc"):
                    pytest.skip("there is no C compiler")
                printed = subprocess.check_output(line, shell=True, text=True)
                assert not first_missing(shown, printed, ""), printed

    def _truestep(self, line, shown):
        if self.device and self.device.name == "cuda-host":
            if " torch " in line:
                return  # torch has no stand-in; the same test runs this on a GPU
            line = re.sub(r"(?<= )(cupy|cuda)\b", "cuda-host", line)
        words = shortened(line, shown)
        status, printed, error = self.cli(shlex.join(words[1:]))
        is_faulty = any(each in line for each in FAULTY) and "--expected" not in line
        assert status == (is_faulty and words[1] == "check"), f"{line}\n{printed}{error}"
        missing = first_missing(shown, printed, words[1])
        assert not missing, f"{line}\ndoes not print\n{missing}\nbut\n{printed}"


def _below(block):
    return "\n".join(block.page.read_text("utf-8").splitlines()[block.line :])


def _check_install(line):
    """It names only our extras, and packages that one of them holds."""
    project = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["project"]
    extras = project["optional-dependencies"]
    packages = {re.match(r"[\w-]+", x)[0] for each in extras.values() for x in each}
    for word in shlex.split(line, comments=True)[2:]:
        name, _, wanted = word.rstrip("]").partition("[")
        if name == ".":
            assert set(filter(None, wanted.split(","))) <= set(extras)
        else:
            assert re.match(r"[\w-]+", name)[0] in packages


def _make_files():
    """Those that the commands name."""
    shutil.copytree(Path(__file__).with_name("files"), ".", dirs_exist_ok=True)
    shutil.copytree(ROOT / "examples", "examples")
    case = ROOT / "tests" / "auditing" / "case_version1.safetensors"
    shutil.copy(case, "truestep-case-step2.safetensors")
    digits = gzip.decompress((ROOT / "src/truestep/training/data/digits.csv.gz").read_bytes())
    Path("digits.csv").write_bytes(digits)
    Path("new.csv").write_bytes(b"\n".join(x.rpartition(b",")[0] for x in digits.split()[:3]))
    rows = (f"{at / 8},{at / 4 + 0.1},{at % 2}" for at in range(40))
    Path("data.csv").write_text("\n".join(["size,price,y", *rows]))
