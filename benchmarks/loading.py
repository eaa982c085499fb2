"""Times the loading of a large CSV file, and measures its memory: python benchmarks/loading.py."""

import argparse
import resource
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
from timing import processor

from truestep.training.data import load_data

COLUMNS = 20
PATTERN = 10_000  # different rows; the reader does the same work on a row that it has seen

# The form of a number, the separator, the decimal mark, and whether the labels are text.
# A comment among the rows leaves the whole file to the `csv` module.
STYLES = {
    "6 decimals": ("{:.6f}", ",", ".", False),
    "17 digits": ("{:.17g}", ",", ".", False),
    "17 digits, decimal commas, text labels": ("{:.17g}", ";", ",", True),
    "6 decimals, with comments": ("{:.6f}", ",", ".", False),
}


def write(path: Path, rows: int, style: str) -> None:
    form, separator, mark, has_text = STYLES[style]
    values = np.random.default_rng(0).normal(size=(PATTERN, COLUMNS - 1)).tolist()
    lines = [
        separator.join([*map(form.format, row), f"{'kind ' * has_text}{at % 10}"]).replace(
            ".", mark
        )
        for at, row in enumerate(values)
    ]
    with path.open("w") as file:
        print(*(f"x{at}" for at in range(COLUMNS - 1)), "label", sep=separator, file=file)
        for start in range(0, rows, PATTERN):
            print("\n".join(lines[: rows - start]), file=file)
            if "comments" in style:
                print("# so far, so good", file=file)


def measure(path: Path) -> str:
    """In a new process, so that importing the reader counts."""
    clock, start = time.perf_counter(), time.process_time()
    data = load_data(path, "label")
    seconds, loaded = time.perf_counter() - clock, time.process_time()
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    data.features("float32")
    rounding = time.process_time() - loaded
    megabytes = peak / (1e6 if sys.platform == "darwin" else 1e6 / 1024)
    return f"{seconds:.1f} | {loaded - start:.1f} | {rounding:.1f} | {megabytes:,.0f}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, nargs="+", default=[250_000, 1_000_000])
    sizes = parser.parse_args().rows
    print(f"{processor()}, {COLUMNS} columns\n")
    print("| numbers | rows | file, MB | load, s | load, CPU s | to float32, CPU s | peak, MB |")
    print("|---|---|---|---|---|---|---|")
    with (
        TemporaryDirectory() as folder,
        ProcessPoolExecutor(1, get_context("spawn"), max_tasks_per_child=1) as pool,
    ):
        path = Path(folder, "data.csv")
        for style in STYLES:
            for rows in sizes:
                write(path, rows, style)
                figures = pool.submit(measure, path).result()
                print(f"| {style} | {rows:,} | {path.stat().st_size / 1e6:,.0f} | {figures} |")


if __name__ == "__main__":
    main()
