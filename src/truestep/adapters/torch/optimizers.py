"""Subclasses of `torch.optim.Optimizer`, and the trial steps that show how a user's must be run."""

import inspect
import warnings
from collections.abc import Mapping, Sequence
from contextlib import nullcontext, suppress
from dataclasses import dataclass, field, replace
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
import torch

from truestep.adapters.devices import current_device
from truestep.adapters.inputs.actions import Group, Inject, Start
from truestep.adapters.inputs.layouts import GuardedArray, place
from truestep.adapters.inputs.sparse import SparseGradient, as_sparse
from truestep.adapters.libraries import get_library
from truestep.adapters.optimizers import ClassRun, class_features
from truestep.adapters.probe_options import starting_options
from truestep.adapters.probed import ProbedRun, ProbedTarget
from truestep.adapters.torch.quantised import Quantised, parts_of, quantised_state
from truestep.adapters.transcript import Transcript
from truestep.core.formats import BFLOAT16, FLOAT32, Format
from truestep.judge.arrays import Array, to_numpy
from truestep.judge.encoded import SCALE, Encoded
from truestep.judge.failure import Failure, Refusal
from truestep.judge.sparse import is_sparse

_EAGER = (
    "torch.compile was switched off, since each of hundreds of cases would compile; "
    "truestep.audit judges the compiled step"
)
_SEEDED = (
    "it draws random numbers, so each step was seeded; "
    "--profile rounding=stochastic judges stochastic rounding"
)
# torch says this at the first step, where a constructor would have turned the option down.
_NO_FUSED_KERNEL = "`fused=True` requires all the params to be floating point Tensors of supported"
_NO_COMPILING = "fail_on_recompile"


class Traits(NamedTuple):
    """What an optimizer may do beside its arithmetic."""

    compiles: bool = False
    draws: bool = False  # from torch's generator on the CPU, as for stochastic rounding
    has_tensor_rate: bool = False

    @property
    def notes(self) -> list[str]:
        return [_EAGER] * self.compiles + [_SEEDED] * self.draws


@dataclass(frozen=True)
class TorchTarget(ProbedTarget):
    traits: Traits = field(default_factory=Traits)

    sharer, reads_codes, takes_sparse = "group", True, True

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


class TorchRun(ClassRun, ProbedRun):
    def __init__(self, target: TorchTarget, start: Start) -> None:
        self._traits, transcript = target.traits, Transcript(get_library("torch"))
        self._binding = target.binding
        params = list(map(self._handed, start.params))
        transcript.prepare("params = list(map(torch.nn.Parameter, $params))", params=params)
        ProbedRun.__init__(self, target.state_map)
        ClassRun.__init__(self, transcript, target.binding, start.groups)
        self._step_line = _step_line(target.binding.origin.unwrapped, target.traits.compiles)
        self._count_seeds_from(1)

    def _handed(self, placed: GuardedArray) -> GuardedArray:
        """With no storage offset, as in a reproduction, since that matters to a sparse kernel."""
        is_plain = placed.layout == "contiguous" and current_device() == "cpu"
        if is_plain and is_sparse(self._binding.rule):
            return replace(placed, buffer=placed.buffer[placed.offset :], offset=0)
        return placed

    def _count_seeds_from(self, number: int) -> None:
        """With its number as the seed, a step is the same in a run that took over a state."""
        if self._traits.draws:
            self.transcript.include("import itertools")
            self.transcript.prepare("seeds = itertools.count($number)", number=number)

    def _step(self, grads: Sequence[GuardedArray | None]) -> None:
        self._before_step()
        for index, grad in enumerate(grads):
            self._set_gradient(f"params[{index}].grad", grad)
        self._apply()

    def _set_gradient(self, name: str, grad: GuardedArray | None) -> None:
        if grad is None or not (isinstance(grad, SparseGradient) or is_sparse(self._binding.rule)):
            return self.transcript.prepare(f"{name} = $grad", grad=grad)
        sparse = as_sparse(grad)
        made = f"torch.sparse_coo_tensor($indices, $values, {sparse.shape}, check_invariants=True)"
        self.transcript.prepare(f"{name} = {made}", indices=place(sparse.indices), values=sparse)

    def _apply(self, comment: str = "") -> None:
        try:
            with torch.random.fork_rng(devices=[]) if self._traits.draws else nullcontext():
                if self._traits.draws:
                    self.transcript.prepare("torch.default_generator.manual_seed(next(seeds))")
                self.transcript.run(self._step_line + comment)
        except Failure as failure:
            if _NO_FUSED_KERNEL in failure.problem:
                raise Refusal(f"it has no fused kernel for {current_device()}") from None
            raise

    def params(self) -> list[Array]:
        return [to_numpy(each, "param") for each in self._params]

    def _group_of(self, tensor: int) -> int:
        return next(n for n, group in enumerate(self._groups) if tensor in group.members)

    def _holder(self, tensor: int, shared: bool = False) -> dict[Any, Any] | None:
        """The target's own state for one tensor, or the group of that tensor."""
        if shared:
            group: dict[Any, Any] = self._optimizer.param_groups[self._group_of(tensor)]
            return group
        state = self._optimizer.state.get(self._params[tensor])
        return state if isinstance(state, dict) else None

    def held(self, tensor: int, shared: bool = False) -> dict[Any, Array]:
        parts = parts_of(self._holder(tensor, shared) or {}, nested=not shared)
        return {key: to_numpy(each, "state") for key, _, each in parts}

    def _quantised(self, tensor: int) -> dict[str, Quantised]:
        param, rule = self._params[tensor], self._binding.rule
        return quantised_state(self._optimizer, param, param.numel(), rule, self._map.layouts)

    def encoded(self, tensor: int) -> dict[str, Encoded]:
        return {name: each.read() for name, each in self._quantised(tensor).items()}

    def set_encoded(self, tensor: int, saved: Mapping[str, Encoded]) -> None:
        for name, each in self._quantised(tensor).items():
            if name in saved and saved[name].block == each.block:
                each.write(saved[name])

    def set_rate(self, rate: float) -> None:
        """A rate that is a tensor is filled, as torch's schedulers do."""
        if not self._traits.has_tensor_rate:
            return super().set_rate(rate)
        for name in self._binding.keywords({"lr": rate}):
            self.transcript.prepare(f"optimizer.param_groups[0][{name!r}].fill_($rate)", rate=rate)

    def has_tensor_rate(self) -> bool:
        group = self._optimizer.param_groups[0]
        return any(torch.is_tensor(group.get(x)) for x in self._binding.arguments.get("lr", ()))

    def inject(self, late: Inject) -> None:
        transcript = self.transcript
        # One step makes the optimizer build its state, in the types that it wants.
        transcript.prepare("values = [p.detach().clone() for p in params]")
        layout = ".to_sparse()" * is_sparse(self._binding.rule)
        transcript.prepare(f"for p in params: p.grad = torch.ones_like(p){layout}")
        self._apply("  # builds the state, which is then replaced")
        transcript.prepare("for p, value in zip(params, values): p.detach().copy_(value)")
        for tensor, buffers in enumerate(late.buffers):
            # Codes are left as that step made them. The next is judged from what they hold.
            quantised = self._quantised(tensor)
            for name in (each for each in buffers if each not in quantised):
                self._assign(tensor, False, self._map.buffers[name], self._handed(buffers[name]))
            for count in self._map.counts:
                self._assign(tensor, count.shared, count.key, late.steps_taken + count.offset)
            for key, number in ((self._map.running[k], x) for k, x in late.running.items()):
                self._assign(tensor, key not in self.held(tensor), key, number)
        self._count_seeds_from(late.steps_taken + 1)

    def _assign(self, tensor: int, shared: bool, key: Any, value: GuardedArray | float) -> None:
        """The new value takes the type of the old."""
        if (holder := self._holder(tensor, shared)) is None:
            return
        where = f"param_groups[{self._group_of(tensor)}]" if shared else f"state[params[{tensor}]]"
        old, entry = holder.get(key, 0), f"optimizer.{where}[$key]"
        if isinstance(value, GuardedArray) and isinstance(old, float):
            line = f"{entry} = $value.item()"
        elif isinstance(value, GuardedArray):
            line = f"{entry} = $value" + (f".to({old.dtype})" if torch.is_tensor(old) else "")
        elif torch.is_tensor(old):
            line = f"{entry}.copy_(torch.tensor($value))"
        else:
            line, value = f"{entry} = $value", type(old)(value) if isinstance(value, int) else value
        self.transcript.prepare(line, key=key, value=value)

    def zero_params(self) -> None:
        self.transcript.prepare("for p in params: p.detach().zero_()")

    def _shown_source(self, failure: Failure) -> str:
        tensor, found = failure.tensor or 0, failure.violation
        name = found.output.removesuffix(SCALE) if found else "param"
        if not found or name == "param" or not (own := self._quantised(tensor).get(name)):
            return super()._shown_source(failure)
        at = np.arange(own.size).reshape(self._params[tensor].shape)[found.index]
        return own.source(self._param_source(tensor), int(at), name != found.output)

    def _state_source(self, tensor: int, name: str | None) -> str:
        key = "" if name is None else f"[{self._map.buffers[name]!r}]"
        return f"optimizer.state[params[{tensor}]]{key}"


@lru_cache(maxsize=64)
def _step_line(kind: Any, compiles: bool) -> str:
    # The gradients are set beforehand, so a `step` that needs a closure gets one that does nothing.
    closure = inspect.signature(kind.step).parameters.get("closure")
    needs_closure = closure is not None and closure.default is closure.empty
    stance = 'with torch.compiler.set_stance("force_eager"): ' * compiles
    return f"{stance}optimizer.step({'lambda: torch.zeros(())' * needs_closure})"


def with_traits(target: TorchTarget) -> TorchTarget:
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
