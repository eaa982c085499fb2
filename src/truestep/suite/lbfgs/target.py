"""Runs a case on an optimizer class, and records each evaluation."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from truestep.adapters.binding import OptionBinding, valid_options
from truestep.adapters.factories import constructing
from truestep.adapters.scripts import keywords_source
from truestep.adapters.watching import target_code
from truestep.bounds.verdict import Floats
from truestep.core.formats import Format
from truestep.core.options import LBFGS, Options
from truestep.judge.arrays import floats, to_numpy
from truestep.spec.optim.lbfgs import evaluation_budget
from truestep.suite.lbfgs.calls import check_count, most_evaluations
from truestep.suite.lbfgs.cases import Case
from truestep.suite.lbfgs.program import Library, calls_source, setup_source
from truestep.suite.lbfgs.record import (
    HISTORY_NAMES,
    SCALAR_NAMES,
    STATE_NAMES,
    Call,
    Evaluation,
    State,
)


@dataclass(frozen=True)
class Target:
    name: str  # of the rule that it is held to, with its dialect
    binding: OptionBinding
    library: Library
    is_users: bool

    def keywords(self, case: Case) -> dict[str, Any]:
        """A class whose `max_eval` defaults to a number is not asked to take None."""
        options = {**case.options, **self.binding.fixed}
        if options.get("max_eval", 0) is None and self.binding.own_defaults.get("max_eval"):
            options["max_eval"] = evaluation_budget(LBFGS.resolve(options))
        return self.binding.all_keywords(options)

    def state_key(self, name: str) -> str:
        return self.binding.state_names.get(name, name)

    def source(self, case: Case, format: Format, calls: int) -> list[str]:
        origin = self.binding.origin
        setup = setup_source(case, self.library, format)
        construction = f"{origin.name}(params{keywords_source(self.keywords(case))})"
        imports = [each for each in origin.imports if each not in setup]
        return [*imports, *setup, *calls_source(construction, calls)]

    def state_source(self, name: str) -> str:
        return f"{self.library.state}[{self.state_key(name)!r}]"


class Session:
    """A live optimizer on a case's objective."""

    def __init__(self, target: Target, case: Case, format: Format) -> None:
        self._target, self._case = target, case
        self._scope: dict[str, Any] = {}
        exec("\n".join(setup_source(case, target.library, format)), self._scope)
        keywords = target.keywords(case)
        with constructing():
            self._optimizer = target.binding.origin.value(self._scope["params"], **keywords)
        self.options = self._options(keywords)
        self._most = most_evaluations(target.name, self.options)

    def _options(self, keywords: Mapping[str, Any]) -> Options:
        """What was passed or set; else the signature's default, the group's, or the rule's."""
        binding = self._target.binding
        group = valid_options(LBFGS, getattr(self._optimizer, "defaults", {}))
        passed = {name: keywords[x] for name, (x,) in binding.arguments.items() if x in keywords}
        return LBFGS.resolve({**group, **binding.own_defaults, **binding.fixed, **passed})

    @property
    def evaluations(self) -> list[Evaluation]:
        """Of the last call, even if it raised."""
        return [Evaluation(np.array(x), f, np.array(g)) for x, f, g in self._scope["evaluations"]]

    def calls(self, reads_state: bool) -> Iterator[Call]:
        for _ in range(self._case.calls):
            start = self._point()
            self._scope["evaluations"].clear()
            try:
                with target_code():
                    returned = self._optimizer.step(self._closure)
            finally:
                check_count(len(self._scope["evaluations"]), self._most)
            reason = getattr(self._optimizer, "stop_reason", None)
            state = self._state(len(start)) if reads_state else None
            yield Call(
                start, self.evaluations, self._point(), _number(returned), bool(reason), state
            )

    def _closure(self) -> Any:
        if len(self._scope["evaluations"]) > self._most:
            raise RuntimeError("too many evaluations")  # so that an endless search ends
        return self._scope["closure"]()

    def _point(self) -> Floats:
        return np.array(self._scope["point"]())

    def _state(self, size: int) -> State | None:
        """None unless it has all of torch's names, with values of the right kinds and sizes."""
        try:
            held = eval(self._target.library.state, self._scope | {"optimizer": self._optimizer})
            values = {name: held[self._target.state_key(name)] for name in STATE_NAMES}
            state = {
                name: [*map(_flat, x if name in HISTORY_NAMES else [x])]
                for name, x in values.items()
            }
        except (AttributeError, LookupError, TypeError, ValueError):
            return None
        sizes = {name: 1 if name in SCALAR_NAMES else size for name in state}
        return state if all(x.size == sizes[name] for name in state for x in state[name]) else None


def _flat(value: Any) -> Floats:
    array = np.array(value) if isinstance(value, int | float) else to_numpy(value, "the state")
    return floats(array).flatten()


def _number(value: Any) -> float | None:
    try:
        return float(_flat(value).item())
    except (TypeError, ValueError):
        return None
