"""The rows that `--rule lbfgs` asks for."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from truestep.adapters.binding import argument_names, bind_options
from truestep.adapters.loading import is_subclass, require_installed
from truestep.adapters.origin import Origin
from truestep.core.errors import UsageError, unknown
from truestep.core.options import LBFGS
from truestep.judge.results import Result
from truestep.spec.optim.lbfgs import NAMES
from truestep.suite.lbfgs.program import NUMPY, TORCH, Library
from truestep.suite.lbfgs.record import STATE_NAMES
from truestep.suite.lbfgs.row import OMISSIONS, LbfgsRow
from truestep.suite.lbfgs.target import Target
from truestep.suite.row import RowTarget, Setup

__all__ = ["NAMES", "OMISSIONS", "OPTION_NAMES", "candidates", "lbfgs_targets"]

OPTION_NAMES = tuple(LBFGS.options)
_VARIANTS = {"fixed": None, "wolfe": "strong_wolfe"}


class LbfgsTarget(RowTarget):
    def __init__(self, target: Target, variant: str) -> None:
        self._target, self.variant = target, variant
        self.subject, _, self.dialect = target.name.partition("@")

    def run(self, setup: Setup) -> Result:
        return LbfgsRow(self._target, self.variant, setup).run()


def lbfgs_targets(
    source: str | Origin, name: str, settings: Mapping[str, Any], renames: Mapping[str, str]
) -> list[RowTarget]:
    """`source` is "numpy", "torch" or a user's class. torch itself is held to its own dialect."""
    if name not in NAMES:
        raise unknown("rule", name, NAMES)
    origin, library = _origin(source)
    binding = bind_options(origin, LBFGS, STATE_NAMES, settings, renames)
    LBFGS.resolve(binding.fixed)  # settings that conflict are an error before any row
    name = "lbfgs@torch" if source == "torch" else name
    target = Target(name, binding, library, isinstance(source, Origin))
    if "line_search_fn" in binding.fixed:
        return [LbfgsTarget(target, "wolfe" if binding.fixed["line_search_fn"] else "fixed")]
    if "line_search_fn" not in binding.free:
        return [LbfgsTarget(target, "")]
    chosen = {x: {**binding.fixed, "line_search_fn": value} for x, value in _VARIANTS.items()}
    return [
        LbfgsTarget(replace(target, binding=replace(binding, fixed=fixed)), variant)
        for variant, fixed in chosen.items()
    ]


def candidates(origin: Origin) -> list[str]:
    """The dialects differ in the budget of the search alone, and most classes are torch's."""
    if not origin.is_class or not {"max_iter", "history_size"} & set(argument_names(origin)):
        return []
    return list(NAMES)[:: -1 if is_subclass(origin.unwrapped, "torch.optim", "Optimizer") else 1]


def _origin(source: str | Origin) -> tuple[Origin, Library]:
    if isinstance(source, Origin):
        if is_subclass(source.unwrapped, "torch.optim", "Optimizer"):
            return source, TORCH
        if source.is_class and hasattr(source.unwrapped, "step"):
            return source, NUMPY
        raise UsageError(f"{source.name} must be a class with step(closure) to be checked as lbfgs")
    if source == "torch":
        torch = require_installed("torch", "the torch target")
        return Origin(torch.optim.LBFGS, "torch.optim.LBFGS", ("import torch",)), TORCH
    if source != "numpy":
        raise UsageError(f"the {source} target has no L-BFGS that truestep can check")
    from truestep.impl import optim

    return Origin(optim.LBFGS, "optim.LBFGS", ("from truestep.impl import optim",)), NUMPY
