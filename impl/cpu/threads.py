"""Helper threads that sleep between steps.

numba's own pools do not fit: its OpenMP pool aborts after a fork, and its work queue aborts when
two Python threads use it at once.
"""

import os
import threading
from collections.abc import Callable
from queue import SimpleQueue

import numba

LIMIT: int = numba.config.NUMBA_NUM_THREADS  # the usable cores, unless that variable says otherwise

Task = Callable[[int], object]

_inboxes: list[SimpleQueue[Task]] = []

if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_inboxes.clear)  # threads do not survive a fork


def _serve(inbox: SimpleQueue[Task], number: int) -> None:
    while True:
        inbox.get()(number)


def _start_helper() -> None:
    inbox: SimpleQueue[Task] = SimpleQueue()
    number = len(_inboxes) + 1
    threading.Thread(target=_serve, args=(inbox, number), name="truestep", daemon=True).start()
    _inboxes.append(inbox)


def offer(task: Task, helpers: int) -> None:
    """Asks up to `helpers` threads to call `task` with their number, which counts from 1.

    A helper may come late or never, so the caller must be able to do all of the work itself.
    """
    try:
        while len(_inboxes) < helpers:
            _start_helper()
    except RuntimeError:  # the system has no thread to give, or Python is shutting down
        pass
    for inbox in _inboxes[:helpers]:
        inbox.put(task)
