"""Imports Keras on a backend that is installed."""

import json
import os
import sys
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from truestep.adapters.loading import require_installed
from truestep.core.errors import UsageError, summarize

_BACKENDS = ("tensorflow", "jax", "torch")  # Keras's own default comes first


def import_keras() -> Any:
    """Keras, on the backend that the user chose, or else on one that is installed."""
    is_chosen = "keras" in sys.modules or os.environ.get("KERAS_BACKEND")
    if not is_chosen:
        os.environ["KERAS_BACKEND"] = _installed_backend()
    try:
        return require_installed("keras", "the keras target")
    except UsageError:
        raise
    except ValueError as error:  # what Keras raises for a backend that it does not know
        raise UsageError(f"Keras failed to import: {summarize(error)}") from None
    finally:
        if not is_chosen:
            del os.environ["KERAS_BACKEND"]


def _installed_backend() -> str:
    names = list(_BACKENDS)
    with suppress(KeyError, OSError, RuntimeError, TypeError, ValueError):
        home = Path(os.environ.get("KERAS_HOME") or Path.home() / ".keras")
        names.insert(0, str(json.loads((home / "keras.json").read_bytes())["backend"]))
    for name in names:
        if name.isidentifier() and find_spec(name):
            return name
    raise UsageError(f"the keras target needs a backend installed: {', '.join(_BACKENDS)}")
