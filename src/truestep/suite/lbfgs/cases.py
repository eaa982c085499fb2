"""The objectives, and the runs that a target is put through: fixed, drawn and simpler ones.

An objective gives a loss and its gradient in Python floats. A reproduction quotes it whole, so none
uses an import or another of them. Most have their minimum at 0, where a step stays large beside the
rounding of the point.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import lru_cache
from typing import Any

from hypothesis import strategies as st

from truestep.core.options import LBFGS, Options
from truestep.core.shapes import Shape
from truestep.suite.inputs.strategies import examples


def bowl(x: list[float]) -> tuple[float, list[float]]:
    grad = [(i % 4 + 1) * v / 2 + sum(x) / 8 for i, v in enumerate(x)]
    return sum(v * g for v, g in zip(x, grad, strict=True)) / 2, grad


def valley(x: list[float]) -> tuple[float, list[float]]:
    grad = [8 ** (i % 4) * v / 16 for i, v in enumerate(x)]
    return sum(v * g for v, g in zip(x, grad, strict=True)) / 2, grad


def parabola(x: list[float]) -> tuple[float, list[float]]:
    return sum(8 * v * v for v in x), [16 * v for v in x]


def rosenbrock(x: list[float]) -> tuple[float, list[float]]:
    loss, grad = sum((1 - v) * (1 - v) for v in x), [2 * (v - 1) for v in x]
    for i in range(len(x) - 1):
        gap = x[i + 1] - x[i] * x[i]
        loss += 100 * gap * gap
        grad[i] -= 400 * gap * x[i]
        grad[i + 1] += 200 * gap
    return loss, grad


def wells(x: list[float]) -> tuple[float, list[float]]:
    return sum((v * v / 16 - 2) * v * v / 4 for v in x), [(v * v / 16 - 1) * v for v in x]


def plane(x: list[float]) -> tuple[float, list[float]]:
    grad = [(i % 3 + 1) / 16 for i in range(len(x))]
    return sum(v * g for v, g in zip(x, grad, strict=True)), grad


def plateau(x: list[float]) -> tuple[float, list[float]]:
    grad = [v - max(-0.5, min(v, 0.5)) for v in x]
    return sum(g * g for g in grad) / 2, grad


def flat(x: list[float]) -> tuple[float, list[float]]:
    return 1.0, [0.0] * len(x)


def kinks(x: list[float]) -> tuple[float, list[float]]:
    return sum(map(abs, x)), [1.0 if v >= 0 else -1.0 for v in x]


def ledge(x: list[float]) -> tuple[float, list[float]]:
    # Far out it is level, and higher than near 0.
    loss = sum(v * v / (1 + v * v) for v in x)
    return loss, [2 * v / (1 + v * v) / (1 + v * v) for v in x]


def nan_outside(x: list[float]) -> tuple[float, list[float]]:
    if all(abs(v) <= 2 for v in x):
        return sum(v * v for v in x), [2 * v for v in x]
    return float("nan"), [float("nan")] * len(x)


def infinite_outside(x: list[float]) -> tuple[float, list[float]]:
    is_inside = all(abs(v) <= 2 for v in x)
    return sum(v * v for v in x) if is_inside else float("inf"), [2 * v for v in x]


def nan_gradient_outside(x: list[float]) -> tuple[float, list[float]]:
    return sum(x), [1.0 if abs(v) <= 2 else float("nan") for v in x]


FINITE = (bowl, parabola, valley, rosenbrock, wells, plane, plateau, flat, kinks, ledge)
NOT_FINITE = (nan_outside, infinite_outside, nan_gradient_outside)
OBJECTIVES = {each.__name__: each for each in (*FINITE, *NOT_FINITE)}


GENERATED_CASES = 12
START = (1.5, -0.75, 0.5, -1.25, 0.875)

_NO_TOLERANCE = {"tolerance_grad": 0.0, "tolerance_change": 0.0}
_AMPLE = 50  # evaluations, which no short run uses up


@dataclass(frozen=True)
class LbfgsCase:
    objective: str
    options: Options = field(default_factory=dict)
    calls: int = 1
    shapes: tuple[Shape, ...] = ((3,),)
    start: tuple[float, ...] = START  # repeated to fill the tensors
    # The exponents of the powers of two that scale the objective and the starting point.
    loss_scale: int = 0
    start_scale: int = 0
    unused: int | None = None  # the tensor that gets no gradient
    layout: str = "contiguous"

    @property
    def sizes(self) -> list[int]:
        return [math.prod(each) for each in self.shapes]


def _case(objective: str, iterations: int, calls: int = 1, /, **settings: Any) -> LbfgsCase:
    options = {name: settings.pop(name) for name in LBFGS.options if name in settings}
    return LbfgsCase(
        objective, {"max_iter": iterations, "max_eval": _AMPLE, **options}, calls, **settings
    )


def fixed_cases() -> Iterator[LbfgsCase]:
    """The ordinary come first, since a row ends at its first failure."""
    yield _case("bowl", 1, 4, lr=0.5, history_size=2)  # the state is seen after each iteration
    yield _case("bowl", 5, history_size=2)
    yield _case("bowl", 2, 2, lr=0.25, loss_scale=-2, shapes=((2, 1), (), (0,), (2,)))
    yield _case("bowl", 3, shapes=((2,), (2,), (1,)), unused=1, history_size=1)
    # Long steps near 0 leave two pairs a telling bound even in 16 bits.
    for objective, lr in (("bowl", 1.0), ("bowl", 2.0), ("valley", 2.0)):
        yield _case(objective, 1, 3, shapes=((2,),), start=(0.25, 0.5), lr=lr)
    yield _case("valley", 4, shapes=((4,),), lr=0.5)
    yield _case("rosenbrock", 4, shapes=((2,),), start=(-1.25, 1.0), loss_scale=-4)
    yield _case("wells", 3, start_scale=-2, lr=0.5)  # y·s < 0
    yield _case("wells", 4, shapes=((2,),), start=(4.25, 0.5))  # between two that are not
    yield _case("ledge", 2, shapes=((1,),), start=(0.5,), lr=16.0)  # level, but no lower
    yield _case("bowl", 2, lr=2.0**-6)  # lower, but no more level
    yield _case("parabola", 1, shapes=((1,),), start=(0.5,), lr=31 / 32)  # past the minimum
    yield _case("bowl", 3, start_scale=-14, **_NO_TOLERANCE)  # y·s is just above 10⁻¹⁰
    yield _case("bowl", 3, start_scale=-20, **_NO_TOLERANCE)  # and just below it
    yield _case("bowl", 3, loss_scale=20, start_scale=4)
    yield _case("bowl", 2, loss_scale=-10, **_NO_TOLERANCE)
    yield from _stopping_cases()
    yield LbfgsCase("bowl", shapes=((2,),))
    yield _case("kinks", 2, shapes=((2,),), max_eval=30)  # no length meets both conditions
    yield _case("plane", 2, shapes=((2,),), max_eval=4)  # y = 0, and no minimum
    yield _case("parabola", 1, shapes=((1,),), start=(0.125,), max_eval=None)  # a small budget
    yield _case("bowl", 2, shapes=((2, 2),), layout="transposed")
    for each in NOT_FINITE:
        yield _case(each.__name__, 3, shapes=((2,),), lr=8.0)
        yield _case(each.__name__, 2, shapes=((2,),), lr=8.0, max_eval=2)


def _stopping_cases() -> Iterator[LbfgsCase]:
    """In each, one test alone ends the call."""
    yield _case("flat", 2, 2, **_NO_TOLERANCE)
    yield _case("plateau", 3, 2, shapes=((1,),), **_NO_TOLERANCE)
    yield _case("bowl", 6, lr=0.5, max_eval=3)
    yield _case("bowl", 6, lr=0.5, tolerance_grad=0.625)
    yield _case("bowl", 2, tolerance_grad=2.0)
    yield _case("bowl", 2, 2, tolerance_change=8.0)  # g·d
    yield _case("bowl", 4, loss_scale=5, tolerance_change=0.75)  # the step
    low = {"shapes": ((1,),), "start": (0.5,), "loss_scale": -5}
    yield _case("parabola", 3, lr=0.5, tolerance_change=3 / 64, **low)  # the loss


_CHOICES: dict[str, tuple[Any, ...]] = {
    "lr": (1.0, 0.5, 0.1, 1.0, 3.0),
    "max_iter": (1, 2, 3, 4),
    "max_eval": (_AMPLE, None, 1, 3, 6),
    "tolerance_grad": (1e-7, 0.0, 0.125),
    "tolerance_change": (1e-9, 0.0, 2.0**-6),
    "history_size": (100, 1, 2, 3),
}


@lru_cache(maxsize=64)
def generated_cases(seed: int) -> list[LbfgsCase]:
    shapes = st.sampled_from(((2,), (3,), (), (1,), (2, 2), (5,), (1, 3)))
    scales = st.sampled_from((0, 0, 0, -3, 3, -12, 12, -40, 40))
    values = st.sampled_from([each / 16 for each in range(-31, 32, 2)] + [0.0, 0.1, -1 / 3])
    strategy = st.builds(
        LbfgsCase,
        objective=st.sampled_from(list(OBJECTIVES)),
        options=st.fixed_dictionaries({name: st.sampled_from(x) for name, x in _CHOICES.items()}),
        calls=st.integers(1, 2),
        shapes=st.lists(shapes, min_size=1, max_size=3).map(tuple),
        start=st.tuples(*[values] * 5),
        loss_scale=scales,
        start_scale=scales,
        unused=st.sampled_from((None, None, 0, 1)),
        layout=st.sampled_from(("contiguous", "contiguous", "transposed", "strided")),
    )
    return examples(strategy, GENERATED_CASES, seed)


def simpler_cases(case: LbfgsCase) -> Iterator[LbfgsCase]:
    for calls in range(1, case.calls):
        yield replace(case, calls=calls)
    for count in range(1, min(case.options.get("max_iter", 5), 5)):
        yield replace(case, options={**case.options, "max_iter": count})
    for size in range(1, min(sum(case.sizes), 3) + 1):
        yield replace(case, shapes=((size,),), unused=None)
    plain = LbfgsCase("parabola")
    for name in ("layout", "unused", "loss_scale", "start_scale", "objective"):
        yield replace(case, **{name: getattr(plain, name)})
    for name in case.options:
        if name != "max_iter":
            yield replace(case, options={key: x for key, x in case.options.items() if key != name})
