"""Source text for a reproduction, which needs the target's own library and nothing else."""

import itertools
import math
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from truestep.adapters.devices import current_device
from truestep.adapters.inputs.actions import Inject, Start
from truestep.adapters.inputs.layouts import SENTINEL, GuardedArray
from truestep.judge.arrays import Array, bits, floats, is_discrete

_CUPY_IMPORTS = {
    "cpu": [],
    "cuda": ["import cupy"],
    "cuda-host": ["from truestep.impl.cuda.host import namespace as cupy"],
}


class Script(ABC):
    """Lines of Python for each thing that a run does. They keep the parameters in `params`."""

    @abstractmethod
    def start(self, start: Start) -> list[str]: ...

    @abstractmethod
    def step(self, grads: Sequence[GuardedArray | None]) -> list[str]: ...

    @abstractmethod
    def inject(self, late: Inject) -> list[str]: ...

    @abstractmethod
    def set_rate(self, rate: float) -> list[str]: ...

    @abstractmethod
    def zero_params(self) -> list[str]: ...

    @abstractmethod
    def state(self, tensor: int, name: str | None) -> str:
        """An expression for one buffer of a tensor, or for its whole state."""

    def switch(self, mode: str) -> list[str]:
        raise AssertionError("this target has no modes")

    def reload(self) -> list[str]:
        raise AssertionError("this target is never reloaded")


def keywords_source(keywords: Mapping[str, Any]) -> str:
    return "".join(f", {name}={literal(value)}" for name, value in keywords.items())


def literal(value: Any) -> str:
    is_special = isinstance(value, float) and not math.isfinite(value)
    return f"float('{value}')" if is_special else repr(value)


def call_source(function: str, positional: Sequence[str], named: Mapping[str, str]) -> str:
    """The arguments are source text already."""
    return f"{function}({', '.join([*positional, *map('='.join, named.items())])})"


def numpy_imports(*examples: GuardedArray) -> list[str]:
    dtypes = ["import ml_dtypes"] * any(_dtype_module(x.array) == "ml_dtypes" for x in examples)
    return [*dtypes, "import numpy as np", *_CUPY_IMPORTS[current_device()]]


def _dtype_module(array: Array) -> str:
    is_builtin = is_discrete(array) or (array.dtype.kind == "f" and array.itemsize > 1)
    return "np" if is_builtin else "ml_dtypes"


def numpy_source(placed: GuardedArray) -> str:
    """An expression for the same values in the same layout. On a GPU it is a CuPy array."""
    if placed.layout == "expanded":
        library = "np" if current_device() == "cpu" else "cupy"
        return f"{library}.broadcast_to({numpy_source(placed.cell)}, {placed.array.shape})"
    dtype, module = placed.array.dtype, _dtype_module(placed.array)
    values = f"np.array({_flat(placed.array)}, {module}.{dtype}){_reshaped(placed.array)}"
    if placed.layout == "contiguous" or not placed.array.size:
        return moved_source(values)
    buffer = f"np.full({placed.buffer.size}, {SENTINEL}, {module}.{dtype})"
    where = f"{placed.offset * dtype.itemsize}, {placed.array.strides}"
    view = f"np.ndarray({placed.array.shape}, {module}.{dtype}, {buffer}, {where})"
    copy = "ceil" if is_discrete(placed.array) else "positive"  # which refuses booleans
    filled = f"np.{copy}({values}, out={view})"
    if current_device() == "cpu":
        return filled
    return moved_source(f"{filled}.base") + view_source(placed)


def moved_source(values: str) -> str:
    """An expression for a NumPy array, on the device."""
    return values if current_device() == "cpu" else f"cupy.asarray({values})"


def view_source(placed: GuardedArray) -> str:
    """The subscripts and calls that take the array out of its buffer."""
    shape, size, first = placed.array.shape, placed.array.size, placed.offset
    if size and shape and placed.layout == "strided":
        rows = (*shape[:-1], 2 * shape[-1] + 1)
        return f"[{first}:{first + math.prod(rows)}].reshape({rows})[..., :-1:2]"
    if size and shape and placed.layout == "reversed":
        backwards = ", ".join(["::-1"] * len(shape))
        return f"[{first - size + 1}:{first + 1}].reshape({shape})[{backwards}]"
    if placed.layout == "transposed":
        return f"[{first}:{first + size}].reshape({shape[::-1]}).T"
    return f"[{first}:{first + size}].reshape({shape})"


def torch_device() -> str:
    """The last argument of a call that makes a tensor."""
    return "" if current_device() == "cpu" else f", device={current_device()!r}"


def jax_source(placed: GuardedArray) -> str:
    array = placed.array
    dtype = {"b": "bool", "i": "int"}.get(array.dtype.kind, f"jnp.{array.dtype}")
    return f"jnp.array({_flat(array)}, {dtype}){_reshaped(array)}"


def torch_source(placed: GuardedArray) -> str:
    if placed.layout == "expanded":
        return f"{torch_source(placed.cell)}.expand({placed.array.shape})"
    dtype = f"dtype=torch.{placed.array.dtype}{torch_device()}"
    values = f"torch.tensor({_flat(placed.array)}, {dtype}){_reshaped(placed.array)}"
    if placed.layout == "contiguous" or not placed.array.size:
        return values
    buffer = f"torch.full(({placed.buffer.size},), {SENTINEL}, {dtype})"
    view = f"as_strided({placed.array.shape}, {placed.strides}, {placed.offset})"
    return f"{buffer}.{view}.copy_({values})"


def _reshaped(array: Array) -> str:
    return "" if array.ndim == 1 else f".reshape({array.shape})"


def _flat(array: Array) -> str:
    """The flat values, with a repeating pattern or long runs of one value written once."""
    flat = np.ravel(array)
    keys, size = bits(flat), flat.size
    for period in range(1, min(size // 2, 32) + 1):
        if size > 4 and np.array_equal(keys[period:], keys[:-period]):
            whole = f"{_listed(flat[:period])} * {size // period}"
            return f"{whole} + {_listed(flat[: size % period])}" if size % period else whole
    starts = [0, *(np.flatnonzero(keys[1:] != keys[:-1]) + 1).tolist(), size]
    if size > 4 * len(starts):
        runs = itertools.pairwise(starts)
        return " + ".join(f"{_listed(flat[a : a + 1])} * {b - a}" for a, b in runs)
    return _listed(flat)


def _listed(values: Array) -> str:
    if is_discrete(values):
        return repr(values.tolist())
    return f"[{', '.join(map(literal, floats(values).tolist()))}]"
