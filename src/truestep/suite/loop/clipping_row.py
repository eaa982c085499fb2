"""The row of clipping by the global norm."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from fractions import Fraction
from functools import lru_cache, partial
from typing import ClassVar

import numpy as np
from hypothesis import strategies as st

from truestep.adapters.inputs.edge_cases import LARGE
from truestep.adapters.inputs.values import stored
from truestep.bounds.expected import expect
from truestep.bounds.verdict import Tally
from truestep.core.formats import FLOAT32, FLOAT64, Format
from truestep.core.options import Options
from truestep.core.shapes import Shape
from truestep.judge.arrays import Array, floats
from truestep.judge.elements import outside_bound
from truestep.judge.failure import Failure, excuse_mix, require_form
from truestep.judge.steps import Oracle
from truestep.spec.arithmetic.expression import variable
from truestep.spec.optim.gradients import clip
from truestep.suite.inputs.strategies import examples
from truestep.suite.loop.base import LoopRow
from truestep.suite.loop.gradients import ASSORTED, Gradients, gradients

_GENERATED = 12


@dataclass(frozen=True)
class ClipCase:
    grads: Gradients
    max_norm: float = 1.0
    dialect: str = ""
    ranks: int = 1
    is_apart: bool = False  # a misreading, in which each tensor has its own norm
    shards: int = 1  # another, in which each rank has
    widened: frozenset[int] = frozenset()  # the tensors that hold their values in a wider dtype


PLAIN = ClipCase(Gradients(((1,), (1,)), "counting"))
_FIXED = (
    PLAIN,
    ClipCase(PLAIN.grads, 5.0),  # at the limit
    ClipCase(PLAIN.grads, 4.5),  # the whole is over it, and no part
    ClipCase(PLAIN.grads, 16.0),  # under it
    ClipCase(Gradients(((2,),), "ones", 0.0)),
    ClipCase(Gradients(((1,),), "ones", 256.0)),  # float16 cannot hold the square
    ClipCase(replace(PLAIN.grads, size=2.0**-12), 2.0**-12),  # small, yet normal in float16
    ClipCase(replace(PLAIN.grads, size=2.0**-20), 2.0**-20),  # an ε in the divisor shows
    ClipCase(ASSORTED, 0.3),
    ClipCase(Gradients(((4100,),), "ones")),  # a sum in 16 bits stops growing
    ClipCase(Gradients(((1,),) * 9, "normal"), 0.5),
    ClipCase(Gradients(((4,),), "ones", 2.0**15)),  # nor can float16 hold the norm
)


class ClippingRow(LoopRow[ClipCase]):
    FAULTS: ClassVar = {
        "each tensor is clipped by its own norm": lambda case: replace(case, is_apart=True),
        "1e-6 is added to the norm, as in clip_grad_norm@torch": lambda case: replace(
            case, dialect="torch"
        ),
        "nothing is added to the norm, as in clip_grad_norm": lambda case: replace(
            case, dialect=""
        ),
        "each rank clips by the norm of its own shard": lambda case: replace(
            case, shards=case.ranks
        ),
    }

    def _fixed_cases(self) -> Iterable[ClipCase]:
        can_mix = self._format != FLOAT64 and "mixed-dtypes" not in self._setup.without
        mixed = (replace(PLAIN, widened=frozenset({at})) for at in range(2) if can_mix)
        return map(self._fitted, (*_FIXED, *mixed))

    def _costly_cases(self) -> Iterable[ClipCase]:
        return [self._fitted(ClipCase(Gradients(((3,), (LARGE,)), "sparse")))]

    def _generated_cases(self) -> Iterable[ClipCase]:
        return map(self._fitted, _drawn(self._setup.seed))

    def _fitted(self, case: ClipCase) -> ClipCase:
        """If the limit is held, the gradients are scaled to meet it instead."""
        limit = self._binding.fixed.get("max_norm", case.max_norm)
        grads = replace(case.grads, size=case.grads.size * (limit / case.max_norm))
        return self._dealt(replace(case, grads=grads, max_norm=limit, dialect=self._target.dialect))

    def _dealt(self, case: ClipCase) -> ClipCase:
        shapes, ranks = case.grads.shapes, self._target.ranks
        grads = replace(case.grads, shapes=(*shapes, *[(1,)] * (-len(shapes) % ranks)))
        return replace(case, grads=grads, ranks=ranks)

    def _play(self, case: ClipCase, oracle: Oracle, tally: Tally) -> None:
        try:
            super()._play(case, oracle, tally)
        except Failure as failure:
            every = frozenset(range(len(case.grads.shapes)))
            if case.widened & every:
                alone = partial(super()._play, replace(case, widened=every), oracle, Tally())
                given = self._given
                excuse_mix(failure, self._wider.name, alone)
                self._given = given
            raise

    @property
    def _wider(self) -> Format:
        return FLOAT64 if self._format == FLOAT32 else FLOAT32

    def _drive(self, case: ClipCase, asked: ClipCase, oracle: Oracle, tally: Tally) -> None:
        grads = case.grads.arrays(self._format, self._setup.seed, 0)
        grads = [
            x.astype(self._wider.dtype) if i in case.widened else x for i, x in enumerate(grads)
        ]
        self._give("grads", grads, case.grads)
        where, norm_sources = self._clip(case.max_norm)
        results = self._arrays(where, len(grads))
        for at, (grad, result) in enumerate(zip(grads, results, strict=True)):
            require_form(f"{where}[{at}]", result, grad.shape, grad)
        # A wider result is held to this format's bound, whose ends are numbers of this format.
        results = [
            stored(floats(x), self._format) if i in case.widened else x
            for i, x in enumerate(results)
        ]
        kept = list(map(_worth_judging, grads, results))
        inputs = {f"grad{at}": floats(x.reshape(-1)[kept[at]]) for at, x in enumerate(grads)}
        variables = [variable(name, each.shape) for name, each in inputs.items()]
        clipped, norm = clip(variables, Fraction(case.max_norm), asked.dialect)
        if (count := len(variables) if asked.is_apart else asked.shards) > 1:
            limit = Fraction(case.max_norm)
            parts = [clip(variables[at::count], limit, asked.dialect)[0] for at in range(count)]
            clipped = [each for turn in zip(*parts, strict=True) for each in turn]
        outputs = dict(zip(inputs, clipped, strict=True)) | {"norm": norm}
        expected = expect(outputs, inputs, oracle.assumptions)
        self._shown = f"{where}[{{}}]"
        for at, (name, before) in enumerate(inputs.items()):
            got = floats(results[at].reshape(-1)[kept[at]])
            if found := tally.judge("grad", expected[name], got, before):
                index = tuple(map(int, np.unravel_index(kept[at][found.index], grads[at].shape)))
                element = {"grad": float(before[found.index])}
                raise outside_bound(replace(found, index=index), at, element)
        for source in norm_sources if asked.shards == 1 else ():
            self._judge_number("norm", source, expected["norm"], tally)

    def _clip(self, max_norm: float) -> tuple[str, list[str]]:
        """Source text for the clipped gradients, and for each norm that the target gives."""
        if self._target.ranks > 1:
            leading = ["grads", str(self._target.reads_grad)]
            self._call_on_ranks("clip_on_ranks", leading, {"max_norm": max_norm})
            norms = enumerate(self._transcript.evaluate("result[1]"))
            return "result[0]", [f"result[1][{rank}]" for rank, x in norms if x is not None]
        argument = "grads"
        if self._target.reads_grad:
            self._run("params = [torch.zeros_like(g, requires_grad=True) for g in grads]")
            self._run("for p, g in zip(params, grads): p.grad = g")
            argument = "params"
        self._call("result", [argument], {"max_norm": max_norm})
        match self._transcript.evaluate("result"):
            case (list() | tuple(), _):
                return "result[0]", ["result[1]"]
            case list() | tuple():
                return "result", []
            case result:
                if self._target.reads_grad:
                    self._run("grads = [p.grad for p in params]")
                if result is not None and not hasattr(result, "__float__"):
                    raise Failure("type", "the result is no list of gradients, norm or None")
                return "grads", [] if result is None else ["result"]

    def _simpler(self, case: ClipCase) -> Iterator[ClipCase]:
        simpler = (replace(case, grads=each) for each in case.grads.simpler())
        yield from (each for each in simpler if each == self._dealt(each))
        if "max_norm" not in self._binding.fixed:
            yield replace(case, max_norm=1.0)

    def _described(self, case: ClipCase) -> tuple[Sequence[Shape], Options]:
        return case.grads.shapes, {"max_norm": case.max_norm}


def _worth_judging(grad: Array, result: Array) -> Array:
    """Zeros add nothing to the norm, so one stands for all: one that changed, if there is one."""
    is_zero = floats(grad).reshape(-1) == 0
    changed = is_zero & (floats(result).reshape(-1) != 0)
    example = np.flatnonzero(changed if changed.any() else is_zero)[:1]
    return np.union1d(np.flatnonzero(~is_zero), example)


@lru_cache(maxsize=8)
def _drawn(seed: int) -> list[ClipCase]:
    limits = st.sampled_from((1.0, 0.5, 0.1, 5.0, 1e-3, 1000.0))
    return examples(st.builds(ClipCase, gradients, limits), _GENERATED, seed)
