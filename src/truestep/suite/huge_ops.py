"""An op on more elements than 32 bits can index: a small call, repeated along its batch axis.

Each repeat of a result must conform to the small call's bound. A repeat has an odd factor in its
length, so an index that wraps at a power of two reads or writes other values.
"""

import math
import os
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from truestep.adapters.base import OpTarget
from truestep.adapters.inputs.cases import OpCase
from truestep.adapters.inputs.layouts import GuardedArray, place
from truestep.adapters.op_calls import plain_case
from truestep.adapters.sizes import has_sizes
from truestep.core.errors import UsageError, WorkLimitError
from truestep.core.formats import Format
from truestep.core.shapes import Shape
from truestep.judge.arrays import Array, bits
from truestep.judge.failure import Refusal
from truestep.suite.inputs.op_cases import for_op

# Where an unsigned and a signed index wrap. The first that fits in memory is passed.
LIMITS = (2**32, 2**31)
_PIECE = 2**22  # elements that are compared at a time
_MOST_DISTINCT = 4096


def huge_case(target: OpTarget, format: Format, is_vjp: bool) -> OpCase | None:
    """None for an op that has no batch axis, such as `reshape`."""
    op, plain = target.op, plain_case(target.op)
    by_row = for_op(
        replace(plain, attributes={**plain.attributes, "dim": -1, "reduction": "none"}), op
    )
    if (case := by_row and target.fit(replace(by_row, values="normal"))) is None:
        return None
    if not op.is_built_in and not op.is_elementwise(case.shapes, case.attributes):
        return None  # nothing says that its rows are independent
    twice, output = replace(case, repeats=2), op.output_shape(case.shapes, case.attributes)
    try:
        if not output or op.output_shape(whole_shapes(twice), case.attributes) != _times(output, 2):
            return None
    except UsageError:
        return None
    inputs = [
        math.prod(x)
        for x, is_batch in zip(case.shapes, batched(case), strict=True)
        if x and is_batch
    ]
    sizes = [*inputs, math.prod(output)]
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    for limit in LIMITS:
        repeats = limit // max(sizes) + 3
        # Beside the arguments and the results, there is room for two temporaries.
        needed = repeats * (sum(sizes) * (1 + is_vjp) + 2 * max(sizes)) * format.dtype.itemsize
        if needed <= memory:
            huge = replace(case, repeats=repeats)
            if not has_sizes(op, replace(case, shapes=tuple(whole_shapes(huge))), target.sizes):
                raise Refusal("--huge needs a batch axis of any length, and the sizes limit it")
            return huge
    raise Refusal(f"--huge needs {needed / 2**30:.0f} GiB of memory here")


def batched(case: OpCase) -> list[bool]:
    """Which inputs have the batch axis. In a plain case, no other tensor starts with its length."""
    length = (case.shapes[0] or ())[:1]
    return [x is not None and x[:1] == length for x in case.shapes]


def whole_shapes(case: OpCase) -> list[Shape | None]:
    pairs = zip(case.shapes, batched(case), strict=True)
    return [_times(x, case.repeats) if x and is_batch else x for x, is_batch in pairs]


def repeated(values: Array, count: int) -> GuardedArray:
    placed = place(np.broadcast_to(values, (count, *values.shape)))
    whole = placed.array.reshape(_times(values.shape, count))
    return replace(placed, array=whole, strides=placed.strides[1:])


def distinct_repeats(result: Array, count: int) -> Iterator[tuple[int, Array]]:
    """The first repeat, and each later one that is new. A kernel's tail may round otherwise."""
    repeats, seen = result.reshape(count, -1, *result.shape[1:]), set[bytes]()
    first, step = bits(repeats[0]), max(_PIECE // repeats[0].size, 1)
    yield 0, repeats[0]
    for start in range(0, count, step):
        differs = bits(repeats[start : start + step]) != first
        for at in start + np.flatnonzero(differs.reshape(len(differs), -1).any(1)):
            if (key := repeats[at].tobytes()) not in seen:
                seen.add(key)
                yield int(at), repeats[at]
            if len(seen) > _MOST_DISTINCT:
                raise WorkLimitError(f"equal inputs gave over {_MOST_DISTINCT:,} different results")


def _times(shape: Shape, count: int) -> Shape:
    return (shape[0] * count, *shape[1:])
