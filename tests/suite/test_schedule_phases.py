"""Phases of length zero, and transformers' cosine."""

import pytest
import torch
from transformers import optimization

import truestep
from truestep.training import LRSchedule

PLAIN = "cosine_annealing_warmup"


def rate_of(factory, lr, step, *lengths, **more):
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=lr)
    return lr * factory(optimizer, *lengths, **more).lr_lambdas[0](step)


def cosine(lr, t, warmup_steps, t_max):
    return rate_of(optimization.get_cosine_schedule_with_warmup, lr, t, warmup_steps, t_max)


def cosine_with_floor(lr, step, epoch, warmup_steps, min_lr, t_max):
    factory = optimization.get_cosine_with_min_lr_schedule_with_warmup
    return rate_of(factory, lr, step, warmup_steps, t_max, min_lr=min_lr)


def row(target, rule, **arguments):
    (result,) = truestep.check(target, rule=rule, **arguments).results
    return result


@pytest.mark.parametrize(
    ("target", "arguments"),
    [
        (cosine, {"names": {"step": "t", "epoch": "t"}, "options": {"min_lr": 0}}),
        (cosine_with_floor, {}),
    ],
)
def test_transformers_cosine_is_a_dialect_that_a_failure_names(target, arguments):
    result = row(target, f"{PLAIN}@transformers", **arguments)
    assert (result.name, result.verdict, result.notes) == (f"{PLAIN}@transformers", "pass", [])
    (cause,) = row(target, PLAIN, **arguments).counterexample.causes
    assert cause.endswith(f"as in {PLAIN}@transformers")


def test_the_plain_cosine_is_named_where_the_dialect_fails():
    (cause,) = row("numpy", f"{PLAIN}@transformers").counterexample.causes
    assert cause.endswith(f"as in {PLAIN}")


def test_an_unknown_dialect_is_refused():
    with pytest.raises(truestep.UsageError, match="@transformers"):
        truestep.check(cosine_with_floor, rule=f"{PLAIN}@transformer")


def test_no_warm_up_starts_at_the_full_rate():
    def ramp(lr, step, warmup_steps):
        return lr * min(step / max(warmup_steps, 1), 1)

    found = row(ramp, "linear_warmup").counterexample
    assert (found.options[0]["warmup_steps"], found.options[0]["step"]) == (0, 0)
    assert (float(found.true), found.got) == (1, 0)
    assert LRSchedule("linear_warmup", warmup_steps=0).get_lr(1, 0, 0) == 1


def test_an_exception_turns_an_empty_phase_down_unless_it_was_asked_for():
    def ramp(lr, step, warmup_steps):
        return lr * min(step / warmup_steps, 1)

    result = row(ramp, "linear_warmup")
    assert result.verdict == "pass"
    assert "with warmup_steps=0, the target raised ZeroDivisionError" in result.notes[0]
    assert row(ramp, "linear_warmup", options={"warmup_steps": 0}).verdict == "fail"
