"""Two RMS norms with a hand-written backward. On activations near 1, `allclose` takes both.

truestep check examples/my_rms_norm.py:Right --op rms_norm
truestep check examples/my_rms_norm.py:Wrong --op rms_norm
"""

import torch


def gradients(grad, normed, w, scale):
    scaled = grad * w
    dx = scale * (scaled - normed * (scaled * normed).mean(-1, keepdim=True))
    return dx, (grad * normed).sum_to_size(w.shape), None


def wide(tensor):
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


def inverse_rms(x, eps):
    return torch.rsqrt(x.square().mean(-1, keepdim=True) + eps)


class Right(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, w, eps):
        ctx.save_for_backward(x, w)
        ctx.eps = eps
        return (wide(x) * inverse_rms(wide(x), eps) * w).to(x.dtype)

    @staticmethod
    def backward(ctx, grad):
        x, w = map(wide, ctx.saved_tensors)
        scale = inverse_rms(x, ctx.eps)
        return gradients(wide(grad), x * scale, w, scale)


class Wrong(Right):
    @staticmethod
    def backward(ctx, grad):
        x, w = map(wide, ctx.saved_tensors)
        scale = inverse_rms(x, 0.0)  # recomputed without ε
        return gradients(wide(grad), x * scale, w, scale)
