"""Optimizers that update NumPy or CuPy arrays in place, with `torch.optim`'s rules and names.

Each class that a file of this package declares with a `rule` is offered here under its own name.
"""

import importlib
import pkgutil
from typing import TYPE_CHECKING, Any

from truestep.impl.optim import schedules
from truestep.impl.optim.gradients import Accumulator, LossScaler, clip_grad_norm
from truestep.impl.optim.optimizer import Optimizer

# By the rule that each follows.
OPTIMIZERS: dict[str, type[Optimizer]] = {
    each.rule: each
    for file in pkgutil.iter_modules(__path__)
    for each in vars(importlib.import_module(f"{__name__}.{file.name}")).values()
    if isinstance(each, type) and issubclass(each, Optimizer) and "rule" in vars(each)
}
globals().update({each.__name__: each for each in OPTIMIZERS.values()})

__all__ = ["OPTIMIZERS", "Accumulator", "LossScaler", "Optimizer", "clip_grad_norm", "schedules"]
__all__ += [each.__name__ for each in OPTIMIZERS.values()]

if TYPE_CHECKING:

    def __getattr__(name: str) -> Any: ...
