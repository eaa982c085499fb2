"""The cases of matrix products, attention, convolution, pooling, the norms and the losses."""

from dataclasses import replace
from typing import Any

from hypothesis import strategies as st

from truestep.adapters.inputs.cases import OpCase
from truestep.core.shapes import Shape
from truestep.core.signatures import OpSignature
from truestep.suite.inputs.families.parts import LONG, MASKED, ROWS, Cases, Draw, Structure, case_of
from truestep.suite.inputs.strategies import short_shapes, sides


def fixed_matmul(op: OpSignature, is_vjp: bool) -> Cases:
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
    forward = [case_of((2, 1027), (1027, 2)), case_of((LONG,), (LONG,))]
    backward = [case_of((1, 1), (1, LONG)), case_of((LONG, 1), (1, 1))]
    others = [case_of(*pair) for pair in pairs]
    return Cases([case_of((3, 5), (5, 4))], others, backward if is_vjp else forward)


def draw_matmul(draw: Draw, op: OpSignature) -> Structure:
    batch, rows, columns = draw.of(short_shapes(2)), draw.of(sides), draw.of(sides)
    inner = draw.of(sides if batch else sides | st.sampled_from((15, 16, 17, 33)))
    left, right = (*draw.operand(batch), rows, inner), (*draw.operand(batch), inner, columns)
    return [draw.pick(shape, shape, (inner,)) for shape in (left, right)], {}


def fixed_linear(op: OpSignature, is_vjp: bool) -> Cases:
    others = [
        case_of((3,), (2, 3), (2,)),
        case_of((3, 3), (3, 3), (3,)),
        case_of((3, 3), (3, 3)),
        case_of((0, 2), (3, 2), (3,)),
        case_of((2, 0), (3, 0), (3,)),
        case_of((2, 3, 2), (4, 2), (4,)),
        case_of((2, 1, 2, 3), (2, 3)),
        case_of((3, 17), (18, 17), (18,)),
        case_of((131, 1), (1, 1), (1,)),
        case_of((1, 131), (1, 131)),
        case_of((1, 1), (131, 1), (131,)),
    ]
    forward = [case_of((1, LONG), (2, LONG), (2,))]
    backward = [case_of((LONG, 1), (1, 1), (1,)), case_of((1, 1), (LONG, 1))]
    return Cases([case_of((3, 5), (4, 5), (4,))], others, backward if is_vjp else forward)


def draw_linear(draw: Draw, op: OpSignature) -> Structure:
    batch, inner, columns = draw.sizes(0, 2), draw.pick(1, 2, 3, 4, 5, 16, 17), draw.size(4)
    return [(*batch, inner), (columns, inner), draw.maybe((columns,))], {}


def fixed_attention(op: OpSignature, is_vjp: bool) -> Cases:
    def of(batch: Shape, queries: int, keys: int, features: int, width: int, **more: Any) -> OpCase:
        shapes = ((queries, features), (keys, features), (keys, width))
        return case_of(*((*batch, *each) for each in shapes), **more)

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
        # Nothing cancels here, so that each output has a sharp bound in 16 bits, on any seed.
        replace(of((4, 1), 3, 2, 1, 1), values="positive"),
        *(replace(of((4, 1), queries, 2, 1, 1), values="opposed") for queries in (1, 3)),
        of((1, 1), 35, 35, 1, 1, is_causal=True),
    ]
    others += _attention_arguments()
    long, longest = ([of((1, 1), 1, keys, 1, 1)] for keys in (259, LONG))
    return Cases([of((1, 1), 3, 3, 2, 2)], others, long, longest)


def _attention_arguments() -> list[OpCase]:
    """Each has few features and keys, so that ignoring its argument shows in 16 bits too."""

    def of(heads: Shape, queries: int, keys: int, mask: Shape | None = None, **more: Any) -> OpCase:
        shapes = (1, heads[0], queries, 2), *[(1, heads[-1], keys, 2)] * 2
        kept = (1, heads[0], queries, keys) if "dropout_p" in more else None
        return case_of(*shapes, mask, kept, **{"is_causal": False, **more})

    def boolean(case: OpCase) -> OpCase:
        return replace(case, booleans=(3,))

    whole, shared, padding = (of((2,), 3, 3, x) for x in ((1, 2, 3, 3), (1, 1, 3, 3), (1, 1, 1, 3)))
    right: dict[str, Any] = {"alignment": "bottom_right", "is_causal": True}
    long = of((1,), 1, 259, (1, 1, 1, 259))
    return [
        whole,
        replace(shared, values="masked_lowest"),
        padding,
        boolean(whole),
        boolean(shared),
        boolean(of((2,), 2, 4, (2, 4))),
        boolean(of((1,), 4, 4, (1, 1, 4, 4), is_causal=True)),
        replace(long, values="masked"),
        replace(boolean(shared), has_empty_row=True),
        replace(shared, has_empty_row=True),
        of((4, 2), 2, 2, enable_gqa=True),
        of((4, 2), 2, 3, (1, 4, 2, 3), enable_gqa=True),
        of((3, 1), 2, 2, enable_gqa=True, is_causal=True),
        of((1,), 2, 4, **right),
        of((1,), 3, 2, **right),
        of((1,), 4, 4, window=2, is_causal=True),
        of((1,), 4, 4, window=2),
        of((1,), 2, 5, window=3, **right),
        replace(of((1,), 3, 3, softcap=0.5, scale=2.0), values="normal"),
        replace(of((1,), 3, 3, (1, 1, 3, 3), softcap=1.5), values="normal"),
        of((2,), 3, 3, dropout_p=0.5),
        # Enough weights to count those that are dropped.
        replace(of((1,), 32, 32, dropout_p=0.25), is_large=True),
    ]


def draw_attention(draw: Draw, op: OpSignature) -> Structure:
    batch = draw.pick((1, 1), (), (2,), (1, 2), (2, 1))
    queries, keys, features = draw.size(), draw.size(4), draw.size()
    width = draw.pick(features, features, draw.size())
    shapes = ((queries, features), (keys, features), (keys, width))
    query, key, value = ((*batch, *each) for each in shapes)
    extras = {"dropout_p": 0.25, "alignment": "bottom_right", "window": 2, "softcap": 1.5}
    extras |= {"enable_gqa": True} if batch else {}
    given = {name: x for name, x in extras.items() if draw.pick(False, False, False, True)}
    if "enable_gqa" in given:
        query = (*batch[:-1], 2 * batch[-1], *query[-2:])
    scores = (*query[:-1], keys)
    mask = draw.pick(None, None, scores, (*draw.operand(scores[:-2]), queries, keys))
    return [query, key, value, mask, scores if "dropout_p" in given else None], given


def fixed_convolution(op: OpSignature, is_vjp: bool) -> Cases:
    others = [
        case_of((1, 1, 1, 1), (1, 1, 1, 1)),
        case_of((0, 1, 3, 3), (2, 1, 2, 2), (2,)),
        case_of((1, 2, 3, 3), (2, 2, 3, 3), (2,)),
        case_of((2, 1, 3, 3), (2, 1, 3, 3), padding=1),
        case_of((1, 1, 5, 6), (2, 1, 2, 3), (2,), stride=(2, 3), padding=(0, 1)),
        case_of((1, 1, 6, 5), (1, 1, 3, 2), stride=2),
        case_of((1, 1, 5, 5), (1, 1, 2, 3), dilation=(3, 2), padding=(1, 2)),
        case_of((1, 4, 2, 3), (4, 2, 1, 2), (4,), groups=2),
        case_of((2, 3, 2, 2), (3, 1, 2, 2), groups=3),
        case_of((1, 1, 3, 4), (1, 1, 2, 3), (1,), padding="same"),
        case_of((1, 1, 2, 2), (1, 1, 1, 1), (1,), padding=2),
        case_of((1, 17, 1, 2), (9, 17, 1, 1)),
        case_of((1, 1, 2, 19), (2, 1, 2, 2)),
    ]
    forward = [case_of((1, 515, 1, 1), (1, 515, 1, 1), (1,))]
    backward = [
        case_of((515, 1, 1, 1), (1, 1, 1, 1), (1,)),
        case_of((1, 1, 1, 515), (1, 1, 1, 1), (1,)),
    ]
    usual = case_of((2, 2, 3, 3), (2, 2, 2, 2), (2,))
    return Cases([usual], others, backward if is_vjp else forward)


def draw_convolution(draw: Draw, op: OpSignature) -> Structure:
    groups, channels, filters = draw.pick((1, 1, 1), (1, 2, 1), (1, 1, 2), (2, 1, 2))
    weight = (filters, channels, draw.size(2), draw.size())
    attributes = {"stride": draw.pair(1, 2, 3), "padding": draw.pair(0, 0, 1), "groups": groups}
    shapes = [_image(draw, groups * channels), weight, draw.maybe((filters,))]
    return shapes, attributes | {"dilation": draw.pair(1, 1, 2)}


def fixed_pooling(op: OpSignature, is_vjp: bool) -> Cases:
    others = [
        case_of((1, 1, 1, 1), kernel_size=1),
        case_of((0, 1, 2, 2), kernel_size=2),
        case_of((2, 2, 5, 3), kernel_size=2),
        case_of((1, 1, 4, 4), kernel_size=3, stride=1, padding=1),
        case_of((1, 1, 4, 4), kernel_size=3, stride=1, padding=1, count_include_pad=False),
        case_of((1, 1, 5, 6), kernel_size=(2, 3), stride=(3, 2), padding=(0, 1)),
        case_of((1, 1, 5, 6), kernel_size=2, stride=1, dilation=(2, 3)),
        case_of((1, 1, 5, 4), kernel_size=2, ceil_mode=True),
        case_of((1, 1, 4, 5), kernel_size=(3, 2), stride=2, padding=1, ceil_mode=True),
        case_of(
            (1, 1, 4, 4),
            kernel_size=3,
            stride=2,
            padding=1,
            ceil_mode=True,
            count_include_pad=False,
        ),
        case_of((1, 17, 2, 2), kernel_size=2),
        case_of((1, 1, 2, 35), kernel_size=2),
    ]
    usual = [
        case_of((1, 2, 4, 4), kernel_size=2),
        case_of((1, 1, 3, 4), kernel_size=2, stride=1, padding=1),
    ]
    return Cases(usual, others, [case_of((1, 1, 1, 515), kernel_size=(1, 515))])


def draw_pooling(draw: Draw, op: OpSignature) -> Structure:
    attributes = {
        "kernel_size": draw.pair(2, 3),
        "stride": draw.pick(None, draw.pair(1, 2, 3)),
        "padding": draw.pair(0, 1),
        "dilation": draw.pair(1, 1, 2),
        "ceil_mode": draw.pick(False, True),
        "count_include_pad": draw.pick(True, False),
    }
    return [_image(draw, draw.size(2))], attributes


def _image(draw: Draw, channels: int) -> Shape:
    return (draw.size(2), channels, draw.pick(3, 4, 2, 1), draw.pick(3, 4, 5, 2))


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


def fixed_group_norm(op: OpSignature, is_vjp: bool) -> Cases:
    def of(
        shape: Shape, groups: int, weight: bool = True, bias: bool = True, **more: Any
    ) -> OpCase:
        affine = (shape[1:2] if each else None for each in (weight, bias))
        return case_of(shape, *affine, num_groups=groups, **more)

    tiny = 2.0**-20
    others = [
        of((2, 1), 1),
        of((0, 2, 2), 2),
        of((2, 6), 2, False, False),
        of((1, 6, 2), 3, True, False),
        of((2, 3, 3), 3, False),
        of((2, 2, 2, 2), 1),
        of((1, 2, 17), 2),
        of((1, 34), 2),
        replace(of((2, 4, 1), 2, False, False, eps=tiny), values="offset"),
        replace(of((1, 4, 2), 2, False, False, eps=tiny), values="faint"),
        *[replace(of((2, 2, 3), 2), values="opposed")] * is_vjp,
        replace(of((1, 1, LONG), 1, False, False), values="rise_and_fall"),
    ]
    long = [of((1, 1, 259), 1), *[of((259, 1, 1), 1)] * is_vjp]
    return Cases([of((2, 4, 2), 2)], others, long, [of((1, 1, LONG), 1)])


def draw_group_norm(draw: Draw, op: OpSignature) -> Structure:
    groups = draw.size()
    shape = (draw.size(2), groups * draw.size(2), *draw.sizes(0, 2))
    return [shape, draw.maybe(shape[1:2]), draw.maybe(shape[1:2])], {"num_groups": groups}


def fixed_loss(op: OpSignature, is_vjp: bool) -> Cases:
    others = [
        case_of(shape, shape) for shape in ((), (0, 3), (1,), (2, 1, 3), (17,), (33,), (0, 3))
    ]
    for each in (False, True) if "log_target" in op.attributes else ():
        near = case_of((31,), (31,), reduction="none", log_target=each)
        others.append(replace(near, values="converged"))
    if "log_target" in op.attributes and not is_vjp:  # a sum past float16, whose mean is not
        batch = case_of((259, 1), (259, 1), reduction="batchmean", log_target=False)
        others.append(replace(batch, values="low"))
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
