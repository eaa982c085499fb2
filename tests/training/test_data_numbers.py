"""Decimal text reaches every format with one rounding, by the spec's."""

import math
import random
from decimal import Context, Decimal
from fractions import Fraction

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from truestep import UsageError, get_format
from truestep.backends import get_backend
from truestep.spec.arithmetic.rounded import Rounded
from truestep.spec.backend import fractions
from truestep.training.data import load_data, load_features
from truestep.training.data.cells import AMBIGUOUS, BAD, COMMA, EXACT, POINT, parse

FORMATS = [
    *("float4_e2m1fn", "float8_e4m3fn", "float8_e5m2fnuz", "float16", "bfloat16", "tf32"),
    *("float32", "e8m30", "e8m51", "e8m52", "e11m10", "float64", "e15m63", "binary128", "e19m236"),
]
WHOLE = Context(prec=1900)


def decimal(value):
    return str(WHOLE.divide(value.numerator, value.denominator))


def near_midpoints(format, draw):
    """At midpoints and a hair to each side, from the subnormals to the edge of overflow."""
    low, high = max(format.min_exponent, -300), min(format.max_exponent, 300)
    points = [format.smallest_subnormal / 2] * (low == format.min_exponent)
    for binade in [low, high, *(draw.randint(max(low, -9), min(high, 30)) for _ in range(12))]:
        unit = Fraction(2) ** (binade - format.fraction_bits)
        steps = draw.randrange(2**format.precision)
        points += [(steps + Fraction(1, 2)) * unit]
        points += [format.largest + unit / 2] * (binade == format.max_exponent)
    hairs = [0, *(Fraction(side, 10**digits) for side in (1, -1) for digits in (18, 25, 90))]
    return [decimal(x * (1 + hair) * draw.choice([1, -1])) for x in points for hair in hairs]


def column_file(tmp_path, texts):
    path = tmp_path / "numbers.csv"
    path.write_text("x;y\n" + "".join(f"{each};{each}\n" for each in texts))
    return path


def by_the_spec(texts, format):
    return list(map(str, fractions([Rounded(format).number(each) for each in texts])))


def exactly(tensor, format):
    return list(map(str, get_backend(format).rationals(tensor).flat))


@pytest.mark.parametrize("mark", ".,")
@pytest.mark.parametrize("name", FORMATS)
def test_each_cell_is_rounded_once(tmp_path, name, mark):
    texts = [*near_midpoints(get_format(name), random.Random(0)), "0.1", "257", "1e-400", "1e300"]
    path = column_file(tmp_path, [each.replace(".", mark) for each in texts])
    data = load_data(path, "y", task="regression")
    expected = by_the_spec(texts, name)
    assert exactly(data.features(name), name) == expected
    assert exactly(data.targets(name), name) == expected
    assert data.features(name).dtype == get_backend(name).tensor([1]).dtype
    if name != "float64":  # the cases are ones that a double gets wrong
        assert by_the_spec(map(float, texts), name) != expected


def test_no_format_gives_the_ratios(tmp_path):
    table = load_features(column_file(tmp_path, ["0.1", "3", "-2.5e-30"]), ["x"])
    assert exactly(table.features("exact"), None) == ["1/10", "3", str(Fraction("-2.5e-30"))]


def parsed(texts, mark="."):
    return parse(pa.array(texts, pa.string()), mark)


def test_the_reader_agrees_with_float():
    draw = random.Random(1)
    doubles = [draw.gauss(0, 1) * 10.0 ** draw.randint(-280, 280) for _ in range(4000)]
    doubles += [draw.randrange(2**53) / 2 ** draw.randrange(60) for _ in range(2000)]
    doubles += [draw.randrange(4096) * 2.0 ** draw.randint(-12, 70) for _ in range(2000)]
    texts = [f"{x:.{digits}e}" for x in doubles for digits in (2, 14, 16, 18, 35)]
    texts += [
        f"{WHOLE.add(Decimal(x), WHOLE.divide(Decimal(math.ulp(x)), 2)):.{digits}e}"
        for x in doubles[::2]
        for digits in (20, 27, 28, 29, 30, 60)
    ]
    texts += [f"{x:.{digits}f}" for x in doubles[-4000:] for digits in (0, 2)]
    values, flags = parsed(texts)
    assert not (flags & BAD).any()
    assert np.count_nonzero(flags & EXACT) > 1000
    for text, value, flag in zip(texts, values.tolist(), flags.tolist(), strict=True):
        assert value == float(text), text
        assert not flag & EXACT or Decimal(value) == Decimal(text), text


@settings(max_examples=300, derandomize=True, database=None, deadline=None)
@given(st.lists(st.text("0015.,-+e ", max_size=9), min_size=20, max_size=20))
def test_the_flags_say_how_the_two_marks_read_a_cell(texts):
    (points, flags), (commas, _) = parsed(texts), parsed(texts, ",")
    for at in range(2):  # a plain cell is read in a quicker way alone than among others
        assert [each[0] for each in parsed([texts[at]])] == [points[at], flags[at]]
    for at, text in enumerate(texts):
        if not flags[at] & BAD:
            other, mark = ".," if flags[at] & COMMA else ",."
            plain = text.replace(other, "").replace(" ", "").replace(mark, ".")
            assert points[at] == float(plain)
            assert bool(flags[at] & AMBIGUOUS) == (points[at] != commas[at])
            assert bool(flags[at] & (POINT | COMMA | AMBIGUOUS)) == bool(set(text) & set(".,"))


@pytest.mark.parametrize(
    ("text", "value"),
    [
        *[(each, "1234567.1") for each in ("1,234,567.1", "1.234.567,1", "1 234 567,1")],
        *[(f"1{gap}234{gap}567.1", "1234567.1") for gap in "'’\xa0\u202f\u2009"],
        *[(each, "-1200.1") for each in ("−1200.1", "(1,200.1)", "1200.1-", "($1,200.10)")],
        *[(each, "-5.1") for each in ("-$5.1", "$-5.1", "-5,1 €", "－５．１", '" -5.1 "')],
        *[(each, "0.1") for each in (".1", "+0.1", "1E-01", "00.10", "1.e-1", "\xa00,1\xa0")],
        ("0.123", "0.123"),
        ("1234,567", "1234.567"),
        ("0e9999", "0"),
        ("1,234e2", "123.4"),
    ],
)
def test_a_spelling_gives_its_number(tmp_path, text, value):
    table = load_features(column_file(tmp_path, ["7", text]), ["x"])
    assert table.features("exact")[1, 0] == Fraction(value)
    assert table.features("float64")[1, 0] == float(value)


@pytest.mark.parametrize(
    "text",
    [
        *(".", "-", "e5", "1e", "1e+", "1.2.3", "1,23,4", "12 34", "1 234,567.8", "0x10", "1_000"),
        *("1/2", "12%", "2020-01-02", "01.02.2020", "--1", "(-1)", "-1-", "1$2", "5²", "½", "1 kg"),
        *("true", "$", "()", "1e5.5", "0,123,456"),
    ],
)
def test_other_text_is_refused(tmp_path, text):
    with pytest.raises(UsageError, match=r"line 3, column 'x': .* is not a (finite )?number"):
        load_features(column_file(tmp_path, ["7", text]), ["x"])


def test_negative_zero_keeps_its_sign(tmp_path):
    table = load_features(column_file(tmp_path, ["-0.0", "-1e-400", "0"]), ["x"])
    assert np.signbit(table.features("float32")).ravel().tolist() == [True, True, False]


def test_rows_past_the_first_block_find_their_own_text(tmp_path):
    texts = ["1"] * 70_000 + ["1.00000005960464477539062500001", "1e-300"]
    data = load_data(column_file(tmp_path, texts), "y", task="regression")
    assert data.features("float32")[-2, 0] == 1 + 2**-23
    assert data.targets("float64")[-1, 0] == 1e-300
    assert data.features("exact", [-2, 0]).ravel().tolist() == [Fraction(texts[-2]), 1]


def test_wide_arrays_are_rounded_once(tmp_path):
    whole = np.array([2**60 + 2**36 + 1, 3])
    long = np.array([1, 3], np.longdouble) / 3
    np.savez(tmp_path / "wide.npz", a=[0.1, 0.2], x=np.c_[whole, whole], z=long, y=whole)
    data = load_data(tmp_path / "wide.npz", "y", task="regression")
    assert data.features("float32")[0, 2] == data.targets("float32")[0, 0] == 2.0**60 + 2.0**37
    expected = [Fraction(0.1), whole[0], whole[0], Fraction(*long[0].as_integer_ratio())]
    assert data.features("exact")[0].tolist() == expected
