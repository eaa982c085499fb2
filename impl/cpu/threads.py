"""Runs jobs, with helper threads that watch for the next one for a moment and then sleep.

numba's own pools do not fit: its OpenMP pool aborts after a fork, and its work queue aborts when
two Python threads use it at once.
"""

import atexit
import ctypes
import os
import threading
import time
from array import array
from collections.abc import Callable, Sequence
from math import isqrt
from queue import SimpleQueue

import numba

from truestep.core.cores import usable_cores
from truestep.impl.cpu import blas, board
from truestep.impl.numbers.dtypes import Array

# numba's own default knows nothing of a container's CPU quota.
_WANTED = numba.config.NUMBA_NUM_THREADS if "NUMBA_NUM_THREADS" in os.environ else usable_cores()
LIMIT: int = min(_WANTED, board.MAX_THREADS)

_EXIT_WAITS = 1000  # of a millisecond each


def _blank_board() -> "array[int]":
    words = array("q", bytes(8 * board.WORDS))
    words[board.NONE] = id(None)
    if os.name == "posix":
        words[board.YIELD] = blas.address_of(ctypes.CDLL(None).sched_yield)
    if blas.LIBRARY:
        words[board.GET_BLAS_THREADS] = blas.LIBRARY.get_threads
        words[board.SET_BLAS_THREADS] = blas.LIBRARY.set_threads
    return words


_words = _blank_board()
_BOARD = _words.buffer_info()[0]
_inboxes: list[SimpleQueue[None]] = []
_hiring = threading.Lock()


def _forget_threads() -> None:
    """Threads do not survive a fork, and nor do the jobs that they were in."""
    global _hiring
    if _words[board.BLAS_USERS]:
        set_threads = ctypes.CFUNCTYPE(None, ctypes.c_int)(_words[board.SET_BLAS_THREADS])
        set_threads(_words[board.BLAS_THREADS])
    memoryview(_words)[:] = _blank_board()
    _inboxes.clear()
    _hiring = threading.Lock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_threads)


@atexit.register
def _dismiss() -> None:
    """Sends the helpers out of compiled code, which Python is about to unload."""
    _words[board.CLOSING] = 1
    for _ in range(_EXIT_WAITS):
        if not any(_words[board.AWAKE : board.AWAKE + board.MAX_THREADS]):
            return
        time.sleep(1e-3)


def _help(serve: Callable[[int, int], None], inbox: SimpleQueue[None], thread: int) -> None:
    while True:
        inbox.get()
        serve(_BOARD, thread)


def _spawn_workers(helpers: int) -> None:
    serve = board.serve()
    with _hiring:
        while len(_inboxes) < helpers:
            inbox: SimpleQueue[None] = SimpleQueue()
            arguments = serve, inbox, len(_inboxes) + 1
            try:
                threading.Thread(target=_help, args=arguments, name="truestep", daemon=True).start()
            except RuntimeError:  # the system has no thread to give, or Python is shutting down
                return
            _inboxes.append(inbox)


def _wake(helpers: int) -> None:
    """A helper may come late or never. The caller then does more of the parts itself."""
    if len(_inboxes) < helpers:
        _spawn_workers(helpers)
    for flag, inbox in enumerate(_inboxes[:helpers], board.AWAKE + 1):
        if not _words[flag]:
            _words[flag] = 1
            inbox.put(None)


def share_count(work: int, threshold: int) -> int:
    """How many threads `work` pays for, if a second one does from `threshold` on."""
    # Waking k threads takes time k and leaves work n/k, so the best k grows as the root of n.
    return min(LIMIT, isqrt(4 * work // threshold)) or 1


class Job:
    """A kernel, its number of parts, and the words that it reads. For one caller at a time."""

    def __init__(
        self, kernel: int, parts: int, shares: int, bound: Sequence[int], gemm: int = 0
    ) -> None:
        self._run = board.run()
        self._helpers = min(parts, shares) - 1
        given = [0] * board.MAX_GIVEN
        self._words = array("q", [kernel, parts, self._helpers + 1, gemm, *given, *bound])
        self._address = self._words.buffer_info()[0]

    def run(self, given: tuple[Array | None, ...] = ()) -> bool:
        """Returns False, with nothing done, unless each array is aligned and in C order."""
        if self._helpers > 0:
            _wake(self._helpers)
        return self._run(_BOARD, self._address, id(given))
