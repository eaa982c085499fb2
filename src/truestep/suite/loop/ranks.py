"""Calls a user's function on several gloo ranks of this machine, over loopback.

The ranks are forked at the first call, so the function need not be importable, and they serve
until `close_ranks`. A reproduction calls this module too.
"""

import contextlib
import datetime
import os
import pickle
import signal
import sys
import tempfile
from collections.abc import Callable, Sequence
from multiprocessing.connection import Connection, Pipe, wait
from typing import Any, NoReturn

from truestep.core.errors import summarize

Function = Callable[..., Any]

_PATIENCE = datetime.timedelta(seconds=60)  # of a rank that waits for the others


class RankError(Exception):
    """A rank raised or died."""


class _Ranks:
    def __init__(self, function: Function, count: int) -> None:
        self.function, self.count = function, count
        self._folder = tempfile.TemporaryDirectory()
        self._children: dict[Connection, int] = {}
        for rank in range(count):
            ours, theirs = Pipe()
            if not (child := os.fork()):
                for each in (ours, *self._children):  # or no rank would see its parent end
                    each.close()
                self._serve(rank, theirs)
            theirs.close()
            self._children[ours] = child

    def _serve(self, rank: int, pipe: Connection) -> NoReturn:
        try:
            import torch
            import torch.distributed as dist

            torch.set_num_threads(1)  # a fork has none of its parent's threads
            os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
            store = f"file://{self._folder.name}/store"
            dist.init_process_group("gloo", store, _PATIENCE, self.count, rank)
            while True:
                job, arguments = pickle.loads(pipe.recv_bytes())
                pipe.send_bytes(pickle.dumps((job(self.function, *arguments), None)))
        except Exception as error:
            pipe.send_bytes(pickle.dumps((None, summarize(error))))
            pipe.recv_bytes()  # to end now would raise in the other ranks, which are not at fault
        finally:
            os._exit(0)

    def run(self, job: Function, arguments: Sequence[Sequence[Any]]) -> list[Any]:
        """Plain pickles, since those of `multiprocessing` would share each tensor's memory."""
        pipes, results = list(self._children), {}
        for pipe, each in zip(pipes, arguments, strict=True):
            pipe.send_bytes(pickle.dumps((job, each)))
        while waiting := [pipe for rank, pipe in enumerate(pipes) if rank not in results]:
            for rank in map(pipes.index, wait(waiting)):  # type: ignore[arg-type]
                try:
                    results[rank], error = pickle.loads(pipes[rank].recv_bytes())
                except (EOFError, ConnectionError):
                    error = "its process ended"
                if error:
                    raise RankError(f"on rank {rank}, {error}")
        return [results[rank] for rank in range(self.count)]

    def close(self) -> None:
        for pipe, child in self._children.items():
            with contextlib.suppress(ProcessLookupError, ChildProcessError):
                os.kill(child, signal.SIGKILL)
                os.waitpid(child, 0)
            pipe.close()
        self._folder.cleanup()


_running: list[_Ranks] = []


def close_ranks() -> None:
    while _running:
        _running.pop().close()


def _on_ranks(function: Function, job: Function, arguments: Sequence[Sequence[Any]]) -> list[Any]:
    if not any(x.function is function and x.count == len(arguments) for x in _running):
        close_ranks()
        _running.append(_Ranks(function, len(arguments)))
    try:
        return _running[0].run(job, arguments)
    except BaseException:  # the others may be waiting in a collective
        close_ranks()
        raise


def clip_on_ranks(
    function: Function, ranks: int, grads: list[Any], reads_grad: bool, /, **options: Any
) -> tuple[list[Any], list[Any]]:
    """Deals the tensors out in turn. Gives them back clipped, with each rank's norm."""
    shards = [(grads[rank::ranks], reads_grad, options) for rank in range(ranks)]
    clipped, norms = zip(*_on_ranks(function, _clip, shards), strict=True)
    return [each for turn in zip(*clipped, strict=True) for each in turn], list(norms)


def _clip(function: Function, grads: list[Any], reads_grad: bool, options: Any) -> tuple[Any, Any]:
    params = [each.new_zeros(each.shape).requires_grad_() for each in grads if reads_grad]
    for param, grad in zip(params, grads, strict=False):
        param.grad = grad
    match function(params or grads, **options):
        case (list() | tuple() as clipped, norm):
            return clipped, norm
        case list() | tuple() as clipped:
            return clipped, None
        case norm:
            return [each.grad for each in params] or grads, norm


def accumulate_on_ranks(
    function: Function, ranks: int, batches: list[Any], counts: list[int], /, **options: Any
) -> list[Any]:
    """Deals the micro-batches out in turn, and gives each rank's result."""
    dealt = [(batches[rank::ranks], counts[rank::ranks], options) for rank in range(ranks)]
    return _on_ranks(function, _accumulate, dealt)


def _accumulate(function: Function, batches: list[Any], counts: list[int], options: Any) -> Any:
    return function(batches, counts, **options)
