"""The fixed cases again, on tensors that are large enough for an optimizer to quantise."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

from truestep.adapters.inputs.cases import StepCase, Tensor
from truestep.adapters.inputs.edge_cases import plain_case
from truestep.adapters.inputs.layouts import LAYOUTS
from truestep.adapters.quantisation import WIDTH, Quantisation
from truestep.spec.optim.rule import Rule

_SMALL = 128  # elements of a case that is about its values or its history, and not its shapes
# With a short pattern every block has the same peak, and one block's scale serves for another.
_LONG_PERIOD = 1031


def quantised_cases(rule: Rule, usual: Sequence[StepCase], found: Quantisation) -> list[StepCase]:
    size = max(found.least, 4 * found.block, 16 * WIDTH)
    whole, cases = (size // WIDTH, WIDTH), []
    for case in usual:
        first, *others = case.tensors
        sizes = [math.prod(each.shape) for each in case.tensors]
        if min(sizes) > 1 and sum(sizes) <= _SMALL:
            cases.append(replace(case, tensors=(replace(first, shape=whole), *others)))
    varied = replace(plain_case(rule), values="normal", period=_LONG_PERIOD)
    # A short last block may be padded, dropped, or given the scale of the one before.
    for shape in (whole, (size + 1,), (size + found.block // 2 + 3,), (3, size // 2)):
        cases += (replace(varied, tensors=(Tensor(shape),), values=x) for x in ("normal", "spread"))
    for layout in LAYOUTS[1:]:
        mixes = ((layout,) * 3, ("contiguous", layout, "contiguous"))
        cases += (replace(varied, tensors=(Tensor(whole, layouts=each),)) for each in mixes)
    cases.append(replace(varied, tensors=(Tensor(whole), Tensor(whole, seed=1))))
    taken = (replace(x, groups=tuple({**y, **found.left_off} for y in x.groups)) for x in cases)
    return [*taken, cases[-1]]  # the last shows what becomes of the options that were left off


def shorter_periods(case: StepCase) -> Iterator[StepCase]:
    """Such a tensor cannot shrink, but its pattern can."""
    return (replace(case, period=each) for each in (1, 2, 3, 7, 131, 263) if each < case.period)
