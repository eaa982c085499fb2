"""Reads a NumPy array's layout in compiled code, given `id(array)`.

Asking Python for an array's address takes longer than updating a thousand elements. The fields of
`PyArrayObject` are part of NumPy's binary interface, so compiled code can read them directly.
"""

from typing import Any

from truestep.impl.cpu.scalar import entry_point, load, load_int32, store, subroutine

_DATA, _RANK, _SHAPE, _STRIDES, _BASE, _DTYPE, _FLAGS = (
    object.__basicsize__ + 8 * field for field in range(7)
)
_TYPE = object.__basicsize__ - 8
_C_OR_FORTRAN, _C_AND_ALIGNED = 0b11, 0x101
_TUPLE_LENGTH, _TUPLE_ITEMS = object.__basicsize__, tuple.__basicsize__


@subroutine
def tuple_length(items: int) -> int:
    return load(items + _TUPLE_LENGTH)


@subroutine
def tuple_item(items: int, position: int) -> int:
    """The id of an item, given the id of its tuple."""
    return load(items + _TUPLE_ITEMS + 8 * position)


@subroutine
def data(array: int) -> int:
    return load(array + _DATA)


@entry_point
def point(arrays: tuple[Any, ...], addresses: int) -> None:
    """Moves each array, which must own no memory, to the next of the words at `addresses`."""
    for at in range(tuple_length(arrays)):  # type: ignore[arg-type]
        store(tuple_item(arrays, at) + _DATA, load(addresses + 8 * at))  # type: ignore[arg-type]


@subroutine
def rank(array: int) -> int:
    return load_int32(array + _RANK)


@subroutine
def length(array: int, axis: int) -> int:
    return load(load(array + _SHAPE) + 8 * axis)


@subroutine
def stride(array: int, axis: int) -> int:
    return load(load(array + _STRIDES) + 8 * axis)


@subroutine
def contiguity(array: int) -> int:
    """One bit for C order and one for Fortran order."""
    return load_int32(array + _FLAGS) & _C_OR_FORTRAN


@subroutine
def is_packed(array: int, array_type: int) -> bool:
    """A NumPy scalar has none of an array's fields, so its type is read first."""
    if load(array + _TYPE) != array_type:
        return False
    return load_int32(array + _FLAGS) & _C_AND_ALIGNED == _C_AND_ALIGNED


@subroutine
def byte_bounds(array: int, itemsize: int) -> tuple[int, int]:
    """The first byte of an array that is not empty, and the one after its last."""
    low = data(array)
    high = low + itemsize
    for axis in range(rank(array)):
        reach = (length(array, axis) - 1) * stride(array, axis)
        if reach < 0:
            low += reach
        else:
            high += reach
    return low, high
