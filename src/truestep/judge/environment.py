"""The versions and hardware that a report was made on."""

import platform
import sys
from functools import cache
from importlib import metadata
from typing import Any

from truestep.core.cores import usable_cores


def environment(device: str = "cpu") -> dict[str, Any]:
    names = ["truestep", "numpy", "ml_dtypes", "gmpy2"]
    optional = ("hypothesis", "llvmlite", "numba", "torch", "jax", "jaxlib", "optax", "keras")
    names += [each for each in optional if each in sys.modules]
    threads = {"cores": usable_cores()}
    if "torch" in sys.modules:
        threads["torch"] = sys.modules["torch"].get_num_threads()
    versions = {"python": platform.python_version(), **{x: version(x) for x in names}}
    if device == "cuda" and "cupy" in sys.modules:  # its distribution has several names
        versions["cupy"] = sys.modules["cupy"].__version__
    return {
        "versions": versions,
        "device": device,
        **({"gpu": _gpu_model()} if device == "cuda" else {}),
        "machine": platform.machine(),
        "threads": threads,
    }


def _gpu_model() -> str:
    if (torch := sys.modules.get("torch")) and torch.cuda.is_available():
        return str(torch.cuda.get_device_name())
    from truestep.impl.cuda.device import find_gpu

    return find_gpu(None).model


@cache
def version(distribution: str) -> str:
    try:
        return metadata.version(distribution)
    except metadata.PackageNotFoundError:
        return "unknown"
