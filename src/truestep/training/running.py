"""`train`: from a model and its data to a result and its files."""

from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

from truestep.core import attributes as read
from truestep.core.errors import UsageError
from truestep.core.files import PathLike
from truestep.core.recipes import Recipe
from truestep.graph.state import State
from truestep.training import checkpoints
from truestep.training.callables import read_function
from truestep.training.config import TrainingConfig, read_config
from truestep.training.data import Dataset
from truestep.training.feed import Feed
from truestep.training.folders import Files, claimed
from truestep.training.idle_settings import idle_settings
from truestep.training.models import TrainedModel, read_model_file
from truestep.training.objective import Loss, Model
from truestep.training.prepared import Prepared
from truestep.training.problem import Problem
from truestep.training.results import StopReason, TrainingResult
from truestep.training.states import read_state, restored

if TYPE_CHECKING:
    from truestep.training.loop import Loop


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
    from truestep.impl.devices import get_device  # these load numba
    from truestep.training.loop import Loop

    read_function("progress", progress)
    settings, device = read_config(config), get_device(device).name
    recipe, files = settings.recipe(dtype), Files.of(out, settings.checkpoint_dir)
    with claimed(files, read.flag("resume", resume)), get_device(device).current():
        path = files.checkpoint
        saved = checkpoints.read_checkpoint(path) if resume and path and path.exists() else None
        if path and saved is not None and settings.seed is None:
            with checkpoints.reading(path, "resume"):
                settings = settings.with_seed(saved["run"]["config"]["seed"])
        scales = read.flag("standardize", standardize)
        problem = Problem(
            model, inputs, targets, settings, loss=loss, task=task, standardize=scales
        )
        memory_mb = problem.check_memory(recipe, device)
        start = _start(problem, recipe, device, read_state(state))
        prepared = Prepared(problem, recipe.compute)
        prepared.require_in_range(recipe.compute)
        feed = Feed(prepared, recipe.compute, device)
        loop = Loop(feed, start, recipe, path)
        del start  # the learner has a copy
        if path and saved is not None:
            with checkpoints.reading(path, "resume"):
                loop.resume(saved)
            _require_own(files, loop)
        elif resume:
            loop.notes.append(f"there is no {path} yet, so the run began at its first step")
        del saved
        result = _result(loop, feed, loop.run(progress), memory_mb)
        if files.model and files.metrics:
            result.model.save(files.model)
            result.write_json(files.metrics)
        return result


def _start(problem: Problem, recipe: Recipe, device: str, given: State | None) -> State:
    state = problem.init(recipe, device)
    if given is None:
        return state
    moved = given.to(recipe.storage, device="cpu")
    with checkpoints.reading("the state that was given", "start from"):
        state = restored(state, moved)
    state = state.unfreeze(*given.trainable) if given.trainable else state
    return state.freeze(*given.frozen) if given.frozen else state


def _require_own(files: Files, loop: "Loop") -> None:
    """A resumed run replaces its own model and metrics, and no others. The model goes first."""
    if files.model and files.model.exists():
        saved = read_model_file(files.model)
        with checkpoints.reading(files.model, "replace"):
            checkpoints.require_same(saved["run"], loop.identity)
    elif files.metrics and files.metrics.exists():
        raise UsageError(f"{files.metrics} is there without its model; move it away")


def _result(loop: "Loop", feed: Feed, reason: StopReason, memory_mb: int) -> TrainingResult:
    problem, prepared, data = feed.problem, feed.prepared, feed.problem.data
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
        (*loop.notes, *idle_settings(problem)),
    )
