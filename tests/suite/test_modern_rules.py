"""What the suite's general inputs find in Muon, Adafactor and the other newer rules."""

import json
import runpy
from pathlib import Path

import numpy as np
import pytest
import torch
from reproductions import printed_by

import truestep
from truestep.spec.optim import RULES
from truestep.suite.programs.protocol import step_message

EXAMPLES = Path(__file__).parents[2] / "examples"
CAUTIOUS = runpy.run_path(EXAMPLES / "cautious.py")["cautious_adamw"]


def first_row(target, rule, dtype="float32", **arguments):
    return truestep.check(target, rule=rule, dtype=dtype, budget=0, **arguments).results[0]


def test_check_torch_has_a_row_for_each_class(monkeypatch):
    monkeypatch.setattr("truestep.suite.plan.PlannedRow.run", lambda row, _: row.skipped(""))
    subjects = {each.subject.replace("_", "") for each in truestep.check("torch").results}
    classes = {name.lower() for name, each in vars(torch.optim).items() if isinstance(each, type)}
    assert classes - subjects == {"optimizer"}


def test_torchs_muon_normalises_its_own_buffer():
    found = first_row("torch", "muon", "bfloat16").counterexample
    assert (found.output, found.options[0]["nesterov"]) == ("momentum_buffer", False)
    assert printed_by(found.reproduction) == [found.got]


def test_torchs_adafactor_takes_epsilon_from_the_first_tensor():
    found = first_row("torch", "adafactor", options={"foreach": False}).counterexample
    assert found.options[0]["eps"][0] is None and "mixed dtypes" in found.conditions[0]
    assert printed_by(found.reproduction) == [found.got]


def test_optaxs_rprop_is_a_step_late():
    (cause,) = first_row("optax", "rprop").counterexample.causes
    assert "each step is taken one call late" in cause


def muon_class(orthogonalises=True, longer=1.0):
    """With the constants built in, as in Jordan's own."""

    class Muon(torch.optim.Optimizer):
        def __init__(self, params, lr=0.02, weight_decay=0.0, momentum=0.95):
            super().__init__(params, {"lr": lr, "weight_decay": weight_decay, "mu": momentum})

        @torch.no_grad()
        def step(self):
            for group in self.param_groups:
                for p in (x for x in group["params"] if x.grad is not None and x.numel()):
                    buffer = self.state[p].setdefault("buffer", torch.zeros_like(p))
                    x = p.grad.lerp(buffer.lerp_(p.grad, 1 - group["mu"]), group["mu"])
                    x = (polynomial(x) if orthogonalises else x).to(p.dtype)
                    p *= 1 - group["lr"] * group["weight_decay"]
                    p -= longer * group["lr"] * max(1, p.shape[0] / p.shape[1]) ** 0.5 * x

    return Muon


def polynomial(matrix):
    if matrix.shape[0] > matrix.shape[1]:
        return polynomial(matrix.T).T
    x = matrix.bfloat16()
    x = x / (x.norm() + 1e-7)
    for _ in range(5):
        gram = x @ x.T
        x = 3.4445 * x + (-4.775 * gram + 2.0315 * gram @ gram) @ x
    return x


def test_a_muon_that_never_orthogonalises_fails():
    p, grad = torch.zeros(2, 2), torch.tensor([[3.0, 0], [0, 4]])
    assert truestep.check_step("muon", p, grad, None, -grad, None, lr=1).verdict == "fail"
    assert first_row(muon_class(orthogonalises=False), "muon@jordan").verdict == "fail"


@pytest.mark.full
@pytest.mark.parametrize(("longer", "verdict"), [(1.0, "pass"), (1.1, "fail")])
def test_a_muon_with_built_in_constants(longer, verdict):
    assert first_row(muon_class(longer=longer), "muon@jordan").verdict == verdict
    assert (truestep.identify(muon_class(longer=longer)).rule is None) == (verdict == "fail")


@pytest.mark.parametrize(
    ("target", "rule"),
    [(torch.optim.Muon, "muon"), (torch.optim.ASGD, "asgd"), (muon_class(), "muon@jordan")],
)
def test_identify(target, rule):
    found = truestep.identify(target, dtype="float32")
    assert (found.rule, found.ignored) == (rule, [])


def test_a_step_function_starts_at_the_rate_of_its_first_step():
    def step(param, grad, state, *, lr):
        new = param - state["eta"] * (1e-4 * param + grad)
        eta = lr / (1 + 1e-4 * lr * (state["step"] + 1)) ** 0.75
        return new, {"eta": eta, "ax": state["ax"] + state["mu"] * (new - state["ax"])}

    assert truestep.check(step, rule="asgd", dtype="float32").verdict == "pass"


def cautious(rescales):
    def step(param, grad, state, *, lr, betas, eps, weight_decay):
        m = betas[0] * state["exp_avg"] + (1 - betas[0]) * grad
        v = betas[1] * state["exp_avg_sq"] + (1 - betas[1]) * grad * grad
        c1, c2 = (1 - each ** (state["step"] + 1) for each in betas)
        keep = (m * grad > 0).astype(param.dtype)
        keep = keep / max(keep.mean(), 1e-3) if rescales and keep.size else keep
        new = param * (1 - lr * weight_decay) - lr / c1 * m * keep / (np.sqrt(v / c2) + eps)
        return new, {"exp_avg": m, "exp_avg_sq": v}

    return step


@pytest.mark.parametrize(("rescales", "verdict"), [(True, "pass"), (False, "fail")])
def test_the_cautious_example(rescales, verdict):
    assert first_row(cautious(rescales), CAUTIOUS).verdict == verdict


@pytest.mark.full
def test_the_adopt_example_is_optaxs():
    assert first_row("optax.contrib:adopt", f"{EXAMPLES}/adopt.py:adopt").verdict == "pass"


@pytest.mark.parametrize(
    ("rule", "key", "value"),
    [
        ("adafactor", "option.eps", "3e80000000000000 3f50624dd2f1a9fc"),  # 2⁻²³, for None
        ("muon", "option.adjust_lr_fn", None),
        ("muon", "option.ns_steps", 5),
    ],
)
def test_a_program_is_told_each_kind_of_option(rule, key, value):
    ones = np.ones((2, 3), np.float32)
    message = step_message(rule, RULES[rule], ones, ones, {"step": 0}, {})
    assert json.loads(message.line(1))[key] == value
