"""Our own optimizers under an audit."""

import copy

import ml_dtypes
import numpy as np
import pytest

import truestep
from truestep.impl import optim

BF16 = ml_dtypes.bfloat16
SHAPES = [(2, 3), (4,)]


def draw(seed, dtype=np.float32, shapes=SHAPES):
    generator = np.random.default_rng(seed)
    return [generator.normal(size=each).astype(dtype) for each in shapes]


@pytest.mark.parametrize(
    ("kind", "dtype", "options"),
    [
        (optim.AdamW, np.float32, {}),
        (optim.AdamW, BF16, {"rounding": "kahan", "lr": 0.01}),
        (optim.AdamW, BF16, {"rounding": "stochastic", "state_dtype": "float32", "lr": 0.002}),
        (optim.ScheduleFreeSGD, np.float32, {}),
        (optim.CortexScheduleFreeSGD, np.float32, {}),
    ],
)
def test_they_pass_and_are_not_changed(kind, dtype, options):
    # Only many stores, of updates that do not dwarf an ulp, show stochastic rounding to be fair.
    shapes = [(20, 30), (400,)] if options.get("rounding") == "stochastic" else SHAPES
    runs = [draw(0, dtype, shapes), draw(0, dtype, shapes)]
    optimizers = [kind(each, **{"lr": 0.25, **options}) for each in runs]
    with truestep.audit(optimizers[0], cases=None) as audit:
        for optimizer in optimizers:
            for step in (1, 2, 3):
                getattr(optimizer, "train", lambda: None)()
                a, b = draw(step, dtype, shapes)
                optimizer.step(iter([a, None]) if step == 2 else lambda a=a, b=b: (0, [a, b]))
    audit.report.assert_passed()
    assert audit.report.audited_steps == 3 and "_step_with" not in vars(optimizers[0])
    assert [x.tobytes() for x in runs[0]] == [x.tobytes() for x in runs[1]]


@pytest.mark.parametrize("sample", [None, 3])
def test_on_a_device_with_a_loss_scaler(device, sample):
    optimizer = optim.SGD([device.put(x) for x in draw(0, BF16)], lr=0.5)
    scaler = optim.LossScaler(3.0)
    with truestep.audit(optimizer, sample=sample, cases=None) as audit:
        for factor in (np.inf, 1):
            scaler.step(optimizer, [device.put((x * factor).astype(BF16)) for x in draw(1)])
    assert (audit.report.verdict, audit.report.steps) == ("pass", 1)


def test_another_rule_fails_under_the_models_names():
    w, b = draw(0)
    optimizer = optim.AdamW([w], lr=0.1, weight_decay=0.5)
    audit = truestep.audit(optimizer, rule="adam", model={"w": w, "b": b}, cases=None)
    optimizer.step(draw(1)[:1])
    assert audit.report.failure.tensor == "w"
    assert "the decay is decoupled from the gradient" in audit.report.failure.causes
    assert [each.tensor for each in audit.report.skipped] == ["b"]


def test_a_refused_step_and_a_copy_are_not_audited():
    params = draw(0)
    optimizer = optim.SGD(params, lr=0.5)
    audit = truestep.audit(optimizer)
    with pytest.raises(truestep.UsageError, match="1 gradient"):
        optimizer.step(draw(1)[:1])
    copy.deepcopy(optimizer).step(draw(1))
    assert np.array_equal(params[0], draw(0)[0])
    assert (audit.report.steps, audit.report.errors) == (0, [])


def test_an_emulated_format_is_skipped():
    optimizer = optim.SGD([np.ones(2)], lr=0.5, format="e5m4")
    with truestep.audit(optimizer) as audit:
        optimizer.step([np.ones(2)])
    assert audit.report.verdict == "skip" and "emulated" in audit.report.skipped[0].reason


def test_a_name_that_two_tensors_have_hides_neither():
    optimizer = optim.SGD(params := draw(0), lr=0.5)
    with truestep.audit(optimizer, model={"param 1": params[0]}) as audit:
        optimizer.step(draw(1))
    assert audit.report.verdict == "skip" and "two tensors" in audit.report.skipped[0].reason
