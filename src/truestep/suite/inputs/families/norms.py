"""The cases of the norms."""

from dataclasses import replace

from truestep.adapters.inputs.cases import OpCase
from truestep.core.shapes import Shape
from truestep.core.signatures import OpSignature
from truestep.suite.inputs.families.parts import LONG, ROWS, Cases, Draw, Structure, case_of


def fixed_norm(op: OpSignature, is_vjp: bool) -> Cases:
    others = [case_of(shape, shape[-1:], shape[-1:]) for shape in ROWS]
    others += [
        case_of((3, 3)),
        case_of((3, 3), (3,)),
        case_of((3, 3), None, (3,)),
        case_of((2, 2, 3), normalized_shape=(2, 3)),
        case_of((2, 2, 3), (2, 3), (2, 3)),
        replace(case_of((4, 2), eps=2.0**-20), values="offset"),
        replace(case_of((3, 4), eps=2.0**-20), values="faint"),
        *[replace(case_of((2, 9), (9,), (9,)), values="opposed")] * is_vjp,
        replace(case_of((1, LONG)), values="rise_and_fall"),
        *[replace(case_of((LONG, 1), (1,), (1,)), values="rise_and_fall")] * is_vjp,
        *[replace(case_of((2, 2), (2,), (2,), eps=2.0**-20), values="large_factors")] * is_vjp,
    ]
    long = [case_of((1, 259)), *[case_of((259, 1), (1,), (1,))] * is_vjp]
    return Cases([case_of((3, 4), (4,), (4,))], others, long, [case_of((1, LONG))])


def draw_norm(draw: Draw, op: OpSignature) -> Structure:
    inner = draw.pick((2,), (3,), (4,), (5,), (9,), (2, 2), (1, 3))
    shapes = [(*draw.sizes(0, 2)[:2], *inner), draw.maybe(inner), draw.maybe(inner)]
    return shapes, {"normalized_shape": inner}


def fixed_batch_norm(op: OpSignature, is_vjp: bool) -> Cases:
    def both(shape: Shape, weight: bool = True, bias: bool = True) -> list[OpCase]:
        each = shape[1:2]
        affine = (each if weight else None, each if bias else None)
        return [
            case_of(shape, None, None, *affine, training=True),
            case_of(shape, each, each, *affine),
        ]

    others = [case for shape in ((2, 2), (3, 3, 3), (2, 2, 2, 3), (2, 17)) for case in both(shape)]
    others += [*both((1, 2, 17), False, False), *both((3, 2), True, False), *both((3, 2), False)]
    # No term of the weight's gradient cancels another, so its bound is sharp on any seed.
    others += [replace(both((2, 9))[0], values="opposed")] * is_vjp
    others += [replace(both((2, 1))[0], values="large_factors")] * is_vjp
    return Cases(both((2, 3, 2)), others, both((259, 1))[:1], both((LONG, 1))[:1])


def draw_batch_norm(draw: Draw, op: OpSignature) -> Structure:
    shape, training = (draw.size(4), draw.size(), *draw.sizes(0, 1)), draw.pick(True, False)
    statistics = None if training else shape[1:2]
    affine = draw.maybe(shape[1:2]), draw.maybe(shape[1:2])
    return [shape, statistics, statistics, *affine], {"training": training}
