"""Cuts a traced update that has sums or matrix products into passes that have none.

Each pass works out again whatever it needs from the operands, so that nothing is stored but sums,
products and their factors. The parameter and the buffers are written only after all of those.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from truestep.impl.tracing import LEAVES, SCALAR, Axes, Instruction, Program

# Which of its argument's axes each sum keeps.
_KEPT = {"total": (0, 0, 0), "row_totals": (1, 1, 0), "column_totals": (1, 0, 1)}
# Whether each product transposes its first and its last argument.
_TRANSPOSED = {"product": (False, False), "row_gram": (False, True), "column_gram": (True, False)}


class Pass(NamedTuple):
    """An elementwise program over `axes`. An operand with fewer is broadcast, or is a sum."""

    program: Program
    places: tuple[int, ...]  # of its operands, rising
    axes: Axes


class Product(NamedTuple):
    places: tuple[int, int, int]  # the two factors, and the result
    transposed: tuple[bool, bool]


class Stages:
    """`stages` in order, and the `axes` of the array at each place.

    The first places are the operands. Each instruction then has one, for a temporary array.
    """

    def __init__(self, program: Program, operand_axes: Sequence[Axes]) -> None:
        self._instructions, self._first = program.instructions, len(operand_axes)
        self._held: set[int] = set()  # the instructions that have their temporary array by now
        self.axes = list(operand_axes)
        depths: list[int] = []  # the most sums and products on a path to each instruction
        rounds = defaultdict(list)
        for position, (operation, arguments) in enumerate(program.instructions):
            self.axes.append(self._axes_of(operation, arguments))
            depths.append(0 if operation in LEAVES else max(depths[at] for at in arguments))
            if operation in _KEPT or operation in _TRANSPOSED:
                depths[-1] += 1
                rounds[depths[-1]].append(position)
        self.stages = [stage for depth in sorted(rounds) for stage in self._round(rounds[depth])]
        # A pass may read an operand that has fewer axes than its own, so that is written later.
        written = {self.axes[operand] for operand, _ in program.stores}
        for axes in sorted(written, reverse=True):
            stores = [each for each in program.stores if self.axes[each[0]] == axes]
            self.stages.append(self._pass(stores, axes))

    def _axes_of(self, operation: str, arguments: tuple[int, ...]) -> Axes:
        if operation in LEAVES:
            return self.axes[arguments[0]] if operation == "load" else SCALAR
        given = [self.axes[self._first + at] for at in arguments]
        if operation in _KEPT:
            return tuple(x * is_kept for x, is_kept in zip(given[0], _KEPT[operation], strict=True))
        if operation in _TRANSPOSED:
            left, right = _TRANSPOSED[operation]
            return given[0][0], given[0][1 + left], given[-1][2 - right]
        return tuple(map(max, zip(*given, strict=True)))

    def _round(self, positions: Sequence[int]) -> Iterator[Pass | Product]:
        """For sums and products that do not depend on each other."""
        first, products = self._first, []
        stores: dict[Axes, dict[int, int]] = defaultdict(dict)
        for position in positions:
            operation, arguments = self._instructions[position]
            if operation in _KEPT:
                stores[self.axes[first + arguments[0]]][first + position] = arguments[0]
                continue
            for factor in set(arguments) - self._held:
                stores[self.axes[first + factor]][first + factor] = factor
            places = first + arguments[0], first + arguments[-1], first + position
            products.append(Product(places, _TRANSPOSED[operation]))
        for axes, each in stores.items():
            yield self._pass(list(each.items()), axes)
            self._held.update(place - first for place in each)
        yield from products
        self._held.update(positions)

    def _pass(self, stores: Sequence[tuple[int, int]], axes: Axes) -> Pass:
        """`stores` has a place and the instruction whose value goes there."""
        needed: dict[int, Instruction] = {}
        wanted = {position for _, position in stores}
        for position, each in reversed(list(enumerate(self._instructions))):
            if position in wanted and position in self._held:
                needed[position] = Instruction("load", (self._first + position,))
            elif position in wanted or each.operation == "coefficient":  # all passes take them all
                needed[position] = each
                wanted.update(() if each.operation in LEAVES else each.arguments)
        loaded = {each.arguments[0] for each in needed.values() if each.operation == "load"}
        places, order = sorted(loaded | {place for place, _ in stores}), sorted(needed)

        def renumbered(operation: str, arguments: tuple[int, ...]) -> Instruction:
            among = places if operation == "load" else order
            same = operation == "coefficient"
            return Instruction(operation, arguments if same else tuple(map(among.index, arguments)))

        program = Program(
            tuple(renumbered(*needed[position]) for position in order),
            tuple((places.index(place), order.index(position)) for place, position in stores),
        )
        return Pass(program, tuple(places), axes)
