"""A user's own rule."""

import runpy
from fractions import Fraction
from pathlib import Path

import numpy as np
import pytest

import truestep
from truestep import spec
from truestep.spec.equations import average, define_rule, minimum, norm, sign, sqrt, where

EXAMPLE = Path(__file__).parents[2] / "examples" / "lion.py"
LION = runpy.run_path(str(EXAMPLE))["lion"]


def verdict(target, rule, **arguments):
    return truestep.check(target, rule=rule, dtype="float32", budget=0, **arguments).verdict


def test_lion_pytorch_passes_from_a_file():
    report = truestep.check("lion_pytorch:Lion", rule=f"{EXAMPLE}:lion", dtype=["float32", "bf16"])
    report.assert_passed()
    assert [(x.subject, list(x.state_mapping)) for x in report.results] == [
        ("lion", ["exp_avg"])
    ] * 2


def test_lion_with_its_betas_exchanged_fails():
    def step(p, g, state, *, lr, betas):
        m = state["exp_avg"]
        new = p - lr * np.sign(betas[1] * m + (1 - betas[1]) * g)
        return new, {"exp_avg": betas[1] * m + (1 - betas[1]) * g}

    assert verdict(step, LION) == "fail"


@pytest.mark.parametrize(("new", "conforms"), [(-1, True), (0, True), (1, True), (1.01, False)])
def test_a_sign_that_rounding_can_flip_may_be_any(new, conforms):
    p, g, m, new = np.float32([[0], [-9], [1], [new]])
    report = truestep.check_step(LION, p, g, {"exp_avg": m}, new, None, lr=1, betas=(0.9, 0.99))
    assert (report.verdict != "fail") == conforms


def test_a_sign_that_is_sure_may_not():
    p, g, m = np.float32([[0], [-8], [1]])
    verdicts = [truestep.check_step(LION, p, g, {"exp_avg": m}, p + x, None, lr=1) for x in (-1, 0)]
    assert [each.verdict for each in verdicts] == ["pass", "fail"]


@define_rule(previous=None)
def heavy_ball(p, g, state, *, lr=0.1, momentum=0.5):
    old = p if state.previous is None else state.previous
    return p - lr * g + momentum * (p - old), {"previous": p}


@pytest.mark.parametrize(("in_place", "wanted"), [(False, "pass"), (True, "fail")])
def test_a_function_may_keep_the_old_parameter_unless_it_overwrites_it(in_place, wanted):
    def step(p, g, state, *, lr, momentum):
        old = p if state["previous"] is None else state["previous"]
        new = np.add(p - lr * g, momentum * (p - old), out=p if in_place else None)
        return new, {"previous": p[...]}

    assert verdict(step, heavy_ball) == wanted


def test_it_has_exact_values():
    param, state = spec.step(LION, [1], [-3], None, lr="1/2", weight_decay="1/3", betas=(0, "1/4"))
    assert (param[0], state["exp_avg"][0]) == (Fraction(4, 3), Fraction(-9, 4))


@define_rule("m", "v")
def lamb(p, g, state, *, lr=1e-3, betas=(0.9, 0.999), eps=1e-6, cap=10.0):
    m, v = average(state.m, g, betas[0]), average(state.v, g * g, betas[1])
    step = m / (1 - betas[0] ** state.step) / (sqrt(v) + eps)
    trust = where(norm(p) > 0, where(norm(step) > 0, minimum(norm(p), cap) / norm(step), 1), 1)
    return p - lr * trust * step, {"m": m, "v": v}


def lamb_with(size_of):
    def step(p, g, state, *, lr, betas, eps, cap):
        m = betas[0] * state["m"] + (1 - betas[0]) * g
        v = betas[1] * state["v"] + (1 - betas[1]) * g * g
        step = m / (1 - betas[0] ** (state["step"] + 1)) / (np.sqrt(v) + eps)
        size, length = size_of(p), size_of(step)
        trust = min(size, cap) / length if size > 0 and length > 0 else 1
        return p - lr * trust * step, {"m": m, "v": v}

    return step


def test_a_rule_may_reduce_over_a_tensor():
    assert lamb.squares == ("v",)
    assert verdict(lamb_with(np.linalg.norm), lamb) == "pass"
    assert verdict(lamb_with(lambda x: np.linalg.norm(np.ravel(x)[:1024])), lamb) == "fail"


def test_a_rule_may_branch_on_an_option_or_on_the_count():
    @define_rule()
    def rule(p, g, state, *, lr=1.0, boost=0.0):
        return p - (lr if boost == 0 or state.step == 1 else lr * boost) * g / state.step, {}

    second = {"step": 1}
    assert [spec.step(rule, [0], [1], x, boost=3)[0][0] for x in (None, second)] == [-1, -1.5]
    assert spec.step(rule, [0], [1], second)[0][0] == -0.5


def test_a_count_that_only_unusual_options_read_is_judged_under_those():
    @define_rule()
    def rule(p, g, state, *, lr=1.0, ramp=1.0):
        return p - lr * g * (1 if ramp <= 1 else minimum(state.step / ramp, 1)), {}

    p, stuck = np.float32([1]), {"step": 0}
    verdicts = [
        truestep.check_step(rule, p, p, stuck, p - 1 / ramp, stuck, ramp=ramp).verdict
        for ramp in (1, 4)
    ]
    assert verdicts == ["pass", "fail"]


def test_tensors_are_compared_by_value():
    @define_rule()
    def cautious(p, g, state, *, lr=1.0):
        return p - lr * where(sign(g) == sign(p), g, 0) + where(g != 0, 0, lr), {}

    def step(p, g, state, *, lr):
        return p - lr * np.where(np.sign(g) == np.sign(p), g, 0) + lr * (g == 0).astype(p.dtype), {}

    assert spec.step(cautious, [1, 1, 1], [1, -1, 0], None)[0].tolist() == [0, 1, 2]
    assert verdict(step, cautious) == "pass"
    assert verdict(lambda p, g, state, lr: (p - lr * g, {}), cautious) == "fail"


@pytest.mark.parametrize(
    ("buffers", "equations", "message"),
    [
        ((), lambda p, g, state: (p, {}), "must take"),
        ((), lambda p, g, state, lr: (p, {}), "lr needs a default"),
        ((), lambda p, g, state, lr=1: p, "must return"),
        (("m",), lambda p, g, state, lr=1: (p, {"n": g}), "declares"),
        ((), lambda p, g, state, lr=1: (p - state.m, {}), "no attribute 'm'"),
        ((), lambda p, g, state, lr=1: (p if g > 0 else g, {}), "use where"),
        ((), lambda p, g, state, lr=1: (p if g == 0 else g, {}), "use where"),
        ((), lambda p, g, state, lr=1: (p if g != p else g, {}), "use where"),
        ((), lambda p, g, state, lr=1: (np.sqrt(g), {}), "cannot be traced"),
        (("step",), lambda p, g, state, lr=1: (p, {}), "cannot be named"),
    ],
)
def test_a_mistake_is_one_clear_line(buffers, equations, message):
    with pytest.raises(truestep.UsageError, match=message):
        define_rule(*buffers)(equations)


@pytest.mark.parametrize(
    ("target", "rule", "message"),
    [
        ("torch.optim:SGD", f"{EXAMPLE}:average", "is no rule"),
        ("torch.optim:SGD", "missing.py:lion", "rule file missing.py does not exist"),
        ("torch.optim:SGD", lambda: None, "must be decorated"),
        ("numpy", LION, "needs a target of your own"),
    ],
)
def test_a_rule_that_cannot_be_used_is_refused(target, rule, message):
    with pytest.raises(truestep.UsageError, match=message):
        truestep.check(target, rule=rule)
