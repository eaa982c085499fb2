"""Composes the lemmas of `intervals.py` along a run of an error rule.

The rule's own code runs, but each operation on intervals forgets how its ends were worked out, and
keeps only what its lemma says: that the result holds the same operation on the members.
"""

import operator

from lemmas import intervals, roundings
from lemmas.model import around, growth_of_one, inside, near, off_by, within
from lemmas.prover import have, is_proving, replace, use
from lemmas.run import current
from lemmas.symbolic import all_of, fresh, implies, real
from truestep.bounds.interval import Interval
from truestep.bounds.rounding import Rounding

_EXACT = {
    "__neg__": (intervals.negation, operator.neg),
    "__add__": (intervals.addition, operator.add),
    "__mul__": (intervals.multiplication, operator.mul),
    "square": (intervals.square, lambda x: x * x),
    "reciprocal": (intervals.reciprocal, lambda x: 1 / x),
}
# Where many numbers would do, the proof picks one and must show that it is among them.
_OPEN = {
    "hull": (intervals.hull, lambda y, x, other: within(y, x, other) | within(y, other, x)),
    "widened": (intervals.widening, lambda y, x, error: off_by(y - x, error)),
    "perturbed": (
        intervals.perturbation,
        lambda y, x, relative, absolute: all_of(
            relative >= 0, absolute >= 0, near(y, x, relative, absolute)
        ),
    ),
}


class Members:
    """Follows one member through each interval of a rule."""

    def __init__(self):
        self._members, self._picks = {}, []
        if is_proving():
            for name in (*_EXACT, *_OPEN):
                replace(Interval, name, self._forgetting(name))
            replace(Rounding, "or_coarser", lambda *each: self._coarser(*each))

    def _coarser(self, *given):
        both = Rounding(fresh(), fresh(), fresh(), fresh(), 24, False)
        self._know(roundings.coarser, roundings.covers(both, *given))
        use(growth_of_one, both.relative, both.growth(1))
        return both

    def around(self, x):
        """Any interval that holds x."""
        value = around(x)
        self._note(value, x)
        if is_proving():
            value._least, value._magnitude = fresh(), fresh()
            self._know(intervals.sizes, intervals.sized(x, value, value._least, value._magnitude))
        return value

    def pick(self, *members):
        """One for each hull, widening and perturbation to come. None leaves the member as it is."""
        self._picks += members

    def _note(self, value, x):
        self._members[id(value.low), id(value.high)] = value, x  # which keeps the ids in use

    def _of(self, value):
        if not isinstance(value, Interval):
            return real(value)
        return (
            real(value.low) if value.is_point else self._members[id(value.low), id(value.high)][1]
        )

    @staticmethod
    def _is_bounded(name, value, *others):
        """No more than that its operands claim a bound, and that a divisor's excludes 0."""
        flag = fresh() > 0
        operands = [value, *(each for each in others if isinstance(each, Interval))]
        needed = [each.is_bounded for each in operands]
        if name == "reciprocal":
            needed += [(value.low > 0) | (value.high < 0)]
        return all_of(flag, *needed)

    def _forgetting(self, name):
        def forgetting(*arguments):
            members = [self._of(each) for each in arguments]
            is_bounded = self._is_bounded(name, *arguments)
            if name in _EXACT:
                lemma, operation = _EXACT[name]
                member = operation(*members)
            else:
                lemma, admits = _OPEN[name]
                picked = self._picks.pop(0)
                picked = picked(*arguments) if callable(picked) else picked
                member = members[0] if picked is None else picked
                have(admits(member, *members), where=name)
            result = Interval(fresh(), fresh(), is_bounded)
            self._note(result, member)
            held = (inside(self._of(x), x) for x in arguments if isinstance(x, Interval))
            self._know(lemma, implies(all_of(*held), inside(member, result)))
            return result

        return forgetting

    @staticmethod
    def _know(lemma, instance):
        current().facts.append(instance.term)
        current().cited.append(lemma)
