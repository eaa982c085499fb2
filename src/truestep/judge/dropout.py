"""The mask of attention's dropout, for code that draws its own: reading it, and counting it."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from truestep.core.errors import UsageError
from truestep.core.formats import get_format
from truestep.core.op_table import ATTENTION
from truestep.judge.arrays import Array, floats, is_discrete, is_real
from truestep.judge.failure import Failure
from truestep.spec.ops.attention import visible_keys

_GRAIN = 1 / 256  # FlashAttention compares p with one random byte
_SURPRISE = 25  # a fair draw fails with a chance below 2·e⁻²⁵
_ROUNDINGS = 16  # of a weight, for each unit of the largest score


def needs_reading(inputs: Sequence[Array | None], attributes: Mapping[str, Any]) -> bool:
    return inputs[4] is None and ATTENTION.resolve(attributes)["dropout_p"] > 0


def require_share(kept: Array, known: Array, p: float) -> None:
    """Raises Failure if `p` cannot explain how many of the `known` weights a head drops.

    Each head counts alone, since some libraries give all heads one mask.
    """
    counts = np.count_nonzero(np.broadcast_to(known, kept.shape), axis=(-2, -1)).ravel()
    dropped = np.count_nonzero(known & ~kept, axis=(-2, -1)).ravel()
    for count, lost in zip(counts.tolist(), dropped.tolist(), strict=True):
        share = lost / max(count, 1)
        near = min(max(share, p - _GRAIN), p + _GRAIN)
        pairs = (share, near), (1 - share, 1 - near)
        divergence = sum(x * math.log(x / y) for x, y in pairs if x)
        if count * divergence > _SURPRISE + math.log(len(counts)):  # Chernoff's bound
            raise Failure(
                "dropout",
                f"a head drops {lost:,} of {count:,} weights, "
                f"where dropout_p={p:g} should drop about {round(p * count):,}",
            )


def read_mask(
    inputs: Sequence[Any], attributes: Mapping[str, Any], cotangent: Array | None, got: Array | None
) -> tuple[Array, Array]:
    """Which weights were kept, and which of them `got` shows. Raises UsageError if it cannot.

    With the dropped-out weights W, `got` is the output W·V, or else the value's gradient Wᵀ·u.
    """
    query, key, value = inputs[:3]
    shape = ATTENTION.output_shape(
        [None if x is None else x.shape for x in inputs], {**attributes, "dropout_p": 0}
    )
    wanted, name = (shape, "value") if cotangent is None else (value.shape, "the cotangent")
    advice = f"give dropout_mask, or make the rows of {name} one-hot"
    if got is None or got.shape != wanted or not is_real(got):
        source = "the output" if cotangent is None else "the gradient of value"
        raise UsageError(f"the dropout's mask is read from {source}, of shape {wanted}")
    resolved, whole = ATTENTION.resolve(attributes), (*shape[:-1], key.shape[-2])
    factor = floats(value) if cotangent is None else _by_key_head(floats(cotangent), key)
    if not math.prod(whole):
        return np.ones(whole, bool), np.zeros(whole, bool)
    rows = factor.shape[-2]
    if not np.isfinite(factor).all() or np.any(np.linalg.matrix_rank(factor) < rows):
        raise UsageError(
            f"the dropout's mask cannot be read, as the {rows} rows of {name} are not "
            f"independent; {advice}"
        )
    with np.errstate(all="ignore"):
        weights, largest = _weights(query, key, inputs[3], resolved)
        weights = _by_key_head(weights, key) / float(1 - resolved["dropout_p"] or 1)
        result = _by_key_head(floats(got), key) if cotangent is None else floats(got)
        weights = weights if cotangent is None else weights.swapaxes(-1, -2)
        format = get_format(got.dtype)
        is_normal = weights > 2.0**format.min_exponent
        if np.all(np.count_nonzero(factor, axis=-2) <= 1):  # no two weights meet in one sum
            kept = abs(result) @ abs(factor).swapaxes(-1, -2) != 0
            known = is_normal & (
                weights * abs(factor).max(-1)[..., None, :] > 2.0**format.min_exponent
            )
        else:
            inverse = np.linalg.pinv(factor)
            roundoff = float(max(format.roundoff, get_format(query.dtype).roundoff))
            noise = _ROUNDINGS * roundoff * (1 + largest) * weights @ abs(factor) @ abs(inverse)
            kept, known = result @ inverse > weights / 2, noise < weights / 2
            if np.any(is_normal & ~known):
                raise UsageError(
                    f"the dropout's mask cannot be read, as rounding in {format} would hide "
                    f"some weights; {advice}"
                )
    pair = kept | ~known, known
    kept, known = (x if cotangent is None else x.swapaxes(-1, -2) for x in pair)
    return kept.reshape(whole), known.reshape(whole)


def _by_key_head(x: Array, key: Array) -> Array:
    """With the queries of each group of heads along one axis."""
    return x.reshape(*key.shape[:-2], -1, x.shape[-1])


def _weights(
    query: Array, key: Array, mask: Array | None, given: Mapping[str, Any]
) -> tuple[Array, float]:
    """The softmax, near enough to tell a weight from 0, and the size of the largest score."""
    products = _by_key_head(floats(query), key) @ floats(key).swapaxes(-1, -2)
    scale = float(given["scale"] or query.shape[-1] ** -0.5)
    scores = products.reshape(*query.shape[:-1], -1) * scale
    largest = float(abs(scores).max())
    if given["softcap"]:
        scores = float(given["softcap"]) * np.tanh(scores / float(given["softcap"]))
    if mask is not None:
        scores = np.where(mask, scores, -np.inf) if is_discrete(mask) else scores + floats(mask)
    if (visible := visible_keys(scores.shape, None, **given)) is not None:
        scores = np.where(visible, scores, -np.inf)
    weights = np.exp(scores - scores.max(-1, keepdims=True))
    return np.nan_to_num(weights / weights.sum(-1, keepdims=True)), largest
