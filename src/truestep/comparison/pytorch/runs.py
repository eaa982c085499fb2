"""Compares precisions on copies of a torch module."""

import dataclasses
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from truestep.adapters.torch.batches import Feeder, read_batches
from truestep.comparison.measuring import compare_trials
from truestep.comparison.pytorch.copies import REFERENCE, WITNESS, ModuleSetup, require_runnable
from truestep.comparison.pytorch.dispatch import (
    FusedDropout,
    LateDraw,
    address,
    seeded,
    unfused_dropout,
)
from truestep.comparison.pytorch.trials import (
    WATCHED_STEPS,
    ModuleTrial,
    SharedInputs,
    can_evaluate,
    read_metrics,
)
from truestep.comparison.results import Comparison
from truestep.comparison.trials import DEFAULT_STEPS, MAX_STEPS, CompareOptions
from truestep.core import attributes as read
from truestep.core.errors import UsageError, some_of
from truestep.core.recipes import Recipe

_MOST_NAMED = 5
_FLOOR = (
    "Torch has no wider dtype to check float64 with. Those bits are limited by float32's own "
    "errors, so they are a floor for the reference."
)
_SAMPLED = (
    f"Kernels were watched in about {WATCHED_STEPS} steps of each run. An underflow or overflow "
    "that came and went between those, and left the loss and the weights finite, is not listed."
)
_TRAINING = "The loss cannot be had in evaluation mode, so the final metrics are in training mode."
_UNFUSED = (
    "A fused kernel would draw its own dropout mask, so every copy ran torch's plain attention "
    "and recurrent kernels. The fused ones round differently and keep less memory."
)


def compare_module(
    module: torch.nn.Module,
    batches: Any,
    options: CompareOptions,
    *,
    loss: Any,
    optimizer: Any,
    metric: Any,
    seed: Any,
    scheduler: Any,
    accumulation: Any,
    max_norm: Any,
    reference: Any,
) -> Comparison:
    require_runnable(options.recipes)
    steps, metrics = options.steps or DEFAULT_STEPS, read_metrics(metric)
    seed = read.at_least("seed", 0 if seed is None else seed, 0)
    count = read.at_least("accumulation", 1 if accumulation is None else accumulation, 1)
    if steps * count > MAX_STEPS:
        raise UsageError(f"steps times accumulation must be at most {MAX_STEPS:,}")
    max_norm = None if max_norm is None else float(read.positive("max_norm", max_norm))
    module, reference = (getattr(x, "_orig_mod", x) for x in (module, reference))  # torch.compile's
    setup = ModuleSetup(module, loss, optimizer, scheduler, reference)
    setup.check()
    device, originals = setup.device(), set(map(address, setup.tensors().values()))

    def run(job: SharedInputs) -> Comparison:
        job.has_evaluation_mode, trials = can_evaluate(job, setup), list[ModuleTrial]()
        true, witness = (
            ModuleTrial(job, setup, x, x in options.recipes, True) for x in (REFERENCE, WITNESS)
        )

        def trial_for(recipe: Recipe) -> ModuleTrial:
            trials.append(ModuleTrial(job, setup, recipe))
            return trials[-1]

        about: Any = {"subject": _subject(job, setup), "shares_code": reference is None}
        found = compare_trials(true, witness, trial_for, options, steps=steps, **about)
        notes = [_FLOOR, *[_SAMPLED] * (steps > WATCHED_STEPS), *_narrowing(true)]
        notes += [_TRAINING] * (not job.has_evaluation_mode)
        return _with_notes(found, *notes, *_unquantised(trials))

    no_autocast = torch.autocast(device.type, enabled=False)  # the caller may be inside one
    with seeded(device, seed), torch.inference_mode(False), torch.enable_grad(), no_autocast:
        feeder = Feeder(setup.module, loss)
        read_in = read_batches(batches, steps * count)
        job = SharedInputs(read_in, feeder, metrics, device, seed, originals, count, max_norm)
        try:
            return _with_shared_masks(lambda: run(job))
        except LateDraw:
            return _with_shared_masks(lambda: run(job))


def _with_shared_masks(run: Callable[[], Comparison]) -> Comparison:
    """Starts again without torch's fused kernels if one of them would draw."""
    try:
        return run()
    except FusedDropout:
        pass
    try:
        with unfused_dropout():
            return _with_notes(run(), _UNFUSED)
    except FusedDropout as error:
        raise UsageError(
            f"{error} draws a dropout mask that the copies cannot share; set its dropout to 0"
        ) from None


def _narrowing(reference: ModuleTrial) -> Iterator[str]:
    if (place := reference.narrowed_by) is not None:
        where = f" in {place.layer!r}" if place.layer else ""
        yield (
            f"Even the float64 run is narrowed, first by {place.op}{where}. Every copy shares that "
            "rounding, so no figure counts it as an error. To count it, pass a plain model as the "
            "reference."
        )


def _unquantised(trials: Sequence[ModuleTrial]) -> Iterator[str]:
    if names := list(dict.fromkeys(name for each in trials for name in each.unquantised)):
        yield (
            f"The first step used {some_of(names, _MOST_NAMED)} in no linear layer, and "
            "only linear layers are quantised."
        )


def _subject(job: SharedInputs, setup: ModuleSetup) -> str:
    count = sum(each.numel() for each in setup.parameters)
    batches = len(set(map(id, job.batches)))
    return (
        f"{type(setup.module).__name__} with {count:,} parameters, on {batches:,} "
        f"batch{'es' * (batches > 1)}, in torch {torch.__version__} on {job.device}"
    )


def _with_notes(comparison: Comparison, *notes: str) -> Comparison:
    return dataclasses.replace(comparison, notes=(*comparison.notes, *notes))
