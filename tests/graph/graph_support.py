"""Models with twins in torch, and ways to compare."""

import numpy as np
import pytest

import truestep
from truestep import nn, ops


def refused(message, function, *args, **kwargs):
    with pytest.raises(truestep.UsageError) as caught:
        function(*args, **kwargs)
    assert message in str(caught.value)


def mlp():
    return nn.Sequential(nn.Linear(3, 4), nn.ReLU(), nn.Linear(4, 2))


def cnn():
    return nn.Sequential(
        nn.Conv2d(2, 4, 3, padding=1, groups=2),
        nn.BatchNorm(4),
        nn.SiLU(),
        nn.MaxPool2d(2),
        nn.Conv2d(4, 3, (2, 1), bias=False),
        nn.AvgPool2d(2, stride=1),
        nn.Flatten(),
        nn.Linear(6, 2),
    )


class Transformer(nn.Module):
    def __init__(self, vocabulary=5, width=4):
        self.embed = nn.Embedding(vocabulary, width, padding_idx=0)
        self.norms = [nn.LayerNorm(width), nn.RMSNorm(width)]
        self.attention = nn.SelfAttention(width, 2, is_causal=True)
        self.mlp = nn.Sequential(nn.Linear(width, 6), nn.GELU(), nn.Linear(6, width))

    def forward(self, tokens):
        x = self.embed(tokens[:, :-1])
        x = x + self.attention(self.norms[0](x))
        x = x + self.mlp(self.norms[1](x))
        logits = x @ self.embed.weight.T
        return ops.cross_entropy(logits.reshape(-1, logits.shape[-1]), tokens[:, 1:].flatten())


def normal(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape)


def floats(array):
    return np.array(truestep.rationals(array), dtype=float)
