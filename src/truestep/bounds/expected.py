"""What a result should be: its true value and its bound, by the fastest engine that can tell."""

from collections.abc import Callable, Hashable, Mapping
from contextlib import suppress
from functools import lru_cache, partial, reduce
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np
from gmpy2 import mpfr
from numpy.typing import NDArray

from truestep.bounds.bounded import bound, given
from truestep.bounds.interpreted.engine import Enclosed, Engine, engines_for
from truestep.bounds.interpreted.stored import enclosed
from truestep.bounds.interval import ZERO, Interval, greater, lesser, points, upward, where
from truestep.bounds.overriding import Unsupported, overridable
from truestep.bounds.rounding import rounding_to
from truestep.bounds.truth import exact_truth
from truestep.core.errors import TruestepError
from truestep.core.lru_cache import LruCache
from truestep.core.profiles import Assumptions
from truestep.core.shapes import Shape
from truestep.core.subnormals import keeping_subnormals
from truestep.spec.arithmetic.arrays import find_repeats
from truestep.spec.arithmetic.enclosure import Enclosure
from truestep.spec.arithmetic.expression import Expression, nodes_of

Answer = TypeVar("Answer")
Floats = NDArray[np.float64]
MISSED_TRUTH = "a bound misses the true value; this is a bug in truestep"
_MOST_KEPT = 256  # elements
_DEEPEST = 16


class Measures(NamedTuple):
    """One double of each kind for each element. All are 0 where the element is undecided."""

    error: NDArray[np.float64]  # how far the result is from the true value
    room: NDArray[np.float64]  # how far the farther end of the bound is
    size: NDArray[np.float64]  # the true value or its change, or 0 if both would underflow


class Outcomes(NamedTuple):
    """What a bound says of each element of a result."""

    is_bounded: Any
    is_open: Any  # outside the bound, or else left to the exact arithmetic
    changing: Any  # the true value differs from the one before
    telling: Any  # and the bound excludes that one
    measures: Measures
    # The truth is not known well enough to tell whether it changes; and, of those, whether it is 0.
    # A faint element has the greatest size that it can have, and so counts against a pass.
    is_unsure: Any = np.False_
    is_faint: Any = np.False_


class Expected:
    """One output's true value, as an enclosure, and the interval that a result must lie in.

    A true value up to the size `underflow` may be stored as zero.
    """

    _enclosed: Enclosed | None = None

    def __init__(self, true: Interval, allowed: Interval, underflow: float = 0.0) -> None:
        self.true, self.allowed, self.underflow = true, allowed, underflow

    @property
    def shape(self) -> Shape:
        return tuple(self.true.low.shape)

    @property
    def is_bounded(self) -> Any:
        return self.allowed.is_bounded

    def undecided_unless(self, condition: Any) -> "Expected":
        return Expected(self.true, self.allowed.undecided_unless(condition), self.underflow)

    def take(self, indices: Any) -> "Expected":
        true, allowed = (x.rearranged(lambda a: a[indices, ...]) for x in (self.true, self.allowed))
        return Expected(true, allowed, self.underflow)

    def enclosed(self, engine: Engine) -> Enclosed | None:
        """As an input of that engine."""
        if self._enclosed is None:
            both = (engine.enclosing(each.rearranged()) for each in (self.true, self.allowed))
            self._enclosed = Enclosed(engine, *both)
        return self._enclosed

    def least_true(self) -> Floats:
        """The number nearest to 0 that the truth can be, or NaN where it is undefined."""
        low, high, is_defined = self._true_ends()
        return np.where(is_defined, np.clip(0, low, high), np.nan)

    def doubles(self) -> list[Floats]:
        """About the truth and the ends of the bound, or NaN where there is none."""
        ends = self.least_true(), *self._allowed_ends()
        return [np.where(self.is_bounded, each.astype(float), np.nan) for each in ends]

    def _allowed_ends(self) -> Any:
        return self.allowed.low, self.allowed.high

    def _true_ends(self) -> Any:
        return self.true.low.astype(float), self.true.high.astype(float), self.true.is_bounded

    def exact(self) -> "Expected":
        return self

    def outer(self) -> "Expected":
        """With the interpreter's bound in place of the exact one, for a first look."""
        return self

    def outcomes(self, got: Floats, before: Any) -> Outcomes:
        """`before` is what "no change" would leave: the previous value, or zero for an op."""
        is_bounded = np.broadcast_to(self.allowed.is_bounded, got.shape)
        with upward():
            numbers = np.frompyfunc(mpfr, 1, 1)(got) if got.dtype != object else got
            *flags, error, room, size = _compared(self.true, self.allowed, numbers, before)
        is_inside, changing, telling = (np.broadcast_to(each, got.shape) for each in flags)
        error, room, size = (np.where(is_bounded, x, 0).astype(float) for x in (error, room, size))
        measures = Measures(error, room, np.where(size > self.underflow, size, 0))
        return Outcomes(is_bounded, is_bounded & ~is_inside, changing, telling, measures)


def _compared(true: Interval, allowed: Interval, got: Any, before: Any) -> list[Any]:
    """Whether it is inside, changing and telling; and its error, room and least possible size."""
    changing = (before < true.low) | (before > true.high)
    sizes = (true.low, -true.high, true.low - before, before - true.high)
    return [
        (allowed.low <= got) & (got <= allowed.high),
        changing,
        allowed.is_bounded & changing & ((before < allowed.low) | (before > allowed.high)),
        abs(got - true.low),
        greater(allowed.high - true.low, true.low - allowed.low),
        reduce(greater, sizes, ZERO),
    ]


class _Later(Generic[Answer]):
    """An answer that is worked out when it is first asked for. It then lets go of its inputs."""

    def __init__(self, work_out: Callable[[], Answer]) -> None:
        self._work_out: Callable[[], Answer] | None = work_out

    def __call__(self) -> Answer:
        if work_out := self._work_out:
            self._answer, self._work_out = work_out(), None
        return self._answer


class Deferred(Expected):
    """Results are judged by the interpreter's bound, which encloses the exact one.

    The exact one is worked out for a failure, for what the interpreter's numbers are too coarse to
    tell, and for whoever reads `true` or `allowed`.
    """

    def __init__(
        self, fast: _Later[Enclosed | None], exact: _Later[Expected], depth: int = 0
    ) -> None:
        self.fast, self._exact = fast, exact
        self.depth = depth  # how many earlier bounds the exact one would have to work out first

    def exact(self) -> Expected:
        return self._exact()

    def __getattr__(self, name: str) -> Any:
        return getattr(self.exact(), name)

    @property
    def shape(self) -> Shape:
        return tuple(fast.true.shape[1:]) if (fast := self.fast()) else self.exact().shape

    @property
    def is_bounded(self) -> Any:
        return fast.allowed[2] != 0 if (fast := self.fast()) else self.exact().is_bounded

    def undecided_unless(self, condition: Any) -> Expected:
        def narrowed(fast: Enclosed) -> Enclosed:
            low, high, is_bounded = fast.allowed
            return fast._replace(allowed=np.stack([low, high, is_bounded * condition]))

        if np.all(condition):
            return self
        return self._derived(narrowed, lambda exact: exact.undecided_unless(condition))

    def take(self, indices: Any) -> Expected:
        return self._derived(
            lambda fast: Enclosed(fast.engine, fast.true[:, indices], fast.allowed[:, indices]),
            lambda exact: exact.take(indices),
        )

    def enclosed(self, engine: Engine) -> Enclosed | None:
        return self.fast()

    def outer(self) -> Expected:
        if (fast := self.fast()) is None:
            return self.exact()
        allowed, underflow = fast.engine.interval(fast.allowed), underflow_of(fast.engine.assumed)
        both = _Later(lambda: Expected(fast.engine.interval(fast.true), allowed, underflow))
        outer = Deferred(self.fast, both)
        outer.allowed = allowed
        return outer

    def _allowed_ends(self) -> Any:
        return fast.allowed[:2] if (fast := self.fast()) else super()._allowed_ends()

    def _true_ends(self) -> Any:
        """The interpreter's, unless they have lost most of the values."""
        if fast := self.fast():
            low, high, is_defined = ends = fast.true.astype(float)
            is_lost = (is_defined != 0) & (high - low > np.minimum(abs(low), abs(high)) / 16)
            if 2 * np.count_nonzero(is_lost) <= is_lost.size:
                return ends
        return super()._true_ends()

    def _derived(
        self, fast: Callable[[Enclosed], Enclosed], exact: Callable[[Expected], Expected]
    ) -> Expected:
        return Deferred(
            _Later(lambda: (own := self.fast()) and fast(own)),
            _Later(lambda: exact(self.exact())),
            self.depth + 1,
        )

    def outcomes(self, got: Floats, before: Any) -> Outcomes:
        is_double = isinstance(before, np.ndarray) or float(before) == before  # 1/10 is not
        if got.dtype == object or not is_double or not (fast := self.fast()):
            return super().outcomes(got, before)
        seen = np.empty((3, *got.shape), fast.engine.dtype)
        seen[0], seen[1:] = got, before if isinstance(before, np.ndarray) else float(before)
        operands = [fast.true, fast.allowed, seen]
        found = fast.engine.each("outcomes", _outcomes, operands, got.shape)
        with np.errstate(all="ignore"):
            lengths = found[6:].astype(float)
        flags = found[:6] != 0
        measures = Measures(lengths[0, ...], lengths[1, ...], lengths[2, ...])
        return Outcomes._make([*(flags[at, ...] for at in range(4)), measures, flags[4], flags[5]])


def _outcomes(engine: Engine, true: Interval, allowed: Interval, seen: Interval) -> list[Any]:
    """An element is left open if it is outside the bound, or so near an end that outward rounding
    may have taken it in. So is one whose truth is not known well enough to measure from."""
    got, before, underflow = seen.low, seen.high, mpfr(underflow_of(engine.assumed))
    is_bounded, is_defined = allowed.is_bounded, true.is_bounded
    true = Interval(
        where(is_bounded, greater(true.low, allowed.low), true.low),
        where(is_bounded, lesser(true.high, allowed.high), true.high),
    )
    is_inside, changing, telling, error, room, size = _compared(true, allowed, got, before)
    margin = (allowed.high - allowed.low) * mpfr(engine.machine.kind.margin)
    is_clear = is_inside & is_defined & (true.low <= true.high) & (true.high - true.low <= margin)
    # An end at 0 is where a sign is kept, and was not rounded. A point has no margin.
    for end, gap in ((allowed.low, got - allowed.low), (allowed.high, allowed.high - got)):
        is_clear &= (end == 0) | (gap >= margin)
    is_unsure = is_bounded & ~changing & (true.low < true.high)
    is_faint = is_unsure & (size <= underflow) & (true.magnitude() > underflow)
    size = where(is_faint, true.magnitude(), where(size > underflow, size, ZERO))
    return [
        *(is_bounded, is_bounded & ~is_clear, changing & is_defined, telling, is_unsure, is_faint),
        *(where(is_bounded, each, ZERO) for each in (error, room, size)),
    ]


@lru_cache(maxsize=256)
def underflow_of(assumptions: Assumptions) -> float:
    format = assumptions.result_format
    return 2 * float(rounding_to(format, assumptions.flushes(format)).absolute)


_Inputs = Mapping[str, Floats | Expected]
# A small case comes again for each target of a row.
_expectations: LruCache[dict[str, Expected]] = LruCache(512)


@overridable
def expect(
    outputs: Mapping[str, Expression],
    inputs: _Inputs,
    assumptions: Assumptions,
    first_forms: bool = False,
) -> dict[str, Expected]:
    """What each output should be. An input that cannot be seen is an earlier step's `Expected`.

    With `first_forms`, the bounds are those of the most accurate forms alone.
    """
    case = _case(outputs, inputs)
    work_out = partial(_deferred, dict(outputs), inputs, assumptions, first_forms)
    return dict(_expectations.get(case and (case, assumptions, first_forms), work_out))


def _case(outputs: Mapping[str, Expression], inputs: _Inputs) -> Hashable | None:
    """What tells a small case from any other."""
    arrays = {name: x for name, x in inputs.items() if isinstance(x, np.ndarray)}
    if len(arrays) < len(inputs) or any(x.size > _MOST_KEPT for x in arrays.values()):
        return None
    return *outputs.items(), *((name, each.tobytes()) for name, each in arrays.items())


def _held(value: Floats | Expected) -> Floats | Expected:
    """An array may be overwritten later. A bound that was carried far goes on as its outer one."""
    if isinstance(value, Expected):
        return value.outer() if isinstance(value, Deferred) and value.depth > _DEEPEST else value
    return np.array(value)


def _deferred(
    outputs: Mapping[str, Expression], given: _Inputs, assumptions: Assumptions, first_forms: bool
) -> dict[str, Expected]:
    inputs = {name: _held(each) for name, each in given.items()}
    exactly = partial(expect_exactly, outputs, inputs, assumptions, first_forms)
    carried = {name: each for name, each in inputs.items() if isinstance(each, Expected)}
    arrays: dict[str, Any] = {name: x for name, x in inputs.items() if name not in carried}
    depth = max((x.depth + 1 for x in carried.values() if isinstance(x, Deferred)), default=0)
    if not inputs or any(each.dtype != np.float64 for each in arrays.values()):
        return exactly()

    @keeping_subnormals()
    def quickly() -> list[Enclosed] | None:
        for engine in engines_for(assumptions):
            known: dict[str, Any] = {name: x.enclosed(engine) for name, x in carried.items()}
            with suppress(Unsupported):
                if all(known.values()):
                    return enclosed(
                        engine, tuple(outputs.values()), {**arrays, **known}, first_forms
                    )
        return None

    fast, exact = _Later(quickly), _Later(exactly)

    def alone(name: str) -> Expected:
        """One output may cost far less than all. Its bound depends only on those that it reads."""
        if len(outputs) == 1 or len({*outputs.values()} & {*nodes_of([outputs[name]])}) > 1:
            return exact()[name]
        return expect_exactly({name: outputs[name]}, inputs, assumptions, first_forms)[name]

    def one(at: int, name: str) -> Deferred:
        own = _Later(lambda: every[at] if (every := fast()) else None)
        return Deferred(own, _Later(partial(alone, name)), depth)

    return {name: one(at, name) for at, name in enumerate(outputs)}


@keeping_subnormals()
def expect_exactly(
    outputs: Mapping[str, Expression],
    inputs: _Inputs,
    assumptions: Assumptions,
    first_forms: bool = False,
) -> dict[str, Expected]:
    nodes = list(outputs.values())
    read = {name: _input(each, assumptions) for name, each in inputs.items()}
    intervals, values = ({name: x[part] for name, x in read.items()} for part in (0, 1))
    allowed = bound(nodes, intervals, assumptions, first_forms)
    found = zip(outputs, exact_truth(nodes, values), allowed, strict=True)
    return {name: _pair(true, x, underflow_of(assumptions)) for name, true, x in found}


def _input(values: Floats | Expected, assumptions: Assumptions) -> tuple[Interval, Any]:
    """For the bounded and the exact arithmetic. Values that repeat become one object."""
    if isinstance(values, Expected):
        return values.allowed, np.frompyfunc(Enclosure, 2, 1)(values.true.low, values.true.high)
    repeats = find_repeats([values], values.shape)
    distinct = repeats.pick(values) if repeats else values
    with upward():
        interval = given(points(distinct), assumptions)
    if repeats is None:
        return interval, values
    return interval.rearranged(repeats.spread), repeats.spread(distinct.astype(object))


def _pair(true: Interval, allowed: Interval, underflow: float) -> Expected:
    with upward():
        agree = (true.high >= allowed.low) & (true.low <= allowed.high)
    # The two arithmetics share no step, so this catches a fault in either before it is a verdict.
    if np.any(allowed.is_bounded & ~agree):
        raise TruestepError(MISSED_TRUTH)
    return Expected(true, allowed, underflow)
