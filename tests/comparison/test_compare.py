"""`truestep.compare` on graphs and models, with figures that are worked out by hand."""

import math
import re
from dataclasses import astuple
from fractions import Fraction

import numpy as np
import pytest

import truestep
from truestep import UsageError, WorkLimitError, nn, ops
from truestep.training import MLP, train
from truestep.training.optimizer_config import KINDS


def bits(*figures):
    """Their values. None may be capped at the reference's own precision."""
    assert not any(each.is_capped for each in figures)
    return [each.value for each in figures]


def sgd(lr, **more):
    return {
        "optimizer": {"kind": "sgd", "learning_rate": lr, "weight_decay": 0},
        "lr_schedule": {"kind": "constant"},
        "regularization": {"gradient_clip": None},
        **more,
    }


def slope(init, shape=()):
    """The loss is the sum of w·x, so x is the gradient."""
    weight = nn.Parameter(shape, init, name="w")
    return truestep.trace(lambda x: (weight * x).sum(), ())


def blobs(count=40):
    rng = np.random.default_rng(0)
    labels = np.arange(count) % 2
    return rng.standard_normal((count, 3)) + labels[:, None], labels


def test_a_third_has_two_bits_more_than_a_format_has_fraction_bits():
    formats = {"bfloat16": 9, "float32": 25, "float64": 54, "binary128": 114, "e15m200": 202}
    report = truestep.compare(slope(0), ["1/3"], None, sgd(1), formats=list(formats), steps=1)
    assert (report.reference.name, report.reference.witness) == ("exact", None)
    for result, count in zip(report.recipes, formats.values(), strict=True):
        assert result.error.gradient == result.layers["w"].update
        assert bits(result.error.gradient, result.drift) == pytest.approx([count] * 2)


def test_bfloat16_loses_the_updates_that_kahan_and_a_master_copy_keep():
    # 64 steps of 2^-10 take 3/2 to 23/16. The spacing is 2^-7.
    formats = "bf16,bf16+kahan,bf16+mixed,fp16"
    report = truestep.compare(slope(1.5), [1], None, sgd(2**-10), formats=formats, steps=64)
    pure, kahan, mixed, half = report.recipes
    assert (pure.error.lost.small, pure.error.lost.recovered, pure.error.lost.lost) == (1, 0, 1)
    assert bits(pure.error.gradient, pure.error.update) == [math.inf, 0]
    assert pure.drift.value == pytest.approx(math.log2(23))
    assert pure.losses == (1.5,) * 64
    assert report.reference.losses == tuple(1.5 - step / 1024 for step in range(64))
    assert report.reference.metrics == {"train_loss": 23 / 16}
    assert (kahan.error.lost.small, kahan.error.lost.recovered, kahan.error.lost.lost) == (1, 1, 0)
    assert mixed.error.lost.small == half.error.lost.small == 0
    assert bits(kahan.drift, mixed.drift, half.drift, kahan.error.update) == [math.inf] * 4
    assert report.recommendation.recipe == "float16"
    report = truestep.compare(slope(1.5), [1], None, sgd(2**-10), formats=formats[:15], steps=64)
    assert report.recommendation.recipe == "bfloat16+kahan"
    assert "100% of its updates are lost" in report.recommendation.rejected["bfloat16"]


def test_kahan_s_remainder_counts_in_float64_too():
    report = truestep.compare(slope(1.5), [1], None, sgd(2**-60), formats="f64,f64+kahan", steps=3)
    assert [each.error.lost.lost for each in report.recipes] == [1, 0]


def test_stochastic_rounding_loses_nothing_on_average():
    report = truestep.compare(
        slope(1.5, 2000), [1], None, sgd(2**-10), formats="bf16+stochastic", steps=10
    )
    error = report.recipes[0].error
    # Each of 20,000 updates arrives 8 times too large with probability 1/8: a variance of 7.
    assert error.lost.small == 1
    assert error.lost.noise == pytest.approx(2 * math.sqrt(7 / 20_000), rel=0.1)
    assert error.lost.lost <= 1.5 * error.lost.noise


def test_a_step_is_judged_from_the_run_s_own_state():
    # The start is rounded by 2^-9, and the drift keeps that. Halving it is then exact.
    weight = nn.Parameter((), "1/3", name="w")
    graph = truestep.trace(lambda x: x * weight * weight, ())
    (result,) = truestep.compare(graph, [0.5], None, sgd(0.5), formats="bf16", steps=5).recipes
    assert [point.drift.value for point in result.points] == pytest.approx([9] * 5)
    assert bits(result.error.gradient, result.error.update) == [math.inf] * 2


def test_the_idle_first_step_of_a_warm_up_is_not_measured():
    config = sgd(1, lr_schedule={"kind": "linear_warmup", "warmup_steps": 4})
    (result,) = truestep.compare(slope(0), ["1/3"], None, config, formats="bf16", steps=2).recipes
    assert [(x.step, x.error.update.value) for x in result.points] == [(2, pytest.approx(9))]


def test_the_rounding_of_the_loss_is_not_held_against_a_recipe():
    # fp8 reads 5/4 for 1 + 3/16, but the gradient and so the master copy are exact.
    graph, config = slope("19/16"), sgd(2**-12)
    (result,) = truestep.compare(graph, [1], None, config, formats="fp8+mixed", steps=4).recipes
    assert (result.losses[0], result.loss_gap.value) == (19 / 16, 0)
    assert result.metrics == {"train_loss": 9 / 8}  # just below the tie by now


def test_memory_counts_each_format_s_own_width():
    x, y = blobs()
    config = {"batch_size": 4, "regularization": {"dropout": 0}}
    formats = "fp6,bf16+kahan+state=fp32,fp16+mixed"
    report = truestep.compare(MLP(3, 2, [5]), x, y, config, formats=formats, steps=1)
    weights, activations = 3 * 5 + 5 + 5 * 2 + 2, 4 * (3 + 5 + 5 + 2) + 1
    assert [astuple(each.memory) for each in report.recipes] == [
        (24, 24, 48, math.ceil(activations * 6 / 8)),
        (2 * weights, 2 * weights, 3 * 4 * weights, 2 * activations),
        (6 * weights, 2 * weights, 2 * 4 * weights, 2 * activations),
    ]


def test_every_recipe_has_the_trainer_s_data_order_and_draws():
    x, y = blobs(400)
    config = {
        "epochs": 2,
        "batch_size": 60,
        "accumulation_steps": 2,
        "regularization": {"dropout": 0.3, "mixup_alpha": 0.4},
        "lr_schedule": {"kind": "exponential_decay", "gamma": 0.5},
        "early_stopping": None,
    }
    model = MLP(3, 2, [24])  # too large for an exact reference
    report = truestep.compare(model, x, y, config, formats="f32,f64,binary128", steps=6)
    single, double, quad = report.recipes
    trained = train(model, x, y, config, dtype="float64").metrics
    assert double.metrics["val_loss"] == pytest.approx(trained["val_loss"], rel=1e-12)
    reference = report.reference
    assert (reference.name, reference.witness) == ("binary128", "float64")
    assert 20 < single.drift.value < 26 < 48 < double.drift.value == reference.drift_bits < 55
    assert (quad.drift.value, quad.drift.is_capped) == (reference.drift_bits, True)
    assert reference.step_witness == "exact"
    assert 105 < quad.error.gradient.value == reference.gradient_bits < 115
    assert list(single.layers) == ["0", "2"]


@pytest.mark.parametrize("kind", [each for each in KINDS if each != "lbfgs"])
def test_every_first_order_optimizer_agrees_with_its_reference(kind):
    x, y = blobs(10)
    config = {
        "optimizer": {"kind": kind, "learning_rate": 100 if kind == "adadelta" else 0.1},
        "lr_schedule": {"kind": "constant"},
    }
    report = truestep.compare(MLP(3, 2, []), x, y, config, formats="float64,fp32+kahan", steps=3)
    double, single = report.recipes
    assert min(double.error.update.value, double.drift.value) > 44
    assert 16 < single.error.update.value < 30
    assert double.events == single.events == ()


def test_an_exact_run_that_cannot_keep_its_bits_gives_way_to_a_wide_one():
    weight = nn.Parameter((), 1, name="w")
    graph = truestep.trace(lambda x: ops.tanh(weight * x), ())
    assert truestep.compare(graph, [1], formats="float64", steps=2).reference.name == "exact"
    report = truestep.compare(graph, [1], formats="e15m200", steps=2)  # enclosures have 192 bits
    assert (report.reference.name, report.reference.witness) == ("e15m264", "e15m200")
    assert report.recipes[0].drift.value == pytest.approx(202, abs=3)


def test_statistics_frozen_weights_and_a_given_state():
    x, y = blobs(16)
    model = nn.Sequential(nn.Linear(3, 4, bias=False), nn.BatchNorm(4), nn.Linear(4, 2))
    graph = truestep.trace(lambda x, y: (ops.cross_entropy(model(x), y), x), x[:8], y[:8])
    state = graph.init("float32", seed=3).freeze("0")
    kept = state.copy()
    batches = iter([(x[:8], y[:8]), (x[8:], y[8:])])
    report = truestep.compare(graph, batches, state=state, formats="f64,f16+mixed", steps=3)
    double, _ = report.recipes
    assert state == kept
    assert list(double.layers) == ["1", "2"]
    assert double.losses[0] == pytest.approx(
        graph.forward(state, x[:8], y[:8], training=True).output[0]
    )
    assert double.metrics == pytest.approx(report.reference.metrics, rel=1e-12)


@pytest.mark.parametrize("subject", [(slope(1.5, 50), [1], None), (MLP(3, 2, [2]), *blobs())])
def test_a_seed_that_was_drawn_is_stated(subject):
    config, options = sgd(0.001, seed=None), {"formats": "bf16+stochastic", "steps": 2}
    report = truestep.compare(*subject, config, **options)
    seed = int(re.fullmatch(r"The config has no seed, so (\d+) was drawn.", report.notes[0])[1])
    again = truestep.compare(*subject, config, seed=seed, **options)
    assert (again.recipes, again.notes) == (report.recipes, ())


@pytest.mark.parametrize("preset", ["default", "quick", "thorough"])
def test_the_formats_take_the_place_of_a_presets_mixed_precision(preset):
    report = truestep.compare(MLP(3, 2, [2]), *blobs(10), preset, formats="bf16", steps=1)
    assert [each.name for each in report.recipes] == ["bfloat16"]
    assert re.search(r"on (\d+) rows, in batches of \1,", report.subject)


def test_numpys_numbers_will_do_for_the_steps_and_the_tolerance():
    asked = {"steps": np.int64(2), "tolerance": np.float32(0.5)}
    report = truestep.compare(slope(1), [1], formats="bf16", **asked)
    assert "2 steps" in str(report) and report.as_dict()["recommendation"]["tolerance"] == 0.5


def test_a_setting_with_no_effect_is_noted():
    config = {"optimizer": {"momentum": 0.5}}
    (note,) = truestep.compare(MLP(3, 2, []), *blobs(10), config, formats="bf16", steps=1).notes
    assert note == "The setting optimizer.momentum has no effect, since adamw does not read it."


def test_a_seed_decides_the_whole_report():
    x, y = blobs()

    def losses(seed):
        options = {"formats": "bf16+stochastic", "steps": 3, "seed": seed}
        return truestep.compare(MLP(3, 2, [2]), x, y, **options).recipes

    assert losses(1) == losses(1) != losses(2)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"formats": "bf17"}, "unknown format 'bf17'"),
        ({"formats": []}, "from 1 to 64"),
        ({"steps": 0}, "steps must be"),
        ({"steps": 1.5}, "steps must be"),
        ({"tolerance": 0}, "tolerance must be"),
        ({"tolerance": math.nan}, "tolerance must be"),
        ({"config": {"optimizer": {"kind": "lbfgs"}}}, "lbfgs"),
        ({"optimizer": "adam"}, "optimizer does not apply"),
        ({"loss": ops.mse_loss}, "loss does not apply to a graph"),
        ({"inputs": []}, "no batch"),
        ({"inputs": np.ones(3)}, "list of batches"),
        ({"inputs": [(1, 2)]}, "batch 0 must be a tuple of the graph's 1"),
        ({"inputs": [1, [1, 2]]}, "input 0 of batch 1 has shape"),
        ({"state": {}}, "must be a State"),
        ({"state": slope(1).init("float32").freeze("w")}, "no trainable parameter"),
        ({"progress": True}, "must be a function"),
    ],
)
def test_a_wrong_call_is_refused(arguments, message):
    with pytest.raises(UsageError, match=message):
        truestep.compare(slope(Fraction(1, 3)), **{"inputs": [1], **arguments})


def test_a_nan_in_the_data_is_no_fault_of_a_format():
    report = truestep.compare(slope(0), ["1/3", math.nan], None, sgd(1), formats="bf16", steps=4)
    (result,) = report.recipes
    assert (result.diverged_at, result.events[0].op) == (2, "input")
    assert result.error.gradient.value == pytest.approx(9)
    assert report.recommendation.recipe is None


def test_a_torch_module_gets_the_same_report():
    torch = pytest.importorskip("torch")
    batch = torch.ones(2, 3), torch.zeros(2, 1)
    own = {"loss": torch.nn.functional.mse_loss, "optimizer": torch.optim.SGD}
    report = truestep.compare(torch.nn.Linear(3, 1), *batch, **own, formats="bf16", steps=2)
    assert (report.reference.name, [x.name for x in report.recipes]) == ("float64", ["bfloat16"])
    with pytest.raises(UsageError, match="config does not apply to a torch module"):
        truestep.compare(torch.nn.Linear(3, 1), [batch], config="quick", **own)


def test_a_slow_format_shortens_the_default_run(monkeypatch):
    monkeypatch.setattr("truestep.comparison.graphs.runs._DEFAULT_SPEC_TERMS", 10_000)
    report = truestep.compare(slope(1), [1], formats="e8m40")
    assert 1 < report.steps < 10
    assert f"only {report.steps} steps" in report.notes[0]


def test_a_large_model_in_narrow_formats_is_judged_by_float64(monkeypatch):
    monkeypatch.setattr("truestep.comparison.graphs.runs._SPEC_TERMS", 0)
    monkeypatch.setattr("truestep.comparison.graphs.runs._BINARY128_TERMS", 0)
    report = truestep.compare(slope(0), ["1/3"], None, sgd(1), formats="bf16", steps=1)
    reference = report.reference
    assert (reference.name, reference.witness) == ("float64", "float32")
    assert (reference.drift_bits, reference.gradient_bits) == pytest.approx((25, 54))


def test_a_large_table_is_scaled_in_float64_and_judged_on_some_of_its_rows():
    x, y = blobs(100_000)
    config = {"val_split": 0, "batch_size": 64}
    report = truestep.compare(MLP(3, 2, [2]), x, y, config, formats="float64", steps=2)
    assert "float64" in report.notes[0]
    assert (report.recipes[0].metrics["train_accuracy"] * 4096).is_integer()
    assert report.recipes[0].drift.value > 48


def test_too_much_work_on_the_spec_is_refused_at_once():
    with pytest.raises(WorkLimitError, match="fewer steps"):
        truestep.compare(slope(1, 10_000), [1], formats="e15m200", steps=100_000)
