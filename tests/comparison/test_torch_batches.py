"""How batches are read, and how they reach a torch module and its loss."""

import collections
import dataclasses
import itertools

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader
from torch_support import (
    Taking,
    X,
    Y,
    at_rate,
    compare,
    constant,
    mlp,
    mse,
    only,
    pairs,
    seeded_and_on_one_thread,  # noqa: F401
    total,
)

from truestep import UsageError

Pair = collections.namedtuple("Pair", "x y")


@dataclasses.dataclass(frozen=True)
class Held:
    x: torch.Tensor
    y: torch.Tensor


@pytest.mark.parametrize(
    ("batch", "forward", "loss"),
    [
        ([X, Y], lambda self, x: x.mul_(2) / 2 @ self.weight, mse),
        (Pair(X.numpy(), Y.double().numpy()), lambda self, x: x @ self.weight, mse),
        ((X, "id", Y), lambda self, x, name: (x @ self.weight, name), lambda o, y: mse(o[0], y)),
        ((X, Y), lambda self, x, y: mse(x @ self.weight, y), lambda own: own),
        (X, lambda self, x: x @ self.weight + 2, mse),
        ({"x": X, "y": Y}, lambda self, x: x @ self.weight, mse),
        ({"x": X, "y": Y, "n": 1}, lambda self, x: x @ self.weight, lambda o, b: mse(o, b["y"])),
        ({"x": X, "y": Y}, lambda self, x, **b: mse(x @ self.weight, b["y"]), lambda own: own),
        ({"x": X, "y": Y}, lambda self, b: b["x"] @ self.weight, lambda o, b: mse(o, b["y"])),
        (
            collections.UserDict(x=X, y=Y),
            lambda self, b: b.data["x"] @ self.weight,
            lambda o, b: mse(o, b["y"]),
        ),
        ((nn.utils.rnn.pack_sequence([X], False), Y), lambda self, x: x.data @ self.weight, mse),
        (Held(X, Y), lambda self, b: b.x @ self.weight, lambda o, b: mse(o, b.y)),
    ],
)
def test_each_form_of_batch_reaches_the_module_and_the_loss(batch, forward, loss):
    report = compare(Taking(forward), [batch], steps=1, loss=loss)
    assert report.reference.losses == report.recipes[0].losses == (25,)
    assert X.item() == 3


def test_an_iterator_is_read_once_and_no_further_than_needed():
    def losses(batches, steps):
        return only(constant(1), batches, steps=steps, loss=total, optimizer=at_rate(0)).losses

    buffer = torch.zeros(1, 1)
    endless = (buffer.fill_(each) for each in itertools.count())
    assert losses(endless, 3) == (0, 1, 2)
    assert next(endless).item() == 3
    assert losses(itertools.islice(endless, 2), 3) == (4, 5, 4)


def test_a_loader_is_shuffled_anew_for_each_epoch():
    loader = DataLoader(torch.arange(9.0)[:, None], 1, shuffle=True)
    losses = only(constant(1), loader, steps=18, loss=total, optimizer=at_rate(0)).losses
    assert sorted(losses[:9]) == sorted(losses[9:]) == list(range(9))
    assert losses[:9] != losses[9:]


def test_batches_past_the_limit_are_refused(monkeypatch):
    monkeypatch.setattr("truestep.adapters.torch.batches.MAX_BYTES", 300)
    with pytest.raises(UsageError, match="first 2 batches hold more"):
        compare(mlp(), pairs())
