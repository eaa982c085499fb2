"""Runs graphs on the spec, within a work limit: exactly, or with each op's result rounded once."""

import threading
from collections.abc import Mapping, Sequence
from fractions import Fraction
from functools import cached_property, lru_cache
from itertools import compress
from typing import Any

import numpy as np
from gmpy2 import mpq

from truestep.core.backend import Kernel, Tensor
from truestep.core.errors import WorkLimitError
from truestep.core.formats import Format
from truestep.core.options import rational
from truestep.core.signatures import OpSignature, Shapes
from truestep.spec.arithmetic.arrays import Objects, each_element, objects
from truestep.spec.arithmetic.enclosure import Enclosure
from truestep.spec.arithmetic.exact import Exact, bits_of, is_special
from truestep.spec.arithmetic.expression import Expression
from truestep.spec.arithmetic.rounded import Nearest, Rounded
from truestep.spec.ops import trace

# The meter refuses a rational that is too long, so the arithmetic is never to enclose one.
_EXACT = Exact(rational_bits=1 << 24)
# Stating an op this small costs more than evaluating it, so equal calls share their expressions.
_SHARED_WORK = 64


class SpecBackend:
    """Tensors hold gmpy2 rationals and enclosures or, in a format, `mpfr` numbers."""

    accumulator = None

    def __init__(self, format: Format | None) -> None:
        self.format = format
        self.arithmetic = _EXACT if format is None else Nearest(format)
        self.meter = Meter(format)
        self._scalars = _EXACT if format is None else Rounded(format)

    def tensor(self, values: Any) -> Tensor:
        return self._scalars.numbers(values)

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
        self._backend, self._op, self._attributes, self._wanted = backend, op, attributes, wanted
        self._shapes, self._work = tuple(shapes), op.work(shapes, attributes)
        is_real = not {"index", "mask"} & set(op.roles(shapes))
        self._is_shared = is_real and not op.biases(shapes) and self._work <= _SHARED_WORK

    def forward(self, *inputs: Tensor | None) -> Tensor:
        self._backend.meter.charge(self._op.name, self._work, inputs)
        stated = self._stated(inputs)
        (output,) = self._evaluate([stated.output], stated.bind(inputs))
        return output

    def backward(self, cotangent: Tensor, *inputs: Tensor | None) -> Sequence[Tensor | None]:
        self._backend.meter.charge(self._op.name, 2 * self._work, (cotangent, *inputs))
        stated = self._stated(inputs)
        wanted = list(compress(stated.gradients, self._wanted))
        grads = iter(self._evaluate(wanted, {**stated.bind(inputs), "cotangent": cotangent}))
        return [next(grads) if flag else None for flag in self._wanted]

    def _stated(self, inputs: Sequence[Tensor | None]) -> "_Stated":
        if self._is_shared:
            return _shared(self._op, self._shapes, tuple(self._attributes.items()))
        return _Stated(self._op, inputs, self._attributes)

    def _evaluate(self, outputs: Sequence[Any], values: Mapping[str, Any]) -> list[Tensor]:
        return [np.array(each) for each in self._backend.arithmetic.evaluate(outputs, values)]


class _Stated:
    """The expressions of one call."""

    def __init__(
        self, op: OpSignature, inputs: Sequence[Tensor | None], attributes: Mapping[str, Any]
    ) -> None:
        self._traced = trace(op, inputs, attributes)
        self._shape = op.output_shape([x if x is None else x.shape for x in inputs], attributes)

    @cached_property
    def output(self) -> Expression:
        return self._traced.forward()["output"]

    @cached_property
    def gradients(self) -> list[Expression | None]:
        named = self._traced.vjp(self._shape)
        return [named.get(f"grad_{name}") for name in self._traced.names]

    def bind(self, inputs: Sequence[Tensor | None]) -> dict[str, Tensor | None]:
        return dict(zip(self._traced.names, inputs, strict=False))


@lru_cache(256)
def _shared(op: OpSignature, shapes: Shapes, attributes: tuple[tuple[str, Any], ...]) -> _Stated:
    return _Stated(op, [x if x is None else np.empty(x) for x in shapes], dict(attributes))


def fractions(values: Any) -> Objects:
    """Numbers of any width as Fractions. NaN and infinities are floats, and enclosures stay."""
    with np.errstate(all="ignore"):
        return each_element(_fraction, objects(values))


def _fraction(value: Any) -> Fraction | float | Enclosure:
    if isinstance(value, Enclosure):
        return value
    return float(value) if is_special(value) else rational(value, "an element")


MAX_RUN_WORK = 1 << 22
# Of one rational that goes into an op, numerator and denominator together.
MAX_BITS = 1 << 16
_UNIT_BITS = 1024


class Meter(threading.local):
    """The work of this thread's run: what its shapes foretell, and then what long numbers add."""

    def __init__(self, format: Format | None) -> None:
        self._format, self._work = format, 0.0

    def start(self, work: int) -> None:
        self._work = work * (1 + surcharge(2 * self._format.precision if self._format else 0))
        if self._work > MAX_RUN_WORK:
            raise self._refusal(
                f"takes {self._work:,.0f} terms of work, past the limit of {MAX_RUN_WORK:,}"
            )

    def charge(self, name: str, work: int, tensors: Sequence[Tensor | None]) -> None:
        """Called before an op, so that it is refused before it is paid for."""
        if self._format is not None:
            return
        lengths = [
            list(map(bits_of, x.flat)) for x in tensors if x is not None and x.dtype == object
        ]
        if name == "power":
            lengths.append(_power_lengths(*tensors[-2:]))
        if (longest := max(max(each, default=0) for each in lengths)) > MAX_BITS:
            size = f"{longest:,}" if longest < 1 << 64 else "over 2^64"
            raise self._refusal(
                f"reaches a rational of {size} bits in {name}, past the limit of {MAX_BITS:,}"
            )
        bits = sum(sum(each) / len(each) for each in lengths if each)
        self._work += work * surcharge(bits)
        if self._work > MAX_RUN_WORK:
            raise self._refusal(
                f"reaches rationals of {bits:,.0f} bits in {name}, "
                f"which take it past the limit of {MAX_RUN_WORK:,} terms"
            )

    def _refusal(self, reason: str) -> WorkLimitError:
        run = "this exact run" if self._format is None else f"this run in {self._format}"
        return WorkLimitError(f"{run} {reason}; use binary128 or float64, which have no limit")


def surcharge(bits: float) -> float:
    """The extra cost of a term on rationals of this length, counted in short terms."""
    return float((bits / _UNIT_BITS) ** 1.5)


def _power_lengths(bases: Any, exponents: Any) -> list[int]:
    """A power is the one op whose result can be any number of times as long as its inputs."""
    return [
        bits_of(base) * abs(int(exponent))
        for base, exponent in np.broadcast(bases, exponents)
        if type(exponent) is mpq and exponent.denominator == 1 and base not in (-1, 0, 1)
    ]
