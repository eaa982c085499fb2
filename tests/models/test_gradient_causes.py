"""Faults of a training loop fail, and each is named."""

import pytest
import torch
from gradient_support import RECIPES, accumulate, built, loss_of, small, split
from torch.nn.utils import clip_grad_norm_

from truestep import check_gradients


def weighted(*weights):
    return lambda model, batch, autocast: accumulate(model, batch, len(weights), autocast, weights)


def then(change, first=None):
    def step(model, batch, autocast):
        (first or weighted(0.5, 0.5))(model, batch, autocast)
        change(list(model.parameters()))

    return step


def mean_of_means(model, batch, autocast):
    batch["labels"][:2, 3:] = -100
    accumulate(model, batch, 4, autocast)


def unequal_sizes(model, batch, autocast):
    for rows in (slice(0, 6), slice(6, 7), slice(7, 8)):
        accumulate(model, {name: x[rows] for name, x in batch.items()}, 1, autocast, [1 / 3])


def not_cleared(model, batch, autocast):
    accumulate(model, dict.fromkeys(batch, batch["input_ids"].flip(1)), 1, autocast)
    accumulate(model, batch, 1, autocast)


def unscaled_late(parameters):
    clip_grad_norm_(parameters, 0.1)
    for each in parameters:
        each.grad /= 1024


# The step, the limit that the check is given, and what the report must say.
FAULTS = {
    "no backward": (lambda *_: None, None, "backward has not run"),
    "not divided": (weighted(1, 1, 1, 1), None, "not divided by the count of 4 micro-batches"),
    "divided twice": (weighted(1 / 4, 1 / 4), None, "count of 2 micro-batches twice"),
    "scale left in": (weighted(1024), None, "a loss scale of 1024 was left in"),
    "ascent": (weighted(-1), None, "sign of the loss"),
    "wrong count": (weighted(7 / 8), None, "wrong count of tokens"),
    "not clipped": (weighted(1), 0.1, "not clipped to 0.1"),
    "clipped unasked": (then(lambda x: clip_grad_norm_(x, 0.3)), None, "give max_norm=0.3"),
    "clipped apart": (then(lambda x: [clip_grad_norm_(p, 0.1) for p in x]), 0.1, "its own norm"),
    "clipped early": (then(unscaled_late, weighted(1024)), 0.1, "before a loss scale of 1024"),
    "only the last": (weighted(0, 0, 0, 1 / 4), None, "micro-batch 4 of 4 (rows 6:8) alone"),
    "dropped": (weighted(*[1 / 8] * 7, 0), None, "micro-batch 8 of 8 (row 7) is missing"),
    "doubled": (weighted(1 / 4, 2 / 4, 1 / 4, 1 / 4), None, "2 of 4 (rows 2:4) counts twice"),
    "mean of means": (mean_of_means, None, "a mean of the means of 4 micro-batches"),
    "unequal sizes": (unequal_sizes, None, "wrong weights: 0.4"),
    "not cleared": (not_cleared, None, "earlier step's gradient was not cleared"),
    "one missing": (then(lambda x: setattr(x[3], "grad", None)), None, "is zero or missing"),
    "one 5% off": (then(lambda x: x[-1].grad.mul_(1.05)), None, "gradient of lm_head.weight"),
    "NaN": (then(lambda x: x[1].grad[0].fill_(torch.nan)), None, "is not finite"),
}


def said(name, recipe, fault, seed=0, rows=8):
    (dtype, autocast), (step, limit, words) = RECIPES[recipe], FAULTS[fault]
    model, batch = built(name, dtype, seed, rows, num_hidden_layers=1)
    step(model, batch, autocast)
    report = check_gradients(model, batch, loss_of, limit, autocast=autocast)
    assert report.verdict == "fail" and words in str(report), str(report)


@pytest.mark.sampled(3)
@pytest.mark.parametrize("fault", FAULTS)
def test_a_fault_is_named_in_bfloat16(fault):
    said("LlamaForCausalLM", "bfloat16", fault)


@pytest.mark.sampled(25)
@pytest.mark.parametrize("fault", FAULTS)
@pytest.mark.parametrize("recipe", ["float32", "autocast"])
@pytest.mark.parametrize("name", ["LlamaForCausalLM", "MixtralForCausalLM"])
def test_a_fault_is_named_in_other_recipes(name, recipe, fault):
    said(name, recipe, fault)


def test_a_loss_that_cannot_be_accumulated_is_named(tmp_path):
    def contrastive(output):
        return (output @ output.T).logsumexp(1).mean()

    model, (x, _) = small()
    for each in x.chunk(2):
        (contrastive(model(each)) / 2).backward()
    report = check_gradients(model, x, contrastive)
    report.write_html(tmp_path / "report.html")
    assert report.as_dict()["verdict"] == "fail"
    assert "do not add up" in (tmp_path / "report.html").read_text("utf-8")


def test_a_large_batch_is_split_as_the_step_split_it():
    model, batch = built("LlamaForCausalLM", rows=60, num_hidden_layers=1)
    for each in split(batch, 4)[1:]:
        (model(**each).loss / 3).backward()
    report = check_gradients(model, batch, loss_of, micro_batches=4)
    assert "micro-batch 1 of 4 (rows 0:15) is missing" in str(report)
