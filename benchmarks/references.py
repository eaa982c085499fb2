"""Times a repeated `check_call`, beside its reference's forward and backward in float64."""

import statistics
import time
from collections.abc import Callable
from typing import Any

import torch
from timing import processor
from torch.nn import functional

import truestep

ROUNDS = 15


def swiglu(gate: Any, up: Any) -> Any:
    return functional.silu(gate) * up


def seconds(call: Callable[[], object]) -> float:
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


def measure(shape: tuple[int, ...], dtype: torch.dtype) -> None:
    inputs = [torch.randn(shape).to(dtype).requires_grad_() for _ in range(2)]
    doubles = [each.detach().double().requires_grad_() for each in inputs]
    cotangent = torch.randn(shape, dtype=torch.float64)
    rivals = [
        lambda: truestep.check_call(swiglu, swiglu, inputs).assert_passed(),
        lambda: torch.autograd.grad(swiglu(*doubles), doubles, cotangent),
    ]
    first = seconds(rivals[0])
    rounds = [[seconds(each) for each in rivals] for _ in range(ROUNDS)]
    ours, theirs = (1000 * statistics.median(each) for each in zip(*rounds, strict=True))
    name = f"{'x'.join(map(str, shape))} {str(dtype).removeprefix('torch.')}"
    print(f"{name:20}{1000 * first:8.0f}{ours:8.1f}{theirs:8.2f}{ours / theirs:7.1f}x", flush=True)


if __name__ == "__main__":
    torch.manual_seed(0)
    print(f"{processor()}, {torch.get_num_threads()} threads, torch {torch.__version__}")
    print("SwiGLU with its VJP: ms for the first verdict, for later ones, and for float64 torch")
    for shape in ((64, 4096), (7, 333), (2048, 4096)):
        for dtype in (torch.bfloat16, torch.float32):
            measure(shape, dtype)
