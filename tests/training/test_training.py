"""Each field of the config changes what it should, and a step is the one that torch takes."""

import logging
import tracemalloc
from dataclasses import fields
from fractions import Fraction

import numpy as np
import pytest

import truestep
from truestep import UsageError, nn, rationals
from truestep.impl import optim
from truestep.training import MLP, MemoryBudgetError, RegularizationConfig, TrainingConfig
from truestep.training.batches import BatchLoader
from truestep.training.data import load_digits
from truestep.training.learner import Learner
from truestep.training.optimizer_config import KINDS
from truestep.training.problem import PreparedData, Problem

_rng = np.random.default_rng(0)
X = _rng.normal(size=(40, 3)) * [1, 10, 100] + [5, 0, -300]
Y = (X[:, 0] - 5 + X[:, 1] / 10 > 0).astype(int)
PLAIN = TrainingConfig.from_dict(
    {
        "epochs": 2,
        "batch_size": 8,
        "optimizer": {"kind": "sgd", "learning_rate": 0.125, "weight_decay": 0},
        "lr_schedule": {"kind": "constant"},
        "regularization": RegularizationConfig.none(),
        "early_stopping": None,
        "val_split": 0.2,
        "log_interval": 1,
    }
)
MODEL = MLP(3, 2, [4])


def run(dtype="float64", model=MODEL, **changes):
    return truestep.train(model, X, Y, PLAIN.updated(changes), dtype=dtype)


def weights(state):
    state = getattr(getattr(state, "model", None), "state", state)
    return np.concatenate([np.ravel(each).astype(float) for each in state.values()])


def parts(dtype="float64", model=MODEL, **changes):
    problem = Problem(model, X, Y, PLAIN.updated(changes))
    recipe = problem.config.recipe(dtype)
    learner = Learner(problem.init(recipe), problem.config, recipe, problem.seed)
    return BatchLoader(PreparedData(problem, recipe.compute), recipe.compute), learner


def test_each_field_has_a_test_here():
    for kind in (TrainingConfig, RegularizationConfig):
        names = {each.name for each in fields(kind)} - {"regularization"}
        assert not [x for x in names if not any(y.startswith(f"test_{x}") for y in globals())]


def test_epochs():
    short, long = run(epochs=2), run(epochs=3)
    assert len(short.history) == 2 and long.history[:2] == short.history
    assert long.metrics == long.history[2] and long.stop_reason == "epochs"


def test_batch_size():
    assert [run(batch_size=x).metrics["step"] for x in (8, 10, 100)] == [8, 8, 2]
    loader, _ = parts(batch_size=10)
    assert [loader.batches(step)[0].count for step in range(5)] == [10, 10, 10, 2, 10]


@pytest.mark.parametrize("kind", KINDS)
def test_optimizer_of_each_kind_learns(kind):
    rate = 1 if kind == "lbfgs" or ("sgd" in kind and kind != "sgd_momentum") else 0.1
    rate = {"adadelta": 100, "lamb": 0.05}.get(kind, rate)
    options = {"line_search_fn": "strong_wolfe"} if kind == "lbfgs" else {}
    optimizer = {"kind": kind, "learning_rate": rate, "options": options}
    result = run(optimizer=optimizer, epochs=12, batch_size=32 if kind == "lbfgs" else 8)
    assert result.metrics["train_loss"] < 0.4 and result.metrics["train_accuracy"] > 0.9


@pytest.mark.parametrize(
    ("kind", "change"),
    [
        *((kind, {"learning_rate": 0.25}) for kind in KINDS),
        *((kind, {"weight_decay": 0.5}) for kind in KINDS if kind != "rprop"),
        *((kind, {"momentum": 0.5}) for kind in KINDS if "sgd_" in kind or "_sgd" in kind),
        *((x, {y: 0.5}) for x in KINDS if "adam" in x for y in ("beta1", "beta2", "epsilon")),
        *((kind, {"epsilon": 0.5}) for kind in ("adagrad", "rmsprop")),
        ("sgd_momentum", {"options": {"nesterov": True}}),
        ("rmsprop", {"options": {"momentum": 0.5}}),
        ("adagrad", {"options": {"lr_decay": 1}}),
        ("lbfgs", {"options": {"history_size": 1}}),
        ("rprop", {"options": {"etas": "[0.25, 2]"}}),
        ("ademamix", {"options": {"betas": (0.9, 0.999, 0.5)}}),
        ("adafactor", {"options": {"eps": ["none", 2]}}),
        ("muon", {"options": {"adjust_lr_fn": "match_rms_adamw"}}),
        ("schedule_free_adamw", {"options": {"warmup_steps": 3}}),
    ],
    ids=str,
)
def test_optimizer_settings(kind, change):
    base, other = (run(optimizer={"kind": kind, **x}) for x in ({}, change))
    assert np.abs(weights(base) - weights(other)).max() > 1e-6


@pytest.mark.parametrize("kind", KINDS)
def test_a_setting_of_the_optimizer_acts_or_is_noted(kind):
    given = {"kind": kind} | ({"weight_decay": 0.01} if kind == "rprop" else {})  # the default
    plain = run(epochs=3, optimizer=given)
    assert plain.notes == ()
    for name in ("momentum", "beta1", "beta2", "epsilon", "weight_decay"):
        changed = run(epochs=3, optimizer=given | {name: 0.5})
        note = f"the setting optimizer.{name} has no effect, since {kind} does not read it"
        assert changed.notes == (note,) * (changed.model.state == plain.model.state)


@pytest.mark.parametrize("dtype", ["float64", "float16+mixed"])
def test_muon_leaves_all_but_matrices_to_adamw(dtype):
    def after_a_step(kind):
        loader, learner = parts(dtype, optimizer={"kind": kind, "beta2": 0.5, "weight_decay": 0.5})
        if learner.scaler:
            learner.scaler = optim.LossScaler(4.0)
        before, gradients = learner.state.copy(), learner.gradients(loader.batches(0))
        assert learner.apply(gradients, 0).stepped
        return before, gradients.arrays, learner.state

    (before, grads, muon), (_, _, adamw) = map(after_a_step, ("muon", "adamw"))
    assert {each.ndim for each in grads.values()} == {1, 2}
    for name, grad in grads.items():
        expected = np.array((before if grad.ndim == 2 else adamw)[name])
        if grad.ndim == 2:
            optim.Muon([expected], 0.125, momentum=0.9, weight_decay=0.5).step([grad])
        assert np.array_equal(muon[name], expected)


def test_regularisation_that_has_no_effect_is_noted():
    settings = {"dropout": 0.5, "label_smoothing": 0.5}
    assert run(regularization=settings).notes == ()
    notes = truestep.train(MLP(3, 1, []), X, X[:, 0], PLAIN.with_regularization(settings)).notes
    assert [each.split()[2] for each in notes] == [f"regularization.{x}" for x in settings]


def test_schedule_free_hands_over_its_average_and_is_not_disturbed():
    optimizer = {"kind": "schedule_free_sgd", "momentum": 0.75}
    loader, learner = parts(optimizer=optimizer)
    for step in range(8):
        learner.step(loader.batches(step), 0)
    iterates = [each["z"] for each in learner.optimizer.state_dict()["state"].values()]
    y, z = weights(learner.state), np.concatenate([each.ravel() for each in iterates])
    result = run(optimizer=optimizer)
    assert result.model.state == learner.result()
    assert weights(result) == pytest.approx((y - 0.25 * z) / 0.75, abs=1e-14)


def test_lbfgs_reaches_the_ridge_solution():
    optimizer = {"kind": "lbfgs", "learning_rate": 1, "weight_decay": 0.5}
    optimizer["options"] = {"line_search_fn": "strong_wolfe", "tolerance_change": 0}
    config = PLAIN.updated({"optimizer": optimizer, "val_split": 0, "accumulation_steps": 5})
    x, y = (X - X.mean(0)) / X.std(0), Y - 0.5
    result = truestep.train(nn.Linear(3, 1, False), x, y, config, dtype="f64", standardize=False)
    expected = np.linalg.solve(2 * x.T @ x / 40 + 0.5 * np.eye(3), 2 * x.T @ y / 40)
    assert weights(result) == pytest.approx(expected, abs=1e-6)


def test_lr_schedule():
    def rates(**schedule):
        return [row["lr"] * 8 for row in run(lr_schedule=schedule).log]

    assert rates() == [1] * 8
    assert rates(kind="linear_warmup", warmup_steps=4) == [0, 0.25, 0.5, 0.75, 1, 1, 1, 1]
    assert rates(kind="exponential_decay", gamma=0.5) == [1] * 4 + [0.5] * 4
    assert rates(kind="step_decay", step_size=1, gamma=0.25) == [1] * 4 + [0.25] * 4
    assert rates(kind="cosine_annealing", min_lr=0, t_max=2) == [1] * 4 + [0.5] * 4
    warm = rates(kind="cosine_annealing_warmup", warmup_steps=2, min_lr=0, t_max=2)
    assert warm == [0, 0.5, 1, 1] + [0.5] * 4
    cycle = rates(kind="one_cycle", max_lr=0.375, pct_start=0.5, total_steps=4)
    assert cycle == pytest.approx([1, 2, 3, 1.505] + [0.01] * 4)
    at_rest = run(lr_schedule={"kind": "linear_warmup", "warmup_steps": 9}, batch_size=32, epochs=1)
    assert at_rest.model.state == parts()[1].state


def test_a_rate_of_a_tenth_is_not_a_double_in_binary128():
    loader, learner = parts("binary128", optimizer={"learning_rate": 0.1})
    before = rationals(learner.state)["2.bias"][0]
    grad = rationals(learner.step(loader.batches(0), 0).gradients.arrays)["2.bias"][0]
    assert abs(rationals(learner.state)["2.bias"][0] - (before - grad / 10)) < Fraction(1, 2**110)


class Handmade(nn.Module):
    def __init__(self):
        self.first, self.second = (nn.Parameter(x, nn.normal()) for x in ((3, 50), (50, 2)))

    def forward(self, x):
        return (x @ self.first).tanh() @ self.second


@pytest.mark.parametrize("model", [MLP(3, 2, [50]), Handmade()], ids=["mlp", "handmade"])
def test_dropout(model):
    loader, learner = parts(model=model, regularization={"dropout": 0.25}, batch_size=32)
    nodes = [learner.gradients(loader.batches(x), keep=True).runs[0].nodes for x in (0, 1)]
    (mask,), (later,) = ([x.value for x in each if x.op == "random_mask"] for each in nodes)
    assert mask.shape == (32, 50) and 0.7 < mask.mean() < 0.8 and (mask != later).any()
    result = run(model=model, regularization={"dropout": 1})
    first, *_ = result.model.state
    assert np.array_equal(result.model.state[first], learner.state[first])


def test_a_model_with_its_own_dropout_gets_no_more():
    model = nn.Sequential(nn.Linear(3, 4), nn.Dropout(0.5), nn.Linear(4, 2))
    one, other = (run(model=model, regularization={"dropout": p}) for p in (0, 0.5))
    assert one.model.state == other.model.state


def test_label_smoothing():
    def bias_gradient(smoothing):
        loader, learner = parts(regularization={"label_smoothing": smoothing}, batch_size=32)
        return learner.gradients(loader.batches(0)).arrays["2.bias"], loader.problem.train_rows

    (sharp, rows), (smooth, _) = bias_gradient(0), bias_gradient(0.25)
    assert Y[rows].mean() != 0.5
    assert smooth[1] - sharp[1] == pytest.approx(0.25 * (Y[rows].mean() - 0.5))


def test_gradient_clip():
    start = weights(parts()[1].state)
    free, held = (
        run(regularization={"gradient_clip": limit}, batch_size=32, epochs=1)
        for limit in (None, 0.01)
    )
    assert np.linalg.norm(weights(held) - start) == pytest.approx(0.125 * 0.01)
    assert np.linalg.norm(weights(free) - start) == pytest.approx(0.125 * held.log[0]["grad_norm"])


def test_mixup_alpha():
    def shares(alpha):
        loader, _ = parts(regularization={"mixup_alpha": alpha})
        return np.array([loader.batches(step)[0].inputs[4] for step in range(40)])

    assert np.median(np.abs(shares(0.05) - 0.5)) > 0.49 and np.abs(shares(500) - 0.5).max() < 0.1
    assert run(regularization={"mixup_alpha": 1}).model.state != run().model.state


def test_steps_agree_with_torch_under_all_regularisation():
    torch = pytest.importorskip("torch")
    settings = {"dropout": 0.25, "label_smoothing": 0.1, "gradient_clip": 0.2, "mixup_alpha": 1}
    optimizer = {"kind": "adamw", "weight_decay": 0.1}
    loader, learner = parts(
        regularization=settings, optimizer=optimizer, batch_size=7, accumulation_steps=3
    )
    params = [torch.tensor(each, requires_grad=True) for each in learner.state.values()]
    theirs, f = torch.optim.AdamW(params, 0.125, weight_decay=0.1), torch.nn.functional
    for step in range(6):
        batches = loader.batches(step)
        runs, total = learner.apply(learner.gradients(batches, keep=True), 0).gradients.runs, 0
        for batch, each in zip(batches, runs, strict=True):
            (mask,) = (torch.tensor(x.value) for x in each.nodes if x.op == "random_mask")
            (x, y, x2, y2), share = map(torch.tensor, batch.inputs[:4]), batch.inputs[4]
            hidden = f.linear(share * x + (1 - share) * x2, *params[:2]).relu() * mask / 0.75
            targets = share * f.one_hot(y, 2).double() + (1 - share) * f.one_hot(y2, 2).double()
            logits = f.linear(hidden, *params[2:])
            total = total + f.cross_entropy(logits, targets, label_smoothing=0.1, reduction="sum")
        theirs.zero_grad()
        (total / sum(batch.count for batch in batches)).backward()
        norm = torch.cat([each.grad.ravel() for each in params]).norm()
        for each in params:
            each.grad *= min(1, 0.2 / norm)
        theirs.step()
    expected = torch.cat([each.detach().ravel() for each in params]).numpy()
    assert weights(learner.state) == pytest.approx(expected, abs=1e-9)


@pytest.mark.parametrize(
    "settings",
    [
        {"monitor": "val_loss", "patience": 2, "min_delta": 0.02},
        {"monitor": "val_loss", "patience": 4, "min_delta": 0.05},
        {"monitor": "train_loss", "patience": 1, "min_delta": 0.01},
        {"monitor": "val_accuracy", "patience": 3},
        {"monitor": "train_accuracy", "patience": 2},
        {"monitor": "train_loss", "patience": 2, "mode_max": True},
    ],
    ids=str,
)
def test_early_stopping(settings):
    result, rule = run(epochs=99, early_stopping=settings), {"min_delta": 1e-4, **settings}
    sign = 1 if rule.get("mode_max", "accuracy" in rule["monitor"]) else -1
    best, kept = -np.inf, 0
    for row in result.history:
        assert row["epoch"] - kept <= rule["patience"]
        if sign * row[rule["monitor"]] > best + rule["min_delta"]:
            best, kept = sign * row[rule["monitor"]], row["epoch"]
    assert result.stop_reason == "early_stopping" and len(result.history) == kept + rule["patience"]
    assert result.metrics["epoch"] == kept and result.model.state == run(epochs=kept).model.state


def test_early_stopping_with_nothing_to_monitor():
    result = run(val_split=0, early_stopping={"patience": 1})
    assert result.stop_reason == "epochs" and "early stopping is off" in result.notes[0]
    with pytest.raises(UsageError, match="monitors val_accuracy, but there are no classes"):
        truestep.train(MLP(3, 1), X, X[:, 0], {"early_stopping": {"monitor": "val_accuracy"}})


def test_val_split():
    for share, rows in [(0, 40), (0.1, 36), ("1/3", 26)]:
        result = run(val_split=share)
        assert (result.train_rows, result.val_rows) == (rows, 40 - rows)
        assert ("val_loss" in result.metrics) == bool(share)
    with pytest.raises(UsageError, match="leaves no row of 40 to train on"):
        run(val_split=1)


def test_validation_rows_reach_neither_the_weights_nor_the_scaling():
    held, other = parts()[0].problem.val_rows, X.copy()
    other[held] *= 7
    one, two = (truestep.train(MODEL, x, Y, PLAIN) for x in (X, other))
    assert list(held) != list(range(32, 40)) and one.model.state == two.model.state
    assert one.metrics["val_loss"] != two.metrics["val_loss"]
    assert one.metrics["val_accuracy"] == (one.model.predict(X[held]) == Y[held]).mean()
    loss = -np.log(one.model.probabilities(X[held])[range(8), Y[held]]).mean()
    assert one.metrics["val_loss"] == pytest.approx(loss, rel=1e-5)


def test_seed():
    assert run(seed=1).model.state == run(seed=1).model.state != run(seed=2).model.state
    loaders = [parts(seed=seed, batch_size=32)[0] for seed in (1, 2)]
    assert set(loaders[0].problem.val_rows) != set(loaders[1].problem.val_rows)
    first, second = (loaders[0].batches(epoch)[0].inputs[0][:, 0] for epoch in (0, 1))
    assert list(first) != list(second) and sorted(first) == sorted(second)
    one, other = run(seed=None), run(seed=None)
    assert other.model.state != one.model.state == run(seed=one.config.seed).model.state


@pytest.mark.parametrize("dtype", ["bf16+stochastic", "fp16+mixed", "fp8", "binary128", "e8m40"])
def test_every_format_gets_the_same_order_and_draws(dtype):
    def drawn(dtype):
        loader, learner = parts(dtype, regularization={"dropout": 0.5, "mixup_alpha": 1})
        batches = loader.batches(5)
        nodes = learner.gradients(batches, keep=True).runs[0].nodes
        masks = [each.value.tolist() for each in nodes if each.op == "random_mask"]
        x, y, x2, y2, share = batches[0].inputs
        return np.array([x, x2]).astype(float), (masks, list(y), list(y2), share)

    (rows, draws), (expected_rows, expected) = drawn(dtype), drawn("float64")
    assert draws == expected and rows == pytest.approx(expected_rows, rel=1 / 16, abs=2**-10)


def test_checkpoint_dir(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run()
    assert not list(tmp_path.iterdir())
    run(checkpoint_dir="a/b")
    assert [each.name for each in tmp_path.glob("a/b/*")] == ["checkpoint.safetensors"]


@pytest.mark.parametrize(("interval", "steps"), [(2, [8, 16, 20]), (3, [12, 20])])
def test_checkpoint_interval(tmp_path, interval, steps):
    seen, path = {}, tmp_path / "checkpoint.safetensors"
    config = PLAIN.with_epochs(5).with_checkpoint_interval(interval)

    def watch(step, total, news):
        if path.exists():
            seen.setdefault(path.read_bytes(), step)

    truestep.train(MODEL, X, Y, config, out=tmp_path, progress=watch)
    assert list(seen.values()) == steps


def test_log_interval(caplog):
    with caplog.at_level(logging.INFO, "truestep.training"):
        result = run(log_interval=3)
    assert result.log == run().log[2::3] and [row["step"] for row in result.log] == [3, 6]
    starts = [each.split(",")[0] for each in caplog.messages]
    assert starts[:4] == ["step 3", "epoch 1", "step 6", "epoch 2"]


def test_accumulation_steps():
    parted, whole = run(batch_size=7, accumulation_steps=3), run(batch_size=21)
    assert parted.metrics["step"] == 4 and run(batch_size=7).metrics["step"] == 10
    assert weights(parted) == pytest.approx(weights(whole), abs=1e-14)


@pytest.mark.parametrize(("dtype", "scales"), [("float16", True), ("bfloat16", False)])
def test_mixed_precision(dtype, scales):
    slow = {"optimizer": {"learning_rate": 1e-5}}
    pure, mixed = (run(dtype, mixed_precision=flag, **slow) for flag in (False, True))
    assert mixed.model.state.format.name == "float32" and ("loss_scale" in mixed.log[0]) == scales
    start = weights(parts("float32")[1].state)
    moved = weights(run("float32", **slow)) - start
    assert weights(mixed) - start == pytest.approx(moved, abs=0.1 * np.abs(moved).max())
    assert (weights(pure) == weights(parts(dtype)[1].state)).mean() > 0.8


def test_an_overflow_skips_the_step_and_lowers_the_scale():
    def loss(prediction, target):
        return 1000 * prediction.cross_entropy(target)

    config = PLAIN.updated({"epochs": 4, "optimizer": {"learning_rate": 1e-4}})
    result = truestep.train(MODEL, X, Y, config, dtype="fp16+mixed", loss=loss)
    assert 0 < result.skipped_steps < 16 and np.isfinite(weights(result)).all()
    assert result.log[-1]["loss_scale"] == 2 ** (15 - result.skipped_steps)


def test_memory_budget_mb():
    run(memory_budget_mb=1)
    tracemalloc.start()
    with pytest.raises(MemoryBudgetError, match="about 461 MB, but memory_budget_mb is 400 MB"):
        run(model=MLP(3, 2, [5000, 5000]), memory_budget_mb=400)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 2**20
    with pytest.raises(MemoryBudgetError, match="this machine's memory"):
        run(model=MLP(3, 2, [10**8, 10**8]))


def test_a_run_that_diverges_ends():
    config = PLAIN.updated({"epochs": 99, "optimizer": {"learning_rate": 1000}})
    result = truestep.train(MLP(3, 1, []), X, X[:, 0], config)
    assert result.stop_reason == "diverged" and len(result.history) < 9
    assert result.as_dict()["metrics"]["train_loss"] is None


@pytest.mark.parametrize(
    "seed", [0, *(pytest.param(x, marks=pytest.mark.full) for x in range(1, 5))]
)
def test_the_default_preset_learns_the_digits(seed):
    result = truestep.train(MLP(64, 10), load_digits(), config={"seed": seed})
    assert result.metrics["val_accuracy"] >= 0.95
