"""`truestep compare`."""

from pathlib import Path
from typing import Annotated

import typer

from truestep import comparing
from truestep.cli import train as shared
from truestep.cli.arguments import JsonPath, Several, option, require_outputs, split
from truestep.comparison.trials import DEFAULT_STEPS, DEFAULT_TOLERANCE, check_options
from truestep.core.errors import UsageError
from truestep.core.recipes import get_recipe
from truestep.reports.terminal import progress_bar
from truestep.training.data import load_digits
from truestep.training.problem import default_model

# Small enough that its exact step and its binary128 run take seconds.
_DIGITS_HIDDEN = (64,)


def compare(
    data: Annotated[
        Path | None,
        typer.Argument(metavar="DATA", help="A CSV, TSV or .npz file. Default: UCI's digits."),
    ] = None,
    label: shared.Label = None,
    config: shared.ConfigPath = None,
    preset: shared.Preset = None,
    changes: shared.Changes = None,
    hidden: Annotated[
        str | None,
        option("--hidden", "N,N,...", "The widths, or none. Default: 128,64; for the digits, 64."),
    ] = None,
    formats: Annotated[
        Several, option("--formats", "A,B,...", "Formats or recipes, such as bf16,bf16+kahan.")
    ] = None,
    steps: Annotated[
        int | None, option("--steps", "N", f"Optimizer steps. Default: {DEFAULT_STEPS}.")
    ] = None,
    tolerance: Annotated[
        float,
        option("--tolerance", "T", f"The loss's relative error. Default: {DEFAULT_TOLERANCE}."),
    ] = DEFAULT_TOLERANCE,
    task: shared.Task = None,
    ignore: shared.Ignored = None,
    decimal: shared.Decimal = None,
    encoding: shared.Encoding = None,
    html: Annotated[Path | None, option("--html", "FILE", "Write a page with plots.")] = None,
    json: JsonPath = None,
) -> None:
    """Train a ReLU MLP in several precisions, and name the cheapest that is close enough.

    The exit status is 0 if the comparison ran, whatever it found, and 2 if the call is wrong.
    """
    check_options(steps, tolerance)
    recipes = list(map(get_recipe, split(formats))) or None
    settings, widths = shared.chosen_config(config, preset, changes), shared.hidden_widths(hidden)
    require_outputs(json, html, data, config)
    if data is None:
        if label or task or ignore or decimal or encoding:
            raise UsageError("--label, --task, --ignore, --decimal and --encoding need DATA")
        rows, widths = load_digits(), _DIGITS_HIDDEN if hidden is None else widths
    else:
        rows = shared.chosen_data(data, label, task, ignore, decimal, encoding)
    with progress_bar() as progress:
        report = comparing.compare(
            default_model(rows, widths),
            rows,
            config=settings,
            formats=recipes,
            steps=steps,
            tolerance=tolerance,
            progress=progress,
        )
    try:  # the files come first, since the reader of the output may close it at any line
        if json:
            report.write_json(json)
        if html:
            report.write_html(html)
    finally:
        report.show()
