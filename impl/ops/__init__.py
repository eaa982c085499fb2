"""Ops on NumPy arrays, each with its vector-Jacobian product.

`<name>_vjp(cotangent, *inputs, **attributes)` gives a tuple with one new array for each input.
"""

from truestep.impl.ops.elementwise import (
    add,
    add_vjp,
    divide,
    divide_vjp,
    multiply,
    multiply_vjp,
    negate,
    negate_vjp,
    power,
    power_vjp,
    relu,
    relu_vjp,
    subtract,
    subtract_vjp,
)
from truestep.impl.ops.linear import matmul, matmul_vjp
from truestep.impl.ops.reductions import sum, sum_vjp

__all__ = [
    "add",
    "add_vjp",
    "divide",
    "divide_vjp",
    "matmul",
    "matmul_vjp",
    "multiply",
    "multiply_vjp",
    "negate",
    "negate_vjp",
    "power",
    "power_vjp",
    "relu",
    "relu_vjp",
    "subtract",
    "subtract_vjp",
    "sum",
    "sum_vjp",
]
