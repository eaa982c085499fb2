"""Reads small text files, and writes files so that a crash leaves the old or the new one, whole."""

import json
import os
import re
import secrets
import stat
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO, Literal

from truestep.core.errors import UsageError

if sys.platform != "win32":
    import fcntl

PathLike = str | os.PathLike[str]
Chunks = Sequence[bytes | memoryview]

_DRAFT = ".truestep-{}.draft"
_OPENINGS = {"JSON": rb'\s*\{\s*["}]', "HTML": rb"\s*<[!A-Za-z]"}
_OPENING_BYTES = 256
_MAX_TEXT_BYTES = 2**20


def read_path(path: object) -> Path:
    text = os.fspath(path) if isinstance(path, os.PathLike) else path
    if not isinstance(text, str) or not text or "\0" in text:
        raise UsageError(f"a file's name must be a path, not {path!r}")
    return Path(text)


def require_writable(path: PathLike) -> None:
    """Fails now, and not after a minute of work."""
    given = read_path(path)
    with _writing(given):
        if given.is_dir():
            raise UsageError(f"cannot write {given}: it is a folder")
        if not given.parent.is_dir():
            raise UsageError(f"cannot write {given}: the folder {given.parent} does not exist")
        needed = [given] if given.exists() else []
        if not _is_stream(given):
            needed.append(Path(os.path.realpath(given)).parent)
        if not all(os.access(each, os.W_OK) for each in needed):
            raise UsageError(f"cannot write {given}: permission denied")


def require_replaceable(path: PathLike, kind: Literal["JSON", "HTML"]) -> None:
    """Refuses to overwrite a file of another kind, which is likely an input named by mistake."""
    require_writable(path)
    given = read_path(path)
    with _writing(given):
        if given.is_file() and not _is_stream(given):
            with given.open("rb") as file:
                start = file.read(_OPENING_BYTES)
            if start.strip() and not re.match(_OPENINGS[kind], start):
                raise UsageError(f"cannot write {given}: it is there already, and is not {kind}")


def write_json(data: Mapping[str, Any], path: PathLike) -> None:
    write_atomically(path, f"{json.dumps(data, indent=2, allow_nan=False)}\n".encode())


def write_atomically(path: PathLike, *chunks: bytes | memoryview) -> None:
    """Replaces the file, or the one that it links to. A pipe or a device is written as it is."""
    require_writable(path)
    given = read_path(path)
    with _writing(given):
        if _is_stream(given):
            with suppress(BrokenPipeError), given.open("ab") as stream:  # its reader has left
                stream.writelines(chunks)
        else:
            target = Path(os.path.realpath(given))
            replace_files(target.parent, {target.name: chunks})


def replace_files(folder: Path, contents: Mapping[str, Chunks]) -> None:
    """The old files stay until all of the new ones are on the disk. A link is not followed."""
    _remove_stale_drafts(folder)
    with ExitStack() as stack:
        drafts = [stack.enter_context(_draft(folder / x, data)) for x, data in contents.items()]
        for draft, name in zip(drafts, contents, strict=True):
            draft.replace(folder / name)
    with suppress(OSError):  # not every file system can sync a folder
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


@contextmanager
def _writing(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise UsageError(f"cannot write {path}: {error.strerror}") from None


def _is_stream(path: Path) -> bool:
    """Whether a rename would miss its reader, as with /dev/stdout even where that is a file."""
    try:
        found = path.stat()
    except FileNotFoundError:
        return False
    for descriptor in (1, 2):
        with suppress(OSError):
            if os.path.samestat(found, os.fstat(descriptor)):
                return True
    return not stat.S_ISREG(found.st_mode)


@contextmanager
def _draft(target: Path, chunks: Chunks) -> Iterator[Path]:
    """A whole copy beside `target`, with its permissions. It is locked while its writer lives."""
    path = target.with_name(_DRAFT.format(secrets.token_hex(8)))
    try:
        with path.open("xb") as file:
            if not try_lock(file) or not path.exists():  # another writer took it for a stale one
                with _draft(target, chunks) as another:
                    yield another
                return
            if target.is_file():
                with suppress(OSError):
                    path.chmod(stat.S_IMODE(target.stat().st_mode))
            file.writelines(chunks)
            file.flush()
            os.fsync(file.fileno())
            if sys.platform == "win32":
                file.close()  # it cannot rename an open file
            yield path
    finally:
        path.unlink(missing_ok=True)


def _remove_stale_drafts(folder: Path) -> None:
    """Removes the drafts that killed writers have left."""
    for path in folder.glob(_DRAFT.format("[0-9a-f]" * 16)):
        with suppress(OSError):
            if path.is_file():
                with path.open("r+b") as file:
                    if try_lock(file):
                        path.unlink()


def try_lock(file: BinaryIO | int) -> bool:
    """Locks an open file or folder until it is closed. False if another writer holds it."""
    if sys.platform != "win32":
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:  # any other error is from a file system with no locks
            return not isinstance(error, BlockingIOError)
    return True


def read_text(path: PathLike, what: str) -> str:
    """UTF-8 or UTF-16. `what` names the kind of file that was wanted, as in "config"."""
    try:
        with read_path(path).open("rb") as file:
            content = file.read(_MAX_TEXT_BYTES + 1)
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}") from None
    if len(content) > _MAX_TEXT_BYTES:
        raise UsageError(f"{path} is no {what}: it is larger than 1 MB")
    try:
        return content.decode(json.detect_encoding(content))  # it knows each byte-order mark
    except UnicodeDecodeError as error:
        line = content.count(b"\n", 0, error.start) + 1
        raise UsageError(f"{path} is no {what}: line {line} is not UTF-8 or UTF-16") from None
