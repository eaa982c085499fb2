"""The benchmark's models, each in truestep, torch and jax. Parameters have torch's names."""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import jax
import torch

from truestep import nn

CLASSES, TOKENS, WIDTH, HEADS = 10, 64, 128, 4


@dataclass(frozen=True)
class Model:
    title: str
    input_shape: tuple[int, ...]
    repeats: int  # the timed steps in a round
    build: Callable[[Any], Any]  # from truestep's `nn` or torch's
    in_jax: Callable[[dict[str, Any], Any], Any]


def dense(params, name, x):
    return x @ params[f"{name}.weight"].T + params[f"{name}.bias"]


def mlp(batch: int, sizes: tuple[int, ...], repeats: int) -> Model:
    def build(nn):
        layers = [each for pair in pairwise(sizes) for each in (nn.Linear(*pair), nn.ReLU())]
        return nn.Sequential(*layers[:-1])

    def in_jax(params, x):
        for at in range(len(sizes) - 1):
            x = dense(params, 2 * at, jax.nn.relu(x) if at else x)
        return x

    title = f"MLP {'-'.join(map(str, sizes))}, batch {batch}"
    return Model(title, (batch, sizes[0]), repeats, build, in_jax)


def cnn(nn):
    stages = [
        (nn.Conv2d(*channels, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2))
        for channels in [(1, 16), (16, 32)]
    ]
    return nn.Sequential(*stages[0], *stages[1], nn.Flatten(), nn.Linear(32 * 7 * 7, CLASSES))


def cnn_in_jax(params, x):
    for name in (0, 3):
        x = jax.lax.conv(x, params[f"{name}.weight"], (1, 1), "SAME")
        x = jax.nn.relu(x + params[f"{name}.bias"][:, None, None])
        x = jax.lax.reduce_window(x, -jax.numpy.inf, jax.lax.max, *[(1, 1, 2, 2)] * 2, "VALID")
    return dense(params, 7, x.reshape(len(x), -1))


class TorchAttention(torch.nn.Module):
    """Faster than `torch.nn.MultiheadAttention`, which moves the batch axis to and fro."""

    def __init__(self) -> None:
        super().__init__()
        self.in_proj_weight = torch.nn.Parameter(torch.empty(3 * WIDTH, WIDTH))
        self.in_proj_bias = torch.nn.Parameter(torch.empty(3 * WIDTH))
        self.out_proj = torch.nn.Linear(WIDTH, WIDTH)

    def forward(self, x):
        packed = torch.nn.functional.linear(x, self.in_proj_weight, self.in_proj_bias)
        parts = packed.view(len(x), TOKENS, 3 * HEADS, -1).transpose(1, 2).chunk(3, 1)
        mixed = torch.nn.functional.scaled_dot_product_attention(*parts, is_causal=True)
        return self.out_proj(mixed.transpose(1, 2).reshape(x.shape))


def transformer(library):
    class Block(library.Module):
        def __init__(self) -> None:
            super().__init__()
            self.first, self.second = library.LayerNorm(WIDTH), library.LayerNorm(WIDTH)
            self.attention = (
                nn.SelfAttention(WIDTH, HEADS, is_causal=True)
                if library is nn
                else TorchAttention()
            )
            self.up, self.down = library.Linear(WIDTH, 4 * WIDTH), library.Linear(4 * WIDTH, WIDTH)
            self.gelu, self.head = library.GELU(), library.Linear(WIDTH, CLASSES)

        def forward(self, x):
            x = x + self.attention(self.first(x))
            x = x + self.down(self.gelu(self.up(self.second(x))))
            return self.head(x).reshape(-1, CLASSES)

    return Block()


def transformer_in_jax(params, x):
    def norm(name, x):
        unit = (x - x.mean(-1, keepdims=True)) * jax.lax.rsqrt(x.var(-1, keepdims=True) + 1e-5)
        return unit * params[f"{name}.weight"] + params[f"{name}.bias"]

    packed = norm("first", x) @ params["attention.in_proj_weight"].T
    packed = (packed + params["attention.in_proj_bias"]).reshape(len(x), TOKENS, 3 * HEADS, -1)
    mixed = jax.nn.dot_product_attention(*jax.numpy.split(packed, 3, 2), is_causal=True)
    x = x + dense(params, "attention.out_proj", mixed.reshape(x.shape))
    hidden = jax.nn.gelu(dense(params, "up", norm("second", x)), approximate=False)
    return dense(params, "head", x + dense(params, "down", hidden)).reshape(-1, CLASSES)


MODELS = {
    "small": mlp(32, (64, 64, CLASSES), 400),
    "large": mlp(128, (784, 512, 512, CLASSES), 30),
    "wide": mlp(128, (1024, 4096, 1024, 1000), 4),
    "cnn": Model("CNN 16-32 on 28×28, batch 32", (32, 1, 28, 28), 30, cnn, cnn_in_jax),
    "transformer": Model(
        f"transformer block, 8×{TOKENS} tokens, width {WIDTH}",
        (8, TOKENS, WIDTH),
        20,
        transformer,
        transformer_in_jax,
    ),
}
