"""A reproduction is the record of the lines that were run."""

import math

import numpy as np
import pytest
import torch
from reproductions import printed_by

import truestep
from truestep.adapters.inputs.layouts import place
from truestep.adapters.libraries import get_library
from truestep.adapters.transcript import Transcript


def row_of(target, rule="sgd", **arguments):
    return truestep.check(target, rule=rule, dtype="float32", budget=0, **arguments).results[0]


def test_it_has_the_arrays_as_they_were_before_the_target_wrote_to_them():
    def step(param, grad, state, lr):
        grad *= 2 * lr
        param -= grad
        return param, state

    found = row_of(step).counterexample
    assert printed_by(found.reproduction, step=step) == [found.got]


def test_state_that_keeps_the_old_parameter_keeps_it_in_the_reproduction_too():
    def step(param, grad, state, lr):
        drift = 0 if state.get("last") is None else param - state["last"]
        buffer = np.zeros_like(param)
        return param - lr * grad + drift, {"momentum_buffer": buffer, "last": param}

    found = row_of(step).counterexample
    assert found.step == 2
    assert printed_by(found.reproduction, step=step) == [found.got]


def test_a_long_run_that_draws_random_numbers_is_a_short_loop():
    class Tiring(torch.optim.Optimizer):
        def __init__(self, params, lr=0.1):
            super().__init__(params, {"lr": lr})

        def step(self):
            for group in self.param_groups:
                for param in (each for each in group["params"] if each.grad is not None):
                    calls = self.state[param].setdefault("calls", torch.zeros(2)).add_(1)
                    noise = torch.rand(()) * (calls[0] > 200)
                    param.detach().sub_(group["lr"] * param.grad + noise)

    found = row_of(Tiring, without="layouts").counterexample
    assert found.step > 200 and len(found.reproduction.splitlines()) < 60
    with torch.random.fork_rng():
        assert printed_by(found.reproduction, Tiring=Tiring) == [found.got]


def test_a_constructor_that_raises_is_the_last_line():
    class Broken(torch.optim.SGD):
        def __init__(self, params, lr=0.1):
            raise KeyError("no such group")

    script = row_of(Broken).counterexample.reproduction
    assert script.splitlines()[-1].startswith("optimizer = Broken(")
    with pytest.raises(KeyError, match="no such group"):
        printed_by(script, Broken=Broken)


def test_no_array_becomes_text_while_nothing_fails(monkeypatch):
    monkeypatch.delattr("truestep.adapters.numpy.array_source")
    assert row_of(lambda param, grad, state, lr: (param - lr * grad, state)).verdict == "pass"


@pytest.mark.parametrize("last", [2.0, 7.0], ids=["repeating", "not to its end"])
def test_a_large_array_is_kept_whole(last):
    values = np.resize(np.float32([0, 1, 2]), (1026, 1024))
    values[-1, -1] = last
    transcript, names = Transcript(get_library("numpy")), {}
    transcript.prepare("x = $x", x=place(values, "transposed"))
    transcript.names["x"][...] = 0
    (_, kept), *_ = transcript.lines
    assert np.array_equal(kept["x"].placed().array, values)
    if last == 2:
        exec("\n".join(transcript.source()), names)
        assert np.array_equal(names["x"], values) and names["x"].flags.f_contiguous


def test_a_schedule_is_bound_by_the_names_that_bind_an_optimizer():
    def rate(step, learning_rate, Gamma, epoch):
        return learning_rate * math.pow(Gamma, epoch)

    (row,) = truestep.check(rate, rule="exponential_decay", budget=0).results
    assert row.verdict == "pass" and {"lr", "gamma"} <= set(row.options["varied"])


def test_two_options_cannot_be_mapped_to_one_argument():
    with pytest.raises(truestep.UsageError, match="more than one option is mapped to rate"):
        row_of(lambda param, grad, state, rate: None, names={"lr": "rate", "momentum": "rate"})
