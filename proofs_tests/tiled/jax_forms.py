"""Each op in jax.nn and jnp, under jit."""

from functools import cache, partial

import jax
import jax.numpy as jnp
import numpy as np
import torch


def _attention(q, k, v, **attributes):
    inputs = (x.swapaxes(1, 2) for x in (q, k, v))
    return jax.nn.dot_product_attention(*inputs, **attributes).swapaxes(1, 2)


def _layer_norm(x, weight, bias, eps):
    variance = x.var(-1, keepdims=True)
    return (x - x.mean(-1, keepdims=True)) * jax.lax.rsqrt(variance + eps) * weight + bias


def _rms_norm(x, weight, eps):
    return x * jax.lax.rsqrt(jnp.square(x).mean(-1, keepdims=True) + eps) * weight


def _cross_entropy(x, target, reduction="mean", label_smoothing=0.0):
    kept, logs = target >= 0, jax.nn.log_softmax(x)
    chosen = jnp.take_along_axis(logs, (target * kept)[:, None], 1)[:, 0]
    losses = jnp.where(kept, -(1 - label_smoothing) * chosen - label_smoothing * logs.mean(1), 0)
    return {"none": losses, "sum": losses.sum(), "mean": losses.sum() / kept.sum()}[reduction]


FORMS = {
    "attention": _attention,
    "matmul": jnp.matmul,
    "linear": lambda x, weight, bias: x @ weight.T + bias,
    "layer_norm": _layer_norm,
    "rms_norm": _rms_norm,
    "softmax": jax.nn.softmax,
    "log_softmax": jax.nn.log_softmax,
    "logsumexp": lambda x, dim: jax.nn.logsumexp(x, dim),
    "cross_entropy": _cross_entropy,
    "sum": lambda x, dim: x.sum(dim),
    "mean": lambda x, dim: x.mean(dim),
    "var": lambda x, dim, correction: x.var(dim, ddof=correction),
    "gelu": lambda x, approximate: jax.nn.gelu(x, approximate == "tanh"),
    "silu": jax.nn.silu,
}
# jax adds up the gradient of a broadcast in 16 bits (docs/findings.md), so only these VJPs, which
# have none, are correct in 16 bits.
_NO_BROADCAST = ("matmul", "sum", "mean", "gelu", "silu")


def _needs_float32(call):
    # Attention does not compile on all 16-bit calls. Squares and sums of losses overflow float16.
    overflows = call.dtype == torch.float16 and call.op.endswith(("_norm", "cross_entropy"))
    adds_narrowly = call.cotangent is not None and call.op not in _NO_BROADCAST
    return call.op == "attention" or overflows or adds_narrowly


@cache
def _jitted(op, attributes):
    function = partial(FORMS[op], **dict(attributes))

    def results(floats, indices, cotangent):
        output, vjp = jax.vjp(lambda *floats: function(*floats, *indices), *floats)
        return (output,) if cotangent is None else vjp(cotangent)

    return jax.jit(results)


def run(call):
    dtype = "float32" if _needs_float32(call) else str(call.dtype).removeprefix("torch.")

    def convert(x):
        return None if x is None else x.float().numpy().astype(jnp.dtype(dtype))

    floats = [convert(x) for x in call.inputs if x.is_floating_point()]
    indices = [x.int().numpy() for x in call.inputs if not x.is_floating_point()]
    function = _jitted(call.op, tuple(call.attributes.items()))
    results = function(floats, indices, convert(call.cotangent))
    return tuple(torch.from_numpy(np.array(x, np.float32)).to(call.dtype) for x in results)
