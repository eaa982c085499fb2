"""Times each first-order step of truestep beside the fastest correct path of torch or schedulefree.

Run it with `make benchmark`. Names of rules as arguments choose among the cases.
"""

import platform
import statistics
import sys
import tracemalloc
from typing import Any, NamedTuple

import llvmlite
import ml_dtypes
import numpy as np
import schedulefree
import torch
from timing import Step, processor, time_round

from truestep.impl import optim
from truestep.impl.cpu.threads import thread_limit

ROUNDS = 7
UNFUSED = {"loop": {"foreach": False}, "foreach": {"foreach": True}}
PATHS = {**UNFUSED, "fused": {"fused": True}}


class Rivals(NamedTuple):
    ours: type
    theirs: type
    paths: dict[str, dict[str, bool]]
    options: dict[str, Any]


RULES = {
    "sgd": Rivals(optim.SGD, torch.optim.SGD, PATHS, {"momentum": 0.9}),
    "adagrad": Rivals(optim.Adagrad, torch.optim.Adagrad, PATHS, {}),
    "adam": Rivals(optim.Adam, torch.optim.Adam, PATHS, {}),
    "adamw": Rivals(optim.AdamW, torch.optim.AdamW, PATHS, {}),
    "rmsprop": Rivals(optim.RMSprop, torch.optim.RMSprop, UNFUSED, {}),
    "schedule_free_sgd": Rivals(optim.ScheduleFreeSGD, schedulefree.SGDScheduleFree, UNFUSED, {}),
    "schedule_free_adamw": Rivals(
        optim.ScheduleFreeAdamW, schedulefree.AdamWScheduleFree, UNFUSED, {}
    ),
}
# Each format, and how far a result may be from float64's, relative to the largest result.
FORMATS = {"float32": (np.float32, 1e-5), "bfloat16": (ml_dtypes.bfloat16, 2**-5)}


class Case(NamedTuple):
    rule: str
    dtype: str
    tensors: int
    size: int
    repeats: int  # the timed steps in a round


CASES = [
    *(Case(rule, dtype, 1, 10**6, 60) for rule in RULES for dtype in FORMATS),
    Case("adamw", "float32", 1, 10**3, 400),
    Case("adamw", "float32", 1, 16 * 10**6, 5),
    Case("adamw", "float32", 200, 10**3, 30),
]


def draw(case: Case, seed: int) -> list[np.ndarray]:
    """Magnitudes from 1/2 to 3/2. With such gradients held fixed, no moment becomes subnormal."""
    generator = np.random.default_rng(seed)
    signs = np.array([-1, 1], "float32")
    values = (
        (generator.random(case.size, "float32") + 0.5) * generator.choice(signs, case.size)
        for _ in range(case.tensors)
    )
    return [each.astype(FORMATS[case.dtype][0]) for each in values]


def build(kind: type, params: list[Any], **options: Any) -> Any:
    opt = kind(params, **options)
    if hasattr(opt, "train"):
        opt.train()
    return opt


def as_tensors(arrays: list[np.ndarray], dtype: str) -> list[torch.Tensor]:
    return [torch.tensor(x.astype("float32"), dtype=getattr(torch, dtype)) for x in arrays]


class Ours:
    def __init__(self, case: Case, **options: Any) -> None:
        self.params, self.grads, rivals = draw(case, 0), draw(case, 1), RULES[case.rule]
        self.optimizer = build(rivals.ours, self.params, **rivals.options, **options)

    def step(self) -> None:
        self.optimizer.step(self.grads)

    def two_steps(self) -> np.ndarray:
        self.step()
        self.step()
        return np.concatenate(self.params).astype(float)


class Theirs:
    def __init__(self, case: Case, dtype: str, **options: Any) -> None:
        self.params, self.grads = (as_tensors(draw(case, seed), dtype) for seed in range(2))
        rivals = RULES[case.rule]
        self.step = build(rivals.theirs, self.params, **rivals.options, **options).step
        self.renew_gradients()

    def renew_gradients(self) -> None:
        """Some paths overwrite them."""
        for param, grad in zip(self.params, self.grads, strict=True):
            param.grad = grad.clone()

    def two_steps(self) -> np.ndarray:
        for _ in range(2):
            self.renew_gradients()
            self.step()
        return torch.cat(self.params).double().numpy()


def correct_paths(case: Case) -> list[str]:
    """Those that agree with the rival's float64 loop, at a rate at which the steps show."""
    expected = Theirs(case, "float64", lr=0.5, **PATHS["loop"]).two_steps()
    allowed = FORMATS[case.dtype][1] * np.abs(expected).max()

    def agrees(contender: Ours | Theirs) -> bool:
        return bool(np.abs(contender.two_steps() - expected).max() <= allowed)

    if not agrees(Ours(case, lr=0.5)):
        raise SystemExit(f"truestep's result is wrong: {case}")
    paths = RULES[case.rule].paths.items()
    return [name for name, path in paths if agrees(Theirs(case, case.dtype, lr=0.5, **path))]


def allocated_bytes(step: Step) -> int:
    """The most that Python and NumPy hold during a step, beyond what they held before it."""
    tracemalloc.start()
    step()
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    return peak


def measure(case: Case) -> str:
    ours, names = Ours(case), correct_paths(case)
    rivals = {name: Theirs(case, case.dtype, **PATHS[name]) for name in names}
    own, others = [], {name: [] for name in names}
    for _ in range(ROUNDS):
        own.append(time_round(ours.step, case.repeats))
        for name, rival in rivals.items():
            rival.renew_gradients()
            others[name].append(time_round(rival.step, case.repeats))
    best = min(names, key=lambda name: statistics.median(others[name]))
    mine, theirs = statistics.median(own), statistics.median(others[best])
    ratios = [other / each for each, other in zip(own, others[best], strict=True)]
    elements = f"{case.size:,}" if case.tensors == 1 else f"{case.tensors} x {case.size:,}"
    wrong = "".join(f"  ({name} is wrong)" for name in RULES[case.rule].paths if name not in names)
    return (
        f"{case.rule:19} {case.dtype:8} {elements:>11} {mine * 1e6:7.1f} us {theirs * 1e6:7.1f} us "
        f"{best:7} {theirs / mine:5.2f} ({min(ratios):5.2f}-{max(ratios):5.2f}) "
        f"{allocated_bytes(ours.step):7,} B{wrong}"
    )


def main(rules: list[str]) -> None:
    if not set(rules) <= RULES.keys():
        raise SystemExit(f"the rules are {', '.join(RULES)}")
    threads = thread_limit()
    torch.set_num_threads(threads)
    print(f"{processor()}, {torch.backends.cpu.get_cpu_capability()}, {threads} thread(s) each")
    print(f"Python {platform.python_version()}, llvmlite {llvmlite.__version__}, ", end="")
    print(f"NumPy {np.__version__}, torch {torch.__version__}")
    print(f"Medians of {ROUNDS} alternating rounds\n")
    print(f"{'elements':>40}   truestep  fastest rival      ratio (range)       allocates")
    for case in CASES:
        if case.rule in (rules or RULES):
            print(measure(case), flush=True)


if __name__ == "__main__":
    main(sys.argv[1:])
