"""Tensors as text. No digit comes by way of a double."""

import math
from decimal import MAX_EMAX, MIN_EMIN, Context
from fractions import Fraction
from typing import Any

import numpy as np

from truestep.core.backend import Backend, Tensor
from truestep.core.formats import Format

LONGEST_RATIO = 2048  # bits; past them, the leading digits say more
BRIEF = 4  # elements


def tensor_text(backend: Backend, tensor: Tensor, kind: str, prefix: str = "") -> str:
    """As NumPy lays an array out, for a line that starts with `prefix`."""
    if not tensor.ndim:
        return _element(backend, tensor, kind, 0)
    # Laying out the positions converts only the elements that are shown.
    positions = np.arange(tensor.size).reshape(tensor.shape)
    formatter: Any = {"all": lambda at: _element(backend, tensor, kind, at)}
    return np.array2string(positions, 100, separator=", ", prefix=prefix, formatter=formatter)


def brief_text(backend: Backend, tensor: Tensor, kind: str) -> str:
    """The first few elements, on one line."""
    shown = ", ".join(_element(backend, tensor, kind, at) for at in range(min(tensor.size, BRIEF)))
    return f"[{shown}{', ...' * (tensor.size > BRIEF)}]" if tensor.ndim else shown


def number_text(number: Any, format: Format | None) -> str:
    """A ratio if it is exact. In a format, enough digits to tell it from its neighbours."""
    if not isinstance(number, Fraction):
        return str(number)
    if format is not None:
        return _decimal(number, math.ceil(format.precision * math.log10(2)) + 1)
    is_short = number.numerator.bit_length() + number.denominator.bit_length() <= LONGEST_RATIO
    return str(number) if is_short else f"~{_decimal(number, 40)}"


def _element(backend: Backend, tensor: Tensor, kind: str, position: int) -> str:
    element = tensor.flat[position : position + 1]
    if kind != "real":
        return str(element[0])
    return number_text(backend.rationals(element)[0], backend.format)


def _decimal(number: Fraction, digits: int) -> str:
    context = Context(prec=digits, Emin=MIN_EMIN, Emax=MAX_EMAX)
    return f"{context.divide(number.numerator, number.denominator):g}"
