"""Planted overflows, underflows and NaNs, each of which has one known origin."""

from dataclasses import astuple

import numpy as np
import pytest

import truestep
from truestep import nn, ops
from truestep.comparison.graphs.events import GraphWatcher


class Scaled(nn.Module):
    """A layer whose result is `function` of its weight and the input."""

    def __init__(self, function, init):
        self.weight, self.function = nn.Parameter(np.shape(init), init), function

    def forward(self, x):
        return self.function(self.weight, x)


def run(function, init, xs, recipe, *, steps=None, clip=None, accumulation=1, **optimizer):
    model = nn.Sequential(lambda x: x, Scaled(function, init))
    graph = truestep.trace(lambda x: model(x).sum(), np.shape(xs[0]))
    config = {
        "optimizer": {"kind": "sgd", "learning_rate": 2**-4, "weight_decay": 0, **optimizer},
        "lr_schedule": {"kind": "constant"},
        "regularization": {"gradient_clip": clip},
        "accumulation_steps": accumulation,
    }
    batches = [(each,) for each in xs]
    report = truestep.compare(graph, batches, None, config, formats=recipe, steps=steps or len(xs))
    return report.recipes[0]


def events(result):
    """Each as its kind, step, phase, op and layer."""
    return tuple(map(astuple, result.events))


def first(result, kind):
    return next(((x.step, x.phase, x.op, x.layer) for x in result.events if x.kind == kind), None)


def times(w, x):
    return w * x


def exp(w, x):
    return ops.exp(w.detach() * x) + w


def test_a_run_in_range_has_no_event():
    for recipe in ("fp8", "float16", "float64", "e8m40"):
        assert run(lambda w, x: ops.relu(w * x), [1, -1, 0], [[1, 1, 0]] * 2, recipe).events == ()


@pytest.mark.parametrize(
    ("recipe", "large"),
    [("float16", 12), ("bfloat16", 96), ("float32", 96), ("float64", 1024), ("e8m40", 96)],
)
def test_exp_overflows_and_underflows_where_the_format_ends(recipe, large):
    result = run(exp, 1, [0, -2 * large, 2 * large], recipe)
    assert events(result)[:2] == (
        ("underflow", 2, "forward", "exp", "1"),
        ("overflow", 3, "forward", "exp", "1"),
    )


def test_an_underflow_beyond_a_double_is_seen():
    assert first(run(exp, 1, [-2000], "float16"), "underflow") == (1, "forward", "exp", "1")
    assert first(run(exp, 1, [-20000], "binary128"), "underflow") == (1, "forward", "exp", "1")


def test_a_subnormal_result_is_no_underflow():
    assert run(times, 2**-12, [2**-12], "float16").events == ()
    assert first(run(times, 2**-12, [2**-13], "float16"), "underflow")[1:3] == (
        "forward",
        "multiply",
    )


def test_terms_that_cancel_are_no_underflow():
    # The gradient of a softmax's sum is zero, but float64 leaves a trace of about 1e-17.
    result = run(lambda w, x: ops.softmax(w * x), [0.5, 1, 1.75, 0.25, 3], [[1] * 5] * 3, "float16")
    assert events(result) == ()


def test_a_nan_is_laid_at_its_origin_and_not_where_it_spreads():
    result = run(lambda w, x: ops.tanh(ops.log(w * x)), 1, [1, -1, 1], "float32")
    assert events(result) == (("nan", 2, "forward", "log", "1"),)
    assert (result.diverged_at, len(result.losses), result.drift) == (2, 2, None)


def test_an_infinity_becomes_a_nan_in_a_later_op():
    result = run(lambda w, x: (w * x) * (w * x) - x * x, 1, [256], "float16")
    assert first(result, "overflow") == (1, "forward", "multiply", "1")
    assert first(result, "nan") == (1, "forward", "subtract", "1")


def test_formats_with_no_infinity_overflow_too():
    assert events(run(times, 32, [32], "fp8")) == (
        ("overflow", 1, "forward", "multiply", "1"),
        ("nan", 1, "forward", "multiply", "1"),
    )
    assert first(run(times, 4, [2], "fp4"), "overflow") == (1, "forward", "multiply", "1")
    assert first(run(times, 3, [2], "fp4"), "overflow") is None  # 6 is the largest number


def test_an_overflow_in_the_accumulator_is_the_sum_s():
    result = run(times, [1] * 3, [[2**15, 2**15, -(2**15)]], "float32+accumulator=float16")
    assert first(result, "overflow") == (1, "forward", "sum", "")


@pytest.mark.parametrize(
    ("function", "init", "x", "recipe", "kind", "op", "layer"),
    [
        (times, 1, 2**17, "float16", "overflow", "input", ""),
        (times, 1, 2**-30, "float16", "underflow", "input", ""),
        (times, 2**17, 1, "float16", "overflow", "parameter", "1"),
        (times, 2**-30, 1, "float16+mixed", "underflow", "parameter", "1"),
        (lambda w, x: w * x + "1e-9", 1, 1, "float16", "underflow", "constant", "1"),
    ],
)
def test_rounding_what_goes_in(function, init, x, recipe, kind, op, layer):
    assert first(run(function, init, [x], recipe), kind) == (1, "input", op, layer)


def test_the_backward_pass():
    # The slope of the logarithm at 2^-20 is 2^20.
    result = run(lambda w, x: ops.log(w * x), 2**-10, [2**-10], "float16")
    assert events(result)[0] == ("overflow", 1, "backward", "log", "1")
    result = run(lambda w, x: w / x * 2**-14, 2**14, [2**14], "float16")
    assert events(result) == (("underflow", 1, "backward", "divide", "1"),)


def test_a_weight_with_two_uses():
    result = run(lambda w, x: w * x + w * x, 2**-4, [2**15], "float16")
    assert events(result)[0] == ("overflow", 1, "backward", "sum of gradients", "1")
    result = run(lambda w, x: w + w / x * 2**-14, 2**14, [2**14], "float16")
    assert events(result) == (("underflow", 1, "backward", "divide", "1"),)


def test_loss_scaling_skips_a_step_that_overflows_and_saves_a_small_gradient():
    result = run(times, 1, [4], "float16+mixed", steps=4)  # the scale starts at 2^15
    assert events(result) == (("overflow", 1, "backward", "multiply", "1"),)
    assert (result.skipped, result.diverged_at) == (2, None)
    assert [point.error is None for point in result.points] == [True, True, False, False]
    assert run(lambda w, x: w / x * 2**-14, 2**14, [2**14], "float16+mixed").events == ()


def test_a_loss_scale_that_has_outgrown_the_format():
    graph = truestep.trace(lambda x: 2 * x, ())
    kept = graph.vjp(graph.init("float16"), 1, cotangent=2**16, keep=True)._kept
    found = GraphWatcher(truestep.get_format("float16"), None).backward(kept, 2**16, {"overflow"})
    assert list(found) == [("overflow", "input", "loss scale", "")]


def test_the_optimizer():
    # (1 - 0.999)·g² is 10^-3·2^-20, and then 10^-3·2^28.
    result = run(times, 1, [2**-10, 2**14], "float16", kind="adam")
    assert events(result) == (
        ("underflow", 1, "update", "adam.exp_avg_sq", "1"),
        ("overflow", 2, "update", "adam.exp_avg_sq", "1"),
    )
    assert run(times, 1, [2**-10, 2**14], "float16+state=float32", kind="adam").events == ()
    result = run(times, 2**15, [-1], "float16", learning_rate=2**15)
    assert (events(result), result.diverged_at) == ((("overflow", 1, "update", "sgd", "1"),), 1)


def test_clipping_and_accumulation():
    result = run(times, [1, 1], [[2**12, 2**-14]], "float16", clip=1)
    assert events(result) == (("underflow", 1, "update", "clipping", "1"),)
    result = run(times, 1, [2**-24, 0, 0, 0], "float16", steps=1, accumulation=4)
    assert events(result) == (("underflow", 1, "update", "accumulation", "1"),)
