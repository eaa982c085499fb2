"""The compiled side of the threads: a board on which one caller at a time posts a job.

A job is a row of words: the fields below, then whatever its kernel reads. The kernel is
`void kernel(int64 job, int64 part, int64 thread)`, and is called once for each part. The parts are
fixed by the work alone, so that no result depends on which threads turn up.
"""

from truestep.impl.cpu import headers
from truestep.impl.cpu.compiler import entry_point, subroutine
from truestep.impl.cpu.intrinsics import (
    call_int32,
    call_kernel,
    exchange,
    fetch_add,
    load,
    load_atomic,
    store,
)

MAX_THREADS = 64
MAX_GIVEN = 6

# Words of a job. GEMM is the address of BLAS's product, or 0 if the kernel needs none. GIVEN
# starts the addresses of the arrays that come with each run.
KERNEL, PARTS, SHARES, GEMM, GIVEN = range(5)
BOUND = GIVEN + MAX_GIVEN

# Words of the board. Those that different threads write lie in different cache lines.
_LINE = 8
NONE, YIELD, GET_BLAS_THREADS, SET_BLAS_THREADS, CLOSING = range(5)
BLAS_USERS, BLAS_THREADS, _BLAS_LOCK, _TAKEN = range(_LINE, _LINE + 4)
_JOB, _SERIAL, _INSIDE = 2 * _LINE, 2 * _LINE + 1, 3 * _LINE
AWAKE = 4 * _LINE  # a flag for each thread
_CLAIMED = AWAKE + MAX_THREADS  # a line for each share
WORDS = _CLAIMED + _LINE * MAX_THREADS

_SPINS = 2000  # reads of a word before its reader offers the core to another thread
_IDLE_ROUNDS = 500  # such offers before a helper goes to sleep: about half a millisecond


@subroutine
def _changes(board: int, word: int, value: int) -> bool:
    """Watches a word for a moment, and says whether it has left `value`."""
    for _ in range(_SPINS):
        if load_atomic(board + 8 * word) != value:
            return True
    if load(board + 8 * YIELD):
        call_int32(load(board + 8 * YIELD), 0)
    return False


@subroutine
def _count_blas_users(board: int, change: int) -> None:
    """The first user holds BLAS to one thread, and the last gives it back its own count."""
    while exchange(board + 8 * _BLAS_LOCK, 1):
        _changes(board, _BLAS_LOCK, 1)
    users, set_threads = load(board + 8 * BLAS_USERS), load(board + 8 * SET_BLAS_THREADS)
    if users == 0:
        store(board + 8 * BLAS_THREADS, call_int32(load(board + 8 * GET_BLAS_THREADS), 0))
        call_int32(set_threads, 1)
    elif users + change == 0:
        call_int32(set_threads, load(board + 8 * BLAS_THREADS))
    store(board + 8 * BLAS_USERS, users + change)
    exchange(board + 8 * _BLAS_LOCK, 0)


@subroutine
def _work(board: int, job: int, thread: int) -> None:
    """Does this thread's share of the parts, then what is left of the others' shares.

    Keeping to one share lets a thread find its elements in its own cache at the next job.
    """
    parts, shares = load(job + 8 * PARTS), load(job + 8 * SHARES)
    for turn in range(shares):
        share = (thread + turn) % shares
        first, last = parts * share // shares, parts * (share + 1) // shares
        while True:
            part = first + fetch_add(board + 8 * (_CLAIMED + _LINE * share), 1)
            if part >= last:
                break
            call_kernel(load(job + 8 * KERNEL), job, part, thread)


@subroutine
def _share(board: int, job: int) -> None:
    """Posts the job, joins in, and returns when no helper is in it any more."""
    for share in range(load(job + 8 * SHARES)):
        store(board + 8 * (_CLAIMED + _LINE * share), 0)
    exchange(board + 8 * _JOB, job)
    fetch_add(board + 8 * _SERIAL, 1)
    _work(board, job, 0)
    exchange(board + 8 * _JOB, 0)
    while load_atomic(board + 8 * _INSIDE):
        _changes(board, _INSIDE, max(load_atomic(board + 8 * _INSIDE), 1))


@entry_point("boolean(int64, int64, int64)")
def run(board: int, job: int, given: int) -> bool:
    """Does the job on `given`, the id of a tuple of arrays and Nones.

    Returns False, with nothing done, unless each array is aligned and in C order.
    """
    for at in range(headers.tuple_length(given)):
        array = headers.tuple_item(given, at)
        is_none = array == load(board + 8 * NONE)
        if not (is_none or headers.is_packed(array)):
            return False
        store(job + 8 * (GIVEN + at), 0 if is_none else headers.data(array))
    if load(job + 8 * GEMM):
        _count_blas_users(board, 1)
    if load(job + 8 * SHARES) > 1 and not exchange(board + 8 * _TAKEN, 1):
        _share(board, job)
        exchange(board + 8 * _TAKEN, 0)
    else:
        for part in range(load(job + 8 * PARTS)):
            call_kernel(load(job + 8 * KERNEL), job, part, 0)
    if load(job + 8 * GEMM):
        _count_blas_users(board, -1)
    return True


@entry_point("void(int64, int64)")
def serve(board: int, thread: int) -> None:
    """Helps with each job that has a share for this thread, until there has been none for long."""
    seen, idle = -1, 0
    while idle < _IDLE_ROUNDS and not load_atomic(board + 8 * CLOSING):
        idle += 1
        if _changes(board, _SERIAL, seen):
            seen = load_atomic(board + 8 * _SERIAL)
            fetch_add(board + 8 * _INSIDE, 1)  # first, so that the job cannot end under us
            job = load_atomic(board + 8 * _JOB)
            if job and thread < load(job + 8 * SHARES):
                _work(board, job, thread)
                idle = 0
            fetch_add(board + 8 * _INSIDE, -1)
    exchange(board + 8 * (AWAKE + thread), 0)
