"""Plain NumPy functions as the specs of kernels."""

import ml_dtypes
import numpy as np
import pytest
from scipy import special

import truestep
from truestep.core.errors import UsageError

TABLE = np.random.default_rng(1).standard_normal((24, 16)).astype(np.float32)
LABELS = np.arange(24) * 5 % 16


def softmax(x):
    weights = np.exp(x - x.max(axis=-1, keepdims=True))
    return weights / weights.sum(axis=-1, keepdims=True)


def layer_norm(x, y):
    centred = x - x.mean(-1, keepdims=True)
    return centred / np.sqrt(x.var(-1, keepdims=True) + 1e-5) * y[0] + y[1]


def attention(x, y):
    scores = x @ y.T / np.sqrt(x.shape[-1])
    scores[np.triu(np.ones(scores.shape, bool), 1)] = -np.inf
    return softmax(scores) @ y


def rope(x, y):
    angles = np.outer(np.arange(len(x)), 10000.0 ** -np.linspace(0, 1, 8))
    out = np.empty_like(x)
    out[:, ::2] = x[:, ::2] * np.cos(angles) - x[:, 1::2] * np.sin(angles)
    out[:, 1::2] = x[:, ::2] * np.sin(angles) + x[:, 1::2] * np.cos(angles)
    return out


def cross_entropy(x, y):
    shifted = x - np.max(x, axis=1, keepdims=True)
    return np.log(np.exp(shifted).sum(1)) - shifted[np.arange(len(x)), LABELS]


def recurrence(x, y):
    state, rows = np.zeros(16), []
    for row, gate in zip(x[:6], special.expit(y)):  # noqa: B905
        state = gate * state + row
        rows.append(state)
    return np.stack(rows)


def through_views(x, y):
    x = x.copy()
    first, rest = np.split(x, [4], axis=1)
    first *= 2
    rest.T[::-1][:3] = y.T[:3]
    x.reshape(-1)[5:9] += 1
    x.T.reshape(-1)[:] = 0  # a copy
    np.add(x[1:], x[:-1], out=x[1:])
    return x


def scalars_are_rebound(x, y):
    total = kept = x[0, 0]
    total += y[0, 0]
    return x * kept + total


def masked_in_place(x, y):
    x = x * 1
    x[x < 0] = 0.5
    return x


def added_at(x, y):
    out = np.zeros_like(x, shape=(16, 16))
    np.add.at(out, LABELS, x)
    return out


def convolution(x, y):
    windows = np.lib.stride_tricks.sliding_window_view(np.pad(x, 1), (3, 3))
    return np.einsum("ijkl,kl->ij", windows, y[:3, :3])


LAYERS = {
    "softmax": lambda x, y: softmax(x),
    "rms_norm": lambda x, y: x / np.sqrt(np.mean(x**2, -1, keepdims=True) + 1e-6) * y[0],
    "swiglu": lambda x, y: x / (1 + np.exp(-x)) * y,
    "gelu": lambda x, y: 0.5 * x * (1 + special.erf(x / np.sqrt(2))),
    **{x.__name__: x for x in (layer_norm, attention, rope, cross_entropy, recurrence)},
}
FUNCTIONS = {
    "captured": lambda x, y: x * TABLE + TABLE @ y[:16],
    "softplus": lambda x, y: np.logaddexp(0, x) + np.logaddexp(x, y),
    "where": lambda x, y: np.where((x > 0) & ~(y >= x), x, np.clip(y, -1, 0.5)),
    "counts": lambda x, y: x / (1 + (y > 0).sum(0)) + ((x > 1) + (y > 1)),
    "logical": lambda x, y: x * np.logical_and(x.clip(0), y > 0) + np.any(y > 2, 1)[:, None],
    "products": lambda x, y: np.tensordot(x, y, (0, 0)) + x.T.dot(y) + np.inner(x[:16], y[:16]),
    "dot": lambda x, y: np.dot(x.reshape(2, 12, 16), y.reshape(3, 16, 8)),
    "outer": lambda x, y: np.subtract.outer(x[0], y[0]) + np.outer(x[1], y[1]) + np.vdot(x, y),
    "joined": lambda x, y: np.concatenate([np.flip(x, 0), np.roll(y, 3), TABLE], -1).swapaxes(0, 1),
    "padded": lambda x, y: np.pad(np.pad(x, 1, constant_values=2), ((0, 2), (1, 0)), "reflect"),
    "taken": lambda x, y: np.take_along_axis(x, LABELS[:, None], 1) + y.take(LABELS, 0),
    "running": lambda x, y: x.cumsum(1) + np.maximum.accumulate(y) + np.diff(x, axis=0).sum(0),
    "reduced": lambda x, y: x.std(0, ddof=1) + np.maximum.reduce(y) + x.sum(()) + y[:3].prod(0),
    "norms": lambda x, y: x / np.linalg.norm(x, axis=1, keepdims=True) * np.linalg.norm(y[0], 1),
    "sorted": lambda x, y: np.sort(x) + np.take_along_axis(y, np.argsort(-x, 0), 0),
    "argmax": lambda x, y: y[np.arange(24), x.argmax(-1)] * y.flatten()[np.argmin(x)],
    "quantised": lambda x, y: (x * 8).astype(np.int32).astype(x.dtype) + np.round(y * 4) % 3,
    "fp8": lambda x, y: x.astype(ml_dtypes.float8_e4m3fn).astype(np.float32) * y,
    **{
        each.__name__: each
        for each in (through_views, scalars_are_rebound, masked_in_place, added_at, convolution)
    },
}


def drawn(dtype=np.float32):
    return tuple(np.random.default_rng(0).standard_normal((2, 24, 16)).astype(dtype))


def assert_tells_right_from_wrong(function, dtype, error):
    inputs = drawn(dtype)
    right = function(*(each.astype(np.float32) for each in inputs))
    report = truestep.check_op(function, inputs, right.astype(dtype))
    assert report.verdict == "pass", str(report)
    assert truestep.check_op(function, inputs, (right * error).astype(dtype)).verdict == "fail"


@pytest.mark.sampled(2)
@pytest.mark.parametrize("name", LAYERS | FUNCTIONS)
def test_a_function_means_what_numpy_computes(name):
    assert_tells_right_from_wrong((LAYERS | FUNCTIONS)[name], np.float32, 1.001)


@pytest.mark.sampled(5)
@pytest.mark.parametrize("name", LAYERS)
def test_a_layer_is_judged_in_bfloat16(name):
    assert_tells_right_from_wrong(LAYERS[name], ml_dtypes.bfloat16, 1.1)


@pytest.mark.parametrize(("cubic", "verdict"), [(0.044715, "pass"), (0.0447, "fail")])
def test_a_near_miss_of_gelu_is_not_taken_for_it(cubic, verdict):
    def gelu(x, cubic=0.044715):
        return x / 2 * (1 + np.tanh(np.sqrt(2 / np.pi) * x * (1 + cubic * x * x)))

    x = drawn()[0]
    report = truestep.check_op(lambda x: gelu(x, cubic), (x,), gelu(x).astype(x.dtype))
    assert report.verdict == verdict


VIEWS = (
    np.transpose,
    np.copy,
    np.ravel,
    lambda x: x[::-1],
    lambda x: x[..., 1::2],
    lambda x: x[len(x) // 2 :],
    lambda x: x[None],
    lambda x: x + 1,
    lambda x: x.reshape(-1, 1, order="F"),
    lambda x: x.reshape(len(x), -1),
    lambda x: x.astype(x.dtype, copy=False),
    lambda x: x[np.arange(len(x))],
    lambda x: np.array_split(x, 2, -1)[0],
)


@pytest.mark.sampled(4)
@pytest.mark.parametrize("seed", range(4))
def test_a_write_goes_through_the_views_that_numpy_makes(seed):
    def function(x):
        random, parts = np.random.default_rng(seed), []
        for _ in range(25):
            chain = [x.copy()]
            for at in random.integers(len(VIEWS), size=4):
                chain.append(VIEWS[at](chain[-1]) if chain[-1].size else chain[-1])
            chain[random.integers(5)] *= 2
            chain[random.integers(5)][..., :1] = 3
            parts += [each.flatten() for each in chain]
        return np.concatenate(parts)

    x = np.arange(24.0).reshape(2, 3, 4) + 5
    assert truestep.check_op(function, (x,), function(x)).verdict == "pass"


def filled_in(x):
    out = np.zeros(x.shape)
    out[0] = x[0]
    return out


def filled_by_element(x):
    out = np.zeros(x.shape)
    out[0, 0] = x[0, 0]
    return out


def accumulated(x):
    out = np.zeros(x.shape)
    out += x
    return out


@pytest.mark.parametrize(
    ("function", "words", "line"),
    [
        (filled_in, "np.zeros_like", "out[0] = x[0]"),
        (filled_by_element, "np.zeros_like", "out[0, 0] = x[0, 0]"),
        (accumulated, "a = a + b", "out += x"),
        (lambda x: np.take(x, [0], 0, np.zeros((1, 16), x.dtype)), "np.zeros_like", "np.take"),
        (lambda x: np.asarray(x) * 2, "Leave out np.asarray", "np.asarray(x) * 2"),
        (lambda x: special.softmax(x), "Leave out np.asarray", "special.softmax(x)"),
        (lambda x: x if x.sum() > 0 else -x, "np.where", "x.sum() > 0"),
        (lambda x: x[x > 0], "real values decide", "x[x > 0]"),
        (lambda x: np.linalg.pinv(x), "numpy.linalg.pinv", "pinv(x)"),
        (lambda x: np.linalg.norm(x, 2) * x, "matrix norm", "norm(x, 2)"),
        (lambda x: np.arctan(x), "arctan", "arctan(x)"),
        (lambda x: x.sum(1, where=TABLE > 0), "'where'", "x.sum(1, where"),
        (lambda x: x.sum(1, dtype=int) * 1.0, "int64", "dtype=int"),
        (lambda x: np.pad(x, 1, "mean"), "mode mean", "np.pad"),
        (lambda x: x.T.ravel("K"), "order of memory", "ravel"),
        (lambda x: x.view(np.int32) * 1.0, "ndarray.view", "x.view"),
        (lambda x: (x * 1j).real, "complex", "x * 1j"),
    ],
)
def test_a_refusal_names_the_cause_and_the_line(function, words, line):
    x = drawn()[0]
    with pytest.raises(UsageError) as caught:
        truestep.check_op(function, (x,), x)
    cause, _, place = str(caught.value).partition(__file__)
    assert "cannot trace" in cause and words in cause
    assert line in place
