"""The package as it is installed."""

import importlib
import os
import pkgutil
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent


def python(*arguments, **options):
    done = subprocess.run([sys.executable, *arguments], capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def test_importing_loads_no_heavy_library():
    exact_run = "truestep.grad(lambda x: x * x)(3)"
    loaded = python("-c", f"import sys, truestep; {exact_run}; print(*sys.modules)").split()
    assert not {
        "truestep.impl.cpu.compiler",
        "torch",
        "jax",
        "cupy",
        "matplotlib",
        "pyarrow",
    } & set(loaded)


@pytest.mark.parametrize("name", ["", ".spec", ".impl.ops", ".impl.optim"])
def test_no_submodule_hides_a_function(name):
    package = importlib.import_module(f"truestep{name}")
    submodules = {each.name for each in pkgutil.iter_modules(package.__path__)}
    assert not submodules & {each for each in package.__all__ if callable(getattr(package, each))}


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
    path = os.pathsep.join([str(site), sysconfig.get_path("purelib")])
    arguments = ("check", "--rule", "sgd", "--op", "relu", "--dtype", "float32", "--budget", "0")
    out = python(
        "-S", "-m", "truestep", *arguments, cwd=site, env={**os.environ, "PYTHONPATH": path}
    )
    assert "3 pass" in out
    assert not (site / ".hypothesis").exists()
