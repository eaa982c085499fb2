"""Shrinks a failing case.

Most faults are met first in a fixed case, and Hypothesis can shrink only what it drew. So both
kinds are shrunk here, on their structure.
"""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import chain, combinations, islice, takewhile
from typing import TypeVar

from truestep.adapters.inputs.cases import OpCase, Step, StepCase, Tensor
from truestep.adapters.inputs.space import Space
from truestep.adapters.inputs.values import STEP_KINDS
from truestep.core.shapes import Shape
from truestep.core.signatures import OpSignature
from truestep.spec.optim.option_values import choices, zero
from truestep.suite.inputs import op_values
from truestep.suite.inputs.families import named_axes
from truestep.suite.inputs.op_cases import for_op
from truestep.suite.inputs.smaller import (
    plainer_layouts,
    smaller_numbers,
    smaller_shapes,
    subsets,
    with_item,
)

MAX_ATTEMPTS = 400

Case = TypeVar("Case")


def shrink(
    case: Case,
    simpler: Callable[[Case], Iterable[Case]],
    still_fails: Callable[[Case], bool],
    has_time: Callable[[], bool],
) -> Case:
    """Takes the first simpler case that still fails, until there is none.

    It goes on from the place of the last success, and tries the earlier places last. So a size is
    found by bisection, and not from the start at each turn.
    """
    tried, start = {repr(case)}, 0
    while True:
        later, earlier = (enumerate(simpler(case)) for _ in range(2))
        for at, candidate in chain(islice(later, start, None), islice(earlier, start)):
            if repr(candidate) in tried:
                continue
            if len(tried) > MAX_ATTEMPTS or not has_time():
                return case
            tried.add(repr(candidate))
            if still_fails(candidate):
                case, start = candidate, at
                break
        else:
            return case


def simpler_step_cases(case: StepCase, space: Space) -> Iterator[StepCase]:
    for simplify in (_fewer_tensors, _shorter_history, _smaller_tensors):
        yield from map(space.fit, simplify(case))
    yield from map(space.fit, _plainer_options(case, space))
    yield from (replace(case, values=x, shift=0) for x in _plainer(case.values, STEP_KINDS))


def _plainer(kind: str, kinds: Sequence[str]) -> Iterator[str]:
    return takewhile(lambda each: each != kind, kinds[:3])


def _fewer_tensors(case: StepCase) -> Iterator[StepCase]:
    for kept in subsets(len(case.tensors)):
        steps = tuple(
            replace(
                step, absent=frozenset(new for new, old in enumerate(kept) if old in step.absent)
            )
            for step in case.steps
        )
        yield replace(case, tensors=tuple(case.tensors[index] for index in kept), steps=steps)
    if len(case.groups) > 1:
        yield replace(case, tensors=tuple(replace(each, group=0) for each in case.tensors))


def _shorter_history(case: StepCase) -> Iterator[StepCase]:
    for kept in subsets(len(case.steps)):
        yield replace(case, steps=tuple(case.steps[index] for index in kept))
    yield from (replace(case, window=each) for each in (1, 2) if each < case.window)
    yield from (replace(case, start=start) for start in smaller_numbers(case.start))
    for index, step in enumerate(case.steps):
        for field in ("absent", "rate", "reload", "scale", "evaluate"):
            plain = replace(step, **{field: getattr(Step(), field)})
            yield replace(case, steps=with_item(case.steps, index, plain))


def _smaller_tensors(case: StepCase) -> Iterator[StepCase]:
    for index, tensor in enumerate(case.tensors):
        changed = [replace(tensor, layouts=each) for each in plainer_layouts(tensor.layouts)]
        changed.append(replace(tensor, dtype=None))
        changed += [replace(tensor, shape=shape) for shape in smaller_shapes(tensor.shape)]
        yield from (replace(case, tensors=with_item(case.tensors, index, each)) for each in changed)
    if len(case.tensors) == 1 and math.prod(case.tensors[0].shape) > 1:
        single: tuple[Tensor, ...] = (replace(case.tensors[0], shape=(1,)),)
        yield from (replace(case, tensors=single, shift=shift) for shift in range(case.period))


def _plainer_options(case: StepCase, space: Space) -> Iterator[StepCase]:
    for index, options in enumerate(case.groups):
        for name in space.varied:
            order = [1.0] if name == "lr" else [zero(space.rule, name)]
            order.append(choices(space.rule, name)[0])
            for value in order[: order.index(options[name])] if options[name] in order else order:
                yield replace(case, groups=with_item(case.groups, index, {**options, name: value}))


def simpler_op_cases(case: OpCase, op: OpSignature) -> Iterator[OpCase]:
    if case.is_large and case.values not in ("pattern", *op_values.KINDS[:3]):
        yield replace(case, values="pattern")  # which is short to write down
    yield from (replace(case, layouts=each) for each in plainer_layouts(case.layouts))
    yield from (
        replace(case, frozen=case.frozen[:at] + case.frozen[at + 1 :])
        for at in range(len(case.frozen))
    )
    smaller = chain(_smaller_operands(case), () if op.is_built_in else named_axes.smaller(op, case))
    yield from filter(None, (for_op(each, op) for each in smaller))
    yield from (replace(case, values=x, shift=0) for x in _plainer(case.values, op_values.KINDS))


def _smaller_operands(case: OpCase) -> Iterator[OpCase]:
    """Shapes depend on one another, so equal sizes shrink together. Some results are invalid."""

    def reshaped(change: Callable[[Shape], Shape]) -> OpCase:
        return replace(case, shapes=tuple(x if x is None else change(x) for x in case.shapes))

    present = {at: shape for at, shape in enumerate(case.shapes) if shape is not None}
    for name in case.attributes:
        yield replace(case, attributes={k: x for k, x in case.attributes.items() if k != name})
    yield from (replace(case, shapes=with_item(case.shapes, at, None)) for at in present)
    if any(math.prod(shape) > 1 for shape in present.values()):
        single = reshaped(lambda shape: (1,))
        yield from (replace(single, shift=shift) for shift in range(op_values.PERIOD))
    yield reshaped(lambda shape: shape[1:] or shape)
    for size in sorted({size for shape in present.values() for size in shape}, reverse=True):
        for smaller in smaller_numbers(size)[1:]:
            yield reshaped(partial(_resized, old=size, new=smaller))
    for at, shape in present.items():
        yield from (
            replace(case, shapes=with_item(case.shapes, at, x)) for x in smaller_shapes(shape)
        )
    # Sizes may be equal by chance, as in a product of squares, where two of them are one axis.
    axes = [(at, k, size) for at, shape in present.items() for k, size in enumerate(shape)]
    for pair in combinations(axes, 2):
        if pair[0][0] != pair[1][0] and pair[0][2] == pair[1][2] > 1:
            shorter = {at: with_item(present[at], axis, 1) for at, axis, _ in pair}
            yield replace(case, shapes=tuple(shorter.get(*x) for x in enumerate(case.shapes)))
    # The values at fault may lie past what a smaller tensor holds.
    if len(first := present[0]) > 1 and first[0] > 1:
        one_row = reshaped(partial(_resized, old=first[0], new=1))
        yield from (replace(one_row, shift=shift) for shift in range(op_values.PERIOD))


def _resized(shape: Shape, old: int, new: int) -> Shape:
    return tuple(new if size == old else size for size in shape)
