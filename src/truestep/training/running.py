"""`train`: from a model and its data to a result and its files.

A run has its folders to itself, and never overwrites the files of another run.
"""

import os
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from truestep.core import attributes as read
from truestep.core.errors import UsageError
from truestep.core.files import PathLike, read_path, require_writable, try_lock
from truestep.core.recipes import Recipe
from truestep.graph.state import State
from truestep.training import checkpoints
from truestep.training.arrays import read_state, restored
from truestep.training.batches import BatchLoader
from truestep.training.config import TrainingConfig, read_config
from truestep.training.data import Dataset
from truestep.training.models import StopReason, TrainedModel, TrainingResult, read_model_file
from truestep.training.objective import Loss, Model
from truestep.training.problem import PreparedData, Problem, read_function, unused_settings

CHECKPOINT, MODEL, METRICS = "checkpoint.safetensors", "model.safetensors", "metrics.json"


class OutputFiles(NamedTuple):
    """The paths that a run writes to. None is a file that it does not write."""

    checkpoint: Path | None
    model: Path | None
    metrics: Path | None

    @classmethod
    def of(cls, out: PathLike | None, checkpoint_dir: str | None) -> "OutputFiles":
        folder = None if out is None else _folder(out)
        kept = _folder(checkpoint_dir) if checkpoint_dir else folder
        return cls(
            kept and kept / CHECKPOINT, folder and folder / MODEL, folder and folder / METRICS
        )


def _folder(path: PathLike) -> Path:
    return Path(os.path.expanduser(read_path(path)))  # Path's own raises on an unknown ~name


@contextmanager
def _locked_folders(files: OutputFiles, resume: bool) -> Iterator[None]:
    if resume and files.checkpoint is None:
        raise UsageError("there is nothing to resume from; give out, or set checkpoint_dir")
    paths = [each for each in files if each]
    with ExitStack() as stack:
        for folder in dict.fromkeys(os.path.realpath(each.parent) for each in paths):
            _make_and_lock(stack, Path(folder))
        goes_on = resume and files.checkpoint is not None and files.checkpoint.exists()
        for path in paths:
            if not goes_on and os.path.lexists(path):
                can_resume = files.checkpoint is not None and files.checkpoint.exists()
                remedy = "resume that run, or choose" if can_resume else "choose"
                raise UsageError(f"{path} is there already; {remedy} another folder")
            require_writable(path)
        yield


def _make_and_lock(stack: ExitStack, folder: Path) -> None:
    """A folder that this makes is removed again if nothing is written there."""
    try:
        for each in reversed([folder, *folder.parents]):
            if not each.exists():
                each.mkdir(exist_ok=True)
                stack.callback(_remove_if_empty, each)
        if sys.platform != "win32":
            descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
            stack.callback(os.close, descriptor)
            if not try_lock(descriptor):
                raise UsageError(f"another run is writing to {folder}")
    except OSError as error:
        raise UsageError(f"cannot use the folder {folder}: {error.strerror}") from None


def _remove_if_empty(folder: Path) -> None:
    with suppress(OSError):
        folder.rmdir()


if TYPE_CHECKING:
    from truestep.training.loop import TrainingLoop


def train(
    model: Model,
    inputs: Any,
    targets: Any = None,
    config: TrainingConfig | Mapping[str, Any] | PathLike | None = None,
    *,
    dtype: object = "float32",
    device: str = "cpu",
    loss: Loss | None = None,
    task: str | None = None,
    standardize: bool = True,
    state: State | None = None,
    out: PathLike | None = None,
    resume: bool = False,
    progress: Callable[[int, int, str], None] | None = None,
) -> TrainingResult:
    """Trains a module, or any function of one traced batch, on arrays or on a `Dataset`.

    config       a `TrainingConfig`, a dict of settings, a preset's name or a file's path
    dtype        any format or recipe
    loss         a function of (prediction, target) that gives the batch's mean loss
    task         "classification" or "regression", where the targets leave it in doubt
    state        the weights to start from, some of which may be frozen
    out          the folder for the model, the metrics and, by default, the checkpoint
    resume       whether to go on from that checkpoint, if there is one
    progress     called after each step with the steps taken, their total and a line of news
    """
    from truestep.impl.devices import get_device  # these load LLVM
    from truestep.training.loop import TrainingLoop

    read_function("progress", progress)
    settings, device = read_config(config), get_device(device).name
    recipe, files = settings.recipe(dtype), OutputFiles.of(out, settings.checkpoint_dir)
    with _locked_folders(files, read.flag("resume", resume)), get_device(device).current():
        path = files.checkpoint
        saved = checkpoints.read_checkpoint(path) if resume and path and path.exists() else None
        if path and saved is not None and settings.seed is None:
            with checkpoints.naming_file(path, "resume"):
                settings = settings.with_seed(saved["run"]["config"]["seed"])
        scales = read.flag("standardize", standardize)
        problem = Problem(
            model, inputs, targets, settings, loss=loss, task=task, standardize=scales
        )
        memory_mb = problem.check_memory(recipe, device)
        start = _start(problem, recipe, device, read_state(state))
        prepared = PreparedData(problem, recipe.compute)
        prepared.require_in_range(recipe.compute)
        loader = BatchLoader(prepared, recipe.compute, device)
        loop = TrainingLoop(loader, start, recipe, path)
        del start  # the learner has a copy
        if path and saved is not None:
            with checkpoints.naming_file(path, "resume"):
                loop.resume(saved)
            _require_own(files, loop)
        elif resume:
            loop.notes.append(f"there is no {path} yet, so the run began at its first step")
        del saved
        result = _result(loop, loader, loop.run(progress), memory_mb)
        if files.model and files.metrics:
            result.model.save(files.model)
            result.write_json(files.metrics)
        return result


def _start(problem: Problem, recipe: Recipe, device: str, given: State | None) -> State:
    state = problem.init(recipe, device)
    if given is None:
        return state
    moved = given.to(recipe.storage, device="cpu")
    with checkpoints.naming_file("the state that was given", "start from"):
        state = restored(state, moved)
    state = state.unfreeze(*given.trainable) if given.trainable else state
    return state.freeze(*given.frozen) if given.frozen else state


def _require_own(files: OutputFiles, loop: "TrainingLoop") -> None:
    """A resumed run replaces its own model and metrics, and no others. The model goes first."""
    if files.model and files.model.exists():
        saved = read_model_file(files.model)
        with checkpoints.naming_file(files.model, "replace"):
            checkpoints.require_same(saved["run"], loop.identity)
    elif files.metrics and files.metrics.exists():
        raise UsageError(f"{files.metrics} is there without its model; move it away")


def _result(
    loop: "TrainingLoop", loader: BatchLoader, reason: StopReason, memory_mb: int
) -> TrainingResult:
    problem, prepared, data = loader.problem, loader.prepared, loader.problem.data
    state, metrics = loop.chosen()
    is_table = isinstance(data, Dataset)
    model = TrainedModel(
        problem.model,
        state,
        loop.learner.recipe,
        data.task,
        data.classes,
        data.feature_names,
        data.label_name,
        prepared.input_scaling,
        prepared.target_scaling,
        problem.input,
        None if problem.has_own_loss else () if is_table else prepared.targets.shape[1:],
        problem.config.batch_size,
        loop.identity,
        data._styles if isinstance(data, Dataset) else None,
    )
    return TrainingResult(
        model,
        metrics,
        reason,
        loop.history,
        loop.log,
        loop.skipped_steps,
        problem.config,
        len(problem.train_rows),
        len(problem.val_rows),
        memory_mb,
        (*loop.notes, *unused_settings(problem)),
    )
