"""The optimizers of `truestep.impl.optim`, and subclasses of them."""

from collections.abc import Sequence
from dataclasses import dataclass

from truestep.adapters.base import OptimizerTarget, Run, State, require_hardware_format
from truestep.adapters.classes import ClassRun, ClassScript, class_features
from truestep.adapters.cupy_arrays import as_array
from truestep.adapters.inputs.actions import Inject, Start
from truestep.adapters.inputs.layouts import GuardedArray
from truestep.adapters.inputs.space import Space
from truestep.adapters.scripts import Script, numpy_imports, numpy_source
from truestep.adapters.watching import target_code
from truestep.judge.arrays import Array, to_numpy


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
