"""Turns a scalar update function into a straight-line program that a device can compile.

An update function is plain Python: `update(param, grad, state, **constants)` returns the new
parameter and puts the new buffers into `state`. It may branch on constants that are flags or None.
It cannot branch on a value, which is only a name here.

It may also take sums and matrix products, which `stages` turns into several passes. For those, a
tensor is a stack of matrices, and a vector is one row.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple


class Count(int):
    """A constant that an update may loop over."""


# A number reaches the kernel at run time, as a coefficient. The kinds in FLAGS shape the kernel.
Constants = Mapping[str, float | bool | None]
FLAGS = frozenset((bool, type(None), Count))
LEAVES = ("load", "coefficient")

# For each of a value's three axes, which length it has: 0 for a length of 1, then that of the
# parameter's stack, its rows, or its columns.
Axes = tuple[int, ...]
SCALAR, EACH_ROW, EACH_COLUMN, EACH_ELEMENT = (0, 0, 0), (1, 2, 0), (1, 0, 3), (1, 2, 3)

# The SplitMix64 generator, from which `random_neighbour` takes its bits on every device.
INCREMENT = 0x9E37_79B9_7F4A_7C15
ROUNDS = ((30, 0xBF58_476D_1CE4_E5B9), (27, 0x94D0_49BB_1331_11EB))
RANDOM_BITS = 24  # as many as a float32 holds


class Instruction(NamedTuple):
    """One value of a program.

    `load` names an operand and `coefficient` a coefficient, each by position. The arguments of
    every other operation are the positions of earlier instructions.
    """

    operation: str
    arguments: tuple[int, ...]


@dataclass(frozen=True)
class Program:
    """The update of one element. The operands are the parameter, the gradient, then the buffers."""

    instructions: tuple[Instruction, ...]
    stores: tuple[tuple[int, int], ...]  # (operand, instruction)


class Scalar:
    """A number in the compute dtype. Arithmetic on it appends to the program being traced."""

    def __init__(self, tape: list[Instruction], operation: str, *arguments: int) -> None:
        self.tape = tape
        self.position = len(tape)
        tape.append(Instruction(operation, arguments))

    def apply(self, operation: str, *others: "Scalar") -> "Scalar":
        return Scalar(self.tape, operation, self.position, *(each.position for each in others))

    def __add__(self, other: "Scalar") -> "Scalar":
        return self.apply("add", other)

    def __sub__(self, other: "Scalar") -> "Scalar":
        return self.apply("subtract", other)

    def __mul__(self, other: "Scalar") -> "Scalar":
        return self.apply("multiply", other)

    def __truediv__(self, other: "Scalar") -> "Scalar":
        return self.apply("divide", other)

    def __neg__(self) -> "Scalar":
        return self.apply("negate")

    def __bool__(self) -> bool:
        raise TypeError("an update function may branch on options, never on values")


State = dict[str, Scalar]
Update = Callable[..., Scalar]


def sqrt(value: Scalar) -> Scalar:
    return value.apply("sqrt")


def maximum(left: Scalar, right: Scalar) -> Scalar:
    """The larger of the two; NaN if either is."""
    return left.apply("maximum", right)


def minimum(left: Scalar, right: Scalar) -> Scalar:
    return -maximum(-left, -right)


def absolute(value: Scalar) -> Scalar:
    return maximum(value, -value)


def by_sign(value: Scalar, negative: Scalar, zero: Scalar, positive: Scalar) -> Scalar:
    """The one of the three that the sign of `value` picks; NaN if `value` is."""
    return value.apply("by_sign", negative, zero, positive)


def excess(left: Scalar, right: Scalar) -> Scalar:
    """left − right, or 0 if that is negative. A `left` that has overflowed stays infinite."""
    return left.apply("excess", right)


def nearest(value: Scalar) -> Scalar:
    """The nearest number of the parameter's format, with ties to even."""
    return value.apply("nearest")


def random_neighbour(value: Scalar) -> Scalar:
    """One of the two neighbours in the parameter's format; the nearer is the likelier."""
    return value.apply("random_neighbour")


def total(value: Scalar) -> Scalar:
    """The sum over the whole tensor. Sums are taken in at least float64, and rounded once."""
    return value.apply("total")


def row_totals(value: Scalar) -> Scalar:
    return value.apply("row_totals")


def column_totals(value: Scalar) -> Scalar:
    return value.apply("column_totals")


def product(left: Scalar, right: Scalar) -> Scalar:
    """Of matrices. Factors in float32 may be rounded to bfloat16 for good, here and in `gram`."""
    return left.apply("product", right)


def gram(matrix: Scalar, of_columns: bool = False) -> Scalar:
    """XXᵀ, or XᵀX."""
    return matrix.apply("column_gram" if of_columns else "row_gram")


def trace(
    update: Update, constants: Constants, buffers: Sequence[str], unset: Sequence[str]
) -> Program:
    """The program of `update`. Buffers in `unset` hold nothing yet: it writes but cannot read them.

    Coefficients are numbered in the order of the numbers in `constants`.
    """
    tape: list[Instruction] = []
    operands = {name: operand for operand, name in enumerate(buffers, start=2)}
    numbers = [name for name, value in constants.items() if type(value) not in FLAGS]
    coefficients = {name: Scalar(tape, "coefficient", index) for index, name in enumerate(numbers)}
    param, grad = Scalar(tape, "load", 0), Scalar(tape, "load", 1)
    state = {name: Scalar(tape, "load", operands[name]) for name in buffers if name not in unset}
    new_param = update(param, grad, state, **{**constants, **coefficients})
    stores = [(operands[name], state[name].position) for name in buffers]
    return Program(tuple(tape), ((0, new_param.position), *stores))
