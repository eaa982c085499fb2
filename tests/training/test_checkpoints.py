"""A run that is stopped and resumed ends as an unbroken one, and no other run's files are lost."""

import json
import shutil
import signal
import subprocess
import sys
from fractions import Fraction
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy

import truestep
from truestep import UsageError, nn, ops
from truestep.impl import files
from truestep.training import MLP, TrainingConfig, checkpoints, loop
from truestep.training.data import load_data
from truestep.training.optimizer_config import KINDS

VERSION_1 = Path(__file__).parent / "version1"
VERSION_2 = VERSION_1.with_name("version2")
CHECKPOINT, MODEL_FILE = "checkpoint.safetensors", "model.safetensors"
_rng = np.random.default_rng(1)
X = _rng.normal(size=(24, 2))
Y = (X[:, 0] > 0).astype(int)
CONFIG = TrainingConfig.from_dict(
    {
        "epochs": 3,
        "batch_size": 4,
        "accumulation_steps": 2,
        "optimizer": {"learning_rate": 0.1},
        "lr_schedule": {"warmup_steps": 2, "t_max": 3},
        "regularization": {"mixup_alpha": 0.5},
        "val_split": 0.25,
        "log_interval": 2,
    }
)
MODEL = MLP(2, 2, [3])


def train(out, config=CONFIG, model=MODEL, x=X, y=Y, **options):
    return truestep.train(model, x, y, config, out=out, **options)


def interrupt(at, *arguments, **options):
    def press(step, total, news):
        if step == at:
            signal.raise_signal(signal.SIGINT)

    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            train(*arguments, progress=press, **options)
        assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
    finally:
        signal.signal(signal.SIGINT, handler)


def contents(folder):
    return {each.name: each.read_bytes() for each in folder.iterdir()}


def assert_resumes(folder, **options):
    """Twice: in the middle of the first epoch, and of a later one."""
    whole = train(folder / "whole", **options)
    interrupt(1, folder / "broken", **options)
    interrupt(5, folder / "broken", resume=True, **options)
    resumed = train(folder / "broken", resume=True, **options)
    assert resumed.notes[0].endswith("after step 5")
    assert contents(folder / "broken") == contents(folder / "whole")
    return whole


def killed_and_resumed(tmp_path, plans, epochs):
    """A plan is a signal, and whether it must come during a write. Each run must end the same."""
    if sys.platform == "win32":
        pytest.skip("it forks")
    rows = np.column_stack([X, Y])
    np.savetxt(tmp_path / "d.csv", rows, delimiter=",", header="a,b,y", comments="")
    CONFIG.updated({"epochs": epochs, "checkpoint_interval": 1}).save(tmp_path / "c.toml")
    command = ["d.csv", "--label=y", "--config=c.toml", "--hidden=3", "--dtype=fp16+mixed"]
    script = Path(__file__).with_name("training_killer.py")
    done = subprocess.run(
        [sys.executable, script, json.dumps([command, plans])], cwd=tmp_path, capture_output=True
    )
    assert done.returncode == 0, done.stderr.decode()
    trials = json.loads(done.stdout)
    statuses = {"SIGKILL": -9, "SIGINT": 130, "SIGTERM": -15}
    assert [each["status"] for each in trials] == [statuses[name] for name, _ in plans]
    assert [each["is_same"] for each in trials] == [True] * len(plans)
    return trials


def test_killed_by_each_signal(tmp_path):
    plans = [("SIGKILL", False), *[("SIGKILL", True)] * 3, ("SIGINT", False), ("SIGTERM", False)]
    assert any(each["step"] for each in killed_and_resumed(tmp_path, plans, 3))


@pytest.mark.full
def test_killed_at_random_moments(tmp_path):
    plans = [("SIGKILL", False)] * 20 + [("SIGKILL", True)] * 12
    plans += [("SIGINT", False)] * 6 + [("SIGINT", True), ("SIGTERM", False)] * 2
    trials = killed_and_resumed(tmp_path, plans, 8)
    assert len({each["step"] for each in trials[:20]}) >= 5
    assert sum(each["left_a_draft"] for each in trials) >= 2
    assert any((each["step"] or 0) % 3 for each in trials[32:])  # in the middle of an epoch


@pytest.mark.parametrize("kind", KINDS)
def test_ctrl_c_with_each_optimizer(tmp_path, kind):
    options = {"max_iter": 3} if kind == "lbfgs" else {}
    assert_resumes(tmp_path, config=CONFIG.with_optimizer({"kind": kind, "options": options}))


@pytest.mark.parametrize(
    "dtype",
    [
        *("float64", "bfloat16+kahan", "float16+stochastic+state=float32", "float16+mixed"),
        *("fp8+mixed", "tf32+kahan", "bfloat16+accumulator=bfloat16", "binary128", "e8m60"),
    ],
)
def test_ctrl_c_in_each_format(tmp_path, dtype):
    whole = assert_resumes(tmp_path, dtype=dtype)
    loaded = truestep.load_model(tmp_path / "broken" / MODEL_FILE)
    assert truestep.rationals(loaded.state) == truestep.rationals(whole.model.state)
    assert np.array_equal(loaded.outputs(X), whole.model.outputs(X))


def test_ctrl_c_with_lbfgs_in_binary128(tmp_path):
    config = CONFIG.with_optimizer({"kind": "lbfgs", "options": {"max_iter": 3}})
    assert_resumes(tmp_path, config=config, dtype="binary128")


@pytest.mark.parametrize("dtype", ["float32", "bfloat16+mixed"])
def test_ctrl_c_with_running_statistics(tmp_path, dtype):
    model = nn.Sequential(nn.Linear(2, 3), nn.BatchNorm(3), nn.Linear(3, 2))
    whole = assert_resumes(tmp_path, model=model, dtype=dtype)
    assert (whole.model.state["1.running_var"] != 1).all()


def test_early_stopping_keeps_its_count_and_its_best_state(tmp_path):
    config = CONFIG.with_epochs(9).with_early_stopping({"patience": 2, "min_delta": 9})
    whole = train(tmp_path / "whole", config)
    interrupt(7, tmp_path / "broken", config)
    for _ in range(2):  # the second time, it has ended already
        resumed = train(tmp_path / "broken", config, resume=True)
        assert (len(resumed.history), resumed.metrics["epoch"]) == (3, 1)
        assert resumed.model.state == whole.model.state


def test_a_run_with_no_seed_resumes_with_the_one_that_it_drew(tmp_path):
    interrupt(4, tmp_path, CONFIG.with_seed(None))
    resumed = train(tmp_path, CONFIG.with_seed(None), resume=True)
    assert resumed.model.state == train(None, resumed.config).model.state


def test_a_finished_run_goes_on_for_more_epochs(tmp_path):
    train(tmp_path)
    longer = CONFIG.updated({"epochs": 5, "checkpoint_interval": 1, "memory_budget_mb": 9})
    assert train(tmp_path, longer, resume=True).history == train(None, longer).history
    with pytest.raises(UsageError, match="it has reached epoch 5, but epochs is 3"):
        train(tmp_path, resume=True)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"config": CONFIG.with_batch_size(5)}, "batch_size was 4, but is now 5"),
        ({"config": CONFIG.with_seed(1)}, "seed was 42, but is now 1"),
        ({"config": CONFIG.with_optimizer({"beta2": 0.5})}, "optimizer.beta2 was 0.999, but"),
        ({"config": CONFIG.with_early_stopping(None)}, "early_stopping.monitor was val_loss"),
        ({"dtype": "bf16"}, "the dtype was float32, but is now bfloat16"),
        ({"x": X[1:], "y": Y[1:]}, "the number of rows was 24, but is now 23"),
        ({"x": np.nextafter(X, 9)}, "the checksum of the inputs has changed"),
        ({"y": 1 - Y}, "the checksum of the targets has changed"),
        ({"standardize": False}, "standardize was True"),
        ({"model": MLP(2, 2, [4])}, r"the model's entry '0.weight' was \(3, 2\), but is now \(4"),
        ({"model": nn.Sequential(MODEL[0], nn.Tanh(), MODEL[2])}, "the list of the model's ops"),
        ({"loss": lambda a, b: 2 * a.cross_entropy(b)}, "the list of the model's ops"),
    ],
    ids=lambda each: each if isinstance(each, str) else "",
)
def test_another_run_is_refused_by_name(tmp_path, change, message):
    train(tmp_path)
    before = contents(tmp_path)
    with pytest.raises(UsageError, match=f"cannot resume .*{CHECKPOINT}: {message}"):
        train(tmp_path, resume=True, **change)
    assert contents(tmp_path) == before


def layers(middle):
    return nn.Sequential(nn.Linear(2, 3), middle, nn.Linear(3, 2))


TABLE = np.sin([1.0, 2, 3])


@pytest.mark.parametrize(
    ("was", "now", "message"),
    [
        (nn.ReLU(), nn.Sigmoid(), "was relu.*sigmoid|sigmoid in layer '1'.* was relu"),
        (nn.Dropout(0.1), nn.Dropout(0.9), "p of .* in layer '1'.* was 0.1, but is now 0.9"),
        (nn.LayerNorm(3), nn.LayerNorm(3, eps=0.5), "eps of .*layer_norm.* is now 0.5"),
        (nn.GELU(), nn.GELU("tanh"), "approximate of .*gelu.* is now tanh"),
        (lambda x: x * 2, lambda x: x * 3, "the value of .* was 2.0, but is now 3.0"),
        (lambda x: x + TABLE, lambda x: x + TABLE[::-1], "constant.* has other values"),
        (lambda x: x - ops.tanh(x), lambda x: ops.tanh(x) - x, "has other inputs"),
    ],
    ids=range(7),
)
def test_another_model_is_refused_by_name(tmp_path, was, now, message):
    trained = train(tmp_path, model=layers(was)).model
    with pytest.raises(UsageError, match=f"cannot resume .*({message})"):
        train(tmp_path, model=layers(now), resume=True)
    with pytest.raises(UsageError, match=f"cannot load .*({message})"):
        truestep.load_model(tmp_path / MODEL_FILE, layers(now))
    assert truestep.load_model(tmp_path / MODEL_FILE, layers(was)).state == trained.state


def test_the_same_model_may_be_written_in_another_way(tmp_path):
    train(tmp_path, model=layers(lambda x: x * 0.5 + TABLE))
    same = layers(lambda x: x * Fraction(1, 2) + np.nextafter(TABLE, 9).tolist())
    assert train(tmp_path, model=same, resume=True).notes[0].startswith("resumed")
    truestep.load_model(tmp_path / MODEL_FILE, same)


def test_a_changed_setting_of_the_loss_is_refused(tmp_path):
    train(tmp_path, loss=ops.cross_entropy)
    with pytest.raises(UsageError, match=r"label_smoothing of .* is now 0.5"):
        train(tmp_path, loss=partial(ops.cross_entropy, label_smoothing=0.5), resume=True)


def test_checkpoints_cost_no_more_than_the_steps_between_them(tmp_path, monkeypatch):
    sizes, write = [], checkpoints.write_checkpoint

    def measured(path, saved):
        write(path, saved)
        header = int.from_bytes(path.read_bytes()[:8], "little")
        sizes.append((header, len(saved["history"]["values"]) + len(saved["log"]["values"])))

    monkeypatch.setattr(checkpoints, "write_checkpoint", measured)
    monkeypatch.setattr(loop, "RECORDS_A_STEP", 10)
    settings = {"epochs": 200, "checkpoint_interval": 1, "log_interval": 1, "early_stopping": None}
    result = train(tmp_path, settings)
    headers, records = zip(*sizes, strict=True)
    assert max(headers) < min(headers) + 200  # no record is written as JSON, which is slow
    assert records[:5] == (2, 4, 6, 8, 10) and records[-1] == 400
    assert sum(records[:-1]) <= 10 * result.history[-1]["step"]


@pytest.mark.parametrize("name", [CHECKPOINT, MODEL_FILE, "metrics.json"])
def test_a_fresh_run_takes_no_file_of_an_earlier_one(tmp_path, name):
    (tmp_path / name).write_text("mine")
    for resume in (False, True):
        with pytest.raises(UsageError, match=name):
            train(tmp_path, resume=resume)
    assert contents(tmp_path) == {name: b"mine"}


def test_a_resumed_run_leaves_another_runs_model(tmp_path):
    config = CONFIG.with_checkpoint_dir(tmp_path / "kept")
    train(None, config)
    train(tmp_path / "other", CONFIG.with_seed(1))
    with pytest.raises(UsageError, match=f"cannot replace .*{MODEL_FILE}: seed was 1"):
        train(tmp_path / "other", config, resume=True)


@pytest.mark.skipif(sys.platform == "win32", reason="it has no lock on a folder")
def test_two_runs_do_not_share_a_folder(tmp_path):
    with pytest.raises(UsageError, match="another run is writing to"):
        train(tmp_path / "a" / "b", progress=lambda *_: train(tmp_path / "a" / "b"))
    assert not list(tmp_path.iterdir())


def _flip(path):
    data = path.read_bytes()
    path.write_bytes(data[:-1] + bytes([data[-1] ^ 1]))


def _replace(tree, kind, version):
    return lambda path: (path.unlink(), files.save(path, tree, kind or path.stem, version))


@pytest.mark.parametrize("name", [CHECKPOINT, MODEL_FILE])
@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (_flip, "damaged"),
        (lambda path: path.write_bytes(path.read_bytes()[:-9]), "cut short"),
        (lambda path: safetensors.numpy.save_file({"x": X}, path), "not a truestep"),
        (_replace({}, "optimizer", 1), "of the kind 'optimizer'"),
        (_replace({}, None, 3), "newer truestep"),
        (_replace({}, None, 1), "lacks a part"),
    ],
)
def test_a_damaged_foreign_or_newer_file(tmp_path, name, spoil, message):
    train(tmp_path)
    spoil(tmp_path / name)
    before = contents(tmp_path)
    with pytest.raises(UsageError, match=f"{name}: .*{message}"):
        train(tmp_path, resume=True)
    assert contents(tmp_path) == before
    if name == MODEL_FILE:
        with pytest.raises(UsageError, match=f"{name}: .*{message}"):
            truestep.load_model(tmp_path / name)


def test_resuming_needs_a_folder():
    with pytest.raises(UsageError, match="nothing to resume from"):
        train(None, resume=True)


def test_files_of_version_1_are_still_read(tmp_path):
    """Never write these files again: they stand for those that users have."""
    shutil.copytree(VERSION_1, tmp_path, dirs_exist_ok=True)
    data = load_data(tmp_path / "plants.csv", "kind")
    model = truestep.load_model(tmp_path / MODEL_FILE)
    assert list(model.predict([[1, 10], [9, 90]])) == ["fern", "oak"]
    config = TrainingConfig.load(tmp_path / "config.toml")
    options = {"dtype": "float16+mixed", "out": tmp_path, "resume": True}
    same = truestep.train(MLP(2, 2, [3]), data, config=config, **options)
    assert same.model.state == model.state and len(same.history) == 2
    longer = truestep.train(MLP(2, 2, [3]), data, config=config.with_epochs(4), **options)
    assert longer.history[:2] == same.history
    assert longer.history[3]["train_loss"] < same.history[1]["train_loss"]


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (nn.Sequential(MODEL[0], nn.Sigmoid(), MODEL[2]), "op 2 was relu, but is now sigmoid"),
        (nn.Sequential(*MODEL, nn.Tanh()), "op 4 was cross_entropy, but is now tanh"),
    ],
)
def test_a_model_file_of_version_1_knows_its_ops(model, message):
    truestep.load_model(VERSION_1 / MODEL_FILE, nn.Sequential(*MODEL))
    with pytest.raises(UsageError, match=message):
        truestep.load_model(VERSION_1 / MODEL_FILE, model)


def test_files_of_version_2_are_still_read(tmp_path):
    """Never write these files again: they stand for those that users have."""
    shutil.copytree(VERSION_2, tmp_path, dirs_exist_ok=True)
    middle = nn.LayerNorm(3, eps=0.01), nn.GELU(), nn.Dropout(0.2), lambda x: 2 * x + TABLE
    model = nn.Sequential(nn.Linear(2, 3), *middle, nn.Linear(3, 2))
    (tmp_path / "new.tsv").write_text("km\tage\n190.000\t9\n5.000\t1\n")
    loaded = truestep.load_model(tmp_path / MODEL_FILE, model)
    assert list(loaded.predict(tmp_path / "new.tsv")) == ["02", "01"]
    data, config = load_data(tmp_path / "cars.tsv", "group"), CONFIG.with_epochs(12)
    longer = truestep.train(model, data, config=config, out=tmp_path, resume=True)
    assert longer.notes[0].endswith("after step 20")
    assert [row["epoch"] for row in longer.history] == list(range(1, 13))
    assert [row["step"] for row in longer.log] == list(range(2, 25, 2))
