"""Which op has which compiled kernel."""

import math
from collections.abc import Callable

from truestep.core.backend import Kernel
from truestep.core.op_table import ATTENTION, ATTENTION_WITH_LSE
from truestep.impl.cpu import blas
from truestep.impl.fused import (
    attention,
    convolution,
    depthwise,
    elementwise,
    indexing,
    norms,
    pooling,
    products,
    reductions,
    rotary,
    softmax,
    wide_convolution,
)
from truestep.impl.ops.kernels import KernelCall
from truestep.impl.simd.vectors import DOUBLE, SINGLE

# Each gives None for a call that it leaves to the array form.
Table = dict[str, Callable[[KernelCall], Kernel | None]]

_BINARY = ("add", "subtract", "multiply", "divide", "maximum")
_TRACED = (*_BINARY, "negate", "abs", "where", "sqrt", "relu", "tanh")
_GATED = ("swiglu", "geglu")
_LOSSES = ("mse_loss", "binary_cross_entropy_with_logits", "kl_div")
_PLAIN: Table = {
    **dict.fromkeys(_TRACED, elementwise.TracedKernel.bind),
    **dict.fromkeys(("sigmoid", "softplus", "silu", "gelu"), elementwise.bind_activation),
    **dict.fromkeys(_GATED, elementwise.bind_gated),
    "dropout": elementwise.DropoutKernel.bind,
    "embedding": indexing.EmbeddingKernel,
    "gather": indexing.GatherKernel.bind,
    "reshape": indexing.ReshapeKernel,
    "transpose": indexing.TransposeKernel,
    "slice": indexing.SliceKernel,
    "softmax": softmax.SoftmaxKernel,
    "log_softmax": softmax.SoftmaxKernel,
    "cross_entropy": softmax.CrossEntropyKernel.bind,
    "layer_norm": norms.RowNormKernel,
    "rms_norm": norms.RowNormKernel,
    "batch_norm": norms.BatchNormKernel,
    "group_norm": norms.GroupNormKernel,
    "rope": rotary.RopeKernel,
    "max_pool2d": pooling.PoolKernel.bind,
    "avg_pool2d": pooling.PoolKernel.bind,
}
# In float64, NumPy's pairwise sums and its own exp and log are more accurate than ours.
_FOR_FLOAT32: Table = {
    **dict.fromkeys(("exp", "log"), elementwise.TracedKernel.bind),
    **dict.fromkeys((*_BINARY, "power"), elementwise.bind_broadcast),
    **dict.fromkeys(("sum", "mean", "var", "max", "logsumexp"), reductions.bind),
    **dict.fromkeys(_LOSSES, elementwise.bind_loss),
}
_ON_BLAS: Table = {
    "linear": products.LinearKernel,
    "matmul": products.MatmulKernel,
    "conv2d": lambda call: (
        wide_convolution.WideConvolutionKernel.bind(call)
        or depthwise.DepthwiseKernel.bind(call)
        or convolution.ConvolutionKernel(call)
    ),
    **dict.fromkeys((ATTENTION.name, ATTENTION_WITH_LSE.name), attention.AttentionKernel.bind),
}


def fused_kernel(call: KernelCall) -> Kernel | None:
    sizes = [math.prod(each) for each in (*call.shapes, call.output_shape) if each is not None]
    if call.dtype not in (SINGLE, DOUBLE) or 0 in sizes:
        return None
    has_blas = blas.LIBRARY and max(sizes).bit_length() < blas.LIBRARY.integer_bits
    name = call.op.name
    bind = (_FOR_FLOAT32.get(name) if call.dtype == SINGLE else None) or _PLAIN.get(name)
    bind = bind or (_ON_BLAS.get(name) if has_blas else None)
    return bind(call) if bind else None
