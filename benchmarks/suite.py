"""Times `truestep check`, first with empty caches and then with full ones.

python benchmarks/suite.py [COMMAND]

COMMAND is another install's `truestep`, such as a release's, to time beside this one.
"""

import os
import subprocess
import sys
import time
from pathlib import Path
from tempfile import TemporaryDirectory


def cold_and_warm(command: str) -> list[float]:
    subprocess.run([command, "check", "--help"], check=True, capture_output=True)  # for bytecode
    seconds = []
    with TemporaryDirectory() as folder:
        caches = dict.fromkeys(("NUMBA_CACHE_DIR", "XDG_CACHE_HOME"), folder)
        for _ in range(2):
            began = time.perf_counter()
            run = subprocess.run(
                [command, "check"],
                cwd=folder,
                env=os.environ | caches,
                check=True,
                capture_output=True,
            )
            seconds.append(time.perf_counter() - began)
            print(f"{command}: {seconds[-1]:.1f} s; {run.stdout.decode().splitlines()[-1]}")
    return seconds


if __name__ == "__main__":
    ours = cold_and_warm(str(Path(sys.executable).with_name("truestep")))
    for other in sys.argv[1:]:
        cold, warm = (x / y for x, y in zip(cold_and_warm(other), ours, strict=True))
        print(f"{cold:.2f} times as fast with empty caches, and {warm:.2f} with full ones")
