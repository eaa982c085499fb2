"""The targets for each subject of this package: ours, torch's or a user's."""

import os
import warnings
from collections.abc import Iterator
from dataclasses import replace

from truestep.adapters.binding import Interface, Names, bind_options
from truestep.adapters.devices import current_device, require_cpu
from truestep.adapters.libraries import PATH_FLAGS, chosen_paths, get_library
from truestep.adapters.loading import OTHER_SUBJECTS, Origin, is_subclass, require_installed
from truestep.adapters.users.callee import likely_libraries
from truestep.core import attributes as read
from truestep.core.errors import UsageError
from truestep.core.formats import FLOAT32
from truestep.core.options import Options
from truestep.core.profiles import resolve_profile
from truestep.judge.failure import Failure, Refusal
from truestep.spec.optim import gradients
from truestep.spec.optim.schedules import DIALECTS, SCHEDULES
from truestep.spec.optim.sequences import get_schedule, is_joined
from truestep.suite.loop import accumulation_row, clipping_row, schedule_targets
from truestep.suite.loop.base import LoopTarget, with_defaults
from truestep.suite.loop.scaling_row import ScalingRow
from truestep.suite.loop.schedule_row import OMISSIONS as OMISSIONS
from truestep.suite.request import NotOffered
from truestep.suite.row import RowTarget, Setup

NAMES = tuple(each for each in OTHER_SUBJECTS if each != "lbfgs")
_OURS = {
    "clip_grad_norm": "clip_grad_norm",
    "accumulation": "Accumulator",
    "loss_scaling": "LossScaler",
}
# The path that torch has beside its loop.
_TORCH_PATHS = {"clip_grad_norm": "foreach", "loss_scaling": "fused"}
_PLAIN = {"clip_grad_norm": clipping_row.PLAIN, "accumulation": accumulation_row.PLAIN}
_NO_RESULT = 3


def offered(library: str) -> tuple[str, ...]:
    others = {"numpy": tuple(_OURS), "torch": tuple(_TORCH_PATHS)}.get(library, ())
    return (*schedule_targets.offered(library), *others)


def option_names(name: str) -> tuple[str, ...]:
    """What `--set` can hold."""
    subject, _ = _split(name)
    if _is_schedule(subject):
        return ("lr", *get_schedule(subject).options)
    others = {
        "clip_grad_norm": ("max_norm",),
        "loss_scaling": tuple(gradients.SCALING_OPTIONS.options),
    }
    return others.get(subject, ())


def loop_targets(
    source: str | Origin, name: str, settings: Options, renames: Names
) -> list[RowTarget]:
    """`name` is one of `NAMES`, with or without `@dialect`, or a sequence of schedules."""
    subject, dialect = _split(name)
    if _is_schedule(subject):
        return [schedule_targets.schedule_target(source, name, settings, renames)]
    if isinstance(source, Origin):
        ranks = read.at_least("ranks", settings.get("ranks", 1), 1) if subject in _PLAIN else 1
        own = {name: x for name, x in settings.items() if name != "ranks" or subject not in _PLAIN}
        return [_with_library(_on_ranks(_target(source, subject, dialect, own, renames), ranks))]
    if source == "torch":
        return list(_torchs(subject, settings, renames))
    return [
        _target(get_library("numpy").member(_OURS[subject]), subject, dialect, settings, renames)
    ]


def _is_schedule(subject: str) -> bool:
    return subject in SCHEDULES or is_joined(subject)


def _split(name: str) -> tuple[str, str]:
    subject, at, dialect = name.partition("@")
    if is_joined(subject) or any(each.startswith(f"{subject}@") for each in DIALECTS):
        get_schedule(name)
        return subject, dialect
    if at and subject != "clip_grad_norm":
        raise UsageError(f"{subject} has no dialects")
    return subject, gradients.read_clipping_dialect(dialect if at else None)


def _torchs(subject: str, settings: Options, renames: Names) -> Iterator[RowTarget]:
    torch = require_installed("torch", "the torch target")
    own = {name: x for name, x in settings.items() if name not in PATH_FLAGS}
    asked = chosen_paths(settings)
    paths = [each for each in asked if each in ("loop", _TORCH_PATHS[subject])]
    for path in () if paths else asked:
        yield NotOffered(f"torch's {subject} has no {path} path", subject, path)
    for path in paths:
        if subject == "clip_grad_norm":
            origin = Origin(torch.nn.utils.clip_grad_norm_, "torch.nn.utils.clip_grad_norm_", ())
            target = _target(origin, subject, "torch", own | {"foreach": path != "loop"}, renames)
            yield replace(target, library="torch", variant=path, reads_grad=True)
        else:
            origin = Origin(torch.amp.GradScaler, "torch.amp.GradScaler", ())
            yield replace(_scaler(origin, own, renames), variant=path)


def _target(
    origin: Origin, subject: str, dialect: str, settings: Options, renames: Names
) -> LoopTarget:
    if subject == "loss_scaling":
        return _scaler(origin, settings, renames)
    if subject == "accumulation":
        _require_methods(origin, "add", "take")
        leading = () if origin.is_class else ("batches", "counts")
        interface = Interface(subject, leading, {}, optional=("window",))
        binding = with_defaults(bind_options(origin, interface, settings, renames), {})
        return LoopTarget(subject, accumulation_row.AccumulationRow, binding)
    interface = Interface(
        subject, ("grads",), {"max_norm": None}, lambda _, x: read.positive("max_norm", x)
    )
    binding = with_defaults(bind_options(origin, interface, settings, renames), {})
    return LoopTarget(subject, clipping_row.ClippingRow, binding, dialect=dialect)


def _scaler(origin: Origin, settings: Options, renames: Names) -> LoopTarget:
    if not origin.is_class:
        raise UsageError(f"a loss scaler must be a class, and {origin.name} is not one")
    _require_methods(origin, "step")
    is_torch = is_subclass(origin.unwrapped, "torch.amp", "GradScaler")
    declared = gradients.SCALING_OPTIONS
    interface = Interface(
        "loss_scaling",
        (),
        dict.fromkeys(declared.options),
        lambda name, value: declared.resolve({name: value})[name],
    )
    settings = {"device": current_device(), **settings} if is_torch else settings
    binding = with_defaults(bind_options(origin, interface, settings, renames), declared.defaults)
    return LoopTarget("loss_scaling", ScalingRow, binding, "torch" if is_torch else "numpy")


def _require_methods(origin: Origin, *methods: str) -> None:
    """A class must have these."""
    for name in methods if origin.is_class else ():
        if not callable(getattr(origin.unwrapped, name, None)):
            raise UsageError(f"the class {origin.name} has no method {name}")


def _on_ranks(target: LoopTarget, ranks: int) -> LoopTarget:
    if ranks == 1:
        return target
    require_cpu("a function on several ranks")
    torch = require_installed("torch", "a check on several ranks")
    if target.binding.origin.is_class:
        raise UsageError("on several ranks, the target must be a function and not a class")
    if not hasattr(os, "fork") or not torch.distributed.is_available():
        raise UsageError("a check on several ranks needs fork and torch.distributed")
    if torch.distributed.is_initialized():
        raise UsageError("the check starts its own ranks, so run it outside torch.distributed")
    return replace(target, ranks=ranks, variant=f"{ranks} ranks")


def _with_library(target: LoopTarget) -> LoopTarget:
    """The first library on whose arrays a plain call gives a result, right or wrong."""
    if target.subject not in _PLAIN:
        return target
    problems = []
    libraries = ["torch"] if target.ranks > 1 else likely_libraries(target.binding.origin)
    for library in (each for each in libraries if each != "jax"):
        ways = [replace(target, library=library)]
        if (library, target.subject) == ("torch", "clip_grad_norm"):
            ways.append(replace(target, library=library, reads_grad=True))
        tried = [(each, *_try_out(each)) for each in ways]
        best, rank, problem = min(tried, key=lambda each: each[1])
        if rank < _NO_RESULT:
            return best
        problems.append(f"on {library} arrays, {problem}")
    raise UsageError(f"{target.binding.origin.name} is no {target.subject}: {problems[0]}")


def _try_out(target: LoopTarget) -> tuple[int, str]:
    """How well a plain call went, from 0 for the best, and what was wrong."""
    setup = Setup(resolve_profile(None, FLOAT32), 0, frozenset(), False)
    try:
        with warnings.catch_warnings(action="ignore"):
            target.row(target, setup).try_out(_PLAIN[target.subject])
    except Refusal:
        pass
    except Failure as failure:
        if failure.kind in ("raised", "type"):
            return _NO_RESULT, failure.problem
        is_unchanged = failure.violation and failure.violation.got == failure.inputs.get("grad")
        return 2 if is_unchanged else 1, failure.problem
    return 0, ""
