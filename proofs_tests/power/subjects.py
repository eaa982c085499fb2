"""A rule or an op, with all that the judges need of it."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from contextlib import suppress
from functools import cached_property, partial
from typing import Any

import numpy as np

from power import op_trials, rule_trials
from power.op_runs import array_forms, our_call, run_call, torchs_call, written_call
from power.oracle import Probe, a_subgradient, near_the_truth
from power.rule_runs import PEERS, our_step, run_class, run_step
from power.source import Reading, read
from power.trials import Outputs, Run, Trial
from truestep.core.formats import Format
from truestep.core.op_table import OPS
from truestep.core.signatures import OpSignature

_KINKED = ("relu", "abs", "maximum", "max", "max_pool2d")


class Subject(ABC):
    name: str
    group: str  # "rule" or "op"
    target: Any  # our code, for `truestep.check`
    ours: Run
    peer: Run | None
    grid: list[Trial]

    @property
    def title(self) -> str:
        """Muon's code runs here with no product in bfloat16, and is held to that."""
        return "muon@iteration=storage" if self.name == "muon" else self.name

    def __init__(self) -> None:
        self._expected: dict[Format, list[tuple[Trial, Outputs]]] = {}

    @abstractmethod
    def written(self, target: Any, arguments: Mapping[str, Any]) -> Run:
        """Of a spelled-out rewriting, which `truestep.check` takes with these further arguments."""

    @abstractmethod
    def _probes(self) -> list[Probe]: ...

    @cached_property
    def probes(self) -> list[Probe]:
        with array_forms():
            return self._probes()

    @cached_property
    def readings(self) -> list[Reading]:
        trials = [each.stored_as(np.float32) for each in self.grid]
        with array_forms():
            return read(lambda: list(map(self.ours, trials)))

    def expected(self, format: Format) -> list[tuple[Trial, Outputs]]:
        """The grid in this format, with the peer's results."""
        if format not in self._expected:
            found = self._expected[format] = []
            for each in (x.stored_as(format.dtype) for x in self.grid if self.peer):
                with suppress(NotImplementedError):
                    found.append((each, self.peer(each)))
        return self._expected[format]


class RuleSubject(Subject):
    group = "rule"

    def __init__(self, ours: Any) -> None:
        super().__init__()
        self._class, self._options = ours, ours._definition.options
        self.name, self.target = ours.rule, our_step(ours)
        self.ours = self.written(self.target, {})
        self.peer = PEERS[ours] and self.written(PEERS[ours], {})
        self.grid = rule_trials.grid(self._options)

    def written(self, target: Any, arguments: Mapping[str, Any]) -> Run:
        return partial(run_class if isinstance(target, type) else run_step, self._class, target)

    def _probes(self) -> list[Probe]:
        return [near_the_truth(self.ours, each) for each in rule_trials.probes(self._options)]


class OpSubject(Subject):
    group, target = "op", "numpy"

    def __init__(self, op: OpSignature) -> None:
        super().__init__()
        self.op, self.name, self.call = op, op.name, our_call(op)
        self.ours, self.peer = partial(run_call, self.call), partial(run_call, torchs_call(op))
        self.grid = op_trials.grid(op)

    def written(self, target: Any, arguments: Mapping[str, Any]) -> Run:
        return partial(run_call, written_call(self.op, target, arguments.get("options", {})))

    def _probes(self) -> list[Probe]:
        at_ties = a_subgradient if self.name in _KINKED else near_the_truth
        return [
            *(near_the_truth(self.ours, each) for each in op_trials.probes(self.op)),
            *(at_ties(self.ours, each) for each in op_trials.probes(self.op, [op_trials.integers])),
        ]


SUBJECTS: dict[str, Subject] = {
    each.name: each for each in (*map(RuleSubject, PEERS), *map(OpSubject, OPS.values()))
}
