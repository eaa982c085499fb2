"""Tiled GPU kernels on the CPU, the faults that tiling causes, and how each judge fares."""
