"""optax transformations under an audit."""

import sys
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import truestep
from truestep.core import subnormals


def train(transformation, jit=jax.jit, steps=2):
    def step(params, state):
        grads = jax.grad(lambda p: sum(jnp.sin(x).sum() for x in jax.tree.leaves(p)))(params)
        updates, state = transformation.update(grads, state, params)
        return optax.apply_updates(params, updates), state

    params = {"layer": {"w": jnp.linspace(-1, 2, 12).reshape(3, 4)}, "count": jnp.float32(0.5)}
    state, step = transformation.init(params), jit(step)
    for _ in range(steps):
        params, state = step(params, state)
    return [np.asarray(each).tobytes() for each in jax.tree.leaves((params, state))]


SCHEDULE = optax.cosine_decay_schedule(0.1, 5)
MASK = {"layer": True, "count": False}


@pytest.mark.parametrize(
    ("factory", "arguments"),
    [
        (optax.adamw, {"learning_rate": SCHEDULE, "weight_decay": 0.5, "mask": MASK}),
        (optax.amsgrad, {"learning_rate": 0.1, "b2": 0.5}),
        (optax.sgd, {"learning_rate": SCHEDULE, "momentum": 0.9, "nesterov": True}),
        (optax.adagrad, {"learning_rate": 0.1}),
        (optax.rmsprop, {"learning_rate": 0.1, "centered": True, "momentum": 0.5}),
    ],
)
def test_they_pass_under_jit_and_the_run_is_bit_identical(factory, arguments):
    audit = truestep.audit_optax(factory, cases=None, **arguments)
    assert train(audit) == train(factory(**arguments))
    audit.report.assert_passed()
    assert audit.report.audited_steps == 2


@pytest.mark.parametrize("platform", ["darwin", "win32"])
def test_xlas_flushing_of_subnormals_is_put_aside_outside_linux_too(platform, monkeypatch):
    audit = truestep.audit_optax(optax.sgd, learning_rate=0.1, cases=None)
    elsewhere = SimpleNamespace(platform=platform, float_info=sys.float_info)
    monkeypatch.setattr(subnormals, "sys", elsewhere)
    train(audit)
    audit.report.assert_passed()


def test_injected_options_in_a_chain_without_jit():
    injected = optax.inject_hyperparams(optax.adam)(SCHEDULE, b1=0.5)
    audit = truestep.audit_optax(injected, rule="adam", every=2, cases=None)
    train(optax.chain(optax.clip_by_global_norm(0.1), audit), lambda f: f, 3)
    assert (audit.report.verdict, audit.report.audited_steps) == ("pass", 2), str(audit.report)


def test_a_wrong_transformation_fails_and_replays(tmp_path):
    wrong = optax.chain(optax.adam(0.1), optax.add_decayed_weights(-0.5))
    audit = truestep.audit_optax(
        wrong, rule="adamw", learning_rate=0.1, weight_decay=0.5, cases=tmp_path
    )
    train(audit)
    bad = audit.report.failure
    assert (bad.step, bad.tensor) == (1, "['count']")
    assert "the decay is not scaled by the rate" in bad.causes
    assert truestep.check(bad.case).verdict == "fail"


@pytest.mark.parametrize(
    ("arguments", "reason"),
    [({"nesterov": True}, "option nesterov is active"), ({"mu_dtype": "bfloat16"}, "quantised")],
)
def test_what_no_rule_models_is_skipped(arguments, reason):
    audit = truestep.audit_optax(optax.adam, learning_rate=0.1, **arguments)
    train(audit, steps=1)
    assert audit.report.verdict == "skip" and reason in audit.report.skipped[0].reason


def test_an_update_with_no_parameters_on_a_bare_array():
    audit = truestep.audit_optax(optax.adam, learning_rate=0.1)
    audit.update(jnp.ones(3), audit.init(jnp.ones(3)))
    assert audit.report.verdict == "pass" and "no parameters" in audit.report.notes[0]


def test_bad_calls():
    with pytest.raises(truestep.UsageError, match="hides its options"):
        truestep.audit_optax(optax.adam(0.1))
    with pytest.raises(truestep.UsageError, match="learning_rate"):
        truestep.audit_optax(optax.adam)
    with pytest.raises(truestep.UsageError, match="use audit_optax"):
        truestep.audit(optax.adam(0.1))
