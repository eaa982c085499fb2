"""The cases of matrix products and attention."""

from dataclasses import replace
from typing import Any

from hypothesis import strategies as st

from truestep.adapters.inputs.cases import OpCase
from truestep.core.shapes import Shape
from truestep.core.signatures import OpSignature
from truestep.suite.inputs.families.parts import LONG, Cases, Draw, Structure, case_of
from truestep.suite.inputs.strategies import short_shapes, sides


def fixed_matmul(op: OpSignature, is_vjp: bool) -> Cases:
    pairs: tuple[tuple[Shape, Shape], ...] = (
        ((3,), (3,)),
        ((3,), (3, 3)),
        ((3, 3), (3,)),
        ((3, 3), (3, 3)),
        ((1, 1), (1, 1)),
        ((2, 0), (0, 3)),
        ((0, 2), (2, 3)),
        ((2, 3, 2), (2, 4)),
        ((3, 2), (2, 2, 4)),
        ((2, 3, 2), (2,)),
        ((2,), (3, 2, 2)),
        ((2, 1, 2, 3), (3, 3, 2)),
        ((17, 18), (18, 19)),
        # Past a block along each axis, whether it is summed over or not.
        ((131, 1), (1, 1)),
        ((1, 131), (131, 1)),
        ((1, 1), (1, 131)),
    )
    forward = [case_of((2, 1027), (1027, 2)), case_of((LONG,), (LONG,))]
    backward = [case_of((1, 1), (1, LONG)), case_of((LONG, 1), (1, 1))]
    others = [case_of(*pair) for pair in pairs]
    return Cases([case_of((3, 5), (5, 4))], others, backward if is_vjp else forward)


def draw_matmul(draw: Draw, op: OpSignature) -> Structure:
    batch, rows, columns = draw.of(short_shapes(2)), draw.of(sides), draw.of(sides)
    inner = draw.of(sides if batch else sides | st.sampled_from((15, 16, 17, 33)))
    left, right = (*draw.operand(batch), rows, inner), (*draw.operand(batch), inner, columns)
    return [draw.pick(shape, shape, (inner,)) for shape in (left, right)], {}


def fixed_linear(op: OpSignature, is_vjp: bool) -> Cases:
    others = [
        case_of((3,), (2, 3), (2,)),
        case_of((3, 3), (3, 3), (3,)),
        case_of((3, 3), (3, 3)),
        case_of((0, 2), (3, 2), (3,)),
        case_of((2, 0), (3, 0), (3,)),
        case_of((2, 3, 2), (4, 2), (4,)),
        case_of((2, 1, 2, 3), (2, 3)),
        case_of((3, 17), (18, 17), (18,)),
        case_of((131, 1), (1, 1), (1,)),
        case_of((1, 131), (1, 131)),
        case_of((1, 1), (131, 1), (131,)),
    ]
    forward = [case_of((1, LONG), (2, LONG), (2,))]
    backward = [case_of((LONG, 1), (1, 1), (1,)), case_of((1, 1), (LONG, 1))]
    return Cases([case_of((3, 5), (4, 5), (4,))], others, backward if is_vjp else forward)


def draw_linear(draw: Draw, op: OpSignature) -> Structure:
    batch, inner, columns = draw.sizes(0, 2), draw.pick(1, 2, 3, 4, 5, 16, 17), draw.size(4)
    return [(*batch, inner), (columns, inner), draw.maybe((columns,))], {}


def fixed_attention(op: OpSignature, is_vjp: bool) -> Cases:
    def of(batch: Shape, queries: int, keys: int, features: int, width: int, **more: Any) -> OpCase:
        shapes = ((queries, features), (keys, features), (keys, width))
        return case_of(*((*batch, *each) for each in shapes), **more)

    others = [
        of((), 1, 1, 1, 1),
        of((), 2, 4, 3, 2),
        of((2,), 3, 2, 2, 3, is_causal=True),
        of((2, 2), 2, 2, 2, 2),
        of((1, 1), 2, 17, 1, 1),
        of((1, 1), 9, 9, 1, 1),
        of((1, 1), 2, 2, 17, 17),
        of((0, 1), 2, 2, 2, 2),
        of((1, 1), 131, 2, 1, 1),
        replace(of((1, 1), 1, 2, 131, 1), values="ends"),
        # Nothing cancels here, so that each output has a sharp bound in 16 bits, on any seed.
        replace(of((4, 1), 3, 2, 1, 1), values="positive"),
        *(replace(of((4, 1), queries, 2, 1, 1), values="opposed") for queries in (1, 3)),
        of((1, 1), 35, 35, 1, 1, is_causal=True),
    ]
    long, longest = ([of((1, 1), 1, keys, 1, 1)] for keys in (259, LONG))
    return Cases([of((1, 1), 3, 3, 2, 2)], others, long, longest)


def draw_attention(draw: Draw, op: OpSignature) -> Structure:
    batch = draw.pick((1, 1), (), (2,), (1, 2), (2, 1))
    queries, keys, features = draw.size(), draw.size(4), draw.size()
    width = draw.pick(features, features, draw.size())
    shapes = ((queries, features), (keys, features), (keys, width))
    return [(*batch, *each) for each in shapes], {}
