"""Kinds of values, and an optimizer case's arrays. Random normal data would hide most faults."""

import math
from dataclasses import replace
from functools import lru_cache

import numpy as np
from numpy.random import Generator

from truestep.adapters.inputs.cases import Step, StepCase, Tensor
from truestep.core.formats import Format
from truestep.core.options import with_epsilon
from truestep.core.shapes import Shape
from truestep.judge.arrays import Array
from truestep.spec.optim.rule import Rule


def random_signs(rng: Generator, length: int) -> Array:
    return np.asarray(rng.integers(0, 2, length) * 2.0 - 1)


def draw(kind: str, rng: Generator, length: int, format: Format) -> Array:
    """`length` float64 values of a kind, not yet rounded to the format."""
    signs = random_signs(rng, length)
    match kind:
        case "ones":
            return np.ones(length)
        case "small":  # readable, and different from one position to the next
            return np.asarray(signs * np.resize(rng.permutation(15) + 1, length) / 4)
        case "integers":  # sums of these are exact in any order
            return np.copysign(rng.integers(1, 3, length), signs)
        case "normal":
            return rng.standard_normal(length)
        case "zeros":
            return np.where(rng.random(length) < 0.5, signs * 0.0, rng.standard_normal(length))
        case "spread":  # twelve decades, or as many as leave room for a square
            top = min(13, format.max_exponent // 2)
            bottom = max(-27, format.min_exponent * 3 // 4)
            return np.copysign(np.exp2(rng.uniform(bottom, top, length)), signs)
        case "whole_range":
            return np.asarray(signs * _whole_range(rng, length, format))
    raise AssertionError(f"no values of the kind {kind}")


def _whole_range(rng: Generator, length: int, format: Format) -> Array:
    """Any exponent, with the ends of the range and the places where a square leaves it favoured."""
    lowest = format.min_exponent - format.fraction_bits
    anywhere = rng.integers(lowest, format.max_exponent + 1, length)
    edges = (lowest, format.min_exponent, format.max_exponent)
    near = rng.choice([*edges, *(each // 2 for each in edges)], length) + rng.integers(
        -4, 5, length
    )
    exponents = np.where(rng.random(length) < 0.5, anywhere, near).clip(lowest, format.max_exponent)
    fractions = rng.choice((0.0, 1.0, 1.0, 1.0), length) * rng.random(length)
    return np.asarray(np.ldexp(1 + fractions, exponents))


def stored(values: Array, format: Format) -> Array:
    """`values` as finite numbers of the format."""
    largest = float(format.largest)
    return np.asarray(np.minimum(np.maximum(values, -largest), largest)).astype(format.dtype)


def tile(pattern: Array, shape: Shape, shift: int = 0) -> Array:
    """`pattern`, from its element `shift` on, repeated to fill `shape`."""
    size = math.prod(shape)
    rolled = np.concatenate((pattern[shift:], pattern[:shift]))
    repeated = rolled[None].repeat(-(-size // len(pattern)), axis=0)
    return repeated.reshape(-1)[:size].reshape(shape)


# Simplest first.
STEP_KINDS = (
    "ones",
    "small",
    "zero_param",  # an update under a large parameter is lost in its rounding
    "normal",
    "tiny_param",
    "zeros",
    "spread",
    "near_eps",  # gradients so small that ε matters
    "steady",  # the same gradient at each step: averages tie, and a variance cancels
    "cancelling",  # a gradient that cancels the decay
    "whole_range",
)
_PARAM, _GRAD, _STATE, _SCALE = range(4)


@lru_cache(maxsize=4096)
def _drawn(kind: str, seeds: tuple[int, ...], length: int, format: Format) -> Array:
    """Most cases share their seeds, and to start a generator takes longer than a small step."""
    return draw(kind, np.random.default_rng(seeds), length, format)


class StepValues:
    def __init__(self, case: StepCase, rule: Rule, format: Format) -> None:
        self._case, self._rule, self._format = case, rule, format

    def param(self, tensor: Tensor) -> Array:
        return self._fill(tensor, self._param(tensor))

    def grad(self, tensor: Tensor, step: Step) -> Array:
        with np.errstate(over="ignore"):
            return self._fill(tensor, step.scale * self._grad(tensor, _GRAD, step.seed))

    def state(self, tensor: Tensor) -> dict[str, Array]:
        """A state that a run could reach: no mean exceeds its root mean square, or a maximum."""
        grad = self._grad(tensor, _STATE, 0)
        rng = np.random.default_rng(self._seeds(tensor, _SCALE, 1))
        is_plain = self._case.values in ("ones", "small")
        buffers = {}
        with np.errstate(over="ignore"):
            square = grad * grad
            options = self._case.groups[tensor.group]
            for name, shape in self._rule.buffer_shapes(tensor.shape, options).items():
                factor = np.ones(len(grad)) if is_plain else rng.random(len(grad))
                if name in self._rule.squares:
                    square = square * (1 + factor)
                value = square if name in self._rule.squares else grad * factor
                buffers[name] = self._fill(replace(tensor, shape=shape), value)
        return buffers

    def running(self) -> dict[str, float]:
        return self._rule.numbers_after(self._case.groups[0], self._case.start)

    def _param(self, tensor: Tensor) -> Array:
        kind = self._case.values
        if kind in ("zero_param", "near_eps"):
            return np.zeros(self._case.period)
        if kind == "tiny_param":
            return np.ldexp(self._draw("normal", tensor, _PARAM), -self._own(tensor).precision)
        if kind in ("steady", "cancelling"):
            return self._draw("normal", tensor, _PARAM)
        values = self._draw(kind, tensor, _PARAM)
        if kind in ("spread", "whole_range"):
            values[::2] = 0
        return values

    def _grad(self, tensor: Tensor, role: int, seed: int) -> Array:
        kind, options = self._case.values, self._case.groups[tensor.group]
        if kind == "steady":
            return self._draw("normal", tensor, _GRAD)
        noise = self._draw("normal", tensor, role, seed)
        if kind in ("zero_param", "tiny_param"):
            return noise
        if kind == "near_eps":
            eps = with_epsilon(options, 2 * float(self._own(tensor).roundoff)).get("eps")
            return np.asarray(noise * ((eps[0] if isinstance(eps, tuple) else eps) or 1e-8))
        if kind == "cancelling":
            decay = (options.get("weight_decay") or 1.0) * (1 if options.get("maximize") else -1)
            return np.asarray(
                decay * self._param(tensor) * (1 + noise * float(self._own(tensor).roundoff))
            )
        if kind in ("spread", "whole_range") and seed % 4 != 3:
            # An element mostly keeps its scale from step to step, so that the state matters.
            with np.errstate(over="ignore"):
                return np.asarray(self._draw(kind, tensor, _SCALE) * noise)
        return self._draw(kind, tensor, role, seed)

    def _draw(self, kind: str, tensor: Tensor, role: int, seed: int = 0) -> Array:
        seeds = self._seeds(tensor, role, seed)
        return _drawn(kind, seeds, self._case.period, self._own(tensor)).copy()

    def _own(self, tensor: Tensor) -> Format:
        return tensor.format(self._format)

    def _seeds(self, tensor: Tensor, role: int, seed: int) -> tuple[int, ...]:
        return role, seed, tensor.seed, self._case.seed

    def _fill(self, tensor: Tensor, pattern: Array) -> Array:
        return tile(stored(pattern, self._own(tensor)), tensor.shape, self._case.shift)
