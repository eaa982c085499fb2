"""Inputs at which ops tend to go wrong, with values worked out from the equations."""

import math

import numpy as np
import pytest
from impl_support import BFLOAT16, DTYPES

from truestep.impl import ops

pytestmark = pytest.mark.filterwarnings("error")
every_dtype = pytest.mark.parametrize("dtype", DTYPES, ids=str)


def arrays(dtype, *values):
    return [np.array(each, dtype) for each in values]


@every_dtype
def test_tied_maxima_share_the_cotangent(dtype):
    assert ops.max_vjp(*arrays(dtype, 1, [1, 1]))[0].tolist() == [0.5, 0.5]


@every_dtype
def test_power_at_a_zero_base_has_no_slope_in_the_exponent(dtype):
    assert ops.power_vjp(*arrays(dtype, 1, 0, 2))[1] == 0


@every_dtype
def test_repeated_indices_add_up(dtype):
    (u, x), index = arrays(dtype, [1, 1], [5]), np.array([0, 0])
    assert ops.gather_vjp(u, x, 0, index)[0].tolist() == [2]
    assert ops.embedding_vjp(u[:, None], index, x[:, None])[1].tolist() == [[2]]


@every_dtype
def test_broadcasting_weighs_by_the_cotangent(dtype):
    assert ops.multiply_vjp(*arrays(dtype, [2, 3], [1, 1], [1]))[1].tolist() == [5]


@every_dtype
def test_each_row_of_a_loss_has_its_own_cotangent(dtype):
    u, logits = arrays(dtype, [0, 1], [[0, 0], [0, 0]])
    gradient, _ = ops.cross_entropy_vjp(u, logits, np.array([0, 0]), reduction="none")
    assert gradient.tolist() == [[0, 0], [-0.5, 0.5]]


def test_a_variance_does_not_cancel():
    x, size = np.array([8192, 8193], "float32"), np.float32(0.5 / math.sqrt(0.25 + 2**-20))
    assert ops.layer_norm(x, eps=2**-20).tolist() == [-size, size]
    for shape in [(2, 1), (1, 1, 2)]:
        normalized = ops.batch_norm(x.reshape(shape), training=True, eps=2**-20)
        assert normalized.ravel().tolist() == [-size, size]
    assert ops.var(x) == 0.5


@every_dtype
def test_the_softmax_vjp_is_shifted(dtype):
    u, x = arrays(dtype, [1, 1], [0, 1024])
    assert ops.softmax_vjp(u, x)[0].tolist() == [0, 0]
    assert ops.log_softmax_vjp(u, x)[0].tolist() == [1, -1]


def test_the_logsumexp_vjp_does_not_start_from_the_rounded_output():
    assert ops.logsumexp_vjp(*arrays(BFLOAT16, 1, [256, 256]))[0].tolist() == [0.5, 0.5]


@every_dtype
def test_a_label_that_is_ignored_hides_its_row(dtype):
    (u, logits), labels = arrays(dtype, 1, [[np.nan, np.inf], [0, -np.inf]]), np.array([-100, 0])
    assert ops.cross_entropy(logits, labels) == 0
    assert ops.cross_entropy_vjp(u, logits, labels)[0].tolist() == [[0, 0], [0, 0]]


@every_dtype
def test_padding_never_takes_the_cotangent_of_a_maximum(dtype):
    u, x = arrays(dtype, [[[[1, 2]]]], [[[[-np.inf, -np.inf]]]])
    assert ops.max_pool2d_vjp(u, x, 3, 1, 1)[0].tolist() == [[[[3, 0]]]]


@every_dtype
def test_a_causal_mask_hides_an_infinity(dtype):
    u, query, value = arrays(dtype, [[1], [0]], [[0], [0]], [[3], [np.inf]])
    assert ops.scaled_dot_product_attention(query, query, value, is_causal=True)[0] == 3
    gradients = ops.scaled_dot_product_attention_vjp(u, query, query, value, is_causal=True)
    assert (gradients[0][0], gradients[2].tolist()) == (0, [[1], [0]])
