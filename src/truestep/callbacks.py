"""Callbacks that audit a run of transformers' `Trainer` or of Lightning.

Each class derives from its library's callback, which is imported when the class is first asked for.
"""

import importlib
import inspect
from contextlib import suppress
from typing import TYPE_CHECKING, Any, ClassVar

from truestep.auditing.attaching import audit
from truestep.auditing.audits import Audit, Settings
from truestep.auditing.report import AuditReport
from truestep.core.errors import UsageError

__all__ = ["LightningAudit", "TrainerAudit"]


class _Callback:
    # The name of the library's base class, and the modules that may hold it.
    _base: ClassVar[str]
    _modules: ClassVar[tuple[str, ...]]

    def __init__(self, **options: Any) -> None:
        """It takes the arguments of `truestep.audit`. `model` is the trainer's by default."""
        if not any(each.__name__ == self._base for each in type(self).__mro__):
            raise UsageError(f"{type(self).__name__} needs {self._modules[0]} installed")
        # A slip should show now, and not once the model and the data are loaded.
        given = inspect.signature(audit).bind(None, **options)
        given.apply_defaults()
        Settings(**{name: given.arguments[name] for name in Settings.__dataclass_fields__})
        self._options = options
        self._audit: Audit | None = None
        self._report = AuditReport(results=[], target="a run that has not begun")

    @property
    def report(self) -> AuditReport:
        """Of the latest run: this rank's so far, and that of all ranks once it has ended."""
        return self._audit.report if self._audit else self._report

    def _attach(self, optimizers: Any, model: Any) -> None:
        self._close(gathers=False)
        self._audit = audit(optimizers, **{"model": model, **self._options})

    def _close(self, gathers: bool) -> None:
        if running := self._audit:
            running.close()
            self._audit, self._report = None, running.gather() if gathers else running.report


class _TrainerAudit(_Callback):
    """Audits each `train()` of a transformers `Trainer`. Pass it in `callbacks=`."""

    _base, _modules = "TrainerCallback", ("transformers",)

    def on_train_begin(self, args: Any, state: Any, control: Any, **held: Any) -> None:
        self._attach(held["optimizer"], held["model"])

    def on_train_end(self, args: Any, state: Any, control: Any, **held: Any) -> None:
        self._close(gathers=True)


class _LightningAudit(_Callback):
    """Audits all optimizers in each `fit()` of a Lightning `Trainer`. Pass it in `callbacks=`."""

    # Lightning comes under two names, and each accepts only callbacks of its own.
    _base, _modules = "Callback", ("lightning.pytorch", "pytorch_lightning")

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        self._attach(trainer.optimizers, pl_module)

    def on_train_end(self, trainer: Any, pl_module: Any) -> None:
        self._close(gathers=True)

    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        self._close(gathers=False)  # the other ranks may never get here


if TYPE_CHECKING:
    LightningAudit = _LightningAudit
    TrainerAudit = _TrainerAudit
else:

    def __getattr__(name: str) -> type:
        if name not in __all__:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        bases = [own := globals()[f"_{name}"]]
        for module in own._modules:
            with suppress(ImportError):
                bases.append(getattr(importlib.import_module(module), own._base))
        made = type(name, tuple(bases), {"__module__": __name__, "__doc__": own.__doc__})
        return globals().setdefault(name, made)
