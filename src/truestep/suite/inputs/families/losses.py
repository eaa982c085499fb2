"""The cases of the losses."""

from dataclasses import replace

from truestep.core.signatures import OpSignature
from truestep.suite.inputs.families.parts import LONG, MASKED, Cases, Draw, Structure, case_of
from truestep.suite.inputs.strategies import short_shapes


def fixed_loss(op: OpSignature, is_vjp: bool) -> Cases:
    others = [
        case_of(shape, shape) for shape in ((), (0, 3), (1,), (2, 1, 3), (17,), (33,), (0, 3))
    ]
    long = [] if is_vjp else [case_of((515,), (515,))]
    return Cases([case_of((3, 5), (3, 5))], others, long, [case_of(*[(LONG,)] * 2)])


def draw_loss(draw: Draw, op: OpSignature) -> Structure:
    return [draw.of(short_shapes(2))] * 2, {}


def fixed_cross_entropy(op: OpSignature, is_vjp: bool) -> Cases:
    others = [
        case_of((3,), ()),
        case_of((3,), (3,)),
        case_of((2, 1), (2,)),
        case_of((3, 3), (3,)),
        case_of((0, 3), (0,), reduction="sum"),
        case_of((2, 3, 2), (2, 2)),
        case_of((2, 3, 2), (2, 3, 2)),
        case_of((2, 2, 2, 2), (2, 2, 2), ignore_index=-100),
        case_of((2, 17), (2,)),
        case_of((2, 17), (2, 17)),
    ]
    others += [
        case_of((5, 3), (5,), ignore_index=ignored, reduction=reduction, label_smoothing=smoothing)
        for ignored, smoothing in ((-100, 0.25), (1, 0.0))
        for reduction in ("mean", "none", "sum")
    ]
    # No loss is near 0 here, so each has a sharp bound on any seed.
    others.append(replace(case_of((8, 3), (8,), reduction="none"), values="positive"))
    long = [case_of((1, 259), (1,)), *[case_of((259, 2), (259,))] * (not is_vjp)]
    usual = [case_of((3, 4), (3,)), case_of((2, 3), (2, 3))]
    masked = [case_of(shape, shape[:1]) for shape in MASKED]
    return Cases(usual, others, long, [case_of((1, LONG), (1,))], masked)


def draw_cross_entropy(draw: Draw, op: OpSignature) -> Structure:
    rows = (draw.size(4), *draw.pick((), (), (2,)))
    shape = (rows[0], draw.size(5), *rows[1:])
    if draw.pick(False, False, True):
        return [shape, shape], {}
    return [shape, rows], draw.pick({}, {"ignore_index": -100}, {"ignore_index": 0})
