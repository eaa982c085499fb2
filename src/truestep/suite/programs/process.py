"""A child process that is sent one line at a time, and is never waited on without a limit."""

import os
import selectors
import signal
import subprocess
import time
import weakref
from contextlib import suppress

from truestep.suite.programs.program import Program, ProgramError

_CHUNK = 2**16
_TAIL = 400  # bytes of standard error that an error shows
_MOST_ERROR_OUTPUT = 2**26  # during one request
_GRACE = 1.0  # seconds to exit in, once its input or its output is closed


class Breach(Exception):
    """What the program did wrong, in words that follow its name."""


class Process:
    def __init__(self, program: Program) -> None:
        if os.name != "posix":
            raise ProgramError("running a program needs a POSIX system; use `truestep vectors`")
        pipe = subprocess.PIPE
        try:
            # In a session of its own, it can be ended together with all that it starts.
            self._child = child = subprocess.Popen(
                program.words, 0, stdin=pipe, stdout=pipe, stderr=pipe, start_new_session=True
            )
        except OSError as error:
            raise ProgramError(f"cannot run {program.words[0]}: {error.strerror}") from None
        self.kill = weakref.finalize(self, _kill, child)  # also when Python exits
        assert child.stdin and child.stdout and child.stderr
        self._in, self._out, self._err = child.stdin, child.stdout, child.stderr
        for each in (self._in, self._out, self._err):
            os.set_blocking(each.fileno(), False)
        self._timeout = float(program.timeout)
        self._tail, self._error_bytes = b"", 0

    def exchange(self, line: bytes, longest: int) -> bytes:
        """Sends a line and gives the one that comes back, of at most `longest` bytes."""
        deadline = time.monotonic() + self._timeout
        unsent, reply, self._error_bytes = memoryview(line + b"\n"), bytearray(), 0
        is_whole = False
        with selectors.DefaultSelector() as streams:
            streams.register(self._in, selectors.EVENT_WRITE)
            streams.register(self._out, selectors.EVENT_READ)
            streams.register(self._err, selectors.EVENT_READ)
            while unsent or not is_whole:
                if (left := deadline - time.monotonic()) <= 0:
                    raise Breach(self._lateness(bool(unsent), bool(reply)))
                ready = [key.fileobj for key, _ in streams.select(min(left, 3600))]
                if self._err in ready and not self._read_errors():
                    streams.unregister(self._err)
                if self._in in ready and not (unsent := self._write(unsent)):
                    streams.unregister(self._in)
                if self._out in ready:
                    if not (chunk := self._out.read(_CHUNK)):
                        raise Breach(self._ending("closed its output"))
                    reply += chunk
                    is_whole |= b"\n" in chunk
                if len(reply) > longest:
                    raise Breach(f"flooded its output with {excerpt(reply)}")
                if self._error_bytes > _MOST_ERROR_OUTPUT:
                    raise Breach("flooded its standard error")
        return bytes(reply)

    def last_words(self) -> str:
        """The end of its standard error."""
        for _ in range(16):  # a pipe holds no more
            self._read_errors()
        return " ".join(self._tail.decode(errors="replace").split())

    def close(self) -> None:
        """Lets it see the end of its input and leave, and then ends whatever is left."""
        try:
            self._in.close()
            self._status()
        finally:
            self.kill()

    def _write(self, unsent: memoryview) -> memoryview:
        try:
            return unsent[self._in.write(unsent[:_CHUNK]) or 0 :]
        except BrokenPipeError:
            return unsent[:0]  # its output or its exit will say more

    def _read_errors(self) -> bool:
        chunk = self._err.read(_CHUNK) or b""
        self._tail = (self._tail + chunk)[-_TAIL:]
        self._error_bytes += len(chunk)
        return bool(chunk)

    def _status(self) -> int | None:
        with suppress(subprocess.TimeoutExpired):
            return self._child.wait(min(_GRACE, self._timeout))
        return None

    def _ending(self, otherwise: str) -> str:
        return otherwise if (status := self._status()) is None else ending(status)

    def _lateness(self, is_unread: bool, has_begun: bool) -> str:
        if self._child.poll() is not None:  # something that it started holds the pipes open
            return self._ending("")
        what = "read its input" if is_unread else "end its line" if has_begun else "flush a reply"
        return f"did not {what} within the timeout of {self._timeout:g} s"


def ending(status: int) -> str:
    if status < 0:
        return f"died of signal {-status} ({signal.strsignal(-status)})"
    return f"exited with status {status}"


def excerpt(data: bytes | bytearray) -> str:
    return repr(data[:60].decode(errors="replace").rstrip("\r\n")) + "..." * (len(data) > 61)


def _kill(child: subprocess.Popen[bytes]) -> None:
    with suppress(ProcessLookupError, PermissionError):
        os.killpg(child.pid, signal.SIGKILL)
    with suppress(subprocess.TimeoutExpired):
        child.wait(_GRACE)
    for each in filter(None, (child.stdin, child.stdout, child.stderr)):
        each.close()
