"""The walk over an expression that chooses each node's error rule and the format it rounds in."""

import math
import operator
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from fractions import Fraction
from functools import reduce

import numpy as np

from truestep.bounds import error_rules, row_rules
from truestep.bounds.expansion import ALGEBRAIC, Monomial, expand
from truestep.bounds.interval import OUTWARD, ZERO, Interval, image, once_each, point
from truestep.bounds.overriding import lazy_kind
from truestep.bounds.rounding import Rounding, rounding_to
from truestep.bounds.stages import Stages
from truestep.core.formats import TF32, Format
from truestep.core.lru_cache import cached
from truestep.core.profiles import Assumptions, at_least
from truestep.spec.arithmetic.arrays import taken
from truestep.spec.arithmetic.expression import Expression
from truestep.spec.arithmetic.primitives import FUNCTIONS

# The annotations that only add forms, which the most accurate form does without.
FURTHER_FORMS = ("any_of", "saved", "extra_roundings", "undecided_unless")
SHORTEST_PART = 32  # of a split matrix product: the depth of one tile


class Walk:
    """`stored` holds the outputs. With `first_forms`, only the most accurate form is admitted."""

    def __init__(
        self,
        stored: Collection[Expression],
        inputs: Mapping[str, Interval],
        stages: Stages,
        first_forms: bool = False,
    ) -> None:
        self._stored, self._inputs, self._first_forms = stored, inputs, first_forms
        self._stages, self._assumed = stages, stages.assumed
        self._known: dict[Expression, Interval] = {}
        # It holds no walk, since a cycle would keep their arrays until Python next collects.
        self._in_range = {stages.range: self._known}

    def value(self, node: Expression) -> Interval:
        if node.is_coefficient:
            return coefficient_bound(node, self._assumed)
        if node not in self._known:
            result = self.compute(node)
            if node in self._stored:
                result = once_each(self._stages.output, [result])
            self._known[node] = self._kept(node, result)
        return self._known[node]

    def _kept(self, node: Expression, value: Interval) -> Interval:
        return value

    def compute(self, node: Expression) -> Interval:
        if node.primitive in ALGEBRAIC:
            return self._sum_of_products(node)
        if node.primitive == "widened_range":
            return self._widened_range(node)
        if self._first_forms and node.primitive in FURTHER_FORMS:
            return self._operand(node.arguments[0], node)
        arguments = [self._operand(each, node) for each in node.arguments]
        if node.primitive == "shifted_exp":
            return self._shifted_exp(node, *arguments)
        result = self._moved(node, arguments) or self._along_axes(node, arguments)
        return result or once_each(lambda *operands: self._elementwise(node, operands), arguments)

    def _elementwise(self, node: Expression, arguments: Sequence[Interval]) -> Interval:
        stages, assumed = self._stages, self._assumed
        rounding = stages.rounding(self._format(node))
        match node.primitive:
            case "variable":
                return once_each(stages.read, [self._inputs[node.attribute]])
            case "constant":
                return rounding.apply_to_exact(point(node.attribute))
            case "pi":
                return rounding.apply(Interval(OUTWARD.pi().low, OUTWARD.pi().high))
            case "any_of" if node.attribute:  # its own format needs a walk of its own
                return arguments[0].undecided_unless(arguments[0].magnitude() < 0)
            case "any_of" | "between":
                return reduce(Interval.hull, arguments)
            case "undecided_unless":
                return arguments[0].undecided_unless(
                    reduce(operator.and_, (x.is_bounded for x in arguments))
                )
            case "integer_power":
                repeated = error_rules.repeated_product(arguments[0], node.attribute, rounding)
                exponent = point(Fraction(node.attribute))
                return repeated.hull(self._function("power", [*arguments, exponent], node))
            case "interpolate":
                return self._interpolate(arguments, node)
            case "saved":
                return stages.store(arguments[0])
            case "extra_roundings":
                kinds = (rounding, stages.rounding(assumed.accumulator))
                return error_rules.extra_roundings(
                    arguments[0], [*zip(kinds, node.attribute, strict=True)]
                )
            case "shared":
                coarser = rounding.or_coarser(stages.rounding(assumed.storage))
                most = coarser.largest, stages.rounding(assumed.accumulator).largest
                return error_rules.shared(arguments[0], node.attribute, coarser, max(most))
            case "maximum":
                return error_rules.maximum(*arguments)
            case "quantized":
                grid, format = node.attribute[0], self._format(node)
                codes = quantized(node.attribute, arguments[0])
                return (
                    stages.convert(codes, grid, format) if grid else rounding.apply_to_exact(codes)
                )
            case "by_sign":
                return error_rules.by_sign(*arguments)
            case name if name in (*FUNCTIONS, "sqrt", "power"):
                return self._function(name, arguments, node)
        raise AssertionError(f"no error rule for {node.primitive}")

    @staticmethod
    def _moved(node: Expression, arguments: Sequence[Interval]) -> Interval | None:
        """The primitives that round nothing."""
        match node.primitive:
            case "reshape":
                return arguments[0].rearranged(lambda array: array.reshape(node.shape))
            case "broadcast":
                return arguments[0].rearranged(lambda array: np.broadcast_to(array, node.shape))
            case "take":
                sources = [each.rearranged() for each in arguments]
                zero = Interval(ZERO, ZERO).rearranged()
                parts = (
                    taken([getattr(x, part) for x in sources], getattr(zero, part), node.attribute)
                    for part in ("low", "high", "is_bounded")
                )
                return Interval(*parts)
            case "greatest":
                result = row_rules.greatest(arguments[0], node.attribute)
                return result.rearranged(lambda array: array.reshape(node.shape))
            case "shares":
                return row_rules.shares(arguments[0], node.attribute[0])
        return None

    def _along_axes(self, node: Expression, arguments: Sequence[Interval]) -> Interval | None:
        """The primitives that work in the accumulator."""
        if node.primitive not in ("total", "dot", "running_mean", "running_squares"):
            return None
        compute, accumulator = self._assumed.compute, self._assumed.accumulator
        rounding = self._stages.rounding(accumulator)
        # A factor that is given twice stays one interval, whose square is never negative.
        inside = {x: self._stages.convert(x, compute, accumulator) for x in set(arguments)}
        terms = [inside[each] for each in arguments]
        # Two of the five roundings of a merge are its division's.
        merging = rounding.scaled((3 + self._stages.division(accumulator)) / 5)
        if node.primitive == "running_mean":
            axes, count = node.attribute
            result = row_rules.running_mean(terms[1], axes, count, merging)
        elif node.primitive == "running_squares":
            result = row_rules.running_squares(terms[1], node.attribute, merging)
        else:
            result = self._sum(node, terms[:2], next(iter(terms[2:]), None), rounding)
        result = result.rearranged(lambda array: array.reshape(node.shape))
        return self._stages.convert(result, accumulator, compute)

    def _sum(
        self, node: Expression, factors: list[Interval], start: Interval | None, rounding: Rounding
    ) -> Interval:
        stages, axes, size = self._stages, node.attribute, None
        length = math.prod(node.arguments[0].shape[axis] for axis in axes)
        is_product = len(set(node.arguments[:2])) == 2
        if is_product and (core := stages.tensor_core()):
            operands, rounding = core
            if operands == TF32:  # the instruction truncates, which errs as two roundings do
                factors = [stages.rounding(TF32).apply_to_exact(each) for each in factors]
            size = row_rules.aligned_size(
                factors, axes, start, stages.rounding(operands).smallest_normal
            )
        if self._first_forms and length > 3:  # added in pairs, a term meets far fewer roundings
            rounding = rounding.scaled((length.bit_length() + 1) / length)
        result = row_rules.accumulate(factors, axes, rounding, start, size)
        narrow = self._assumed.partial_sums
        if not (is_product and narrow and 2 * length > SHORTEST_PART) or self._first_forms:
            return result
        # The parts have errors of their own, which the width of the result covers.
        size = row_rules.terms_of(factors, axes, start).size + (result.high - result.low)
        return row_rules.in_parts(
            result, size, length // SHORTEST_PART + 2, stages.rounding(narrow)
        )

    def _sum_of_products(self, node: Expression) -> Interval:
        terms = expand(node, self._stored)
        leaves = list(dict.fromkeys(x for term in terms for x in term.factors + term.divisors))
        format = self._format(node)

        def rule(*operands: Interval) -> Interval:
            value = dict(zip(leaves, operands, strict=True))
            products = [self._product(term, terms, value, format) for term in terms]
            return error_rules.sum_of_products(products, self._stages.rounding(format))

        return once_each(rule, [self._operand(each, node) for each in leaves])

    def _product(
        self,
        term: Monomial,
        terms: Sequence[Monomial],
        value: Mapping[Expression, Interval],
        format: Format,
    ) -> error_rules.Product:
        can_be_factored_out = len(terms) > 1 and any(
            term.divides(other) for other in terms if other is not term
        )
        rounding, coefficient = None, self._assumed.coefficient
        may_fold = can_be_factored_out or any(
            x.is_coefficient for x in term.factors + term.divisors
        )
        if may_fold and not coefficient.contains(format):
            rounding = self._stages.rounding(format).or_coarser(self._stages.rounding(coefficient))
        scales = [value[each] for each in term.factors if each.is_coefficient]
        return error_rules.Product(
            term.negative,
            [value[each] for each in term.factors],
            [value[each] for each in term.divisors],
            can_be_factored_out,
            # A coefficient of 0 is never traced: it stays a constant.
            [each for each in scales if lazy_kind(each) or each.magnitude() > 0],
            [value[each] for each in term.divisors if not each.is_coefficient],
            rounding,
            self._stages.division(format),
        )

    def _interpolate(self, arguments: Sequence[Interval], node: Expression) -> Interval:
        old, new, _, weight = arguments
        keep = self.value(node.arguments[2])  # as a coefficient, before any cast
        compute, coefficient = self._assumed.compute, self._assumed.coefficient
        roundings = (self._stages.rounding(compute), self._stages.rounding(coefficient))
        is_wider = not compute.contains(self._assumed.storage)
        return error_rules.interpolate(old, new, keep, weight, *roundings, is_wider)

    def _function(self, name: str, arguments: Sequence[Interval], node: Expression) -> Interval:
        format = self._format(node)
        result = self._library(name, arguments, format)
        # It has a width, or is 0, so it is never one number that a rounding would leave alone.
        return self._stages.convert(result, at_least(format), format, may_be_exact=False)

    def _library(self, name: str, arguments: Sequence[Interval], format: Format) -> Interval:
        """A library function's result, before it is rounded to `format`."""
        exact, ulps = image(getattr(OUTWARD, name), *arguments), FUNCTIONS.get(name, name)
        rounding = self._stages.rounding(at_least(format))
        return error_rules.function_result(exact, self._stages.ulps(ulps), rounding)

    def _shifted_exp(self, node: Expression, shifted: Interval, values: Interval) -> Interval:
        """The gap to the greatest value may be crossed in steps, and in base 2.

        The steps have one sign, so rounding each costs as much as rounding the gap. Scaling by a
        rounded log₂e is two more roundings. Each step but the first rescales a partial sum.
        """
        if self._first_forms:
            return once_each(lambda gap: self._function("exp", [gap], node), [shifted])
        stages, compute = self._stages, self._assumed.compute
        accumulator = stages.rounding(self._assumed.accumulator)

        def rule(gap: Interval, counts: Interval) -> Interval:
            gap = error_rules.extra_roundings(gap, [(accumulator, 3)]).with_signs(False, True)
            term = self._library("exp", [gap], compute)
            term = row_rules.rescaled(term, counts.high, stages.ulps("exp"), accumulator)
            return stages.convert(term, at_least(compute), compute)

        counts = row_rules.rescalings(values, node.attribute)
        return once_each(rule, [shifted, Interval(counts, counts)])

    def _widened_range(self, node: Expression) -> Interval:
        stages = replace(self._stages, range=node.attribute)
        walk = type(self)(self._stored, self._inputs, stages, self._first_forms)
        walk._known, walk._in_range = self._in_range.setdefault(stages.range, {}), self._in_range
        value = walk.value(node.arguments[0])
        largest = self._stages.rounding(self._assumed.compute).largest
        return value.undecided_unless(value.magnitude() <= largest)

    def _operand(self, operand: Expression, user: Expression) -> Interval:
        """A coefficient may be rounded once more where it meets a tensor."""
        value = self.value(operand)
        if operand.is_coefficient == user.is_coefficient:
            return value
        return self._stages.convert(value, self._assumed.coefficient, self._assumed.compute)

    def _format(self, node: Expression) -> Format:
        return self._assumed.coefficient if node.is_coefficient else self._assumed.compute


def quantized(attribute: tuple[Format | None, str], value: Interval) -> Interval:
    """The codes that `value` can have. It serves for the truth too."""
    grid, direction = attribute
    return error_rules.quantized(value, rounding_to(grid, False) if grid else None, direction)


@cached(1 << 14)
def coefficient_bound(node: Expression, assumptions: Assumptions) -> Interval:
    return Walk((), {}, Stages(assumptions)).compute(node)
