"""One optimizer step over a whole list of tensors in any layout, in one compiled call.

The tensors are laid end to end on one line of positions. Threads claim chunks of that line, so many
small tensors and one large tensor divide equally well.

A tensor's elements are numbered in the parameter's memory order. An operand that is contiguous in
that order is used where it lies. Any other passes through a small block on the stack, so one kernel
serves every layout. A tensor that has a key, for stochastic rounding, is numbered in C order
instead, so that its random bits do not depend on its layout.
"""

from array import array
from bisect import bisect_left
from collections.abc import Sequence
from struct import pack_into
from typing import Any

from truestep.impl.cpu import headers, threads
from truestep.impl.cpu.scalar import (
    address_of,
    call_kernel,
    entry_point,
    load,
    move,
    stack_space,
    store,
    subroutine,
)
from truestep.impl.cpu.updates import kernel_address
from truestep.impl.numbers import Array, DType
from truestep.impl.tracing import Program

_MAX_OPERANDS = 8
_GRADIENT = 1  # the one operand that is never written
_MAX_RANK = 64  # NumPy's limit
_C_ORDER = 1  # NumPy's flag
_BLOCK = 512  # elements

# Bytes on the stack.
_OPERAND_WORDS, _AXIS_WORDS = 8 * (_MAX_OPERANDS + 2), 8 * _MAX_RANK
_BLOCKS = 8 * _BLOCK * _MAX_OPERANDS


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
            move(target + index * to_step, source + index * step, 2)
    elif size == 4:
        for index in range(count):
            move(target + index * to_step, source + index * step, 4)
    else:
        for index in range(count):
            move(target + index * to_step, source + index * step, 8)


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
    array: int, itemsize: int, axes: int, rank: int, start: int, count: int, block: int, back: int
) -> None:
    """Copies `count` elements from `start` on into `block`, or back out of it."""
    indices = stack_space(_AXIS_WORDS)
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
    pointers, axes, blocks = (
        stack_space(_OPERAND_WORDS),
        stack_space(_AXIS_WORDS),
        stack_space(_BLOCKS),
    )
    rank = _order_axes(load(arrays), axes, key != 0)
    store(pointers + 8 * arity, key)
    for first in range(start, stop, _BLOCK):
        count = min(_BLOCK, stop - first)
        store(pointers + 8 * arity + 8, first)
        for back in range(2):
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
def _walk(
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
    pointers = stack_space(_OPERAND_WORDS)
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


THREADING_THRESHOLD = 2**17  # elements in a step, from which a second thread joins
_CHUNK = 2**14
_PADDING = 64  # tensors start at multiples of this, so chunks cut them at whole vectors

# Byte offsets in a call, which tensors with the same kernel and coefficients share.
_KERNEL, _ARITY, _ITEMSIZES = 0, 8, 16
_KEY = _ITEMSIZES + 8 * _MAX_OPERANDS
_COEFFICIENTS = _KEY + 8
# Byte offsets in a tensor's row, and the row's size.
_CALL, _FIRST_OPERAND, _START, _STOP, _INDEX, _ROW = 0, 8, 16, 24, 32, 40


def kernel_header(program: Program, dtypes: Sequence[DType]) -> bytes:
    """The start of a call to `program`, compiled for operands of `dtypes`."""
    address = kernel_address(program, tuple(each.name for each in dtypes))
    itemsizes = [each.itemsize for each in dtypes] + [0] * (_MAX_OPERANDS - len(dtypes))
    return array("q", [address, len(dtypes), *itemsizes, 0]).tobytes()


@subroutine
def _count_at_most(words: int, spacing: int, count: int, limit: int) -> int:
    """How many of `count` rising words, `spacing` bytes apart, are at most `limit`."""
    low, high = 0, count
    while low < high:
        middle = (low + high) >> 1
        if load(words + middle * spacing) <= limit:
            low = middle + 1
        else:
            high = middle
    return low


@subroutine
def _run_chunk(job: int, chunk: int, thread: int) -> None:
    bound = job + 8 * threads.BOUND
    rows, tensors, arrays = load(bound), load(bound + 8), load(bound + 16)
    start, stop = chunk * _CHUNK, (chunk + 1) * _CHUNK
    for tensor in range(_count_at_most(rows + _STOP, _ROW, tensors, start), tensors):
        row = rows + tensor * _ROW
        origin, call = load(row + _START), load(row + _CALL)
        if origin >= stop:
            break
        key = load(call + _KEY)
        _walk(
            load(call + _KERNEL),
            call + _COEFFICIENTS,
            arrays + 8 * load(row + _FIRST_OPERAND),
            call + _ITEMSIZES,
            load(call + _ARITY),
            max(start, origin) - origin,
            min(stop, load(row + _STOP)) - origin,
            key + load(row + _INDEX) if key else 0,
        )


@entry_point
def _next_inside(rows: int, tensors: int, arrays: int, edges: int, count: int, first: int) -> int:
    """The first tensor from `first` on whose gradient reaches into a range, else `tensors`."""
    for tensor in range(first, tensors):
        row = rows + tensor * _ROW
        gradient = load(arrays + 8 * (load(row + _FIRST_OPERAND) + 1))
        low, high = headers.byte_bounds(gradient, load(load(row + _CALL) + _ITEMSIZES + 8))
        passed = _count_at_most(edges, 8, count, low)
        if passed % 2 == 1 or (passed < count and load(edges + 8 * passed) < high):
            return tensor
    return tensors


def _address(words: "array[Any]") -> int:
    return words.buffer_info()[0]


class Batch:
    """As `optim.engines` describes. It keeps alive all that its threads read but the gradients."""

    def __init__(self) -> None:
        self._calls: list[array[float]] = []
        self._operands: list[Array] = []
        self._arrays = array("q")  # the id of each operand
        self._gradients: list[int] = []  # for each added tensor, its gradient's place in those
        self._rows = array("q")
        self._end = 0

    def add_call(self, header: bytes, coefficients: list[float]) -> int:
        self._calls.append(array("d", header) + array("d", coefficients))
        return len(self._calls) - 1

    def add(self, call: int, param: Array, buffers: Sequence[Array], index: int) -> None:
        first = len(self._arrays)
        self._operands += (param, *buffers)
        self._arrays.extend((id(param), 0, *map(id, buffers)))
        self._gradients.append(first + 1)
        if param.size:
            start = self._end + -self._end % _PADDING
            self._end = start + param.size
            self._rows.extend((_address(self._calls[call]), first, start, self._end, index))

    def seal(self) -> None:
        self._arguments = _address(self._rows), len(self._rows) * 8 // _ROW, _address(self._arrays)
        shares = threads.share_count(self._end, THREADING_THRESHOLD)
        chunks = -(-self._end // _CHUNK)
        self._job = threads.make_job(address_of(_run_chunk), chunks, shares, self._arguments)

    def set_coefficients(self, call: int, coefficients: list[float]) -> None:
        memoryview(self._calls[call])[_COEFFICIENTS // 8 :] = array("d", coefficients)

    def set_key(self, call: int, key: int) -> None:
        pack_into("q", self._calls[call], _KEY, key)

    def set_gradients(self, gradients: Sequence[Array]) -> None:
        arrays = self._arrays
        for place, gradient in zip(self._gradients, gradients, strict=True):
            arrays[place] = id(gradient)

    def gradients_inside(self, edges: "array[int]") -> list[int]:
        found = []
        search, tensor, tensors = _next_inside(), -1, self._arguments[1]
        while (tensor := search(*self._arguments, *edges.buffer_info(), tensor + 1)) < tensors:
            first = self._rows[(tensor * _ROW + _FIRST_OPERAND) // 8]
            found.append(bisect_left(self._gradients, first))
        return found

    def run(self) -> None:
        self._job(())
