"""The runs and the figures of `truestep.compare` on a torch module."""

import collections
import copy
import math

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch_support import (
    HALF_MIXED,
    Apply,
    Language,
    Taking,
    X,
    at_rate,
    compare,
    compare_language,
    constant,
    mlp,
    mse,
    only,
    pairs,
    seeded_and_on_one_thread,  # noqa: F401
    sgd,
    total,
)


def plain_losses(module, batches, optimizer, dtype=torch.float32, autocast=None):
    """The loop that a user would write."""
    scaler = torch.amp.GradScaler("cpu", enabled=autocast == torch.float16)
    for x, y in batches:
        optimizer.zero_grad()
        with torch.autocast("cpu", autocast, enabled=autocast is not None):
            loss = functional.mse_loss(module(x.to(dtype)), y.to(dtype))
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        yield loss.item()


def test_each_copy_gives_the_losses_of_a_plain_loop_bit_for_bit():
    module, batches = mlp(nn.BatchNorm1d(6), nn.ReLU(inplace=True)), pairs(4)

    def make(parameters):
        return torch.optim.AdamW(parameters, lr=0.01, eps=1e-3)

    report = compare(module, batches, None, 4, optimizer=make)
    ways = {
        "float64": (torch.float64, None),
        "float32": (torch.float32, None),
        "bfloat16+mixed": (torch.float32, torch.bfloat16),
        HALF_MIXED: (torch.float32, torch.float16),
        "bfloat16": (torch.bfloat16, None),
        "float16": (torch.float16, None),
    }
    for run, (name, way) in zip((report.reference, *report.recipes), ways.items(), strict=True):
        own = copy.deepcopy(module).to(way[0])
        assert run.name == name
        assert run.losses == tuple(plain_losses(own, batches, make(own.parameters()), *way))
    assert all(list(each.layers) == ["0", "1", "3"] for each in report.recipes)
    assert report.reference.witness == "float32"
    assert 18 < report.reference.gradient_bits < 26


def test_a_live_optimizer_goes_on_from_its_groups_and_state_and_is_left_alone():
    module, batches = mlp(nn.BatchNorm1d(6)), pairs()
    groups = [{"params": module[0].parameters(), "lr": 0.05}, {"params": module[2].parameters()}]
    optimizer = torch.optim.NAdam(groups, lr=0.01)
    torch.optim.lr_scheduler.StepLR(optimizer, 5)  # it wraps the optimizer's step
    list(plain_losses(module, batches, optimizer))

    def everything():
        gradients = [each.grad for each in module.parameters()]
        return module.state_dict(), optimizer.state_dict()["state"], gradients, batches

    before = copy.deepcopy(everything())
    single, half = compare(module, batches, "float32,bfloat16", 3, optimizer=optimizer).recipes
    torch.testing.assert_close(everything(), before, rtol=0, atol=0)
    assert module.training
    assert single.losses == tuple(plain_losses(module, batches, optimizer))
    assert list(single.layers) == ["0", "2"]
    # Two moments for 44 elements, and two float32 scalars for each of four tensors.
    assert (single.memory.optimizer, half.memory.optimizer) == (88 * 4 + 32, 88 * 2 + 32)


def test_an_optimizer_keeps_its_own_attributes_and_hooks():
    class Own(torch.optim.Optimizer):
        def __init__(self, parameters):
            super().__init__(parameters, {})
            self.rate = 0.25

        def step(self):
            for each in self.param_groups[0]["params"]:
                each.data -= self.rate * each.grad

    module = constant(1.0)
    optimizer = Own(module.parameters())
    optimizer.register_step_pre_hook(
        lambda own, *_: nn.utils.clip_grad_value_(own.param_groups[0]["params"], 1)
    )
    result = only(module, [torch.full((1, 1), 2.0)], loss=total, optimizer=optimizer)
    assert result.losses == (2, 1.5)


def test_a_transformer_with_tied_weights_and_a_mask():
    report = compare_language("float32,bfloat16")
    single, half = report.recipes
    assert not any("plain attention" in each for each in report.notes)
    assert "embed" in single.layers and "head" not in single.layers
    assert single.error.gradient.value > 18 and 3 < half.error.gradient.value < 10
    assert not any(x.kind != "underflow" for x in (*single.events, *half.events))
    count = sum(each.numel() for each in Language().parameters())
    assert (half.memory.weights, half.memory.gradients) == (2 * (count + 25), 2 * count)


def test_lost_updates_are_found_in_the_module_that_loses_them():
    # The gradients are 1 and 64. A bfloat16 weight of 64 cannot move by 2⁻⁶; one of 1 moves by 1.
    optimizer = at_rate(2**-6)
    batches, formats = [torch.ones(1, 1)], "bfloat16,bfloat16+mixed"
    pure, mixed = compare(
        constant(64, 1), batches, formats, 1, loss=total, optimizer=optimizer
    ).recipes
    assert {name: each.lost.lost for name, each in pure.layers.items()} == {"0": 1, "1": 0}
    assert (pure.error.lost.lost, mixed.error.lost.lost) == (0.5, 0)


def test_frozen_unused_and_sparse_parameters():
    class Partly(nn.Module):
        def __init__(self):
            super().__init__()
            self.table, self.unused = nn.Embedding(5, 2, sparse=True), nn.Linear(2, 2)
            self.frozen = nn.Linear(2, 2).requires_grad_(False)

        def forward(self, x):
            return self.frozen(self.table(x))

    def make(parameters):
        groups = [{"params": parameters[:1]}, {"params": parameters[1:], "weight_decay": 0.5}]
        return torch.optim.SGD(groups, lr=0.1)

    result = only(Partly(), [(torch.tensor([1, 3]), torch.ones(2, 2))], optimizer=make)
    assert list(result.layers) == ["table", "unused"]
    assert result.layers["table"].update.value > 15
    # A zero in place of the absent gradient would have decayed these.
    assert result.layers["unused"].update.value == math.inf
    assert result.layers["unused"].lost is None


def test_a_copy_that_raises_is_reported_and_the_rest_go_on():
    module = mlp(Apply(lambda x: torch.fft.fft(x).real))
    report = compare(module, pairs(1), "bfloat16,float32")
    broken, single = report.recipes
    assert broken.failure.startswith("the forward pass of step 1 raised in '1': ")
    assert (single.failure, report.recommendation.recipe) == (None, "float32")


def test_the_reference_stays_in_float64_where_the_model_asks_for_float32():
    scale = torch.tensor([3.0])
    module = constant(1).append(Apply(lambda x: x.float() / scale + torch.ones(1) / 7))
    report = compare(module, [torch.ones(1, 1)], steps=1, loss=total)
    assert report.reference.losses == (1 / 3 + 1 / 7,)
    assert not any("narrowed" in each for each in report.notes)
    narrowed = compare(mlp(Apply(lambda x: x.half().to(x.dtype))), pairs())
    assert any("first by cast to float16 in '1'" in each for each in narrowed.notes)


def test_metrics_are_means_in_evaluation_mode_and_a_loss_may_hold_the_module():
    class Penalised(nn.Module):
        def __init__(self, model):
            super().__init__()
            self.model, self.offset = model, nn.Parameter(torch.ones(()))

        def forward(self, output):
            return output.sum() + self.model[0].weight.square().sum() + self.offset

    def largest(output):
        return output.max()

    module = constant(1).append(nn.Dropout(1.0))
    batches = [torch.ones(1, 1), torch.full((1, 1), 3.0)]
    optimizer = at_rate(0.25)
    result = only(module, batches, loss=Penalised(module), metric=largest, optimizer=optimizer)
    assert result.metrics == {"train_loss": 0.5 + 0.25**2 + 0.5, "largest": 0.5}
    assert list(result.layers) == ["0", "(loss)"]


def test_a_module_whose_loss_exists_only_in_training_mode_is_evaluated_in_it():
    module = Taking(lambda self, x: (x @ self.weight).sum() if self.training else None)
    report = compare(module, [X], steps=1, loss=lambda own: own, optimizer=at_rate(0))
    assert report.recipes[0].metrics == {"train_loss": 6}
    assert any("in training mode" in each for each in report.notes)


def test_the_callers_autocast_and_no_grad_do_not_reach_the_copies():
    module, batches = mlp(), pairs()
    plain = compare(module, batches)
    with torch.autocast("cpu"), torch.no_grad():
        assert compare(module, batches) == plain


def test_activations_are_what_autograd_saves():
    module = nn.Sequential(nn.Linear(4, 6), nn.ReLU(), nn.Linear(6, 2))
    report = compare(module, [torch.ones(8, 4)], "float32,bfloat16", 1, loss=total)
    assert [each.memory.activations for each in report.recipes] == [80 * 4, 80 * 2]


def test_a_one_step_run_with_an_awkward_module_name_gives_all_three_outputs():
    name = "<i>[red]$x^{$\x1b"
    module = nn.Sequential(
        collections.OrderedDict([(name, constant(64)[0]), ("b", constant(1)[0])])
    )
    report = compare(module, [X], "bfloat16", 1, loss=total, optimizer=at_rate(2**-8))
    assert name in report.as_dict()["recipes"][0]["layers"]
    assert r"<i>[red]$x^{$\x1b" in str(report)
    assert r"&lt;i&gt;[red]$x^{$\x1b" in report.as_html()


def test_a_scheduler_accumulation_and_clipping_are_those_of_a_plain_loop():
    model, batches = mlp(nn.Tanh()), pairs(8)

    def halving(optimizer):
        return torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)

    given = {"scheduler": halving, "accumulation": 2, "max_norm": 0.25}
    result = only(model, batches, "float32", 4, **given)
    optimizer, losses = sgd(model.parameters()), []
    scheduler = halving(optimizer)
    for step in range(4):
        optimizer.zero_grad()
        loss = sum(mse(model(x), y) for x, y in batches[2 * step : 2 * step + 2]) / 2
        loss.backward()
        assert nn.utils.clip_grad_norm_(model.parameters(), 0.25) > 0.25
        optimizer.step(), scheduler.step(), losses.append(loss.item())
    assert result.losses == pytest.approx(losses, rel=1e-6) and result.error.update.value > 14


def test_kahan_and_stochastic_rounding_recover_a_torch_optimizers_small_updates():
    """64 steps of 2^-10 take 3/2 to 23/16, where the spacing is 2^-7."""
    model = nn.Linear(512, 1, bias=False)
    nn.init.constant_(model.weight, 1.5)
    names = "bfloat16,bfloat16+kahan,bfloat16+stochastic"
    given = {"loss": total, "optimizer": at_rate(2**-10)}
    pure, kahan, stochastic = compare(model, [torch.ones(1, 512)], names, 64, **given).recipes
    assert (pure.error.lost.lost, kahan.error.lost.lost) == (1, 0)
    assert stochastic.error.lost.recovered == pytest.approx(1, abs=0.15)
    assert [x.metrics["train_loss"] / 512 for x in (pure, kahan, stochastic)] == pytest.approx(
        [1.5, 23 / 16, 23 / 16], abs=0.004
    )
