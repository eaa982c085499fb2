"""Runs graphs on the spec: exactly, or with each op's true result rounded once to a format."""

from collections.abc import Mapping, Sequence
from fractions import Fraction
from typing import Any

import numpy as np

from truestep.core.backend import Kernel, Tensor
from truestep.core.formats import Format
from truestep.core.options import rational
from truestep.core.signatures import OpSignature, Shapes
from truestep.spec import compute
from truestep.spec.arithmetic.enclosure import Enclosure
from truestep.spec.arithmetic.evaluation import Objects, each_element, objects
from truestep.spec.arithmetic.exact import Exact, is_special
from truestep.spec.arithmetic.rounded import Nearest, Rounded
from truestep.spec.meter import Meter


class SpecBackend:
    """Tensors hold gmpy2 rationals and enclosures or, in a format, `mpfr` numbers."""

    def __init__(self, format: Format | None) -> None:
        self.format = format
        self.arithmetic = Exact() if format is None else Nearest(format)
        self.meter = Meter(format)
        self._number = (Exact() if format is None else Rounded(format)).number

    def tensor(self, values: Any) -> Tensor:
        with np.errstate(all="ignore"):  # NumPy would report the flags that MPFR leaves set
            return each_element(self._number, objects(values))

    def rationals(self, tensor: Tensor) -> Objects:
        return fractions(tensor)

    def admit(self, work: int) -> None:
        self.meter.start(work)

    def kernel(
        self,
        op: OpSignature,
        shapes: Shapes,
        attributes: Mapping[str, Any],
        wanted: Sequence[bool],
    ) -> Kernel:
        return _Kernel(self, op, shapes, attributes, wanted)


class _Kernel:
    def __init__(
        self,
        backend: SpecBackend,
        op: OpSignature,
        shapes: Shapes,
        attributes: Mapping[str, Any],
        wanted: Sequence[bool],
    ) -> None:
        self._name, self._wanted, self._meter = op.name, wanted, backend.meter
        self._options = {"arithmetic": backend.arithmetic, **attributes}
        self._work = op.work(shapes, attributes)

    def forward(self, *inputs: Tensor | None) -> Tensor:
        self._meter.charge(self._name, self._work, inputs)
        return compute.forward(self._name, inputs, **self._options)

    def backward(self, cotangent: Tensor, *inputs: Tensor | None) -> Sequence[Tensor | None]:
        self._meter.charge(self._name, 2 * self._work, (cotangent, *inputs))
        grads = compute.vjp(self._name, inputs, cotangent, **self._options)
        return [each if flag else None for each, flag in zip(grads, self._wanted, strict=True)]


def fractions(values: Any) -> Objects:
    """Numbers of any width as Fractions. NaN and infinities are floats, and enclosures stay."""
    with np.errstate(all="ignore"):
        return each_element(_fraction, objects(values))


def _fraction(value: Any) -> Fraction | float | Enclosure:
    if isinstance(value, Enclosure):
        return value
    return float(value) if is_special(value) else rational(value, "an element")
