"""`truestep.check_model`, which can be imported where torch is not installed."""

import sys
from collections.abc import Callable
from typing import Any

from truestep.core.errors import UsageError
from truestep.core.files import PathLike
from truestep.core.profiles import Profile
from truestep.models.report import ModelReport


def check_model(
    model: Any,
    batch: Any,
    loss: Callable[..., Any] | None = None,
    reference: Any = None,
    *,
    profile: Profile | str | None = None,
    seed: int = 0,
    cases: PathLike | None = ".",
) -> ModelReport:
    """Runs `loss(model(batch))` and its backward, and judges each module on what it was given.

    A module's spec is its own forward, read as exact equations, or that of the module of the same
    name in `reference`. `batch` and `loss` are as in `compare`; the default loss is the output's
    `.loss`, or the output. The first failing call is saved in the folder `cases`. The model's
    gradients and buffers are left as they were.
    """
    torch = sys.modules.get("torch")
    given = {"model": model, "reference": model if reference is None else reference}
    for name, each in given.items():
        if not (torch and isinstance(each, torch.nn.Module)):
            raise UsageError(f"the {name} must be a torch.nn.Module, not {type(each).__name__}")
        if any(isinstance(x, torch.jit.ScriptModule) for x in each.modules()):
            raise UsageError(
                f"the {name} holds TorchScript, whose calls cannot be seen; give the eager one"
            )
    if not (loss is None or callable(loss)):
        raise UsageError(f"the loss must be a function, not {type(loss).__name__}")
    from truestep.models.torch_model import judge_model

    return judge_model(model, batch, loss, reference, profile, seed, cases)
