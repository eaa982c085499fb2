"""How a user's schedule, clipping, accumulation or loss scaler is bound."""

import math
import subprocess
import sys

import numpy as np
import pytest
import torch

import truestep


def by_steps(base, t, period, floor=0.0):
    return floor + (base - floor) * (1 + math.cos(math.pi * (t % period) / period)) / 2


def warm_by_steps(lr, t, warmup_steps, t_max):
    return lr * t / warmup_steps if t < warmup_steps else by_steps(lr, t, t_max)


def clip_tensors(grads, max_norm):
    norm = torch.cat([g.flatten() for g in grads]).double().norm().item()
    return [g * (max_norm / max(norm, max_norm)) for g in grads]


def clip_weights(weights, max_norm):
    grads = [w.grad for w in weights if w.grad is not None]
    for grad, new in zip(grads, clip_tensors(grads, max_norm) if grads else [], strict=True):
        grad.copy_(new)


def clip_weights_to_half(weights, max_norm):
    clip_weights(weights, max_norm / 2)


def clip_to_three(grads):
    norm = np.linalg.norm([np.linalg.norm(g.ravel().astype(float)) for g in grads])
    return [g * g.dtype.type(3 / max(norm, 3)) for g in grads]


def mean_into_the_first(batches, counts):
    for first, *others in zip(*batches, strict=True):
        first *= counts[0] / sum(counts)
        for other, count in zip(others, counts[1:], strict=True):
            first += other * (count / sum(counts))
    return batches[0]


class Halving:
    def __init__(self, step_size):
        if step_size == 1:
            raise ValueError("too short")
        self.step_size = step_size

    def rate(self, lr, step, epoch):
        return lr * 0.5 ** (epoch // self.step_size)


def row(target, rule, **arguments):
    (result,) = truestep.check(target, rule=rule, **arguments).results
    return result


def test_a_schedule_is_bound_by_its_own_names_and_has_one_format():
    names = {"lr": "base", "epoch": "t", "t_max": "period", "min_lr": "floor"}
    result = row(by_steps, "cosine_annealing", names=names, options={"period": 10})
    assert (result.verdict, result.dtype) == ("pass", "float64")
    assert result.options["not_varied"] == {"t_max": {"value": 10, "reason": "it was set"}}


@pytest.mark.parametrize(("min_lr", "verdict"), [(0, "pass"), (0.125, "fail")])
def test_one_argument_may_be_both_counters_and_an_option_may_be_built_in(min_lr, verdict):
    given = {"names": {"step": "t", "epoch": "t"}, "options": {"min_lr": min_lr}}
    assert row(warm_by_steps, "cosine_annealing_warmup", **given).verdict == verdict


def test_a_schedule_may_be_checked_in_a_narrow_format():
    def warmup(lr, step, warmup_steps):
        return np.float16(lr * min(step / warmup_steps, 1))

    report = truestep.check(warmup, rule="linear_warmup", dtype=["float16", "float32"])
    assert [each.verdict for each in report.results] == ["pass", "fail"]


def test_a_constructor_may_refuse_a_value():
    result = row(Halving, "step_decay", options={"gamma": 0.5, "lr": 2})
    assert result.verdict == "pass"
    assert "refused: the target raised ValueError: too short" in result.notes[0]
    assert result.options["varied"] == ["step_size"]


@pytest.mark.parametrize(
    ("target", "rule", "options"),
    [
        (clip_tensors, "clip_grad_norm", {}),
        (clip_weights, "clip_grad_norm", {}),
        (clip_to_three, "clip_grad_norm", {"max_norm": 3}),
        ("torch.nn.utils:clip_grad_norm_", "clip_grad_norm@torch", {"foreach": True}),
        ("torch.amp:GradScaler", "loss_scaling", {"growth_interval": 20}),
    ],
)
def test_the_way_to_call_a_target_is_found(target, rule, options):
    result = row(target, rule, dtype="float32", options=options, budget=0)
    assert (result.verdict, result.name) == ("pass", rule)


def test_a_wrong_function_of_parameters_is_still_given_parameters():
    found = row(clip_weights_to_half, "clip_grad_norm", dtype="float32").counterexample
    assert (found.got, float(found.true)) == (0.5, 1)


def test_an_overwritten_gradient_is_a_hazard():
    result = row(mean_into_the_first, "accumulation", dtype="float64", budget=0)
    assert (result.verdict, result.hazards) == ("pass", ["a micro-batch's gradient is overwritten"])


def test_a_format_that_torchs_scaler_refuses_is_skipped():
    result = row("torch", "loss_scaling", dtype="float16", options={"fused": False})
    assert result.verdict == "skip"
    assert "float16 gradients" in result.reason


@pytest.mark.parametrize(
    ("target", "rule", "arguments", "words"),
    [
        (by_steps, "cosine_annealing", {}, "needs the argument 'base'"),
        (by_steps, "cosine_annealing", {"names": {"lr": "rate"}}, "unknown argument of by_steps"),
        (by_steps, "cosine_annealing", {"names": {"lr": "t", "t_max": "t"}}, "more than one"),
        (lambda lr, gamma: lr, "exponential_decay", {}, "give names={'epoch': 'NAME'}"),
        (lambda lr, epoch: lr, "exponential_decay", {}, "options={'gamma': VALUE}"),
        (lambda lr, step: lr, "constant", {"options": {"step": 1}}, "cannot be set"),
        (Halving, "step_decay", {"options": {"gamma": 0}}, "gamma must be above 0"),
        (Halving, "accumulation", {}, "has no method add"),
        (clip_to_three, "loss_scaling", {}, "must be a class"),
        (clip_to_three, "accumulation", {}, r"cannot be called as \(batches, counts\)"),
        (lambda grads, max_norm: 1 / 0, "clip_grad_norm", {}, "ZeroDivisionError"),
        (lambda grads, max_norm: "done", "clip_grad_norm", {}, "no list of gradients"),
        (clip_tensors, "clip_grad_norm@keras", {}, "unknown dialect"),
        (clip_tensors, "clip_grad_norm", {"options": {"limit": 1}}, "unknown option"),
        ("numpy", "constant@torch", {}, "has no dialects"),
    ],
)
def test_a_mistake_in_binding_is_a_usage_error(target, rule, arguments, words):
    with pytest.raises(truestep.UsageError, match=words):
        truestep.check(target, rule=rule, **arguments)


def test_the_catalog_loads_neither_torch_nor_our_compiler():
    code = "import sys, truestep.suite.loop.catalog; "
    code += "sys.exit(bool({'torch', 'truestep.impl.cpu.compiler'} & set(sys.modules)))"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


@pytest.mark.parametrize(
    ("rule", "path"), [("clip_grad_norm", "fused"), ("loss_scaling", "foreach")]
)
def test_a_path_that_torch_lacks_is_a_skipped_row(rule, path):
    result = row("torch", rule, dtype="float32", options={path: True})
    assert (result.verdict, result.reason) == ("skip", f"torch's {rule} has no {path} path")
