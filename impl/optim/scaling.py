"""Dynamic loss scaling, which keeps small gradients from underflowing in a narrow format."""

from collections.abc import Mapping
from functools import reduce
from operator import and_
from typing import Any

import gmpy2
import numpy as np

from truestep.core.errors import UsageError
from truestep.impl.holding import OBJECT, each, is_finite
from truestep.impl.numbers import Array
from truestep.impl.optim.checks import (
    check_version,
    compute_dtype,
    field,
    gradients_device,
    read_count,
    read_gradients,
    read_positive,
)
from truestep.impl.optim.first_order import FirstOrder
from truestep.impl.optim.groups import Unscaled
from truestep.impl.optim.optimizer import Gradients, Optimizer

VERSION = 1
_LEAST, _MOST = 2.0**-126, 2.0**127  # the scale stays a normal float32
_FIELDS = ("scale", "growth_factor", "backoff_factor", "growth_interval", "good_steps")


def _all_finite(grads: list[Array | None]) -> bool:
    """It waits for a GPU once, and not for each gradient."""
    with gradients_device(grads).current():
        return bool(reduce(and_, (is_finite(x).all() for x in grads if x is not None), np.True_))


def _divided(grad: Array, scale: float) -> Array:
    if grad.dtype == OBJECT:  # each number keeps its own precision
        return each(lambda x: gmpy2.context(precision=x.precision).div(x, scale), grad)
    wide = grad.astype(compute_dtype(grad))
    wide /= scale
    return wide


class LossScaler:
    """Multiply the loss by `scale`, and give its gradients to `step`.

    The scale backs off after each overflow, and grows after `growth_interval` good steps in a row.
    """

    _scale: float
    _growth_factor: float
    _backoff_factor: float
    _growth_interval: int
    _good_steps: int

    def __init__(
        self,
        init_scale: float = 65536.0,
        growth_factor: float = 2.0,
        backoff_factor: float = 0.5,
        growth_interval: int = 2000,
    ) -> None:
        self._set(init_scale, growth_factor, backoff_factor, growth_interval, 0)

    @property
    def scale(self) -> float:
        return self._scale

    def unscale(self, grads: Gradients) -> list[Array | None]:
        """New gradients, divided by the scale; 16-bit ones become float32, so that none underflows.

        The list may be clipped in place and given to `step`, which does not unscale it again.
        """
        if type(grads) is Unscaled:
            raise UsageError("these gradients are unscaled already")
        given = read_gradients(grads)
        with np.errstate(all="ignore"), gradients_device(given).current():
            return Unscaled(x if x is None else _divided(x, self._scale) for x in given)

    def step(self, optimizer: Optimizer, scaled_grads: Gradients) -> bool:
        """Whether it stepped. If a gradient is not finite, the optimizer is left as it was."""
        if not isinstance(optimizer, FirstOrder):
            name = type(optimizer).__name__
            raise UsageError(f"loss scaling needs a first-order optimizer of truestep, not {name}")
        grads = scaled_grads if type(scaled_grads) is Unscaled else self.unscale(scaled_grads)
        if not _all_finite(read_gradients(grads)):
            self._scale, self._good_steps = max(self._scale * self._backoff_factor, _LEAST), 0
            return False
        optimizer.step(grads)
        self._good_steps += 1
        if self._good_steps >= self._growth_interval:
            self._scale, self._good_steps = min(self._scale * self._growth_factor, _MOST), 0
        return True

    def state_dict(self) -> dict[str, Any]:
        return {"version": VERSION} | {name: getattr(self, f"_{name}") for name in _FIELDS}

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        check_version(state_dict, VERSION)
        self._set(*(field(state_dict, name, "the state dict") for name in _FIELDS))

    def _set(self, scale: Any, growth: Any, backoff: Any, interval: Any, good_steps: Any) -> None:
        if not _LEAST <= (scale := read_positive(scale, "the scale")) <= _MOST:
            raise UsageError(f"the scale must be from 2**-126 to 2**127, not {scale!r}")
        if (growth := read_positive(growth, "growth_factor")) < 1:
            raise UsageError(f"growth_factor must be at least 1, not {growth!r}")
        if (backoff := read_positive(backoff, "backoff_factor")) >= 1:
            raise UsageError(f"backoff_factor must be below 1, not {backoff!r}")
        interval = read_count(interval, "growth_interval", least=1)
        self._good_steps = read_count(good_steps, "good_steps")
        self._scale, self._growth_interval = scale, interval
        self._growth_factor, self._backoff_factor = growth, backoff
