"""Makes a rule of a user's equations."""

import inspect
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from fractions import Fraction
from itertools import product
from numbers import Real
from typing import Any

import numpy as np

from truestep.core.errors import UsageError, summarize
from truestep.core.lru_cache import LruCache
from truestep.core.options import Option, Options, RuleOptions, declare
from truestep.core.shapes import Shape
from truestep.spec.arithmetic.exact import Exact, ends
from truestep.spec.arithmetic.expression import Expression
from truestep.spec.arithmetic.tensors import broadcast_to
from truestep.spec.optim.rule import RANKED_SHAPES, Buffer, Equations, Rule, Update

Written = Callable[..., Any]

# What `p.shape[1]`, `rows, columns = p.shape` or a check of the rank raises on another rank.
_WRONG_RANK = (AssertionError, IndexError, NotImplementedError, ValueError)


def define_rule(*buffers: str, **starting: Any) -> Callable[[Written], Rule]:
    """Decorates `equations(param, grad, state, *, lr=..., ...)`, which returns `param, buffers`.

    The options are its keywords, with their defaults. `buffers` name the state that starts at 0.
    A keyword names one that starts at a number, at the option of that name, or as None.
    """
    if not all(isinstance(each, str) for each in buffers):
        raise UsageError('define_rule takes the names of the state: @define_rule("exp_avg")')
    starts = {**dict.fromkeys(buffers, 0), **starting}

    def decorate(equations: Written) -> Rule:
        options = _options(equations)
        for name, start in starts.items():
            if name in ("param", "grad", "step"):
                raise UsageError(f"{options.rule}: a buffer cannot be named {name!r}")
            if not (start is None or isinstance(start, Real) or start in list(options.options)):
                raise UsageError(f"{name} must start at a number, an option or None, not {start!r}")
        declared = {name: Buffer(start) for name, start in starts.items()}
        rule = Rule(options, declared, _checked(equations, options.rule, list(starts)))
        return _studied(rule, equations)

    return decorate


def _options(equations: Written) -> RuleOptions:
    name, parameters = equations.__name__, list(inspect.signature(equations).parameters.values())
    defaults = {each.name: each.default for each in parameters[3:]}
    if "lr" not in defaults:
        raise UsageError(f"{name} must take (param, grad, state, *, lr=...)")
    for option, default in defaults.items():
        if not isinstance(default, Real | tuple):
            raise UsageError(f"{name}: {option} needs a default that is a number, a flag or a pair")
        if isinstance(default, Real) and not isinstance(default, bool):
            defaults[option] = Option("real", float(default), signed=float(default) < 0)
    options = RuleOptions(name, declare(**defaults))
    options.resolve({})
    return options


def _checked(equations: Written, name: str, buffers: list[str]) -> Equations:
    def update(param: Expression, grad: Expression, state: Any, options: Any) -> Update:
        state.step = Fraction(state.step)  # so that 1/step is exact
        try:
            result = equations(param, grad, state, **vars(options))
            if not (isinstance(result, tuple) and isinstance(result[-1], Mapping)):
                raise TypeError("it must return (new_param, {name: new_buffer})")
            new, returned = result
            if set(returned) != set(buffers):
                raise TypeError(f"it returns the buffers {[*returned]}, but declares {buffers}")
            spread = {each: broadcast_to(returned[each], param.shape) for each in buffers}
            return broadcast_to(new, param.shape), spread
        except Exception as error:
            problem = f"cannot be traced for the shape {param.shape}: {summarize(error)}"
            raise UsageError(f"the rule {name} {problem}") from error

    return update


def _studied(rule: Rule, equations: Written) -> Rule:
    """With what the inputs of the suite need to know, and whether the step count is judged."""
    every = list(_flag_settings(rule))
    rule = replace(rule, ranks=_ranks(rule, every))
    shapes = [RANKED_SHAPES[each] for each in rule.ranks]
    signs = [[_after(rule, shape, every[0], grad) for grad in (1.5, -1.5)] for shape in shapes]
    buffers = {
        name: replace(each, squared=any(up[name] == down[name] > 0 for up, down in signs))
        for name, each in rule.buffers.items()
    }
    usually = any(_reads_step(rule, equations, each) for each in every)
    answers: LruCache[bool] = LruCache(256)

    def uses_step(options: Options) -> bool:
        return usually or answers.get(
            tuple(options.items()),
            lambda: _reads_step(rule, equations, rule.options.resolve(options)),
        )

    is_elementwise = not any(rule.reduces(*each) for each in product(shapes, every, (0, 50)))
    return replace(rule, buffers=buffers, uses_step=uses_step, is_elementwise=is_elementwise)


def _ranks(rule: Rule, every: list[Options]) -> tuple[int, ...]:
    """A rule may be written for some ranks only, such as matrices."""
    problems: dict[int, UsageError] = {}
    for shape, options in product(RANKED_SHAPES, every):
        try:
            rule.trace(shape, options, 0, {})
        except UsageError as error:
            problems[len(shape)] = error
            if not isinstance(error.__cause__, _WRONG_RANK) or len(problems) == len(rule.ranks):
                raise
    return tuple(each for each in rule.ranks if each not in problems)


def _flag_settings(rule: Rule) -> Iterator[Options]:
    yield rule.options.resolve({})
    for name, option in rule.options.options.items():
        if option.kind == "flag" or option.default == 0:
            other = not option.default if option.kind == "flag" else 0.5
            yield rule.options.resolve({name: other})


def _reads_step(rule: Rule, equations: Written, options: Options) -> bool:
    """Trying some counts would miss a rule that acts in every fifth step, or only late."""

    def without_step(param: Expression, grad: Expression, state: Any, **given: Any) -> Any:
        del state.step
        return equations(param, grad, state, **given)

    blind = replace(rule, update=_checked(without_step, rule.name, list(rule.buffers)))
    for rank, buffers in product(rule.ranks, ({}, rule.buffers)):
        try:
            blind.trace(RANKED_SHAPES[rank], options, 0, buffers)
        except UsageError:
            return True
    return False


def _after(rule: Rule, shape: Shape, options: Options, grad: float) -> dict[str, float]:
    """One step from a parameter of 0 and fresh buffers. What is undefined counts as 0."""
    traced = rule.trace(shape, options, 0, {})
    inputs = {"param": np.zeros(shape).tolist(), "grad": np.full(shape, grad).tolist()}
    values = Exact().evaluate(list(traced.values()), inputs)
    numbers = (float(ends(np.ravel(each)[0])[0]) for each in values)
    return {name: x if x == x else 0.0 for name, x in zip(traced, numbers, strict=True)}
