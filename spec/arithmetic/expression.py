"""What a rule or an op traces to: a graph of primitives that any arithmetic can evaluate."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from fractions import Fraction
from typing import Any, Literal, TypeAlias, TypeVar

import numpy as np

from truestep.core.errors import WorkLimitError
from truestep.core.lru_cache import cached
from truestep.core.options import rational
from truestep.core.shapes import Shape, broadcast
from truestep.spec.arithmetic.enclosure import Enclosure

Operand: TypeAlias = "Expression | Fraction | float"

Item = TypeVar("Item")
# An annotation has the exact value of its first argument, and says how else it may be evaluated.
Kind = Literal["input", "elementwise", "moving", "reducing", "annotation"]

ANY_NUMBER = range(1, 1 << 62)
_MOST_POSITIONS = 2**27
_NO_BRANCH = "a rule may branch on an option, but on no computed value; use where"


@dataclass(frozen=True)
class Primitive:
    """One row of the table in `table.py`."""

    kind: Kind
    arity: int | range
    # (arithmetic, node, *arrays) gives the node's array. It is handed `reads` arguments, or all.
    meaning: Callable[..., Any]
    # (cotangent, node, *arguments) gives what the leading arguments get of the cotangent.
    derivative: Callable[..., Sequence[Expression | None]] = lambda *_: ()
    # The axes of its operands along which an element depends on others.
    axes: Callable[[Expression], tuple[int, ...]] = lambda node: ()
    reads: int | None = None

    def takes(self, count: int) -> bool:
        return count == self.arity if isinstance(self.arity, int) else count in self.arity


# Derivatives are expressions themselves, so `table.py` fills this in, when the package is imported.
PRIMITIVES: dict[str, Primitive] = {}


@dataclass(frozen=True, eq=False)
class Composite:
    """A call of an op that has a VJP of its own, which stands in for those of its primitives."""

    arguments: tuple[Expression, ...]
    shapes: tuple[Shape, ...]  # of its outputs
    # From the cotangent of each output, and the arguments: the gradient of each argument.
    vjp: Callable[[Sequence[Expression], Sequence[Expression]], Sequence[Expression | None]]
    is_elementwise: bool


@dataclass(frozen=True, slots=True, eq=False)
class Expression:
    """One primitive applied to other expressions.

    A *coefficient* depends on options and the step count alone. Implementations work those out
    apart from the tensors, often in a wider format, so the bounds treat them apart too.
    """

    primitive: str
    arguments: tuple[Expression, ...]
    attribute: Any
    shape: Shape
    is_coefficient: bool
    output_of: tuple[Composite, int] | None = None  # only differentiation looks at it

    @property
    def ndim(self) -> int:
        return len(self.shape)

    def __bool__(self) -> bool:
        if self.primitive != "constant":
            raise TypeError(_NO_BRANCH)
        return bool(self.attribute)

    __hash__ = object.__hash__
    __array_ufunc__ = None  # so that an array on the left of an operator leaves it to us

    # As in a user's rule, these compare values. To find a node, use `is`, a set or a dict.
    def __eq__(self, other: Any) -> Any:
        return _equal(self, other)

    def __ne__(self, other: Any) -> Any:
        equal = _equal(self, other)
        return Comparison(-equal.excess, True) if isinstance(equal, Comparison) else not equal

    def __gt__(self, other: Operand) -> Comparison | bool:
        return _compared(self, lift(other), is_strict=True)

    def __ge__(self, other: Operand) -> Comparison | bool:
        return _compared(self, lift(other), is_strict=False)

    def __lt__(self, other: Operand) -> Comparison | bool:
        return lift(other) > self

    def __le__(self, other: Operand) -> Comparison | bool:
        return lift(other) >= self

    def __abs__(self) -> Expression:
        return apply("maximum", self, -self)

    def __neg__(self) -> Expression:
        return apply("negate", self)

    def __add__(self, other: Operand) -> Expression:
        return apply("add", self, other)

    def __radd__(self, other: Operand) -> Expression:
        return apply("add", other, self)

    def __sub__(self, other: Operand) -> Expression:
        return self + -lift(other)

    def __rsub__(self, other: Operand) -> Expression:
        return other + -self

    def __mul__(self, other: Operand) -> Expression:
        return apply("multiply", self, other)

    def __rmul__(self, other: Operand) -> Expression:
        return apply("multiply", other, self)

    def __truediv__(self, other: Operand) -> Expression:
        return apply("divide", self, other)

    def __rtruediv__(self, other: Operand) -> Expression:
        return apply("divide", other, self)

    def __pow__(self, exponent: Operand) -> Expression:
        if not isinstance(exponent, Expression) and exponent >= 1 and exponent % 1 == 0:
            return apply("integer_power", self, attribute=int(exponent))
        return apply("power", self, exponent)

    def __rpow__(self, base: Operand) -> Expression:
        return apply("power", base, self)

    def __matmul__(self, other: Expression) -> Expression:
        return _matrix_product(self, lift(other))

    def __getitem__(self, index: Any) -> Expression:
        """As NumPy indexes, by integers, slices, None, `...` and arrays that are known already."""
        parts = index if isinstance(index, tuple) else (index,)
        if any(isinstance(each, Expression | Comparison) for each in parts):
            raise TypeError("an index cannot be a computed value; use where")
        return self._moved(self._positions()[index])

    @property
    def T(self) -> Expression:
        """With its last two axes exchanged. A vector or a scalar stays as it is."""
        return self.transpose(-2, -1) if self.ndim > 1 else self

    def transpose(self, first: int = -2, second: int = -1) -> Expression:
        """With two axes exchanged, as in torch."""
        return self._moved(np.swapaxes(self._positions(), first, second))

    def reshape(self, *shape: Any) -> Expression:
        """The sizes come as a tuple or one by one, and one of them may be -1."""
        sizes = np.broadcast_to(False, self.shape).reshape(*shape).shape
        return self if sizes == self.shape else apply("reshape", self, shape=sizes)

    def _positions(self) -> Any:
        return np.arange(listable(math.prod(self.shape))).reshape(self.shape)

    def _moved(self, positions: Any) -> Expression:
        positions = np.asarray(positions)
        if np.array_equal(positions.ravel(), self._positions().ravel()):
            return self.reshape(positions.shape)
        return apply("take", self, attribute=positions, shape=positions.shape)


def listable(count: int) -> int:
    """A count of positions that may be listed, as moving elements by index takes."""
    if count > _MOST_POSITIONS:
        limit = f"the limit of {_MOST_POSITIONS:,}"
        raise WorkLimitError(
            f"{count:,} elements that are moved by index are past {limit}; check a slice"
        )
    return count


def _matrix_product(left: Expression, right: Expression) -> Expression:
    """As torch's `matmul`. A tensor core takes its operands in storage, so they are `saved`."""
    if not (left.ndim and right.ndim) or left.shape[-1] != right.shape[-min(right.ndim, 2)]:
        raise ValueError(f"the shapes {left.shape} and {right.shape} have no matrix product")
    rows, inner = left.shape[-2:-1], left.shape[-1]
    columns = right.shape[-1:] if right.ndim > 1 else ()
    batch = broadcast(left.shape[:-2], right.shape[:-2])
    height, width = math.prod(rows), math.prod(columns)
    laid = (
        apply("saved", left).reshape(*left.shape[:-2], height, inner, 1),
        apply("saved", right).reshape(*right.shape[:-2], 1, inner, width),
    )
    terms = (apply("broadcast", x, shape=(*batch, height, inner, width)) for x in laid)
    axes = () if inner == 1 else (len(batch) + 1,)
    product = apply("dot", *terms, attribute=axes, shape=(*batch, height, 1, width))
    return product.reshape((*batch, *rows, *columns))


@dataclass(frozen=True)
class Comparison:
    """It holds where `excess` is above 0 or, unless it is strict, at 0."""

    excess: Expression
    is_strict: bool

    def __bool__(self) -> bool:
        raise TypeError(_NO_BRANCH)


def _compared(left: Expression, right: Expression, is_strict: bool) -> Comparison | bool:
    if left.primitive == right.primitive == "constant":
        return bool(
            left.attribute > right.attribute if is_strict else left.attribute >= right.attribute
        )
    return Comparison(apply("any_of", left) - apply("any_of", right), is_strict)


def _equal(left: Expression, right: object) -> Comparison | bool:
    if left is right or not isinstance(right, Expression | int | float | Fraction):
        return left is right
    at_least = left >= right
    if isinstance(at_least, Comparison):
        return Comparison(-abs(at_least.excess), is_strict=False)
    return at_least and left <= right


def apply(
    primitive: str, *operands: Operand, attribute: Any = None, shape: Shape | None = None
) -> Expression:
    """A new node. Its operands broadcast, unless it is a tensor whose `shape` is given."""
    if (known := PRIMITIVES.get(primitive)) is None or not known.takes(len(operands)):
        raise TypeError(f"there is no primitive {primitive!r} of {len(operands)} argument(s)")
    arguments = tuple(map(lift, operands))
    if shape is not None:
        return Expression(primitive, arguments, attribute, shape, False)
    if all(each.is_coefficient for each in arguments):
        return _coefficient(primitive, arguments, attribute)
    shapes = {each.shape for each in arguments if not each.is_coefficient}
    shape = shapes.pop() if len(shapes) == 1 else np.broadcast_shapes(*shapes)
    return Expression(primitive, arguments, attribute, shape, False)


def variable(name: str, shape: Shape) -> Expression:
    """An input tensor."""
    return apply("variable", attribute=name, shape=shape)


def lift(value: Operand) -> Expression:
    """`value` as an expression; a number becomes a constant, and an array a tensor of them."""
    if isinstance(value, Expression):
        return value
    if isinstance(value, np.ndarray | np.integer):
        numbers, which = np.unique(value, return_inverse=True)
        if not which.ndim:
            return lift(numbers.item())
        return apply("take", *numbers.tolist(), attribute=which, shape=which.shape)
    if not hasattr(value, "as_integer_ratio"):
        raise TypeError(f"an operand must be an expression or a number, not {type(value).__name__}")
    return _constant(*value.as_integer_ratio())


def constant(value: Any, what: str) -> Expression:
    """A number from outside, which may be an enclosure."""
    if isinstance(value, Enclosure):
        return apply("constant", attribute=value)
    return lift(rational(value, what))


def ordered(roots: Iterable[Item], below: Callable[[Item], Iterable[Item]]) -> list[Item]:
    """All that can be reached from `roots`, each once, and after all that is below it."""
    done: dict[Item, None] = {}
    waiting = [(each, False) for each in reversed(list(roots))]
    while waiting:
        item, is_ready = waiting.pop()
        if is_ready:
            done[item] = None
        elif item not in done:
            waiting += [(item, True), *((each, False) for each in reversed(list(below(item))))]
    return list(done)


def nodes_of(outputs: Iterable[Expression]) -> list[Expression]:
    """Every node of these expressions, each after its arguments."""
    return ordered(outputs, lambda node: node.arguments)


def substituted(
    outputs: Mapping[str, Expression], others: Mapping[Expression, Expression]
) -> dict[str, Expression]:
    """With the `others` in the place of some nodes."""
    new = dict(others)
    for node in nodes_of(outputs.values()):
        if node not in new and any(each in new for each in node.arguments):
            new[node] = replace(node, arguments=tuple(new.get(x, x) for x in node.arguments))
    return {name: new.get(each, each) for name, each in outputs.items()}


# Equal coefficients are mostly one object, so that their bounds can be reused from step to step.
@cached(1 << 14)
def _coefficient(primitive: str, arguments: tuple[Expression, ...], attribute: Any) -> Expression:
    return Expression(primitive, arguments, attribute, (), True)


@cached(1 << 14)
def _constant(numerator: int, denominator: int) -> Expression:
    return Expression("constant", (), Fraction(numerator, denominator), (), True)
