"""`identify` on real optimizers and on strangers, and what `check` makes of it."""

import json

import numpy as np
import pytest

import truestep


@pytest.mark.sampled(4)
@pytest.mark.parametrize(
    ("target", "rule"),
    [
        ("torch.optim:SGD", "sgd"),
        ("torch.optim:Adagrad", "adagrad"),
        ("torch.optim:Adam", "adam"),
        ("torch.optim:AdamW", "adamw"),
        ("torch.optim:RMSprop", "rmsprop"),
        ("torch.optim:LBFGS", "lbfgs@torch"),
        ("schedulefree:SGDScheduleFree", "schedule_free_sgd"),
        ("schedulefree:AdamWScheduleFree", "schedule_free_adamw"),
        ("truestep.impl.optim:CortexScheduleFreeSGD", "schedule_free_sgd@cortex"),
        ("optax:amsgrad", "adam@optax"),
        ("keras.optimizers:Adam", "adam@keras"),
    ],
)
def test_a_real_optimizer_is_named(target, rule):
    found = truestep.identify(target, options={"amsgrad": True} if "amsgrad" in target else None)
    assert (found.rule, found.ignored) == (rule, [])


def adam(eps_of, shrink=lambda lr, weight_decay: 1):
    """It keeps its state under names of its own."""

    def step(p, g, state, *, lr, betas, eps, weight_decay):
        t = state["step"] + 1
        m = betas[0] * state.get("m", 0) + (1 - betas[0]) * g
        v = betas[1] * state.get("v", 0) + (1 - betas[1]) * g * g
        root = np.sqrt(v / (1 - betas[1] ** t) + eps_of(eps))
        return (p - lr * m / (1 - betas[0] ** t) / root) * shrink(lr, weight_decay), {
            "m": m,
            "v": v,
        }

    return step


def test_a_mix_of_switches_that_no_library_has_is_named_as_rule_takes_it():
    target = adam(lambda eps: eps, lambda lr, weight_decay: 1 - lr * weight_decay)
    found = truestep.identify(target)
    assert found.rule == "adamw@eps=inside_root+decay=after"
    assert found.differences == [
        "ε is added inside the root",
        "the decay is applied after the step",
    ]
    names = {"exp_avg": "m", "exp_avg_sq": "v"}
    (row,) = truestep.check(target, rule=found.rule, dtype="float32", names=names, budget=0).results
    assert (row.name, row.verdict) == (found.rule, "pass")
    with pytest.raises(truestep.UsageError, match="no library's dialect"):
        truestep.check(target, names=names)


def test_with_no_rule_the_one_that_fits_is_checked():
    (row,) = truestep.check("torch.optim:Adagrad", dtype="float32", budget=0).results
    assert (row.name, row.verdict) == ("adagrad", "pass")
    assert "no rule was given, and it follows adagrad" in row.notes


@pytest.mark.full
def test_where_nothing_fits_the_nearest_is_named():
    target = adam(lambda eps: 1.1 * eps)
    found = truestep.identify(target, dtype="float32")
    assert (found.rule, found.nearest) == (None, "adam@eps=inside_root")
    assert 0 < found.distance < 0.1


@pytest.mark.full
def test_an_unknown_rule_is_no_failure():
    with pytest.raises(truestep.UsageError, match="fits no known rule"):
        truestep.check(lambda p, g, state, lr: (p - lr * np.sign(g), state))


@pytest.mark.parametrize(
    ("rule", "message"),
    [
        ("adam@kera", "did you mean 'keras'"),
        ("adam@", "unknown dialect of adam"),
        ("adamw@tf1", "unknown dialect of adamw"),
        ("adam@keras+tf1", "SWITCH=VALUE"),
        ("adam@epsilon=inside_root", "unknown adam switch"),
        ("adam@eps=inside", "did you mean 'inside_root'"),
        ("adamm@keras", "unknown rule 'adamm'"),
    ],
)
def test_a_bad_dialect_is_refused(rule, message):
    with pytest.raises(truestep.UsageError, match=message):
        truestep.check(rule=rule)


def test_the_command(cli, tmp_path):
    status, out, _ = cli("identify truestep.impl.optim:AdamW --json out.json")
    assert (status, out.split()[1:3]) == (0, ["follows", "adamw"])
    assert json.loads((tmp_path / "out.json").read_text())["rule"] == "adamw"
    (tmp_path / "odd.py").write_text("def step(p, g, state, lr): return p * 0, state")
    assert cli("identify odd.py:step")[0] == 1


@pytest.mark.parametrize("arguments", ["", "torch", "math:sqrt", "a:b --dtype bf16"])
def test_a_wrong_call_is_one_line(cli, arguments):
    status, out, err = cli(f"identify {arguments}")
    assert (status, out, len(err.splitlines())) == (2, "", 1)
