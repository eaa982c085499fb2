"""An optimizer case as concrete actions."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace

from truestep.adapters.inputs.cases import StepCase
from truestep.adapters.inputs.layouts import GuardedArray, place
from truestep.adapters.inputs.values import StepValues
from truestep.core.formats import Format
from truestep.core.options import Options
from truestep.spec.optim.rule import Rule


@dataclass(frozen=True)
class Group:
    options: Options
    members: list[int]


@dataclass(frozen=True)
class Start:
    params: list[GuardedArray]
    groups: list[Group]


@dataclass(frozen=True)
class Inject:
    steps_taken: int
    buffers: list[dict[str, GuardedArray]]
    running: Mapping[str, float] = field(default_factory=dict)  # the same in every group


@dataclass(frozen=True)
class Switch:
    mode: str


@dataclass(frozen=True)
class Reload:
    """Load the state into a new optimizer, which was built with other options."""


@dataclass(frozen=True)
class SetRate:
    rate: float


@dataclass(frozen=True)
class ZeroParams:
    pass


@dataclass(frozen=True)
class TakeStep:
    grads: list[GuardedArray | None]
    only_accumulates: bool = False  # a call before the last of its window


Action = Inject | Reload | SetRate | Switch | ZeroParams | TakeStep


def start_of(case: StepCase, rule: Rule, format: Format) -> Start:
    values = StepValues(case, rule, format)
    groups = [
        Group(options, [index for index, each in enumerate(case.tensors) if each.group == number])
        for number, options in enumerate(case.groups)
    ]
    return Start([place(values.param(each), each.layouts[0]) for each in case.tensors], groups)


def actions_of(case: StepCase, rule: Rule, format: Format) -> Iterator[Action]:
    """All that follows the start. Each gradient is a new array, since a target may keep it."""
    values = StepValues(case, rule, format)
    if case.start:
        buffers = [
            {name: place(array, each.layouts[2]) for name, array in values.state(each).items()}
            for each in case.tensors
        ]
        yield Inject(case.start, buffers, values.running())
    for step in case.steps * case.rounds:
        if step.evaluate:
            yield from map(Switch, rule.modes)
        if step.reload:
            yield Reload()
        if step.rate is not None:
            yield SetRate(step.rate)
        if case.rezero:
            yield ZeroParams()
        for left in reversed(range(case.window)):
            call = replace(step, seed=step.seed + 100 * left)  # a step's own seed is below 100
            grads = [
                None if index in step.absent else place(values.grad(each, call), each.layouts[1])
                for index, each in enumerate(case.tensors)
            ]
            yield TakeStep(grads, only_accumulates=left > 0)
