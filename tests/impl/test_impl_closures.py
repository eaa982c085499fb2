"""The first-order optimizers step through closures too."""

import numpy as np
import pytest
from impl_support import FIRST_ORDER, build, normal, snapshot, step

from truestep.core.errors import UsageError


@pytest.mark.parametrize("rule", FIRST_ORDER)
def test_a_closure_gives_the_same_step_as_its_gradients(rule):
    plain, closed = (build(rule, [normal(0, (1, 3), "float64")]) for _ in range(2))
    grads, generator = np.random.default_rng(1).random((3, 1, 3)), np.random.default_rng(1)
    for grad in grads:
        assert step(plain, [grad]) is None
    for _ in range(2):
        assert step(closed, lambda given: (7, [given.random((1, 3))]), generator) == 7
    assert step(closed, lambda: (8, [grads[2]])) == 8
    assert snapshot(closed) == snapshot(plain)


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ([lambda: 1 / 0], ZeroDivisionError, "zero"),
        ([lambda: 1.0], UsageError, r"must return \(loss, grads\)"),
        ([lambda: (1.0, [])], UsageError, "got 0 gradient"),
        ([lambda seed: 1 / 0, 5], UsageError, "must be a NumPy Generator"),
        ([[normal(1, 3)], np.random.default_rng(0)], UsageError, "is for a closure"),
    ],
)
def test_a_failed_call_changes_nothing(arguments, error, message):
    opt = build("adam", [normal(0, 3)])
    before = snapshot(opt)
    with pytest.raises(error, match=message):
        opt.step(*arguments)
    assert snapshot(opt) == before
