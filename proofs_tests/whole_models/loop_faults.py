"""Training loops up to the optimizer's step, wrong and right."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from torch.nn.utils import clip_grad_norm_, clip_grad_value_

from whole_models.models import IGNORED


@dataclass(frozen=True)
class Loop:
    name: str
    model: str
    max_norm: float | None
    run: Callable  # (model, batch): leaves in `.grad` what the optimizer would get


def count(batch):
    """How many labels the loss averages over: no token predicts a row's first."""
    labels = batch["labels"]
    return int(((labels[:, 1:] if labels.ndim == 2 else labels) != IGNORED).sum())


def split(batch, rows):
    starts = range(0, len(batch["labels"]), rows)
    return [{key: x[start : start + rows] for key, x in batch.items()} for start in starts]


def micro_loss(model, part, batch, parts, form):
    if form == "items in batch":
        return model(**part, num_items_in_batch=count(batch)).loss
    loss = model(**part).loss
    if form == "mean of means":
        return loss / parts
    if form == "sum of means":
        return loss
    if form == "by attention mask":
        return loss * part["attention_mask"].sum() / batch["attention_mask"].sum()
    if form == "padding in total":
        return loss * count(part) / batch["labels"].numel()
    if form == "total one per row over":
        return loss * count(part) / (count(batch) + len(batch["labels"]))
    return loss * count(part) / count(batch) / (parts if form == "divided twice" else 1)


def unscale(model, scale):
    for parameter in model.parameters():
        if parameter.grad is not None:
            parameter.grad /= scale


def train(model, batch, max_norm, form, rows, scale):
    model.zero_grad()
    parts = split(batch, rows)
    if form == "no zero_grad":
        model(**parts[0]).loss.backward()  # stands for the step before
    for part in parts[:-1] if form == "last dropped" else parts:
        if form == "zero_grad inside":
            model.zero_grad()
        (scale * micro_loss(model, part, batch, len(parts), form)).backward()
        if form == "clip inside":
            clip_grad_norm_(model.parameters(), max_norm)
        if form == "unscale inside":
            unscale(model, scale)
    if form not in ("scale left in", "unscale inside", "clip first"):
        unscale(model, scale)
    if form == "unscale twice":
        unscale(model, scale)
    if max_norm is None or form == "clip inside":
        return
    parameters = model.parameters()
    if form == "clip tensors":
        for parameter in parameters:
            clip_grad_norm_(parameter, max_norm)
    elif form == "clip values":
        clip_grad_value_(parameters, max_norm)
    elif form == "spent generator":
        clip_grad_norm_(parameters, float("inf"))  # to log the norm
        clip_grad_norm_(list(parameters), max_norm)
    else:
        clip_grad_norm_(parameters, max_norm)
    if form == "clip first":
        unscale(model, scale)


def loop(name, model, form=None, max_norm=None, rows=2, scale=1.0):
    run = partial(train, max_norm=max_norm, form=form, rows=rows, scale=scale)
    return Loop(name, model, max_norm, run)


LOOP_FAULTS = [
    loop("mean_of_means", "llama", "mean of means"),
    loop("mean_of_means_short_last_batch", "vit", "mean of means", rows=3),
    loop("not_divided", "vit", "sum of means"),
    loop("divided_twice", "gemma2", "divided twice"),
    loop("weighted_by_attention_mask", "mixtral", "by attention mask"),
    loop("padding_in_total", "gpt2", "padding in total"),
    loop("total_one_per_row_over", "llama", "total one per row over"),
    loop("no_zero_grad", "gpt2", "no zero_grad"),
    loop("zero_grad_inside", "llama", "zero_grad inside"),
    loop("last_micro_batch_dropped", "gemma2", "last dropped"),
    loop("loss_scale_left_in", "resnet", "scale left in", rows=8, scale=1024.0),
    loop("unscaled_twice", "vit", "unscale twice", scale=128.0),
    loop("unscaled_per_micro_batch", "mixtral", "unscale inside", scale=128.0),
    loop("clipped_before_unscaling", "llama", "clip first", 1.0, scale=1024.0),
    loop("clipped_per_micro_batch", "gpt2", "clip inside", 1.0),
    loop("clipped_per_tensor", "resnet", "clip tensors", 1.0, rows=8),
    loop("clipped_by_value", "vit", "clip values", 1.0),
    loop("clipped_a_spent_generator", "gemma2", "spent generator", 1.0),
]

CORRECT_LOOPS = [
    loop("weighted_by_labels", "llama"),
    loop("items_in_batch", "gemma2", "items in batch"),
    loop("mean_of_equal_means", "vit", "mean of means"),
    loop("short_last_batch", "mixtral", rows=3),
    loop("scaled_and_clipped", "gpt2", max_norm=1.0, scale=1024.0),
    loop("whole_batch_clipped", "resnet", max_norm=1.0, rows=8),
    loop("clip_not_reached", "llama", max_norm=1000.0, rows=4),
]
