"""Keras itself, on jax, and users' classes."""

import os
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pytest
from reproductions import printed_by

import truestep
from truestep.adapters.inputs.actions import Group, Start
from truestep.adapters.inputs.layouts import place
from truestep.adapters.libraries import get_library
from truestep.adapters.loading import import_keras
from truestep.spec.optim import get_rule

keras = import_keras()
on_jax = pytest.mark.skipif(keras.config.backend() != "jax", reason="another backend was chosen")


def check(target, rule="sgd", dtype="float32", **arguments):
    (row,) = truestep.check(target, rule=rule, dtype=dtype, budget=0, **arguments).results
    return row


def test_keras_follows_its_own_dialect():
    row = check("keras")
    assert (row.verdict, row.dialect) == ("pass", "keras")
    assert row.options["varied"] == ["lr", "momentum", "weight_decay", "nesterov"]
    assert any(f"Keras ran on {keras.config.backend()}" in each for each in row.notes)
    assert "keras" in truestep.check("keras", rule="lbfgs").environment["versions"]


@pytest.mark.full
def test_adam_takes_no_step_in_bfloat16():
    options = {"betas": (0.9, 0.999), "weight_decay": 0.0}
    found = check("keras", "adam", "bfloat16", options=options).counterexample
    assert printed_by(found.reproduction) == [found.got] == [found.inputs["param"]]


@on_jax
def test_options_are_rounded_to_float32_in_float64_and_the_settings_are_restored():
    def settings():
        return keras.config.floatx(), keras.config.x64_mode(), jax.config.jax_explicit_x64_dtypes

    before = settings()
    rule, one = get_rule("sgd@keras"), np.ones(1)
    (target,) = get_library("keras").own_targets(rule, {}, {}).values()
    run = target.start(Start([place(one)], [Group(rule.options.defaults, [0])]))
    run.step([place(one)])
    assert settings() == before
    step = ("sgd@keras", one, one, None, run.params()[0], None)
    assert truestep.check_step(*step).verdict == "fail"
    assert truestep.check_step(*step, profile="coefficient=float32").verdict == "pass"


def momentum_class(make_buffer, saves_momentum=True):
    class Heavy(keras.optimizers.Optimizer):
        def __init__(self, learning_rate=0.01, momentum=0.9, **rest):
            super().__init__(learning_rate, **rest)
            self.momentum = momentum

        def build(self, variables):
            super().build(variables)
            self.buffers = [make_buffer(self, each) for each in variables]

        def update_step(self, gradient, variable, learning_rate):
            buffer = self.buffers[self._get_variable_index(variable)]
            buffer.assign(buffer * self.momentum + gradient)
            variable.assign_sub(buffer * learning_rate)

        def get_config(self):
            return super().get_config() | ({"momentum": self.momentum} if saves_momentum else {})

    return Heavy


def named(optimizer, variable):
    return optimizer.add_variable_from_reference(variable, "push")


def test_a_right_class_is_mapped():
    row = check(momentum_class(named))
    assert row.verdict == "pass"
    assert row.state_mapping == {"momentum_buffer": "state['push']", "step": "state['iteration']"}


def test_state_that_is_named_after_no_parameter_is_hidden():
    anonymous = momentum_class(lambda optimizer, variable: optimizer.add_variable(variable.shape))
    row = check(anonymous, without="late-states")
    assert (row.verdict, row.state_mapping) == ("pass", None)


def test_an_option_that_is_lost_on_load_fails_and_its_script_shows_it():
    forgetful = momentum_class(named, saves_momentum=False)
    found = check(forgetful).counterexample
    assert found.conditions == ["a save and load"]
    assert printed_by(found.reproduction, Heavy=forgetful) == [found.got]


def test_a_late_fault_fails_and_its_script_shows_it():
    class Tired(keras.optimizers.SGD):
        def update_step(self, gradient, variable, learning_rate):
            super().update_step(gradient, variable, learning_rate * (self.iterations < 1000))

    found = check(Tired, "sgd@keras").counterexample
    assert found.conditions == ["a state set to step 1000"]
    assert printed_by(found.reproduction, Tired=Tired) == [found.got]


@pytest.mark.full
def test_the_finding_on_torch_holds():
    page = (Path(__file__).parents[2] / "docs" / "findings.md").read_text("utf-8")
    block = page.partition("test_the_finding_on_torch_holds -->\n```python")[2].partition("```")[0]
    assert "assert" in block
    subprocess.run([sys.executable, "-c", block], check=True)


def test_a_name_that_keras_does_not_take_is_an_error():
    with pytest.raises(truestep.UsageError, match="did you mean 'clipnorm'"):
        check("keras", options={"clip_norm": 1.0})


def test_a_backend_that_cannot_be_loaded_is_one_line():
    command = [sys.executable, "-m", "truestep", "check", "keras"]
    environment = os.environ | {"KERAS_BACKEND": "none_such"}
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert done.returncode == 2
    assert "none_such" in done.stderr
    assert len(done.stderr.splitlines()) == 1
