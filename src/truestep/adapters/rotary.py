"""The ways in which rope's tables are held, and a case with its tables held in another way."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple

from truestep.adapters.inputs.cases import OpCase
from truestep.core.families import rotated_width
from truestep.core.shapes import Shape


class Tables(NamedTuple):
    is_full: bool  # they have a column for each feature, and not one for each pair
    is_partial: bool  # some features are not turned
    is_batched: bool  # their shape is not (positions, columns)


# For each field: its name in a note, and then for False and for True, its form and what
# `--without` calls that.
ASPECTS: dict[str, tuple[str, dict[str, str]]] = {
    "is_full": ("tables", {"of half width": "half-tables", "of full width": "full-tables"}),
    "is_partial": ("a rotation", {"of all features": "", "of some features": "partial-rotation"}),
    "is_batched": ("tables by", {"position alone": "", "batch or head": "batched-tables"}),
}


def tables_of(case: OpCase) -> Tables:
    input, cos = case.shapes[0] or (), case.shapes[1] or ()
    width = _width(case)
    return Tables(cos[-1] == width, width < input[-1], cos[:-1] != input[-2:-1])


def _width(case: OpCase) -> int:
    return rotated_width(case.shapes, {"repeated": case.attributes.get("repeated", False)})


def with_tables(case: OpCase, attributes: Mapping[str, Any], wanted: Tables) -> OpCase:
    """Under other `attributes`. Repeated tables are full, whatever is wanted."""
    input: Shape = case.shapes[0] or ()
    leading, width, features = (case.shapes[1] or ())[:-1], _width(case), input[-1]
    is_repeated = attributes.get("repeated", False)
    if not wanted.is_partial:
        features = width
    elif features == width or (wanted.is_full and not is_repeated and 2 * width <= features):
        width = max(width, 4)  # so that full tables are too wide to be read as halves
        features = width + 2
    if wanted.is_batched != tables_of(case).is_batched:
        shared = (input[0], *[1] * (len(input) - 3)) if len(input) > 2 else ()
        leading = shared * wanted.is_batched + input[-2:-1]
    table = (*leading, width if wanted.is_full or is_repeated else width // 2)
    return replace(case, shapes=((*input[:-1], features), table, table), attributes=attributes)
