"""torch optimizers that compile, draw random numbers, or keep their rate or state unusually."""

import pytest
import torch
from reproductions import printed_by

import truestep
from truestep.spec.equations import define_rule


class Momentum(torch.optim.Optimizer):
    def __init__(self, params, lr=0.1, momentum=0.5):
        super().__init__(params, {"lr": lr, "momentum": momentum})

    def load(self, state):
        return state["m"]

    def keep(self, state, m):
        state["m"] = m

    def move(self, p, change):
        p.copy_(p - change)

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            for p in (each for each in group["params"] if each.grad is not None):
                state = self.state[p]
                m = p.grad + (group["momentum"] * self.load(state) if state else 0)
                self.keep(state, m)
                self.move(p, group["lr"] * m.float())


def never(graph, inputs):
    raise AssertionError("it was compiled")


class Compiled(Momentum):
    def add_param_group(self, group):
        super().add_param_group(group)
        group["lr"] = torch.tensor(group["lr"])

    def move(self, p, change):
        assert torch.is_tensor(self.param_groups[0]["lr"])
        torch.compile(lambda: p.sub_(change), backend=never)()


class CompiledWithStaleRate(Compiled):
    def step(self):
        for group in self.param_groups:
            group["lr"].copy_(group.setdefault("first", group["lr"].clone()))
        super().step()


class Stochastic(Momentum):
    def move(self, p, change):
        bits = (p.float() - change).view(torch.int32) + torch.randint(2**16, p.shape).int()
        p.copy_((bits & -(2**16)).view(torch.float32))


class RandomlyTooFar(Stochastic):
    def move(self, p, change):
        super().move(p, change * (torch.rand(()) + 1.25))


class DecayBesideKahan(torch.optim.Optimizer):
    def __init__(self, params, lr=0.1, weight_decay=0.0):
        super().__init__(params, {"lr": lr, "weight_decay": weight_decay})

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            for p in (each for each in group["params"] if each.grad is not None):
                owed = self.state[p].get("owed", 0) - group["lr"] * p.grad
                # A large decay is compensated, so that only the small steps can show the fault.
                if (share := group["lr"] * group["weight_decay"]) < 2**-9:
                    p.mul_(1 - share)
                else:
                    owed = owed - share * p
                old = p.clone()
                self.state[p]["owed"] = owed - (p.add_(owed) - old)


class Codes(torch.Tensor):
    def __tensor_flatten__(self):
        return ["codes"], None


class QuantisedWhenLarge(Momentum):
    def keep(self, state, m):
        state["m"] = m if m.numel() < 4096 else m.to(torch.int8)


class QuantisedInASubclass(Momentum):
    def load(self, state):
        return state["m"].codes.float()

    def keep(self, state, m):
        state["m"] = torch.empty_like(m).as_subclass(Codes)
        state["m"].codes = m.to(torch.float8_e4m3fn)


class KeepsSigns(Momentum):
    def keep(self, state, m):
        state["m"], state["signs"] = m, torch.ones_like(m, dtype=torch.int8)


def row_of(target, dtype="float32", **arguments):
    return truestep.check(target, rule="sgd", dtype=dtype, budget=0, **arguments).results[0]


def test_a_compiled_step_runs_eagerly_and_a_tensor_rate_is_filled():
    row = row_of(Compiled)
    assert row.verdict == "pass" and any("torch.compile" in each for each in row.notes)
    found = row_of(CompiledWithStaleRate).counterexample
    assert "a change of rate" in found.conditions
    with torch.random.fork_rng():
        assert printed_by(found.reproduction) == [found.got]


def test_a_step_that_draws_is_seeded_so_that_its_state_is_found():
    before = torch.get_rng_state()
    row = row_of(Stochastic, "bfloat16", profile="rounding=stochastic")
    assert row.verdict == "pass" and row.state_mapping == {"momentum_buffer": "state['m']"}
    found = row_of(RandomlyTooFar, "bfloat16").counterexample
    with torch.random.fork_rng():
        assert printed_by(found.reproduction) == [found.got]
    assert torch.equal(before, torch.get_rng_state())


@pytest.mark.parametrize("target", [QuantisedWhenLarge, QuantisedInASubclass])
def test_quantised_state_is_a_skip(target):
    row = row_of(target)
    assert row.verdict == "skip" and "its state is quantised" in row.reason


@define_rule()
def decay_as_a_factor(p, g, state, *, lr=0.1, weight_decay=0.0):
    return p * (1 - lr * weight_decay) - lr * g, {}


@pytest.mark.parametrize("rule", ["sgd@decay=decoupled", decay_as_a_factor], ids=["ours", "own"])
def test_a_decay_that_misses_the_compensation_fails(rule):
    arguments = {"rule": rule, "dtype": "bfloat16", "profile": "rounding=kahan"}
    (row,) = truestep.check(DecayBesideKahan, budget=0, **arguments).results
    assert row.counterexample.options[0]["weight_decay"] == 1 and row.counterexample.step > 2


def test_bytes_beside_the_rules_own_state_are_no_reason_to_skip():
    assert row_of(KeepsSigns).verdict == "pass"
