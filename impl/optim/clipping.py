"""Clipping by the norm of all the gradients together."""

from collections.abc import Sequence
from fractions import Fraction
from typing import Any

import gmpy2
import numpy as np

from truestep.core.errors import UsageError
from truestep.core.formats import Format
from truestep.core.options import rational
from truestep.core.recipes import is_emulated
from truestep.impl.devices import CPU, device_of, to_host
from truestep.impl.holding import OBJECT, computing_in, converted, holder
from truestep.impl.numbers import QUAD, QUAD_SCALAR, Array, DType, scalar
from truestep.impl.optim.checks import (
    compute_format,
    format_in,
    gradients_device,
    read_format,
    read_gradients,
    read_positive,
)
from truestep.impl.optim.groups import listed
from truestep.impl.optim.optimizer import Gradients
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
    for flat in (each.ravel("K") for each in arrays):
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
