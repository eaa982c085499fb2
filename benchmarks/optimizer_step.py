"""Times each first-order step of truestep beside torch's fastest eager path and its compiled one.

Run it with `make benchmark`. Names of rules as arguments choose among the cases.
"""

import platform
import statistics
import sys
import tracemalloc
from typing import Any, NamedTuple

import lion_pytorch
import llvmlite
import ml_dtypes
import numpy as np
import pytorch_optimizer
import schedulefree
import torch
from timing import Step, processor, time_round

from truestep import torch_optim
from truestep.impl import optim
from truestep.impl.cpu.threads import thread_limit

ROUNDS = 5
REST = 0.05  # seconds, for the last contender's threads to stop spinning
WARM_STEPS = 12  # past RAdam's first steps, and past each time that torch compiles again
UNFUSED = {"loop": {"foreach": False}, "foreach": {"foreach": True}}
PATHS = {**UNFUSED, "fused": {"fused": True}}
ONLY: dict[str, dict[str, bool]] = {"loop": {}}
COMPILED, OURS = "compiled", "ours"
ROUGH = ("lamb", "muon")  # torch has a float32 norm in the first, and bfloat16 in the second


class Lamb(torch.optim.Optimizer):
    """No library has optax's LAMB as a torch class. This is it in torch's in-place calls."""

    def __init__(self, params: list[Any], lr: float = 1e-3) -> None:
        super().__init__(params, {"lr": lr})

    @torch.no_grad()
    def step(self) -> None:
        for p in self.param_groups[0]["params"]:
            if not (state := self.state[p]):
                state |= {"t": torch.zeros(()), "m": torch.zeros_like(p), "v": torch.zeros_like(p)}
            t, m = state["t"].add_(1), state["m"].lerp_(p.grad, 0.1)
            v = state["v"].mul_(0.999).addcmul_(p.grad, p.grad, value=0.001)
            u = m / v.div(1 - 0.999**t).sqrt_().add_(1e-6)  # the ratio of norms cancels 1 − β₁ᵗ
            p.addcmul_(u, p.norm() / u.norm(), value=-self.param_groups[0]["lr"])


class Rivals(NamedTuple):
    ours: type
    theirs: Any
    paths: dict[str, dict[str, bool]]
    options: dict[str, Any]


RULES = {
    "sgd": Rivals(optim.SGD, torch.optim.SGD, PATHS, {"momentum": 0.9}),
    "adagrad": Rivals(optim.Adagrad, torch.optim.Adagrad, PATHS, {}),
    "adam": Rivals(optim.Adam, torch.optim.Adam, PATHS, {}),
    "adamw": Rivals(optim.AdamW, torch.optim.AdamW, PATHS, {}),
    "rmsprop": Rivals(optim.RMSprop, torch.optim.RMSprop, UNFUSED, {}),
    **{
        name.lower(): Rivals(getattr(optim, name), getattr(torch.optim, name), UNFUSED, {})
        for name in ("NAdam", "Adadelta", "Adamax", "RAdam", "ASGD", "Rprop", "Adafactor")
    },
    "lion": Rivals(optim.Lion, lion_pytorch.Lion, ONLY, {}),
    "lamb": Rivals(optim.LAMB, Lamb, ONLY, {}),
    "ademamix": Rivals(optim.AdEMAMix, pytorch_optimizer.AdEMAMix, ONLY, {}),
    "muon": Rivals(optim.Muon, torch.optim.Muon, ONLY, {}),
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
    is_torchs: bool = False  # ours runs through `truestep.torch_optim`


CASES = [
    *(Case(x, dtype, 1, 10**6, 3 if x == "muon" else 40) for x in RULES for dtype in FORMATS),
    Case("adamw", "float32", 1, 10**3, 400),
    Case("adamw", "float32", 1, 16 * 10**6, 5),
    Case("adamw", "float32", 200, 10**3, 30),
    *(Case("adamw", dtype, 1, 10**6, 40, True) for dtype in FORMATS),
    Case("adamw", "float32", 1, 10**3, 400, True),
    Case("adamw", "float32", 200, 10**3, 30, True),
]


def draw(case: Case, seed: int) -> list[np.ndarray]:
    """Magnitudes from 1/2 to 3/2. With such gradients held fixed, no moment becomes subnormal."""
    generator = np.random.default_rng(seed)
    signs = np.array([-1, 1], "float32")
    values = (
        (generator.random(case.size, "float32") + 0.5) * generator.choice(signs, case.size)
        for _ in range(case.tensors)
    )
    shape = (-1, 1000) if case.rule in ("adafactor", "muon") else (-1,)
    return [each.astype(FORMATS[case.dtype][0]).reshape(shape) for each in values]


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
    def __init__(self, case: Case, dtype: str, path: str, **options: Any) -> None:
        self.params, self.grads = (as_tensors(draw(case, seed), dtype) for seed in range(2))
        rivals = RULES[case.rule]
        kind = getattr(torch_optim, rivals.ours.__name__) if path == OURS else rivals.theirs
        options |= {} if path == OURS else rivals.paths.get(path, rivals.paths["loop"])
        self.step = build(kind, self.params, **rivals.options, **options).step
        if path == COMPILED:
            torch.compiler.reset()
            self.step = torch.compile(self.step)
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


def ours_for(case: Case, **options: Any) -> Ours | Theirs:
    return Theirs(case, case.dtype, OURS, **options) if case.is_torchs else Ours(case, **options)


def correct_paths(case: Case) -> list[str]:
    """Those that agree with the rival's float64 loop, at a rate at which the steps show."""
    expected = Theirs(case, "float64", "loop", lr=0.5).two_steps()
    allowed = FORMATS["bfloat16" if case.rule in ROUGH else case.dtype][1] * np.abs(expected).max()

    def agrees(contender: Ours | Theirs) -> bool:
        return bool(np.abs(contender.two_steps() - expected).max() <= allowed)

    if not agrees(ours_for(case, lr=0.5)):
        raise SystemExit(f"truestep's result is wrong: {case}")
    return [x for x in RULES[case.rule].paths if agrees(Theirs(case, case.dtype, x, lr=0.5))]


def allocated_bytes(step: Step) -> int:
    """The most that Python and NumPy hold during a step, beyond what they held before it."""
    tracemalloc.start()
    step()
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    return peak


def measure(case: Case) -> str:
    ours, names = ours_for(case), correct_paths(case)
    rivals = {name: Theirs(case, case.dtype, name) for name in (*names, COMPILED)}
    own, others = [], {name: [] for name in rivals}
    for _ in range(WARM_STEPS):
        for each in (ours, *rivals.values()):
            each.step()
    for _ in range(ROUNDS):
        own.append(time_round(ours.step, case.repeats, REST))
        for name, rival in rivals.items():
            rival.renew_gradients()
            others[name].append(time_round(rival.step, case.repeats, REST))
    best = min(names, key=lambda name: statistics.median(others[name]))
    mine, theirs = statistics.median(own), statistics.median(others[best])
    ratios = [other / each for each, other in zip(own, others[best], strict=True)]
    elements = f"{case.size:,}" if case.tensors == 1 else f"{case.tensors} x {case.size:,}"
    wrong = "".join(f"  ({name} is wrong)" for name in RULES[case.rule].paths if name not in names)
    title = "torch_optim " * case.is_torchs + case.rule
    return (
        f"{title:19} {case.dtype:8} {elements:>11} {mine * 1e6:7.1f} us {theirs * 1e6:7.1f} us "
        f"{best:7} {theirs / mine:5.2f} ({min(ratios):5.2f}-{max(ratios):5.2f}) "
        f"{statistics.median(others[COMPILED]) / mine:8.2f} "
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
    print(f"{'elements':>40}   truestep  fastest rival      ratio (range)     compiled allocates")
    for case in CASES:
        if case.rule in (rules or RULES):
            print(measure(case), flush=True)


if __name__ == "__main__":
    main(sys.argv[1:])
