"""Other libraries' arrays as NumPy arrays, bit for bit."""

from collections.abc import Mapping
from typing import Any, TypeAlias

import numpy as np

from truestep.core.errors import UsageError
from truestep.core.formats import NAMED_FORMATS, Format, format_of
from truestep.impl.devices import device_of, to_host

Array: TypeAlias = np.ndarray[Any, Any]


def to_numpy(array: Any, what: str) -> Array:
    """A NumPy, CuPy, torch or jax array. The result may share its memory."""
    if isinstance(array, np.ndarray | np.generic):
        return np.asarray(array)
    if hasattr(array, "detach"):
        return _from_torch(array, what)
    if device_of(array):
        return np.asarray(to_host(array))
    if hasattr(array, "__array__"):
        return np.asarray(array)
    raise UsageError(f"{what} must be an array, not {type(array).__name__}")


def _from_torch(tensor: Any, what: str) -> Array:
    import torch

    if tensor.layout != torch.strided:
        raise UsageError(f"{what} must be a dense tensor, not {tensor.layout}")
    tensor = tensor.detach().cpu().resolve_neg()
    name = str(tensor.dtype).removeprefix("torch.")
    if name == "complex32":
        raise UsageError(f"{what} has dtype complex32, which NumPy lacks")
    if name not in NAMED_FORMATS or tensor.element_size() > 2:
        return np.asarray(tensor.numpy(force=True))
    # torch hands NumPy no bfloat16 or float8, so the bits go across as integers.
    bits = tensor.view(torch.int16 if tensor.element_size() == 2 else torch.int8)
    return np.asarray(bits.numpy(force=True).view(NAMED_FORMATS[name].dtype))


def common_format(arrays: Mapping[str, Array]) -> Format:
    (first, format), *others = ((name, format_of(each, name)) for name, each in arrays.items())
    for name, other in others:
        if other != format:
            raise UsageError(f"{name} has dtype {other}, but {first} has dtype {format}")
    return format


def is_on_gpu(*arrays: Any) -> bool:
    """For arrays of any library, or None."""
    # jax says "gpu" of its device, torch "cuda", and CuPy "<CUDA Device 0>".
    devices = [getattr(each, "device", "") for each in arrays]
    return any(
        getattr(x, "platform", "") == "gpu" or str(x).startswith(("cuda", "<CUDA")) for x in devices
    )


def is_real(array: Array) -> bool:
    return array.dtype.name in NAMED_FORMATS


def is_discrete(array: Array) -> bool:
    """Whether it is an index or a mask."""
    return array.dtype.kind in "iub"


def bits(array: Array) -> Array:
    """The same memory as unsigned integers, under which a NaN equals itself."""
    return array.view(f"u{array.itemsize}")


def floats(array: Array) -> Array:
    """The same values in float64, which holds every array format exactly."""
    with np.errstate(invalid="ignore"):
        return np.asarray(array, dtype=np.float64)


def same_values(left: Array, right: Array) -> bool:
    if left.dtype == right.dtype and np.array_equal(bits(left), bits(right)):
        return True
    return np.array_equal(floats(left), floats(right), equal_nan=True)
