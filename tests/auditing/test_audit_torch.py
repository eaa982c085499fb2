"""Correct torch runs pass and are left as they were; faults are found and placed."""

import copy
import json
import random
import tracemalloc
import warnings

import numpy as np
import pytest
import schedulefree
import torch
from audit_support import (
    MY_NAMES,
    NAMED,
    EarlyEps,
    MyAdam,
    audited,
    fill_gradients,
    meddling,
    move,
    parameters,
    reasons,
)

import truestep
from truestep.auditing.recording import Sampler, Snapshots

optim = torch.optim


@pytest.mark.parametrize(
    ("kind", "options", "rule"),
    [
        (optim.SGD, {"lr": 0.1, "momentum": 0.9, "nesterov": True, "foreach": True}, "sgd"),
        (optim.Adagrad, {"lr": 0.1, "lr_decay": 0.5, "initial_accumulator_value": 1}, "adagrad"),
        (optim.Adam, {"lr": 0.1, "amsgrad": True, "weight_decay": 0.1, "maximize": True}, "adam"),
        (optim.Adam, {"lr": 0.1, "weight_decay": 0.5, "decoupled_weight_decay": True}, "adamw"),
        (optim.AdamW, {"lr": 0.1, "fused": True}, "adamw"),
        (optim.RMSprop, {"centered": True, "momentum": 0.5}, "rmsprop"),
    ],
)
def test_torchs_optimizers_pass(kind, options, rule):
    report = audited(kind(parameters((2, 3), (), (0,)), **options))
    report.assert_passed()
    assert [(x.subject, x.cases) for x in report.results] == [(rule, 2)]


def test_options_are_read_at_each_step_from_each_group():
    a, b, c = parameters(3, 3, 3)
    optimizer = optim.AdamW([{"params": [a], "name": "head"}, {"params": [b], "eps": 0.1}])
    scheduler = optim.lr_scheduler.OneCycleLR(optimizer, 0.5, total_steps=8)

    def before(step):
        if step == 1:
            scheduler.step()
            b.grad = None
        if step == 2:
            optimizer.add_param_group({"params": [c], "lr": 0.25})
            c.grad = torch.ones(3)

    report = audited(optimizer, 3, before)
    report.assert_passed()
    assert report.results[0].elements == 3 * 3 * (3 + 2 + 1)


def test_mixed_dtypes_odd_layouts_and_a_tensor_rate():
    dtypes = (torch.float64, torch.float32, torch.bfloat16)
    params = [torch.nn.Parameter(parameters((2, 3), dtype=x)[0].detach().T) for x in dtypes]
    rate = torch.tensor(0.3)
    report = audited(optim.AdamW(params, lr=rate), 2, lambda step: rate.mul_(0.9))
    report.assert_passed()
    assert [x.dtype for x in report.results] == ["float64", "float32", "bfloat16"]
    assert report.results[0].profile["coefficient"] == "float32"


def _train(attach):
    torch.manual_seed(0), np.random.seed(0), random.seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(2, 3), torch.nn.Dropout(), torch.nn.Linear(3, 1))
    optimizer = MyAdam(model.parameters())
    audit = attach(optimizer, model)
    for _ in range(3):
        optimizer.zero_grad()
        model(torch.randn(8, 2)).square().mean().backward()
        optimizer.step()
    held = [model.state_dict(), optimizer.state_dict()["state"], torch.get_rng_state()]
    held.append([each.grad for each in model.parameters()])
    return audit, held, (np.random.random(), random.random(), optimizer.param_groups[0].keys())


def test_an_unknown_class_is_identified_and_the_run_is_bit_identical():
    _, plain, plain_rest = _train(lambda *_: None)
    audit, held, rest = _train(lambda x, model: truestep.audit(x, model=model, sample=4))
    torch.testing.assert_close(held, plain, rtol=0, atol=0)
    assert rest == plain_rest
    audit.report.assert_passed()
    assert audit.report.results[0].name == "adam"


def test_schedule_free_with_its_count_and_sums_in_the_group():
    params = parameters(3, 2)
    optimizer = schedulefree.SGDScheduleFree(params, lr=0.1, warmup_steps=2)
    optimizer.train()

    def before(step):
        params[1].grad = None if step == 1 else params[1].grad

    audited(optimizer, 3, before).assert_passed()


def test_a_wrong_running_sum_fails():
    class Forgetful(schedulefree.SGDScheduleFree):
        def step(self):
            super().step()
            self.param_groups[0]["weight_sum"] *= 0.99

    optimizer = Forgetful(parameters(3), lr=0.1)
    optimizer.train()
    options = {"rule": "schedule_free_sgd", "names": {"step": "k"}}
    assert audited(optimizer, 1, **options).failure.problem.startswith("weight_sum is 0.0099")


@pytest.mark.parametrize("by_name", [False, True])
def test_gradients_are_copied_after_the_closure_and_after_later_hooks(by_name):
    (p,) = parameters(4)
    optimizer, calls = optim.SGD([p], lr=0.1, momentum=0.5, nesterov=True, foreach=True), []
    audit = truestep.audit(optimizer, cases=None)
    optimizer.register_step_pre_hook(lambda *_: (p.grad.clamp_(-0.1, 0.1), calls.append(0))[1])
    optimizer.register_step_post_hook(lambda *_: (p.data.clamp_(-1, 1), None)[1])

    def closure():
        p.grad = p.detach() * 3
        return "loss"

    closure()
    optimizer.step()
    assert (optimizer.step(closure=closure) if by_name else optimizer.step(closure)) == "loss"
    audit.report.assert_passed()
    assert (audit.report.audited_steps, len(calls)) == (2, 2)


@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize("scale", [1024.0, 1000.0])
def test_a_grad_scaler_and_the_step_that_it_skips(fused, scale):
    (p,) = parameters(5)
    optimizer = optim.AdamW([p], lr=0.1, fused=fused)
    scaler = torch.amp.GradScaler("cpu", init_scale=scale)
    with truestep.audit(optimizer, cases=None) as audit:
        for factor in (torch.inf, 1, torch.inf, 1):
            optimizer.zero_grad()
            scaler.scale((p * p).sum() * factor).backward()
            scaler.step(optimizer)
            scaler.update()
    audit.report.assert_passed()
    assert (audit.report.results[0].cases, audit.report.overflowed_steps) == (2, 2 * fused)
    assert not audit.report.hazards


def test_an_overflowed_step_that_changes_something_fails():
    deaf = MyAdam(parameters(3))
    deaf.found_inf = torch.ones(())
    report = audited(deaf, rule="adam", names=MY_NAMES)
    assert (report.verdict, report.failure.step, report.failure.output) == ("fail", 1, "param")


def test_momentum_that_an_overflowed_step_leaves_unset_fails():
    """torch 2.13's fused SGD does this. In deterministic mode, unset memory is NaN."""
    optimizer = optim.SGD(parameters(3), momentum=0.9, fused=True)
    optimizer.found_inf = torch.ones(())
    torch.use_deterministic_algorithms(True)
    try:
        report = audited(optimizer, 1)
    finally:
        torch.use_deterministic_algorithms(False)
    assert report.failure.problem == "momentum_buffer[0] changed, with no step due"


def test_the_first_bad_step_tensor_and_element_are_named(caplog):
    model = torch.nn.Linear(9, 10)
    model.weight.data.fill_(0.75)

    def meddle(step):
        move(model.weight, (7, 8), 100 * (step >= 2))

    optimizer = meddling(model.parameters(), meddle)
    report = audited(optimizer, 3, rule="adamw", names=NAMED, model=model)
    bad = report.failure
    assert (bad.step, bad.tensor, bad.output, bad.index) == (2, "weight", "param", (7, 8))
    assert "stray write" in bad.causes[0]
    assert "step 2, weight: param[7, 8] is outside its bound" in caplog.text
    assert "2 of 3 steps" in str(report)
    data = json.loads(json.dumps(report.as_dict(), allow_nan=False))
    assert (data["schema"], data["verdict"], data["failures"][0]["index"]) == (1, "fail", [7, 8])
    with pytest.raises(AssertionError, match="allowed"):
        report.assert_passed()


@pytest.mark.parametrize(
    ("fault", "problem"),
    [
        (lambda state, idle: state["exp_avg_sq"][1].mul_(1.01), "exp_avg_sq[1] is outside"),
        (lambda state, idle: state["exp_avg"].zero_(), "exp_avg[0] is outside"),
        (lambda state, idle: state["step"].add_(1), "the step count is 2, not 1"),
        (lambda state, idle: idle[2].mul_(0.99), "param[2] changed"),
    ],
)
def test_state_counts_and_tensors_with_no_gradient_are_judged(fault, problem):
    p, idle = parameters(3, 3)
    optimizer = meddling([p, idle], lambda step: fault(optimizer.state[p], idle))
    report = audited(optimizer, 1, lambda _: setattr(idle, "grad", None), rule="adamw", names=NAMED)
    assert problem in report.failure.problem


def test_one_element_is_found_among_many_tensors_of_some_size():
    params = parameters((300, 500), 7, (200, 100))
    optimizer = meddling(params, lambda step: move(params[2], (199, 98), 100 * (step == 3)))
    report = audited(optimizer, 3, rule="adamw", names=NAMED)
    bad = report.failure
    assert (bad.step, bad.tensor, bad.index, report.skipped) == (3, "param 2", (199, 98), [])


def test_a_wrong_class_fails_with_its_cause():
    report = audited(EarlyEps(parameters(6), betas=(0.5, 0.9)), rule="adam")
    assert report.failure.causes == ["ε is added before the bias correction"]


def test_every_and_sample_are_kept_to_and_stated():
    report = audited(optim.SGD(parameters((30, 30), 3), lr=0.1), 5, every=2, sample=10)
    assert (report.steps, report.audited_steps, report.results[0].elements) == (5, 3, 3 * 13)
    assert "3 of 5 steps, one in 2, a sample of 10 elements of each tensor" in str(report)


def test_a_sample_moves_on_and_names_the_true_index():
    draws = [Sampler(10, 0).positions("w", 1000, step) for step in (1, 2)]
    assert [len(set(x)) for x in draws] == [10, 10] and len({*draws[0], *draws[1]}) == 15
    (p,) = parameters((10, 100))
    index = divmod(int(Sampler(10, 0).positions("param 0", 1000, 1)[6]), 100)
    optimizer = meddling([p], lambda step: move(p, index, 10**5))
    assert audited(optimizer, 1, rule="adamw", names=NAMED, sample=10).failure.index == index


def test_snapshots_use_their_memory_again():
    snapshots, tensor = Snapshots(), torch.ones(1000, 1000, dtype=torch.bfloat16).T
    first = snapshots.copy("w", tensor, None)
    tracemalloc.start()
    second = snapshots.copy("w", tensor.mul_(2), None)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert second is first and second[-1] == 2 and peak < 10**5


def test_closing_detaches_and_a_copy_is_not_audited():
    optimizer = optim.SGD(parameters(2), lr=0.1)
    fill_gradients(optimizer, 0)
    with truestep.audit(optimizer) as audit:
        copy.deepcopy(optimizer).step()
    optimizer.step()
    assert not optimizer._optimizer_step_pre_hooks and not optimizer._optimizer_step_post_hooks
    assert (audit.report.steps, audit.report.verdict) == (0, "skip")


def test_a_step_that_raises_does_not_confuse_the_next():
    optimizer = meddling(parameters(2), lambda step: 1 / (step - 1))
    fill_gradients(optimizer, 0)
    with truestep.audit(optimizer, rule="adamw", names=NAMED) as audit:
        with pytest.raises(ZeroDivisionError):
            optimizer.step()
        optimizer.step()
    assert (audit.report.steps, audit.report.verdict) == (1, "pass")


def test_a_compiled_step_is_audited():
    optimizer = optim.AdamW(parameters(3), lr=0.1)
    step = torch.compile(lambda: optimizer.step(), backend="eager")
    with truestep.audit(optimizer, cases=None) as audit, warnings.catch_warnings(action="ignore"):
        for seed in range(2):
            fill_gradients(optimizer, seed)
            step()
    assert (audit.report.audited_steps, audit.report.verdict) == (2, "pass"), str(audit.report)


def test_tensors_on_a_gpu(gpu):
    if not torch.cuda.is_available():
        pytest.skip("this torch has no CUDA")
    for options, sample in (({"fused": True}, None), ({"capturable": True}, 50)):
        params = parameters((300, 70), device="cuda") + parameters(
            99, dtype=torch.bfloat16, device="cuda"
        )
        audited(optim.AdamW(params, lr=0.1, **options), 3, sample=sample).assert_passed()
    optimizer = meddling(params[:1], lambda step: move(params[0], (5, 6), 10**5))
    report = audited(optimizer, rule="adamw", names=NAMED)
    assert (report.failure.index, reasons(report)) == ((5, 6), {})
