"""Writes text files into a user's directory."""

import os
from collections.abc import Mapping
from pathlib import Path
from tempfile import TemporaryDirectory

from truestep.core.errors import UsageError


def write_files(directory: str | os.PathLike[str], texts: Mapping[str, str], replace: bool) -> None:
    if not isinstance(directory, str | os.PathLike):
        raise UsageError(f"a directory must be a path, not {directory!r}")
    paths = {Path(directory, name): text for name, text in texts.items()}
    for path in paths:
        if os.path.lexists(path) and not replace:
            raise UsageError(f"{str(path)!r} exists; choose another directory or overwrite=True")
    try:
        Path(directory).mkdir(parents=True, exist_ok=True)
        # The old files stay until all of the new ones are whole, in case the disk fills.
        with TemporaryDirectory(dir=directory) as drafts:
            for path, text in paths.items():
                Path(drafts, path.name).write_text(f"{text}\n", encoding="utf-8")
            for path in paths:
                Path(drafts, path.name).replace(path)  # a link is replaced, never followed
    except (OSError, ValueError) as error:
        raise UsageError(f"cannot write to {os.fspath(directory)!r}: {error}") from None
