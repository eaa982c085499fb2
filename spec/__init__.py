"""What is true: each optimizer step, op and VJP, exactly or rounded to any format."""

from truestep.spec.arithmetic.enclosure import Enclosure
from truestep.spec.arithmetic.exact import Exact
from truestep.spec.arithmetic.rounded import Nearest, Rounded
from truestep.spec.compute import forward, step, vjp
from truestep.spec.loop import accumulate, clip_grad_norm, learning_rate, unscale
from truestep.spec.optim.lbfgs_call import lbfgs_step

__all__ = [
    "Enclosure",
    "Exact",
    "Nearest",
    "Rounded",
    "accumulate",
    "clip_grad_norm",
    "forward",
    "lbfgs_step",
    "learning_rate",
    "step",
    "unscale",
    "vjp",
]
