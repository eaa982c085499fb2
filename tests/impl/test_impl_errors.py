"""Bad input gets one line that names the cause, and changes nothing."""

import itertools
from fractions import Fraction

import numpy as np
import pytest
from impl_support import PLAIN_RULES, build, normal, snapshot
from numpy.lib.stride_tricks import as_strided

from truestep.core.errors import UsageError
from truestep.impl import optim

W, EMPTY = np.zeros(8), np.zeros(0)


def refused(message, call, *args, **kwargs):
    with pytest.raises(UsageError, match=message) as caught:
        call(*args, **kwargs)
    assert "\n" not in str(caught.value)


BAD_PARAMS = [
    ([], "list of parameters is empty"),
    ([{"params": []}], "list of parameters is empty"),
    (W, "bare array"),
    ([{"params": W}], "bare array"),
    (None, "not NoneType"),
    ({"w": W}, "not dict"),
    ([{"lr": 0.1}], "group 0 has no 'params'"),
    ([{"params": [W]}, EMPTY], "mixture"),
    ([{"params": [W], "momentun": 0.5}], "did you mean 'momentum'"),
    ([W, [1.0]], "parameter 1 must be a NumPy array, not list"),
    ([np.float32(1)], "NumPy scalar"),
    ([np.zeros(2, "int32")], "dtype int32"),
    ([np.zeros(2, "complex64")], "dtype complex64"),
    ([np.zeros(2, np.dtype("float32").newbyteorder())], "has dtype .f4"),
    ([np.frombuffer(bytes(8))], "parameter 0 is read-only"),
    ([W, W], "0 and 1 are one array, listed twice"),
    ([{"params": [EMPTY]}, {"params": [W, EMPTY]}], "0 and 2 are one array"),
    ([W[:5], np.zeros(1), W[4:]], "0 and 2 overlap"),
    ([W[::2], W[1::4], W[::-4], W[6:7]], "0 and 3 overlap"),
    ([W[1::2], W.view("float16")[7:9]], "0 and 1 overlap"),
    ([as_strided(W, (3,), (0,))], "overlaps itself"),
    ([as_strided(W, (2, 2), (24, 24))], "overlaps itself"),
    ([as_strided(W, (2,), (4,))], "overlaps itself"),
]


@pytest.mark.parametrize(("params", "message"), BAD_PARAMS, ids=[each[1] for each in BAD_PARAMS])
def test_bad_parameters(params, message):
    refused(message, optim.SGD, params)


def test_overlap_is_judged_exactly():
    memory = np.zeros(16)
    for first, second in itertools.product(range(1, 6), repeat=2):
        view = as_strided(memory, (3, 2), (8 * first, 8 * second))
        used = {i * first + j * second for i in range(3) for j in range(2)}
        for index in range(16):
            params = [view, memory[index : index + 1]]
            if len(used) < 6 or index in used:
                refused("overlap", optim.SGD, params)
            else:
                assert len(optim.SGD(params).param_groups[0]["params"]) == 2


@pytest.mark.parametrize("rule", PLAIN_RULES)
@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"lr": -1}, "lr must be at least 0"),
        ({"lr": float("nan")}, "lr must be a finite number"),
        ({"weight_decay": float("inf")}, "weight_decay must be a finite number"),
        ({"weightdecay": 0}, "did you mean 'weight_decay'"),
        ({"maximize": 1}, "maximize must be true or false"),
    ],
)
def test_bad_options(rule, options, message):
    if {"rprop": "weight_decay", "muon": "maximize"}.get(rule, "?") in message:
        message = f"unknown {rule} option"
    refused(message, build, rule, [W[None]], **options)
    opt = build(rule, [W[None]])
    before = snapshot(opt)
    refused(message, opt.param_groups[0].update, {"lr": 0.5, **options})
    refused(message, opt.param_groups[0].__setitem__, *options, *options.values())
    assert snapshot(opt) == before


def test_bad_options_of_one_rule():
    refused("nesterov needs", optim.SGD, [W], nesterov=True)
    refused("below 1", optim.Adam, [W], betas=(0.9, 1))
    refused("below 1", optim.Adam, [W], betas=(0.9, 1 - Fraction(1, 10**30)))
    refused("unknown format", optim.Adam, [W], state_dtype="int8")
    refused("did you mean 'float32'", optim.Adam, [W], state_dtype="flaot32")
    refused("no rule of its own", optim.Optimizer, [W])


def test_bad_changes_to_the_groups():
    opt = build("sgd", [W])
    group, before = opt.param_groups[0], snapshot(opt)
    refused("lr must be at least 0", setattr, opt, "lr", -1)
    refused("nesterov needs", group.__setitem__, "momentum", 0)
    refused("cannot be removed", group.pop, "lr")
    refused("are fixed", group.__setitem__, "params", [EMPTY])
    refused("are fixed", group["params"].append, EMPTY)
    refused("are fixed", opt.param_groups.append, {"params": [EMPTY]})
    assert snapshot(opt) == before


GOOD = normal(5, 4)
BAD_GRADIENTS = {
    r"got 1 gradient\(s\) for 2": lambda a, b: [GOOD],
    r"got 3 gradient\(s\) for 2": lambda a, b: [GOOD, GOOD, None],
    "bare array": lambda a, b: np.stack([GOOD, GOOD]),
    "not NoneType": lambda a, b: None,
    "gradient 1 must be a NumPy array, not list": lambda a, b: [GOOD, GOOD.tolist()],
    r"gradient 1 has shape \(1, 4\)": lambda a, b: [GOOD, GOOD[None]],
    "gradient 1 has dtype float64": lambda a, b: [GOOD, GOOD.astype("float64")],
    "gradient 1 has dtype int32": lambda a, b: [GOOD, GOOD.astype("int32")],
    "gradient 1 is a masked array": lambda a, b: [GOOD, np.ma.array(GOOD)],
    "gradient 1 shares memory with parameter 0": lambda a, b: [GOOD, a],
    "gradient 1 shares memory with parameter 1": lambda a, b: [GOOD, b[::-1]],
    "gradient 0 shares memory with parameter 1": lambda a, b: [b.base[5:9], GOOD],
    "gradient 0 shares memory with parameter 0": lambda a, b: [np.broadcast_to(a[3:], 4), GOOD],
}


@pytest.mark.parametrize("rule", ["sgd", "adam"])
@pytest.mark.parametrize("message", BAD_GRADIENTS)
def test_bad_gradients(rule, message):
    memory = normal(0, 12)
    a, b = memory[:4], memory[8:]
    opt = build(rule, [{"params": [a]}, {"params": [b]}])
    for _ in range(2):
        before = snapshot(opt)
        refused(message, opt.step, BAD_GRADIENTS[message](a, b))
        assert snapshot(opt) == before
        opt.step([GOOD, GOOD])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda param: param.setflags(write=False), "parameter 1 is read-only"),
        (lambda param: param.resize(100, refcheck=False), r"is now float32 of shape \(100,\)"),
    ],
)
def test_a_parameter_changed_later(change, message):
    params = [normal(0, 4), normal(1, 4)]
    opt = build("adam", params)
    change(params[1])
    before = snapshot(opt)
    refused(message, opt.step, [GOOD, np.ones_like(params[1])])
    assert snapshot(opt) == before
