"""The cases of gated activations, rotary embedding, and a linear layer with its loss."""

from dataclasses import replace
from typing import Any

from truestep.adapters.inputs.cases import OpCase
from truestep.core.shapes import Shape
from truestep.core.signatures import OpSignature
from truestep.suite.inputs.families.parts import LONG, Cases, Draw, Structure, case_of
from truestep.suite.inputs.strategies import any_shapes


def fixed_gated(op: OpSignature, is_vjp: bool) -> Cases:
    others = [case_of(x, x) for x in ((), (0, 3), (1,), (2, 1, 3), (15,), (16,), (17,), (3, 33))]
    others += [
        case_of(shape, gate_half=half)
        for shape in ((2,), (0, 4), (2, 2, 6), (2, 34))
        for half in ("first", "second")
    ]
    others += [replace(case_of((2, 8)), values=each) for each in ("tails", "large", "not_finite")]
    return Cases([case_of((5, 7), (5, 7))], others)


def draw_gated(draw: Draw, op: OpSignature) -> Structure:
    if draw.pick(False, True):
        return [draw.of(any_shapes)] * 2, {}
    return [(*draw.sizes(0, 2), 2 * draw.size(5))], {"gate_half": draw.pick("first", "second")}


def _rope(input: Shape, table: Shape, **attributes: Any) -> OpCase:
    return case_of(input, table, table, **attributes)


def fixed_rope(op: OpSignature, is_vjp: bool) -> Cases:
    structures = [
        _rope((2,), (1,)),
        _rope((0, 2, 3, 4), (3, 2)),
        _rope((3, 4), (3, 4)),
        _rope((2, 2, 3, 4), (2, 1, 3, 2)),
        _rope((2, 3, 2, 6), (3, 1, 6)),
        _rope((2, 2, 2, 4), (1, 2)),
        _rope((1, 2, 2, 8), (2, 2)),
        _rope((1, 2, 2, 8), (2, 4), repeated=True),
        _rope((1, 2, 2, 8), (2, 6)),
        _rope((2, 2, 7), (2, 3)),
        _rope((1, 1, 2, 34), (2, 17)),
        _rope((1, 1, 35, 4), (35, 2)),
        _rope((1, 35, 1, 4), (1, 2)),
    ]
    others = [
        replace(case, attributes={**case.attributes, "interleaved": each})
        for case in structures
        for each in (False, True)
    ]
    return Cases([_rope((2, 2, 3, 4), (3, 2))], others)


def draw_rope(draw: Draw, op: OpSignature) -> Structure:
    leading, pairs, is_repeated = draw.sizes(1, 3), draw.size(4), draw.pick(False, True)
    table = (*draw.pick(leading[-1:], draw.operand(leading)), pairs * (1 + is_repeated))
    input = (*leading, 2 * pairs + draw.pick(0, 0, 2, 4))
    return [input, table, table], {"repeated": True} if is_repeated else {}


def head(rows: Shape, features: int, classes: int, bias: bool = False) -> list[Shape | None]:
    """The shapes of a `linear_cross_entropy`."""
    return [(*rows, features), (classes, features), rows, (classes,) if bias else None]


def fixed_linear_cross_entropy(op: OpSignature, is_vjp: bool) -> Cases:
    def of(kind: str, *shapes: Any, **attributes: Any) -> OpCase:
        given = {"label_smoothing": 0.0, **attributes}
        return replace(case_of(*head(*shapes), **given), values=kind)

    # With positive or opposed values the logits are small, so that 16 bits hold them well.
    others = [
        of("small", (), 2, 3),
        of("small", (2,), 2, 1),
        of("small", (0,), 2, 3, reduction="sum"),
        of("normal", (2, 2), 2, 3, True, reduction="none"),
        of("opposed", (2,), 17, 2),
        of("normal", (2,), 1, 17, True),
        of("positive", (35,), 1, 2, ignore_index=-100),
        of("opposed", (2,), 1, 2, True, reduction="sum"),
    ]
    others += [
        of("normal", (4,), 2, 3, ignore_index=ignored, reduction=reduction, **more)
        for ignored, more in ((-100, {"label_smoothing": 0.25, "z_loss": 0.25}), (1, {}))
        for reduction in ("mean", "none", "sum")
    ]
    others += [
        of(kind, (2,), 2, 3, True, **more)
        for kind in ("positive", "normal")
        for more in ({"z_loss": 0.5}, {"softcap": 1.0}, {"softcap": 1.5, "z_loss": 0.125})
    ]
    long = [case_of(*head((1,), 1, 259)), case_of(*head((259,), 1, 2))]
    longest = [case_of(*head((1,), 1, LONG))]
    return Cases([case_of(*head((2,), 2, 3, True))], others, long, longest)


def draw_linear_cross_entropy(draw: Draw, op: OpSignature) -> Structure:
    shapes = head(draw.pick((1,), (2,), (3,), (2, 2)), draw.size(), draw.size(4), draw.pick(0, 1))
    extras = {"ignore_index": 0, "z_loss": 0.25, "softcap": 1.5}
    return shapes, {name: x for name, x in extras.items() if draw.pick(False, False, True)}
