"""Evaluates the equations of L-BFGS on numbers, within the work limit."""

from collections.abc import Callable
from typing import Any

from truestep.core.errors import UsageError, WorkLimitError
from truestep.spec.arithmetic.arrays import Objects
from truestep.spec.arithmetic.enclosure import Enclosure
from truestep.spec.arithmetic.exact import Exact, bits_of, is_special
from truestep.spec.arithmetic.expression import Expression, variable
from truestep.spec.arithmetic.rounded import Rounded
from truestep.spec.backend import MAX_BITS, MAX_RUN_WORK, surcharge
from truestep.spec.optim.lbfgs import Comparison


class Machine:
    """Vectors and scalars are flat object arrays. One machine serves one call."""

    def __init__(self, arithmetic: object) -> None:
        if not isinstance(arithmetic, Exact | Rounded):
            raise UsageError(
                "L-BFGS branches on values, so its arithmetic must be Exact() or one such as "
                f"Rounded('float32'), not {arithmetic!r}"
            )
        self._arithmetic = arithmetic
        self._inputs: dict[str, Objects] = {}
        self._work = 0.0

    def numbers(self, values: Any) -> Objects:
        return self._arithmetic.numbers(values).reshape(-1)

    def variable(self, values: Objects) -> Expression:
        """An input of the next `evaluate`."""
        self._charge(values)
        name = str(len(self._inputs))
        self._inputs[name] = values
        return variable(name, values.shape)

    def evaluate(self, *outputs: Expression) -> list[Objects]:
        inputs, self._inputs = self._inputs, {}
        return self._arithmetic.evaluate(outputs, inputs)

    def value(self, equation: Callable[..., Expression], *values: Objects) -> Objects:
        return self.evaluate(equation(*map(self.variable, values)))[0]

    def holds(self, test: Callable[..., Comparison], *values: Objects, **options: Any) -> bool:
        sides = test(*map(self.variable, values), **options)
        return compare(sides, *self.evaluate(sides.left, sides.right))

    def _charge(self, values: Objects) -> None:
        for each in values:
            bits = bits_of(each)
            if bits > MAX_BITS or (isinstance(each, Enclosure) and each.is_defined):
                raise WorkLimitError(
                    f"this exact L-BFGS call passes the limit of {MAX_BITS:,} bits in a rational; "
                    "take fewer iterations, or use Rounded('binary128')"
                )
            self._work += 1 + surcharge(bits)
        if self._work > MAX_RUN_WORK:
            raise WorkLimitError(
                f"this L-BFGS call passes the spec's limit of {MAX_RUN_WORK:,} terms; "
                "take fewer iterations in a call, or use truestep.impl.optim.LBFGS"
            )


def compare(test: Comparison, left: Objects, right: Objects) -> bool:
    return bool(left[0] < right[0] if test.is_strict else left[0] <= right[0])


def is_finite(*arrays: Objects) -> bool:
    return all(
        x.is_defined if isinstance(x, Enclosure) else not is_special(x)
        for array in arrays
        for x in array
    )
