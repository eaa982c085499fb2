"""The row of gradient accumulation."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from fractions import Fraction
from functools import lru_cache, partial
from typing import ClassVar

from hypothesis import strategies as st

from truestep.adapters.inputs.edge_cases import LARGE
from truestep.bounds.expected import Expected, Floats, expect
from truestep.bounds.verdict import Tally
from truestep.core.options import Options
from truestep.core.profiles import Assumptions
from truestep.core.shapes import Shape
from truestep.judge.arrays import Array, same_values
from truestep.judge.elements import Sample, judge_elements
from truestep.judge.failure import require_real
from truestep.judge.steps import Oracle
from truestep.spec.arithmetic.expression import variable
from truestep.spec.optim.gradients import accumulated
from truestep.suite.inputs.smaller import smaller_numbers, subsets, with_item
from truestep.suite.inputs.strategies import examples
from truestep.suite.loop.base import LoopRow
from truestep.suite.loop.gradients import ASSORTED, PERIOD, Gradients, gradients

_GENERATED = 12

Counts = tuple[int, ...]


@dataclass(frozen=True)
class AccumulationCase:
    grads: Gradients
    windows: tuple[Counts, ...]  # the examples in each micro-batch of each window
    spare: int = 0  # by how many micro-batches even the longest window is short
    ranks: int = 1
    factor: Fraction = Fraction(1)  # a misreading, in which the result is so many times too large

    @property
    def window(self) -> int:
        return max(map(len, self.windows)) + self.spare

    @property
    def own_window(self) -> int:
        """Of each rank."""
        return -(-self.window // self.ranks)


_ONE = Gradients(((1,),), "counting")
PLAIN = AccumulationCase(_ONE, ((1, 1),))
_FIXED = (
    PLAIN,
    AccumulationCase(_ONE, ((1, 3),)),
    AccumulationCase(_ONE, ((2, 2), (2,))),  # a short last window, after a full one
    AccumulationCase(ASSORTED, ((32, 32, 7), (5, 1))),
    AccumulationCase(Gradients(((1,),), "ones", 2.0**14), ((4, 4),)),  # too large a sum for float16
    AccumulationCase(Gradients(((3,),)), ((66000, 4000),)),  # and too large a count
    AccumulationCase(Gradients(((1,),), "ones", 1.0625), ((1,) * 160,)),  # a 16-bit sum drifts
)


class AccumulationRow(LoopRow[AccumulationCase]):
    FAULTS: ClassVar = {
        "the counts are ignored, which gives a mean of means": lambda case: replace(
            case, windows=tuple((1,) * len(each) for each in case.windows)
        ),
        "it is divided by the world size twice": lambda case: replace(
            case, factor=Fraction(1, case.ranks)
        ),
        "it is summed over the ranks, and not averaged": lambda case: replace(
            case, factor=Fraction(case.ranks)
        ),
    }

    def _fixed_cases(self) -> Iterable[AccumulationCase]:
        return map(self._dealt, _FIXED)

    def _costly_cases(self) -> Iterable[AccumulationCase]:
        return [self._dealt(AccumulationCase(Gradients(((LARGE,),)), ((1, 2),)))]

    def _generated_cases(self) -> Iterable[AccumulationCase]:
        return map(self._dealt, _drawn(self._setup.seed))

    def _dealt(self, case: AccumulationCase) -> AccumulationCase:
        ranks = self._target.ranks
        windows = tuple((*each, *[1] * (-len(each) % ranks)) for each in case.windows)
        return replace(case, windows=windows, ranks=ranks)

    def _drive(
        self, case: AccumulationCase, asked: AccumulationCase, oracle: Oracle, tally: Tally
    ) -> None:
        if self._binding.origin.is_class:
            self._construct("accumulator", {"window": case.window})
        first = 0
        for counts, meant in zip(case.windows, asked.windows, strict=True):
            streams, first = range(first, first + len(counts)), first + len(counts)
            batches = [case.grads.arrays(self._format, self._setup.seed, at) for at in streams]
            self._shown = "result"
            expected = partial(_expected, meant, asked.factor, oracle.assumptions)
            for source in self._window(case, batches, counts):
                self._shown = source
                samples = list(_samples(batches, self._arrays(source, len(case.grads.shapes))))
                self._shown = source + "[{}]"
                judge_elements(samples, expected, tally, PERIOD, {})

    def _window(
        self, case: AccumulationCase, batches: Sequence[Sequence[Array]], counts: Counts
    ) -> list[str]:
        """Source text for each rank's result."""
        is_class = self._binding.origin.is_class
        names, given = [f"grads{at}" for at in range(len(counts))], []
        for name, batch, count in zip(names, batches, counts, strict=True):
            given += self._give(name, batch, case.grads)
            if is_class:
                self._run(f"accumulator.add({name}, {count})")
        leading = f"[{', '.join(names)}]", repr(list(counts))
        if case.ranks > 1:
            self._call_on_ranks("accumulate_on_ranks", leading, {"window": case.own_window})
            return [f"result[{rank}]" for rank in range(case.ranks)]
        if is_class:
            self._run("result = accumulator.take()")
        else:
            self._call("result", leading, {"window": case.window})
        if not all(map(same_values, given, (each for batch in batches for each in batch))):
            self._hazards.add("a micro-batch's gradient is overwritten")
        return ["result"]

    def _simpler(self, case: AccumulationCase) -> Iterator[AccumulationCase]:
        return (each for each in self._smaller(case) if each == self._dealt(each))

    def _smaller(self, case: AccumulationCase) -> Iterator[AccumulationCase]:
        windows = case.windows
        for kept in subsets(len(windows)):
            fewer = tuple(windows[at] for at in kept)
            yield replace(case, windows=fewer, spare=case.window - max(map(len, fewer)))
        yield replace(case, spare=0)
        yield from (replace(case, grads=each) for each in case.grads.simpler())
        for at, counts in enumerate(windows):
            yield from (replace(case, windows=with_item(windows, at, x)) for x in _plainer(counts))

    def _described(self, case: AccumulationCase) -> tuple[Sequence[Shape], Options]:
        window = {"window": case.own_window} if "window" in self._binding.arguments else {}
        return case.grads.shapes, {"counts": list(case.windows[-1]), **window}


def _plainer(counts: Counts) -> Iterator[Counts]:
    yield from (counts[:length] for length in smaller_numbers(len(counts))[1:3])
    for at, count in enumerate(counts):
        yield from (with_item(counts, at, each) for each in smaller_numbers(count)[1:3])


def _samples(batches: Sequence[Sequence[Array]], results: Sequence[Array]) -> Iterator[Sample]:
    """The result may be kept in any format, as an optimizer's state may."""
    for tensor, result in enumerate(results):
        require_real(f"result[{tensor}]", result, batches[0][tensor].shape)
        inputs = {f"grads{at}": batch[tensor] for at, batch in enumerate(batches)}
        yield Sample(tensor, result.shape, inputs, {"result": result})


def _expected(
    counts: Counts, factor: Fraction, assumptions: Assumptions, inputs: Mapping[str, Floats]
) -> dict[str, Expected]:
    grads = [variable(name, each.shape) for name, each in inputs.items()]
    mean = accumulated(grads, counts)
    return expect({"result": mean if factor == 1 else mean * factor}, inputs, assumptions)


@lru_cache(maxsize=8)
def _drawn(seed: int) -> list[AccumulationCase]:
    counts = st.lists(st.sampled_from((1, 2, 3, 7, 32, 257)), min_size=1, max_size=4).map(tuple)
    windows = st.lists(counts, min_size=1, max_size=2).map(tuple)
    cases = st.builds(AccumulationCase, gradients, windows, st.integers(0, 2))
    return examples(cases, _GENERATED, seed)
