"""An array that behaves as CuPy's does, on NumPy's memory, and refuses what CuPy's refuses.

Where CuPy would go on in silence, as with an index out of range, this raises.
"""

import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial, partialmethod
from types import SimpleNamespace
from typing import Any

import numpy as np

from truestep.impl.cuda.host import known

_SCALARS = (bool, int, float, np.generic)
_FLUSHED = (np.dtype(np.float32), known.BFLOAT16)
_SMALLEST_NORMAL = 2.0**-126

counts = SimpleNamespace(synchronizations=0)  # how often the host would have waited for a GPU


class ndarray:
    __slots__ = ("__weakref__", "_memory")
    __array_priority__ = 100

    def __init__(self, memory: Any) -> None:
        self._memory = np.asarray(memory)
        if self._memory.dtype not in known.DTYPES:
            raise ValueError(f"Unsupported dtype {self._memory.dtype}")

    @property
    def data(self) -> SimpleNamespace:
        return SimpleNamespace(ptr=self._memory.ctypes.data if self._memory.size else 0)

    @property
    def flags(self) -> SimpleNamespace:
        return SimpleNamespace(**{x: getattr(self._memory.flags, x) for x in known.FLAGS})

    def get(self) -> Any:
        counts.synchronizations += 1
        return self._memory.copy()

    @np.errstate(all="ignore")
    def astype(self, dtype: Any, order: Any = "K", *, copy: bool = True) -> "ndarray":
        if self._memory.dtype == dtype:
            same = self._memory.astype(dtype, order, copy=copy)
            return self if same is self._memory else ndarray(same)
        is_by_float32 = np.dtype(dtype) == known.BFLOAT16  # so a float64 is rounded twice
        source = self._memory.astype(np.float32) if is_by_float32 else self._memory
        return ndarray(_flushed(_flushed(source).astype(dtype, order)))

    def reshape(self, *shape: Any) -> "ndarray":
        return ndarray(self._memory.reshape(*shape))

    def transpose(self, *axes: Any) -> "ndarray":
        return ndarray(self._memory.transpose(*axes))

    def __getattr__(self, name: str) -> Any:
        if name in known.ATTRIBUTES:
            value = getattr(self._memory, name)
            return ndarray(value) if isinstance(value, np.ndarray) else value
        if name in known.METHODS:
            return partial(self._method, name)
        if name in known.REDUCTIONS or name in ("dot", "argsort"):
            return partial(call_function, name, self)
        raise AttributeError(f"'ndarray' object has no attribute {name!r}")

    def _method(self, name: str, *args: Any, **kwargs: Any) -> Any:
        check_arguments(name, known.METHODS[name], args, kwargs)
        return _wrapped(getattr(self._memory, name)(*args, **kwargs))

    def __len__(self) -> int:
        return len(self._memory)

    def __iter__(self) -> Iterator["ndarray"]:
        return (self[at] for at in range(len(self)))

    def __getitem__(self, subscript: Any) -> "ndarray":
        return ndarray(self._memory[_subscript(subscript)])

    @np.errstate(all="ignore")
    def __setitem__(self, subscript: Any, value: Any) -> None:
        self._memory[_subscript(subscript)] = _operand(value)

    def __array__(self, *args: Any, **kwargs: Any) -> Any:
        raise TypeError("Implicit conversion to a NumPy array is not allowed; use `.get()`")

    def __array_ufunc__(self, ufunc: Any, method: str, *inputs: Any, **kwargs: Any) -> Any:
        if method != "__call__" or ufunc.__name__ not in known.UFUNCS:
            return NotImplemented
        if "out" in kwargs:
            (kwargs["out"],) = kwargs["out"]
        return call_ufunc(ufunc.__name__, *inputs, **kwargs)

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        if function.__name__ not in known.FUNCTIONS:
            return NotImplemented
        return call_function(function.__name__, *args, **kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        return ndarray, (self.get(),)

    def _on_host(self, read: Callable[..., Any], *args: Any) -> Any:
        return read(self.get(), *args)

    def _apply(self, name: str, *others: Any) -> "ndarray":
        return call_ufunc(name, self, *others)

    def _apply_reflected(self, name: str, other: Any) -> "ndarray":
        return call_ufunc(name, other, self)

    def _apply_in_place(self, name: str, other: Any) -> "ndarray":
        return call_ufunc(name, self, other, out=self)

    __hash__ = None  # type: ignore[assignment]


def _define_operators() -> None:
    def define(name: str, method: Callable[..., Any], argument: Any) -> None:
        setattr(ndarray, name, partialmethod(method, argument))

    binary = {"add": "add", "sub": "subtract", "mul": "multiply", "truediv": "divide"}
    binary |= {"floordiv": "floor_divide", "mod": "remainder", "pow": "power", "matmul": "matmul"}
    binary |= {"and": "bitwise_and", "or": "bitwise_or", "xor": "bitwise_xor"}
    plain = {"lt": "less", "le": "less_equal", "gt": "greater", "ge": "greater_equal"}
    plain |= {"eq": "equal", "ne": "not_equal", "neg": "negative", "abs": "absolute"}
    for name, ufunc in (binary | plain | {"invert": "invert"}).items():
        define(f"__{name}__", ndarray._apply, ufunc)
    for name, ufunc in binary.items():
        define(f"__r{name}__", ndarray._apply_reflected, ufunc)
        if name != "matmul":
            define(f"__i{name}__", ndarray._apply_in_place, ufunc)
    for read in (bool, int, float, str, repr, format):
        define(f"__{read.__name__}__", ndarray._on_host, read)
    for name in ("item", "tolist", "tobytes"):
        define(name, ndarray._on_host, operator.methodcaller(name))


_define_operators()


@np.errstate(all="ignore")
def call_ufunc(name: str, *inputs: Any, out: ndarray | None = None, dtype: Any = None) -> ndarray:
    ufunc, operands = getattr(np, name), [_operand(each) for each in inputs]
    for each in operands:
        if isinstance(each, np.ndarray) and each.dtype.char not in known.UFUNCS[name]:
            raise TypeError(f"Wrong type of arguments for {name}: {each.dtype}")
    if len(inputs) != ufunc.nin or not isinstance(out, ndarray | None):
        raise TypeError(f"Wrong arguments for {name}")
    result = _flushed(ufunc(*map(_flushed, operands), dtype=dtype))
    if out is None:
        return ndarray(result)
    np.copyto(out._memory, result)
    return out


@np.errstate(all="ignore")
def call_function(name: str, *args: Any, **kwargs: Any) -> Any:
    check_arguments(name, known.FUNCTIONS[name], args, kwargs)
    firsts = args[0] if name in ("concatenate", "stack") else args[:1]
    if not all(isinstance(each, ndarray) for each in firsts):
        raise TypeError(f"{name} takes CuPy arrays")
    operands = [_argument(each) for each in args]
    if name not in known.MOVERS and any(_dtype(x) == known.BFLOAT16 for x in operands):
        raise TypeError(f"CuPy has no bfloat16 loop for {name}")
    if name in known.REDUCTIONS or name == "dot":
        return ndarray(_flushed(getattr(np, name)(*map(_flushed, operands), **kwargs)))
    result = getattr(np, name)(*operands, **kwargs)
    if name == "empty_like":
        return undefined(result)
    return result if result is None or name == "may_share_memory" else ndarray(result)


def check_arguments(
    name: str, parameters: str, args: Sequence[Any], kwargs: Mapping[str, Any]
) -> None:
    if len(args) > len(parameters.partition("*")[0].split()):
        raise TypeError(f"{name}() takes fewer positional arguments")
    if unknown := set(kwargs) - set(parameters.split()):
        raise TypeError(f"{name}() got an unexpected keyword argument {unknown.pop()!r}")


def undefined(memory: Any) -> ndarray:
    """New memory with all bits set, which is NaN, so that reading it too early shows."""
    memory.view(f"u{memory.itemsize}").fill(256**memory.itemsize - 1)
    return ndarray(memory)


def _dtype(value: Any) -> Any:
    return getattr(value, "dtype", np.dtype(object))


def _flushed(value: Any) -> Any:
    """CuPy compiles its own kernels to read and write float32's subnormals as zero."""
    if _dtype(value) not in _FLUSHED:
        return value
    flushed = np.array(value)
    flushed[np.abs(flushed.astype(np.float32)) < _SMALLEST_NORMAL] *= 0
    return flushed


def _operand(value: Any) -> Any:
    if isinstance(value, ndarray):
        return value._memory
    if not isinstance(value, _SCALARS):
        raise TypeError(f"Unsupported type {type(value)}")
    return value


def _argument(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return type(value)(map(_argument, value))
    return _operand(value) if isinstance(value, ndarray | np.ndarray) else value


def _wrapped(value: Any) -> Any:
    return None if value is None else ndarray(value)


def _subscript(subscript: Any) -> tuple[Any, ...]:
    """With an ellipsis, so that a single element is a view of rank 0, as it is in CuPy."""
    parts = _argument(subscript if isinstance(subscript, tuple) else (subscript,))
    if any(isinstance(x, np.ndarray) and x.dtype == bool for x in parts):
        counts.synchronizations += 1  # the result's size depends on the mask
    return parts if any(x is ... for x in parts) else (*parts, ...)
