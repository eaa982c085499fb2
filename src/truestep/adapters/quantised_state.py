"""State in 8 bits or fewer is no rounding of the rule's, so no bound applies to it."""

import numpy as np

from truestep.adapters.inputs.actions import Group, Start
from truestep.adapters.inputs.layouts import place
from truestep.adapters.inputs.space import Space
from truestep.adapters.probed import ProbedTarget
from truestep.core.formats import Format
from truestep.judge.failure import Failure, Refusal

# Optimizers quantise only tensors of some thousands of elements, and in whole blocks.
_SHAPE = (256, 256)


def refuse_quantised(target: ProbedTarget, space: Space, format: Format) -> None:
    """Raises Refusal, since a pass on the small tensors would say nothing of the large ones."""
    ones = np.ones(_SHAPE, format.dtype)
    try:
        run = target.start(Start([place(ones)], [Group(space.base, [0])]))
        run.step([place(ones)])
    except (Failure, Refusal):
        return  # the row's own cases will show it
    held = run.held(0)
    mapped = list(target.state_map.buffers.values()) if target.state_map else []
    if mapped and all(key in held for key in mapped):
        held = {key: held[key] for key in mapped}
    for key, each in held.items():
        # A byte may pack several codes. A mask, a seed or a flag is no moment.
        if each.itemsize == 1 < ones.itemsize and each.dtype != bool and each.size >= ones.size / 8:
            raise Refusal(
                f"its state is quantised: {key!r} is {each.dtype} for a tensor of {ones.size:,} "
                "elements, and no bound covers that"
            )
