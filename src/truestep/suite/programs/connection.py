"""A program as a child process, and the conversation with it. No wait is without a limit."""

import json
import math
import os
import selectors
import shlex
import signal
import subprocess
import threading
import time
import weakref
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass
from functools import cached_property
from numbers import Real
from typing import Any

from truestep.core.errors import TruestepError, UsageError
from truestep.judge.arrays import Array
from truestep.judge.failure import Refusal
from truestep.suite.programs.protocol import (
    PROTOCOL,
    Breach,
    Hello,
    Message,
    read_hello,
    read_patterns,
)

_CHUNK = 2**16
_TAIL = 400  # bytes of standard error that an error shows
_MOST_ERROR_OUTPUT = 2**26  # during one request
_GRACE = 1.0  # seconds to exit in, once its input or its output is closed
_HELLO = Message("the hello", {"kind": "hello", "protocol": PROTOCOL}, {})
# A reply may be this much longer than its elements and its request together.
_SLACK = 2**20
_BYTES_PER_ELEMENT = 32


class ProgramError(TruestepError):
    """The program cannot be talked to. That is no verdict on its arithmetic."""


@dataclass(frozen=True)
class Program:
    """A program that answers requests on its standard input and output.

    command: text, which is split as a shell would but run with none, or the words themselves.
    timeout: the seconds that it may take over each reply.
    """

    command: str | os.PathLike[str] | Sequence[str | os.PathLike[str]]
    timeout: float = 10

    def __post_init__(self) -> None:
        is_number = isinstance(self.timeout, Real) and not isinstance(self.timeout, bool)
        if not is_number or not 0 < self.timeout < math.inf:
            raise UsageError(f"the timeout must be some seconds above 0, not {self.timeout!r}")
        if not self.words or not self.words[0] or "\0" in "".join(self.words):
            raise UsageError(f"the command {self.command!r} names no program")

    def __str__(self) -> str:
        return shlex.join(self.words)

    @property
    def words(self) -> tuple[str, ...]:
        command = [self.command] if isinstance(self.command, os.PathLike) else self.command
        try:
            return tuple(
                shlex.split(command) if isinstance(command, str) else map(os.fsdecode, command)
            )
        except ValueError as error:
            raise UsageError(f"cannot split the command {command!r}: {error}") from None
        except TypeError:
            raise UsageError(f"the command must be text or a list of it, not {command!r}") from None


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
                    raise Breach(f"flooded its output with {_excerpt(reply)}")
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


def _excerpt(data: bytes | bytearray) -> str:
    return repr(data[:60].decode(errors="replace").rstrip("\r\n")) + "..." * (len(data) > 61)


def _kill(child: subprocess.Popen[bytes]) -> None:
    with suppress(ProcessLookupError, PermissionError):
        os.killpg(child.pid, signal.SIGKILL)
    with suppress(subprocess.TimeoutExpired):
        child.wait(_GRACE)
    for each in filter(None, (child.stdin, child.stdout, child.stderr)):
        each.close()


class Connection:
    """Starts the program when it is first needed. After one error, every request repeats it."""

    def __init__(self, program: Program) -> None:
        self.program = program
        self._process: Process | None = None
        self._error: ProgramError | None = None
        self._count = 0

    @cached_property
    def hello(self) -> Hello:
        with self._talking(_HELLO) as process:
            return read_hello(self._reply(process, _HELLO))

    def ask(self, message: Message) -> dict[str, Array]:
        """Raises Refusal if the program turns the request down."""
        with self._talking(message) as process:
            reply = self._reply(process, message)
            if reply.get("refused") is None:
                return _arrays(reply, message)
        raise Refusal(f"the program refused: {reply['refused']!s:.200}")

    def forgive(self) -> None:
        """After an error that no verdict depends on: the next request starts the program again."""
        self._error = None

    def close(self) -> None:
        if self._process:
            self._process.close()
        self._process = None

    def kill(self) -> None:
        if self._process:
            self._process.kill()
        self._process = None

    @contextmanager
    def _talking(self, message: Message) -> Iterator[Process]:
        if self._error:
            raise self._error
        process = self._process = self._process or Process(self.program)
        try:
            yield process
        except Breach as breach:
            said = f"; its standard error ends: {tail}" if (tail := process.last_words()) else ""
            self._error = ProgramError(f"{self.program} {breach} at {message.title}{said}")
            self.kill()
            raise self._error from None
        except BaseException:  # such as Ctrl-C, which leaves half a line in a pipe
            self.kill()
            raise

    def _reply(self, process: Process, message: Message) -> dict[str, Any]:
        self._count += 1
        line = message.line(self._count).encode()
        elements = sum(math.prod(shape) for _, shape in message.answers.values())
        text = process.exchange(line, _SLACK + len(line) + _BYTES_PER_ELEMENT * elements)
        first, _, rest = text.partition(b"\n")
        try:
            reply = json.loads(first)
        except (RecursionError, ValueError):
            reply = None
        if not isinstance(reply, dict):
            raise Breach(f"printed {_excerpt(first)}, which is not a JSON object,")
        if first == line:
            raise Breach("printed the request back")
        if rest:
            raise Breach(f"printed {_excerpt(rest)} after its reply")
        # Without this, a stray line would put each answer against the next question.
        if (id := reply.get("id")) != self._count:
            raise Breach(f"replied with the id {id!r:.20}, not {self._count},")
        return reply


def _arrays(reply: Mapping[str, Any], message: Message) -> dict[str, Array]:
    arrays = {}
    for key, (format, shape) in message.answers.items():
        if key not in reply:
            if key in message.optional:
                continue
            raise Breach(f'left "{key}" out of its reply')
        try:
            arrays[key] = read_patterns(reply[key], format, math.prod(shape)).reshape(shape)
        except ValueError as error:
            raise Breach(f'replied with a "{key}" that {error},') from None
    return arrays


_current: ContextVar[Connection | None] = ContextVar("connection", default=None)


def connection_to(program: Program) -> Connection:
    """Outside `connected`, the process ends when its last user is collected or Python exits."""
    current = _current.get()
    return current if current and current.program is program else Connection(program)


@contextmanager
def connected(target: Any) -> Iterator[None]:
    """If `target` is a Program, one process serves this whole block, and ends with it."""
    if not isinstance(target, Program) or (connection := connection_to(target)) is _current.get():
        yield
        return
    with ExitStack() as stack:
        stack.callback(_current.reset, _current.set(connection))
        if threading.current_thread() is threading.main_thread():
            _share_signals(connection, stack)
        stack.callback(connection.close)
        yield


def _share_signals(connection: Connection, stack: ExitStack) -> None:
    """A signal that ends Python with no clean-up must end the program first."""

    def end_both(number: int, frame: object) -> None:
        try:
            connection.kill()
        finally:
            signal.signal(number, signal.SIG_DFL)
            signal.raise_signal(number)

    for name in ("SIGTERM", "SIGHUP", "SIGQUIT"):
        if (number := getattr(signal, name, None)) and signal.getsignal(number) == signal.SIG_DFL:
            stack.callback(signal.signal, number, signal.signal(number, end_both))
