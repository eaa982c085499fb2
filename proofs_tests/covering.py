"""Holds floating-point evaluations against a bound."""

from collections.abc import Iterable

import numpy as np
import pytest
from forms import Floats, Machine

from truestep.bounds.interval import Interval, points
from truestep.bounds.rounding import Rounding, rounding_to

SIZE = 600


def model(fl: Machine) -> Rounding:
    return rounding_to(fl.format, fl.flushes)


def operand(values: Floats, fl: Machine) -> Interval:
    return model(fl).read(points(values))


def assert_covers(allowed: Interval, forms: Iterable[Floats], decided: float = 0.5) -> None:
    """Every form is inside wherever a bound is claimed, and that is a share above `decided`."""
    allowed = allowed.rearranged()
    assert allowed.is_bounded.mean() > decided
    results = np.stack(list(forms))
    for got in (results.min(axis=0), results.max(axis=0)):  # a NaN in any form reaches both
        inside = np.isfinite(got) & (allowed.low <= got) & (got <= allowed.high)
        for at in np.flatnonzero(allowed.is_bounded & ~inside):
            pytest.fail(f"element {at}: {got[at]} is outside {allowed.low[at]}, {allowed.high[at]}")
