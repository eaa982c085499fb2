"""Lists of gradients as plain data: their values, how they are drawn and how they shrink."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np
from hypothesis import strategies as st

from truestep.adapters.inputs.layouts import LAYOUTS
from truestep.adapters.inputs.values import draw, stored, tile
from truestep.core.formats import Format
from truestep.core.shapes import Shape
from truestep.judge.arrays import Array
from truestep.suite.inputs.smaller import plainer_layouts, smaller_shapes, subsets, with_item
from truestep.suite.inputs.strategies import any_shapes, seeds

PERIOD = 13
_COSTLY = 1000  # elements; a longer list stays sparse while it shrinks
# From the plainest. "counting" is 3, 4, 5, ... through the list. "sparse" is zero but for a few.
KINDS = ("ones", "counting", "small", "normal", "zeros", "spread", "whole_range", "sparse")


@dataclass(frozen=True)
class Gradients:
    shapes: tuple[Shape, ...]
    values: str = "small"
    size: float = 1.0  # a factor on every value
    layouts: tuple[str, ...] = ()  # contiguous where it runs out
    seed: int = 0

    def layout(self, tensor: int) -> str:
        return self.layouts[tensor] if tensor < len(self.layouts) else "contiguous"

    def arrays(self, format: Format, *stream: int) -> list[Array]:
        """Each `stream` gives other values of the same kind."""
        rng, arrays = np.random.default_rng([self.seed, *stream]), []
        counting = 3.0 + (np.arange(PERIOD) + stream[-1]) % PERIOD
        for shape in self.shapes:
            if self.values == "sparse":
                values = _sparse(shape, rng.choice((-1.0, 1.0), 7))
            elif self.values == "counting":
                values, counting = tile(counting, shape), np.roll(counting, -math.prod(shape))
            else:
                values = tile(draw(self.values, rng, PERIOD, format), shape)
            arrays.append(stored(values * self.size, format))
        return arrays

    def simpler(self) -> Iterator["Gradients"]:
        for kept in subsets(len(self.shapes)):
            shapes = tuple(self.shapes[each] for each in kept)
            yield replace(self, shapes=shapes, layouts=tuple(map(self.layout, kept)))
        yield from (replace(self, layouts=each) for each in plainer_layouts(self.layouts))
        for at, shape in enumerate(self.shapes):
            for smaller in smaller_shapes(shape):
                yield replace(self, shapes=with_item(self.shapes, at, smaller))
        if self.values != "sparse" or sum(map(math.prod, self.shapes)) < _COSTLY:
            yield from (replace(self, values=x) for x in KINDS[: min(KINDS.index(self.values), 3)])
        yield replace(self, size=1.0)


def _sparse(shape: Shape, values: Array) -> Array:
    """The values at even distances from the first element to the last."""
    flat = np.zeros(math.prod(shape))
    if flat.size:
        flat[np.linspace(0, flat.size - 1, len(values)).astype(int)] = values
    return flat.reshape(shape)


gradients = st.builds(
    Gradients,
    shapes=st.lists(any_shapes, min_size=1, max_size=3).map(tuple),
    values=st.sampled_from(KINDS[2:]),
    size=st.sampled_from((1.0, 1.0, 2.0**-10, 100.0)),
    layouts=st.lists(st.sampled_from(LAYOUTS), max_size=3).map(tuple),
    seed=seeds,
)

# Every rank and layout, and an empty tensor in the middle and at the end.
ASSORTED = Gradients(
    ((), (2, 3), (0,), (17,), (2, 2, 3), (5,), (2, 0)),
    layouts=("offset", "transposed", "contiguous", "strided", "transposed", "reversed"),
)
