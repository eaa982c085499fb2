"""The schedules: values worked out from their equations."""

import dataclasses
import math
import pickle

import pytest

from truestep.core.errors import UsageError
from truestep.impl.optim import schedules as s

# With a base rate of 2: {(step, epoch): rate}.
VALUES = {
    s.Constant(): {(0, 0): 2, (9, 9): 2},
    s.LinearWarmup(4): {(0, 9): 0, (1, 9): 0.5, (4, 0): 2, (5, 0): 2},
    s.StepDecay(2, 0.5): {(9, 0): 2, (9, 1): 2, (0, 2): 1, (0, 5): 0.5, (0, 10**9): 0},
    s.ExponentialDecay("3/2"): {(9, 0): 2, (0, 2): 4.5},
    s.CosineAnnealing(1, 6): {(9, 0): 2, (0, 2): 1.75, (0, 3): 1.5, (0, 6): 2, (0, 10): 1.25},
    s.CosineAnnealing(0, 10**9): {(0, 10**9 - 1): math.pi**2 / 2e18},
    s.CosineAnnealingWarmup(4, 0, 2): {(0, 1): 0, (3, 1): 1.5, (4, 1): 1, (9, 2): 2},
    s.OneCycle(4, 0.25, 8): {
        (0, 9): 2,
        (1, 0): 3,
        (2, 0): 4,
        (5, 0): 2.01,
        (8, 0): 0.02,
        (99, 0): 0.02,
    },
}


@pytest.mark.parametrize("schedule", VALUES, ids=repr)
def test_known_rates_in_any_order_and_after_a_resume(schedule):
    resumed = pickle.loads(pickle.dumps(schedule))
    for (step, epoch), expected in reversed(VALUES[schedule].items()):
        rate = schedule.rate(2, step, epoch)
        assert type(rate) is float
        assert rate == resumed.rate(2, step, epoch) == pytest.approx(expected, rel=1e-15, abs=0)


@pytest.mark.parametrize("schedule", VALUES, ids=repr)
@pytest.mark.parametrize("lr", [0, 1e-300, 0.1, 1e3])
def test_no_rate_is_negative(schedule, lr):
    assert min(schedule.rate(lr, at, at) for at in range(40)) >= 0


BAD = {
    "warmup_steps must be an integer from 0": lambda: s.LinearWarmup(-1),
    "t_max must be an integer from 1": lambda: s.CosineAnnealing(0, 0),
    "step_size must be an integer": lambda: s.StepDecay(1.5, 1),
    "gamma must be above 0": lambda: s.StepDecay(1, 0),
    "gamma must be a finite number": lambda: s.ExponentialDecay(math.nan),
    "min_lr must be at least 0": lambda: s.CosineAnnealing(-1, 1),
    "t_max must be an integer": lambda: s.CosineAnnealingWarmup(1, 0, True),
    "pct_start must be at most 1": lambda: s.OneCycle(1, 1.5, 1),
    "pct_start must be at least 0": lambda: s.OneCycle(1, -1, 1),
    "lr must be at least 0": lambda: s.Constant().rate(-1, 0, 0),
    "step must be an integer": lambda: s.Constant().rate(1, -1, 0),
    "overflows": lambda: s.ExponentialDecay(2).rate(1, 0, 2000),
}


@pytest.mark.parametrize("message", BAD)
def test_bad_input(message):
    with pytest.raises(UsageError, match=message):
        BAD[message]()


def test_a_schedule_is_frozen():
    with pytest.raises(dataclasses.FrozenInstanceError):
        s.LinearWarmup(1).warmup_steps = 2
