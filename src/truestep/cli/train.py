"""`truestep train`."""

import os
import re
import sys
from pathlib import Path
from typing import Annotated

import typer

from truestep import training
from truestep.cli import training_arguments as shared
from truestep.cli.arguments import JsonPath, option
from truestep.core.files import require_replaceable
from truestep.reports.terminal import printable, progress_bar
from truestep.training.folders import Files
from truestep.training.problem import default_model
from truestep.training.results import row_text

_RUNS = Path("runs")
_ENDINGS = {
    "epochs": "finished after epoch {}",
    "early_stopping": "stopped early after epoch {}",
    "diverged": "diverged in epoch {}: the loss is not finite; try a lower rate or a wider --dtype",
}


def train(
    data: Annotated[Path, typer.Argument(metavar="DATA", help="A CSV, TSV or .npz file.")],
    label: shared.Label = None,
    config: shared.ConfigPath = None,
    preset: shared.Preset = None,
    changes: shared.Changes = None,
    hidden: shared.Hidden = None,
    dtype: Annotated[
        str, option("--dtype", "D", "A format, or a recipe such as bf16+kahan. Default: float32.")
    ] = "float32",
    device: shared.DeviceName = "cpu",
    out: Annotated[
        Path | None, option("--out", "DIR", "For the results. Default: a new folder in runs/.")
    ] = None,
    resume: Annotated[bool, typer.Option("--resume", help="Go on from the checkpoint.")] = False,
    task: shared.Task = None,
    ignore: shared.Ignored = None,
    decimal: shared.Decimal = None,
    encoding: shared.Encoding = None,
    json: JsonPath = None,
) -> None:
    """Fit a ReLU MLP to a table, and write the model and its metrics.

    The exit status is 0 if it was trained, 1 if it diverged, and 2 if the call is wrong.
    """
    from truestep.impl.devices import get_device

    settings, widths = shared.chosen_config(config, preset, changes), shared.hidden_widths(hidden)
    recipe, device = settings.recipe(dtype), get_device(device).name
    out = out or _default_folder(data, resume)
    files = Files.of(out, settings.checkpoint_dir)
    shared.require_apart(json, data, config, out, files.checkpoint, files.model)
    is_in_out = json and os.path.realpath(json.parent) == os.path.realpath(out)
    if json and (os.path.lexists(json) or not is_in_out):  # `out` may not exist yet
        require_replaceable(json, "JSON")
    # A pipe may close and end the process, so it gets nothing until the files are written.
    is_quiet = not sys.stdout.isatty()
    rows = shared.chosen_data(data, label, task, ignore, decimal, encoding, quiet=is_quiet)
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
        f"kept epoch {result.metrics['epoch']}: {row_text(figures)}",
    ]
