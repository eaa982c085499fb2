"""What optimizer classes in torch's style have in common: groups, a rate and a `state_dict`."""

import copy
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from truestep.adapters.base import Run
from truestep.adapters.binding import Binding
from truestep.adapters.inputs.actions import Group, Start
from truestep.adapters.inputs.cases import FEATURES
from truestep.adapters.inputs.space import Space
from truestep.adapters.scripts import Script, keywords_source
from truestep.adapters.watching import target_code
from truestep.core.errors import UsageError, summarize
from truestep.judge.failure import REFUSALS, Failure, Refusal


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
