"""The trials of the update rules. They share nothing with the suite's inputs."""

from typing import Any

import numpy as np

from power.trials import Trial, combinations
from truestep.core.options import RuleOptions, with_epsilon

_STEPS = 6
# Beside each option's default.
_SECOND: dict[str, Any] = {
    "lr": 0.1,
    "betas": (0.8, 0.95),
    "eps": 1e-3,
    "weight_decay": 0.1,
    "momentum": 0.8,
    "dampening": 0.1,
    "lr_decay": 0.01,
    "initial_accumulator_value": 0.1,
    "alpha": 0.9,
    "warmup_steps": 3,
    "r": 1.0,
    "weight_lr_power": 1.0,
    "momentum_decay": 0.1,
    "rho": 0.8,
    "lambd": 0.1,
    "t0": 1.0,
    "etas": (0.7, 1.4),
    "step_sizes": (0.008, 0.12),
    "beta2_decay": -0.6,
    "d": 1.3,
    "ns_coefficients": (1.875, -1.25, 0.375),
    "ns_steps": 2,
    "adjust_lr_fn": "match_rms_adamw",
}
_OF_ONE_RULE = {("ademamix", "betas"): (0.8, 0.95, 0.99), ("adafactor", "eps"): (1e-3, 0.1)}
# For the probes of a rule that is not elementwise.
_SHAPES = {"muon": [(6, 8), (8, 6)], "lamb": [(48,)], "adafactor": [(6, 8), (48,), (2, 8, 3)]}


def _option_grid(rule: RuleOptions) -> list[dict[str, Any]]:
    """Every valid combination of two values of each option."""
    both = {
        name: (x, _OF_ONE_RULE.get((rule.rule, name), _SECOND.get(name, not x)))
        for name, x in rule.defaults.items()
    }
    return [each for each in combinations(**both) if not rule.conflict(each)]


def grid(rule: RuleOptions) -> list[Trial]:
    """What a careful engineer would test: each combination, for some steps, on normal data."""
    rng = np.random.default_rng(0)
    return [Trial(list(rng.standard_normal((1 + _STEPS, 5, 13))), x) for x in _option_grid(rule)]


def probes(rule: RuleOptions) -> list[Trial]:
    """Each element has its own scale, a third of the parameters are 0, and some runs start late."""
    rng, found = np.random.default_rng(1), []
    for options in _option_grid(rule):
        param, *grads = rng.standard_normal((5, 48)) * np.exp2(rng.uniform(-30, 10, 48))
        param[::3] = 0
        grads[1] *= np.exp2(rng.uniform(-8, 0, 48))
        start = int(rng.choice((0, 0, 0, 7, 5000)))
        if rule.rule not in _SHAPES:
            found.append(Trial([param, *grads], options, start))
            continue
        # One scale for all too, since a sum shows only its largest terms.
        alike = rng.standard_normal((5, 48)) * np.exp2(rng.uniform(-30, 10))
        alike[rng.integers(5)] *= rng.integers(2)  # the parameter or a gradient may be all zeros
        alike[1:, 0] *= rng.integers(2)
        single = with_epsilon(options, 2.0**-23)  # so that float64 follows the same rule
        for arrays in ([param, *grads], alike):
            shape = _SHAPES[rule.rule][rng.integers(len(_SHAPES[rule.rule]))]
            found.append(Trial([each.reshape(shape) for each in arrays], single, start))
    return found
