"""Traces a NumPy reference, by calling it on objects that NumPy hands each operation back to.

Each operation also runs on arrays of zeros, so shapes, dtypes, errors and views are NumPy's own. A
storage has the graph of what it holds, and a view is read from that through its strides.
"""

import inspect
import math
import operator
import sys
import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NoReturn

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin

from truestep.adapters.references import functions, graph, routines
from truestep.adapters.references.graph import Known, Tensor, Untraceable
from truestep.adapters.references.recording import Pull, Recording, refusal
from truestep.judge.arrays import Array, is_real, to_numpy

_PLAIN = (
    "a traced value that goes into a plain array or number. Leave out np.asarray, np.array and "
    "float, and fill np.zeros_like(x, shape=...) or use np.stack, in place of np.zeros(...)"
)
# Each does what the function of its name does.
_METHODS = frozenset(
    """sum mean prod max min any all var std cumsum cumprod round dot trace argmax argmin
    argsort take repeat squeeze swapaxes ravel diagonal""".split()  # noqa: SIM905
)


def from_numpy(values: Array, like: Any = None) -> Array:
    return np.array(values)


def trace(
    function: Callable[..., Sequence[Any]],
    inputs: Sequence[Tensor | Array],
    tensors: Sequence[Array],
    recording: Recording,
) -> list[Tensor | Array]:
    """`tensors` are ours to overwrite, and stand for the `inputs`."""
    recorder = _Recorder(recording)
    given = [
        recorder.new(x, y) if isinstance(y, Tensor) else x
        for x, y in zip(tensors, inputs, strict=True)
    ]
    try:
        return list(map(recorder.read, function(*given)))
    except ValueError as error:  # NumPy's own, where an element of a plain array is set
        if isinstance(error.__cause__, Untraceable):
            raise error.__cause__.with_traceback(error.__traceback__) from None
        raise


def parameters(reference: Any) -> dict[str, Any]:
    return {}


def differentiated(
    function: Callable[..., Sequence[Any]], tensors: Sequence[Any], held: Sequence[Any]
) -> tuple[Sequence[Any], Pull | None]:
    """NumPy has no gradients."""
    return function(*tensors), None


@dataclass
class _Storage:
    zeros: Array
    held: Tensor  # in the order of its memory


class Traced(NDArrayOperatorsMixin):
    """An array whose values are a graph. `zeros` has its form and its place in memory."""

    def __init__(self, recorder: "_Recorder", storage: _Storage, zeros: Any) -> None:
        self.recorder, self.storage, self.zeros = recorder, storage, zeros

    def __getattr__(self, name: str) -> Any:
        if name in ("shape", "ndim", "size", "dtype", "itemsize", "nbytes"):
            return getattr(self.zeros, name)
        if name in _METHODS:
            return partial(getattr(np, name), self)
        if not name.startswith("_") and name != "device" and hasattr(np.ndarray, name):
            raise refusal(f"ndarray.{name}")
        raise AttributeError(f"'numpy.ndarray' object has no attribute '{name}'")

    def __setattr__(self, name: str, value: Any) -> None:
        if name not in ("recorder", "storage", "zeros"):
            raise refusal(f"an assignment to ndarray.{name}")
        super().__setattr__(name, value)

    @property
    def T(self) -> Any:
        return self.transpose()

    @property
    def mT(self) -> Any:
        return self.swapaxes(-1, -2)

    def _moved(self, method: str, *args: Any, **kwargs: Any) -> Any:
        def function(x: Any, *rest: Any, **named: Any) -> Any:
            return getattr(x, method)(*rest, **named)

        return self.recorder.call(method, self.recorder.moved, function, (self, *args), kwargs)

    def reshape(self, *shape: Any, **options: Any) -> Any:
        return self._moved("reshape", *shape, **options)

    def transpose(self, *axes: Any) -> Any:
        return self._moved("transpose", *axes)

    def flatten(self, order: str = "C") -> Any:
        return self._moved("flatten", order)

    def copy(self, order: str = "C") -> Any:
        return self.recorder.new(self.zeros.copy(order), self.read())

    def __copy__(self) -> Any:
        return self.copy("K")

    def __deepcopy__(self, memo: Any) -> Any:
        return self.copy("K")

    def astype(self, dtype: Any, **options: Any) -> Any:
        if (zeros := self.zeros.astype(dtype, **options)) is self.zeros:
            return self
        cast = partial(functions.cast, self.read(), self.dtype, zeros.dtype)
        return self.recorder.new(zeros, self.recorder.call("astype", cast))

    def clip(self, min: Any = None, max: Any = None, **options: Any) -> Any:
        return np.clip(self, min, max, **options)

    def fill(self, value: Any) -> None:
        self[...] = value

    def __len__(self) -> int:
        return len(self.zeros)

    def __iter__(self) -> Iterator[Any]:
        return (self[at] for at in range(len(self)))

    def __getitem__(self, index: Any) -> Any:
        return self._moved("__getitem__", index)

    def __setitem__(self, index: Any, value: Any) -> None:
        self.recorder.call("an assignment", self.recorder.assign, self, index, value)

    def __array__(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise refusal(_PLAIN, kind=graph.Escaped)

    __float__ = __int__ = __index__ = __complex__ = __array__

    def __bool__(self) -> NoReturn:
        raise refusal("a branch that real values decide; use np.where")

    def __array_ufunc__(self, ufunc: Any, method: str, *inputs: Any, **kwargs: Any) -> Any:
        name = ufunc.__name__ if method == "__call__" else f"{ufunc.__name__}.{method}"
        return self.recorder.call(name, self.recorder.ufunc, ufunc, method, inputs, kwargs)

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        name = f"{function.__module__}.{function.__name__}"
        return self.recorder.call(name, self.recorder.function, function, args, kwargs)

    def place(self) -> tuple[tuple[int, ...], list[int], int]:
        """Its shape, strides and offset, in elements of its storage."""
        if not isinstance(self.zeros, np.ndarray):
            return (), [], 0
        offset = self.zeros.ctypes.data - self.storage.zeros.ctypes.data
        return self.shape, [x // self.itemsize for x in self.zeros.strides], offset // self.itemsize

    def read(self) -> Tensor:
        return graph.strided(self.storage.held, *self.place())


class _Scalar(Traced):
    """As one of NumPy's, it is never changed in place."""

    def _rebound(self, other: Any) -> Any:
        return NotImplemented

    __iadd__ = __isub__ = __imul__ = __itruediv__ = __ifloordiv__ = __imod__ = _rebound
    __ipow__ = __iand__ = __ior__ = __ixor__ = _rebound


def _each(function: Callable[[Any], Any], tree: Any) -> Any:
    if isinstance(tree, tuple | list):
        return (tuple if isinstance(tree, tuple) else list)(_each(function, x) for x in tree)
    if isinstance(tree, dict):
        return {key: _each(function, each) for key, each in tree.items()}
    return function(tree)


def _traced_in(tree: Any) -> list[Traced]:
    found: list[Any] = []
    _each(found.append, tree)
    return [each for each in found if isinstance(each, Traced)]


def _dry(function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    args, kwargs = _each(lambda x: x.zeros if isinstance(x, Traced) else x, (args, kwargs))
    with np.errstate(all="ignore"), warnings.catch_warnings(action="ignore"):
        return function(*args, **kwargs)


class _Recorder:
    def __init__(self, recording: Recording) -> None:
        self._recording = recording
        self._constants: dict[Known, Tensor] = {}

    def call(self, name: str, function: Callable[..., Any], *args: Any) -> Any:
        try:
            return function(*args)
        except Untraceable as error:
            if str(error).startswith("cannot trace"):
                raise
            raise refusal(f"{name} ({error})" if str(error) else name) from None

    def new(self, like: Any, value: Any) -> Any:
        """With the form of `like`. Integers that are known are a plain array."""
        zeros = np.zeros_like(like, subok=False)
        if not is_real(zeros):
            known = graph.values_of(value) if isinstance(value, Tensor) else value
            if zeros.dtype.kind not in "biu":
                raise Untraceable(f"a result of dtype {zeros.dtype}")
            if known is not None:
                zeros[...] = (
                    np.reshape(known, zeros.shape) if np.size(known) == zeros.size else known
                )
                return zeros if isinstance(like, np.ndarray) else zeros[()]
        order = sorted(range(zeros.ndim), key=lambda at: -zeros.strides[at])
        storage = _Storage(
            zeros, graph.permute(graph.spread(graph.lift(value), zeros.shape), order)
        )
        if isinstance(like, np.ndarray):
            return Traced(self, storage, zeros)
        return _Scalar(self, storage, zeros[()])

    def read(self, value: Any) -> Any:
        """What is not an array stays as it is."""
        if isinstance(value, Traced):
            if value.recorder is not self:
                raise Untraceable("a value that it kept from an earlier call")
            return value.read()
        if isinstance(value, np.ma.MaskedArray | np.matrix):
            raise Untraceable(f"a {type(value).__name__}")
        if isinstance(value, np.generic):
            return value.item()
        if not hasattr(value, "__array__"):
            return value
        if not is_real(array := np.array(to_numpy(value, "a constant"))):
            return array
        if any((array == each).all() for each in (0, 1, -np.inf)):  # as a sum or a maximum starts
            return graph.lift(array)
        if (key := Known(array)) not in self._constants:
            self._constants[key] = self._recording.constant(array)
        return self._constants[key]

    def _operand(self, value: Any) -> Tensor:
        is_listed = isinstance(value, tuple | list) and _traced_in(value)
        return graph.lift(self.read(np.stack(value) if is_listed else value))

    def _view(self, result: Any, sources: Sequence[Traced]) -> Traced | None:
        is_array = isinstance(result, np.ndarray)
        owners = (x for x in sources if is_array and np.may_share_memory(result, x.storage.zeros))
        return next((Traced(self, each.storage, result) for each in owners), None)

    def moved(self, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        """What is no view is run on the numbers of the elements, to see where each goes."""
        if not args or (others := _traced_in((args[1:], kwargs))):
            is_mask = args and any(each.dtype.kind in "biu" for each in others)
            raise Untraceable("an index or a mask that real values decide" if is_mask else "")
        if "dtype" in kwargs or any(
            x in ("A", "K") for x in (*args, *kwargs.values()) if isinstance(x, str)
        ):
            raise Untraceable("with a dtype, or in the order of memory")
        results, is_listed = _dry(function, args, kwargs), isinstance(args[0], tuple | list)
        if any(results is each for each in (*args[1:], *kwargs.values())):
            raise refusal(_PLAIN)
        views = _each(lambda each: self._view(each, _traced_in(args[0])), results)
        if len(_traced_in(views)) == (len(results) if isinstance(results, tuple | list) else 1):
            return views
        sources = list(map(self._operand, args[0] if is_listed else args[:1]))
        numbers = graph.numbered(sources)
        found = function(numbers if is_listed else numbers[0], *args[1:], **kwargs)
        if not isinstance(results, tuple | list):
            return self.new(results, graph.moved(sources, found))
        return [
            self.new(result, graph.moved(sources, own)) if view is None else view
            for result, own, view in zip(results, found, views, strict=True)
        ]

    def assign(self, target: Traced, index: Any, value: Any) -> None:
        new = self._operand(value)
        new = functions.cast(new, getattr(value, "dtype", np.dtype(float)), target.dtype)
        if isinstance(index, Traced) and index.dtype == bool and new.size == 1:
            mask = graph.reshape(index.read(), index.shape + (1,) * (target.ndim - index.ndim))
            _dry(operator.getitem, (target, index), {})
            index, new = ..., functions.where(mask, graph.reshape(new, ()), target.read())
        elif _traced_in(index):
            raise Untraceable("an index or a mask that real values decide")
        target.zeros[index] = np.zeros(new.shape, target.dtype)
        sources = [target.storage.held, new]
        numbers, written = graph.numbered(sources)
        positions = graph.strided_positions(*target.place())
        own = np.array(numbers.ravel()[positions])
        own[index] = written
        numbers.ravel()[positions] = own
        if new.size == 1:  # so that a mask is seen as one
            held = graph.select(numbers > sources[0].size, graph.reshape(new, ()), sources[0])
        else:
            held = graph.moved(sources, numbers)
        target.storage.held = held

    def ufunc(self, ufunc: Any, method: str, inputs: Any, kwargs: dict[str, Any]) -> Any:
        name = ufunc.__name__
        if all(
            getattr(sys.modules.get(x), name, None) is not ufunc for x in ("numpy", "scipy.special")
        ):
            raise Untraceable("")
        if method == "at" and name == "add":
            return self._add_at(*inputs)
        if method == "outer":
            left = inputs[0][(..., *[None] * np.ndim(inputs[1]))]
            return ufunc(left, inputs[1], **kwargs)
        if method != "__call__":
            rule = routines.FUNCTIONS.get(routines.METHODS.get(f"{name}.{method}", ""))
            return self._by_rule("", rule, getattr(ufunc, method), inputs, {"axis": 0} | kwargs)
        if all(_dry(np.asarray, [each], {}).dtype.kind == "b" for each in inputs):
            name = routines.ON_BOOLEANS.get(name, name)
        rule = routines.UFUNCS.get(name)

        def on_each(*operands: Any, dtype: Any = None) -> Any:
            assert rule
            return rule(*operands)

        inputs = [
            np.stack(x) if isinstance(x, tuple | list) and _traced_in(x) else x for x in inputs
        ]
        return self._by_rule(name, rule and on_each, ufunc, inputs, kwargs)

    def _add_at(self, target: Any, index: Any, values: Any) -> None:
        if not isinstance(target, Traced):
            raise refusal(_PLAIN)
        if _traced_in(index) or not is_real(target.zeros):
            raise Untraceable("an index or an integer that real values decide")
        positions = np.asarray(np.arange(target.size).reshape(target.shape)[index])
        _dry(np.add.at, (np.zeros(target.shape), index, values), {})
        added = graph.scatter(self._operand(values), positions, target.shape)
        self.assign(target, ..., self.new(target.zeros, target.read() + added))

    def function(self, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        name = function.__name__
        if function.__module__ not in ("numpy", "numpy.lib.stride_tricks") and name != "norm":
            raise Untraceable("")
        if name in routines.OF_THE_FORM:
            return _dry(function, args, kwargs)
        if name in routines.MOVES:
            return self.moved(function, args, kwargs)
        if name == "astype":
            return args[0].astype(*args[1:], **kwargs)
        if (kind := name.removesuffix("_like")) in (*routines.FACTORIES, "full"):
            fill = routines.FACTORIES.get(kind, args[1] if args[1:] else kwargs.get("fill_value"))
            like = np.zeros_like(_dry(function, args, kwargs))
            value = functions.cast(self._operand(fill), np.dtype(float), like.dtype)
            return self.new(like, value)
        return self._by_rule(name, routines.FUNCTIONS.get(name), function, args, kwargs)

    def _by_rule(
        self, name: str, rule: Any, function: Any, args: Any, kwargs: dict[str, Any]
    ) -> Any:
        if rule is None:
            raise Untraceable("")
        out = kwargs.get("out")
        out = out[0] if isinstance(out, tuple) else out
        if out is not None and not isinstance(out, Traced):
            raise refusal(f"{_PLAIN}; and write a = a + b for a += b")
        kwargs = {key: each for key, each in kwargs.items() if key != "out"}
        given, named = [*[self._recording] * (name in routines.CHOICES), *args], dict(kwargs)
        try:
            bound = inspect.signature(rule).bind(*given, **named).arguments
        except TypeError as error:
            raise Untraceable(str(error).replace("got an unexpected keyword", "with the")) from None
        if (dtype := bound.get("dtype")) is not None and not _is_wide(np.dtype(dtype)):
            raise Untraceable(f"in dtype {np.dtype(dtype)}")
        given, named = _each(self.read, (given, named))
        if (
            name in routines.COSTLY
            and len(operands := [x for x in args if hasattr(x, "dtype")]) > 1
        ):
            dtypes = [each.dtype for each in operands]
            if all(each.kind == "b" for each in dtypes):
                raise Untraceable("on booleans")
            with np.errstate(all="ignore"):  # in float32, for which NumPy has BLAS and einsum
                blanks = [np.zeros(x.shape, np.float32) if hasattr(x, "dtype") else x for x in args]
                like = function(
                    *blanks, **kwargs | {"optimize": True} if name == "einsum" else kwargs
                )
            like = like.astype(dtype or _promoted(dtypes))
        else:
            like = _dry(function, args, kwargs)
        result = self._view(like, _traced_in(args))
        result = self.new(like, rule(*given, **named)) if result is None else result
        if out is None:
            return result
        if not np.can_cast(result.dtype, out.dtype, "same_kind") and not is_real(out.zeros):
            raise Untraceable(f"a result of dtype {result.dtype} in an array of {out.dtype}")
        self.assign(out, ..., result)
        return out


def _is_wide(dtype: np.dtype[Any]) -> bool:
    return is_real(np.zeros((), dtype)) and dtype.itemsize > 1


def _promoted(dtypes: Sequence[Any]) -> Any:
    """As in a product of two elements, which has a dtype even for bfloat16 and float16."""
    return np.asarray(math.prod(np.zeros(1, each) for each in dtypes)).dtype
