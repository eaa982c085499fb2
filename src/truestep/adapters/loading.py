"""Finds a user's class or function from `module:name` or `file.py:name`."""

import importlib
import sys
from dataclasses import replace
from pathlib import Path
from types import ModuleType
from typing import Any

from truestep.adapters.origin import Origin
from truestep.adapters.watching import Phase, timed
from truestep.core.errors import UsageError, summarize, unknown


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
