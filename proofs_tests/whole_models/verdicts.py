"""truestep's verdicts on the patched models and the loops."""

import copy

import torch

import truestep
from whole_models.models import MODELS, in_mode

MODES = ("float32", "bfloat16", "autocast")
# torch adds these layers' gradients up in 16 bits, as the findings show.
SUMMING = (torch.nn.Embedding, torch.nn.LayerNorm, torch.nn.MaxPool2d)


def of_model(name, mode, seed=0):
    model, batch, context = in_mode(*MODELS[name](seed), mode)
    with context:
        return truestep.check_model(model, batch, cases=None)


def of_patch(patch, mode, has_reference, seed=0):
    model, batch = MODELS[patch.model](seed)
    patch.prepare(model)
    reference = in_mode(copy.deepcopy(model), batch, mode)[0] if has_reference else None
    patch.plant(model)
    model, batch, context = in_mode(model, batch, mode)
    torch.manual_seed(seed)
    with context:
        return truestep.check_model(model, batch, reference=reference, cases=None)


def of_loop(loop, mode, seed=0):
    model, batch, context = in_mode(*MODELS[loop.model](seed), mode)
    with context:
        loop.run(model, batch)
        return truestep.check_gradients(model, batch, lambda out: out.loss, loop.max_norm)


def failures_of(report, name, patched=None):
    """In order, and without those findings in the modules that are not `patched`."""
    modules = dict(MODELS[name]()[0].named_modules())
    return [
        (row.subject, row.variant)
        for row in report.results
        if row.verdict == "fail"
        and not (
            (row.variant, row.dtype) == ("backward", "bfloat16")
            and isinstance(modules.get(row.subject), SUMMING)
            and row.subject != patched
        )
    ]


def is_named(report, fault):
    """Whether its module alone fails, and first in its phase."""
    found = failures_of(report, fault.model, fault.module)
    return {name for name, _ in found} == {fault.module} and found[0][1] == fault.phase
