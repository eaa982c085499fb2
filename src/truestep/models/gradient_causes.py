"""Says what is wrong with a gradient: one factor, or the share of some rows of the batch."""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from truestep.judge.arrays import Array
from truestep.models.gradient_noise import Gradient, Limits, Noise
from truestep.models.gradient_step import Step

_MOST_PIECES = 16
_LEAST_LOSS_SCALE = 128


class Explanation(NamedTuple):
    misfit: float  # what it leaves of the error, over the limit
    fact: str
    causes: Sequence[str]


def by_a_factor(step: Step, noise: Noise, limits: Limits, norm: float) -> Explanation | None:
    """`norm` is the true gradient's, before clipping."""
    if not any(each.any() for each in step.got.parts):
        causes = ["backward has not run", "the gradients were cleared before this call"]
        return Explanation(0, "every gradient is zero or missing", causes)
    factor = 1 + float(noise.leans(limits) @ limits.weights)
    if abs(factor - 1) > limits.whole_lean and (misfit := _misfit(noise, limits, factor)) <= 1:
        causes = list(_causes_of(factor, step, noise, max(limits.whole_lean, 1e-4), norm))
        return Explanation(misfit, f"the gradient is {factor:.4g} times the true one", causes)
    whole = step.clip_factor(norm)
    apart = step.clip_factor(noise.norms / whole) / whole
    if whole < 1 and (misfit := _misfit(noise, limits, apart)) <= 1:
        fact = "each parameter's gradient is off by a factor of its own"
        return Explanation(misfit, fact, ["each tensor was clipped by its own norm"])
    return None


def _misfit(noise: Noise, limits: Limits, factor: float | Array) -> float:
    excess, squares = factor - 1, np.square(noise.norms)
    left = noise.squares - 2 * excess * noise.along + excess**2 * squares
    left = np.maximum(left - 2.0**-44 * noise.squares, 0)  # less what that subtraction rounds
    ratios = np.where(left == 0, 0, np.sqrt(left) / abs(factor * limits.distance))
    leans = np.where(limits.is_zero, 0, abs((1 + noise.leans(limits)) / factor - 1) / limits.lean)
    return float(np.nan_to_num(np.maximum(ratios, leans), nan=np.inf).max())


def _causes_of(factor: float, step: Step, noise: Noise, slack: float, norm: float) -> Iterator[str]:
    def is_near(value: float, of: float = factor) -> bool:
        return bool(abs(of - value) <= slack * abs(value))

    if factor < 0:
        yield "the sign of the loss is reversed"
        return
    ranks, limit, clipped = step.ranks.count, step.options.max_norm, step.clip_factor(norm)
    held = float(np.linalg.norm(noise.norms)) / clipped  # the norm of this rank's part
    if clipped < 1 and is_near(1 / clipped):
        yield f"it was not clipped to {limit:g}"
        if not step.is_sharded or held > (limit or 0):
            return
    if step.is_sharded and limit is not None and is_near(step.clip_factor(held) / clipped):
        yield "each rank clipped by the norm of its own shard"
        return
    length = factor * clipped * norm
    if limit is not None and is_near(limit, length):
        yield "it was too large by some factor, and then clipped"
        return
    count, is_large = max(factor, 1 / factor), factor > 1
    if limit is None and not is_large and is_near(float(f"{length:.1g}"), length):
        yield f"it was clipped to a norm of {length:.1g} (give max_norm={length:.1g})"
    power, whole = 2 ** round(math.log2(count)), round(count)
    if power >= _LEAST_LOSS_SCALE and is_near(power, count):
        if is_large:
            yield f"a loss scale of {power} was left in"
        else:
            yield f"it was unscaled twice, or clipped before a loss scale of {power} was removed"
    elif whole > 1 and is_near(whole, count):
        if whole == ranks and is_large:
            yield f"it was summed over the {ranks} ranks, and not averaged"
        elif whole == ranks:
            yield f"it was divided by the world size of {ranks} twice"
        counted = f"{whole} micro-batches" + " in all ranks" * (ranks > 1)
        if is_large:
            yield f"it was not divided by the count of {counted}"
            yield "the step's loss is a sum where `loss` is a mean"
            yield from ["an earlier backward on this batch was not cleared"] * (whole == 2)
        else:
            yield f"it was divided by the count of {counted} twice"
    else:
        yield "the loss was divided by a wrong count of tokens, rows or micro-batches"


class Shares:
    """Sketches of the gradient of each piece of the batch, and the weights that give the truth."""

    def __init__(self, step: Step, noise: Noise) -> None:
        """Raises whatever the model or the loss raises on a piece."""
        self._step, self._noise, self._pieces = step, noise, _pieces(step)
        sketches = [noise.sketch(step.of_rows(each)) for each in self._pieces]
        # A piece with no label has a loss of 0/0, and no share.
        self._parts = [np.nan_to_num(x, posinf=0, neginf=0) for x in zip(*sketches, strict=True)]
        self._true = noise.sketch(Gradient(noise.true))
        self._weights, self.misfit = self._fitted(self._true, np.eye(len(self._pieces)))

    def addends(self) -> Iterator[list[Array]]:
        """Each parameter's shares: in the order of the rows, and dealt out to the ranks in turn."""
        firsts = np.array([each[0] for each in self._pieces])
        for order in (np.argsort(firsts), np.argsort(firsts % self._step.ranks.count, stable=True)):
            yield [(self._weights[:, None] * each)[order] for each in self._parts]

    def _fitted(self, target: Sequence[Array], basis: Array) -> tuple[Array, float]:
        """The best multiples of the rows of `basis`, and what they leave over the limit."""
        noise, limits = self._noise, self._noise.limits()
        sampled = np.array([np.linalg.norm(each) for each in self._true])
        counts = np.array([each.size for each in self._true]) / np.maximum(noise.sizes, 1)
        room = limits.distance * np.where(limits.is_zero, np.sqrt(counts), sampled / noise.norms)
        kept = np.flatnonzero(room > 0).tolist()
        columns = [(basis @ self._parts[at]).T / room[at] for at in kept]
        wanted = [target[at] / room[at] for at in kept]
        gram = sum(x.T @ x for x in columns)
        moments = sum(x.T @ y for x, y in zip(columns, wanted, strict=True))
        found = np.linalg.lstsq(gram, moments, rcond=1e-15)[0]
        left = [np.linalg.norm(x @ found - y) for x, y in zip(columns, wanted, strict=True)]
        # The noise grows with the gradient that it is in.
        growth = math.sqrt(sum(y @ y for y in wanted) / np.square(sampled / room)[kept].sum())
        misfit = max(np.sqrt(np.mean(np.square(left))), np.max(left) / 2)
        return found, float(misfit) / max(growth, 1e-30)

    def explanation(self) -> Explanation | None:
        if self.misfit > 1:
            return None
        got = self._noise.sketch(self._step.got)
        weights, least = self._fitted(got, np.eye(len(self._pieces)))
        # Other weights always fit a little better.
        if least > min(1, self._fitted(got, self._weights[None])[1] / 2):
            return None
        tried = [
            Explanation(self._fitted(got, guess[None])[1], fact, causes)
            for guess, fact, causes in self._guesses()
        ]
        # Several splits can describe one fault, and the coarsest comes first.
        if fitting := [each for each in tried if each.misfit <= min(1, 1.5 * least + 0.1)]:
            return fitting[0]
        ratios = [
            (piece, f"{ours / true:.2f}".replace("-0.00", "0.00"))
            for piece, ours, true in zip(self._pieces, weights, self._weights, strict=True)
            if abs(true) > 1e-3 * abs(self._weights).max()
        ]
        runs = itertools.groupby(ratios, lambda each: each[1])
        listed = ", ".join(f"{x} for {_named([p for p, _ in group])}" for x, group in runs)
        causes = ["micro-batches or ranks of unequal sizes were averaged alike, a mean of means"]
        causes += ["some rows were left out or repeated"]
        return Explanation(least, f"the rows count with wrong weights: {listed}", causes)

    def _splits(self) -> Iterator[tuple[str, list[Array]]]:
        """Ways to deal the pieces out, as a mask for each rank or micro-batch."""
        rows, ranks = self._step.rows, self._step.ranks.count
        ways = [("rank", np.arange(rows) * ranks // rows), ("rank", np.arange(rows) % ranks)]
        counts = [x for x in range(2, len(self._pieces) + 1) if rows % x == 0]
        if given := self._step.options.micro_batches:
            counts.sort(key=lambda x: x != given * ranks)
        ways += [("micro-batch", np.arange(rows) * x // rows) for x in counts]
        for kind, owners in ways:
            if owners.any() and all(np.ptp(owners[each]) == 0 for each in self._pieces):
                firsts = np.array([owners[each[0]] for each in self._pieces])
                yield kind, [firsts == each for each in range(owners.max() + 1)]

    def _guesses(self) -> Iterator[tuple[Array, str, list[str]]]:
        true = self._weights
        for kind, masks in self._splits():
            plural = "ranks" if kind == "rank" else "micro-batches"
            totals = sum(mask * true[mask].sum() for mask in masks)
            yield (
                np.nan_to_num(true / totals, posinf=0, neginf=0),
                f"the gradient is a mean of the means of {len(masks)} {plural}",
                [f"the {plural} hold unequal counts of tokens; divide by the count of all"],
            )
            names = []
            for at, mask in enumerate(masks):
                name = f"rank {at}" if kind == "rank" else f"micro-batch {at + 1} of {len(masks)}"
                name += f" ({_named(list(itertools.compress(self._pieces, mask)))})"
                yield true * mask, f"the gradient is that of {name} alone", _alone(kind, at, masks)
                names.append(name)
            for name, mask in zip(names, masks, strict=True):
                yield true * ~mask, f"the share of {name} is missing", [_MISSING[kind]]
                yield true * (1 + mask), f"the share of {name} counts twice", [_TWICE]


_MISSING = {
    "rank": "that rank was left out of the reduction",
    "micro-batch": "it was skipped, or the gradients were cleared after it",
}
_TWICE = "its backward ran twice, or was left over from an earlier step"


def _alone(kind: str, at: int, masks: Sequence[Array]) -> list[str]:
    if kind == "rank":
        return ["the ranks were not synchronised, as when the last backward runs under no_sync"]
    if at == len(masks) - 1:
        return ["the gradients are cleared or overwritten between micro-batches"]
    return ["the other micro-batches have not run their backward"]


def _pieces(step: Step) -> list[Array]:
    """The finest split that is affordable, so that the step's own is likely made of it."""
    rows, ranks = step.rows, step.ranks.count
    if rows <= _MOST_PIECES:
        return list(np.arange(rows)[:, None])
    most = max(_MOST_PIECES // ranks, 2)
    given = (step.options.micro_batches or 1) * ranks
    counts = [x for x in range(2, most + 1) if rows % x == 0] or [most]
    count = max(counts, key=lambda x: (x % given == 0, x))
    chunks = np.array_split(np.arange(rows), count)
    turns = ranks if ranks <= _MOST_PIECES else 1
    return [x[at::turns] for x in chunks for at in range(min(turns, len(x)))]


def _named(pieces: Sequence[Array]) -> str:
    rows = np.sort(np.concatenate(pieces))
    first, last, steps = rows[0], rows[-1], set(np.diff(rows).tolist())
    if len(steps) > 1:
        return f"{len(rows)} of rows {first}:{last + 1}"
    if not steps:
        return f"row {first}"
    return f"rows {first}:{last + 1}" + (f":{steps.pop()}" if steps != {1} else "")
