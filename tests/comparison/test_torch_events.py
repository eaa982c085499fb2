"""The first overflow, underflow and NaN of a torch module."""

import dataclasses
import math

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint
from torch_support import (
    BACKWARD_OVERFLOW,
    HALF_MIXED,
    Apply,
    Taking,
    accidents,
    compare,
    constant,
    only,
    seeded_and_on_one_thread,  # noqa: F401
    total,
)


@pytest.mark.parametrize(
    ("module", "x", "first"),
    [
        (constant(1), 1e5, ("overflow", 1, "input", "cast to float16", "")),
        (constant(1, 1e-9), 1.0, ("underflow", 1, "input", "cast to float16", "1")),
        (constant(256, 512, 1), 1.0, ("overflow", 1, "forward", "mm", "1")),
        (constant(2**-13, 2**-13), 1.0, ("underflow", 1, "forward", "mm", "1")),
        (constant(2**-9, 256, 512), 1.0, BACKWARD_OVERFLOW),
        (constant(1).append(Apply(torch.exp_)), 12.0, ("overflow", 1, "forward", "exp_", "1")),
        (
            constant(1).append(Apply(lambda x: (x + 1 - 1) / (x + 1 - 1))),
            2**-12,
            ("nan", 1, "forward", "div", "1"),
        ),
        (
            nn.Sequential(Apply(lambda x: x), constant(2**-9, 256, 512)),
            1.0,
            (*BACKWARD_OVERFLOW[:-1], "1.1"),
        ),
    ],
)
def test_the_first_accident_is_named_by_phase_op_and_module(module, x, first):
    assert accidents(module, x) == [first]
    assert accidents(module, x, "float32") == []


@pytest.mark.filterwarnings("ignore:None of the inputs")  # from the evaluation
@pytest.mark.parametrize("is_reentrant", [False, True])
def test_an_accident_is_placed_under_activation_checkpointing(is_reentrant):
    class Saving(nn.Sequential):
        def forward(self, x):
            return checkpoint(self[1], self[0](x), use_reentrant=is_reentrant)

    module = Saving(constant(2**-9), constant(256, 512))
    assert accidents(module, 1.0) == [(*BACKWARD_OVERFLOW[:-1], "1.0")]


@pytest.mark.parametrize("foreach", [False, True])
def test_an_accident_in_the_update_names_its_parameters_module(foreach):
    # The gradients are 1 and 2⁻¹⁰. Only the second one's square is too small.
    def adam(parameters):
        return torch.optim.Adam(parameters, eps=1e-3, foreach=foreach)

    op = "_foreach_addcmul_" if foreach else "addcmul_"
    assert accidents(constant(2**-10, 1), 1.0, optimizer=adam) == [
        ("underflow", 1, "update", op, "1")
    ]


def test_zeros_and_infinities_that_are_meant_are_no_accidents():
    def meant(x):
        row = torch.cat([x, x - x, functional.relu(-x), torch.empty_like(x).fill_(2)], 1)
        return row.masked_fill(row == 2, -math.inf).softmax(1)[:, 0]

    assert accidents(constant(1).append(Apply(meant)), 1.0) == []


def test_a_grad_scaler_skips_steps_and_its_gradients_are_unscaled():
    batches = [torch.full((1, 1), 2.0)]
    result = only(constant(1), batches, HALF_MIXED, 4, loss=lambda y: y.float().sum())
    # The scaled gradient is 2 × 65536 at first, and fits once the scale has halved twice.
    assert (result.skipped, result.diverged_at) == (2, None)
    assert [each.error is None for each in result.points] == [True, True, False, False]
    assert result.error.gradient.value == math.inf
    assert dataclasses.astuple(result.events[0])[:3] == ("overflow", 1, "backward")


def test_an_event_between_watched_steps_is_traced_to_its_step():
    """The weight is 2^-step, and its square underflows float16 from 2^-25 down."""
    model = Taking(lambda self, x: self.weight * x + (self.weight * self.weight).detach())
    nn.init.constant_(model.weight, 1)

    def halving(parameters):
        return torch.optim.SGD(parameters, lr=0.5, weight_decay=1)

    given = {"loss": total, "optimizer": halving}
    report = compare(model, [torch.zeros(1, 1)], "float16", 100, **given)
    assert [(x.kind, x.step, x.op) for x in report.recipes[0].events] == [("underflow", 14, "mul")]
    assert any("watched in about 10 steps" in each for each in report.notes)
