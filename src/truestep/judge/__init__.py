"""Holds results against their bounds, and says what that shows."""
