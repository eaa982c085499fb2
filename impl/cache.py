"""Keeps compiled code on disk, under a digest of all that decides it."""

import hashlib
import os
import threading
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

_DIGEST_BYTES = 32


def user_cache(name: str) -> Path:
    base = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    return Path(base, "truestep", name)


def cached(folder: Path, identity: object, build: Callable[[], bytes]) -> bytes:
    """What `build` gives, or gave for the same `identity`. Without a usable cache it builds."""
    path = folder / hashlib.sha256(repr(identity).encode()).hexdigest()
    with suppress(OSError):
        stored = path.read_bytes()
        if _digest(stored[_DIGEST_BYTES:]) == stored[:_DIGEST_BYTES]:
            return stored[_DIGEST_BYTES:]
    code = build()
    with suppress(OSError):
        folder.mkdir(parents=True, exist_ok=True)
        draft = path.with_suffix(f".{os.getpid()}.{threading.get_ident()}")
        draft.write_bytes(_digest(code) + code)
        draft.replace(path)
    return code


def _digest(code: bytes) -> bytes:
    return hashlib.sha256(code).digest()
