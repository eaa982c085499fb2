"""What is done to gradients before a step: clipping, accumulation and dynamic loss scaling."""

from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from fractions import Fraction
from functools import reduce
from operator import and_
from typing import Any

import gmpy2
import numpy as np

from truestep.core.errors import UsageError
from truestep.core.formats import HARDWARE_FORMATS, Format
from truestep.core.options import rational
from truestep.core.recipes import is_emulated
from truestep.impl.devices import CPU, Device, common_device, device_of, to_host
from truestep.impl.holding import (
    FORMAT_OF_DTYPE,
    OBJECT,
    computing_in,
    converted,
    each,
    holder,
    is_finite,
)
from truestep.impl.numbers import QUAD, QUAD_SCALAR, Array, DType, scalar
from truestep.impl.optim.arguments import (
    Unscaled,
    check_version,
    compute_dtype,
    compute_format,
    field,
    format_in,
    gradients_device,
    listed,
    read_count,
    read_format,
    read_gradients,
    read_positive,
)
from truestep.impl.optim.combined import Combined
from truestep.impl.optim.first_order import FirstOrder
from truestep.impl.optim.optimizer import Gradients, Optimizer
from truestep.impl.overlap import Footprint, overlaps_itself

_SAFE = 2.0**-900  # from here up, what underflow takes from a double's sum or factor cannot show
_BLOCK = 2**13  # elements widened at a time, which stay in the cache
_GPU_BLOCK = 2**24


def clip_grad_norm(grads: Gradients, max_norm: float, *, format: object = None) -> float:
    """Returns the norm n of all the gradients, and scales them in place by max_norm/n if n is more.

    None entries are skipped. If an element is not finite, nor is n, and nothing is changed.
    `format` names the gradients' format, where their dtype does not tell it.
    """
    read_positive(max_norm, "max_norm")
    given = listed(grads, "grads")
    device = gradients_device(given)
    held = _writable(given, named := read_format(format))
    limit = rational(max_norm, "max_norm")
    with np.errstate(all="ignore"), device.current():
        if named and holder(named) == OBJECT:
            return _clip_objects([grad for grad, _ in held], limit, named)
        return _clip(held, limit)


def _clip(held: Sequence[tuple[Array, Format]], max_norm: Fraction) -> float:
    arrays = [grad for grad, _ in held]
    wide = QUAD if any(each.dtype == QUAD for each in arrays) else np.dtype(np.float64)
    limit = scalar(max_norm, wide)
    root, exponent = _norm(arrays, wide)
    norm = np.ldexp(root, exponent)
    if np.isfinite(root) and norm > limit:
        fraction, limit_exponent = np.frexp(limit)
        fraction, shift = np.frexp(fraction / root)
        for grad, format in held:
            scaled = grad.astype(np.float64) if is_emulated(format) else grad
            _scale(scaled, fraction, int(shift + limit_exponent - exponent), wide)
            if scaled is not grad:
                grad[...] = converted(scaled, format)
    return float(norm)


def _clip_objects(arrays: Sequence[Array], max_norm: Fraction, format: Format) -> float:
    """Their arithmetic has the range for any square."""
    with computing_in(compute_format(format)):
        norm = gmpy2.sqrt(sum(np.sum(grad * grad) for grad in arrays))
        if gmpy2.is_finite(norm) and norm > max_norm:
            for grad in arrays:
                grad[...] = converted(np.asarray(grad * (max_norm / norm), object), format)
        return float(norm)


def _writable(given: list[Any], format: Format | None) -> list[tuple[Array, Format]]:
    """The gradients that have elements, if each can be scaled once and on its own."""
    present = {index: x for index, x in enumerate(read_gradients(given)) if x is not None}
    for index, grad in present.items():
        if isinstance(given[index], (np.generic, QUAD_SCALAR, gmpy2.mpfr)):
            raise UsageError(f"gradient {index} is a NumPy scalar; make it an array of rank 0")
        if (device_of(grad) is CPU and not grad.flags.writeable) or overlaps_itself(grad):
            raise UsageError(f"gradient {index} is read-only or overlaps itself; pass a copy")
    if pair := Footprint(list(present.values())).overlapping_pair():
        first, second = (list(present)[at] for at in pair)
        raise UsageError(f"gradients {first} and {second} overlap in memory; pass a copy")
    held = [(x, format_in(x, format, f"gradient {index}")) for index, x in present.items()]
    return [each for each in held if each[0].size]


def _widened(array: Array, wide: DType) -> Array:
    # ml_dtypes has no cast to binary128.
    return array if array.dtype == wide else array.astype(np.float64).astype(wide, copy=False)


def _sum_of_squares(arrays: Sequence[Array], wide: DType, shift: int) -> Any:
    total = scalar(0.0, wide)
    for flat in (x.ravel("K") for x in arrays):
        length = _BLOCK if device_of(flat) is CPU else _GPU_BLOCK
        for start in range(0, flat.size, length):
            block = _widened(flat[start : start + length], wide)
            block = np.ldexp(block, shift) if shift else block
            total = (np.sum(block * block) if wide == QUAD else np.dot(block, block)) + total
    return to_host(total)


def _norm(arrays: Sequence[Array], wide: DType) -> tuple[Any, int]:
    """The norm as a number and a power of two, which together cannot overflow."""
    total, exponent = _sum_of_squares(arrays, wide, 0), 0
    if arrays and (total < _SAFE or total == np.inf):
        peak = max(to_host(np.abs(_widened(each, wide)).max()) for each in arrays)
        exponent = int(np.frexp(peak)[1]) if np.isfinite(peak) else 0
        total = _sum_of_squares(arrays, wide, -exponent)
    return np.sqrt(total), exponent


def _scale(grad: Array, fraction: Any, exponent: int, wide: DType) -> None:
    """By fraction·2^exponent, which is below 1 and may be too small for a number of its own."""
    if grad.dtype != QUAD:
        fraction, wide = np.float64(float(fraction)), np.dtype(np.float64)
    if (factor := np.ldexp(fraction, exponent)) >= _SAFE and device_of(grad) is CPU:
        np.multiply(grad, factor, out=grad, casting="unsafe")
    else:
        grad[...] = np.ldexp(_widened(grad, wide) * fraction, exponent)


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

    def step(self, optimizer: Optimizer | Combined, scaled_grads: Gradients) -> bool:
        """Whether it stepped. If a gradient is not finite, the optimizer is left as it was."""
        if not isinstance(optimizer, FirstOrder | Combined):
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
