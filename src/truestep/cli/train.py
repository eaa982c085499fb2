"""`truestep train` and `predict`, and the arguments that name a data file, a config and an MLP."""

import os
import re
import sys
from pathlib import Path
from typing import Annotated, Any, cast

import typer

from truestep import training
from truestep.cli.arguments import JsonPath, Several, option, pairs, require_apart
from truestep.core.errors import UsageError
from truestep.core.files import require_replaceable, require_writable, write_atomically
from truestep.reports.terminal import printable, progress_bar
from truestep.training.config import PRESETS, TrainingConfig
from truestep.training.data import Dataset, load_data
from truestep.training.models import load_model, metrics_text
from truestep.training.objective import HIDDEN
from truestep.training.problem import default_model
from truestep.training.running import MODEL, OutputFiles
from truestep.training.settings import DecimalText, whole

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

_RUNS = Path("runs")
_ENDINGS = {
    "epochs": "finished after epoch {}",
    "early_stopping": "stopped early after epoch {}",
    "diverged": "diverged in epoch {}: the loss is not finite; try a lower rate or a wider --dtype",
}
# A spreadsheet runs a cell that starts so, unless it is a number or a lone sign.
_FORMULA = re.compile(r"[=@＝＠]|[-+－＋](?!$|[.,]?[0-9][0-9.,]*([eE][-+]?[0-9]+)?$)")
# Some spreadsheets split at a semicolon or a tab, and a formula could follow it.
_NEEDS_QUOTES = re.compile(r'[,;\t"\r\n]')


def train(
    data: Annotated[Path, typer.Argument(metavar="DATA", help="A CSV, TSV or .npz file.")],
    label: Label = None,
    config: ConfigPath = None,
    preset: Preset = None,
    changes: Changes = None,
    hidden: Hidden = None,
    dtype: Annotated[
        str, option("--dtype", "D", "A format, or a recipe such as bf16+kahan. Default: float32.")
    ] = "float32",
    device: DeviceName = "cpu",
    out: Annotated[
        Path | None, option("--out", "DIR", "For the results. Default: a new folder in runs/.")
    ] = None,
    resume: Annotated[bool, typer.Option("--resume", help="Go on from the checkpoint.")] = False,
    task: Task = None,
    ignore: Ignored = None,
    decimal: Decimal = None,
    encoding: Encoding = None,
    json: JsonPath = None,
) -> None:
    """Fit a ReLU MLP to a table, and write the model and its metrics.

    The exit status is 0 if it was trained, 1 if it diverged, and 2 if the call is wrong.
    """
    from truestep.impl.devices import get_device

    settings, widths = chosen_config(config, preset, changes), hidden_widths(hidden)
    recipe, device = settings.recipe(dtype), get_device(device).name
    out = out or _default_folder(data, resume)
    files = OutputFiles.of(out, settings.checkpoint_dir)
    require_apart(json, data, config, out, files.checkpoint, files.model)
    is_in_out = json and os.path.realpath(json.parent) == os.path.realpath(out)
    if json and (os.path.lexists(json) or not is_in_out):  # `out` may not exist yet
        require_replaceable(json, "JSON")
    # A pipe may close and end the process, so it gets nothing until the files are written.
    is_quiet = not sys.stdout.isatty()
    rows = chosen_data(data, label, task, ignore, decimal, encoding, quiet=is_quiet)
    try:
        with progress_bar() as progress:
            result = training.train(
                default_model(rows, widths),
                rows,
                config=settings,
                dtype=recipe,
                device=device,
                out=out,
                resume=resume,
                progress=progress,
            )
    except KeyboardInterrupt:
        print("truestep: interrupted; add --resume to the command to go on", file=sys.stderr)
        raise typer.Exit(130) from None
    if json:
        result.write_json(json)
    notes = (*(rows.notes if is_quiet else ()), *result.notes)
    for line in (*notes, *_summary(result), f"wrote {files.model} and {files.metrics}"):
        print(printable(line))
    raise typer.Exit(1 if result.stop_reason == "diverged" else 0)


def _default_folder(data: Path, resume: bool) -> Path:
    """runs/NAME, then runs/NAME-2 and so on. A resumed run takes the last of them."""
    pattern = re.compile(rf"{re.escape(data.stem)}(?:-([0-9]+))?")
    matches = (pattern.fullmatch(each.name) for each in _RUNS.glob("*"))
    last = max((int(each[1] or 1) for each in matches if each), default=0)
    number = last if resume else last + 1
    return _RUNS / (f"{data.stem}-{number}" if number > 1 else data.stem)


def _summary(result: training.TrainingResult) -> list[str]:
    model, last = result.model, result.history[-1]
    aim = f"{len(model.classes)} classes of" if model.classes else "the value of"
    skipped = f"; {result.skipped_steps} step(s) overflowed and were skipped"
    figures = {name: value for name, value in result.metrics.items() if "_" in name}
    return [
        f"{aim} {model.label_name!r} from {len(model.feature_names or ())} feature(s), in "
        f"{model.recipe}: {result.train_rows:,} rows to train, {result.val_rows:,} to validate",
        _ENDINGS[result.stop_reason].format(last["epoch"]) + skipped * bool(result.skipped_steps),
        f"kept epoch {result.metrics['epoch']}: {metrics_text(figures)}",
    ]


def predict(
    model: Annotated[
        Path, typer.Argument(metavar="MODEL", help="A model's file, or the folder of its run.")
    ],
    data: Annotated[Path, typer.Argument(metavar="DATA", help="A file with the model's columns.")],
    out: Annotated[Path | None, option("--out", "FILE", "A new CSV file for the result.")] = None,
    device: DeviceName = "cpu",
    decimal: Decimal = None,
    encoding: Encoding = None,
) -> None:
    """Print a trained model's prediction for each row, as CSV."""
    if out is not None:
        require_writable(out)
        if out.is_file():
            raise UsageError(f"{out} is there already; choose another file")
    trained = load_model(model / MODEL if os.path.isdir(model) else model, device=device)
    if trained.feature_names is None:
        raise UsageError(f"{model} was trained on arrays, so its features have no names")
    table = trained.read(data, decimal=decimal, encoding=encoding)
    text = "".join(f"{_cell(str(x))}\n" for x in (trained.label_name, *trained.predict(table)))
    if out is not None:
        write_atomically(out, text.encode())
    for note in table.notes:
        print(printable(note), file=sys.stderr)
    if out is None:
        print(printable(text) if sys.stdout.isatty() else text, end="")


def _cell(text: str) -> str:
    """As CSV that a spreadsheet shows, and does not run."""
    text = f"'{text}" if _FORMULA.match(text) else text
    return '"{}"'.format(text.replace('"', '""')) if _NEEDS_QUOTES.search(text) else text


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
        table[name] = DecimalText(text)
    return tree
