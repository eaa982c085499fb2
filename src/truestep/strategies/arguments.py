"""Turns an argument, which is a value or a strategy, into a strategy of checked values."""

import math
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from functools import partial
from numbers import Integral
from typing import Any, TypeVar

from hypothesis import strategies as st

from truestep.adapters.inputs.layouts import LAYOUTS
from truestep.core.errors import UsageError, unknown
from truestep.core.formats import HARDWARE_FORMATS, Format, get_format
from truestep.core.shapes import Shape
from truestep.suite.inputs.strategies import any_shapes

Item = TypeVar("Item")

# The kinds that a user may name, simplest first. Steps and calls have more of their own.
KINDS = ("ones", "small", "integers", "normal", "zeros", "spread", "whole_range")
_MOST_ELEMENTS = 2**28


def checked(given: Any, read: Callable[[Any], Item]) -> st.SearchStrategy[Item]:
    """A plain value is read at once, so that a mistake shows where it was made."""
    return given.map(read) if isinstance(given, st.SearchStrategy) else st.just(read(given))


def formats(dtype: Any) -> st.SearchStrategy[Format]:
    return st.sampled_from(HARDWARE_FORMATS) if dtype is None else checked(dtype, _format)


def shapes(shape: Any) -> st.SearchStrategy[Shape]:
    # An empty tensor has nothing to judge.
    return any_shapes.filter(all) if shape is None else checked(shape, _shape)


def kinds(values: Any, usual: Sequence[str]) -> st.SearchStrategy[str]:
    return _names(values, "kind of values", KINDS, usual)


def layouts(layout: Any) -> st.SearchStrategy[str]:
    # torch.from_numpy refuses negative strides, so those come only on request.
    usual = ("contiguous", *(each for each in LAYOUTS if each != "reversed"))
    return _names(layout, "layout", LAYOUTS, usual)


def varied(only: Any, what: str, known: Collection[str]) -> list[str]:
    """Those of `known` that `only` names, or all of them."""
    if only is None:
        return list(known)
    named = list(only) if isinstance(only, Iterable) and not isinstance(only, str) else [only]
    for name in named:
        _name(name, what, known)
    return [each for each in known if each in named]


def keywords(
    given: Mapping[str, Any], what: str, known: Collection[str], read: Callable[[str, Any], Any]
) -> tuple[dict[str, Any], dict[str, st.SearchStrategy[Any]]]:
    """Options or attributes: the values of those that are fixed, and a strategy for each."""
    names = varied(list(given), what, known)
    plain = (name for name in names if not isinstance(given[name], st.SearchStrategy))
    fixed = {name: read(name, given[name]) for name in plain}
    return fixed, {name: checked(given[name], partial(read, name)) for name in names}


def _names(
    given: Any, what: str, known: Collection[str], usual: Sequence[str]
) -> st.SearchStrategy[str]:
    if given is None:
        return st.sampled_from(usual)
    return checked(given, lambda name: _name(name, what, known))


def _name(name: Any, what: str, known: Collection[str]) -> str:
    _require_one(name, what)
    if not isinstance(name, str) or name not in known:
        raise unknown(what, name, known)
    return name


def _require_one(given: Any, what: str) -> None:
    if isinstance(given, list | tuple | set):
        raise UsageError(f"give one {what}, or a strategy such as sampled_from({given!r})")


def _format(dtype: Any) -> Format:
    _require_one(dtype, "dtype")
    if not (format := get_format(dtype)).has_dtype:
        raise UsageError(f"no array dtype stores {format}")
    return format


def _shape(shape: Any) -> Shape:
    sizes = shape if isinstance(shape, tuple | list) else (shape,)
    if not all(isinstance(each, Integral) and int(each) >= 0 for each in sizes):
        raise UsageError(f"a shape must be a tuple of integers, each at least 0, not {shape!r}")
    read = tuple(map(int, sizes))
    if math.prod(max(each, 1) for each in read) > _MOST_ELEMENTS:
        raise UsageError(f"the shape {read} is past the limit of {_MOST_ELEMENTS:,} elements")
    return read
