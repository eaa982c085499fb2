"""What a target may leave out of attention."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from truestep.adapters.base import Attributes
from truestep.adapters.inputs.cases import OpCase
from truestep.core.op_table import ATTENTION
from truestep.judge.arrays import Array
from truestep.spec.ops.attention import visible_keys

MASK, KEPT = 3, 4  # the places of attn_mask and dropout_mask among the inputs
BOOLEAN, ADDITIVE, EMPTY_ROWS = OMISSIONS = ("boolean-masks", "additive-masks", "empty-rows")


def leaving_out(case: OpCase, without: frozenset[str]) -> OpCase | None:
    """A mask of a kind that is left out becomes one of the other kind."""
    if case.shapes[MASK] is not None and (BOOLEAN if case.booleans else ADDITIVE) in without:
        if {BOOLEAN, ADDITIVE} <= without:
            return None
        case = replace(case, booleans=() if case.booleans else (MASK,))
    if EMPTY_ROWS in without:
        visible = band_of(case.shapes, case.attributes)
        return replace(case, has_empty_row=False) if visible.any(-1).all() else None
    return case


def band_of(shapes: Sequence[Any], attributes: Attributes) -> Array:
    """Which keys each query sees, if no mask hides any."""
    lengths = shapes[0][-2], shapes[1][-2]
    visible = visible_keys(lengths, None, **ATTENTION.resolve(attributes))
    return np.broadcast_to(True, lengths) if visible is None else visible
