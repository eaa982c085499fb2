"""The cases of elementwise ops."""

from collections.abc import Sequence
from dataclasses import replace

from hypothesis import strategies as st

from truestep.adapters.inputs.cases import OpCase
from truestep.adapters.inputs.edge_cases import SHAPES
from truestep.core.shapes import Shape
from truestep.core.signatures import OpSignature
from truestep.suite.inputs.families.parts import LONG, Cases, Draw, Structure, case_of
from truestep.suite.inputs.op_values import PERIOD
from truestep.suite.inputs.strategies import any_shapes, short_shapes

_VECTORS = ((15,), (16,), (17,))


def fixed_elementwise(op: OpSignature, is_vjp: bool) -> Cases:
    count = len(op.inputs)
    others = [case_of(*[shape] * count) for shape in (*SHAPES, *_VECTORS, (2**16 + 5,))]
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
