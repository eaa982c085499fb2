"""How a lemma is stated, proved and, once weakened, refuted.

A lemma is a function. Each parameter is any real number, unless `cases` gives it values. It calls
`assume` for its hypotheses and returns its claim. `use` and `have` only guide z3: they add nothing
that is not proved, and a twin is refuted without them.
"""

import inspect
import textwrap
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from itertools import product
from typing import Any
from unittest.mock import patch

import z3

from lemmas.run import Run, current, paths
from lemmas.solving import solve
from lemmas.symbolic import Real, all_of, real, truth


class Unproved(AssertionError):
    pass


class Mutant:
    """The lemma with `old` changed to `new` in the source of `function`.

    It must have a counterexample in which the parameters in `pinned` have those values.
    """

    def __init__(self, function: Any, old: str, new: str, /, **pinned: Any) -> None:
        self.function = inspect.unwrap(getattr(function, "fget", function))
        self.old, self.new, self.pinned = old, new, pinned

    @contextmanager
    def in_place(self) -> Iterator[None]:
        source, original = textwrap.dedent(inspect.getsource(self.function)), self.function.__code__
        if source.count(self.old) != 1:
            raise LookupError(f"{original.co_name} must hold {self.old!r} exactly once")
        changed = "from __future__ import annotations\n" + source.replace(self.old, self.new)
        module = compile(changed, original.co_filename, "exec")
        (code,) = (x for x in module.co_consts if getattr(x, "co_name", "") == original.co_name)
        self.function.__code__ = code
        try:
            yield
        finally:
            self.function.__code__ = original


@dataclass
class Lemma:
    function: Callable[..., Any]
    twins: Sequence[Mutant]
    cases: dict[str, Sequence[Any]] = field(default_factory=dict)

    def each_case(self) -> list[dict[str, Any]]:
        return [dict(zip(self.cases, x, strict=True)) for x in product(*self.cases.values())]


LEMMAS: dict[Callable[..., Any], Lemma] = {}
_proved: set[tuple[Any, ...]] = set()


def lemma(twin: Mutant, *twins: Mutant, **cases: Sequence[Any]) -> Callable[[Any], Any]:
    def register(function: Any) -> Any:
        LEMMAS[function] = Lemma(function, (twin, *twins), cases)
        return function

    return register


def assume(*conditions: Any) -> None:
    current().hypotheses.append(all_of(*conditions).term)


def replace(owner: Any, name: str, value: Any) -> None:
    """Until this run ends."""
    current().patches.enter_context(patch.object(owner, name, value))


def is_proving() -> bool:
    return current().purpose == "prove"


def have(*claims: Any, where: str = "") -> None:
    """A step, which z3 must show from what is known so far."""
    run = current()
    if is_proving():
        caller = inspect.currentframe().f_back
        claim = all_of(*claims).term
        run.steps.append((claim, len(run.facts), where or f"line {caller.f_lineno}"))
        run.facts.append(claim)


def use(statement: Callable[..., Any], *numbers: Any) -> None:
    """An instance of a lemma or of a piece of algebra, which is proved in its turn."""
    run = current()
    if is_proving():
        citation = Run("cite", [])
        claim = truth(citation.call(lambda: statement(*map(real, numbers))))
        run.facts.append(z3.Implies(z3.And(citation.hypotheses), claim.term))
        run.cited.append(statement)


def prove(function: Callable[..., Any], **case: Any) -> None:
    if (key := (function, *case.values())) in _proved:
        return
    context = z3.Context()
    for run, claim in paths(partial(_call, function, case, {}), "prove"):
        for each in run.cited:
            for its_case in LEMMAS[each].each_case() if each in LEMMAS else [{}]:
                prove(each, **its_case)
        for step, known, name in [*run.steps, (truth(claim).term, len(run.facts), "its claim")]:
            answer = solve([*run.hypotheses, *run.facts[:known], z3.Not(step)], context)
            if answer != z3.unsat:
                raise Unproved(f"{function.__name__}: z3 says {answer} to the denial of {name}")
    _proved.add(key)


def refute(lemma: Lemma, twin: Mutant) -> None:
    case = {name: twin.pinned.get(name, values[0]) for name, values in lemma.cases.items()}
    with twin.in_place():
        if not _has_example(lemma.function, case, twin.pinned, claim_holds=False):
            raise Unproved(f"{lemma.function.__name__} has no counterexample with {twin.new!r}")


def exemplify(lemma: Lemma, **case: Any) -> None:
    """Finds numbers that meet every hypothesis, among those that its first twin allows."""
    if not _has_example(lemma.function, case, lemma.twins[0].pinned, claim_holds=True):
        raise Unproved(f"{lemma.function.__name__} may be vacuous")


def _has_example(
    function: Callable[..., Any], case: dict[str, Any], pinned: dict[str, Any], claim_holds: bool
) -> bool:
    context = z3.Context()
    for run, claim in paths(partial(_call, function, case, pinned), "find"):
        defined = [each != 0 for each in run.divisors]
        outcome = truth(claim).term == claim_holds
        if solve([*run.hypotheses, *run.facts, *defined, outcome], context) == z3.sat:
            return True
    return False


def _call(function: Callable[..., Any], case: dict[str, Any], pinned: dict[str, Any]) -> Any:
    names = [name for name in inspect.signature(function).parameters if name not in case]
    numbers = {x: real(pinned[x]) if x in pinned else Real(z3.Real(x)) for x in names}
    return function(**case, **numbers)
