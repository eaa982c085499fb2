"""The ops and their VJPs: known values, agreement with torch, and bad input."""

import numpy as np
import pytest
import torch
from impl_support import BFLOAT16, DTYPES, frozen, normal

from truestep.core.errors import UsageError
from truestep.core.op_table import OPS
from truestep.impl import ops

pytestmark = pytest.mark.filterwarnings("error")

PAIRS = [[(), ()], [(3,), (3,)], [(2, 1, 3), (4, 1)], [(), (2, 3)], [(0, 3), (1, 3)], [(1,), ()]]
PRODUCTS = [
    [(3,), (3,)], [(2, 3), (3,)], [(3,), (3, 4)], [(2, 3), (3, 4)], [(5, 2, 3), (3,)],
    [(3,), (5, 3, 4)], [(5, 2, 3), (3, 4)], [(2, 3), (5, 3, 4)], [(6, 1, 2, 3), (5, 3, 4)],
    [(2, 0), (0, 4)], [(0, 2, 3), (3, 4)], [(5, 2, 0), (0,)], [(1,), (1, 1, 1)],
]  # fmt: skip
SUMS = [((), None), ((), -1), ((0, 3), 0), ((2, 3, 4), None), ((2, 3, 4), 1), ((2, 3, 4), (-1, 0))]
BINARY = ("add", "subtract", "multiply", "divide", "power")
CASES = [
    *((name, shapes, {}) for name in BINARY for shapes in PAIRS),
    *((name, [shape], {}) for name in ("negate", "relu") for shape in [(), (0,), (4, 5)]),
    *(("matmul", shapes, {}) for shapes in PRODUCTS),
    *(("sum", [shape], {"dim": d, "keepdim": k}) for shape, d in SUMS for k in (False, True)),
]


def strided(values):
    view = np.zeros((*values.shape, 2), values.dtype)[..., 0]
    view[...] = values
    return view


def by_torch(name, inputs, attributes):
    """The result in float64, a cotangent in the inputs' dtype, and the VJP in float64."""
    tensors = [torch.tensor(each.astype("float64"), requires_grad=True) for each in inputs]
    result = getattr(torch, OPS[name].torch_name)(*tensors, **attributes)
    cotangent = normal(9, tuple(result.shape), inputs[0].dtype)
    grads = torch.autograd.grad(result, tensors, torch.tensor(cotangent.astype("float64")))
    return cotangent, [result.detach().numpy(), *(each.numpy() for each in grads)]


@pytest.mark.parametrize(("name", "shapes", "attributes"), CASES, ids=str)
def test_agrees_with_torch(name, shapes, attributes):
    tolerances = [1e-13, 1e-5, 2**-10, 2**-7]
    for dtype, tolerance in zip(DTYPES, tolerances, strict=True):
        for layout in (np.asarray, strided):
            inputs = [layout(normal(seed, shape, dtype)) for seed, shape in enumerate(shapes)]
            if name == "power":
                np.abs(inputs[0], out=inputs[0])
            cotangent, expected = by_torch(name, inputs, attributes)
            before = frozen([cotangent, *inputs])
            grads = getattr(ops, f"{name}_vjp")(cotangent, *inputs, **attributes)
            results = [getattr(ops, name)(*inputs, **attributes), *grads]
            assert type(grads) is tuple
            assert frozen([cotangent, *inputs]) == before
            for index, (got, true) in enumerate(zip(results, expected, strict=True)):
                assert (type(got), got.dtype, got.shape) == (np.ndarray, dtype, true.shape)
                assert got.flags.writeable
                others = [cotangent, *inputs, *results[:index]]
                assert not any(np.shares_memory(got, each) for each in others)
                np.testing.assert_allclose(got.astype("float64"), true, tolerance, tolerance)


def lists(arrays):
    return [each.tolist() for each in arrays]


def test_broadcasting_weighs_by_the_cotangent():
    assert lists(ops.multiply_vjp(np.array([2.0, 3.0]), np.ones(2), np.ones(1))) == [[2, 3], [5]]


def test_power_at_zero():
    by_input, by_exponent = ops.power_vjp(np.ones(3), np.zeros(3), np.array([2.0, 1.0, 0.0]))
    assert lists([by_input, by_exponent]) == [[0, 1, 0], [0, 0, 0]]


def test_power_of_a_negative_base_with_a_large_even_exponent():
    one = np.ones(1, "float32")
    assert ops.power_vjp(one, -one, one * 2**26)[0] == -(2**26)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_relu_at_zero_and_nan(dtype):
    values = np.array([-1, 0, 2, np.nan], dtype)
    assert np.array_equal(ops.relu(values).astype("float64"), [0, 0, 2, np.nan], equal_nan=True)
    assert lists(ops.relu_vjp(np.full(3, np.inf, dtype), values[:3])) == [[0, 0, np.inf]]


def test_divide_vjp_does_not_square_the_divisor():
    big = np.full(1, 2.0**100, "float32")
    assert ops.divide_vjp(np.ones(1, "float32"), big, big)[1] == -(2.0**-100)


@pytest.mark.parametrize("dtype", DTYPES[2:], ids=str)
def test_16_bit_sums_accumulate_in_float32(dtype):
    ones = np.ones((4096, 2), dtype)
    assert ops.sum(ones, 0).tolist() == [4096, 4096]
    assert ops.matmul(ones[:, 0], ones).tolist() == [4096, 4096]
    assert ops.add_vjp(ones, ones, ones[0])[1].tolist() == [4096, 4096]


def test_no_warning_escapes():
    big, zero = np.full(2, 60000, "float16"), np.zeros(2, "float16")
    with np.errstate(all="raise"):
        results = [ops.add(big, big), ops.divide(big, zero), ops.sum(big), ops.matmul(big, big)]
        assert all(np.isinf(each).all() for each in results)
        assert np.isnan(ops.power_vjp(big, -big, zero + 1)[1]).all()


def test_arguments_by_name():
    assert ops.power(exponent=np.array(3.0), input=np.array(2.0)) == 8
    assert ops.sum(np.ones((2, 3)), 1, True).tolist() == [[3], [3]]


X = np.ones((2, 3))
BAD_CALLS = {
    "has dtype float64, but other has float32": lambda: ops.add(X, X.astype("float32")),
    "has dtype float16, but other": lambda: ops.add(X.astype("float16"), X.astype(BFLOAT16)),
    "has dtype int64": lambda: ops.negate(X.astype("int64")),
    "must be a NumPy array, not float": lambda: ops.multiply(X, 2.0),
    "masked array": lambda: ops.sum(np.ma.array(X)),
    "do not broadcast": lambda: ops.divide(X, X.T),
    "do not multiply": lambda: ops.matmul(X, X),
    "out of range": lambda: ops.sum(X, dim=2),
    "did you mean 'keepdim'": lambda: ops.sum(X, keepdims=True),
    "missing a required argument": lambda: ops.add(X),
    "the cotangent has shape": lambda: ops.add_vjp(X[0], X, X),
    "cotangent has dtype float32": lambda: ops.relu_vjp(X.astype("float32"), X),
}


@pytest.mark.parametrize("message", BAD_CALLS)
def test_bad_call(message):
    with pytest.raises(UsageError, match=message):
        BAD_CALLS[message]()


def test_every_op_is_exported_with_its_vjp():
    assert set(ops.__all__) == {name + ending for name in OPS for ending in ("", "_vjp")}
