"""What a comparison found, as plain data. Steps count from 1."""

from collections.abc import Iterable, Set
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

EventKind = Literal["overflow", "underflow", "nan"]
StepPhase = Literal["input", "forward", "backward", "update"]
EVENT_KINDS: tuple[EventKind, ...] = ("overflow", "underflow", "nan")

PHASES: dict[StepPhase, str] = {
    "input": "rounding the input",
    "forward": "the forward pass",
    "backward": "the backward pass",
    "update": "the update",
}


@dataclass(frozen=True)
class Bits:
    """Correct bits, -log2 of a relative error: at least 0, and infinite if there is no error.

    `is_capped` says that the run agrees with the reference to more bits than the reference is known
    to have. `value` is then the reference's own figure, and reads as "at least".
    """

    value: float
    is_capped: bool = False


@dataclass(frozen=True)
class LostUpdates:
    """Shares from 0 to 1.

    small      Of the updates that are not zero, those that rounding to nearest would drop.
    recovered  Of the small updates' total size, how much arrived all the same. None without any.
    lost       small * (1 - recovered)
    noise      Two standard errors of `lost`. It matters under stochastic rounding.
    """

    small: float
    recovered: float | None
    lost: float
    noise: float


@dataclass(frozen=True)
class StepError:
    """The error of single steps from the run's own state. `lost` is None if no update was due."""

    gradient: Bits
    update: Bits
    lost: LostUpdates | None


@dataclass(frozen=True)
class ProductError:
    """Of one linear layer that quantises its operands, over the measured steps.

    saturated    The share of its operands' elements that were clipped to the largest code.
    underflowed  The share that were not zero, and got the code zero.

    The rest are the correct bits of each product, against that of the same operands as they were.
    They are None for a product that was not needed.
    """

    saturated: float
    underflowed: float
    forward: Bits | None
    input_gradient: Bits | None
    weight_gradient: Bits | None


@dataclass(frozen=True)
class Remedy:
    """For a recipe with quantised products that does not meet the tolerance.

    `keep` has the fewest layers, most harmful first, with which a run was seen to meet it, and
    `recipe` names that run. They are empty and None if no choice does. `statement` says it all.
    """

    keep: tuple[str, ...]
    recipe: str | None
    statement: str


@dataclass(frozen=True)
class Point:
    """A measured step. `drift` is of the weights after it. A skipped step has no `error`."""

    step: int
    drift: Bits
    error: StepError | None


@dataclass(frozen=True)
class Event:
    """The first overflow, underflow or NaN of a run. `layer` is empty outside any layer."""

    kind: EventKind
    step: int
    phase: StepPhase
    op: str
    layer: str


@dataclass(frozen=True)
class Memory:
    """Bytes. `weights` has every copy, and `optimizer` has Kahan's remainders."""

    weights: int
    gradients: int
    optimizer: int
    activations: int

    @property
    def total(self) -> int:
        return self.weights + self.gradients + self.optimizer + self.activations


@dataclass(frozen=True)
class LossGap:
    """The relative distance from the reference's loss curve, in the worst quarter of the run.

    It is infinite if a loss is not finite, even the final one in evaluation mode. `noise` is two
    standard errors, plus the reference's own distance from the run that checks it.
    """

    value: float
    noise: float


@dataclass(frozen=True)
class Progress:
    """A fall in the loss from the first weights to the last, on the same batches and draws.

    `noise` is two standard errors, over those batches.
    """

    value: float
    noise: float


@dataclass(frozen=True)
class RecipeResult:
    """One run.

    losses       One for each step taken, so fewer than the comparison's if the run ended early.
    metrics      At the end, by name, such as "val_accuracy". Empty if the run ended early.
    error        Over all layers and measured steps. None if no measured step was taken.
    layers       The same for each layer, in the model's order.
    events       The first of each kind that happened, earliest first.
    skipped      How many steps loss scaling skipped.
    diverged_at  The step that left a weight not finite, and so ended the run.
    failure      Why the run ended, if its library could not go on.
    progress     As a share of the reference's. None if the run ended early, or if the reference's
                 own is within its noise.
    products     For each linear layer that quantises its operands, in the model's order.
    """

    name: str
    description: str
    losses: tuple[float, ...]
    metrics: dict[str, float]
    loss_gap: LossGap
    points: tuple[Point, ...]
    error: StepError | None
    layers: dict[str, StepError]
    events: tuple[Event, ...]
    memory: Memory
    skipped: int = 0
    diverged_at: int | None = None
    failure: str | None = None
    progress: Progress | None = None
    products: dict[str, ProductError] = field(default_factory=dict)
    remedy: Remedy | None = None

    @property
    def drift(self) -> Bits | None:
        """At the end of the run. None if it ended early."""
        has_ended_early = self.diverged_at is not None or self.failure is not None
        return None if has_ended_early else self.points[-1].drift


@dataclass(frozen=True)
class Reference:
    """The run that stands for the truth. `statement` says all of this in words.

    witness       The run of another width that checks it. None if it is exact.
    drift_bits    How far the two agree on the last weights.
    step_witness  What one of its steps was checked against: "exact", or the witness.
    progress      In units of the loss. None if it diverged.
    shares_code   Whether it runs the model's own code, and not that of a separate reference.
    """

    name: str
    losses: tuple[float, ...]
    metrics: dict[str, float]
    witness: str | None
    drift_bits: float
    step_witness: str | None
    gradient_bits: float
    update_bits: float
    statement: str
    progress: Progress | None = None
    shares_code: bool = True


@dataclass(frozen=True)
class Recommendation:
    """`recipe` is None if none meets the tolerance. `reason` is a whole sentence either way.

    `rejected` says why each recipe that costs no more does not, cheapest first. `cautions` are
    sentences on what this run could not show.
    """

    tolerance: float
    recipe: str | None
    reason: str
    rejected: dict[str, str]
    cautions: tuple[str, ...]


@dataclass(frozen=True)
class Comparison:
    """`subject` describes the model and data. `notes` are sentences for the reader."""

    subject: str
    steps: int
    reference: Reference
    recipes: tuple[RecipeResult, ...]
    recommendation: Recommendation
    notes: tuple[str, ...] = ()


class Occurrence(NamedTuple):
    """An `Event` without its step."""

    kind: EventKind
    phase: StepPhase
    op: str
    layer: str


class EventLog:
    """Keeps a step's first event of each kind. `watch` holds the kinds that are still sought."""

    def __init__(self, step: int, watch: Set[EventKind]) -> None:
        self._step, self.watch, self.events = step, set(watch), list[Event]()

    def add(self, occurrences: Iterable[Occurrence]) -> None:
        for kind, phase, op, layer in occurrences:
            if kind in self.watch:
                self.watch.remove(kind)
                self.events.append(Event(kind, self._step, phase, op, layer))


def event_words(event: Event) -> tuple[str, str, str]:
    """Words for an event's kind, phase and layer. The last is empty or starts with a space."""
    layer = f" in layer {event.layer!r}" if event.layer else ""
    return "NaN" if event.kind == "nan" else event.kind, PHASES[event.phase], layer
