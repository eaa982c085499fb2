"""Rotary position embedding. The tables of cosines and sines are inputs, with no gradient."""

import numpy as np

from truestep.core.families import rotated_width
from truestep.core.op_table import OPS
from truestep.spec.arithmetic.expression import Expression
from truestep.spec.arithmetic.tensors import select
from truestep.spec.ops.op import Gradients
from truestep.spec.ops.own import define_op


@define_op(OPS["rope"])
def rope(x: Expression, cos: Expression, sin: Expression, **layout: bool) -> Expression:
    """Each pair (a, b) of features becomes (a·cos − b·sin, b·cos + a·sin)."""
    pairs = _Pairs(x, cos, sin, **layout)
    return pairs.turned(x, pairs.sin)


class _Pairs:
    """For each feature: its partner, its cosine, and its sine with the sign that it takes."""

    def __init__(
        self, x: Expression, cos: Expression, sin: Expression, interleaved: bool, repeated: bool
    ) -> None:
        width = rotated_width([x.shape, cos.shape], {"repeated": repeated})
        features, half = np.arange(x.shape[-1]), width // 2
        self._is_turned, own = features < width, features % width
        if interleaved:
            pair, is_first, self.partner = own // 2, own % 2 == 0, own ^ 1
        else:
            pair, is_first, self.partner = own % half, own < half, (own + half) % width
        columns = own if cos.shape[-1] == width else pair
        self._cos, sin = cos[..., columns], sin[..., columns]
        self.sin = select(is_first, -sin, sin)

    def turned(self, x: Expression, sin: Expression) -> Expression:
        result = x * self._cos + x[..., self.partner] * sin
        return result if self._is_turned.all() else select(self._is_turned, result, x)


# VJP


@rope.define_vjp
def _rope_vjp(
    cotangent: Expression, x: Expression, cos: Expression, sin: Expression, **layout: bool
) -> Gradients:
    pairs = _Pairs(x, cos, sin, **layout)
    return pairs.turned(cotangent, pairs.sin[..., pairs.partner]), None, None
