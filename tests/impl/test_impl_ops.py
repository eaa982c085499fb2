"""The ops and their VJPs: known values, agreement with torch, and bad input."""

import inspect
from functools import partial
from operator import attrgetter

import numpy as np
import pytest
import torch
from impl_op_cases import CASES, draw, is_float, shapes_of
from impl_support import BFLOAT16, DTYPES, frozen
from torch.nn import functional

from truestep.core.errors import UsageError
from truestep.core.op_table import OPS
from truestep.impl import ops

pytestmark = pytest.mark.filterwarnings("error", "ignore:Using padding='same'", "ignore:reduction")


def strided(values):
    view = np.zeros((*values.shape, 2), values.dtype)[..., 0]
    view[...] = values
    return view


def read_only(values):
    values = values.copy()
    values.flags.writeable = False
    return values


def by_torch(op, inputs, attributes, cotangent):
    """The result and the gradients, in float64."""
    roles = op.roles(shapes_of(inputs))
    tensors = [
        x if x is None else torch.tensor(x.astype("float64") if is_float(x) else x) for x in inputs
    ]
    reals = [x.requires_grad_() for x, role in zip(tensors, roles, strict=True) if role == "real"]
    function = TORCH_FORMS.get(op.name) or attrgetter(op.torch_name)(torch)
    keywords = op.keywords(tensors, attributes)
    keywords.pop("dropout_mask", None)  # torch draws its own
    result = function(**keywords)
    roles = roles[: op.count_mentioned(inputs)]
    grads = iter(torch.autograd.grad(result, reals, torch.tensor(cotangent.astype("float64"))))
    return [result.detach().numpy(), *(next(grads).numpy() if x == "real" else None for x in roles)]


def gated(activation, gate, up, gate_half="first", **attributes):
    if up is None:
        gate, up = gate.chunk(2, -1) if gate_half == "first" else gate.chunk(2, -1)[::-1]
    return activation(gate, **attributes) * up


def rope(input, cos, sin, interleaved=False, repeated=False):
    is_full = repeated or 2 * cos.shape[-1] > input.shape[-1]
    pairs = cos.shape[-1] // 2 if is_full else cos.shape[-1]
    turn, features = torch.tensor([[0.0, 1], [-1, 0]]), torch.eye(pairs)
    quarter = torch.kron(*(features, turn) if interleaved else (turn, features)).double()
    if not is_full:
        cos, sin = (x.repeat_interleave(2, -1) if interleaved else x.tile(2) for x in (cos, sin))
    x, rest = input.tensor_split([2 * pairs], -1)
    return torch.cat([x * cos + x @ quarter * sin, rest], -1)


def linear_cross_entropy(input, linear_weight, target, linear_bias, z_loss=0, softcap=0, **rest):
    logits = functional.linear(input, linear_weight, linear_bias).reshape(target.numel(), -1)
    logits = softcap * (logits / softcap).tanh() if softcap else logits
    loss = functional.cross_entropy(logits, target.flatten(), **rest)
    if z_loss:
        loss = loss + z_loss * logits[target != rest["ignore_index"]].logsumexp(1).square().mean()
    return loss.view(target.shape) if loss.ndim else loss


TORCH_FORMS = {
    "swiglu": partial(gated, functional.silu),
    "geglu": partial(gated, functional.gelu),
    "rope": rope,
    "linear_cross_entropy": linear_cross_entropy,
    "dropout": lambda input, mask, p: input * mask * (1 / (1 - p) if p < 1 else 0),
    "slice": lambda input, **rest: torch.ops.aten.slice(input, **rest),
}


@pytest.mark.parametrize("name", OPS)
def test_agrees_with_torch(name):
    op, tolerances = OPS[name], [1e-13, 1e-5, 2**-10, 2**-7]
    for shapes, attributes in CASES[name]:
        for dtype, tolerance in zip(DTYPES, tolerances, strict=True):
            inputs, cotangent = draw(op, shapes, attributes, dtype)
            expected = by_torch(op, inputs, attributes, cotangent)
            for layout in (np.array, strided, read_only):
                given = [x if x is None else layout(x) for x in (cotangent, *inputs)]
                results = run_checked(op, given, attributes)
                for got, true in zip(results, expected, strict=True):
                    assert (got is None) == (true is None)
                    if got is not None:
                        assert (got.dtype, got.shape) == (dtype, true.shape)
                        np.testing.assert_allclose(
                            got.astype("float64"), true, tolerance, tolerance, err_msg=str(shapes)
                        )


def run_checked(op, given, attributes):
    """The result and the gradients, which must be new arrays. No argument may change."""
    before, keywords = frozen(given), op.keywords(given[1:], attributes)
    grads = getattr(ops, f"{op.name}_vjp")(given[0], **keywords)
    results = [getattr(ops, op.name)(**keywords), *grads]
    assert type(grads) is tuple
    assert frozen(given) == before
    taken = [x for x in given if x is not None]
    for each in (x for x in results if x is not None):
        assert type(each) is np.ndarray and each.flags.writeable
        assert not any(np.shares_memory(each, other) for other in taken)
        taken.append(each)
    return results


@pytest.mark.parametrize("name", OPS)
def test_signature_is_the_tables(name):
    def plain(signature):
        return [
            (x.name, x.kind, x.default)
            for x in signature.parameters.values()
            if x.name != "return_lse"
        ]

    declared = plain(OPS[name].signature)
    assert plain(inspect.signature(getattr(ops, name))) == declared
    first, *rest = plain(inspect.signature(getattr(ops, f"{name}_vjp")))
    assert (first[0], rest) == ("cotangent", declared)


def lists(arrays):
    return [each.tolist() for each in arrays]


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


def test_kl_div_is_zero_where_the_target_is():
    x, zeros = np.array([-1, -np.inf]), np.zeros(2)
    assert ops.kl_div(x, zeros) == ops.kl_div(x, zeros - np.inf, log_target=True) == 0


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
    "index holds 3, but must be": lambda: ops.gather(X, 1, np.array([[3]])),
    "input must hold integers": lambda: ops.embedding(X, X),
    "condition must hold booleans": lambda: ops.where(X, X, X),
    "takes a list": lambda: ops.concatenate(X),
    "needs the attribute eps|missing a required": lambda: ops.rms_norm(X),
    "target holds -1": lambda: ops.cross_entropy(X, np.array([0, -1])),
    "must have two halves": lambda: ops.swiglu(X),
    "gate_half is for one packed input": lambda: ops.geglu(X, X, gate_half="second"),
    "no 2 equal groups": lambda: ops.group_norm(X, 2),
    "one column, or two, for each pair": lambda: ops.rope(X, X, X),
    "must broadcast to the input's": lambda: ops.rope(X, X.T[:, :1], X.T[:, :1]),
    "target holds 2, but must be": lambda: ops.linear_cross_entropy(X, X, np.array([0, 2])),
    "cotangent has dtype float32": lambda: ops.relu_vjp(X.astype("float32"), X),
}


@pytest.mark.parametrize("message", BAD_CALLS)
def test_bad_call(message):
    with pytest.raises(UsageError, match=message):
        BAD_CALLS[message]()


def test_every_op_is_exported_with_its_vjp():
    assert set(ops.__all__) == {name + ending for name in OPS for ending in ("", "_vjp")}
