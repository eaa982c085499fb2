"""Optimizers that update lists of NumPy arrays in place, with `torch.optim`'s rules and names."""

from truestep.impl.optim.adagrad import Adagrad
from truestep.impl.optim.adam import Adam, AdamW
from truestep.impl.optim.cortex import CortexScheduleFreeSGD
from truestep.impl.optim.optimizer import Optimizer
from truestep.impl.optim.rmsprop import RMSprop
from truestep.impl.optim.schedule_free import ScheduleFreeAdamW, ScheduleFreeSGD
from truestep.impl.optim.sgd import SGD

__all__ = [
    "SGD",
    "Adagrad",
    "Adam",
    "AdamW",
    "CortexScheduleFreeSGD",
    "Optimizer",
    "RMSprop",
    "ScheduleFreeAdamW",
    "ScheduleFreeSGD",
]
