"""The cases of convolution and pooling."""

from truestep.core.shapes import Shape
from truestep.core.signatures import OpSignature
from truestep.suite.inputs.families.parts import Cases, Draw, Structure, case_of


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
