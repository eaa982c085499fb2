"""Two dtypes in one group, and optimizers that accumulate by themselves."""

import numpy as np
import optax
import pytest
import torch
from reproductions import printed_by

import truestep


def row(target, dtype="float32", **arguments):
    (result,) = truestep.check(target, rule="sgd", dtype=dtype, budget=0, **arguments).results
    return result


def sgd_class(update):
    class Sgd(torch.optim.Optimizer):
        def __init__(self, params, lr=1e-3):
            super().__init__(params, {"lr": lr})

        @torch.no_grad()
        def step(self):
            for group in self.param_groups:
                for p in (each for each in group["params"] if each.grad is not None):
                    update(p, group)

    return Sgd


def test_a_mix_that_is_turned_down_is_noted():
    def update(p, group):
        if p.dtype != group["params"][0].dtype:
            raise RuntimeError("one dtype to a group")
        p -= group["lr"] * p.grad

    result = row(sgd_class(update))
    assert result.verdict == "pass"
    assert "beside a tensor of float64, the target raised RuntimeError" in "".join(result.notes)


def test_a_fault_of_the_other_dtype_alone_does_not_fail_this_row():
    def update(p, group):
        p -= float(np.float32(group["lr"])) * p.grad

    result = row(sgd_class(update))
    assert result.verdict == "pass"
    assert "does not pass in float64 alone" in "".join(result.notes)


def test_a_tensor_that_is_left_out_for_its_dtype_fails_unless_mixes_are_left_out():
    def update(p, group):
        p -= group["lr"] * p.grad * (p.dtype == group["params"][0].dtype)

    found = row(Sgd := sgd_class(update), "bfloat16").counterexample
    assert found.conditions == ["mixed dtypes (bfloat16, float32, bfloat16)"]
    assert printed_by(found.reproduction, Sgd=Sgd) == [found.got]
    assert row(Sgd, "bfloat16", without="mixed-dtypes").verdict == "pass"


def accumulating(decays_always):
    def step(p, g, state, *, lr, weight_decay, calls=1):
        total = state.get("total", 0) + g
        if (state["step"] + 1) % calls:
            return p - decays_always * lr * weight_decay * p, {**state, "total": total}
        return p - lr * (total / calls + weight_decay * p), {**state, "total": 0}

    return step


@pytest.mark.parametrize("dtype", ["float64", "bfloat16"])
def test_a_function_may_accumulate_in_its_state(dtype):
    result = row(accumulating(False), dtype, names={"window": "calls"}, options={"calls": 3})
    assert result.verdict == "pass"
    assert "it steps once in 3 calls" in "".join(result.notes)


def test_a_decay_on_each_call_is_shrunk_and_reproduced():
    step = accumulating(True)
    (result,) = truestep.check(step, rule="sgd", dtype="fp32", names={"window": "calls"}).results
    found = result.counterexample
    assert (found.step, found.elements) == (1, 1)
    assert found.conditions == ["accumulation over 2 calls"]
    assert printed_by(found.reproduction, step=step) == [found.got] != [found.inputs["param"]]
    assert row(step, names={"window": "calls"}, without="accumulation").verdict == "pass"


def test_an_argument_that_only_sounds_like_a_window_is_left_alone():
    result = row(lambda p, g, state, lr, window=10: (p - lr * g, {}))
    assert result.verdict == "pass"
    assert "no accumulation was seen with window, so none was judged" in result.notes


def test_a_window_that_was_asked_for_must_be_kept():
    def step(p, g, state, lr, accumulation_steps=1):
        return p - lr * g, {}

    assert row(step, options={"accumulation_steps": 2}).verdict == "fail"


def test_a_decay_outside_the_window_of_a_factory_fails():
    def make(learning_rate, weight_decay):
        steps = optax.MultiSteps(optax.identity(), 2).gradient_transformation()
        decay = optax.add_decayed_weights(weight_decay)
        return optax.chain(steps, decay, optax.scale(-learning_rate))

    found = row(make, options={"lr": 1.0, "weight_decay": 0.5}).counterexample
    assert found.problem == "param[0] moved in call 1 of a window of 2"
    assert printed_by(found.reproduction, make=make) == [found.got]
