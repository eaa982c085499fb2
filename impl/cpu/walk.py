"""Runs a kernel over part of one tensor, whatever the strides of its operands.

Elements are numbered in the parameter's memory order. An operand that is contiguous in that order
is used where it lies. Any other passes through a small block on the stack, so one kernel serves
every layout. A tensor that has a key, for stochastic rounding, is numbered in C order instead, so
that its random bits do not depend on its layout.
"""

from truestep.impl.cpu import headers
from truestep.impl.cpu.compiler import subroutine
from truestep.impl.cpu.intrinsics import call_kernel, load, mover, stack_space, store

MAX_OPERANDS = 8
_GRADIENT = 1  # the one operand that is never written
_MAX_RANK = 64  # NumPy's limit
_C_ORDER = 1  # NumPy's flag
_BLOCK = 512  # elements

_operand_words = stack_space(8 * (MAX_OPERANDS + 2))
_axis_words = stack_space(8 * _MAX_RANK)
_blocks = stack_space(8 * _BLOCK * MAX_OPERANDS)
_move2, _move4, _move8 = mover(2), mover(4), mover(8)


@subroutine
def _order_axes(param: int, axes: int, c_order: bool) -> int:
    """Lists at `axes` the axes longer than 1, the innermost first, and returns their number."""
    count = 0
    for axis in range(headers.rank(param)):
        if headers.length(param, axis) > 1:
            step = -1 if c_order else abs(headers.stride(param, axis))
            place = axes + 8 * count
            while place > axes and abs(headers.stride(param, load(place - 8))) > step:
                store(place, load(place - 8))
                place -= 8
            store(place, axis)
            count += 1
    return count


@subroutine
def _is_dense(array: int, itemsize: int, axes: int, rank: int) -> bool:
    expected = itemsize
    for level in range(rank):
        axis = load(axes + 8 * level)
        if headers.stride(array, axis) != expected:
            return False
        expected *= headers.length(array, axis)
    return True


@subroutine
def _copy_run(target: int, to_step: int, source: int, step: int, count: int, size: int) -> None:
    if size == 2:
        for index in range(count):
            _move2(target + index * to_step, source + index * step)
    elif size == 4:
        for index in range(count):
            _move4(target + index * to_step, source + index * step)
    else:
        for index in range(count):
            _move8(target + index * to_step, source + index * step)


@subroutine
def _seek(array: int, axes: int, rank: int, element: int, indices: int) -> int:
    """The address of an element. Its index on each axis is left at `indices`."""
    address = headers.data(array)
    for level in range(rank):
        axis = load(axes + 8 * level)
        index = element % headers.length(array, axis)
        element //= headers.length(array, axis)
        store(indices + 8 * level, index)
        address += index * headers.stride(array, axis)
    return address


@subroutine
def _next_row(array: int, axes: int, rank: int, row: int, indices: int) -> int:
    """The address of the row after `row`; a row runs along the innermost axis."""
    for level in range(1, rank):
        axis = load(axes + 8 * level)
        index = load(indices + 8 * level)
        if index + 1 < headers.length(array, axis):
            store(indices + 8 * level, index + 1)
            return row + headers.stride(array, axis)
        store(indices + 8 * level, 0)
        row -= index * headers.stride(array, axis)
    return row


@subroutine
def _transfer(
    array: int, itemsize: int, axes: int, rank: int, start: int, count: int, block: int, back: bool
) -> None:
    """Copies `count` elements from `start` on into `block`, or back out of it."""
    indices = _axis_words()
    length, step = headers.length(array, load(axes)), headers.stride(array, load(axes))
    column = start % length
    row = _seek(array, axes, rank, start - column, indices)
    while count > 0:
        run = min(count, length - column)
        if back:
            _copy_run(row + column * step, step, block, itemsize, run, itemsize)
        else:
            _copy_run(block, itemsize, row + column * step, step, run, itemsize)
        block += run * itemsize
        count -= run
        column = 0
        row = _next_row(array, axes, rank, row, indices)


@subroutine
def _walk_blocks(
    kernel: int,
    coefficients: int,
    arrays: int,
    itemsizes: int,
    arity: int,
    start: int,
    stop: int,
    key: int,
) -> None:
    pointers, axes, blocks = _operand_words(), _axis_words(), _blocks()
    rank = _order_axes(load(arrays), axes, key != 0)
    store(pointers + 8 * arity, key)
    for first in range(start, stop, _BLOCK):
        count = min(_BLOCK, stop - first)
        store(pointers + 8 * arity + 8, first)
        for back in (False, True):
            for operand in range(arity):
                array, itemsize = load(arrays + 8 * operand), load(itemsizes + 8 * operand)
                pointer = headers.data(array) + first * itemsize
                if not _is_dense(array, itemsize, axes, rank):
                    pointer = blocks + 8 * _BLOCK * operand
                    if not (back and operand == _GRADIENT):
                        _transfer(array, itemsize, axes, rank, first, count, pointer, back)
                store(pointers + 8 * operand, pointer)
            if not back:
                call_kernel(kernel, pointers, count, coefficients)


@subroutine
def walk(
    kernel: int,
    coefficients: int,
    arrays: int,
    itemsizes: int,
    arity: int,
    start: int,
    stop: int,
    key: int,
) -> None:
    """Updates elements `start` to `stop`. `arrays` and `itemsizes` each point to `arity` words."""
    pointers = _operand_words()
    shared_order = _C_ORDER if key else -1
    for operand in range(arity):
        array = load(arrays + 8 * operand)
        shared_order &= headers.contiguity(array)
        store(pointers + 8 * operand, headers.data(array) + start * load(itemsizes + 8 * operand))
    if shared_order:
        store(pointers + 8 * arity, key)
        store(pointers + 8 * arity + 8, start)
        call_kernel(kernel, pointers, stop - start, coefficients)
    else:
        _walk_blocks(kernel, coefficients, arrays, itemsizes, arity, start, stop, key)
