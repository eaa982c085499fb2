import gc
from collections import Counter

import pytest


@pytest.fixture(scope="module", autouse=True)
def collect_less():
    """torch and jax leave millions of objects, which each full collection would walk again."""
    gc.freeze()
    gc.set_threshold(50_000)


@pytest.hookimpl(tryfirst=True)  # before `-m` chooses
def pytest_collection_modifyitems(items):
    """Of a test that is `sampled(n)`, one set of parameters in n is quick. The rest are full."""
    seen = Counter()
    for item in items:
        if mark := item.get_closest_marker("sampled"):
            if seen[item.function] % mark.args[0]:
                item.add_marker("full")
            seen[item.function] += 1
