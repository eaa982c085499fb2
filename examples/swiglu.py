"""SwiGLU (Shazeer, 2020) as an op of your own, and a torch kernel with a hand-written backward.

truestep check examples/swiglu.py:FusedSwiGLU --op examples/swiglu.py:swiglu
"""

import torch

from truestep.spec.equations import define_op, silu


@define_op
def swiglu(gate, up):
    return silu(gate) * up


class FusedSwiGLU(torch.autograd.Function):
    """It keeps only its inputs for the backward pass, and computes in at least float32."""

    @staticmethod
    def forward(ctx, gate, up):
        ctx.save_for_backward(gate, up)
        g, u = widened(gate, up)
        return (g * torch.sigmoid(g) * u).to(gate.dtype)

    @staticmethod
    def backward(ctx, grad_output):
        dy, g, u = widened(grad_output, *ctx.saved_tensors)
        s = torch.sigmoid(g)
        grad_gate = dy * u * s * (1 + g * (1 - s))
        grad_up = dy * g * s
        return grad_gate.to(grad_output.dtype), grad_up.to(grad_output.dtype)


def widened(*tensors):
    return [x.to(torch.promote_types(x.dtype, torch.float32)) for x in tensors]
