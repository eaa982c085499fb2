"""Layouts, and the shortcut that judges a repeating tensor by its distinct elements."""

import numpy as np
import pytest

import truestep
from truestep.adapters.inputs.layouts import LAYOUTS, place
from truestep.adapters.numpy import LIBRARY as NUMPY
from truestep.bounds.expected import expect
from truestep.bounds.verdict import Tally
from truestep.core.formats import FLOAT32
from truestep.core.profiles import resolve_profile
from truestep.judge.elements import Sample, judge_elements
from truestep.judge.failure import Failure
from truestep.spec.arithmetic.expression import variable


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("shape", [(), (0, 3), (5,), (3, 4), (2, 3, 2, 3)])
def test_a_placed_array_keeps_its_values_and_shows_any_stray_write(layout, shape):
    values = np.arange(np.prod(shape), dtype=np.float32).reshape(shape)
    placed = place(values, layout)
    np.testing.assert_array_equal(placed.array, values)
    np.testing.assert_array_equal(eval(NUMPY.source(placed)), values)
    placed.array[...] = -1
    assert placed.is_intact()
    for cell in np.flatnonzero(placed.buffer != -1)[[0, 63, 64, -1]]:
        placed.buffer[cell], old = 0, placed.buffer[cell]
        assert not placed.is_intact()
        placed.buffer[cell] = old


def test_layouts_differ():
    arrays = [place(np.ones((3, 4), np.float32), each).array for each in LAYOUTS]
    assert len({(each.strides, each.ctypes.data % 64) for each in arrays}) == len(LAYOUTS)


def judge_negation(x, got, period):
    def expectation(inputs):
        traced = {"out": -variable("x", inputs["x"].shape)}
        return expect(traced, inputs, resolve_profile(None, FLOAT32))

    tally = Tally()
    judge_elements([Sample(0, x.shape, {"x": x}, {"out": got})], expectation, tally, period, {})
    return tally


@pytest.mark.parametrize("period", [1, 3, 7])
def test_repeats_are_counted_and_no_position_escapes(period):
    x = np.resize(np.float32([1, 2, np.nan]), 40)
    x[[5, 22]] = (9, np.nan)
    tally = judge_negation(x, -x, period)
    assert (tally.total("elements"), tally.total("undecided")) == (40, np.isnan(x).sum())
    for position in np.flatnonzero(~np.isnan(x)):
        got = -x
        got[position] = 0
        with pytest.raises(Failure) as caught:
            judge_negation(x, got, period)
        assert caught.value.violation.index == (position,)


def test_a_fault_among_low_values_shrinks_to_one_element():
    def softmax(x, axis=-1):
        return np.exp(x) / np.exp(x).sum(axis, keepdims=True)

    (row,) = truestep.check(softmax, op="softmax", dtype="float32").results
    assert row.counterexample.elements == 1
