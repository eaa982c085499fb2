"""impl's narrow formats and binary128 against the spec: rounding bit for bit, and then the ops."""

import math
import random
from fractions import Fraction

import numpy as np
import pytest
from small_formats import width

import truestep
from truestep import ops, rationals, spec
from truestep.core.formats import BINARY128, get_format
from truestep.core.op_table import OPS
from truestep.impl.backend import backend_for

# test_formats_agree.py has the formats of up to 8 bits that have a dtype.
SMALL = ["e2m1", "e3m2", "e2m5", "e5m1", "e4m4"]
WIDER = ["float16", "bfloat16", "tf32", "float32", "e2m24", "e6m13", "e10m1", "e10m24"]
SPECIALS = [0.0, -0.0, math.inf, -math.inf, math.nan]
SAMPLES = 150


def exactly(number):
    """A value that compares as the bits do: with the sign of a zero, and with NaN equal to NaN."""
    if number != number or not number or abs(number) == math.inf:
        return repr(float(number))
    return Fraction(*map(int, number.as_integer_ratio()))


def by_spec(values, format):
    rounded = spec.forward("reshape", (values,), shape=-1, arithmetic=spec.Rounded(format))
    return list(map(exactly, rounded))


def by_impl(values, format):
    held = backend_for(format).tensor(values)
    return list(map(exactly, held if format == BINARY128 else held.astype("float64")))


def steps(format, exponent, counts):
    """Each number that is a count of last places in a binade, and the midpoint above it."""
    place = Fraction(2) ** (exponent - format.fraction_bits)
    return [(count + half) * place for count in counts for half in (0, Fraction(1, 2))]


def every_step(format):
    """From zero to a whole binade past the largest number."""
    exponents = range(format.min_exponent, format.max_exponent + 2)
    return sorted({x for e in exponents for x in steps(format, e, range(2**format.precision))})


def sampled_steps(format):
    """The ends of the subnormals and of the range, and a seeded sample in between."""
    draw, top = random.Random(0), 2**format.precision
    ends = [0, 1, 2, top // 2 - 1, top // 2, top - 2, top - 1]
    exponents = [format.min_exponent, 0, format.max_exponent, format.max_exponent + 1]
    found = [x for exponent in exponents for x in steps(format, exponent, ends)]
    for _ in range(SAMPLES):
        exponent = draw.randint(format.min_exponent, format.max_exponent)
        found += steps(format, exponent, [draw.randrange(top // 2, top)])
        found += steps(format, format.min_exponent, [draw.randrange(top // 2)])
    return found


def points(name):
    format = get_format(name)
    positive = every_step(format) if width(format) <= 9 else sampled_steps(format)
    return format, [sign * x for x in positive for sign in (1, -1)]


@pytest.mark.parametrize("name", [*SMALL, *WIDER])
def test_doubles_round_as_in_the_spec(name):
    format, exact = points(name)
    on = np.array([*map(float, exact), *SPECIALS, 1e308, -1e308])
    doubles = np.concatenate([on, np.nextafter(on, math.inf), np.nextafter(on, -math.inf)])
    assert by_impl(doubles, format) == by_spec(doubles, format)


@pytest.mark.parametrize("name", [*SMALL, *WIDER, "float64", "binary128"])
def test_rationals_round_once(name):
    """Just beside a midpoint, a detour through a double would land on it."""
    format, exact = points(name)
    nudges = [1 + Fraction(each, 3 * 2**200) for each in (-1, 0, 1)]
    values = [*(x * nudge for x in exact for nudge in nudges), *SPECIALS, "1/10", 10**5000]
    assert by_impl(values, format) == by_spec(values, format)


def test_binary128_holds_every_double_and_gives_back_exact_values():
    bits = np.random.default_rng(0).integers(2**64, size=500, dtype="uint64")
    doubles = np.concatenate([bits.view("float64"), (bits >> 12).view("float64"), SPECIALS])
    assert by_impl(doubles, BINARY128) == list(map(exactly, doubles))
    backend, (_, values) = backend_for(BINARY128), points("binary128")
    assert list(map(exactly, backend.rationals(backend.tensor(values)))) == [
        "0.0" if each == "-0.0" else each for each in by_spec(values, BINARY128)
    ]


@pytest.mark.parametrize("name", ["fp4", "fp6", "fp8", "float8_e5m2", "e10m24", "binary128"])
@pytest.mark.parametrize("op", ["add", "subtract", "multiply", "divide", "sqrt"])
def test_basic_ops_are_correctly_rounded(op, name):
    format, draw = get_format(name), random.Random(1)
    numbers = [x for x in by_spec(points(name)[1], format) if isinstance(x, Fraction)]
    near_one = [Fraction(draw.getrandbits(120), 2**119) + 1 for _ in range(SAMPLES)]
    inputs = [
        draw.choices(numbers, k=SAMPLES) + draw.sample(near_one, SAMPLES) for _ in OPS[op].inputs
    ]
    graph = truestep.trace(
        lambda *values: getattr(ops, op)(*values), *[(2 * SAMPLES,)] * len(inputs)
    )
    got = graph.forward(graph.init(format), *inputs).output
    expected = spec.forward(op, inputs, arithmetic=spec.Rounded(format))
    assert list(map(exactly, got)) == list(map(exactly, expected))


ROWS, IMAGES = (2, 3), (1, 2, 3, 3)
# Shapes and attributes. Any other op takes `ROWS` for each input.
CALLS = {
    "softplus": ([ROWS], {"beta": "1/3"}),
    "dropout": ([ROWS, ROWS], {"p": "1/10"}),
    "reshape": ([ROWS], {"shape": -1}),
    "transpose": ([ROWS], {"dim0": 0, "dim1": 1}),
    "slice": ([ROWS], {"dim": 1, "start": 1}),
    "concatenate": ([ROWS, ROWS], {}),
    "gather": ([ROWS, (2, 4)], {"dim": 1}),
    "matmul": ([ROWS, (3, 2)], {}),
    "linear": ([ROWS, ROWS, (2,)], {}),
    "conv2d": ([IMAGES, (2, 2, 2, 2), (2,)], {}),
    "max_pool2d": ([IMAGES], {"kernel_size": 2, "stride": 1}),
    "avg_pool2d": ([IMAGES], {"kernel_size": 3, "padding": 1, "stride": 2}),
    "layer_norm": ([ROWS, (3,), (3,)], {"eps": "1/10"}),
    "rms_norm": ([ROWS, (3,)], {"eps": "1/10"}),
    "batch_norm": ([IMAGES, *[(2,)] * 4], {"training": True, "eps": "1/10"}),
    "group_norm": ([IMAGES, (2,), (2,)], {"num_groups": 1, "eps": "1/10"}),
    "rope": ([ROWS, (2, 1), (2, 1)], {}),
    "linear_cross_entropy": ([ROWS, ROWS, (2,), (2,)], {"z_loss": "1/10", "softcap": 3}),
    "scaled_dot_product_attention": ([ROWS] * 3, {"is_causal": True}),
    "cross_entropy": ([ROWS, (2,)], {"label_smoothing": "1/10"}),
}
VARIANTS = [(name, {}) for name in OPS] + [("gelu", {"approximate": "tanh"})]


def drawn(generator, shape, role, is_signed):
    """Reals of about 1 that the narrow formats hold, so that only the op rounds."""
    if role in ("index", "mask"):
        return generator.integers(2, size=shape).astype(int if role == "index" else bool)
    signs = generator.choice([-1, 1], shape) if is_signed else 1
    return signs * generator.integers(3, 16, shape) / 8


def results(graph, format, inputs, cotangent):
    run = graph.vjp(graph.init(format), *inputs, cotangent=cotangent)
    return [np.ravel(rationals(x)) for x in (run.output, *run.input_grads) if x is not None]


@pytest.mark.parametrize(("name", "extra"), VARIANTS)
def test_ops_are_as_accurate_as_the_format(name, extra):
    op, generator = OPS[name], np.random.default_rng(0)
    shapes, attributes = CALLS.get(name, ([ROWS] * len(op.inputs), extra))
    declared = zip(shapes, op.roles(shapes), op.declared(len(shapes)), strict=False)
    inputs = [drawn(generator, shape, role, x.domain == "any") for shape, role, x in declared]
    graph = truestep.trace(lambda *xs: getattr(ops, name)(**op.keywords(xs, attributes)), *inputs)
    cotangent = drawn(generator, graph.output_types[0].shape, "real", True)
    truths = results(graph, "e15m200", inputs, cotangent)  # on the spec
    for format in map(get_format, ["binary128", "e8m10", "float8_e4m3fn"]):
        for got, true in zip(results(graph, format, inputs, cotangent), truths, strict=True):
            if format == BINARY128:  # every operation rounds, and terms may cancel
                allowed = 16 * format.roundoff * max(*abs(true), 1)
            else:  # only the result is rounded
                allowed = format.roundoff * abs(true) + format.smallest_subnormal / 2
            assert (abs(got - true) <= allowed).all(), format
