"""Keeps compiled code, bounds and cases on disk, under a digest of all that decides them.

A file that is damaged, or a folder that cannot be written, only costs the time to work it out.
"""

import hashlib
import importlib
import os
import threading
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path

_DIGEST_BYTES = 32


def user_cache(name: str) -> Path:
    base = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    return Path(base, "truestep", name)


@cache
def source_digest() -> bytes:
    """Of the source that says what is true and what is tried, which is all but `impl`."""
    packages = ("truestep", "truestep.spec")
    folders = [Path(x) for name in packages for x in importlib.import_module(name).__path__]
    parts = [each for each in folders[0].iterdir() if each.is_dir() and each.name != "impl"]
    files = sorted({file for folder in (*parts, *folders[1:]) for file in folder.rglob("*.py")})
    return _digest(b"".join(each.read_bytes() for each in files))


def cached(folder: Path, identity: object, build: Callable[[], bytes]) -> bytes:
    """What `build` gives, or gave for the same `identity`."""
    if (content := load(folder, identity)) is None:
        save(folder, identity, content := build())
    return content


def load(folder: Path, identity: object) -> bytes | None:
    with suppress(OSError):
        stored = _path(folder, identity).read_bytes()
        if _digest(stored[_DIGEST_BYTES:]) == stored[:_DIGEST_BYTES]:
            return stored[_DIGEST_BYTES:]
    return None


def save(folder: Path, identity: object, content: bytes) -> None:
    path = _path(folder, identity)
    with suppress(OSError):
        folder.mkdir(parents=True, exist_ok=True)
        draft = path.with_suffix(f".{os.getpid()}.{threading.get_ident()}")
        draft.write_bytes(_digest(content) + content)
        draft.replace(path)


def _path(folder: Path, identity: object) -> Path:
    return folder / _digest(repr(identity).encode()).hex()


def _digest(content: bytes) -> bytes:
    return hashlib.sha256(content).digest()
