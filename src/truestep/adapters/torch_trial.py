"""Trial steps of a user's torch optimizer, which show its habits."""

import warnings
from contextlib import nullcontext, suppress
from dataclasses import replace

import numpy as np
import torch

from truestep.adapters.inputs.actions import Group, Start
from truestep.adapters.inputs.layouts import place
from truestep.adapters.probe_options import starting_options
from truestep.adapters.torch_optimizer import TorchRun, TorchTarget
from truestep.adapters.torch_traits import Traits
from truestep.core.formats import BFLOAT16, FLOAT32, Format
from truestep.judge.arrays import Array
from truestep.judge.failure import Failure, Refusal

_NO_COMPILING = "fail_on_recompile"


def with_habits(target: TorchTarget) -> TorchTarget:
    # A step that would compile ends at once, so what else it does shows only in the next.
    for format in (FLOAT32, FLOAT32, BFLOAT16):
        target = replace(target, traits=_traits(target, format) or target.traits)
    return target


def _traits(target: TorchTarget, format: Format) -> Traits | None:
    ones, known = np.ones((3, 7), format.dtype), target.traits
    with warnings.catch_warnings(action="ignore"), torch.random.fork_rng(devices=[]):
        for options in starting_options(target.binding):
            with suppress(Failure, Refusal):
                run = target.start(Start([place(ones)], [Group(options, [0])]))
                before = torch.get_rng_state()
                compiles = _would_compile(run, ones) or known.compiles
                draws = known.draws or not torch.equal(before, torch.get_rng_state())
                return Traits(compiles, draws, run.has_tensor_rate())
    return None


def _would_compile(run: TorchRun, grad: Array) -> bool:
    has_stances = hasattr(torch.compiler, "set_stance")  # from torch 2.6
    try:
        with torch.compiler.set_stance(_NO_COMPILING) if has_stances else nullcontext():
            run.step([place(grad)])
    except Failure as failure:
        return _NO_COMPILING in str(failure.__cause__)
    return False
