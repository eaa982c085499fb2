"""Writes a report as JSON."""

import json
import os
from pathlib import Path

from truestep.conformance.results import Report
from truestep.core.errors import UsageError


def require_writable(path: Path) -> None:
    """Fails now, and not after a minute of checking."""
    if path.is_dir():
        raise UsageError(f"cannot write {path}: it is a folder")
    if not path.parent.is_dir():
        raise UsageError(f"cannot write {path}: the folder {path.parent} does not exist")
    if not os.access(path if path.exists() else path.parent, os.W_OK):
        raise UsageError(f"cannot write {path}: permission denied")


def write_json(report: Report, path: Path) -> None:
    text = json.dumps(report.as_dict(), indent=2, allow_nan=False)
    try:
        path.write_text(text + "\n", encoding="ascii")
    except OSError as error:
        raise UsageError(f"cannot write {path}: {error.strerror}") from None
