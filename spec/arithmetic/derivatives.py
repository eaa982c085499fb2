"""Derives a VJP from the table, as an expression that admits what correct backward passes do.

- A cotangent stays a list of terms. Their sum of products is bounded in any order and with any
  factor taken out, so it covers code that adds cotangents early and code that adds them late.
- Any forward value may have been saved in storage, or be worked out again.
- Each of several forms is differentiated on its own, and the results are forms of the gradient.
- A constant factor may be applied before a sum or after it.
- An op that has a VJP of its own is differentiated by that.
"""

import operator
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import cache, reduce
from itertools import count
from typing import Any

import numpy as np

from truestep.core.errors import WorkLimitError
from truestep.spec.arithmetic.expression import (
    PRIMITIVES,
    Composite,
    Expression,
    lift,
    nodes_of,
    ordered,
)
from truestep.spec.arithmetic.forms import any_of, between, extra_roundings, saved
from truestep.spec.arithmetic.primitives import exp
from truestep.spec.arithmetic.table import is_elementwise, through_sigmoid
from truestep.spec.arithmetic.tensors import broadcast_to, total

Vertex = Expression | Composite
Terms = list[Expression]
Flow = Iterator[tuple[Expression, Expression]]  # a value, and one term of its cotangent

_ALGEBRAIC = ("negate", "add", "multiply", "divide")
_CHOICES: dict[str, Callable[..., Expression]] = {"any_of": any_of, "between": between}
_ONE = lift(1)
_MOST_TERMS = 16  # past so many, a cotangent is added up before it is passed on
_MOST_STEPS = 20_000
# What multiplies a sum afterwards may be moved into it: once into each factor of its terms.
_MOVED_IN = 2
# An op's code reads an input up to three times, as in x·x and x. Autograd adds each part alone.
_HIDDEN_ADDITIONS = 2


def derive(
    outputs: Sequence[Expression], cotangents: Sequence[Expression], inputs: Sequence[Expression]
) -> list[Expression]:
    """The gradient of each of the variables `inputs`."""
    seeds = list(zip(outputs, cotangents, strict=True))
    passes = [_Reverse(outputs, inputs, each).pull(seeds, set(inputs)) for each in (False, True)]
    return _merged([any_of(*(_sum(terms[x], x.shape) for terms in passes)) for x in inputs])


class _Reverse:
    """One reverse pass. A sum or product is either `saved`, or joins the terms that use it."""

    def __init__(
        self, outputs: Sequence[Expression], inputs: Sequence[Expression], saves_algebra: bool
    ) -> None:
        self._saves_algebra, self._steps = saves_algebra, count()
        self._origin, self._kept = cache(_origin), cache(self._as_kept)
        self._sources = cache(self._separate_sources)
        self._additions: dict[Expression, int] = {}  # those that a term hides inside itself
        every = ordered(list[Vertex](outputs), self._below)
        self._position: dict[Vertex, int] = {x: at for at, x in enumerate(every)}
        self._inputs_of: dict[Vertex, set[Vertex]] = {}
        for each in every:
            below = (self._inputs_of[x] for x in self._below(each))
            self._inputs_of[each] = ({each} & set(inputs)).union(*below)

    def pull(
        self, seeds: Sequence[tuple[Expression, Expression]], stop: Collection[Vertex]
    ) -> dict[Vertex, Terms]:
        """The cotangents that reach `stop`, from those of the `seeds`."""
        terms = defaultdict[Vertex, Terms](list)
        outputs = defaultdict[Vertex, dict[int, Terms]](dict)
        for node, term in seeds:
            terms[node].append(term)
        for each in reversed(ordered(list(terms), lambda x: () if x in stop else self._next(x))):
            if each in stop or not (terms[each] or outputs[each]):
                continue
            if next(self._steps) > _MOST_STEPS:
                raise WorkLimitError("its forms nest too deeply to derive a VJP; use define_vjp")
            own = self._interleaved(terms[each])
            own = own if len(own) <= _MOST_TERMS else [_sum(own)]
            if isinstance(each, Composite):
                flow = self._through_op(each, outputs[each])
            elif origin := self._origin(each):
                outputs[origin[0]][origin[1]] = own
                continue
            else:
                flow = (self._through_forms if _has_forms(each) else self._through)(each, own)
            for target, term in flow:
                terms[target].append(term)
        return {each: self._interleaved(terms[each]) for each in stop}

    def _interleaved(self, terms: Terms) -> Terms:
        """A term may take part in the additions that the others hide."""
        counts = [self._additions.get(each, 0) for each in terms]
        pairs = zip(terms, (sum(counts) - each for each in counts), strict=True)
        return [extra_roundings(term, count) if count else term for term, count in pairs]

    def _below(self, vertex: Vertex) -> Sequence[Vertex]:
        if isinstance(vertex, Composite):
            return vertex.arguments
        if origin := self._origin(vertex):
            return origin[:1]
        if _has_forms(vertex):
            return vertex.arguments
        return _operands(vertex)[: PRIMITIVES[vertex.primitive].reads]

    def _next(self, vertex: Vertex) -> Iterable[Vertex]:
        if isinstance(vertex, Expression) and _has_forms(vertex) and not self._origin(vertex):
            return self._sources(vertex)
        return self._varying(self._below(vertex))

    def _varying(self, vertices: Iterable[Vertex]) -> list[Vertex]:
        return [each for each in vertices if self._inputs_of[each]]

    def _as_kept(self, value: Expression) -> Expression:
        is_open = value.primitive in _ALGEBRAIC and not self._saves_algebra
        is_given = value.is_coefficient or value.primitive in ("variable", "saved")
        return value if is_open or is_given else saved(value)

    def _through(self, node: Expression, terms: Terms) -> Flow:
        operands = _operands(node)
        kept, rule = [*map(self._kept, operands)], PRIMITIVES[node.primitive].derivative
        by_rule = cache(lambda u: dict(enumerate(rule(u, node, *kept))))

        def pulled(u: Expression, at: int) -> Expression | None:
            target = operands[at]
            if node.primitive == "dot" and at < 2 and target.shape != node.arguments[at].shape:
                return _scaled_sum(lambda x: by_rule(x)[at], u, _is_scaled(target))
            if (term := by_rule(u).get(at)) is None or term.shape == target.shape:
                return term
            is_computed = _unmoved(target).primitive != "variable"
            return _scaled_sum(lambda x: total(x, target.shape), term, is_computed)

        for at, target in enumerate(self._below(node)):
            if self._inputs_of[target]:
                is_aligned = node.primitive != "take" and operands[at].shape == node.shape
                adds_up = node.primitive not in ("reshape", "total") and not is_aligned
                yield from _flow(operands[at], terms, adds_up, pulled, at)

    def _through_op(self, call: Composite, outputs: dict[int, Terms]) -> Flow:
        kept = [*map(self._kept, call.arguments)]
        if len(call.shapes) == 1:
            terms, by_rule = outputs[0], cache(lambda u: call.vjp([u], kept))
        else:
            sums = [_sum(outputs.get(at, []), shape) for at, shape in enumerate(call.shapes)]
            terms, by_rule = sums[:1], cache(lambda u: call.vjp(sums, kept))
        for at, target in enumerate(call.arguments):
            if self._inputs_of[target]:
                adds_up = not (call.is_elementwise and target.shape == call.shapes[0])
                for _, term in _flow(target, terms, adds_up, lambda u, at: by_rule(u)[at], at):
                    self._additions[term] = _HIDDEN_ADDITIONS
                    yield target, term

    def _through_forms(self, node: Expression, terms: Terms) -> Flow:
        sources = self._sources(node)
        forms = [
            self.pull([(form, total(u, form.shape)) for u in terms], set(sources))
            for form in node.arguments
        ]
        for source in sources:
            if len({tuple(map(id, each[source])) for each in forms}) == 1:
                yield from ((source, term) for term in forms[0][source])
            else:
                term = _CHOICES[node.primitive](*(_sum(x[source], source.shape) for x in forms))
                self._additions[term] = max(len(each[source]) for each in forms) - 1
                yield source, term

    def _separate_sources(self, node: Expression) -> list[Expression]:
        """The latest values that its forms depend on, of which no two share an input.

        Forms agree on the derivative by such a value. They need not, by values that are linked.
        """
        found = set(self._varying(node.arguments))

        def is_linked(each: Vertex) -> bool:
            others = (self._inputs_of[x] for x in found if x is not each)
            return isinstance(each, Composite) or any(self._inputs_of[each] & x for x in others)

        while linked := [each for each in found if is_linked(each)]:
            found.remove(latest := max(linked, key=self._position.__getitem__))
            found.update(self._varying(self._below(latest)))
        values = (each for each in found if isinstance(each, Expression))
        return sorted(values, key=self._position.__getitem__)


def _flow(
    target: Expression,
    terms: Terms,
    adds_up: bool,
    pulled: Callable[[Expression, int], Expression | None],
    at: int,
) -> Flow:
    """Where a step `adds_up` elements, the terms may be added before it or after it."""
    parts = [x for u in terms if (x := pulled(u, at)) is not None]
    if adds_up and len(parts) > 1 and (whole := pulled(_sum(terms), at)) is not None:
        parts = [any_of(whole, _sum(parts))]
    return ((target, each) for each in parts)


def _scaled_sum(
    add_up: Callable[[Expression], Any], terms: Expression, is_scaled_later: bool
) -> Expression:
    """With the coefficients among the factors of `terms` inside the sum, or outside it."""

    def added(terms: Expression) -> Expression:
        return lift(add_up(extra_roundings(terms, _MOVED_IN) if is_scaled_later else terms))

    rest, scale = _factored(terms)
    return added(terms) if rest is terms else any_of(added(terms), added(rest) * scale)


def _factored(value: Expression) -> tuple[Expression, Expression]:
    """A product as its tensors, and its coefficients."""
    if value.is_coefficient:
        return _ONE, value
    if value.primitive not in ("multiply", "divide", "negate", "reshape", "broadcast"):
        return value, _ONE
    rests, scales = zip(*map(_factored, value.arguments), strict=True)
    if all(each is _ONE for each in scales):
        return value, _ONE
    scale = scales[0] / scales[1] if value.primitive == "divide" else reduce(operator.mul, scales)
    is_left_alone = len(rests) == 2 and rests[1] is _ONE
    return rests[0] if is_left_alone else replace(value, arguments=rests), scale


def _origin(node: Expression) -> tuple[Composite, int] | None:
    """a/(1 + eᵗ) is a·σ(−t), which backward passes take for a sigmoid however it is written."""
    if node.output_of or node.primitive != "divide" or node.arguments[1].primitive != "add":
        return node.output_of
    parts = {each.primitive: each for each in node.arguments[1].arguments}
    if parts.keys() != {"constant", "exp"} or parts["constant"].attribute != 1:
        return None
    if node.arguments[1].output_of or parts["exp"].output_of:  # a detach, or a VJP of its own
        return None

    def vjp(cotangents: Sequence[Expression], arguments: Sequence[Expression]) -> Terms:
        (u,), (a, t) = cotangents, arguments
        power = saved(exp(t))
        divisor = saved(1 + power)
        forms = through_sigmoid(u * a, t, saved(1 / divisor)), u * a * power / (divisor * divisor)
        return [total(u / divisor, a.shape), -total(any_of(*forms), t.shape)]

    return Composite((node.arguments[0], *parts["exp"].arguments), (node.shape,), vjp, True), 0


def _has_forms(node: Expression) -> bool:
    return node.primitive in _CHOICES and len(node.arguments) > 1


def _operands(node: Expression) -> Sequence[Expression]:
    if node.primitive != "dot":
        return node.arguments
    are_spread = (x.primitive == "broadcast" and not x.output_of for x in node.arguments)
    return [x.arguments[0] if y else x for x, y in zip(node.arguments, are_spread, strict=True)]


def _unmoved(value: Expression) -> Expression:
    while value.arguments and PRIMITIVES[value.primitive].kind in ("moving", "annotation"):
        value = value.arguments[0]
    return value


def _is_scaled(value: Expression) -> bool:
    """Whether it has a factor that whole rows or columns share."""
    value = _unmoved(value)
    if value.primitive not in ("multiply", "divide", "negate"):
        return False
    return any(x.shape != value.shape or _is_scaled(x) for x in value.arguments)


def _sum(terms: Terms, shape: tuple[int, ...] = ()) -> Expression:
    return reduce(operator.add, terms) if terms else broadcast_to(0, shape)


def _merged(outputs: Sequence[Expression]) -> list[Expression]:
    """With equal nodes made one, so that what the passes have in common is bounded once."""
    known: dict[Any, Expression] = {}
    new: dict[Expression, Expression] = {}
    for node in nodes_of(outputs):
        arguments = tuple(new[each] for each in node.arguments)
        if _has_forms(node) and len(arguments := tuple(dict.fromkeys(arguments))) == 1:
            new[node] = arguments[0]
            continue
        key = (node.primitive, _hashable(node.attribute), node.shape, *map(id, arguments))
        same = node if node.is_coefficient else replace(node, arguments=arguments, output_of=None)
        new[node] = known.setdefault(key, same)
    return [new[each] for each in outputs]


def _hashable(attribute: Any) -> Any:
    if isinstance(attribute, tuple):
        return tuple(map(_hashable, attribute))
    return np.asarray(attribute).tobytes() if hasattr(attribute, "__array__") else attribute


def elementwise_form(outputs: Sequence[Expression]) -> list[Any] | None:
    """All of these expressions but their shapes. None unless each element stands alone."""
    nodes = nodes_of(outputs)
    if not all(map(is_elementwise, nodes)):
        return None
    number = {node: at for at, node in enumerate(nodes)}
    listed = [(x.primitive, x.attribute, [number[y] for y in x.arguments]) for x in nodes]
    return [*listed, *(number[each] for each in outputs)]
