"""The suite's optimizer cases as single steps, each from the true state of the one before."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

from truestep.adapters.binding import bind
from truestep.adapters.function import FunctionTarget
from truestep.adapters.inputs import actions
from truestep.adapters.inputs.cases import StepCase, Tensor
from truestep.adapters.inputs.edge_cases import rank_cases, step_cases
from truestep.adapters.origin import Origin
from truestep.adapters.probe_options import find_space
from truestep.bounds.verdict import expect
from truestep.core.options import Options
from truestep.core.profiles import Assumptions
from truestep.judge.arrays import Array, floats
from truestep.judge.steps import Oracle, StepQuery
from truestep.spec.optim.rule import Rule
from truestep.suite.inputs.strategies import generated_step_cases
from truestep.suite.programs.messages import step_key, step_message
from truestep.suite.vectors.vector import Vector

# Every other case has one period of values, since the rest of its tensors repeat them.
_SHAPES = ((), (0,), (3, 5), (67,))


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
        arrays = {x: true[step_key(x)].reshape(param.shape) for x in rule.buffers_in_use(options)}
        running = {name: true[step_key(name)].item() for name in rule.running}
        return true["param"].reshape(param.shape), arrays | running

    def _expected(
        self, param: Array, grad: Array, state: Mapping[str, Any], options: Options
    ) -> dict[str, Any]:
        rule, count = self._rule, state["step"]
        buffers = {name: state[name] for name in rule.buffers_in_use(options) if count}
        inputs = {
            x: floats(y).ravel() for x, y in {"param": param, "grad": grad, **buffers}.items()
        }
        running = rule.running_numbers(state)
        query = StepQuery(rule, options, count, previous=running).about(param.shape)
        # No later step follows from this one's reply, so the running numbers are judged here.
        numbers = expect(rule.trace_running(options, count, running), {}, self._assumptions)
        return Oracle(self._assumptions).expect(query, inputs) | numbers


def step_vectors(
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
