"""A run of a torch module under one recipe, as the measuring loop sees it."""

from collections.abc import Iterable, Iterator, Mapping, Sequence, Set
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from truestep.comparison.pytorch.accidents import run_watched
from truestep.comparison.pytorch.copies import Setup
from truestep.comparison.pytorch.dispatch import Call, address, is_dense, tensors
from truestep.comparison.pytorch.evaluation import evaluate
from truestep.comparison.pytorch.places import Place
from truestep.comparison.pytorch.recipes import REFERENCE, describe, dtype_of
from truestep.comparison.pytorch.steps import Job, Step, copy_for
from truestep.comparison.results import KINDS, Event, Kind, Memory
from truestep.comparison.trials import Arrays, Outcome, layer_of
from truestep.core.recipes import Recipe


class ModuleTrial:
    def __init__(self, job: Job, original: Setup, recipe: Recipe, is_listed: bool = True) -> None:
        """A run that is not listed in the report is not watched for accidents."""
        self.name, self.description, self.storage = str(recipe), describe(recipe), recipe.storage
        self.narrowed_by: Place | None = None
        self._job, self._original, self._recipe, self._is_listed = job, original, recipe, is_listed
        self._made: Setup | None = None
        self._scaler = torch.amp.GradScaler(job.device.type) if recipe.loss_scaling else None
        self._gradient_bytes = self._activation_bytes = 0

    @property
    def _setup(self) -> Setup:
        """Made on first use, so that only the run under way holds memory."""
        if self._made is None:
            self._made = copy_for(self._job, self._original, self._recipe)
        return self._made

    def weights(self) -> Arrays:
        return {name: _array(each) for name, each in self._setup.trained().items()}

    def step(self, step: int, watch: Set[Kind], keep: bool) -> Outcome:
        watch = watch if self._is_listed else set()
        events = list(self._cast_events()) if step == 1 and watch else []
        taken = Step(self._job, self._setup, self._recipe, step, watch)
        with self._counting_activations():
            loss, _ = taken.forward(self._job.batches[step - 1])
        taken.backward(loss, self._scaler)
        held = _bytes(tensors([each.grad for each in self._setup.parameters()]))
        self._gradient_bytes = max(self._gradient_bytes, held)
        gradients = _Gradients(self._setup) if keep else None
        is_skipped = taken.update(self._scaler)
        self.narrowed_by = self.narrowed_by or taken.kernels.narrowed_by
        return Outcome(loss.item(), gradients, events + taken.kernels.log.events, is_skipped)

    def losses(self, steps: Sequence[int]) -> list[Any]:
        job, setup = self._job, copy_for(self._job, self._setup, REFERENCE)
        return [Step(job, setup, REFERENCE, x).forward(job.batches[x - 1])[0].item() for x in steps]

    def twin(self) -> "_Twin | None":
        return None if self._recipe == REFERENCE else _Twin(self._job, self._setup)

    def metrics(self) -> dict[str, float]:
        return evaluate(self._job, self._setup, self._recipe)

    def memory(self) -> Memory:
        weights = _bytes(self._setup.tensors().values())
        state = _bytes(tensors(self._setup.optimizer.state))
        self._made = None  # this is the loop's last question
        return Memory(weights, self._gradient_bytes, state, self._activation_bytes)

    def _cast_events(self) -> Iterator[Event]:
        """Those of rounding the initial weights and buffers."""
        dtype = dtype_of(self.storage)
        for name, each in self._original.tensors().items():
            if each.is_floating_point():
                call = Call(
                    torch.ops.aten._to_copy.default, {"self": each.detach(), "dtype": dtype}
                )
                for kind, _ in run_watched(call, set(KINDS))[1]:
                    yield Event(kind, 1, "input", f"cast to {self.storage}", layer_of(name))

    @contextmanager
    def _counting_activations(self) -> Iterator[None]:
        """They are what autograd saves, the 16-bit weights of autocast among them."""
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

    def __init__(self, setup: Setup) -> None:
        trained = setup.trained()
        self.held = {name: x.grad.clone() for name, x in trained.items() if x.grad is not None}
        self._shapes = {name: each.shape for name, each in trained.items()}

    def __getitem__(self, name: str) -> NDArray[Any]:
        return _array(self.held[name]) if name in self.held else np.zeros(self._shapes[name])

    def __iter__(self) -> Iterator[str]:
        return iter(self._shapes)

    def __len__(self) -> int:
        return len(self._shapes)


class _Twin:
    def __init__(self, job: Job, setup: Setup) -> None:
        self._job, self._start = job, setup.copied(torch.float64)

    def gradients(self, step: int) -> Arrays:
        setup = self._start.copied(torch.float64)
        taken = Step(self._job, setup, REFERENCE, step)
        taken.backward(taken.forward(self._job.batches[step - 1])[0])
        return _Gradients(setup)

    def stepped(self, step: int, gradients: Arrays) -> Arrays:
        assert isinstance(gradients, _Gradients)
        setup = self._start.copied(torch.float64)
        trained = setup.trained()
        for name, each in gradients.held.items():
            trained[name].grad = each.to(torch.float64, copy=True)
        Step(self._job, setup, REFERENCE, step).update()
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
