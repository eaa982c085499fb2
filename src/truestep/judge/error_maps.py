"""Finds where in an output the errors of a failure lie."""

import math
from dataclasses import replace

import numpy as np

from truestep.bounds.noise.runs import BATCH
from truestep.bounds.noise.statistics import ELEMENT_LIMIT, Errors, group_limit
from truestep.bounds.noise.tiles import Box
from truestep.core.shapes import Shape
from truestep.judge.arrays import Array
from truestep.judge.failure import Failure
from truestep.judge.noise import Question, examinations, noise_failure, region_of, running_tiles
from truestep.judge.results import ErrorMap

_MOST_CELLS = 128  # along each side
_MOST_IN_FULL = 2**16  # elements of an output whose map has 8 runs
_FAR = 3  # times its limit: one run is enough to tell that such an element is at fault


class _Survey:
    def __init__(self, name: str, shape: Shape) -> None:
        self._name, self._shape = name, shape
        self._width = shape[-1] if shape else 1
        sides = math.prod(shape) // self._width, self._width
        # Powers of two, so that cells end where a kernel's tiles do.
        down, across = (1 << (-(-each // _MOST_CELLS) - 1).bit_length() for each in sides)
        self._cell, self._cells = (down, across), (-(-sides[0] // down), -(-sides[1] // across))
        self._counts, self._squares, self._greatest = np.zeros((3, math.prod(self._cells)))
        self._ends: list[Array] = []
        self.far = 0  # how many elements are far past their limit

    def add(self, errors: Errors) -> None:
        size = errors.piece.true.size
        is_decided = (errors.is_decided & np.isfinite(errors.true + errors.spread)).ravel()[:size]
        flat = np.add.outer(errors.row_starts(), np.arange(errors.width)).ravel()[:size][is_decided]
        excess = errors.excess.ravel()[:size][is_decided].astype(float)
        rows, columns = np.divmod(flat, self._width)
        cells = rows // self._cell[0] * self._cells[1] + columns // self._cell[1]
        self._counts += np.bincount(cells, None, len(self._counts))
        self._squares += np.bincount(cells, excess**2, len(self._counts))
        np.maximum.at(self._greatest, cells, excess)
        if (
            self._shape
            and (far := flat[excess > ELEMENT_LIMIT * (_FAR if errors.is_glance else 1)]).size
        ):
            indices = np.array(np.unravel_index(far, self._shape))
            self.far += far.size
            self._ends += [indices.min(1), indices.max(1)]

    def map(self) -> ErrorMap:
        size = math.prod(self._shape)
        usual = np.sqrt(self._squares / self._counts) / group_limit(self._counts, size)
        ratios = np.maximum(self._greatest / group_limit(1, size), usual).reshape(self._cells)
        return ErrorMap(self._name, self._shape, self._cell, ratios)

    def box(self) -> Box | None:
        """Around all the elements that are far past their limit."""
        sides = zip(*self._ends, strict=True)
        return tuple(slice(int(min(each)), int(max(each)) + 1) for each in sides) or None


def located(failure: Failure, question: Question) -> tuple[Failure, str | None, list[ErrorMap]]:
    """The failure in words that cover all that is at fault, that region, and the maps."""
    assert failure.violation
    surveys = {name: _Survey(name, each.shape) for name, each in question.outputs.items()}
    is_small = all(each.size <= _MOST_IN_FULL for each in question.inputs.values())
    with running_tiles():
        for each, _ in examinations(question):
            for unit, errors in each.each(each.units, BATCH if is_small else 1, lambda x: x):
                surveys[unit.name].add(errors)
        maps = {name: each.map() for name, each in surveys.items()}
    name, found = failure.violation.output, failure.finding
    shape, box = question.outputs[name].shape, surveys[name].box()
    is_dense = box is not None and 8 * surveys[name].far > math.prod(x.stop - x.start for x in box)
    if found and (box is None or (found.test == "lean" and not is_dense)):
        box = found.box
    if found and not failure.is_proved:
        failure = replace(failure, problem=noise_failure(found, shape, box).problem)
    shown = [x for other, x in maps.items() if other == name or (x.ratios > _FAR).any()]
    return failure, None if box is None else region_of(name, box, shape), shown
