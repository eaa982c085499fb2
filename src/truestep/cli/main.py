"""The entry point. Bad input ends in one line on standard error, and exit status 2."""

import sys
import traceback
from collections.abc import Sequence
from importlib import import_module
from typing import Annotated, cast

import typer

from truestep.core.errors import TruestepError, summarize
from truestep.core.streams import outliving_readers
from truestep.reports.terminal import printable

# The module of each command, and its line in `truestep --help`.
_COMMANDS = {
    "check": ("truestep.cli.check", "Judge optimizers and ops against the exact spec."),
    "check-model": ("truestep.cli.check_model", "Name the module of a model that is wrong."),
    "compare": ("truestep.cli.compare", "Train a ReLU MLP in several precisions."),
    "identify": ("truestep.cli.check", "Say which rule and dialect an optimizer follows."),
    "predict": ("truestep.cli.train", "Print a trained model's prediction for each row."),
    "train": ("truestep.cli.train", "Fit a ReLU MLP to a table."),
    "vectors": ("truestep.cli.check", "Write cases with their allowed intervals."),
}


def app_for(words: Sequence[str]) -> typer.Typer:
    """Imports only the command that `words` name. The others are there to be listed."""
    app = typer.Typer(add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)
    app.callback(invoke_without_command=True)(_root)
    named = next((each for each in words if not each.startswith("-")), None)
    for name, (module, summary) in _COMMANDS.items():
        function = name.replace("-", "_")
        command = getattr(import_module(module), function) if name == named else lambda: None
        app.command(name, short_help=summary)(command)
    return app


def _root(
    context: typer.Context,
    show_version: Annotated[bool, typer.Option("--version", help="Show the version.")] = False,
) -> None:
    """Is my training step right?"""
    if show_version:
        from truestep.judge.results import version

        print(f"truestep {version('truestep')}")
        raise typer.Exit(0)
    if context.invoked_subcommand is None:
        print(context.get_help())
        raise typer.Exit(2)


def main() -> None:
    for stream in (sys.stdout, sys.stderr):
        if hasattr(stream, "reconfigure"):  # an ε must not stop a report on an ASCII terminal
            stream.reconfigure(errors="backslashreplace")
    with outliving_readers():
        sys.exit(_status())


def _status() -> int | None:
    try:
        return cast(int | None, app_for(sys.argv[1:])(prog_name="truestep", standalone_mode=False))
    except TruestepError as error:
        message = str(error)
    except Exception as error:
        # typer takes any EOFError for the end of a prompt, and truestep has no prompts.
        cause = (error.__context__ or error) if isinstance(error, typer.Abort) else error
        if isinstance(cause, KeyboardInterrupt):
            return 130
        if hasattr(error, "format_message"):  # typer's own errors of usage have this
            message = error.format_message()
        else:  # Python's own status would be 1, which is a verdict
            traceback.print_exception(cause)
            message = f"internal error: {summarize(cause)}"
    print("truestep:", printable(" ".join(message.splitlines())), file=sys.stderr)
    return 2
