"""Runs a torch model on stand-ins for its parameters and buffers, so that nothing of it changes."""

import hashlib
import random
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import numpy as np
import torch
from torch.nn.parameter import is_lazy

from truestep.adapters.references.torch import eagerly
from truestep.adapters.torch.batches import Feeder, Loss, is_dtensor, map_tensors, one_real
from truestep.comparison.pytorch.copies import ModuleSetup
from truestep.comparison.pytorch.dispatch import dtype_name, is_dense, seeded
from truestep.core.errors import TruestepError, UsageError, summarize
from truestep.judge.arrays import Array, to_numpy
from truestep.judge.results import Report
from truestep.models import gradient_ranks as sharding
from truestep.models.gradient_modes import Choosing, Watching, Widening, widened
from truestep.models.gradient_noise import Gradient, nudges
from truestep.models.gradient_step import (
    Ranks,
    Step,
    StepOptions,
    narrowest_of,
    random_scale,
    rows_of,
)
from truestep.models.gradient_verdict import report_on

_DTYPES = (torch.bfloat16, torch.float16, torch.float32, torch.float64)  # from the narrowest
_RANDOM = (
    "the model or the loss draws random numbers, as dropout does, and the step's draws cannot be "
    "repeated; run the step and the check after model.eval(), or with dropout at 0"
)

Change = Callable[[torch.Tensor], torch.Tensor]


def check_module(
    model: torch.nn.Module, batch: Any, loss: Any, autocast: Any, options: StepOptions
) -> Report:
    with sharding.ranks_of(model) as ranks, torch.inference_mode(False), torch.enable_grad():
        return report_on(TorchStep(model, batch, loss, autocast, options, ranks))


def _unwrapped(model: Any) -> Any:
    """Without the wrappers that only compile it, or spread it over devices."""
    if isinstance(model, torch.nn.parallel.DistributedDataParallel | torch.nn.DataParallel):
        return _unwrapped(model.module)
    return _unwrapped(model._orig_mod) if "_orig_mod" in model._modules else model


def _autocast_dtype(asked: Any, device: torch.device) -> torch.dtype | None:
    if asked is None:
        is_on = torch.is_autocast_enabled(device.type)
        return torch.get_autocast_dtype(device.type) if is_on else None
    for each in _DTYPES[:2]:
        if asked in (each, dtype_name(each)):
            return each
    raise UsageError(f"autocast must be torch.bfloat16 or torch.float16, not {asked!r}")


class TorchStep(Step):
    clip_epsilon = 1e-6
    _holds_kinks = _has_kinks = False

    def __init__(
        self,
        model: torch.nn.Module,
        batch: Any,
        loss: Loss,
        autocast: Any,
        options: StepOptions,
        ranks: Ranks,
    ) -> None:
        super().__init__(options, ranks)
        if not callable(loss):
            raise UsageError("a torch model needs a loss, such as loss=lambda output: output.loss")
        self._setup = setup = ModuleSetup(_unwrapped(model), loss, None)
        self._feeder, self._modules = Feeder(setup.module, loss), list(setup.modules.values())
        for each in self._modules:
            sharding.reshard(each)
        held = setup.tensors()
        trained = {name: x for name, x in held.items() if isinstance(x, torch.nn.Parameter)}
        if frozen := [name for name, x in trained.items() if not x.requires_grad]:
            self.notes.append(f"{len(frozen)} frozen parameter(s), such as {frozen[0]}, not judged")
        trained = {name: each for name, each in trained.items() if each.requires_grad}
        policies = self._policies()
        _require_usable(self._modules, held, trained, policies)
        self._trained, self.names = list(trained.values()), list(trained)
        self._device = self._trained[0].device
        self.device, self._autocast = self._device.type, _autocast_dtype(autocast, self._device)
        self._batch, self.rows = self._read(batch)
        self.is_sharded = any(map(is_dtensor, self._trained))
        self._values = {id(each): sharding.whole(each) for each in held.values()}
        reduced: Any = options.reduce_dtype and getattr(torch, options.reduce_dtype.name)
        dtypes = {id(each): [each.dtype, reduced] for each in self._trained}
        for key, policy in policies.items():
            if policy.param_dtype and self._values[key].is_floating_point():
                self._values[key] = self._values[key].to(policy.param_dtype)
            dtypes.get(key, []).append(policy.reduce_dtype or policy.param_dtype)
        self.stores = [narrowest_of(*each) for each in dtypes.values()]
        self.got = self._gradient([each.grad for each in self._trained])
        self.shapes = [
            tuple(sharding.local_part(each.detach(), each).shape) for each in self._trained
        ]

    def _policies(self) -> dict[int, Any]:
        """FSDP's, for each parameter that it holds. An inner module's comes last, and so wins."""
        sharded = ((each, sharding.fsdp_policy(each)) for each in self._modules)
        return {id(x): policy for each, policy in sharded if policy for x in each.parameters()}

    def _read(self, batch: Any) -> tuple[Any, int]:
        found: list[torch.Tensor] = []

        def keep(tensor: torch.Tensor) -> torch.Tensor:
            found.append(tensor.detach())
            return found[-1]

        batch, digest = map_tensors(batch, keep), hashlib.sha256()
        for each in filter(is_dense, found if self.ranks.count > 1 else ()):
            digest.update(each.cpu().flatten().contiguous().view(torch.uint8).numpy().tobytes())
        if len(set(self.ranks.gather(digest.digest()))) > 1:
            raise UsageError("the ranks gave different batches; each must give that of all ranks")
        return batch, rows_of([each.shape for each in found if is_dense(each)])

    def _gradient(self, grads: Sequence[torch.Tensor | None], norm: float = np.nan) -> Gradient:
        parts = []
        for name, parameter, grad in zip(self.names, self._trained, grads, strict=True):
            grad = torch.zeros_like(parameter) if grad is None else grad.detach()
            part = sharding.local_part(grad.to_dense() if grad.is_sparse else grad, parameter)
            parts.append(to_numpy(part.detach().cpu().reshape(-1), name))
        return Gradient(parts, norm)

    @contextmanager
    def _standing_in(self, change: Change) -> Iterator[dict[int, torch.Tensor]]:
        """Each module has changed copies of its tensors in this block, and then all that it had."""
        copies: dict[int, torch.Tensor] = {}

        def copy(value: Any) -> Any:
            if not isinstance(value, torch.Tensor):
                return value
            if id(value) not in copies:
                made = self._values.get(id(value), value).detach().clone()
                if isinstance(value, torch.nn.Parameter):
                    made = change(made) if made.is_floating_point() else made
                    made = torch.nn.Parameter(made, value.requires_grad)
                    vars(made).update({} if is_dtensor(value) else vars(value))
                copies[id(value)] = widened(made) if change is widened else made
            return copies[id(value)]

        with _restoring(self._modules):
            for module in self._modules:
                own = vars(module)
                for table in ("_parameters", "_buffers"):
                    own[table] = {name: copy(each) for name, each in own[table].items()}
                own.update({name: copy(x) for name, x in own.items() if _is_constant(x)})
                sharding.make_local(module)
            no_autocast = torch.autocast(self.device, enabled=False)  # the caller may be in one
            with eagerly(), seeded(self._device, self.options.seed), no_autocast:
                yield copies

    def _loss(self, batch: Any, change: Change = torch.clone) -> torch.Tensor:
        setup, dtype = self._setup, None if change is widened else self._autocast
        batch = map_tensors(batch, lambda each: change(each.clone()))
        torch.clear_autocast_cache()  # a caller's autocast keeps the casts of every run
        with torch.autocast(self.device, dtype, enabled=dtype is not None):
            return one_real(setup.loss(*self._feeder(setup.module, batch)))

    def _backward(
        self, loss: torch.Tensor, copies: dict[int, torch.Tensor], scale: float
    ) -> list[torch.Tensor]:
        """The stand-ins of the trained parameters, with their gradients."""
        ours = [copies[id(each)] for each in self._trained]
        leaves, is_reentrant = _leaves(loss)
        # A closure may hold a parameter itself, or another model's.
        own = {*map(id, ours)}
        others = [(each, each.grad) for each in leaves if id(each) not in own]
        wanted = [*ours, *(each for each, _ in others if id(each) in copies)]
        try:
            for each, _ in others:
                each.grad = None
            torch.autograd.backward(loss * scale, inputs=None if is_reentrant else wanted)
            for each, _ in others:
                if id(each) in copies and each.grad is not None:
                    copy = copies[id(each)]
                    copy.grad = each.grad + (0 if copy.grad is None else copy.grad)
        finally:
            for each, grad in others:
                each.grad = grad
        return ours

    def _run(
        self,
        mode: AbstractContextManager[Any],
        change: Change = lambda each: each,
        scale: float = 1.0,
        rows: Array | None = None,
    ) -> Gradient:
        batch, limit = self._batch, self.options.max_norm
        if rows is not None:
            taken, limit = torch.from_numpy(rows), None
            batch = map_tensors(batch, lambda x: x[taken] if x.shape[:1] == (self.rows,) else x)
        scale *= self.options.loss_scale
        with self._standing_in(change) as copies, mode:
            states = _random_states(self._device)
            loss = self._loss(batch, widened if change is widened else lambda each: each)
            if not loss.requires_grad:
                raise UsageError("the loss does not depend on any parameter that is trained")
            ours = self._backward(loss, copies, scale)
            if states != _random_states(self._device):
                self.randomness = _RANDOM
        for each, parameter in zip(ours, self._trained, strict=True):
            if each.grad is not None:  # under FSDP it is widened, and its stand-in must follow
                grad = each.grad.to_dense()
                each.grad = None
                each.data = grad.to(torch.promote_types(grad.dtype, parameter.dtype))
                each.grad = each.data if scale == 1 else each.data / scale
        # torch's own clipping, since its norm has errors of its own.
        norm = np.nan if limit is None else float(torch.nn.utils.clip_grad_norm_(ours, limit))
        if limit is None and change is widened:
            norm = float(np.linalg.norm([float(x.grad.norm()) for x in ours if x.grad is not None]))
        return self._gradient([each.grad for each in ours], norm)

    def first_run(self) -> Gradient:
        watching = Watching(self._holds_kinks)
        try:
            found = self._run(watching)
        except TruestepError:
            raise
        except Exception as error:
            problem = f"on the whole batch, the model or the loss raised {summarize(error)}"
            raise UsageError(problem) from error
        finally:
            for generator, state in watching.generators.items():
                generator.set_state(state)
        self.randomness = _RANDOM if watching.generators else self.randomness
        self.narrowest = narrowest_of(*watching.dtypes, self._trained[0].dtype)
        self.mixes_rows, self._choices = watching.mixes_rows, watching.choices
        self._has_kinks = watching.has_kinks
        self.has_choices = bool(self._choices) or watching.has_kinks or watching.has_jumps
        return found

    def hold_kinks(self) -> bool:
        self._holds_kinks = self._has_kinks
        return self._has_kinks

    def true(self) -> Gradient:
        return self._run(Widening(self._choices), widened)

    def nudged(self, rng: np.random.Generator, is_loud: bool) -> Gradient:
        def nudge(values: torch.Tensor) -> torch.Tensor:
            if values.dtype not in _DTYPES or not is_dense(values) or not values.numel():
                return values
            flat = values.view(-1) if values.is_contiguous() else values.flatten()
            changes = torch.from_numpy(nudges(len(flat), self.narrowest, rng, is_loud)).to(flat)
            even = len(flat) - len(flat) % len(changes)
            for part in (flat[:even].view(-1, len(changes)), flat[even:]):
                part.addcmul_(part, changes[: part.shape[-1]])
            return values if values.is_contiguous() else values.copy_(flat.view(values.shape))

        mode = Choosing(self._choices) if self._choices and not is_loud else nullcontext()
        return self._run(mode, nudge, random_scale(rng))

    def of_rows(self, rows: Array) -> Gradient:
        with warnings.catch_warnings(action="ignore"):
            warnings.filterwarnings("error", "Using a target size")  # the loss holds its targets
            return self._run(nullcontext(), rows=rows)

    def is_stateful(self) -> bool:
        with self._standing_in(lambda each: each):
            first, second = (self._loss(self._batch).item() for _ in range(2))
        return first != second


def _require_usable(
    modules: Sequence[torch.nn.Module],
    held: dict[str, torch.Tensor],
    trained: dict[str, Any],
    policies: dict[int, Any],
) -> None:
    for module in modules:
        if isinstance(module, torch.jit.ScriptModule):
            raise UsageError("TorchScript cannot be run apart; pass the module that it came from")
        if type(module).__name__ == "FullyShardedDataParallel":
            raise UsageError("FullyShardedDataParallel flattens the parameters; use fully_shard")
    for name, each in held.items():
        if is_lazy(each) or each.is_meta:
            raise UsageError(f"{name} has no values yet; initialise the model first")
        if is_dtensor(each) and id(each) not in policies:
            raise UsageError(f"{name} is a DTensor that fully_shard does not hold")
    for name, each in trained.items():
        if each.dtype not in _DTYPES:
            raise UsageError(f"{name} is {dtype_name(each.dtype)}; only real gradients are judged")
    if not trained:
        raise UsageError("no parameter of the model requires a gradient")


@contextmanager
def _restoring(modules: Sequence[torch.nn.Module]) -> Iterator[None]:
    """Puts back the modules' attributes, and what the lists and dicts among them held."""
    tables = [vars(each) for each in modules]
    holders = [*tables, *(x for each in tables for x in each.values() if type(x) in (list, dict))]
    before = [each.copy() for each in holders]
    try:
        yield
    finally:
        for holder, held in zip(holders, before, strict=True):
            holder.clear()
            (holder.extend if isinstance(holder, list) else holder.update)(held)


def _is_constant(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and not value.requires_grad


def _random_states(device: torch.device) -> list[Any]:
    states = [torch.get_rng_state()]
    if device.type != "cpu":
        states.append(getattr(torch, device.type).get_rng_state(device))
    numpy: Any = np.random.get_state()
    return [random.getstate(), numpy[1].tobytes(), numpy[2], *(x.numpy().tobytes() for x in states)]


def _leaves(loss: torch.Tensor) -> tuple[list[torch.Tensor], bool]:
    """Those of the loss's graph, and whether a checkpoint in it calls `backward` itself."""
    leaves, is_reentrant = [], False
    seen: set[Any] = set()
    waiting: list[Any] = [loss.grad_fn]
    while waiting:
        if (node := waiting.pop()) is not None and node not in seen:
            seen.add(node)
            leaves += [node.variable] if node.name().endswith("AccumulateGrad") else []
            is_reentrant |= "Checkpoint" in node.name()
            waiting += [each for each, _ in node.next_functions]
    return leaves, is_reentrant
