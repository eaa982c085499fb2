"""Checkpoint files, and what must be the same for a run to go on from one."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from truestep.core.errors import UsageError
from truestep.core.files import PathLike
from truestep.core.recipes import Recipe
from truestep.graph.state import State
from truestep.training.config import TrainingConfig
from truestep.training.prepared import Prepared
from truestep.training.settings import flattened
from truestep.training.structure import (
    op_names,
    require_same_ops,
    require_same_structure,
    structure,
)

KIND, VERSION = "checkpoint", 2
# These change no step, so a resumed run may have others.
FREE = ("epochs", "checkpoint_dir", "checkpoint_interval", "log_interval", "memory_budget_mb")
OPS, _CLASSES = "the list of the model's ops", "the list of classes"
_LONGEST_SHOWN = 60


def write_checkpoint(path: Path, contents: Mapping[str, Any]) -> None:
    from truestep.impl import files

    files.save(path, contents, KIND, VERSION)


def require_storable(run: Mapping[str, Any]) -> None:
    """Fails now, and not at the first checkpoint, where the classes are bytes or dates."""
    from truestep.impl.files import encode

    encode(run)


def read_checkpoint(path: Path) -> Any:
    from truestep.impl import files

    return files.load(path, KIND, VERSION)


@contextmanager
def reading(path: PathLike, action: str) -> Iterator[None]:
    """Names the file in any refusal of its contents."""
    try:
        yield
    except UsageError as error:
        raise UsageError(f"cannot {action} {path}: {error}") from None
    except (AttributeError, LookupError, TypeError, ValueError):
        raise UsageError(f"cannot {action} {path}: it lacks a part that it must have") from None


def identity(prepared: Prepared, recipe: Recipe, state: State) -> dict[str, Any]:
    """What makes a run the one that it is."""
    problem, data = prepared.problem, prepared.problem.data
    roles = {**dict.fromkeys(state, ""), **dict.fromkeys(state.frozen, " frozen")}
    judging = problem.objective.judging(problem.output.shape[0])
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
            OPS: op_names(judging),
        },
        "structure": {
            "model": structure(problem.program),
            "loss": structure(judging, len(problem.program.nodes) + 1),
        },
    }


def require_same(saved: Mapping[str, Any], current: Mapping[str, Any]) -> None:
    was, now = _facts(saved), _facts(current)
    if "structure" not in saved:  # version 1 spelled classes in its own way; the checksum holds
        was[_CLASSES] = now[_CLASSES]
    for name in {**was, **now}:
        if name != OPS and was.get(name) != now.get(name):
            old, new = (_shown(each.get(name)) for each in (was, now))
            if max(len(old), len(new)) > _LONGEST_SHOWN:
                raise UsageError(f"{name} has changed")
            raise UsageError(f"{name} was {old}, but is now {new}")
    require_same_ops(was[OPS], now[OPS])
    for part, described in saved.get("structure", {}).items():
        require_same_structure(described, current["structure"][part])


def _facts(run: Mapping[str, Any]) -> dict[str, Any]:
    # Read again, so that a field that is newer than the file has its default.
    settings = TrainingConfig.from_dict(run["config"]).as_dict()
    fixed = flattened({name: value for name, value in settings.items() if name not in FREE})
    return {**fixed, "the dtype": run["dtype"], **run["data"], **run["model"]}


def _shown(value: Any) -> str:
    return "none" if value is None else str(value)
