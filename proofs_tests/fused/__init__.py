"""Fused kernels of language models, emulated on a CPU, with plain references and planted faults.

They were written without sight of the judge, and no fault is tuned to what it detects.
"""

from fused import attention, gating, layers, losses, norms, rope, scans
from fused.kernel import Kernel

KERNELS = [
    kernel
    for module in (gating, rope, norms, losses, attention, scans, layers)
    for kernel in vars(module).values()
    if isinstance(kernel, Kernel)
]
