"""A table of text gives the clean file's result, or a message with the line and the cause."""

import bz2
import gzip
import lzma
import pickle
import random

import numpy as np
import pyarrow as pa
import pyarrow.parquet
import pytest

from truestep import UsageError
from truestep.training.data import grids, load_data, load_digits, load_features

CLEAN = "width,top speed,kind\n1.5,1200,café\n-0.25,3,tea\n2.125,45000,café\n"
HEADER, *ROWS = CLEAN.splitlines()
BODY = CLEAN.removeprefix(f"{HEADER}\n")
EUROPEAN = CLEAN.replace(",", ";").replace(".", ",")


def each_line(form):
    return "".join(form.format(line) + "\n" for line in CLEAN.splitlines())


def indexed(name, index):
    return f"{name},{HEADER}\n" + "".join(f"{a},{b}\n" for a, b in zip(index, ROWS, strict=True))


SAME = {
    "clean": CLEAN,
    **{f"separator {each!r}": CLEAN.replace(",", each) for each in (";", "\t", "|", " , ", ":")},
    "aligned": CLEAN.replace("top speed", '"top speed"').replace(",", "   "),
    "savetxt": "# " + CLEAN.replace("top speed", '"top speed"').replace(",", " "),
    "commented header": f"# made today\n# {CLEAN}",
    "declared": "sep=^\r\n" + CLEAN.replace(",", "^"),
    "decimal commas": EUROPEAN,
    "quoted decimal commas": each_line('"{}"').replace(",", '","').replace(".", ","),
    "points between thousands": EUROPEAN.replace("1200", "1.200").replace("45000", "45.000"),
    "commas between thousands": CLEAN.replace("1200", '"1,200"').replace("45000", '"45,000"'),
    "a mark for each column": CLEAN.replace(",", ";").replace("1200", "1.200,0"),
    **{each: CLEAN.encode(each) for each in ("utf-8-sig", "utf-16", "utf-32", "cp1252")},
    **{each: CLEAN.encode(each) for each in ("utf-16-le", "utf-16-be")},
    "two spellings of an accent": CLEAN.replace("é", "e\u0301", 1),
    "crlf": CLEAN.replace("\n", "\r\n"),
    "cr": CLEAN.replace("\n", "\r"),
    "no last line end": CLEAN.rstrip(),
    "dos end": f"{CLEAN}\x1a",
    "gzip": gzip.compress(CLEAN.encode()),
    "blank rows": "\n\n" + each_line('{}\n \n,,\n"","",""'),
    "blank lines": "\n\n" + each_line("{}\n \n") + ',,\n"","",""',
    "two encodings": f"{HEADER}\n{ROWS[0]}\n".encode() + "\n".join(ROWS[1:]).encode("cp1252"),
    "quotes after spaces": each_line('"{}"').replace(",", '", "'),
    "comments": each_line("{}\n# so far, so good"),
    "title": f"Drinks of each kind in the year 2024\n\n{CLEAN}",
    "padded title": f"kind,,\nSource:,a survey,\n{CLEAN}",
    "title with a quote": f'"Drinks, by kind\n{EUROPEAN}',
    "trailing separators": each_line("{},"),
    "trailing separators below": HEADER + "\n" + BODY.replace("\n", ",\n"),
    "empty first column": each_line(",{}"),
    "pandas index": indexed("", [4, 0, 9]),
    "pandas index, saved twice": indexed("Unnamed: 0", [0, 1, 2]),
    "row names": indexed('""', ['"a"', '"b"', '"c"']),
    "label's case": CLEAN.replace("kind", " KIND "),
    "header over two lines": CLEAN.replace("top speed", '"top\nspeed"'),
}


@pytest.fixture
def saved(tmp_path):
    def save(content):
        path = tmp_path / "data.csv"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return path

    return save


@pytest.mark.parametrize("name", SAME)
def test_a_variant_gives_the_clean_result(saved, name):
    data = load_data(saved(SAME[name]), "kind")
    assert (data.feature_names, data.classes) == (("width", "top speed"), ("café", "tea"))
    assert data.features("float64").tolist() == [[1.5, 1200], [-0.25, 3], [2.125, 45000]]
    assert data.targets("float32").tolist() == [0, 1, 0]
    content = SAME["blank lines" if name == "blank rows" else name]  # those are gaps here
    table = load_features(saved(content), ["Top_Speed", "width"])
    assert table.features("exact").tolist() == [[1200, 1.5], [3, -0.25], [45000, 2.125]]


@pytest.mark.parametrize(
    ("name", "note"),
    [
        ("title", "the header is on line 3"),
        ("cp1252", "read as Windows-1252"),
        ("pandas index", "column 1 has no name"),
        ("comments", "the first on line 2"),
    ],
)
def test_what_was_skipped_or_assumed_is_noted(saved, name, note):
    (only,) = load_data(saved(SAME[name]), "kind").notes
    assert note in only
    assert load_data(saved(CLEAN), "kind").notes == ()


REFUSED = [
    ("", "it is empty"),
    ("\n,,\n", "it is empty"),
    (HEADER, "no rows below the header on line 1"),
    (CLEAN.replace("kind", "kinds"), "no column 'kind'; did you mean 'kinds'"),
    (f"A title\n{EUROPEAN}".replace("kind", "y"), "it has 'width', 'top speed', 'y'"),
    (CLEAN.replace("kind", "the kind of it"), "no column 'kind'"),
    (BODY, "line 1 holds data, not names"),
    ("1,2,kind\n3,4,kind\n5,6,other\n", "line 1 holds data, not names"),
    (f"{ROWS[0]}\n{CLEAN}", "line 1 holds data, but the header with 'kind' is on line 2"),
    (CLEAN.replace("kind", "Kind").replace("width", "KIND"), "could mean any of the columns"),
    (CLEAN.replace("top speed", "width"), "2 columns are named 'width'"),
    (CLEAN.replace("top speed", ""), "column 2 has no name, but holds '1200' on line 2"),
    (CLEAN.replace("width", ""), "column 1 has no name, but holds '1.5' on line 2"),
    ("kind\na\nb\n", "no features beside the label"),
    (CLEAN.replace(",3,", ",,"), "line 3, column 'top speed': the cell is empty"),
    (CLEAN.replace(",3,", ",abc,"), "line 3, column 'top speed': 'abc' is not a number.*--ignore"),
    (CLEAN.replace(",3,", ",NaN,"), "line 3, .*'NaN' is not a finite number"),
    (CLEAN.replace(",3,", ",-inf,"), "line 3, .*'-inf' is not a finite number"),
    (CLEAN.replace(",3,", ",1e309,"), "line 3, .*past the range of float64"),
    (CLEAN.replace(",3,", ",1e999999999,"), "line 3, .*exponent .* past the limit of 9999"),
    (CLEAN.replace(",3,", ",1e-999999999,"), "line 3, .*exponent .* past the limit of 9999"),
    (CLEAN.replace(",3,", f",{'1' * 3000},"), "line 3, .*limit of 2,000 bytes"),
    (CLEAN.replace(",3,", ",$3,").replace("45000", "€4"), "line 4, .*'€4' is not a number"),
    (CLEAN.replace(",3,", ","), "line 3 has 2 cells, but the header has 3"),
    (CLEAN.replace(".", ","), "line 2 has 4 cells, but the header has 3; put quotes"),
    (EUROPEAN.replace("-0,25", "-0.25"), "line 3, .*'-0.25' and '1,5' on line 2 have different"),
    ("a;kind\n7;x\n1,234;y\n", "line 3, .*'1,234' may have decimals or thousands.*--decimal"),
    ("a;kind\n2.500;x\n1.234;y\n", "line 2, .*may have decimals or thousands"),
    ("a\tkind\n987\tx\n1.234\ty\n", "line 3, .*may have decimals or thousands"),
    ('a,kind\n7,x\n"1,234",y\n', "line 3, .*may have decimals or thousands"),
    ("a;b;c;kind\n1.5;1,5;1.234;x\n1;1;1;y\n", "column 'c'.*one decimal mark in the whole file"),
    (CLEAN + CLEAN, "line 5, column 'width': the header comes again"),
    (f"{HEADER}\ncm,km/h,\n{BODY}", "line 2, .*if it gives units"),
    (f"{CLEAN}3.375,46203,Total\n", "line 5 is marked 'Total'"),
    (CLEAN.replace("tea", ""), "line 3, column 'kind': the label is empty"),
    (CLEAN.replace("tea", "N/A"), "line 3, .*marks a missing value"),
    (CLEAN.replace("tea", "Café"), "line 3, .*'Café' and 'café' may be one class"),
    (CLEAN.replace("tea", "café."), "line 3, .*may be one class"),
    ("kind,a\ntea,1\n# tea,9\ncafé,2\n", "line 3, .*'# tea' and 'tea' may be one class"),
    (CLEAN.replace("café", "1.5"), "line 3, .*mix numbers and text"),
    (CLEAN.replace("tea", "café"), "two classes or more"),
    (CLEAN.replace("tea", '"tea'), "line 3, .*stray quote"),
    (CLEAN.replace("tea", '"tea')[:-1] + '"', "line 3, .*taken in the next row"),
    ("a,kind\n" + "".join(f"1,{at}%\n" for at in range(30)), "most rows have a text of their own"),
    ("a,kind\n" + "".join(f"1,n{at}\n" for at in range(10_001)), "limit of 10,000 classes"),
    (CLEAN.replace("tea", "t\0a"), "line 3 holds a zero byte"),
    (CLEAN.encode().replace(b"tea", b"\x81"), "line 3 is not .* text.*--encoding"),
    (CLEAN.encode("utf-8-sig").replace(b"tea", b"\xe9"), "line 3 is not utf-8"),
    (CLEAN.replace("café", "кофе").encode("cp1251"), "line 2 is not utf-8"),
    (CLEAN.replace("café", "咖啡").encode("gbk"), "line 2 is not utf-8"),
    (lzma.compress(CLEAN.encode()), "it is compressed with xz.*unpack"),
    (bz2.compress(CLEAN.encode()), "it is compressed with bzip2"),
    (gzip.compress(pickle.dumps([1])), "it is a pickle"),
    ("a,kind\n1,1\n2,01\n", "line 3, .*'01' and '1' may be one class"),
    (CLEAN.encode("utf-16")[:-1], "line 4 is not utf-16"),
    (gzip.compress(CLEAN.encode())[:-9], "it is damaged"),
]


@pytest.mark.parametrize(("content", "message"), REFUSED, ids=[each for _, each in REFUSED])
def test_a_fault_is_named(saved, content, message):
    with pytest.raises(UsageError, match=rf"data\.csv': .*{message}"):
        load_data(saved(content), "kind")


@pytest.mark.parametrize("end", ["\n", "\r\n", "\r"])
def test_a_line_is_the_one_that_an_editor_shows(saved, end):
    text = 'Title\n\nnote,a,kind\n"two\nlines",1,x\n\n"and\nagain",oops,y\n'.replace("\n", end)
    with pytest.raises(UsageError, match="line 8, column 'a'"):
        load_data(saved(text.encode("utf-16")), "kind", ignore="note")


def test_options_settle_what_a_file_leaves_open(saved):
    path = saved("id;a;kind\nr1;1,234;猫\nr2;1.234;NA\n".encode("shift_jis"))
    options = {"ignore": ["ID"], "encoding": "shift_jis", "task": "classification"}
    for mark, expected in ((",", [1.234, 1234]), (".", [1234, 1.234])):
        data = load_data(path, "kind", decimal=mark, **options)
        assert data.features("float64").ravel().tolist() == expected
        assert data.classes == ("NA", "猫")
    with pytest.raises(UsageError, match=r"line 2, .*'1.5' does not have a decimal comma"):
        load_data(saved(CLEAN), "kind", decimal=",")


@pytest.mark.parametrize("text", ["a,y\n7,0\n1.234,1\n", "a\ty\n7.000\t0\n1.234\t1\n"])
def test_three_decimals_are_decimals_where_that_is_usual(saved, text):
    assert load_data(saved(text), "y").features("float64").ravel().tolist() == [7, 1.234]


def test_an_empty_ignored_cell_hides_no_shift(saved):
    with pytest.raises(UsageError, match="line 4 has 5 cells"):
        load_data(saved("a,b,y,note\n1,2,0,\n3,4,1,\n1,5,2,1,\n"), "y", ignore="note")


def test_a_class_may_have_the_labels_name(saved):
    data = load_data(saved("id,spam,note\n1,spam,\n2,ham,\n3,ham,\n"), "spam", ignore="note")
    assert (data.feature_names, data.targets("float32").tolist()) == (("id",), [1, 0, 0])
    assert "--ignore id" in data.notes[0]


@pytest.mark.parametrize(
    ("name", "first", "step", "is_noted"),
    [("id", 1, 1, True), ("n", 500, 1, True), ("PassengerId", 9, 7, True), ("acid", 0, 2, False)],
)
def test_a_feature_that_numbers_the_rows_is_noted(saved, name, first, step, is_noted):
    rows = "".join(f"{at % 7},{at % 2},{first + at * step}\n" for at in range(20))
    notes = load_data(saved(f"a,y,{name}\n{rows}"), "y").notes
    assert [f"numbers the rows, use ignore='{name}'" in x for x in notes] == [True] * is_noted


@pytest.mark.parametrize(
    "changes",
    [
        {"item10,": '"item10,', "item20,": 'item20",'},
        {"item10,": '"item10,'},
        {",note10": ',"note10'},
        {",note10": ',"note10', "note11": 'note11"'},
    ],
)
def test_a_stray_quote_loses_no_rows(saved, changes):
    text = "o,a,y,n\n" + "".join(f"item{at},{at % 7},{at % 2},note{at}\n" for at in range(60))
    for old, new in changes.items():
        text = text.replace(old, new)
    with pytest.raises(UsageError, match="line 12, a stray quote has taken in the next rows"):
        load_data(saved(text), "y", ignore=["o", "n"])
    with pytest.raises(UsageError, match="line 12, a stray quote"):
        load_features(saved(text), ["a"])


@pytest.mark.parametrize("label", ["red,\nround", "red\nround,ripe", "size 1,\n2, or 3"])
@pytest.mark.parametrize("form", ["{0},{1}\n", "{1},{0}\r\n"])
def test_a_quoted_label_holds_lines_and_separators(saved, form, label):
    rows = [("x", "y"), (1, f'"{label}"'), (2, "z"), (3, f'"{label}"')]
    data = load_data(saved("".join(form.format(*each) for each in rows)), "y")
    assert (data.classes, data.targets("float32").tolist()) == ((label, "z"), [0, 1, 0])


def test_a_parquet_file_is_named(tmp_path):
    pa.parquet.write_table(pa.table({"x": [1, 2], "y": [0, 1]}), tmp_path / "data.csv")
    with pytest.raises(UsageError, match=r"it is a Parquet file.*save the table as CSV"):
        load_data(tmp_path / "data.csv", "y")


def test_padding_is_no_separator(saved):
    data = load_data(saved("a, b （m）, y\n1, 2, old car\n3, 4, new car\n"), "y", ignore="b (m)")
    assert (data.feature_names, data.classes) == (("a",), ("new car", "old car"))


def test_both_readers_give_the_same_cells(monkeypatch):
    draw, quick = random.Random(0), 0
    pieces = ["1", "é", "", "", " ", "\t", '"', '"a"', '"a""b"', '"a,b"', '"a\nb"']
    for _ in range(600):
        separator, end = draw.choice(", \t"), draw.choice(["\n", "\r\n", "\r"])
        cells = [["".join(draw.choices(pieces, k=draw.randint(1, 2))) for _ in "ab"] for _ in "ab"]
        text = end.join(map(separator.join, cells)).encode()
        usual = grids.split(text, separator, 0, 1)
        with monkeypatch.context() as patch:
            patch.setattr(grids, "_MOST_ARROW_COLUMNS", 0)
            slow = grids.split(text, separator, 0, 1)
        quick += usual.stride > 1
        rows = [[(x.line(at), x.row(at)) for at in range(len(x))] for x in (usual, slow)]
        assert rows[0] == rows[1], text
    assert quick > 100


def test_indicators_and_numbers_as_names(saved):
    data = load_data(saved("0,1,2\nTrue,2,0\nFALSE,1,1\n"), "2")
    assert data.features("exact").tolist() == [[1, 2], [0, 1]]
    assert load_data(saved("400,402.5,y\n1,2,a\n3,4,b\n"), "y").feature_names == ("400", "402.5")


def test_prediction_reads_only_its_columns(saved):
    table = load_features(saved("id,b,,a,y\nr1,1,?,2,\n"), ["a", "b"])
    assert (len(table), table.features("float32").tolist()) == (1, [[2, 1]])
    assert load_features(saved("x\n1,5\n2,25\n"), ["x"]).features("f32").tolist() == [[1.5], [2.25]]
    with pytest.raises(UsageError, match="no column 'height'"):
        load_features(saved(CLEAN), ["width", "height"])


@pytest.mark.parametrize(
    ("labels", "task", "classes"),
    [
        (["10", "2", "2.0", "1e1", "-1", "-1"], None, ("-1", "2", "10")),
        (["0", "1", "2"], None, ("0", "1", "2")),
        (["True", "False"], None, ("False", "True")),
        (list(range(100)) * 3, None, tuple(map(str, range(100)))),
        ([0] * 50 + list(range(30)) * 2, None, None),
        ([120, 340, 95, 410], None, None),
        ([0.5, 1, 1, 0.5], None, None),
        ([0, 1, 1, 0], "regression", None),
        (["$5", "$7"], "regression", None),
        (["0.1", "0.10", "2"], "classification", ("0.1", "0.10", "2")),
        (["1", "1.0", "1", "0"], "classification", ("0", "1")),
        ([f"0{at}7" for at in range(10, 40)] * 2, None, tuple(f"0{at}7" for at in range(10, 40))),
        ([2**53, 2**53 + 1], None, (str(2**53), str(2**53 + 1))),
        (["1", "2", "3+"], "classification", ("1", "2", "3+")),
    ],
)
def test_the_task(saved, labels, task, classes):
    data = load_data(saved("x,y\n" + "".join(f"1,{each}\n" for each in labels)), "y", task=task)
    targets = data.targets("float64")
    assert data.classes == classes
    if classes is None:
        assert data.task == "regression"
        assert targets.tolist() == [[float(str(each).lstrip("$"))] for each in labels]
    else:
        assert (data.task, targets.dtype) == ("classification", np.int64)
        for label, at in zip(labels, targets, strict=True):
            assert str(label) == classes[at] or float(label) == float(classes[at])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"label": 3}, "label must be the name of a column"),
        ({"task": "classify"}, "did you mean 'classification'"),
        ({"task": "regression"}, "line 2, column 'kind': 'café' is not a number; correct it$"),
        ({"decimal": ";"}, "decimal must be"),
        ({"encoding": "hex"}, "unknown encoding"),
        ({"ignore": ["Kind"]}, "cannot be ignored"),
        ({"ignore": ["depth"]}, "no column 'depth'"),
        ({"ignore": None}, "must be the name of a column"),
        ({"path": 0}, "must be a path"),
        ({"path": "absent.csv"}, "cannot read 'absent.csv': No such file"),
        ({"path": "."}, "cannot read '.'"),
    ],
)
def test_a_wrong_call(saved, options, message):
    with pytest.raises(UsageError, match=message):
        load_data(**{"path": saved(CLEAN), "label": "kind", **options})


def test_the_limits_of_a_file(saved, monkeypatch):
    with saved(CLEAN).open("ab") as file:
        file.truncate(2**31 + 1)  # sparse
        with pytest.raises(UsageError, match="limit of 2,147,483,648 bytes"):
            load_data(file.name, "kind")
    with pytest.raises(UsageError, match=r"line 1 .*limit of 200,000 columns"):
        load_data(saved("a," * 200_000 + "kind\n1\n"), "kind")
    with pytest.raises(UsageError, match=r"line 5 .*limit of 8,388,608 bytes"):
        load_data(saved(CLEAN + "1,2," + "a" * 2**23), "kind")
    monkeypatch.setattr(grids, "MAX_CELLS", 100)
    with pytest.raises(UsageError, match="limit of 100 cells"):
        load_data(saved(CLEAN + BODY * 30), "kind")
    monkeypatch.setattr(grids, "MAX_BYTES", 1000)
    with pytest.raises(UsageError, match="limit of 1,000 bytes"):
        load_data(saved(gzip.compress(bytes(5000))), "kind")


def test_the_digits():
    digits = load_digits()
    pixels, labels = digits.features("float32"), digits.targets("float32")
    assert (pixels.shape, pixels.min(), pixels.max()) == ((1797, 64), 0, 16)
    assert (digits.label_name, digits.classes) == ("digit", tuple("0123456789"))
    # As UCI's description of the set gives them.
    assert np.bincount(labels).tolist() == [178, 182, 177, 183, 181, 182, 181, 179, 174, 180]
    assert (digits.features("float32", slice(5, 9)) == pixels[5:9]).all()
    assert digits.targets("float32", [3, 1]).tolist() == [3, 1]
    with pytest.raises(UsageError, match="among 1797 rows"):
        digits.features("float32", [1797])


def test_results_are_the_callers_own():
    digits = load_digits()
    digits.features("float64")[:] = digits.targets("float64")[:1] = 99
    assert digits.features("float64").max() == 16
    assert digits.targets("float64").max() == 9
