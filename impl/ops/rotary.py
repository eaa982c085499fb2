"""Rotary position embedding."""

import numpy as np

from truestep.core.families import rotated_width
from truestep.impl.numbers import Array
from truestep.impl.ops.arrays import namespace
from truestep.impl.ops.calling import op, vjp
from truestep.impl.ops.kernels import Linearized

__all__ = ["rope", "rope_vjp"]


@op
def rope(
    input: Array, cos: Array, sin: Array, interleaved: bool = False, *, repeated: bool = False
) -> Linearized:
    """Turns each pair (x, y) of features to (x·cos − y·sin, y·cos + x·sin).

    The tables have a column for each pair. If they are `repeated`, or too wide for that, they have
    one for each feature. Features that they do not reach stay as they are.
    """
    width = rotated_width([input.shape, cos.shape], {"repeated": repeated})
    if interleaved:
        first, second = np.s_[..., 0:width:2], np.s_[..., 1:width:2]
    else:
        first, second = np.s_[..., 0 : width // 2 : 1], np.s_[..., width // 2 : width : 1]
    (cos_x, cos_y), (sin_x, sin_y) = (
        (each[first], each[second]) if each.shape[-1] == width else (each, each)
        for each in (cos, sin)
    )

    def turned(values: Array, from_y: Array, from_x: Array) -> Array:
        x, y = values[first], values[second]
        result: Array = namespace(values).empty(values.shape, values.dtype)
        result[first] = x * cos_x + y * from_y
        result[second] = y * cos_y + x * from_x
        result[..., width:] = values[..., width:]
        return result

    return Linearized(turned(input, -sin_x, sin_y), lambda u: turned(u, sin_y, -sin_x), None, None)


rope_vjp = vjp(rope)
