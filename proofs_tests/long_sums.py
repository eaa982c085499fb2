"""Matrix products, right and narrowed, and data to try them on.

Each kernel takes (m, n) and (n, k) arrays of one dtype, and returns their product in that dtype.
"""

from functools import partial

import ml_dtypes
import numpy as np

BF16 = ml_dtypes.bfloat16
DTYPES = (np.float64, np.float32, np.float16, BF16)


def wide(x):
    return x if x.dtype == np.float64 else x.astype(np.float32)


def terms(a, b):
    """As (n, m, k)."""
    return wide(a).T[:, :, None] * wide(b)[:, None, :]


def blas(a, b):
    return (wide(a) @ wide(b)).astype(a.dtype)


def torch_matmul(a, b):
    import torch

    dtype = getattr(torch, a.dtype.name)
    left, right = (torch.from_numpy(wide(x)).to(dtype) for x in (a, b))
    return (left @ right).double().numpy().astype(a.dtype)


def sequential(a, b):
    return terms(a, b).cumsum(0)[-1].astype(a.dtype)


def pairwise(a, b):
    parts = terms(a, b)
    while len(parts) > 1:
        parts = parts[::2] + parts[1::2]
    return parts[0].astype(a.dtype)


def in_lanes(a, b):
    parts = terms(a, b)
    return parts.reshape(-1, 2, *parts.shape[1:]).cumsum(0)[-1].sum(0).astype(a.dtype)


def descending(a, b):
    """The order with the largest partial sums."""
    return np.sort(terms(a, b), axis=0)[::-1].cumsum(0)[-1].astype(a.dtype)


def blocks(a, b, size):
    """The product of each block of `size` terms."""
    return wide(a).reshape(len(a), -1, size).swapaxes(0, 1) @ wide(b).reshape(-1, size, b.shape[1])


def blocked(a, b, size=16, accumulator=None):
    total = np.zeros((len(a), b.shape[1]), accumulator or wide(a).dtype)
    for part in blocks(a, b, size):
        total = (total.astype(part.dtype) + part).astype(total.dtype)
    return total.astype(a.dtype)


def in_eight_blocks(a, b, accumulator):
    return blocked(a, b, len(b) // 8, accumulator)


def split_k(a, b, stored):
    """Eight parts, each stored once and then added in full precision."""
    parts = blocks(a, b, len(b) // 8)
    return parts.astype(stored).astype(parts.dtype).sum(0).astype(a.dtype)


def tensor_core(a, b):
    """Exact products, in fours, cut to 24 bits below the greatest; the sum is truncated too."""
    if a.dtype == np.float64:
        return blas(a, b)
    total = np.zeros((1, len(a), b.shape[1]))
    for four in terms(a.astype(float), b.astype(float)).reshape(-1, 4, *total.shape[1:]):
        parts = np.concatenate([total, four])
        ulp = np.ldexp(1.0, np.frexp(abs(parts).max(0))[1] - 24)
        total = narrowed((np.trunc(parts / ulp) * ulp).sum(0, keepdims=True), 23, np.trunc)
    return total[0].astype(a.dtype)


def away(x):
    return np.trunc(x + np.copysign(0.5, x))


def narrowed(x, fraction_bits, to_integer=np.rint):
    fraction, exponent = np.frexp(x.astype(float))
    bits = fraction_bits + 1
    return np.ldexp(to_integer(np.ldexp(fraction, bits)), exponent - bits).astype(x.dtype)


def from_narrowed(a, b, fraction_bits, to_integer=np.rint, kernel=blas):
    return kernel(*(narrowed(x, fraction_bits, to_integer) for x in (a, b)))


CORRECT = (blas, torch_matmul, sequential, pairwise, in_lanes, descending, blocked, tensor_core)

_TF32, _F16, _BF16 = "to 10 fraction bits, as in TF32", " a float16", "bfloat16 accumulator"
# The dtype, the kernel, and words of the cause that it should get.
NARROWED = {
    "TF32, rounded": (np.float32, partial(from_narrowed, fraction_bits=10), f"rounded {_TF32}"),
    "TF32, truncated": (
        np.float32,
        partial(from_narrowed, fraction_bits=10, to_integer=np.trunc),
        f"truncated {_TF32}",
    ),
    "TF32, truncating accumulator": (
        np.float32,
        partial(from_narrowed, fraction_bits=10, to_integer=away, kernel=tensor_core),
        f"rounded {_TF32}",
    ),
    "bfloat16 inputs": (np.float32, partial(from_narrowed, fraction_bits=7), "as in bfloat16"),
    "bfloat16 inputs, in float16": (
        np.float16,
        partial(from_narrowed, fraction_bits=7),
        "as in bfloat16",
    ),
    "float32 inputs": (np.float64, partial(from_narrowed, fraction_bits=23), "as in float32"),
    "float32 accumulator": (np.float64, partial(blocked, accumulator=np.float32), " a float32"),
    "float16, sequential": (np.float16, partial(blocked, size=1, accumulator=np.float16), _F16),
    "float16, blocks of 16": (np.float16, partial(blocked, accumulator=np.float16), _F16),
    "float16, 8 blocks": (np.float16, partial(in_eight_blocks, accumulator=np.float16), _F16),
    "float16, split-K": (np.float16, partial(split_k, stored=np.float16), _F16),
    "bfloat16, sequential": (BF16, partial(blocked, size=1, accumulator=BF16), _BF16),
    "bfloat16, blocks of 16": (BF16, partial(blocked, accumulator=BF16), _BF16),
    "bfloat16, 8 blocks": (BF16, partial(in_eight_blocks, accumulator=BF16), _BF16),
    "bfloat16, split-K": (BF16, partial(split_k, stored=BF16), _BF16),
}


def _normal(rng, shape):
    return rng.standard_normal(shape)


def _ones(rng, shape):
    return np.ones(shape)


def _positive(rng, shape):
    return rng.random(shape)


def _constant(rng, shape):
    return np.full(shape, rng.uniform(0.05, 2))


def _two_constants(rng, shape, is_alternating):
    at = np.arange(shape[1])
    is_first = at % 2 == 0 if is_alternating else at < shape[1] // 2
    return np.where(is_first, *rng.uniform(0.9, 1, (2, shape[0], 1)) * [[[1]], [[-1]]])


def _near_a_coarse_grid(rng, shape):
    """Its low bits are those that a long sum drops, just as narrowing would."""
    noise = rng.uniform(rng.choice((-1, 0)), 1, shape) * 2.0 ** -rng.integers(12, 18)
    return narrowed(rng.uniform(1, 2, shape), rng.choice((0, 7, 10))) + noise


def _stagnating(rng, shape):
    values = rng.random(shape) * 2.0 ** -rng.integers(10, 26)
    values[:, 0] = 1
    return values


def _on_a_pedestal(rng, shape):
    """Every partial sum is near the greatest that any order could reach."""
    values = _two_constants(rng, shape, is_alternating=True)
    values[:, 0], values[:, -1] = 8 * shape[1], -8 * shape[1]
    return values / 64


def _nearly_equal_rows(rng, shape):
    values = np.tile(rng.random(shape[1]), (shape[0], 1))
    values[:, -1] = rng.random(shape[0])
    return values * 2.0 ** rng.integers(-2, 3, (shape[0], 1))


def _not_finite(rng, shape):
    values = _normal(rng, shape)
    values.flat[rng.integers(0, values.size, 3)] = np.nan, np.inf, -np.inf
    return values


def _scaled(rng, shape, dtype, is_small):
    limits = ml_dtypes.finfo(dtype)
    end = limits.smallest_normal if is_small else limits.max / 1024
    return _normal(rng, shape) * (float(end) * 2.0 ** rng.integers(-4, 5))


def _kinds(dtype):
    """How each operand is drawn, as rows along the sum. Ones on the right make it a plain sum."""
    return {
        "normal": (_normal, _normal),
        "positive": (_positive, _positive),
        "positive sum": (_positive, _ones),
        "constant": (_constant, _constant),
        "constant rows": (lambda r, s: r.random((s[0], 1)) * np.ones(s),) * 2,
        "rise and fall": (partial(_two_constants, is_alternating=False), _constant),
        "alternating": (partial(_two_constants, is_alternating=True), _constant),
        "on a pedestal": (_on_a_pedestal, _constant),
        "few values": (lambda r, s: r.choice(r.random(3), s),) * 2,
        "few bits": (lambda r, s: narrowed(r.random(s), r.integers(0, 9)),) * 2,
        "near a coarse grid": (_near_a_coarse_grid, _ones),
        "smooth": (lambda r, s: 1 + np.arange(s[1]) * r.random((s[0], 1)) * 2.0**-20, _constant),
        "sparse": (lambda r, s: _normal(r, s) * (r.random(s) < 2.0 ** -r.integers(1, 7)),) * 2,
        "heavy tails": (lambda r, s: r.standard_cauchy(s), _normal),
        "log-normal": (lambda r, s: r.lognormal(0, 2, s), _positive),
        "stagnating": (_stagnating, _ones),
        "nearly equal rows": (_nearly_equal_rows, _nearly_equal_rows),
        "sliding": (lambda r, s: r.random(sum(s))[np.add.outer(*map(np.arange, s))], _ones),
        "subnormal": (partial(_scaled, dtype=dtype, is_small=True), _normal),
        "near overflow": (partial(_scaled, dtype=dtype, is_small=False), _normal),
        "not finite": (_not_finite, _normal),
    }


KINDS = tuple(_kinds(np.float32))


def operands(kind, dtype, length, seed, size=16):
    """With `size`² outputs."""
    rng, (left, right) = np.random.default_rng((length, seed)), _kinds(dtype)[kind]
    rows, columns = (size**2, 1) if right in (_ones, _constant) else (size, size)
    a, b = left(rng, (rows, length)), right(rng, (columns, length)).T
    with np.errstate(over="ignore"):
        return a.astype(dtype), np.ascontiguousarray(b).astype(dtype)
