"""Hypothesis draws the structure of further cases of an op. See `strategies`."""

from functools import lru_cache

import hypothesis
from hypothesis import strategies as st

from truestep.adapters.inputs.cases import OpCase
from truestep.adapters.inputs.layouts import LAYOUTS
from truestep.core.signatures import OpSignature
from truestep.suite.inputs.families import FAMILIES
from truestep.suite.inputs.families.parts import Draw
from truestep.suite.inputs.op_edge_cases import for_op
from truestep.suite.inputs.op_values import KINDS
from truestep.suite.inputs.strategies import examples, seeds

OP_CASES = 20


@st.composite
def op_cases(draw_from: st.DrawFn, op: OpSignature) -> OpCase:
    draw = Draw(draw_from)
    shapes, attributes = FAMILIES[op.family.name].draw(draw, op)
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
