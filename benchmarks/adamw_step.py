"""Times a float32 AdamW step of truestep beside torch's fused one. Run it with `make benchmark`."""

import platform
import statistics
import tracemalloc

import numba
import numpy as np
import torch
from timing import Step, processor, time_round

from truestep.impl import optim

# Tensors, elements in each, and the timed steps in a round.
CASES = [(1, 10**3, 400), (1, 10**6, 150), (1, 16 * 10**6, 8), (200, 10**3, 50)]
ROUNDS = 11


def draw(tensors: int, size: int, seed: int) -> list[np.ndarray]:
    """Magnitudes from 1/2 to 3/2. With such gradients held fixed, no moment becomes subnormal."""
    generator = np.random.default_rng(seed)
    signs = np.array([-1, 1], "float32")
    return [
        (generator.random(size, "float32") + 0.5) * generator.choice(signs, size)
        for _ in range(tensors)
    ]


def our_step(params: list[np.ndarray], grads: list[np.ndarray]) -> Step:
    opt = optim.AdamW(params)
    return lambda: opt.step(grads)


def torch_step(params: list[torch.Tensor], grads: list[np.ndarray]) -> Step:
    for param, grad in zip(params, grads, strict=True):
        param.grad = torch.tensor(grad)
    return torch.optim.AdamW(params, fused=True).step


def checked_steps(tensors: int, size: int) -> tuple[Step, Step]:
    """Our step and torch's, on equal data of their own, once both are seen to do the same work."""
    params, grads = draw(tensors, size, seed=0), draw(tensors, size, seed=1)
    twins = [torch.tensor(each) for each in params]
    steps = our_step(params, grads), torch_step(twins, grads)
    for step in steps * 2:
        step()
    for param, twin in zip(params, twins, strict=True):
        np.testing.assert_allclose(param, twin.numpy(), rtol=1e-6)
    return steps


def allocated_bytes(step: Step) -> int:
    """The most that Python and NumPy hold during a step, beyond what they held before it."""
    tracemalloc.start()
    step()
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    return peak


def main() -> None:
    threads = numba.config.NUMBA_NUM_THREADS
    torch.set_num_threads(threads)
    print(f"{processor()}, {torch.backends.cpu.get_cpu_capability()}, {threads} thread(s) each")
    print(f"Python {platform.python_version()}, numba {numba.__version__}, ", end="")
    print(f"NumPy {np.__version__}, torch {torch.__version__}")
    print(f"AdamW, float32: medians of {ROUNDS} alternating rounds\n")
    print("      elements    truestep  torch fused  speed ratio (range)  truestep allocates")
    for tensors, size, repeats in CASES:
        steps = checked_steps(tensors, size)
        rounds = [[time_round(step, repeats) for step in steps] for _ in range(ROUNDS)]
        ours, theirs = (statistics.median(column) for column in zip(*rounds, strict=True))
        ratios = [other / own for own, other in rounds]
        label = f"{size:,}" if tensors == 1 else f"{tensors} x {size:,}"
        print(
            f"{label:>14} {ours * 1e6:8.1f} us {theirs * 1e6:9.1f} us "
            f"{theirs / ours:6.2f} ({min(ratios):5.2f}-{max(ratios):5.2f}) "
            f"{allocated_bytes(steps[0]):13,} bytes"
        )


if __name__ == "__main__":
    main()
