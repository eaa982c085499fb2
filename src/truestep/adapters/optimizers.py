"""What optimizer classes in torch's style have in common: groups, a rate and a `state_dict`."""

import copy
import inspect
from collections import Counter
from collections.abc import Container, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import replace
from typing import Any

import numpy as np

from truestep.adapters.base import Run
from truestep.adapters.binding import Binding, bind, signature_of
from truestep.adapters.inputs.actions import Group, Inject, Start
from truestep.adapters.inputs.cases import FEATURES
from truestep.adapters.inputs.layouts import GuardedArray
from truestep.adapters.inputs.space import Space
from truestep.adapters.loading import Origin
from truestep.adapters.probed import StateMap
from truestep.adapters.transcript import Script, call_source, keywords_source, literal
from truestep.adapters.watching import target_code
from truestep.core.errors import UsageError, summarize
from truestep.core.options import Options
from truestep.judge.failure import REFUSALS, Failure, Refusal
from truestep.spec.optim.rule import Rule


@contextmanager
def refusing(*kinds: type[Exception]) -> Iterator[None]:
    """Wraps the target's own code, which turns a value down by raising one of `kinds`."""
    try:
        with target_code():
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


def _on_start(binding: Binding) -> list[str]:
    """A Schedule-Free class starts in eval mode, unless it has `pre_step`."""
    return ["train"] if hasattr(binding.origin.unwrapped, "train") and not _on_step(binding) else []


def _on_step(binding: Binding) -> list[str]:
    return ["pre_step"] if hasattr(binding.origin.unwrapped, "pre_step") else []


class ClassRun(Run):
    def __init__(self, binding: Binding, params: Sequence[Any], groups: Sequence[Group]) -> None:
        self._binding, self._params, self._groups = binding, list(params), groups
        self._optimizer = self._construct(groups)
        self._call(_on_start(binding))

    def switch(self, mode: str) -> None:
        self._call([mode])

    def _before_step(self) -> None:
        self._call(_on_step(self._binding))

    def _call(self, methods: Sequence[str]) -> None:
        with target_code():
            for name in methods:
                getattr(self._optimizer, name)()

    def _construct(self, groups: Sequence[Group]) -> Any:
        argument: list[Any] = list(self._params)
        if len(groups) > 1:
            argument = [
                {"params": [self._params[index] for index in group.members], **overrides}
                for group, overrides in zip(groups, _overrides(self._binding, groups), strict=True)
            ]
        with refusing(*REFUSALS):
            return self._binding.origin.value(
                argument, **self._binding.all_keywords(groups[0].options)
            )

    def set_rate(self, rate: float) -> None:
        with target_code():
            for name, value in self._binding.keywords({"lr": rate}).items():
                self._optimizer.param_groups[0][name] = value

    def group_settings(self) -> Mapping[str, Any]:
        return dict(getattr(self._optimizer, "defaults", {}))

    def reloaded(self, space: Space) -> Run:
        loaded = copy.copy(self)
        loaded._optimizer = self._construct(_blank_groups(self._groups, space))
        loaded._call(_on_start(self._binding))
        with target_code():
            loaded._optimizer.load_state_dict(self._optimizer.state_dict())
        return loaded


class ClassScript(Script):
    def __init__(self, binding: Binding, space: Space) -> None:
        self._binding, self._space = binding, space
        self._groups: Sequence[Group] = ()

    def _begin(self, start: Start, imports: list[str], params: Sequence[str]) -> list[str]:
        self._groups = start.groups
        return [
            *dict.fromkeys([*imports, *self._binding.origin.imports]),
            f"params = [{', '.join(params)}]",
            f"optimizer = {self._construction(start.groups)}",
            *_calls(_on_start(self._binding)),
        ]

    def _before_step(self) -> list[str]:
        return _calls(_on_step(self._binding))

    def switch(self, mode: str) -> list[str]:
        return _calls([mode, mode])

    def _construction(self, groups: Sequence[Group]) -> str:
        argument = "params"
        if len(groups) > 1:
            texts = (
                f"dict(params=[params[i] for i in {group.members}]{keywords_source(overrides)})"
                for group, overrides in zip(groups, _overrides(self._binding, groups), strict=True)
            )
            argument = f"[{', '.join(texts)}]"
        keywords = keywords_source(self._binding.all_keywords(groups[0].options))
        return f"{self._binding.origin.name}({argument}{keywords})"

    def set_rate(self, rate: float) -> list[str]:
        keywords = self._binding.keywords({"lr": rate}).items()
        return [f"optimizer.param_groups[0][{name!r}] = {value}" for name, value in keywords]

    def reload(self) -> list[str]:
        blank = self._construction(_blank_groups(self._groups, self._space))
        return [
            f"source, optimizer = optimizer, {blank}",
            *_calls(_on_start(self._binding)),
            "optimizer.load_state_dict(source.state_dict())",
        ]


def _calls(methods: Sequence[str]) -> list[str]:
    return [f"optimizer.{each}()" for each in methods]


# The tensor that a piece of state belongs to, or None if it is shared, and its name.
Place = tuple[int | None, str]


def factory_signature(origin: Origin) -> list[inspect.Parameter]:
    if (signature := signature_of(origin.value)) is None:
        raise UsageError(f"{origin.name} cannot be called as (**options)")
    return signature


def bind_factory(
    origin: Origin, rule: Rule, settings: Options, renames: Mapping[str, str]
) -> Binding:
    """Bound as a class is, but for the parameters, which a factory does not take."""
    first = inspect.Parameter("_params", inspect.Parameter.POSITIONAL_ONLY)
    signature = inspect.Signature([first, *factory_signature(origin)])
    as_class = replace(origin, value=type("Factory", (), {"__signature__": signature}))
    return replace(bind(as_class, rule, settings, renames), origin=origin)


def widest_dtype(start: Start) -> np.dtype[Any]:
    """Which decides whether the library is run with 64-bit numbers."""
    dtypes: list[np.dtype[Any]] = [each.array.dtype for each in start.params]
    return max(dtypes, key=lambda each: each.itemsize)


def construction_source(binding: Binding, keywords: Mapping[str, Any]) -> str:
    return call_source(binding.origin.name, [], {k: literal(x) for k, x in keywords.items()})


def constructing() -> AbstractContextManager[None]:
    return refusing(*REFUSALS)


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
