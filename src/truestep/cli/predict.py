"""`truestep predict`."""

import os
import re
import sys
from pathlib import Path
from typing import Annotated

import typer

from truestep.cli import training_arguments as shared
from truestep.cli.arguments import option
from truestep.core.errors import UsageError
from truestep.core.files import require_writable, write_atomically
from truestep.reports.terminal import printable
from truestep.training.folders import MODEL
from truestep.training.models import load_model

# A spreadsheet runs a cell that starts so, unless it is a number or a lone sign.
_FORMULA = re.compile(r"[=@＝＠]|[-+－＋](?!$|[.,]?[0-9][0-9.,]*([eE][-+]?[0-9]+)?$)")
# Some spreadsheets split at a semicolon or a tab, and a formula could follow it.
_NEEDS_QUOTES = re.compile(r'[,;\t"\r\n]')


def predict(
    model: Annotated[
        Path, typer.Argument(metavar="MODEL", help="A model's file, or the folder of its run.")
    ],
    data: Annotated[Path, typer.Argument(metavar="DATA", help="A file with the model's columns.")],
    out: Annotated[Path | None, option("--out", "FILE", "A new CSV file for the result.")] = None,
    device: shared.DeviceName = "cpu",
    decimal: shared.Decimal = None,
    encoding: shared.Encoding = None,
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
