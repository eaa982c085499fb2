"""The harness accepts no false lemma, whichever of its parts the fault is hidden in."""

import pytest

from lemmas import solving
from lemmas.composing import Members
from lemmas.model import inside
from lemmas.prover import (
    Lemma,
    Mutant,
    Unproved,
    assume,
    exemplify,
    have,
    lemma,
    prove,
    refute,
    use,
)
from lemmas.symbolic import implies
from truestep.bounds.interval import Interval


def false_claim(x):
    return x * x > 0


def false_step(x):
    have(x > 0)
    return x >= 0


def false_citation(x):
    use(false_claim, x)
    return x * x > 0


def positive_cube(x):
    assume(x > 0)
    return x * x * x > 0


def unmet_hypothesis(x):
    use(positive_cube, x)
    return x * x * x > 0


def false_on_one_path(x, y):
    return not (x > 0 and y < 0) or x * y > 0


def member_out_of_reach(x):
    members = Members()
    members.pick(x + 2)
    return inside(x + 2, members.around(x).widened(1))


def divides_by_zero(x):
    return x * (1 / x) == 1


def powers_of_a_fraction_rise(x, count):
    return implies((x > 0) & (count >= 1), x**count >= x)


@pytest.mark.parametrize(
    "function",
    [
        false_claim,
        false_step,
        false_citation,
        unmet_hypothesis,
        false_on_one_path,
        member_out_of_reach,
        divides_by_zero,
        powers_of_a_fraction_rise,
    ],
)
def test_a_false_lemma_is_not_proved(function):
    with pytest.raises(Unproved, match="z3 says sat"):
        prove(function)


def test_running_out_of_work_is_a_failure(monkeypatch):
    monkeypatch.setattr(solving, "TURNS", [(method, 1) for method, _ in solving.TURNS])
    with pytest.raises(Unproved, match="z3 says unknown"):
        prove(lambda x, y: x * x + y * y >= 2 * x * y)


def test_hypotheses_that_cannot_hold_are_found_out():
    def vacuous(x):
        assume(x > 0, x < 0)
        return x > 1

    prove(vacuous)
    with pytest.raises(Unproved, match="vacuous"):
        exemplify(Lemma(vacuous, [Mutant(positive_cube, "x > 0)", "x >= 0)")]))


def test_a_lemma_needs_a_twin():
    with pytest.raises(TypeError, match="twin"):
        lemma(kind=("wide",))


@pytest.mark.parametrize(
    ("old", "error"), [("self.high + error", Unproved), ("no such text", LookupError)]
)
def test_a_twin_that_weakens_nothing_fails_and_is_undone(old, error):
    def widening(x):
        return inside(x + 1, Interval(x, x).widened(1))

    code = Interval.widened.__code__
    with pytest.raises(error):
        refute(Lemma(widening, []), Mutant(Interval.widened, old, "self.high + 2 * error"))
    assert Interval.widened.__code__ is code
