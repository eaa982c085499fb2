"""An .npz file is read without pickle, and within its limits."""

import io
import random
import zipfile

import numpy as np
import pytest

from truestep import UsageError
from truestep.training.data import load_data, load_features

X = np.array([[1.5, 2], [3, 4], [5, 6]])
Y = np.array([0, 1, 0])
RECORDS = np.rec.fromarrays([*X.T, Y], names=["a", "幅", "y"])


@pytest.fixture
def saved(tmp_path):
    def save(**arrays):
        np.savez_compressed(tmp_path / "data.npz", **arrays)
        return tmp_path / "data.npz"

    return save


@pytest.mark.filterwarnings("ignore:Stored array in format 3.0")
@pytest.mark.parametrize(
    ("arrays", "label", "names"),
    [
        ({"X": X, "y": Y}, "Y", ("X[0]", "X[1]")),
        ({"y": Y[:, None], "X": np.asfortranarray(X, ">f4")}, "y", ("X[0]", "X[1]")),
        ({"X": X.reshape(3, 2, 1), "y": Y.astype("S")}, "y", ("X[0]", "X[1]")),
        ({"a": X[:, 0], "b": X[:, 1].astype("u1"), "y": Y.astype(float)}, "y", ("a", "b")),
        ({"X": X, "y": Y, "feature_names": ["a", "b"], "kinds": ["p"], "seed": 1}, "y", ("a", "b")),
        ({"x_train": X, "y_train": Y, "x_test": -X, "y_test": Y}, "y_train", None),
        ({"table": RECORDS}, "y", ("a", "幅")),
    ],
)
def test_a_layout_gives_the_same_rows(saved, arrays, label, names):
    path, names = saved(**arrays), names or ("x_train[0]", "x_train[1]")
    data = load_data(path, label)
    assert (data.feature_names, data.classes) == (names, ("0", "1"))
    assert data.features("float32").tolist() == X.tolist()
    assert data.targets("float32").tolist() == Y.tolist()
    assert load_features(path, names[::-1]).features("float32").tolist() == X[:, ::-1].tolist()


def test_an_unnamed_matrix_serves_for_prediction(saved):
    table = load_features(saved(arr_0=X), ["a", "b"])
    assert table.features("float64").tolist() == X.tolist()
    assert "in their order" in table.notes[0]
    for arrays in ({"p": X, "q": X}, {"p": X.T}, {"p": X, "feature_names": ["c", "d"]}):
        with pytest.raises(UsageError, match="no array 'a'"):
            load_features(saved(**arrays), ["a", "b"])


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"X": X}, "no array 'y'; it has 'X'"),
        ({"y": Y}, "no features"),
        ({"X": X[:0], "y": Y[:0]}, "no rows"),
        ({"X": X[:2], "y": Y}, "'X' has 2 rows, but 'y' has 3"),
        ({"X": X, "y": np.eye(3)}, "one label for each row"),
        ({"X": X * 1j, "y": Y}, "complex128, not real numbers"),
        ({"X": X, "id": ["a", "b", "c"], "y": Y}, "not real numbers.*--ignore id"),
        ({"X": np.where(X == 4, np.nan, X), "y": Y}, r"row index 1, column 'X\[1\]': nan"),
        ({"X": X, "y": [0, 1, np.inf]}, "row index 2, column 'y': inf"),
        ({"X": X, "y": ["a", "", "b"]}, "row index 1, column 'y': the label is empty"),
        ({"X": X, "y": Y, "feature_names": ["a"]}, "but 'X' has 2 columns"),
        ({"X": np.zeros((3, 200_001), bool), "y": Y}, "limit of 200,000 columns"),
    ],
)
def test_a_fault_is_named(saved, arrays, message):
    with pytest.raises(UsageError, match=rf"data\.npz': .*{message}"):
        load_data(saved(**arrays), "y")


def test_nothing_is_unpickled(saved, tmp_path):
    class Marker:
        def __reduce__(self):
            return open, (tmp_path / "unpickled", "w")

    objects = np.array([Marker()] * 3)
    for arrays in ({"X": objects, "y": Y}, {"X": X, "y": objects}):
        with pytest.raises(UsageError, match="pickled objects"):
            load_data(saved(**arrays), "y")
    assert len(load_data(saved(X=X, y=Y, extra=objects), "y", ignore="extra")) == 3
    assert not (tmp_path / "unpickled").exists()


@pytest.mark.parametrize(
    ("descr", "shape", "message"),
    [("<f8", (10**6, 10**6), "too short"), ("<U0", (10**12,), "268,435,456 cells")],
)
def test_a_claimed_shape_allocates_nothing(tmp_path, descr, shape, message):
    header = io.BytesIO()
    fields = {"descr": descr, "fortran_order": False, "shape": shape}
    np.lib.format.write_array_header_1_0(header, fields)
    with zipfile.ZipFile(tmp_path / "data.npz", "w") as zipped:
        zipped.writestr("y.npy", header.getvalue())
    with pytest.raises(UsageError, match=message):
        load_data(tmp_path / "data.npz", "y")


def test_the_limit_is_on_the_unpacked_size(saved, monkeypatch):
    monkeypatch.setattr("truestep.training.data.npz.MAX_BYTES", 10_000)
    with pytest.raises(UsageError, match="10,000 bytes, unpacked"):
        load_data(saved(X=np.zeros((3, 1000)), y=Y), "y")


def test_other_binary_files_are_named(tmp_path):
    with zipfile.ZipFile(tmp_path / "book.xlsx", "w") as zipped:
        zipped.writestr("xl/workbook.xml", "")
    with pytest.raises(UsageError, match="workbook"):
        load_data(tmp_path / "book.xlsx", "y")
    np.save(tmp_path / "one.npy", X)
    with pytest.raises(UsageError, match=r"not .*text.*\.npz"):
        load_data(tmp_path / "one.npy", "y")


def test_damage_is_refused_or_harmless(saved):
    path, draw, refused = saved(X=X, y=Y), random.Random(0), 0
    whole = path.read_bytes()
    for at in range(len(whole)):
        damaged = bytearray(whole)
        damaged[at] ^= 1 << draw.randrange(8)
        path.write_bytes(damaged)
        try:
            assert load_data(path, "y").features("float64").tolist() == X.tolist()
        except UsageError:
            refused += 1
    assert refused > len(whole) / 2
