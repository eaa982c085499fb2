"""The mean gradient of several batches."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np

from truestep.core.errors import UsageError
from truestep.core.formats import HARDWARE_FORMATS
from truestep.impl.devices import Device, common_device
from truestep.impl.holding import FORMAT_OF_DTYPE, computing_in, converted
from truestep.impl.numbers import Array, DType
from truestep.impl.optim.checks import (
    compute_dtype,
    compute_format,
    format_in,
    read_count,
    read_format,
    read_gradients,
)
from truestep.impl.optim.optimizer import Gradients


def _unit(count: int) -> int:
    """The least power of two that is at least `count`."""
    return 1 << max(count - 1, 0).bit_length()


class Accumulator:
    """Weights each batch by its number of examples, and sums in at least float32.

    The sums are kept divided by a power of two, which is exact, so that they cannot overflow.
    `format` names the gradients' format, where their dtype does not tell it.
    """

    def __init__(self, *, format: object = None) -> None:
        self._format = read_format(format)
        self._count = 0
        self._length = 0
        self._sums: dict[int, Array] = {}
        self._dtypes: dict[int, DType] = {}

    def add(self, grads: Gradients, count: int) -> None:
        """Adds the mean gradients of `count` examples. None counts as zeros."""
        count = read_count(count, "count", least=1)
        given = read_gradients(grads)
        self._check(given)
        unit = _unit(self._count + count)
        with np.errstate(all="ignore"), self._device_with(given).current(), self._arithmetic():
            if (shrink := _unit(self._count) / unit) < 1:
                for total in self._sums.values():
                    total *= shrink
            for index, grad in enumerate(given):
                if grad is not None:
                    term = grad.astype(compute_dtype(grad))
                    term *= count / unit
                    if index in self._sums:
                        self._sums[index] += term
                    else:
                        self._sums[index], self._dtypes[index] = term, grad.dtype
        self._count, self._length = self._count + count, len(given)

    def take(self) -> list[Array | None]:
        """The mean over all the examples, in the gradients' dtypes. It then starts afresh.

        An entry is None if it was None in every batch.
        """
        if not self._count:
            raise UsageError("there is nothing to take; call add first")
        means: list[Array | None] = [None] * self._length
        with np.errstate(all="ignore"), self._device_with([]).current(), self._arithmetic():
            for index, total in self._sums.items():
                total /= self._count / _unit(self._count)
                means[index] = self._stored(total, self._dtypes[index])
        self._count, self._sums, self._dtypes = 0, {}, {}
        return means

    def _arithmetic(self) -> AbstractContextManager[Any]:
        return computing_in(compute_format(self._format)) if self._format else nullcontext()

    def _stored(self, mean: Array, dtype: DType) -> Array:
        format = self._format or FORMAT_OF_DTYPE[dtype]
        rounded = mean if format in HARDWARE_FORMATS else converted(mean, format)
        return rounded.astype(dtype, copy=False)

    def _device_with(self, given: list[Array | None]) -> Device:
        earlier = [("an earlier one", total) for total in self._sums.values()]
        return common_device([*((f"gradient {at}", x) for at, x in enumerate(given)), *earlier[:1]])

    def _check(self, given: list[Array | None]) -> None:
        if self._count and len(given) != self._length:
            raise UsageError(f"got {len(given)} gradient(s), but earlier got {self._length}")
        for index, grad in enumerate(given):
            if grad is not None:
                format_in(grad, self._format, f"gradient {index}")
        for index, total in self._sums.items():
            grad, dtype = given[index], self._dtypes[index]
            if grad is not None and (grad.shape != total.shape or grad.dtype != dtype):
                raise UsageError(
                    f"gradient {index} is {grad.dtype} of shape {grad.shape}, "
                    f"but earlier was {dtype} of shape {total.shape}"
                )
