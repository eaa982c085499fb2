"""What a worker process shows its supervisor: which call of the target it is in, for which case.

A worker that has died cannot explain itself. So the next one is told of the call that was fatal,
fails it without making it, and reports that like any other failure. Outside a worker, nothing here
has any effect.
"""

import ctypes
import os
import pickle
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from enum import IntEnum
from functools import partial
from itertools import count
from typing import Any

from truestep.adapters.devices import is_gpu_lost, wait_for_gpu
from truestep.core.errors import summarize
from truestep.judge.failure import Failure, Refusal

FATAL_KINDS = ("crash", "timeout")


class Phase(IntEnum):
    OURS = 0
    IMPORT = 1
    CALL = 2


class Activity(ctypes.Structure):
    """It lies in shared memory, so a call costs no message, and it outlasts the worker."""

    _fields_ = (
        ("phase", ctypes.c_int),
        ("entries", ctypes.c_int64),  # into the target's code, in the worker's whole life
        ("calls", ctypes.c_int64),  # begun in this case, or else in this job outside any case
        ("row", ctypes.c_int),  # 0 outside a case
        ("case_size", ctypes.c_int),
        ("case", ctypes.c_ubyte * 2**16),  # pickled
        ("last_words", ctypes.c_char * 1024),
    )

    def read_case(self) -> bytes:
        return ctypes.string_at(self.case, self.case_size)

    def write_case(self, pickled: bytes) -> None:
        self.case_size = len(pickled) if len(pickled) <= len(self.case) else 0
        ctypes.memmove(self.case, pickled, self.case_size)


@dataclass(frozen=True)
class Death:
    kind: str  # one of FATAL_KINDS
    what: str  # such as "exited with status 0"
    phase: Phase
    row: int
    case: Any  # None outside a case
    call: int
    skips_rest: bool = False  # the later calls are not made either
    may_shrink: bool = False  # smaller cases are tried, each at the risk of another worker

    @property
    def problem(self) -> str:
        if self.phase == Phase.OURS:  # as a stray write does, at the next allocation
            return f"the target's process {self.what} between two calls"
        return f"the target {self.what}"

    def covers(self, row: int, case: Any, call: int) -> bool:
        is_due = call == max(self.call, 1) or (self.skips_rest and call > self.call)
        return is_due and (row, repr(case)) == (self.row, repr(self.case))


_activity: Activity | None = None
_deaths: Sequence[Death] = ()
_row_numbers = count(1)
_case: Any = None


def begin_job(activity: Activity, deaths: Sequence[Death]) -> None:
    """`deaths` are those of earlier workers at the same job."""
    global _activity, _deaths, _row_numbers
    _activity, _deaths, _row_numbers, activity.calls = activity, deaths, count(1), 0


class RowWatch:
    """A row may run others within it. Each has a number, which is the same in the next worker."""

    def __init__(self) -> None:
        self._number = next(_row_numbers)
        # The latest in one of its cases, which has the smallest case.
        self.death = next((x for x in reversed(_deaths) if x.row == self._number), None)

    def around(self, play: Callable[..., None]) -> Callable[..., None]:
        """`play` takes a case first."""
        return play if _activity is None else partial(self._play, _activity, play)

    def _play(self, activity: Activity, play: Callable[..., None], case: Any, *rest: Any) -> None:
        global _case
        outer = _case, activity.row, activity.calls, activity.read_case()
        _case, activity.row, activity.calls = case, self._number, 0
        activity.write_case(pickle.dumps(case))
        try:
            play(case, *rest)
        finally:
            _case, activity.row, activity.calls = outer[:3]
            activity.write_case(outer[3])


def _count_call() -> Death | None:
    """Gives the death that this call led to in an earlier worker, if it did."""
    if _activity is None:
        return None
    _activity.calls += 1
    return next((x for x in _deaths if x.covers(_activity.row, _case, _activity.calls)), None)


@contextmanager
def timed(phase: Phase) -> Iterator[None]:
    """The time limit runs only in here."""
    if _activity is None or _activity.phase != Phase.OURS:
        yield
        return
    _activity.entries += 1
    _activity.phase = phase
    try:
        yield
    finally:
        _activity.phase = Phase.OURS


def _end_worker(what: str) -> None:
    """For a target that has left the process unfit for another call."""
    if _activity is not None:
        _activity.last_words = what.encode(errors="replace")[:1000]
        os._exit(1)


@contextmanager
def target_code() -> Iterator[None]:
    """Wraps the target's own code and nothing else, so that no bug of ours is blamed on it."""
    if death := _count_call():
        raise Failure(death.kind, death.problem)
    with timed(Phase.CALL):
        try:
            yield
            wait_for_gpu()
        except NotImplementedError as error:
            raise Refusal(summarize(error)) from error
        except (Exception, SystemExit) as error:
            if is_gpu_lost():
                _end_worker(f"left the GPU unusable, with {summarize(error)}")
            raise Failure("raised", f"the target raised {summarize(error)}") from error
        except BaseException as error:  # in a worker it is no Ctrl-C, but such as a panic in Rust
            _end_worker(f"raised {summarize(error)}")
            raise
