"""Finds what a user names: a class, a function or a rule as `file.py:name`, or a library."""

import importlib
import json
import os
import sys
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from types import ModuleType
from typing import Any

from truestep.adapters.watching import Phase, timed
from truestep.core.errors import UsageError, summarize, unknown
from truestep.core.op_table import get_op
from truestep.core.signatures import OpSignature
from truestep.spec.optim import RULES, get_rule
from truestep.spec.optim.rule import Rule
from truestep.spec.optim.schedules import SCHEDULES

# What `--rule` can name beside the rules. Each has rows of its own in the suite.
OTHER_SUBJECTS = ("lbfgs", *SCHEDULES, "clip_grad_norm", "accumulation", "loss_scaling")
RULE_NAMES = (*RULES, *OTHER_SUBJECTS)
_KERAS_BACKENDS = ("tensorflow", "jax", "torch")  # Keras's own default comes first


@dataclass(frozen=True)
class Origin:
    """A callable, and the source text by which a reproduction reaches it."""

    value: Callable[..., Any]
    name: str
    imports: tuple[str, ...]
    file: str | None = None  # if it was loaded from one

    @property
    def unwrapped(self) -> Any:
        return self.value.func if isinstance(self.value, partial) else self.value

    @property
    def is_class(self) -> bool:
        return isinstance(self.unwrapped, type)


def load(text: str) -> Origin:
    value, (location, _, name) = load_value(text, "target"), text.rpartition(":")
    if _is_file(location):
        return from_file(value, name, location)
    return _origin(value, name, (f"from {location} import {name.partition('.')[0]}",))


def _is_file(location: str) -> bool:
    return location.endswith(".py") or "/" in location or "\\" in location


def load_value(text: str, what: str) -> Any:
    location, _, name = text.rpartition(":")
    if not location or not name:
        raise UsageError(f"the {what} {text!r} must be written as file.py:name or module:name")
    if (is_file := _is_file(location)) and not Path(location).is_file():
        raise UsageError(f"the {what} file {location} does not exist")
    try:
        with timed(Phase.IMPORT):
            value: Any = _run_file(Path(location)) if is_file else _import(location)
    except (Exception, SystemExit) as error:
        raise UsageError(f"{location} failed to import: {summarize(error)}") from error
    for part in name.split("."):
        if not hasattr(value, part):
            public = [each for each in dir(value) if not each.startswith("_")]
            raise unknown(f"{location} name", part, public)
        value = getattr(value, part)
    return value


def from_file(value: Any, name: str, file: str) -> Origin:
    top = name.partition(".")[0]
    imports = ("import runpy", f"{top} = runpy.run_path({file!r})[{top!r}]")
    return replace(_origin(value, name, imports), file=file)


def origin_of(value: Any) -> Origin:
    """For an object that the caller handed over."""
    name, module = getattr(value, "__qualname__", ""), getattr(value, "__module__", None)
    if module not in (None, "__main__") and name.isidentifier():
        return _origin(value, name, (f"from {module} import {name}",))
    short = getattr(value, "__name__", "")
    short = short if short.isidentifier() else "module" if hasattr(value, "forward") else "target"
    return _origin(value, short, (f"# with {short} defined as it was checked",))


def _origin(value: Any, name: str, imports: tuple[str, ...]) -> Origin:
    if hasattr(value, "param_groups") and not isinstance(value, type):
        raise UsageError(f"the target is an optimizer; pass its class, {type(value).__name__}")
    if not callable(value):
        raise UsageError(f"the target must be a class or a function, not {type(value).__name__}")
    return Origin(value, name, imports)


def _import(module: str) -> ModuleType:
    # An installed command does not have the working directory on its path, as `python -m` does.
    _make_importable(Path.cwd())
    return importlib.import_module(module)


def _run_file(path: Path) -> ModuleType:
    _make_importable(path.resolve().parent)  # for the file's own neighbours
    name = f"_truestep_target_{path.stem}"
    module = ModuleType(name)
    module.__file__ = str(path)
    sys.modules[name] = module  # dataclasses and pickle look a class's module up by name
    exec(compile(path.read_bytes(), path, "exec"), vars(module))
    return module


def _make_importable(folder: Path) -> None:
    if str(folder) not in sys.path:
        sys.path.append(str(folder))


def require_installed(module: str, user: str) -> Any:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise UsageError(f"{user} needs {module} installed ({summarize(error)})") from None


def is_subclass(value: Any, module: str, name: str) -> bool:
    """If the module was never imported, nothing can derive from its class."""
    base = getattr(sys.modules.get(module), name, None)
    return base is not None and isinstance(value, type) and issubclass(value, base)


def import_keras() -> Any:
    """Keras, on the backend that the user chose, or else on one that is installed."""
    is_chosen = "keras" in sys.modules or os.environ.get("KERAS_BACKEND")
    if not is_chosen:
        os.environ["KERAS_BACKEND"] = _installed_backend()
    try:
        return require_installed("keras", "the keras target")
    except UsageError:
        raise
    except ValueError as error:  # what Keras raises for a backend that it does not know
        raise UsageError(f"Keras failed to import: {summarize(error)}") from None
    finally:
        if not is_chosen:
            del os.environ["KERAS_BACKEND"]


def _installed_backend() -> str:
    names = list(_KERAS_BACKENDS)
    with suppress(KeyError, OSError, RuntimeError, TypeError, ValueError):
        home = Path(os.environ.get("KERAS_HOME") or Path.home() / ".keras")
        names.insert(0, str(json.loads((home / "keras.json").read_bytes())["backend"]))
    for name in names:
        if name.isidentifier() and find_spec(name):
            return name
    raise UsageError(f"the keras target needs a backend installed: {', '.join(_KERAS_BACKENDS)}")


def find_op(name: Any) -> OpSignature | Callable[..., Any]:
    """A function that is no op is a reference."""
    if isinstance(name, str) and (":" in name or name.endswith(".py")):
        if not callable(found := load_value(name, "op")):
            raise UsageError(f"{name} must be a function, not {type(found).__name__}")
        name = found
    if isinstance(name, type):
        raise UsageError(
            f"a reference is a function or a module's instance, not the class {name.__name__}"
        )
    return name if callable(name) else get_op(name)


def find_rule(name: Any) -> Rule:
    if callable(name):
        raise UsageError("a rule of your own must be decorated with define_rule")
    if isinstance(name, str) and (":" in name or name.endswith(".py")):
        dialect = name.rpartition(":")[2].partition("@")[2] if ":" in name else ""
        if not isinstance(found := load_value(name.removesuffix(f"@{dialect}"), "rule"), Rule):
            raise UsageError(f"{name} is no rule; decorate its equations with define_rule")
        return found.in_dialect(dialect) if dialect else found
    if isinstance(name, str) and (plain := name.partition("@")[0]) not in RULES:
        if plain in OTHER_SUBJECTS:
            raise UsageError(f"{plain} is no elementwise rule, and only those are taken here")
        raise unknown("rule", plain, RULE_NAMES)
    return get_rule(name)
