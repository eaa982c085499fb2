"""Tracing, the reverse sweep, state, layers and printing. All arithmetic is a `Backend`'s."""
