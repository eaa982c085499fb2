"""What the functions that state an op take and give, beside expressions."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from truestep.spec.arithmetic.expression import Expression

# Masks and indices are known when an op is traced.
Mask = NDArray[np.bool_]
Index = NDArray[Any]
# One for each input, with None where the input is absent or has no gradient.
Gradients = tuple[Expression | None, ...]
