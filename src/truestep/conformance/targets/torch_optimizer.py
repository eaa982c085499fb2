"""Subclasses of `torch.optim.Optimizer`."""

import inspect
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from truestep.conformance.arrays import Array, to_numpy
from truestep.conformance.failure import target_code
from truestep.conformance.inputs.actions import Inject, Start
from truestep.conformance.inputs.cases import FEATURES
from truestep.conformance.inputs.layouts import Placed
from truestep.conformance.inputs.space import Space
from truestep.conformance.targets.base import OptimizerTarget, State
from truestep.conformance.targets.classes import ClassRun, ClassScript
from truestep.conformance.targets.scripts import Script, torch_source
from truestep.conformance.targets.torch_arrays import as_tensor


@dataclass(frozen=True)
class Count:
    """Where the step count is kept. What is kept is the count plus `offset`."""

    key: Any
    in_group: bool = False
    offset: int = 0


@dataclass(frozen=True)
class StateMap:
    """The target's key for each of the rule's buffers."""

    buffers: Mapping[str, Any]
    count: Count | None

    def describe(self) -> dict[str, str]:
        names = {ours: f"state[{theirs!r}]" for ours, theirs in self.buffers.items()}
        if self.count:
            place = f"{'group' if self.count.in_group else 'state'}[{self.count.key!r}]"
            names["step"] = f"{place} {-self.count.offset:+}" if self.count.offset else place
        return names


@dataclass(frozen=True)
class TorchTarget(OptimizerTarget):
    state_map: StateMap | None = None

    @property
    def features(self) -> frozenset[str]:
        return frozenset(FEATURES) - (set() if self.state_map else {"late-states", "reloads"})

    @property
    def shows_state(self) -> bool:
        return self.state_map is not None

    @property
    def loads_as_torch_does(self) -> bool:
        return True

    def start(self, start: Start) -> "TorchRun":
        return TorchRun(self, start)

    def script(self, space: Space) -> Script:
        return _TorchScript(self, space)


class TorchRun(ClassRun):
    def __init__(self, target: TorchTarget, start: Start) -> None:
        params = [torch.nn.Parameter(as_tensor(each)) for each in start.params]
        super().__init__(target.binding, params, start.groups)
        self._map = target.state_map or StateMap({}, None)
        self._needs_closure = _needs_closure(target)
        self._has_skipped = False

    def step(self, grads: Sequence[Placed | None]) -> None:
        self._has_skipped |= any(each is None for each in grads)
        self._step([None if each is None else as_tensor(each) for each in grads])

    def _step(self, grads: Sequence[torch.Tensor | None]) -> None:
        for param, grad in zip(self._params, grads, strict=True):
            param.grad = grad
        closure = [lambda: torch.zeros(())] if self._needs_closure else []
        with target_code():
            self._optimizer.step(*closure)

    def params(self) -> list[Array]:
        return [to_numpy(each, "param") for each in self._params]

    def held(self, tensor: int, in_group: bool = False) -> dict[Any, Any]:
        """The target's own state for one tensor, or the group of that tensor."""
        if in_group:
            number = next(n for n, group in enumerate(self._groups) if tensor in group.members)
            return self._optimizer.param_groups[number]  # type: ignore[no-any-return]
        state = self._optimizer.state.get(self._params[tensor])
        return state if isinstance(state, dict) else {}

    def states(self) -> list[State]:
        return [self._state(index) for index in range(len(self._params))]

    def _state(self, tensor: int) -> State:
        held = self.held(tensor)
        found = ((name, held.get(key)) for name, key in self._map.buffers.items())
        buffers = {name: to_numpy(each, name) for name, each in found if torch.is_tensor(each)}
        count = self._map.count
        # A group's count belongs to no tensor once one has missed a step. The values will tell.
        if count is None or (count.in_group and self._has_skipped):
            return State(None, buffers)
        value = self.held(tensor, count.in_group).get(count.key)
        return State(None if value is None else float(value) - count.offset, buffers)

    def inject(self, late: Inject) -> None:
        # One step makes the optimizer build its state, in the types that it wants.
        values = [each.detach().clone() for each in self._params]
        self._step([torch.ones_like(each) for each in values])
        for index, (param, value) in enumerate(zip(self._params, values, strict=True)):
            param.detach().copy_(value)
            held = self.held(index)
            for name, placed in late.buffers[index].items():
                key, new = self._map.buffers[name], as_tensor(placed)
                held[key] = new.to(held[key].dtype) if torch.is_tensor(held.get(key)) else new
            if count := self._map.count:
                _assign(
                    self.held(index, count.in_group), count.key, late.steps_taken + count.offset
                )

    def zero_params(self) -> None:
        for each in self._params:
            each.detach().zero_()


def _needs_closure(target: TorchTarget) -> bool:
    """The gradients are set beforehand, so such a `step` gets a closure that does nothing."""
    closure = inspect.signature(target.binding.origin.unwrapped.step).parameters.get("closure")
    return closure is not None and closure.default is closure.empty


def _assign(holder: dict[Any, Any], key: Any, count: int) -> None:
    old = holder.get(key, 0)
    if torch.is_tensor(old):
        old.copy_(torch.tensor(count))
    else:
        holder[key] = type(old)(count)


class _TorchScript(ClassScript):
    def __init__(self, target: TorchTarget, space: Space) -> None:
        super().__init__(target.binding, space)
        self._call = f"optimizer.step({'lambda: torch.zeros(())' * _needs_closure(target)})"
        self._map = target.state_map or StateMap({}, None)

    def start(self, start: Start) -> list[str]:
        params = [f"{torch_source(each)}.requires_grad_()" for each in start.params]
        return self._begin(start, ["import torch"], params)

    def step(self, grads: Sequence[Placed | None]) -> list[str]:
        texts = ("None" if each is None else torch_source(each) for each in grads)
        return [*(f"params[{i}].grad = {text}" for i, text in enumerate(texts)), self._call]

    def inject(self, late: Inject) -> list[str]:
        lines = [
            "values = [p.detach().clone() for p in params]",
            "for p in params: p.grad = torch.ones_like(p)",
            f"{self._call}  # builds the state, which is then replaced",
            "for p, value in zip(params, values): p.detach().copy_(value)",
        ]
        for index, buffers in enumerate(late.buffers):
            for name, each in buffers.items():
                place = self.state(index, name)
                lines.append(f"{place} = {torch_source(each)}.to({place}.dtype)")
        if count := self._map.count:
            holders = "optimizer.param_groups" if count.in_group else "optimizer.state.values()"
            key, value = f"held[{count.key!r}]", late.steps_taken + count.offset
            lines.append(f"for held in {holders}: {key} = {key} * 0 + {value}")
        return lines

    def zero_params(self) -> list[str]:
        return ["for p in params: p.detach().zero_()"]

    def state(self, tensor: int, name: str | None) -> str:
        key = "" if name is None else f"[{self._map.buffers[name]!r}]"
        return f"optimizer.state[params[{tensor}]]{key}"
