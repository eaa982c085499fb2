"""What the commands' output has in common."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich import box
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn
from rich.table import Table

from truestep.core.errors import escaped


def printable(text: str) -> str:
    """`text` with control characters escaped, so that it cannot steer the terminal."""
    return "\n".join(map(escaped, text.split("\n")))


@contextmanager
def progress_bar() -> Iterator[Callable[[int, int, str], None]]:
    """A bar on standard error, if that is a terminal."""
    console = Console(stderr=True)
    if not console.is_terminal:
        yield lambda done, total, title: None
        return
    columns = (
        BarColumn(),
        MofNCompleteColumn(),
        TimeElapsedColumn(),
        TextColumn("{task.description}", markup=False),
    )
    with Progress(*columns, console=console, transient=True) as bar:
        task = bar.add_task("starting", total=None)
        yield lambda done, total, title: bar.update(
            task, completed=done, total=total, description=printable(title)
        )


def fits(table: Table, console: Console) -> bool:
    """Whether no cell would be folded or cut at the console's width."""
    unlimited = console.options.update_width(9999)
    return console.measure(table, options=unlimited).maximum <= console.width


def bare_table() -> Table:
    return Table(box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False, padding=(0, 0, 0, 1))
