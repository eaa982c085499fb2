"""truestep's verdicts on the patched models and the loops."""

import copy

import torch

import truestep
from whole_models.models import MODELS, in_mode

MODES = ("float32", "bfloat16", "autocast")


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


def is_named(report, fault):
    """Whether the fault is the first failure, and no other module has one."""
    first, modules = report.failure, {each.module for each in report.failures}
    return modules == {fault.module} and first.phase == fault.phase
