"""Judges that the shares of a tie add up, in a VJP that is derived and so lists no contenders.

A bound holds each share to [0, 1] alone. But in a valid split among k winners, one of any two
shares is at most 1/2, and some share is at least 1/k. So the results are judged again with one
winner's share narrowed, and they fail if they are outside the bound whichever winner it is.
"""

from collections import defaultdict
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from fractions import Fraction
from functools import partial
from itertools import count, pairwise

import numpy as np

from truestep.bounds.expansion import structure_of
from truestep.bounds.expected import Expected, Floats, expect
from truestep.bounds.interval import Interval
from truestep.core.profiles import Assumptions
from truestep.judge.arrays import Array, floats
from truestep.judge.failure import Failure
from truestep.spec.arithmetic.expression import Expression, nodes_of
from truestep.spec.arithmetic.forms import between
from truestep.spec.arithmetic.tensors import broadcast_to, select

Outputs = Mapping[str, Expression]
Groups = Sequence[tuple[Assumptions, Mapping[str, Array]]]  # the results in each format
_Row = list[int]  # where its possible winners are, among the shares of all the rows

_MOST_ROWS, _MOST_WINNERS, _MOST_TRIALS = 16, 8, 48
# The ends of the pieces of each range, which leaves room for the roundings of an equal split. A
# formula that reads a share twice, as u − u·y² does, has too wide a bound over a whole range.
_SMALL_SHARE = [Fraction(each, 8) for each in (0, 2, 4, 5)]
_LARGE_SHARE = [Fraction(1, each) for each in (1, 2, 4, _MOST_WINNERS, 2 * _MOST_WINNERS)]


@dataclass(frozen=True)
class Split:
    """The nodes that hand out the cotangent of one maximum, in all the forms of a VJP.

    They are `shares` nodes, or the `by_sign` nodes of the two sides of an elementwise `maximum`.
    """

    nodes: Sequence[Expression]

    def has_tie(self, inputs: Mapping[str, Floats], assumed: Assumptions) -> bool:
        """By the true values alone, which need no exact number for each element."""
        node = self.nodes[0]
        is_pair = node.primitive == "by_sign"
        test = expect({"test": _excess(node) if is_pair else node}, inputs, assumed)["test"]
        least = test.least_true()
        # A sole winner's share is 1, and no tied share is surely more than 1/2.
        return bool(np.any(least == 0 if is_pair else least.max(axis=-1) < 0.75))

    def tied_rows(self, inputs: Mapping[str, Floats], groups: Groups) -> list[_Row]:
        """True ties come first, and then the rows with few winners. In a row, true winners do."""
        is_pair = self.nodes[0].primitive == "by_sign"
        tests = (_excess(each) for each in self.nodes) if is_pair else self.nodes
        named = {str(at): each for at, each in enumerate(dict.fromkeys(tests))}
        found = [x.outer() for each, _ in groups for x in expect(named, inputs, each).values()]
        width = 2 if is_pair else self.nodes[0].shape[-1]

        def winners(bound: Interval) -> Array:
            flags = np.stack([bound.high >= 0, bound.low <= 0], -1) if is_pair else bound.high > 0
            return np.asarray(flags, bool).reshape(-1, width)

        may_win = np.any([winners(each.allowed) for each in found], axis=0)
        wins = may_win & winners(found[0].true)
        is_bounded = np.all([np.broadcast_to(x.is_bounded, x.shape) for x in found], axis=0)
        counts = may_win.sum(axis=1) * is_bounded.reshape(len(may_win), -1).all(axis=1)
        rows = sorted(np.flatnonzero(counts > 1), key=lambda x: (wins[x].sum() < 2, counts[x]))
        return [
            (row * width + np.lexsort((~wins[row], ~may_win[row]))[: counts[row]]).tolist()
            for row in rows[:_MOST_ROWS]
        ]

    def narrowed(self, outputs: Outputs, places: list[int], ends: Sequence[Fraction]) -> Outputs:
        """With the shares at these places held between the `ends`."""
        own = set(self.nodes)

        def narrow(old: Expression, new: Expression) -> Expression:
            if old not in own:
                return new
            if new.primitive == "shares":
                whole, chosen = broadcast_to(1, new.shape), places
            else:
                whole = broadcast_to(new.arguments[-1], new.shape)
                chosen = [each // 2 for each in places if each % 2 == new.attribute]
            mask = np.zeros(new.shape, bool)
            mask.flat[chosen] = True
            return select(mask, between(*(whole * x for x in ends)), new) if chosen else new

        return dict(zip(outputs, _rewritten(list(outputs.values()), narrow), strict=True))


def find_splits(outputs: Outputs) -> list[Split]:
    """A maximum is known by what it compares, whether that is saved or worked out again."""
    found = defaultdict[Hashable, list[Expression]](list)
    for node in (each for each in nodes_of(outputs.values()) if all(each.shape)):
        is_side = node.primitive == "by_sign" and node.attribute is not None
        if node.primitive == "shares" or (is_side and node.shape == _excess(node).shape):
            plain = _rewritten(
                [_excess(node) if is_side else node],
                lambda _, new: new.arguments[0] if new.primitive == "saved" else new,
            )
            found[structure_of(plain, with_values=True)[0]].append(node)
    # Where one side has no gradient, it can take whatever the other leaves.
    return [
        Split(nodes)
        for nodes in found.values()
        if nodes[0].primitive == "shares" or len({each.attribute for each in nodes}) == 2
    ]


def judge_split(split: Split, outputs: Outputs, reals: Mapping[str, Array], groups: Groups) -> None:
    """For results that are inside their bounds."""
    inputs = {name: floats(each) for name, each in reals.items()}

    def outside(ends: Sequence[Fraction], places: list[int]) -> str | None:
        """An element that is outside its bound, whichever piece of the range holds a share."""
        left = {name: np.ones(x.shape, bool) for _, each in groups for name, x in each.items()}
        for piece in pairwise(ends):
            narrowed = split.narrowed(outputs, places, piece)
            for assumed, results in groups:
                expected = expect({name: narrowed[name] for name in results}, inputs, assumed)
                for name, each in expected.items():
                    left[name] = _outside(each, floats(results[name]), left[name])
            if not any(each.any() for each in left.values()):
                return None
        name = next(name for name, each in left.items() if each.any())
        return f"{name}{np.argwhere(left[name])[0].tolist() or ''}"

    rows = split.tied_rows(inputs, groups)
    tests = {
        "more": ([row[1::-1] for row in rows], _SMALL_SHARE),
        "less": ([row for row in rows if len(row) <= _MOST_WINNERS], _LARGE_SHARE),
    }
    for word, (tried, ends) in tests.items():
        if found := _refuted(tried, partial(outside, ends)):
            seen = ", ".join(sorted(set(found)))
            raise Failure("tie", f"the shares of a tie add up to {word} than 1: see {seen}")


def _outside(expected: Expected, got: Floats, among: Array) -> Array:
    """By the interpreter's bound, which holds the exact one and costs far less."""
    flags = np.array(among & expected.outcomes(got, 0.0).is_open)
    if flags.any():
        bounds = expected.outer().exact().take(flags)
        flags[flags.copy()] = bounds.outcomes(got[flags], 0.0).is_open
    return flags


def _refuted(rows: list[_Row], outside: Callable[[list[int]], str | None]) -> list[str] | None:
    """What is outside for each winner of some row. Many rows are cleared at once, or halved."""
    waiting, trials = [rows] if rows else [], count()
    while waiting:
        part, found = waiting.pop(), []
        for rank in range(max(map(len, part))):
            if next(trials) >= _MOST_TRIALS:
                return None
            if not (element := outside([row[rank % len(row)] for row in part])):
                break
            found.append(element)
        else:
            if len(part) == 1:
                return found
            waiting += [part[len(part) // 2 :], part[: len(part) // 2]]
    return None


def _excess(side: Expression) -> Expression:
    """a − b, which the second side of `maximum(a, b)` tests negated."""
    return side.arguments[0].arguments[0] if side.attribute else side.arguments[0]


def _rewritten(
    roots: Sequence[Expression], change: Callable[[Expression, Expression], Expression]
) -> list[Expression]:
    """`change` gets each node, and its copy on the changed arguments."""
    new: dict[Expression, Expression] = {}
    for node in nodes_of(roots):
        arguments = tuple(new[each] for each in node.arguments)
        is_same = all(x is y for x, y in zip(arguments, node.arguments, strict=True))
        new[node] = change(node, node if is_same else replace(node, arguments=arguments))
    return [new[each] for each in roots]
