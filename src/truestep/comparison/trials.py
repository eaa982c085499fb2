"""The options of a comparison, and what it needs of one recipe's run.

Graphs and torch modules each implement these protocols.
"""

import math
import numbers
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Set
from types import MappingProxyType
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

from numpy.typing import NDArray

from truestep.comparison.results import Event, EventKind, Memory
from truestep.core import attributes as read
from truestep.core.errors import TruestepError, UsageError
from truestep.core.formats import Format
from truestep.core.recipes import Recipe, get_recipe

if TYPE_CHECKING:
    from truestep.impl.scaled_linear import ProductTally

DEFAULT_STEPS = 300
DEFAULT_TOLERANCE = 0.01
MAX_STEPS = 1_000_000
MAX_RECIPES = 64

# One array for each trainable parameter, by name, with its exact values: NumPy floats of any width,
# binary128, or gmpy2 numbers and enclosures. Nothing writes to them later.
NamedArrays = Mapping[str, NDArray[Any]]


class CompareOptions(NamedTuple):
    recipes: Sequence[Recipe]
    steps: int | None
    tolerance: float
    progress: Callable[[int, int, str], None]

    def begin(self) -> Iterator[Recipe]:
        """Announces the reference now, and each recipe as its turn comes."""
        total = len(self.recipes) + 1
        self.progress(0, total, "the reference")

        def in_turn() -> Iterator[Recipe]:
            for done, recipe in enumerate(self.recipes, 1):
                self.progress(done, total, str(recipe))
                yield recipe

        return in_turn()


def check_options(steps: Any, tolerance: Any) -> None:
    if steps is not None and not 1 <= read.integer("steps", steps) <= MAX_STEPS:
        raise UsageError(f"steps must be from 1 to {MAX_STEPS:,}, not {steps}")
    is_number = isinstance(tolerance, numbers.Real) and not isinstance(tolerance, bool)
    if not (is_number and 0 < tolerance < math.inf):
        raise UsageError(f"the tolerance must be a number above 0, such as 0.01, not {tolerance!r}")


def read_recipes(formats: Any) -> list[Recipe]:
    """Distinct recipes, from a list of them or their names, or from names with commas between."""
    if isinstance(formats, str):
        formats = formats.split(",")
    elif not isinstance(formats, Iterable):
        formats = [formats]
    recipes = list(dict.fromkeys(map(get_recipe, formats)))
    if not 1 <= len(recipes) <= MAX_RECIPES:
        raise UsageError(f"formats must name from 1 to {MAX_RECIPES} recipes, not {len(recipes)}")
    return recipes


def layer_of(name: str) -> str:
    """A parameter's name up to its last dot."""
    return name.rpartition(".")[0] or name


def products_described(recipe: Recipe) -> list[str]:
    kept = f", but for {', '.join(recipe.keep)}" * bool(recipe.keep)
    return [f"{recipe.products} operands in the linear layers{kept}"] * bool(recipe.products)


class TrialError(TruestepError):
    """A run cannot go on in its recipe. The comparison reports that, and goes on with the rest."""


class TrialStep(NamedTuple):
    """One step.

    loss        Unscaled: a float, or a number of a wider format.
    gradients   Unscaled, and before clipping. They are needed only if `keep` was set.
    events      In the order in which they happened. Later ones of a kind are ignored.
    is_skipped  Whether loss scaling left the weights alone.
    products    Of each layer that quantises its operands. They too are needed only with `keep`.
    """

    loss: Any
    gradients: NamedArrays | None
    events: Sequence[Event] = ()
    is_skipped: bool = False
    products: Mapping[str, "ProductTally"] = MappingProxyType({})


class Shadow(Protocol):
    """A copy of a run's weights and optimizer in a wider arithmetic. No call changes it.

    It shows what one step from the run's own state should have given.
    """

    def gradients(self, step: int) -> NamedArrays:
        """The gradients on the batch and the draws of `step`, as in `TrialStep`."""

    def stepped(self, step: int, gradients: NamedArrays) -> NamedArrays:
        """The weights after clipping these gradients, and the optimizer's `step` with them."""


class RecipeTrial(Protocol):
    """A run under one recipe. Each has the same initial numbers, batches and random draws."""

    @property
    def name(self) -> str: ...

    @property
    def description(self) -> str: ...

    @property
    def storage(self) -> Format | None:
        """The format of the weights that the optimizer updates. None if they are exact."""

    def weights(self) -> NamedArrays:
        """The stored weights, plus any remainder that the optimizer carries for them."""

    def is_finite(self) -> bool:
        """Whether all of its weights are."""

    def step(self, step: int, watch: Set[EventKind], keep: bool) -> TrialStep:
        """Takes the next step, from 1, and looks for the events in `watch`.

        It may give one of an earlier step, which has only now come to light.
        """

    def losses(self, steps: Sequence[int]) -> list[Any]:
        """The loss of its `weights` on the batch and draws of each step, in at least float64.

        It leaves the run as it is.
        """

    def shadow(self) -> Shadow | None:
        """A copy in the reference's arithmetic. The reference's own is exact, or None."""

    def metrics(self) -> dict[str, float]: ...

    def memory(self) -> Memory:
        """The bytes that the run held. It is called last, however the run ended."""
