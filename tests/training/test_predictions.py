"""What `train` read is what `predict` reads, row for row, and labels come back as typed."""

import csv
import io
import shutil
import sys
from pathlib import Path

import pytest

import truestep
from truestep import UsageError
from truestep.training.data import load_features

FAST = "--hidden none --set epochs=15 --set lr_schedule.kind=constant --set early_stopping=none"
FAST += " --set optimizer.learning_rate=0.3 --out m"
# Mileage with points between thousands, which only the ages' commas show.
GERMAN = "km\talter\ty\n" + "".join(
    f"{at}.{at * 37 % 900 + 100}\t{at % 3 + 3},5\t{'alt' if at > 100 else 'neu'}\n"
    for at in range(1, 200, 5)
)
# The same column, with three decimals.
ENGLISH = GERMAN.replace(",", ".")
ASSUMED = GERMAN.replace(",5", "")


@pytest.fixture
def predict(cli):
    def run(training, new, train_flags="", flags=""):
        Path("t.csv").write_text(training, "utf-8")
        Path("n.csv").write_text(new, "utf-8")
        status, _, err = cli(f"train t.csv --label y {FAST} {train_flags}")
        assert status == 0, err
        status, out, err = cli(f"predict m n.csv {flags}")
        return err if status else [each for (each,) in csv.reader(io.StringIO(out))][1:]

    return run


def two_classes(low, high, separator=","):
    return f"x{separator}y\n" + "".join(
        f"{at}{separator}{high if at > 100 else low}\n" for at in range(0, 200, 5)
    )


@pytest.mark.parametrize(
    ("training", "new"),
    [
        (GERMAN, "km\talter\n190.000\t3\n5.000\t4\n"),
        (GERMAN, "km;alter\n190.000;3\n987;4\n"),
        (GERMAN, "km,alter\n190000,3.5\n5000,4\n"),
        (GERMAN, "km\talter\n190,000\t3.5\n5,000\t4\n"),  # this file shows another mark
        (GERMAN.replace("\t", ";"), "km;alter\n190,000;3\n190.000;3\n5.000;4\n"),
        (ENGLISH.replace("\t", ";"), "km;alter\n190.000;3\n5.000;4\n"),
        (ENGLISH, "km\talter\n190,000\t3,5\n5,000\t4\n"),
        (ASSUMED, "km\talter\n190.000\t3\n5.000\t4\n"),
    ],
    ids=range(8),
)
def test_a_column_is_read_as_in_training(predict, training, new):
    expected = ["neu", "alt", "neu"][-(new.count("\n") - 1) :]
    assert predict(training, new) == expected
    assert list(truestep.load_model("m/model.safetensors").predict("n.csv")) == expected


def test_a_given_mark_is_kept(predict):
    training = "km;y\n" + "".join(f"{at}.000;{at > 100}\n" for at in range(1, 200, 5))
    assert predict(training, "km\n190.000\n987\n", "--decimal ,") == ["True", "False"]


@pytest.mark.parametrize(
    ("training", "new", "message"),
    [
        (GERMAN, "km,alter\n190.000,3\n", "line 2, column 'km': '190.000' may have decimals"),
        (ENGLISH, "km;alter\n190.000;3\n", "line 2, column 'km': '190.000' may have decimals"),
        (ASSUMED.replace(".", ""), "km\talter\n190.000\t3\n", "'190.000' may have decimals"),
        (ASSUMED, "km\talter\n190.000\t3,5\n", "in training its cells such as 1.234 were taken"),
        (two_classes("a", "b").replace("\n1", "\n$1"), "x\n€5\n", "in €, but the model was"),
    ],
    ids=range(5),
)
def test_a_reading_that_may_differ_from_trainings_is_refused(predict, training, new, message):
    assert message in predict(training, new)


def test_a_table_that_was_loaded_without_the_model_is_checked(predict):
    predict(GERMAN, "km\talter\n190.000\t3\n")
    model = truestep.load_model("m/model.safetensors")
    with pytest.raises(UsageError, match="'km' was taken to have decimal points, but had commas"):
        model.predict(load_features("n.csv", model.feature_names))
    assert list(model.predict(load_features("n.csv", model.feature_names, decimal=","))) == ["alt"]


def test_a_model_of_version_1_knows_no_marks(cli):
    shutil.copy(Path(__file__).parent / "version1" / "model.safetensors", "model.safetensors")
    for text in ("height,width\n1.125,10\n9.125,90\n", "height\twidth\n1.125\t10.5\n9.125\t90\n"):
        Path("n.csv").write_text(text)
        assert cli("predict . n.csv")[:2] == (0, "kind\nfern\noak\n")
    Path("n.csv").write_text("height\twidth\n1.125\t10\n9.125\t90\n")
    assert "'1.125' may have decimals or thousands" in cli("predict . n.csv")[2]
    assert cli("predict . n.csv --decimal .")[:2] == (0, "kind\nfern\noak\n")


@pytest.mark.parametrize(
    ("new", "line"),
    [
        ("x,z\n1,0\n,\n199,0\n", 3),
        ('x\n1\n""\n199\n', 3),
        ("x\r\n1\r\n2\r\n\r\n199\r\n", 4),
        ("x;z;w\n ; ; \n1;0;0\n199;0;0\n", 2),
        ("x,z\n1,0\n#N/A,\n199,0\n", 3),
    ],
)
def test_a_row_with_no_values_shifts_no_prediction(predict, new, line):
    assert f"line {line} is a row with no values" in predict(two_classes("low", "high"), new)


def test_lines_that_are_no_rows_get_no_prediction(predict):
    new = "x,z\n\n1,0\n# a remark\n\n199,0\n,\n,\n"
    assert predict(two_classes("low", "high"), new) == ["low", "high"]


@pytest.mark.parametrize(
    ("low", "high", "flags"),
    [
        ("01234", "02139", ""),
        ("3.1", "3.10", "--task classification"),
        ("7", "007", "--task classification"),
        ("-1", "+1", ""),
        ("0.0", "1.0", ""),
        ("one,\ntwo", 'a  "b"\tc;=d', ""),
        ("-", "-1.5e3", "--task classification"),
    ],
)
def test_labels_come_back_as_typed(predict, low, high, flags):
    quoted = ['"{}"'.format(each.replace('"', '""')) for each in (low, high)]
    assert predict(two_classes(*quoted), "x\n1\n199\n", flags) == [low, high]


@pytest.mark.parametrize("labels", [("=cmd()", "@SUM(A1)"), ("+cmd|' /C calc'!A0", "-2+3")])
def test_a_label_stays_text_in_a_spreadsheet(predict, cli, labels):
    assert predict(two_classes(*labels), "x\n1\n199\n") == [f"'{each}" for each in labels]
    assert tuple(truestep.load_model("m/model.safetensors").predict("n.csv")) == labels
    Path("t.csv").write_text(two_classes("a;=cmd()", "b").replace("y", "=y()"))
    assert cli(f"train t.csv --label '=y()' {FAST}2")[0] == 0
    assert cli("predict m2 n.csv --out p.csv")[0] == 0
    assert Path("p.csv").read_text() == '\'=y()\n"a;=cmd()"\nb\n'


class Closed(io.StringIO):
    def write(self, text):
        if text:
            raise SystemExit(141)  # as SIGPIPE ends a command
        return 0


def test_files_are_written_before_anything_is_printed(cli, monkeypatch):
    Path("t.csv").write_text("A title that gets a note\n" + two_classes("a", "b"))
    with monkeypatch.context() as patch:
        for stream in ("stdout", "stderr"):
            patch.setattr(sys, stream, Closed())
        assert cli(f"train t.csv --label y {FAST} --json r.json")[0] == 141
        assert cli("predict m t.csv --out p.csv")[0] == 141
    assert Path("r.json").read_text() == Path("m/metrics.json").read_text()
    assert Path("p.csv").read_text().count("\n") == 41
    assert "the header is on line 2" in cli(f"train t.csv --label y {FAST}2")[1]
