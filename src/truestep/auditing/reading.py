"""Reads a rule's options from the arguments of a class or a factory."""

import inspect
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass
from numbers import Real
from typing import Any

from truestep.adapters.binding import bind
from truestep.adapters.loading import Origin
from truestep.adapters.probed import Count, StateMap
from truestep.auditing.views import Terms, Unjudged, hardware_format
from truestep.core.errors import UsageError
from truestep.spec.optim import rule_of
from truestep.spec.optim.rule import Rule

Names = Mapping[str, str]
# A constructor's arguments, each with its default or `NO_DEFAULT`.
Arguments = Mapping[str, Any]
NO_DEFAULT = inspect.Parameter.empty


@dataclass(frozen=True)
class Found:
    rule: Rule
    state: StateMap
    defaults_fit: bool = True  # it is known to follow the rule with its other arguments unset


@dataclass(frozen=True, kw_only=True)
class Reading(Found):
    arguments: Arguments
    places: Mapping[str, tuple[str, ...]]  # the arguments that give each of the rule's options
    names: Names
    ignored: Collection[str]  # arguments that have no bearing on the result

    def terms(self, values: Mapping[str, Any], candidates: Iterable[str]) -> Terms:
        """From one step's `values`. The `candidates` may be options that no rule models."""
        modelled = {each for names in self.places.values() for each in names}
        for name in candidates:
            is_other = name in values and name not in modelled and name not in self.ignored
            default = self.arguments.get(name, NO_DEFAULT)
            if is_other and _is_active(values[name], default, self.defaults_fit):
                raise Unjudged(f"its option {name} is active, and {self.rule.name} has no such one")
        given: dict[str, Any] = {}
        for option in self.rule.options.options:
            names = self.places.get(option, (option,))
            if all(each in values for each in names):
                given[option] = tuple(values[x] for x in names) if names[1:] else values[names[0]]
            elif option in self.places:
                raise Unjudged(f"the value of its option {names[0]} is not to be found")
        given = {name: x for name, x in given.items() if x is not None}
        parts = (x for y in given.values() for x in (y if isinstance(y, tuple | list) else [y]))
        formats = tuple(filter(None, map(hardware_format, parts)))
        try:
            return Terms(self.rule, self.rule.options.resolve(given), formats)
        except UsageError as error:
            raise Unjudged(f"its options are outside the rule: {error}") from None


def _is_active(value: Any, default: Any, defaults_fit: bool) -> bool:
    """A number may be a threshold that no probe reached, so it is active even at its default."""
    if getattr(value, "shape", None) == ():
        value = value.item()
    if not isinstance(value, Real | str | None):
        return not (defaults_fit and value is default) or isinstance(value, tuple | list)
    if not value:
        return default is not NO_DEFAULT and bool(default)
    return not (defaults_fit and isinstance(value, bool | str) and value == default)


def reading_of(
    title: str, arguments: Arguments, found: Found, names: Names, ignored: Collection[str]
) -> Reading:
    """Options are bound to `arguments` as `truestep check` binds them."""
    kind = inspect.Parameter.KEYWORD_ONLY
    first = inspect.Parameter("_params", inspect.Parameter.POSITIONAL_ONLY)
    rest = [
        inspect.Parameter(name, kind, default=None if x is NO_DEFAULT else x)
        for name, x in arguments.items()
    ]
    stand_in = type(title, (), {"__signature__": inspect.Signature([first, *rest])})
    places = bind(Origin(stand_in, title, ()), found.rule, {}, names).arguments
    return Reading(**vars(found), arguments=arguments, places=places, names=names, ignored=ignored)


def arguments_of(function: Callable[..., Any]) -> tuple[dict[str, Any], bool]:
    """Those that it takes by name, and whether it takes any other."""
    every = inspect.signature(function).parameters.values()
    named = (x for x in every if x.kind in (x.POSITIONAL_OR_KEYWORD, x.KEYWORD_ONLY))
    return {x.name: x.default for x in named}, any(x.kind is x.VAR_KEYWORD for x in every)


def as_stepped(optimizer: Any, rule: Rule) -> Rule:
    """After `pre_step`, the parameters that a step is handed hold y."""
    if rule.choice and rule.switches.get("holds") == "x" and hasattr(optimizer, "pre_step"):
        return rule_of(rule.choice.changed({"holds": "y_to_x"}))
    return rule


def state_by_names(rule: Rule, names: Names) -> StateMap:
    return StateMap({x: names.get(x, x) for x in rule.buffers}, Count(names.get("step", "step")))
