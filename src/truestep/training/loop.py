"""The loop over steps and epochs, with its history and early stopping.

A checkpoint can be written after any step, and the loop can go on from it.
"""

import logging
import math
import signal
import threading
from array import array
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import Any, Self

import numpy as np

from truestep.core.errors import UsageError
from truestep.core.recipes import Recipe
from truestep.graph.state import State
from truestep.impl.numbers import double
from truestep.training import checkpoints
from truestep.training.arrays import in_compute_format, restored
from truestep.training.batches import BatchLoader, evaluate, metric_names
from truestep.training.config import EarlyStopping
from truestep.training.learner import Learner, StepOutcome
from truestep.training.models import Metrics, StopReason, metrics_text

_COUNTS = ("epoch", "step")

Progress = Callable[[int, int, str], None]

# Each checkpoint holds the whole history and log. It waits until a step has passed for so many of
# their rows, or the time of a long run would grow as the square of its length.
RECORDS_A_STEP = 1000

_LOG = logging.getLogger("truestep.training")


class _MetricsTable:
    """Rows with the same keys. They are kept as one array too, which a checkpoint takes whole."""

    def __init__(self) -> None:
        self.rows: list[Metrics] = []
        self._values = array("d")

    def append(self, row: Metrics) -> None:
        self.rows.append(row)
        self._values.extend(row[name] for name in self.rows[0])

    def state_dict(self) -> dict[str, Any]:
        names = list(self.rows[0]) if self.rows else []
        values = np.array(self._values).reshape(len(self.rows), len(names))
        return {"names": names, "values": values}

    def load_state_dict(self, saved: Mapping[str, Any] | Sequence[Metrics]) -> None:
        if isinstance(saved, Mapping):  # version 1 has the rows themselves
            saved = [dict(zip(saved["names"], x, strict=True)) for x in saved["values"].tolist()]
        for row in saved:
            self.append({name: int(x) if name in _COUNTS else x for name, x in row.items()})


class _EarlyStopper:
    """Says when to stop, and keeps the best state so far."""

    def __init__(self, settings: EarlyStopping) -> None:
        self._settings = settings
        self._best = -math.inf if settings.mode_max else math.inf
        self._waited = 0
        self.epoch: int | None = None
        self.state: State | None = None

    def observe(self, metrics: Mapping[str, Any], state: State) -> bool:
        """Whether to stop after this epoch. It keeps `state` itself, not a copy."""
        value = metrics[self._settings.monitor]
        if self._settings.is_improvement(value, self._best):
            self._best, self._waited, self.epoch, self.state = value, 0, metrics["epoch"], state
            return False
        self._waited += 1
        return self._waited >= self._settings.patience

    def state_dict(self) -> dict[str, Any]:
        state = None if self.state is None else dict(self.state)
        return {"best": self._best, "waited": self._waited, "epoch": self.epoch, "state": state}

    def load_state_dict(self, saved: Mapping[str, Any], like: State) -> None:
        self._best, self._waited, self.epoch = saved["best"], saved["waited"], saved["epoch"]
        self.state = None if saved["state"] is None else restored(like, saved["state"])


class _DeferredSignals:
    """Holds back Ctrl-C and SIGTERM until a step is whole.

    A second signal is not held, so a step that hangs can still be stopped.
    """

    def __init__(self) -> None:
        self._handlers: dict[int, Any] = {}
        self._pending: int | None = None

    def __enter__(self) -> Self:
        if threading.current_thread() is threading.main_thread():
            for number in (signal.SIGINT, signal.SIGTERM):
                if signal.getsignal(number) not in (None, signal.SIG_IGN):
                    self._handlers[number] = signal.signal(number, self._hold)
        return self

    def __exit__(self, *error: object) -> None:
        while self._handlers:
            signal.signal(*self._handlers.popitem())
        number, self._pending = self._pending, None
        if number is not None:
            signal.raise_signal(number)

    def release(self, first: Callable[[], None]) -> None:
        """If a signal waits, calls `first`, and then hands the signal to its own handler."""
        if self._pending is not None:
            first()
            self.__exit__()
            self.__enter__()  # that handler let the program go on

    def _hold(self, number: int, frame: object) -> None:
        waiting, self._pending = self._pending, number
        if waiting is not None:
            self.__exit__()


class TrainingLoop:
    def __init__(
        self, loader: BatchLoader, state: State, recipe: Recipe, checkpoint: Path | None
    ) -> None:
        self._loader, self._config, self._checkpoint = loader, loader.problem.config, checkpoint
        self.identity = checkpoints.run_identity(loader.prepared, recipe, state)
        if checkpoint:
            checkpoints.require_storable(self.identity)
        self.learner = Learner(state, self._config, recipe, loader.problem.seed)
        self._history, self._log = _MetricsTable(), _MetricsTable()
        self.history, self.log = self._history.rows, self._log.rows
        self._saved_step = 0
        self.notes: list[str] = []
        self.skipped_steps = 0
        self._stopper = self._make_stopper()
        self._stopped: StopReason | None = None

    def run(self, progress: Progress | None) -> StopReason:
        total = self._config.epochs * self._loader.steps_per_epoch
        signals, title = _DeferredSignals(), ""
        with signals if self._checkpoint else nullcontext():
            while not self._stopped and self.learner.steps < total:
                title = self._advance() or title
                if progress:
                    progress(self.learner.steps, total, title)
                signals.release(first=self._save)
        return self._stopped or "epochs"

    def chosen(self) -> tuple[State, Metrics]:
        """The best state under early stopping and else the last, with its metrics."""
        if self._stopper and self._stopper.state is not None and self._stopper.epoch:
            return self._stopper.state, self.history[self._stopper.epoch - 1]
        return self.learner.result(), self.history[-1]

    def resume(self, saved: Mapping[str, Any]) -> None:
        checkpoints.require_same(saved["run"], self.identity)
        old = self.learner
        self.learner = Learner(
            restored(old.state, saved["state"]), self._config, old.recipe, self._loader.problem.seed
        )
        self.learner.load_state_dict(saved["learner"])
        if (begun := -(-self.learner.steps // self._loader.steps_per_epoch)) > self._config.epochs:
            raise UsageError(f"it has reached epoch {begun}, but epochs is {self._config.epochs}")
        if self._stopper:
            self._stopper.load_state_dict(saved["early_stopping"], old.state)
        self._history.load_state_dict(saved["history"])
        self._log.load_state_dict(saved["log"])
        self.skipped_steps, self._stopped = saved["skipped_steps"], saved["stopped"]
        self.notes.append(f"resumed from {self._checkpoint} after step {self.learner.steps}")

    def _advance(self) -> str | None:
        """Takes one step. At the end of an epoch it evaluates, and returns a line of metrics."""
        learner, news = self.learner, None
        epoch, place = divmod(learner.steps, self._loader.steps_per_epoch)
        outcome = learner.step(self._loader.batches(learner.steps), epoch)
        self.skipped_steps += not outcome.stepped
        if learner.steps % self._config.log_interval == 0:
            self._record(self._log, self._step_row(outcome, epoch))
        if place + 1 == self._loader.steps_per_epoch:
            row = self._end_epoch(epoch + 1)
            shown = [name for name in row if name.startswith("val")] or list(row)[2:]
            news = metrics_text({name: row[name] for name in ("epoch", *shown)})
        return news

    def _step_row(self, outcome: StepOutcome, epoch: int) -> Metrics:
        row = {"step": self.learner.steps, "epoch": epoch + 1}
        figures = {"loss": outcome.gradients.loss, "lr": double(outcome.rate)}
        if outcome.norm is not None:
            figures["grad_norm"] = float(outcome.norm)
        if self.learner.scaler:
            figures["loss_scale"] = self.learner.scaler.scale
        return {**row, **figures}

    def _end_epoch(self, epoch: int) -> Metrics:
        state = self.learner.result()
        running = in_compute_format(state, self.learner.recipe)
        row: Metrics = {"epoch": epoch, "step": self.learner.steps}
        for split in ("train", "val"):
            row |= {f"{split}_{x}": y for x, y in evaluate(self._loader, running, split).items()}
        self._record(self._history, row)
        if not math.isfinite(row["train_loss"]):
            self._stopped = "diverged"
        elif self._stopper and self._stopper.observe(row, state):
            self._stopped = "early_stopping"
        is_last = self._stopped or epoch == self._config.epochs
        records, steps = len(self.history) + len(self.log), self.learner.steps - self._saved_step
        is_due = epoch % self._config.checkpoint_interval == 0
        if is_last or (is_due and records <= RECORDS_A_STEP * steps):
            self._save()
        return row

    def _record(self, rows: _MetricsTable, row: Metrics) -> None:
        rows.append(row)
        _LOG.info("%s", metrics_text(row))

    def _save(self) -> None:
        if self._checkpoint:
            contents = {
                "run": self.identity,
                "state": dict(self.learner.state),
                "learner": self.learner.state_dict(),
                "early_stopping": self._stopper and self._stopper.state_dict(),
                "history": self._history.state_dict(),
                "log": self._log.state_dict(),
                "skipped_steps": self.skipped_steps,
                "stopped": self._stopped,
            }
            checkpoints.write_checkpoint(self._checkpoint, contents)
            self._saved_step = self.learner.steps

    def _make_stopper(self) -> _EarlyStopper | None:
        if (settings := self._config.early_stopping) is None:
            return None
        split, metric = settings.monitor.split("_")
        if metric not in metric_names(self._loader):
            raise UsageError(
                f"early stopping monitors {settings.monitor}, but there are no classes"
            )
        if split == "val" and not len(self._loader.problem.val_rows):
            self.notes.append(
                f"early stopping is off, since no rows are left for {settings.monitor}"
            )
            return None
        return _EarlyStopper(settings)
