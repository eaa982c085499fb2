"""The training config: its defaults, checks, setters, files and memory estimate."""

import json
import pickle
from dataclasses import fields
from fractions import Fraction as F
from pathlib import Path

import numpy as np
import pytest

from truestep import UsageError
from truestep.impl.optim import schedules
from truestep.training import (
    EarlyStopping,
    LRSchedule,
    MemoryBudgetError,
    OptimizerConfig,
    RegularizationConfig,
    TrainingConfig,
)

DEFAULT = TrainingConfig()
VERSION_1 = Path(__file__).parent / "version1"
UNUSUAL = TrainingConfig.from_dict(
    {
        "epochs": 7,
        "optimizer": {
            "kind": "lbfgs",
            "learning_rate": "1/3",
            "weight_decay": "0.1000000000000000000000000001",
            "options": {"history_size": 5, "line_search_fn": "strong_wolfe", "max_eval": None},
        },
        "lr_schedule": {"kind": "one_cycle", "max_lr": 2, "pct_start": 0.3, "total_steps": 50},
        "regularization": {"gradient_clip": None, "mixup_alpha": 0.4},
        "early_stopping": {"monitor": "train_accuracy"},
        "seed": None,
        "checkpoint_dir": "küche\\runs",
        "memory_budget_mb": 64,
    }
)


def values(settings):
    return [getattr(settings, each.name) for each in fields(settings)]


def test_presets():
    adamw = OptimizerConfig()
    assert values(adamw) == ["adamw", *map(F, [".001", ".9", ".9", ".999", "1e-8", ".01"]), {}]
    cosine = LRSchedule("cosine_annealing_warmup", warmup_steps=100, min_lr="1e-6", t_max=100)
    usual, stopping = RegularizationConfig(), EarlyStopping()
    assert values(usual) == [F(1, 10), F(1, 10), 1, None]
    assert values(RegularizationConfig.none()) == [0, 0, None, None]
    assert values(RegularizationConfig.light()) == [F(1, 20), F(1, 20), 1, None]
    assert values(RegularizationConfig.strong()) == [F(3, 10), F(1, 5), F(1, 2), F(1, 5)]
    assert values(stopping) == ["val_loss", 10, F(1, 10000), False]
    assert values(EarlyStopping.val_accuracy(3)) == ["val_accuracy", 3, F(1, 10000), True]
    parts, rest = [adamw, cosine, usual], [100, 1, False, None]
    assert values(DEFAULT) == [100, 32, *parts, stopping, F(1, 10), 42, None, 10, *rest]
    assert values(TrainingConfig.quick()) == [10, 64, *parts, None, 0, 42, None, 5, *rest]
    assert values(TrainingConfig.thorough()) == [
        *(200, 32, adamw.with_learning_rate("1e-4")),
        cosine.updated({"warmup_steps": 500, "min_lr": "1e-7", "t_max": 200}),
        *(RegularizationConfig.strong(), stopping.with_patience(20), F(15, 100)),
        *(42, None, 5, 50, 1, True, None),
    ]
    assert OptimizerConfig.sgd(0.5) == adamw.updated({"kind": "sgd", "learning_rate": 0.5})
    assert OptimizerConfig.adam(0.001) == adamw.with_kind("adam")
    assert OptimizerConfig.sgd_momentum(1, 0.5).arguments()["momentum"] == F(1, 2)
    assert OptimizerConfig.sgd(1).arguments()["momentum"] == 0
    assert DEFAULT.with_accumulation_steps(4).effective_batch_size == 128


def test_each_setter_changes_its_field_alone_in_a_copy():
    other = UNUSUAL.updated(
        {"batch_size": 5, "val_split": 0, "checkpoint_interval": 2, "log_interval": 3}
        | {"accumulation_steps": 2, "mixed_precision": True}
    )
    for at, (field, value) in enumerate(zip(fields(other), values(other), strict=True)):
        changed = getattr(DEFAULT, f"with_{field.name}")(value)
        assert value != values(DEFAULT)[at] and f"with_{field.name}" in dir(DEFAULT)
        assert values(changed) == [*values(DEFAULT)[:at], value, *values(DEFAULT)[at + 1 :]]
    with pytest.raises(AttributeError, match="with_epoch"):
        DEFAULT.with_epoch(3)
    assert pickle.loads(pickle.dumps(other)) == other and len({other, DEFAULT, DEFAULT}) == 2


def test_a_new_kind_drops_what_belonged_to_the_old_one():
    assert UNUSUAL.optimizer.with_kind("adam").options == {}
    assert DEFAULT.with_lr_schedule({"kind": "constant"}).lr_schedule == LRSchedule()
    assert DEFAULT.with_lr_schedule({"t_max": 5}).lr_schedule.warmup_steps == 100
    assert EarlyStopping().with_monitor("val_accuracy").mode_max
    assert TrainingConfig.quick().with_early_stopping({"patience": 2}).early_stopping.patience == 2


def test_a_schedule_of_the_optimizers_will_do():
    schedule = DEFAULT.with_lr_schedule(schedules.StepDecay(2, 0.1)).lr_schedule
    assert schedule == LRSchedule("step_decay", step_size=2, gamma="1/10")
    assert schedule.get_lr(1, step=0, epoch=5) == pytest.approx(0.01)


def test_numbers_mean_their_digits(tmp_path):
    for given in (0.1, np.float32(0.1), "0.1", "1/10", F(1, 10)):
        assert DEFAULT.with_val_split(given).val_split == F(1, 10)
    digits = "0.12345678901234567890123456789"
    texts = {"a.toml": f"val_split = {digits}", "a.json": f'{{"val_split": {digits}}}'}
    for name, text in texts.items():
        (tmp_path / name).write_text(text)
        assert TrainingConfig.load(tmp_path / name).val_split == F(digits)


@pytest.mark.parametrize("name", ["c.toml", "c.json"])
@pytest.mark.parametrize("preset", ["default", "quick", "thorough", None])
def test_round_trip(tmp_path, name, preset):
    config = TrainingConfig.preset(preset) if preset else UNUSUAL
    config.save(tmp_path / name)
    assert TrainingConfig.load(tmp_path / name) == config
    assert "version" in (tmp_path / name).read_text("utf-8").splitlines()[name == "c.json"]


@pytest.mark.parametrize("name", ["config.toml", "config.json"])
def test_version_1_is_still_read(name):
    config = TrainingConfig.load(VERSION_1 / name)
    assert (config.epochs, config.optimizer.learning_rate, config.seed) == (2, F(1, 30), 7)
    assert config.optimizer.options == {"amsgrad": True} and config.memory_budget_mb is None


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_from_windows_on_a_preset(tmp_path, encoding):
    (tmp_path / "c.toml").write_bytes('preset = "quick"\r\nepochs = 3\r\n'.encode(encoding))
    assert TrainingConfig.load(tmp_path / "c.toml") == TrainingConfig.quick().with_epochs(3)
    with pytest.raises(UsageError, match="names the preset 'quick', but 'thorough' was chosen"):
        TrainingConfig.load(tmp_path / "c.toml", "thorough")


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ({"epochs": 0}, "epochs must be a whole number, at least 1, not 0"),
        ({"epochs": 2.5}, "epochs must be a whole number"),
        ({"epochs": True}, "epochs must be a number"),
        ({"batch_size": 8193}, "batch_size must be at most 8192"),
        ({"val_split": 1.5}, "val_split must be from 0 to 1, not 1.5"),
        ({"val_split": float("nan")}, "val_split must be a finite number"),
        ({"seed": -1}, "seed must be a whole number, at least 0"),
        ({"checkpoint_dir": 3}, "must be the path of a folder"),
        ({"checkpoint_interval": 0}, "checkpoint_interval must be"),
        ({"log_interval": 0}, "log_interval must be"),
        ({"accumulation_steps": 0}, "accumulation_steps must be"),
        ({"mixed_precision": "yes"}, "must be true or false"),
        ({"memory_budget_mb": -1}, "memory_budget_mb must be"),
        ({"epoch": 3}, "unknown key 'epoch'; did you mean 'epochs'"),
        ({"dropout": 0}, "unknown key 'dropout'; did you mean 'dropout' in regularization"),
        ({"version": 2}, "version 2, from a newer truestep"),
        ({"preset": "fast"}, "unknown preset 'fast'"),
        ({"optimizer": "adam"}, "optimizer must be a table"),
        ({"optimizer": {"lr": 1}}, "in optimizer: unknown key 'lr'; did you mean 'learning_rate'"),
        ({"optimizer": {"kind": "adamm"}}, "did you mean 'adam'"),
        ({"optimizer": {"learning_rate": 0, "momentum": 2}}, "learning_rate must be above 0"),
        ({"optimizer": {"learning_rate": "1e999"}}, "too large"),
        ({"optimizer": {"momentum": 1.1}}, "momentum must be from 0 to 1"),
        ({"optimizer": {"kind": "sgd", "beta1": 1}}, "beta1 must be at least 0 and below 1"),
        ({"optimizer": {"beta2": -1}}, "beta2 must be at least 0"),
        ({"optimizer": {"epsilon": 0}}, "epsilon must be above 0"),
        ({"optimizer": {"weight_decay": -1}}, "weight_decay must be at least 0"),
        ({"optimizer": {"options": {"amsgard": True}}}, "did you mean 'amsgrad'"),
        ({"optimizer": {"options": {"lr": 1}}}, "set learning_rate"),
        ({"optimizer": {"kind": "sgd", "options": {"nesterov": True}}}, "sgd_momentum has"),
        ({"optimizer": {"kind": "schedule_free_sgd", "momentum": 1}}, "above 0 and below 1"),
        ({"lr_schedule": {"t_max": 0}}, "t_max must be"),
        ({"lr_schedule": {"min_lr": -1}}, "min_lr must be at least 0"),
        ({"lr_schedule": {"gamma": 1}}, "cosine_annealing_warmup takes no gamma"),
        ({"lr_schedule": {"kind": "step_decay", "gamma": 1}}, "needs step_size"),
        ({"lr_schedule": {"kind": "exponential_decay", "gamma": 0}}, "gamma must be above 0"),
        ({"lr_schedule": {"kind": "one_cycle", "pct_start": 2}}, "pct_start must be at most 1"),
        ({"regularization": {"dropout": 2}}, "dropout must be from 0 to 1"),
        ({"regularization": {"label_smoothing": -1}}, "label_smoothing must be from 0 to 1"),
        ({"regularization": {"gradient_clip": 0}}, "gradient_clip must be above 0"),
        ({"regularization": {"mixup_alpha": float("nan")}}, "must be a finite number"),
        ({"early_stopping": {"monitor": "val_los"}}, "did you mean 'val_loss'"),
        ({"early_stopping": {"min_delta": -1}}, "min_delta must be at least 0"),
    ],
)
def test_a_wrong_setting_is_named_with_its_file(tmp_path, data, message):
    (tmp_path / "c.json").write_text(json.dumps(data))
    with pytest.raises(UsageError, match=f"c.json: .*{message}"):
        TrainingConfig.load(tmp_path / "c.json")


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("c.toml", b"\nepochs = ", "not valid TOML: Invalid value"),
        ("c.toml", b"epochs = 1\n# \xfc", "line 2 is not UTF-8"),
        ("c.toml", b"val_split = 1e999999999", "more than five digits"),
        ("c.toml", b"#" * (2**20 + 1), "larger than 1 MB"),
        ("c.json", b'{"epochs": 1, "epochs": 2}', "'epochs' is given twice"),
        ("c.json", b"[" * 100_000, "not valid JSON"),
        ("c.toml", b"", "it is empty"),
        ("c.json", b"[]", "must be a table"),
        ("c.yaml", b"epochs: 1", "ends in .toml or .json"),
    ],
    ids=lambda each: str(each)[:20],
)
def test_a_file_that_is_no_config(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(UsageError, match=message):
        TrainingConfig.load(tmp_path / name)


def test_improvement():
    low, high = EarlyStopping(min_delta=0.25), EarlyStopping.val_accuracy(1).with_min_delta(0.25)
    assert [low.is_improvement(x, 1) for x in (0.5, 0.75, np.nan)] == [True, False, False]
    assert [high.is_improvement(x, 0.5) for x in (1, 0.75, np.nan)] == [True, False, False]


def test_clipping_gives_the_norm_whenever_it_is_set():
    grads = [np.array([3.0, 4.0])]
    assert RegularizationConfig.none().apply_gradient_clip(grads) is None
    assert RegularizationConfig(gradient_clip=10).apply_gradient_clip(grads) == 5
    assert RegularizationConfig().apply_gradient_clip(grads) == 5
    assert grads[0] == pytest.approx([0.6, 0.8])


@pytest.mark.parametrize(
    ("optimizer", "dtype", "megabytes"),
    [
        *((kind, "float32", 19) for kind in ("adam", "adamw", "schedule_free_adamw")),
        *((kind, "float32", 15) for kind in ("rmsprop", "sgd_momentum", "adagrad")),
        ("sgd", "float32", 10),
        ({"kind": "sgd_momentum", "momentum": 0}, "float32", 10),
        ("adamw", "float64", 38),
        ("adamw", "bfloat16", 10),
        ("adamw", "bfloat16+kahan", 12),
        ("adamw", "bfloat16+state=float32", 15),
        ("adamw", "binary128", 76),
        ("lbfgs", "float32", 944),
        ({"options": {"amsgrad": True}}, "float32", 24),
    ],
)
def test_memory_estimate(optimizer, dtype, megabytes):
    config = DEFAULT.with_optimizer({"kind": optimizer} if type(optimizer) is str else optimizer)
    assert config.estimate_memory_mb(1_000_000, 768, dtype) == megabytes


def test_memory_budget():
    assert DEFAULT.with_memory_budget_mb(19).check_memory_budget(1_000_000, 768) == 19
    with pytest.raises(MemoryBudgetError) as caught:
        DEFAULT.with_memory_budget_mb(18).check_memory_budget(1_000_000, 768)
    error = pickle.loads(pickle.dumps(caught.value))
    assert (error.required_mb, error.allowed_mb) == (19, 18)


def test_mixed_precision_keeps_a_float32_copy():
    mixed = DEFAULT.with_mixed_precision(True)
    for dtype, compute, scales in [("fp32", "float16", True), ("bf16", "bfloat16", False)]:
        recipe = mixed.recipe(dtype)
        assert (recipe.storage.name, recipe.compute.name) == ("float32", compute)
        assert recipe.loss_scaling == scales
    assert mixed.recipe("fp16") == mixed.recipe("fp16+mixed") == DEFAULT.recipe("fp16+mixed")
    for dtype in ("float64", "bf16+kahan"):
        with pytest.raises(UsageError, match="set mixed_precision=false"):
            mixed.recipe(dtype)


@pytest.mark.parametrize("suffix", ["toml", "json"])
def test_an_option_of_several_numbers_is_exact_and_can_be_saved(suffix, tmp_path):
    optimizer = {"kind": "adafactor", "options": {"eps": "none, 1/3", "beta2_decay": -0.1}}
    config = TrainingConfig().with_optimizer(optimizer)
    assert config.optimizer.arguments()["eps"] == (None, F(1, 3))
    assert OptimizerConfig("rprop").arguments()["etas"] == (F(1, 2), F(6, 5))
    config.save(path := tmp_path / f"config.{suffix}")
    assert TrainingConfig.load(path) == config
