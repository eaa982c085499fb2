"""Hypothesis draws the structure of further cases.

Every draw is a choice among fewer than 100 things. Hypothesis mixes larger constants from the
caller's own source files into its draws, and one seed must give one report wherever it is run.
"""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any, TypeVar

import hypothesis
from hypothesis import strategies as st

from truestep.conformance.inputs import op_values, step_values
from truestep.conformance.inputs.cases import OpCase, Step, StepCase, Tensor
from truestep.conformance.inputs.edge_cases import LATE_STARTS, LENGTHS
from truestep.conformance.inputs.layouts import LAYOUTS
from truestep.conformance.inputs.option_values import choices
from truestep.core.options import Options
from truestep.core.shapes import Shape
from truestep.core.signatures import OpSignature
from truestep.spec.optim.rule import Rule

STEP_CASES = 40
OP_CASES = 20

Case = TypeVar("Case")

_seeds = st.integers(0, 99)
_three_layouts = st.tuples(*[st.sampled_from(("contiguous", *LAYOUTS))] * 3)
_sides = st.sampled_from((1, 2, 3, 2, 3, 4, 5, 0))


def _shapes(max_rank: int) -> st.SearchStrategy[Shape]:
    return st.lists(_sides, max_size=max_rank).map(tuple)


_any_shapes = _shapes(4) | st.sampled_from((*LENGTHS, 1023, 1025)).map(lambda length: (length,))


def _options(rule: Rule) -> st.SearchStrategy[Options]:
    """Some combinations conflict; fitting a case to its target mends them."""
    values = {name: st.sampled_from(choices(rule, name)) for name in rule.options.options}
    return st.fixed_dictionaries(values)


def step_cases(rule: Rule) -> st.SearchStrategy[StepCase]:
    """Fitting a case to its target drops a group with no tensor, and an index with no tensor."""
    tensor = st.builds(Tensor, _any_shapes, st.sampled_from((0, 0, 1)), _three_layouts, _seeds)
    step = st.builds(
        Step,
        scale=st.sampled_from((1.0, 1.0, 0.125, -1.0, 16.0, 0.0)),
        absent=st.frozensets(st.integers(0, 4), max_size=2),
        rate=st.none() | st.sampled_from(choices(rule, "lr")),
        reload=st.sampled_from((False, False, False, True)),
        seed=_seeds,
    )
    return st.builds(
        StepCase,
        groups=st.tuples(_options(rule), _options(rule)),
        tensors=st.lists(tensor, min_size=1, max_size=3).map(tuple),
        steps=st.lists(step, min_size=1, max_size=3).map(tuple),
        values=st.sampled_from(step_values.KINDS[1:]),
        start=st.just(0) | st.sampled_from(LATE_STARTS),
    )


@st.composite
def _operand_shape(draw: st.DrawFn, shape: Shape) -> Shape:
    """A shape that broadcasts to `shape`."""
    kept = shape[draw(st.integers(0, len(shape))) :]
    return tuple(draw(st.sampled_from((size, size, 1))) for size in kept)


@st.composite
def op_cases(draw: st.DrawFn, op: OpSignature) -> OpCase:
    attributes: dict[str, Any] = {}
    shapes: Sequence[Shape]
    if op.family == "elementwise":
        if draw(st.booleans()):
            full = draw(_shapes(3))
            shapes = draw(
                st.permutations([full, *(draw(_operand_shape(full)) for _ in op.inputs[1:])])
            )
        else:
            shapes = [draw(_any_shapes)] * len(op.inputs)
    elif op.family == "reduction":
        shapes = [draw(_any_shapes)]
        rank = max(len(shapes[0]), 1)
        several = st.lists(st.integers(0, rank - 1), min_size=1, unique=True).map(tuple)
        dim = draw(st.none() | st.integers(-rank, rank - 1) | several)
        attributes = {"dim": dim, "keepdim": draw(st.booleans())}
    else:
        shapes = draw(_matmul_shapes())
    values = draw(st.sampled_from(op_values.KINDS[1:]))
    layouts = draw(_three_layouts)
    return OpCase(tuple(shapes), values, attributes, layouts, variation=draw(_seeds))


@st.composite
def _matmul_shapes(draw: st.DrawFn) -> list[Shape]:
    batch, rows, columns = draw(_shapes(2)), draw(_sides), draw(_sides)
    inner = draw(_sides if batch else _sides | st.sampled_from((15, 16, 17, 33)))
    left = (*draw(_operand_shape(batch)), rows, inner)
    right = (*draw(_operand_shape(batch)), inner, columns)
    return [draw(st.sampled_from((shape, shape, (inner,)))) for shape in (left, right)]


@lru_cache(maxsize=64)
def generated_step_cases(rule: Rule, seed: int) -> list[StepCase]:
    return _examples(step_cases(rule), STEP_CASES, seed)


@lru_cache(maxsize=256)
def generated_op_cases(op: OpSignature, seed: int) -> list[OpCase]:
    return _examples(op_cases(op), OP_CASES, seed)


def _examples(strategy: st.SearchStrategy[Case], count: int, seed: int) -> list[Case]:
    """Drawn before any is run, so that every target and format meets the same cases."""
    found: list[Case] = []
    # Hypothesis follows an example with close relatives of it. One in three gives more variety.
    spacing = 3

    @hypothesis.seed(seed)
    @hypothesis.settings(
        hypothesis.settings.get_profile("default"),
        max_examples=spacing * count,
        phases=[hypothesis.Phase.generate],
        database=None,
        deadline=None,
        derandomize=False,
        suppress_health_check=list(hypothesis.HealthCheck),
    )
    @hypothesis.given(strategy)
    def collect(case: Case) -> None:
        found.append(case)

    collect()
    return found[spacing - 1 :: spacing]
