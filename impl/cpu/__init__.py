"""The CPU's compiler and thread pool, and the optimizers' kernels on them. Internal."""
