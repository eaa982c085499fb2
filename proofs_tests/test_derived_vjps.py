"""A derived VJP admits autograd and the usual hand-written backward, and no more than that.

Each kernel computes in the format of its inputs, and meets every kind of value in short rows,
where a bound has the least to spare.
"""

import itertools

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import truestep
from truestep import WorkLimitError, spec
from truestep.adapters.inputs.cases import OpCase
from truestep.core.formats import get_format
from truestep.spec import equations as eq
from truestep.spec.equations import define_op
from truestep.suite.inputs.op_values import KINDS, op_values

ROWS = {"x": "... d", "w": "d"}


def autograd(forward):
    def backward(u, *inputs):
        inputs = [each.requires_grad_() for each in inputs]
        return torch.autograd.grad(forward(*inputs), inputs, u)

    return backward


def swiglu_from_the_gate(u, g, up):
    s = torch.sigmoid(g)
    return u * up * s * (1 + g * (1 - s)), u * g * s


def swiglu_from_the_output(u, g, up):
    s = torch.sigmoid(g)
    y = g * s
    return u * (y * (1 - s) + s) * up, u * y


def rms_by_hand(u, x, w):
    r = torch.rsqrt((x * x).mean(-1, True) + 1e-6)
    normed, g = x * r, u * w
    return r * (g - normed * (g * normed).mean(-1, True)), (u * normed).sum(0)


def softmax_written_out(x):
    weights = eq.exp(x - eq.greatest(x, -1, True))
    return weights / eq.total(weights, -1, True)


def softmax_by_hand(u, x):
    y = torch.softmax(x, -1)
    return (y * (u - (u * y).sum(-1, True)),)


def scaled_late(u, x, w):
    g = torch.softmax(x @ w.T * 0.3, -1) * u[:, None]
    return g @ w * 0.3, g.T @ x * 0.3


def kinks_by_other_sides(a, b):
    return torch.where(a >= 0, a, a / 4) * torch.where(b >= 0, b, -b) + torch.where(a < b, a, b)


SWIGLU = [autograd(lambda g, up: F.silu(g) * up), swiglu_from_the_gate, swiglu_from_the_output]
RIGHT = {
    "silu": (define_op(lambda g, up: eq.silu(g) * up), SWIGLU),
    "sigmoid": (define_op(lambda g, up: g * eq.sigmoid(g) * up), SWIGLU),
    "exponential": (define_op(lambda g, up: g / (1 + eq.exp(-g)) * up), SWIGLU),
    "rms": (
        define_op(**ROWS)(lambda x, w: x * eq.rsqrt(eq.mean(x * x, -1, True) + 1e-6) * w),
        [autograd(lambda x, w: F.rms_norm(x, w.shape, w, 1e-6)), rms_by_hand],
    ),
    "residual": (
        define_op(**ROWS)(lambda x, w: (eq.rms_norm(x, weight=w, eps=1e-6), x)),
        [autograd(lambda x, w: (F.rms_norm(x, w.shape, w, 1e-6), x))],
    ),
    "softmax": (
        define_op(x="... d")(softmax_written_out),
        [autograd(lambda x: torch.softmax(x, -1)), softmax_by_hand],
    ),
    "product": (
        define_op(x="... d", w="n d")(lambda x, w: eq.logsumexp(x @ w.T * 0.3, -1)),
        [autograd(lambda x, w: torch.logsumexp(x @ w.T * 0.3, -1)), scaled_late],
    ),
    "kinks": (
        define_op(lambda a, b: eq.where(a > 0, a, a / 4) * abs(b) + eq.minimum(a, b)),
        [
            autograd(lambda a, b: F.leaky_relu(a, 0.25) * b.abs() + torch.minimum(a, b)),
            autograd(kinks_by_other_sides),
        ],
    ),
    "ties": (
        define_op(x="... d")(lambda x: eq.greatest(x, -1)),
        [autograd(lambda x: x.amax(-1)), autograd(lambda x: x.max(-1).values)],
    ),
    "forms": (
        define_op(lambda a, b: eq.any_of(a * a - b * b, (a - b) * (a + b))),
        [autograd(lambda a, b: a * a - b * b), autograd(lambda a, b: (a - b) * (a + b))],
    ),
}


def tensors(arrays):
    if isinstance(arrays, tuple | list):
        return tuple(map(tensors, arrays))
    return torch.tensor(arrays.astype(np.float64)).to(getattr(torch, arrays.dtype.name))


def verdict(op, backward, kind, format, factor=1):
    axes = op.family.axes
    shapes = axes.shapes({"...": (24,), **dict.fromkeys(axes.names, 2)})
    inputs, cotangent = op_values(op, OpCase(shapes, kind, seed=1), get_format(format))
    first, *others = backward(tensors(cotangent), *tensors(inputs))
    return truestep.check_vjp(op, inputs, cotangent, [first * factor, *others]).verdict


@pytest.mark.parametrize("name", RIGHT)
def test_no_correct_backward_fails(name):
    op, backwards = RIGHT[name]
    for kind, format, backward in itertools.product(KINDS, ("float16", "float32"), backwards):
        assert verdict(op, backward, kind, format) != "fail", (kind, format, backward)


@pytest.mark.parametrize("name", RIGHT)
def test_a_backward_that_is_off_by_one_part_in_65536_fails_in_float32(name):
    op, (backward, *_) = RIGHT[name]
    assert verdict(op, backward, "normal", "float32") == "pass"
    assert verdict(op, backward, "normal", "float32", 1 + 2**-16) == "fail"


def test_an_output_that_was_saved_in_storage_is_admitted_beside_wider_arithmetic():
    op = define_op(lambda a, b, c: a * b * c)
    a, b, c, u = torch.randn(4, 512, generator=torch.Generator().manual_seed(0)).bfloat16()
    gradients = [None, None, (u.float() * (a * b).float()).bfloat16()]
    report = truestep.check_vjp(op, (a, b, c), u, gradients, profile="compute=float32")
    assert report.verdict == "pass"


def test_a_library_op_does_not_lend_its_range_to_its_input():
    op = define_op(x="d")(lambda x: eq.softmax(x * x))
    x = torch.tensor([300, 1], dtype=torch.float16)
    assert truestep.check_op(op, [x], torch.softmax(x * x, -1)).verdict == "undecided"


def test_forms_that_nest_too_deeply_are_refused():
    def nested(x):
        y = x
        for _ in range(40):
            y = eq.any_of(x * y, y * x)
        return y

    with pytest.raises(WorkLimitError, match="nest too deeply"):
        spec.vjp(define_op(nested), ([1],), [1])
