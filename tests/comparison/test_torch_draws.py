"""Every copy of a torch module gets the same random numbers, and the user's are left alone."""

import collections
import random

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.utils.data import DataLoader, TensorDataset
from torch_support import (
    BACKWARD_OVERFLOW,
    Apply,
    accidents,
    compare,
    compare_language,
    constant,
    mlp,
    pairs,
    seeded_and_on_one_thread,  # noqa: F401
)

from truestep import UsageError


def global_state():
    states = torch.get_rng_state().tolist(), np.random.get_state()[1].tolist(), random.getstate()
    return *states, torch.get_default_dtype(), len(nn.modules.module._global_forward_hooks)


def test_global_state_and_a_loaders_generator_are_left_alone_even_after_an_error():
    data = TensorDataset(*pairs(1)[0])
    module = mlp(nn.Dropout(), Apply(lambda x: x * random.random() * np.random.rand()))
    generator = torch.Generator().manual_seed(1)
    before = global_state(), generator.get_state().tolist()
    for each in (None, generator):
        loader = DataLoader(data, 4, shuffle=True, generator=each)
        first, again, other = (compare(module, loader, steps=1, seed=x) for x in (0, 0, 1))
        assert first.as_dict() == again.as_dict() != other.as_dict()
        assert first.recipes[0].loss_gap.value < 1e-5
    with pytest.raises(UsageError, match="reference could not run: the forward pass of step 1"):
        compare(module, [(torch.ones(8, 5), torch.ones(8, 2))])
    assert (global_state(), generator.get_state().tolist()) == before


DRAWS = {
    "dropout": lambda x: functional.dropout(x, 0.5),
    "in place": lambda x: functional.dropout(x + 0, 0.5, inplace=True),
    "as on a GPU": lambda x: torch.native_dropout(x, 0.5, True)[0],
    "layout": lambda x: functional.dropout(x.T.contiguous().T if x.itemsize > 2 else x),
    "bernoulli": lambda x: x * torch.bernoulli(torch.full_like(x, 0.5)),
    "into integers": lambda x: x * torch.zeros_like(x, dtype=torch.int32).bernoulli_(x / 2),
    "randn_like": lambda x: x * torch.randn_like(x),
    "rand": lambda x: x * torch.rand(x.shape).to(x.dtype),
}


def drawn_numbers(draw, formats, device="cpu"):
    """What `draw` makes of ones, in each training pass of each copy, by step."""
    seen = collections.defaultdict(list)

    class Drawing(nn.Linear):
        def forward(self, ones, step):
            if self.training:
                seen[step].append(draw(ones).tolist())
            return super().forward(ones)

    batches = [(torch.ones(8, 64), step) for step in (1, 2)]
    report = compare(Drawing(64, 1).to(device), batches, formats, loss=lambda x: x.mean())
    assert not any(each.failure for each in report.recipes)
    return np.array(seen[1]), np.array(seen[2])


@pytest.mark.parametrize("name", DRAWS)
def test_every_copy_draws_the_same_numbers(name):
    first, second = drawn_numbers(DRAWS[name], "bfloat16")
    # Three runs, each with its first and last weights, and two shadow copies.
    assert len(first) == 3 * 3 + 2
    assert np.allclose(first, first[0], rtol=2**-7, atol=0)
    assert np.allclose(second, second[0], rtol=2**-7, atol=0)
    assert not np.allclose(first[0], second[0], atol=0.1)


def test_a_uniform_draw_never_rounds_up_to_one():
    first, _ = drawn_numbers(lambda x: torch.rand(4096, dtype=x.dtype), "bfloat16")
    assert first[0].max() > 1 - 2**-9
    assert first.max() < 1


def test_a_kernel_that_would_draw_its_own_mask_gives_way_to_the_plain_one():
    def attend(x):
        x = x.view(1, 1, 8, 6)
        if torch.backends.cuda.flash_sdp_enabled():  # as torch chooses on a GPU
            return fused(x).view(8, 6)
        return functional.scaled_dot_product_attention(x, x, x, dropout_p=0.5).view(8, 6)

    def fused(x):
        return torch.ops.aten._scaled_dot_product_flash_attention_for_cpu(x, x, x, 0.5)[0]

    report = compare(mlp(Apply(attend)), pairs())
    assert report.recipes[0].error.gradient.value > 18
    assert any("plain attention" in each for each in report.notes)
    assert torch.backends.cuda.flash_sdp_enabled()
    with pytest.raises(UsageError, match="flash_attention_for_cpu draws a dropout mask"):
        compare(mlp(Apply(lambda x: fused(x.view(1, 1, 8, 6)))), pairs())


def test_on_a_gpu_every_copy_has_the_same_masks_and_accidents_are_placed(gpu):
    if not torch.cuda.is_available():
        pytest.skip("this torch has no CUDA")
    before = torch.cuda.get_rng_state().tolist()
    for name, draw in DRAWS.items():
        if name != "rand":  # it draws on the CPU
            for seen in drawn_numbers(draw, "bfloat16,float16+mixed", "cuda"):
                assert np.allclose(seen, seen[0], rtol=2**-7, atol=0), name
    report = compare_language(None, "cuda")
    assert "cuda" in report.subject
    for each in report.recipes:
        assert each.failure is None
        assert each.losses[0] == pytest.approx(report.reference.losses[0], rel=0.02)
    assert report.recipes[0].error.gradient.value > 18
    assert accidents(constant(2**-9, 256, 512).cuda(), 1.0) == [BACKWARD_OVERFLOW]
    assert torch.cuda.get_rng_state().tolist() == before
