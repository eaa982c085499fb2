"""Configs, data, the training loop and checkpoints."""

from truestep.training.config import (
    EarlyStopping,
    MemoryBudgetError,
    RegularizationConfig,
    TrainingConfig,
)
from truestep.training.models import TrainedModel, TrainingResult, load_model
from truestep.training.objective import MLP
from truestep.training.optimizer_config import OptimizerConfig
from truestep.training.running import train
from truestep.training.schedule_config import LRSchedule

__all__ = [
    "MLP",
    "EarlyStopping",
    "LRSchedule",
    "MemoryBudgetError",
    "OptimizerConfig",
    "RegularizationConfig",
    "TrainedModel",
    "TrainingConfig",
    "TrainingResult",
    "load_model",
    "train",
]
