"""The statistical tier: what the errors of long sums show that a worst-case bound cannot."""

from truestep.judge.long_sums.hazards import long_sum_hazards

__all__ = ["long_sum_hazards"]
