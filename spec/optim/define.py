"""`define_rule`, which makes a rule of its equations, whether it is built in or a user's."""

import inspect
from collections.abc import Callable, Mapping
from dataclasses import replace
from numbers import Real
from typing import Any

from truestep.core.errors import UsageError, unknown
from truestep.core.options import Option, Options, RuleOptions, declare
from truestep.spec.optim.option_values import usual_tries
from truestep.spec.optim.parts import (
    Buffer,
    Dialect,
    Equations,
    Part,
    RunningNumber,
    Values,
    Variant,
)
from truestep.spec.optim.rule import RANKED_SHAPES, Family, Rule, is_elementwise, tensors_of


def define_rule(
    *buffers: str,
    options: Mapping[str, Values] | None = None,
    conflict: Callable[[Options], str | None] = lambda options: None,
    switches: Mapping[str, Mapping[str, Variant | str]] | None = None,
    dialects: Mapping[str, Dialect] | None = None,
    follows: str = "torch",
    moves: Mapping[str, Equations] | None = None,
    uses_step: Callable[[Options], bool] | None = None,
    elementwise: bool = False,
    **state: Any,
) -> Callable[[Equations], Rule]:
    """Decorates `definition(param, grad, state, *, lr=..., ...)`, which returns `param, state`.

    The rule has the function's name, and its options are the keywords, with their defaults.

    buffers: the names of the state that has the parameter's shape and starts at 0.
    state: each other part, as a `Buffer` or a `RunningNumber`, or just as what a buffer starts at:
        a number, the name of an option, or None.
    options: for some options, the `Values` that they may have and are tried at.
    conflict: says what is wrong with a combination of options, if anything is.
    switches: the values of each, as a `Variant`, or as its meaning alone if it changes no equation.
        The first is the plain rule's. With count=shared, the count rises without a gradient too.
    dialects: a `Dialect` for each library that differs from the one that the plain rule `follows`.
    moves: `move(param, state, **options)` for the methods "train" and "eval", and for what a step
        may make of an "idle" parameter, which has no gradient.
    uses_step: whether the count matters under some options, if that is not whenever it is read.
    elementwise: a promise that the step reads no shape, and each element depends on no other.
    """
    if not all(isinstance(each, str) for each in buffers):
        raise UsageError('define_rule takes the names of the state: @define_rule("exp_avg")')

    def decorate(definition: Equations) -> Rule:
        declared = replace(_options(definition, options or {}), conflict=conflict)
        family = Family(
            declared,
            definition,
            {k: _part(k, x, declared) for k, x in (dict.fromkeys(buffers, 0) | state).items()},
            {name: _variants(name, values) for name, values in (switches or {}).items()},
            dialects or {},
            follows,
            moves or {},
            uses_step,
            elementwise,
        )
        _require_traceable(family.rule())
        for name, dialect in family.dialects.items():
            family.rule(name, dialect.switches).options.resolve({})
        return family.rule()

    return decorate


def _options(definition: Equations, values: Mapping[str, Values]) -> RuleOptions:
    rule, parameters = definition.__name__, inspect.signature(definition).parameters
    defaults = {name: each.default for name, each in list(parameters.items())[3:]}
    if "lr" not in defaults:
        raise UsageError(f"{rule} must take (param, grad, state, *, lr=...)")
    for name in values.keys() - defaults.keys():
        raise unknown(f"{rule} option", name, defaults)
    options = {}
    for name, default in defaults.items():
        given = values.get(name, Values())
        if isinstance(default, str | None) and given.tries:
            options[name] = Option("choice", default, False, (default, *given.tries), given.tries)
            continue
        if not isinstance(default, Real | tuple):
            raise UsageError(f"{rule}: {name} needs a default that is a number, a flag or a tuple")
        option = declare(it=default)["it"]
        if given.whole:
            option = Option("count", default)
        elif option.kind == "real":
            option = Option("real", float(option.default), given.signed or option.default < 0)
        elif given.signed:
            option = replace(option, signed=True, is_below_one=False)
        for each in given.tries:
            option.read(name, each)
        tries = (float(x) if option.kind == "real" else x for x in given.tries)
        options[name] = replace(option, tries=tuple(tries) or usual_tries(name, option))
    return RuleOptions(rule, options)


def _part(name: str, given: Any, options: RuleOptions) -> Part:
    if name in ("param", "grad", "step"):
        raise UsageError(f"{options.rule}: a buffer cannot be named {name!r}")
    part = given if isinstance(given, Buffer | RunningNumber) else Buffer(given)
    start = part.initial
    if not (start is None or isinstance(start, Real) or start in list(options.options)):
        raise UsageError(f"{name} must start at a number, an option or None, not {start!r}")
    if isinstance(part, Buffer) and part.needs:
        options.option(part.needs)
    if isinstance(part, Buffer) and not callable(part.shape):
        raise UsageError(f"the shape of {name} must be a function of the parameter's shape")
    return part


def _variants(switch: str, values: Mapping[str, Variant | str]) -> dict[str, Variant]:
    is_valid = isinstance(values, Mapping) and len(values) > 1
    if not (is_valid and all(isinstance(each, Variant | str) for each in values.values())):
        raise UsageError(f"the switch {switch} must map two or more values to a Variant or to text")
    return {name: Variant(x) if isinstance(x, str) else x for name, x in values.items()}


def _require_traceable(rule: Rule) -> None:
    """So that a mistake shows where the rule is declared. All other study waits for its use."""
    options, outlines, problems = rule.options.resolve({}), [], []
    for shape in RANKED_SHAPES[::-1]:
        try:
            nodes = tensors_of(rule.trace(shape, options, 0, {}).values())
        except UsageError as error:
            problems.append(error)
            continue
        if rule.may_read_shape:
            return
        coefficients = [id(x) for each in nodes for x in each.arguments if x.is_coefficient]
        outlines.append(([x.primitive for x in nodes if is_elementwise(x, shape)], coefficients))
        if len(outlines[-1][0]) < len(nodes) or outlines[-1] != outlines[0]:
            raise UsageError(f"{rule.name} is declared elementwise, but its shape matters to it")
    if problems:
        raise problems[0]
