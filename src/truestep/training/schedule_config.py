"""How the rate changes over a run."""

from dataclasses import dataclass, fields, is_dataclass
from fractions import Fraction
from functools import cached_property
from typing import Any, ClassVar

from truestep.core.errors import UsageError
from truestep.spec.optim.schedules import SCHEDULES, read_argument
from truestep.training.settings import Settings, choice, optional, part, real, setting, whole


def _class_name(kind: str) -> str:
    """In truestep.impl.optim.schedules."""
    return kind.title().replace("_", "")


_COUNT, _REAL = optional(whole()), optional(real(read_argument))


@dataclass(frozen=True)
class LRSchedule(Settings):
    """A kind needs its own settings, and takes no others."""

    kind: str = setting("constant", choice("schedule", *SCHEDULES))
    warmup_steps: int | None = setting(None, optional(whole(0)))
    min_lr: Fraction | None = setting(None, _REAL)
    t_max: int | None = setting(None, _COUNT)
    step_size: int | None = setting(None, _COUNT)
    gamma: Fraction | None = setting(None, _REAL)
    max_lr: Fraction | None = setting(None, _REAL)
    pct_start: Fraction | None = setting(None, _REAL)
    total_steps: int | None = setting(None, _COUNT)

    _DEPENDENT: ClassVar = {"kind": tuple({x for each in SCHEDULES.values() for x in each.options})}

    def __post_init__(self) -> None:
        super().__post_init__()
        needed, given = SCHEDULES[self.kind].options, self._given()
        if extra := [name for name in given if name not in needed]:
            raise UsageError(f"the schedule {self.kind} takes no {extra[0]}")
        if missing := [name for name in needed if name not in given]:
            raise UsageError(f"the schedule {self.kind} needs {', '.join(missing)}")

    def get_lr(self, lr: Any, step: int, epoch: int) -> Any:
        """The rate for the base rate `lr`. Steps and epochs count from 0."""
        return self._built.rate(lr, step, epoch)

    def as_dict(self) -> dict[str, Any]:
        return {name: value for name, value in super().as_dict().items() if value is not None}

    def _given(self) -> dict[str, Any]:
        values = {each.name: getattr(self, each.name) for each in fields(self)[1:]}
        return {name: value for name, value in values.items() if value is not None}

    @cached_property
    def _built(self) -> Any:
        from truestep.impl.optim import schedules  # it loads LLVM

        return getattr(schedules, _class_name(self.kind))(**self._given())


def read_schedule(name: str, value: Any) -> Any:
    """One of `optim.schedules` will do too."""
    kinds = {_class_name(kind): kind for kind in SCHEDULES}
    if is_dataclass(value) and (kind := kinds.get(type(value).__name__)):
        return LRSchedule(kind, **{x: getattr(value, x) for x in SCHEDULES[kind].options})
    return part(LRSchedule)(name, value)
