"""The cases of ops that move elements."""

from hypothesis import strategies as st

from truestep.core.shapes import with_size
from truestep.core.signatures import OpSignature
from truestep.suite.inputs.families.parts import LONG, Cases, Draw, Structure, case_of
from truestep.suite.inputs.strategies import short_shapes, sides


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
