"""What one target takes, and how a general case is fitted to it."""

import itertools
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

from truestep.adapters.inputs.cases import Step, StepCase
from truestep.core.options import Options
from truestep.core.shapes import Shape
from truestep.spec.optim.option_values import choices
from truestep.spec.optim.rule import Rule

# Where a rule couples the elements of a tensor, they are bounded one by one, and no pattern helps.
MOST_REDUCED = 4099
# An accumulator is no part of the rule's state, and libraries differ on a gradient that it misses.
_NOT_IN_A_WINDOW = {"absent-gradients", "late-states", "reloads", "modes"}


def fit_layouts(layouts: tuple[str, ...], features: frozenset[str]) -> tuple[str, ...]:
    if "layouts" not in features:
        return ("contiguous",) * len(layouts)
    if "negative-strides" in features:
        return layouts
    return tuple("strided" if each == "reversed" else each for each in layouts)


def fit_shape(rule: Rule, shape: Shape) -> Shape:
    """With the nearest rank that the rule is defined for: axes are merged, or gain sizes of 1."""
    rank = min(rule.ranks, key=lambda each: abs(each - len(shape)))
    if rank >= len(shape):
        return (1,) * (rank - len(shape)) + shape
    return (*shape[: rank - 1], math.prod(shape[rank - 1 :])) if rank else ()


def without_conflict(rule: Rule, options: Options, free: Mapping[str, Any]) -> Options | None:
    """`options`, or the nearest valid ones that differ in at most two of `free`'s names."""
    for count in range(3):
        for names in itertools.combinations(free, count):
            for values in itertools.product(*(free[name] for name in names)):
                changed = {**options, **dict(zip(names, values, strict=True))}
                if not rule.options.conflict(changed):
                    return changed
    return None


@dataclass(frozen=True)
class Space:
    """`base` holds an accepted value of every option, and `varied` all values of some."""

    rule: Rule
    base: Options
    varied: Mapping[str, tuple[Any, ...]]
    per_group: frozenset[str]
    features: frozenset[str]
    window: int = 1  # the calls that the target takes for a step, unless it is given another

    def options(self, wanted: Options) -> Options:
        """`wanted`, with the base's value wherever the target does not take the wanted one."""
        taken = {
            name: wanted[name] for name, values in self.varied.items() if wanted[name] in values
        }
        return without_conflict(self.rule, {**self.base, **taken}, self.varied) or self.base

    def fit(self, case: StepCase) -> StepCase:
        """The nearest case that the target takes. No group is left empty."""
        tensors = sorted(enumerate(case.tensors), key=lambda pair: pair[1].group)
        used = sorted({each.group for each in case.tensors})
        groups = self._groups([case.groups[index] for index in used])
        moved = {old: new for new, (old, _) in enumerate(tensors)}
        is_varied = case.window > 1 and "accumulation" in self.features
        window = case.window if is_varied else self.window
        features = self.features - (_NOT_IN_A_WINDOW if window > 1 else set())
        return replace(
            case,
            window=window,
            groups=groups,
            tensors=tuple(
                replace(
                    each,
                    shape=self._shape(each.shape, case.period),
                    group=min(used.index(each.group), len(groups) - 1),
                    layouts=fit_layouts(each.layouts, features),
                    dtype=each.dtype if "mixed-dtypes" in features else None,
                )
                for _, each in tensors
            ),
            steps=tuple(self._step(each, moved, features) for each in case.steps),
            start=case.start if "late-states" in features else 0,
        )

    def _shape(self, shape: Shape, period: int) -> Shape:
        """A large tensor that repeats no pattern is made for the compiled bounds and the noise."""
        if self.rule.is_elementwise or period >= math.prod(shape) > MOST_REDUCED:
            return fit_shape(self.rule, shape)
        if math.prod(shape) > MOST_REDUCED:
            shape = (MOST_REDUCED,) if len(shape) == 1 else (65, 63)
        shape = fit_shape(self.rule, shape)
        while math.prod(shape) > 1 and self.rule.work(shape) > MOST_REDUCED:
            at = shape.index(max(shape))  # a matrix product has more terms than elements
            shape = (*shape[:at], (shape[at] + 1) // 2, *shape[at + 1 :])
        return shape

    def _groups(self, wanted: list[Options]) -> tuple[Options, ...]:
        first, *others = map(self.options, wanted)
        if "groups" not in self.features:
            return (first,)
        mixed = ({**first, **{name: each[name] for name in self.per_group}} for each in others)
        return (first, *(first if self.rule.options.conflict(each) else each for each in mixed))

    def _step(self, step: Step, moved: Mapping[int, int], features: frozenset[str]) -> Step:
        absent = frozenset(moved[each] for each in step.absent if each in moved)
        sets_rate = "rate-changes" in features and "lr" in self.per_group
        return replace(
            step,
            absent=absent if "absent-gradients" in features else frozenset(),
            rate=step.rate if sets_rate and step.rate in self.varied["lr"] else None,
            reload=step.reload and "reloads" in features,
            evaluate=step.evaluate and "modes" in features and bool(self.rule.modes),
        )


def accepted_values(
    rule: Rule, bases: list[Options], names: list[str], accepts: Callable[[Options], bool]
) -> dict[str, tuple[Any, ...]]:
    """For each of `names`, the values that `accepts` takes beside at least one of the bases."""
    every = {name: choices(rule, name) for name in names}

    def is_taken(name: str, value: Any) -> bool:
        others = {other: values for other, values in every.items() if other != name}
        trials = (without_conflict(rule, {**base, name: value}, others) for base in bases)
        return any(trial is not None and accepts(trial) for trial in trials)

    return {name: tuple(x for x in values if is_taken(name, x)) for name, values in every.items()}
