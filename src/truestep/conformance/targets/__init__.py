"""Adapters that let the suite drive each kind of target."""
