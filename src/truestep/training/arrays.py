"""Moves arrays between formats."""

import numpy as np

from truestep.backends import get_backend
from truestep.core.backend import Tensor
from truestep.core.formats import FLOAT64, Format
from truestep.graph.places import on_host


def converted(array: Tensor, format: Format) -> Tensor:
    """Each number rounded once, on the device where it is. It may be `array` itself."""
    from truestep.impl import holding
    from truestep.impl.devices import CPU, device_of  # these load numba

    if (device := device_of(array) or CPU) is CPU:
        return holding.converted(np.asarray(array), format)
    return get_backend(format, None, device.name).tensor(array)


def doubles(array: Tensor) -> Tensor:
    """An array of any format and device as float64 on the host."""
    return converted(on_host(array), FLOAT64)
