"""The options, the state and all the inputs of one optimizer step."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple

import hypothesis
import numpy as np
from hypothesis import strategies as st

from truestep.adapters.binding import as_mapping
from truestep.adapters.inputs import cases
from truestep.adapters.inputs.edge_cases import LATE_STARTS
from truestep.adapters.inputs.space import fit_shape, without_conflict
from truestep.adapters.inputs.values import STEP_KINDS, StepValues
from truestep.adapters.loading import find_rule
from truestep.core.attributes import at_least
from truestep.core.errors import UsageError
from truestep.core.formats import Format, format_of
from truestep.core.options import Options, as_floats
from truestep.core.shapes import Shape
from truestep.judge.arrays import Array, to_numpy
from truestep.spec.optim.option_values import choices
from truestep.spec.optim.rule import Rule
from truestep.strategies import arguments
from truestep.strategies.of_tensors import laid_out
from truestep.suite.inputs.strategies import seeds

# Early steps are the ones that tell bias corrections apart.
_STEPS_TAKEN = st.integers(0, 3) | st.sampled_from(LATE_STARTS)


class Step(NamedTuple):
    """What one step starts from, as `check_step` and a step function take it."""

    param: Array
    grad: Array
    state: dict[str, Any]
    options: dict[str, Any]


def options(
    rule: str | Rule, /, *, only: Any = None, **given: Any
) -> st.SearchStrategy[dict[str, Any]]:
    """Valid options of a rule, as Python floats, bools and tuples under torch's names.

    only: the names of the options to draw. The others are left out, so they keep their defaults.
    given: options that are fixed, or drawn from a strategy of yours, whatever `only` says.
    """
    return _options(find_rule(rule), only, given)


def states(
    rule: str | Rule,
    options: Mapping[str, Any],
    param: Any,
    *,
    steps_taken: Any = None,
    values: Any = None,
    layout: Any = None,
) -> st.SearchStrategy[dict[str, Any]]:
    """States that a run with these options could reach, in the shape and the dtype of `param`.

    A state has "step" and all of the rule's buffers. After no step, or where the options do not
    use it, a buffer has its starting value, which is None for one that the first step makes.
    """
    chosen, array = find_rule(rule), to_numpy(param, "param")
    resolved, format = _resolved(chosen, as_mapping(options, "options")), format_of(array, "param")
    histories, layouts = _histories(steps_taken, values), arguments.layouts(layout)

    @st.composite
    def state(draw: st.DrawFn) -> dict[str, Any]:
        case = _case(resolved, array.shape, *draw(histories))
        return _state(case, chosen, format, partial(draw, layouts))

    return state()


def steps(
    rule: str | Rule,
    /,
    *,
    dtype: Any = None,
    shape: Any = None,
    steps_taken: Any = None,
    values: Any = None,
    layout: Any = None,
    only: Any = None,
    **given: Any,
) -> st.SearchStrategy[Step]:
    """A parameter, a gradient, a state and options that are drawn to suit one another.

    The arguments are those of `tensors`, `options` and `states`.
    """
    chosen = find_rule(rule)
    formats, shapes = arguments.formats(dtype), arguments.shapes(shape)
    if shape is None:
        shapes = shapes.map(partial(fit_shape, chosen))
    histories, layouts = _histories(steps_taken, values), arguments.layouts(layout)
    valid = _options(chosen, only, given)

    @st.composite
    def step(draw: st.DrawFn) -> Step:
        format, sizes, drawn = draw(formats), draw(shapes), draw(valid)
        case = _case(_resolved(chosen, drawn), sizes, *draw(histories))
        arrays, (tensor,) = StepValues(case, chosen, format), case.tensors
        param = laid_out(arrays.param(tensor), draw(layouts), "param").array
        grad = laid_out(arrays.grad(tensor, cases.Step()), draw(layouts), "grad").array
        return Step(param, grad, _state(case, chosen, format, partial(draw, layouts)), drawn)

    return step()


def _options(rule: Rule, only: Any, given: Options) -> st.SearchStrategy[dict[str, Any]]:
    names = arguments.varied(only, what := f"{rule.name} option", rule.options.options)
    free = {name: choices(rule, name) for name in names if name not in given}

    def read(name: str, value: Any) -> Any:
        return as_floats({name: rule.options.options[name].read(name, value)})[name]

    def mended(drawn: Options) -> Options | None:
        return without_conflict(rule, {**rule.options.defaults, **drawn}, free)

    def valid(drawn: Options) -> dict[str, Any]:
        if (found := mended(drawn)) is None:
            hypothesis.reject()
        return {name: found[name] for name in rule.options.options if name in drawn}

    fixed, own = arguments.keywords(given, what, rule.options.options, read)
    if len(fixed) == len(own) and mended(fixed) is None:
        raise UsageError(str(rule.options.conflict({**rule.options.defaults, **fixed})))
    usual = {name: st.sampled_from(each) for name, each in free.items()}
    return st.fixed_dictionaries(own | usual).map(valid)


def _resolved(rule: Rule, given: Options) -> Options:
    return as_floats(rule.options.resolve(given))


def _histories(steps_taken: Any, values: Any) -> st.SearchStrategy[tuple[int, str, int]]:
    """The number of steps taken, the kind of values and their seed."""
    read = partial(at_least, "steps_taken", least=0)
    counts = _STEPS_TAKEN if steps_taken is None else arguments.checked(steps_taken, read)
    return st.tuples(counts, arguments.kinds(values, STEP_KINDS), seeds)


def _case(options: Options, shape: Shape, start: int, kind: str, seed: int) -> cases.StepCase:
    return cases.StepCase((options,), (cases.Tensor(shape),), values=kind, start=start, seed=seed)


def _state(
    case: cases.StepCase, rule: Rule, format: Format, layout: Callable[[], str]
) -> dict[str, Any]:
    (tensor,), (settings,) = case.tensors, case.groups
    arrays = StepValues(case, rule, format)
    reached = arrays.state(tensor) if case.start else {}
    state: dict[str, Any] = {"step": case.start}
    for name, shape in rule.buffer_shapes(tensor.shape).items():
        if name in reached:
            state[name] = laid_out(reached[name], layout(), name).array
        else:
            start = rule.buffers[name].start(settings)
            state[name] = None if start is None else np.full(shape, start, format.dtype)
    return state | arrays.running()
