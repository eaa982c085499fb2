"""The compiler of the thread pool's subset of Python, against Python itself."""

import itertools

import numpy as np
import pytest

from truestep.impl.cpu import headers
from truestep.impl.cpu.scalar import Items, entry_point, subroutine

LIMIT = 7


def operators(a: int, b: int) -> int:
    size = abs(a)
    mixed = (a * b - -a) + (size // 3) * (size % 5) + (a >> 1) + (size << 2) + (a & b | 8)
    flags = (a < b) + 2 * (a <= b) + 4 * (a > b) + 8 * (a >= b) + 16 * (a == b) + 32 * (a != b)
    return 64 * (mixed + 3 * min(a, b) + 5 * max(a, b)) + flags


def conditions(a: int, b: int) -> int:
    if a > 0 and b > 0 and a != b:
        return 1
    elif a < -2 or not b:
        a, b = b, a
    else:
        b += 100
    return a - b if a & 1 else LIMIT * b


def loops(a: int, b: int) -> int:
    total = 0
    for outer in range(a, b, 2):
        if outer == 1:
            continue
        for inner in range(outer):
            if inner > LIMIT:
                break
            total += inner * outer
    while True:
        b -= 3
        if b < a:
            return total + b
        total += 1


def reals(a: int, b: int) -> int:
    half = a * 0.5 - b
    return (abs(half) > 2.25) + 2 * (-half < 1) + 4 * (min(half, 1.0) == max(half, -1.0))


@pytest.mark.parametrize("function", [operators, conditions, loops, reals])
def test_compiled_code_gives_what_python_gives(function):
    pairs = list(itertools.product([-9, -3, -1, 0, 1, 2, 4, 15], repeat=2))
    compiled = entry_point(function)()
    assert [compiled(*each) for each in pairs] == [function(*each) for each in pairs]


@subroutine
def counted(counts, at):
    counts[at] += 1
    if at:
        return at, 10 * at
    return 0, -1


@entry_point
def count_calls(array: object, flag: int) -> int:
    counts = Items(headers.data(array), "i64")
    first, second = counted(counts, flag) if flag else counted(counts, 0)
    if flag and is_counted(counts, 2):
        return first + second
    return second if flag or is_counted(counts, 3) else 0


@subroutine
def is_counted(counts, at):
    first, _ = counted(counts, at)
    return first > 0


@pytest.mark.parametrize(
    ("flag", "result", "calls"), [(0, -1, [1, 0, 0, 1]), (1, 11, [0, 1, 1, 0])]
)
def test_only_the_chosen_arm_is_evaluated(flag, result, calls):
    counts = np.zeros(4, np.int64)
    assert (count_calls()(counts, flag), counts.tolist()) == (result, calls)


def listing(a: int) -> int:
    return [a][0]


def retyping(a: int) -> int:
    a = a * 0.5
    return 0


@pytest.mark.parametrize(
    ("function", "message"), [(listing, r"cannot compile '\[a\]'"), (retyping, "its first type")]
)
def test_what_is_outside_the_subset_is_refused(function, message):
    with pytest.raises(NotImplementedError, match=message):
        entry_point(function)()
