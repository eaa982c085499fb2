"""state_dict and load_state_dict."""

import numpy as np
import pytest
from impl_support import BFLOAT16, DTYPES, PLAIN_RULES, build, frozen, normal, snapshot

from truestep.core.errors import UsageError
from truestep.impl import optim


def test_the_format():
    opt = optim.SGD([{"params": [np.zeros(2)], "momentum": 0.5}, {"params": [np.zeros(1)]}], lr=1)
    assert opt.state_dict() == {
        "version": 1,
        "rule": "sgd",
        "rounding": "nearest",
        "seed": 0,
        "formats": [("float64", "float64")] * 2,
        "param_groups": [
            {"params": [0], **opt.defaults, "momentum": 0.5},
            {"params": [1], **opt.defaults},
        ],
        "state": {0: {"step": 0, "momentum_buffer": None}, 1: {"step": 0}},
    }


@pytest.mark.parametrize("rule", PLAIN_RULES)
@pytest.mark.parametrize("steps", [0, 2])
def test_a_resumed_run_continues_exactly(rule, steps):
    params = [normal(0, (3, 7), dtype) for dtype in DTYPES]
    grads = [normal(1, (3, 7), dtype) for dtype in DTYPES]
    first = build(rule, params)
    for _ in range(steps):
        first.step(grads)
    second = PLAIN_RULES[rule][0]([each.copy("F") for each in params])
    second.load_state_dict(first.state_dict())
    first.step(grads)
    second.step(grads)
    assert snapshot(second) == snapshot(first)


def test_options_are_restored():
    w = np.zeros(1)
    opt = optim.SGD([w], lr=1)
    group = opt.param_groups[0]
    opt.load_state_dict(optim.SGD([np.zeros(1)], lr=0.5).state_dict())
    opt.step([np.ones(1)])
    assert (w, group["lr"]) == (-0.5, 0.5)


def test_saved_and_loaded_state_share_no_memory():
    first, second = build("adam", [normal(0, 4)]), build("adam", [normal(0, 4)])
    saved = first.state_dict()
    before = frozen(saved)
    second.load_state_dict(saved)
    second.step([normal(1, 4)])
    assert frozen(first.state_dict()) == before
    first.step([normal(1, 4)])
    assert frozen(saved) == before


def test_loading_never_narrows():
    saved = optim.Adam([np.zeros(1, BFLOAT16)], state_dtype="float32").state_dict()
    saved["state"][0]["exp_avg"][0] = 1 + 2**-10
    opt = optim.Adam([np.zeros(1, BFLOAT16)])
    opt.load_state_dict(saved)
    assert frozen(opt.state_dict()["state"]) == frozen(saved["state"])
    opt.step([np.zeros(1, BFLOAT16)])
    assert opt.state_dict()["state"][0]["exp_avg"][0] == 0.9 * np.float32(1 + 2**-10)


def test_float32_state_stays_float32_and_float64_stays_float64():
    params = [np.zeros(1, dtype) for dtype in DTYPES]
    opt = optim.Adagrad(params, state_dtype="float32")
    opt.load_state_dict(optim.Adagrad(params).state_dict())
    dtypes = [each["sum"].dtype for each in opt.state_dict()["state"].values()]
    assert dtypes == ["float64", "float32", "float32", "float32"]


def test_a_late_state_with_buffers_of_any_strides():
    w = np.zeros((2, 3))
    opt = optim.Adam([w], lr=1, betas=(0.5, 0.5), eps=0)
    saved, mean = opt.state_dict(), np.arange(12.0).reshape(3, 4).T[::-2]
    saved["state"][0] = {"step": 2**40, "exp_avg": mean, "exp_avg_sq": np.broadcast_to(2.0, (2, 3))}
    opt.load_state_dict(saved)
    opt.step([np.zeros((2, 3))])
    assert np.array_equal(w, -mean / 2)
    assert opt.state_dict()["state"][0]["step"] == 2**40 + 1


ABSENT = object()
DAMAGE = [
    (["version"], ABSENT, "missing the entry 'version'"),
    (["version"], "1", "positive integer"),
    (["version"], 2, "newer truestep"),
    (["rule"], "adamw", "for the rule 'adamw', not 'adam'"),
    (["param_groups"], None, "must be a list"),
    (["param_groups", 1], ABSENT, r"has 1 group\(s\), but the optimizer has 2"),
    (["param_groups", 1, "params"], 1, "list of indices"),
    (["param_groups", 1, "params"], [1, 2], r"has 2 parameter\(s\)"),
    (["param_groups", 1, "params"], [0], "in order"),
    (["param_groups", 1, "lr"], -1, "lr must be at least 0"),
    (["param_groups", 1, "eps"], ABSENT, "missing the entry 'eps'"),
    (["param_groups", 1, "beta"], 0.5, "did you mean 'betas'"),
    (["state"], [], "must be a dict"),
    (["state", 1], ABSENT, "missing the entry 1"),
    (["state", 2], {}, "3 entries for 2"),
    (["state", 1, "step"], -1, "must be an integer"),
    (["state", 1, "step"], 1.5, "must be an integer"),
    (["state", 1, "step"], 10**400, "must be an integer"),
    (["state", 1, "exp_avg"], ABSENT, "missing the buffer 'exp_avg'"),
    (["state", 1, "max_exp_avg_sq"], None, "missing the buffer 'max_exp_avg_sq'"),
    (["state", 1, "exp_av"], np.zeros(3, "float32"), "did you mean 'exp_avg'"),
    (["state", 1, "exp_avg"], [0.0] * 3, "must be a NumPy array"),
    (["state", 1, "exp_avg"], np.zeros(1, "float32"), r"has shape \(1,\)"),
    (["state", 1, "exp_avg"], np.zeros(3, "float64"), "has dtype float64; it must be float32$"),
    (["state", 1, "exp_avg"], np.zeros(3, "float16"), "has dtype float16"),
]


@pytest.mark.parametrize(("path", "value", "message"), DAMAGE, ids=[each[2] for each in DAMAGE])
def test_a_damaged_state_is_refused_whole(path, value, message):
    opt = build("adam", [{"params": [normal(0, 3)]}, {"params": [normal(1, 3)]}])
    saved = place = opt.state_dict()
    opt.lr = 0.5
    opt.step([normal(2, 3)] * 2)
    for key in path[:-1]:
        place = place[key]
    if value is ABSENT:
        del place[path[-1]]
    else:
        place[path[-1]] = value
    before = snapshot(opt)
    with pytest.raises(UsageError, match=message):
        opt.load_state_dict(saved)
    assert snapshot(opt) == before
