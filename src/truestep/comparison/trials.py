"""What the measuring loop needs of one run. Graphs and torch modules each supply it."""

from collections.abc import Mapping, Sequence, Set
from typing import Any, NamedTuple, Protocol

from numpy.typing import NDArray

from truestep.comparison.results import Event, Kind, Memory
from truestep.core.errors import TruestepError
from truestep.core.formats import Format

# One array for each trainable parameter, by name, with its exact values: NumPy floats of any width,
# binary128, or gmpy2 numbers and enclosures. Nothing writes to them later.
Arrays = Mapping[str, NDArray[Any]]


def layer_of(name: str) -> str:
    """A parameter's name up to its last dot."""
    return name.rpartition(".")[0] or name


class TrialError(TruestepError):
    """A run cannot go on in its recipe. The comparison reports that, and goes on with the rest."""


class Outcome(NamedTuple):
    """One step.

    loss        Unscaled: a float, or a number of a wider format.
    gradients   Unscaled, and before clipping. They are needed only if `keep` was set.
    events      In the order in which they happened. Later ones of a kind are ignored.
    is_skipped  Whether loss scaling left the weights alone.
    """

    loss: Any
    gradients: Arrays | None
    events: Sequence[Event] = ()
    is_skipped: bool = False


class Mutant(Protocol):
    """A copy of a run's weights and optimizer in a better arithmetic. No call changes it."""

    def gradients(self, step: int) -> Arrays:
        """On the batch and the random draws of `step`, as in `Outcome`."""

    def stepped(self, step: int, gradients: Arrays) -> Arrays:
        """The weights after clipping these gradients, and the optimizer's `step` with them."""


class Trial(Protocol):
    """A run under one recipe. Each has the same initial numbers, batches and random draws."""

    @property
    def name(self) -> str: ...

    @property
    def description(self) -> str: ...

    @property
    def storage(self) -> Format | None:
        """The format of the weights that the optimizer updates. None if they are exact."""

    def weights(self) -> Arrays:
        """Those weights, plus any remainder that the optimizer carries for them."""

    def step(self, step: int, watch: Set[Kind], keep: bool) -> Outcome:
        """Takes the next step, from 1, and looks for the events in `watch`."""

    def losses(self, steps: Sequence[int]) -> list[Any]:
        """Of its present `weights`, on the batches and draws of these steps, in at least float64.

        It leaves the run as it is.
        """

    def twin(self) -> Mutant | None:
        """In the reference's arithmetic. The reference's own twin is exact, or None."""

    def metrics(self) -> dict[str, float]: ...

    def memory(self) -> Memory:
        """It is asked at the end, however the run ended."""
