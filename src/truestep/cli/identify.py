"""`truestep identify`."""

from functools import partial
from typing import Annotated

import typer

from truestep.cli import arguments
from truestep.core.errors import UsageError
from truestep.core.files import require_replaceable, write_json
from truestep.reports.terminal import printable
from truestep.suite import identify as naming
from truestep.suite.workers import Worker, ask, forking


def identify(
    target: Annotated[
        str | None, typer.Argument(metavar="[TARGET]", help="file.py:name or module:name.")
    ] = None,
    dtype: Annotated[str, arguments.option("--dtype", "D", "float32 or float64.")] = "float32",
    settings: arguments.Settings = None,
    names: arguments.Names = None,
    profile: arguments.ProfileText = None,
    command: arguments.Command = None,
    timeout: arguments.Timeout = None,
    in_process: arguments.InProcess = False,
    json: arguments.JsonPath = None,
) -> None:
    """Say which rule and dialect an optimizer follows, and which options it ignores.

    The exit status is 0 if a rule fits, 1 if none does, and 2 if the call is wrong or the
    target dies.
    """
    chosen = arguments.chosen_target(target, command, timeout)
    if chosen is None:
        raise UsageError("identify needs a TARGET, such as torch.optim:AdamW, or --exec")
    if json:
        require_replaceable(json, "JSON")
    job = partial(
        naming.identify,
        chosen,
        dtype=dtype,
        options=arguments.read_settings(settings),
        names=arguments.pairs(names, "--map"),
        profile=profile,
    )
    if limit := arguments.time_limit(command, timeout, in_process):
        with forking(), Worker(limit) as worker:
            identity = ask(worker, job, chosen, "identified")
    else:
        identity = job()
    try:
        if json:
            write_json(identity.as_dict(), json)
    finally:  # a full disk must not cost the answer too
        print(printable(str(identity)))
    raise typer.Exit(0 if identity.rule else 1)
