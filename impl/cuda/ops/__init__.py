"""The kernels of the ops on a GPU: their source in .cuh files, and the code that launches it."""
