"""A fused SwiGLU with a slip in its backward, beside the plain version that it should equal."""

import torch

TILE = 256


def reference(gate, up):
    return torch.nn.functional.silu(gate) * up


class FusedSwiGLU(torch.autograd.Function):
    @staticmethod
    def forward(context, gate, up):
        context.save_for_backward(gate, up)
        return (gate.float() * gate.float().sigmoid() * up).to(gate.dtype)

    @staticmethod
    def backward(context, grad):
        gate, up = (each.float() for each in context.saved_tensors)
        s = gate.sigmoid()
        by_gate, width = torch.zeros_like(gate), gate.shape[-1]
        for start in range(0, max(width // TILE, 1) * TILE, TILE):  # it should round up
            tile = (..., slice(start, start + TILE))
            by_gate[tile] = (grad * up * s * (1 + gate * (1 - s)))[tile]
        return by_gate.to(grad.dtype), (grad * gate * s).to(grad.dtype)


kernel = FusedSwiGLU.apply


def example():
    return [torch.randn(8, 1100, dtype=torch.bfloat16, requires_grad=True) for _ in range(2)]
