"""Where the windows of a convolution or a pooling lie."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from truestep.core.errors import UsageError
from truestep.core.shapes import Shape


@dataclass(frozen=True)
class Sweep:
    """The windows along one axis. Tap k of window i is at i·stride + k·dilation − before."""

    size: int
    kernel: int
    stride: int
    dilation: int
    before: int  # the padding
    after: int
    ceil_mode: bool = False

    @property
    def count(self) -> int:
        room = self.before + self.size + self.after - self.dilation * (self.kernel - 1) - 1
        if not self.ceil_mode:
            return room // self.stride + 1
        # A last window may hang over the end, unless it would start past the input.
        last = -(-room // self.stride)
        return last + (last * self.stride < self.before + self.size)


def sweeps(image: Shape, kernel: Shape, attributes: Mapping[str, Any]) -> tuple[Sweep, Sweep]:
    """Down the height and along the width of an (N, C, H, W) image, given resolved attributes."""
    strides, padding = attributes["stride"] or kernel, attributes["padding"]
    dilations, ceil_mode = attributes.get("dilation", (1, 1)), attributes.get("ceil_mode", False)
    if padding == "same" and strides != (1, 1):
        raise UsageError(f"padding='same' needs a stride of 1, not {strides}")

    def along(axis: int) -> Sweep:
        total = dilations[axis] * (kernel[axis] - 1) if padding == "same" else 2 * padding[axis]
        steps = (kernel[axis], strides[axis], dilations[axis])
        return Sweep(image[2 + axis], *steps, total // 2, total - total // 2, ceil_mode)

    both = along(0), along(1)
    if min(*kernel, *image[2:], *(each.count for each in both)) < 1:
        raise UsageError(f"a kernel of shape {kernel} does not fit an input of shape {image}")
    return both
