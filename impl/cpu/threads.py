"""The thread pool. Its workers watch for the next job for a moment, and then sleep.

A job is a row of words: the fields below, then whatever its kernel reads. The kernel is
`void kernel(int64 job, int64 part, int64 thread)`, and is called once for each part. The parts are
fixed by the work alone, so that no result depends on which threads turn up. One caller at a time
posts a job to the pool; any other does all the parts of its own.

An OpenMP pool would not do, as it does not survive a fork.
"""

import atexit
import ctypes
import os
import threading
import time
from array import array
from collections.abc import Callable, Sequence
from functools import partial
from math import isqrt
from queue import SimpleQueue
from typing import Any

import numpy as np

from truestep.core.cores import usable_cores
from truestep.core.errors import UsageError
from truestep.impl.cpu import blas, headers
from truestep.impl.cpu.scalar import (
    call_int32,
    call_kernel,
    entry_point,
    exchange,
    fetch_add,
    load,
    load_atomic,
    store,
    subroutine,
)
from truestep.impl.numbers import Array

Job = Callable[[tuple[Array | None, ...]], bool]

_MAX_THREADS = 64
_MAX_GIVEN = 6

# Words of a job. GEMM is the address of BLAS's product, or 0 if the kernel needs none. GIVEN
# starts the addresses of the arrays that come with each run.
_KERNEL, PARTS, _SHARES, GEMM, GIVEN = range(5)
BOUND = GIVEN + _MAX_GIVEN

# Words of the pool's state. Those that different threads write lie in different cache lines.
_LINE = 8
_NONE, _ARRAY_TYPE, _YIELD, _GET_BLAS_THREADS, _SET_BLAS_THREADS, _CLOSING = range(6)
_BLAS_USERS, _BLAS_THREADS, _BLAS_LOCK, _TAKEN = range(_LINE, _LINE + 4)
_JOB, _SERIAL, _INSIDE = 2 * _LINE, 2 * _LINE + 1, 3 * _LINE
_AWAKE = 4 * _LINE  # a flag for each thread
_CLAIMED = _AWAKE + _MAX_THREADS  # a line for each share
_WORDS = _CLAIMED + _LINE * _MAX_THREADS

_SPINS = 2000  # reads of a word before its reader offers the core to another thread
_IDLE_ROUNDS = 500  # such offers before a worker goes to sleep: about half a millisecond


@subroutine
def _changes(pool_state: int, word: int, value: int) -> bool:
    """Watches a word for a moment, and says whether it has left `value`."""
    for _ in range(_SPINS):
        if load_atomic(pool_state + 8 * word) != value:
            return True
    if load(pool_state + 8 * _YIELD):
        call_int32(load(pool_state + 8 * _YIELD), 0)
    return False


@subroutine
def _count_blas_users(pool_state: int, change: int) -> None:
    """The first user holds BLAS to one thread, and the last gives it back its own count."""
    while exchange(pool_state + 8 * _BLAS_LOCK, 1):
        _changes(pool_state, _BLAS_LOCK, 1)
    users, set_threads = (
        load(pool_state + 8 * _BLAS_USERS),
        load(pool_state + 8 * _SET_BLAS_THREADS),
    )
    if users == 0:
        store(
            pool_state + 8 * _BLAS_THREADS, call_int32(load(pool_state + 8 * _GET_BLAS_THREADS), 0)
        )
        call_int32(set_threads, 1)
    elif users + change == 0:
        call_int32(set_threads, load(pool_state + 8 * _BLAS_THREADS))
    store(pool_state + 8 * _BLAS_USERS, users + change)
    exchange(pool_state + 8 * _BLAS_LOCK, 0)


@subroutine
def _work(pool_state: int, job: int, thread: int) -> None:
    """Does this thread's share of the parts, then what is left of the others' shares.

    Keeping to one share lets a thread find its elements in its own cache at the next job.
    """
    parts, shares = load(job + 8 * PARTS), load(job + 8 * _SHARES)
    for turn in range(shares):
        share = (thread + turn) % shares
        first, last = parts * share // shares, parts * (share + 1) // shares
        while True:
            part = first + fetch_add(pool_state + 8 * (_CLAIMED + _LINE * share), 1)
            if part >= last:
                break
            call_kernel(load(job + 8 * _KERNEL), job, part, thread)


@subroutine
def _share(pool_state: int, job: int) -> None:
    """Posts the job, joins in, and returns when no worker is in it any more."""
    for share in range(load(job + 8 * _SHARES)):
        store(pool_state + 8 * (_CLAIMED + _LINE * share), 0)
    exchange(pool_state + 8 * _JOB, job)
    fetch_add(pool_state + 8 * _SERIAL, 1)
    _work(pool_state, job, 0)
    exchange(pool_state + 8 * _JOB, 0)
    while load_atomic(pool_state + 8 * _INSIDE):
        _changes(pool_state, _INSIDE, max(load_atomic(pool_state + 8 * _INSIDE), 1))


@entry_point
def _run_job(pool_state: int, job: int, given: Any) -> bool:
    """Does the job on `given`, a tuple of arrays and Nones.

    Returns False, with nothing done, unless each array is aligned and in C order.
    """
    for at in range(headers.tuple_length(given)):
        array = headers.tuple_item(given, at)
        is_none = array == load(pool_state + 8 * _NONE)
        if not (is_none or headers.is_packed(array, load(pool_state + 8 * _ARRAY_TYPE))):
            return False
        store(job + 8 * (GIVEN + at), 0 if is_none else headers.data(array))
    if load(job + 8 * GEMM):
        _count_blas_users(pool_state, 1)
    if load(job + 8 * _SHARES) > 1 and not exchange(pool_state + 8 * _TAKEN, 1):
        _share(pool_state, job)
        exchange(pool_state + 8 * _TAKEN, 0)
    else:
        for part in range(load(job + 8 * PARTS)):
            call_kernel(load(job + 8 * _KERNEL), job, part, 0)
    if load(job + 8 * GEMM):
        _count_blas_users(pool_state, -1)
    return True


@entry_point
def _serve(pool_state: int, thread: int) -> None:
    """Helps with each job that has a share for this thread, until there has been none for long."""
    seen, idle = -1, 0
    while idle < _IDLE_ROUNDS and not load_atomic(pool_state + 8 * _CLOSING):
        idle += 1
        if _changes(pool_state, _SERIAL, seen):
            seen = load_atomic(pool_state + 8 * _SERIAL)
            fetch_add(pool_state + 8 * _INSIDE, 1)  # first, so that the job cannot end under us
            job = load_atomic(pool_state + 8 * _JOB)
            if job and thread < load(job + 8 * _SHARES):
                _work(pool_state, job, thread)
                idle = 0
            fetch_add(pool_state + 8 * _INSIDE, -1)
    exchange(pool_state + 8 * (_AWAKE + thread), 0)


def thread_limit() -> int:
    """The pool takes numba's setting, so that one variable caps both."""
    wanted = os.environ.get("NUMBA_NUM_THREADS", "").strip() or str(usable_cores())
    if not wanted.isdecimal() or not int(wanted):
        raise UsageError(f"NUMBA_NUM_THREADS must be a whole number above 0, not {wanted!r}")
    return min(int(wanted), _MAX_THREADS)


LIMIT = thread_limit()

_EXIT_WAITS = 1000  # of a millisecond each


def _blank_state() -> "array[int]":
    words = array("q", bytes(8 * _WORDS))
    words[_NONE], words[_ARRAY_TYPE] = id(None), id(np.ndarray)
    if os.name == "posix":
        words[_YIELD] = blas.address_of(ctypes.CDLL(None).sched_yield)
    if blas.LIBRARY:
        words[_GET_BLAS_THREADS] = blas.LIBRARY.get_threads
        words[_SET_BLAS_THREADS] = blas.LIBRARY.set_threads
    return words


_words = _blank_state()
_POOL_STATE = _words.buffer_info()[0]
_inboxes: list[SimpleQueue[None]] = []
_spawning = threading.Lock()


def _forget_threads() -> None:
    """Threads do not survive a fork, and nor do the jobs that they were in."""
    global _spawning
    if _words[_BLAS_USERS]:
        set_threads = ctypes.CFUNCTYPE(None, ctypes.c_int)(_words[_SET_BLAS_THREADS])
        set_threads(_words[_BLAS_THREADS])
    memoryview(_words)[:] = _blank_state()
    _inboxes.clear()
    _spawning = threading.Lock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_threads)


@atexit.register
def _dismiss() -> None:
    """Sends the workers out of compiled code, which Python is about to unload."""
    _words[_CLOSING] = 1
    for _ in range(_EXIT_WAITS):
        if not any(_words[_AWAKE : _AWAKE + _MAX_THREADS]):
            return
        time.sleep(1e-3)


def _help(serve: Callable[[int, int], None], inbox: SimpleQueue[None], thread: int) -> None:
    while True:
        inbox.get()
        serve(_POOL_STATE, thread)


def _spawn_workers(workers: int) -> None:
    serve = _serve()
    with _spawning:
        while len(_inboxes) < workers:
            inbox: SimpleQueue[None] = SimpleQueue()
            arguments = serve, inbox, len(_inboxes) + 1
            try:
                threading.Thread(target=_help, args=arguments, name="truestep", daemon=True).start()
            except RuntimeError:  # the system has no thread to give, or Python is shutting down
                return
            _inboxes.append(inbox)


def _wake(workers: int) -> None:
    """A worker may come late or never. The caller then does more of the parts itself."""
    if len(_inboxes) < workers:
        _spawn_workers(workers)
    for flag, inbox in enumerate(_inboxes[:workers], _AWAKE + 1):
        if not _words[flag]:
            _words[flag] = 1
            inbox.put(None)


def share_count(work: int, threshold: int) -> int:
    """How many threads `work` pays for, if a second one does from `threshold` on."""
    # Waking k threads takes time k and leaves work n/k, so the best k grows as the root of n.
    return min(LIMIT, isqrt(4 * work // threshold)) or 1


def make_job(kernel: int, parts: int, shares: int, bound: Sequence[int], gemm: int = 0) -> Job:
    """From a kernel, its number of parts, and the words that it reads. For one caller at a time.

    It returns False, with nothing done, unless each given array is aligned and in C order.
    """
    workers, given = min(parts, shares) - 1, [0] * _MAX_GIVEN
    words = array("q", [kernel, parts, workers + 1, gemm, *given, *bound])
    # A small job takes less time than a call of a Python function would.
    alone = partial(_run_job(), _POOL_STATE, words.buffer_info()[0])
    vars(alone)["words"] = words  # which must outlive their address
    return partial(_with_workers, workers, alone) if workers > 0 else alone


def _with_workers(workers: int, run: Job, given: tuple[Array | None, ...]) -> bool:
    _wake(workers)
    return run(given)
