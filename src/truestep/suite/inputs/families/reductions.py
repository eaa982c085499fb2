"""The cases of ops along axes."""

from dataclasses import replace

from hypothesis import strategies as st

from truestep.adapters.inputs.edge_cases import LENGTHS, SHAPES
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
from truestep.suite.inputs.strategies import any_shapes, short_shapes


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
