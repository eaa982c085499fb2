"""Matrix products, moves and reductions of expressions give what NumPy's do."""

import numpy as np
import pytest

from truestep import spec
from truestep.spec import equations as eq
from truestep.spec.arithmetic.expression import variable

RANDOM = np.random.default_rng(0)


def evaluated(function, *arrays):
    inputs = {str(at): each for at, each in enumerate(arrays)}
    expression = function(*(variable(name, each.shape) for name, each in inputs.items()))
    (value,) = spec.Exact().evaluate([expression], inputs)
    assert value.shape == expression.shape
    return np.asarray(value).astype(float)


def integers(*shape):
    return RANDOM.integers(-9, 9, shape).astype(float)


@pytest.mark.parametrize(
    ("left", "right"),
    [
        ((2, 3), (3, 4)),
        ((3,), (3,)),
        ((3,), (2, 3, 4)),
        ((5, 1, 2, 3), (2, 3, 1)),
        ((2, 1), (1, 3)),
        ((2, 0), (0, 3)),
        ((2, 3), (3,)),
    ],
)
def test_a_matrix_product_is_numpys(left, right):
    a, b = integers(*left), integers(*right)
    np.testing.assert_array_equal(evaluated(lambda a, b: a @ b, a, b), a @ b, strict=True)


def test_a_product_of_unfit_shapes_names_them():
    with pytest.raises(ValueError, match=r"\(2, 3\) and \(2, 3\) have no matrix product"):
        variable("a", (2, 3)) @ variable("b", (2, 3))


@pytest.mark.parametrize(
    "index", [0, (1, 2, 3), np.s_[..., ::2], np.s_[:, None], np.s_[::-1, [2, 0, 0]], np.s_[:0]]
)
def test_indexing_is_numpys(index):
    x = integers(2, 3, 4)
    np.testing.assert_array_equal(evaluated(lambda x: x[index], x), x[index], strict=True)


def test_transposes_and_reshapes():
    x = integers(2, 3, 4)
    assert np.array_equal(evaluated(lambda x: x.T, x), x.mT)
    assert np.array_equal(evaluated(lambda x: eq.transpose(x, 0, 2), x), x.T)
    assert np.array_equal(evaluated(lambda x: x.reshape(-1, 6), x), x.reshape(4, 6))
    assert np.array_equal(evaluated(lambda x: eq.reshape(x, (24,)), x), x.ravel())


@pytest.mark.parametrize("axis", [None, 0, -1, 1, (0, 2)])
@pytest.mark.parametrize("keepdim", [False, True])
@pytest.mark.parametrize(
    ("ours", "numpys"),
    [
        (eq.total, np.sum),
        (eq.mean, np.mean),
        (eq.greatest, np.max),
        (eq.norm, np.linalg.vector_norm),
    ],
)
def test_reductions_are_numpys(ours, numpys, axis, keepdim):
    x = integers(2, 1, 4)
    value = evaluated(lambda x: ours(x, axis=axis, keepdim=keepdim), x)
    np.testing.assert_allclose(value, numpys(x, axis=axis, keepdims=keepdim), 1e-15, strict=True)
