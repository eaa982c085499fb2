"""What the tests of truestep.impl share."""

import ml_dtypes
import numpy as np

from truestep.impl import optim

BFLOAT16 = np.dtype(ml_dtypes.bfloat16)
# Put before a script, it has the kernels compiled for a CPU with no extensions.
GENERIC_CPU = """
from truestep.impl.cpu import compiler
triple = compiler.target()[0]
compiler.target = lambda: (triple, "generic", "")
"""
DTYPES = [np.dtype("float64"), np.dtype("float32"), np.dtype("float16"), BFLOAT16]

# Each elementwise rule with all of its terms and buffers in use.
FULL_RULES = {
    "sgd": (optim.SGD, {"momentum": 0.5, "nesterov": True, "weight_decay": 0.25}),
    "adagrad": (
        optim.Adagrad,
        {"lr_decay": 0.5, "weight_decay": 0.25, "initial_accumulator_value": 0.5},
    ),
    "adam": (optim.Adam, {"amsgrad": True, "weight_decay": 0.25, "betas": (0.5, 0.75)}),
    "adamw": (optim.AdamW, {"weight_decay": 0.25, "betas": (0.5, 0.75)}),
    "nadam": (optim.NAdam, {"weight_decay": 0.25, "betas": (0.5, 0.75), "momentum_decay": 1.0}),
    "rmsprop": (
        optim.RMSprop,
        {"centered": True, "momentum": 0.5, "weight_decay": 0.25, "alpha": 0.75},
    ),
    "adadelta": (optim.Adadelta, {"rho": 0.75, "eps": 0.125, "weight_decay": 0.25}),
    "adamax": (optim.Adamax, {"betas": (0.5, 0.75), "eps": 0.125, "weight_decay": 0.25}),
    "radam": (
        optim.RAdam,
        {"betas": (0.5, 0.875), "weight_decay": 0.25, "decoupled_weight_decay": True},
    ),
    "asgd": (optim.ASGD, {"lambd": 0.25, "alpha": 0.5, "t0": 0, "weight_decay": 0.25}),
    "rprop": (optim.Rprop, {"etas": (0.25, 1.5), "step_sizes": (0.005, 0.25)}),
    "lion": (optim.Lion, {"betas": (0.5, 0.75), "weight_decay": 0.25}),
    "ademamix": (optim.AdEMAMix, {"betas": (0.5, 0.75, 0.875), "alpha": 2, "weight_decay": 0.25}),
}
# And each that takes sums over a tensor.
STAGED_RULES = {
    "lamb": (optim.LAMB, {"betas": (0.5, 0.75), "weight_decay": 0.25}),
    "adafactor": (optim.Adafactor, {"beta2_decay": -0.5, "d": 1.25, "weight_decay": 0.25}),
    "muon": (optim.Muon, {"momentum": 0.75, "ns_steps": 2, "adjust_lr_fn": "match_rms_adamw"}),
}
PLAIN_RULES = FULL_RULES | STAGED_RULES


def build(rule, params, **options):
    kind, full = FIRST_ORDER[rule]
    return kind(params, **{"lr": 0.125, **full, **options})


def normal(seed, shape, dtype="float32"):
    return np.asarray(np.random.default_rng(seed).standard_normal(shape)).astype(dtype)


def frozen(value):
    """`value` with every array replaced by its dtype, shape and bytes, so that == is exact."""
    if isinstance(value, np.ndarray):
        return value.dtype, value.shape, value.tobytes()
    if isinstance(value, dict):
        return {key: frozen(each) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return [frozen(each) for each in value]
    return value


def snapshot(opt):
    """All that an optimizer can change."""
    return frozen([[group["params"] for group in opt.param_groups], opt.state_dict()])


FIRST_ORDER = PLAIN_RULES | {
    kind.rule: (kind, {"weight_decay": 0.25, "warmup_steps": 2})
    for kind in (optim.ScheduleFreeSGD, optim.ScheduleFreeAdamW, optim.CortexScheduleFreeSGD)
}


def step(opt, *arguments):
    """A step of any first-order optimizer, in the mode that it needs."""
    if hasattr(opt, "train"):
        opt.train()
    return opt.step(*arguments)
