"""Drives each kind of target, and finds out what it takes and where it keeps its state."""
