from collections.abc import Iterator

import numpy as np
import pytest
from forms import Machine

from truestep.bounds.interval import upward
from truestep.core.formats import get_format

MACHINES = [
    Machine(get_format(name), flushes)
    for name, flushes in (
        ("float8_e4m3", False),
        ("float8_e5m2", False),
        ("float16", False),
        ("float16", True),
        ("bfloat16", True),
        ("float32", True),
    )
]


@pytest.fixture(params=MACHINES, ids=lambda each: each.format.name + "-ftz" * each.flushes)
def fl(request: pytest.FixtureRequest) -> Machine:
    return request.param


@pytest.fixture
def rng() -> np.random.Generator:
    return np.random.default_rng(0)


@pytest.fixture
def upward_rounding() -> Iterator[None]:
    with upward():
        yield
