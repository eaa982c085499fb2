"""A test of whether a parameter's errors lean one way.

Correct code has systematic errors too, and none of them may raise the alarm:

- Rounding to nearest leans wherever updates are steady or tiny. So a result is compared with the
  nearest number to the true one, and not with the true one.
- A rounded coefficient gives an error in proportion to the update, which turns with the update's
  sign. So the errors must lean the same way both when the parameter rises and when it falls.
- A rounded factor of decay gives one in proportion to the parameter. It is at most twice the
  decay, and at most an ulp, and that much is allowed.

Each element's mean error, clipped to an ulp, is then one draw from [−1, 1]. By Hoeffding's
inequality, the mean of n independent draws passes its expectation by √(2·ln(1/α)/n) with a chance
of at most α.
"""

import math

import numpy as np

from truestep.core.formats import Format
from truestep.judge.arrays import Array

FALSE_ALARM_RATE = 1e-9  # for one tensor in one report, shared among the four leanings
_LEANINGS = (("away from zero", "toward zero"), ("upward", "downward"))


def ulps(values: Array, format: Format) -> Array:
    exponents = np.maximum(np.frexp(values)[1] - 1, format.min_exponent)
    return np.asarray(np.ldexp(1.0, exponents - format.fraction_bits))


class Bias:
    def __init__(self, size: int) -> None:
        # For each kind of leaning and each sign of the update, the sums of every element.
        self._counts, self._errors, self._allowed = np.zeros((3, 2, 2, size))

    def add(self, old: Array, new: Array, change: Array, decay: Array, format: Format) -> None:
        """`change` is the true one, of which `decay` is a part."""
        ulp = ulps(old, format)
        is_plain = (ulps(old + change, format) == ulp) & (abs(change) < abs(old) / 2)
        is_plain &= (
            np.isfinite(new) & np.isfinite(decay) & (abs(old) >= float(format.smallest_normal))
        )
        error = np.clip((new - old) / ulp - np.rint(change / ulp), -1, 1)
        allowed = np.minimum(2 * abs(decay) / ulp, 1)
        for kind, sign in enumerate((np.sign(old), 1)):
            for side, is_here in enumerate((sign * change > 0, sign * change < 0)):
                taken = is_plain & is_here
                self._counts[kind, side] += taken
                self._errors[kind, side] += np.where(taken, sign * error, 0)
                self._allowed[kind, side] += np.where(taken, allowed, 0)

    def effect(self, distinct: Array) -> str | None:
        """`distinct` picks elements with different histories, since twins are no new evidence."""
        for kind, words in enumerate(_LEANINGS):
            means = [self._significant(kind, side, distinct) for side in (0, 1)]
            if means[0] * means[1] > 0:
                return f"{abs(sum(means)) / 2:.2f} ulp {words[means[0] < 0]} in each step"
        return None

    def _significant(self, kind: int, side: int, distinct: Array) -> float:
        """The mean error, or 0 if chance and the decay can explain it."""
        taken = distinct[self._counts[kind, side, distinct] > 0]
        if not len(taken):
            return 0.0
        mean, allowed = (
            float(np.mean(sums[kind, side, taken] / self._counts[kind, side, taken]))
            for sums in (self._errors, self._allowed)
        )
        chance = math.sqrt(2 * math.log(4 / FALSE_ALARM_RATE) / len(taken))
        return mean if abs(mean) > allowed + chance else 0.0
