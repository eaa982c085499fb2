"""Trains and evaluates one copy of a torch module under one recipe."""

import math
import statistics
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Set
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from truestep.adapters.torch.batches import Feeder, map_tensors, one_real
from truestep.comparison.pytorch.copies import LOSS, REFERENCE, ModuleSetup, described, dtype_of
from truestep.comparison.pytorch.dispatch import (
    KernelCall,
    LateDraw,
    address,
    generator_of,
    is_dense,
    reals,
    seed_all,
    tensors,
    wrapped,
)
from truestep.comparison.pytorch.events import Location, LocationTracker, WatchingMode, run_watched
from truestep.comparison.pytorch.products import QuantisingMode
from truestep.comparison.pytorch.stores import NarrowStore, needs_store
from truestep.comparison.results import EVENT_KINDS, PHASES, Event, EventKind, Memory, StepPhase
from truestep.comparison.trials import NamedArrays, TrialError, TrialStep, layer_of
from truestep.core.errors import UsageError, summarize
from truestep.core.formats import FLOAT64
from truestep.core.recipes import Recipe
from truestep.impl.scaled_linear import Tallies, tallying

WATCHED_STEPS, _MOST_REPLAYS = 10, 3


@dataclass
class SharedInputs:
    """What all copies share. `originals` are the addresses of the user's own tensors.

    A step takes `accumulation` batches. `draws` is whether any copy has drawn a random number.
    """

    batches: Sequence[Any]
    feeder: Feeder
    metrics: Mapping[str, Callable[..., Any]]
    device: torch.device
    seed: int
    originals: Set[int]
    accumulation: int
    max_norm: float | None
    has_evaluation_mode: bool = True
    draws: bool = False

    @property
    def steps(self) -> int:
        return len(self.batches) // self.accumulation


class _ModuleStep:
    """Step `number` of `setup`, which is a copy. Step 0 is no training step, but an evaluation.

    With a `watch`, even an empty one, each kernel is looked at, which takes far longer.
    """

    def __init__(
        self,
        job: SharedInputs,
        setup: ModuleSetup,
        recipe: Recipe,
        number: int,
        watch: Set[EventKind] | None = None,
    ) -> None:
        self._job, self._setup, self._recipe, self._number = job, setup, recipe, number
        self._is_watched, self._part = watch is not None, 0
        named = (setup.modules, setup.trained) if self._is_watched else ({}, {})
        self._locations, originals = LocationTracker(*named), job.originals
        self.kernels = WatchingMode(
            number,
            self._locations,
            watch or frozenset(),
            originals if self._is_watched else frozenset(),
            recipe.storage == FLOAT64,
        )
        self.products = QuantisingMode(recipe, setup.layers) if recipe.products else None

    def batches(self) -> Iterator[Any]:
        count = self._job.accumulation
        for self._part in range(count):
            yield self._job.batches[(self._number - 1) * count + self._part]

    def forward(self, batch: Any) -> tuple[torch.Tensor, tuple[Any, ...]]:
        """The loss, and the arguments that it was given."""
        recipe, device = self._recipe, self._job.device
        is_mixed = recipe.compute != recipe.storage
        with self._running("input") if self._is_watched else nullcontext():
            batch = map_tensors(batch, self._placed)
        with (
            self._running("forward"),
            torch.autocast(device.type, dtype_of(recipe.compute)) if is_mixed else nullcontext(),
        ):
            arguments = self._job.feeder(self._setup.module, batch)
            with self._locations.inside(LOSS):
                loss = self._setup.loss(*arguments)
        # Inside an outer autocast, even a disabled one, the next step would reuse these weights.
        torch.clear_autocast_cache()
        return one_real(loss), arguments

    def gradients(
        self,
        scaler: torch.amp.GradScaler | None = None,
        around_forward: Callable[[], AbstractContextManager[Any]] = nullcontext,
    ) -> float:
        """Leaves those of the step's mean loss on the parameters, unscaled, and returns that."""
        for each in self._setup.parameters:
            each.grad = None
        total, count = 0.0, self._job.accumulation
        for batch in self.batches():
            with around_forward():
                loss, _ = self.forward(batch)
            total += loss.item()
            with self._running("backward"):
                loss = loss / count if count > 1 else loss
                (loss if scaler is None else scaler.scale(loss)).backward()  # type: ignore[no-untyped-call]
                if scaler is not None and self._part == count - 1:
                    scaler.unscale_(self._setup.optimizer)
        return total / count

    def update(self, scaler: torch.amp.GradScaler | None = None) -> bool:
        """Clips and steps, and returns whether loss scaling skipped the step."""
        optimizer = self._setup.optimizer
        self._locations.begin_update(optimizer)
        with self._running("update"):
            if self._job.max_norm is not None:
                torch.nn.utils.clip_grad_norm_(self._setup.trained.values(), self._job.max_norm)
            if scaler is None:
                optimizer.step()
                return False
            scale = scaler.get_scale()
            scaler.step(optimizer)
        scaler.update()
        return scaler.get_scale() < scale

    def _placed(self, tensor: torch.Tensor) -> torch.Tensor:
        """A copy, since a module may write to its input."""
        dtype = dtype_of(self._recipe.storage) if tensor.is_floating_point() else tensor.dtype
        return tensor.to(self._job.device, dtype, copy=True)

    @contextmanager
    def _running(self, phase: StepPhase) -> Iterator[None]:
        job, self._locations.phase = self._job, phase
        is_promoted = self._recipe.storage == FLOAT64 and phase != "update"
        has_mode = self._is_watched or job.draws or is_promoted
        seed_all(job.device, job.seed, self._number, list(PHASES).index(phase), self._part)
        before = None if has_mode else generator_of(job.device).get_state()
        try:
            with (
                _default_dtype(self._recipe),
                self._locations.following_modules() if self._is_watched else nullcontext(),
                self.kernels if has_mode else nullcontext(),
                self.products if self.products and phase != "update" else nullcontext(),
            ):
                yield
        except UsageError:
            raise
        except Exception as error:
            when = f"{PHASES[phase]} of step {self._number}" if self._number else "evaluation"
            where = f" in {layer!r}" if (layer := self._locations.raised_in) else ""
            raise TrialError(f"{when} raised{where}: {summarize(error)}") from error
        job.draws |= self.kernels.has_drawn
        if before is not None and not torch.equal(before, generator_of(job.device).get_state()):
            job.draws = True
            raise LateDraw


def _copy_for(
    job: SharedInputs, original: ModuleSetup, recipe: Recipe, is_plain: bool
) -> ModuleSetup:
    seed_all(job.device, job.seed)
    with _default_dtype(recipe):
        return original.copied(dtype_of(recipe.storage), is_plain)


@contextmanager
def _default_dtype(recipe: Recipe) -> Iterator[None]:
    """A tensor that a model makes without naming a dtype is float32, except in the reference."""
    before = torch.get_default_dtype()
    try:
        torch.set_default_dtype(torch.float64 if recipe.storage == FLOAT64 else torch.float32)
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
    setup = _copy_for(job, original, REFERENCE, True)
    setup.module.eval()
    try:
        _, arguments = _outputs(_ModuleStep(job, setup, REFERENCE, 0, set()), job.batches[0])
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
    """`is_plain`: it runs the separate reference, if there is one. Only a listed run has events.

    Kernels are watched in the first step and about ten others. If an event is seen there, or
    leaves a trace between them, a second run finds the step in which it first happened.
    """

    def __init__(
        self,
        job: SharedInputs,
        original: ModuleSetup,
        recipe: Recipe,
        is_listed: bool = True,
        is_plain: bool = False,
    ) -> None:
        is_separate = is_plain and original.reference is not None
        self.name = "plain " * is_separate + str(recipe)
        self.description, self.storage = described(recipe), recipe.storage
        self.narrowed_by: Location | None = None
        self.unquantised: list[str] = []  # the matrices that no linear layer was seen to use
        self._job, self._original, self._recipe = job, original, recipe
        self._is_listed, self._is_plain = is_listed and not is_separate, is_plain
        self._made: ModuleSetup | None = None
        self._store: NarrowStore | None = None
        self._scaler = torch.amp.GradScaler(job.device.type) if recipe.loss_scaling else None
        self._gradient_bytes = self._activation_bytes = self._last_watched = self._replays = 0
        self._is_finite = True

    @property
    def _setup(self) -> ModuleSetup:
        """Made on first use, so that only the run under way holds memory."""
        if self._made is None:
            self._made = _copy_for(self._job, self._original, self._recipe, self._is_plain)
            if needs_store(self._recipe):
                self._store = NarrowStore(self._made.trained, self._recipe, self._job.seed)
        return self._made

    def _remainders(self) -> dict[str, torch.Tensor]:
        return self._store.remainders() if self._setup and self._store else {}

    def weights(self) -> NamedArrays:
        owed, trained = self._remainders(), self._setup.trained
        return {k: _array(x.double() + owed[k] if k in owed else x) for k, x in trained.items()}

    def is_finite(self) -> bool:
        return self._is_finite

    def step(self, step: int, watch: Set[EventKind], keep: bool) -> TrialStep:
        watch = watch if self._is_listed else set()
        events = list(self._cast_events()) if step == 1 and watch else []
        gap = step - self._last_watched
        is_watched = step == 1 or (
            bool(watch) and (keep or gap > self._job.steps / (WATCHED_STEPS - 1) + 1)
        )
        is_watched |= bool(watch) and (step == self._job.steps or self._job.steps <= WATCHED_STEPS)
        outcome = self._take(step, watch if is_watched else None, keep)
        events += outcome.events
        since = self._last_watched + 1
        is_due = gap > is_watched and self._replays < _MOST_REPLAYS
        if watch and is_due and (events or self._has_trace(outcome, watch, is_watched)):
            events = [*self._replayed(since, step, watch), *events]
            is_watched, self._replays = True, self._replays + 1
        self._last_watched = step if is_watched else self._last_watched
        return outcome._replace(events=events)

    def _take(self, step: int, watch: Set[EventKind] | None, keep: bool = False) -> TrialStep:
        setup, products = self._setup, Tallies()
        taken = _ModuleStep(self._job, setup, self._recipe, step, watch)
        counting = partial(self._counting_activations, taken)
        with tallying(products if keep else None):
            loss = taken.gradients(self._scaler, nullcontext if watch is None else counting)
        if watch is not None:
            held = _bytes(tensors([each.grad for each in setup.parameters]))
            self._gradient_bytes = max(self._gradient_bytes, held)
        if step == 1 and taken.products:
            self._recipe.require_layers(taken.products.met)
            self.unquantised = [x for x in _matrices(setup) if x not in taken.products.met]
        gradients = _Gradients(setup) if keep else None
        with self._store.widened(setup.optimizer) if self._store else nullcontext():
            is_skipped = taken.update(self._scaler)
        if setup.scheduler is not None:
            with warnings.catch_warnings(action="ignore"):  # that it did not see the step
                setup.scheduler.step()
        self._is_finite = _are_finite(setup.trained.values())
        self.narrowed_by = self.narrowed_by or taken.kernels.narrowed_by
        return TrialStep(loss, gradients, taken.kernels.log.events, is_skipped, products)

    def _has_trace(self, outcome: TrialStep, watch: Set[EventKind], is_watched: bool) -> bool:
        """Whether something shows an overflow or a NaN that may not have been seen."""
        if "overflow" in watch and (outcome.is_skipped or math.isinf(outcome.loss)):
            return True
        if (
            "overflow" in watch
            and is_watched
            and not _are_finite(reals(self._setup.optimizer.state))
        ):
            return True
        return bool(watch & {"overflow", "nan"}) and (
            math.isnan(outcome.loss) or not self._is_finite
        )

    def _replayed(self, first: int, last: int, watch: Set[EventKind]) -> list[Event]:
        """The events of these steps, from a run that starts anew."""
        again = ModuleTrial(self._job, self._original, self._recipe, True, self._is_plain)
        found: list[Event] = []
        for step in range(1, last + 1):
            sought = watch - {each.kind for each in found}
            found += again._take(step, sought if step >= first and sought else None).events
        return found

    def _widened(self) -> ModuleSetup:
        """A copy in the reference's arithmetic."""
        setup = _copy_for(self._job, replace(self._setup, scheduler=None), REFERENCE, True)
        for name, owed in self._remainders().items():
            setup.trained[name].detach().add_(owed)
        return setup

    def losses(self, steps: Sequence[int]) -> list[Any]:
        setup, found = self._widened(), list[float]()
        for number in steps:
            taken = _ModuleStep(self._job, setup, REFERENCE, number, None if found else set())
            found.append(statistics.fmean(taken.forward(x)[0].item() for x in taken.batches()))
        return found

    def shadow(self) -> "_ModuleShadow | None":
        is_own = self._recipe == REFERENCE and (self._is_plain or self._original.reference is None)
        return None if is_own else _ModuleShadow(self._job, self._widened())

    def metrics(self) -> dict[str, float]:
        return _evaluate(self._job, self._setup, self._recipe)

    def memory(self) -> Memory:
        weights = _bytes(self._setup.tensors().values())
        state = _bytes(tensors(self._setup.optimizer.state))
        owed = sum(each.numel() for each in self._remainders().values())
        state += owed * self._recipe.state.dtype.itemsize
        self._made = self._store = None  # nothing is asked of a trial after its memory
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
    def _counting_activations(self, taken: _ModuleStep) -> Iterator[None]:
        """Activations are the tensors that autograd saves, autocast's 16-bit weights among them."""
        own = set(map(address, self._setup.tensors().values()))
        saved: list[torch.Tensor] = []

        def pack(tensor: torch.Tensor) -> torch.Tensor:
            saved.append(tensor.detach())
            return saved[-1]

        if taken.products:
            taken.products.saved = 0
        with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
            yield
        held = _bytes(each for each in saved if address(each) not in own)
        held += taken.products.saved if taken.products else 0
        self._activation_bytes = max(self._activation_bytes, held)
        saved.clear()


class _Gradients(Mapping[str, NDArray[Any]]):
    """An absent gradient reads as zeros, but an optimizer must still find it absent."""

    def __init__(self, setup: ModuleSetup) -> None:
        trained = setup.trained
        self.held = {name: x.grad.clone() for name, x in trained.items() if x.grad is not None}
        self._shapes = {name: each.shape for name, each in trained.items()}

    def __getitem__(self, name: str) -> NDArray[Any]:
        return _array(self.held[name]) if name in self.held else np.zeros(self._shapes[name])

    def __iter__(self) -> Iterator[str]:
        return iter(self._shapes)

    def __len__(self) -> int:
        return len(self._shapes)


class _ModuleShadow:
    """`setup` is its own copy. Its gradients are asked for once, and before any step."""

    def __init__(self, job: SharedInputs, setup: ModuleSetup) -> None:
        self._job, self._setup = job, setup

    def gradients(self, step: int) -> NamedArrays:
        _ModuleStep(self._job, self._setup, REFERENCE, step).gradients()
        return _Gradients(self._setup)

    def stepped(self, step: int, gradients: NamedArrays) -> NamedArrays:
        assert isinstance(gradients, _Gradients)
        setup = self._setup.with_copied_weights()
        for name, each in gradients.held.items():
            setup.trained[name].grad = each.to(torch.float64, copy=True)
        _ModuleStep(self._job, setup, REFERENCE, step).update()
        return {name: each.detach().cpu().numpy() for name, each in setup.trained.items()}


def _matrices(setup: ModuleSetup) -> list[str]:
    tables = (x.weight for x in setup.modules.values() if isinstance(x, torch.nn.Embedding))
    skipped = set(map(address, tables))
    return [name for at, name in setup.layers.items() if at not in skipped]


def _are_finite(values: Iterable[torch.Tensor]) -> bool:
    """A sum is finite only if its terms are. One that is not may have overflowed."""
    with torch.no_grad():
        return all(math.isfinite(each.sum()) or bool(each.isfinite().all()) for each in values)


def _array(tensor: torch.Tensor) -> NDArray[Any]:
    dtype = torch.promote_types(tensor.dtype, torch.float32)
    return tensor.detach().to_dense().to("cpu", dtype, copy=True).numpy()


def _bytes(held: Iterable[torch.Tensor]) -> int:
    """Memory that tensors share counts once."""
    sizes = {}
    for each in held:
        if each.is_sparse:
            sizes[id(each)] = _bytes([each._indices(), each._values()])
        elif parts := wrapped(each):
            sizes[id(each)] = _bytes(parts)
        else:
            size = each.numel() * each.element_size()
            sizes[address(each)] = each.untyped_storage().nbytes() if is_dense(each) else size
    return sum(sizes.values())
