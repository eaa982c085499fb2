"""Which op has which compiled kernel."""

import math
from collections.abc import Callable

import numba

from truestep.core.backend import Kernel
from truestep.impl.cpu import blas
from truestep.impl.fused import (
    attention,
    batch_norm,
    convolution,
    dropout,
    elementwise,
    embedding,
    losses,
    norms,
    pooling,
    products,
    rearranging,
    softmax,
)
from truestep.impl.ops.kernels import Call
from truestep.impl.simd.vectors import DOUBLE, SINGLE

_TRACED = ("multiply", "relu", "tanh", "sigmoid", "silu", "gelu")

# Each gives None for a call that it leaves to the array form.
_PLAIN: dict[str, Callable[[Call], Kernel | None]] = {
    **dict.fromkeys(_TRACED, elementwise.Traced.bind),
    "add": elementwise.Add.bind,
    "dropout": dropout.Dropout.bind,
    "embedding": embedding.Embedding,
    "reshape": rearranging.Reshape,
    "transpose": rearranging.Transpose,
    "slice": rearranging.Slice,
    "softmax": softmax.Softmax.bind,
    "log_softmax": softmax.Softmax.bind,
    "cross_entropy": losses.CrossEntropy.bind,
    "layer_norm": norms.RowNorm,
    "rms_norm": norms.RowNorm,
    "batch_norm": batch_norm.BatchNorm,
    "max_pool2d": pooling.Pool.bind,
    "avg_pool2d": pooling.Pool.bind,
}
_ON_BLAS: dict[str, Callable[[Call], Kernel | None]] = {
    "linear": products.Linear,
    "matmul": products.Matmul,
    "conv2d": convolution.Convolution,
    "scaled_dot_product_attention": attention.Attention,
}


def fused_kernel(call: Call) -> Kernel | None:
    sizes = [math.prod(each) for each in (*call.shapes, call.output_shape) if each is not None]
    if call.dtype not in (SINGLE, DOUBLE) or 0 in sizes or numba.config.DISABLE_JIT:
        return None
    has_blas = blas.LIBRARY and max(sizes).bit_length() < blas.LIBRARY.integer_bits
    bind = _PLAIN.get(call.op.name) or (_ON_BLAS.get(call.op.name) if has_blas else None)
    return bind(call) if bind else None
