"""Ops on NumPy or CuPy arrays, each with its vector-Jacobian product.

`<name>_vjp(cotangent, <the arguments of name>)` gives a tuple with one entry for each input: a new
array, or None for an input that is absent or has no gradient. Attention's masks have entries
only in a call that gives them.
"""

from typing import TYPE_CHECKING

from truestep.core.op_table import OPS
from truestep.impl.ops.activations import *  # noqa: F403
from truestep.impl.ops.attention import *  # noqa: F403
from truestep.impl.ops.elementwise import *  # noqa: F403
from truestep.impl.ops.gates import *  # noqa: F403
from truestep.impl.ops.losses import *  # noqa: F403
from truestep.impl.ops.norms import *  # noqa: F403
from truestep.impl.ops.products import *  # noqa: F403
from truestep.impl.ops.rearranging import *  # noqa: F403
from truestep.impl.ops.reductions import *  # noqa: F403
from truestep.impl.ops.rotary import *  # noqa: F403
from truestep.impl.ops.windows import *  # noqa: F403

if not TYPE_CHECKING:  # a type checker follows the star imports, and cannot read this
    __all__ = [name + ending for name in OPS for ending in ("", "_vjp")]
