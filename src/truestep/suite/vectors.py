"""The suite's cases with their allowed intervals, as a file for use with no Python.

An optimizer's case becomes single steps, each from the true state of the one before. Of an op's
cases, those that make short lines are kept, and a few of its long sums.
"""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from truestep.adapters.binding import bind
from truestep.adapters.inputs import actions
from truestep.adapters.inputs.cases import OpCase, StepCase, Tensor
from truestep.adapters.inputs.edge_cases import rank_cases, step_cases
from truestep.adapters.loading import Origin
from truestep.adapters.numpy.optimizers import FunctionTarget
from truestep.adapters.op_calls import OpRequest
from truestep.adapters.probe_options import find_space
from truestep.bounds.expected import Expected, expect
from truestep.core import attributes as read
from truestep.core.errors import UsageError
from truestep.core.formats import Format
from truestep.core.options import Options
from truestep.core.profiles import Assumptions, resolve_profile
from truestep.core.signatures import OpSignature
from truestep.judge.arrays import Array, floats
from truestep.judge.ops import OpCall
from truestep.judge.results import version
from truestep.judge.steps import Oracle, StepQuery
from truestep.spec.optim.rule import Rule
from truestep.suite.inputs.op_cases import generated_op_cases, op_cases
from truestep.suite.inputs.op_values import op_values
from truestep.suite.inputs.strategies import generated_step_cases
from truestep.suite.programs.protocol import (
    PROTOCOL,
    Message,
    allowed_ends,
    judged_results,
    line_of,
    nearest,
    op_message,
    step_key,
    step_message,
)
from truestep.suite.programs.targets import require_taken, settings_of

VECTORS = 1
# Every other case has one period of values, since the rest of its tensors repeat them.
_SHAPES = ((), (0,), (3, 5), (67,))
# In bit patterns: a line of at most this many is always kept, and longer ones share the rest.
_SHORT = 1280
_LONG_IN_ALL = 2**15


@dataclass(frozen=True)
class _Answer:
    """Flat arrays. Where an element is not decided, the other three hold zero."""

    decided: Array
    low: Array
    high: Array
    true: Array


def _answer(expected: Expected, format: Format) -> _Answer:
    allowed = expected.allowed
    decided = np.broadcast_to(allowed.is_bounded, np.shape(allowed.low))
    low, high, true = (
        np.where(decided, each, 0).ravel()
        for each in (allowed.low, allowed.high, expected.true.low)
    )
    return _Answer(decided.ravel(), *allowed_ends(low, high, format), nearest(true, format))


class Vector:
    def __init__(self, message: Message, expected: Mapping[str, Expected]) -> None:
        """`expected` is under the keys of the reply."""
        self.message = message
        self.answers = {
            key: _answer(expected[key], format) for key, (format, _) in message.answers.items()
        }

    @property
    def can_fail(self) -> bool:
        """An empty case can still crash a program."""
        return any(x.decided.any() or not x.decided.size for x in self.answers.values())

    def line(self, id: int) -> str:
        more: dict[str, Any] = {
            f"{part}.{key}": values
            for key, answer in self.answers.items()
            for part, values in vars(answer).items()
        }
        return self.message.line(id, **more)


def vector_lines(
    rules: Sequence[Rule],
    ops: Sequence[OpSignature],
    formats: Sequence[Format],
    settings: Mapping[str, Any],
    profile: str | None,
    seed: int,
    progress: Callable[[int, int, str], None],
) -> list[str]:
    """The header, and then one line for each case."""
    if not rules and not ops:
        raise UsageError("say which cases to write, with --rule or --op")
    read.at_least("the seed", seed, 0)
    for format in (each for each in formats if not each.has_dtype):
        raise UsageError(f"there are no vectors in {format}, since no array dtype stores it")
    require_taken(settings, rules, ops)
    profiles = [resolve_profile(profile, each) for each in formats]
    if rules and any(each.parameter_rounding != "nearest" for each in profiles):
        raise UsageError("intervals cannot judge Kahan or stochastic rounding; use check --exec")
    parts = [(*part, each) for part in _subjects(rules, ops, settings) for each in profiles]
    vectors: list[Vector] = []
    for done, (title, make, assumptions) in enumerate(parts):
        progress(done, len(parts), f"{title} {assumptions.storage}")
        vectors += (each for each in make(assumptions, seed) if each.can_fail)
    header = {
        "kind": "vectors",
        "vectors": VECTORS,
        "protocol": PROTOCOL,
        "cases": len(vectors),
        "seed": seed,
        "profile": profile or "default",
        "truestep": version("truestep"),
    }
    return [line_of(header), *(each.line(id) for id, each in enumerate(vectors, 1))]


def _subjects(
    rules: Sequence[Rule], ops: Sequence[OpSignature], settings: Mapping[str, Any]
) -> list[tuple[str, Callable[[Assumptions, int], list[Vector]]]]:
    steps = [(x.title, partial(_step_vectors, x, settings_of(x, settings))) for x in rules]
    calls = [
        (op.name, partial(_op_vectors, OpRequest(op, settings), is_vjp))
        for op in ops
        for is_vjp in (False, True)
    ]
    return [*steps, *calls]


class _TrueStep:
    """A plain function that gives the true values rounded, and keeps each call as a vector."""

    def __init__(self, rule: Rule, assumptions: Assumptions) -> None:
        self._rule, self._assumptions = rule, assumptions
        self.vectors: dict[str, Vector] = {}

    def __call__(
        self, param: Array, grad: Array, state: Mapping[str, Any], /, **options: Any
    ) -> tuple[Array, dict[str, Any]]:
        rule = self._rule
        message = step_message(rule.title, rule, param.copy(), grad, state, options)
        if (key := message.line(0)) not in self.vectors:
            expected = self._expected(param, grad, state, rule.options.resolve(options))
            self.vectors[key] = Vector(message, {step_key(x): y for x, y in expected.items()})
        true = {name: each.true for name, each in self.vectors[key].answers.items()}
        shapes = rule.buffer_shapes(param.shape, options)
        arrays = {name: true[step_key(name)].reshape(shape) for name, shape in shapes.items()}
        running = {name: true[step_key(name)].item() for name in rule.running}
        return true["param"].reshape(param.shape), arrays | running

    def _expected(
        self, param: Array, grad: Array, state: Mapping[str, Any], options: Options
    ) -> dict[str, Any]:
        rule, count = self._rule, state["step"]
        buffers = {name: state[name] for name in rule.buffer_shapes(param.shape, options) if count}
        inputs = {
            x: floats(y).ravel() for x, y in {"param": param, "grad": grad, **buffers}.items()
        }
        running = rule.running_numbers(state)
        query = StepQuery(rule, options, count, previous=running).about(param.shape)
        # No later step follows from this one's reply, so the running numbers are judged here.
        numbers = expect(
            rule.trace_running(options, count, running, param.shape), {}, self._assumptions
        )
        return Oracle(self._assumptions).expect(query, inputs) | numbers


def _step_vectors(
    rule: Rule, settings: Options, assumptions: Assumptions, seed: int
) -> list[Vector]:
    function, format = _TrueStep(rule, assumptions), assumptions.storage
    names = {name: name for name in rule.options.options}
    target = FunctionTarget(bind(Origin(function, rule.title, ()), rule, settings, names))
    space = find_space(target, format, frozenset({"layouts"}))
    for case in (replace(space.fit(each), seed=seed) for each in _small_cases(rule, seed)):
        run = target.start(actions.start_of(case, rule, format))
        for action in actions.actions_of(case, rule, format):
            match action:
                case actions.Inject():
                    run.inject(action)
                case actions.SetRate(rate):
                    run.set_rate(rate)
                case actions.TakeStep(grads):
                    run.step(grads)
    return list(function.vectors.values())


def _small_cases(rule: Rule, seed: int) -> Iterator[StepCase]:
    fixed = list(step_cases(rule))
    for case in (*fixed, *generated_step_cases(rule, seed)):
        yield replace(case, tensors=(Tensor((case.period,), seed=case.tensors[0].seed),))
    if rule.may_read_shape:
        for case in rank_cases(rule):
            yield from (replace(case, tensors=(each,)) for each in case.tensors)
    for shape in (each for each in _SHAPES if all(each) or not rule.may_read_shape):
        yield replace(fixed[0], tensors=(Tensor(shape),), steps=fixed[0].steps[:2])


def _op_vectors(
    request: OpRequest, is_vjp: bool, assumptions: Assumptions, seed: int
) -> list[Vector]:
    op, vectors = request.op, {}
    for case in _chosen(request, is_vjp, seed):
        inputs, cotangent = op_values(op, case, assumptions.storage)
        call = OpCall(op, inputs, case.attributes, cotangent if is_vjp else None)
        message = op_message(call, judged_results(call, frozenset()))
        if (key := message.line(0)) not in vectors:
            # No interval says that a result must be a mask, so such a call keeps its masks.
            has_ends = call.masks and not call.masks.apart and call.masks.lowest is None
            vectors[key] = Vector(
                message, (call.unmasked if has_ends else call).expected(assumptions)
            )
    if not vectors:
        raise UsageError(request.limits.why_nothing_fits(op))
    return list(vectors.values())


def _chosen(request: OpRequest, is_vjp: bool, seed: int) -> Iterator[OpCase]:
    op, limits, room = request.op, request.limits, _LONG_IN_ALL
    every = (*op_cases(op, is_vjp), *generated_op_cases(op, seed))
    fitted = filter(None, (limits.fit(op, each) for each in every))
    plain = (replace(each, layouts=(), frozen=(), seed=seed) for each in fitted)
    cases = list({repr(each): each for each in plain}.values())
    yield from (each for each in cases if _length(op, each, is_vjp) <= _SHORT)
    # These values show a dropped term or a narrow accumulator, and only in a long sum.
    for kind in ("ends", "rise_and_fall", "integers"):
        for case in (each for each in cases if each.values == kind):
            if _SHORT < (length := _length(op, case, is_vjp)) <= room:
                room -= length
                yield case


def _length(op: OpSignature, case: OpCase, is_vjp: bool) -> int:
    inputs = sum(math.prod(each) for each in case.shapes if each is not None)
    output = math.prod(op.output_shape(case.shapes, case.attributes))
    return 4 * inputs + output if is_vjp else inputs + 3 * output
