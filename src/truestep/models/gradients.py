"""`check_gradients`: is the gradient that the optimizer gets the gradient of my loss?"""

import math
import sys
from collections.abc import Callable
from typing import Any

from truestep.core import attributes as read
from truestep.core.errors import UsageError
from truestep.core.formats import get_format
from truestep.judge.results import Report
from truestep.models.gradient_step import DTYPES, StepOptions


def check_gradients(
    model: Any,
    batch: Any,
    loss: Callable[..., Any] | None = None,
    max_norm: float | None = None,
    *,
    autocast: Any = None,
    micro_batches: int | None = None,
    loss_scale: float = 1.0,
    reduce_dtype: Any = None,
    params: Any = None,
    grads: Any = None,
    seed: int = 0,
) -> Report:
    """Judges a step's gradients against the true gradient of the loss on the whole batch.

    Call it after your own accumulation, unscaling, reduction over ranks and clipping, and before
    the optimizer's step. It changes nothing. Under torch.distributed every rank calls it, with the
    batch of all ranks, and gets the same report.

    For torch, `model` is a module whose `.grad`s are judged, and `batch` and `loss` are as in
    `compare`. For JAX and Flax, `model` is the function `loss_fn(params, batch)` that you
    differentiate, `params` is a pytree or an nnx module, and `grads` is what is judged.

    max_norm: the global norm that the step clipped to.
    autocast: the dtype of torch's autocast in the step. By default, that of the calling context.
    micro_batches: how many each rank added up. By default, any count up to one for each row.
    loss_scale: what the step scaled its loss by, which makes a float16 verdict sharper.
    reduce_dtype: a narrower dtype than the gradients' own, in which they were added up or sent.

    The basis is noise, and the truth is the model's own code in float64. So a wrong layer or
    custom backward is as wrong in the truth; `check_model` finds those.
    """
    options = StepOptions(
        max_norm=max_norm
        if max_norm in (None, math.inf)
        else float(read.positive("max_norm", max_norm)),
        micro_batches=None
        if micro_batches is None
        else read.at_least("micro_batches", micro_batches, 1),
        loss_scale=float(read.positive("loss_scale", loss_scale)),
        reduce_dtype=None if reduce_dtype is None else get_format(_dtype_name(reduce_dtype)),
        seed=read.at_least("seed", seed, 0),
    )
    if (torch := sys.modules.get("torch")) and isinstance(model, torch.nn.Module):
        if params is not None or grads is not None:
            raise UsageError("params and grads are for JAX; a torch model's `.grad`s are judged")
        from truestep.models.gradient_torch import check_module

        return check_module(model, batch, loss, autocast, options)
    if params is None or grads is None or "jax" not in sys.modules:
        raise UsageError(
            "model must be a torch module, or a JAX function loss_fn(params, batch) with params= "
            f"and grads=; it is a {type(model).__name__}"
        )
    if loss is not None or autocast is not None:
        raise UsageError("loss and autocast are for torch; for JAX, pass loss_fn(params, batch)")
    from truestep.models.gradient_jax import check_function

    return check_function(model, batch, params, grads, options)


def _dtype_name(dtype: Any) -> str:
    name = str(getattr(dtype, "__name__", dtype)).removeprefix("torch.")
    if name not in DTYPES:
        raise UsageError(f"reduce_dtype must be one of {', '.join(DTYPES)}, not {dtype!r}")
    return name
