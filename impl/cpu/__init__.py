"""Compiles update functions to CPU kernels, and runs them over lists of arrays. Internal."""
