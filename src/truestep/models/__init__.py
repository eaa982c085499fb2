"""Judges a whole model: each of its modules, and the gradients that the optimizer gets."""
