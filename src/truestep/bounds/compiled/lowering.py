"""Writes nodes to a tape, as interval arithmetic that is rounded outward."""

import sys
from collections.abc import Iterable, Sequence
from functools import reduce
from typing import Any, NamedTuple

from truestep.bounds.compiled.machine import loaded_as
from truestep.bounds.compiled.nodes import Node
from truestep.bounds.compiled.tape import Given, Register, Tape
from truestep.bounds.compiled.upper import Pairs, Singles, Upper, negated

_SAFE = 2.0**900  # a result in this range cannot overflow, however its ends are rounded


class Ends(NamedTuple):
    """A real is at most `up`, and its negation is at most `down`."""

    up: Upper
    down: Upper

    @property
    def negated(self) -> "Ends":
        return Ends(self.down, self.up)


class Outcome(NamedTuple):
    """Where a test is surely true, and where it is surely false."""

    yes: Register
    no: Register


def ancestors(roots: Iterable[Node]) -> list[Node]:
    """The roots and all that they need, each after its arguments."""
    seen: dict[int, Node] = {}
    waiting = list(roots)
    while waiting:
        if (node := waiting.pop()).serial not in seen:
            seen[node.serial] = node
            waiting += node.arguments
    return [seen[each] for each in sorted(seen)]


class Lowering:
    """Each operation of a node is the method of that name. `parts` has what each load reads."""

    def __init__(self, is_paired: bool) -> None:
        self.tape = Tape()
        self.parts: list[Any] = []
        self.upward = (Pairs if is_paired else Singles)(self.tape)
        self._zero, self._infinity = self.upward.number(0), Upper(self.tape.infinity)

    def lower(self, roots: Sequence[Node]) -> list[Any]:
        """The `Ends` of each real, and the `Outcome` of each test."""
        known: dict[int, Any] = {}
        for node in ancestors(roots):
            arguments = (known[each.serial] for each in node.arguments)
            known[node.serial] = getattr(self, f"_{node.operation}")(node, *arguments)
        return [known[each.serial] for each in roots]

    def _loads(self, node: Node) -> list[Register]:
        first = len(self.parts)
        self.parts += node.data
        return [self.tape("load", at, loaded_as(x.dtype)) for at, x in enumerate(node.data, first)]

    def _exactly(self, value: Register) -> Ends:
        return Ends(Upper(value), Upper(self.tape.negate(value)))

    def _arrays(self, node: Node) -> Ends:
        """One array of exact values; or the heads of both ends, and then any tails."""
        parts = self._loads(node)
        if len(parts) == 1:
            return self._exactly(parts[0])
        return Ends(Upper(*parts[::2]), Upper(*parts[1::2]))

    def _restricted(self, node: Node, x: Ends, test: Outcome) -> Ends:
        return self._exactly(self.tape("select", test.yes, x.up.head, self.tape.number(1)))

    def _constant(self, node: Node) -> Ends:
        return Ends(self.upward.number(node.data), self.upward.number(negated(node.data)))

    def _parameter(self, node: Node) -> Ends:
        parts = range(1 + isinstance(self.upward, Pairs))
        return Ends(
            *(
                Upper(*(self.tape("number", Given(node.data, sign, at)) for at in parts))
                for sign in (1, -1)
            )
        )

    def _between(self, node: Node, low: Ends, high: Ends) -> Ends:
        return Ends(high.up, low.down)

    def _anything(self, node: Node) -> Ends:
        return Ends(self._infinity, self._infinity)

    def _negate(self, node: Node, x: Ends) -> Ends:
        return x.negated

    def _add(self, node: Node, x: Ends, y: Ends) -> Ends:
        return self._both_defined(node, *map(self.upward.add, x, y))

    def _greater(self, node: Node, x: Ends, y: Ends) -> Ends:
        up, down = self.upward.greater(x.up, y.up), self.upward.lesser(x.down, y.down)
        return self._both_defined(node, up, down)

    def _multiply(self, node: Node, x: Ends, y: Ends) -> Ends:
        (a, a_sign), (b, b_sign) = map(_upright, node.arguments, (x, y))
        if a_sign and b_sign:
            # Two ends that were rounded to below 0 must not meet.
            is_constant = node.arguments[1].operation in ("constant", "parameter")
            least = self._low(b) if is_constant else self._at_least(self._low(b), 0)
            up, down = self.upward.multiply(a.up, b.up), self.upward.multiply(a.down, least)
            product = self._both_defined(node, up, down)
        elif a_sign or b_sign:
            product = self._greater_multiple(node, *((a, b, b) if b_sign else (b, a, a)))
        else:
            product = Ends(*(self._greatest_corner(node, each, b) for each in (a, a.negated)))
        return product.negated if (a_sign < 0) != (b_sign < 0) else product

    def _greatest_corner(self, node: Node, x: Ends, y: Ends) -> Upper:
        ends = (dict.fromkeys((each.up, self._low(each))) for each in (x, y))
        mine, its = ends
        corners = (self._defined(node, self.upward.multiply(p, q)) for p in mine for q in its)
        return reduce(lambda p, q: self._defined(node, self.upward.greater(p, q)), corners)

    def _greater_multiple(self, node: Node, x: Ends, least: Ends, most: Ends) -> Ends:
        """x·most where x is above 0, and else x·least. That rises with x."""

        select, multiply = self.upward.select, self.upward.multiply
        up = multiply(x.up, select(self._is_above(x.up, 0), most.up, self._low(least)))
        down = multiply(x.down, select(self._is_above(x.down, 0), least.up, self._low(most)))
        return self._both_defined(node, up, down)

    def _reciprocal(self, node: Node, x: Ends) -> Ends:
        if (floor := node.arguments[0].floor) >= 0:
            return self._inverted(node, x, floor)
        positive, negative = self._inverted(node, x, 0), self._inverted(node, x.negated, 0).negated
        is_positive, is_negative = (self._is_above(self._low(each), 0) for each in (x, x.negated))
        select = self.upward.select
        return Ends(
            *(
                select(is_positive, above, select(is_negative, below, self._infinity))
                for above, below in zip(positive, negative, strict=True)
            )
        )

    def _inverted(self, node: Node, x: Ends, floor: float) -> Ends:
        """For x that is at least `floor`, which is at least 0."""
        up = self.upward.over(1, self._at_least(self._low(x), floor))
        down = self.upward.over(-1, self._at_least(x.up, sys.float_info.min))
        if node.arguments[0].ceiling >= _SAFE:
            down = self.upward.select(self._is_above(x.up, _SAFE), self._zero, down)
        return self._both_defined(node, up, down)

    def _root(self, node: Node, x: Ends) -> Ends:
        up, low = (self._at_least(each, 0) for each in (x.up, self._low(x)))
        return self._both_defined(node, self.upward.root(1, up), self.upward.root(-1, low))

    def _on_grid(self, node: Node, x: Ends) -> Ends:
        """The least number of a format at or above x, as if the format had no greatest."""
        t, (precision, smallest_normal) = self.tape, node.data

        def ceiling(end: Upper) -> Register:
            value = self.upward.double(end)
            binade = t.greater(t("binade", value), t.number(smallest_normal))
            spacing = t(
                "multiply", t.lesser(binade, t.number(2.0**1023)), t.number(2.0 ** (1 - precision))
            )
            return t("multiply", t("ceiling", t("divide", value, spacing)), spacing)

        return Ends(Upper(ceiling(x.up)), Upper(t.negate(ceiling(self._low(x)))))

    def _where(self, node: Node, test: Outcome, x: Ends, y: Ends) -> Ends:
        def chosen(a: Upper, b: Upper) -> Upper:
            either = self._defined(node, self.upward.greater(a, b))
            return self.upward.select(test.yes, a, self.upward.select(test.no, b, either))

        return Ends(*map(chosen, x, y))

    def _flags(self, node: Node) -> Outcome:
        return Outcome(*self._loads(node))

    def _settled(self, node: Node) -> Outcome:
        """Or left open, if its range is from false to true."""
        relations = ("at_most" if each else "less" for each in (node.floor, not node.ceiling))
        return Outcome(*(self.tape(each, self._zero.head, self._zero.head) for each in relations))

    def _within(self, node: Node, x: Ends) -> Outcome:
        """For exact values, which may be NaN."""
        t, (low, high) = self.tape, map(self.tape.number, node.data)
        yes = t("and", t("at_most", low, x.up.head), t("at_most", x.up.head, high))
        return Outcome(yes, t("not", yes))

    def _less(self, node: Node, x: Ends, y: Ends) -> Outcome:
        sum_is = self.upward.sum_is
        return Outcome(sum_is("less", x.up, y.down), sum_is("at_most", y.up, x.down))

    def _not(self, node: Node, test: Outcome) -> Outcome:
        return Outcome(test.no, test.yes)

    def _and(self, node: Node, x: Outcome, y: Outcome) -> Outcome:
        return Outcome(self.tape.both(x.yes, y.yes), self.tape("or", x.no, y.no))

    def _low(self, x: Ends) -> Upper:
        return self.upward.negate(x.down)

    def _is_above(self, x: Upper, floor: float) -> Register:
        """Exact for a floor of 0."""
        return self.tape("less", self.tape.number(floor), self.upward.double(x))

    def _at_least(self, x: Upper, floor: float) -> Upper:
        return self.upward.select(self._is_above(x, floor), x, self.upward.number(floor))

    def _defined(self, node: Node, x: Upper) -> Upper:
        is_safe = all(z.floor > -_SAFE and z.ceiling < _SAFE for z in (node, *node.arguments))
        return x if is_safe else self.upward.defined(x)

    def _both_defined(self, node: Node, up: Upper, down: Upper) -> Ends:
        return Ends(self._defined(node, up), self._defined(node, down))


def _upright(node: Node, x: Ends) -> tuple[Ends, int]:
    """x or −x, whichever is never negative, and the sign that it had; 0 if neither is."""
    if node.floor >= 0:
        return x, 1
    return (x.negated, -1) if node.ceiling <= 0 else (x, 0)
