"""`quantized`, `sin` and `cos` in each engine, against NumPy's casts and mpmath."""

import math

import mpmath
import numpy as np
import pytest
from small_formats import every_value

import truestep
from truestep import spec
from truestep.bounds.compiled import walks as walks  # for what it overrides
from truestep.bounds.compiled.leaves import ends_at, raw
from truestep.bounds.compiled.programs import working_at
from truestep.bounds.expected import expect, expect_exactly
from truestep.core.errors import UsageError
from truestep.core.formats import FLOAT32, FLOAT64, Format, get_format
from truestep.core.profiles import resolve_profile
from truestep.spec.arithmetic.expression import variable
from truestep.spec.arithmetic.forms import between
from truestep.spec.equations import cos, define_op, quantized, sin

E4M3, E2M1 = get_format("float8_e4m3fn"), get_format("float4_e2m1fn")
POWERS = Format("powers", 4, 0, 8, "finite")
DIRECTIONS = ("nearest", "down", "up", "zero")


def bounds_by_engine(node, inputs, format):
    """The low and the high ends, as doubles."""
    assumed = resolve_profile("flush_to_zero=false", format)
    wide = {name: x.astype(float) for name, x in inputs.items()}
    exact = expect_exactly({"y": node}, wide, assumed)["y"].allowed
    assert exact.is_bounded.all()
    found = {"exact": (exact.low, exact.high)}
    if fast := expect({"y": node}, wide, assumed)["y"].fast():
        found["interpreted"] = fast.allowed[:2]
    assert fast or format == FLOAT64
    with working_at(format.precision):
        allowed = expect({"y": node}, {k: raw(x) for k, x in inputs.items()}, assumed)["y"].allowed
        found["compiled"] = [
            [ends_at(end, (at,))[side] for at in range(node.shape[0])]
            for side, end in enumerate((allowed.low, allowed.high))
        ]
    return {name: np.array(ends, object).astype(float) for name, ends in found.items()}


def codes(x, grid, direction):
    """By a search among all of the grid's numbers."""
    if grid is None:
        return (np.rint, np.floor, np.ceil, np.trunc)[DIRECTIONS.index(direction)](x)
    numbers = numbers_of(grid)
    x = np.clip(x, numbers[0], numbers[-1])
    up = numbers[np.searchsorted(numbers, x)]
    down = numbers[np.searchsorted(numbers, x, "right") - 1]
    is_even = up / np.where(up > down, up - down, 1) % 2 == 0
    is_nearer = np.where(2 * x == up + down, is_even, 2 * x > up + down)
    return np.where({"nearest": is_nearer, "down": 0, "up": 1, "zero": x < 0}[direction], up, down)


def numbers_of(grid):
    if grid is POWERS:
        return np.array([*-(2.0 ** np.arange(7, -8, -1)), 0, *2.0 ** np.arange(-7, 8)])
    return np.arange(-4.0, 5) if grid is None else np.unique(every_value(grid))


@pytest.mark.parametrize("direction", DIRECTIONS)
@pytest.mark.parametrize(
    ("grid", "format"), [(E4M3, FLOAT32), (E2M1, FLOAT64), (POWERS, FLOAT32), (None, FLOAT32)]
)
def test_an_exact_argument_has_one_code(grid, format, direction):
    numbers = numbers_of(grid)
    marks = np.r_[numbers, (numbers[1:] + numbers[:-1]) / 2, 1e6 + 0.5, -3e9].astype(format.dtype)
    x = np.concatenate([marks, np.nextafter(marks, np.inf), np.nextafter(marks, -np.inf)])
    node = quantized(variable("x", x.shape), grid, direction)
    want = codes(x.astype(float), grid, direction).astype(float)
    if grid is E4M3 and direction == "nearest":
        assert np.array_equal(want, np.clip(x, -448, 448).astype(grid.dtype))
    for arithmetic in (spec.Exact(), spec.Rounded(format), spec.Nearest(format)):
        assert np.array_equal(arithmetic.evaluate([node], {"x": x})[0].astype(float), want)
    for name, ends in bounds_by_engine(node, {"x": x}, format).items():
        assert np.array_equal(ends, [want, want]), name


def test_a_rounded_argument_has_two_codes_only_at_a_boundary():
    x, y = np.float32([7.5, 7.4, 7.6, 1e30]), np.float32([3, 3, 3, 1])
    node = quantized(variable("x", (4,)) / variable("y", (4,)), E2M1)
    for name, ends in bounds_by_engine(node, {"x": x, "y": y}, FLOAT32).items():
        assert np.allclose(ends, [[2, 2, 3, 6], [3, 2, 3, 6]], rtol=1e-6), name


@define_op(x="n k", scale="n")
def fake_quantized(x, scale):
    return quantized(x / scale[:, None], E4M3) * scale[:, None]


@define_op(x="n k", scale="n", weight="k m")
def quantized_product(x, scale, weight):
    return quantized(x / scale[:, None], E4M3) @ weight


@pytest.mark.parametrize("rows", [4, 300])
def test_the_noise_admits_either_code_at_a_boundary_and_no_other(rows, rng):
    """Some of the quotients are within a rounding of a tie."""
    scale = rng.uniform(1, 2, rows).astype(np.float32)
    x = rng.standard_normal((rows, 96)).astype(np.float32)
    x[:, ::24] = (1 + rng.integers(0, 8, (rows, 4)) / 8 + 1 / 16) * scale[:, None]
    weight = rng.standard_normal((96, 64)).astype(np.float32)
    quotients = x / scale[:, None], x * (1 / scale[:, None])
    right = [each.astype(E4M3.dtype).astype(np.float32) for each in quotients]
    wrong = right[0].copy()
    wrong[-1, 1] = 1.125 * codes(quotients[0][-1, 1], E4M3, "up")
    truncated = codes(quotients[0], E4M3, "zero").astype(np.float32)
    assert (right[0] != right[1]).any()
    for got, verdict in (*((x, "pass") for x in right), (wrong, "fail"), (truncated, "fail")):
        result = truestep.check_op(fake_quantized, (x, scale), got * scale[:, None])
        assert result.verdict == verdict
        if got is not wrong:
            product = truestep.check_op(quantized_product, (x, scale, weight), got @ weight)
            assert (product.verdict == "fail") == (verdict == "fail")


def test_a_cast_passes_the_cotangent_on_and_an_integer_has_no_slope():
    @define_op
    def both(x):
        return 3 * quantized(x, E4M3) + quantized(x, None, "down")

    (gradient,) = spec.vjp(both, [np.array([0.3, 500.0])], np.array([1.0, 2.0]))
    assert gradient.tolist() == [3, 6]


def test_an_unknown_direction_is_named():
    with pytest.raises(UsageError, match="direction 'floor'"):
        quantized(variable("x", ()), None, "floor")


@pytest.mark.parametrize("format", [FLOAT32, FLOAT64], ids=str)
@pytest.mark.parametrize("function", [sin, cos])
def test_a_wave_is_sharp_at_any_angle(function, format, rng):
    turns = np.r_[0:5, 63661, 10**9] * (math.pi / 2)
    x = np.r_[turns, -turns, rng.uniform(0, 1e5, 20), 1e-20, 1e22, 3e38].astype(format.dtype)
    with mpmath.workprec(300):
        true = np.array([float(getattr(mpmath, function.__name__)(float(each))) for each in x])
    node = function(variable("x", x.shape))
    for name, (low, high) in bounds_by_engine(node, {"x": x}, format).items():
        assert np.all((low <= true) & (true <= high)), name
        assert np.all(high - low <= 40 * float(format.roundoff) * abs(true) + 1e-40), name


@pytest.mark.parametrize("function", [sin, cos])
def test_each_engine_finds_the_turns_inside_an_interval(function, rng):
    x = np.r_[0, 0, 0, rng.uniform(-10, 10, 60), rng.uniform(0, 1e5, 30)].astype(np.float32)
    y = x + np.r_[1, 4, 7, rng.uniform(0, 7, 90)].astype(np.float32)
    node = function(between(variable("x", x.shape), variable("y", x.shape)))
    values = getattr(np, function.__name__)(np.linspace(x, y, 4001, dtype=float))
    found = bounds_by_engine(node, {"x": x, "y": y}, FLOAT32)
    for name, (low, high) in found.items():
        gaps = np.r_[values.min(0) - low, high - values.max(0)]
        assert np.all((gaps >= 0) & (gaps < 1e-5)), name


@define_op(position="n", frequency="k")
def table(position, frequency):
    return sin(position[:, None] * frequency) + 2 * cos(position[:, None] * frequency)


def test_a_rotary_table_passes_and_fails_with_its_positions_off_by_one():
    position = np.arange(99_000, 100_000, dtype=np.float32)
    frequency = (1e4 ** -np.linspace(0, 1, 64)).astype(np.float32)
    for shift, verdict in ((0, "pass"), (1, "fail")):
        angles = (position[:, None] + shift) * frequency
        got = np.sin(angles) + 2 * np.cos(angles)
        assert truestep.check_op(table, (position, frequency), got).verdict == verdict
