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
from typing import Any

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
    case: Any  # None outside a case
    call: int
    skips_rest: bool = False  # the later calls are not made either
    may_shrink: bool = False  # smaller cases are tried, each at the risk of another worker

    @property
    def problem(self) -> str:
        if self.phase == Phase.OURS:  # as a stray write does, at the next allocation
            return f"the target's process {self.what} between two calls"
        return f"the target {self.what}"

    def covers(self, case: Any, call: int) -> bool:
        is_due = call == max(self.call, 1) or (self.skips_rest and call > self.call)
        return is_due and repr(case) == repr(self.case)


_activity: Activity | None = None
_deaths: Sequence[Death] = ()
_case: Any = None


def begin_job(activity: Activity, deaths: Sequence[Death]) -> None:
    """`deaths` are those of earlier workers at the same job."""
    global _activity, _deaths
    _activity, _deaths, activity.calls = activity, deaths, 0


def death_in_a_case() -> Death | None:
    """The latest, which has the smallest case."""
    return next((each for each in reversed(_deaths) if each.case is not None), None)


@contextmanager
def playing(case: Any) -> Iterator[None]:
    global _case
    if _activity is None:
        yield
        return
    outer = _case, _activity.calls, _activity.read_case()
    _case, _activity.calls = case, 0
    _activity.write_case(pickle.dumps(case))
    try:
        yield
    finally:
        _case, _activity.calls = outer[:2]
        _activity.write_case(outer[2])


def watched(play: Callable[..., None]) -> Callable[..., None]:
    """`play`, whose first argument is a case."""

    def watched_play(case: Any, *arguments: Any) -> None:
        with playing(case):
            play(case, *arguments)

    return play if _activity is None else watched_play


def count_call() -> Death | None:
    """Gives the death that this call led to in an earlier worker, if it did."""
    if _activity is None:
        return None
    _activity.calls += 1
    return next((each for each in _deaths if each.covers(_case, _activity.calls)), None)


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


def end_worker(what: str) -> None:
    """For a target that has left the process unfit for another call."""
    if _activity is not None:
        _activity.last_words = what.encode(errors="replace")[:1000]
        os._exit(1)
