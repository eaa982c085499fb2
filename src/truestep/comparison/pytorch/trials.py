"""Trains and evaluates one copy of a torch module under one recipe."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Set
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from truestep.adapters.torch.batches import Feeder, map_tensors
from truestep.comparison.pytorch.copies import DESCRIPTIONS, LOSS, REFERENCE, ModuleSetup, dtype_of
from truestep.comparison.pytorch.dispatch import KernelCall, address, is_dense, seeded, tensors
from truestep.comparison.pytorch.events import Location, LocationTracker, WatchingMode, run_watched
from truestep.comparison.results import EVENT_KINDS, PHASES, Event, EventKind, Memory, StepPhase
from truestep.comparison.trials import NamedArrays, TrialError, TrialStep, layer_of
from truestep.core.errors import UsageError, summarize
from truestep.core.recipes import Recipe


@dataclass(frozen=True)
class SharedInputs:
    """What all copies share. `originals` are the addresses of the user's own tensors."""

    batches: Sequence[Any]
    feeder: Feeder
    metrics: Mapping[str, Callable[..., Any]]
    device: torch.device
    seed: int
    originals: Set[int]
    has_evaluation_mode: bool = True


class _ModuleStep:
    """Step `number` of `setup`, which is a copy. Step 0 is no training step, but an evaluation."""

    def __init__(
        self,
        job: SharedInputs,
        setup: ModuleSetup,
        recipe: Recipe,
        number: int,
        watch: Set[EventKind] = frozenset(),
    ) -> None:
        self._job, self._setup, self._recipe, self._number = job, setup, recipe, number
        self._locations = LocationTracker(setup.modules(), setup.trained())
        self.kernels = WatchingMode(
            number, self._locations, watch, job.originals, recipe == REFERENCE
        )

    def forward(self, batch: Any) -> tuple[torch.Tensor, tuple[Any, ...]]:
        """The loss, and the arguments that it was given."""
        recipe, device = self._recipe, self._job.device
        with self._running("input"):
            batch = map_tensors(batch, self._placed)
        is_mixed = recipe.compute != recipe.storage
        with (
            self._running("forward"),
            torch.autocast(device.type, dtype_of(recipe.compute) if is_mixed else None, is_mixed),
        ):
            arguments = self._job.feeder(self._setup.module, batch)
            with self._locations.inside(LOSS):
                loss = self._setup.loss(*arguments)
        # Inside an outer autocast, even a disabled one, the next step would reuse these weights.
        torch.clear_autocast_cache()
        if not (isinstance(loss, torch.Tensor) and loss.numel() == 1 and loss.is_floating_point()):
            got = f"shape {tuple(loss.shape)} of {loss.dtype}" if hasattr(loss, "dtype") else None
            raise UsageError(
                f"the loss must return a tensor with one real, not {got or type(loss).__name__}"
            )
        return loss, arguments

    def backward(self, loss: torch.Tensor, scaler: torch.amp.GradScaler | None = None) -> None:
        """Leaves unscaled gradients on the parameters."""
        for each in self._setup.parameters():
            each.grad = None
        with self._running("backward"):
            (loss if scaler is None else scaler.scale(loss)).backward()  # type: ignore[no-untyped-call]
            if scaler is not None:
                scaler.unscale_(self._setup.optimizer)

    def update(self, scaler: torch.amp.GradScaler | None = None) -> bool:
        """Steps the optimizer, and returns whether loss scaling skipped the step."""
        self._locations.begin_update(self._setup.optimizer)
        with self._running("update"):
            if scaler is None:
                self._setup.optimizer.step()
                return False
            scale = scaler.get_scale()
            scaler.step(self._setup.optimizer)
        scaler.update()
        return scaler.get_scale() < scale

    def _placed(self, tensor: torch.Tensor) -> torch.Tensor:
        """A copy, since a module may write to its input."""
        dtype = dtype_of(self._recipe.storage) if tensor.is_floating_point() else tensor.dtype
        return tensor.to(self._job.device, dtype, copy=True)

    @contextmanager
    def _running(self, phase: StepPhase) -> Iterator[None]:
        self._locations.phase = phase
        keys = self._job.seed, self._number, list(PHASES).index(phase)
        try:
            with (
                seeded(self._job.device, *keys),
                _default_dtype(self._recipe),
                self._locations.following_modules(),
                self.kernels,
            ):
                yield
        except UsageError:
            raise
        except Exception as error:
            when = f"{PHASES[phase]} of step {self._number}" if self._number else "evaluation"
            where = f" in {layer!r}" if (layer := self._locations.raised_in) else ""
            raise TrialError(f"{when} raised{where}: {summarize(error)}") from error


def _copy_for(job: SharedInputs, original: ModuleSetup, recipe: Recipe) -> ModuleSetup:
    with seeded(job.device, job.seed), _default_dtype(recipe):
        return original.copied(dtype_of(recipe.storage))


@contextmanager
def _default_dtype(recipe: Recipe) -> Iterator[None]:
    """A tensor that a model makes without naming a dtype is float32, except in the reference."""
    before = torch.get_default_dtype()
    try:
        torch.set_default_dtype(torch.float64 if recipe == REFERENCE else torch.float32)
        yield
    finally:
        torch.set_default_dtype(before)


def read_metrics(metric: Any) -> dict[str, Callable[..., Any]]:
    if metric is None:
        return {}
    if not isinstance(metric, Mapping):
        name = getattr(metric, "__name__", "")
        metric = {name if name.isidentifier() else "metric": metric}
    if not all(map(callable, metric.values())) or "train_loss" in metric:
        raise UsageError(
            "metric must be a function with the loss's arguments, or a dict of them by any name "
            "but train_loss"
        )
    return {str(name): each for name, each in metric.items()}


def can_evaluate(job: SharedInputs, original: ModuleSetup) -> bool:
    """Whether the loss can be had in evaluation mode. A wrong metric is refused before any run."""
    setup = _copy_for(job, original, REFERENCE)
    setup.module.eval()
    try:
        _, arguments = _outputs(_ModuleStep(job, setup, REFERENCE, 0), job.batches[0])
    except (TrialError, UsageError):
        return False  # if training mode fails too, the reference will say so
    for name, metric in job.metrics.items():
        try:
            float(metric(*arguments))
        except Exception as error:
            raise UsageError(f"the metric {name!r} raised {summarize(error)}") from error
    return True


def _evaluate(job: SharedInputs, setup: ModuleSetup, recipe: Recipe) -> dict[str, float]:
    """The final metrics, as means over the distinct batches."""
    if job.has_evaluation_mode:
        setup.module.eval()
    values, step = defaultdict(list), _ModuleStep(job, setup, recipe, 0)
    for batch in {id(each): each for each in job.batches}.values():
        loss, arguments = _outputs(step, batch)
        values["train_loss"].append(loss)
        for name, metric in job.metrics.items():
            try:
                values[name].append(float(metric(*arguments)))
            except Exception:  # as on NaN outputs, which are the run's result and not its failure
                values[name].append(math.nan)
    return {name: sum(each) / len(each) for name, each in values.items()}


def _outputs(step: _ModuleStep, batch: Any) -> tuple[float, tuple[Any, ...]]:
    """The loss, and its arguments in float64, so that a metric adds no error of its own."""
    with torch.no_grad():
        loss, arguments = step.forward(batch)
    return loss.item(), map_tensors(arguments, lambda x: x.double() if x.is_floating_point() else x)


class ModuleTrial:
    def __init__(
        self, job: SharedInputs, original: ModuleSetup, recipe: Recipe, is_listed: bool = True
    ) -> None:
        """A run that is not listed in the report is not watched for events."""
        self.name, self.description, self.storage = (
            str(recipe),
            DESCRIPTIONS[recipe],
            recipe.storage,
        )
        self.narrowed_by: Location | None = None
        self._job, self._original, self._recipe, self._is_listed = job, original, recipe, is_listed
        self._made: ModuleSetup | None = None
        self._scaler = torch.amp.GradScaler(job.device.type) if recipe.loss_scaling else None
        self._gradient_bytes = self._activation_bytes = 0

    @property
    def _setup(self) -> ModuleSetup:
        """Made on first use, so that only the run under way holds memory."""
        if self._made is None:
            self._made = _copy_for(self._job, self._original, self._recipe)
        return self._made

    def weights(self) -> NamedArrays:
        return {name: _array(each) for name, each in self._setup.trained().items()}

    def step(self, step: int, watch: Set[EventKind], keep: bool) -> TrialStep:
        watch = watch if self._is_listed else set()
        events = list(self._cast_events()) if step == 1 and watch else []
        taken = _ModuleStep(self._job, self._setup, self._recipe, step, watch)
        with self._counting_activations():
            loss, _ = taken.forward(self._job.batches[step - 1])
        taken.backward(loss, self._scaler)
        held = _bytes(tensors([each.grad for each in self._setup.parameters()]))
        self._gradient_bytes = max(self._gradient_bytes, held)
        gradients = _Gradients(self._setup) if keep else None
        is_skipped = taken.update(self._scaler)
        self.narrowed_by = self.narrowed_by or taken.kernels.narrowed_by
        return TrialStep(loss.item(), gradients, events + taken.kernels.log.events, is_skipped)

    def losses(self, steps: Sequence[int]) -> list[Any]:
        job, setup = self._job, _copy_for(self._job, self._setup, REFERENCE)
        return [
            _ModuleStep(job, setup, REFERENCE, x).forward(job.batches[x - 1])[0].item()
            for x in steps
        ]

    def shadow(self) -> "_ModuleShadow | None":
        return None if self._recipe == REFERENCE else _ModuleShadow(self._job, self._setup)

    def metrics(self) -> dict[str, float]:
        return _evaluate(self._job, self._setup, self._recipe)

    def memory(self) -> Memory:
        weights = _bytes(self._setup.tensors().values())
        state = _bytes(tensors(self._setup.optimizer.state))
        self._made = None  # nothing is asked of a trial after its memory
        return Memory(weights, self._gradient_bytes, state, self._activation_bytes)

    def _cast_events(self) -> Iterator[Event]:
        """The events in rounding the initial weights and buffers."""
        dtype = dtype_of(self.storage)
        for name, each in self._original.tensors().items():
            if each.is_floating_point():
                call = KernelCall(
                    torch.ops.aten._to_copy.default, {"self": each.detach(), "dtype": dtype}
                )
                for kind, _ in run_watched(call, set(EVENT_KINDS))[1]:
                    yield Event(kind, 1, "input", f"cast to {self.storage}", layer_of(name))

    @contextmanager
    def _counting_activations(self) -> Iterator[None]:
        """Activations are the tensors that autograd saves, autocast's 16-bit weights among them."""
        own = set(map(address, self._setup.tensors().values()))
        saved: list[torch.Tensor] = []

        def pack(tensor: torch.Tensor) -> torch.Tensor:
            saved.append(tensor.detach())
            return saved[-1]

        with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
            yield
        held = _bytes(each for each in saved if address(each) not in own)
        self._activation_bytes = max(self._activation_bytes, held)
        saved.clear()


class _Gradients(Mapping[str, NDArray[Any]]):
    """An absent gradient reads as zeros, but an optimizer must still find it absent."""

    def __init__(self, setup: ModuleSetup) -> None:
        trained = setup.trained()
        self.held = {name: x.grad.clone() for name, x in trained.items() if x.grad is not None}
        self._shapes = {name: each.shape for name, each in trained.items()}

    def __getitem__(self, name: str) -> NDArray[Any]:
        return _array(self.held[name]) if name in self.held else np.zeros(self._shapes[name])

    def __iter__(self) -> Iterator[str]:
        return iter(self._shapes)

    def __len__(self) -> int:
        return len(self._shapes)


class _ModuleShadow:
    def __init__(self, job: SharedInputs, setup: ModuleSetup) -> None:
        self._job, self._start = job, setup.copied(torch.float64)

    def gradients(self, step: int) -> NamedArrays:
        setup = self._start.copied(torch.float64)
        taken = _ModuleStep(self._job, setup, REFERENCE, step)
        taken.backward(taken.forward(self._job.batches[step - 1])[0])
        return _Gradients(setup)

    def stepped(self, step: int, gradients: NamedArrays) -> NamedArrays:
        assert isinstance(gradients, _Gradients)
        setup = self._start.copied(torch.float64)
        trained = setup.trained()
        for name, each in gradients.held.items():
            trained[name].grad = each.to(torch.float64, copy=True)
        _ModuleStep(self._job, setup, REFERENCE, step).update()
        return {name: _array(each) for name, each in trained.items()}


def _array(tensor: torch.Tensor) -> NDArray[Any]:
    dtype = torch.promote_types(tensor.dtype, torch.float32)
    return tensor.detach().to_dense().to("cpu", dtype, copy=True).numpy()


def _bytes(held: Iterable[torch.Tensor]) -> int:
    """Memory that tensors share counts once."""
    sizes = {}
    for each in held:
        if each.is_sparse:
            sizes[id(each)] = _bytes([each._indices(), each._values()])
        else:
            size = each.numel() * each.element_size()
            sizes[address(each)] = each.untyped_storage().nbytes() if is_dense(each) else size
    return sum(sizes.values())
