"""What no single step shows: follows a fixed sample of each tensor through the run."""

import itertools
import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from truestep.auditing.recording import Seen
from truestep.auditing.report import Hazard
from truestep.core.formats import Format
from truestep.judge.arrays import Array, floats, same_values
from truestep.judge.measures import true_changes
from truestep.judge.recorded_step import STICKING_COUNT, RecordedStep
from truestep.judge.steps import Oracle, StepQuery

_FALSE_ALARM_RATE = 1e-9  # for one tensor in one report, shared among the four leanings
_LEANINGS = (("away from zero", "toward zero"), ("upward", "downward"))


def ulps(values: Array, format: Format) -> Array:
    exponents = np.maximum(np.frexp(values)[1] - 1, format.min_exponent)
    return np.asarray(np.ldexp(1.0, exponents - format.fraction_bits))


class _Bias:
    """A test of whether a parameter's errors lean one way.

    Correct code has systematic errors too, and none of them may raise the alarm:

    - Rounding to nearest leans wherever updates are steady or tiny. So a result is compared with
      the nearest number to the true one, and not with the true one.
    - A rounded coefficient gives an error in proportion to the update, which turns with its sign.
      So the errors must lean the same way both when the parameter rises and when it falls.
    - A rounded factor of decay gives one in proportion to the parameter. It is at most twice the
      decay, and at most an ulp, and that much is allowed.

    Each element's mean error, clipped to an ulp, is then one draw from [−1, 1]. By Hoeffding's
    inequality, the mean of n independent draws passes its expectation by √(2·ln(1/α)/n) with a
    chance of at most α.
    """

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
        chance = math.sqrt(2 * math.log(4 / _FALSE_ALARM_RATE) / len(taken))
        return mean if abs(mean) > allowed + chance else 0.0


_WIDER = "keep it in a wider format, or use Kahan summation or stochastic rounding"
_REMEDIES = {
    "updates lost": _WIDER,
    "decay lost": "keep it in a wider format, or apply the decay in one rounding with the update",
    "second moment never decays": "keep the state in float32, or lower its factor of decay",
    "biased error": "round the stored result to nearest",
    "not finite": "raise ε, or compute and keep the state in a wider format",
    "gradient not finite": "skip such steps, as a gradient scaler does",
    "gradient overwritten": "copy a gradient before the step if you read it afterwards",
    "running number narrowed": "cast it back to float32 after load_state_dict, which narrows it",
    "step count sticks": "keep the count in an integer or in float64",
}
_LEAST_STEPS = 4
# The share that must be lost. Rounding to nearest gives a little of it back in other steps.
_LOST_MOVEMENT, _LOST_DECAY, _LOST_FALL = 0.1, 0.5, 0.9


@dataclass
class _Loss:
    """How much change was due, and how much of it left no trace."""

    due: float = 0.0
    lost: float = 0.0
    steps: int = 0

    def add(self, amounts: Array, is_lost: Array, weight: int) -> None:
        sizes = np.where(np.isfinite(amounts), abs(amounts), 0) * weight
        self.due += float(sizes.sum())
        self.lost += float(sizes[is_lost].sum())
        self.steps += bool(sizes.any())

    def share(self, least: float) -> str | None:
        is_seen = self.steps >= _LEAST_STEPS and self.lost >= least * self.due
        return f"{self.lost / self.due:.0%}" if is_seen else None


class _Track:
    def __init__(self, size: int) -> None:
        self.size = size
        self._updates, self._decay, self._bias = _Loss(), _Loss(), _Bias(size)
        self._falls: defaultdict[str, _Loss] = defaultdict(_Loss)
        self._paths = np.zeros(size)

    def add(
        self,
        step: RecordedStep,
        changes: Mapping[str, Array],
        decay: Array,
        decays_apart: bool,
        weight: int,
    ) -> None:
        """`changes` are the true ones. `decay` is the part of the parameter's that decay makes."""
        format, rounding = step.assumptions.storage, step.assumptions.parameter_rounding
        old, new = (floats(each.arrays["param"]) for each in (step.before, step.after))
        if rounding == "nearest":
            self._updates.add(changes["param"] - decay, new == old, weight)
            is_too_small = abs(decay) < ulps(old + decay, format) / 2
            self._decay.add(decay, (new == old) | (is_too_small & decays_apart), weight)
        if rounding == "nearest" and step.rule.family.is_elementwise and not step.rule.family.moves:
            self._bias.add(old, new, changes["param"], decay, format)
            self._paths += np.nan_to_num(changes["param"] / ulps(old, format))
        for name in step.rule.squares:
            if name in changes and name in step.after.arrays and rounding != "stochastic":
                has_fallen = step.after.arrays[name] < step.before.arrays[name]
                self._falls[name].add(np.minimum(changes[name], 0), ~has_fallen, weight)

    def effects(self) -> Iterator[tuple[str, str]]:
        if share := self._updates.share(_LOST_MOVEMENT):
            yield "updates lost", f"{share} of the movement due left the value unchanged"
        if share := self._decay.share(_LOST_DECAY):
            yield "decay lost", f"{share} of the decay due was rounded away"
        for name, falls in self._falls.items():
            if share := falls.share(_LOST_FALL):
                yield "second moment never decays", f"{share} of the fall due in {name} was lost"
        if effect := self._bias.effect(np.unique(self._paths, return_index=True)[1]):
            yield "biased error", effect


class Hazards:
    def __init__(self) -> None:
        self._tracks: dict[str, _Track] = {}
        self._events: dict[tuple[str, str], str] = {}

    def follow(
        self,
        steps: Mapping[str, RecordedStep],
        query: StepQuery,
        decays_apart: bool,
        weight: int,
    ) -> None:
        """`steps` hold the followed elements of tensors that were judged together.

        This step stands for `weight` of them.
        """
        changes = _changes(list(steps.values()), query, ["param", *query.rule.squares])
        decay = np.zeros_like(changes["param"])
        if query.options.get("weight_decay"):
            undecayed = replace(query, options={**query.options, "weight_decay": 0})
            decay = changes["param"] - _changes(list(steps.values()), undecayed, ["param"])["param"]
        end = 0
        for name, step in steps.items():
            if name not in self._tracks or self._tracks[name].size != step.size:
                self._tracks[name] = _Track(step.size)
            part = slice(end, end := end + step.size)
            own = {output: each[part] for output, each in changes.items()}
            self._tracks[name].add(step, own, decay[part], decays_apart, weight)

    def note_gradient(self, name: str, old: Array, new: Array, number: int) -> None:
        if not same_values(old, new):
            self._events.setdefault((name, "gradient overwritten"), f"first in step {number}")

    def note_numbers(self, seen: Seen, number: int) -> None:
        step = seen.step
        if step.steps_taken == STICKING_COUNT == step.after.numbers.get("step"):
            for tensor in seen.views:
                self._events.setdefault((tensor, "step count sticks"), f"at 2²⁴, in step {number}")
        for name, tensor in itertools.product(step.stored_numbers, seen.views):
            effect = f"{name} is in {step.assumptions.storage}, first in step {number}"
            self._events.setdefault((tensor, "running number narrowed"), effect)

    def note_non_finite(self, seen: Seen, number: int) -> None:
        """Looks at every element, since one is enough. An infinite moment freezes its weight."""
        before, after = seen.step.before.arrays, seen.step.after.arrays
        for name in sorted(after, key=lambda each: each != "param"):
            if (is_finite := np.isfinite(after[name])).all():
                continue
            is_alike = after[name].shape == before["param"].shape
            was_finite = np.isfinite(before.get(name, before["param"] if is_alike else 0))
            for at in np.flatnonzero(~is_finite & was_finite)[:1]:
                grad = before["grad"][at if is_alike else ...]
                kind = "not finite" if np.isfinite(grad).all() else "gradient not finite"
                place = f"{'element ' if name == 'param' else name}{list(seen.index(at, name))}"
                effect = f"{place} became {float(after[name][at])} in step {number}"
                self._events.setdefault((seen.name, kind), effect)

    def found(self, rank: int | None) -> list[Hazard]:
        effects = [(*key, effect) for key, effect in self._events.items()]
        effects += [(name, *x) for name, track in self._tracks.items() for x in track.effects()]
        return [
            Hazard(tensor=name, kind=kind, effect=effect, remedy=_REMEDIES[kind], rank=rank)
            for name, kind, effect in effects
        ]


def _changes(
    steps: Sequence[RecordedStep], query: StepQuery, wanted: Sequence[str]
) -> dict[str, Array]:
    """The true change of each wanted array that was there before the step."""
    every = [each.before.arrays for each in steps]
    inputs = {name: floats(np.concatenate([each[name] for each in every])) for name in every[0]}
    return true_changes(Oracle(steps[0].assumptions), query, inputs, wanted)
