"""What a torch optimizer may do beside its arithmetic, and how its step is then called."""

import inspect
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from dataclasses import dataclass, field, replace
from numbers import Real
from typing import Any, NamedTuple

import numpy as np
import torch

from truestep.adapters.binding import Binding
from truestep.adapters.devices import current_device
from truestep.adapters.inputs.actions import Group, Inject, Start
from truestep.adapters.inputs.layouts import GuardedArray, place
from truestep.adapters.inputs.space import Space
from truestep.adapters.optimizers import ClassRun, ClassScript, class_features
from truestep.adapters.probe_options import starting_options
from truestep.adapters.probed import ProbedRun, ProbedTarget, StateMap
from truestep.adapters.torch import as_tensor
from truestep.adapters.transcript import Script, torch_source
from truestep.adapters.watching import target_code
from truestep.core.formats import BFLOAT16, FLOAT32, Format
from truestep.judge.arrays import Array, to_numpy
from truestep.judge.failure import Failure, Refusal

_EAGER = (
    "torch.compile was switched off, since each of hundreds of cases would compile; "
    "truestep.audit judges the compiled step"
)
_SEEDED = (
    "it draws random numbers, so each step was seeded; "
    "--profile rounding=stochastic judges stochastic rounding"
)


class Traits(NamedTuple):
    compiles: bool = False
    draws: bool = False  # from torch's generator on the CPU, as for stochastic rounding
    has_tensor_rate: bool = False

    @property
    def notes(self) -> list[str]:
        return [_EAGER] * self.compiles + [_SEEDED] * self.draws

    @contextmanager
    def stepping(self, number: int) -> Iterator[None]:
        """With its number as the seed, a step is the same in a run that took over a state."""
        with ExitStack() as stack:
            if self.compiles:
                stack.enter_context(torch.compiler.set_stance("force_eager"))
            if self.draws:
                stack.enter_context(torch.random.fork_rng(devices=[]))
                torch.default_generator.manual_seed(number)
            yield

    def lines(self, number: int, call: str) -> list[str]:
        """What `stepping` does around a call."""
        stance = 'with torch.compiler.set_stance("force_eager"): ' * self.compiles
        return [*[f"torch.manual_seed({number})"] * self.draws, stance + call]


# torch says this at the first step, where a constructor would have turned the option down.
_NO_FUSED_KERNEL = "`fused=True` requires all the params to be floating point Tensors of supported"


@dataclass(frozen=True)
class TorchTarget(ProbedTarget):
    traits: Traits = field(default_factory=Traits)

    sharer = "group"

    @property
    def notes(self) -> Sequence[str]:
        return self.traits.notes

    @property
    def offers(self) -> frozenset[str]:
        return class_features(self.binding)

    @property
    def loads_as_torch_does(self) -> bool:
        return True

    def start(self, start: Start) -> "TorchRun":
        return TorchRun(self, start)

    def script(self, space: Space) -> Script:
        return _TorchScript(self, space)


class TorchRun(ClassRun, ProbedRun):
    def __init__(self, target: TorchTarget, start: Start) -> None:
        params = [torch.nn.Parameter(as_tensor(each)) for each in start.params]
        ProbedRun.__init__(self, target.state_map)
        ClassRun.__init__(self, target.binding, params, start.groups)
        self._needs_closure, self._traits = _needs_closure(target), target.traits
        self._calls = 0

    def _step(self, grads: Sequence[GuardedArray | None]) -> None:
        self._before_step()
        self._apply([None if each is None else as_tensor(each) for each in grads])

    def _apply(self, grads: Sequence[torch.Tensor | None]) -> None:
        for param, grad in zip(self._params, grads, strict=True):
            param.grad = grad
        closure = [lambda: torch.zeros(())] if self._needs_closure else []
        self._calls += 1
        try:
            with self._traits.stepping(self._calls), target_code():
                self._optimizer.step(*closure)
        except Failure as failure:
            if _NO_FUSED_KERNEL in failure.problem:
                raise Refusal(f"it has no fused kernel for {current_device()}") from None
            raise

    def params(self) -> list[Array]:
        return [to_numpy(each, "param") for each in self._params]

    def _holder(self, tensor: int, shared: bool = False) -> dict[Any, Any]:
        """The target's own state for one tensor, or the group of that tensor."""
        if shared:
            number = next(n for n, group in enumerate(self._groups) if tensor in group.members)
            return self._optimizer.param_groups[number]  # type: ignore[no-any-return]
        state = self._optimizer.state.get(self._params[tensor])
        return state if isinstance(state, dict) else {}

    def held(self, tensor: int, shared: bool = False) -> dict[Any, Array]:
        return dict(_arrays(self._holder(tensor, shared)))

    def set_rate(self, rate: float) -> None:
        """A rate that is a tensor is filled, as torch's schedulers do."""
        if not self._traits.has_tensor_rate:
            return super().set_rate(rate)
        for name, value in self._binding.keywords({"lr": rate}).items():
            self._optimizer.param_groups[0][name].fill_(value)

    def has_tensor_rate(self) -> bool:
        group = self._optimizer.param_groups[0]
        return any(torch.is_tensor(group.get(x)) for x in self._binding.arguments.get("lr", ()))

    def inject(self, late: Inject) -> None:
        # One step makes the optimizer build its state, in the types that it wants.
        values = [each.detach().clone() for each in self._params]
        self._apply([torch.ones_like(each) for each in values])
        for index, (param, value) in enumerate(zip(self._params, values, strict=True)):
            param.detach().copy_(value)
            held = self._holder(index)
            for name, placed in late.buffers[index].items():
                key, new = self._map.buffers[name], as_tensor(placed)
                held[key] = new.to(held[key].dtype) if torch.is_tensor(held.get(key)) else new
            for count in self._map.counts:
                holder = self._holder(index, count.shared)
                _assign(holder, count.key, late.steps_taken + count.offset)
        for group in self._optimizer.param_groups:
            group.update(_running(self._binding, late))
        self._calls = late.steps_taken

    def zero_params(self) -> None:
        for each in self._params:
            each.detach().zero_()


def _arrays(holder: Mapping[Any, Any]) -> Iterator[tuple[Any, Array]]:
    for key, each in holder.items():
        if hasattr(each, "__tensor_flatten__"):  # a subclass that wraps other tensors
            inner = each.__tensor_flatten__()[0]
            yield from _arrays({f"{key}.{name}": getattr(each, name) for name in inner})
        elif torch.is_tensor(each) and each.layout == torch.strided:
            yield key, to_numpy(each, "state")
        elif isinstance(each, Real):
            yield key, np.array(float(each))


def _needs_closure(target: TorchTarget) -> bool:
    """The gradients are set beforehand, so such a `step` gets a closure that does nothing."""
    closure = inspect.signature(target.binding.origin.unwrapped.step).parameters.get("closure")
    return closure is not None and closure.default is closure.empty


def _running(binding: Binding, late: Inject) -> dict[str, float]:
    return {binding.state_names.get(name, name): x for name, x in late.running.items()}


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
        self._traits, self._calls = target.traits, 0

    def start(self, start: Start) -> list[str]:
        params = [f"{torch_source(each)}.requires_grad_()" for each in start.params]
        self._calls = 0
        return self._begin(start, ["import torch"], params)

    def set_rate(self, rate: float) -> list[str]:
        if not self._traits.has_tensor_rate:
            return super().set_rate(rate)
        keywords = self._binding.keywords({"lr": rate}).items()
        return [f"optimizer.param_groups[0][{name!r}].fill_({x})" for name, x in keywords]

    def step(self, grads: Sequence[GuardedArray | None]) -> list[str]:
        texts = ("None" if each is None else torch_source(each) for each in grads)
        given = (f"params[{i}].grad = {text}" for i, text in enumerate(texts))
        self._calls += 1
        return [*self._before_step(), *given, *self._traits.lines(self._calls, self._call)]

    def inject(self, late: Inject) -> list[str]:
        self._calls = late.steps_taken
        lines = [
            "values = [p.detach().clone() for p in params]",
            "for p in params: p.grad = torch.ones_like(p)",
            *self._traits.lines(1, f"{self._call}  # builds the state, which is then replaced"),
            "for p, value in zip(params, values): p.detach().copy_(value)",
        ]
        for index, buffers in enumerate(late.buffers):
            for name, each in buffers.items():
                place = self.state(index, name)
                lines.append(f"{place} = {torch_source(each)}.to({place}.dtype)")
        for count in self._map.counts:
            holders = "optimizer.param_groups" if count.shared else "optimizer.state.values()"
            key, value = f"held[{count.key!r}]", late.steps_taken + count.offset
            lines.append(f"for held in {holders}: {key} = {key} * 0 + {value}")
        if running := _running(self._binding, late):
            lines.append(f"for group in optimizer.param_groups: group.update({running})")
        return lines

    def zero_params(self) -> list[str]:
        return ["for p in params: p.detach().zero_()"]

    def state(self, tensor: int, name: str | None) -> str:
        key = "" if name is None else f"[{self._map.buffers[name]!r}]"
        return f"optimizer.state[params[{tensor}]]{key}"


_NO_COMPILING = "fail_on_recompile"


def with_habits(target: TorchTarget) -> TorchTarget:
    # A step that would compile ends at once, so what else it does shows only in the next.
    for format in (FLOAT32, FLOAT32, BFLOAT16):
        target = replace(target, traits=_traits(target, format) or target.traits)
    return target


def _traits(target: TorchTarget, format: Format) -> Traits | None:
    ones, known = np.ones((3, 7), format.dtype), target.traits
    with warnings.catch_warnings(action="ignore"), torch.random.fork_rng(devices=[]):
        for options in starting_options(target.binding):
            with suppress(Failure, Refusal):
                run = target.start(Start([place(ones)], [Group(options, [0])]))
                before = torch.get_rng_state()
                compiles = _would_compile(run, ones) or known.compiles
                draws = known.draws or not torch.equal(before, torch.get_rng_state())
                return Traits(compiles, draws, run.has_tensor_rate())
    return None


def _would_compile(run: TorchRun, grad: Array) -> bool:
    has_stances = hasattr(torch.compiler, "set_stance")  # from torch 2.6
    try:
        with torch.compiler.set_stance(_NO_COMPILING) if has_stances else nullcontext():
            run.step([place(grad)])
    except Failure as failure:
        return _NO_COMPILING in str(failure.__cause__)
    return False
