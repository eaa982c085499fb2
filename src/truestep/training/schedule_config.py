"""How the rate changes over a run."""

from dataclasses import dataclass, fields, is_dataclass
from fractions import Fraction
from functools import cached_property
from typing import Any, ClassVar

from truestep.core.attributes import Reader
from truestep.core.errors import UsageError
from truestep.spec.optim.schedules import SCHEDULES, read_argument
from truestep.training.settings import Settings, choice, optional, part, real, setting, whole

_JOINS = {"sequence": ("parts", "milestones"), "chain": ("parts",)}
_OPTIONS = {name: each.options for name, each in SCHEDULES.items()} | _JOINS


def _class_name(kind: str) -> str:
    """In truestep.impl.optim.schedules."""
    return kind.title().replace("_", "").replace("Lr", "LR")


def _list_of(reader: Reader) -> Reader:
    def read_list(name: str, value: Any) -> tuple[Any, ...]:
        items = value.split(",") if isinstance(value, str) else value
        listed = items if isinstance(items, list | tuple) else [items]
        return tuple(reader(name, each) for each in listed)

    return optional(read_list)


def read_schedule(name: str, value: Any) -> Any:
    """One of `optim.schedules` will do too."""
    kinds = {_class_name(kind): kind for kind in _OPTIONS}
    if is_dataclass(value) and (kind := kinds.get(type(value).__name__)):
        return LRSchedule(kind, **{x: getattr(value, x) for x in _OPTIONS[kind]})
    return part(LRSchedule)(name, value)


_COUNT, _LENGTH, _REAL = optional(whole()), optional(whole(0)), optional(real(read_argument))
_SHAPE = optional(read_argument)


@dataclass(frozen=True)
class LRSchedule(Settings):
    """A kind needs those of its settings that have no default, and takes no others."""

    kind: str = setting("constant", choice("schedule", *_OPTIONS))
    warmup_steps: int | None = setting(None, _LENGTH)
    min_lr: Fraction | None = setting(None, _REAL)
    t_max: int | None = setting(None, _COUNT)
    step_size: int | None = setting(None, _COUNT)
    gamma: Fraction | None = setting(None, _REAL)
    max_lr: Fraction | None = setting(None, _REAL)
    pct_start: Fraction | None = setting(None, _REAL)
    total_steps: int | None = setting(None, _COUNT)
    total_iters: int | None = setting(None, _LENGTH)
    factor: Fraction | None = setting(None, _REAL)
    start_factor: Fraction | None = setting(None, _REAL)
    end_factor: Fraction | None = setting(None, _REAL)
    power: Fraction | None = setting(None, _REAL)
    t_0: int | None = setting(None, _COUNT)
    t_mult: int | None = setting(None, _COUNT)
    div_factor: Fraction | None = setting(None, _REAL)
    final_div_factor: Fraction | None = setting(None, _REAL)
    num_cycles: Fraction | None = setting(None, _REAL)
    min_lr_ratio: Fraction | None = setting(None, _REAL)
    timescale: int | None = setting(None, _COUNT)
    stable_steps: int | None = setting(None, _LENGTH)
    decay_steps: int | None = setting(None, _LENGTH)
    warmup_type: str | None = setting(None, _SHAPE)
    decay_type: str | None = setting(None, _SHAPE)
    init_lr: Fraction | None = setting(None, _REAL)
    transition_steps: int | None = setting(None, _LENGTH)
    transition_begin: int | None = setting(None, _LENGTH)
    milestones: tuple[int, ...] | None = setting(None, _list_of(whole(0)))
    parts: "tuple[LRSchedule, ...] | None" = setting(None, _list_of(read_schedule))

    _DEPENDENT: ClassVar = {"kind": tuple({x for each in _OPTIONS.values() for x in each})}

    def __post_init__(self) -> None:
        super().__post_init__()
        given, schedule = self._given(), SCHEDULES.get(self.kind)
        if extra := [name for name in given if name not in _OPTIONS[self.kind]]:
            raise UsageError(f"the schedule {self.kind} takes no {extra[0]}")
        needed = (
            [x for x in schedule.options if x not in schedule.defaults] if schedule else ["parts"]
        )
        if missing := [name for name in needed if name not in given]:
            raise UsageError(f"the schedule {self.kind} needs {', '.join(missing)}")
        # Each raises if the settings do not fit together.
        _ = schedule.resolve(given) if schedule else self._built

    def get_lr(self, lr: Any, step: int, epoch: int) -> Any:
        """The rate for the base rate `lr`. Steps and epochs count from 0."""
        return self._built.rate(lr, step, epoch)

    def as_dict(self) -> dict[str, Any]:
        return {name: x for name, x in super().as_dict().items() if x is not None}

    def _given(self) -> dict[str, Any]:
        values = {each.name: getattr(self, each.name) for each in fields(self)[1:]}
        return {name: value for name, value in values.items() if value is not None}

    @cached_property
    def _built(self) -> Any:
        from truestep.impl.optim import schedules  # it loads LLVM

        if self.parts is None:  # with the exact defaults, such as 3/10
            options = SCHEDULES[self.kind].resolve(self._given())
        else:
            options = {**self._given(), "parts": [each._built for each in self.parts]}
        return getattr(schedules, _class_name(self.kind))(**options)
