"""The hazards of one call's long sums."""

from collections.abc import Iterator

import numpy as np

from truestep.core.formats import get_format
from truestep.core.profiles import Assumptions
from truestep.judge.arrays import is_real
from truestep.judge.long_sums.accumulators import describe_accumulator
from truestep.judge.long_sums.inputs import find_narrowing
from truestep.judge.long_sums.model import Model, model_of, narrowest_store, stored_floor
from truestep.judge.long_sums.sampling import draw_sample, find_long_sum
from truestep.judge.ops import OpCall, Results


def long_sum_hazards(call: OpCall, results: Results, assumptions: Assumptions) -> list[str]:
    """Where the sums kept fewer bits than the profile states. A wrong form gets no hazard."""
    hazards = []
    for name, got in zip(call.result_names, results, strict=False):
        if got is None or (output := call.outputs.get(name)) is None:
            continue
        if got.shape != output.shape or not is_real(got) or not (found := find_long_sum(output)):
            continue
        formats = [get_format(got.dtype), *call.formats.values()]
        assumed = assumptions.for_tensors(formats, formats[0])
        # The model has inputs and a result that storage holds, and sums that keep float32's bits.
        if (
            not all(map(assumed.storage.contains, formats))
            or min(x.dtype.itemsize for x in formats) < 2
        ):
            continue
        with np.errstate(all="ignore"):  # sums that are not finite are left out
            sample = draw_sample(found, call.reals, got, stored_floor(assumed))
            if model := model_of(sample, assumed):
                hazards += [f"in {name}, {each}" for each in _losses(model, assumed)]
    return hazards


def _losses(model: Model, assumptions: Assumptions) -> Iterator[str]:
    errors = model.errors
    precision = min(narrowest_store(assumptions).precision, assumptions.accumulator.precision)
    if narrowing := find_narrowing(model, precision):
        yield str(narrowing)
        errors = errors - narrowing.errors
    if model.is_too_large(errors):
        yield describe_accumulator(model, errors, assumptions)
