"""Traced values: what a function sees in place of its tensors."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cache, partial
from typing import Any, NoReturn

from truestep.core.errors import UsageError
from truestep.core.op_table import OPS, get_op
from truestep.core.shapes import Shape, axis_of
from truestep.core.signatures import OpSignature
from truestep.graph.indexing import plan_indexing
from truestep.graph.moves import MOVES
from truestep.graph.nodes import Node, title
from truestep.graph.reading import read_label, shape_of
from truestep.graph.tensor_types import TensorType
from truestep.graph.tracer import Tracer, active_tracer, kinds_wanted


def _operator(name: str, reflected: bool = False) -> Callable[["Value", Any], "Value"]:
    def method(self: "Value", other: Any) -> "Value":
        return apply(OPS[name], (other, self) if reflected else (self, other), {})

    return method


def _refusal(use: str, instead: str) -> Callable[..., NoReturn]:
    def method(self: "Value", *args: Any, **kwargs: Any) -> NoReturn:
        raise UsageError(f"{self!r} has no numbers until it is run, so it cannot {use}; {instead}")

    return method


class Value(ABC):
    """A tensor in a function that is being traced. It has a type, but no numbers yet.

    Each op whose first argument is a real `input` is also a method: `x.relu()`, `x.sum(dim=0)`.
    """

    __slots__ = ()
    __array_ufunc__ = None  # so that `array * value` comes to `__rmul__`

    @property
    @abstractmethod
    def type(self) -> TensorType: ...

    @abstractmethod
    def _node(self, tracer: Tracer) -> int:
        """Its place in the trace."""

    @property
    def shape(self) -> Shape:
        return self.type.shape

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def T(self) -> "Value":
        """With its axes in reverse order."""
        result = self
        for axis in range(self.ndim // 2):
            result = result.transpose(axis, -1 - axis)
        return result

    def named(self, label: str) -> "Value":
        """Labels this value, for listings, for `keep` and for `run[label]`, and returns it."""
        tracer = active_tracer("named")
        tracer.label(self._node(tracer), read_label(label))
        return self

    def detach(self) -> "Value":
        """The same numbers, through which no gradient passes."""
        tracer = active_tracer("detach")
        return Traced(tracer, tracer.add(Node("detach", self.type, (self._node(tracer),))))

    def reshape(self, *sizes: Any, shape: Any = None) -> "Value":
        """Takes a shape, or its sizes one by one."""
        if shape is None:
            shape = sizes[0] if len(sizes) == 1 else sizes
        return apply(OPS["reshape"], (self,), {"shape": shape})

    def flatten(self, start_dim: int = 0) -> "Value":
        """With the axes from `start_dim` on made into one."""
        axis = axis_of(self.ndim, start_dim)
        return self.reshape(*self.shape[:axis], math.prod(self.shape[axis:]))

    def __getattr__(self, name: str) -> Callable[..., "Value"]:
        try:
            op = get_op(name)
        except UsageError as error:
            raise AttributeError(f"a traced value has no attribute {name!r}: {error}") from None
        if (op.inputs[0].name, op.inputs[0].role) != ("input", "real"):
            raise AttributeError(f"{name} is no method; call truestep.ops.{op.name}")
        return partial(function_of(op), self)

    def __getitem__(self, key: Any) -> "Value":
        slices, axes = plan_indexing(self.shape, key)
        result = self
        for axis, part in slices.items():
            result = result.slice(
                axis, part.start, part.stop, 1 if part.step is None else part.step
            )
        shape = tuple(1 if axis is None else result.shape[axis] for axis in axes)
        return result if shape == result.shape else result.reshape(shape)

    def __len__(self) -> int:
        if not self.shape:
            raise UsageError(f"{self!r} has no axis, and so no length")
        return self.shape[0]

    def __iter__(self) -> Iterator["Value"]:
        return (self[at] for at in range(len(self)))

    def __pos__(self) -> "Value":
        return self

    def __neg__(self) -> "Value":
        return self.negate()

    def __abs__(self) -> "Value":
        return self.abs()

    __add__, __radd__ = _operator("add"), _operator("add", True)
    __sub__, __rsub__ = _operator("subtract"), _operator("subtract", True)
    __mul__, __rmul__ = _operator("multiply"), _operator("multiply", True)
    __truediv__, __rtruediv__ = _operator("divide"), _operator("divide", True)
    __pow__, __rpow__ = _operator("power"), _operator("power", True)
    __matmul__, __rmatmul__ = _operator("matmul"), _operator("matmul", True)

    __bool__ = _refusal("decide an `if`", "use ops.where, ops.maximum or ops.relu")
    __eq__ = __lt__ = __le__ = __gt__ = __ge__ = _refusal(
        "be compared", "use ops.maximum or ops.relu, or ops.where with a mask that is an input"
    )
    __float__ = __int__ = __array__ = _refusal("become a number or an array", "use truestep.ops")
    __setitem__ = _refusal("be written to", "build a new one with ops.concatenate or ops.where")
    __hash__ = object.__hash__


class Traced(Value):
    """An input of a trace, or the result of an op in it."""

    __slots__ = ("_index", "_tracer")

    def __init__(self, tracer: Tracer, index: int) -> None:
        self._tracer, self._index = tracer, index

    @property
    def type(self) -> TensorType:
        return self._tracer.nodes[self._index].type

    def _node(self, tracer: Tracer) -> int:
        if tracer is not self._tracer:
            raise UsageError(f"{self!r} belongs to another trace, and two traces cannot mix")
        return self._index

    def __repr__(self) -> str:
        return f"<Value {title(self._index, self._tracer.nodes[self._index])}: {self.type}>"


def node_of(tracer: Tracer, operand: Any, what: str) -> int:
    """The node of a value, or a new one for a real constant."""
    if isinstance(operand, Value):
        return operand._node(tracer)
    return tracer.constant(operand, "real", what)


def apply(op: OpSignature, operands: Sequence[Any], attributes: Mapping[str, Any]) -> Value:
    """Adds a node. An operand that is no traced value becomes a constant."""
    tracer = active_tracer(op.name)
    inputs = [each._node(tracer) if isinstance(each, Value) else None for each in operands]
    if None in inputs:
        try:
            _add_constants(tracer, op, operands, inputs)
        except UsageError as error:
            raise tracer.refusal(op.name, inputs, str(error)) from None
    return Traced(tracer, tracer.apply(op, inputs, attributes))


def _add_constants(
    tracer: Tracer, op: OpSignature, operands: Sequence[Any], inputs: list[int | None]
) -> None:
    declared = op.declared(len(operands))
    shapes = [
        each.shape if isinstance(each, Value) else None if each is None else shape_of(each, x.name)
        for each, x in zip(operands, declared, strict=True)
    ]
    kinds = kinds_wanted(op, shapes)
    if op.name in MOVES:
        kinds = [next((x.type.kind for x in operands if isinstance(x, Value)), "real")] * len(kinds)
    for at, each in enumerate(operands):
        if each is not None and inputs[at] is None:
            inputs[at] = tracer.constant(each, kinds[at], declared[at].name)


@cache
def function_of(op: OpSignature) -> Callable[..., Value]:
    """The op as a function of traced values, with the table's signature."""

    def function(*args: Any, **kwargs: Any) -> Value:
        return apply(op, *op.split(args, kwargs))

    function.__name__ = function.__qualname__ = op.name
    function.__doc__ = f"`torch.{op.torch_name}`, on traced values."
    function.__signature__ = op.signature  # type: ignore[attr-defined]
    return function
