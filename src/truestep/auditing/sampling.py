"""Which elements of a tensor are looked at."""

import hashlib

import numpy as np

from truestep.judge.arrays import Array

# Of each tensor, this many elements are followed from step to step.
_MOST_FOLLOWED = 512


class Sampler:
    """It draws on no generator but its own."""

    def __init__(self, sample: int | None, seed: int) -> None:
        self._sample, self._seed = sample, seed
        self._followed: dict[tuple[str, int], Array] = {}

    def followed(self, name: str, size: int) -> Array:
        """The same positions at every step, in order."""
        if (name, size) not in self._followed:
            sample = self._sample
            most = size if sample is None or sample >= size else (sample + 1) // 2
            drawn = self._generator(name, 0).choice(size, min(most, _MOST_FOLLOWED), replace=False)
            self._followed[name, size] = np.sort(drawn)
        return self._followed[name, size]

    def positions(self, name: str, size: int, step: int) -> Array | None:
        """The followed positions and new ones, in order. None stands for all."""
        if self._sample is None or self._sample >= size:
            return None
        followed = self.followed(name, size)
        drawn = self._generator(name, step).choice(size, self._sample, replace=False)
        others = drawn[~np.isin(drawn, followed)][: self._sample - len(followed)]
        return np.sort(np.concatenate([followed, others]))

    def _generator(self, name: str, step: int) -> np.random.Generator:
        digest = hashlib.sha256(ascii(name).encode()).digest()
        return np.random.default_rng([self._seed, step, *digest[:8]])
