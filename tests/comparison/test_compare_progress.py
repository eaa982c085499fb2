"""A recipe must make the reference's progress, which the level of its loss may not show."""

import json

import numpy as np
import pytest
import torch
from torch import nn
from torch_support import compare, mlp, pairs, seeded_and_on_one_thread  # noqa: F401

import truestep

FORMATS = "bfloat16,bfloat16+mixed,float32"


def fine_tune(model, batches, **more):
    optimizer = torch.optim.AdamW(model.parameters(), lr=2e-5)
    return compare(model, batches, FORMATS, 8, optimizer=optimizer, **more)


def verdicts(report):
    return [each["verdict"] for each in report.as_dict()["recipes"]]


def test_pure_bfloat16_misses_a_fine_tune_though_its_loss_is_as_low():
    report = fine_tune(nn.Linear(32, 32), pairs(4, 32, 32))
    pure, mixed, _ = report.recipes
    assert pure.loss_gap.value + pure.loss_gap.noise < 0.01
    assert pure.error.lost.lost > 0.9 and 0 < pure.progress.value < 0.15
    assert mixed.progress.value == pytest.approx(1, abs=0.01)
    assert verdicts(report) == ["misses", "meets", "meets"]
    assert "of the reference's progress" in report.recommendation.rejected["bfloat16"]
    assert f" {pure.progress.value:.0%} " in str(report)
    assert f"<td>{pure.progress.value:.0%}</td>" in report.as_html()


def test_running_statistics_that_adapt_are_no_progress_of_the_weights():
    model = nn.Sequential(nn.Linear(16, 16), nn.BatchNorm1d(16), nn.Dropout(0.1))
    report = fine_tune(model, [(5 * x + 3, y) for x, y in pairs(4, 16, 16)])
    assert report.recipes[0].progress.value < 0.15
    assert verdicts(report) == ["misses", "meets", "meets"]


def descent(rate, batches, formats, steps):
    """Of the loss 100 + w·x, from w = 1.5."""
    weight = truestep.nn.Parameter((), 1.5, name="w")
    config = {
        "optimizer": {"kind": "sgd", "learning_rate": rate, "weight_decay": 0},
        "lr_schedule": {"kind": "constant"},
    }
    graph = truestep.trace(lambda x: 100 + weight * x, ())
    return truestep.compare(graph, batches, config=config, formats=formats, steps=steps, seed=0)


@pytest.mark.parametrize(
    ("rate", "made"), [(2**-13, 0), (2**-8 * 1.25, 1.6)], ids=["dropped", "rounded up"]
)
def test_a_graph_is_held_to_its_progress_and_kahans_remainder_counts(rate, made):
    report = descent(rate, [(1,)], "bfloat16,bfloat16+kahan", 16)
    assert [each.progress.value for each in report.recipes] == pytest.approx([made, 1])
    assert report.reference.progress.value == pytest.approx(16 * rate)
    assert report.recommendation.recipe == "bfloat16+kahan"


def test_progress_below_a_doubles_precision_shows_in_a_wider_format():
    report = descent(2**-70, [(1,)], "float64,binary128", 4)
    assert [each.progress.value for each in report.recipes] == [0, 1]


@pytest.mark.parametrize(
    ("rate", "batches", "steps"),
    [(0.25, [(1,)], 1), (0.25, [(0,)], 8), (2**-6, [(1,), (-1,)], 7)],
    ids=["one step", "no gradient", "batches that disagree"],
)
def test_a_run_too_short_to_tell_recommends_nothing(rate, batches, steps):
    report = descent(rate, batches, "bfloat16,float32", steps)
    assert report.recommendation.recipe is None and verdicts(report) == ["unknown"] * 2
    for form in (str(report), report.as_html(), json.dumps(report.as_dict())):
        assert "too short to tell" in form


class WrongBackward(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        return x * 2

    @staticmethod
    def backward(context, cotangent):
        return cotangent * 3


class Doubling(nn.Module):
    def forward(self, x):
        return WrongBackward.apply(x)


def with_a_wrong_backward():
    return compare(mlp(Doubling()), pairs())


def with_a_detached_factor():
    weight = truestep.nn.Parameter((), 1.5, name="w")
    graph = truestep.trace(lambda x: weight * (weight * x).detach(), ())
    return truestep.compare(graph, [(np.float64(1),)], formats="float32", steps=2, seed=0)


@pytest.mark.parametrize("run", [with_a_wrong_backward, with_a_detached_factor])
def test_every_form_says_that_the_reference_shares_the_models_code(run):
    report = run()
    assert report.recipes[0].error.gradient.value > 20
    page = report.as_html().replace("&#39;", "'")
    for form in (str(report), page, report.as_dict()["reference"]["statement"]):
        words = " ".join(form.split())
        assert "reference shares the model's code, so correct bits count rounding only" in words
