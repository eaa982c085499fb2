"""Where quantised state keeps its codes, scales and book, and the search for those among arrays."""

import itertools
import math
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from difflib import SequenceMatcher
from typing import Any

import numpy as np

from truestep.core.errors import UsageError
from truestep.judge.arrays import Array, bits, floats, is_real, to_numpy
from truestep.judge.encoded import BOOK_SIZE, FLOOR, Encoded

# The method by which an optimizer says itself how its state decodes.
HOOK = "truestep_encoding"
DECLARE = f"say how it decodes with a method {HOOK}"

# With no book, an entry is (code − shift)/divisor. By the kind of code and its bits.
_LINEAR = {
    ("i", 8): ((0, 1), (0, 127), (0, 128)),
    ("u", 8): ((0, 1), (0, 255), (128, 1), (128, 127), (127, 1), (127, 127), (127.5, 127.5)),
    ("u", 4): ((0, 1), (0, 15), (8, 1), (8, 7), (7.5, 7.5)),
}
_COMPARED = 2**13  # elements, from the first on


@dataclass(frozen=True)
class Layout:
    """The keys of one buffer's parts. Its arrays may be of any library, and on any device."""

    codes: Any
    scales: Any
    book: Any = None
    offsets: Any = None
    block: int | None = None  # None: the scales share the tensor evenly, as rows do
    nibbles: tuple[int, int] | None = None  # the shifts of a byte's first code and of its second
    shift: float = 0
    divisor: float = 1
    has_ends: bool = False  # `scales` holds the greatest of each block, and `offsets` the least
    floor: float = FLOOR
    nearest: bool = True
    is_declared: bool = False

    @property
    def keys(self) -> list[Any]:
        return [x for x in (self.codes, self.scales, self.book, self.offsets) if x is not None]

    def __str__(self) -> str:
        blocks = f" in blocks of {self.block}" if self.block else ""
        return self.formula({key: str(key) for key in self.keys}) + blocks

    def formula(self, texts: Mapping[Any, str]) -> str:
        """Of a decoded value, from a text for each part."""
        entry, scale = texts[self.codes], self.scale_formula(texts)
        if self.book is not None:
            entry = f"{texts[self.book]}[{entry}]"
        entry = f"({entry} - {self.shift})" if self.shift else entry
        entry += f" / {self.divisor}" * (self.divisor != 1)
        return f"{entry} * {scale}" + ("" if self.offsets is None else f" + {texts[self.offsets]}")

    def scale_formula(self, texts: Mapping[Any, str]) -> str:
        scale = texts[self.scales]
        return f"({scale} - {texts[self.offsets]})" if self.has_ends else scale

    def block_of(self, held: Mapping[Any, Any], size: int) -> int:
        """Raises UsageError unless the parts fit a tensor of `size` elements.

        An instance may have been given another block than the one that was probed.
        """
        counts = {key: math.prod(np.shape(held[key])) for key in self.keys}
        count, codes = counts[self.scales], counts[self.codes] * (2 if self.nibbles else 1)
        usual = [self.block, *(2**x for x in range(size.bit_length() + 1))] if self.block else []
        even = [size // count] if count and not size % count else []
        tried = [self.block] if self.block and self.is_declared else [*usual, *even]
        block = next((x for x in tried if x and -(-size // x) == count), None)
        if not block or codes < size or counts.get(self.offsets, count) != count:
            raise UsageError(f"{codes:,} codes and {count:,} scales do not fit {size:,} elements")
        return block

    def read(self, held: Mapping[Any, Any], size: int, positions: Array | None = None) -> Encoded:
        """A copy, of all the codes or of those at `positions`."""
        block, flat = self.block_of(held, size), held[self.codes].reshape(-1)
        picked = slice(size) if positions is None else positions // (2 if self.nibbles else 1)
        stored = to_numpy(flat[picked], "the codes")
        codes = np.array(bits(stored) if stored.itemsize == 1 else stored, np.uint8)
        if self.nibbles and positions is None:
            codes = np.stack([codes >> each & 15 for each in self.nibbles], 1).reshape(-1)[:size]
        elif self.nibbles and positions is not None:
            codes = codes >> np.array(self.nibbles, np.uint8)[positions % 2] & 15
        scales, listed, offsets = (
            None if key is None else to_numpy(held[key], str(key)).flatten()
            for key in (self.scales, self.book, self.offsets)
        )
        assert scales is not None
        if listed is None:
            every = np.arange(16 if self.nibbles else BOOK_SIZE, dtype=np.uint8)
            listed = (floats(every.view(stored.dtype)) - self.shift) / self.divisor
        book = np.append(floats(listed), np.full(BOOK_SIZE - len(listed), np.nan))
        if self.has_ends and offsets is not None:
            with np.errstate(all="ignore"):
                scales = scales - offsets
        return Encoded(
            codes, book, scales, block, size, offsets, positions, self.floor, self.nearest
        )


def may_be_codes(array: Array, size: int) -> bool:
    """A byte may pack several codes. A mask, a seed or a flag is no moment."""
    return array.itemsize == 1 and array.dtype != bool and array.size >= size / 8


def likeliest_layout(
    name: str, held: Mapping[Any, Array], true: Array, taken: Iterable[Layout]
) -> tuple[Layout, bool] | None:
    """The one whose values come nearest to `true`, and whether it is plainly an encoding of them.

    Two buffers may be equal at first, so names decide a tie.
    """
    used = {key for each in taken for key in (each.codes, each.scales, each.offsets)}
    free = {key: each for key, each in held.items() if key not in used}
    positions = np.arange(min(true.size, _COMPARED))
    wanted = true.reshape(-1)[positions]

    def rank(layout: Layout) -> tuple[float, float]:
        error = np.mean(abs(layout.read(free, true.size, positions).values() - wanted))
        pairs = ((name, layout.codes), *((layout.codes, key) for key in layout.keys[1:]))
        likeness = sum(SequenceMatcher(None, str(a), str(b)).ratio() for a, b in pairs)
        # An offset that changes nothing is no part of it.
        return float(np.nan_to_num(error, nan=np.inf)), len(layout.keys) * 2 - likeness

    with np.errstate(all="ignore"):
        best = min(_layouts(free, true.shape), key=rank, default=None)
        if best is None or not rank(best)[0] < 2 * np.mean(abs(wanted)):
            return None
        return best, _is_plainly(best.read(free, true.size), true.reshape(-1))


def _layouts(held: Mapping[Any, Array], shape: tuple[int, ...]) -> Iterator[Layout]:
    size = math.prod(shape)
    reals = {key: x.size for key, x in held.items() if is_real(x) and x.itemsize > 1}
    blocks = {key: size // count for key, count in reals.items() if count and not size % count}
    for (codes, array), (scales, block) in itertools.product(held.items(), blocks.items()):
        if not may_be_codes(array, size) or array.size not in (size, size // 2) or block < 2:
            continue
        is_packed, kind = array.size < size, array.dtype.kind
        plain = Layout(codes, scales, block=None if block in (shape[-1], size) else block)
        others = [key for key in reals if key != scales]
        books = [x for x in others if reals[x] == (16 if is_packed else BOOK_SIZE) and kind in "iu"]
        for nibbles in ((4, 0), (0, 4)) if is_packed else (None,):
            yield from (replace(plain, nibbles=nibbles, book=each) for each in books)
            linear = _LINEAR.get((kind, 4 if is_packed else 8), () if is_packed else ((0, 1),))
            for shift, divisor in linear:
                yield (own := replace(plain, nibbles=nibbles, shift=shift, divisor=divisor))
                for offsets in (x for x in others if reals[x] == reals[scales] and not shift):
                    yield replace(own, offsets=offsets)
                    yield from [replace(own, offsets=offsets, has_ends=True)] * (divisor != 1)


def _is_plainly(encoded: Encoded, true: Array) -> bool:
    """Whether nearly all values are within a code of the truth, and the scales fit their blocks."""
    values, gaps = encoded.values(), encoded.scales * np.diff(encoded.entries).max()
    is_near = abs(values - true) <= 1.01 * encoded.spread(floats(gaps))
    starts = np.arange(0, true.size, encoded.block)
    got, peak = (np.maximum.reduceat(abs(each), starts) for each in (values, true))
    reach = floats(encoded.scales) * encoded.top if encoded.offsets is None else got
    return bool(min(is_near.mean(), np.isclose(reach, peak, 0.02, 0).mean()) > 0.9)
