"""What several libraries' optimizers have in common.

A class in torch's style has groups, a rate and a `state_dict`. A factory, as in optax and Keras,
keeps its state in one flat list.
"""

import copy
from collections import Counter
from collections.abc import Container, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

from truestep.adapters.base import Run
from truestep.adapters.binding import Binding
from truestep.adapters.inputs.actions import Group, Inject, Start
from truestep.adapters.inputs.cases import FEATURES
from truestep.adapters.inputs.layouts import GuardedArray
from truestep.adapters.inputs.space import Space
from truestep.adapters.probed import StateMap
from truestep.adapters.transcript import Transcript
from truestep.core.errors import UsageError, summarize
from truestep.judge.failure import REFUSALS, Failure, Refusal

# The tensor that a piece of state belongs to, or None if it is shared, and its name.
Place = tuple[int | None, str]


@contextmanager
def refusing(*kinds: type[Exception]) -> Iterator[None]:
    """Wraps a line in which the target turns a value down by raising one of `kinds`."""
    try:
        yield
    except Failure as failure:
        if isinstance(failure.__cause__, UsageError):  # ours, about what the user set
            raise failure.__cause__ from None
        if isinstance(failure.__cause__, kinds):
            raise Refusal(summarize(failure.__cause__)) from failure
        raise


def _overrides(binding: Binding, groups: Sequence[Group]) -> list[dict[str, Any]]:
    """For each group, the arguments in which it differs from the first, the constructor's."""
    first = binding.keywords(groups[0].options)
    every = (binding.keywords(group.options) for group in groups)
    return [{name: x for name, x in each.items() if x != first[name]} for each in every]


def _blank_groups(groups: Sequence[Group], space: Space) -> list[Group]:
    """Groups for an optimizer that is about to load: another rate and decay, so a loss shows."""
    options = dict(groups[0].options)
    for name in space.per_group & {"lr", "weight_decay"}:
        options[name] = next((x for x in space.varied[name] if x != options[name]), options[name])
    return [Group(options, each.members) for each in groups]


def class_features(binding: Binding) -> frozenset[str]:
    has_modes = all(hasattr(binding.origin.unwrapped, each) for each in ("train", "eval"))
    return frozenset(FEATURES) - (set() if has_modes else {"modes"})


class ClassRun(Run):
    def __init__(self, transcript: Transcript, binding: Binding, groups: Sequence[Group]) -> None:
        """The transcript holds `params` already."""
        self.transcript, self._binding, self._groups = transcript, binding, groups
        self._params = transcript.names["params"]
        self._has_pre_step = hasattr(binding.origin.unwrapped, "pre_step")
        self._construct(groups)

    def _construct(self, groups: Sequence[Group]) -> None:
        binding, argument, overrides = self._binding, "list(params)", {}
        if len(groups) > 1:
            overrides = {f"group{at}": x for at, x in enumerate(_overrides(binding, groups))}
            texts = (
                f"dict(params=[params[i] for i in {group.members}], **${name})"
                for group, name in zip(groups, overrides, strict=True)
            )
            argument = f"[{', '.join(texts)}]"
        options = binding.all_keywords(groups[0].options)
        with refusing(*REFUSALS):
            line = f"optimizer = $target({argument}, **$options)"
            self.transcript.run(line, target=binding.origin, options=options, **overrides)
        self._optimizer = self.transcript.names["optimizer"]
        # A Schedule-Free class starts in eval mode, unless it has `pre_step`.
        if hasattr(binding.origin.unwrapped, "train") and not self._has_pre_step:
            self.switch("train")

    def switch(self, mode: str) -> None:
        self.transcript.run(f"optimizer.{mode}()")

    def _before_step(self) -> None:
        if self._has_pre_step:
            self.switch("pre_step")

    def set_rate(self, rate: float) -> None:
        for name in self._binding.keywords({"lr": rate}):
            self.transcript.run(f"optimizer.param_groups[0][{name!r}] = $rate", rate=rate)

    def group_settings(self) -> Mapping[str, Any]:
        return dict(getattr(self._optimizer, "defaults", {}))

    def reloaded(self, space: Space) -> Run:
        """The transcript goes on with the new run, so this one can only be read."""
        loaded = copy.copy(self)
        self.transcript.prepare("source = optimizer")
        loaded._construct(_blank_groups(self._groups, space))
        self.transcript.run("optimizer.load_state_dict(source.state_dict())")
        return loaded


def widest_dtype(start: Start) -> np.dtype[Any]:
    """Which decides whether the library is run with 64-bit numbers."""
    dtypes: list[np.dtype[Any]] = [each.array.dtype for each in start.params]
    return max(dtypes, key=lambda each: each.itemsize)


def numbered(places: Iterable[Place]) -> list[Place]:
    """Each tensor's names for its state, with a repeated name as "name#2" and so on."""
    seen: Counter[Place] = Counter()
    unique = []
    for tensor, name in places:
        seen[tensor, name] += 1
        unique.append((tensor, f"{name}#{seen[tensor, name]}".removesuffix("#1")))
    return unique


def late_values(
    found: StateMap, late: Inject, held: Container[Place]
) -> dict[Place, GuardedArray | int]:
    """What to set for a late state, among the places that are `held`."""
    values: dict[Place, GuardedArray | int] = {}
    for tensor, buffers in enumerate(late.buffers):
        for name, each in buffers.items():
            if (tensor, found.buffers[name]) not in held:
                raise Refusal(f"its initial state has no {name} to set")
            values[tensor, found.buffers[name]] = each
        for count in found.counts:
            if (place := (None if count.shared else tensor, count.key)) in held:
                values[place] = late.steps_taken + count.offset
    return values
