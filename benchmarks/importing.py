"""Times imports in fresh processes, as multiples of NumPy's: python benchmarks/importing.py."""

import statistics
import subprocess
import sys

from timing import processor

ROUNDS = 7
STATEMENTS = (
    "import numpy",
    "import truestep",
    "from truestep import check_op",
    "from truestep import audit",
    "from truestep import check",
    "from truestep import train",
    "from truestep import *",
)


def seconds(statement: str) -> float:
    clock = "time.perf_counter()"
    code = f"import time; start = {clock}; {statement}; print({clock} - start)"
    return float(subprocess.check_output([sys.executable, "-c", code]))


def main() -> None:
    rounds = [list(map(seconds, STATEMENTS)) for _ in range(ROUNDS)]
    medians = list(map(statistics.median, zip(*rounds, strict=True)))
    print(f"{processor()}; the median of {ROUNDS} alternating rounds\n")
    print("| statement | ms | times NumPy's |\n|---|---:|---:|")
    for statement, median in zip(STATEMENTS, medians, strict=True):
        print(f"| `{statement}` | {1000 * median:.0f} | {median / medians[0]:.2f} |")


if __name__ == "__main__":
    main()
