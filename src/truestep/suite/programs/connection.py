"""The conversation with a program, and how long the program lives."""

import json
import math
import signal
import threading
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from functools import cached_property
from typing import Any

from truestep.judge.arrays import Array
from truestep.judge.failure import Refusal
from truestep.suite.programs.hello import Hello, read_hello
from truestep.suite.programs.messages import Message
from truestep.suite.programs.process import Breach, Process, excerpt
from truestep.suite.programs.program import Program, ProgramError
from truestep.suite.programs.wire import PROTOCOL, read_patterns

_HELLO = Message("the hello", {"kind": "hello", "protocol": PROTOCOL}, {})
# A reply may be this much longer than its elements and its request together.
_SLACK = 2**20
_BYTES_PER_ELEMENT = 32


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
            raise Breach(f"printed {excerpt(first)}, which is not a JSON object,")
        if first == line:
            raise Breach("printed the request back")
        if rest:
            raise Breach(f"printed {excerpt(rest)} after its reply")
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
