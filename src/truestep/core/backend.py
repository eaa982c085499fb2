"""What a graph needs from an arithmetic. `spec` and `impl` each supply backends."""

from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from truestep.core.formats import Format
from truestep.core.signatures import OpSignature, Shapes

# An array whose dtype is the backend's business. Indices are int64, and masks are bool.
Tensor = NDArray[Any]


class Kernel(Protocol):
    """One op at fixed shapes and attributes, for one caller at a time.

    It never writes to an argument. A result may be a view of an argument or a buffer of the
    kernel's own, so it is only to be read, and only until the kernel's next `forward`.
    """

    def forward(self, *inputs: Tensor | None) -> Tensor:
        """Raises UsageError if an index is out of range. The caller vouches for all else."""

    def backward(self, cotangent: Tensor, *inputs: Tensor | None) -> Sequence[Tensor | None]:
        """The wanted gradients, and None for the rest. It follows `forward` on these inputs."""


class Gpu(Protocol):
    name: str

    def holds(self, value: object) -> bool:
        """Whether `value` is an array on this GPU."""

    def put(self, array: Any) -> Any:
        """`array` from any device on this one."""

    def current(self) -> AbstractContextManager[Any]:
        """While it is entered, arrays are made and computed on this GPU."""


class Backend(Protocol):
    """One whose tensors are on a GPU also has `gpu`, which the caller of its kernels enters.

    One that quantises linear layers has `linear_kernel(layer, shapes, wanted)`, which may be None.
    """

    @property
    def format(self) -> Format | None:
        """The format that every real tensor is held in, or None if values are exact."""

    @property
    def accumulator(self) -> Format | None:
        """The format of an op's partial sums, or None if they are exact."""

    def tensor(self, values: Any) -> Tensor:
        """Real numbers, nested or in an array, each rounded once and never by way of a double.

        An element is a float, an integer, a rational or its text. An array that already holds
        this backend's numbers may come back as it is.
        """

    def rationals(self, tensor: Tensor) -> NDArray[np.object_]:
        """The exact values, as Fractions. NaN and infinities are floats; enclosures stay."""

    def admit(self, work: int) -> None:
        """Raises WorkLimitError if a run of so many terms is past the backend's limit."""

    def kernel(
        self,
        op: OpSignature,
        shapes: Shapes,
        attributes: Mapping[str, Any],
        wanted: Sequence[bool],
    ) -> Kernel:
        """For checked, complete shapes and resolved attributes. `wanted` picks the gradients."""
