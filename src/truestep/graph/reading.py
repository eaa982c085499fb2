"""Checks and converts the arrays, seeds and labels that a caller hands in.

`what` names the argument in an error.
"""

from typing import Any

import numpy as np

from truestep.core import attributes as read
from truestep.core.backend import Backend, Tensor
from truestep.core.errors import UsageError, summarize
from truestep.core.options import rational
from truestep.core.shapes import Shape
from truestep.core.signatures import check_discrete
from truestep.graph.layouts import check_device, is_on_gpu, on_host, to_device
from truestep.graph.nodes import Kind, TensorType

Seed = int | np.random.Generator
_INT64 = np.dtype(np.int64)

_KIND_OF_DTYPE: dict[str, Kind] = {"i": "index", "u": "index", "b": "mask"}


def shape_of(values: Any, what: str) -> Shape:
    if is_on_gpu(values):
        return tuple(values.shape)
    try:
        return np.asarray(values).shape
    except UsageError:
        raise
    except (RuntimeError, TypeError, ValueError) as error:
        if hasattr(values, "dtype"):  # such as a torch tensor that requires a gradient
            raise UsageError(f"{what} does not convert to NumPy: {summarize(error)}") from None
        raise UsageError(f"{what} is not a number or a rectangular array") from None


def dtype_of(array: Any) -> np.dtype[Any]:
    return np.dtype((array if is_on_gpu(array) else np.asarray(array)).dtype)


def read_reals(values: Any, what: str) -> Tensor:
    """A private copy of real numbers, none of them rounded."""
    shape_of(values := on_host(values), what)
    array = np.array(values) if hasattr(values, "dtype") else np.array(values, dtype=object)
    if array.dtype.kind in "ObcSU":
        for each in array.flat:
            if not isinstance(each, float | np.floating):
                rational(each, what if array.ndim == 0 else f"each element of {what}")
    return array


def read_discrete(values: Any, kind: str, what: str) -> Tensor:
    """An index as int64, or a mask as bool."""
    if type(values) is np.ndarray and values.dtype is _INT64 and kind == "index":
        return values
    shape_of(values, what)
    array = values if is_on_gpu(values) else np.asarray(values)
    check_discrete(array, kind, what)
    return array.astype(bool if kind == "mask" else _INT64, copy=False)


def read_input(backend: Backend, values: Any, shape: Shape, kind: str, what: str) -> Tensor:
    """As `read_tensor`, but an array must be on the backend's device."""
    check_device(backend, values, what)
    tensor = read_tensor(backend, values, shape, kind, what)
    return tensor if kind == "real" else to_device(backend, tensor)


def read_tensor(backend: Backend, values: Any, shape: Shape, kind: str, what: str) -> Tensor:
    """`values` as the backend holds them. The result may be the caller's own array."""
    # The shape comes first, since converting a wrong input can take long.
    given = values.shape if type(values) is np.ndarray else shape_of(values, what)
    if given != shape:
        raise UsageError(f"{what} has shape {given}, but must have shape {shape}")
    if kind != "real":
        return read_discrete(values, kind, what)
    try:
        return backend.tensor(values)
    except UsageError as error:
        raise UsageError(f"{what}: {error}") from None


def read_seed(seed: Seed) -> np.random.Generator:
    if isinstance(seed, np.random.Generator):
        return seed
    if read.integer("a seed that is no NumPy Generator", seed) < 0:
        raise UsageError(f"a seed must be at least 0, not {seed}")
    return np.random.default_rng(seed)


def read_label(label: Any) -> str:
    if not isinstance(label, str) or not label:
        raise UsageError(f"a name must be text that is not empty, not {label!r}")
    return str(label)


def type_of(values: Any, what: str) -> TensorType:
    """An array of integers is an index, and one of booleans a mask. Python's numbers are real."""
    shape = shape_of(values, what)
    if not hasattr(values, "dtype"):
        read_reals(values, what)
        return TensorType(shape)
    return TensorType(shape, _KIND_OF_DTYPE.get(dtype_of(values).kind, "real"))
