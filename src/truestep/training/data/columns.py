"""Some columns of a table of text, and what to say of a cell in them that is not a number."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from truestep.core.errors import UsageError
from truestep.training.data.grids import Grid
from truestep.training.data.limits import MAX_EXPONENT, MAX_NUMBER_BYTES
from truestep.training.data.names import MISSING, option, shown
from truestep.training.data.numbers import Indices, Mask
from truestep.training.data.spellings import BAD, parse

Cell = tuple[int, int]  # a row, and a place among the picked columns


@dataclass(frozen=True)
class Columns:
    grid: Grid  # the rows below the header
    names: Sequence[str]  # of all of the file's columns
    picked: Indices
    optional: range = range(0)  # those that the caller could leave out

    @property
    def separator(self) -> str | None:
        """A file of one column shows none."""
        return self.grid.separator if len(self.names) > 1 else None

    def strings(self, rows: Indices | slice, across: Indices | int) -> pa.StringArray:
        return self.grid.strings(rows, self.picked[across])

    def spellings(self, across: int) -> tuple[list[str], Indices]:
        """A column's different texts in order of appearance, and each row's place among them."""
        encoded = self.strings(slice(None), across).dictionary_encode()
        return encoded.dictionary.to_pylist(), np.asarray(encoded.indices, np.int64)

    def texts(self, rows: Indices | slice | int, across: Indices | slice | int) -> list[str]:
        return self.grid.cells(rows, self.picked[across])

    def text(self, cell: Cell) -> str:
        return self.texts(*cell)[0]

    def name(self, across: int) -> str:
        return self.names[int(self.picked[across])]

    def place(self, cell: Cell) -> str:
        line = self.grid.line(cell[0], int(self.picked[cell[1]]))
        return f"line {line}, column {shown(self.name(cell[1]))}"

    def error(self, cell: Cell, cause: str) -> UsageError:
        return UsageError(f"{self.place(cell)}: {cause}")

    def are_numbers(self, rows: slice = slice(None)) -> Mask:
        """Under either decimal mark."""
        _, flags = parse(self.grid.strings((rows, None), self.picked))
        is_number: Mask = flags.reshape(-1, len(self.picked)) & BAD == 0
        return is_number

    def not_a_number(self, cell: Cell) -> UsageError:
        text, name = self.text(cell), self.name(cell[1])
        own, *below = self.are_numbers(slice(cell[0], cell[0] + 2))
        if text == name:
            cause = "the header comes again; delete this line"
        elif cell[0] == 0 and len(own) > 1 and not own.any() and below and below[0].all():
            cause = "the line holds no numbers; if it gives units or more names, delete it"
        elif not text:
            cause = "the cell is empty; fill it in or delete the row"
        elif MISSING.fullmatch(text):
            cause = f"{shown(text)} is not a finite number; fill it in or delete the row"
        elif len(text.encode()) > MAX_NUMBER_BYTES:
            cause = f"the cell is past the limit of {MAX_NUMBER_BYTES:,} bytes for a number"
        elif re.fullmatch(r"[-+]?[0-9]*[.,]?[0-9]+e[-+]?[0-9]{5,}", text, re.I):
            cause = f"the exponent of {shown(text)} is past the limit of {MAX_EXPONENT}"
        else:
            cause = f"{shown(text)} is not a number; correct it"
            cause += f", or use {option('ignore', name)}" * (cell[1] in self.optional)
        return self.error(cell, cause)
