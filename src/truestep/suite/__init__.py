"""Generates inputs, runs a target on them and judges what comes back."""
