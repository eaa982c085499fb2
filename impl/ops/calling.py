"""What surrounds every op's arithmetic: checks, widening, and one rounding at the end.

An op is written on arrays that are already checked and in the compute dtype. The decorators here
give it its public form, and find its signature by its name.
"""

import inspect
from collections.abc import Callable, Sequence
from functools import wraps
from typing import Any, TypeVar, cast

import numpy as np

from truestep.core.errors import UsageError
from truestep.core.op_table import OPS
from truestep.core.shapes import Shape
from truestep.core.signatures import OpSignature
from truestep.impl.numbers.dtypes import COMPUTE_DTYPE, Array, DType, float_array

Forward = TypeVar("Forward", bound=Callable[..., Array])
Vjp = TypeVar("Vjp", bound=Callable[..., tuple[Array, ...]])


class _Arguments:
    """Splits the arguments of a call into checked arrays and attributes."""

    def __init__(self, function: Callable[..., Any], op: OpSignature, leading: int) -> None:
        self._name = function.__name__
        self._signature = inspect.signature(function)
        self._op = op
        self._arrays = list(self._signature.parameters)[: leading + len(op.inputs)]

    def read(self, args: Sequence[Any], kwargs: Any) -> tuple[list[Array], dict[str, Any]]:
        attributes: dict[str, Any] = {}
        if kwargs or len(args) != len(self._arrays):
            attributes = self._bind(args, kwargs)
            args = [attributes.pop(name) for name in self._arrays]
        arrays = []
        for name, value in zip(self._arrays, args, strict=True):
            arrays.append(float_array(value, f"{self._name}: {name}"))
            if value.dtype != arrays[0].dtype:
                raise UsageError(
                    f"{self._name}: {self._arrays[0]} has dtype {arrays[0].dtype}, "
                    f"but {name} has {value.dtype}"
                )
        return arrays, attributes

    def _bind(self, args: Sequence[Any], kwargs: Any) -> dict[str, Any]:
        self._op.resolve({name: kwargs[name] for name in kwargs if name not in self._arrays})
        try:
            return self._signature.bind(*args, **kwargs).arguments
        except TypeError as error:
            raise UsageError(f"{self._name}: {error}") from None


def _widened(arrays: Sequence[Array]) -> list[Array]:
    return [each.astype(COMPUTE_DTYPE[each.dtype], copy=False) for each in arrays]


def _rounded(value: Array, dtype: DType, taken: Sequence[Array]) -> Array:
    """`value` in `dtype`, as a writable array that shares no memory with those in `taken`."""
    result = np.asarray(value, dtype)
    if not result.flags.writeable or any(np.may_share_memory(result, each) for each in taken):
        return result.copy()
    return result


def _unbroadcast(value: Array, shape: Shape) -> Array:
    """Sums `value` over the axes along which an input of `shape` was repeated."""
    if value.shape == shape:
        return value
    padded = (1,) * (value.ndim - len(shape)) + shape
    axes = tuple(axis for axis, length in enumerate(padded) if length != value.shape[axis])
    return np.asarray(np.add.reduce(value, axes, keepdims=True)).reshape(shape)


def forward(function: Forward) -> Forward:
    op = OPS[function.__name__]
    arguments = _Arguments(function, op, leading=0)

    @wraps(function)
    def call(*args: Any, **kwargs: Any) -> Array:
        inputs, attributes = arguments.read(args, kwargs)
        op.output_shape([each.shape for each in inputs], attributes)
        with np.errstate(all="ignore"):
            return _rounded(function(*_widened(inputs), **attributes), inputs[0].dtype, inputs)

    return cast(Forward, call)


def vjp(function: Vjp) -> Vjp:
    """`function` may leave its results broadcast; they are summed to their inputs' shapes."""
    op = OPS[function.__name__.removesuffix("_vjp")]
    arguments = _Arguments(function, op, leading=1)

    @wraps(function)
    def call(*args: Any, **kwargs: Any) -> tuple[Array, ...]:
        arrays, attributes = arguments.read(args, kwargs)
        cotangent, *inputs = arrays
        op.check_cotangent(cotangent.shape, [each.shape for each in inputs], attributes)
        results: list[Array] = []
        with np.errstate(all="ignore"):
            for value, input in zip(function(*_widened(arrays), **attributes), inputs, strict=True):
                summed = _unbroadcast(value, input.shape)
                results.append(_rounded(summed, input.dtype, arrays + results))
        return tuple(results)

    return cast(Vjp, call)
