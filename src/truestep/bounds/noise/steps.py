"""Rewrites expressions as steps on arrays, with a step for each rounding that a profile admits.

It follows `bounds/walk.py`: where that widens an interval, this rounds.
"""

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import cache, reduce
from typing import Any, NamedTuple

import gmpy2
import numpy as np

from truestep.bounds.expansion import ALGEBRAIC, Monomial, expand
from truestep.bounds.interval import upward
from truestep.bounds.stages import Range, Stages
from truestep.bounds.truth import true_value
from truestep.bounds.walk import SHORTEST_PART, coefficient_bound
from truestep.core.errors import UsageError
from truestep.core.formats import FLOAT32, FLOAT64, TF32, Format
from truestep.core.profiles import Assumptions, at_least
from truestep.core.shapes import Shape
from truestep.spec.arithmetic.expression import Expression
from truestep.spec.arithmetic.primitives import FUNCTIONS
from truestep.spec.arithmetic.tensors import Selection

# The steps whose result over a whole axis is the sum of their results over its parts.
ADDITIVE = ("sum", "size", "squares", "bias", "lag")
# The steps that can only add noise to their first argument, or leave it undecided.
ONLY_IF_THOROUGH = (
    "flush",
    "guard",
    "regrouped",
    "absorbed",
    "again",
    "lagging",
    "scattered",
    "doubted",
)
_NARROW = 12  # bits
# In wider formats no fault is as small as a few roundings, so each is taken to be 4 times as large.
# That covers forms that no one has listed, and the errors of the runs' own arithmetic.
_SPARE_BITS = 2
_WITH_POLES = ("sqrt", "log", "power")  # at 0


@dataclass(frozen=True, eq=False, repr=False, slots=True)  # a shared step would print many times
class Step:
    """`axes` are those of its arguments along which it works. `held` has all of its values."""

    op: str
    arguments: tuple["Step", ...]
    shape: Shape
    detail: Any = None
    axes: tuple[int, ...] = ()
    held: Format | None = None

    @property
    def size(self) -> int:
        return math.prod(self.shape)


class Grid(NamedTuple):
    bits: int | None  # None leaves a normal number as it is
    spacing: float  # of the smallest numbers
    largest: float


class Number(NamedTuple):
    true: float
    rounded: float  # as it meets a tensor
    doubt: float  # how far it may be off before that


class Sum(NamedTuple):
    """The error of a sum, over the size of its partial sums."""

    usual: float
    accumulator: Format
    underflow: float
    largest: float


def is_narrow(format: Format) -> bool:
    return format.precision <= _NARROW


class Lowering:
    """`formats` are those of the inputs. An output is left as it is before its store."""

    def __init__(
        self,
        outputs: Mapping[str, Expression],
        formats: Mapping[str, Format],
        assumed: Assumptions,
        first_forms: bool,
    ) -> None:
        self._first_forms = first_forms
        self._stored, self._formats, self._assumed = set(outputs.values()), formats, assumed
        self._known: dict[Any, Step] = {}
        self._value, self._magnitude = cache(self._lowered), cache(self._magnitude_of)
        self._unstored, self._grid = cache(self._before_store), cache(self._grid_of)
        self.lean = 0.0  # the most that many sums can lean together, over their values
        with upward():
            self.values = {k: self._unstored(self._value(x, "own")) for k, x in outputs.items()}
        self.magnitudes = {k: self._magnitude(x, x.size) for k, x in self.values.items()}

    def _step(
        self,
        op: str,
        *arguments: Step,
        shape: Shape | None = None,
        detail: Any = None,
        axes: tuple[int, ...] = (),
        held: Format | None = None,
    ) -> Step:
        shape = np.broadcast_shapes(*(x.shape for x in arguments)) if shape is None else shape
        key = op, arguments, shape, id(detail) if isinstance(detail, np.ndarray) else detail, axes
        return self._known.setdefault(key, Step(op, arguments, shape, detail, axes, held))

    def _like(self, step: Step, arguments: Sequence[Step], held: Format | None = None) -> Step:
        return self._step(step.op, *arguments, shape=step.shape, detail=step.detail, held=held)

    def _grid_of(self, format: Format, range: Range, bits: int | None = None) -> Grid:
        model = Stages(self._assumed, range).rounding(format)
        own = min(format.precision, FLOAT64.precision) - _SPARE_BITS * (not is_narrow(format))
        return Grid(min(own, bits or own), 2 * float(model.absolute), float(model.largest))

    def _round(self, value: Step, format: Format, range: Range, times: int = 0) -> Step:
        """It is rounded so many `times`, even if the format holds it."""
        if not times and value.held and format.contains(value.held):
            return value
        if value.op == "broadcast":
            return self._like(
                value, [self._round(value.arguments[0], format, range, times)], format
            )
        bits = format.precision - (times > 1) - (times > 6)
        return self._step("round", value, detail=self._grid(format, range, bits), held=format)

    def _operand(self, node: Expression, range: Range) -> Step:
        if node.is_coefficient:
            return self._number([node], [])
        value = self._value(node, range)
        is_stored = node in self._stored
        return self._round(value, self._assumed.result_format, range) if is_stored else value

    def _lowered(self, node: Expression, range: Range) -> Step:
        compute, primitive = self._assumed.compute, node.primitive
        if node.is_coefficient:
            return self._number([node], [])
        if primitive in ALGEBRAIC:
            return self._sum_of_products(expand(node, self._stored), math.prod(node.shape), range)
        if primitive == "widened_range":
            value = self._operand(node.arguments[0], node.attribute)
            limit = self._grid(compute, range)._replace(bits=None)
            return self._step("flush", value, detail=limit, held=value.held)
        if primitive in ("total", "dot"):
            return self._round(self._sum(node, range), compute, range)
        if primitive == "any_of" and node.attribute and not node.attribute.contains(compute):
            raise UsageError("computed_in is for rules; give an op's arithmetic as its profile")
        if primitive == "any_of" and self._first_forms:
            return self._operand(node.arguments[0], range)
        if primitive == "running_mean":  # it errs as a sum in index order does, and may stall
            plain, terms = (self._operand(each, range) for each in node.arguments)
            format, axes = self._assumed.accumulator, node.attribute[0]
            lag = self._step("lag", terms, shape=node.shape, detail=format, axes=axes)
            return self._step("lagging", plain, lag, held=plain.held)
        count = 1 if primitive == "shifted_exp" else None
        return self._applied(node, [self._operand(x, range) for x in node.arguments[:count]], range)

    def _applied(self, node: Expression, given: list[Step], range: Range) -> Step:
        assumed, primitive, attribute = self._assumed, node.primitive, node.attribute
        compute, shape, held = assumed.compute, node.shape, _common_format(given)
        match primitive:
            case "variable":
                format = self._formats[attribute]
                value = self._step("input", shape=shape, detail=attribute, held=format)
                if assumed.flushes(assumed.storage):
                    limit = self._grid(assumed.storage, "unlimited")._replace(bits=None)
                    value = self._step("flush", value, detail=limit, held=format)
                return self._round(self._round(value, assumed.storage, range), compute, range)
            case "any_of" | "between":
                forms = list(dict.fromkeys(given))
                if len(forms) == 1:
                    return forms[0]
                op = "noisiest" if primitive == "any_of" else primitive
                return self._step(op, *forms, shape=shape, detail=node, held=held)
            case "undecided_unless":
                return self._step("guard", *given, shape=shape, held=given[0].held)
            case "saved":
                return self._round(given[0], assumed.storage, range)
            case "extra_roundings":
                roundings, additions = attribute
                value = self._round(given[0], compute, range, roundings) if roundings else given[0]
                if not additions or (is_narrow(compute) and not is_narrow(assumed.accumulator)):
                    return value
                bits = assumed.accumulator.precision - additions.bit_length() // 2
                return self._step(
                    "round", value, detail=self._grid(assumed.accumulator, range, bits)
                )
            case "shared":
                return self._round(given[0], assumed.storage, range, 4)
            case "reshape" | "broadcast" | "maximum":
                return self._step(primitive, *given, shape=shape, held=held)
            case "by_sign":
                if (kink := given[2]).op == "between":  # each use of it may choose for itself
                    given[2] = self._step(kink.op, *kink.arguments, shape=kink.shape, detail=node)
                return self._step(primitive, *given, shape=shape, held=_common_format(given[1:]))
            case "quantized":
                grid, _ = attribute
                codes = self._step(primitive, *given, detail=attribute, held=grid or held)
                return self._round(codes, compute, range)
            case "take":
                kind = "select" if isinstance(attribute, Selection) else "take"
                return self._step(kind, *given, shape=shape, detail=attribute, held=held)
            case "greatest":
                return self._step(primitive, *given, shape=shape, axes=attribute, held=held)
            case "shares":
                return self._step(primitive, *given, detail=node, axes=(node.ndim - 1,))
            case "running_squares":
                count = given[0].size
                detail = self._sum_model(count, given[1].size // max(count, 1), range, None)
                return self._step(primitive, *given, shape=shape, detail=detail, axes=attribute)
            case "interpolate":
                old, new, _, weight = given
                gap = self._added([new, self._step("negative", old, held=old.held)], range)
                return self._added([old, self._times(gap, weight, range)], range)
            case "integer_power":
                power = self._step("integer_power", *given, detail=attribute)
                return self._round(power, compute, range, max(attribute - 1, 1))
        name = primitive.removeprefix("shifted_")
        if name != primitive and not is_narrow(compute):  # the gap may be scaled by log₂e
            given = [self._round(given[0], compute, range, 3)]
        ulps, library = assumed.ulps[FUNCTIONS.get(name, name)], at_least(compute)
        bits = library.precision - math.ceil(math.log2(2 * ulps))
        value = self._step(
            name, self._doubted(node.arguments[0], given[0], name in _WITH_POLES), *given[1:]
        )
        if is_narrow(compute) and bits > compute.precision + 2:
            return self._round(value, compute, range)
        return self._step("round", value, detail=self._grid(compute, range, bits), held=compute)

    def _doubted(self, node: Expression, argument: Step, has_pole: bool) -> Step:
        if has_pole and _holds_one(node):
            return argument
        return self._step("doubted", argument, detail=has_pole, held=argument.held)

    def _number(self, factors: Sequence[Expression], divisors: Sequence[Expression]) -> Step:
        """Its rounding is the real one. Coefficients may be rounded alone, or as one product."""
        compute, true, doubt, apart = self._assumed.compute, gmpy2.mpfr(1), 0.0, 0.0
        for node, power in [*((x, 1) for x in factors), *((x, -1) for x in divisors)]:
            own, bound = (
                np.asarray(true_value(node).low).item(),
                coefficient_bound(node, self._assumed),
            )
            true *= own**power if bound.is_bounded else gmpy2.nan()
            if own:
                doubt += float(abs((bound.high - bound.low) / own)) / 2
                apart += power * _rounding_error(own, compute)
        error = max(apart, _rounding_error(true, compute), key=abs)
        number = Number(float(true), float(true) * (1 + error), abs(float(true)) * doubt)
        return self._step("number", shape=(), detail=number, held=None if doubt else compute)

    def _sum_of_products(self, monomials: Sequence[Monomial], size: int, range: Range) -> Step:
        """Numbers of a format that all get one addend, as in x − mean, all lose the same bits."""
        compute, common = (
            self._assumed.compute,
            set.intersection(*(set(x.factors) for x in monomials)),
        )
        # Wide errors are mostly handed down. They need not cancel, if a term was worked out again.
        again = (
            set() if is_narrow(compute) else {x for y in monomials[1:] for x in y.factors} - common
        )
        terms = [
            self._multiplied(self._factors(each, range, again if at else ()), range)
            for at, each in enumerate(monomials)
        ]
        value = self._added(terms, range)
        for monomial, term in zip(monomials, terms, strict=True) if is_narrow(compute) else ():
            own = [x for x in monomial.factors if x not in common and not x.is_coefficient]
            if own and all(math.prod(each.shape) < size for each in own):
                shared = self._operand(own[0], range)
                arguments = value, shared, term, *(each for each in terms if each is not term)
                value = self._step("absorbed", *arguments, detail=compute, held=compute)
        return value

    def _factors(
        self, term: Monomial, range: Range, again: Collection[Expression] = ()
    ) -> list[Step]:
        """A divisor becomes a rounded reciprocal, so all that it divides shares that error."""
        compute = self._assumed.compute
        factors = []
        for each in (x for x in term.factors if not x.is_coefficient):
            own = self._operand(each, range)
            factors.append(self._step("again", own, held=own.held) if each in again else own)
        times = Stages(self._assumed).division(compute) - 1
        for each in (x for x in term.divisors if not x.is_coefficient):
            inverse = self._step(
                "reciprocal", self._doubted(each, self._operand(each, range), True)
            )
            factors.append(self._round(inverse, compute, "unlimited", times))
        above, below = (
            [x for x in each if x.is_coefficient] for each in (term.factors, term.divisors)
        )
        factors += [self._number(above, below)] if above or below else []
        first, *others = sorted(factors, key=lambda each: (each.op != "number", each.size))
        return [self._step("negative", first, held=first.held) if term.negative else first, *others]

    def _multiplied(self, factors: Sequence[Step], range: Range) -> Step:
        """The smallest first, so that as many elements as may be share each error."""
        value = reduce(lambda x, y: self._times(x, y, range), factors)
        if len(factors) < 3:
            return value
        grid = self._grid(self._assumed.compute, range)
        return self._step("regrouped", value, *factors, detail=grid, held=value.held)

    def _times(self, left: Step, right: Step, range: Range) -> Step:
        compute, product = self._assumed.compute, self._step("multiply", left, right)
        number = left.arguments[0] if left.op == "negative" else left
        if number.op == "number" and abs(math.frexp(number.detail.true)[0]) in (0, 0.5):
            limit = self._grid(compute, range)._replace(bits=None)
            return self._step("flush", product, detail=limit, held=right.held)
        return self._round(product, compute, range)

    def _added(self, terms: Sequence[Step], range: Range) -> Step:
        compute = self._assumed.compute
        if len(terms) > 2:  # in some order, a partial sum is as large as any term
            terms = [x if _is_rounded(x) else self._round(x, compute, range, 1) for x in terms]
        return reduce(
            lambda x, y: self._round(self._step("add", x, y), compute, range),
            sorted(terms, key=lambda each: each.size),
        )

    def _sum(self, node: Expression, range: Range) -> Step:
        assumed, axes, full = self._assumed, node.attribute, node.arguments[0].shape
        is_product = len(set(node.arguments[:2])) == 2
        core = Stages(assumed, range).tensor_core() if is_product else None
        if node.primitive == "total":
            factors = self._as_product(node.arguments[0], range)
        else:
            factors = [self._operand(each, range) for each in node.arguments[:2]]
        factors = [self._round(each, assumed.accumulator, range) for each in factors]
        if truncates := core and core[0] == TF32:
            factors = [self._round(each, TF32, range, 2) for each in factors]
        length = math.prod(full[axis] for axis in axes)
        parts = length // SHORTEST_PART + 2 if is_product and 2 * length > SHORTEST_PART else 0
        model = self._sum_model(math.prod(node.shape), length, range, core and core[1], parts)

        def reduced(op: str, detail: Any = None) -> Step:
            return self._step(op, *factors, shape=node.shape, detail=detail, axes=axes)

        # A tensor core aligns its terms as if none were subnormal.
        least = float(core[0].smallest_normal) if core else 0.0
        value, size = reduced("sum"), reduced("size", least)
        if narrow := [x.held for x in factors if x.held and is_narrow(x.held) and _is_computed(x)]:
            spread = float(max(each.roundoff for each in narrow)) / 4
            value = self._step("scattered", value, reduced("squares"), detail=spread)
        if truncates:  # each operand then loses most of a roundoff, on average
            lost = Number(1.0, 1 - 1.5 * float(TF32.roundoff), 0.0)
            value = self._step("multiply", self._step("number", shape=(), detail=lost), value)
        for start in (self._operand(each, range) for each in node.arguments[2:]):
            value = self._step("add", value, start)
            size = self._step("add", size, self._step("absolute", start))
        return self._step("drift", value, size, reduced("bias", model), detail=model)

    def _as_product(self, terms: Expression, range: Range) -> list[Step]:
        """Terms that are products of far smaller tensors, as two operands for BLAS."""
        size = math.prod(terms.shape)
        is_algebraic = terms.primitive in ALGEBRAIC and terms not in self._stored
        if is_algebraic and len(expanded := expand(terms, self._stored)) == 1:
            sides: tuple[list[Step], list[Step]] = [], []
            for each in reversed(self._factors(expanded[0], range)):
                shape = np.broadcast_shapes(*(x.shape for x in (each, *sides[0][:1])))
                sides[bool(sides[0]) and shape != sides[0][0].shape].append(each)
            if sides[1]:
                both = [self._multiplied(each[::-1], range) for each in sides]
                if 4 * max(each.size for each in both) <= size:
                    compute = self._assumed.compute
                    both[1] = self._round(both[1], compute, range, 1)  # for each product's rounding
                    return [self._step("broadcast", x, shape=terms.shape) for x in both]
        return [self._operand(terms, range)]

    def _sum_model(self, count: int, length: int, range: Range, core: Any, parts: int = 0) -> Sum:
        """n additions err by 0.35·√n roundoffs of the largest partial sum, unless terms repeat.

        Runs show how far that then leans. Where they cannot, the lean is allowed outright. They
        give each of `count` sums its own sign, so they miss the lean that several share.
        """
        assumed = self._assumed
        model = Stages(assumed, range).rounding(assumed.accumulator)
        roundoff = max(float(model.relative), 2 * float(FLOAT64.roundoff))
        leans = [length * float(core.relative) / 16] if core else []
        leans += [length * roundoff / 4] * (not assumed.accumulator.contains(FLOAT32))
        if parts and assumed.partial_sums:
            leans.append(parts * float(assumed.partial_sums.roundoff) / 4)
        if count > 1:
            self.lean = max(self.lean, length * roundoff / 2, 2 * sum(leans))
        usual = roundoff * (1 + 0.35 * math.sqrt(length)) + sum(leans)
        return Sum(usual, assumed.accumulator, length * float(model.absolute), float(model.largest))

    def _before_store(self, step: Step) -> Step:
        """The last rounding to a narrow result is the store, which the tests allow for exactly."""
        result = self._assumed.result_format
        if step.op == "round":
            is_store = is_narrow(result) and step.detail.bits == result.precision
            limit = step.detail._replace(bits=None)
            return self._step("flush", *step.arguments, detail=limit) if is_store else step
        passed = _PASSED_ON.get(step.op, slice(0))
        arguments = list(step.arguments)
        arguments[passed] = map(self._unstored, arguments[passed])
        return step if tuple(arguments) == step.arguments else self._like(step, arguments)

    def _magnitude_of(self, step: Step, least: int) -> Step:
        """What the value would be if nothing cancelled since the last sum or function.

        Along a row, errors are in proportion to it. Steps below the size `least` are taken whole.
        """
        own = (self._magnitude(each, least) for each in step.arguments)
        if step.size >= least:
            match step.op:
                case op if op in (*ONLY_IF_THOROUGH, "round", "negative"):
                    return next(own)
                case "drift":
                    return step.arguments[1]
                case "add" | "multiply" | "reshape" | "broadcast" | "select" | "take":
                    return self._like(step, [*own])
                case "noisiest" | "between":
                    return self._step("chosen", *own, shape=step.shape, detail=step.detail)
                case "by_sign":
                    return self._like(step, [step.arguments[0], *[*own][1:]])
        return self._step("absolute", step)


# The arguments that a step hands on unchanged, but for their place or their sign.
_PASSED_ON = {
    **dict.fromkeys(ONLY_IF_THOROUGH, slice(1)),
    **dict.fromkeys(
        ("noisiest", "between", "negative", "reshape", "broadcast", "select"), slice(None)
    ),
    "by_sign": slice(1, None),
}


def _holds_one(node: Expression) -> bool:
    """Whether it is a sum of shifted exponentials, which no rounding can take near 0."""
    is_passed_on = node.primitive in ("total", "take")
    return any(map(_holds_one, node.arguments)) if is_passed_on else node.primitive == "shifted_exp"


def _is_computed(step: Step) -> bool:
    """A code is exact, however its argument was rounded."""
    return step.op == "round" or (step.op != "quantized" and any(map(_is_computed, step.arguments)))


def _is_rounded(step: Step) -> bool:
    return step.op == "round" or (step.op == "regrouped" and _is_rounded(step.arguments[0]))


def _common_format(steps: Sequence[Step]) -> Format | None:
    held = [each.held for each in steps]
    return next((x for x in held if x and all(y and x.contains(y) for y in held)), None)


def _rounding_error(number: Any, format: Format) -> float:
    if not number or not gmpy2.is_finite(number):
        return 0.0
    rounded = gmpy2.context(precision=max(format.precision, 2)).plus(number)
    if 0 < abs(number) < format.smallest_normal:
        return min(float(format.smallest_subnormal / abs(number)), 1.0)
    return float((rounded - number) / number)
