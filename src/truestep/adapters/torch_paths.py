"""The paths that torch has for one step, and the flags that choose among them."""

from collections.abc import Mapping
from typing import Any

from truestep.core.errors import UsageError

PATH_FLAGS = ("foreach", "fused")
_PATHS = {
    "loop": {"foreach": False, "fused": False},
    "foreach": {"foreach": True, "fused": False},
    "fused": {"foreach": False, "fused": True},
}


def chosen_paths(settings: Mapping[str, Any]) -> dict[str, dict[str, bool]]:
    paths = {
        path: flags
        for path, flags in _PATHS.items()
        if all(settings.get(flag, value) is value for flag, value in flags.items())
    }
    if not paths:
        raise UsageError("foreach and fused must be true or false, and not both true")
    return paths
