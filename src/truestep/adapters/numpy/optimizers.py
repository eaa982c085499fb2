"""Optimizers on NumPy or CuPy arrays: a plain `step(param, grad, state, **options)`, and ours."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from truestep.adapters.base import OptimizerTarget, Run, State, require_hardware_format
from truestep.adapters.binding import Binding
from truestep.adapters.devices import current_device, transferring
from truestep.adapters.inputs.actions import Inject, Start
from truestep.adapters.inputs.cases import FEATURES
from truestep.adapters.inputs.layouts import GuardedArray, place
from truestep.adapters.libraries import get_library
from truestep.adapters.optimizers import ClassRun, class_features
from truestep.adapters.transcript import Transcript
from truestep.core.errors import UsageError
from truestep.core.options import Options, rational
from truestep.impl.devices import get_device
from truestep.judge.arrays import Array, to_numpy
from truestep.judge.failure import Failure, require_array

# The caller counts the steps, whatever count comes back.
_CARRIED = "def carried(old, new): return {{**old, **new, {0!r}: old[{0!r}] + 1}}"


@dataclass(frozen=True)
class FunctionTarget(OptimizerTarget):
    @property
    def features(self) -> frozenset[str]:
        # The function sees one tensor at a time, and the caller keeps its state.
        lacking = {"groups", "mixed-dtypes", "absent-gradients", "reloads", "modes"}
        return frozenset({*FEATURES, "negative-strides"} - lacking)

    def start(self, start: Start) -> Run:
        return FunctionRun(self.binding, start)


def _their_name(binding: Binding, name: str) -> str:
    return binding.state_names.get(name, name)


def _running(binding: Binding, given: Mapping[str, float]) -> dict[str, float]:
    return {_their_name(binding, name): each for name, each in given.items()}


class FunctionRun(Run):
    def __init__(self, binding: Binding, start: Start) -> None:
        self._binding, options = binding, start.groups[0].options
        self._keywords, self._count = binding.all_keywords(options), _their_name(binding, "step")
        self.transcript = transcript = Transcript(get_library("numpy"))
        transcript.include(_CARRIED.format(self._count))
        transcript.prepare("options = $options", options=self._keywords)
        transcript.prepare("params = $params", params=start.params)
        states = [self._fresh_state(each.array, options) for each in start.params]
        transcript.prepare("states = $states", states=states)
        self._params, self._states = transcript.names["params"], transcript.names["states"]
        self._returned: list[Mapping[str, Any]] = [{} for _ in start.params]
        self._options = options

    def _fresh_state(self, param: Array, options: Options) -> dict[str, Any]:
        """With each of the rule's buffers, whether the options use it or not."""
        rule, buffers = self._binding.rule, {}
        for name, shape in rule.buffer_shapes(param.shape).items():
            start = rule.buffers[name].start(options)
            filled = np.broadcast_to(np.full((), start or 0, param.dtype), shape)
            buffers[_their_name(self._binding, name)] = None if start is None else place(filled)
        numbers = _running(self._binding, rule.numbers_after(options, 0))
        return {**buffers, **numbers, self._count: 0}

    def step(self, grads: Sequence[GuardedArray | None]) -> None:
        for index, grad in enumerate(grads):
            if grad is not None:
                self._step_one(index, grad)

    def _step_one(self, index: int, grad: GuardedArray) -> None:
        transcript, param, state = self.transcript, self._params[index], self._states[index]
        line = f"result = $target(params[{index}], $grad, dict(states[{index}]), **options)"
        try:
            transcript.run(line, target=self._binding.origin, grad=grad)
        except Failure as failure:
            if isinstance(error := failure.__cause__, KeyError):
                failure.problem += f" (the state holds {', '.join(state)})"
            raise failure from error
        result = transcript.names["result"]
        new, returned = self._unpack(result, state)
        if result[0] is not param and any(_is_view(x, param) for x in returned.values()):
            # The state keeps the old parameter, which is overwritten next.
            transcript.include("import copy")
            transcript.prepare("result = result[0], copy.deepcopy(result[1])")
            returned = transcript.names["result"][1]
        with transferring():  # it may have come back as any library's array
            transcript.names["result"] = get_device(current_device()).put(new), returned
        # Written in place, the parameter keeps its layout.
        whole = "[...]" * ((new.shape, new.dtype) == (param.shape, param.dtype))
        transcript.prepare(
            f"params[{index}]{whole}, states[{index}] = "
            f"result[0], carried(states[{index}], result[1])"
        )
        self._returned[index] = returned

    def _unpack(self, result: Any, given: Mapping[str, Any]) -> tuple[Array, Mapping[str, Any]]:
        name = self._binding.origin.name
        is_pair = isinstance(result, tuple | list) and len(result) == 2
        if not is_pair or not isinstance(result[1], Mapping):
            raise UsageError(f"{name} must return (new_param, new_state), with the state a dict")
        strangers = [
            key for key, x in result[1].items() if key not in given and hasattr(x, "shape")
        ]
        buffers = [key for key in given if key != self._count]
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
        rule, count = self._binding.rule, held.get(self._count)
        names = (*rule.buffers, *rule.running)
        values = ((x, held.get(_their_name(self._binding, x))) for x in names)
        shown = {k: np.array(x) if type(x) is float else x for k, x in values if x is not None}
        buffers = {k: require_array(k, x) for k, x in shown.items() if k in rule.buffers}
        try:
            numbers = {k: np.array(float(rational(shown[k], k))) for k in shown.keys() - buffers}
            return State(
                None if count is None else float(rational(count, "step")), buffers, numbers
            )
        except UsageError as error:
            raise Failure("count", str(error)) from None

    def inject(self, late: Inject) -> None:
        for index, buffers in enumerate(late.buffers):
            arrays = {_their_name(self._binding, name): x for name, x in buffers.items()}
            numbers = {**_running(self._binding, late.running), self._count: late.steps_taken}
            self.transcript.prepare(f"states[{index}] |= $state", state=arrays | numbers)
            self._returned[index] = {name: self._states[index][name] for name in arrays}

    def set_rate(self, rate: float) -> None:
        rule = self._binding.rule
        kept: list[Any] = [*rule.buffers.values(), *rule.running.values()]
        if any(each.initial == "lr" for each in kept):
            # Such state starts at the rate of the tensor's first step.
            for index in (at for at, x in enumerate(self._states) if not x[self._count]):
                state = self._fresh_state(self._params[index], {**self._options, "lr": rate})
                self.transcript.prepare(f"states[{index}] = $state", state=state)
        self.transcript.prepare("options |= $rate", rate=self._binding.keywords({"lr": rate}))

    def zero_params(self) -> None:
        self.transcript.prepare("for p in params: p[...] = 0")

    def group_settings(self) -> Mapping[str, Any]:
        return self._keywords

    def _state_source(self, tensor: int, name: str | None) -> str:
        if name is None:
            return "result[1]"
        return f"states[{tensor}][{_their_name(self._binding, name)!r}]"


def _is_view(value: Any, param: Any) -> bool:
    are_on_host = isinstance(value, np.ndarray) and isinstance(param, np.ndarray)
    return value is param or (are_on_host and np.may_share_memory(value, param))


def _is_new(returned: Any, given: Any) -> bool:
    return returned is not None and returned is not given


@dataclass(frozen=True)
class ImplTarget(OptimizerTarget):
    @property
    def features(self) -> frozenset[str]:
        return class_features(self.binding) | {"negative-strides"}

    def start(self, start: Start) -> Run:
        require_hardware_format(start.params[0], "truestep.impl")
        transcript = Transcript(get_library("numpy"))
        transcript.prepare("params = $params", params=start.params)
        return _ImplRun(transcript, self.binding, start.groups)


class _ImplRun(ClassRun):
    def step(self, grads: Sequence[GuardedArray | None]) -> None:
        self._before_step()
        self.transcript.run("optimizer.step($grads)", grads=list(grads))

    def params(self) -> list[Array]:
        return [to_numpy(each, "param") for each in self._params]

    def states(self) -> list[State]:
        is_latest = self._optimizer is self.transcript.names["optimizer"]
        saved = self.transcript.evaluate(f"{'optimizer' if is_latest else 'source'}.state_dict()")
        states = []
        for group, held in zip(self._groups, saved["param_groups"], strict=True):
            for own in (saved["state"].get(index, {}) for index in group.members):
                shown, running = held.get("running", own), self._binding.rule.running
                arrays = {k: x for k, x in own.items() if k not in ("step", *running)}
                buffers = {k: to_numpy(x, k) for k, x in arrays.items() if x is not None}
                numbers = {k: np.array(float(shown[k])) for k in running if k in shown}
                states.append(State(shown.get("step"), buffers, numbers))
        return states

    def inject(self, late: Inject) -> None:
        transcript, count = self.transcript, {"step": late.steps_taken}
        transcript.run("saved = optimizer.state_dict()")
        is_shared = any("running" in each for each in transcript.names["saved"]["param_groups"])
        own = count if is_shared else {**count, **late.running}
        for index, buffers in enumerate(late.buffers):
            transcript.run(f"saved['state'][{index}] = $state", state={**own, **buffers})
        if is_shared:
            line = "for group in saved['param_groups']: group['running'] = dict(**$running)"
            transcript.run(line, running={**count, **late.running})
        transcript.run("optimizer.load_state_dict(saved)")

    def zero_params(self) -> None:
        self.transcript.prepare("for p in params: p[...] = 0")

    def _state_source(self, tensor: int, name: str | None) -> str:
        return f"optimizer.state_dict()['state'][{tensor}]" + (f"[{name!r}]" if name else "")
