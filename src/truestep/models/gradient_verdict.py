"""Runs the model as often as a verdict on its gradients needs, and words that verdict."""

import math
from collections.abc import Sequence
from itertools import compress
from typing import Any

import numpy as np

from truestep.core.errors import some_of, summarize
from truestep.core.formats import FLOAT16, Format
from truestep.judge.results import Counterexample, Report, Result, environment
from truestep.models.gradient_causes import Explanation, Shares, by_a_factor
from truestep.models.gradient_noise import Limits, Noise
from truestep.models.gradient_step import Step

_FIRST_RUNS, _MORE_RUNS, _ALL_RUNS, _LOUD_RUNS = 4, 12, 32, 16
_GROSS = 8  # limits; more runs would not excuse it
# A pass needs to have seen one micro-batch of eight go missing: as a factor if the micro-batches'
# gradients agree, and as a distance if they are unrelated.
_FACTOR_TO_SEE, _DISTANCE_TO_SEE = 1 / 8, math.sqrt(1 / 8)

_SCOPE = (
    "judged by noise, against the model's own code: a wrong forward or custom backward is as wrong "
    "in the truth, so use check_model for those"
)
_MIXED_ROWS = (
    "batch norm in training mode gives each micro-batch and rank its own statistics; put those "
    "layers in evaluation mode for the step and the check, or give micro_batches=1 if one process "
    "took the batch whole"
)
_STATEFUL = (
    "each forward pass changes the model's next loss, so the step's cannot be repeated; put the "
    "layers that keep state in evaluation mode for the step and the check"
)
_FLIPPED = (
    "rounding may have flipped a choice, such as an expert or the side of a ReLU; try another "
    "batch, or a step in float32"
)
_NO_SUM = (
    "micro-batches or ranks were used, though the gradients of this loss on parts of the batch do "
    "not add up to that of the whole, as with a contrastive or load-balancing loss"
)
_OVERFLOW = "float16 may have overflowed at this loss scale; check a step that the scaler keeps"


def report_on(step: Step) -> Report:
    with np.errstate(all="ignore"):
        check = _Check(step)
        result = check.result()
        # Flipped kinks are most of a small network's noise. If the step flipped none that the
        # first run did not, it can be judged far more sharply.
        is_coarse, check = check.is_coarse, _Check(step)
        if step.ranks.any(is_coarse) and step.hold_kinks():
            sharper = check.result()
            result = sharper if is_coarse and sharper.verdict != "undecided" else result
    return Report(
        results=step.ranks.gather(result),
        seed=step.options.seed,
        environment=environment(step.device),
    )


class _Check:
    def __init__(self, step: Step) -> None:
        self._step, self._notes = step, [_SCOPE]
        self._rng = np.random.default_rng(step.options.seed)
        self._runs, self._ratio = 1, 0.0  # the first run is one of the noise too
        self.is_coarse = False  # nothing was beyond the noise, but a fault could hide in it

    def result(self) -> Result:
        step, agree = self._step, self._step.ranks.any
        first = step.first_run()
        if step.randomness:
            return self._row("undecided", step.randomness)
        if agree(not first.is_finite):
            return self._row("undecided", "the model's own gradient on this batch is not finite")
        try:
            true = step.true()
            if not true.is_finite:
                raise FloatingPointError("its gradient is not finite")
        except Exception as error:
            self._notes.append(
                f"the model does not run in float64 ({summarize(error)}), so the truth is its "
                "gradient on the whole batch in its own dtypes"
            )
            true = first
        self._norm, is_clipped = true.norm, step.clip_factor(1.1 * true.norm) < 1
        self._noise = noise = Noise(
            true,
            step.got,
            narrowest=step.narrowest,
            stores=step.stores,
            additions=list(map(self._additions, step.stores)),
            is_clipped=bool(is_clipped),
            loss_scale=step.options.loss_scale,
        )
        noise.add(first)
        del first, true
        if step.clip_factor(self._norm) < 1:
            self._notes.append(
                f"the true norm of {self._norm:.3g} is clipped, which hides a wrong factor before "
                "the clipping; to see one, also check before it"
            )
        if agree(not step.got.is_finite):
            return self._not_finite()
        self._run_up_to(_FIRST_RUNS)
        # Few runs can also overstate the noise.
        if agree(self._ratio > 1 or self._shortfall(noise.limits()) is not None):
            self._run_up_to(_MORE_RUNS)
        return self._confirmed() if agree(self._ratio > 1) else self._within_limits()

    def _additions(self, store: Format) -> int:
        """Unless it is given: a micro-batch for each row, while the format can add so many."""
        if given := self._step.options.micro_batches:
            return given * self._step.ranks.count
        return min(max(self._step.rows, 8), int(1 / (8 * store.roundoff)))

    def _run_up_to(self, total: int, is_loud: bool = False) -> None:
        for _ in range(self._runs, total):
            self._noise.add(self._step.nudged(self._rng, is_loud))
        self._runs, self._ratio = total, self._noise.worst_ratio()

    def _shares(self) -> Shares | None:
        if self._step.rows < 2:
            return None
        try:
            shares = Shares(self._step, self._noise)
        except Exception:  # the loss may hold the targets of the whole batch
            return None
        for each in shares.addends() if shares.misfit <= 1 else ():
            self._noise.allow_for(each)
        self._ratio = self._noise.worst_ratio()
        return shares

    def _confirmed(self) -> Result:
        """Some rank's gradient is beyond the noise so far."""
        step, noise, agree = self._step, self._noise, self._step.ranks.any
        shares = self._shares()
        if agree(1 < self._ratio < _GROSS):
            self._run_up_to(_ALL_RUNS)
        is_wrong, limits = self._ratio > 1, noise.limits()
        found = None
        if is_wrong:
            found = by_a_factor(step, noise, limits, self._norm)
            found = found or (shares.explanation() if shares else None)
        adds_up = shares is None or shares.misfit <= 1
        kept = self._failure(limits, found, adds_up) if is_wrong else self._within_limits()
        # No other statistics and no flipped choice would fit a known fault so well.
        is_open = is_wrong and not (found and 4 * found.misfit < self._ratio)
        if not agree(is_open):
            return kept
        is_whole = step.options.micro_batches == step.ranks.count == 1
        doubt = _MIXED_ROWS if step.mixes_rows and not is_whole else None
        doubt = doubt or (_STATEFUL if step.is_stateful() else None)
        if step.has_choices and not doubt:
            self._run_up_to(self._runs + _LOUD_RUNS, is_loud=True)
            doubt = _FLIPPED if self._ratio <= 1 else None
            self._ratio = kept.worst_ratio
        return self._row("undecided", f"{kept.reason}, but {doubt}") if is_open and doubt else kept

    def _shortfall(self, limits: Limits) -> str | None:
        """Why a pass would not be earned."""
        noise, names = self._noise, self._step.names
        if noise.runs < _FIRST_RUNS // 2:
            return "the model's gradient is not finite once its parameters move by a rounding"
        if limits.is_zero.all():
            return "the true gradient is zero, so no wrong factor could show"
        advice = "; try a step in float32" * (self._step.narrowest.precision <= 16)
        if self._step.narrowest == FLOAT16 and self._step.options.loss_scale == 1:
            advice += ", or give the step's loss_scale"
        if limits.is_faint.any():
            faint = some_of(list(compress(names, limits.is_faint)))
            return f"rounding swamps the gradient of {faint}{advice}"
        distance = self._sharpest(limits)
        if limits.whole_lean > _FACTOR_TO_SEE or distance > _DISTANCE_TO_SEE:
            return (
                f"rounding could hide a factor of {_share(limits.whole_lean)} or an error of "
                f"{_share(distance)}, such as one micro-batch of eight{advice}"
            )
        return None

    def _sharpest(self, limits: Limits) -> float:
        """A loop's fault touches most parameters, so it shows in the sharpest quarter."""
        kept = ~limits.is_zero
        return float(np.quantile(limits.distance[kept] / self._noise.norms[kept], 0.25))

    def _within_limits(self) -> Result:
        noise, names, limits = self._noise, self._step.names, self._noise.limits()
        shortfall = self._shortfall(limits)
        self.is_coarse = shortfall is not None
        resolution = {
            names[at]: float(limits.distance[at] / noise.norms[at])
            for at in np.flatnonzero(~limits.is_zero).tolist()
        }
        notes = [f"one factor on all gradients shows from {_share(limits.whole_lean)}"]
        notes *= bool(resolution)
        if zeros := list(compress(names, limits.is_zero & (noise.sizes > 0))):
            notes.append(f"the true gradient is zero, and held to its noise, in {some_of(zeros)}")
        verdict = "undecided" if shortfall else "pass"
        return self._row(verdict, shortfall or "", notes, resolution=resolution)

    def _not_finite(self) -> Result:
        parts, names = self._step.got.parts, self._step.names
        bad = [at for at, each in enumerate(parts) if not np.isfinite(each).all()]
        if not bad:
            return self._row("undecided", "another rank's gradient is not finite")
        problem = f"the gradient of {some_of([names[at] for at in bad])} is not finite"
        if FLOAT16 in (self._step.narrowest, *self._step.stores):
            return self._row("undecided", f"{problem}, but {_OVERFLOW}")
        self._ratio = math.inf
        causes = [
            "a micro-batch with no labels has a loss of 0/0",
            "an earlier NaN was not cleared",
        ]
        return self._failed(problem, bad[0], causes)

    def _failure(self, limits: Limits, found: Explanation | None, adds_up: bool) -> Result:
        step, noise = self._step, self._noise
        ratios = noise.ratios(limits)[0]
        wrong, at = np.flatnonzero(ratios > 1), int(ratios.argmax())
        if found:
            return self._failed(found.fact, at, found.causes)
        error, lean = np.sqrt(noise.squares[at]), noise.leans(limits)
        if not len(wrong):
            whole = 1 + lean @ limits.weights
            return self._failed(f"along the true gradient, it is {whole:.4g} times as long", at, [])
        if limits.is_zero[at]:
            fact = f"has a norm of {error:.3g} where the true one is zero"
            fact += f", and rounding explains {limits.distance[at]:.3g}"
        elif not step.got.parts[at].any():
            fact = "is zero or missing"
        elif error > limits.distance[at]:
            fact = f"is off by {_share(error / noise.norms[at])}"
            fact += f", and rounding explains {_share(limits.distance[at] / noise.norms[at])}"
        else:
            fact = f"is {1 + lean[at]:.4g} times as long as the true one, along it"
        problem = f"the gradient of {step.names[at]} {fact}"
        if len(wrong) > 1:
            problem += f" ({len(wrong)} of {len(ratios)} parameters are wrong)"
        causes = [] if adds_up else [_NO_SUM]
        if 2 * len(wrong) > len(ratios):
            relative = math.sqrt(noise.squares.sum()) / np.linalg.norm(noise.norms)
            if relative > 0.05:
                causes.append("an earlier step's gradient was not cleared")
                causes.append("the step had another batch, loss or parameters than this call")
            elif step.narrowest.precision > 16:
                causes.append("the step ran in 16 bits; give autocast or reduce_dtype")
        return self._failed(problem, at, causes)

    def _failed(self, problem: str, at: int, causes: Sequence[str]) -> Result:
        step, true = self._step, self._noise.true[at]
        got = step.got.parts[at].astype(np.float64)
        worst = int(np.nan_to_num(abs(got - true), nan=np.inf).argmax())
        found = Counterexample(
            problem=problem,
            kind="wrong value",
            basis="noise",
            shapes=[step.shapes[at]],
            elements=true.size,
            output=step.names[at],
            index=tuple(map(int, np.unravel_index(worst, step.shapes[at]))),
            true=f"{true[worst]:.9g}",
            got=float(got[worst]),
            causes=causes,
        )
        return self._row("fail", problem, counterexample=found)

    def _row(self, verdict: Any, reason: str, notes: Sequence[str] = (), **fields: Any) -> Result:
        step = self._step
        elements = sum(each.size for each in step.got.parts)
        return Result(
            subject="gradients",
            variant=f"rank {step.ranks.rank}" * (step.ranks.count > 1),
            dtype=step.narrowest.name,
            verdict=verdict,
            reason=reason,
            cases=1,
            elements=elements,
            undecided=elements * (verdict == "undecided"),
            worst_ratio=self._ratio,
            noise_ratio=self._ratio,
            notes=[*notes, *step.notes, *self._notes],
            **fields,
        )


def _share(value: float) -> str:
    return f"{value:.0e}" if value < 1e-4 else f"{float(f'{100 * value:.2g}'):g}%"
