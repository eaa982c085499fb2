"""What the check of gradients asks of a library, and what the user says of the step."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np

from truestep.core.formats import Format, get_format
from truestep.core.shapes import Shape
from truestep.judge.arrays import Array
from truestep.models.gradient_noise import Gradient

Value = TypeVar("Value")

DTYPES = ("bfloat16", "float16", "float32", "float64")  # from the narrowest


@dataclass(frozen=True)
class StepOptions:
    max_norm: float | None
    micro_batches: int | None  # on each rank
    loss_scale: float
    reduce_dtype: Format | None
    seed: int


class Ranks:
    """One process. Under torch.distributed, a subclass reaches the others."""

    rank, count = 0, 1

    def gather(self, value: Value) -> list[Value]:
        return [value]

    def any(self, is_so: bool) -> bool:
        """The ranks run the model equally often, since it may hold a collective."""
        return any(self.gather(is_so))


class Step(ABC):
    """A model, its loss and a batch, with the gradients that the user's step left."""

    names: Sequence[str]
    shapes: Sequence[Shape]  # on this rank
    stores: Sequence[Format]  # the narrowest in which each gradient was added up
    got: Gradient
    rows: int  # of the batch, or 0 if it cannot be split
    notes: list[str]
    device: str = "cpu"
    is_sharded: bool = False
    clip_epsilon: float = 0.0
    # `first_run` finds these.
    narrowest: Format
    randomness: str | None = None  # why no run can repeat the step's, and what to do
    mixes_rows: bool = False  # by batch norm
    has_choices: bool = False  # such as routing or the side of a kink, which rounding may flip

    def __init__(self, options: StepOptions, ranks: Ranks) -> None:
        self.options, self.ranks, self.notes = options, ranks, []

    @abstractmethod
    def first_run(self) -> Gradient:
        """The model as it is, on the whole batch."""

    @abstractmethod
    def true(self) -> Gradient:
        """The same in float64."""

    @abstractmethod
    def nudged(self, rng: np.random.Generator, is_loud: bool) -> Gradient:
        """One more correct run. A loud one is nudged harder, and makes its own choices."""

    @abstractmethod
    def of_rows(self, rows: Array) -> Gradient:
        """For the loss of these rows alone, and not clipped."""

    def hold_kinks(self) -> bool:
        """From now on, the side that a ReLU or a pool takes is a choice. False if there is none."""
        return False

    def is_stateful(self) -> bool:
        """Whether one forward pass changes the loss of the next."""
        return False

    def clip_factor(self, norm: Any) -> Any:
        limit = self.options.max_norm
        return 1.0 if limit is None else np.minimum(1, np.divide(limit, norm + self.clip_epsilon))


def random_scale(rng: np.random.Generator) -> float:
    """A factor on the loss, which puts every rounding of the backward pass on another grid."""
    return float(rng.uniform(0.5, 1))


def rows_of(shapes: Sequence[Shape]) -> int:
    """The commonest leading size among a batch's tensors."""
    sizes = [each[0] for each in shapes if each]
    return max(sizes, key=sizes.count, default=0)


def narrowest_of(*dtypes: Any) -> Format:
    """Of any library. Those that are not in `DTYPES` do not count."""
    names = {str(each).removeprefix("torch.") for each in dtypes}
    return get_format(next(each for each in DTYPES if each in names))
