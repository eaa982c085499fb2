"""Fused layers with their own backward passes. Each is right unless it is given a `flaw`."""

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd import Function

from whole_models.models import IGNORED


def wide(x):
    return x.to(torch.promote_types(x.dtype, torch.float32))


def silu_slope(x):
    return x.sigmoid() * (1 + x * (1 - x.sigmoid()))


def rotate_half(x):
    first, second = x.chunk(2, -1)
    return torch.cat((-second, first), -1)


class RMSNorm(Function):
    @staticmethod
    def forward(ctx, x, weight, eps, offset, flaw):
        inverse = (wide(x).square().mean(-1, keepdim=True) + eps).rsqrt()
        ctx.save_for_backward(x, weight, inverse)
        ctx.offset, ctx.flaw = offset, flaw
        return (x * inverse * (offset + wide(weight))).to(x.dtype)

    @staticmethod
    def backward(ctx, grad):
        x, weight, inverse = ctx.saved_tensors
        unit = x * inverse
        scaled = grad * (wide(weight) + (0 if ctx.flaw == "no offset" else ctx.offset))
        if ctx.flaw != "no projection":
            scaled = scaled - unit * (scaled * unit).mean(-1, keepdim=True)
        rows = (grad * unit).flatten(0, -2)
        if ctx.flaw == "last block":
            rows = rows[: len(rows) // 20 * 20]
        return scaled * inverse, rows.sum(0), None, None, None


class CentredNorm(Function):
    """Layer norm or batch norm, before its weight and bias."""

    @staticmethod
    def forward(ctx, x, dims, eps, flaw):
        variance, mean = torch.var_mean(wide(x), dims, correction=0, keepdim=True)
        inverse = (variance + eps).rsqrt()
        ctx.save_for_backward(x, mean, inverse)
        ctx.dims, ctx.flaw = dims, flaw
        return (x - mean) * inverse

    @staticmethod
    def backward(ctx, grad):
        x, mean, inverse = ctx.saved_tensors
        unit = (x - mean) * inverse
        along = 0 if ctx.flaw == "constant" else unit * (grad * unit).mean(ctx.dims, keepdim=True)
        centre = 0 if ctx.flaw in ("constant", "no mean") else grad.mean(ctx.dims, keepdim=True)
        return (grad - centre - along) * inverse, None, None, None


class SwiGLU(Function):
    @staticmethod
    def forward(ctx, gate, up, flaw):
        ctx.save_for_backward(gate, up)
        ctx.flaw = flaw
        out = (F.silu(wide(gate)) * up).to(gate.dtype)
        # A kernel writes through a pointer, which autograd's version counter does not see.
        if flaw == "overwrites":
            up.data.copy_(out)
        return out

    @staticmethod
    def backward(ctx, grad):
        gate, up = map(wide, ctx.saved_tensors)
        slope = gate.sigmoid() if ctx.flaw == "sigmoid" else silu_slope(gate)
        return grad * up * slope, grad * F.silu(gate), None


class Pointwise(Function):
    @staticmethod
    def forward(ctx, x, function, slope):
        ctx.save_for_backward(x)
        ctx.slope = slope
        return function(x)

    @staticmethod
    def backward(ctx, grad):
        return grad * ctx.slope(wide(*ctx.saved_tensors)), None, None


class Rotary(Function):
    @staticmethod
    def forward(ctx, x, cos, sin, flaw):
        ctx.save_for_backward(cos, sin if flaw == "same direction" else -sin)
        return x * cos + rotate_half(x) * sin

    @staticmethod
    def backward(ctx, grad):
        cos, sin = ctx.saved_tensors
        return grad * cos + rotate_half(grad) * sin, None, None, None


class Dropout(Function):
    @staticmethod
    def forward(ctx, x, p, flaw):
        mask = F.dropout(torch.ones_like(x), p)
        ctx.save_for_backward(mask)
        ctx.p, ctx.flaw = p, flaw
        return x * mask

    @staticmethod
    def backward(ctx, grad):
        (mask,) = ctx.saved_tensors
        if ctx.flaw == "another mask":
            mask = F.dropout(torch.ones_like(mask), ctx.p)
        return grad * (mask != 0 if ctx.flaw == "no scale" else mask), None, None


class Lookup(Function):
    @staticmethod
    def forward(ctx, weight, ids, flaw):
        ctx.save_for_backward(weight, ids)
        ctx.flaw = flaw
        return weight[ids]

    @staticmethod
    def backward(ctx, grad):
        weight, ids = ctx.saved_tensors
        total, ids, grad = torch.zeros_like(weight), ids.flatten(), grad.flatten(0, -2)
        if ctx.flaw != "stores":
            return total.index_add_(0, ids, grad), None, None
        for token, row in zip(ids.tolist(), grad, strict=True):
            total[token] = row
        return total, None, None


class LinearCrossEntropy(Function):
    """Takes its gradients in the forward pass, by chunks, so that no logits are kept."""

    @staticmethod
    def forward(ctx, hidden, weight, labels, flaw):
        count = (labels != IGNORED).sum()
        loss, to_hidden, to_weight = 0, [], torch.zeros_like(wide(weight))
        for x, y in zip(hidden.split(64), labels.split(64), strict=True):
            logs = wide(x @ weight.T).log_softmax(-1)
            loss = loss + F.nll_loss(logs, y, reduction="sum")
            slope = logs.exp() - F.one_hot(y.clamp(min=0), len(weight))
            if flaw != "ignored rows":
                slope = slope * (y != IGNORED)[:, None]
            slope = (slope / count).to(x.dtype)
            to_hidden.append(slope @ weight)
            to_weight += slope.T @ x
        ctx.save_for_backward(torch.cat(to_hidden), to_weight)
        return loss / count

    @staticmethod
    def backward(ctx, grad):
        return *(grad * each for each in ctx.saved_tensors), None, None


def custom_op(name, function, slope):
    @torch.library.custom_op(f"whole_models::{name}", mutates_args=())
    def op(x: Tensor) -> Tensor:
        return function(x)

    def save(ctx, inputs, output):
        ctx.save_for_backward(*inputs)

    op.register_fake(torch.empty_like)
    op.register_autograd(lambda ctx, g: g * slope(wide(*ctx.saved_tensors)), setup_context=save)
    return op


def gelu_slope(x):
    return torch.special.ndtr(x) + x * (-x * x / 2).exp() / (2 * torch.pi) ** 0.5


def quick_gelu_slope(x):
    return silu_slope(1.702 * x)


gelu_op = custom_op("gelu", F.gelu, gelu_slope)
gelu_op_with_quick_slope = custom_op("gelu_v2", F.gelu, quick_gelu_slope)
silu_op_with_slope_at_output = custom_op("silu", F.silu, lambda x: silu_slope(F.silu(x)))
quick_gelu_op = custom_op("gelu_v3", lambda x: F.silu(1.702 * x) / 1.702, quick_gelu_slope)
