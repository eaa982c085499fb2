"""Rows for what surrounds an optimizer step: schedules, clipping, accumulation, loss scaling."""
