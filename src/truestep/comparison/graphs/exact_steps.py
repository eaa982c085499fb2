"""Training steps in the spec's exact arithmetic: the shadow of a run, or a whole reference."""

from collections.abc import Mapping, Sequence, Set
from typing import Any

import numpy as np

from truestep import spec
from truestep.autodiff import rationals
from truestep.comparison.errors import Array, error_of, is_finite, pooled
from truestep.comparison.graphs.workloads import Workload, loss_at
from truestep.comparison.results import EventKind, Memory
from truestep.comparison.trials import NamedArrays, TrialStep
from truestep.core.errors import WorkLimitError
from truestep.core.formats import Format
from truestep.graph.state import State
from truestep.impl.optim.combined import saved_alone
from truestep.impl.optim.stepping import COMPENSATION
from truestep.training.learner import loss_of
from truestep.training.optimizer_config import KINDS

# A longer rational becomes an enclosure, so that a step costs no more than the one before.
_EXACT = spec.Exact(rational_bits=1024)
RuleState = dict[str, Any]


def rule_state(saved: Mapping[str, Any], at: int) -> RuleState:
    """One parameter's part of an optimizer's `state_dict`, as the spec takes it."""
    alone = saved_alone(saved, at)
    own = {key: each for key, each in alone["state"][0].items() if key != COMPENSATION}
    return {**own, **alone["param_groups"][0].get("running", {})}


def exact_step(
    saved: Mapping[str, Any], weight: Array, gradient: Array, state: RuleState
) -> tuple[Array, RuleState]:
    """One exact step, with the rule and the options of an optimizer's `state_dict`."""
    group = saved["param_groups"][0]
    options = {key: each for key, each in group.items() if key not in ("params", "running")}
    return spec.step(saved["rule"], weight, gradient, state, arithmetic=_EXACT, **options)


class ExactShadow:
    """`state` is exact, and `states` has the optimizer's state for each trainable entry."""

    def __init__(self, workload: Workload, state: State, states: Mapping[str, RuleState]) -> None:
        self.workload, self.state, self.states = workload, state, states

    def gradients(self, step: int) -> NamedArrays:
        return self.evaluated(step)[1]

    def stepped(self, step: int, gradients: NamedArrays) -> NamedArrays:
        return {name: each[0] for name, each in self.advanced(step, gradients).items()}

    def evaluated(self, step: int) -> tuple[Array, NamedArrays, State]:
        """The loss, its gradients, and the state with the new running statistics."""
        state, results, batches = self.state, [], self.workload.batches(step, None)
        for batch in batches:
            run = batch.graph.grad(state, *batch.inputs, training=True, seed=batch.seed)
            state = run.state
            results.append([loss_of(run), *run.grads.values()])
        counts = [each.count for each in batches]
        loss, *means = spec.accumulate(results, counts) if len(batches) > 1 else results[0]
        return loss, dict(zip(run.grads, means, strict=True)), state

    def advanced(self, step: int, gradients: NamedArrays) -> dict[str, tuple[Array, RuleState]]:
        """The new value and optimizer's state of each trainable entry."""
        config, arrays = self.workload.config, list(gradients.values())
        if (limit := config.regularization.gradient_clip) is not None:
            arrays, _ = spec.clip_grad_norm(arrays, limit, arithmetic=_EXACT)
        base, epoch = config.optimizer.learning_rate, self.workload.epoch(step)
        rate, new = config.lr_schedule.get_lr(base, step - 1, epoch), {}
        for name, each in zip(gradients, arrays, strict=True):
            own = config.optimizer.for_shape(self.state[name].shape)
            saved = {"rule": KINDS[own.kind].rule, "param_groups": [own.arguments() | {"lr": rate}]}
            new[name] = exact_step(saved, self.state[name], each, self.states.get(name, {}))
        return new


class ExactTrial:
    """Enclosures widen with each step. Once the weights have fewer than `bits`, it gives up."""

    name, description, storage = "exact", "exact arithmetic", None

    def __init__(self, workload: Workload, bits: int, metrics_format: Format) -> None:
        self._now = ExactShadow(workload, workload.init(None), {})
        self._bits, self._metrics_format = bits, metrics_format

    def weights(self) -> NamedArrays:
        return self._now.state.trainable

    def is_finite(self) -> bool:
        return all(map(is_finite, self.weights().values()))

    def step(self, step: int, watch: Set[EventKind], keep: bool) -> TrialStep:
        loss, gradients, state = self._now.evaluated(step)
        new = self._now.advanced(step, gradients)
        weights = {name: each[0] for name, each in new.items()}
        states = {name: each[1] for name, each in new.items()}
        if pooled(error_of(each, each) for each in weights.values()).bits < self._bits:
            raise WorkLimitError(f"the exact run has fewer than {self._bits} bits in step {step}")
        self._now = ExactShadow(self._now.workload, state.replace(weights), states)
        return TrialStep(loss, gradients)

    def losses(self, steps: Sequence[int]) -> list[Any]:
        state = self._rounded()
        return [loss_at(self._now.workload, state, each) for each in steps]

    def shadow(self) -> None:
        return None

    def metrics(self) -> dict[str, float]:
        return self._now.workload.metrics(self._rounded())

    def memory(self) -> Memory:
        return Memory(0, 0, 0, 0)

    def _rounded(self) -> State:
        state = self._now.state
        ends = {name: _lower_ends(each) for name, each in state.items()}
        return state.replace(ends).to(self._metrics_format)


def _lower_ends(values: Array) -> Any:
    return rationals(np.reshape([getattr(x, "low", x) for x in values.flat], values.shape))
