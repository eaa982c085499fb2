"""An optimizer reuses the plan of its last step, and only while that plan still holds."""

import copy
import weakref

import numpy as np
import pytest
from impl_support import PLAIN_RULES, build, normal, snapshot

from truestep.core.errors import UsageError

SHAPES = [(5,), (0,), (3, 20), (2,)]


def gradients(seed, absent=()):
    return [None if at in absent else normal(seed + at, x) for at, x in enumerate(SHAPES)]


def load_uneven_counts(opt):
    saved = opt.state_dict()
    saved["state"][2]["step"] += 7
    opt.load_state_dict(saved)


def update(opt, **options):
    opt.param_groups[0].update({k: x for k, x in options.items() if k in opt.defaults})


CHANGES = [
    lambda opt: setattr(opt, "lr", 0.25),
    lambda opt: update(opt, weight_decay=0),
    lambda opt: opt.step(gradients(9, absent=[0])),
    lambda opt: update(opt, maximize=True),
    load_uneven_counts,
    lambda opt: copy.copy(opt).step(gradients(9, absent=[3])),
    lambda opt: load_uneven_counts(copy.copy(opt)),
]


@pytest.mark.parametrize("rule", PLAIN_RULES)
def test_a_reused_plan_steps_as_a_new_one_does(rule, monkeypatch):
    if rule == "muon":
        monkeypatch.setitem(globals(), "SHAPES", [(5, 1), (0, 2), (3, 20), (1, 2)])
    opt = build(rule, gradients(100))
    for change in CHANGES:
        for seed in range(3):
            fresh = copy.deepcopy(opt)
            for each in (opt, fresh):
                each.step(gradients(seed))
            assert snapshot(opt) == snapshot(fresh)
        change(opt)


def test_a_reused_plan_checks_its_gradients():
    params = gradients(100)
    opt = build("adamw", params)
    for bad, message in [(params[0][:2], "shares memory"), (np.ones(3, "float32"), "has shape")]:
        opt.step(gradients(0))
        before = snapshot(opt)
        with pytest.raises(UsageError, match=f"gradient 3 {message}"):
            opt.step([*gradients(0)[:3], bad])
        assert snapshot(opt) == before


def test_a_plan_keeps_no_gradient_alive():
    opt, grads = build("adamw", gradients(100)), gradients(0)
    opt.step(grads)
    watched = weakref.ref(grads.pop())
    assert watched() is None
