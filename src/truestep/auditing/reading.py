"""Finds the rule that an optimizer follows, its state, and the arguments that give its options."""

import inspect
import random
import sys
import warnings
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial
from numbers import Real
from typing import Any

import numpy as np

from truestep.adapters.base import OptimizerTarget
from truestep.adapters.binding import argument_names, bind
from truestep.adapters.encodings import Layout
from truestep.adapters.identification.fitting import Fitting
from truestep.adapters.identification.search import BlackBox, identity_of
from truestep.adapters.libraries import users_optimizer
from truestep.adapters.loading import Origin, origin_of
from truestep.adapters.probe_options import find_space
from truestep.adapters.probed import Count, ProbedTarget, StateMap
from truestep.adapters.state_mapping import probe
from truestep.auditing.views import OWN_RULE, PLAIN_TENSORS, Terms, Unjudged, hardware_format
from truestep.core.errors import UsageError
from truestep.core.formats import FLOAT32
from truestep.core.profiles import resolve_profile
from truestep.judge.failure import Failure, Refusal
from truestep.judge.steps import Oracle
from truestep.spec.optim import get_rule, is_built_in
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
    ignored: Collection[str]  # arguments that have no bearing on the result

    def terms(self, values: Mapping[str, Any], candidates: Iterable[str]) -> Terms:
        """From one step's `values`. The `candidates` may be options that no rule models."""
        modelled = {each for names in self.places.values() for each in names}
        for name in candidates:
            is_other = name in values and name not in modelled and name not in self.ignored
            default = self.arguments.get(name, NO_DEFAULT)
            if is_other and _is_active(values[name], default, self.defaults_fit):
                raise Unjudged.of_option(name, self.rule)
        given: dict[str, Any] = {}
        for option in self.rule.options.options:
            names = self.places.get(option, (option,))
            if all(each in values for each in names):
                given[option] = tuple(values[x] for x in names) if names[1:] else values[names[0]]
            elif option in self.places:
                remedy = "keep it in the group or as an attribute, under its argument's name"
                raise Unjudged(f"the value of its option {names[0]} is not to be found", remedy)
        given = {name: x for name, x in given.items() if x is not None}
        parts = (x for y in given.values() for x in (y if isinstance(y, tuple | list) else [y]))
        formats = tuple(filter(None, map(hardware_format, parts)))
        try:
            return Terms(self.rule, self.rule.options.resolve(given), formats)
        except UsageError as error:
            remedy = f"correct that option, or {OWN_RULE}"
            raise Unjudged(f"its options are outside the rule: {error}", remedy) from None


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
    return Reading(**vars(found), arguments=arguments, places=places, ignored=ignored)


def arguments_of(function: Callable[..., Any]) -> tuple[dict[str, Any], bool]:
    """Those that it takes by name, and whether it takes any other."""
    every = inspect.signature(function).parameters.values()
    named = (x for x in every if x.kind in (x.POSITIONAL_OR_KEYWORD, x.KEYWORD_ONLY))
    return {x.name: x.default for x in named}, any(x.kind is x.VAR_KEYWORD for x in every)


def as_stepped(optimizer: Any, rule: Rule) -> Rule:
    """After `pre_step`, the parameters that a step is handed hold y."""
    if rule.switches.get("holds") == "x" and hasattr(optimizer, "pre_step"):
        return rule.changed({"holds": "y_to_x"})
    return rule


def state_by_names(rule: Rule, names: Names) -> StateMap:
    buffers, running = ({x: names.get(x, x) for x in each} for each in (rule.buffers, rule.running))
    return StateMap(buffers, Count(names.get("step", "step")), running=running)


_SHORT_RUNS = frozenset({"late-states"})
_SAY_RULE = "say what it should be with rule="


def find_rule_and_state(
    factory: Any, rule: Rule | None, names: Names, by_names: Callable[[Rule, Names], StateMap]
) -> Found:
    """Runs new optimizers of the same kind on a few elements. Raises Unjudged."""
    origin = origin_of(factory)
    box = BlackBox(origin.name, partial(users_optimizer, origin, settings={}, renames=names))
    with _leaving_no_trace():
        is_identified, rule = rule is None, rule or _identified(box)
        if names.keys() & {"step", *rule.buffers}:
            return Found(rule, by_names(rule, names), is_identified)
        try:
            state, fits = _probed(box, rule, is_identified)
        except (Failure, Refusal, UsageError) as error:
            why = error.problem if isinstance(error, Failure) else error
            raise Unjudged(f"its state could not be probed ({why})", _name_state(rule)) from None
        return Found(rule, state or by_names(rule, names), fits)


def _identified(box: BlackBox) -> Rule:
    try:
        identity = identity_of(box)
    except UsageError as error:
        raise Unjudged(str(error), _SAY_RULE) from None
    if identity.rule is None:
        raise Unjudged(identity.headline, _SAY_RULE)
    if "=" in identity.rule:  # more often a slip than a choice, so it gets no pass
        raise Unjudged(f"{identity.headline}, which is no library's dialect", _SAY_RULE)
    return get_rule(identity.rule)


def _probed(box: BlackBox, rule: Rule, fits: bool) -> tuple[StateMap | None, bool]:
    """Its state, and whether its parameters fit the rule.

    State in another form is a reason to skip only if they do. Otherwise the failure must show.
    """
    target, assumed = box.target(rule), resolve_profile(None, FLOAT32)
    found = probe(target, find_space(target, FLOAT32, _SHORT_RUNS), Oracle(assumed), _SHORT_RUNS)
    fits = fits or (is_built_in(rule) and Fitting(target, assumed, _SHORT_RUNS).fits(rule))
    if isinstance(found.target, ProbedTarget) and found.target.state_map:
        # A running number that was not found is asked for by its name, so that a skip says so.
        state = found.target.state_map
        if not found.quantisation:
            state = replace(state, layouts=_layouts_in_8_bits(target, Oracle(assumed)))
        return replace(state, running={**{x: x for x in rule.running}, **state.running}), fits
    if found.quantisation and found.quantisation.problem:
        raise Unjudged(found.quantisation.reason, PLAIN_TENSORS)
    if not fits and is_built_in(rule):
        return None, fits
    why = f"it has {found.notes[0].rpartition(': ')[0]}"
    if not fits and rule.buffers:  # a fault in the optimizer may be what hides its state
        raise Unjudged(why, _name_state(rule))
    raise Unjudged(why, f"use truestep.check, which needs no view of the state, or {OWN_RULE}")


def _layouts_in_8_bits(target: OptimizerTarget, oracle: Oracle) -> Mapping[str, Layout]:
    """A class may quantise only when it is told to, as by bitsandbytes' `optim_bits=8`."""
    binding = target.binding
    if told := {name: 8 for name in argument_names(binding.origin) if name.endswith("bits")}:
        target = replace(target, binding=replace(binding, extra={**binding.extra, **told}))
        with suppress(Failure, Refusal):
            found = probe(target, find_space(target, FLOAT32, _SHORT_RUNS), oracle, _SHORT_RUNS)
            return found.quantisation.layouts if found.quantisation else {}
    return {}


def _name_state(rule: Rule) -> str:
    keys = ", ".join(f"{name!r}: KEY" for name in rule.buffers or ["step"])
    return f"give its keys for the rule's state as names={{{keys}}}"


@contextmanager
def _leaving_no_trace() -> Iterator[None]:
    """The optimizer's own code may draw random numbers, and may warn."""
    with ExitStack() as stack:
        stack.callback(random.setstate, random.getstate())
        stack.callback(np.random.set_state, np.random.get_state())
        if torch := sys.modules.get("torch"):
            stack.callback(torch.set_rng_state, torch.get_rng_state())
        stack.enter_context(warnings.catch_warnings(action="ignore"))
        stack.enter_context(np.errstate(all="ignore"))
        yield
