"""The loop over steps and epochs, which a checkpoint can enter after any step."""

import logging
import math
from collections.abc import Callable, Mapping
from contextlib import nullcontext
from pathlib import Path
from typing import Any

from truestep.core.errors import UsageError
from truestep.core.recipes import Recipe
from truestep.graph.state import State
from truestep.impl.numbers import double
from truestep.training import checkpoints
from truestep.training.evaluation import evaluate, metric_names
from truestep.training.feed import Feed
from truestep.training.learner import Learner, Outcome
from truestep.training.records import Records
from truestep.training.results import Row, StopReason, row_text
from truestep.training.signals import HeldSignals
from truestep.training.states import computing, restored
from truestep.training.stopping import Stopper

Progress = Callable[[int, int, str], None]

# Each checkpoint holds the whole history and log. It waits until a step has passed for so many of
# their rows, or the time of a long run would grow as the square of its length.
RECORDS_A_STEP = 1000

_LOG = logging.getLogger("truestep.training")


class Loop:
    def __init__(self, feed: Feed, state: State, recipe: Recipe, checkpoint: Path | None) -> None:
        self._feed, self._config, self._checkpoint = feed, feed.problem.config, checkpoint
        self.identity = checkpoints.identity(feed.prepared, recipe, state)
        if checkpoint:
            checkpoints.require_storable(self.identity)
        self.learner = Learner(state, self._config, recipe, feed.problem.seed)
        self._history, self._log = Records(), Records()
        self.history, self.log = self._history.rows, self._log.rows
        self._saved_step = 0
        self.notes: list[str] = []
        self.skipped_steps = 0
        self._stopper = self._make_stopper()
        self._stopped: StopReason | None = None

    def run(self, progress: Progress | None) -> StopReason:
        total = self._config.epochs * self._feed.steps_per_epoch
        signals, title = HeldSignals(), ""
        with signals if self._checkpoint else nullcontext():
            while not self._stopped and self.learner.steps < total:
                title = self._advance() or title
                if progress:
                    progress(self.learner.steps, total, title)
                signals.release(first=self._save)
        return self._stopped or "epochs"

    def chosen(self) -> tuple[State, Row]:
        """The state to hand over, and its metrics."""
        if self._stopper and self._stopper.state is not None and self._stopper.epoch:
            return self._stopper.state, self.history[self._stopper.epoch - 1]
        return self.learner.result(), self.history[-1]

    def resume(self, saved: Mapping[str, Any]) -> None:
        checkpoints.require_same(saved["run"], self.identity)
        old = self.learner
        self.learner = Learner(
            restored(old.state, saved["state"]), self._config, old.recipe, self._feed.problem.seed
        )
        self.learner.load_state_dict(saved["learner"])
        if (begun := -(-self.learner.steps // self._feed.steps_per_epoch)) > self._config.epochs:
            raise UsageError(f"it has reached epoch {begun}, but epochs is {self._config.epochs}")
        if self._stopper:
            self._stopper.load_state_dict(saved["early_stopping"], old.state)
        self._history.load_state_dict(saved["history"])
        self._log.load_state_dict(saved["log"])
        self.skipped_steps, self._stopped = saved["skipped_steps"], saved["stopped"]
        self.notes.append(f"resumed from {self._checkpoint} after step {self.learner.steps}")

    def _advance(self) -> str | None:
        """One step, and the end of the epoch if that was its last. It returns any news."""
        learner, news = self.learner, None
        epoch, place = divmod(learner.steps, self._feed.steps_per_epoch)
        outcome = learner.step(self._feed.batches(learner.steps), epoch)
        self.skipped_steps += not outcome.stepped
        if learner.steps % self._config.log_interval == 0:
            self._record(self._log, self._step_row(outcome, epoch))
        if place + 1 == self._feed.steps_per_epoch:
            row = self._end_epoch(epoch + 1)
            shown = [name for name in row if name.startswith("val")] or list(row)[2:]
            news = row_text({name: row[name] for name in ("epoch", *shown)})
        return news

    def _step_row(self, outcome: Outcome, epoch: int) -> Row:
        row = {"step": self.learner.steps, "epoch": epoch + 1}
        figures = {"loss": outcome.gradients.loss, "lr": double(outcome.rate)}
        if outcome.norm is not None:
            figures["grad_norm"] = float(outcome.norm)
        if self.learner.scaler:
            figures["loss_scale"] = self.learner.scaler.scale
        return {**row, **figures}

    def _end_epoch(self, epoch: int) -> Row:
        state = self.learner.result()
        running = computing(state, self.learner.recipe)
        row: Row = {"epoch": epoch, "step": self.learner.steps}
        for split in ("train", "val"):
            row |= {f"{split}_{x}": y for x, y in evaluate(self._feed, running, split).items()}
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

    def _record(self, rows: Records, row: Row) -> None:
        rows.append(row)
        _LOG.info("%s", row_text(row))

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

    def _make_stopper(self) -> Stopper | None:
        if (settings := self._config.early_stopping) is None:
            return None
        split, metric = settings.monitor.split("_")
        if metric not in metric_names(self._feed):
            raise UsageError(
                f"early stopping monitors {settings.monitor}, but there are no classes"
            )
        if split == "val" and not len(self._feed.problem.val_rows):
            self.notes.append(
                f"early stopping is off, since no rows are left for {settings.monitor}"
            )
            return None
        return Stopper(settings)
