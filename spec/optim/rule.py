"""An update rule, and how one step of it is traced."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

from truestep.core.errors import UsageError, unknown
from truestep.core.options import Options, RuleOptions, rational
from truestep.core.shapes import Shape
from truestep.spec.arithmetic.expression import Expression, lift, variable
from truestep.spec.arithmetic.forms import saved
from truestep.spec.arithmetic.tensors import broadcast_to

# The new parameter, and the new value of each buffer that the options use.
Update = tuple[Expression, dict[str, Expression]]


@dataclass(frozen=True)
class Buffer:
    """One tensor of state."""

    # Its value before the first step: 0, the name of an option, or None for "not yet made".
    initial: str | int | None = 0
    # The option that switches it on, if it is not always in use.
    needs: str | None = None
    # Whether it gathers squares of the gradient, and so is never negative.
    squared: bool = False

    def start(self, options: Options) -> Any:
        return options[self.initial] if isinstance(self.initial, str) else self.initial


@dataclass(frozen=True, eq=False)
class Rule:
    """`update(param, grad, state, options)` states the equations.

    `state` has the buffers as attributes, and `step`, the number of this step, from 1.
    """

    options: RuleOptions
    buffers: Mapping[str, Buffer]
    update: Callable[[Expression, Expression, Any, Any], Update]
    # Whether, under some options, the result depends on the number of the step.
    uses_step: Callable[[Options], bool] = lambda options: False

    @property
    def name(self) -> str:
        return self.options.rule

    def buffers_in_use(self, options: Options) -> list[str]:
        return [
            name for name, each in self.buffers.items() if not each.needs or options[each.needs]
        ]

    def known_state(self, state: Mapping[str, Any] | None) -> Mapping[str, Any]:
        """`state`, once it is known to hold nothing but this rule's names."""
        if not isinstance(state, Mapping | None):
            raise UsageError(f"the state must be a dict, not {type(state).__name__}")
        for name in state or ():
            if name != "step" and name not in self.buffers:
                raise unknown(f"{self.name} state", name, ["step", *self.buffers])
        return state or {}

    def split_state(
        self, state: Mapping[str, Any] | None, options: Options
    ) -> tuple[int, dict[str, Any]]:
        """The number of steps taken and the buffers in use, from a state with torch's names."""
        state = self.known_state(state)
        in_use = self.buffers_in_use(options)
        buffers = {name: state[name] for name in in_use if state.get(name) is not None}
        if self.uses_step(options) and buffers and "step" not in state:
            raise UsageError("the state has no 'step', the number of steps already taken")
        count = rational(state.get("step", 0), "step")
        if count < 0 or count.denominator != 1:
            raise UsageError(f"step must be a whole number, at least 0, not {state['step']!r}")
        for name in in_use:
            if count and name not in buffers and self.buffers[name].initial is not None:
                raise UsageError(f"the state has taken {count} step(s) but has no {name!r}")
        return int(count), buffers

    def trace(
        self, shape: Shape, options: Options, steps_taken: int, given: Mapping[str, object]
    ) -> dict[str, Expression]:
        """One step over the variables "param", "grad" and each buffer in `given`.

        The other buffers are in their initial state. The result maps "param" and each buffer in
        use to its new value.
        """
        state = SimpleNamespace(step=steps_taken + 1)
        for name in self.buffers_in_use(options):
            start = self.buffers[name].start(options)
            if given.get(name) is not None:
                setattr(state, name, variable(name, shape))
            else:
                setattr(state, name, None if start is None else saved(broadcast_to(start, shape)))
        lifted = SimpleNamespace(**{name: _lift_option(each) for name, each in options.items()})
        param, buffers = self.update(
            variable("param", shape), variable("grad", shape), state, lifted
        )
        return {"param": param, **buffers}


def _lift_option(value: Any) -> Any:
    if isinstance(value, tuple):
        return tuple(map(lift, value))
    return value if isinstance(value, bool) else lift(value)


def descent_gradient(grad: Expression, options: Any) -> Expression:
    """The gradient of what is being minimised."""
    return -grad if options.maximize else grad


def with_decay(grad: Expression, param: Expression, options: Any) -> Expression:
    """The gradient with coupled weight decay, which pulls toward zero under `maximize` too."""
    grad = descent_gradient(grad, options)
    return grad + options.weight_decay * param if options.weight_decay else grad
