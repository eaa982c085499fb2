"""The fixed cases of an op, which run first, so that power does not depend on luck."""

import itertools
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from truestep.adapters.inputs.cases import OpCase
from truestep.adapters.inputs.layouts import LAYOUTS
from truestep.core.errors import UsageError
from truestep.core.shapes import Shape
from truestep.core.signatures import REQUIRED, OpSignature
from truestep.suite.inputs.families import FAMILIES, named_axes
from truestep.suite.inputs.families.parts import Cases
from truestep.suite.inputs.op_values import KINDS, MASKS

# By family. Each tiled axis passes two tiles of 64, or of 16 for channels and features.
_TILED: dict[str, tuple[tuple[Shape, ...], dict[str, Any]]] = {
    **dict.fromkeys(("reduction", "selection", "rowwise"), (((131, 133),), {"dim": 1})),
    "matmul": (((131, 133), (133, 135)), {}),
    "linear": (((131, 133), (135, 133), (135,)), {}),
    "attention": (((1, 2, 131, 35), (1, 2, 133, 35), (1, 2, 133, 35)), {"is_causal": True}),
    "convolution": (((2, 35, 11, 13), (37, 35, 3, 3), (37,)), {}),
    "norm": (((131, 133), (133,), (133,)), {}),
    "batch_norm": (((131, 133), *[(133,)] * 4), {"training": True}),
    "cross_entropy": (((131, 133), (131,)), {}),
}


def tiled_case(op: OpSignature) -> OpCase | None:
    """The one case that is long on every axis at once, and ends in a partial tile on each."""
    if not op.is_built_in:
        case = named_axes.tiled(op)
        return case and for_op(replace(case, values="normal", is_screened=True), op)
    shapes, attributes = _TILED.get(op.family.name, ((), {}))
    return for_op(OpCase(shapes, "normal", attributes, is_screened=True), op) if shapes else None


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
