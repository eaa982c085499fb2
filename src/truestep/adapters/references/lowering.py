"""Turns a graph into expressions, with the forms in which a kernel may evaluate each part."""

import math
from collections import defaultdict
from collections.abc import Callable, Collection, Hashable, Sequence
from dataclasses import replace
from fractions import Fraction
from typing import Any

import numpy as np

from truestep.adapters.references import functions, graph
from truestep.adapters.references.graph import Known, Labels, Tensor, number_in, values_of
from truestep.adapters.references.masks import Masks, size_of, unless_near
from truestep.core.errors import WorkLimitError
from truestep.core.families import class_axis
from truestep.core.formats import FLOAT32
from truestep.core.op_table import ATTENTION, OPS
from truestep.core.profiles import DEFAULT_ULPS
from truestep.judge.arrays import Array
from truestep.spec.arithmetic import primitives, tensors
from truestep.spec.arithmetic.expression import (
    Composite,
    Expression,
    apply,
    lift,
    listable,
    ordered,
    variable,
)
from truestep.spec.arithmetic.forms import (
    any_of,
    between,
    extra_roundings,
    no_reassociation,
    saved,
)
from truestep.spec.arithmetic.tensors import NOWHERE, broadcast_to, reshape, select, take
from truestep.spec.equations import detach
from truestep.spec.ops import defined
from truestep.spec.ops.op import embedded

_SHIFTED = ("softmax", "log_softmax", "logsumexp", "cross_entropy")
HELD = "held "  # starts the name of a tensor that the reference holds
# One in float32, such as a rotary embedding's frequencies, may be a function's rounded result. A
# kernel that works it out for itself is then that function's roundoffs away.
_OF_A_FUNCTION = int(2 * DEFAULT_ULPS["power"])
_MOST_IN_A_TABLE = 2**22  # elements
_MOST_LISTED = 2**28  # positions, in all of a trace


class Lowering:
    """`tables` are what is worked out from wide values alone, as the angles of a rotary embedding.

    A narrow kernel may store them in its own format, but not compute them in it. So they have
    their own bounds in float32, and enter as three variables: the truth and the two ends.
    Nothing that depends on the variables `varying` becomes a table, so those have their gradients.
    `names` is shared by the lowerings of one graph.
    """

    def __init__(
        self,
        has_tables: bool,
        masks: Masks,
        names: dict[Tensor, str],
        varying: Collection[str] = (),
    ) -> None:
        self._has_tables = has_tables and not masks.storage.contains(FLOAT32)
        self._masks, self._names, self._varying, self._listed = masks, names, varying, 0
        self._done: dict[Tensor, Expression] = {}
        self._wide: dict[Tensor, bool | None] = {}
        self._slices_of = defaultdict[Tensor, list[Tensor]](list)
        self._chained: set[Tensor] = set()
        self.variables: dict[str, Expression] = {}
        self.known: dict[str, Array] = {}
        self.tables: dict[str, Tensor] = {}

    def outputs(self, roots: Sequence[Tensor]) -> list[Expression]:
        """Each is a node of its own, which nothing else reads."""
        for each in ordered(roots, lambda x: x.operands):
            if each.op == "strided" and each not in self._done:
                self._slices_of[each.arguments[0]].append(each)
        self._chained |= _chained(roots)
        return [any_of(self._tensor(each)) for each in roots]

    def __call__(self, x: Tensor) -> Expression:
        if x not in self._done:
            self._done[x] = self._table(x) if self._is_table(x) else self._lowered(x)
        return self._done[x]

    def tabled(self) -> set[str]:
        """The variables that its tables depend on."""
        every = ordered(self.tables.values(), lambda each: each.operands)
        return {each.detail[0] for each in every if each.op == "variable"}

    def _name(self, x: Tensor) -> str:
        return self._names.setdefault(x, f"table {len(self._names)}")

    def _variable(self, name: str, x: Tensor) -> Expression:
        return self.variables.setdefault(name, variable(name, x.shape))

    def _is_table(self, x: Tensor) -> bool:
        if not self._has_tables:
            return False
        for each in ordered([x], lambda y: () if y in self._wide else y.operands):
            if each not in self._wide:
                self._wide[each] = self._computes(each)
        return bool(self._wide[x]) and x.op not in graph.MOVES

    def _computes(self, x: Tensor) -> bool | None:
        """None unless it depends on wide values alone. Else whether it does more than move them."""
        if x.op == "variable":
            return (
                False
                if x.detail[1].contains(FLOAT32) and x.detail[0] not in self._varying
                else None
            )
        parts = [self._wide[each] for each in x.operands]
        if None in parts or max(each.size for each in (x, *x.operands)) > _MOST_IN_A_TABLE:
            return None
        if x.op == "contract" and math.prod(_sizes(x).values()) > _MOST_IN_A_TABLE:
            return None
        return any(parts) or bool(x.shape and x.operands and x.op not in graph.MOVES)

    def _table(self, x: Tensor) -> Expression:
        self.tables[name := self._name(x)] = x
        return between(*(self._variable(name + end, x) for end in ("", " low", " high")))

    def _lowered(self, x: Tensor) -> Expression:
        match x.op:
            case "variable":
                name, format, _ = x.detail
                is_table = name.startswith(HELD) and format == FLOAT32
                value = self._variable(name, x)
                return extra_roundings(value, 0, _OF_A_FUNCTION) if is_table else value
            case "number":
                return lift(x.detail) if math.isfinite(x.detail) else 1 / lift(0)
            case "known":
                return self._known(x, x.detail.array)
            case "triangle":
                return select(np.tri(math.isqrt(listable(x.size)), dtype=bool), 1, 0)
            case "contract":
                return self._contracted(x)
            case "attention":
                return self._attention(x)
            case "with_vjp":
                value, source = map(self._tensor, x.arguments)
                return _with_vjp(value, source, x.detail)
            case "add":
                left, right = x.arguments
                return self._joining(left, right) + self._joining(right, left)
            case "multiply" | "divide" if (scaled := self._scaled_product(x)) is not None:
                return scaled
            case op if op in graph.MOVES:
                return self._moved(x)
        found = self._through_mask(x)
        return self._applied(x) if found is None else found

    def _tensor(self, x: Tensor) -> Expression:
        return broadcast_to(self(x), x.shape)

    def _known(self, x: Tensor, values: Array) -> Expression:
        if (is_zero := values == 0).any() and (values[~is_zero] == values[~is_zero][0]).all():
            return select(is_zero, 0, self(graph.lift(float(values[~is_zero][0]))))
        self.known[name := self._name(x)] = values
        return self._variable(name, x)

    def _applied(self, x: Tensor) -> Expression:
        if x.op in OPS and x.op not in (
            "negate",
            "multiply",
            "divide",
            "power",
            "exp",
            "log",
            "maximum",
        ):
            given = [
                y.array if isinstance(y, Known) else y and self._tensor(y) for y in x.arguments
            ]
            return embedded(defined(OPS[x.op]), given, x.attributes)[0]
        first, *others = map(self, x.arguments)
        match x.op:
            case "power":
                return _power(first, others[0], number_in(x.arguments[1]))
            case "difference":
                return no_reassociation(first) - no_reassociation(others[0])
            case "quantized":
                return primitives.quantized(first, *x.detail)
            case "scatter":
                return tensors.scatter(self._tensor(x.arguments[0]), x.detail.array, x.shape)
            case "undecided_unless":
                return apply(x.op, broadcast_to(first, x.shape), *others, shape=x.shape)
        return apply(x.op, first, *others)

    def _through_mask(self, x: Tensor) -> Expression | None:
        if x.op not in ("exp", "max", *_SHIFTED):
            return None
        finite, hidden, level = self._masks.split(x.arguments[0])
        if hidden is None or (x.op not in _SHIFTED and level > -math.inf):
            return None
        if x.op == "exp":
            return self(graph.select(hidden, 0, functions.exp(graph.select(hidden, 0, finite))))
        if x.op == "cross_entropy" and _reads(hidden, x):
            return None
        dim = class_axis(finite.shape) if x.op == "cross_entropy" else x.attributes["dim"]
        values = self._masks.stood_in(x.arguments[0], dim if isinstance(dim, tuple) else (dim,))
        if values is None:
            return None
        result = graph.node(x.op, [values, *x.arguments[1:]], x.detail, x.shape)
        if x.op == "log_softmax":  # a mask stays about where it was, and has a gradient
            masked = x.arguments[0] - functions.logsumexp(x.arguments[0], dim, True)
            result = graph.select(hidden, masked, result)
        return self(result)

    def _attention(self, x: Tensor) -> Expression:
        """A row of finite masks alone is no empty row, so those then stay the numbers they are."""
        query, key, value, bias, shown = x.arguments
        visible = None if shown is None else np.asarray(values_of(shown) != 0)
        finite, hidden, level = self._masks.split(bias or graph.lift(0))
        if hidden is not None and (level == -math.inf or not np.atleast_1d(hidden).all(-1).any()):
            bias, visible = finite, ~hidden if visible is None else ~hidden & visible
            if level > -math.inf:
                scale = (x.attributes["scale"] or 1) * query.shape[-1]
                size = size_of(query, [-1]) * graph.reshape(size_of(key, ()), ()) * scale
                size += graph.reshape(size_of(finite, ()), ())
                lowest = -self._masks.storage.largest  # a mask may be written in a wider format
                query = unless_near(query, size, max(level, lowest))
        added = visible if bias is None or number_in(bias) == 0 else self._tensor(bias)
        given = [*map(self._tensor, (query, key, value)), added, None]
        return embedded(defined(ATTENTION), given, x.attributes, visible)[0]

    def _slices(self, source: Tensor) -> dict[Tensor, Expression]:
        """Those that do not overlap share one VJP. Else each would add a tensor of mostly zeros."""
        parts, whole = self._slices_of[source], self._tensor(source)
        for each in parts:
            self._count(each)
        positions = list(map(graph.positions_in, parts))
        taken = [take([whole], each) for each in positions]
        flat, back = np.concatenate([*map(np.ravel, positions)]), np.full(source.size, NOWHERE)
        back[flat] = np.arange(flat.size)
        if np.count_nonzero(back != NOWHERE) == flat.size:
            shapes = tuple(each.shape for each in parts)
            call = Composite(
                (whole,), shapes, lambda u, _: [take(u, back.reshape(source.shape))], False
            )
            taken = [replace(each, output_of=(call, at)) for at, each in enumerate(taken)]
        return dict(zip(parts, taken, strict=True))

    def _count(self, x: Tensor) -> None:
        """Before its positions are listed."""
        self._listed += listable(x.size)
        if self._listed > _MOST_LISTED:
            raise WorkLimitError(f"it moves over {_MOST_LISTED:,} elements by index; check a slice")

    def _moved(self, x: Tensor) -> Expression:
        first = x.arguments[0]
        match x.op:
            case "reshape":
                return reshape(self._tensor(first), x.shape)
            case "broadcast":
                return broadcast_to(self(first), x.shape)
            case "select":
                return select(x.detail.array, *map(self, x.arguments))
            case "stop_gradient":
                return detach(any_of(self._tensor(first)))
            case "strided" if x in self._slices_of[first]:
                self._done |= self._slices(first)
                return self._done[x]
        self._count(x)
        return take(list(map(self._tensor, x.arguments)), graph.positions_in(x))

    def _joining(self, x: Tensor, other: Tensor) -> Expression:
        """A kernel may start the sum of `other` from `x`, as from a bias."""
        while other.op in ("multiply", "divide", "negate", "reshape", "permute") and not any(
            each.shape for each in other.arguments[1:]
        ):
            other = other.arguments[0]
        if other.op == "contract" and other.size:
            return extra_roundings(
                self._tensor(x), 0, math.prod(_sizes(other).values()) // other.size
            )
        if other.op == "scatter" and other.detail.array.size:
            return extra_roundings(
                self._tensor(x), 0, int(np.bincount(other.detail.array.ravel()).max())
            )
        return self(x)

    def _scaled_product(self, x: Tensor) -> Expression | None:
        """A constant factor of a matrix product may be applied to an operand instead."""
        product, scale = x.arguments
        if product.op != "contract" or scale.op != "number" or self._is_table(product):
            return None
        left, right = product.arguments
        early = graph.contract(graph.elementwise(x.op, left, scale), right, product.detail)
        return any_of(apply(x.op, self(product), self(scale)), self(early))

    def _contracted(self, x: Tensor) -> Expression:
        """The operands stay as they lie in memory where they can, since a transpose is costly."""
        sizes, result = _sizes(x), x.detail[2]
        sides = [_unpermuted(*each) for each in zip(x.arguments, x.detail, strict=False)]
        order = _merged([labels for _, labels in sides], result)
        laid = [self._tensor(graph.arranged(*each, [[name] for name in order])) for each in sides]
        shape = tuple(sizes[name] if name in result else 1 for name in order)
        if len(kept := [name for name in order if name in result]) == len(order):
            product = laid[0] * laid[1]
        else:  # a tensor core takes its operands in storage
            is_chained = x in self._chained
            operands = {y: saved(_regrouped(y) if is_chained else y) for y in laid}
            product = tensors.dot(operands[laid[0]], operands[laid[1]], shape)
            if is_chained:
                product = _with_vjp(product, product, lambda u, _: _regrouped(u))
        self._done[laid_out := graph.node("laid out", [x], None, shape)] = product
        self._wide[laid_out] = None
        return self(graph.restored(laid_out, kept, result, sizes))


def _with_vjp(value: Expression, source: Expression, vjp: Callable[..., Expression]) -> Expression:
    call = Composite((source,), (value.shape,), lambda u, y: [vjp(*u, *y)], True)
    return replace(any_of(value), output_of=(call, 0))


def _chained(roots: Sequence[Tensor]) -> set[Tensor]:
    """The matrix products that are a factor of another, or have one as a factor."""
    found, factors = set[Tensor](), dict[Tensor, set[Tensor]]()
    for each in ordered(roots, lambda x: x.operands):
        below = set[Tensor]().union(*(factors[x] for x in each.operands))
        if each.op == "contract" and math.prod(_sizes(each).values()) > each.size:
            found |= {each, *below} if below else below
            below = {each}
        is_product = each.op in ("contract", "multiply", "divide", "negate", *graph.MOVES)
        factors[each] = below if is_product else set()
    return found


def _regrouped(operand: Expression) -> Expression:
    """A kernel may take (AB)C as A(BC), as chunked linear attention does.

    To store BC errs as a rounding of A would. Another factor, such as a decay, may join an operand
    before that is stored, so equal elements need not err alike.
    """
    return between(operand, extra_roundings(operand, 2))


def _reads(hidden: Array, loss: Tensor) -> bool:
    """Whether a cross-entropy takes the value of a hidden logit, and not only its exponential."""
    logits, labels = loss.arguments
    if loss.attributes["label_smoothing"] or not isinstance(labels, Known):
        return True
    axis, hidden = class_axis(logits.shape), np.broadcast_to(hidden, logits.shape)
    own = np.expand_dims(labels.array, axis)
    counts = own != loss.attributes["ignore_index"]
    return bool((np.take_along_axis(hidden, own * counts, axis) & counts).any())


def _power(base: Expression, exponent: Expression, number: Any) -> Expression:
    if number == Fraction(1, 2):
        return any_of(primitives.sqrt(base), base**exponent)
    if number == Fraction(-1, 2):
        return primitives.rsqrt(base)
    if isinstance(number, Fraction) and number.denominator == 1 and number:
        whole = base if abs(number) == 1 else base ** int(abs(number))
        return whole if number > 0 else any_of(1 / whole, base**exponent)
    return base**exponent


def _sizes(x: Tensor) -> dict[Hashable, int]:
    return graph.sizes_of(x.arguments[0], x.detail[0]) | graph.sizes_of(x.arguments[1], x.detail[1])


def _unpermuted(x: Tensor, labels: Labels) -> tuple[Tensor, Labels]:
    if x.op != "permute":
        return x, labels
    return x.arguments[0], tuple(labels[at] for at in np.argsort(x.detail))


def _merged(sides: Sequence[Labels], result: Labels) -> list[Hashable]:
    """An order of the labels that keeps the first side's, and if it can the others'."""
    left, right, wanted = ([x for x in each if x is not None] for each in (*sides, result))
    order: list[Hashable] = []
    while left or right:
        ready = [x for x in (*left[:1], *right[:1]) if x not in left[1:] and x not in right[1:]]
        name = min(ready or left[:1], key=lambda x: wanted.index(x) if x in wanted else math.inf)
        left, right = ([x for x in each if x != name] for each in (left, right))
        order.append(name)
    return order
