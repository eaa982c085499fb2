"""What is true: each optimizer step, op and VJP, exactly or rounded to any format."""

from truestep.spec.arithmetic.enclosure import Enclosure
from truestep.spec.arithmetic.exact import Exact
from truestep.spec.arithmetic.rounded import Nearest, Rounded
from truestep.spec.compute import forward, step, vjp

__all__ = ["Enclosure", "Exact", "Nearest", "Rounded", "forward", "step", "vjp"]
