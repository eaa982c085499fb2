"""The compiled kernels: against the array forms, on any number of threads, and used again."""

import ctypes
from concurrent.futures import ThreadPoolExecutor
from itertools import combinations

import numpy as np
import pytest
from impl_op_cases import BINARY, CASES, UNARY, draw, is_float
from impl_support import DTYPES, frozen, normal

from truestep.core.errors import UsageError
from truestep.core.op_table import OPS
from truestep.impl import ops
from truestep.impl.cpu import blas, threads
from truestep.impl.fused.table import fused_kernel
from truestep.impl.numbers import QUAD
from truestep.impl.ops.kernels import ArrayKernel, KernelCall
from truestep.impl.simd.launch import Fixed, Launch, Split

DOUBLE, SINGLE = DTYPES[:2]
ROWS, IMAGES, HEADS = (301, 263), (9, 6, 37, 41), (3, 3, 70, 19)
# Each is large enough for several parts, and no length is a whole number of vectors.
LARGE = [
    *((name, [ROWS], {}) for name in UNARY if name not in ("exp", "log")),
    *((name, [ROWS], {}) for name in ("gelu", "softmax", "log_softmax")),
    *((name, [ROWS, ROWS], {}) for name in BINARY if name != "power"),
    ("softplus", [ROWS], {"beta": 3, "threshold": 2}),
    ("softmax", [IMAGES], {"dim": 1}),
    ("where", [ROWS] * 3, {}),
    ("gather", [(301, 7, 19), (301, 11, 19)], {"dim": -2}),
    ("dropout", [ROWS, ROWS], {"p": 0.1}),
    ("embedding", [(7, 101), ROWS], {"padding_idx": -3}),
    ("linear", [(301, 790), (263, 790), (263,)], {}),
    ("linear", [(1, 2001), (300, 2001), None], {}),
    ("matmul", [(3, 1, 270, 33), (2, 33, 261)], {}),
    ("matmul", [(1, 70, 33), (9, 33, 61)], {}),
    ("matmul", [(100_003,), (100_003,)], {}),
    ("conv2d", [IMAGES, (10, 6, 3, 3), (10,)], {"padding": 1}),
    ("conv2d", [IMAGES, (9, 2, 3, 4), None], {"stride": 2, "dilation": (2, 3), "groups": 3}),
    ("conv2d", [(9, 3, 70, 90), (40, 3, 20, 20), (40,)], {"stride": (10**9, 3)}),
    ("conv2d", [(2, 22, 30, 30), (64, 11, 3, 3), None], {"groups": 2}),  # in three blocks
    ("conv2d", [(3, 67, 9, 11), (70, 67, 3, 3), (70,)], {"padding": 1}),  # across channels
    ("conv2d", [(2, 33, 7, 8), (35, 33, 2, 4), None], {"padding": "same", "dilation": (3, 1)}),
    ("conv2d", [(5, 32, 23, 29), (49, 32, 3, 2), (49,)], {"stride": (2, 3), "padding": (4, 0)}),
    ("conv2d", [(2, 40, 19, 20), (33, 40, 3, 4), None], {"stride": (4, 6), "dilation": (2, 4)}),
    ("conv2d", [IMAGES, (6, 1, 3, 5), (6,)], {"groups": 6, "padding": (2, 1)}),  # depthwise
    ("conv2d", [IMAGES, (6, 1, 4, 2), None], {"groups": 6, "padding": "same", "dilation": (1, 3)}),
    ("max_pool2d", [IMAGES], {"kernel_size": 3, "stride": 2, "padding": 1, "dilation": 2}),
    ("avg_pool2d", [IMAGES], {"kernel_size": 4, "stride": 2, "padding": 2, "ceil_mode": True}),
    ("layer_norm", [ROWS, (263,), (263,)], {}),
    ("rms_norm", [ROWS, (263,)], {"eps": 1e-6}),
    ("batch_norm", [IMAGES, *[(6,)] * 4], {"training": True}),
    ("batch_norm", [ROWS, *[(263,)] * 4], {"training": True}),
    ("batch_norm", [ROWS, *[(263,)] * 4], {}),
    ("group_norm", [IMAGES, (6,), (6,)], {"num_groups": 2}),
    ("rope", [(9, 301, 70), *[(301, 35)] * 2], {}),
    ("rope", [(9, 301, 71), *[(9, 1, 38)] * 2], {"interleaved": True}),
    ("swiglu", [ROWS, ROWS], {}),
    ("geglu", [(301, 526)], {"gate_half": "second"}),
    ("cross_entropy", [ROWS, (301,)], {"label_smoothing": 0.1, "ignore_index": 3}),
    ("scaled_dot_product_attention", [HEADS] * 3, {"is_causal": True}),
    (
        "scaled_dot_product_attention",
        [(2, 4, 150, 19), (2, 2, 170, 19), (2, 2, 170, 7), (4, 1, 170), (2, 4, 150, 170)],
        {"enable_gqa": True, "window": 21, "softcap": 2, "dropout_p": 0.1},
    ),
]
REDUCING = ("sum", "mean", "var", "max", "logsumexp")
REPEATED = [
    [ROWS, ()],
    [(263,), ROWS],
    [ROWS, (301, 1)],
    [IMAGES, (6, 1, 1)],
    [(2, 40_001), (40_001,)],
]
ONLY_SINGLE = [
    ("power", [ROWS, ROWS], {}),
    *(("multiply", shapes, {}) for shapes in REPEATED),
    *((name, shapes, {}) for name in BINARY if name != "multiply" for shapes in REPEATED[:2]),
    *((name, [ROWS], {}) for name in ("exp", "log")),
    *((name, [IMAGES], {"dim": dim}) for name in REDUCING for dim in [(0, 2, 3), 1]),
    ("mse_loss", [ROWS, ROWS], {}),
    ("kl_div", [ROWS, ROWS], {"reduction": "batchmean"}),
    ("binary_cross_entropy_with_logits", [ROWS, ROWS], {"reduction": "sum"}),
]
EVERY = [*LARGE, *ONLY_SINGLE]
NAMES = list({case[0]: None for case in EVERY})
needs_openblas = pytest.mark.skipif(not blas.LIBRARY, reason="NumPy has another BLAS")


def call_of(name, shapes, attributes, dtype, only=None):
    op = OPS[name]
    shapes = op.complete(shapes)
    wanted = [x == "real" and only in (None, at) for at, x in enumerate(op.roles(shapes))]
    return KernelCall(op, shapes, op.resolve(attributes), wanted, dtype)


def compiled(call):
    if not (kernel := fused_kernel(call)) and not blas.LIBRARY:
        pytest.skip("NumPy has another BLAS")
    assert kernel
    return kernel


def results(kernel, inputs, cotangent):
    found = [kernel.forward(*inputs), *kernel.backward(cotangent, *inputs)]
    return [None if each is None else each.copy() for each in found]


def assert_close(found, expected, roundoffs):
    """Within so many roundoffs of the largest result, with the same infinities and NaNs."""
    for got, true in zip(found, expected, strict=True):
        assert (got is None) == (true is None)
        if got is not None:
            size = np.abs(true[np.isfinite(true)]).max(initial=1)
            np.testing.assert_allclose(got, true, 0, roundoffs * np.finfo(got.dtype).eps * size)


def assert_agrees(name, shapes, attributes, dtype):
    call = call_of(name, shapes, attributes, dtype)
    drawn = draw(OPS[name], shapes, attributes, dtype)
    assert_close(results(compiled(call), *drawn), results(ArrayKernel(call), *drawn), 64)


@pytest.mark.parametrize(
    ("name", "shapes", "attributes", "dtype"),
    [*((*case, SINGLE) for case in EVERY), *((*case, DOUBLE) for case in LARGE)],
    ids=lambda x: str(x) if isinstance(x, str | np.dtype) else "",
)
def test_agrees_with_the_array_form(name, shapes, attributes, dtype):
    assert_agrees(name, shapes, attributes, dtype)


@pytest.mark.parametrize("name", REDUCING)
def test_a_reduction_finds_its_groups_along_any_axes(name):
    shape, declined = (2, 3, 1, 17, 2), []
    for axes in (x for count in range(1, 6) for x in combinations(range(5), count)):
        if fused_kernel(call_of(name, [shape], {"dim": axes}, SINGLE)):
            assert_agrees(name, [shape], {"dim": axes}, SINGLE)
        else:
            declined.append(axes)
    assert declined == [(0, 3), (0, 2, 3)]


@pytest.mark.parametrize(("name", "shapes", "attributes"), EVERY, ids=[x[0] for x in EVERY])
def test_results_depend_on_neither_threads_nor_earlier_runs(name, shapes, attributes, monkeypatch):
    call, found = call_of(name, shapes, attributes, SINGLE), []
    inputs, cotangent = draw(OPS[name], shapes, attributes, SINGLE)
    spoilt = [x * np.nan if x is not None and is_float(x) else x for x in inputs]
    for limit in (1, 2, 5):
        monkeypatch.setattr(threads, "LIMIT", limit)
        kernel = compiled(call)
        found.append(frozen(results(kernel, inputs, cotangent)))
        results(kernel, spoilt, cotangent * np.float32("nan"))
        found.append(frozen(results(kernel, inputs, cotangent)))
    assert found == found[:1] * 6


def test_a_numpy_scalar_is_not_read_as_an_array():
    kernel, x = compiled(call_of("mse_loss", [(4,), (4,)], {}, SINGLE)), np.ones(4, SINGLE)
    for u in np.arange(100, dtype=SINGLE):
        assert results(kernel, [x, 0 * x], u)[1].tolist() == [u / 2] * 4


def compiled_cases(name):
    for shapes, attributes in CASES[name]:
        if fused_kernel(call_of(name, shapes, attributes, SINGLE)):
            yield shapes, attributes, *draw(OPS[name], shapes, attributes, SINGLE)


@pytest.mark.parametrize("name", [*NAMES, "reshape", "transpose", "slice"])
def test_gives_only_the_wanted_gradients(name):
    for shapes, attributes, *drawn in compiled_cases(name):
        for only in range(-1, len(shapes)):
            call = call_of(name, shapes, attributes, SINGLE, only)
            assert_close(results(compiled(call), *drawn), results(ArrayKernel(call), *drawn), 64)


@pytest.mark.parametrize("special", [np.nan, np.inf, -np.inf])
@pytest.mark.parametrize("name", NAMES)
def test_infinity_and_nan_spread_as_in_the_array_form(name, special):
    for shapes, attributes, inputs, cotangent in compiled_cases(name):
        first = next(filter(is_float, inputs))
        first.flat[first.size // 2] = special
        call = call_of(name, shapes, attributes, SINGLE)
        found, expected = (results(x(call), inputs, cotangent) for x in (compiled, ArrayKernel))
        assert_close(found, expected, 64)


@pytest.mark.parametrize("dtype", [SINGLE, DOUBLE], ids=str)
@pytest.mark.parametrize("name", ["tanh", "sigmoid", "gelu", "silu", "softplus"])
def test_activations_keep_their_relative_accuracy_over_the_whole_range(name, dtype):
    info = np.finfo(dtype)
    sizes = [np.linspace(0, 40, 1500), np.linspace(40, -1.1 * np.log(info.tiny), 500)]
    sizes += [2.0 ** np.linspace(info.minexp, info.maxexp - 1, 300)]
    x = np.concatenate([sign * each for each in sizes for sign in (1, -1)]).astype(dtype)
    got = results(compiled(call_of(name, [x.shape], {}, dtype)), [x], np.ones_like(x))
    wide = [x.astype(QUAD)], np.ones_like(x).astype(QUAD)
    true = results(ArrayKernel(call_of(name, [x.shape], {}, QUAD)), *wide)
    # The slopes of gelu and silu cross zero between −2 and 0.
    floors = info.tiny * 1000, np.where((x > -2) & (x < 0), 0.25, info.tiny * 1000)
    for ours, exact, floor in zip(got, true, floors, strict=True):
        error = np.abs(ours.astype(QUAD) - exact).astype(DOUBLE)
        assert (error / np.maximum(np.abs(exact.astype(DOUBLE)), floor)).max() < 5 * info.eps


@pytest.mark.parametrize("dtype", [SINGLE, DOUBLE], ids=str)
@pytest.mark.parametrize("function", [np.exp, np.log, np.log1p])
def test_a_vector_function_is_within_an_ulp_over_the_whole_range(function, dtype):
    info, out = np.finfo(dtype), np.empty(12_010, dtype)
    sizes = 2.0 ** np.linspace(info.minexp - info.nmant, info.maxexp - 1e-3, 2000)
    spread = [np.linspace(0, 4, 3000), np.linspace(0, -1.1 * np.log(info.tiny), 1000), sizes]
    edges = [np.array([0, 1, info.max, np.inf, np.nan])]
    x = np.concatenate([sign * each for each in spread + edges for sign in (1, -1)]).astype(dtype)
    Launch(applied, dtype, Split(1, 1), out=out, size=x.size, function=Fixed(function))(x)
    with np.errstate(all="ignore"):
        exact = function(x.astype(QUAD))
        nearest = exact.astype(DOUBLE).astype(dtype)
        errors = np.abs(out.astype(QUAD) - exact) / np.spacing(np.abs(nearest)).astype(QUAD)
    is_finite = np.isfinite(nearest)
    np.testing.assert_array_equal(out[~is_finite], nearest[~is_finite])
    assert errors[is_finite].astype(DOUBLE).max() < 1


def test_a_power_is_rounded_to_nearest_and_has_every_special_case():
    rng, tiny = np.random.default_rng(0), np.finfo(SINGLE).smallest_subnormal
    edges = [0, tiny, 0.5, 1, 1 + 2**-23, 2, 2.5, 3, 2**24 - 1, 2**24, 3e38, np.inf, np.nan]
    grid = np.meshgrid(*[np.float32([*edges, *np.negative(edges)])] * 2)
    bases = np.float32([*2 ** rng.uniform(-149, 127, 2000), *rng.uniform(0.9, 1.1, 1000)])
    exponents = np.float32(rng.uniform(-155, 130, 3000) / np.log2(bases))
    x, y = np.append(grid[0], bases), np.append(grid[1], exponents)
    with np.errstate(all="ignore"):
        nearest = np.power(x.astype(DOUBLE), y.astype(DOUBLE)).astype(SINGLE)
    got = compiled(call_of("power", [x.shape] * 2, {}, SINGLE)).forward(x, y)
    np.testing.assert_array_equal(got, nearest)
    assert (np.signbit(got) == np.signbit(nearest))[~np.isnan(got)].all()


def applied(part, input, *, out, size, function):
    for at in part.spans(size):
        out[at] = function(input[at])


@pytest.mark.parametrize("label", [-1, 263, 2**62])
def test_a_label_out_of_range_is_refused_and_never_followed(label):
    kernel, labels = (
        compiled(call_of("cross_entropy", [ROWS, (301,)], {}, SINGLE)),
        np.zeros(301, int),
    )
    labels[200] = label
    with pytest.raises(UsageError, match=f"target holds {label}"):
        kernel.forward(normal(0, ROWS), labels)


@needs_openblas
def test_products_from_several_threads_leave_blas_as_it_was(monkeypatch):
    monkeypatch.setattr(threads, "LIMIT", 3)
    get_threads = ctypes.CFUNCTYPE(ctypes.c_int)(blas.LIBRARY.get_threads)
    set_threads = ctypes.CFUNCTYPE(None, ctypes.c_int)(blas.LIBRARY.set_threads)
    left, right, before = normal(0, (130, 790)), normal(1, (790, 140)), get_threads()
    try:
        set_threads(1)
        expected = frozen(ops.matmul(left, right))
        set_threads(2)
        with ThreadPoolExecutor(3) as pool:
            assert frozen(list(pool.map(ops.matmul, [left] * 30, [right] * 30))) == [expected] * 30
        assert get_threads() == 2
    finally:
        set_threads(before)


def test_the_array_form_stands_in(monkeypatch):
    monkeypatch.setattr(blas, "LIBRARY", None)
    assert fused_kernel(call_of("matmul", [(2,), (2,)], {}, DOUBLE)) is None
    assert ops.matmul(np.array([1.0, 2.0]), np.array([3.0, 4.0])) == 11
