"""The spec of schedules, clipping, accumulation and loss scaling, against values worked by hand."""

import math
from fractions import Fraction

import gmpy2
import numpy as np
import pytest

import truestep
from truestep import spec
from truestep.spec.arithmetic.enclosure import UNDEFINED, UNKNOWN, Enclosure, Outward

COSINE = {"min_lr": "1/4", "t_max": 6}
CYCLE = {"max_lr": 4, "pct_start": "1/4", "total_steps": 8}


def test_the_cosine_encloses_its_whole_range_and_little_more(rng):
    outward, fine = Outward(64), gmpy2.context(precision=200)
    widths = rng.choice((0, 1e-9, 0.5, 3, 7), 300)
    for start, width in zip(rng.uniform(-20, 20, 300).tolist(), widths.tolist(), strict=True):
        low, high = gmpy2.mpfr(start), gmpy2.mpfr(start + width)
        turns = [fine.mul(fine.const_pi(), k) for k in range(-7, 10)]
        values = [fine.cos(x) for x in (low, high, *turns) if low <= x <= high]
        got = outward.cos(Enclosure(low, high))
        assert got.low <= min(values) <= max(values) <= got.high
        assert min(values) - got.low < 2**-60 > got.high - max(values)


def test_the_cosine_at_its_edges():
    outward = Outward(64)
    assert not outward.cos(UNDEFINED).is_defined
    for wide in (UNKNOWN, *(outward.around(gmpy2.mpq(x)) for x in (3**1000, 2**20000))):
        assert (outward.cos(wide).low, outward.cos(wide).high) == (-1, 1)
    assert outward.cos(outward.pi()).low == -1
    assert outward.cos(outward.around(gmpy2.mpq(0))).low == 1


@pytest.mark.parametrize(
    ("schedule", "options", "rates"),
    [
        ("constant", {}, {(0, 0): 1, (9, 9): 1}),
        ("linear_warmup", {"warmup_steps": 0}, {(0, 0): 1, (3, 0): 1}),
        ("one_cycle", {**CYCLE, "pct_start": 0}, {(0, 0): 4, (8, 0): "1/100"}),
        ("one_cycle", {**CYCLE, "pct_start": 1}, {(0, 0): 1, (4, 0): "5/2", (9, 0): "1/100"}),
        (
            "cosine_annealing_warmup@transformers",
            {"warmup_steps": 2, "min_lr": 0, "t_max": 8},
            {(1, 9): "1/2", (2, 9): 1, (4, 0): "3/4", (5, 0): "1/2"},
        ),
        ("linear_warmup", {"warmup_steps": 4}, {(0, 9): 0, (3, 0): "3/4", (4, 0): 1, (9, 0): 1}),
        ("step_decay", {"step_size": 2, "gamma": "1/3"}, {(9, 1): 1, (0, 2): "1/3", (0, 5): "1/9"}),
        ("exponential_decay", {"gamma": "1/3"}, {(9, 0): 1, (0, 3): "1/27"}),
        ("cosine_annealing", COSINE, {(9, 0): 1, (0, 2): "13/16", (0, 3): "5/8", (0, 6): 1}),
        ("cosine_annealing", COSINE, {(0, 4): "7/16", (0, 10): "7/16"}),
        ("cosine_annealing_warmup", {**COSINE, "warmup_steps": 4}, {(1, 3): "1/4", (4, 3): "5/8"}),
        ("one_cycle", CYCLE, {(0, 9): 1, (1, 0): "5/2", (2, 0): 4, (5, 0): "401/200"}),
        ("one_cycle", CYCLE, {(8, 0): "1/100", (9, 0): "1/100", (10**9, 0): "1/100"}),
    ],
)
def test_a_schedule_has_its_exact_rates(schedule, options, rates):
    for (step, epoch), rate in rates.items():
        assert spec.learning_rate(schedule, 1, step, epoch, **options) == Fraction(rate)


def test_an_irrational_rate_is_enclosed():
    rate = spec.learning_rate("cosine_annealing", 4, 0, 1, min_lr=0, t_max=4)
    low, high = (gmpy2.mpq(each) - 2 for each in (rate.low, rate.high))
    assert low**2 < 2 < high**2 < low**2 + Fraction(1, 2**180)


@pytest.mark.parametrize("format", ["float32", "float64"])
def test_no_negative_rate_conforms(format):
    bounded = truestep.Bounded(format)
    late = {"min_lr": 0, "t_max": 10**9, "arithmetic": bounded}
    assert spec.learning_rate("cosine_annealing", 1, 0, 10**9 - 1, **late).low == 0
    assert spec.learning_rate("one_cycle", 0, 9, 0, arithmetic=bounded, **CYCLE).low == 0


def test_clipping_takes_one_norm_over_all_tensors():
    (a, b), norm = spec.clip_grad_norm([[3], [[4, 0]]], 1)
    assert (a.tolist(), b.tolist(), norm) == ([Fraction(3, 5)], [[Fraction(4, 5), 0]], 5)


def test_clipping_leaves_a_short_gradient_alone():
    for grad in ([1, 1], [0, 0], []):
        assert spec.clip_grad_norm([grad], 2)[0][0].tolist() == grad
    rounded = spec.clip_grad_norm([[0.875]], 1.25, arithmetic=spec.Rounded("float8_e5m2"))
    assert rounded[0][0] == 0.875


def test_torchs_dialect_adds_to_the_divisor_and_not_to_the_norm():
    (grad,), norm = spec.clip_grad_norm([[1]], 1, dialect="torch")
    assert (grad[0], norm) == (Fraction(10**6, 10**6 + 1), 1)


def test_the_norm_may_not_overflow_in_float16():
    (grad,), _ = spec.clip_grad_norm([[256]], 1, arithmetic=truestep.Bounded("float16"))
    assert 0.99 < grad[0].low <= 1 <= grad[0].high < 1.01
    assert spec.clip_grad_norm([[256]], 1, arithmetic=spec.Rounded("float16"))[0][0] == 0


def test_accumulation_takes_scalars_and_empty_tensors():
    results = spec.accumulate([[4, []], [0, []]], [1, 3])
    assert [each.tolist() for each in results] == [1, []]


def test_the_scale_grows_after_a_streak_and_backs_off_at_once():
    state, seen = None, []
    for grad in (8, math.inf, 8, 8, 8, math.nan):
        grads, state = spec.unscale([[grad], [0]], state, init_scale=4, growth_interval=2)
        seen.append((grads and grads[0][0], state["scale"]))
    assert seen == [(2, 4), (None, 2), (4, 2), (4, 4), (2, 4), (None, 2)]


def test_each_arithmetic_runs_each_function():
    def results(arithmetic):
        given = {"arithmetic": arithmetic}
        yield spec.learning_rate("cosine_annealing", 0.3, 0, 5, **COSINE, **given)
        yield spec.learning_rate("one_cycle", 0.3, 7, 0, **CYCLE, **given)
        yield spec.clip_grad_norm([[1, 2], [3]], 0.5, **given)[0][0][1]
        yield spec.accumulate([[[1]], [[0.375]]], [2, 5], **given)[0][0]
        yield spec.unscale([[1]], init_scale=3, **given)[0][0][0]

    arithmetics = spec.Rounded("float32"), spec.Nearest("float32"), truestep.Bounded("float32")
    for rounded, nearest, bound in zip(*map(results, arithmetics), strict=True):
        assert bound.low <= min(rounded, nearest) <= max(rounded, nearest) <= bound.high
        assert bound.high - bound.low < 1e-4 * nearest


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda: spec.learning_rate("cosine", 1, 0, 0), "unknown schedule"),
        (lambda: spec.learning_rate("constant", 1, 0, 0, gamma=1), "unknown constant option"),
        (lambda: spec.learning_rate("constant", -1, 0, 0), "lr must be at least 0"),
        (lambda: spec.learning_rate("constant", 1, 0.5, 0), "step must be a whole number"),
        (lambda: spec.learning_rate("step_decay", 1, 0, 0, gamma=1), "needs step_size"),
        (lambda: spec.learning_rate("step_decay", 1, 0, 0, step_size=0, gamma=1), "above 0"),
        (lambda: spec.learning_rate("one_cycle", 1, 0, 0, **CYCLE | {"pct_start": 2}), "at most 1"),
        (lambda: spec.clip_grad_norm([[1]], math.nan), "max_norm must be a finite number"),
        (lambda: spec.clip_grad_norm([[1]], 0), "max_norm must be above 0"),
        (lambda: spec.clip_grad_norm(np.ones(2), 1), "grads must be a list"),
        (lambda: spec.clip_grad_norm([[1]], 1, dialect="jax"), "unknown dialect"),
        (lambda: spec.accumulate([[[1]]], [0]), "each at least 1"),
        (lambda: spec.accumulate([[[1]], [[1, 2]]], [1, 1]), "same number and shapes"),
        (lambda: spec.unscale([[1]], backoff_factor=1), "backoff_factor must be"),
        (lambda: spec.unscale([[1]], {"scale": 0}), "scale must be above 0"),
        (lambda: spec.unscale([[1]], {"steps": 0}), "unknown loss_scaling state"),
    ],
)
def test_a_bad_call_names_its_cause(call, words):
    with pytest.raises(truestep.UsageError, match=words):
        call()
