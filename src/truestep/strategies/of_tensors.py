"""One tensor. Hypothesis draws its structure and a seed, from which NumPy fills it."""

import math
from typing import Any

import hypothesis
import numpy as np
from hypothesis import strategies as st

from truestep.adapters.inputs import values as kinds_of_values
from truestep.adapters.inputs.layouts import GuardedArray, place
from truestep.judge.arrays import Array
from truestep.strategies import arguments
from truestep.suite.inputs.strategies import seeds


def tensors(
    *, dtype: Any = None, shape: Any = None, values: Any = None, layout: Any = None
) -> st.SearchStrategy[Array]:
    """Arrays of finite numbers.

    dtype: a format that NumPy or ml_dtypes stores. The default is the suite's four.
    shape: a tuple or a length. The default is rank 0 to 4, and lengths around each power of two.
    values: "ones", "small", "integers", "normal", "zeros", "spread" or "whole_range".
    layout: "contiguous", "offset", "strided", "transposed", or "reversed", which is no default.
    """
    formats, shapes = arguments.formats(dtype), arguments.shapes(shape)
    kinds, layouts = arguments.kinds(values, arguments.KINDS), arguments.layouts(layout)

    @st.composite
    def tensor(draw: st.DrawFn) -> Array:
        format, sizes, rng = draw(formats), draw(shapes), np.random.default_rng(draw(seeds))
        drawn = kinds_of_values.draw(draw(kinds), rng, math.prod(sizes), format)
        array = kinds_of_values.stored(drawn, format).reshape(sizes)
        return laid_out(array, draw(layouts), f"a tensor of shape {sizes}").array

    return tensor()


def laid_out(array: Array, layout: str, name: str) -> GuardedArray:
    """A printed array does not show its layout, so a failing example gets a note of it."""
    if layout != "contiguous":
        hypothesis.note(f"{name} is {layout}")
    return place(array, layout)
