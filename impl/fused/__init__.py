"""Compiled kernels for the ops that take a network's time, in float32 and float64. Internal.

Each file is the twin of one in `ops/`. An op needs no kernel here: without one, or at shapes that
its kernel declines, its array form runs.
"""
