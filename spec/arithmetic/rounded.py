"""A bit-exact simulation of any format, with every operation correctly rounded."""

from collections.abc import Mapping, Sequence
from typing import Any

import gmpy2
import numpy as np
from gmpy2 import mpfr, mpq

from truestep.core.errors import UsageError, WorkLimitError
from truestep.core.formats import Format, get_format
from truestep.core.options import rational
from truestep.spec.arithmetic.arrays import Objects, each_element
from truestep.spec.arithmetic.enclosure import Enclosure
from truestep.spec.arithmetic.evaluation import ScalarArithmetic
from truestep.spec.arithmetic.exact import MAX_PRECISION, Exact, ends, is_special, on_grid
from truestep.spec.arithmetic.expression import Expression


class Rounded(ScalarArithmetic):
    """Results are gmpy2 `mpfr` numbers that hold a value of the format exactly.

    Inputs and options are rounded first. A rule is evaluated as it is written, and a sum from its
    first term to its last.
    """

    def __init__(self, format: object) -> None:
        self.format = get_format(format)
        self._context = gmpy2.context(
            precision=self.format.precision,
            emin=self.format.min_exponent - self.format.fraction_bits + 1,
            subnormalize=True,
        )
        self._largest = mpfr(mpq(self.format.largest), self.format.precision)

    def number(self, value: Any) -> Any:
        if isinstance(value, Enclosure):
            raise UsageError("an enclosure has no one value to round")
        if isinstance(value, float | mpfr):
            return self._round_once("plus", mpfr(value, 1))  # precision 1 means: keep every bit
        if is_special(value):
            return self._fit(mpfr(float(value)))
        ratio = rational(value, "an element")
        top, bottom = (mpfr(each, max(each.bit_length(), 2)) for each in ratio.as_integer_ratio())
        return self.divide(top, bottom)

    def negate(self, value: Any) -> Any:
        return self._round_once("minus", value)

    def add(self, left: Any, right: Any) -> Any:
        return self._round_once("add", left, right)

    def multiply(self, left: Any, right: Any) -> Any:
        return self._round_once("mul", left, right)

    def divide(self, left: Any, right: Any) -> Any:
        return self._round_once("div", left, right)

    def power(self, base: Any, exponent: Any) -> Any:
        return self._round_once("pow", base, mpfr(exponent, 1))

    def sqrt(self, value: Any) -> Any:
        return self._round_once("sqrt", value)

    def function(self, name: str, *arguments: Any) -> Any:
        return self._round_once("const_pi" if name == "pi" else name, *arguments)

    def maximum(self, left: Any, right: Any) -> Any:
        return left if gmpy2.is_nan(left) or left >= right else right

    def quantized(self, value: Any, grid: Format | None, direction: str) -> Any:
        return self.number(on_grid(value, grid, direction))

    def by_sign(self, test: Any, negative: Any, zero: Any, positive: Any) -> Any:
        if gmpy2.is_nan(test):
            return test
        return negative if test < 0 else positive if test > 0 else zero

    def _round_once(self, operation: str, *operands: Any) -> Any:
        return self._fit(getattr(self._context, operation)(*operands))

    def _fit(self, value: Any) -> Any:
        """Applies the format's own overflow and special values to a rounded number."""
        specials = self.format.specials
        if gmpy2.is_zero(value) and specials == "fnuz":
            return gmpy2.zero()
        if gmpy2.is_nan(value) or gmpy2.cmp_abs(value, self._largest) <= 0:
            return value
        if specials in ("fn", "fnuz"):
            return gmpy2.nan()
        limit = gmpy2.inf() if specials == "ieee" else self._largest
        return limit if value > 0 else self._context.minus(limit)


class Nearest:
    """The true value, rounded once to a format. Enclosures narrow until the rounding is decided."""

    def __init__(self, format: object) -> None:
        self._rounded = Rounded(format)

    def evaluate(self, outputs: Sequence[Expression], inputs: Mapping[str, Any]) -> list[Objects]:
        precision = 2 * self._rounded.format.precision + 32
        while precision <= MAX_PRECISION:
            values = Exact(precision).evaluate(outputs, inputs)
            with np.errstate(all="ignore"):
                rounded = [each_element(self._round, each) for each in values]
            if all(each is not None for array in rounded for each in np.ravel(array)):
                return rounded
            precision *= 2
        raise WorkLimitError(
            f"{MAX_PRECISION} bits do not decide the rounding; Exact() gives an enclosure"
        )

    def _round(self, value: Any) -> Any:
        least, most = ends(value)
        low, high = map(self._rounded.number, (least, most))
        # Where overflow gives NaN, ends that overflow on opposite sides have decided nothing.
        is_nan = gmpy2.is_nan(low) and gmpy2.is_nan(high) and not least < 0 < most
        return low if low == high or is_nan else None
