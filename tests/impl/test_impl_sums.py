"""Partial sums in an accumulator of their own, and matrix products in binary128."""

import pickle
from fractions import Fraction

import numpy as np
import pytest

import truestep
from truestep import UsageError, get_format, ops, rationals
from truestep.backends import get_backend
from truestep.impl.cpu.sums import narrow_product, narrow_total, triple_product
from truestep.impl.numbers import QUAD, quads, to_exact
from truestep.spec.arithmetic.rounded import Rounded


def folded(terms, format):
    """The stated order, on rationals and with the spec's rounding."""
    number, total = Rounded(get_format(format)).number, 0
    for term in terms:
        total = float(number(Fraction(total) + term))
        if not np.isfinite(total):
            break
    return total


@pytest.mark.parametrize("format", ["bfloat16", "float16", "float32", "fp8", "fp4", "e10m24"])
def test_each_partial_sum_is_rounded_once(format):
    rng = np.random.default_rng(0)
    scale = 2.0 ** rng.integers(-13, 8, (2, 6, 1))
    left = (rng.standard_normal((2, 6, 9)) * scale).astype("f4").astype(float)
    right = rng.standard_normal((9, 19)).astype("f4").astype(float)
    terms = np.moveaxis(to_exact(left)[..., None] * to_exact(right), -2, -1)
    wanted = [folded(each, format) for each in terms.reshape(-1, 9)]
    np.testing.assert_array_equal(narrow_product(left, right, get_format(format)).ravel(), wanted)


@pytest.mark.parametrize("sign", [1, -1])
def test_a_tie_that_only_the_double_sees_is_not_one(sign):
    bfloat16, tiny = get_format("bfloat16"), 2.0**-80
    for terms, wanted in [([tiny, 257], 258), ([-tiny, 259], 258), ([0, 257], 256)]:
        assert narrow_total(sign * np.array(terms, float), (0,), bfloat16) == sign * wanted


def test_sums_take_their_axes_in_c_order():
    values = np.random.default_rng(1).standard_normal((5, 3, 7)).T
    wanted = [folded(to_exact(values[:, at]).flat, "e5m3") for at in range(3)]
    assert narrow_total(values, (2, 0), get_format("e5m3")).ravel().tolist() == wanted


ONES = np.ones((1000, 1))
SUMS = {  # each adds up 1,000 ones, in its output or in the gradient of its input
    "sum": lambda x: (x * ONES).sum(),
    "matmul": lambda x: (ONES.T @ (ONES @ x)).reshape(),
    "linear": lambda x: ops.linear(ops.linear(ONES, x).T, ONES.T).reshape(),
    "embedding": lambda x: ops.embedding(np.zeros(1000, int), x).sum(),
    "conv2d": lambda x: ops.conv2d(x[None, None], ONES[None, None], padding=(999, 0)).sum(),
}


@pytest.mark.parametrize("name", SUMS)
@pytest.mark.parametrize(
    ("format", "accumulator", "wanted"),
    [("bf16", None, 1000), ("bf16", "bf16", 256), ("fp32", "e5m4", 32), ("e6m9", "fp32", 1000)],
)
def test_a_graph_runs_in_its_states_accumulator(name, format, accumulator, wanted):
    graph = truestep.trace(SUMS[name], (1, 1))
    run = graph.vjp(graph.init(format, accumulator=accumulator), [[1]])
    assert rationals((run.output, run.input_grads[0])) == (wanted, [[wanted]])
    assert run.output.dtype == get_backend(format).tensor(0).dtype


def test_a_state_keeps_its_accumulator():
    graph = truestep.trace(truestep.nn.Linear(2, 2), (2,))
    state = graph.init("float32").to("bfloat16", accumulator="float16")
    for each in (state.copy(), state.freeze("bias"), pickle.loads(pickle.dumps(state))):
        assert each.accumulator == get_format("float16")
    assert state != graph.init("bfloat16") == graph.init("bfloat16", accumulator="float32")
    for format, accumulator in [("exact", "fp32"), ("fp64", "fp32"), ("bf16", "binary128")]:
        with pytest.raises(UsageError, match="accumulator"):
            graph.init(format, accumulator=accumulator)


def full_quads(rng, shape, spread):
    count = int(np.prod(shape))
    tops = (int.from_bytes(rng.bytes(15), signed=True) for _ in range(count))
    powers = (Fraction(2) ** int(x - 119) for x in rng.integers(-spread, spread + 1, count))
    return quads(top * power for top, power in zip(tops, powers, strict=True)).reshape(shape)


@pytest.mark.parametrize("spread", [0, 30, 360])
def test_a_binary128_product_is_within_its_last_rounding(spread):
    rng = np.random.default_rng(spread)
    left, right = full_quads(rng, (2, 3, 40), spread), full_quads(rng, (11, 40), spread).T
    left[0, 0, ::3] = 0
    true = to_exact(left) @ to_exact(right)
    sizes = abs(to_exact(left)) @ abs(to_exact(right))
    error = abs(to_exact(triple_product(left, right)) - true)
    assert (error <= abs(true) / 2**113 + sizes / 2**140).all()


def test_binary128_keeps_every_bit_and_its_whole_range():
    graph = truestep.trace(lambda a, b: a @ b, (16, 16), (16, 16))
    state, identity = graph.init("binary128"), np.eye(16).astype(QUAD)
    for spread in (300, 16000):
        values = full_quads(np.random.default_rng(2), (16, 16), spread)
        assert (graph.forward(state, values, identity).output == values).all()
        assert (graph.forward(state, identity, values).output == values).all()
    identity[0, 0] = np.inf
    assert np.isinf(graph.forward(state, identity, values).output[0]).all()
