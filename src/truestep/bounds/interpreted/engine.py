"""Runs error rules on arrays, and keeps the kernels that they were traced to.

A value is three planes: the low end, the high end, and 1 where it is bounded. It has its node's
rank, but may be short along an axis that is broadcast.
"""

import math
from collections.abc import Callable, Hashable, Iterator, Sequence
from functools import lru_cache, partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from truestep.bounds.bounded import given
from truestep.bounds.compiled.upper import negated
from truestep.bounds.interpreted.kernels import Kernel, Trace
from truestep.bounds.interpreted.machine import DOUBLE, EXTENDED, Kind, Machine, machine_of
from truestep.bounds.interval import ZERO, Interval, upward
from truestep.bounds.overriding import Unsupported
from truestep.bounds.stages import Range, Stages
from truestep.bounds.truth import true_value
from truestep.bounds.walk import coefficient_bound
from truestep.core.formats import FLOAT32, FLOAT64, Format
from truestep.core.profiles import Assumptions
from truestep.core.shapes import Shape
from truestep.spec.arithmetic.expression import Expression

Planes = NDArray[Any]
# What a kernel is traced from. It is given the engine, and an interval for each operand.
Rule = Callable[..., Any]
_MOST_KERNELS = 4096


class Enclosed(NamedTuple):
    """The truth and the bound of one tensor."""

    engine: "Engine"
    true: Planes
    allowed: Planes


class Engine:
    """For one type of number and one set of assumptions."""

    def __init__(self, machine: Machine, assumptions: Assumptions) -> None:
        self.machine, self.dtype, self.assumed = machine, machine.dtype, assumptions
        self.stages = lru_cache(None)(partial(Stages, assumptions))
        self.coefficient = lru_cache(1 << 12)(self._coefficient)
        self.zero = np.array([0, 0, 1], self.dtype)  # a kernel is traced with it as a constant
        self._kernels: dict[Hashable, Kernel] = {}

    def entering(self, values: Planes | Enclosed) -> tuple[Planes, Planes]:
        """Nothing is claimed for a NaN or an infinity."""
        if isinstance(values, Enclosed):
            if values.engine.dtype.itemsize > self.dtype.itemsize:
                raise Unsupported("an input in wider numbers")
            return values.true, values.allowed
        planes = np.empty((3, *values.shape), self.dtype)
        planes[2] = is_finite = np.isfinite(values)
        planes[:2] = np.where(is_finite, values, 1.0)
        return planes, self.each("given", _given, [planes], values.shape)

    def each(self, key: Hashable, rule: Rule, operands: Sequence[Planes], shape: Shape) -> Planes:
        """An elementwise `rule`, which may depend on nothing but `key` and the assumptions."""
        kernel = self._kernel(key, rule, operands)
        if kernel.program is None:
            same = operands[kernel.same_as]
            return same if same.ndim > len(shape) else aligned(same, len(shape))
        planes = np.empty((max(3 * len(operands), kernel.planes), *shape), self.dtype)
        at, rank = 0, len(shape)
        for each in operands:
            planes[at : (at := at + 3)] = each if each.ndim > rank else aligned(each, rank)
        self.machine.run(kernel.program, planes, planes.size // len(planes))
        return planes[: kernel.planes]

    def along_rows(
        self,
        key: Hashable,
        rule: Rule,
        wide: Sequence[Planes],
        narrow: Sequence[Planes],
        rows: "Rows",
    ) -> Planes:
        """A `rule` on operands that have whole rows, and others with one element in each."""
        kernel = self._kernel(key, rule, [*wide, *narrow], len(wide), rows.length)
        assert kernel.program
        matrices = np.empty((3 * len(wide), *rows.laid_out), self.dtype)
        for at, each in enumerate(wide):
            matrices[3 * at : 3 * at + 3] = each.transpose(rows.order)
        columns = np.empty((3 * max(len(narrow), 1), *rows.result), self.dtype)
        for at, each in enumerate(narrow):
            columns[3 * at : 3 * at + 3] = each
        self.machine.run(kernel.program, columns, rows.height, matrices, rows.length)
        return (matrices if kernel.is_wide else columns)[:3]

    def _kernel(
        self, key: Hashable, rule: Rule, operands: Sequence[Planes], wide: int = 0, length: int = 1
    ) -> Kernel:
        # An operand that is given twice stays one interval, whose square is never negative.
        identities = [id(self.zero), *map(id, operands)]
        pattern = tuple(map(identities.index, identities))
        if (kernel := self._kernels.get((key, pattern))) is None:
            trace, intervals = Trace(self.machine, length), [Interval(ZERO, ZERO)]
            for at in range(len(operands)):
                intervals.append(trace.operand(at if at < wide else at - wide, at < wide))
            if len(self._kernels) >= _MOST_KERNELS:
                self._kernels.clear()
            kernel = trace.kernel(partial(rule, self), [intervals[each] for each in pattern[1:]])
            self._kernels[key, pattern] = kernel
        return kernel

    def _coefficient(self, node: Expression, cast_in: Range | None, is_true: bool) -> Planes:
        """Coefficients are few and cancel most, so they are left to the exact arithmetic."""
        with upward():
            value = true_value(node) if is_true else coefficient_bound(node, self.assumed)
            if cast_in:
                formats = self.assumed.coefficient, self.assumed.compute
                value = self.stages(cast_in).convert(value, *formats)
        planes = self.enclosing(value.rearranged())
        return self.zero if planes.tolist() == [0, 0, 1] else planes

    def enclosing(self, value: Interval) -> Planes:
        """For an interval of MPFR numbers in arrays."""
        planes, above = np.empty((3, value.low.size), self.dtype), self.machine.above
        planes[0] = [-above(negated(each)) for each in value.low.flat]
        planes[1], planes[2] = list(map(above, value.high.flat)), value.is_bounded.ravel()
        return planes.reshape(3, *value.low.shape)

    def interval(self, planes: Planes) -> Interval:
        with upward():
            ends = self.machine.exactly(planes[:2])
        return Interval(ends[0, ...], ends[1, ...], np.asarray(planes[2] != 0))


def engines_for(assumptions: Assumptions) -> Iterator[Engine]:
    """The fastest first. Each has 11 bits or more beyond any format that the assumptions name."""
    return filter(
        None, (_engine(assumptions, *x) for x in ((DOUBLE, FLOAT32), (EXTENDED, FLOAT64)))
    )


@lru_cache(maxsize=128)
def _engine(assumptions: Assumptions, kind: Kind, widest: Format) -> Engine | None:
    formats = (
        assumptions.storage,
        assumptions.compute,
        assumptions.accumulator,
        assumptions.coefficient,
    )
    if all(map(widest.contains, (*formats, assumptions.result_format))):
        machine = machine_of(kind)
        return Engine(machine, assumptions) if machine else None
    return None


def _given(engine: Engine, value: Interval) -> Interval:
    return given(value, engine.assumed)


def aligned(planes: Planes, rank: int) -> Planes:
    return planes.reshape(3, *[1] * (rank + 1 - planes.ndim), *planes.shape[1:])


def full(planes: Planes, shape: Shape) -> Planes:
    if planes.shape[1:] == shape:
        return planes
    spread = np.empty((3, *shape), planes.dtype)
    spread[...] = aligned(planes, len(shape))
    return spread


class Rows(NamedTuple):
    """How planes are transposed, so that they are `height` rows of `length` elements."""

    order: tuple[int, ...]
    laid_out: Shape
    result: Shape
    height: int
    length: int

    @staticmethod
    def of(shape: Shape, axes: Sequence[int], result: Shape | None) -> "Rows":
        others = [at for at in range(len(shape)) if at not in axes]
        order = (0, *(at + 1 for at in (*others, *axes)))
        laid_out = tuple(shape[at - 1] for at in order[1:])
        count, length = math.prod(laid_out[: len(others)]), math.prod(laid_out[len(others) :])
        return Rows(order, laid_out, (count,) if result is None else result, count, length)
