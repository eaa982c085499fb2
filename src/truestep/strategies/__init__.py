"""Hypothesis strategies that draw what the conformance suite tries, for tests of your own.

An argument that sets what is drawn takes one value, or a strategy of such values. None, the
default, leaves the choice to the suite. Arrays are NumPy's, and new in each example.
"""

from typing import Any

import hypothesis
from hypothesis import HealthCheck, Phase

from truestep.strategies.of_ops import Call, calls
from truestep.strategies.of_rules import Step, options, states, steps
from truestep.strategies.of_tensors import tensors

__all__ = ["Call", "Step", "calls", "options", "settings", "states", "steps", "tensors"]


def settings(**changes: Any) -> hypothesis.settings:
    """Your Hypothesis profile, less what would make such a test flaky or slow, and with `changes`.

    There is no deadline, since the first verdict on a large tensor compiles. Any share of the
    examples may be discarded as undecided; Hypothesis still fails a test that discards them all.
    The explain phase is off: it would trace truestep's own lines, which takes most of a minute.
    """
    profile = hypothesis.settings()
    ours: dict[str, Any] = {
        "deadline": None,
        "suppress_health_check": [*{*profile.suppress_health_check, HealthCheck.filter_too_much}],
        "phases": [each for each in profile.phases if each is not Phase.explain],
    }
    return hypothesis.settings(**ours | changes)
