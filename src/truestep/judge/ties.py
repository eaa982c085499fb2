"""Judges that tied maxima share their cotangent, and do not each get all of it or none.

Any split conforms, so no one element's bound can tell. But the cotangents and the gradients that
ties link to one another must have the same sum.
"""

from collections.abc import Iterable, Mapping
from dataclasses import replace

import gmpy2
import numpy as np

from truestep.bounds.expected import expect
from truestep.bounds.interval import upward
from truestep.bounds.verdict import Tally, Violation
from truestep.core.formats import get_format
from truestep.core.profiles import Assumptions
from truestep.core.shapes import Shape
from truestep.judge.arrays import Array, floats
from truestep.judge.failure import Failure
from truestep.spec.arithmetic.expression import variable
from truestep.spec.arithmetic.forms import shared
from truestep.spec.arithmetic.tensors import NOWHERE, total


def judge_ties(
    inputs: Mapping[str, Array],
    cotangent: Array,
    contenders: Array,
    gradients: Mapping[str, Array],
    assumptions: Assumptions,
    tally: Tally,
) -> None:
    """`contenders` has, for each cotangent, the positions in `inputs` that it may go to."""
    if not cotangent.size:
        return
    values = _flat(inputs.values())
    # A gradient that was left out is unknown, like one that is not finite.
    got = _flat(gradients.get(f"grad_{x}", np.full(y.shape, np.nan)) for x, y in inputs.items())
    cotangents, table = floats(cotangent).ravel(), contenders.reshape(cotangent.size, -1)
    is_held = all(assumptions.storage.contains(get_format(x.dtype)) for x in inputs.values())
    may_win = _may_win(values[table], table != NOWHERE, assumptions, is_held)
    seen, told = set(), set[str]()
    for rows, members in _groups(table, may_win):
        given, received = cotangents[rows], got[members]
        key = (given.tobytes(), received.tobytes())
        if key in seen or not np.isfinite([*given, *received, *values[members]]).all():
            continue
        seen.add(key)
        # The true sum is within every bound, so such a group can only add that it is telling.
        is_exact = not gmpy2.fsum([*given.tolist(), *(-received).tolist()])
        if is_exact and (len(told) == len(inputs) or not given.any()):
            continue
        parts = variable("cotangent", given.shape)
        whole = {"sum": total(shared(parts, len(members)), (1,))}
        expected = expect(whole, {"cotangent": given}, assumptions)["sum"]
        with upward():
            added = np.array([gmpy2.fsum(received)], dtype=object)
        if violation := Tally().judge("sum", expected, added, 0.0):
            raise _failure(_located(inputs, members), replace(violation, index=()))
        if expected.allowed.is_bounded[0] and expected.allowed.least()[0] > 0:
            for name in {name for name, _ in _located(inputs, members)}:
                tally.outputs[name].note_telling_sum()
                told.add(name)


def _flat(arrays: Iterable[Array]) -> Array:
    return np.concatenate([floats(each).ravel() for each in arrays])


def _may_win(values: Array, present: Array, assumptions: Assumptions, is_held: bool) -> Array:
    """Generous, since the sums of a larger group must agree too. NaN lets all of its row win."""
    formats = (assumptions.storage, assumptions.compute)
    is_rounded = not (is_held and assumptions.compute.contains(assumptions.storage))
    relative = 4 * float(max(each.roundoff for each in formats)) if is_rounded else 0.0
    absolute = 2 * float(max(each.smallest_normal for each in formats))
    with np.errstate(all="ignore"):
        top = np.where(present, values, -np.inf).max(axis=1, keepdims=True)
        return np.asarray(present & ~(top - values > relative * abs(top) + absolute))


def _groups(table: Array, may_win: Array) -> list[tuple[list[int], list[int]]]:
    """The rows and the positions of each connected group that holds a tie."""
    parents: dict[int, int] = {}

    def root(position: int) -> int:
        while (parent := parents[position]) != position:
            parents[position] = position = parents[parent]
        return position

    for row in np.flatnonzero(may_win.sum(axis=1) > 1):
        first, *others = (parents.setdefault(x, x) for x in table[row, may_win[row]].tolist())
        for other in others:
            parents[root(other)] = root(first)
    groups: dict[int, tuple[list[int], list[int]]] = {}
    for position in parents:
        groups.setdefault(root(position), ([], []))[1].append(position)
    winners = table[np.arange(len(table)), may_win.argmax(axis=1)]
    for row in np.flatnonzero(np.isin(winners, list(parents))):
        groups[root(int(winners[row]))][0].append(int(row))
    return list(groups.values())


def _located(inputs: Mapping[str, Array], members: list[int]) -> list[tuple[str, Shape]]:
    """The gradient and the index of each position."""
    found, start = [], 0
    for name, each in inputs.items():
        own = [x - start for x in sorted(members) if start <= x < start + each.size]
        indices = (
            np.transpose(np.unravel_index(own, each.shape)).tolist()
            if each.ndim and own
            else [[]] * len(own)
        )
        found += [(f"grad_{name}", tuple(index)) for index in indices]
        start += each.size
    return found


def _failure(tied: list[tuple[str, Shape]], violation: Violation) -> Failure:
    listed = ", ".join(f"{name}{list(at) or ''}" for name, at in tied[:4])
    problem = f"the gradients of a tie do not add up to their cotangent: {listed}"
    return Failure("tie", problem + ", ..." * (len(tied) > 4), None, violation, summed=tied)
