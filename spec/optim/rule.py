"""An update rule, and how one step of it is traced."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from types import SimpleNamespace
from typing import Any

from truestep.core.dialects import Dialect
from truestep.core.errors import UsageError
from truestep.core.options import Options, RuleOptions
from truestep.core.shapes import Shape
from truestep.spec.arithmetic.expression import Expression, constant, lift, variable
from truestep.spec.arithmetic.forms import saved
from truestep.spec.arithmetic.tensors import broadcast_to
from truestep.spec.optim.states import COUNT, checked_state

# The new parameter, and the new value of each buffer that the options use.
Update = tuple[Expression, dict[str, Expression]]
Equations = Callable[[Expression, Expression, Any, Any], Update]
Move = Callable[[Expression, Any, Any], Expression]

# A small shape of each rank. A rule of the user's is studied and probed on these.
RANKED_SHAPES: tuple[Shape, ...] = ((), (6,), (2, 3), (3, 1, 2), (1, 3, 2, 1))
_REDUCTIONS = ("total", "dot", "greatest")


@dataclass(frozen=True)
class Buffer:
    """One tensor of state."""

    # Its value before the first step: a number, the name of an option, or None for "not yet made".
    initial: str | float | None = 0
    # The option that switches it on, if it is not always in use.
    needs: str | None = None
    # Whether it gathers squares of the gradient, and so is never negative.
    squared: bool = False

    def start(self, options: Options) -> Any:
        return options[self.initial] if isinstance(self.initial, str) else self.initial


@dataclass(frozen=True, eq=False)
class Rule:
    """`update(param, grad, state, options)` states the equations.

    `state` has the buffers and the `running` numbers as attributes, and `step`, the number of this
    step, from 1.
    """

    options: RuleOptions
    buffers: Mapping[str, Buffer]
    update: Equations
    # Whether, under some options, the result depends on the number of the step.
    uses_step: Callable[[Options], bool] = lambda options: False
    # Numbers of state that start at 0 and follow the options alone, and their next values.
    running: tuple[str, ...] = ()
    advance: Callable[[Any, Any], dict[str, Expression]] = lambda state, options: {}
    # What each of the methods `train` and `eval` makes of the parameter.
    modes: Mapping[str, Move] = field(default_factory=dict)
    idle: Move | None = None  # what a step may make of a parameter that has no gradient
    is_elementwise: bool = True  # as far as is known without the options; see `reduces`
    ranks: tuple[int, ...] = tuple(range(len(RANKED_SHAPES)))  # those that it is defined for
    has_one_count: bool = False  # as the switch count=shared, for a rule that has no switches
    choice: Dialect | None = None  # a user's own rule has none

    def __repr__(self) -> str:
        return f"<rule {self.title}>"

    @property
    def name(self) -> str:
        return self.options.rule

    @property
    def dialect(self) -> str:
        return self.choice.label if self.choice else ""

    @property
    def title(self) -> str:
        return f"{self.name}@{self.dialect}" if self.dialect else self.name

    @property
    def switches(self) -> Mapping[str, str]:
        return self.choice.switches if self.choice else {}

    @property
    def may_read_shape(self) -> bool:
        return self.choice is None

    @property
    def shares_count(self) -> bool:
        """Whether the count rises for a tensor that has no gradient too."""
        return self.has_one_count or self.switches.get("count") == "shared"

    def buffers_in_use(self, options: Options) -> list[str]:
        return [
            name for name, each in self.buffers.items() if not each.needs or options[each.needs]
        ]

    def known_state(self, state: Mapping[str, Any] | None) -> Mapping[str, Any]:
        """`state`, once it is known to hold nothing but this rule's names."""
        return checked_state(state, self.name, ["step", *self.buffers, *self.running])

    def split_state(
        self, state: Mapping[str, Any] | None, options: Options
    ) -> tuple[int, dict[str, Any]]:
        """The number of steps taken and the buffers in use, from a state with torch's names."""
        state = self.known_state(state)
        in_use = self.buffers_in_use(options)
        buffers = {name: state[name] for name in in_use if state.get(name) is not None}
        if self.uses_step(options) and buffers and "step" not in state:
            raise UsageError("the state has no 'step', the number of steps already taken")
        count = COUNT.read("step", state.get("step", 0))
        for name in in_use:
            if count and name not in buffers and self.buffers[name].initial is not None:
                raise UsageError(f"the state has taken {count} step(s) but has no {name!r}")
        return count, buffers

    def running_numbers(self, state: Mapping[str, Any] | None) -> dict[str, Expression]:
        state = self.known_state(state)
        for name in self.running:
            if state.get("step") and name not in state:
                raise UsageError(f"the state has taken {state['step']} step(s) but has no {name!r}")
        return {name: constant(state.get(name, 0), name) for name in self.running}

    def trace(
        self,
        shape: Shape,
        options: Options,
        steps_taken: int,
        given: Mapping[str, object],
        running: Mapping[str, Expression] | None = None,
        mode: str | None = None,
    ) -> dict[str, Expression]:
        """One step, or a change of `mode`, over "param", "grad" and each buffer in `given`.

        The other buffers are in their initial state. The result maps "param" and each buffer in
        use to its new value.
        """
        state, param = self._numbers(steps_taken, running), variable("param", shape)
        for name in self.buffers_in_use(options):
            start = self.buffers[name].start(options)
            if given.get(name) is not None:
                setattr(state, name, variable(name, shape))
            else:
                setattr(state, name, None if start is None else saved(broadcast_to(start, shape)))
        if mode:
            move = self.idle if self.idle and mode == "idle" else self.modes[mode]
            return {"param": move(param, state, _lifted(options))}
        new, buffers = self.update(param, variable("grad", shape), state, _lifted(options))
        return {"param": new, **buffers}

    def reduces(self, shape: Shape, options: Options, steps_taken: int) -> bool:
        """Whether, in this step, an element depends on others of its tensor."""
        if self.choice:
            return False
        traces = (self.trace(shape, options, steps_taken, x) for x in ({}, self.buffers))
        waiting, seen = [node for each in traces for node in each.values()], set()
        while waiting:
            if (node := waiting.pop()) not in seen:
                seen.add(node)
                waiting += node.arguments
        return any(node.primitive in _REDUCTIONS for node in seen)

    def trace_running(
        self, options: Options, steps_taken: int, running: Mapping[str, Expression] | None
    ) -> dict[str, Expression]:
        """The running numbers after one more step."""
        state = self._numbers(steps_taken, running)
        return self.advance(state, _lifted(options)) if self.running else {}

    def _numbers(self, steps_taken: int, running: Mapping[str, Expression] | None) -> Any:
        known = {name: (running or {}).get(name, lift(0)) for name in self.running}
        return SimpleNamespace(step=steps_taken + 1, **known)


def flattened(traced: Mapping[str, Expression], held: Shape) -> dict[str, Expression]:
    """The same step over vectors of the shape `held`, with the branches that its own shape chose.

    A step that does not reduce takes any number of elements, such as a sample of the tensor.
    """
    shape, done = traced["param"].shape, dict[Expression, Expression]()

    def flat(node: Expression) -> Expression:
        if node.is_coefficient:
            return node
        if node not in done:
            attribute = node.attribute
            if node.primitive in _REDUCTIONS:
                attribute = (0,) if attribute else ()
            elif node.primitive == "running_mean":
                attribute = ((0,), attribute[1])
            done[node] = replace(
                node,
                arguments=tuple(map(flat, node.arguments)),
                attribute=attribute,
                shape={(): (), shape: held}[node.shape],
            )
        return done[node]

    return {name: flat(each) for name, each in traced.items()}


def _lifted(options: Options) -> Any:
    """Flags and counts stay as they are."""

    def lifted(value: Any) -> Any:
        if isinstance(value, tuple):
            return tuple(map(lift, value))
        return value if isinstance(value, int) else lift(value)

    return SimpleNamespace(**{name: lifted(each) for name, each in options.items()})
