"""A plain function on NumPy or CuPy arrays: `step(param, grad, state, **options)`."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from truestep.adapters.base import OptimizerTarget, Run, State, require_hardware_format
from truestep.adapters.binding import Binding
from truestep.adapters.inputs.actions import Inject, Start
from truestep.adapters.inputs.cases import FEATURES
from truestep.adapters.inputs.layouts import GuardedArray
from truestep.adapters.inputs.space import Space
from truestep.adapters.numpy import as_array, moved
from truestep.adapters.optimizers import ClassRun, ClassScript, class_features
from truestep.adapters.transcript import Script, moved_source, numpy_imports, numpy_source
from truestep.adapters.watching import target_code
from truestep.core.errors import UsageError
from truestep.core.options import rational
from truestep.judge.arrays import Array, to_numpy
from truestep.judge.failure import Failure, require_array


@dataclass(frozen=True)
class FunctionTarget(OptimizerTarget):
    @property
    def features(self) -> frozenset[str]:
        # The function sees one tensor at a time, and the caller keeps its state.
        lacking = {"groups", "mixed-dtypes", "absent-gradients", "reloads", "modes"}
        return frozenset({*FEATURES, "negative-strides"} - lacking)

    def start(self, start: Start) -> Run:
        return FunctionRun(self.binding, start)

    def script(self, space: Space) -> Script:
        return _FunctionScript(self.binding)


def _their_name(binding: Binding, name: str) -> str:
    return binding.state_names.get(name, name)


def _starting_values(binding: Binding, start: Start) -> dict[str, Any]:
    """What each of the rule's buffers is filled with, whether the options use it or not."""
    buffers = binding.rule.buffers.items()
    return {
        _their_name(binding, name): each.start(start.groups[0].options) for name, each in buffers
    }


def _running(binding: Binding, given: Mapping[str, float]) -> dict[str, float]:
    return {_their_name(binding, name): given.get(name, 0.0) for name in binding.rule.running}


class FunctionRun(Run):
    def __init__(self, binding: Binding, start: Start) -> None:
        self._binding = binding
        self._keywords = binding.all_keywords(start.groups[0].options)
        self._params = list(map(as_array, start.params))
        values = _starting_values(binding, start).items()
        self._states: list[dict[str, Any]] = [
            {
                name: None if x is None else moved(np.full(param.shape, x, param.dtype))
                for name, x in values
            }
            | _running(binding, {})
            for param in self._params
        ]
        self._returned: list[Mapping[str, Any]] = [{} for _ in self._params]
        self._counts = [0] * len(self._params)

    def step(self, grads: Sequence[GuardedArray | None]) -> None:
        for index, grad in enumerate(grads):
            if grad is not None:
                self._step_one(index, as_array(grad))

    def _step_one(self, index: int, grad: Array) -> None:
        param = self._params[index]
        state = {**self._states[index], _their_name(self._binding, "step"): self._counts[index]}
        try:
            with target_code():
                result = self._binding.origin.value(param, grad, dict(state), **self._keywords)
        except Failure as failure:
            if isinstance(error := failure.__cause__, KeyError):
                failure.problem += f" (the state holds {', '.join(state)})"
            raise failure from error
        new_param, returned = self._unpack(result, state)
        if result[0] is not param:  # the state may keep the old one, which is overwritten next
            returned = {key: x.copy() if _is_view(x, param) else x for key, x in returned.items()}
        if (new_param.shape, new_param.dtype) == (param.shape, param.dtype):
            param[...] = moved(new_param)  # so that it keeps its layout
        else:
            self._params[index] = moved(new_param)
        self._returned[index] = returned
        self._states[index] = {**self._states[index], **returned}
        self._counts[index] += 1

    def _unpack(self, result: Any, given: Mapping[str, Any]) -> tuple[Array, Mapping[str, Any]]:
        name = self._binding.origin.name
        is_pair = isinstance(result, tuple | list) and len(result) == 2
        if not is_pair or not isinstance(result[1], Mapping):
            raise UsageError(f"{name} must return (new_param, new_state), with the state a dict")
        strangers = [
            key for key, x in result[1].items() if key not in given and hasattr(x, "shape")
        ]
        buffers = [key for key in given if key != _their_name(self._binding, "step")]
        is_used = any(_is_new(result[1].get(key), given[key]) for key in buffers)
        if strangers and not is_used and not self._binding.is_blind:
            raise UsageError(
                f"{name} keeps its state in {', '.join(map(str, strangers))}, but the rule's is "
                f"{', '.join(buffers)}; name each with --map OURS=THEIRS"
            )
        return require_array("param", result[0]), result[1]

    def params(self) -> list[Array]:
        return [to_numpy(each, "param") for each in self._params]

    def states(self) -> list[State]:
        return [self._state(each) for each in self._returned]

    def _state(self, held: Mapping[str, Any]) -> State:
        values = {
            name: held.get(_their_name(self._binding, name)) for name in self._binding.rule.buffers
        }
        buffers = {name: require_array(name, x) for name, x in values.items() if x is not None}
        count = held.get(_their_name(self._binding, "step"))
        try:
            return State(None if count is None else float(rational(count, "step")), buffers)
        except UsageError as error:
            raise Failure("count", str(error)) from None

    def inject(self, late: Inject) -> None:
        for index, buffers in enumerate(late.buffers):
            arrays = {_their_name(self._binding, name): as_array(x) for name, x in buffers.items()}
            self._states[index] |= arrays | _running(self._binding, late.running)
            self._returned[index] = arrays
            self._counts[index] = late.steps_taken

    def set_rate(self, rate: float) -> None:
        self._keywords |= self._binding.keywords({"lr": rate})

    def zero_params(self) -> None:
        for each in self._params:
            each[...] = 0

    def group_settings(self) -> Mapping[str, Any]:
        return self._keywords


def _is_view(value: Any, param: Any) -> bool:
    are_on_host = isinstance(value, np.ndarray) and isinstance(param, np.ndarray)
    return value is param or (are_on_host and np.may_share_memory(value, param))


def _is_new(returned: Any, given: Any) -> bool:
    return returned is not None and returned is not given


class _FunctionScript(Script):
    def __init__(self, binding: Binding) -> None:
        self._binding = binding
        self._step = _their_name(binding, "step")

    def start(self, start: Start) -> list[str]:
        filled = "".join(
            f", {name!r}: {x if x is None else moved_source(f'np.full(p.shape, {x}, p.dtype)')}"
            for name, x in _starting_values(self._binding, start).items()
        ) + "".join(f", {name!r}: 0.0" for name in _running(self._binding, {}))
        # A count that comes back is kept only where it is judged. Elsewhere it may be the old one.
        rule, counted = self._binding.rule, f"{self._step!r}: count + 1"
        is_judged = rule.uses_step(rule.options.resolve(start.groups[0].options))
        is_judged &= not self._binding.window_argument  # that is given the count of its calls
        merged = f"{counted}, **state" if is_judged else f"**state, {counted}"
        return [
            *numpy_imports(start.params[0]),
            *self._binding.origin.imports,
            f"options = {self._binding.all_keywords(start.groups[0].options)}",
            f"params = [{', '.join(map(numpy_source, start.params))}]",
            f"states = [{{{self._step!r}: 0{filled}}} for p in params]",
            "def take_step(i, grad):",
            f"    count = states[i][{self._step!r}]",
            f"    new, state = {self._binding.origin.name}(params[i], grad, states[i], **options)",
            f"    states[i] = {{**states[i], {merged}}}",
            "    params[i] = new",
        ]

    def step(self, grads: Sequence[GuardedArray | None]) -> list[str]:
        return [f"take_step({i}, {numpy_source(x)})" for i, x in enumerate(grads) if x is not None]

    def inject(self, late: Inject) -> list[str]:
        lines = []
        for index, buffers in enumerate(late.buffers):
            lines.append(f"states[{index}][{self._step!r}] = {late.steps_taken}")
            lines += [f"{self.state(index, name)} = {x}" for name, x in late.running.items()]
            lines += [
                f"{self.state(index, name)} = {numpy_source(x)}" for name, x in buffers.items()
            ]
        return lines

    def set_rate(self, rate: float) -> list[str]:
        return [f"options.update({self._binding.keywords({'lr': rate})})"]

    def zero_params(self) -> list[str]:
        return ["params = [np.zeros_like(p) for p in params]"]

    def state(self, tensor: int, name: str | None) -> str:
        key = "" if name is None else f"[{_their_name(self._binding, name)!r}]"
        return f"states[{tensor}]{key}"


@dataclass(frozen=True)
class ImplTarget(OptimizerTarget):
    @property
    def features(self) -> frozenset[str]:
        return class_features(self.binding) | {"negative-strides"}

    def start(self, start: Start) -> Run:
        require_hardware_format(start.params[0], "truestep.impl")
        return _ImplRun(self.binding, list(map(as_array, start.params)), start.groups)

    def script(self, space: Space) -> Script:
        return _ImplScript(self.binding, space)


class _ImplRun(ClassRun):
    def step(self, grads: Sequence[GuardedArray | None]) -> None:
        self._before_step()
        given = [None if each is None else as_array(each) for each in grads]
        with target_code():
            self._optimizer.step(given)

    def params(self) -> list[Array]:
        return [to_numpy(each, "param") for each in self._params]

    def states(self) -> list[State]:
        with target_code():
            saved = self._optimizer.state_dict()
        states = []
        for group, held in zip(self._groups, saved["param_groups"], strict=True):
            for own in (saved["state"].get(index, {}) for index in group.members):
                buffers = {
                    k: to_numpy(x, k) for k, x in own.items() if k != "step" and x is not None
                }
                states.append(State(held.get("running", own).get("step"), buffers))
        return states

    def inject(self, late: Inject) -> None:
        given = [{name: as_array(x) for name, x in each.items()} for each in late.buffers]
        with target_code():
            saved = self._optimizer.state_dict()
            for index, arrays in enumerate(given):
                saved["state"][index] = {"step": late.steps_taken, **arrays}
            for group in (each for each in saved["param_groups"] if "running" in each):
                group["running"] = {"step": late.steps_taken, **late.running}
            self._optimizer.load_state_dict(saved)

    def zero_params(self) -> None:
        for each in self._params:
            each[...] = 0


class _ImplScript(ClassScript):
    def start(self, start: Start) -> list[str]:
        params = [numpy_source(each) for each in start.params]
        return self._begin(start, numpy_imports(*start.params), params)

    def step(self, grads: Sequence[GuardedArray | None]) -> list[str]:
        texts = ("None" if each is None else numpy_source(each) for each in grads)
        return [*self._before_step(), f"optimizer.step([{', '.join(texts)}])"]

    def inject(self, late: Inject) -> list[str]:
        lines = ["saved = optimizer.state_dict()"]
        for index, buffers in enumerate(late.buffers):
            arrays = "".join(f", {name}={numpy_source(each)}" for name, each in buffers.items())
            lines.append(f"saved['state'][{index}] = dict(step={late.steps_taken}{arrays})")
        if "weights" in self._binding.rule.switches:
            running = {"step": late.steps_taken, **late.running}
            lines.append(f"for group in saved['param_groups']: group['running'] = {running}")
        return [*lines, "optimizer.load_state_dict(saved)"]

    def zero_params(self) -> list[str]:
        return ["for p in params: p[...] = 0"]

    def state(self, tensor: int, name: str | None) -> str:
        return f"optimizer.state_dict()['state'][{tensor}]" + (f"[{name!r}]" if name else "")
