"""Processes that run a target's code, so that its crash or its hang is seen from outside."""

import math
import multiprocessing
import os
import pickle
import signal
import sys
import threading
import time
import traceback
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from multiprocessing.connection import Connection, wait
from multiprocessing.sharedctypes import RawValue
from numbers import Real
from types import ModuleType
from typing import Any, Self, TypeVar

from truestep.adapters.watching import Activity, Death, Phase, begin_job
from truestep.core.errors import TruestepError, UsageError, summarize
from truestep.core.streams import outliving_readers
from truestep.suite.programs.connection import ending

Answer = TypeVar("Answer")
# It yields what it waits on, so that one thread can serve several workers.
Task = Generator[Connection, None, Answer]

_DEFAULT_LIMIT = 120.0  # seconds for one call, which may have to compile a kernel
_PATIENCE = 10  # an import, or by default a huge tensor, may take so many times as long
_TICK = 0.1
_GRACE = 2.0  # seconds to exit in

_start_method = ContextVar("start_method", default="spawn")


def default_limit(huge: bool = False) -> float:
    return _DEFAULT_LIMIT * (_PATIENCE if huge else 1)


def read_limit(timeout: Any) -> float | None:
    is_number = isinstance(timeout, Real) and not isinstance(timeout, bool)
    if timeout is not None and not (is_number and 0 < timeout <= math.inf):
        raise UsageError(f"the timeout must be some seconds above 0, not {timeout!r}")
    return None if timeout is None else float(timeout)


@contextmanager
def forking() -> Iterator[None]:
    """For a caller that has run no target's code: workers are forked, which spares their imports.

    A fork would inherit the locks of a library's threads, and not the threads.
    """
    threaded = {"cupy", "jax", "numba", "torch", "truestep.impl.cpu.threads"}
    is_safe = sys.platform == "linux" and not threaded & set(sys.modules)
    token = _start_method.set("fork" if is_safe else "spawn")
    try:
        yield
    finally:
        _start_method.reset(token)


class WorkerDied(Exception):
    def __init__(self, death: Death) -> None:
        self.death = death


def fatal_error(target: object, death: Death, during: str) -> TruestepError:
    """For a death that belongs to no row."""
    during = "imported" if death.phase == Phase.IMPORT else during
    advice = "; --timeout changes the limit" * (death.kind == "timeout")
    return TruestepError(f"{target} {death.what} while it was {during}{advice}")


class Worker:
    """Starts when it is first needed, and again after a death. `limit` is in seconds."""

    def __init__(self, limit: float, needs_main: bool = False) -> None:
        self._limit, self._needs_main = limit, needs_main
        self._process: Any = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_type: object, *details: object) -> None:
        if self._process and not error_type:
            with suppress(OSError):
                self._pipe.send(None)
            self._process.join(_GRACE)
        self._stop()

    def another(self) -> "Worker":
        return Worker(self._limit, self._needs_main)

    @property
    def is_running(self) -> bool:
        return self._process is not None

    def call(self, job: Callable[[], Answer], deaths: Sequence[Death] = ()) -> Task[Answer]:
        """Raises what `job` does, or WorkerDied. The calls in `deaths` fail, and are not made."""
        if not self._process:
            self._start()
        try:
            self._pipe.send((job, deaths))
            yield from self._wait()
            answer: Answer
            answer, error = self._pipe.recv()
        except (EOFError, OSError):
            raise self._crashed() from None
        if error:
            raise error
        return answer

    def _start(self) -> None:
        context: Any = multiprocessing.get_context(_start_method.get())
        self._activity = RawValue(Activity)
        self._pipe, theirs = context.Pipe()
        process = context.Process(target=_serve, args=(theirs, self._activity))
        # A spawned process would run the caller's script again, and its call of `check` with it.
        main = sys.modules["__main__"]
        if _start_method.get() == "spawn" and not self._needs_main:
            sys.modules["__main__"] = ModuleType("__main__")
        try:
            process.start()
            self._process = process
        finally:
            sys.modules["__main__"] = main
            theirs.close()

    def _wait(self) -> Task[None]:
        entry, spent, last = None, 0.0, time.monotonic()
        while not self._pipe.poll():
            if not self._process.is_alive():  # something that it started holds the pipe open
                raise EOFError
            now, entries, phase = time.monotonic(), self._activity.entries, self._activity.phase
            # Time in which this process did not run either, as on a stalled machine, is left out.
            spent = spent + min(now - last, 2 * _TICK) if phase and entries == entry else 0.0
            entry, last = entries, now
            if spent > (limit := self._limit * (_PATIENCE if phase == Phase.IMPORT else 1)):
                raise self._died("timeout", f"did not return within the timeout of {limit:g} s")
            yield self._pipe

    def _crashed(self) -> Exception:
        self._process.join(_GRACE)
        status, said = self._process.exitcode, self._activity.last_words.decode(errors="replace")
        if status == -9 and self._activity.phase == Phase.OURS:
            self._stop()
            return TruestepError(
                "a worker was killed outside the target's code, as when memory runs out"
            )
        what = "closed its worker's pipe" if status is None else said or ending(status)
        return self._died("crash", what)

    def _died(self, kind: str, what: str) -> WorkerDied:
        self._stop()
        seen = self._activity
        case = pickle.loads(seen.read_case()) if seen.case_size else None
        row = seen.row if seen.case_size else 0
        return WorkerDied(Death(kind, what, Phase(seen.phase), row, case, seen.calls))

    def _stop(self) -> None:
        process, self._process = self._process, None
        if process:
            if sys.platform != "win32":
                with suppress(ProcessLookupError, PermissionError):
                    os.killpg(process.pid, signal.SIGKILL)
            process.kill()
            process.join()
            self._pipe.close()


def finish(*tasks: Task[Answer]) -> list[Answer]:
    """Runs them side by side."""
    answers: dict[int, Answer] = {}
    while True:
        pipes = []
        for at in [each for each in range(len(tasks)) if each not in answers]:
            try:
                pipes.append(next(tasks[at]))
            except StopIteration as stop:
                answers[at] = stop.value
        if not pipes:
            return [answers[at] for at in range(len(tasks))]
        wait(pipes, _TICK)


def ask(worker: Worker, job: Callable[[], Answer], target: object, during: str) -> Answer:
    """For work that is no row, so that a death is an error: "`target` … while it was `during`"."""
    try:
        return finish(worker.call(job))[0]
    except WorkerDied as died:
        raise fatal_error(target, died.death, during) from None


def _serve(pipe: Connection, activity: Activity) -> None:
    _end_with_the_parent()
    # By the line, so that a crash loses nothing. The parent's own may belong to a progress bar.
    for name, descriptor in (("stdout", 1), ("stderr", 2)):
        with suppress(OSError):
            stream = open(descriptor, "w", 1, errors="backslashreplace", closefd=False)  # noqa: SIM115
            setattr(sys, name, stream)
    with outliving_readers():
        while request := pipe.recv():
            job, deaths = request
            begin_job(activity, deaths)
            try:
                pipe.send((job(), None))
            except TruestepError as error:
                pipe.send((None, error))
            except Exception as error:  # which may not survive pickling
                stand_in = RuntimeError(f"in a worker: {summarize(error)}")
                stand_in.add_note(traceback.format_exc())
                pipe.send((None, stand_in))


def _end_with_the_parent() -> None:
    """However the parent ends, and together with whatever the target has started."""
    parent = multiprocessing.parent_process()
    assert parent
    if sys.platform == "win32":
        signal.signal(signal.SIGINT, signal.SIG_IGN)
    else:
        os.setsid()  # so Ctrl-C reaches only the parent, which ends this session
    if sys.platform == "linux":
        import fcntl

        # The kernel sends the signal as the parent's pipe closes, even if a target holds the GIL.
        fcntl.fcntl(parent.sentinel, fcntl.F_SETOWN, -os.getpid())
        fcntl.fcntl(parent.sentinel, fcntl.F_SETSIG, signal.SIGKILL)
        fcntl.fcntl(parent.sentinel, fcntl.F_SETFL, os.O_ASYNC)

    def follow() -> None:
        parent.join()
        if sys.platform != "win32":
            os.killpg(0, signal.SIGKILL)
        os._exit(1)

    threading.Thread(target=follow, daemon=True).start()
