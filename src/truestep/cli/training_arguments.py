"""The arguments that name a data file, a config and an MLP."""

import os
from pathlib import Path
from typing import Annotated, Any, cast

from truestep.cli.arguments import Several, option, pairs
from truestep.core.errors import UsageError
from truestep.reports.terminal import printable
from truestep.training.config import PRESETS, TrainingConfig
from truestep.training.data import Dataset, load_data
from truestep.training.mlp import HIDDEN
from truestep.training.settings import Digits, whole

Label = Annotated[str | None, option("--label", "COLUMN", "The column to predict.")]
Task = Annotated[
    str | None, option("--task", "T", "classification or regression, if the labels are in doubt.")
]
Ignored = Annotated[Several, option("--ignore", "COLUMN", "Leave out a column.")]
Decimal = Annotated[str | None, option("--decimal", "MARK", "'.' or ',', if it is in doubt.")]
Encoding = Annotated[str | None, option("--encoding", "NAME", "That of DATA, such as cp1252.")]
ConfigPath = Annotated[Path | None, option("--config", "FILE", "Settings, in TOML or JSON.")]
Preset = Annotated[str | None, option("--preset", "P", f"One of {', '.join(PRESETS)}.")]
Changes = Annotated[
    Several, option("--set", "KEY=VALUE", "A setting, as in epochs=20 or optimizer.kind=sgd.")
]
Hidden = Annotated[
    str | None,
    option("--hidden", "N,N,...", "The hidden layers' widths, or none. Default: 128,64."),
]
DeviceName = Annotated[str, option("--device", "D", "cpu, cuda or cuda:N. Default: cpu.")]


def chosen_config(path: Path | None, preset: str | None, changes: Several) -> TrainingConfig:
    """The preset, under the file, under each --set."""
    base = TrainingConfig.preset("default" if preset is None else preset)
    config = base if path is None else TrainingConfig.load(path, preset)
    nested = _nested(pairs(changes, "--set"))
    optimizer = nested.get("optimizer")
    if isinstance(optimizer, dict) and isinstance(options := optimizer.get("options"), dict):
        is_same = optimizer.get("kind", config.optimizer.kind) == config.optimizer.kind
        optimizer["options"] = {**(config.optimizer.options if is_same else {}), **options}
    try:
        return config.updated(nested)
    except UsageError as error:
        raise UsageError(f"--set: {error}") from None


def chosen_data(
    path: Path,
    label: str | None,
    task: str | None,
    ignore: Several,
    decimal: str | None,
    encoding: str | None,
    *,
    quiet: bool = False,
) -> Dataset:
    """Prints what the reader skipped or assumed, unless it is `quiet`."""
    if label is None:
        raise UsageError("name the column to predict, with --label COLUMN")
    rows = load_data(
        path, label, task=cast(Any, task), ignore=ignore or (), decimal=decimal, encoding=encoding
    )
    for note in () if quiet else rows.notes:
        print(printable(note))
    return rows


def hidden_widths(text: str | None) -> tuple[int, ...]:
    if text is None:
        return HIDDEN
    if text.strip().lower() in ("", "none"):
        return ()
    return tuple(whole()("each width of --hidden", each) for each in text.split(","))


def require_apart(path: Path | None, *others: Path | None) -> None:
    """An output must be none of the files that the command reads, or writes besides."""
    if path and os.path.realpath(path) in map(os.path.realpath, filter(None, others)):
        raise UsageError(f"cannot write {path}: the command needs that file itself")


def _nested(flat: dict[str, str]) -> dict[str, Any]:
    tree: dict[str, Any] = {}
    for key, text in flat.items():
        *parents, name = key.split(".")
        table = tree
        for parent in parents:
            if not isinstance(table := table.setdefault(parent, {}), dict):
                raise UsageError(f"--set gives both {parent} and {key}")
        if name in table:
            raise UsageError(f"--set gives both {key} and a part of it")
        table[name] = Digits(text)
    return tree
