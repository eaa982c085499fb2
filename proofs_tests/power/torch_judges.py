"""The usual tests, at their default tolerances: `assert_close` against torch, and `gradcheck`."""

from typing import Any

import torch

from power.op_runs import Call
from power.trials import Outputs, Run, Trial
from truestep.adapters.inputs.layouts import place
from truestep.adapters.torch import LIBRARY as TORCH
from truestep.core.signatures import OpSignature
from truestep.judge.arrays import Array


def is_close(run: Run, trial: Trial, expected: Outputs) -> bool | None:
    """None if the code was not written for this trial."""
    try:
        for name, got in run(trial).items():
            torch.testing.assert_close(_tensor(got), _tensor(expected[name]), equal_nan=True)
    except NotImplementedError:
        return None
    except Exception:  # a mutant can raise anything
        return False
    return True


def passes_gradcheck(op: OpSignature, call: Call, trial: Trial) -> bool | None:
    roles = op.roles_of(trial.arrays[:-1])
    reals = [at for at, role in enumerate(roles) if role == "real"]

    def inputs(tensors: Any) -> list[Array | None]:
        moved = {at: each.detach().numpy() for at, each in zip(reals, tensors, strict=True)}
        return [moved.get(at, each) for at, each in enumerate(trial.arrays[:-1])]

    class Op(torch.autograd.Function):
        @staticmethod
        def forward(context: Any, *tensors: torch.Tensor) -> torch.Tensor:
            context.save_for_backward(*tensors)
            return torch.tensor(call(inputs(tensors), None, trial.options)[0])

        @staticmethod
        def backward(context: Any, *cotangents: torch.Tensor) -> Any:
            with torch.enable_grad():  # the code under test may use autograd itself
                gradients = call(
                    inputs(context.saved_tensors), cotangents[0].numpy(), trial.options
                )
            return tuple(torch.tensor(gradients[at]) for at in reals)

    tensors = [torch.tensor(trial.arrays[at], requires_grad=True) for at in reals]
    try:
        return torch.autograd.gradcheck(Op.apply, tensors)
    except NotImplementedError:
        return None
    except Exception:
        return False


def _tensor(values: Array) -> torch.Tensor:
    return TORCH.array(place(values))
