"""Hypothesis draws the structure of further cases.

Every draw is a choice among fewer than 100 things. Hypothesis mixes larger constants from the
caller's own source files into its draws, and one seed must give one report wherever it is run.
"""

import pickle
import sys
from functools import lru_cache
from typing import TypeVar

import hypothesis
from hypothesis import strategies as st

from truestep.adapters.inputs.cases import Step, StepCase, Tensor
from truestep.adapters.inputs.edge_cases import LATE_STARTS, LENGTHS
from truestep.adapters.inputs.layouts import LAYOUTS
from truestep.adapters.inputs.values import STEP_KINDS
from truestep.core.cache import load, save, source_digest, user_cache
from truestep.core.options import Options
from truestep.core.shapes import Shape
from truestep.spec.optim import is_built_in
from truestep.spec.optim.option_values import choices
from truestep.spec.optim.rule import Rule

STEP_CASES = 40

Case = TypeVar("Case")

seeds = st.integers(0, 99)
_three_layouts = st.tuples(*[st.sampled_from(("contiguous", *LAYOUTS))] * 3)
sides = st.sampled_from((1, 2, 3, 2, 3, 4, 5, 0))


def short_shapes(max_rank: int) -> st.SearchStrategy[Shape]:
    return st.lists(sides, max_size=max_rank).map(tuple)


any_shapes = short_shapes(4) | st.sampled_from((*LENGTHS, 1023, 1025)).map(lambda length: (length,))


def _options(rule: Rule) -> st.SearchStrategy[Options]:
    """Some combinations conflict; fitting a case to its target mends them."""
    values = {name: st.sampled_from(choices(rule, name)) for name in rule.options.options}
    return st.fixed_dictionaries(values)


def step_cases(rule: Rule) -> st.SearchStrategy[StepCase]:
    """Fitting a case to its target drops a group with no tensor, and an index with no tensor."""
    tensor = st.builds(Tensor, any_shapes, st.sampled_from((0, 0, 1)), _three_layouts, seeds)
    step = st.builds(
        Step,
        scale=st.sampled_from((1.0, 1.0, 0.125, -1.0, 16.0, 0.0)),
        absent=st.frozensets(st.integers(0, 4), max_size=2),
        rate=st.none() | st.sampled_from(choices(rule, "lr")),
        reload=st.sampled_from((False, False, False, True)),
        seed=seeds,
    )
    return st.builds(
        StepCase,
        groups=st.tuples(_options(rule), _options(rule)),
        tensors=st.lists(tensor, min_size=1, max_size=3).map(tuple),
        steps=st.lists(step, min_size=1, max_size=3).map(tuple),
        values=st.sampled_from(STEP_KINDS[1:]),
        start=st.just(0) | st.sampled_from(LATE_STARTS),
    )


@lru_cache(maxsize=64)
def generated_step_cases(rule: Rule, seed: int) -> list[StepCase]:
    name = rule.title if is_built_in(rule) else None
    return kept_examples(name, step_cases(rule), STEP_CASES, seed)


def kept_examples(
    name: str | None, strategy: st.SearchStrategy[Case], count: int, seed: int
) -> list[Case]:
    """`examples`, kept between runs under the name of a built-in subject."""
    folder, stamp = user_cache("cases"), source_digest() + hypothesis.__version__.encode() + b"\n"
    identity = name, count, seed, sys.implementation.cache_tag
    if name and (stored := load(folder, identity)) and stored.startswith(stamp):
        return list(pickle.loads(stored.removeprefix(stamp)))
    cases = examples(strategy, count, seed)
    if name:
        save(folder, identity, stamp + pickle.dumps(cases))
    return cases


def examples(strategy: st.SearchStrategy[Case], count: int, seed: int) -> list[Case]:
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
