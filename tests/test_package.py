"""The package as it is installed."""

import ast
import importlib
import os
import pickle
import pkgutil
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
import torch

import truestep

ROOT = Path(__file__).parent.parent
SUBMODULES = ["nn", "ops", "strategies", "spec", "impl", "training"]
ONLY_FOR_TRAINING = {"truestep.training", "matplotlib", "pyarrow", "jinja2"}


def python(*arguments, **options):
    done = subprocess.run([sys.executable, *arguments], capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def command(line):
    return f"try: sys.argv = {line.split()}; main()\nexcept SystemExit as end: assert not end.code"


STEPS = {
    "import": "import truestep",
    "dir": f"assert {{*truestep.__all__, *{SUBMODULES}}} <= set(dir(truestep))",
    "--help": "from truestep.cli.main import main\n" + command("truestep --help"),
    "grad": "assert truestep.grad(lambda x: x * x)(3) == 6",
    "check_op": "import numpy as np; x = np.float32([-1, 2])\n"
    "assert truestep.check_op('relu', [x], x.clip(0)).verdict == 'pass'",
    "check": command("truestep check numpy:negative --op neg --dtype f32 --budget 0 --in-process"),
    "submodules": f"for x in {SUBMODULES}: assert getattr(truestep, x).__name__[9:] == x\n"
    "assert truestep.training.data.load_data",
    "*": "from truestep import *\n"
    "assert all(globals()[x] is getattr(truestep, x) for x in truestep.__all__)",
}


@pytest.fixture(scope="module")
def loaded():
    """The modules that one fresh process holds after each of the steps."""
    lines = (f"{each}\nprint('loaded:', *sys.modules)" for each in STEPS.values())
    out = python("-c", "\n".join(["import sys", *lines]))
    found = (set(line.split()) for line in out.splitlines() if line.startswith("loaded:"))
    return dict(zip(STEPS, found, strict=True))


@pytest.mark.parametrize(
    ("step", "needed", "absent"),
    [
        ("import", "truestep", {"numpy", "typer", "truestep.spec", "truestep.graph"}),
        ("--help", "typer", {"numpy", "hypothesis", "truestep.suite", *ONLY_FOR_TRAINING}),
        ("grad", "truestep.graph", {"truestep.impl.cpu", "truestep.judge", *ONLY_FOR_TRAINING}),
        ("check_op", "truestep.judge", {"hypothesis", *ONLY_FOR_TRAINING}),
        ("check", "hypothesis", ONLY_FOR_TRAINING),
        ("*", "truestep.training", {"torch", "jax", "cupy", "matplotlib", "pyarrow", "jinja2"}),
    ],
    ids=lambda each: each if isinstance(each, str) else "",
)
def test_a_call_loads_only_what_it_needs(loaded, step, needed, absent):
    assert needed in loaded[step]
    assert not absent & loaded[step]


def test_an_unknown_name_is_an_attribute_error():
    assert not any(hasattr(truestep, each) for each in ("chekc", "a.b", "__main__"))


def test_a_name_that_is_first_used_under_flush_to_zero_is_imported_with_subnormals(monkeypatch):
    def import_module(name):
        halves.append(sys.float_info.min / 2)
        return real(name)

    halves, real, check_op = [], importlib.import_module, truestep.check_op
    monkeypatch.delattr(truestep, "check_op")
    monkeypatch.setattr(importlib, "import_module", import_module)
    if not torch.set_flush_denormal(True):
        pytest.skip("this processor cannot flush subnormals")
    try:
        assert truestep.check_op is check_op
        assert sys.float_info.min / 2 == 0
    finally:
        torch.set_flush_denormal(False)
    assert halves == [2.0**-1023]


def test_public_classes_and_functions_are_pickled_by_name():
    for each in (truestep.Report, truestep.UsageError, truestep.check_op, truestep.train):
        assert pickle.loads(pickle.dumps(each)) is each


def test_type_checkers_see_the_names_that_a_program_gets():
    nodes = ast.walk(ast.parse(Path(truestep.__file__).read_text()))
    imports = [each for each in nodes if isinstance(each, ast.ImportFrom)]
    seen = {x.asname: each.module for each in imports for x in each.names if x.asname == x.name}
    assert set(truestep.__all__) <= set(seen)
    for name, module in seen.items():
        found, defined = getattr(truestep, name), getattr(importlib.import_module(module), name)
        assert defined in (found, getattr(found, "__wrapped__", found))


@pytest.mark.parametrize("name", ["", ".spec", ".impl.ops", ".impl.optim"])
def test_no_submodule_hides_a_function(name):
    package = importlib.import_module(f"truestep{name}")
    submodules = {each.name for each in pkgutil.iter_modules(package.__path__)}
    assert not submodules & {each for each in package.__all__ if callable(getattr(package, each))}


def test_every_folder_and_data_file_is_listed_for_the_wheel():
    listed = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"]
    packages = set()
    for name, folder in listed["package-dir"].items():
        for file in (ROOT / folder).rglob("*"):
            package = ".".join([name, *file.parent.relative_to(ROOT / folder).parts])
            if file.suffix == ".py":
                packages.add(package)
            elif file.is_file() and "__pycache__" not in file.parts:
                assert any(map(file.match, listed["package-data"].get(package, ()))), file
    assert packages == set(listed["packages"])


@pytest.mark.full
def test_a_wheel_holds_every_module_and_runs_outside_the_checkout(tmp_path):
    source, site = tmp_path / "source", tmp_path / "site"
    for folder in ("src", "spec", "impl"):
        shutil.copytree(ROOT / folder, source / folder, ignore=shutil.ignore_patterns("*.egg-info"))
    for file in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / file, source)
    python("-m", "pip", "install", "--no-deps", "--target", site, source)
    modules = [each for name in ("src", "spec", "impl") for each in (ROOT / name).rglob("*.py")]
    assert len(list((site / "truestep").rglob("*.py"))) == len(modules)
    # -S leaves out the .pth files, and with them the editable install.
    path = os.pathsep.join([str(site), str(Path(pytest.__file__).parents[1])])
    arguments = ("check", "--rule", "sgd", "--op", "relu", "--dtype", "float32", "--budget", "0")
    out = python(
        "-S", "-m", "truestep", *arguments, cwd=site, env={**os.environ, "PYTHONPATH": path}
    )
    assert "3 pass" in out
    assert not (site / ".hypothesis").exists()
