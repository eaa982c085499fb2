"""Plans the bound and the true value of expressions, as one kernel for each node."""

import operator
from collections.abc import Callable, Hashable, Mapping, Sequence
from fractions import Fraction
from functools import lru_cache, partial
from typing import Any

import numpy as np

from truestep.bounds import error_rules, row_rules
from truestep.bounds.expansion import ALGEBRAIC, expand, structure_of
from truestep.bounds.interpreted.engine import Enclosed, Engine, Planes, Rows, Rule, aligned, full
from truestep.bounds.interpreted.kernels import range_of
from truestep.bounds.interval import Interval, choose, point
from truestep.bounds.overriding import Unsupported
from truestep.bounds.stages import Range
from truestep.bounds.walk import FURTHER_FORMS, Walk, quantized
from truestep.core.lru_cache import LruCache
from truestep.core.shapes import Shape
from truestep.spec.arithmetic.expression import PRIMITIVES, Expression
from truestep.spec.arithmetic.primitives import FUNCTIONS

# A step of a plan. It is given the engine, and the results of the steps before it.
Step = Callable[["Engine", list[Planes]], Planes]
_WITH_NUMBERS = ("integer_power", "quantized")  # whose true value depends on the attribute


class _OneNode(Walk):
    """Its inputs are one node's operands: each under itself, or under (itself,) if not cast."""

    _inputs: Any

    def value(self, node: Expression) -> Interval:
        return self._inputs[node,]  # type: ignore[no-any-return]

    def _operand(self, operand: Expression, user: Expression) -> Interval:
        return self._inputs[operand]  # type: ignore[no-any-return]


class Plan:
    """The steps that give the truth and the bound of some outputs, in any format.

    It serves any outputs of the same structure. `positions` numbers their nodes, and so says where
    to find each coefficient. The other numbers here are places in a list of `size` values.
    """

    def __init__(
        self, outputs: Sequence[Expression], positions: Mapping[Expression, int], first_forms: bool
    ) -> None:
        self._stored, self._positions, self._first_forms = set(outputs), positions, first_forms
        self._known: dict[Hashable, int] = {}
        self.size = 0
        self.inputs: dict[str, int] = {}  # its truth, and then its bound
        self.coefficients: dict[tuple[int, Range | None, bool], int] = {}
        self.steps: list[tuple[int, Step]] = []
        self.unlimited: list[int] = []  # the values that may go past any format's range
        self.outputs = [(self._true(x), self._bound(x, "own"), x.shape) for x in outputs]

    def _place(self, places: dict[Any, int], key: Hashable, count: int = 1) -> int:
        if key not in places:
            places[key], self.size = self.size, self.size + count
        return places[key]

    def _add(self, step: Step) -> int:
        self.steps.append((self.size, step))
        self.size += 1
        return self.size - 1

    def _each(self, key: Hashable, rule: Rule, operands: Sequence[int], shape: Shape) -> int:
        key = _interned(key)
        return self._add(
            lambda engine, x: engine.each(key, rule, [x[at] for at in operands], shape)
        )

    def _coefficient(self, node: Expression, cast_in: Range | None, is_true: bool = False) -> int:
        return self._place(self.coefficients, (self._positions[node], cast_in, is_true))

    def _bound(self, node: Expression, range: Range, is_cast: bool = False) -> int:
        """As `Walk.value`."""
        if node.is_coefficient:
            return self._coefficient(node, range if is_cast else None)
        if (at := self._known.get((node, range))) is None:
            at = self._computed(node, range)
            if node in self._stored:
                output = lambda engine, x: engine.stages(range).output(x)  # noqa: E731
                at = self._each(("output", range), output, [at], node.shape)
            self._known[node, range] = at
        return at

    def _computed(self, node: Expression, range: Range) -> int:
        """A kernel is traced from `Walk.compute`. Its key holds all that this reads of the node."""
        primitive, arguments = node.primitive, node.arguments
        if self._first_forms and primitive in FURTHER_FORMS:
            return self._bound(arguments[0], range, True)
        detail: Any = None
        if primitive in ALGEBRAIC:
            terms = expand(node, self._stored)
            order = {x: None for term in terms for x in term.factors + term.divisors}
            numbers = {x: -1 - at if x.is_coefficient else at for at, x in enumerate(order)}.get
            arguments = tuple(order)
            detail = tuple(
                (x.negative, tuple(map(numbers, x.factors)), tuple(map(numbers, x.divisors)))
                for x in terms
            )
        elif primitive in (*_WITH_NUMBERS, "extra_roundings", "shared", "widened_range", "any_of"):
            detail = node.attribute
        names: list[Any] = [*arguments]
        if primitive == "variable":
            names, operands = [node.attribute], [self._place(self.inputs, node.attribute, 2) + 1]
        elif primitive == "widened_range":
            names, operands = [arguments[:1]], [self._bound(arguments[0], node.attribute)]
            self.unlimited += operands * (node.attribute == "unlimited")
        else:
            operands = [self._bound(each, range, True) for each in arguments]
        if PRIMITIVES[primitive].kind == "moving":
            return self._moved(node, operands)
        if primitive == "interpolate":
            names.append(arguments[2:3])
            operands.append(self._bound(arguments[2], range))
        elif primitive == "shifted_exp":
            operands[1] = operands[0] if self._first_forms else self._rescalings(node, operands[1])
        elif primitive in ("total", "dot"):
            detail = len(set(arguments[:2]))
        elif primitive == "running_mean":
            detail = node.attribute[1]
        stored, first_forms = self._stored, self._first_forms

        def rule(engine: Engine, *intervals: Interval) -> Interval:
            inputs = dict(zip(names, intervals, strict=True))
            return _OneNode(stored, inputs, engine.stages(range), first_forms).compute(node)

        key = primitive, detail, range, first_forms and primitive not in ALGEBRAIC
        return self._applied(node, key, _shares if primitive == "shares" else rule, operands)

    def _applied(self, node: Expression, key: Hashable, rule: Rule, operands: list[int]) -> int:
        """Elementwise or along rows, as the node's primitive is."""
        primitive = node.primitive
        if primitive == "shares":
            present, to_first = node.attribute
            ranks = np.arange(node.shape[-1], 0, -1) if to_first else np.ones(1)
            planes = np.stack([np.broadcast_to(x, node.shape) for x in (ranks, ranks, present)])
            operands = [*operands, self._add(lambda engine, values: planes)]
        elif primitive not in ("total", "dot", "greatest", "running_mean", "running_squares"):
            return self._each(key, rule, operands, node.shape)
        # The first argument of a running form is the plain form, which has no rows.
        skipped = int(primitive.startswith("running"))
        wide, narrow = operands[skipped:2], operands[:skipped] + operands[2:]
        in_order = (lambda engine, x, plain: rule(engine, plain, x)) if skipped else rule
        result = None if primitive == "shares" else node.shape
        rows = Rows.of(node.arguments[skipped].shape, PRIMITIVES[primitive].axes(node), result)
        key, reads_length = _interned(key), bool(skipped or self._first_forms)

        def step(engine: Engine, values: list[Planes]) -> Planes:
            planes = ([values[at] for at in each] for each in (wide, narrow))
            own = (key, rows.length) if reads_length or engine.assumed.partial_sums else key
            return engine.along_rows(own, in_order, next(planes), next(planes), rows)

        return self._add(step)

    def _moved(self, node: Expression, operands: Sequence[int]) -> int:
        first, shape = operands[0] if operands else 0, node.shape
        if node.primitive == "broadcast":
            return self._add(lambda engine, values: aligned(values[first], len(shape)))
        sources = [(at, each.shape) for at, each in zip(operands, node.arguments, strict=True)]
        if node.primitive == "reshape":
            return self._add(lambda engine, x: full(x[first], sources[0][1]).reshape(3, *shape))

        positions = np.asarray(node.attribute)

        def take(engine: Engine, values: list[Planes]) -> Planes:
            flat = [full(values[at], own).reshape(3, -1) for at, own in sources]
            return np.asarray(np.concatenate([*flat, engine.zero[:, None]], 1).take(positions, 1))

        return self._add(take)

    def _rescalings(self, node: Expression, at: int) -> int:
        def counted(engine: Engine, values: list[Planes]) -> Planes:
            low, high, _ = full(values[at], node.arguments[1].shape)
            counts = row_rules.greater_values(low, high, node.attribute)
            return np.broadcast_to(counts, (3, *counts.shape))

        return self._add(counted)

    def _true(self, node: Expression) -> int:
        if node.is_coefficient:
            return self._coefficient(node, None, True)
        if node.primitive == "variable":
            return self._place(self.inputs, node.attribute, 2)
        if (at := self._known.get(node)) is None:
            primitive = PRIMITIVES[node.primitive]
            operands = list(map(self._true, node.arguments[: primitive.reads]))
            if primitive.kind == "annotation":
                at = operands[0]
            elif primitive.kind == "moving":
                at = self._moved(node, operands)
            else:
                key = node.primitive, node.attribute if node.primitive in _WITH_NUMBERS else None
                at = self._applied(node, key, partial(_true_rule, *key), operands)
            self._known[node] = at
        return at


def enclose(
    engine: Engine,
    outputs: tuple[Expression, ...],
    inputs: Mapping[str, Planes | Enclosed],
    first_forms: bool,
) -> list[Enclosed]:
    """Raises Unsupported where a bound may be missing only because these numbers overflowed."""
    plan, nodes = _planned(outputs, first_forms)
    values: list[Any] = [None] * plan.size
    for name, at in plan.inputs.items():
        values[at : at + 2] = engine.entering(inputs[name])
    for (position, cast_in, is_true), at in plan.coefficients.items():
        values[at] = engine.coefficient(nodes[position], cast_in, is_true)
    for at, step in plan.steps:
        values[at] = step(engine, values)
    found = [  # a value is a view of its kernel's operands too, which it would keep alive
        Enclosed(engine, *(full(values[at], shape).copy() for at in both))
        for *both, shape in plan.outputs
    ]
    may_overflow = not all(values[each][2].all() for each in plan.unlimited)
    if may_overflow and not all(each.allowed[2].all() for each in found):
        raise Unsupported("an intermediate that may have any size")
    return found


# A kernel is looked up at each step, and a long key takes long to hash.
_interned: Callable[[Hashable], Hashable] = lru_cache(1 << 12)(lambda key: object())
_plans: LruCache[Plan] = LruCache(1024)


@lru_cache(maxsize=512)
def _planned(outputs: tuple[Expression, ...], first_forms: bool) -> tuple[Plan, list[Expression]]:
    """Gives the nodes by position too."""
    structure, positions = structure_of(outputs)
    plan = _plans.get((structure, first_forms), partial(Plan, outputs, positions, first_forms))
    return plan, list(positions)


def _shares(engine: Engine, values: Interval, present: Interval) -> Interval:
    return row_rules.shares(values, present.is_bounded)


def _true_shares(values: Interval, present: Interval) -> Interval:
    """Of the tied values, those of the highest rank share equally. `present.low` is the rank."""
    possible = row_rules.shares(values, present.is_bounded)
    ranks = possible.high * present.low
    wins = ranks == row_rules.row_greatest(ranks)
    count = row_rules.row_sums(wins)
    equal = Interval(wins, wins, possible.is_bounded) * Interval(count, count).reciprocal()
    return choose(row_rules.row_all(values.low == values.high), equal, possible)


def _sum(*terms: Interval) -> Interval:
    return row_rules.terms_of(list(terms[:2]), (), next(iter(terms[2:]), None)).total


_TRUE: dict[str, Callable[..., Interval]] = {
    "negate": operator.neg,
    "add": operator.add,
    "multiply": lambda *factors: error_rules.multiply(factors),
    "divide": lambda x, y: x * y.reciprocal(),
    "maximum": error_rules.maximum,
    "by_sign": error_rules.by_sign,
    "interpolate": lambda old, new, keep, weight: old + weight * (new - old),
    **{name: partial(range_of, name) for name in (*FUNCTIONS, "sqrt", "power")},
    "shifted_exp": partial(range_of, "exp"),
    "shares": _true_shares,
    "total": _sum,
    "dot": _sum,
    "greatest": lambda values: row_rules.greatest(values, ()),
}


def _true_rule(name: str, attribute: Any, engine: Engine, *operands: Interval) -> Interval:
    if attribute is None:
        return _TRUE[name](*operands)
    if name == "quantized":
        return quantized(attribute, *operands)
    if attribute < 4:  # which keeps an exact power a point
        return error_rules.multiply(operands * attribute)
    return range_of("power", *operands, point(Fraction(attribute)))
