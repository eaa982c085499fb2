"""Traced values, which a function sees in place of its tensors, and the tracer behind them.

Each op on a value adds a node, whose shapes are checked at once. One trace holds both training and
evaluation.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextvars import ContextVar
from fractions import Fraction
from functools import cache, partial
from numbers import Integral
from typing import Any, NoReturn

from truestep.core import attributes as read
from truestep.core.errors import UsageError
from truestep.core.formats import Format
from truestep.core.op_table import OPS, get_op
from truestep.core.shapes import Shape, axis_of
from truestep.core.signatures import OpSignature
from truestep.graph.layouts import on_host
from truestep.graph.nodes import REARRANGING_OPS, Kind, Node, TensorType, node_location, node_title
from truestep.graph.reading import dtype_of, read_discrete, read_label, read_reals, shape_of

ACTIVE: ContextVar["Tracer | None"] = ContextVar("tracer", default=None)
_ARTICLES = {"real": "real", "index": "an index", "mask": "a mask"}


def active_tracer(what: str) -> "Tracer":
    if (tracer := ACTIVE.get()) is None:
        raise UsageError(
            f"{what} works only inside a function that truestep.trace or truestep.grad is tracing"
        )
    return tracer


def _kinds_wanted(op: OpSignature, shapes: Sequence[Any], masks: Sequence[int]) -> list[Kind]:
    roles = op.roles(shapes, masks)
    return [role if role == "index" or role == "mask" else "real" for role in roles]


class Tracer:
    """Collects the nodes of one trace."""

    def __init__(self) -> None:
        self.nodes: list[Node] = []
        self.names: dict[str, int] = {}
        self.scope = ""
        self.paths: dict[int, tuple[Any, str]] = {}  # each module and parameter met, by its id
        self.reads: dict[int, tuple[Any, int]] = {}  # each parameter used, with its node
        self.latest: dict[int, int] = {}  # what a statistic reads as once it is updated
        self.cannot_train: str | None = None
        self._scalars: dict[Hashable, int] = {}
        self._checked: dict[Hashable, tuple[Mapping[str, Any], TensorType, int]] = {}

    def add(self, node: Node) -> int:
        node.scope = self.scope
        self.nodes.append(node)
        return len(self.nodes) - 1

    def label(self, index: int, label: str) -> None:
        self.nodes[index].label = label
        self.names[label] = index

    def constant(self, values: Any, kind: Kind, what: str) -> int:
        # A float zero is left out, since its sign is no part of its hash.
        is_scalar = type(values) in (int, Fraction) or (type(values) is float and values != 0)
        key = (values, kind) if is_scalar else None
        if key in self._scalars:
            return self._scalars[key]
        if kind == "real":
            data = read_reals(values, what)
        else:
            data = read_discrete(on_host(values), kind, what).copy()
        index = self.add(Node("constant", TensorType(data.shape, kind), data=data))
        if is_scalar:
            self._scalars[key] = index
        return index

    def apply(self, op: OpSignature, inputs: Sequence[int | None], given: Mapping[str, Any]) -> int:
        types = [None if each is None else self.nodes[each].type for each in inputs]
        try:
            attributes = op.resolve(given)
            key = (op, *types, *attributes.values())
            if (checked := self._checked.get(key)) is None:
                checked = self._checked[key] = (attributes, *_infer(op, types, attributes))
        except UsageError as error:
            raise self.refusal(op.name, inputs, str(error).removeprefix(f"{op.name}: ")) from None
        shared, result, work = checked
        return self.add(Node(op.name, result, tuple(inputs), op, shared, work))

    def refusal(self, name: str, inputs: Sequence[int | None], problem: str) -> UsageError:
        """The error for the node that would have come next."""
        titles = ", ".join(
            node_title(each, self.nodes[each]) for each in inputs if each is not None
        )
        place = node_location(len(self.nodes), name, self.scope)
        return UsageError(f"{place} of {titles}: {problem}" if titles else f"{place}: {problem}")


def common_format(types: Sequence[TensorType | None]) -> Format | None:
    """The one format that is declared among `types`, if any."""
    formats = list(dict.fromkeys(each.format for each in types if each and each.format))
    if len(formats) > 1:
        raise UsageError(f"the declared formats {formats[0]} and {formats[1]} differ")
    return formats[0] if formats else None


def _infer(
    op: OpSignature, types: Sequence[TensorType | None], attributes: Mapping[str, Any]
) -> tuple[TensorType, int]:
    """The type of the result, and the work of one evaluation."""
    shapes = [each.shape if each else None for each in types]
    shape = op.output_shape(shapes, attributes)
    kind = types[0].kind if types[0] and op.name in REARRANGING_OPS else "real"
    masks = [at for at, each in enumerate(types) if each and each.kind == "mask"]
    wanted = _kinds_wanted(op, shapes, masks) if kind == "real" else [kind] * len(types)
    for declared, given, needed in zip(op.declared(len(types)), types, wanted, strict=True):
        if given and given.kind != needed:
            raise UsageError(
                f"{declared.name} must be {_ARTICLES[needed]}, but is {_ARTICLES[given.kind]}; "
                f"an input is declared so by TensorType({given.shape}, {needed!r})"
            )
    return TensorType(shape, kind, common_format(types)), op.work(shapes, attributes)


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
        """The index of its node in the trace."""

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
        return TracedValue(tracer, tracer.add(Node("detach", self.type, (self._node(tracer),))))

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
        slices, axes = _plan_indexing(self.shape, key)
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


class TracedValue(Value):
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
        return f"<Value {node_title(self._index, self._tracer.nodes[self._index])}: {self.type}>"


def node_of(tracer: Tracer, operand: Any, what: str) -> int:
    """The node of a value, or a new one for a real constant."""
    if isinstance(operand, Value):
        return operand._node(tracer)
    return tracer.constant(operand, "real", what)


def apply(op: OpSignature, operands: Sequence[Any], attributes: Mapping[str, Any]) -> Value:
    """Adds a node. An operand that is no traced value becomes a constant."""
    tracer, operands = active_tracer(op.name), op.complete(operands)
    inputs = [each._node(tracer) if isinstance(each, Value) else None for each in operands]
    if None in inputs:
        try:
            _add_constants(tracer, op, operands, inputs)
        except UsageError as error:
            raise tracer.refusal(op.name, inputs, str(error)) from None
    return TracedValue(tracer, tracer.apply(op, inputs, attributes))


def _add_constants(
    tracer: Tracer, op: OpSignature, operands: Sequence[Any], inputs: list[int | None]
) -> None:
    declared = op.declared(len(operands))
    shapes = [
        each.shape if isinstance(each, Value) else None if each is None else shape_of(each, x.name)
        for each, x in zip(operands, declared, strict=True)
    ]
    either = [at for at, x in enumerate(declared) if x.may_be_boolean]
    masks = [at for at in either if inputs[at] is None and dtype_of(operands[at]).kind == "b"]
    kinds = _kinds_wanted(op, shapes, masks)
    if op.name in REARRANGING_OPS:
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
    function.__doc__ = f"`{op.name}`, on traced values."
    function.__signature__ = op.signature  # type: ignore[attr-defined]
    return function


def _plan_indexing(shape: Shape, key: Any) -> tuple[dict[int, slice], list[int | None]]:
    """Turns `value[key]` into a slice for each axis, and the axes to keep. None is a new axis."""
    slices: dict[int, slice] = {}
    axes: list[int | None] = []
    remaining = iter(range(len(shape)))
    for part in _expand_ellipsis(shape, key if isinstance(key, tuple) else (key,)):
        axis = None if part is None else next(remaining)
        if axis is None or isinstance(part, slice):
            axes.append(axis)
        if axis is not None and part != slice(None):
            slices[axis] = part if isinstance(part, slice) else _index_as_slice(part, axis, shape)
    return slices, axes


def _expand_ellipsis(shape: Shape, parts: tuple[Any, ...]) -> list[Any]:
    """`parts`, with whole slices in place of the ellipsis."""
    for part in parts:
        is_valid = part is None or part is ... or isinstance(part, Integral | slice)
        if not is_valid or isinstance(part, bool):
            raise UsageError(
                f"a traced value is indexed by integers, slices, None and ..., "
                f"not by {type(part).__name__}; ops.gather and ops.embedding take an index"
            )
    spare = len(shape) - sum(part is not None and part is not ... for part in parts)
    if spare < 0 or parts.count(...) > 1:
        raise UsageError(f"too many indices for a value of shape {shape}")
    at = parts.index(...) if ... in parts else len(parts)
    return [*parts[:at], *[slice(None)] * spare, *parts[at + 1 :]]


def _index_as_slice(position: int, axis: int, shape: Shape) -> slice:
    if not -shape[axis] <= position < shape[axis]:
        raise UsageError(f"index {position} is out of range for axis {axis} of shape {shape}")
    start = position % shape[axis]
    return slice(start, start + 1)


def by_mode(training: Any, evaluating: Any) -> Value:
    """The first value in a run with `training=True`, else the second. Only that one is computed."""
    tracer = active_tracer("by_mode")
    inputs = tuple(node_of(tracer, each, "a value of by_mode") for each in (training, evaluating))
    first, second = (tracer.nodes[each].type for each in inputs)
    if (first.shape, first.kind) != (second.shape, second.kind):
        raise tracer.refusal("by_mode", inputs, f"the types {first} and {second} differ")
    return TracedValue(
        tracer, tracer.add(Node("by_mode", first if first.format else second, inputs))
    )


def random_mask(shape: int | Shape, p: Any) -> Value:
    """A mask that each run draws from its `seed`. An element is false with probability `p`."""
    tracer = active_tracer("random_mask")
    attributes = {"p": read.probability("p", p)}
    node = Node("random_mask", TensorType(shape, "mask"), attributes=attributes)
    return TracedValue(tracer, tracer.add(node))
