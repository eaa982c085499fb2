"""Elementwise kernels, traced from the ops' array forms: one pass, with no temporaries.

The forms may use only the functions that vectors have. LLVM drops whatever is not stored. Beside
the plain kernel there are ones that keep an activation's slopes, repeat an input, or sum a loss.
"""

import math
from collections.abc import Iterator, Sequence
from fractions import Fraction
from functools import partial
from itertools import zip_longest
from typing import Any, Self

from truestep.core.backend import Kernel
from truestep.core.op_table import OPS
from truestep.impl.fused.groups import Group, Grouping
from truestep.impl.fused.results import OneGradient, PartialSums, gradient_buffers
from truestep.impl.numbers import Array, double
from truestep.impl.ops.arrays import constant
from truestep.impl.ops.kernels import ARRAY_FORMS, KernelCall
from truestep.impl.simd.launch import Fixed, Launch, Part, Split, buffer
from truestep.impl.simd.vectors import (
    DOUBLE,
    LANES,
    Int,
    Pointer,
    Span,
    Sum,
    Vector,
    choose,
    least,
    loop,
    spans,
    vector,
    where,
)

_CHEAP = ("abs", "add", "maximum", "mse_loss", "multiply", "negate", "relu", "subtract", "where")
_EXPONENTIAL_WORK = 4
# Their code is long enough to be written once, for whole vectors and for the rest alike.
_LONG = ("binary_cross_entropy_with_logits", "geglu", "gelu", "kl_div", "power", "softplus")
# The inputs whose gradient is the cotangent itself.
_PASSED = {"add": (0, 1), "subtract": (0,)}


def _traced(name: str, inputs: Sequence[Pointer], at: Span, attributes: dict[str, Any]) -> Any:
    """The array form's `Linearized` on one vector of each input."""
    pairs = zip(OPS[name].inputs, inputs, strict=False)
    values = [x.flags(at) if declared.role == "mask" else x[at] for declared, x in pairs]
    return ARRAY_FORMS[name](*values, **attributes)


def _traced_launch(body: Any, call: KernelCall, **arguments: Any) -> Launch:
    """With the op's `name`, its `size` and its attributes. One kernel serves any real but 1."""
    given = {
        name: double(x) if isinstance(x, Fraction) and x != 1 else Fixed(x)
        for name, x in call.attributes.items()
    }
    sizes = {"name": Fixed(call.op.name), "size": math.prod(call.shape(0))}
    return Launch(body, call.dtype, _traced_split(call), **{**given, **sizes, **arguments})


def _work_of(call: KernelCall) -> int:
    return 1 if call.op.name in _CHEAP else _EXPONENTIAL_WORK


def _traced_split(call: KernelCall) -> Split:
    return Split.of_vectors(math.prod(call.shape(0)), _work_of(call))


def _values(
    part: Part,
    first: Pointer,
    second: Pointer,
    third: Pointer,
    *,
    out: Pointer,
    size: Int,
    name: str,
    **attributes: Any,
) -> None:
    for at in part.spans(size, name in _LONG):
        out[at] = _traced(name, (first, second, third), at, attributes).value


def _gradients(
    part: Part,
    cotangent: Pointer,
    first: Pointer,
    second: Pointer,
    third: Pointer,
    *,
    by_first: Pointer | None,
    by_second: Pointer | None,
    by_third: Pointer | None,
    divisor: Vector | None,
    size: Int,
    name: str,
    **attributes: Any,
) -> None:
    """With a `divisor`, the cotangent is one number, that of the sum over it."""
    shared = None if divisor is None else (cotangent[0] / divisor).astype(cotangent.dtype)
    for at in part.spans(size, name in _LONG):
        result = _traced(name, (first, second, third), at, attributes)
        u = result.prepare(cotangent[at] if shared is None else shared)
        for pullback, out in zip(result.pullbacks, (by_first, by_second, by_third), strict=False):
            if out:
                out[at] = pullback(u)


class _TracedVjp:
    """The VJP of a traced op, in one pass. `changes` are to the kernel's arguments."""

    def __init__(self, call: KernelCall, **changes: Any) -> None:
        self._passed = [at for at in _PASSED.get(call.op.name, ()) if call.wanted[at]]
        self._buffers = gradient_buffers(call, without=self._passed)
        self._launch = None
        if any(each is not None for each in self._buffers):
            outs = dict(zip_longest(("by_first", "by_second", "by_third"), self._buffers))
            self._launch = _traced_launch(_gradients, call, **{"divisor": None, **outs, **changes})

    def __call__(self, cotangent: Array, *inputs: Any) -> Sequence[Array | None]:
        if self._launch:
            self._launch(cotangent, *inputs)
        for at in self._passed:
            self._buffers[at] = cotangent
        return self._buffers


class TracedKernel:
    """For inputs of one shape."""

    def __init__(self, call: KernelCall) -> None:
        self._out, self._gradients = buffer(call.output_shape, call.dtype), _TracedVjp(call)
        self._forward = _traced_launch(_values, call, out=self._out)

    @classmethod
    def bind(cls, call: KernelCall) -> Self | None:
        return cls(call) if len(set(call.shapes)) == 1 else None

    def forward(self, *inputs: Any) -> Array:
        self._forward(*inputs)
        return self._out

    def backward(self, cotangent: Array, *inputs: Any) -> Sequence[Array | None]:
        return self._gradients(cotangent, *inputs)


def _values_and_slopes(
    part: Part,
    first: Pointer,
    second: Pointer,
    *,
    out: Pointer,
    slopes: Pointer,
    size: Int,
    name: str,
    **attributes: Any,
) -> None:
    for at in part.spans(size, name in _LONG):
        result = _traced(name, (first, second), at, attributes)
        out[at] = result.value
        for side, pullback in enumerate(result.pullbacks):
            slope = pullback(vector(1, first.dtype))
            assert slope.dtype == slopes.dtype, "a slope is to be kept as it is"
            (slopes + size * side)[at] = slope


def _apply_slopes(
    part: Part, cotangent: Pointer, *, slopes: Pointer, size: Int, **outs: Pointer
) -> None:
    for at in part.spans(size):
        for side, out in enumerate(outs.values()):
            out[at] = cotangent[at] * (slopes + size * side)[at]


class _Sloped(OneGradient):
    """An activation whose slopes share their exponential with the value: one pass gives all."""

    def __init__(self, call: KernelCall) -> None:
        super().__init__(call)
        given, size = call.attributes, self._out.size
        is_widened = given.get("approximate") == "tanh" or given.get("beta", 1) != 1
        slopes = buffer((len(call.shapes), size), DOUBLE if is_widened else call.dtype)
        self._forward = _traced_launch(_values_and_slopes, call, out=self._out, slopes=slopes)
        outs: dict[str, Any] = dict(zip(("by_first", "by_second"), self._gradients, strict=False))
        split = Split.of_vectors(size)
        self._backward = Launch(_apply_slopes, call.dtype, split, slopes=slopes, size=size, **outs)


def bind_activation(call: KernelCall) -> Kernel:
    return _Sloped(call) if all(call.wanted) else TracedKernel(call)


def _halves(
    part: Part, size: Int, width: Int, name: str, input: Pointer, attributes: dict[str, Any]
) -> Iterator[tuple[Span, list[Span], Any]]:
    """Of a packed input: the positions of some results, those of their gates and of their other
    factors, and the `Linearized` there."""
    order = 1 if attributes["gate_half"] == "first" else -1
    for row in part.items(size // (2 * width)):
        for at in spans(width, once=True):
            places = [at.moved((2 * row + half) * width) for half in (0, 1)[::order]]
            result = ARRAY_FORMS[name](*(input[each] for each in places), **attributes)
            yield at.moved(row * width), places, result


def _packed_values(
    part: Part, input: Pointer, *, out: Pointer, size: Int, width: Int, name: str, **attributes: Any
) -> None:
    for at, _, result in _halves(part, size, width, name, input, attributes):
        out[at] = result.value


def _packed_gradients(
    part: Part,
    cotangent: Pointer,
    input: Pointer,
    *,
    out: Pointer,
    size: Int,
    width: Int,
    name: str,
    **attributes: Any,
) -> None:
    for at, places, result in _halves(part, size, width, name, input, attributes):
        for place, pullback in zip(places, result.pullbacks, strict=True):
            out[place] = pullback(cotangent[at])


class _Packed(OneGradient):
    """A gated activation whose two inputs are the halves of each row."""

    _rereads = slice(1)

    def __init__(self, call: KernelCall) -> None:
        super().__init__(call)
        bind = partial(_traced_launch, call=call, width=call.output_shape[-1])
        self._forward = bind(_packed_values, out=self._out)
        if call.wanted[0]:
            self._backward = bind(_packed_gradients, out=self._gradient)

    def forward(self, *inputs: Any) -> Array:
        return super().forward(inputs[0])


def bind_gated(call: KernelCall) -> Kernel:
    """SiLU takes less time to work out again than its slopes take to store."""
    if call.shapes[1] is None:
        return _Packed(call)
    return bind_activation(call) if call.op.name == "geglu" else TracedKernel(call)


_LEAST_TERMS = 32  # in a part's sum, so that the parts' sums take little time and memory

# The positions of some results, and those of the repeated input that go with them.
Stretch = Iterator[tuple[Span, Span | Int]]


def _stretches(
    part: Part, once: bool, size: Int, width: Int, run: Int | None
) -> Iterator[tuple[Int, Stretch]]:
    """This part's share, a row at a time.

    Each of the `width` repeated numbers serves a row of `run`. With no `run`, they are the row.
    """
    length = width if run is None else run
    start, stop = part.elements(size)
    for row in loop((stop + length - 1) // length, start // length):
        origin, number = row * length, row % width
        first = choose(origin < start, start, origin)
        along = (at.moved(first) for at in spans(least(stop, origin + length) - first, once))
        yield number, ((at, at.moved(origin * -1) if run is None else number) for at in along)


def _result(name: str, whole: Vector, repeated: Vector, side: int) -> Any:
    return ARRAY_FORMS[name](*((whole, repeated) if side else (repeated, whole)))


def _broadcast_values(
    part: Part,
    whole: Pointer,
    repeated: Pointer,
    *,
    out: Pointer,
    name: str,
    side: int,
    **sizes: Any,
) -> None:
    for _, stretch in _stretches(part, name in _LONG, **sizes):
        for at, place in stretch:
            out[at] = _result(name, whole[at], repeated[place], side).value


def _broadcast_gradients(
    part: Part,
    cotangent: Pointer,
    whole: Pointer,
    repeated: Pointer,
    *,
    by_whole: Pointer | None,
    sums: Pointer | None,
    name: str,
    side: int,
    **sizes: Any,
) -> None:
    if sums:
        sums += part.index * sizes["width"]
        sums.clear(sizes["width"])
    for number, stretch in _stretches(part, name in _LONG, **sizes):
        terms = Sum()
        for at, place in stretch:
            pullbacks = _result(name, whole[at], repeated[place], side).pullbacks
            if by_whole:
                by_whole[at] = pullbacks[1 - side](cotangent[at])
            if sums and isinstance(place, Span):
                sums[place] += pullbacks[side](cotangent[at])
            elif sums:
                terms.add(at, pullbacks[side](cotangent[at]))
        if sums and sizes["run"] is not None:
            sums[number] += terms.total()


class _Broadcast:
    """`side` is the position of the repeated input. Its gradient is summed in float64."""

    def __init__(self, call: KernelCall, side: int, grouping: Grouping) -> None:
        self._side, self._out = side, buffer(call.output_shape, call.dtype)
        self._passes = call.wanted[1 - side] and 1 - side in _PASSED.get(call.op.name, ())
        self._buffers = gradient_buffers(call, without=[1 - side] * self._passes)
        size, work = self._out.size, _work_of(call)
        shared: dict[str, Any] = {"name": Fixed(call.op.name), "side": Fixed(side), "size": size}
        shared.update(width=grouping.width, run=grouping.arguments()["run"])
        split = Split.of_vectors(size, work)
        self._forward = Launch(_broadcast_values, call.dtype, split, out=self._out, **shared)
        self._backward = self._sums = None
        if (summed := self._buffers[side]) is not None:
            most = min(max(grouping.count // _LEAST_TERMS, 1), split.parts)
            split = Split.of(math.ceil(size / LANES), LANES * work, most)
            self._sums = PartialSums(summed, split)
        if any(each is not None for each in self._buffers):
            shared.update(by_whole=self._buffers[1 - side], sums=self._sums and self._sums.rows)
            self._backward = Launch(_broadcast_gradients, call.dtype, split, **shared)

    def forward(self, *inputs: Any) -> Array:
        self._forward(inputs[1 - self._side], inputs[self._side])
        return self._out

    def backward(self, cotangent: Array, *inputs: Any) -> Sequence[Array | None]:
        if self._backward:
            self._backward(cotangent, inputs[1 - self._side], inputs[self._side])
        if self._sums:
            self._sums.finish()
        if self._passes:
            self._buffers[1 - self._side] = cotangent
        return self._buffers


def bind_broadcast(call: KernelCall) -> Kernel | None:
    """One input must have the result's shape, and the other's own axes must lie together."""
    shape = call.output_shape
    if len(set(call.shapes)) == 1 or shape not in call.shapes:
        return TracedKernel.bind(call)
    side = int(call.shape(0) == shape)
    own = (1,) * (len(shape) - len(call.shape(side))) + call.shape(side)
    grouping = Grouping.over(shape, [axis for axis, length in enumerate(own) if length == 1])
    return _Broadcast(call, side, grouping) if grouping and grouping.stacks == 1 else None


def _sum_losses(
    part: Part,
    input: Pointer,
    target: Pointer,
    *,
    sums: Pointer,
    size: Int,
    name: str,
    **attributes: Any,
) -> None:
    losses = Sum()
    for at in part.spans(size, name in _LONG):
        losses.add(at, _traced(name, (input, target), at, attributes).value)
    sums[part.index] = losses.total()


def _finish_loss(part: Part, *, sums: Pointer, out: Pointer, parts: Int, divisor: Vector) -> None:
    out[0] = Group.row(parts).sum_of(sums.__getitem__) / divisor


class _ReducedLoss:
    """The sum or the mean of an elementwise loss, summed in float64."""

    def __init__(self, call: KernelCall) -> None:
        counted = {"mean": call.shape(0), "batchmean": call.shape(0)[:1], "sum": ()}
        divisor = float(math.prod(counted[call.attributes["reduction"]]))
        self._out, sums = buffer((), call.dtype), buffer((_traced_split(call).parts,), DOUBLE)
        self._forward = _traced_launch(_sum_losses, call, sums=sums, reduction=Fixed("none"))
        ends: dict[str, Any] = {"sums": sums, "parts": sums.size, "divisor": divisor}
        self._finish = Launch(_finish_loss, call.dtype, Split(1, 1), out=self._out, **ends)
        self._gradients = _TracedVjp(call, divisor=divisor, reduction=Fixed("none"))

    def forward(self, *inputs: Any) -> Array:
        self._forward(*inputs)
        self._finish()
        return self._out

    def backward(self, cotangent: Array, *inputs: Any) -> Sequence[Array | None]:
        return self._gradients(cotangent, *inputs)


def bind_loss(call: KernelCall) -> Kernel:
    return TracedKernel(call) if call.attributes["reduction"] == "none" else _ReducedLoss(call)


def _keep(
    part: Part, values: Pointer, mask: Pointer, *, out: Pointer, size: Int, divisor: Vector
) -> None:
    divisor = divisor.astype(out.dtype)
    for at in part.spans(size):
        out[at] = where(mask.flags(at), values[at] / divisor, 0)


class DropoutKernel(OneGradient):
    """Dropout is its own VJP."""

    _rereads = slice(1, 2)

    def __init__(self, call: KernelCall) -> None:
        super().__init__(call)
        size, divisor = self._out.size, float(constant(1 - call.attributes["p"], self._out))
        into = partial(
            Launch, _keep, call.dtype, Split.of_vectors(size), size=size, divisor=divisor
        )
        self._forward = into(out=self._out)
        if call.wanted[0]:
            self._backward = into(out=self._gradient)

    @classmethod
    def bind(cls, call: KernelCall) -> Self | None:
        return cls(call) if call.attributes["p"] < 1 else None
