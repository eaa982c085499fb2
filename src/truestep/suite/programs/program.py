"""A program to check, as plain data."""

import math
import os
import shlex
from collections.abc import Sequence
from dataclasses import dataclass
from numbers import Real

from truestep.core.errors import TruestepError, UsageError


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
