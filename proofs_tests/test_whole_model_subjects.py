"""The whole models' faults are faults and their correct forms are correct, by plain torch."""

from functools import cache

import pytest

torch = pytest.importorskip("torch")
pytest.importorskip("transformers")

from whole_models.layer_faults import CORRECT_PATCHES, LAYER_FAULTS, nothing  # noqa: E402
from whole_models.loop_faults import CORRECT_LOOPS, LOOP_FAULTS  # noqa: E402
from whole_models.models import MODELS, in_mode  # noqa: E402

ROUNDING, FAULT = 2e-5, 2e-3


def each(subjects):
    return pytest.mark.parametrize("subject", subjects, ids=lambda subject: subject.name)


def gradients(model):
    parameters = model.named_parameters()
    return {name: torch.zeros_like(p) if p.grad is None else p.grad for name, p in parameters}


def step(key, prepare=nothing, plant=nothing, mode="float32"):
    model, batch = MODELS[key]()
    prepare(model)
    plant(model)
    model, batch, context = in_mode(model, batch, mode)
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        with context:
            loss = model(**batch).loss
        loss.backward()
    return loss.item(), gradients(model)


reference = cache(step)


def norm(grads):
    return float(torch.nn.utils.get_total_norm(grads.values()))


def distance(got, wanted):
    """The worst tensor's relative error, with a floor for gradients that are only rounding."""
    assert got.keys() == wanted.keys()
    floor = 0.01 * norm(wanted)
    errors = [(got[name] - g).norm() / (g.norm() + floor) for name, g in wanted.items()]
    return float(torch.stack(errors).max())


def patch_errors(patch):
    loss, grads = step(patch.model, patch.prepare, patch.plant)
    wanted_loss, wanted = reference(patch.model, patch.prepare)
    return abs(loss / wanted_loss - 1), distance(grads, wanted)


def loop_error(loop):
    model, batch = MODELS[loop.model]()
    loop.run(model, batch)
    _, wanted = reference(loop.model, nothing)
    factor = 1 if loop.max_norm is None else min(1, loop.max_norm / norm(wanted))
    return distance(gradients(model), {name: factor * g for name, g in wanted.items()})


def test_names_are_distinct():
    names = [each.name for each in LAYER_FAULTS + CORRECT_PATCHES + LOOP_FAULTS + CORRECT_LOOPS]
    assert len(set(names)) == len(names)


@pytest.mark.sampled(8)
@each(LAYER_FAULTS)
def test_a_layer_fault_shows_in_its_phase(subject):
    in_loss, in_gradients = patch_errors(subject)
    assert in_gradients > FAULT
    assert in_loss < 1e-6 if subject.phase == "backward" else in_loss > 1e-6


@pytest.mark.sampled(8)
@each(CORRECT_PATCHES)
def test_a_correct_patch_agrees(subject):
    in_loss, in_gradients = patch_errors(subject)
    assert in_loss < 1e-6
    assert in_gradients < ROUNDING


@pytest.mark.sampled(8)
@each(LAYER_FAULTS + CORRECT_PATCHES)
def test_a_patch_runs_in_low_precision(subject):
    for mode in ("bfloat16", "autocast"):
        _, grads = step(subject.model, subject.prepare, subject.plant, mode)
        assert all(g.isfinite().all() for g in grads.values())


@pytest.mark.sampled(8)
@each(LOOP_FAULTS)
def test_a_loop_fault_changes_the_gradient(subject):
    assert loop_error(subject) > FAULT


@pytest.mark.sampled(8)
@each(CORRECT_LOOPS)
def test_a_correct_loop_agrees(subject):
    assert loop_error(subject) < ROUNDING
