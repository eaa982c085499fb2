"""Correct kernels from several origins. Each takes a call and a `random.Random`."""

from collections.abc import Callable
from functools import cache, partial
from typing import NamedTuple

import torch
from torch.nn import functional

from tiled import kernels, plain
from tiled.calls import DTYPES, autograd
from tiled.kernels.machine import Machine

_FUSED = {
    "attention": functional.scaled_dot_product_attention,
    "matmul": torch.matmul,
    "linear": functional.linear,
    "layer_norm": lambda x, weight, bias, eps: torch.layer_norm(x, x.shape[1:], weight, bias, eps),
    "rms_norm": lambda x, weight, eps: functional.rms_norm(x, x.shape[1:], weight, eps),
    "softmax": lambda x: x.softmax(-1),
    "log_softmax": lambda x: x.log_softmax(-1),
    "logsumexp": torch.logsumexp,
    "cross_entropy": functional.cross_entropy,
    "sum": torch.sum,
    "mean": torch.mean,
    "var": torch.var,
    "gelu": functional.gelu,
    "silu": functional.silu,
}


def _tiled(call, rng):
    small = call.op in ("attention", "matmul", "linear")
    columns = rng.choice([16, 32, 64, 128] if small else [128, 256, 1024, 4096])
    machine = Machine(call.dtype, rng.choice([16, 32, 64, 128]), columns, rng.choice([1, 2, 4, 8]))
    return kernels.run(machine, call)


def _widened(function, call):
    """As under autocast, for a call that torch's CPU kernel gets wrong in 16 bits."""
    return tuple(x.to(call.dtype) for x in autograd(function, call.to(torch.float32)))


def _smoothing_overflows(call):
    """torch keeps the sum of all log-probabilities in float16, though their mean would fit."""
    is_smoothed = call.attributes.get("label_smoothing")
    return is_smoothed and call.dtype == torch.float16 and call.cotangent is None


def _eager(call, rng):
    # torch has 16-bit partial sums in layer_norm's VJP and in the sum of a batch's losses.
    if call.cotangent is None:
        adds_narrowly = call.attributes.get("reduction") in ("mean", "sum")
    else:
        adds_narrowly = call.op == "layer_norm"
    run = _widened if adds_narrowly or _smoothing_overflows(call) else autograd
    return run(_FUSED[call.op], call)


@cache
def _compile(op):
    # torch's own attention would stay one opaque call.
    function = (plain.FORMS if op == "attention" else _FUSED)[op]
    return torch.compile(lambda *inputs, **named: function(*inputs, **named), dynamic=False)


def _compiled(call, rng):
    with torch._dynamo.config.patch(recompile_limit=256, fail_on_recompile_limit_hit=True):
        return (_widened if _smoothing_overflows(call) else autograd)(_compile(call.op), call)


def _jax(call, rng):
    from tiled import jax_forms

    return jax_forms.run(call)


def _on_unit(unit, dtype, a, b):
    import tensor_cores

    if a.ndim > 2:
        return torch.stack([_on_unit(unit, dtype, x, y) for x, y in zip(a, b, strict=True)])
    return tensor_cores.product(unit, a.to(dtype), b.to(dtype))


def _tensor_cores(call, rng):
    units = ["A100 f16", "H100 f16"], ["A100 bf16", "H100 bf16", "B200 bf16"]
    multiply = partial(_on_unit, rng.choice(units[call.dtype == torch.bfloat16]), call.dtype)
    # A long tile keeps the running sum inside the unit, which truncates it at each instruction.
    columns = 32 if call.op == "attention" else 256
    return kernels.run(Machine(call.dtype, 32, columns, 2, multiply), call)


class Source(NamedTuple):
    run: Callable
    share: int  # of each 100 trials
    ops: tuple = tuple(_FUSED)
    dtypes: tuple = tuple(DTYPES)
    setups: int = 0  # If it compiles, so many choices of sizes and attributes serve all its trials.
    is_slow: bool = False
    profile: str | None = None


SOURCES = {
    "tiled": Source(_tiled, 27, tuple(kernels.KERNELS)),
    "eager": Source(_eager, 24),
    "plain": Source(lambda call, rng: plain.run(call), 24),
    "compile": Source(_compiled, 10, setups=1),
    "jax": Source(_jax, 13, setups=3),
    "tensor-cores": Source(
        _tensor_cores,
        2,
        ("attention", "matmul", "linear"),
        ("float16", "bfloat16"),
        is_slow=True,
        profile="cuda",
    ),
}
