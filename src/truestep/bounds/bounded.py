"""The bounded arithmetic: every value that a conforming implementation can give."""

from collections.abc import Collection, Mapping, Sequence
from fractions import Fraction
from functools import lru_cache, reduce
from typing import Any

import gmpy2
import numpy as np

from truestep.bounds import error_rules
from truestep.bounds.expansion import ALGEBRAIC, Monomial, expand
from truestep.bounds.interval import OUTWARD, Interval, choose, enclosing, image, upward
from truestep.bounds.rounding import Rounding, rounding_to
from truestep.core.formats import Format, get_format
from truestep.core.profiles import Assumptions, Profile, at_least, resolve_profile
from truestep.spec.arithmetic.enclosure import UNKNOWN, Enclosure
from truestep.spec.arithmetic.evaluation import Objects, each_element, objects
from truestep.spec.arithmetic.exact import Exact
from truestep.spec.arithmetic.expression import Expression


class Bounded:
    """For `truestep.spec`'s functions: each result is the enclosure of what conforms in `format`.

    It is [-inf, inf] where the element is undecided.
    """

    def __init__(self, format: object, profile: Profile | str | None = None) -> None:
        self._assumptions = resolve_profile(profile, get_format(format))

    def evaluate(self, outputs: Sequence[Expression], inputs: Mapping[str, Any]) -> list[Objects]:
        def enclosure(low: Any, high: Any, sure: bool) -> Enclosure:
            return Enclosure(low, high) if sure else UNKNOWN

        with upward():
            exact = {name: each_element(Exact().number, objects(x)) for name, x in inputs.items()}
            intervals = {name: given(enclosing(x), self._assumptions) for name, x in exact.items()}
            results = bound(outputs, intervals, self._assumptions)
            return [each_element(enclosure, each.low, each.high, each.sure) for each in results]


def given(value: Interval, assumptions: Assumptions) -> Interval:
    """An input. One that storage cannot hold, such as wider state, may be rounded to it first."""
    rounding = rounding_to(assumptions.storage, assumptions.flushes(assumptions.storage))
    fits = (value.low == value.high) & rounding.has(value.low)
    return value if np.all(fits) else choose(fits, value, rounding.apply(value))


def bound(
    outputs: Sequence[Expression], inputs: Mapping[str, Interval], assumptions: Assumptions
) -> list[Interval]:
    """The interval of each output. An output used by another may be stored before or after."""
    walk = _Walk(set(outputs), inputs, assumptions)
    with upward():
        return [walk.value(each).rearranged() for each in outputs]


class _Walk:
    """Chooses each node's error rule and the format that it rounds in."""

    def __init__(
        self, stored: Collection[Expression], inputs: Mapping[str, Interval], assumed: Assumptions
    ) -> None:
        self._stored = stored
        self._inputs = inputs
        self._assumed = assumed
        self._known: dict[Expression, Interval] = {}

    def value(self, node: Expression) -> Interval:
        if node.is_coefficient:
            return _coefficient(node, self._assumed)
        if node not in self._known:
            result = self.compute(node)
            if node in self._stored:
                result = self._store(result)
            self._known[node] = result
        return self._known[node]

    def compute(self, node: Expression) -> Interval:
        if node.primitive in ALGEBRAIC:
            return self._sum_of_products(node)
        arguments = [self._operand(each, node) for each in node.arguments]
        match node.primitive:
            case "variable":
                return self._read(self._inputs[node.attribute])
            case "constant":
                return self._rounding(self._format(node)).apply_to_exact(_point(node.attribute))
            case "any_of" | "between":
                return reduce(Interval.hull, arguments)
            case "reshape":
                return arguments[0].rearranged(lambda array: array.reshape(node.shape))
            case "broadcast":
                return arguments[0].rearranged(lambda array: np.broadcast_to(array, node.shape))
            case "total" | "dot":
                return self._accumulate(arguments, node)
            case "sqrt" | "log" | "power":
                return self._function(node.primitive, arguments, node)
            case "integer_power":
                rounding = self._rounding(self._format(node))
                repeated = error_rules.repeated_product(arguments[0], node.attribute, rounding)
                exponent = _point(Fraction(node.attribute))
                return repeated.hull(self._function("power", [*arguments, exponent], node))
            case "interpolate":
                return self._interpolate(arguments, node)
            case "saved":
                return self._store(arguments[0])
            case "maximum":
                return error_rules.maximum(*arguments)
            case "by_sign":
                return error_rules.by_sign(*arguments)
        raise AssertionError(f"no error rule for {node.primitive}")

    def _sum_of_products(self, node: Expression) -> Interval:
        terms = expand(node, self._stored)
        products = [self._product(term, terms, node) for term in terms]
        return error_rules.sum_of_products(products, self._rounding(self._format(node)))

    def _product(
        self, term: Monomial, terms: Sequence[Monomial], node: Expression
    ) -> error_rules.Product:
        value = {each: self._operand(each, node) for each in term.factors + term.divisors}
        can_be_factored_out = any(term.divides(other) for other in terms if other is not term)
        rounding, format, coefficient = None, self._format(node), self._assumed.coefficient
        may_fold = can_be_factored_out or any(each.is_coefficient for each in value)
        if may_fold and not coefficient.contains(format):
            rounding = self._rounding(format).or_coarser(self._rounding(coefficient))
        scales = [value[each] for each in term.factors if each.is_coefficient]
        return error_rules.Product(
            term.negative,
            [value[each] for each in term.factors],
            [value[each] for each in term.divisors],
            can_be_factored_out,
            [each for each in scales if each.magnitude() > 0],
            [value[each] for each in term.divisors if not each.is_coefficient],
            rounding,
        )

    def _interpolate(self, arguments: Sequence[Interval], node: Expression) -> Interval:
        old, new, _, weight = arguments
        keep = self.value(node.arguments[2])  # as a coefficient, before any cast
        compute, coefficient = self._assumed.compute, self._assumed.coefficient
        roundings = (self._rounding(compute), self._rounding(coefficient))
        is_wider = not compute.contains(self._assumed.storage)
        return error_rules.interpolate(old, new, keep, weight, *roundings, is_wider)

    def _function(self, name: str, arguments: Sequence[Interval], node: Expression) -> Interval:
        format = self._format(node)
        ulps = _point(self._assumed.ulps[name]).high
        exact = image(getattr(OUTWARD, name), *arguments)
        result = error_rules.function_result(exact, ulps, self._rounding(at_least(format)))
        return self._convert(result, at_least(format), format)

    def _accumulate(self, factors: Sequence[Interval], node: Expression) -> Interval:
        compute, accumulator = self._assumed.compute, self._assumed.accumulator
        factors = [self._convert(each, compute, accumulator) for each in factors]
        result = error_rules.accumulate(factors, node.attribute, self._rounding(accumulator))
        result = result.rearranged(lambda array: array.reshape(node.shape))
        return self._convert(result, accumulator, compute)

    def _operand(self, operand: Expression, user: Expression) -> Interval:
        """A coefficient may be rounded once more where it meets a tensor."""
        value = self.value(operand)
        if operand.is_coefficient == user.is_coefficient:
            return value
        return self._convert(value, self._assumed.coefficient, self._assumed.compute)

    def _read(self, value: Interval) -> Interval:
        storage = self._assumed.storage
        return self._convert(self._rounding(storage).read(value), storage, self._assumed.compute)

    def _store(self, value: Interval) -> Interval:
        return self._convert(value, self._assumed.compute, self._assumed.storage)

    def _convert(self, value: Interval, source: Format, target: Format) -> Interval:
        """A value that was last rounded in `source`, or in anything wider, moved to `target`."""
        if not target.contains(source):
            return self._rounding(target).apply_to_exact(value)
        # A normal number of the source can still be a subnormal of the target.
        may_flush = target.min_exponent > source.min_exponent
        return self._rounding(target).read(value) if may_flush else value

    def _format(self, node: Expression) -> Format:
        return self._assumed.coefficient if node.is_coefficient else self._assumed.compute

    def _rounding(self, format: Format) -> Rounding:
        return rounding_to(format, self._assumed.flushes(format))


@lru_cache(maxsize=1 << 14)
def _coefficient(node: Expression, assumptions: Assumptions) -> Interval:
    return _Walk((), {}, assumptions).compute(node)


def _point(number: Fraction) -> Interval:
    enclosure = OUTWARD.around(gmpy2.mpq(number))
    return Interval(enclosure.low, enclosure.high)
