"""Compares precisions on copies of a torch module."""

import dataclasses
from collections.abc import Callable, Iterator
from typing import Any

import torch

from truestep.adapters.torch.batches import Feeder, read_batches
from truestep.comparison.measuring import compare_trials
from truestep.comparison.pytorch.copies import REFERENCE, WITNESS, ModuleSetup, require_runnable
from truestep.comparison.pytorch.dispatch import FusedDropout, address, seeded, unfused_dropout
from truestep.comparison.pytorch.trials import ModuleTrial, SharedInputs, can_evaluate, read_metrics
from truestep.comparison.results import Comparison
from truestep.comparison.trials import DEFAULT_STEPS, CompareOptions
from truestep.core import attributes as read
from truestep.core.errors import UsageError

_FLOOR = (
    "Torch has no wider dtype to check float64 with. Those bits are limited by float32's own "
    "errors, so they are a floor for the reference."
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
) -> Comparison:
    require_runnable(options.recipes)
    steps, metrics = options.steps or DEFAULT_STEPS, read_metrics(metric)
    seed = read.at_least("seed", 0 if seed is None else seed, 0)
    setup = ModuleSetup(getattr(module, "_orig_mod", module), loss, optimizer)  # from torch.compile
    setup.check()
    device, originals = setup.device(), set(map(address, setup.tensors().values()))

    def run(job: SharedInputs) -> Comparison:
        recipes = options.begin()
        job = dataclasses.replace(job, has_evaluation_mode=can_evaluate(job, setup))
        true, witness = (
            ModuleTrial(job, setup, x, x in options.recipes) for x in (REFERENCE, WITNESS)
        )
        trials, subject = (ModuleTrial(job, setup, x) for x in recipes), _subject(job, setup)
        found = compare_trials(
            true, witness, trials, steps=steps, tolerance=options.tolerance, subject=subject
        )
        return _with_notes(
            found, _FLOOR, *_narrowing(true), *[_TRAINING] * (not job.has_evaluation_mode)
        )

    no_autocast = torch.autocast(device.type, enabled=False)  # the caller may be inside one
    with seeded(device, seed), torch.inference_mode(False), torch.enable_grad(), no_autocast:
        feeder = Feeder(setup.module, loss)
        job = SharedInputs(read_batches(batches, steps), feeder, metrics, device, seed, originals)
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
            "rounding, so no figure counts it as an error."
        )


def _subject(job: SharedInputs, setup: ModuleSetup) -> str:
    count = sum(each.numel() for each in setup.parameters())
    batches = len(set(map(id, job.batches)))
    return (
        f"{type(setup.module).__name__} with {count:,} parameters, on {batches:,} "
        f"batch{'es' * (batches > 1)}, in torch {torch.__version__} on {job.device}"
    )


def _with_notes(comparison: Comparison, *notes: str) -> Comparison:
    return dataclasses.replace(comparison, notes=(*comparison.notes, *notes))
