"""The errors that truestep raises on purpose."""

import difflib
from collections.abc import Iterable, Sequence


def escaped(text: str) -> str:
    """One line that cannot steer a terminal: a label or a file's name may hold control codes."""
    return "".join(x if x.isprintable() else repr(x)[1:-1] for x in text)


class TruestepError(Exception):
    """The base of every error that truestep raises on purpose. Its message is one line."""

    def __init__(self, message: str) -> None:
        line = " ".join(each.strip() for each in message.splitlines())
        super().__init__(escaped(line))


class UsageError(TruestepError, ValueError):
    """The call is wrong. Nothing was changed."""


class WorkLimitError(TruestepError):
    """An exact computation would pass its stated limit."""


def unknown(kind: str, name: object, choices: Iterable[str]) -> UsageError:
    """The error for a name that is not among `choices`, with the nearest one as a hint."""
    known = list(choices)
    nearest = difflib.get_close_matches(typed := str(name).lower(), known, cutoff=0.5)
    nearest.sort(key=lambda each: sorted(each) != sorted(typed))  # swapped letters come first
    if nearest:
        hint = f"did you mean {nearest[0]!r}?"
    else:
        hint = f"choose from {', '.join(known)}" if known else "there are none"
    return UsageError(f"unknown {kind} {name!r}; {hint}")


def summarize(error: BaseException) -> str:
    """Someone else's exception as one line."""
    lines = str(error).strip().splitlines()
    return f"{type(error).__name__}: {lines[0]}" if lines else type(error).__name__


def some_of(names: Sequence[str], most: int = 3) -> str:
    return ", ".join(names[:most]) + f" and {len(names) - most:,} more" * (len(names) > most)
