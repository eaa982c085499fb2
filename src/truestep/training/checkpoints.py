"""Checkpoint files, and the check that a run or a model is the one that a file was saved from."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from fractions import Fraction
from itertools import zip_longest
from pathlib import Path
from typing import Any

import numpy as np

from truestep.core.errors import UsageError
from truestep.core.files import PathLike
from truestep.core.recipes import Recipe
from truestep.core.signatures import REQUIRED, Attribute
from truestep.graph.nodes import Node, TracedProgram, node_location
from truestep.graph.state import State
from truestep.training.arrays import doubles
from truestep.training.config import TrainingConfig
from truestep.training.problem import PreparedData
from truestep.training.settings import flattened

KIND, VERSION = "checkpoint", 2
# These change no step, so a resumed run may have others.
_MAY_CHANGE = (
    "epochs",
    "checkpoint_dir",
    "checkpoint_interval",
    "log_interval",
    "memory_budget_mb",
)
OP_LIST, _CLASSES = "the list of the model's ops", "the list of classes"
_LONGEST_SHOWN = 60

# A table of sines differs in its last bits from one machine to the next.
_TABLE_TOLERANCE = 1e-6

Structure = Mapping[str, Any]


def write_checkpoint(path: Path, contents: Mapping[str, Any]) -> None:
    from truestep.impl import files

    files.save(path, contents, KIND, VERSION)


def require_storable(run: Mapping[str, Any]) -> None:
    """Refuses classes that a file cannot hold, such as dates, before any step is taken."""
    from truestep.impl.files import encode

    encode(run)


def read_checkpoint(path: Path) -> Any:
    from truestep.impl import files

    return files.load(path, KIND, VERSION)


@contextmanager
def naming_file(path: PathLike, action: str) -> Iterator[None]:
    """Names the file in any refusal of its contents."""
    try:
        yield
    except UsageError as error:
        raise UsageError(f"cannot {action} {path}: {error}") from None
    except (AttributeError, LookupError, TypeError, ValueError):
        raise UsageError(f"cannot {action} {path}: it lacks a part that it must have") from None


def run_identity(prepared: PreparedData, recipe: Recipe, state: State) -> dict[str, Any]:
    """The config, data and model of a run, which a resumed run must have too."""
    problem, data = prepared.problem, prepared.problem.data
    roles = {**dict.fromkeys(state, ""), **dict.fromkeys(state.frozen, " frozen")}
    with_loss = problem.objective.evaluation_program(problem.output.shape[0])
    return {
        "config": problem.config.as_dict(),
        "dtype": str(recipe),
        "data": {
            "the label": data.label_name,
            "the task": data.task,
            "the number of rows": len(data),
            "the list of features": data.feature_names,
            _CLASSES: data.classes,
            **{f"the checksum of the {what}": x for what, x in prepared.digests.items()},
            "standardize": problem.scales_inputs or problem.scales_targets,
        },
        "model": {
            **{f"the model's entry {x!r}": f"{state[x].shape}{role}" for x, role in roles.items()},
            OP_LIST: op_names(with_loss),
        },
        "structure": {
            "model": structure(problem.program),
            "loss": structure(with_loss, len(problem.program.nodes) + 1),
        },
    }


def require_same(saved: Mapping[str, Any], current: Mapping[str, Any]) -> None:
    was, now = _fixed_settings(saved), _fixed_settings(current)
    if "structure" not in saved:  # version 1 spelled classes in its own way; the checksum holds
        was[_CLASSES] = now[_CLASSES]
    for name in {**was, **now}:
        if name != OP_LIST and was.get(name) != now.get(name):
            old, new = (_shown(each.get(name)) for each in (was, now))
            if max(len(old), len(new)) > _LONGEST_SHOWN:
                raise UsageError(f"{name} has changed")
            raise UsageError(f"{name} was {old}, but is now {new}")
    require_same_ops(was[OP_LIST], now[OP_LIST])
    for part, described in saved.get("structure", {}).items():
        require_same_structure(described, current["structure"][part])


def _fixed_settings(run: Mapping[str, Any]) -> dict[str, Any]:
    # Read again, so that a field that is newer than the file has its default.
    settings = TrainingConfig.from_dict(run["config"]).as_dict()
    fixed = flattened({name: value for name, value in settings.items() if name not in _MAY_CHANGE})
    return {**fixed, "the dtype": run["dtype"], **run["data"], **run["model"]}


def _shown(value: Any) -> str:
    return "none" if value is None else str(value)


def structure(program: TracedProgram, start: int = 0) -> Structure:
    """What the nodes from `start` on compute, as data that a file can hold."""
    nodes = {at: _described(node) for at, node in enumerate(program.nodes) if at >= start}
    return {"nodes": nodes, "outputs": list(program.outputs)}


def op_names(program: TracedProgram) -> list[str]:
    return [node.name for node in program.nodes if node.op]


def require_same_ops(saved: Sequence[str], current: Sequence[str]) -> None:
    for at, (was, now) in enumerate(zip_longest(saved, current, fillvalue="absent")):
        if was != now:
            raise UsageError(
                f"the list of the model's ops has changed: op {at + 1} was {was}, but is now {now}"
            )


def require_same_structure(saved: Structure, current: Structure) -> None:
    absent = {"name": "absent", "scope": ""}
    for at in {**saved["nodes"], **current["nodes"]}:
        was, now = (each["nodes"].get(at, absent) for each in (saved, current))
        place = node_location(at, now["name"], now["scope"])
        if was["name"] != now["name"]:
            raise UsageError(f"{place} was {was['name']}")
        for name in {**was["attributes"], **now["attributes"]}:
            old, new = (each["attributes"].get(name, "the default") for each in (was, now))
            if old != new:
                raise UsageError(f"{name} of {place} was {old}, but is now {new}")
        if was["inputs"] != now["inputs"]:
            raise UsageError(f"{place} has other inputs than it had")
        if was["table"] is not None and not _is_close(was["table"], now["table"]):
            raise UsageError(f"{place} has other values than it had")
    if saved["outputs"] != current["outputs"]:
        raise UsageError("the model returns another of its values than it did")


def _described(node: Node) -> dict[str, Any]:
    """Defaults and absent inputs are left out, so that an op can gain one and still match."""
    declared = node.op.attributes if node.op else {}
    attributes = {
        name: value
        for name, value in node.attributes.items()
        if name not in declared or not _is_default(declared[name], value)
    }
    table = None
    if node.name == "state":
        attributes["the entry"] = node.label
    elif node.name == "constant":
        values = doubles(node.data) if node.type.kind == "real" else node.data
        attributes["the shape"] = values.shape
        if values.ndim:
            table = values
        else:
            attributes["the value"] = values.item()
    return {
        "name": node.name,
        "scope": node.scope,
        "inputs": {at: each for at, each in enumerate(node.inputs) if each is not None},
        "attributes": {name: _text(value) for name, value in attributes.items()},
        "table": table,
    }


def _is_default(attribute: Attribute, value: Any) -> bool:
    default = attribute.default
    return default is not REQUIRED and bool(value == attribute.read(attribute.name, default))


def _text(value: Any) -> str:
    """A value as text in which 0.1 and 1/10 are the same."""
    is_double = isinstance(value, Fraction) and 1e-300 < abs(value) < 1e300
    return str(float(value) if is_double else value)


def _is_close(saved: Any, current: Any) -> bool:
    if saved.dtype.kind != "f":
        return bool(np.array_equal(saved, current))
    sizes = np.abs(saved[np.isfinite(saved)])
    floor = _TABLE_TOLERANCE * min(1, np.median(sizes)) if sizes.size else 0
    return bool(np.allclose(current, saved, _TABLE_TOLERANCE, floor, equal_nan=True))
