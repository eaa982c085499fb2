"""Writes a report as JSON."""

import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from truestep.core.errors import UsageError


def require_writable(path: Path) -> None:
    """Fails now, and not after a minute of checking."""
    if path.is_dir():
        raise UsageError(f"cannot write {path}: it is a folder")
    if not path.parent.is_dir():
        raise UsageError(f"cannot write {path}: the folder {path.parent} does not exist")
    if not os.access(path if path.exists() else path.parent, os.W_OK):
        raise UsageError(f"cannot write {path}: permission denied")


def write_json(data: Mapping[str, Any], path: Path) -> None:
    text = json.dumps(data, indent=2, allow_nan=False)
    try:
        path.write_text(text + "\n", encoding="ascii")
    except OSError as error:
        raise UsageError(f"cannot write {path}: {error.strerror}") from None
