"""The settings of a training run, and the estimate of its memory that the budget is held to."""

import math
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from fractions import Fraction
from typing import Any, ClassVar, Self

from truestep.core import attributes as read
from truestep.core.errors import UsageError
from truestep.core.files import PathLike
from truestep.core.formats import BINARY128, FLOAT16, FLOAT32, HARDWARE_FORMATS, Format
from truestep.core.recipes import Recipe, get_recipe, is_emulated
from truestep.core.shapes import Shape
from truestep.training.optimizer_config import KINDS, OptimizerConfig
from truestep.training.schedule_config import LRSchedule, read_schedule
from truestep.training.settings import (
    Settings,
    choice,
    flag,
    optional,
    part,
    read_file,
    real,
    setting,
    whole,
    write_file,
)

VERSION = 1
MAX_BATCH_SIZE = 8192
PRESETS = ("default", "quick", "thorough")
MONITORS = ("val_loss", "val_accuracy", "train_loss", "train_accuracy")

_ACTIVATIONS = 6  # arrays of a batch's size
_HEADROOM = Fraction(6, 5)
_MPFR_OVERHEAD = 80  # bytes of a pointer, an object and a block of limbs


def _concentration(name: str, value: Any) -> Fraction:
    """Mixup's alpha. Its draws are made in float64, which limits its range."""
    if not 1e-300 <= (number := read.positive(name, value)) <= 1e300:
        raise UsageError(f"{name} must be from 1e-300 to 1e300, not {value!r}")
    return number


def _folder(name: str, value: Any) -> str:
    path = os.fspath(value) if isinstance(value, os.PathLike) else value
    if not isinstance(path, str) or not path or "\0" in path:
        raise UsageError(f"{name} must be the path of a folder, not {value!r}")
    return str(path)


@dataclass(frozen=True)
class RegularizationConfig(Settings):
    dropout: Fraction = setting(0.1, real(read.probability))
    label_smoothing: Fraction = setting(0.1, real(read.probability))
    gradient_clip: Fraction | None = setting(1, optional(real(read.positive)))
    mixup_alpha: Fraction | None = setting(None, optional(real(_concentration)))

    @classmethod
    def none(cls) -> Self:
        return cls._of(0, 0, None, None)

    @classmethod
    def light(cls) -> Self:
        return cls._of(0.05, 0.05, 1, None)

    @classmethod
    def strong(cls) -> Self:
        return cls._of(0.3, 0.2, 0.5, 0.2)

    @classmethod
    def _of(cls, *values: Any) -> Self:
        return cls(*values)

    def apply_gradient_clip(self, grads: Any, format: object = None) -> Any:
        """Clips in place and returns the norm before it, or None if clipping is off."""
        if self.gradient_clip is None:
            return None
        from truestep.impl.optim import clip_grad_norm  # it loads LLVM

        limit: Any = self.gradient_clip  # exact, for the formats wider than a double
        return clip_grad_norm(grads, limit, format=format)


@dataclass(frozen=True)
class EarlyStopping(Settings):
    """Unless it is given, `mode_max` is true for an accuracy and false for a loss."""

    monitor: str = setting("val_loss", choice("monitor", *MONITORS))
    patience: int = setting(10, whole(least=0))
    min_delta: Fraction = setting(1e-4, real(read.not_negative))
    mode_max: bool = setting(None, optional(flag))

    _DEPENDENT: ClassVar = {"monitor": ("mode_max",)}

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.mode_max is None:
            self._settle("mode_max", self.monitor.endswith("accuracy"))

    @classmethod
    def val_loss(cls, patience: int) -> Self:
        return cls("val_loss", patience)

    @classmethod
    def val_accuracy(cls, patience: int) -> Self:
        return cls("val_accuracy", patience)

    def is_improvement(self, current: Any, best: Any) -> bool:
        """Whether `current` beats `best` by more than `min_delta`. NaN never does."""
        return bool((current - best if self.mode_max else best - current) > self.min_delta)


def _warm_cosine(warmup_steps: int, min_lr: Any, t_max: int) -> LRSchedule:
    return LRSchedule("cosine_annealing_warmup", warmup_steps, min_lr, t_max)


@dataclass(frozen=True)
class TrainingConfig(Settings):
    """Every setting is exact and checked. `with_<field>(value)` gives a changed copy."""

    epochs: int = setting(100, whole())
    batch_size: int = setting(32, whole(most=MAX_BATCH_SIZE))
    optimizer: OptimizerConfig = setting(OptimizerConfig(), part(OptimizerConfig))
    lr_schedule: LRSchedule = setting(_warm_cosine(100, 1e-6, 100), read_schedule)
    regularization: RegularizationConfig = setting(
        RegularizationConfig(), part(RegularizationConfig)
    )
    early_stopping: EarlyStopping | None = setting(EarlyStopping(), optional(part(EarlyStopping)))
    val_split: Fraction = setting(0.1, real(read.probability))
    seed: int | None = setting(42, optional(whole(least=0, most=2**64 - 1)))
    checkpoint_dir: str | None = setting(None, optional(_folder))
    checkpoint_interval: int = setting(10, whole())
    log_interval: int = setting(100, whole())
    accumulation_steps: int = setting(1, whole())
    mixed_precision: bool = setting(False, flag)
    memory_budget_mb: int | None = setting(None, optional(whole(least=0)))

    @classmethod
    def quick(cls) -> Self:
        return cls(10, 64, early_stopping=None, val_split=Fraction(0), checkpoint_interval=5)

    @classmethod
    def thorough(cls) -> Self:
        return cls(
            epochs=200,
            optimizer=OptimizerConfig.adamw(1e-4, 0.01),
            lr_schedule=_warm_cosine(500, 1e-7, 200),
            regularization=RegularizationConfig.strong(),
            early_stopping=EarlyStopping.val_loss(20),
            val_split=Fraction("0.15"),
            checkpoint_interval=5,
            log_interval=50,
            mixed_precision=True,
        )

    @classmethod
    def preset(cls, name: str) -> Self:
        word = choice("preset", *PRESETS)("preset", name)
        return {"quick": cls.quick, "thorough": cls.thorough}.get(word, cls)()

    @classmethod
    def from_dict(cls, data: Mapping[str, Any], preset: str | None = None) -> Self:
        """What `data` leaves out comes from its own "preset", or else from `preset`."""
        if not isinstance(data, Mapping):
            raise UsageError(f"a config must be a table of settings, not {type(data).__name__}")
        changes = dict(data)
        if (version := whole()("version", changes.pop("version", VERSION))) > VERSION:
            raise UsageError(
                f"it has version {version}, from a newer truestep; this one reads {VERSION}"
            )
        base = cls.preset(changes.pop("preset", preset or "default"))
        if preset and base != cls.preset(preset):
            raise UsageError(f"it names the preset {data['preset']!r}, but {preset!r} was chosen")
        return base.updated(changes)

    @classmethod
    def load(cls, path: PathLike, preset: str | None = None) -> Self:
        """From a TOML or JSON file."""
        data = read_file(path)
        try:
            return cls.from_dict(data, preset)
        except UsageError as error:
            raise UsageError(f"{path}: {error}") from None

    def save(self, path: PathLike) -> None:
        """To a .toml or .json file."""
        write_file(path, self.as_dict())

    def as_dict(self) -> dict[str, Any]:
        return {"version": VERSION, **super().as_dict()}

    @property
    def effective_batch_size(self) -> int:
        return self.batch_size * self.accumulation_steps

    def recipe(self, dtype: object = "float32") -> Recipe:
        """The recipe that `dtype` names, with a float32 master copy if `mixed_precision` asks."""
        recipe = get_recipe(dtype)
        if not self.mixed_precision or recipe.storage != recipe.compute:
            return recipe
        if recipe == Recipe(FLOAT32):
            return Recipe(FLOAT32, FLOAT16)
        if recipe != Recipe(recipe.compute) or not FLOAT32.contains(recipe.compute):
            raise UsageError(
                f"mixed_precision keeps a float32 copy of a plain, narrower format, which "
                f"{recipe} is not; set mixed_precision=false"
            )
        return Recipe(FLOAT32, recipe.compute)

    def estimate_memory_mb(self, num_params: int, dim: int, dtype: object = "float32") -> int:
        """For a model whose widest tensor has `dim` numbers for each example."""
        count = whole(least=0, most=2**256)
        sizes = [(count("num_params", num_params),)], self.batch_size * count("dim", dim)
        return _megabytes(sum(memory_parts(self.optimizer, self.recipe(dtype), *sizes).values()))

    def check_memory_budget(self, num_params: int, dim: int, dtype: object = "float32") -> int:
        """The estimate, or a `MemoryBudgetError` if that is above `memory_budget_mb`."""
        required = self.estimate_memory_mb(num_params, dim, dtype)
        if self.memory_budget_mb is not None and required > self.memory_budget_mb:
            raise MemoryBudgetError(required, self.memory_budget_mb)
        return required


def read_config(config: Any) -> TrainingConfig:
    """From a config, a dict, the name of a preset or the path of a file. None is the default."""
    if isinstance(config, TrainingConfig):
        return config
    if isinstance(config, str) and config.isalpha():
        return TrainingConfig.preset(config)
    if isinstance(config, str | os.PathLike):
        return TrainingConfig.load(config)
    return TrainingConfig.from_dict({} if config is None else config)


class MemoryBudgetError(UsageError):
    """The estimate, `required_mb`, is above the budget, `allowed_mb`."""

    def __init__(self, required_mb: int, allowed_mb: int, limit: str = "memory_budget_mb") -> None:
        super().__init__(f"training needs about {required_mb} MB, but {limit} is {allowed_mb} MB")
        self.required_mb, self.allowed_mb, self._limit = required_mb, allowed_mb, limit

    def __reduce__(self) -> tuple[type, tuple[int, int, str]]:
        return type(self), (self.required_mb, self.allowed_mb, self._limit)


def _held_bytes(format: Format) -> int:
    """What one number takes in truestep's own arrays."""
    if format in HARDWARE_FORMATS:
        return format.dtype.itemsize
    if format == BINARY128:
        return 16
    return 8 if is_emulated(format) else _MPFR_OVERHEAD + 8 * math.ceil(format.precision / 64)


def memory_parts(
    optimizer: OptimizerConfig,
    recipe: Recipe,
    shapes: Sequence[Shape],
    batch_elements: int,
    size: Callable[[Format], Fraction | int] = _held_bytes,
) -> dict[str, Fraction | int]:
    """The bytes of each part, for parameters of `shapes`, if a number takes `size(format)`."""
    copy = size(recipe.compute) if recipe.compute != recipe.storage else 0
    parameters = sum(map(math.prod, shapes))
    kept = parameters * (recipe.rounding == "kahan")
    for shape in shapes:
        own = optimizer.for_shape(shape)
        kept += KINDS[own.kind].state_size(own.arguments(), shape)
    is_widened = optimizer.kind == "lbfgs" and FLOAT32.contains(recipe.state)
    return {
        "parameters": parameters * (size(recipe.storage) + copy),
        "gradients": parameters * size(recipe.compute),
        "optimizer": kept * size(FLOAT32 if is_widened else recipe.state),
        "activations": _ACTIVATIONS * batch_elements * size(recipe.compute),
    }


def _megabytes(total: Fraction | int) -> int:
    return math.ceil(total * _HEADROOM / 2**20)
