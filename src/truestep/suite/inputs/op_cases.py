"""The cases of an op. The fixed ones run first, so that power does not depend on luck.

Hypothesis draws the structure of further ones.
"""

import itertools
from collections.abc import Iterator
from dataclasses import replace
from functools import lru_cache

import hypothesis
from hypothesis import strategies as st

from truestep.adapters.inputs.cases import OpCase
from truestep.adapters.inputs.layouts import LAYOUTS
from truestep.core.errors import UsageError
from truestep.core.signatures import REQUIRED, OpSignature
from truestep.suite.inputs.families import FAMILIES
from truestep.suite.inputs.families.parts import Cases, Draw
from truestep.suite.inputs.op_values import KINDS, MASKS
from truestep.suite.inputs.strategies import kept_examples, seeds


def op_cases(op: OpSignature, is_vjp: bool) -> Iterator[OpCase]:
    """A family's cases are written for all of its ops; those that this one refuses are left out."""
    for case in _cases(op, FAMILIES[op.family.name].fixed(op, is_vjp), is_vjp):
        if fitted := for_op(case, op):
            yield fitted


def for_op(case: OpCase, op: OpSignature) -> OpCase | None:
    """With the inputs and attributes that `op` has, if it then takes the case."""
    attributes = op.needed | {k: x for k, x in case.attributes.items() if k in op.attributes}
    shapes = case.shapes if op.takes_list else case.shapes[: len(op.inputs)]
    try:
        op.output_shape(shapes, attributes)
    except UsageError:
        return None
    return replace(case, shapes=tuple(op.complete(shapes)), attributes=attributes)


def _cases(op: OpSignature, cases: Cases, is_vjp: bool) -> Iterator[OpCase]:
    tried = {name: each.tries for name, each in op.attributes.items() if each.tries}
    sharp = {name: values[0] for name, values in tried.items()}
    for usual in cases.usual:
        for kind, options in itertools.product(KINDS, ({}, sharp) if sharp else ({},)):
            yield replace(usual, values=kind, attributes={**usual.attributes, **options})
        for values in itertools.product(*((REQUIRED, *each) for each in tried.values())):
            options = {name: x for name, x in zip(tried, values, strict=True) if x is not REQUIRED}
            yield replace(usual, attributes={**usual.attributes, **options})
    for at, case in enumerate(cases.others):
        yield replace(case, attributes={**sharp, **case.attributes}) if at % 2 else case
    for case, kind in itertools.product(cases.long, ("integers", "rise_and_fall", "last_wins")):
        yield replace(case, values=kind)
    yield from (replace(case, values="ends") for case in (*cases.long[:1], *cases.longest))
    yield from (replace(x, values=kind) for x, kind in itertools.product(cases.masked, MASKS))
    usual = cases.usual[0]
    count = len(usual.shapes) if op.takes_list else len(op.inputs)
    for layout, position in itertools.product(LAYOUTS[1:], range(count + is_vjp)):
        if position == count or not op.declared(count)[position].is_extra:
            yield replace(usual, layouts=(*["contiguous"] * position, layout))
    if is_vjp:
        yield from (x for each in cases.usual for x in _as_autograd_calls(op, each, count))


def _as_autograd_calls(op: OpSignature, usual: OpCase, count: int) -> Iterator[OpCase]:
    """With the cotangent that a sum gives, and with each choice of inputs that need a gradient."""
    unreduced = {**usual.attributes, "reduction": "none"}
    yield replace(usual, attributes=unreduced, layouts=(*["contiguous"] * count, "expanded"))
    reals = [at for at, role in enumerate(op.roles(usual.shapes[:count])) if role == "real"]
    for size in range(1, len(reals)):
        yield from (replace(usual, frozen=x) for x in itertools.combinations(reals, size))


OP_CASES = 20


@st.composite
def drawn_op_cases(draw_from: st.DrawFn, op: OpSignature) -> OpCase:
    draw = Draw(draw_from)
    shapes, attributes = FAMILIES[op.family.name].draw(draw, op)
    for name, attribute in op.attributes.items():
        if attribute.tries and draw.pick(False, True):
            attributes = {**attributes, name: draw.pick(*attribute.tries)}
    layouts = tuple(draw.pick("contiguous", *LAYOUTS) for _ in range(len(shapes) + 1))
    drawn = OpCase(tuple(shapes), draw.pick(*KINDS[1:]), attributes, layouts, 0, draw.of(seeds))
    either = [at for at, each in enumerate(op.inputs) if each.may_be_boolean]
    case = for_op(replace(drawn, booleans=tuple(x for x in either if draw.pick(False, True))), op)
    if case is None:
        hypothesis.reject()
    return case


@lru_cache(maxsize=256)
def generated_op_cases(op: OpSignature, seed: int) -> list[OpCase]:
    return kept_examples(op.name if op.is_built_in else None, drawn_op_cases(op), OP_CASES, seed)
