"""Multi-head self-attention."""

import math

from truestep.core import attributes as read
from truestep.core.errors import UsageError
from truestep.core.op_table import OPS
from truestep.graph.layers import Linear
from truestep.graph.modules import Module
from truestep.graph.parameters import Parameter, uniform
from truestep.graph.values import Value, apply


class SelfAttention(Module):
    """For (..., length, embed_dim). Entries are those of `torch.nn.MultiheadAttention`."""

    def __init__(
        self, embed_dim: int, num_heads: int, *, is_causal: bool = False, bias: bool = True
    ) -> None:
        if read.count("embed_dim", embed_dim) % read.count("num_heads", num_heads):
            raise UsageError(f"embed_dim, {embed_dim}, is no multiple of num_heads, {num_heads}")
        self.num_heads, self.is_causal = num_heads, read.flag("is_causal", is_causal)
        xavier = uniform(math.sqrt(6 / (4 * embed_dim)))
        self.in_proj_weight = Parameter((3 * embed_dim, embed_dim), xavier)
        self.in_proj_bias = Parameter(3 * embed_dim) if bias else None
        self.out_proj = Linear(embed_dim, embed_dim, bias)
        self.out_proj.bias = Parameter(embed_dim) if bias else None

    def forward(self, input: Value) -> Value:
        if input.ndim < 2:
            raise UsageError(f"SelfAttention takes (..., length, embed_dim), not {input.shape}")
        heads, packed = self.num_heads, input.linear(self.in_proj_weight, self.in_proj_bias)
        split = packed.reshape(*input.shape[:-1], 3 * heads, input.shape[-1] // heads)
        by_head = split.transpose(-3, -2)
        parts = [by_head.slice(-3, at * heads, (at + 1) * heads) for at in range(3)]
        mixed = apply(OPS["scaled_dot_product_attention"], parts, {"is_causal": self.is_causal})
        result: Value = self.out_proj(mixed.transpose(-3, -2).reshape(input.shape))
        return result
