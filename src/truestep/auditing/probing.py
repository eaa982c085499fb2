"""Finds which rule a class or a factory follows, and where it keeps that rule's state."""

import random
import sys
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import numpy as np

from truestep.adapters.identification.black_box import BlackBox, identity_of
from truestep.adapters.identification.fitting import Fitting
from truestep.adapters.libraries import users_optimizer
from truestep.adapters.loading import origin_of
from truestep.adapters.probe_options import find_space
from truestep.adapters.probed import ProbedTarget, StateMap
from truestep.adapters.state_mapping import probe
from truestep.auditing.reading import Found, Names
from truestep.auditing.views import Unjudged
from truestep.core.errors import UsageError
from truestep.core.formats import FLOAT32
from truestep.core.profiles import resolve_profile
from truestep.judge.failure import Failure, Refusal
from truestep.judge.steps import Oracle
from truestep.spec.optim import get_rule
from truestep.spec.optim.rule import Rule

_SHORT_RUNS = frozenset({"late-states"})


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
            raise Unjudged(f"its state could not be probed ({why}); name it in names=") from None
        return Found(rule, state or by_names(rule, names), fits)


def _identified(box: BlackBox) -> Rule:
    try:
        identity = identity_of(box)
    except UsageError as error:
        raise Unjudged(f"{error}; say what it should be with rule=") from None
    if identity.rule is None:
        raise Unjudged(f"{identity.headline}; say what it should be with rule=")
    if "=" in identity.rule:  # more often a slip than a choice, so it gets no pass
        raise Unjudged(f"{identity.headline}, which is no library's dialect; give rule=")
    return get_rule(identity.rule)


def _probed(box: BlackBox, rule: Rule, fits: bool) -> tuple[StateMap | None, bool]:
    """Its state, and whether its parameters fit the rule.

    State in another form is a reason to skip only if they do. Otherwise the failure must show.
    """
    target, assumed = box.target(rule), resolve_profile(None, FLOAT32)
    found = probe(target, find_space(target, FLOAT32, _SHORT_RUNS), Oracle(assumed), _SHORT_RUNS)
    fits = fits or bool(rule.choice and Fitting(target, assumed, _SHORT_RUNS).fits(rule.choice))
    if isinstance(found.target, ProbedTarget) and found.target.state_map:
        return found.target.state_map, fits
    if fits or rule.choice is None:
        raise Unjudged(f"it has {found.notes[0].rpartition(': ')[0]}")
    return None, fits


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
