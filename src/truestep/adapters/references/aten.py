"""What each ATen operator means in a graph.

A rule is named by its operator or by one overload, and takes its arguments. If it does not take
them all, or gives NotImplemented, torch's own decomposition is traced instead.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from truestep.adapters.references import functions as f
from truestep.adapters.references import graph
from truestep.adapters.references.graph import Tensor, Untraceable, built_in, lift, reshape
from truestep.adapters.references.recording import Recording
from truestep.core.op_table import ATTENTION
from truestep.core.shapes import axis_of
from truestep.judge.arrays import Array


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


FACTORIES = _names(
    """arange linspace eye scalar_tensor empty empty_strided empty_permuted zeros ones full
    empty_like zeros_like ones_like full_like new_empty new_empty_strided new_zeros new_ones
    new_full"""
)
# They only move elements, and fill in zeros or a `value`.
MOVES = _names(
    """cat stack flip roll repeat index index_select gather take scatter index_put _unsafe_index
    index_copy index_fill masked_select masked_scatter put slice_scatter select_scatter
    diagonal_scatter as_strided_scatter diag_embed block_diag constant_pad_nd reflection_pad1d
    reflection_pad2d reflection_pad3d replication_pad1d replication_pad2d replication_pad3d
    pixel_shuffle pixel_unshuffle channel_shuffle im2col upsample_nearest1d upsample_nearest2d
    upsample_nearest3d _upsample_nearest_exact1d _upsample_nearest_exact2d
    _upsample_nearest_exact3d"""
)
COSTLY = _names("matmul mm bmm linear einsum convolution scaled_dot_product_attention")
CHOICES = _names("topk sort argmax argmin max min")  # their rules take the recording first
WITH_STATISTICS = _names("batch_norm native_batch_norm instance_norm")

_REDUCTIONS = ("none", "mean", "sum")


def _same(x: Any) -> Any:
    return x


def _reals(*inputs: Any) -> list[Tensor | None]:
    return [None if each is None else lift(each) for each in inputs]


def _divide(x: Any, y: Any, rounding_mode: str | None = None) -> Tensor:
    quotient = lift(x) / y
    return f.ELEMENTWISE[rounding_mode](quotient) if rounding_mode else quotient


def _triangle(part: Callable[..., Array], x: Tensor, diagonal: int = 0) -> Tensor:
    return graph.select(part(np.ones(x.shape[-2:], bool), diagonal), x, 0)


def _variance(x: Any, dim: Any = None, *, correction: Any = None, keepdim: bool = False) -> Any:
    correction = 1 if correction is None else correction
    return NotImplemented if correction % 1 else f.var(x, dim, keepdim, correction=int(correction))


def _with_mean(spread: Callable[..., Any], x: Any, dim: Any = None, **named: Any) -> Any:
    found = spread(x, dim, **named)
    return (
        found if found is NotImplemented else (found, f.mean(x, dim, named.get("keepdim", False)))
    )


def _deviation(x: Any, dim: Any = None, **named: Any) -> Any:
    return found if (found := _variance(x, dim, **named)) is NotImplemented else f.sqrt(found)


# Choices


def _top(
    recording: Recording,
    x: Tensor,
    k: int,
    dim: int = -1,
    largest: bool = True,
    sorted: bool = True,
) -> Any:
    return (
        recording.ranked(x, axis_of(x.ndim, dim), k, largest, sorted)
        if x.shape
        else (x, np.array(0))
    )


def _sort(
    recording: Recording, x: Tensor, dim: int = -1, descending: bool = False, *, stable: Any = None
) -> Any:
    return _top(recording, x, (x.shape or (1,))[dim], dim, descending)


def _place(
    largest: bool, recording: Recording, x: Tensor, dim: Any = None, keepdim: bool = False
) -> Any:
    """The recorder gives the indices the shape that `keepdim` asks for."""
    rows = reshape(x, (x.size,)) if dim is None else x
    return _top(recording, rows, 1, dim or 0, largest)[1]


def _extreme(
    largest: bool, recording: Recording, x: Tensor, dim: Any = None, keepdim: bool = False
) -> Any:
    """The indices are worked out only if they are read."""
    if isinstance(dim, Tensor | np.ndarray):
        return (f.maximum if largest else f.minimum)(x, dim)
    value = (f.greatest if largest else f.least)(x, dim, keepdim)
    return value if dim is None else (value, partial(_place, largest, recording, x, dim))


# Sums at an index


def added_at(name: str, given: Mapping[str, Any]) -> Any:
    """For an operator that would only move elements, but for its `reduce` or `accumulate`."""
    x = given["self"]
    if name == "index_put":
        positions = _positions(x)[
            tuple(slice(None) if y is None else _index(y) for y in given["indices"])
        ]
        return x + graph.scatter(lift(given["values"]), positions, x.shape)
    if name == "scatter" and given["reduce"] == "add" and "src" in given:
        return _scatter_add(x, given["dim"], given["index"], given["src"])
    raise Untraceable(f"aten.{name} with reduce or accumulate")


def _index(index: Any) -> Array:
    if isinstance(index, Tensor):
        raise Untraceable("an index or a mask that real values decide")
    return np.asarray(index)


def _positions(x: Tensor) -> Array:
    return np.arange(x.size).reshape(x.shape or (1,))


def _index_add(x: Tensor, dim: int, index: Any, source: Any, *, alpha: Any = 1) -> Tensor:
    positions = _positions(x).take(_index(index).ravel(), dim)
    return x + graph.scatter(reshape(lift(source) * alpha, positions.shape), positions, x.shape)


def _scatter_add(x: Tensor, dim: int, index: Any, source: Any) -> Tensor:
    if not (index := np.atleast_1d(_index(index))).size:
        return x
    places: list[Any] = list(np.indices(index.shape, sparse=True))
    values = f.rearranged(lambda each: np.atleast_1d(each)[tuple(places)], source)
    places[dim] = index
    return x + graph.scatter(values, _positions(x)[tuple(places)], x.shape)


def _scatter_reduce(
    x: Tensor, dim: int, index: Any, source: Any, reduce: str, *, include_self: bool = True
) -> Any:
    return (
        _scatter_add(x, dim, index, source) if reduce == "sum" and include_self else NotImplemented
    )


# Layers


def _linear(x: Any, weight: Any, bias: Any = None) -> Any:
    x, weight, bias = given = _reals(x, weight, bias)
    assert weight is not None
    is_plain = weight.ndim == 2 and (bias is None or bias.shape == weight.shape[:1])
    return built_in("linear", *given) if is_plain else NotImplemented


def _plus_product(
    product: Callable[..., Tensor], x: Any, *operands: Any, beta: Any = 1, alpha: Any = 1
) -> Tensor:
    return lift(product(*operands) * alpha + (lift(x) * beta if beta else 0))


def _as_images(name: str, rank: int, x: Tensor, *others: Any, **attributes: Any) -> Tensor:
    """An op on images, for `rank` axes of space and a batch that may be absent."""
    channels = x.shape[-rank - 1]
    images = reshape(
        x, (math.prod(x.shape[: -rank - 1]), channels, *[1] * (2 - rank), *x.shape[-rank:])
    )
    for key, value in attributes.items():
        if isinstance(value, Sequence):
            attributes[key] = (
                [int(key != "padding")] * (2 - rank) + (list(value) * rank)[:rank]
                if value
                else None
            )
    result = built_in(name, images, *others, **attributes)
    return reshape(result, (*x.shape[: -rank - 1], result.shape[1], *result.shape[-rank:]))


def _convolution(
    x: Tensor,
    weight: Tensor,
    bias: Any,
    stride: Any,
    padding: Any,
    dilation: Any,
    transposed: bool,
    output_padding: Any,
    groups: int,
) -> Tensor:
    if transposed or (rank := weight.ndim - 2) > 2:
        raise Untraceable("a transposed or three-dimensional convolution")
    filters = reshape(weight, (*weight.shape[:2], *[1] * (2 - rank), *weight.shape[2:]))
    return _as_images(
        "conv2d",
        rank,
        x,
        filters,
        bias,
        stride=stride,
        padding=padding,
        dilation=dilation,
        groups=groups,
    )


def _max_pool(
    rank: int,
    x: Tensor,
    kernel_size: Any,
    stride: Any = (),
    padding: Any = (0,),
    dilation: Any = (1,),
    ceil_mode: bool = False,
) -> Tensor:
    sweep = {"kernel_size": kernel_size, "stride": stride, "padding": padding}
    return _as_images("max_pool2d", rank, x, **sweep, dilation=dilation, ceil_mode=ceil_mode)


def _avg_pool(
    x: Tensor,
    kernel_size: Any,
    stride: Any = (),
    padding: Any = (0,),
    ceil_mode: bool = False,
    count_include_pad: bool = True,
) -> Tensor:
    sweep = {"kernel_size": kernel_size, "stride": stride, "padding": padding}
    return _as_images(
        "avg_pool2d", 2, x, **sweep, ceil_mode=ceil_mode, count_include_pad=count_include_pad
    )


def _layer_norm(
    x: Any,
    shape: Any,
    weight: Any = None,
    bias: Any = None,
    eps: float = 1e-5,
    cudnn_enable: bool = True,
) -> Tensor:
    return built_in("layer_norm", *_reals(x, weight, bias), normalized_shape=shape, eps=eps)


def _rms_norm(x: Any, shape: Any, weight: Any = None, eps: float | None = None) -> Any:
    if eps is None:
        return NotImplemented
    return built_in("rms_norm", *_reals(x, weight), normalized_shape=shape, eps=eps)


def _batch_norm(
    x: Any,
    weight: Any,
    bias: Any,
    mean: Any,
    variance: Any,
    training: bool,
    momentum: float,
    eps: float,
    cudnn_enabled: bool,
) -> Tensor:
    return built_in(
        "batch_norm", *_reals(x, mean, variance, weight, bias), training=training, eps=eps
    )


def _attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Any = None,
    dropout_p: float = 0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Any:
    if dropout_p:
        raise Untraceable("random numbers")
    if not enable_gqa:
        batch = np.broadcast_shapes(*(x.shape[:-2] for x in (query, key, value)))
        query, key, value = (graph.spread(x, (*batch, *x.shape[-2:])) for x in (query, key, value))
    named = {"is_causal": is_causal, "scale": scale, "enable_gqa": enable_gqa}
    is_boolean = isinstance(attn_mask, np.ndarray)
    plain = built_in(ATTENTION.name, query, key, value, **named)
    bias, visible = (None, lift(attn_mask)) if is_boolean else (attn_mask, None)
    return graph.node("attention", [query, key, value, bias, visible], plain.detail, plain.shape)


def _cross_entropy(
    x: Tensor,
    target: Any,
    weight: Any = None,
    reduction: int = 1,
    ignore_index: int = -100,
    label_smoothing: float = 0,
) -> Any:
    if weight is not None:
        return NotImplemented
    named = {"ignore_index": ignore_index, "label_smoothing": label_smoothing}
    return built_in("cross_entropy", x, target, reduction=_REDUCTIONS[reduction], **named)


def _loss(name: str, x: Tensor, target: Tensor, reduction: int = 1) -> Any:
    if x.shape != target.shape:
        return NotImplemented
    return built_in(name, *_reals(x, target), reduction=_REDUCTIONS[reduction])


def _binary_loss(
    x: Tensor, target: Tensor, weight: Any = None, pos_weight: Any = None, reduction: int = 1
) -> Any:
    is_plain = weight is None and pos_weight is None
    return (
        _loss("binary_cross_entropy_with_logits", x, target, reduction)
        if is_plain
        else NotImplemented
    )


def _embedding(
    weight: Tensor,
    index: Any,
    padding_idx: int = -1,
    scale_grad_by_freq: bool = False,
    sparse: bool = False,
) -> Tensor:
    if scale_grad_by_freq:
        raise Untraceable("scale_grad_by_freq")
    return built_in(
        "embedding", _index(index), weight, padding_idx=None if padding_idx < 0 else padding_idx
    )


def _entropy_term(logarithm: Callable[..., Tensor], x: Any, y: Any) -> Tensor:
    product = lift(x) * logarithm(y)
    return f.by_sign(x, product, 0 * lift(x), product)


RULES: dict[str, Callable[..., Any]] = {
    **f.ELEMENTWISE,
    **{f"bitwise_{x}": f.ELEMENTWISE[f"logical_{x}"] for x in ("not", "and", "or")},
    **dict.fromkeys(("clone", "_to_copy", "detach", "alias_copy", "lift_fresh_copy"), _same),
    "copy": lambda x, source, non_blocking=False: source,
    "fill": lambda x, value: lift(value),
    "zero": lambda x: lift(0),
    "add": lambda x, y, alpha=1: lift(x) + lift(y) * alpha,
    "sub": lambda x, y, alpha=1: lift(x) - lift(y) * alpha,
    "rsub": lambda x, y, alpha=1: lift(y) - lift(x) * alpha,
    "div": _divide,
    "floor_divide": partial(_divide, rounding_mode="floor"),
    "remainder": lambda x, y: x - _divide(x, y, "floor") * y,
    "fmod": lambda x, y: x - _divide(x, y, "trunc") * y,
    "sgn": f.ELEMENTWISE["sign"],
    "round.decimals": lambda x, decimals: f.quantized(x * 10.0**decimals, None) / 10.0**decimals,
    "fmax": f.ELEMENTWISE["maximum"],
    "fmin": f.ELEMENTWISE["minimum"],
    "clamp": f.clamp,
    "clamp_min": f.clamp,
    "clamp_max": lambda x, high: f.clamp(x, None, high),
    "hardtanh": lambda x, low=-1, high=1: f.clamp(x, low, high),
    "where.self": f.where,
    "masked_fill": lambda x, mask, value: f.where(mask, value, x),
    "tril": partial(_triangle, np.tril),
    "triu": partial(_triangle, np.triu),
    "xlogy": partial(_entropy_term, f.log),
    "special_xlog1py": partial(_entropy_term, f.log1p),
    "relu": f.relu,
    "silu": f.silu,
    "gelu": f.gelu,
    "softplus": lambda x, beta=1, threshold=20: f.softplus(x, beta=beta, threshold=threshold),
    "log_sigmoid": lambda x: -f.softplus(-x, threshold=None),
    "sum": f.total,
    "mean": f.mean,
    "prod": f.product,
    "amax": f.greatest,
    "amin": f.least,
    "any": lambda x, dim=None, keepdim=False: f.greatest(f.truth(x), dim, keepdim),
    "all": lambda x, dim=None, keepdim=False: f.least(f.truth(x), dim, keepdim),
    "logsumexp": f.logsumexp,
    "linalg_vector_norm": f.norm,
    "var.correction": _variance,
    "std.correction": _deviation,
    "var_mean.correction": partial(_with_mean, _variance),
    "std_mean.correction": partial(_with_mean, _deviation),
    "cumsum": f.cumsum,
    "cumprod": lambda x, dim: f.scan(f.ELEMENTWISE["mul"], x, dim, 1),
    "_softmax": lambda x, dim, half_to_float: f.softmax(x, dim),
    "_log_softmax": lambda x, dim, half_to_float: f.softmax(x, dim, "log_softmax"),
    "topk": _top,
    "sort": _sort,
    "argmax": partial(_place, True),
    "argmin": partial(_place, False),
    "max": partial(_extreme, True),
    "min": partial(_extreme, False),
    "index_add": _index_add,
    "scatter_add": _scatter_add,
    "scatter_reduce": _scatter_reduce,
    **dict.fromkeys(("matmul", "mm", "bmm", "mv", "dot", "vdot"), f.matmul),
    **dict.fromkeys(("addmm", "addmv", "baddbmm"), partial(_plus_product, f.matmul)),
    "addbmm": partial(_plus_product, lambda *both: f.written_einsum("bik,bkj->ij", both)),
    "einsum": lambda equation, operands, path=None: f.written_einsum(equation, operands),
    "linear": _linear,
    "convolution": _convolution,
    "max_pool1d": partial(_max_pool, 1),
    "max_pool2d": partial(_max_pool, 2),
    "avg_pool2d": _avg_pool,
    "layer_norm": _layer_norm,
    "rms_norm": _rms_norm,
    "batch_norm": _batch_norm,
    "scaled_dot_product_attention": _attention,
    "cross_entropy_loss": _cross_entropy,
    "mse_loss": partial(_loss, "mse_loss"),
    "binary_cross_entropy_with_logits": _binary_loss,
    "embedding": _embedding,
}
