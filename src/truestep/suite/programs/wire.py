"""How values are written in the protocol and in a file of vectors."""

import json
from collections.abc import Mapping
from fractions import Fraction
from typing import Any

import numpy as np

from truestep.core.formats import Format
from truestep.judge.arrays import Array, bits, is_discrete

PROTOCOL = 1


def line_of(fields: Mapping[str, Any]) -> str:
    """With no space outside strings, so that a reader can find a key by searching for its text."""
    return json.dumps({key: _plain(x) for key, x in fields.items()}, separators=(",", ":"))


def _plain(value: Any) -> Any:
    if isinstance(value, float | Fraction):
        value = np.array(float(value))
    if not isinstance(value, np.ndarray):
        return value
    return value.astype(np.int64).ravel().tolist() if is_discrete(value) else patterns(value)


def patterns(array: Array) -> str:
    """The bits of each element in row-major order, as hexadecimal words."""
    return bits(array).astype(f">u{array.itemsize}").tobytes().hex(" ", array.itemsize)


def read_patterns(text: Any, format: Format, count: int) -> Array:
    """Raises ValueError, in words that follow the name of the field."""
    if not isinstance(text, str):
        raise ValueError("is not a string of bit patterns")
    words, size = text.split(), format.dtype.itemsize
    if len(words) != count:
        raise ValueError(f"has {len(words)} element(s), not {count}")
    try:
        values = np.frombuffer(bytes.fromhex(text), f">u{size}").astype(f"u{size}")
    except ValueError:
        values = None
    width = 1 + format.exponent_bits + format.fraction_bits
    if values is None or set(map(len, words)) - {2 * size} or int(values.max(initial=0)) >> width:
        raise ValueError(f"does not hold {format} patterns of {2 * size} hexadecimal digits each")
    return values.view(format.dtype)
