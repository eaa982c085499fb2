"""Groups, absent gradients and changes of options."""

import copy
import pickle
from fractions import Fraction

import numpy as np
import pytest
from impl_support import PLAIN_RULES, build, frozen, normal, snapshot

from truestep.core.errors import UsageError
from truestep.impl import optim

ONE = np.ones(1)


def two_groups():
    w, b = np.zeros(1), np.zeros(1)
    return w, b, optim.SGD([{"params": [w], "lr": 0.25}, {"params": [b]}], lr=2)


def test_a_group_overrides_the_defaults():
    w, b, opt = two_groups()
    opt.step([ONE, ONE])
    assert (w, b) == (-0.25, -2)
    assert opt.defaults["lr"] == 2
    assert opt.param_groups[1] == {"params": [b], **opt.defaults}


def test_setting_one_rate_and_all_rates():
    w, b, opt = two_groups()
    opt.param_groups[0]["lr"] = 0.5
    opt.step([ONE, ONE])
    assert (w, b) == (-0.5, -2)
    with pytest.raises(UsageError, match="different rates"):
        _ = opt.lr
    opt.lr = 1
    opt.step([ONE, ONE])
    assert (w, b, opt.lr) == (-1.5, -3, 1)


@pytest.mark.parametrize(
    "rate", [Fraction(1, 4), "1/4", np.float32(0.25), np.array(0.25)], ids=repr
)
def test_a_rate_of_any_number_type_becomes_a_float(rate):
    opt = optim.SGD([np.zeros(1)], lr=rate)
    assert (type(opt.lr), opt.lr) == (float, 0.25)


def test_any_iterable_will_do_and_a_group_may_be_empty():
    w = np.zeros(1)
    opt = optim.SGD(iter([{"params": ()}, {"params": iter([w])}]), lr=1)
    opt.step(each for each in [ONE])
    assert w == -1


def test_each_tensor_counts_its_own_steps():
    a, b = np.zeros(1), np.zeros(1)
    opt = optim.Adam([a, b], lr=1, eps=0)
    opt.step([ONE, None])
    opt.step([ONE, ONE])
    assert [a[0], b[0]] == pytest.approx([-2, -1], rel=1e-12)
    assert [each["step"] for each in opt.state_dict()["state"].values()] == [2, 1]


@pytest.mark.parametrize("rule", PLAIN_RULES)
def test_an_absent_gradient_changes_nothing(rule):
    opt = build(rule, [normal(0, (1, 3))])
    for _ in range(2):
        before = snapshot(opt)
        opt.step([None])
        assert snapshot(opt) == before
        opt.step([normal(1, (1, 3))])


def test_momentum_switched_on_starts_undamped_and_survives_a_pause():
    w = np.zeros(1)
    opt = optim.SGD([w], lr=1, dampening=0.5)
    moves = []
    for momentum, grad in [(0, 1), (0.5, 4), (0, 1), (0.5, 2)]:
        opt.param_groups[0]["momentum"] = momentum
        w[0] = 0
        opt.step([grad * ONE])
        moves.append(-w[0])
    assert moves == [1, 4, 1, 3]


def test_amsgrad_switched_on_gets_its_buffer():
    opt = optim.Adam([np.zeros(1)], betas=(0.5, 0.5))
    opt.step([ONE])
    opt.param_groups[0]["amsgrad"] = True
    assert opt.state_dict()["state"][0]["max_exp_avg_sq"] == 0
    opt.step([ONE])
    assert opt.state_dict()["state"][0]["max_exp_avg_sq"] == 0.75


def test_options_that_depend_on_each_other_change_together():
    opt = optim.SGD([np.zeros(1)])
    opt.param_groups[0].update(nesterov=True, momentum=0.5)
    assert opt.state_dict()["param_groups"][0]["nesterov"] is True


def pickled(value):
    return pickle.loads(pickle.dumps(value))


@pytest.mark.parametrize("duplicate", [copy.deepcopy, pickled])
def test_a_copied_optimizer_steps_its_own_arrays(duplicate):
    w, grad = normal(0, 5), normal(1, 5)
    opt = build("adam", [w])
    opt.step([grad])
    twin, before = duplicate(opt), frozen(w)
    twin.step([grad])
    assert frozen(w) == before
    opt.step([grad])
    assert snapshot(twin) == snapshot(opt)
    with pytest.raises(UsageError, match="shares memory"):
        twin.step([twin.param_groups[0]["params"][0][::-1]])
