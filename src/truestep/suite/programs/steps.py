"""A program's optimizer, as a plain function that sends each step to it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, cast

import numpy as np

from truestep.adapters.base import Run
from truestep.adapters.binding import bind
from truestep.adapters.function import FunctionRun, FunctionTarget
from truestep.adapters.inputs.actions import Group, Start
from truestep.adapters.inputs.cases import StepCase
from truestep.adapters.inputs.layouts import GuardedArray, place
from truestep.adapters.origin import Origin
from truestep.bounds.verdict import Tally
from truestep.core.formats import format_of
from truestep.core.options import Options
from truestep.judge.arrays import Array
from truestep.judge.failure import Failure, Refusal
from truestep.judge.results import Counterexample, Result
from truestep.judge.steps import Oracle
from truestep.spec.optim.rule import Rule
from truestep.suite.programs.connection import Connection
from truestep.suite.programs.messages import Message, step_key, step_message
from truestep.suite.programs.reproduction import piped
from truestep.suite.row import RowTarget, Setup
from truestep.suite.step_row import StepRow

_MOST_ELEMENTS = 2**24


class _Step:
    """`offered` is the dialect that the program names, which may not be the one that judges it."""

    def __init__(self, connection: Connection, name: str, offered: Rule) -> None:
        self.connection, self._name, self._rule = connection, name, offered
        self.sent: list[Message] = []  # in the latest step, one for each tensor that took it
        self.refusals: dict[str, str | None] = {}

    def __call__(
        self, param: Array, grad: Array, state: Mapping[str, Any], /, **options: Any
    ) -> tuple[Array, dict[str, Any]]:
        # The run writes the new parameter over the old one, which a reproduction needs.
        message = step_message(self._name, self._rule, param.copy(), grad, state, options)
        self.sent.append(message)
        reply = self.connection.ask(message)
        running = self._rule.running
        new = {x: reply[step_key(x)] for x in (*state, *running) if step_key(x) in reply}
        return reply["param"], {x: float(y) if x in running else y for x, y in new.items()}


class _ProgramRun(FunctionRun):
    def step(self, grads: Sequence[GuardedArray | None]) -> None:
        cast(_Step, self._binding.origin.value).sent.clear()
        try:
            super().step(grads)
        except Failure as failure:
            if failure.kind == "raised" and failure.__cause__:
                raise failure.__cause__ from None  # the function is ours, so this is no verdict
            raise


@dataclass(frozen=True)
class ProgramOptimizer(FunctionTarget, RowTarget):
    @property
    def function(self) -> _Step:
        return cast(_Step, self.binding.origin.value)

    @property
    def features(self) -> frozenset[str]:
        return super().features - {"layouts", "negative-strides"}

    def start(self, start: Start) -> Run:
        if any(each.array.size > _MOST_ELEMENTS for each in start.params):
            raise Refusal("a tensor of more than 2²⁴ elements is not sent to a program")
        self.function.connection.hello.require(format_of(start.params[0].array, "param"))
        if refusal := self._refusal(start.params[0].array.dtype, start.groups[0].options):
            raise Refusal(refusal)
        return _ProgramRun(self.binding, start)

    def _refusal(self, dtype: np.dtype[Any], options: Options) -> str | None:
        """A trial step stands in for a constructor, so that refused values narrow the cases."""
        known, key = self.function.refusals, f"{dtype} {options}"
        if key not in known:
            param, grad = (place(np.ones(1, dtype)) for _ in range(2))
            try:
                _ProgramRun(self.binding, Start([param], [Group(options, [0])])).step([grad])
                known[key] = None
            except Refusal as refusal:
                known[key] = str(refusal)
        return known[key]

    def run(self, setup: Setup) -> Result:
        return _ProgramRow(self, setup).run()


class _ProgramRow(StepRow):
    """Its reproduction is the one request whose reply failed."""

    def __init__(self, target: ProgramOptimizer, setup: Setup) -> None:
        self._function = target.function
        self._requests: dict[Failure, Message] = {}
        super().__init__(target, setup)  # which may play a case

    def _play(self, case: StepCase, oracle: Oracle, tally: Tally) -> None:
        try:
            super()._play(case, oracle, tally)
        except Failure as failure:
            self._requests[failure] = self._function.sent[failure.tensor or 0]
            raise

    def _counterexample(self, case: StepCase, failure: Failure, first: StepCase) -> Counterexample:
        text = piped(self._function.connection.program, self._requests[failure], failure, step_key)
        return replace(super()._counterexample(case, failure, first), reproduction=text)


def optimizer_of(
    connection: Connection, name: str, offered: Rule, rule: Rule, settings: Options
) -> ProgramOptimizer:
    """What the program offers as `name`, to be judged by `rule`."""
    read = {each: each for each in rule.options.options if each in connection.hello.rules[name]}
    origin = Origin(_Step(connection, name, offered), str(connection.program), ())
    binding = bind(origin, rule, settings, read)
    unread = {each: "the hello does not list it" for each in binding.held if each not in settings}
    advice = None if offered.title == rule.title else f"the program offers this as {name}"
    return ProgramOptimizer(replace(binding, held={**binding.held, **unread}, advice=advice))
