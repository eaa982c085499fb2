"""The cases of elementwise ops, of ops along axes, and of those that move elements."""

from collections.abc import Sequence
from dataclasses import replace

from hypothesis import strategies as st

from truestep.adapters.inputs.cases import OpCase
from truestep.adapters.inputs.edge_cases import LENGTHS, SHAPES
from truestep.core.shapes import Shape, with_size
from truestep.core.signatures import OpSignature
from truestep.suite.inputs.families.parts import (
    LONG,
    MASKED,
    ROWS,
    Cases,
    Draw,
    Structure,
    case_of,
)
from truestep.suite.inputs.op_values import PERIOD
from truestep.suite.inputs.strategies import any_shapes, short_shapes, sides

_VECTORS = ((15,), (16,), (17,))


def fixed_elementwise(op: OpSignature, is_vjp: bool) -> Cases:
    count = len(op.inputs)
    others = [case_of(*[shape] * count) for shape in (*SHAPES, *_VECTORS)]
    pairs: list[tuple[Shape, Shape]] = [((2,), (1,)), ((3, 4), ()), ((3, 3), (3,))]
    pairs += [((3, 1), (1, 4)), ((0, 3), (1,)), ((2, 1, 3, 2), (4, 1, 2))]
    long: list[tuple[Shape, Shape]] = [((LONG,), (1,))] if is_vjp else []

    def broadcasting(pairs: Sequence[tuple[Shape, Shape]]) -> list[OpCase]:
        both_ways = [each for pair in pairs for each in (pair, pair[::-1])] if count > 1 else []
        return [case_of(*[pair[0]] * (count - 1), pair[1]) for pair in both_ways]

    conditions = [case_of(pair[1], pair[0], pair[0]) for pair in pairs] if count == 3 else []
    # At a threshold and beside it, and where a logarithm cancels.
    near_one = replace(case_of(*[(PERIOD,)] * count, beta=1.0, threshold=1.0), values="near_one")
    positive = replace(case_of(*[(9,)] * count), values="positive")  # inside every domain
    others += [*broadcasting(pairs), *conditions, near_one, positive]
    return Cases([case_of(*[(5, 7)] * count)], others, broadcasting(long))


def draw_elementwise(draw: Draw, op: OpSignature) -> Structure:
    if len(op.inputs) == 1 or op.family.name == "masked" or draw.pick(False, True):
        return [draw.of(any_shapes)] * len(op.inputs), {}
    full = draw.of(short_shapes(3))
    return draw.of(st.permutations([full, *(draw.operand(full) for _ in op.inputs[1:])])), {}


def fixed_reduction(op: OpSignature, is_vjp: bool) -> Cases:
    # Only a sum is cheap enough, and often enough split among threads, for the longest rows.
    is_sum = op.name in ("sum", "mean")
    lengths = LENGTHS if is_sum else (*LENGTHS[:13], 65)
    others = [case_of(shape) for shape in (*SHAPES, *((length,) for length in lengths))]
    others += [
        case_of((3, 3, 3) if is_sum else (2, 2, 3), dim=dim, keepdim=keepdim)
        for dim in (None, 0, 1, -1, (0, 2))
        for keepdim in (False, True)
    ]
    others += [case_of((0, 3), dim=dim) for dim in (0, 1)]
    if is_sum:
        long = [] if is_vjp else [case_of((LONG, 2), dim=0), case_of((2**16 + 5,))]
    else:
        long = [case_of((515,))]
    if is_vjp and op.name in ("max", "mean"):  # a count of ties or of terms that float16 lacks
        others.append(replace(case_of((2**16,)), values="ones"))
    masked = [case_of(x, dim=1) for x in MASKED] if op.name in ("max", "logsumexp") else []
    return Cases([case_of((4, 5), dim=1)], others, long, [case_of((1, LONG), dim=1)], masked)


def draw_reduction(draw: Draw, op: OpSignature) -> Structure:
    shape = draw.of(any_shapes if op.name in ("sum", "mean") else short_shapes(3))
    several = st.lists(st.integers(0, max(len(shape), 1) - 1), min_size=1, unique=True).map(tuple)
    dim = draw.pick(None, draw.dim(shape), draw.of(several))
    return [shape], {"dim": dim, "keepdim": draw.pick(False, True)}


def fixed_rowwise(op: OpSignature, is_vjp: bool) -> Cases:
    others = [case_of(shape) for shape in ((), (3, 0), *ROWS)]
    others += [case_of((3, 3), dim=0), case_of((2, 3, 2), dim=1), case_of((2, 2, 17), dim=-3)]
    masked = list(map(case_of, MASKED))
    return Cases([case_of((4, 5))], others, [case_of((1, 515))], [case_of((1, LONG))], masked)


def draw_rowwise(draw: Draw, op: OpSignature) -> Structure:
    shape = (*draw.sizes(0, 2), draw.size(5))
    return [shape], {"dim": draw.dim(shape)}


def fixed_reshape(op: OpSignature, is_vjp: bool) -> Cases:
    pairs = (((), (1, 1)), ((1,), ()), ((0, 3), (3, 0)), ((2, 3, 4), (-1,)), ((6, 4), (2, -1, 3)))
    return Cases([case_of((4, 6), shape=(3, 8))], [case_of(old, shape=new) for old, new in pairs])


def draw_reshape(draw: Draw, op: OpSignature) -> Structure:
    shape = draw.of(short_shapes(3))
    new = tuple(draw.of(st.permutations(shape)))
    return [shape], {"shape": draw.pick(new, (*new[2:], -1), (1, *new))}


def fixed_transpose(op: OpSignature, is_vjp: bool) -> Cases:
    swaps = (
        ((), 0, -1),
        ((3, 3), 1, 0),
        ((0, 3), 0, 1),
        ((3, 3, 3), 0, -1),
        ((2, 3, 4), 1, 1),
        ((2, 3, 2, 3), 1, 2),
        ((17, 33), -1, -2),
    )
    others = [case_of(shape, dim0=first, dim1=second) for shape, first, second in swaps]
    return Cases([case_of((4, 5), dim0=0, dim1=1)], others)


def draw_transpose(draw: Draw, op: OpSignature) -> Structure:
    shape = draw.of(short_shapes(4))
    return [shape], {"dim0": draw.dim(shape), "dim1": draw.dim(shape)}


def fixed_slice(op: OpSignature, is_vjp: bool) -> Cases:
    ranges = ((None, None, 1), (1, -1, 1), (-3, None, 2), (2, 2, 1), (4, 1, 1), (-9, 99, 3))
    others = [
        case_of((5, 5), dim=dim, start=start, end=end, step=step)
        for start, end, step in ranges
        for dim in (0, -1)
    ]
    return Cases([case_of((4, 7), dim=1, start=1, end=6, step=2)], [*others, case_of((0, 3))])


def draw_slice(draw: Draw, op: OpSignature) -> Structure:
    shape = (*draw.of(short_shapes(2)), draw.size(7))
    start, end = draw.pick(None, 0, 1, 2, -2, -9), draw.pick(None, 1, 3, -1, 9)
    return [shape], {"dim": draw.dim(shape), "start": start, "end": end, "step": draw.size()}


def fixed_concatenate(op: OpSignature, is_vjp: bool) -> Cases:
    others = [
        case_of((3,)),
        case_of((2, 2), (2, 2)),
        case_of((2, 3), (0, 3), (1, 3)),
        case_of((2, 1, 3), (2, 3, 3), dim=-2),
        case_of((17,), (1,), (16,), (3,), (33,)),
    ]
    return Cases([case_of((3, 2), (3, 4), (3, 1), dim=1)], others)


def draw_concatenate(draw: Draw, op: OpSignature) -> Structure:
    shape = draw.sizes(1, 3)
    dim = draw.dim(shape)
    lengths = [draw.of(sides) for _ in range(draw.size(4))]
    return [with_size(shape, dim % len(shape), each) for each in lengths], {"dim": dim}


def fixed_gather(op: OpSignature, is_vjp: bool) -> Cases:
    others = [
        case_of((1,), (2,), dim=0),
        case_of((3, 3), (3, 3), dim=0),
        case_of((4, 3), (2, 5), dim=-1),
        case_of((2, 3, 4), (2, 4, 3), dim=1),
        case_of((3, 2), (0, 2), dim=0),
        case_of((300,), (17,), dim=0),
    ]
    return Cases([case_of((4, 3), (4, 5), dim=1)], others, [case_of((2,), (LONG,), dim=0)] * is_vjp)


def draw_gather(draw: Draw, op: OpSignature) -> Structure:
    shape = draw.sizes(1, 3)
    dim = draw.dim(shape)
    index = with_size(tuple(map(draw.size, shape)), dim % len(shape), draw.of(sides))
    return [shape, index], {"dim": dim}


def fixed_embedding(op: OpSignature, is_vjp: bool) -> Cases:
    pairs = (((), (3, 2)), ((2,), (1, 1)), ((0,), (3, 2)), ((2, 1, 3), (4, 17)), ((5,), (300, 1)))
    others = [case_of(*pair) for pair in pairs]
    return Cases([case_of((2, 4), (5, 3))], others, [case_of((LONG,), (2, 1))] * is_vjp)


def draw_embedding(draw: Draw, op: OpSignature) -> Structure:
    return [draw.of(short_shapes(2)), (draw.size(6), draw.size(5))], {}
