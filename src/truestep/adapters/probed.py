"""Targets that keep their state under names of their own, which probing can find."""

from abc import abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar

from truestep.adapters.base import OptimizerTarget, Run, State
from truestep.adapters.encodings import Layout
from truestep.adapters.inputs.actions import Start
from truestep.adapters.inputs.layouts import GuardedArray
from truestep.core.errors import UsageError
from truestep.judge.arrays import Array
from truestep.judge.encoded import Encoded
from truestep.judge.failure import Failure


@dataclass(frozen=True)
class Count:
    """Where the step count is kept. What is kept is the count plus `offset`."""

    key: Any
    shared: bool = False  # by a group, or by all tensors
    offset: int = 0


@dataclass(frozen=True)
class StateMap:
    """The target's key for each of the rule's buffers."""

    buffers: Mapping[str, Any]
    count: Count | None
    other_counts: tuple[Count, ...] = ()  # such as a schedule's; a late state sets them too
    can_be_set: bool = True
    # Its key for each running number, in a tensor's own state or else in what that shares.
    running: Mapping[str, Any] = field(default_factory=dict)
    layouts: Mapping[str, Layout] = field(default_factory=dict)  # where a tensor is quantised

    @property
    def counts(self) -> tuple[Count, ...]:
        return (self.count, *self.other_counts) if self.count else ()

    def describe(self, sharer: str) -> dict[str, str]:
        names = {ours: f"state[{theirs!r}]" for ours, theirs in self.buffers.items()}
        for ours, layout in self.layouts.items():
            names[ours] = f"{names[ours]} or {layout}" if ours in names else str(layout)
        if count := self.count:
            place = f"{sharer if count.shared else 'state'}[{count.key!r}]"
            names["step"] = f"{place} {-count.offset:+}" if count.offset else place
        return names


class ProbedRun(Run):
    def __init__(self, state_map: StateMap | None) -> None:
        self._map = state_map or StateMap({}, None)
        self._has_skipped = False

    @abstractmethod
    def held(self, tensor: int, shared: bool = False) -> Mapping[Any, Array]:
        """The arrays and numbers that the target keeps for this tensor alone, or that it shares."""

    def encoded(self, tensor: int) -> dict[str, Encoded]:
        """Copies of its quantised buffers. Raises UsageError if their parts do not fit."""
        return {}

    def set_encoded(self, tensor: int, saved: Mapping[str, Encoded]) -> None:
        """Writes what it can. The caller must read the state to know that it did."""

    @abstractmethod
    def _step(self, grads: Sequence[GuardedArray | None]) -> None: ...

    def step(self, grads: Sequence[GuardedArray | None]) -> None:
        self._has_skipped |= any(each is None for each in grads)
        self._step(grads)

    def states(self) -> list[State]:
        return [self._state(index) for index in range(len(self.params()))]

    def _state(self, tensor: int) -> State:
        held, count = self.held(tensor), self._map.count
        buffers = {name: held[key] for name, key in self._map.buffers.items() if key in held}
        try:
            encoded = self.encoded(tensor)
        except UsageError as error:
            raise Failure("form", str(error), tensor) from None
        for name, each in encoded.items():
            buffers[name] = each.values().reshape(self.params()[tensor].shape)
        # What is shared belongs to no tensor once one has missed a step. The values will tell.
        is_needed = self._map.running or (count and count.shared)
        shared = self.held(tensor, True) if is_needed and not self._has_skipped else {}
        both = {**shared, **held}
        numbers = {name: both[key] for name, key in self._map.running.items() if key in both}
        value = (shared if count.shared else held).get(count.key) if count else None
        if count is None or value is None:
            return State(None, buffers, numbers, encoded)
        return State(float(value.item()) - count.offset, buffers, numbers, encoded)


@dataclass(frozen=True)
class ProbedTarget(OptimizerTarget):
    state_map: StateMap | None = None

    sharer: ClassVar[str] = "state"  # what it calls its shared state
    reads_codes: ClassVar[bool] = False  # its runs have `encoded`

    @property
    @abstractmethod
    def offers(self) -> frozenset[str]:
        """The features that it has once its state is mapped."""

    @property
    def features(self) -> frozenset[str]:
        if self.state_map is None:
            return self.offers - {"late-states", "reloads", "modes"}
        return self.offers if self.state_map.can_be_set else self.offers - {"late-states"}

    @property
    def shows_state(self) -> bool:
        return self.state_map is not None

    @abstractmethod
    def start(self, start: Start) -> ProbedRun: ...
