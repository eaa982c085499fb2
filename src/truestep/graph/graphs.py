"""A traced function, to be run any number of times in any format."""

import threading
from collections.abc import Iterable, Sequence
from itertools import repeat
from typing import Any

from truestep.core import attributes as read
from truestep.core.errors import UsageError
from truestep.graph.layouts import Backends, Layout
from truestep.graph.nodes import TensorType, TracedProgram
from truestep.graph.plan import ExecutionPlan, PlanKey, check_format, make_plan
from truestep.graph.printing import listing
from truestep.graph.reading import Seed, read_label
from truestep.graph.runs import Run
from truestep.graph.state import State, build_state, check_state, initial_values

Keep = bool | str | Iterable[str]
# Each plan holds buffers for a whole run.
MAX_PLANS = 16


class _Plans(threading.local):
    def __init__(self) -> None:
        self.made: dict[tuple[Any, ...], ExecutionPlan] = {}


class Graph:
    """From `truestep.trace`. A run takes its format and device from the state.

    Threads may share a graph. Every run takes these keywords:

    training   True or False; needed where the graph has dropout or running statistics
    seed       an integer or a NumPy Generator; needed where the run draws a mask
    keep       the labels of the intermediates to keep in the `Run`, or True for all
    """

    def __init__(self, program: TracedProgram, backends: Backends) -> None:
        self._program, self._backends = program, backends
        self._plans = _Plans()
        self._reals = tuple(at for at, x in enumerate(self.input_types) if x.kind == "real")
        self._has_loss = self.output_types[0].shape == () and self.output_types[0].kind == "real"

    @property
    def input_types(self) -> tuple[TensorType, ...]:
        return tuple(self._program.nodes[index].type for index in self._program.inputs)

    @property
    def output_types(self) -> tuple[TensorType, ...]:
        return tuple(self._program.nodes[index].type for index in self._program.outputs)

    def init(
        self,
        format: object,
        *,
        seed: Seed = 0,
        fill: Any = None,
        accumulator: object = None,
        device: object = "cpu",
    ) -> State:
        """A state in `format`, or "exact": drawn from `seed`, or with `fill` in every element."""
        layout = Layout(self._backends, format, self._program.initializers, accumulator, device)
        check_format(self._program, layout)
        if fill is not None:
            return build_state(layout, repeat(fill, len(layout.entries)))
        return build_state(layout, initial_values(self._program.initializers, seed))

    def forward(
        self,
        state: State,
        *inputs: Any,
        training: bool | None = None,
        seed: Seed | None = None,
        keep: Keep = False,
    ) -> Run:
        """The output, and the state after it."""
        plan = self._plan(state, inputs, training, keep, (), ())
        return plan.run(state, inputs, (), seed, False)

    def vjp(
        self,
        state: State,
        *inputs: Any,
        cotangent: Any = None,
        training: bool | None = None,
        seed: Seed | None = None,
        keep: Keep = False,
    ) -> Run:
        """As `forward`, with the gradients of the state and of the inputs.

        The cotangent follows the inputs, or is given by name. It defaults to 1 for a scalar. For a
        tuple of outputs it is a tuple, with None for an output that has none.
        """
        if cotangent is None and len(inputs) == len(self._program.inputs) + 1:
            inputs, cotangent = inputs[:-1], inputs[-1]
        given = self._cotangents(cotangent)
        plan = self._plan(state, inputs, training, keep, tuple(given), self._reals)
        run = plan.run(state, inputs, list(given.values()), seed, False)
        run.input_grads = run.input_grads or (None,) * len(inputs)
        return run

    def grad(
        self,
        state: State,
        *inputs: Any,
        training: bool | None = None,
        seed: Seed | None = None,
        keep: Keep = False,
        reuse: bool = False,
    ) -> Run:
        """As `forward`, with the gradients of the state alone. The first output is a scalar loss.

        With `reuse`, the gradients are the graph's own buffers. They are only to be read, and only
        until this thread runs the graph again.
        """
        return self._grad(state, inputs, (), training, seed, keep, reuse)

    def __str__(self) -> str:
        return listing(self._program)

    def __repr__(self) -> str:
        inputs, outputs = (", ".join(map(str, x)) for x in (self.input_types, self.output_types))
        return f"<Graph of {len(self._program.nodes)} nodes: ({inputs}) -> {outputs}>"

    def _grad(
        self,
        state: State,
        inputs: Sequence[Any],
        varied: tuple[int, ...],
        training: bool | None,
        seed: Seed | None,
        keep: Keep = False,
        reuse: bool = False,
    ) -> Run:
        if not self._has_loss:
            raise UsageError(
                f"a gradient needs a real scalar, but the output is {self.output_types[0]}; "
                f"reduce it, or give vjp a cotangent"
            )
        plan = self._plan(state, inputs, training, keep, (0,), varied)
        return plan.run(state, inputs, None, seed, reuse)

    def _cotangents(self, cotangent: Any) -> dict[int, Any]:
        types = self.output_types
        if cotangent is None:
            if not self._has_loss:
                raise UsageError(f"vjp needs a cotangent for the output, which is {types[0]}")
            return {0: 1}
        listed = cotangent if self._program.gives_tuple else (cotangent,)
        if not isinstance(listed, tuple | list) or len(listed) != len(types):
            raise UsageError(f"the cotangent must be a tuple of {len(types)}, one for each output")
        given = {at: each for at, each in enumerate(listed) if each is not None}
        if not given or any(types[at].kind != "real" for at in given):
            raise UsageError("a cotangent is needed for a real output, and no other output has one")
        return given

    def _plan(
        self,
        state: State,
        inputs: Sequence[Any],
        training: bool | None,
        keep: Keep,
        seeded: tuple[int, ...],
        varied: tuple[int, ...],
    ) -> ExecutionPlan:
        check_state(state)
        if len(inputs) != len(self._program.inputs):
            names = ", ".join(repr(self._program.nodes[x].label) for x in self._program.inputs)
            raise UsageError(f"the graph takes the state and then ({names}), not {len(inputs)}")
        if training is not None and type(training) is not bool:
            training = read.flag("training", training)
        labels = keep if type(keep) is bool else _labels(keep)
        key, made = (state._layout, training, labels, seeded, varied), self._plans.made
        if (plan := made.get(key)) is None:
            plan = made[key] = make_plan(self._program, PlanKey(*key))
            if len(made) > MAX_PLANS:
                del made[next(iter(made))]
        return plan


def _labels(keep: Any) -> tuple[str, ...]:
    is_several = isinstance(keep, Iterable) and not isinstance(keep, str)
    return tuple(map(read_label, keep if is_several else (keep,)))
