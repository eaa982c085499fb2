"""Elementwise kernels, traced from the ops' array forms: one pass, with no temporaries."""

import math
from collections.abc import Iterator, Sequence
from typing import Any, Self

from truestep.core.op_table import OPS
from truestep.impl.numbers.dtypes import Array
from truestep.impl.ops.kernels import ARRAY_FORMS, Call
from truestep.impl.simd.code import Int, least
from truestep.impl.simd.launch import Fixed, Launch, Part, Split, buffer
from truestep.impl.simd.memory import Pointer, Span, spans
from truestep.impl.simd.vectors import LANES

_CHEAP = ("add", "multiply", "relu")
_EXPONENTIAL_WORK = 4


def vector_split(size: int, work: int = 1) -> Split:
    """For `own_spans`, where each element takes `work`."""
    return Split.of(math.ceil(size / LANES), LANES * work)


def own_spans(part: Part, size: Int) -> Iterator[Span]:
    """This part's share of a row of `size` elements, which is cut between vectors."""
    start, stop = (each * LANES for each in part.bounds((size + LANES - 1) // LANES))
    return (at.moved(start) for at in spans(least(stop, size) - start))


def _each_element(
    part: Part,
    cotangent: Pointer,
    first: Pointer,
    second: Pointer,
    *,
    out: Pointer,
    size: Int,
    name: str,
    attributes: tuple[tuple[str, Any], ...],
    by: int | None,
) -> None:
    """The value, or the gradient `by` that input. LLVM drops whatever is not stored."""
    for at in own_spans(part, size):
        values = [each[at] for each in (first, second)[: len(OPS[name].inputs)]]
        result: Any = ARRAY_FORMS[name](*values, **dict(attributes))
        pullback = None if by is None else result.pullbacks[by]
        out[at] = pullback(result.prepare(cotangent[at])) if pullback else result.value


class Traced:
    """For an op whose array form uses only the functions that vectors have."""

    def __init__(self, call: Call) -> None:
        self._forward, self._out = self._launch(call, None)
        self._backward = [self._launch(call, by) for by in self._computed(call)]
        self._gradients: list[Array | None] = [None] * len(call.shapes)
        for by, (_, gradient) in zip(self._computed(call), self._backward, strict=True):
            self._gradients[by] = gradient

    @classmethod
    def bind(cls, call: Call) -> Self | None:
        return cls(call) if len(set(call.shapes)) == 1 else None

    def forward(self, *inputs: Any) -> Array:
        self._forward(None, *inputs)
        return self._out

    def backward(self, cotangent: Array, *inputs: Any) -> Sequence[Array | None]:
        for launch, _ in self._backward:
            launch(cotangent, *inputs)
        return self._gradients

    def _computed(self, call: Call) -> list[int]:
        return [by for by, is_wanted in enumerate(call.wanted) if is_wanted]

    def _launch(self, call: Call, by: int | None) -> tuple[Launch, Array]:
        out, name = buffer(call.output_shape, call.dtype), call.op.name
        split = vector_split(out.size, 1 if name in _CHEAP else _EXPONENTIAL_WORK)
        variant = {"name": name, "attributes": tuple(call.attributes.items()), "by": by}
        fixed = {key: Fixed(value) for key, value in variant.items()}
        return Launch(_each_element, call.dtype, split, False, out=out, size=out.size, **fixed), out


class Add(Traced):
    """Its gradients are the cotangent itself."""

    def __init__(self, call: Call) -> None:
        super().__init__(call)
        self._wanted = call.wanted

    def backward(self, cotangent: Array, *inputs: Any) -> Sequence[Array | None]:
        return [cotangent if is_wanted else None for is_wanted in self._wanted]

    def _computed(self, call: Call) -> list[int]:
        return []
