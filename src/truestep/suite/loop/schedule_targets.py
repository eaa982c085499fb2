"""Finds how a schedule's target is called: a user's, ours or torch's, alone or in a sequence."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

from truestep.adapters.binding import (
    Interface,
    Names,
    OptionBinding,
    bind_options,
    match,
    named,
    signature_of,
)
from truestep.adapters.devices import current_device, require_cpu
from truestep.adapters.libraries import get_library
from truestep.adapters.loading import Origin, is_subclass, require_installed
from truestep.adapters.transcript import call_source
from truestep.adapters.watching import target_code
from truestep.core.errors import UsageError
from truestep.core.formats import FLOAT64
from truestep.core.options import Options
from truestep.judge.failure import Failure, Refusal
from truestep.spec.optim.schedules import RATES, SCHEDULES, Schedule, plain_name
from truestep.spec.optim.sequences import get_schedule, is_sequence
from truestep.suite.loop.base import LoopRow, LoopTarget, with_defaults
from truestep.suite.loop.schedule_options import ScheduleOptions, within
from truestep.suite.loop.schedule_row import FactoryRow, FunctionRow, ObjectRow
from truestep.suite.loop.scheduler_row import SchedulerRow
from truestep.suite.request import NotOffered
from truestep.suite.row import RowTarget

# Other libraries' names, tried in this order where the signature lacks the option's own.
_SYNONYMS = {
    "step": "current_step global_step count it",
    "warmup_steps": "num_warmup_steps warmup_iters",
    "total_steps": "num_training_steps decay_steps max_steps",
    "total_iters": "warmup_steps num_warmup_steps warmup_iters",
    "stable_steps": "num_stable_steps",
    "decay_steps": "num_decay_steps",
    "min_lr": "eta_min lr_end end_value",
    "min_lr_ratio": "min_lr_rate",
    "init_lr": "init_value",
    "power": "exponent",
    "milestones": "boundaries milestone",
    "lr": "learning_rate base_lr peak_lr max_lr peak_value init_value",
}
_OPTIMIZER = ("optimizer", "optim", "opt")  # a scheduler's first argument
_TORCHS = {
    "step_decay": "StepLR",
    "exponential_decay": "ExponentialLR",
    "constant_lr": "ConstantLR",
    "linear_lr": "LinearLR",
    "polynomial_lr": "PolynomialLR",
    "multi_step_lr": "MultiStepLR",
    "cosine_annealing_lr": "CosineAnnealingLR",
    "cosine_annealing_warm_restarts": "CosineAnnealingWarmRestarts",
    "one_cycle_lr": "OneCycleLR",
}
_TORCH_JOINED = ("linear_lr+cosine_annealing_lr", "constant_lr*exponential_decay")


def offered(library: str) -> tuple[str, ...]:
    """A schedule is arithmetic on the host, whatever the device."""
    every = {"numpy": tuple(SCHEDULES), "torch": (*_TORCHS, *_TORCH_JOINED)}
    return every.get(library, ()) if current_device() == "cpu" else ()


def schedule_target(
    source: str | Origin, title: str, settings: Options, renames: Names
) -> RowTarget:
    schedule, dialect = get_schedule(title), title.partition("@")[2]
    if isinstance(source, Origin):
        origin = source
    else:
        plain = (each.name for each, _ in within(schedule) if not each.parts)
        for name in (each for each in plain if each not in offered(source)):
            return NotOffered(f"{source} has no {name}", schedule.name)
        origin = _joined(source, schedule) if schedule.parts else _member(source, schedule.name)
    require_cpu("a schedule")
    row, binding = _bound(origin, schedule, settings, renames)
    ScheduleOptions(schedule, binding, False)  # it tells whether the options can fit together
    return LoopTarget(schedule.name, row, binding, dialect=dialect, formats=(FLOAT64,))


def _bound(
    origin: Origin, schedule: Schedule, settings: Options, renames: Names
) -> tuple[type[LoopRow[Any]], OptionBinding]:
    is_stepped, passes_lr = _is_scheduler(origin), origin.is_class and _has(origin, "rate")
    counters = ("last_epoch",) if is_stepped else () if origin.is_class else ("step", "epoch")
    options = dict.fromkeys(["lr", *schedule.options])
    leading = ("optimizer",) * is_stepped
    interface = Interface(schedule.name, leading, options, schedule.read, optional=counters)
    # `lr` comes last, so that it takes only a name which is no other option's.
    found = _their_names(origin, [*schedule.options, *counters, "lr"], renames)
    binding = _without_floors(
        bind_options(origin, interface, settings, {**found, **renames}), schedule
    )
    defaults = {name: schedule.read(name, x) for name, x in schedule.defaults.items()}
    # A scheduler and a method `rate` get `lr` whether or not their constructor does.
    held = {name: x for name, x in binding.held.items() if name != "lr" or name in binding.fixed}
    rest = with_defaults(replace(binding, held=held), defaults)
    if is_stepped or passes_lr:
        return SchedulerRow if is_stepped else ObjectRow, rest
    missing = [name for name in schedule.follows if name not in binding.arguments]
    is_builder = origin.is_class or (missing and not set(counters) & set(binding.arguments))
    built = _built(schedule, rest) if is_builder else None
    if callable(getattr(built, "rate", None)):
        return ObjectRow, rest
    if origin.is_class and not callable(built):
        raise UsageError(f"the class {origin.name} has no method rate, and takes no optimizer")
    for name in () if callable(built) else missing:
        raise UsageError(f"{origin.name} has no argument {name!r}; give --map {name}=NAME")
    return FactoryRow if callable(built) else FunctionRow, with_defaults(binding, defaults)


def _their_names(origin: Origin, ours: list[str], renames: Names) -> dict[str, str]:
    parameters = named(signature_of(origin.value) or ())
    return match(dict.fromkeys(ours, parameters), renames, _SYNONYMS)


def _has(origin: Origin, method: str) -> bool:
    return callable(getattr(origin.unwrapped, method, None))


def _is_scheduler(origin: Origin) -> bool:
    first = next(iter(named(signature_of(origin.value) or ())), None)
    is_torchs = is_subclass(origin.unwrapped, "torch.optim.lr_scheduler", "LRScheduler")
    if first not in _OPTIMIZER and not is_torchs:
        return False
    require_installed("torch", "a scheduler that takes an optimizer")
    if origin.is_class:
        step = signature_of(origin.unwrapped.step) if _has(origin, "step") else None
        if step is None or any(x.default is x.empty for x in named(step[1:]).values()):
            raise UsageError(f"the class {origin.name} needs a method step that takes no argument")
    return True


def _without_floors(binding: OptionBinding, schedule: Schedule) -> OptionBinding:
    """The parts of a chain are factors, so their own rates stay at 0."""
    chains = (names for each, names in within(schedule) if each.parts and not is_sequence(each))
    rates = [x for names in chains for x in names.values() if plain_name(x) in RATES]
    zeros = {x: None if schedule.defaults.get(x, 0) is None else 0.0 for x in rates}
    held = dict.fromkeys(zeros, "a chain has no floor") | dict(binding.held)
    return replace(binding, held=held, fixed={**zeros, **binding.fixed})


def _built(schedule: Schedule, binding: OptionBinding) -> Any:
    """What the target gives for plain options and no step, if it takes those."""
    options = ScheduleOptions(schedule, binding, False)
    keywords = binding.all_keywords(options.passed(options.plain))
    with suppress(Failure, Refusal), target_code():
        return binding.origin.value(**keywords)
    return None


def _member(library: str, name: str) -> Origin:
    """A library's class for a plain schedule, or for "sequence" or "chain"."""
    if library == "torch":
        require_installed("torch", "the torch target")
        title = {**_TORCHS, "sequence": "SequentialLR", "chain": "ChainedScheduler"}[name]
        return get_library("torch").member(f"lr_scheduler.{title}")
    title = name.title().replace("_", "").replace("Lr", "LR")
    return get_library("numpy").member(f"schedules.{title}")


def _joined(library: str, schedule: Schedule) -> Origin:
    """A function that builds the sequence from the library's classes, with its source."""
    leading, used = ["optimizer"] * (library == "torch"), {}

    def source(part: Schedule, names: Mapping[str, str]) -> str:
        kind = part.name if not part.parts else "sequence" if is_sequence(part) else "chain"
        member = _member(library, kind)
        if not part.parts:
            theirs = _their_names(member, [*part.options, "lr"], {})
            keywords = {theirs[x]: names.get(x, x) for x in theirs}
            used.update(dict.fromkeys(keywords.values()))
            return call_source(member.name, leading, keywords)
        inner = (source(each, {x: names[y] for x, y in own.items()}) for each, own in part.parts)
        listed = f"[{', '.join(inner)}]"
        if kind == "chain":
            return call_source(member.name, [listed, *leading], {})
        used[names["milestones"]] = None
        return call_source(member.name, [*leading, listed, names["milestones"]], {})

    body = source(schedule, {name: name for name in schedule.options})
    taken = (f"{x}=None" if schedule.defaults.get(x, 0) is None else x for x in used)
    definition = f"def joined({', '.join([*leading, '*', *taken])}):\n    return {body}"
    lines = (*_member(library, "sequence").imports, definition)
    defined: dict[str, Callable[..., Any]] = {}
    exec("\n".join(lines), defined)
    return Origin(defined["joined"], "joined", lines)
