"""Source text for a reproduction, which needs the target's own library and nothing else."""

import itertools
import math
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from truestep.conformance.arrays import Array, bits, floats, is_discrete
from truestep.conformance.inputs.actions import Inject, Start
from truestep.conformance.inputs.layouts import SENTINEL, Placed


class Script(ABC):
    """Lines of Python for each thing that a run does. They keep the parameters in `params`."""

    @abstractmethod
    def start(self, start: Start) -> list[str]: ...

    @abstractmethod
    def step(self, grads: Sequence[Placed | None]) -> list[str]: ...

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


def numpy_imports(example: Placed) -> list[str]:
    array = example.array
    is_builtin = is_discrete(array) or (array.dtype.kind == "f" and array.itemsize > 1)
    return ["import numpy as np"] if is_builtin else ["import ml_dtypes", "import numpy as np"]


def numpy_source(placed: Placed) -> str:
    """An expression for the same values in the same layout."""
    dtype = placed.array.dtype
    module = "ml_dtypes" if len(numpy_imports(placed)) > 1 else "np"
    values = f"np.array({_flat(placed.array)}, {module}.{dtype}){_reshaped(placed.array)}"
    if placed.layout == "contiguous" or not placed.array.size:
        return values
    buffer = f"np.full({placed.buffer.size}, {SENTINEL}, {module}.{dtype})"
    where = f"{placed.offset * dtype.itemsize}, {placed.array.strides}"
    view = f"np.ndarray({placed.array.shape}, {module}.{dtype}, {buffer}, {where})"
    copy = "ceil" if is_discrete(placed.array) else "positive"  # which refuses booleans
    return f"np.{copy}({values}, out={view})"


def jax_source(placed: Placed) -> str:
    array = placed.array
    dtype = {"b": "bool", "i": "int"}.get(array.dtype.kind, f"jnp.{array.dtype}")
    return f"jnp.array({_flat(array)}, {dtype}){_reshaped(array)}"


def torch_source(placed: Placed) -> str:
    dtype = f"dtype=torch.{placed.array.dtype}"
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
