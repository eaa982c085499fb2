"""Finds out which options and values a target takes."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from itertools import islice
from typing import Any

import numpy as np

from truestep.adapters.base import OptimizerTarget, Run
from truestep.adapters.binding import Binding, valid_options
from truestep.adapters.inputs.actions import Group, Start
from truestep.adapters.inputs.edge_cases import window_cases
from truestep.adapters.inputs.layouts import place
from truestep.adapters.inputs.space import Space, accepted_values, fit_shape, without_conflict
from truestep.core.errors import UsageError
from truestep.core.formats import Format
from truestep.core.options import Options
from truestep.judge.arrays import floats
from truestep.judge.failure import Failure, Refusal
from truestep.judge.sparse import is_sparse
from truestep.spec.optim import is_built_in
from truestep.spec.optim.option_values import choices, dyadic

_LONGEST_WINDOW = 128  # that is found where no argument gives it


def find_space(target: OptimizerTarget, format: Format, without: frozenset[str]) -> Space:
    """Raises Refusal if the target takes no options at all in this format."""
    binding, rule = target.binding, target.binding.rule
    if is_sparse(rule) and not target.takes_sparse:
        raise Refusal(f"{rule.name} needs sparse gradients, which only a torch optimizer is given")
    refusals: list[Refusal] = []
    runs: list[Run] = []

    def accepts(options: Options) -> bool:
        # None inside a tuple is a way of writing a default, which another library need not know.
        for name in (x for x in binding.free if isinstance(options[x], tuple)):
            if None in options[name] and None not in binding.own_defaults.get(name, ()):
                refusals.append(Refusal(f"it takes no None in {name}"))
                return False
        start = Start([place(np.ones(fit_shape(rule, (2,)), format.dtype))], [Group(options, [0])])
        try:
            runs.append(target.start(start))
        except Refusal as refusal:
            refusals.append(refusal)
            return False
        except Failure:
            pass  # no refusal but a fault, which the first case will show
        return True

    bases = [each for each in starting_options(binding) if accepts(each)]
    if not bases:
        raise refusals[0]
    settings = runs[0].group_settings() if runs else {}
    # An option that is not passed has the value that the optimizer reports, or else the default.
    unnamed = {name: x for name, x in settings.items() if name in binding.held}
    valid = valid_options(rule.options, unnamed)
    reported = {k: x for k, x in valid.items() if k not in binding.fixed}
    bases = [
        each if rule.options.conflict({**each, **reported}) else {**each, **reported}
        for each in bases
    ]
    varied = accepted_values(rule, bases, binding.free, accepts)
    # A buffer's starting value is read once, when the optimizer is built.
    at_start = {each.initial for each in rule.buffers.values()}
    per_group = (
        x for x in varied if set(binding.arguments[x]) <= set(settings) and x not in at_start
    )
    return Space(rule, bases[0], varied, frozenset(per_group), target.features - without)


def find_window(target: OptimizerTarget, space: Space, format: Format) -> Space:
    """With the calls that the target takes for a step, and whether it can be told another number.

    A name proves little, so an argument that the user did not set must make the target wait.
    """
    case = space.fit(next(window_cases(space.rule)))

    def moves(tried: OptimizerTarget, calls: int) -> Iterator[bool]:
        """Whether each call moves a parameter of 0, which no decay can."""
        zeros = np.zeros(case.tensors[0].shape, format.dtype)
        with suppress(Failure, Refusal):
            run = tried.blind().start(Start([place(zeros)], [Group(case.groups[0], [0])]))
            for _ in range(calls):
                run.zero_params()
                run.step([place(np.ones_like(zeros))])
                yield bool(floats(run.params()[0]).any())

    window, name = target.binding.window, target.binding.window_argument
    is_asked_for = name in target.binding.extra and name != "window"
    if window > 1 and not is_asked_for and all(moves(target, 2)):
        window = 1
    elif window == 1 and is_built_in(space.rule) and not target.shows_state:  # it may hide one
        seen = moves(target, 2 * _LONGEST_WINDOW)
        first = next((call for call, has_moved in enumerate(seen, 1) if has_moved), 1)
        if first > 1 and list(islice(seen, first)) == [False] * (first - 1) + [True]:
            window = first
    told = target.accumulating(2) if "accumulation" in space.features else None
    lacking = {"accumulation"} if told is None or all(moves(told, 2)) else set()
    return replace(space, window=window, features=space.features - lacking)


def starting_options(binding: Binding) -> list[Options]:
    """The sharp options, the rule's defaults and the target's, each with what the user fixed."""
    rule = binding.rule
    free = {name: choices(rule, name) for name in binding.free}
    wanted = [
        {**rule.options.defaults, **{k: x for k, x in each.items() if k in free}, **binding.fixed}
        for each in (dyadic(rule), rule.options.defaults, binding.own_defaults)
    ]
    valid = [each for options in wanted if (each := without_conflict(rule, options, free))]
    if not valid:
        raise UsageError(str(rule.options.conflict(wanted[0])))
    return valid


def describe_space(space: Space, binding: Binding) -> dict[str, Any]:
    """What was varied, held and refused, for the report."""
    refused = {
        name: [each for each in choices(space.rule, name) if each not in values]
        for name, values in space.varied.items()
    }
    return {
        "varied": list(space.varied),
        "not_varied": {
            name: {"value": space.base[name], "reason": reason}
            for name, reason in binding.held.items()
        },
        "refused": {name: values for name, values in refused.items() if values},
    }
