"""A program's op and its VJP."""

from dataclasses import dataclass, replace

from truestep.adapters.base import Attributes, Inputs, OpTarget, Results
from truestep.adapters.forms import INTEGER
from truestep.adapters.inputs.cases import OpCase
from truestep.adapters.inputs.layouts import GuardedArray
from truestep.adapters.op_request import OpRequest
from truestep.core.signatures import REQUIRED
from truestep.judge.failure import Failure, Refusal
from truestep.judge.ops import OpCall
from truestep.judge.results import Counterexample, Result
from truestep.suite.op_row import OpRow
from truestep.suite.programs.connection import Connection
from truestep.suite.programs.messages import judged_results, op_message
from truestep.suite.programs.program import ProgramError
from truestep.suite.programs.reproduction import piped
from truestep.suite.row import RowTarget, Setup


class ProgramOp(OpTarget):
    features: frozenset[str] = frozenset()

    def __init__(self, connection: Connection, request: OpRequest) -> None:
        super().__init__(request.op)
        self.connection = connection
        named = {*connection.hello.ops[self.op.name], *request.held}
        optional = {name for name, x in self.op.attributes.items() if x.default is not REQUIRED}
        unread = optional - named
        # An op that does not read this one normalizes the last axis.
        forms = dict.fromkeys(unread & {"normalized_shape"}, (INTEGER,))
        self.limits = replace(request.limits, defaulted=frozenset(unread - set(forms)), forms=forms)
        self.notes = self.limits.describe(self.op)

    def fit(self, case: OpCase) -> OpCase | None:
        return self.limits.fit(self.op, case)

    def call(
        self, inputs: Inputs, cotangent: GuardedArray | None, attributes: Attributes
    ) -> Results:
        arrays = [None if each is None else each.array for each in inputs]
        call = OpCall(self.op, arrays, attributes, cotangent.array if cotangent else None)
        if not (wanted := judged_results(call, self.limits.without)):
            raise Refusal("every gradient was left out")
        reply = self.connection.ask(op_message(call, wanted))
        return [reply.get(name) for name in call.result_names]

    def source(
        self, inputs: Inputs, cotangent: GuardedArray | None, attributes: Attributes
    ) -> list[str]:
        """No Python makes this call: the row shows the request instead."""
        return []


@dataclass
class ProgramOpPath(RowTarget):
    target: ProgramOp
    subject: str
    variant: str = "forward"

    def run(self, setup: Setup) -> Result:
        self.target.connection.hello.require(setup.assumptions.storage)
        return _ProgramRow(self.target, self.variant == "vjp", setup).run()


class _ProgramRow(OpRow):
    _target: ProgramOp

    def _probed(self, inputs: Inputs, cotangent: GuardedArray | None, case: OpCase) -> Results:
        try:
            return super()._probed(inputs, cotangent, case)
        except ProgramError:
            self._target.connection.forgive()
            raise Refusal(f"it ends on an input of shape {case.shapes[0]}") from None

    def _counterexample(self, case: OpCase, failure: Failure, first: OpCase) -> Counterexample:
        call = self._call(case)
        message = op_message(call, judged_results(call, self._target.limits.without))
        text = piped(self._target.connection.program, message, failure)
        return replace(super()._counterexample(case, failure, first), reproduction=text)
