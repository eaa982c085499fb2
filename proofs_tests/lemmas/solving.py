"""Asks z3. The limits are in its own count of work, so a busy machine gives the same answers."""

import math
import time

import z3

# z3 leaves some work uncounted. This only ends a run that hangs: no other turn is tried after it.
_MOST_SECONDS = 120
_EXPAND = {"som": True, "som_blowup": 10**6}
_COUNTED = {"arith.nl.nra": False}  # a fallback that can run for minutes within the limit
_quick = z3.SimpleSolver()
_quick.set(rlimit=40_000, **_COUNTED)


def solve(formulas, context):
    """Each method is quick where another is hopeless, so they take turns.

    Give each lemma a new context, so that its answers do not depend on what was asked before.
    """
    formula = z3.And(formulas).translate(context)
    for method, limit in TURNS:
        answer = _ask(method, limit, formula)
        if answer == z3.unsat or (answer == z3.sat and method is not _linearly):
            return answer
    return z3.unknown


def is_absurd(formulas):
    """True only where a quick look shows that they cannot all hold."""
    with _quick:
        _quick.add(formulas)
        return _quick.check() == z3.unsat


def _ask(method, limit, formula):
    tactic, query = method(formula)
    solver = tactic.solver()
    solver.set(rlimit=limit, timeout=1000 * _MOST_SECONDS)
    solver.add(query)
    start, answer = time.monotonic(), solver.check()
    if answer == z3.unknown and time.monotonic() - start > 0.9 * _MOST_SECONDS:
        raise TimeoutError("z3 hangs on this step: split it with `have`, or pin more of a twin")
    return answer


def _by_linear_steps(formula):
    return z3.With(z3.Tactic("smt", formula.ctx), **_COUNTED), z3.simplify(formula, **_EXPAND)


def _by_cells(formula):
    return z3.Tactic("qfnra-nlsat", formula.ctx), formula


def _linearly(formula):
    """Each product of unknowns becomes one more unknown. That only adds solutions."""
    expanded = z3.simplify(formula, **_EXPAND)
    seen, left, pairs = set(), [expanded], []
    while left:
        term = left.pop()
        if term.get_id() in seen:
            continue
        seen.add(term.get_id())
        parts = term.children()
        unknowns = sorted(x.get_id() for x in parts if not z3.is_rational_value(x))
        if z3.is_mul(term) and len(unknowns) > 1:
            monomial = z3.Real(f"product of {unknowns}", formula.ctx)
            pairs.append((term, math.prod(filter(z3.is_rational_value, parts), start=monomial)))
        else:
            left += parts
    return z3.Tactic("smt", formula.ctx), z3.substitute(expanded, *pairs)


TURNS = (
    (_by_linear_steps, 40_000),
    (_by_cells, 40_000),
    (_linearly, 1_000_000),
    (_by_cells, 400_000),
    (_by_linear_steps, 400_000),
    (_by_cells, 8_000_000),
)
