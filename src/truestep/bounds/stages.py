"""How a value may be rounded at each stage of an implementation, and on its way between stages."""

import math
from dataclasses import dataclass, field, replace
from functools import lru_cache
from typing import Any, Literal

import gmpy2

from truestep.bounds.interval import ZERO, Interval, point
from truestep.bounds.rounding import Rounding, rounding_to
from truestep.core.formats import FLOAT32, TF32, Format, get_format
from truestep.core.profiles import Assumptions

# How far intermediates must reach without overflow: as far as their own format, or further.
Range = Literal["own", "accumulator", "unlimited"]

# The running sum of a tensor core for 8-bit operands, on Ada and Hopper.
_FP8_SUM = get_format("e8m13")


@dataclass(frozen=True)
class Stages:
    """Without `underflows`, each bound is narrower than what conforms. It serves only to pass."""

    assumed: Assumptions
    range: Range = "own"
    underflows: bool = True
    _roundings: dict[str, Rounding] = field(default_factory=dict, init=False, compare=False)

    def rounding(self, format: Format) -> Rounding:
        if (found := self._roundings.get(format.name)) is None:
            found = self._roundings[format.name] = _rounding(self, format)
        return found

    def ulps(self, function: str) -> Any:
        return point(self.assumed.ulps[function]).high

    def division(self, format: Format) -> int:
        """How many roundings in `format` cover a quotient, or a product with a reciprocal."""
        ulps = self.assumed.ulps.get("divide", 0)
        if 2 * ulps <= 1 or not FLOAT32.contains(format):
            return 2
        return math.ceil(2 * ulps * FLOAT32.roundoff / format.roundoff) + 1 + (format != FLOAT32)

    def tensor_core(self) -> tuple[Format, Rounding] | None:
        """The format of a matrix product's operands, and what each term adds to the error.

        A block cuts its products and the running sum toward zero, F bits below the largest, and
        cuts their total to f fraction bits. So a term costs 2·2^−F + 2^−f if it is alone in its
        block, which is 4 roundoffs of float32 for (F, f) = (24, 23), and 6 of e8m13 for (13, 13).
        """
        assumed = self.assumed
        operands = min(
            assumed.operands or assumed.storage, assumed.compute, key=lambda x: x.precision
        )
        if not assumed.tensor_cores or not TF32.contains(operands):
            return None
        if operands.exponent_bits + operands.precision > 8:
            block = self.rounding(FLOAT32).scaled(4)
        else:
            block = replace(self.rounding(_FP8_SUM).scaled(6), precision=13)
        return operands, block.or_coarser(self.rounding(assumed.accumulator))

    def read(self, value: Interval) -> Interval:
        storage = self.assumed.storage
        return self.convert(self.rounding(storage).read(value), storage, self.assumed.compute)

    def store(self, value: Interval) -> Interval:
        return self.convert(value, self.assumed.compute, self.assumed.storage)

    def output(self, value: Interval) -> Interval:
        return self.convert(value, self.assumed.compute, self.assumed.result_format)

    def convert(
        self, value: Interval, source: Format, target: Format, may_be_exact: bool = True
    ) -> Interval:
        """A value that was last rounded in `source`, or in anything wider, moved to `target`."""
        if not target.contains(source):
            rounding = self.rounding(target)
            return rounding.apply_to_exact(value) if may_be_exact else rounding.apply(value)
        # A normal number of the source can still be a subnormal of the target.
        may_flush = target.min_exponent > source.min_exponent
        return self.rounding(target).read(value) if may_flush else value


@lru_cache(maxsize=256)
def _rounding(stages: Stages, format: Format) -> Rounding:
    own = rounding_to(format, stages.assumed.flushes(format))
    if not stages.underflows:
        own = replace(own, absolute=ZERO, flushes=False)
    if stages.range == "own":
        return own
    accumulator = rounding_to(stages.assumed.accumulator, False).largest
    largest = gmpy2.inf() if stages.range == "unlimited" else max(own.largest, accumulator)
    return replace(own, largest=largest)
