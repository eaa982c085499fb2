"""Runs another benchmark with every library held to AVX2, as in `avx2.py ops.py silu`."""

import os
import runpy
import sys
from pathlib import Path

os.environ |= {
    "ATEN_CPU_CAPABILITY": "avx2",
    "ONEDNN_MAX_CPU_ISA": "AVX2",
    "MKL_ENABLE_INSTRUCTIONS": "AVX2",
    "OPENBLAS_CORETYPE": "Haswell",
}

if __name__ == "__main__":
    from truestep.impl.cpu import compiler

    triple = compiler.target()[0]
    compiler.target = lambda: (triple, "x86-64-v3", "+avx,+avx2,+fma,+f16c")
    del sys.argv[0]
    runpy.run_path(str(Path(__file__).with_name(sys.argv[0])), run_name="__main__")
