"""Rewrites nested `+ - * /` as a sum of products, so that no bound depends on the parentheses."""

from collections.abc import Collection, Hashable, Sequence
from dataclasses import dataclass

import numpy as np

from truestep.spec.arithmetic.enclosure import Enclosure
from truestep.spec.arithmetic.expression import Expression

ALGEBRAIC = ("negate", "add", "multiply", "divide")


@dataclass(frozen=True, eq=False)
class Monomial:
    negative: bool
    factors: tuple[Expression, ...]
    divisors: tuple[Expression, ...] = ()

    def __neg__(self) -> "Monomial":
        return Monomial(not self.negative, self.factors, self.divisors)

    def __mul__(self, other: "Monomial") -> "Monomial":
        return Monomial(
            self.negative != other.negative,
            self.factors + other.factors,
            self.divisors + other.divisors,
        )

    def divides(self, other: "Monomial") -> bool:
        """Whether `other` holds every factor and divisor of this one."""
        pairs = ((self.factors, other.factors), (self.divisors, other.divisors))
        ids = ((list(map(id, mine)), list(map(id, its))) for mine, its in pairs)
        return all(mine.count(each) <= its.count(each) for mine, its in ids for each in mine)


def expand(root: Expression, stored: Collection[Expression]) -> list[Monomial]:
    """The terms of `root`.

    Coefficients are multiplied into a sum of tensors, so η·(g+λp) is ηg+ηλp. Four things stay
    whole: a stored value, an inner sum of coefficients such as 1−β, a sum that is
    multiplied by another tensor, and a divisor that is a quotient.
    """

    def kind(node: Expression) -> str:
        return "stored" if node is not root and node in stored else node.primitive

    def terms(node: Expression) -> list[Monomial]:
        if kind(node) == "negate":
            return [-each for each in terms(node.arguments[0])]
        if kind(node) == "add" and (node is root or not node.is_coefficient):
            return [each for argument in node.arguments for each in terms(argument)]
        whole = product(node)
        tensors = [each for each in whole.factors + whole.divisors if not each.is_coefficient]
        if len(tensors) != 1 or kind(tensors[0]) != "add" or tensors[0] in set(whole.divisors):
            return [whole]
        others = tuple(each for each in whole.factors if each is not tensors[0])
        scale = Monomial(whole.negative, others, whole.divisors)
        return [scale * each for each in terms(tensors[0])]

    def product(node: Expression) -> Monomial:
        if kind(node) == "negate":
            return -product(node.arguments[0])
        if kind(node) not in ("multiply", "divide"):
            return Monomial(False, (node,))
        left, right = map(product, node.arguments)
        if node.primitive == "divide":
            if right.divisors:  # x/(y/z) works out y/z, whose overflow x·z/y would not allow for
                right = Monomial(False, (node.arguments[1],))
            right = Monomial(right.negative, (), right.factors)
        return left * right

    return terms(root)


def structure_of(
    outputs: Sequence[Expression], with_values: bool = False
) -> tuple[Hashable, dict[Expression, int]]:
    """All that their bounds depend on, and each node's number.

    Unless it is `with_values`, that leaves out the values of the coefficients. The steps of a rule
    differ only in those, so what is built for one serves the next.
    """
    positions: dict[Expression, int] = {}
    nodes: list[Hashable] = []

    def position(node: Expression) -> int:
        if (at := positions.get(node)) is None:
            primitive, attribute = node.primitive, node.attribute
            if primitive == "take":
                attribute = np.asarray(attribute).tobytes()
            elif primitive == "shares":
                attribute = attribute[0].shape, attribute[0].tobytes(), attribute[1]
            elif isinstance(attribute, Enclosure):
                attribute = attribute.low, attribute.high
            # A product of coefficients joins the product that it is a factor of.
            is_leaf = node.is_coefficient and primitive not in ("negate", "multiply", "divide")
            if is_leaf and not with_values:
                nodes.append(None)
            else:
                nodes.append((primitive, attribute, node.shape, *map(position, node.arguments)))
            at = positions[node] = len(positions)
        return at

    return (*map(position, outputs), *nodes), positions
