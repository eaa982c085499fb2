"""What each ATen operator means in a graph.

A rule is named by its operator or by one overload, and takes its arguments. If it does not take
them all, or gives NotImplemented, torch's own decomposition is traced instead.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np

from truestep.adapters.references import functions as f
from truestep.adapters.references import graph
from truestep.adapters.references.graph import Tensor, Untraceable, built_in, lift, reshape
from truestep.adapters.references.recording import Recording
from truestep.core.op_table import ATTENTION
from truestep.core.shapes import axis_of
from truestep.judge.arrays import Array
from truestep.spec.arithmetic.expression import listable


def names(text: str) -> frozenset[str]:
    return frozenset(text.split())


FACTORIES = names(
    """arange linspace eye scalar_tensor empty empty_strided empty_permuted zeros ones full
    empty_like zeros_like ones_like full_like new_empty new_empty_strided new_zeros new_ones
    new_full"""
)
WRITES = names("put index_put index_copy index_add index_reduce scatter scatter_add scatter_reduce")
# Unless `written` says otherwise, they only move elements, and fill in zeros or a `value`.
MOVES = WRITES | names(
    """cat stack flip roll repeat index index_select gather take _unsafe_index index_fill
    masked_select masked_scatter slice_scatter select_scatter diagonal_scatter diag_embed block_diag
    constant_pad_nd reflection_pad1d reflection_pad2d reflection_pad3d replication_pad1d
    replication_pad2d replication_pad3d pixel_shuffle pixel_unshuffle channel_shuffle im2col
    upsample_nearest1d upsample_nearest2d upsample_nearest3d _upsample_nearest_exact1d
    _upsample_nearest_exact2d _upsample_nearest_exact3d"""
)
COSTLY = names("matmul mm bmm linear einsum convolution scaled_dot_product_attention")
# Their rules take the recording first. Indices may be a function, to be called if they are read.
CHOICES = names("topk sort kthvalue median argmax argmin max min cummax cummin")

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


def _on_truths(reduce: f.Function, x: Any, dim: Any = None, keepdim: bool = False) -> Tensor:
    """Unlike a sum, it takes an empty list of axes to mean none."""
    return f.truth(x) if dim == [] else reduce(f.truth(x), dim, keepdim)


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
    if isinstance(dim, Tensor | np.ndarray):
        return (f.maximum if largest else f.minimum)(x, dim)
    value = (f.greatest if largest else f.least)(x, dim, keepdim)
    return value if dim is None else (value, partial(_place, largest, recording, x, dim))


def _kth(recording: Recording, x: Tensor, k: int, dim: int = -1, keepdim: bool = False) -> Any:
    values, indices = _top(recording, x, k, dim, False)
    if not x.shape:
        return values, indices
    last = partial(np.take, indices=[-1] if keepdim else -1, axis=dim)
    return f.rearranged(last, values), last(indices)


def _median(recording: Recording, x: Tensor, dim: Any = None, keepdim: bool = False) -> Any:
    if dim is None:
        return _median(recording, reshape(x, (x.size,)), 0)[0]
    return _kth(recording, x, ((x.shape or (1,))[dim] + 1) // 2, dim, keepdim)


def _running(combine: f.Function, recording: Recording, x: Tensor, dim: int) -> Any:
    def indices() -> Array:
        raise Untraceable("the indices of cummax or cummin")

    return f.scan(combine, x, dim), indices


# Writes at an index


def written(name: str, given: Mapping[str, Any]) -> Tensor | None:
    """None if it only moves elements."""
    x = lift(given["self"])
    values = lift(next(given[key] for key in ("values", "source", "src", "value") if key in given))
    positions = np.arange(x.size).reshape(x.shape or (1,))
    if name == "index_put":
        positions = positions[tuple(slice(None) if y is None else y for y in given["indices"])]
    elif name == "put":
        positions = positions.take(given["index"])
    elif name.startswith("index"):
        positions = positions.take(given["index"].ravel(), given["dim"])
    elif (index := np.atleast_1d(given["index"])).size:
        places: list[Any] = list(np.indices(index.shape, sparse=True))
        if values.shape:
            values = f.rearranged(lambda each: each[tuple(places)], values)
        places[given["dim"]] = index
        positions = positions[tuple(places)]
    else:
        return x
    values = (reshape if values.size == positions.size else graph.spread)(values, positions.shape)
    counts = np.bincount(positions.ravel(), minlength=x.size).reshape(x.shape)
    how = "sum" if given.get("accumulate") or name.endswith("add") else given.get("reduce")
    if how is None:
        if counts.max(initial=0) > 1 and graph.number_in(values) is None:
            raise Untraceable("two writes to one element, which torch leaves undefined")
        return None
    is_kept = np.asarray(given.get("include_self", True) | (counts == 0))
    if how not in ("sum", "add", "mean"):
        return _combined(how, x, values, positions, is_kept)
    sums = graph.scatter(values * given.get("alpha", 1), positions, x.shape)
    sums = graph.select(is_kept, x, 0) + sums
    return sums / (counts + is_kept) if how == "mean" else sums


def _combined(how: str, x: Tensor, values: Tensor, positions: Array, is_kept: Array) -> Tensor:
    """The elements that have equally many terms are reduced together."""
    own, new = map(np.ravel, graph.numbered([x, values]))
    places = np.concatenate([np.flatnonzero(is_kept), positions.ravel()])
    terms = np.concatenate([own[is_kept.ravel()], new])[np.argsort(places, kind="stable")]
    counts, reduce = np.bincount(places), {"amax": f.greatest, "amin": f.least}.get(how, f.product)
    tables = [terms[counts.repeat(counts) == each].reshape(-1, each) for each in np.unique(counts)]
    parts = [reduce(graph.moved([x, values], each), 1) for each in tables]
    return graph.take(parts, np.argsort(np.argsort(counts, kind="stable")).reshape(x.shape))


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


def _grouped_product(x: Tensor, weights: Tensor, offs: Any = None) -> Any:
    """Each run of rows meets one matrix. Rows past the last run are never written."""
    if (x.ndim, weights.ndim) != (2, 3):
        return f.matmul(x, weights) if offs is None else NotImplemented
    (count, width), (_, _, length), ends = x.shape, weights.shape, [0, *offs.tolist()]
    parts = [
        f.matmul(
            graph.strided(x, (end - start, width), (width, 1), start * width),
            graph.strided(weights, (width, length), (length, 1), at * width * length),
        )
        for at, (start, end) in enumerate(pairwise(ends))
        if end > start
    ]
    rest = graph.spread(lift(math.nan), (count - ends[-1], length))
    return f.rearranged(lambda *each: np.concatenate(each), *parts, rest)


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
    if (rank := weight.ndim - 2) > 2 or transposed:
        sweeps = [
            (list(each) * rank)[:rank] for each in (stride, padding, dilation, output_padding)
        ]
        result = _by_windows(x, weight, [*zip(*sweeps, strict=True)], transposed, groups)
        return result if bias is None else result + reshape(bias, (bias.size, *[1] * rank))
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


def _by_windows(x: Tensor, weight: Tensor, sweeps: Any, transposed: bool, groups: int) -> Tensor:
    """A convolution reads windows of its input, and a transposed one adds to its result's."""
    count, channels = x.shape[0], weight.shape[1] * groups
    starts, taps, lengths = [], [], []
    for length, size, sweep in zip(x.shape[2:], weight.shape[2:], sweeps, strict=True):
        stride, padding, dilation, extra = sweep
        reach = dilation * (size - 1) + 1 - 2 * padding
        steps = length if transposed else (length - reach) // stride + 1
        starts.append(np.arange(steps) * stride - padding)
        taps.append(np.arange(size) * dilation)
        lengths.append((length - 1) * stride + reach + extra if transposed else length)
    listable(count * channels * math.prod(map(len, taps + starts)))
    positions, *axes = np.ix_(np.arange(count * channels), *taps, *starts)
    is_inside = np.ones(positions.shape, bool)
    for length, tap, start in zip(lengths, axes, axes[len(taps) :], strict=False):
        positions = positions * length + tap + start
        is_inside = is_inside & (tap + start >= 0) & (tap + start < length)
    filters = reshape(weight, (groups, weight.shape[0] // groups, math.prod(weight.shape[1:])))
    (_, rows, columns), places = filters.shape, math.prod(map(len, starts))
    if transposed:
        terms = f.written_einsum(
            "ngcp,gck->ngkp", (reshape(x, (count, groups, rows, places)), filters)
        )
        kept = np.flatnonzero(is_inside)
        return graph.scatter(
            graph.take([terms], kept), positions.take(kept), (count, channels, *lengths)
        )
    numbers = ((positions + 1) * is_inside).reshape(count, groups, columns, places)
    result = f.written_einsum("ngkp,gck->ngcp", (graph.moved([x], numbers), filters))
    return reshape(result, (count, weight.shape[0], *map(len, starts)))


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
    if dropout_p:  # torch's own steps then draw the mask
        return NotImplemented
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
        "embedding", index, weight, padding_idx=None if padding_idx < 0 else padding_idx
    )


def _entropy_term(logarithm: Callable[..., Tensor], x: Any, y: Any) -> Tensor:
    product = lift(x) * logarithm(y)
    return f.by_sign(x, product, 0 * lift(x), product)


RULES: dict[str, Callable[..., Any]] = {
    **f.ELEMENTWISE,
    **{f"bitwise_{x}": f.ELEMENTWISE[f"logical_{x}"] for x in ("not", "and", "or", "xor")},
    **dict.fromkeys(("clone", "_to_copy", "alias_copy", "lift_fresh_copy"), _same),
    "copy": lambda x, source, non_blocking=False: source,
    "fill": lambda x, value: lift(value),
    "zero": lambda x: lift(0),
    "add": lambda x, y, alpha=1: lift(x) + lift(y) * alpha,
    "sub": lambda x, y, alpha=1: lift(x) - lift(y) * alpha,
    "rsub": lambda x, y, alpha=1: lift(y) - lift(x) * alpha,
    "div": _divide,
    "sgn": f.ELEMENTWISE["sign"],
    "round.decimals": lambda x, decimals: f.quantized(x * 10.0**decimals, None) / 10.0**decimals,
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
    "any": partial(_on_truths, f.greatest),
    "all": partial(_on_truths, f.least),
    "logsumexp": f.logsumexp,
    "linalg_vector_norm": f.norm,
    "var.correction": _variance,
    "std.correction": _deviation,
    "var_mean.correction": partial(_with_mean, _variance),
    "std_mean.correction": partial(_with_mean, _deviation),
    "cumsum": f.cumsum,
    "cumprod": lambda x, dim: f.scan(f.ELEMENTWISE["mul"], f.factors(x), dim),
    "_softmax": lambda x, dim, half_to_float: f.softmax(x, dim),
    "_safe_softmax": f.softmax,
    "_log_softmax": lambda x, dim, half_to_float: f.softmax(x, dim, "log_softmax"),
    "topk": _top,
    "sort": _sort,
    "argmax": partial(_place, True),
    "argmin": partial(_place, False),
    "max": partial(_extreme, True),
    "min": partial(_extreme, False),
    "kthvalue": _kth,
    "median": _median,
    "cummax": partial(_running, f.maximum),
    "cummin": partial(_running, f.minimum),
    **dict.fromkeys(("matmul", "mm", "bmm", "mv", "dot", "vdot"), f.matmul),
    **dict.fromkeys(("addmm", "addmv", "baddbmm"), partial(_plus_product, f.matmul)),
    "addbmm": partial(_plus_product, lambda *both: f.written_einsum("bik,bkj->ij", both)),
    "einsum": lambda equation, operands, path=None: f.written_einsum(equation, operands),
    "_grouped_mm": _grouped_product,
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
