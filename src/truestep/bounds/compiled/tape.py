"""A straight-line program on doubles, in which every operation rounds upward."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

Register = int
# An operation and its registers. "load" has a position and a dtype, and "number" a position.
Instruction = tuple[Any, ...]
_LEAVES = ("load", "number")


class Given(NamedTuple):
    """Stands for a number: the head or the tail of the upper end of ± a parameter."""

    name: Any
    sign: int
    part: int


class Listing(NamedTuple):
    """All that decides a program's machine code. Each store is a register and a dtype."""

    instructions: tuple[Instruction, ...]
    stores: tuple[tuple[Register, str], ...]


class Tape:
    """Records each distinct instruction once."""

    def __init__(self) -> None:
        self._instructions: list[Instruction] = []
        self._registers: dict[Instruction, Register] = {}
        self._joined: dict[Register, frozenset[Register]] = {}

    def __call__(self, *instruction: Any) -> Register:
        if (register := self._registers.get(instruction)) is None:
            register = self._registers[instruction] = len(self._instructions)
            self._instructions.append(instruction)
        return register

    def number(self, value: float) -> Register:
        """It reaches the machine code at run time, so that another value needs no new code."""
        return self("number", value + 0.0)

    def both(self, left: Register, right: Register) -> Register:
        """Of two flags."""
        for whole, part in ((left, right), (right, left)):
            if self._conjuncts(whole) >= self._conjuncts(part):
                return whole
        register = self("and", left, right)
        self._joined[register] = self._conjuncts(left) | self._conjuncts(right)
        return register

    def _conjuncts(self, flag: Register) -> frozenset[Register]:
        return self._joined.get(flag) or frozenset([flag])

    def negate(self, register: Register) -> Register:
        operation, first, *_ = self._instructions[register]
        if operation == "number" and not isinstance(first, Given):
            return self.number(-first)
        return int(first) if operation == "negate" else self("negate", register)

    def greater(self, left: Register, right: Register) -> Register:
        """`right` if either is NaN."""
        return left if left == right else self("select", self("less", right, left), left, right)

    def lesser(self, left: Register, right: Register) -> Register:
        """`right` if either is NaN."""
        return left if left == right else self("select", self("less", left, right), left, right)

    @property
    def infinity(self) -> Register:
        return self.number(math.inf)

    def listing(
        self, stores: Sequence[tuple[Register, str]]
    ) -> tuple[Listing, list[Any], list[Any]]:
        """Only what the stores need; and what its loads and its numbers stand for, in order."""
        needed = {register for register, _ in stores}
        for register in reversed(range(len(self._instructions))):
            operation, *arguments = self._instructions[register]
            if register in needed and operation not in _LEAVES:
                needed.update(arguments)
        renamed = {old: new for new, old in enumerate(sorted(needed))}
        leaves: dict[str, list[Any]] = {each: [] for each in _LEAVES}
        kept = []
        for operation, *arguments in (self._instructions[each] for each in renamed):
            if operation in _LEAVES:
                kept.append((operation, len(leaves[operation]), *arguments[1:]))
                leaves[operation].append(arguments[0])
            else:
                kept.append((operation, *(renamed[each] for each in arguments)))
        listing = Listing(tuple(kept), tuple((renamed[each], kind) for each, kind in stores))
        return listing, leaves["load"], leaves["number"]
