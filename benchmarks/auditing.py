"""Times an audited AdamW step beside a plain one, and follows the audit's memory over a long run.

`--cpu` counts CPU time on one thread, for a machine that is busy.
"""

import gc
import resource
import statistics
import sys
import time
from collections.abc import Callable

import torch
from timing import processor

import truestep

# The audit measures hazards more often in its first steps, and then once in a round of so many.
FIRST, STEPS = 84, 127
LONG_RUN = 10_000
LARGE, SMALL = [(1000, 1000)] * 10, [(32, 32), (32,)] * 50
CLOCK = time.process_time if "--cpu" in sys.argv else time.perf_counter

Shapes = list[tuple[int, ...]]


def run(
    shapes: Shapes, is_audited: bool, dtype: torch.dtype = torch.float32, **options: object
) -> tuple[Callable[[], float], truestep.Audit | None]:
    """What takes one more step, with a new gradient and learning rate, and gives its seconds."""
    torch.manual_seed(0)
    model = torch.nn.ParameterList(torch.randn(each).to(dtype) for each in shapes)
    noise = torch.randn(2 * max(each.numel() for each in model)).to(dtype)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01, **options)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 2 * LONG_RUN)
    audit = truestep.audit(optimizer, cases=None) if is_audited else None

    def step() -> float:
        starts = torch.randint(len(noise) // 2, [len(shapes)]).tolist()
        for each, start in zip(model, starts, strict=True):
            each.grad = noise[start : start + each.numel()].view_as(each)
        start = CLOCK()
        optimizer.step()
        seconds = CLOCK() - start
        schedule.step()
        return seconds

    return step, audit


def time_steps(title: str, shapes: Shapes, **options: object) -> float:
    """Prints a row, and gives the mean seconds of an audited step."""
    (plain, _), (audited, audit) = (run(shapes, each, **options) for each in (False, True))
    # They take turns in short rounds, so that a change in the machine's load hits both.
    seconds: list[list[float]] = [[], []]
    while len(seconds[1]) < FIRST + STEPS:
        for each, step in zip(seconds, (plain, audited), strict=True):
            each += [step() for _ in range(9)]
    audit.report.assert_passed()
    theirs, first, ours = (
        statistics.median(seconds[0]),
        seconds[1][:FIRST],
        seconds[1][FIRST:][:STEPS],
    )
    median, mean = statistics.median(ours), statistics.mean(ours)
    print(
        f"{title:28}{theirs * 1e3:7.1f}{median * 1e3:8.1f}{mean * 1e3:7.1f}"
        f"{median / theirs:8.1f}{mean / theirs:6.1f}{statistics.mean(first) / theirs:10.1f}",
        flush=True,
    )
    return mean


def follow_memory() -> None:
    step, audit = run(SMALL[:10], True)
    print("steps  peak MB  objects")
    for count in range(1, LONG_RUN + 1):
        step()
        if count in (100, 1000) or count % 2500 == 0:
            gc.collect()
            peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
            megabytes = peak / 2 ** (20 if sys.platform == "darwin" else 10)
            print(f"{count:6,}{megabytes:8.1f}{len(gc.get_objects()):9,}", flush=True)
    audit.report.assert_passed()


def main() -> None:
    if "--cpu" in sys.argv:
        torch.set_num_threads(1)
    print(f"{processor()}, {torch.get_num_threads()} threads, torch {torch.__version__}")
    follow_memory()  # first, since large tensors would set the peak
    print(f"{'':28}  ms a step, audited:    times the plain step:")
    print(f"{'AdamW':28}  plain  median   mean  median  mean  first {FIRST}")
    time_steps("100 small tensors, default", SMALL)
    single = time_steps("10⁷ parameters, fused", LARGE, fused=True)
    half = time_steps("the same in float16", LARGE, dtype=torch.float16, fused=True, eps=1e-4)
    print(f"float16 is audited {single / half:.2f} times as fast as float32")


if __name__ == "__main__":
    main()
