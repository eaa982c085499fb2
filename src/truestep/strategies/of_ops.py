"""The inputs, the cotangent and the attributes of one call of an op."""

import sys
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import hypothesis
from hypothesis import strategies as st

from truestep.adapters.inputs.cases import OpCase
from truestep.adapters.limits import Limits
from truestep.adapters.op_calls import plain_value, read_rank, site_of, written_out
from truestep.core.errors import UsageError
from truestep.core.op_table import get_op
from truestep.core.signatures import REQUIRED, OpSignature
from truestep.judge.arrays import Array
from truestep.strategies import arguments
from truestep.strategies.of_tensors import laid_out
from truestep.suite.inputs import op_cases
from truestep.suite.inputs.op_values import KINDS, op_values
from truestep.suite.inputs.strategies import seeds

# Hypothesis cannot shrink a fixed case, but it can lower a cap on each size. Most have none.
_CAPS = st.sampled_from((1, 2, 3, 4, *[sys.maxsize] * 20))


class Call(NamedTuple):
    """As `check_op` and `check_vjp` take it. An optional input that is left out is None."""

    inputs: tuple[Array | None, ...]
    cotangent: Any  # an array, or a tuple of them for an op with several outputs
    attributes: dict[str, Any]


def calls(
    op: str | OpSignature,
    /,
    *,
    dtype: Any = None,
    rank: int | None = None,
    values: Any = None,
    layout: Any = None,
    only: Any = None,
    **given: Any,
) -> st.SearchStrategy[Call]:
    """Calls that an op takes: shapes that agree, indices in range, and valid attributes.

    dtype, values, layout: as in `tensors`. By default a few calls hold NaNs and infinities.
    rank: the one rank that the first input has.
    only: the names of the attributes to draw. The others are left out, unless they are required.
        Attention's arguments other than is_causal and scale are drawn only if they are named.
    given: attributes that are fixed, or drawn from a strategy of yours, whatever `only` says.
    """
    signature = get_op(op)
    formats, kinds = arguments.formats(dtype), arguments.kinds(values, KINDS)
    layouts, what = arguments.layouts(layout), f"{signature.name} attribute"
    read = partial(plain_value, signature)
    fixed, own = arguments.keywords(given, what, signature.attributes, read)
    extra = {each.name for each in signature.parameters if each.is_extra}
    usual = [name for name in signature.attributes if name not in extra]
    known = usual if only is None else [*signature.attributes, *sorted(extra)]
    shown = {*arguments.varied(only, what, known), *given}
    shown |= {"dropout_mask"} if "dropout_p" in shown else set()
    shown |= {name for name, each in signature.attributes.items() if each.default is REQUIRED}
    ranks = () if (rank := read_rank(rank)) is None else (rank,)
    limits = Limits(fixed, frozenset(signature.attributes) - shown, ranks)
    limits = replace(limits, absent=frozenset(extra - shown - {*signature.attributes}))
    edges = _edge_structures(signature)
    if len(fixed) == len(own) and not any(limits.fit(signature, each) for each in edges):
        raise UsageError(limits.why_nothing_fits(signature))
    structures = op_cases.drawn_op_cases(signature).filter(_has_elements) | _capped(
        signature, edges
    )

    @st.composite
    def call(draw: st.DrawFn) -> Call:
        format, held = draw(formats), draw(st.fixed_dictionaries(own))
        if (case := replace(limits, held=held).fit(signature, draw(structures))) is None:
            hypothesis.reject()
        case = replace(case, values=draw(kinds), seed=draw(seeds))
        arrays, cotangent = op_values(signature, case, format)
        inputs = [
            None if array is None else laid_out(array, draw(layouts), each.name)
            for each, array in zip(signature.declared(len(arrays)), arrays, strict=True)
        ]
        named = signature.by_cotangent(cotangent).items()
        cotangents = [laid_out(each, draw(layouts), name).array for name, each in named]
        attributes = written_out(site_of(signature, inputs, None, case.attributes))
        return Call(
            tuple(x.array if x else None for x in inputs[: signature.count_mentioned(inputs)]),
            signature.packed(cotangents),
            {name: value for name, value in attributes.items() if name in shown},
        )

    return call()


def _edge_structures(op: OpSignature) -> list[OpCase]:
    """The suite's fixed cases, which have the long rows, once for each structure."""
    cases = filter(_has_elements, op_cases.op_cases(op, False))
    return list({repr((each.shapes, each.attributes)): each for each in cases}.values())


@st.composite
def _capped(draw: st.DrawFn, op: OpSignature, cases: list[OpCase]) -> OpCase:
    """Shapes depend on one another, so equal sizes share a cap."""
    case = draw(st.sampled_from(cases))
    caps = {size: draw(_CAPS) for size in sorted({x for shape in case.shapes for x in shape or ()})}
    shapes = (shape and tuple(min(size, caps[size]) for size in shape) for shape in case.shapes)
    return op_cases.for_op(replace(case, shapes=tuple(shapes)), op) or case


def _has_elements(case: OpCase) -> bool:
    """The suite lets a target refuse an empty input, where a test could only fail."""
    return all(0 not in shape for shape in case.shapes if shape is not None)
