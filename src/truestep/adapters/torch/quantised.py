"""The quantised buffers of one parameter in a live torch optimizer, as probed or as it declares."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from numbers import Real
from typing import Any

import numpy as np
import torch

from truestep.adapters.encodings import HOOK, Layout
from truestep.core.errors import UsageError, summarize, unknown
from truestep.judge.arrays import Array, is_real, to_numpy
from truestep.judge.encoded import BOOK_SIZE, FLOOR, Encoded
from truestep.spec.optim.rule import Rule

_ARRAYS, _SETTINGS = ("codes", "scales", "book", "offsets"), ("block", "floor", "nearest")


def parts_of(holder: Mapping[Any, Any], nested: bool = True) -> Iterator[tuple[Any, str, Any]]:
    """Each tensor and number in it: a key, the source that reaches it from `holder`, and itself."""
    for key, each in holder.items():
        yield from _parts(key, f"[{key!r}]", each, nested)


def _parts(key: Any, source: str, value: Any, nested: bool) -> Iterator[tuple[Any, str, Any]]:
    if hasattr(value, "placements"):  # a DTensor, whose blocks are those of its shard
        yield from _parts(key, f"{source}._local_tensor", value._local_tensor, nested)
    elif hasattr(value, "__tensor_flatten__"):  # a subclass that wraps other tensors
        for name in value.__tensor_flatten__()[0]:
            yield from _parts(f"{key}.{name}", f"{source}.{name}", getattr(value, name), nested)
    elif nested and isinstance(value, dict | list | tuple):
        for at, each in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _parts(f"{key}.{at}", f"{source}[{at!r}]", each, nested)
    elif torch.is_tensor(value) and value.layout == torch.strided:
        yield key, source, value
    elif isinstance(value, Real):
        yield key, source, np.array(float(value))


@dataclass(frozen=True)
class Quantised:
    """One buffer. `sources` reach its parts from `optimizer`, with `{}` for the parameter."""

    layout: Layout
    held: Mapping[Any, Any]
    sources: Mapping[Any, str]
    size: int
    block: int

    def read(self, positions: Array | None = None) -> Encoded:
        return self.layout.read(self.held, self.size, positions)

    def source(self, param: str, at: int, of_scale: bool) -> str:
        """For the decoded value of one element, or for its scale."""
        layout = self.layout
        whole = {
            key: f"torch.as_tensor({self.sources[key].replace('{}', param)}, dtype=torch.float64)"
            for key in layout.keys
        }
        texts = {key: f"{x}.flatten()[{at // self.block}].item()" for key, x in whole.items()}
        code = f"{self.sources[layout.codes].replace('{}', param)}.flatten()"
        if layout.nibbles:
            texts[layout.codes] = f"({code}[{at // 2}].item() >> {layout.nibbles[at % 2]} & 15)"
        else:
            texts[layout.codes] = f"{code}[{at}].item()"
        if layout.book is not None:
            texts[layout.book] = f"{whole[layout.book]}.tolist()"
        return layout.scale_formula(texts) if of_scale else layout.formula(texts)

    def write(self, saved: Encoded) -> None:
        """Sets the scales, and the codes that `saved` has, as far as its parts can be written."""
        layout, codes = self.layout, self.read().codes
        codes[slice(None) if saved.positions is None else saved.positions] = saved.codes
        if layout.nibbles:
            pairs = np.append(codes, codes[: self.size % 2]).reshape(-1, 2)
            codes = pairs[:, 0] << layout.nibbles[0] | pairs[:, 1] << layout.nibbles[1]
        stored = self.held[layout.codes].reshape(-1)[: len(codes)]
        (stored.view(torch.uint8) if stored.itemsize == 1 else stored).copy_(torch.tensor(codes))
        ends = layout.has_ends and saved.offsets is not None
        scales = saved.scales + saved.offsets if ends else saved.scales
        for key, values in ((layout.scales, scales), (layout.offsets, saved.offsets)):
            if torch.is_tensor(part := self.held.get(key)) and values is not None:
                part.copy_(torch.tensor(values.astype(float)).reshape(part.shape))


def quantised_state(
    optimizer: Any, param: Any, size: int, rule: Rule, layouts: Mapping[str, Layout]
) -> dict[str, Quantised]:
    """`size` is that of this rank's share. Raises UsageError if the parts do not fit it."""
    state = optimizer.state.get(param)
    if not (state and size and isinstance(state, Mapping)):
        return {}
    if hasattr(optimizer, HOOK):
        return dict(_declared(optimizer, param, size, rule))
    parts = list(parts_of(state)) if layouts else []
    held = {key: each for key, _, each in parts}
    sources = {key: f"optimizer.state[{{}}]{source}" for key, source, _ in parts}
    return {
        name: _fitted(name, layout, held, sources, size)
        for name, layout in layouts.items()
        if all(key in held for key in layout.keys) and held[layout.codes].itemsize == 1
    }


def _fitted(
    name: str, layout: Layout, held: Mapping[Any, Any], sources: Mapping[Any, str], size: int
) -> Quantised:
    try:
        return Quantised(layout, held, sources, size, layout.block_of(held, size))
    except UsageError as error:
        raise UsageError(f"in the state {name}, {error}") from None


def _declared(optimizer: Any, param: Any, size: int, rule: Rule) -> Iterator[tuple[str, Quantised]]:
    try:
        every = getattr(optimizer, HOOK)(param)
    except Exception as error:
        raise UsageError(f"{HOOK} raised {summarize(error)}") from error
    if not (isinstance(every, Mapping) and all(isinstance(x, Mapping) for x in every.values())):
        raise UsageError(f"{HOOK} must return a dict with a dict for each quantised buffer")
    for name, given in every.items():
        if name not in rule.buffers:
            raise unknown(f"buffer of {rule.name} in {HOOK}", name, rule.buffers)
        for key in (each for each in given if each not in (*_ARRAYS, *_SETTINGS)):
            raise unknown(f"key in {HOOK}", key, (*_ARRAYS, *_SETTINGS))
        held = {key: given[key] for key in _ARRAYS if given.get(key) is not None}
        held = {key: x if torch.is_tensor(x) else np.array(x) for key, x in held.items()}
        if problem := _problem(held, given):
            raise UsageError(f"for {name}, {HOOK} must give {problem}")
        layout = Layout(
            "codes",
            "scales",
            "book" if "book" in held else None,
            "offsets" if "offsets" in held else None,
            block=given.get("block"),
            floor=float(given.get("floor", FLOOR)),
            nearest=bool(given.get("nearest", True)),
            is_declared=True,
        )
        sources = {key: f"optimizer.{HOOK}({{}})[{name!r}][{key!r}]" for key in held}
        yield name, _fitted(name, layout, held, sources, size)


def _problem(held: Mapping[str, Any], given: Mapping[str, Any]) -> str | None:
    codes, block, floor = held.get("codes"), given.get("block"), given.get("floor", FLOOR)
    if not torch.is_tensor(codes) or "scales" not in held:
        return "a tensor of 'codes', and 'scales'"
    for key in held.keys() & {"scales", "offsets"}:
        if not is_real(to_numpy(held[key].reshape(-1)[:0], key)):
            return f"floating-point {key!r}"
    if "book" in held:
        book = np.ravel(to_numpy(held["book"], "the book"))
        if not is_real(book) or book.size > BOOK_SIZE or np.unique(book.astype(float)).size < 2:
            return f"a 'book' of 2 to {BOOK_SIZE} floats"
    if codes.is_floating_point() if "book" in held else codes.itemsize > 1:
        return "'codes' of one byte each, or integers and a 'book'"
    if not (block is None or (isinstance(block, int) and block > 0)):
        return "a positive integer as 'block'"
    if not (isinstance(floor, Real) and 0 <= float(floor) <= math.inf):
        return "a 'floor' that is not negative"
    return None
