"""Judges a step on tensors that are not plain arrays: quantised state, and sparse tensors.

Reading one takes arithmetic: a code is decoded, and the terms at one index are added up. So such an
input is known only to within a radius, and the rule's bound is worked out from all that it can be.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property, lru_cache, partial
from typing import Any

import numpy as np

from truestep.bounds.compiled.leaves import raw
from truestep.bounds.compiled.nodes import Node, condition, real
from truestep.bounds.compiled.programs import Named, Program, flat_slice, working_at
from truestep.bounds.expected import Expected
from truestep.bounds.overriding import Unsupported
from truestep.core.subnormals import keeping_subnormals
from truestep.judge.arrays import Array, floats
from truestep.judge.elements import Sample
from truestep.judge.encoded import Enclosure, Encoded, EncodingJudge
from truestep.judge.large_elements import most_interpreted
from truestep.judge.rounded_stores import Traced
from truestep.judge.sparse import SIZE, TERMS, judge_stored, radii
from truestep.judge.steps import Observed, Oracle, StepQuery, VisibleJudge
from truestep.spec.arithmetic.expression import Expression, nodes_of, substituted, variable
from truestep.spec.arithmetic.forms import between
from truestep.spec.optim.compensation import COMPENSATION

RADIUS = ".radius"  # after the name of an input
_PIECE = 2**15  # elements whose codes are judged at a time, so that they stay in the cache


@dataclass(frozen=True)
class StoredSample(Sample):
    """The inputs and the outputs hold the decoded values of the buffers that are named here."""

    read: Mapping[str, Encoded] = field(default_factory=dict)
    written: Mapping[str, Encoded] = field(default_factory=dict)


@dataclass
class StoredJudge(VisibleJudge):
    """As its base for plain arrays."""

    @keeping_subnormals()
    def judge(self, observed: Observed) -> None:
        whole = []
        for query, sample in observed:
            if query.rule.switches.get("unstored") == "kept" and "grad" + TERMS in sample.inputs:
                judge_stored(query, sample, partial(self._judge_one, query))
            else:
                whole.append((query, sample))
        self._judge_all(whole)

    def _judge_one(self, query: StepQuery, sample: Sample) -> None:
        self._judge_all([(query, sample)])

    def _judge_all(self, observed: Observed) -> None:
        alike = defaultdict[Any, list[Any]](list)
        for query, sample in observed:
            sample = self._with_radii(query, sample)
            written = sample.written if isinstance(sample, StoredSample) else {}
            forms = [(name, each.dtype) for name, each in sample.inputs.items() if written]
            shape = sample.shape if written and query.rule.may_read_shape else None
            alike[query, shape, (*sample.inputs,), (*written,), *forms].append(sample)
        for (query, _, inputs, written, *_), samples in alike.items():
            has_radii = any(name.endswith(RADIUS) for name in inputs)
            oracle = _Widening(**vars(self.oracle)) if has_radii else self.oracle
            plain = VisibleJudge(oracle, self.tally, self.period, self.measures)
            plain.judge([(query, _without(each, written)) for each in samples])
            if written:
                with np.errstate(all="ignore"):
                    self._judge_encodings(oracle, query.about(samples[0].shape), samples)

    def _with_radii(self, query: StepQuery, sample: Sample) -> Sample:
        """In place of what a sparse input has beside its sum."""
        found = radii(query, sample.inputs, assumed := self.oracle.assumptions)
        for name, each in sample.read.items() if isinstance(sample, StoredSample) else ():
            if (radius := each.radius(assumed)) is not None:
                found[name] = radius.reshape(sample.shape)
        inputs = {k: x for k, x in sample.inputs.items() if not k.endswith((TERMS, SIZE))}
        return replace(sample, inputs=inputs | {k + RADIUS: x for k, x in found.items()})

    def _judge_encodings(
        self, oracle: Oracle, query: StepQuery, samples: Sequence[StoredSample]
    ) -> None:
        moments, squares = _Moments(oracle, query, samples), query.rule.squares
        for sample in samples:
            judges = {
                name: EncodingJudge(
                    name,
                    new,
                    sample,
                    oracle.assumptions,
                    name in squares,
                    self.tally,
                    self.measures,
                )
                for name, new in sample.written.items()
            }
            for piece, inputs, found in moments.of(sample):
                for name in filter(found.__contains__, judges):
                    judges[name].add(piece, found[name], inputs)
            for each in judges.values():
                each.finish()


def _without(sample: Sample, names: Collection[str]) -> Sample:
    outputs = {name: each for name, each in sample.outputs.items() if name not in names}
    return replace(sample, outputs=outputs) if names else sample


class _Widening(Oracle):
    """An input that has a radius beside it may be anything within that."""

    def trace(self, query: StepQuery, inputs: Mapping[str, Any]) -> tuple[StepQuery, Traced]:
        asked, traced = super().trace(query, inputs)
        names = frozenset(name for name in inputs if name + RADIUS in inputs)
        return asked, _widened(tuple(traced.items()), names)


@lru_cache(maxsize=64)
def _widened(traced: tuple[tuple[str, Expression], ...], names: frozenset[str]) -> Traced:
    read = (x for x in nodes_of(dict(traced).values()) if x.primitive == "variable")
    radii = {x: variable(x.attribute + RADIUS, x.shape) for x in read if x.attribute in names}
    return substituted(dict(traced), {x: between(x, x - r, x + r) for x, r in radii.items()})


class _Moments:
    """The bounds of the new buffers as doubles, for samples with the same names and dtypes."""

    def __init__(self, oracle: Oracle, query: StepQuery, samples: Sequence[Sample]) -> None:
        self._oracle, self._query, self._samples = oracle, query, samples

    def of(self, sample: Sample) -> Iterator[tuple[slice, dict[str, Array], dict[str, Enclosure]]]:
        size = math.prod(sample.shape)
        length = size if self._query.couples else _PIECE
        for start in range(0, size, length):
            stop = min(start + length, size)
            inputs = {name: flat_slice(x, start, stop) for name, x in sample.inputs.items()}
            yield slice(start, stop), inputs, (self._compiled or self._interpreted)(inputs)

    def _expected(self, inputs: Mapping[str, Any]) -> dict[str, Expected]:
        """Of the plain ones too, since one buffer may be read back from its store by another."""
        names = self._query.rule.buffers.keys() - {COMPENSATION}
        return self._oracle.expect_as_held(self._query, inputs, names)

    def _interpreted(self, inputs: Mapping[str, Array]) -> dict[str, Enclosure]:
        given = {name: floats(each) for name, each in inputs.items()}
        expected = self._expected(
            self._query.in_own_shapes(given) if self._query.couples else given
        )
        return {name: Enclosure(*map(np.ravel, x.doubles())) for name, x in expected.items()}

    @cached_property
    def _compiled(self) -> Callable[[Mapping[str, Array]], dict[str, Enclosure]] | None:
        assumed, size = self._oracle.assumptions, sum(math.prod(x.shape) for x in self._samples)
        if self._query.couples or size <= most_interpreted(replace(assumed, rounding="nearest")):
            return None

        def run(inputs: Mapping[str, Array]) -> dict[str, Enclosure]:
            found, results = {}, iter(program.run(inputs, len(inputs["param"])))
            for name in expected:
                true, less_low, high, is_bounded = (next(results) for _ in range(4))
                ends = true, -less_low, high
                found[name] = Enclosure(
                    *(ends if is_bounded.all() else np.where(is_bounded, ends, np.nan))
                )
            return found

        with working_at(assumed.storage.precision), suppress(Unsupported):
            named = self._samples[0].inputs.items()
            expected = self._expected({name: raw(Named(name, x.dtype)) for name, x in named})
            roots: list[Node] = []
            for each in expected.values():
                low, high = real(each.allowed.low), real(each.allowed.high)
                roots += [real(each.true.low), -low, high, condition(each.allowed.is_bounded)]
            program = Program(roots, brief=True)
            return run
        return None
