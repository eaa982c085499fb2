"""optax itself, and users' factories."""

import functools

import jax
import jax.numpy as jnp
import optax
import pytest
from reproductions import printed_by

import truestep
from truestep.adapters.libraries import is_optax_factory
from truestep.adapters.loading import origin_of


def check(target, rule, dtype="float32", **arguments):
    (row,) = truestep.check(target, rule=rule, dtype=dtype, budget=0, **arguments).results
    return row


def test_optax_follows_its_own_dialect():
    row = check("optax", "adam", options={"amsgrad": True})
    assert (row.verdict, row.dialect, row.variant) == ("pass", "optax", "amsgrad")
    assert row.options["varied"] == ["lr", "betas", "eps"]
    assert any("none was tried" in each for each in row.notes)


@pytest.mark.full
def test_a_chain_is_mapped_in_float64_and_leaves_x64_off():
    def make(learning_rate, momentum=0.9, weight_decay=0.0):
        # The place of the trace in the chain depends on the options.
        decay = [optax.add_decayed_weights(weight_decay)] if weight_decay else []
        rate = optax.inject_hyperparams(optax.scale)(-learning_rate)
        return optax.chain(*decay, optax.trace(momentum), rate)

    row = check(make, "sgd", "float64")
    assert row.verdict == "pass"
    assert row.state_mapping == {"momentum_buffer": "state['trace']", "step": "state['count']"}
    assert not jax.config.jax_enable_x64


def test_a_late_fault_in_a_second_count_is_found_and_its_script_shows_it():
    def make(learning_rate):
        def rate(count):
            return jnp.where(count < 1000, learning_rate, 2 * learning_rate)

        return optax.chain(optax.scale_by_schedule(lambda count: 1.0), optax.sgd(rate))

    found = check(make, "sgd").counterexample
    assert found.conditions == ["a state set to step 1000"]
    assert "step 1 after the state was set" in str(found)
    assert printed_by(found.reproduction, make=make) == [found.got]


@pytest.mark.full
def test_state_with_another_meaning_is_hidden_and_a_change_of_rate_shows_the_fault():
    def make(learning_rate, momentum=0.9):
        return optax.chain(optax.scale(-learning_rate), optax.trace(momentum))

    row = check(make, "sgd", options={"momentum": 0.5}, without="late-states")
    assert (row.verdict, row.state_mapping) == ("fail", None)
    assert any("on parameters alone" in each for each in row.notes)
    found = row.counterexample
    assert found.conditions == ["a change of rate"]
    assert printed_by(found.reproduction, make=make) == [found.got]


def test_a_factory_that_cannot_be_traced_runs_without_jit():
    def make(learning_rate):
        def scaled(grad):
            return -learning_rate * grad * (2 if float(grad.sum()) else 1)

        return optax.stateless(lambda grads, params: jax.tree.map(scaled, grads))

    found = check(make, "sgd").counterexample
    assert "jit" not in found.reproduction
    assert printed_by(found.reproduction, make=make) == [found.got]


def test_factories_are_told_from_step_functions():
    calls = []

    def step(param, grad, state, lr=0.1):
        calls.append(optax.sgd(lr))
        return param - lr * grad, state

    def short_step(param, grad, state=None):
        return param - grad, state

    def picky(lr, b1, b2):
        assert lr < 0.1
        return optax.adam(lr, b1, b2)

    factories = [optax.adam, functools.partial(optax.adamw, b1=0.5), lambda: optax.sgd(1.0), picky]
    assert all(is_optax_factory(origin_of(each)) for each in factories)
    assert not any(is_optax_factory(origin_of(each)) for each in (step, short_step, dict))
    assert not calls


@pytest.mark.parametrize(
    ("rule", "options", "message"),
    [
        ("adam", {"weight_decay": 0.1}, "unknown option of optax.adam 'weight_decay'"),
        ("adamw", {"amsgrad": True}, "unknown option of optax.adamw 'amsgrad'"),
        ("adam", {"b1": 0.5}, "betas"),
        ("adam", {"amsgrad": 2}, "true or false"),
    ],
)
def test_a_wrong_setting_is_an_error_and_no_failure(rule, options, message):
    with pytest.raises(truestep.UsageError, match=message):
        check("optax", rule, options=options)
