"""Adds cases to an op's row if its target takes only some sizes: fitting mostly gives the least."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import islice

from truestep.adapters.axes import lengths_of, twin_of, with_lengths
from truestep.adapters.inputs.cases import OpCase
from truestep.suite.inputs.large_cases import tiled_cases
from truestep.suite.inputs.op_cases import for_op
from truestep.suite.inputs.smaller import smaller_numbers
from truestep.suite.op_row import OpRow


class SizedOpRow(OpRow):
    def _fixed_cases(self) -> Iterable[OpCase]:
        """The first case is repeated at other sizes, with each choice of attributes."""
        fixed = list(super()._fixed_cases())
        yield from fixed
        for case in fixed:
            is_plain = set(case.layouts) <= {"contiguous"} and not case.frozen
            if is_plain and case.shapes == fixed[0].shapes and case.values in ("small", "normal"):
                for name, admitted in self._target.sizes.items():
                    yield from self._at(case, name, admitted.samples)

    def _costly_cases(self) -> Iterable[OpCase]:
        """A kernel often has other tiles for each size of a list."""
        yield from super()._costly_cases()
        for case in self._fitted(islice(tiled_cases(self._op), 2)):
            for name, admitted in self._target.sizes.items():
                yield from self._at(case, name, admitted.values if admitted.is_listed else ())

    def _simpler(self, case: OpCase) -> Iterable[OpCase]:
        """Fitting gives several axes one length, so they must be told apart by name to shrink."""
        yield from super()._simpler(case)
        is_sized = self._target.sizes and not self._is_huge(case)
        for name, length in lengths_of(self._op, case).items() if is_sized else ():
            yield from self._at(case, name, smaller_numbers(length)[1:], is_twinned=False)

    def _at(
        self, case: OpCase, name: str, lengths: Sequence[int], is_twinned: bool = True
    ) -> Iterator[OpCase]:
        op, own = self._op, lengths_of(self._op, case)
        twin = twin_of(op, name)
        names = [name, twin] if is_twinned and twin and own[twin] == own[name] else [name]
        others = (dict.fromkeys(names, each) for each in lengths if each != own[name])
        return self._fitted(filter(None, (for_op(with_lengths(op, case, x), op) for x in others)))
