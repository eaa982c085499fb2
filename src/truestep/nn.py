"""The usual layers, and what it takes to write one.

Arguments, entry names and initial distributions are torch's.
"""

import math
from collections.abc import Sequence
from typing import Any, ClassVar

from truestep.core import attributes as read
from truestep.core.errors import UsageError
from truestep.core.op_table import OPS
from truestep.core.shapes import Shape
from truestep.graph.modules import Module, Parameter, Sequential, Statistic, normal, uniform
from truestep.graph.values import Value, active_tracer, apply, by_mode, random_mask

__all__ = [
    "GELU",
    "AvgPool2d",
    "BatchNorm",
    "Conv2d",
    "Dropout",
    "Embedding",
    "Flatten",
    "LayerNorm",
    "Linear",
    "LogSoftmax",
    "MaxPool2d",
    "Module",
    "Parameter",
    "RMSNorm",
    "ReLU",
    "SelfAttention",
    "Sequential",
    "SiLU",
    "Sigmoid",
    "Softmax",
    "Softplus",
    "Statistic",
    "Tanh",
    "by_mode",
    "normal",
    "random_mask",
    "uniform",
]


class _Op(Module):
    """One op. Its attributes are checked when the layer is made."""

    op: ClassVar[str]

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        self._attributes = OPS[self.op].resolve(OPS[self.op].split((0, *args), kwargs)[1])

    def forward(self, input: Any) -> Value:
        return apply(OPS[self.op], (input, *self._operands()), self._attributes)

    def _operands(self) -> Sequence[Value | None]:
        return ()


class _Affine(_Op):
    """An op of its input, a weight and perhaps a bias."""

    weight: Parameter | None
    bias: Parameter | None

    def __init__(self, **attributes: Any) -> None:
        self._attributes = OPS[self.op].resolve(attributes)

    def _operands(self) -> Sequence[Value | None]:
        return self.weight, self.bias

    def _draw(self, shape: Shape, bias: bool) -> None:
        init = uniform(math.prod(shape[1:]) ** -0.5)
        self.weight = Parameter(shape, init)
        self.bias = Parameter(shape[0], init) if read.flag("bias", bias) else None

    def _start_as_identity(self, shape: Any, weight: bool, bias: bool) -> None:
        self.weight = Parameter(shape, 1) if weight else None
        self.bias = Parameter(shape, 0) if weight and bias else None


class Linear(_Affine):
    op = "linear"

    def __init__(self, in_features: int, out_features: int, bias: bool = True) -> None:
        super().__init__()
        rows = read.count("out_features", out_features)
        self._draw((rows, read.count("in_features", in_features)), bias)


class Conv2d(_Affine):
    op = "conv2d"

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: int | Shape,
        stride: int | Shape = 1,
        padding: int | Shape | str = 0,
        dilation: int | Shape = 1,
        groups: int = 1,
        bias: bool = True,
    ) -> None:
        super().__init__(stride=stride, padding=padding, dilation=dilation, groups=groups)
        for name, channels in (("in_channels", in_channels), ("out_channels", out_channels)):
            if read.count(name, channels) % groups:
                raise UsageError(f"{name}, {channels}, is no multiple of groups, {groups}")
        kernel = read.pair(1)("kernel_size", kernel_size)
        self._draw((out_channels, in_channels // groups, *kernel), bias)


class Embedding(_Op):
    op = "embedding"

    def __init__(
        self, num_embeddings: int, embedding_dim: int, padding_idx: int | None = None
    ) -> None:
        rows = read.count("num_embeddings", num_embeddings)
        shape = (rows, read.count("embedding_dim", embedding_dim))
        self._attributes = {"padding_idx": padding_idx}
        OPS[self.op].output_shape([(), shape], self._attributes)
        self.weight = Parameter(shape, self._draw)

    def _operands(self) -> Sequence[Value | None]:
        return (self.weight,)

    def _draw(self, generator: Any, shape: Shape) -> Any:
        values = normal()(generator, shape)
        if (row := self._attributes["padding_idx"]) is not None:
            values[row] = 0
        return values


class LayerNorm(_Affine):
    op = "layer_norm"

    def __init__(
        self,
        normalized_shape: int | Shape,
        eps: Any = 1e-5,
        elementwise_affine: bool = True,
        bias: bool = True,
    ) -> None:
        super().__init__(normalized_shape=normalized_shape, eps=eps)
        self._start_as_identity(normalized_shape, elementwise_affine, bias)


class RMSNorm(_Affine):
    """Unlike torch's, the default `eps` is the same in every format."""

    op = "rms_norm"

    def __init__(
        self, normalized_shape: int | Shape, eps: Any = 1e-6, elementwise_affine: bool = True
    ) -> None:
        super().__init__(normalized_shape=normalized_shape, eps=eps)
        self._start_as_identity(normalized_shape, elementwise_affine, False)

    def _operands(self) -> Sequence[Value | None]:
        return (self.weight,)


class BatchNorm(_Affine):
    """For (N, C, ...) of any rank. The running variance is the unbiased one."""

    op = "batch_norm"

    def __init__(
        self, num_features: int, eps: Any = 1e-5, momentum: Any = 0.1, affine: bool = True
    ) -> None:
        super().__init__(eps=eps)
        self.momentum = read.probability("momentum", momentum)
        self._start_as_identity(read.count("num_features", num_features), affine, True)
        self.running_mean = Statistic(num_features, 0)
        self.running_var = Statistic(num_features, 1)

    def forward(self, input: Any) -> Value:
        op, affine = OPS[self.op], self._operands()
        fixed = apply(op, (input, self.running_mean, self.running_var, *affine), self._attributes)
        try:
            fresh = apply(op, (input, None, None, *affine), {**self._attributes, "training": True})
        except UsageError as error:
            # A batch of one can still be evaluated.
            active_tracer(self.op).cannot_train = str(error)
            return by_mode(fixed, fixed)
        others = {"dim": (0, *range(2, fixed.ndim))}
        for statistic, name in ((self.running_mean, "mean"), (self.running_var, "var")):
            batch = apply(OPS[name], (input,), others)
            statistic.update(statistic * (1 - self.momentum) + batch * self.momentum)
        return by_mode(fresh, fixed)


class Dropout(Module):
    def __init__(self, p: Any = 0.5) -> None:
        self.p = read.probability("p", p)

    def forward(self, input: Value) -> Value:
        if not self.p:
            return input
        return by_mode(input.dropout(random_mask(input.shape, self.p), self.p), input)


class Flatten(Module):
    def __init__(self, start_dim: int = 1) -> None:
        self.start_dim = read.integer("start_dim", start_dim)

    def forward(self, input: Value) -> Value:
        return input.flatten(self.start_dim)


class MaxPool2d(_Op):
    op = "max_pool2d"


class AvgPool2d(_Op):
    op = "avg_pool2d"


class ReLU(_Op):
    op = "relu"


class GELU(_Op):
    op = "gelu"


class SiLU(_Op):
    op = "silu"


class Tanh(_Op):
    op = "tanh"


class Sigmoid(_Op):
    op = "sigmoid"


class Softplus(_Op):
    op = "softplus"


class Softmax(_Op):
    op = "softmax"


class LogSoftmax(_Op):
    op = "log_softmax"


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
