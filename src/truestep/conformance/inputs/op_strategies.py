"""Hypothesis draws the structure of further cases of each family of ops. See `strategies`."""

from collections.abc import Callable
from functools import lru_cache
from typing import Any

import hypothesis
from hypothesis import strategies as st

from truestep.conformance.inputs.cases import OpCase
from truestep.conformance.inputs.layouts import LAYOUTS
from truestep.conformance.inputs.op_edge_cases import for_op
from truestep.conformance.inputs.op_values import KINDS
from truestep.conformance.inputs.strategies import any_shapes, examples, seeds, short_shapes, sides
from truestep.core.shapes import Shape, with_size
from truestep.core.signatures import OpSignature

OP_CASES = 20

Structure = tuple[list[Shape | None], dict[str, Any]]


class _Draw:
    """The choices that the families have in common."""

    def __init__(self, draw: st.DrawFn) -> None:
        self.of = draw

    def pick(self, *choices: Any) -> Any:
        return self.of(st.sampled_from(choices))

    def size(self, most: int = 3) -> int:
        return self.of(st.integers(1, most))

    def sizes(self, least: int, most: int) -> Shape:
        """A shape with no empty axis, for the ops whose bounds cost most."""
        return tuple(self.size() for _ in range(self.of(st.integers(least, most))))

    def dim(self, shape: Shape) -> int:
        rank = max(len(shape), 1)
        return self.of(st.integers(-rank, rank - 1))

    def pair(self, *choices: int) -> Any:
        first, second = self.pick(*choices), self.pick(*choices)
        return first if first == second else (first, second)

    def operand(self, shape: Shape) -> Shape:
        """A shape that broadcasts to `shape`."""
        kept = shape[self.of(st.integers(0, len(shape))) :]
        return tuple(self.pick(size, size, 1) for size in kept)

    def maybe(self, shape: Shape) -> Shape | None:
        return shape if self.pick(True, True, False) else None


def _elementwise(draw: _Draw, op: OpSignature) -> Structure:
    if len(op.inputs) == 1 or op.family.name == "masked" or draw.pick(False, True):
        return [draw.of(any_shapes)] * len(op.inputs), {}
    full = draw.of(short_shapes(3))
    return draw.of(st.permutations([full, *(draw.operand(full) for _ in op.inputs[1:])])), {}


def _reduction(draw: _Draw, op: OpSignature) -> Structure:
    shape = draw.of(any_shapes if op.name in ("sum", "mean") else short_shapes(3))
    several = st.lists(st.integers(0, max(len(shape), 1) - 1), min_size=1, unique=True).map(tuple)
    dim = draw.pick(None, draw.dim(shape), draw.of(several))
    return [shape], {"dim": dim, "keepdim": draw.pick(False, True)}


def _rowwise(draw: _Draw, op: OpSignature) -> Structure:
    shape = (*draw.sizes(0, 2), draw.size(5))
    return [shape], {"dim": draw.dim(shape)}


def _reshape(draw: _Draw, op: OpSignature) -> Structure:
    shape = draw.of(short_shapes(3))
    new = tuple(draw.of(st.permutations(shape)))
    return [shape], {"shape": draw.pick(new, (*new[2:], -1), (1, *new))}


def _transpose(draw: _Draw, op: OpSignature) -> Structure:
    shape = draw.of(short_shapes(4))
    return [shape], {"dim0": draw.dim(shape), "dim1": draw.dim(shape)}


def _slice(draw: _Draw, op: OpSignature) -> Structure:
    shape = (*draw.of(short_shapes(2)), draw.size(7))
    start, end = draw.pick(None, 0, 1, 2, -2, -9), draw.pick(None, 1, 3, -1, 9)
    return [shape], {"dim": draw.dim(shape), "start": start, "end": end, "step": draw.size()}


def _concatenate(draw: _Draw, op: OpSignature) -> Structure:
    shape = draw.sizes(1, 3)
    dim = draw.dim(shape)
    lengths = [draw.of(sides) for _ in range(draw.size(4))]
    return [with_size(shape, dim % len(shape), each) for each in lengths], {"dim": dim}


def _gather(draw: _Draw, op: OpSignature) -> Structure:
    shape = draw.sizes(1, 3)
    dim = draw.dim(shape)
    index = with_size(tuple(map(draw.size, shape)), dim % len(shape), draw.of(sides))
    return [shape, index], {"dim": dim}


def _embedding(draw: _Draw, op: OpSignature) -> Structure:
    return [draw.of(short_shapes(2)), (draw.size(6), draw.size(5))], {}


def _matmul(draw: _Draw, op: OpSignature) -> Structure:
    batch, rows, columns = draw.of(short_shapes(2)), draw.of(sides), draw.of(sides)
    inner = draw.of(sides if batch else sides | st.sampled_from((15, 16, 17, 33)))
    left, right = (*draw.operand(batch), rows, inner), (*draw.operand(batch), inner, columns)
    return [draw.pick(shape, shape, (inner,)) for shape in (left, right)], {}


def _linear(draw: _Draw, op: OpSignature) -> Structure:
    batch, inner, columns = draw.sizes(0, 2), draw.pick(1, 2, 3, 4, 5, 16, 17), draw.size(4)
    return [(*batch, inner), (columns, inner), draw.maybe((columns,))], {}


def _image(draw: _Draw, channels: int) -> Shape:
    return (draw.size(2), channels, draw.pick(3, 4, 2, 1), draw.pick(3, 4, 5, 2))


def _convolution(draw: _Draw, op: OpSignature) -> Structure:
    groups, channels, filters = draw.pick((1, 1, 1), (1, 2, 1), (1, 1, 2), (2, 1, 2))
    weight = (filters, channels, draw.size(2), draw.size())
    attributes = {"stride": draw.pair(1, 2, 3), "padding": draw.pair(0, 0, 1), "groups": groups}
    shapes = [_image(draw, groups * channels), weight, draw.maybe((filters,))]
    return shapes, attributes | {"dilation": draw.pair(1, 1, 2)}


def _pooling(draw: _Draw, op: OpSignature) -> Structure:
    attributes = {
        "kernel_size": draw.pair(2, 3),
        "stride": draw.pick(None, draw.pair(1, 2, 3)),
        "padding": draw.pair(0, 1),
        "dilation": draw.pair(1, 1, 2),
        "ceil_mode": draw.pick(False, True),
        "count_include_pad": draw.pick(True, False),
    }
    return [_image(draw, draw.size(2))], attributes


def _norm(draw: _Draw, op: OpSignature) -> Structure:
    inner = draw.pick((2,), (3,), (4,), (5,), (9,), (2, 2), (1, 3))
    shapes = [(*draw.sizes(0, 2)[:2], *inner), draw.maybe(inner), draw.maybe(inner)]
    return shapes, {"normalized_shape": inner}


def _batch_norm(draw: _Draw, op: OpSignature) -> Structure:
    shape, training = (draw.size(4), draw.size(), *draw.sizes(0, 1)), draw.pick(True, False)
    statistics = None if training else shape[1:2]
    affine = draw.maybe(shape[1:2]), draw.maybe(shape[1:2])
    return [shape, statistics, statistics, *affine], {"training": training}


def _attention(draw: _Draw, op: OpSignature) -> Structure:
    batch = draw.pick((1, 1), (), (2,), (1, 2), (2, 1))
    queries, keys, features = draw.size(), draw.size(4), draw.size()
    width = draw.pick(features, features, draw.size())
    shapes = ((queries, features), (keys, features), (keys, width))
    return [(*batch, *each) for each in shapes], {}


def _loss(draw: _Draw, op: OpSignature) -> Structure:
    return [draw.of(short_shapes(2))] * 2, {}


def _cross_entropy(draw: _Draw, op: OpSignature) -> Structure:
    rows = (draw.size(4), *draw.pick((), (), (2,)))
    shape = (rows[0], draw.size(5), *rows[1:])
    if draw.pick(False, False, True):
        return [shape, shape], {}
    return [shape, rows], draw.pick({}, {"ignore_index": -100}, {"ignore_index": 0})


_FAMILIES: dict[str, Callable[[_Draw, OpSignature], Structure]] = {
    "elementwise": _elementwise,
    "masked": _elementwise,
    "reduction": _reduction,
    "selection": _reduction,
    "rowwise": _rowwise,
    "reshape": _reshape,
    "transpose": _transpose,
    "slice": _slice,
    "concatenate": _concatenate,
    "gather": _gather,
    "embedding": _embedding,
    "matmul": _matmul,
    "linear": _linear,
    "convolution": _convolution,
    "pooling": _pooling,
    "norm": _norm,
    "batch_norm": _batch_norm,
    "attention": _attention,
    "loss": _loss,
    "cross_entropy": _cross_entropy,
}


@st.composite
def op_cases(draw_from: st.DrawFn, op: OpSignature) -> OpCase:
    draw = _Draw(draw_from)
    shapes, attributes = _FAMILIES[op.family.name](draw, op)
    for name, attribute in op.attributes.items():
        if attribute.tries and draw.pick(False, True):
            attributes = {**attributes, name: draw.pick(*attribute.tries)}
    layouts = tuple(draw.pick("contiguous", *LAYOUTS) for _ in range(len(shapes) + 1))
    drawn = OpCase(tuple(shapes), draw.pick(*KINDS[1:]), attributes, layouts, 0, draw.of(seeds))
    case = for_op(drawn, op)
    if case is None:
        hypothesis.reject()
    return case


@lru_cache(maxsize=256)
def generated_op_cases(op: OpSignature, seed: int) -> list[OpCase]:
    return examples(op_cases(op), OP_CASES, seed)
