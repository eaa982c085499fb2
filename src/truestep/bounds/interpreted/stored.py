"""Keeps a row's bounds between runs, and what they said of results that conformed.

Each is filed under a digest of all that decides it, the source included, so no edit meets a stale
one. A failure never rests on one: it is worked out exactly.
"""

import hashlib
import marshal
import math
import sys
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any

import numpy as np

from truestep.bounds.expansion import structure_of
from truestep.bounds.interpreted.engine import Enclosed, Engine, Planes
from truestep.bounds.interpreted.machine import EXTENDED, machine_of
from truestep.bounds.interpreted.plans import enclose
from truestep.core.cache import load, save, source_digest, user_cache
from truestep.spec.arithmetic.expression import Expression

# In bytes, before compression. A large bound is about as quick to work out as to read.
_LARGEST_BOUND, _LARGEST_FILE = 2**15, 2**23


@dataclass
class _File:
    old: dict[bytes, bytes]
    used: dict[bytes, bytes] = field(default_factory=dict)
    size: int = 0


_open: ContextVar[_File | None] = ContextVar("open", default=None)


@contextmanager
def keeping_bounds(name: object) -> Iterator[None]:
    """One file has the bounds that were asked for under this name the last time."""
    folder, identity = user_cache("bounds"), (name, sys.implementation.cache_tag)
    stored = load(folder, identity)
    file = _File(marshal.loads(zlib.decompress(stored)) if stored else {})
    token = _open.set(file)
    try:
        yield
    finally:
        _open.reset(token)
    if file.used.keys() - file.old.keys():
        save(folder, identity, zlib.compress(marshal.dumps(file.used), 1))


def is_keeping() -> bool:
    return (file := _open.get()) is not None and file.size <= _LARGEST_FILE


def kept(question: object, arrays: Sequence[Any], work_out: Callable[[], bytes]) -> bytes:
    """While it `is_keeping`: an answer that follows from the question's text and these arrays."""
    file = _open.get()
    assert file
    forms = [(each.dtype.type.__name__, each.dtype.byteorder, each.shape) for each in arrays]
    digest = hashlib.sha256(source_digest() + repr((question, forms)).encode())
    for each in arrays:
        digest.update(_bytes(each))
    if (content := file.used.get(key := digest.digest())) is None:
        content = file.used[key] = file.old.get(key) or work_out()
        file.size += len(content)
    return content


def enclosed(
    engine: Engine,
    outputs: tuple[Expression, ...],
    inputs: Mapping[str, Planes | Enclosed],
    first_forms: bool,
) -> list[Enclosed]:
    """`enclose`, or what it gave in an earlier run."""
    sizes = [6 * math.prod(each.shape) for each in outputs]
    if not is_keeping() or sum(sizes) * engine.dtype.itemsize > _LARGEST_BOUND:
        return enclose(engine, outputs, inputs, first_forms)

    def work_out() -> bytes:
        found = enclose(engine, outputs, inputs, first_forms)
        return b"".join(_bytes(planes) for each in found for planes in each[1:])

    arrays = [
        x for each in inputs.values() for x in (each[1:] if isinstance(each, Enclosed) else [each])
    ]
    names = [(name, isinstance(each, Enclosed)) for name, each in inputs.items()]
    content = kept((_of_engine(engine), _of_outputs(outputs), first_forms, names), arrays, work_out)
    numbers, found, end = np.frombuffer(content, engine.dtype), [], 0
    for node, count in zip(outputs, sizes, strict=True):
        true, allowed = numbers[end : (end := end + count)].reshape(2, 3, *node.shape)
        found.append(Enclosed(engine, true, allowed))
    return found


def _bytes(array: Any) -> bytes:
    """An x87 number fills 10 of its 16 bytes, and the rest may hold anything."""
    if array.dtype != np.longdouble or not machine_of(EXTENDED):
        return bytes(array.tobytes())
    words = np.array(array, order="C", ndmin=1).view(np.uint64).reshape(-1, 2)
    words[:, 1] &= 0xFFFF
    return words.tobytes()


@lru_cache(maxsize=512)
def _of_outputs(outputs: tuple[Expression, ...]) -> bytes:
    return hashlib.sha256(repr(structure_of(outputs, with_values=True)[0]).encode()).digest()


@lru_cache(maxsize=128)
def _of_engine(engine: Engine) -> bytes:
    return hashlib.sha256(repr((engine.dtype, engine.assumed)).encode()).digest()
