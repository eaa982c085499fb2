"""The fixed cases of each family of ops, which run first, so that power does not depend on luck."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from truestep.conformance.inputs.cases import OpCase
from truestep.conformance.inputs.edge_cases import LENGTHS, SHAPES
from truestep.conformance.inputs.layouts import LAYOUTS
from truestep.conformance.inputs.op_values import KINDS
from truestep.core.errors import UsageError
from truestep.core.shapes import Shape
from truestep.core.signatures import REQUIRED, OpSignature


@dataclass(frozen=True)
class Cases:
    usual: Sequence[OpCase]  # each is run with every kind of value, and every option tried
    others: Sequence[OpCase] = ()
    long: Sequence[OpCase] = ()  # with long sums, for the kinds of value that test those
    longest: Sequence[OpCase] = ()  # past a kernel's block, with values at the ends alone


def op_cases(op: OpSignature, is_vjp: bool) -> Iterator[OpCase]:
    """A family's cases are written for all of its ops; those that this one refuses are left out."""
    for case in _cases(op, _FAMILIES[op.family.name](op, is_vjp), is_vjp):
        if fitted := for_op(case, op):
            yield fitted


def for_op(case: OpCase, op: OpSignature) -> OpCase | None:
    """With the inputs and attributes that `op` has, if it then takes the case."""
    needed = {
        name: x.tries[0] for name, x in op.attributes.items() if x.default is REQUIRED and x.tries
    }
    attributes = needed | {name: x for name, x in case.attributes.items() if name in op.attributes}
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
    usual = cases.usual[0]
    count = len(usual.shapes) if op.takes_list else len(op.inputs)
    for layout, position in itertools.product(LAYOUTS[1:], range(count + is_vjp)):
        yield replace(usual, layouts=(*["contiguous"] * position, layout))


def _case(*shapes: Shape | None, **attributes: Any) -> OpCase:
    return OpCase(shapes, attributes=attributes)


# Longer than the block of a kernel, and half of it is more than float16 can count to.
_LONG = 4099
_VECTORS = ((15,), (16,), (17,))
_ROWS = ((2, 1), (3, 2), (2, 8), (2, 17), (1, 33), (0, 3), (2, 2, 3), (5,))


def _elementwise(op: OpSignature, is_vjp: bool) -> Cases:
    count = len(op.inputs)
    others = [_case(*[shape] * count) for shape in (*SHAPES, *_VECTORS, (2**16 + 5,))]
    pairs: list[tuple[Shape, Shape]] = [((2,), (1,)), ((3, 4), ()), ((3, 3), (3,))]
    pairs += [((3, 1), (1, 4)), ((0, 3), (1,)), ((2, 1, 3, 2), (4, 1, 2))]
    long: list[tuple[Shape, Shape]] = [((_LONG,), (1,))] if is_vjp else []

    def broadcasting(pairs: Sequence[tuple[Shape, Shape]]) -> list[OpCase]:
        both_ways = [each for pair in pairs for each in (pair, pair[::-1])] if count > 1 else []
        return [_case(*[pair[0]] * (count - 1), pair[1]) for pair in both_ways]

    conditions = [_case(pair[1], pair[0], pair[0]) for pair in pairs] if count == 3 else []
    others += [*broadcasting(pairs), *conditions]
    return Cases([_case(*[(5, 7)] * count)], others, broadcasting(long))


def _reduction(op: OpSignature, is_vjp: bool) -> Cases:
    # Only a sum is cheap enough, and often enough split among threads, for the longest rows.
    is_sum = op.name in ("sum", "mean")
    lengths = LENGTHS if is_sum else (*LENGTHS[:13], 65)
    others = [_case(shape) for shape in (*SHAPES, *((length,) for length in lengths))]
    others += [
        _case((3, 3, 3) if is_sum else (2, 2, 3), dim=dim, keepdim=keepdim)
        for dim in (None, 0, 1, -1, (0, 2))
        for keepdim in (False, True)
    ]
    others += [_case((0, 3), dim=dim) for dim in (0, 1)]
    if is_sum:
        long = [] if is_vjp else [_case((_LONG, 2), dim=0), _case((2**16 + 5,))]
    else:
        long = [_case((515,))]
    return Cases([_case((4, 5), dim=1)], others, long, [_case((1, _LONG), dim=1)])


def _rowwise(op: OpSignature, is_vjp: bool) -> Cases:
    others = [_case(shape) for shape in ((), (3, 0), *_ROWS)]
    others += [_case((3, 3), dim=0), _case((2, 3, 2), dim=1), _case((2, 2, 17), dim=-3)]
    return Cases([_case((4, 5))], others, [_case((1, 515))], [_case((1, _LONG))])


def _reshape(op: OpSignature, is_vjp: bool) -> Cases:
    pairs = (((), (1, 1)), ((1,), ()), ((0, 3), (3, 0)), ((2, 3, 4), (-1,)), ((6, 4), (2, -1, 3)))
    return Cases([_case((4, 6), shape=(3, 8))], [_case(old, shape=new) for old, new in pairs])


def _transpose(op: OpSignature, is_vjp: bool) -> Cases:
    swaps = (
        ((), 0, -1),
        ((3, 3), 1, 0),
        ((0, 3), 0, 1),
        ((3, 3, 3), 0, -1),
        ((2, 3, 4), 1, 1),
        ((2, 3, 2, 3), 1, 2),
        ((17, 33), -1, -2),
    )
    others = [_case(shape, dim0=first, dim1=second) for shape, first, second in swaps]
    return Cases([_case((4, 5), dim0=0, dim1=1)], others)


def _slice(op: OpSignature, is_vjp: bool) -> Cases:
    ranges = ((None, None, 1), (1, -1, 1), (-3, None, 2), (2, 2, 1), (4, 1, 1), (-9, 99, 3))
    others = [
        _case((5, 5), dim=dim, start=start, end=end, step=step)
        for start, end, step in ranges
        for dim in (0, -1)
    ]
    return Cases([_case((4, 7), dim=1, start=1, end=6, step=2)], [*others, _case((0, 3))])


def _concatenate(op: OpSignature, is_vjp: bool) -> Cases:
    others = [
        _case((3,)),
        _case((2, 2), (2, 2)),
        _case((2, 3), (0, 3), (1, 3)),
        _case((2, 1, 3), (2, 3, 3), dim=-2),
        _case((17,), (1,), (16,), (3,), (33,)),
    ]
    return Cases([_case((3, 2), (3, 4), (3, 1), dim=1)], others)


def _gather(op: OpSignature, is_vjp: bool) -> Cases:
    others = [
        _case((1,), (2,), dim=0),
        _case((3, 3), (3, 3), dim=0),
        _case((4, 3), (2, 5), dim=-1),
        _case((2, 3, 4), (2, 4, 3), dim=1),
        _case((3, 2), (0, 2), dim=0),
        _case((300,), (17,), dim=0),
    ]
    return Cases([_case((4, 3), (4, 5), dim=1)], others, [_case((2,), (_LONG,), dim=0)] * is_vjp)


def _embedding(op: OpSignature, is_vjp: bool) -> Cases:
    pairs = (((), (3, 2)), ((2,), (1, 1)), ((0,), (3, 2)), ((2, 1, 3), (4, 17)), ((5,), (300, 1)))
    others = [_case(*pair) for pair in pairs]
    return Cases([_case((2, 4), (5, 3))], others, [_case((_LONG,), (2, 1))] * is_vjp)


def _matmul(op: OpSignature, is_vjp: bool) -> Cases:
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
    forward = [_case((2, 1027), (1027, 2)), _case((_LONG,), (_LONG,))]
    backward = [_case((1, 1), (1, _LONG)), _case((_LONG, 1), (1, 1))]
    others = [_case(*pair) for pair in pairs]
    return Cases([_case((3, 5), (5, 4))], others, backward if is_vjp else forward)


def _linear(op: OpSignature, is_vjp: bool) -> Cases:
    others = [
        _case((3,), (2, 3), (2,)),
        _case((3, 3), (3, 3), (3,)),
        _case((3, 3), (3, 3)),
        _case((0, 2), (3, 2), (3,)),
        _case((2, 0), (3, 0), (3,)),
        _case((2, 3, 2), (4, 2), (4,)),
        _case((2, 1, 2, 3), (2, 3)),
        _case((3, 17), (18, 17), (18,)),
        _case((131, 1), (1, 1), (1,)),
        _case((1, 131), (1, 131)),
        _case((1, 1), (131, 1), (131,)),
    ]
    forward = [_case((1, _LONG), (2, _LONG), (2,))]
    backward = [_case((_LONG, 1), (1, 1), (1,)), _case((1, 1), (_LONG, 1))]
    return Cases([_case((3, 5), (4, 5), (4,))], others, backward if is_vjp else forward)


def _convolution(op: OpSignature, is_vjp: bool) -> Cases:
    others = [
        _case((1, 1, 1, 1), (1, 1, 1, 1)),
        _case((0, 1, 3, 3), (2, 1, 2, 2), (2,)),
        _case((1, 2, 3, 3), (2, 2, 3, 3), (2,)),
        _case((2, 1, 3, 3), (2, 1, 3, 3), padding=1),
        _case((1, 1, 5, 6), (2, 1, 2, 3), (2,), stride=(2, 3), padding=(0, 1)),
        _case((1, 1, 6, 5), (1, 1, 3, 2), stride=2),
        _case((1, 1, 5, 5), (1, 1, 2, 3), dilation=(3, 2), padding=(1, 2)),
        _case((1, 4, 2, 3), (4, 2, 1, 2), (4,), groups=2),
        _case((2, 3, 2, 2), (3, 1, 2, 2), groups=3),
        _case((1, 1, 3, 4), (1, 1, 2, 3), (1,), padding="same"),
        _case((1, 1, 2, 2), (1, 1, 1, 1), (1,), padding=2),
        _case((1, 17, 1, 2), (9, 17, 1, 1)),
        _case((1, 1, 2, 19), (2, 1, 2, 2)),
    ]
    forward = [_case((1, 515, 1, 1), (1, 515, 1, 1), (1,))]
    backward = [
        _case((515, 1, 1, 1), (1, 1, 1, 1), (1,)),
        _case((1, 1, 1, 515), (1, 1, 1, 1), (1,)),
    ]
    usual = _case((2, 2, 3, 3), (2, 2, 2, 2), (2,))
    return Cases([usual], others, backward if is_vjp else forward)


def _pooling(op: OpSignature, is_vjp: bool) -> Cases:
    others = [
        _case((1, 1, 1, 1), kernel_size=1),
        _case((0, 1, 2, 2), kernel_size=2),
        _case((2, 2, 5, 3), kernel_size=2),
        _case((1, 1, 4, 4), kernel_size=3, stride=1, padding=1),
        _case((1, 1, 4, 4), kernel_size=3, stride=1, padding=1, count_include_pad=False),
        _case((1, 1, 5, 6), kernel_size=(2, 3), stride=(3, 2), padding=(0, 1)),
        _case((1, 1, 5, 6), kernel_size=2, stride=1, dilation=(2, 3)),
        _case((1, 1, 5, 4), kernel_size=2, ceil_mode=True),
        _case((1, 1, 4, 5), kernel_size=(3, 2), stride=2, padding=1, ceil_mode=True),
        _case(
            (1, 1, 4, 4),
            kernel_size=3,
            stride=2,
            padding=1,
            ceil_mode=True,
            count_include_pad=False,
        ),
        _case((1, 17, 2, 2), kernel_size=2),
        _case((1, 1, 2, 35), kernel_size=2),
    ]
    usual = [
        _case((1, 2, 4, 4), kernel_size=2),
        _case((1, 1, 3, 4), kernel_size=2, stride=1, padding=1),
    ]
    return Cases(usual, others, [_case((1, 1, 1, 515), kernel_size=(1, 515))])


def _norm(op: OpSignature, is_vjp: bool) -> Cases:
    others = [_case(shape, shape[-1:], shape[-1:]) for shape in _ROWS]
    others += [
        _case((3, 3)),
        _case((3, 3), (3,)),
        _case((3, 3), None, (3,)),
        _case((2, 2, 3), normalized_shape=(2, 3)),
        _case((2, 2, 3), (2, 3), (2, 3)),
        replace(_case((4, 2), eps=2.0**-20), values="offset"),
        replace(_case((3, 4), eps=2.0**-20), values="faint"),
        replace(_case((1, _LONG)), values="rise_and_fall"),
        *[replace(_case((_LONG, 1), (1,), (1,)), values="rise_and_fall")] * is_vjp,
    ]
    long = [_case((1, 259)), *[_case((259, 1), (1,), (1,))] * is_vjp]
    return Cases([_case((3, 4), (4,), (4,))], others, long, [_case((1, _LONG))])


def _batch_norm(op: OpSignature, is_vjp: bool) -> Cases:
    def both(shape: Shape, weight: bool = True, bias: bool = True) -> list[OpCase]:
        each = shape[1:2]
        affine = (each if weight else None, each if bias else None)
        return [_case(shape, None, None, *affine, training=True), _case(shape, each, each, *affine)]

    others = [case for shape in ((2, 2), (3, 3, 3), (2, 2, 2, 3), (2, 17)) for case in both(shape)]
    others += [*both((1, 2, 17), False, False), *both((3, 2), True, False), *both((3, 2), False)]
    return Cases(both((2, 3, 2)), others, both((259, 1))[:1], both((_LONG, 1))[:1])


def _attention(op: OpSignature, is_vjp: bool) -> Cases:
    def of(batch: Shape, queries: int, keys: int, features: int, width: int, **more: Any) -> OpCase:
        shapes = ((queries, features), (keys, features), (keys, width))
        return _case(*((*batch, *each) for each in shapes), **more)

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
        of((1, 1), 35, 35, 1, 1, is_causal=True),
    ]
    long, longest = ([of((1, 1), 1, keys, 1, 1)] for keys in (259, _LONG))
    return Cases([of((1, 1), 3, 3, 2, 2)], others, long, longest)


def _loss(op: OpSignature, is_vjp: bool) -> Cases:
    others = [_case(shape, shape) for shape in ((), (0, 3), (1,), (2, 1, 3), (17,), (33,), (0, 3))]
    long = [] if is_vjp else [_case((515,), (515,))]
    return Cases([_case((3, 5), (3, 5))], others, long, [_case(*[(_LONG,)] * 2)])


def _cross_entropy(op: OpSignature, is_vjp: bool) -> Cases:
    others = [
        _case((3,), ()),
        _case((3,), (3,)),
        _case((2, 1), (2,)),
        _case((3, 3), (3,)),
        _case((0, 3), (0,), reduction="sum"),
        _case((2, 3, 2), (2, 2)),
        _case((2, 3, 2), (2, 3, 2)),
        _case((2, 2, 2, 2), (2, 2, 2), ignore_index=-100),
        _case((2, 17), (2,)),
        _case((2, 17), (2, 17)),
    ]
    others += [
        _case((5, 3), (5,), ignore_index=ignored, reduction=reduction, label_smoothing=smoothing)
        for ignored, smoothing in ((-100, 0.25), (1, 0.0))
        for reduction in ("mean", "none", "sum")
    ]
    long = [_case((1, 259), (1,)), *[_case((259, 2), (259,))] * (not is_vjp)]
    usual = [_case((3, 4), (3,)), _case((2, 3), (2, 3))]
    return Cases(usual, others, long, [_case((1, _LONG), (1,))])


_FAMILIES: dict[str, Callable[[OpSignature, bool], Cases]] = {
    "elementwise": _elementwise,
    "masked": _elementwise,
    "reduction": _reduction,
    "selection": _reduction,
    "rowwise": _rowwise,
    "reshape": _reshape,
    "transpose": _transpose,
    "slice": _slice,
    "concatenate": _concatenate,
    "gather": _gather,
    "embedding": _embedding,
    "matmul": _matmul,
    "linear": _linear,
    "convolution": _convolution,
    "pooling": _pooling,
    "norm": _norm,
    "batch_norm": _batch_norm,
    "attention": _attention,
    "loss": _loss,
    "cross_entropy": _cross_entropy,
}
