"""Each op written out in eager torch, with every intermediate in the dtype of its inputs."""

import math

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from tiled.calls import autograd


def softmax(x, dim=-1):
    weights = (x - x.detach().amax(dim, keepdim=True)).exp()
    return weights / weights.sum(dim, keepdim=True)


def log_softmax(x, dim=-1):
    shifted = x - x.detach().amax(dim, keepdim=True)
    return shifted - shifted.exp().sum(dim, keepdim=True).log()


def logsumexp(x, dim):
    top = x.detach().amax(dim, keepdim=True)
    return (x - top).exp().sum(dim).log() + top.squeeze(dim)


def attention(q, k, v, is_causal=False, scale=None):
    scores = q @ k.mT * (scale or q.shape[-1] ** -0.5)
    if is_causal:
        scores = scores.masked_fill(torch.ones(scores.shape[-2:], dtype=bool).triu(1), -math.inf)
    return scores.softmax(-1) @ v


def var(x, dim, correction=1):
    return (x - x.mean(dim, keepdim=True)).square().sum(dim) / (x.shape[dim] - correction)


def rms_norm(x, weight, eps):
    return x * (x.square().mean(-1, keepdim=True) + eps).rsqrt() * weight


def layer_norm(x, weight, bias, eps):
    return rms_norm(x - x.mean(-1, keepdim=True), weight, eps) + bias


def cross_entropy(x, target, reduction="mean", label_smoothing=0.0, ignore_index=-100):
    kept, logs = target != ignore_index, log_softmax(x)
    losses = -logs.gather(1, (target * kept)[:, None])[:, 0]
    if label_smoothing:
        losses = (1 - label_smoothing) * losses - label_smoothing * logs.mean(1)
    losses = losses * kept
    if reduction == "none":
        return losses
    return losses.sum() / int(kept.sum()) if reduction == "mean" else losses.sum()


def gelu(x, approximate="none"):
    if approximate == "tanh":
        return 0.5 * x * (1 + (math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)).tanh())
    return 0.5 * x * (1 + (x / math.sqrt(2)).erf())


FORMS = {
    "attention": attention,
    "matmul": torch.matmul,
    "linear": lambda x, weight, bias: x @ weight.T + bias,
    "layer_norm": layer_norm,
    "rms_norm": rms_norm,
    "softmax": softmax,
    "log_softmax": log_softmax,
    "logsumexp": logsumexp,
    "cross_entropy": cross_entropy,
    "sum": torch.sum,
    "mean": lambda x, dim: x.sum(dim) / x.shape[dim],
    "var": var,
    "gelu": gelu,
    "silu": lambda x: x * x.sigmoid(),
}


class _Overflows(TorchDispatchMode):
    seen = False

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        if isinstance(result, torch.Tensor) and "masked_fill" not in str(function):
            given = (x for x in args if isinstance(x, torch.Tensor))
            self.seen |= bool(result.isinf().any()) and not any(x.isinf().any() for x in given)
        return result


def run(call):
    """Code that overflows float16 on the way is not correct, so such a call runs in float32."""
    if call.dtype != torch.float16:
        return autograd(FORMS[call.op], call)
    with _Overflows() as overflows:
        results = autograd(FORMS[call.op], call)
    return tuple(x.half() for x in run(call.to(torch.float32))) if overflows.seen else results


def exact(call):
    return run(call.to(torch.float64))
