"""Steps that the noise judges, on data whose roundings lean: no false alarm, and real power."""

import itertools

import numpy as np
import pytest
import torch
from extent import SEEDS

import truestep

SHAPE = (136, 144)
DATA = {
    "normal": lambda: torch.randn(SHAPE),
    "constant": lambda: torch.randn(()).expand(SHAPE),
    "signs": lambda: torch.randn(SHAPE).sign() * torch.rand(()),
    "two values": lambda: torch.rand(2)[torch.arange(SHAPE[1]) % 2].expand(SHAPE),
    "rank 1": lambda: torch.randn(SHAPE[0], 1).sign() * torch.randn(SHAPE[1]).sign(),
    "diagonal": lambda: torch.eye(*SHAPE),
    "decaying": lambda: torch.randn(SHAPE) * torch.logspace(0, -3, SHAPE[1]),
}
KINDS = {"muon": torch.optim.Muon, "adafactor": torch.optim.Adafactor}


def verdict(rule, param, grad, longer=1, **options):
    new = param.clone()
    new.grad = grad.clone()
    faulty = {"lr": options["lr"] * longer, "weight_decay": options["weight_decay"] / longer}
    (optimizer := KINDS[rule]([new], **faulty)).step()
    state = optimizer.state[new]
    return truestep.check_step(rule, param, grad, None, new, state, **options)


@pytest.mark.sampled(8)
@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize(("weights", "gradient"), list(itertools.product([*DATA, "along"], DATA)))
@pytest.mark.parametrize("rule", KINDS)
def test_torch_raises_no_alarm(rule, weights, gradient, seed):
    torch.manual_seed(hash((seed, len(weights), len(gradient))))
    dtype = (torch.bfloat16, torch.bfloat16, torch.float16, torch.float32)[torch.randint(4, ())]
    grad = DATA[gradient]()
    param = (-grad if weights == "along" else DATA[weights]()) * 0.02
    lr, decay = 10 ** (-1 - 2 * torch.rand(()).item()), (0, 0.1, 1)[torch.randint(3, ())]
    report = verdict(rule, param.to(dtype), grad.to(dtype), lr=lr, weight_decay=decay)
    assert report.verdict != "fail", report


def test_a_step_and_a_decay_may_both_be_lost_where_their_sum_would_not_be():
    torch.manual_seed(0)
    param, grad = (DATA["rank 1"]() * 0.02).bfloat16(), torch.randn(SHAPE).sign().bfloat16()
    assert verdict("adafactor", param, grad, lr=0.00299, weight_decay=0.1).verdict != "fail"


@pytest.mark.parametrize(
    ("rule", "dtype", "lr", "longer"),
    [
        ("muon", torch.float32, 1e-3, 1.05),
        ("muon", torch.bfloat16, 0.02, 1.1),
        ("adafactor", torch.float32, 0.01, 1.001),
        ("adafactor", torch.bfloat16, 0.05, 1.1),
    ],
)
def test_a_step_that_is_too_long_fails(rule, dtype, lr, longer):
    torch.manual_seed(0)
    param, grad = (torch.randn(SHAPE) * 0.02).to(dtype), torch.randn(SHAPE).to(dtype)
    assert verdict(rule, param, grad, lr=lr, weight_decay=0.1).verdict == "pass"
    assert verdict(rule, param, grad, longer, lr=lr, weight_decay=0.1).verdict == "fail"


@pytest.mark.parametrize("size", [2.0**-14, 1.0, 4.0])
@pytest.mark.parametrize("is_stored", [False, True])
def test_a_norm_whose_squares_are_stored_in_float16_fails_where_they_leave_its_range(
    size, is_stored
):
    """Below, the norm is 0 and the step 10⁴ times too long. Above, both are infinite."""
    torch.manual_seed(0)
    param, grad = (DATA["signs"]().sign() * size).half(), DATA["signs"]().sign().half()
    squares = param * param if is_stored else param.float() ** 2
    length = squares.sum().sqrt().float()
    ratio = length / grad.float().norm() if length else 1
    new = (param - 0.5 * ratio * grad.float()).half()
    state = {"exp_avg": grad, "exp_avg_sq": grad * grad}
    report = truestep.check_step("lamb", param, grad, None, new, state, lr=0.5, betas=(0.0, 0.0))
    assert report.verdict == ("fail" if is_stored and size != 1 else "pass")


@pytest.mark.full
def test_a_long_muon_step_fails_in_a_matrix_whose_norm_has_half_a_million_terms():
    """The worst lean of that sum is 3% of it, which the iteration does not hand on."""
    torch.manual_seed(0)
    param, grad = (torch.randn(2, 128, 4096) * 0.02).bfloat16()
    grad *= torch.logspace(0, -1, 128)[:, None]
    assert verdict("muon", param, grad, 1.05, lr=0.05, weight_decay=0).verdict == "fail"


def test_a_wrong_step_from_factored_state_fails_though_a_dialect_factors_otherwise():
    torch.manual_seed(0)
    param = torch.randn(SHAPE) * 0.02
    param.grad = torch.randn(SHAPE)
    (optimizer := torch.optim.Adafactor([param])).step()
    old, state = param.clone(), {k: x.clone() for k, x in optimizer.state[param].items()}
    optimizer.step()
    wrong = old + 1.1 * (param - old)
    report = truestep.check_step("adafactor", old, param.grad, state, wrong, optimizer.state[param])
    assert report.verdict == "fail"


def norm_in_order(values):
    """The worst order that float32 admits. torch's own sums are far better."""
    return float(np.sqrt(np.square(values.float().numpy().ravel()).cumsum()[-1]))


@pytest.mark.full
@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("kind", ["normal", "constant", "signs", "two values", "decaying"])
def test_a_long_norm_that_is_added_up_in_order_raises_no_alarm(kind, seed):
    """Its lean has no allowance but that of the runs."""
    torch.manual_seed(seed)
    values = DATA[kind]().repeat(8, 8).bfloat16()
    got = (values.float() / norm_in_order(values) * 1024).bfloat16()
    assert truestep.check_op(lambda x: x / x.norm() * 1024, (values,), got).verdict == "pass"
