"""`python -m tiled`, with proofs_tests/ on the path."""

from typing import Annotated

import torch
import typer
from rich.console import Console

from tiled.calls import DTYPES
from tiled.false_alarms import false_alarms
from tiled.faults import FAULTS
from tiled.score import score
from tiled.trials import plan

app = typer.Typer(add_completion=False, pretty_exceptions_enable=False)
console = Console(markup=False, highlight=False, emoji=False, soft_wrap=True)
Only = Annotated[str, typer.Option(help="Words that must all be in the name.")]


def _chosen(items, only):
    if chosen := [each for each in items if all(word in each.name for word in only.split())]:
        return chosen
    raise typer.BadParameter(f"no name holds {only!r}", param_hint="--only")


@app.command("score")
def score_faults(
    only: Only = "", dtype: Annotated[str, typer.Option(help="One format, and not all.")] = ""
):
    """Scores three judges on the faults. Exits with 1 if truestep fails a correct kernel."""
    if dtype and dtype not in DTYPES:
        raise typer.BadParameter(f"choose from {', '.join(DTYPES)}", param_hint="--dtype")
    torch.set_num_threads(1)
    faults = _chosen(FAULTS, only)
    alarms = [score(faults, name, console) for name in ([dtype] if dtype else DTYPES)]
    raise typer.Exit(int(any(alarms)))


@app.command("false-alarms")
def count_false_alarms(
    trials: Annotated[int, typer.Option(min=1, help="How many, before --only chooses.")] = 10_000,
    seed: int = 0,
    only: Only = "",
    jobs: Annotated[int, typer.Option(min=1, help="Processes.")] = 1,
):
    """Judges correct kernels. Exits with 1 if truestep fails one, or raises."""
    chosen = _chosen([plan(number, seed) for number in range(trials)], only)
    raise typer.Exit(int(false_alarms(chosen, jobs, console) > 0))


if __name__ == "__main__":
    app()
