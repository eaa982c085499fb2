"""A program's rules and ops as targets. A failure's reproduction is the request that showed it."""

import re
import shlex
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, cast

import numpy as np

from truestep.adapters.base import (
    Attributes,
    Cotangent,
    Inputs,
    OpTarget,
    OptimizerTarget,
    Results,
    Run,
)
from truestep.adapters.binding import bind, require_known
from truestep.adapters.inputs.actions import Group, Start
from truestep.adapters.inputs.cases import OpCase
from truestep.adapters.inputs.layouts import GuardedArray, place
from truestep.adapters.limits import INTEGER
from truestep.adapters.loading import Origin
from truestep.adapters.numpy.optimizers import FunctionRun, FunctionTarget
from truestep.adapters.op_calls import OpRequest
from truestep.core.errors import UsageError, unknown
from truestep.core.formats import Format, format_of
from truestep.core.op_table import get_op
from truestep.core.options import Options
from truestep.core.signatures import REQUIRED, OpSignature
from truestep.judge.arrays import Array
from truestep.judge.failure import Failure, Refusal
from truestep.judge.ops import OpCall
from truestep.judge.results import Counterexample, Result, expectation_comment
from truestep.spec.optim import get_rule, is_built_in, kin
from truestep.spec.optim.rule import Rule
from truestep.suite.programs.connection import Connection, Program, ProgramError, connection_to
from truestep.suite.programs.protocol import (
    Message,
    allowed_ends,
    judged_results,
    op_message,
    patterns,
    step_key,
    step_message,
)
from truestep.suite.request import NotOffered, Request, Target
from truestep.suite.row import RowTarget, Setup
from truestep.suite.sized_row import SizedOpRow

_MOST_ELEMENTS = 2**24
_REPEATS = re.compile(r"\b((?:[0-9a-f]+ ){1,32}?)\1{31,}")


def program_targets(
    program: Program, rules: Sequence[Rule], ops: Sequence[OpSignature], request: Request
) -> list[Target]:
    """With no rule and no op, all that the program offers."""
    connection = _connect(program, request)
    found: list[Target] = []
    if not rules and not ops:
        known = {name: _known(name) for name in connection.hello.rules}
        rules = [each for each in known.values() if isinstance(each, Rule)]
        found += [NotOffered(why, name) for name, why in known.items() if isinstance(why, str)]
        ops = [get_op(name) for name in connection.hello.ops]
    require_taken(request.settings, rules, ops)
    for rule in rules:
        try:
            found.append(_optimizer(connection, rule, request, rule.name))
        except Refusal as why:
            found.append(NotOffered(str(why), rule.name))
    return [*found, *(each for op in ops for each in _paths(connection, op, request))]


def program_optimizer(program: Program, rule: Rule, request: Request) -> OptimizerTarget:
    """Raises Refusal unless the program offers this rule in any dialect, or its twin."""
    connection = _connect(program, request)
    require_taken(request.settings, [rule], [])
    try:
        return _optimizer(connection, rule, request, rule.name)
    except Refusal:
        if not (twins := [each.name for each in kin(rule) if each.name != rule.name]):
            raise
    return _optimizer(connection, rule, request, twins[0])


def require_taken(
    settings: Iterable[str], rules: Sequence[Rule], ops: Sequence[OpSignature]
) -> None:
    """Each setting goes to the rules and ops that have it, and one of them must."""
    lists = [*(rule.options.options for rule in rules), *(op.attributes for op in ops)]
    taken = dict.fromkeys(name for each in lists for name in each)
    require_known("option", settings, taken)


def settings_of(rule: Rule, settings: Mapping[str, Any]) -> dict[str, Any]:
    return {name: x for name, x in settings.items() if name in rule.options.options}


def _connect(program: Program, request: Request) -> Connection:
    if request.renames or request.library:
        raise UsageError("--map and --library do not apply to a program: the protocol names all")
    return connection_to(program)


def _known(name: str) -> Rule | str:
    """The rule, or why there is none."""
    try:
        return get_rule(name)
    except UsageError as error:
        return f"{error}{' (a rule of your own needs --rule file.py:name)' * ('@' not in name)}"


def _optimizer(connection: Connection, rule: Rule, request: Request, stem: str) -> OptimizerTarget:
    offered = connection.hello.rules
    family = [name for name in offered if name.partition("@")[0] == stem]
    if not family:
        raise Refusal(f"the program does not offer {stem}")
    # A rule of the user's own may have the name of one of ours.
    known = {name: _known(name) if is_built_in(rule) else rule for name in family}
    name = min(family, key=lambda each: (known[each] is not rule, each != stem))
    if isinstance(own := known[name], str):
        raise Refusal(own)
    # A misspelt option would silently go unchecked.
    for option in (x for x in offered[name] if x not in own.options.options):
        mistake = unknown(f"{name} option", option, own.options.options)
        raise ProgramError(f"{connection.program} made a mistake ({mistake!s:.200}) at the hello")
    return _optimizer_of(connection, name, own, rule, settings_of(rule, request.settings))


def _paths(connection: Connection, op: OpSignature, request: Request) -> Iterator[RowTarget]:
    hello = connection.hello
    for variant, offered in (("forward", hello.ops), ("vjp", hello.vjps)):
        if variant in request.without:
            continue
        if op.name in offered:
            yield _ProgramOpPath(_ProgramOp(connection, request.of(op)), op.name, variant)
        else:
            what = f"the VJP of {op.name}" if op.name in hello.ops else op.name
            yield NotOffered(f"the program does not offer {what}", op.name, variant)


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
        self._function = cast(_Step, self._binding.origin.value)
        self._sent = self._function.sent = []
        try:
            super().step(grads)
        except Failure as failure:
            if failure.kind == "raised" and failure.__cause__:
                raise failure.__cause__ from None  # the function is ours, so this is no verdict
            raise

    def reproduction(self, failure: Failure, format: Format) -> str:
        """The one request whose reply failed."""
        message = self._sent[failure.tensor or 0]
        return piped(self._function.connection.program, message, failure, step_key)


@dataclass(frozen=True)
class _ProgramOptimizer(FunctionTarget):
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


def _optimizer_of(
    connection: Connection, name: str, offered: Rule, rule: Rule, settings: Options
) -> _ProgramOptimizer:
    """What the program offers as `name`, to be judged by `rule`."""
    read = {each: each for each in rule.options.options if each in connection.hello.rules[name]}
    origin = Origin(_Step(connection, name, offered), str(connection.program), ())
    binding = bind(origin, rule, settings, read)
    unread = {each: "the hello does not list it" for each in binding.held if each not in settings}
    advice = None if offered.title == rule.title else f"the program offers this as {name}"
    return _ProgramOptimizer(replace(binding, held={**binding.held, **unread}, advice=advice))


class _ProgramOp(OpTarget):
    features: frozenset[str] = frozenset()

    def __init__(self, connection: Connection, request: OpRequest) -> None:
        super().__init__(request.op)
        self.connection = connection
        named = {*connection.hello.ops[self.op.name], *request.held}
        optional = {name for name, x in self.op.attributes.items() if x.default is not REQUIRED}
        unread = optional - named
        # An op that does not read this one normalizes the last axis.
        forms = dict.fromkeys(unread & {"normalized_shape"}, (INTEGER,))
        absent = frozenset(x.name for x in self.op.inputs if x.is_extra) - named
        defaulted = frozenset(unread - set(forms))
        self.limits = replace(request.limits, defaulted=defaulted, forms=forms, absent=absent)
        self.notes, self.sizes = self.limits.describe(self.op), request.sizes

    def fit(self, case: OpCase) -> OpCase | None:
        return self.limits.fit(self.op, case)

    def call(self, inputs: Inputs, cotangent: Cotangent, attributes: Attributes) -> Results:
        arrays = [None if each is None else each.array for each in inputs]
        seed = cotangent.array if isinstance(cotangent, GuardedArray) else None
        call = OpCall(self.op, arrays, attributes, seed)
        if not (wanted := judged_results(call, self.limits.without)):
            raise Refusal("every gradient was left out")
        reply = self.connection.ask(op_message(call, wanted))
        return [reply.get(name) for name in call.result_names]

    def source(self, inputs: Inputs, cotangent: Cotangent, attributes: Attributes) -> list[str]:
        """No Python makes this call: the row shows the request instead."""
        return []


@dataclass
class _ProgramOpPath(RowTarget):
    target: _ProgramOp
    subject: str
    variant: str = "forward"

    def run(self, setup: Setup) -> Result:
        self.target.connection.hello.require(setup.assumptions.storage)
        return _ProgramOpRow(self.target, self.variant == "vjp", setup).run()


class _ProgramOpRow(SizedOpRow):
    _target: _ProgramOp

    def _probed(self, inputs: Inputs, cotangent: Cotangent, case: OpCase) -> Results:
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


def piped(
    program: Program, message: Message, failure: Failure, key_of: Callable[[str], str] = str
) -> str:
    """`key_of` gives the key under which an output is sent."""
    command = f"echo {_quoted(message.line(1))} | {program}"
    if (found := failure.violation) is None:
        return f"{command}\n# {failure.problem}"
    elements = [(key_of(name), at) for name, at in failure.summed or [(found.output, found.index)]]
    places = " + ".join(
        f'element {np.ravel_multi_index(at, message.answers[key][1]) if at else 0} of "{key}"'
        for key, at in elements
    )
    format = message.answers[elements[0][0]][0]
    lines = [command, f"# {places} is {expectation_comment(failure, format)}"]
    if not failure.summed:
        low, high = map(patterns, allowed_ends(found.low, found.high, format))
        got = patterns(np.array(found.got).astype(format.dtype))
        lines.append(f"# as bits, it is {got} and should be from {low} to {high}")
    return "\n".join(lines)


def _quoted(line: str) -> str:
    """For a shell, which also writes out long repeats: a large tensor would fill the screen."""

    def repeated(found: re.Match[str]) -> str:
        return f"""'"$(printf '{found[1]}%.0s' $(seq {len(found[0]) // len(found[1])}))"'"""

    return _REPEATS.sub(repeated, shlex.quote(line))
