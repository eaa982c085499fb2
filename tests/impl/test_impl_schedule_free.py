"""Schedule-Free: values worked out by hand, agreement with its authors' package, and the modes."""

import inspect

import numpy as np
import pytest
import schedulefree
import torch
from impl_support import BFLOAT16, DTYPES, frozen, normal, snapshot

from truestep.core.errors import UsageError
from truestep.impl import optim

SGD, ADAMW, CORTEX = KINDS = (
    optim.ScheduleFreeSGD,
    optim.ScheduleFreeAdamW,
    optim.CortexScheduleFreeSGD,
)
ONE = np.ones(1)


def z_of(opt, index=0):
    return opt.state_dict()["state"][index]["z"]


def run(kind, params, grads, steps, **options):
    opt = kind(params, **{"lr": 0.25, "weight_decay": 0.5, "warmup_steps": 4, **options})
    for _ in range(steps):
        opt.train()
        opt.step(grads)
    return opt


@pytest.mark.parametrize(
    ("kind", "expected"),
    [
        (SGD, [(1 / 2, 1 / 2), (3 / 8, 1 / 4), (131 / 480, 11 / 160)]),
        (CORTEX, [(3 / 4, 1 / 2), (131 / 240, 11 / 80), (609 / 1600, -23 / 200)]),
    ],
)
def test_three_steps_on_a_parabola(kind, expected):
    p = np.ones(1)
    opt = kind([p], lr=0.5)
    for pair in expected:
        opt.train()
        opt.step([p])
        opt.eval()
        assert (*p, *z_of(opt)) == pytest.approx(pair, rel=2e-15, abs=0)


@pytest.mark.parametrize(
    ("kind", "theirs", "own"),
    [
        (SGD, schedulefree.SGDScheduleFree, {"momentum": 0.75}),
        (ADAMW, schedulefree.AdamWScheduleFree, {"betas": (0.75, 0.5), "eps": 0.125}),
    ],
)
@pytest.mark.parametrize("full", [False, True])
def test_agrees_with_the_package(kind, theirs, own, full):
    options = {"weight_decay": 0.25, "warmup_steps": 3, "r": 1.5, "weight_lr_power": 1, **own}
    params = [normal(seed, 37, "float64") for seed in range(2)]
    tensors = [torch.tensor(each) for each in params]
    both = [x(y, **options if full else {}) for x, y in ((kind, params), (theirs, tensors))]
    for step, present in enumerate([(1, 0), (0, 0), (1, 1), (0, 1), (1, 1), (1, 1)]):
        grads = [normal(step + 9, 37, "float64") if each else None for each in present]
        for tensor, grad in zip(tensors, grads, strict=True):
            tensor.grad = None if grad is None else torch.tensor(grad)
        for opt in both:
            opt.train()
            opt.param_groups[0]["lr"] *= 0.5 if step > 3 else 1
        both[0].step(grads)
        both[1].step()
    for opt in both:
        opt.eval()
    np.testing.assert_allclose(params, [each.numpy() for each in tensors], rtol=1e-12)
    saved, group = both[0].state_dict(), both[1].param_groups[0]
    running = {"step": 6, "weight_sum": group["weight_sum"], "lr_max": group["lr_max"]}
    assert saved["param_groups"][0]["running"] == pytest.approx(running, rel=1e-14)
    for state, tensor in zip(saved["state"].values(), tensors, strict=True):
        assert state.pop("step") == 4
        assert state.keys() == both[1].state[tensor].keys()
        for name, value in state.items():
            np.testing.assert_allclose(value, both[1].state[tensor][name].numpy(), rtol=1e-12)


@pytest.mark.parametrize("kind", KINDS)
def test_the_constructor_has_the_declared_defaults(kind):
    named = inspect.signature(kind).parameters
    assert {name: named[name].default for name in kind._declared.options} == kind._declared.defaults
    assert kind.rule == kind([np.ones(1)]).state_dict()["rule"]


def test_cortex_warms_up_and_decays_at_y():
    # Step 1: η = 1/2, z = 1/2, x = 3/4. Step 2: y = 5/8, η = 1, z = −1/8, x = 11/24.
    p = np.ones(1)
    opt = run(CORTEX, [p], [0 * ONE], 2, lr=1, momentum=0.5, weight_decay=1, warmup_steps=2)
    assert (*p, *z_of(opt)) == pytest.approx((11 / 24, -1 / 8), rel=1e-15)
    assert opt.state_dict()["param_groups"][0]["running"] == {"step": 2}


def test_cortex_brings_a_parameter_without_a_gradient_back_to_x():
    a, b, c = np.ones((3, 1))
    opt = run(CORTEX, [a, b, c], [ONE, ONE, None], 1, momentum=0.5)
    x, z = b.copy(), z_of(opt, 1)
    opt.pre_step()
    assert b == (x + z) / 2 != x
    opt.step([ONE, None, None])
    assert (b, z_of(opt, 1), c, z_of(opt, 2)) == (x, z, 1, None)
    with pytest.raises(UsageError, match=r"call pre_step\(\)"):
        opt.step([ONE, ONE, ONE])


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("state_dtype", [None, "float32"])
def test_a_switch_of_mode_rounds_once_and_is_safe_to_repeat(kind, state_dtype):
    p = normal(0, (5, 14), BFLOAT16)[:, ::2]
    opt = run(kind, [p], [normal(1, (5, 7), BFLOAT16)], 3, lr=2, state_dtype=state_dtype)
    opt.eval()
    z = z_of(opt).astype("float32")
    for switch, weight in [(opt.train, 1 - 0.9), (opt.eval, 1 - 1 / 0.9)]:
        wide = p.astype("float32")
        switch()
        switch()
        assert not np.array_equal(p, wide)
        assert frozen(p) == frozen((wide + weight * (z - wide)).astype(BFLOAT16))


@pytest.mark.parametrize("kind", KINDS)
def test_a_refused_step_advances_nothing(kind):
    opt = kind([np.ones(1)])
    before = snapshot(opt)
    assert (opt.state_dict()["mode"], z_of(opt)) == ("eval", None)
    for given in ([ONE], lambda: 1 / 0):
        with pytest.raises(UsageError, match="in eval mode"):
            opt.step(given)
    opt.train()
    with pytest.raises(UsageError, match="has shape"):
        opt.step([np.ones(2)])
    opt.eval()
    assert snapshot(opt) == before


def test_weights_that_vanish_or_overflow():
    p = np.ones(1)
    opt = run(SGD, [p], [ONE], 2, lr=0)
    assert p == z_of(opt) == 1
    opt.param_groups[0]["r"] = 1e4
    with pytest.raises(UsageError, match="weights overflow"):
        opt.step([ONE])


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("steps", [0, 2])
def test_a_resumed_run_continues_exactly(kind, steps):
    params, grads = ([normal(seed, (3, 7), dtype) for dtype in DTYPES] for seed in range(2))
    first = run(kind, [{"params": params[:1], "lr": 1}, {"params": params[1:]}], grads, steps)
    first.train()
    copies = [each.copy("F") for each in params]
    second = kind([{"params": copies[:1]}, {"params": copies[1:]}])
    second.load_state_dict(first.state_dict())
    first.step(grads)
    second.step(grads)
    assert snapshot(second) == snapshot(first)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda saved, running: saved.pop("mode"), "missing the entry 'mode'"),
        (lambda saved, running: saved.update(mode="training"), "did you mean 'train'"),
        (lambda saved, running: saved["state"][0].update(step=-1), "must be an integer"),
        (lambda saved, running: running.pop("lr_max"), "missing the entry 'lr_max'"),
        (lambda saved, running: running.update(step=0.5), "must be an integer"),
        (lambda saved, running: running.update(weight_sum=np.nan), "must be a finite number"),
        (lambda saved, running: running.update(k=1), "unknown running value"),
    ],
)
def test_a_damaged_state_is_refused_whole(damage, message):
    opt, saved = run(ADAMW, [np.ones(1)], [ONE], 1), ADAMW([np.ones(1)]).state_dict()
    damage(saved, saved["param_groups"][0]["running"])
    before = snapshot(opt)
    with pytest.raises(UsageError, match=message):
        opt.load_state_dict(saved)
    assert snapshot(opt) == before
