"""Gives any torch optimizer Kahan's summation, stochastic rounding, or wider state.

Its step runs in float32, as a fused kernel's does. truestep's own kernel then stores the change.
"""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch

from truestep.comparison.pytorch.copies import cast_state, dtype_of
from truestep.core.recipes import Recipe
from truestep.impl.optim import SGD
from truestep.impl.optim.arguments import Unscaled
from truestep.impl.optim.first_order import slot_views
from truestep.impl.optim.stepping import COMPENSATION
from truestep.impl.torch_arrays import array_of, on_torchs_stream, tensor_of


def needs_store(recipe: Recipe) -> bool:
    return recipe.rounding != "nearest" or recipe.state != recipe.storage


class NarrowStore:
    """For the 16-bit parameters of one copy, by name."""

    def __init__(self, params: Mapping[str, Any], recipe: Recipe, seed: int) -> None:
        self._params, self._state_dtype = params, dtype_of(recipe.state)
        self._narrow = [each.data for each in params.values()]
        arrays = [array_of(each, "a parameter") for each in self._narrow]
        storage: Any = {"rounding": recipe.rounding, "state_dtype": recipe.state, "seed": seed}
        self._store = SGD(arrays, 1.0, **storage)

    @contextmanager
    def widened(self, optimizer: torch.optim.Optimizer) -> Iterator[None]:
        """The optimizer steps inside."""
        for each in self._params.values():
            grad, each.data = each.grad, each.data.float()
            each.grad = None if grad is None else grad.float()
        cast_state(optimizer, torch.float32)
        yield
        falls = []
        for each, narrow in zip(self._params.values(), self._narrow, strict=True):
            falls.append(None if each.grad is None else array_of(narrow - each.data))
            each.grad, each.data = None, narrow
        with on_torchs_stream(self._narrow[0].device):
            self._store.step(Unscaled(falls))
        cast_state(optimizer, self._state_dtype)

    def remainders(self) -> dict[str, torch.Tensor]:
        """What Kahan's summation still owes each parameter, in float32."""
        pairs = zip(self._params, slot_views(self._store), strict=True)
        owed = ((name, view.buffers.get(COMPENSATION)) for name, view in pairs)
        return {name: tensor_of(x.astype("float32")) for name, x in owed if x is not None}
