"""Builds and launches the kernels of the ops, and has those with a thread for each element.

The caller has entered the device.
"""

import math
import re
from collections.abc import Sequence
from functools import cache
from typing import Any, NamedTuple, cast

import numpy as np

from truestep.core.shapes import Shape
from truestep.impl.cuda.device import TYPES, CudaDevice, header
from truestep.impl.devices import Device
from truestep.impl.numbers import Array, DType

MOST_THREADS = 1024  # of a block
VECTOR_BYTES = 16
CAST_WIDTH = 4

ON_TEAMS = ("softmax", "norms")
_FIELD_TYPES = {"uint64": np.uint64, "int64": np.int64, "double": np.float64}


class Source(NamedTuple):
    text: str
    arguments: DType  # the struct that each of its kernels takes


@cache
def source(name: str, dtype: DType, width: int = 1) -> Source:
    """The file `name`.cuh for one dtype, with `width` elements to an access."""
    files = ("elements", *(("team",) if name in ON_TEAMS else ()), name)
    text = "".join(header(f"ops/{each}.cuh") for each in files)
    settings = (
        f"typedef {TYPES[dtype.name]} Stored;\n"
        f"constexpr int WIDTH = {width}, MOST_THREADS = {MOST_THREADS};\n"
    )
    return Source(settings + text, np.dtype(_fields(re.sub(r"//.*", "", text), "Arguments")))


def _fields(text: str, struct: str) -> list[tuple[str, type]]:
    """Those of a struct's base, and then its own. All have 8 bytes, so that none is padded."""
    ((base, body),) = re.findall(rf"struct {struct}(?: : (\w+))? {{(.*?)}};", text, re.DOTALL)
    lines = re.findall(r"(\w+) ([^;]+);", body)
    own = [(x.strip(), _FIELD_TYPES[kind]) for kind, names in lines for x in names.split(",")]
    return [*(_fields(text, base) if base else ()), *own]


THREADS = 256  # of a block, unless a team needs more


class BoundKernel:
    """A kernel with its grid and its numbers. A field that is given no value holds 0."""

    def __init__(
        self, device: Device, source: Source, name: str, blocks: int, threads: int, **numbers: Any
    ) -> None:
        self._launch = cast(CudaDevice, device).kernel(source.text, name)
        self._grid = blocks, threads
        self._struct = np.zeros(1, source.arguments)
        self._fields = self._struct[0]
        for field, number in numbers.items():
            self._fields[field] = number

    def __call__(self, **arrays: Any) -> None:
        """Each array is `packed`, or None."""
        for field, array in arrays.items():
            self._fields[field] = 0 if array is None else array.data.ptr
        self._launch(*self._grid, self._struct)


def _for_each(device: Device, source: Source, name: str, items: int, **numbers: Any) -> BoundKernel:
    """With a thread for each of one or more items."""
    return BoundKernel(device, source, name, -(-items // THREADS), THREADS, **numbers)


def packed(array: Any) -> Any:
    """In row order, and aligned for vector accesses. None stays None."""
    if array is None or (array.flags.c_contiguous and not array.data.ptr % VECTOR_BYTES):
        return array
    return array.copy()


def empty(device: Device, shape: Shape | int, dtype: DType | type) -> Array:
    """CuPy's pool makes this cheap, and keeps each stream's memory apart."""
    return cast(Array, device.xp.empty(shape, dtype))


def converted(device: Device, array: Array, dtype: DType) -> Array:
    """From one storage dtype to another, with one rounding. The same dtype gives `array` itself.

    CuPy's own casts flush float32's subnormals, and round float64 to bfloat16 twice.
    """
    if array.dtype == dtype:
        return array
    with device.current():
        out = empty(device, array.shape, dtype)
        if array.size:
            code, items = source("casts", array.dtype, CAST_WIDTH), -(-array.size // CAST_WIDTH)
            kernel = _for_each(device, code, f"to_{dtype.name}", items, size=array.size)
            kernel(input=packed(array), out=out)
    return out


def mended(device: Device, product: Array, weights: Array, seen: Array, values: Array) -> Array:
    """Keeps hidden infinities out of attention, without asking the host whether there are any.

    `product` is weights·values, with a weight of 0 for each term that is not `seen`.
    """
    (rows, width), out = product.shape[-2:], packed(product)
    if out.size:
        sizes = {"size": out.size, "rows": rows, "terms": seen.shape[-1], "width": width}
        kernel = _for_each(device, source("masking", out.dtype), "mend_product", out.size, **sizes)
        kernel(weights=packed(weights), seen=packed(seen), values=packed(values), out=out)
    return out  # type: ignore[no-any-return]


def scattered(device: Device, values: Array, shape: Shape, subscript: Sequence[Array]) -> Array:
    """`np.add.at` into zeros of `shape`, on its leading axes, with the same bits in every run."""
    out: Array = device.xp.zeros(shape, values.dtype)
    if values.size:
        rows = subscript[0]
        for length, index in zip(shape[1:], subscript[1:], strict=False):
            rows = rows * length + index
        rows, width = packed(rows).reshape(-1), math.prod(shape[len(subscript) :])
        code = source("scatter", values.dtype)
        kernel = _for_each(device, code, "scatter", values.size, count=rows.size, width=width)
        kernel(values=packed(values), out=out, index=rows, order=device.xp.argsort(rows))
    return out
