"""The optimizers of `truestep.impl.optim`, and subclasses of them."""

from collections.abc import Sequence
from dataclasses import dataclass

from truestep.conformance.arrays import Array
from truestep.conformance.failure import target_code
from truestep.conformance.inputs.actions import Inject, Start
from truestep.conformance.inputs.cases import FEATURES
from truestep.conformance.inputs.layouts import Placed
from truestep.conformance.inputs.space import Space
from truestep.conformance.targets.base import OptimizerTarget, Run, State, require_hardware_format
from truestep.conformance.targets.classes import ClassRun, ClassScript
from truestep.conformance.targets.scripts import Script, numpy_imports, numpy_source


@dataclass(frozen=True)
class ImplTarget(OptimizerTarget):
    @property
    def features(self) -> frozenset[str]:
        return frozenset({*FEATURES, "negative-strides"})

    def start(self, start: Start) -> Run:
        require_hardware_format(start.params[0], "truestep.impl")
        return _ImplRun(self.binding, [each.array for each in start.params], start.groups)

    def script(self, space: Space) -> Script:
        return _ImplScript(self.binding, space)


class _ImplRun(ClassRun):
    def step(self, grads: Sequence[Placed | None]) -> None:
        with target_code():
            self._optimizer.step([None if each is None else each.array for each in grads])

    def params(self) -> list[Array]:
        return self._params

    def states(self) -> list[State]:
        with target_code():
            saved = self._optimizer.state_dict()["state"]
        held = (saved.get(index, {}) for index in range(len(self._params)))
        return [
            State(
                each.get("step"), {k: x for k, x in each.items() if k != "step" and x is not None}
            )
            for each in held
        ]

    def inject(self, late: Inject) -> None:
        with target_code():
            saved = self._optimizer.state_dict()
            for index, buffers in enumerate(late.buffers):
                arrays = {name: each.array for name, each in buffers.items()}
                saved["state"][index] = {"step": late.steps_taken, **arrays}
            self._optimizer.load_state_dict(saved)

    def zero_params(self) -> None:
        for each in self._params:
            each[...] = 0


class _ImplScript(ClassScript):
    def start(self, start: Start) -> list[str]:
        params = [numpy_source(each) for each in start.params]
        return self._begin(start, numpy_imports(start.params[0]), params)

    def step(self, grads: Sequence[Placed | None]) -> list[str]:
        texts = ("None" if each is None else numpy_source(each) for each in grads)
        return [f"optimizer.step([{', '.join(texts)}])"]

    def inject(self, late: Inject) -> list[str]:
        lines = ["saved = optimizer.state_dict()"]
        for index, buffers in enumerate(late.buffers):
            arrays = "".join(f", {name}={numpy_source(each)}" for name, each in buffers.items())
            lines.append(f"saved['state'][{index}] = dict(step={late.steps_taken}{arrays})")
        return [*lines, "optimizer.load_state_dict(saved)"]

    def zero_params(self) -> list[str]:
        return ["for p in params: p[...] = 0"]

    def state(self, tensor: int, name: str | None) -> str:
        return f"optimizer.state_dict()['state'][{tensor}]" + (f"[{name!r}]" if name else "")
