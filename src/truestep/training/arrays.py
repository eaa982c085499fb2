"""A run's numbers: takes a caller's arrays and states, converts them, and standardises the data."""

import math
from collections.abc import Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, Self

import gmpy2
import numpy as np

from truestep.backends import ScaledBackends, get_backend
from truestep.core.backend import Tensor
from truestep.core.errors import UsageError
from truestep.core.formats import FLOAT64, Format, get_format, wider_than_a_double
from truestep.core.recipes import Recipe
from truestep.graph.graphs import Graph
from truestep.graph.layouts import Layout, on_host
from truestep.graph.plan import linear_layer
from truestep.graph.reading import read_tensor, shape_of
from truestep.graph.state import State


def converted(array: Tensor, format: Format) -> Tensor:
    """Each number rounded once, on the device where it is. It may be `array` itself."""
    from truestep.impl import holding
    from truestep.impl.devices import CPU, device_of  # these load LLVM

    if (device := device_of(array) or CPU) is CPU:
        return holding.converted(np.asarray(array), format)
    return get_backend(format, None, device.name).tensor(array)


def doubles(array: Tensor) -> Tensor:
    """An array of any format and device as float64 on the host."""
    return converted(on_host(array), FLOAT64)


def read_state(state: Any) -> State | None:
    if not isinstance(state, State | None):
        raise UsageError(f"state must be a State, not {type(state).__name__}")
    return state


def in_compute_format(state: State, recipe: Recipe) -> State:
    """`state` as the recipe's graphs take it. It may be `state` itself."""
    if (state.format, state.accumulator) != (recipe.compute, recipe.accumulator):
        state = state.to(recipe.compute, accumulator=recipe.accumulator)
    if not recipe.products:
        return state
    entries, backends = state._layout.entries, ScaledBackends(recipe)
    return State(Layout(backends, recipe.compute, entries, None, state.device), state._arrays)


def linear_layers(graph: Graph) -> list[str]:
    nodes = graph._program.nodes
    return list(dict.fromkeys(linear_layer(nodes, x) for x in nodes if x.name == "linear"))


def restored(like: State, arrays: Mapping[str, Any]) -> State:
    """Saved arrays as a state in the format of `like`, on its device."""
    for name in {**like, **arrays}:
        ours, theirs = (x[name].shape if name in x else "absent" for x in (like, arrays))
        if ours != theirs:
            raise UsageError(f"the entry {name!r} is {theirs} there, but {ours} in the model")
    return like.replace(arrays)


def read_rows(values: Any, what: str) -> Tensor:
    """A host array that is not yet rounded. Lists keep their integers, ratios and text."""
    values = on_host(values)
    shape = shape_of(values, what)
    if not shape or not math.prod(shape):
        raise UsageError(f"{what} must have a row for each example, but its shape is {shape}")
    if np.ma.is_masked(values):
        raise UsageError(f"{what} has masked elements; fill them or drop their rows")
    array = np.asarray(values)
    is_rounded = array.dtype.kind in "fU" and not hasattr(values, "__array__")
    return np.array(values, dtype=object) if is_rounded else array


def rounded_rows(rows: Tensor, format: object, what: str) -> Tensor:
    numbers = rows.astype(np.uint8) if rows.dtype == bool else rows
    return read_tensor(get_backend(format), numbers, rows.shape, "real", what)


def is_integer(rows: Tensor) -> bool:
    return rows.dtype.kind in "iu"


class ArrayDataset:
    """A caller's arrays, with the members that a `Dataset` has.

    With `classify`, integer targets are indices, and any others name their classes.
    """

    feature_names = label_name = None

    def __init__(self, inputs: Tensor, targets: Tensor, classify: bool) -> None:
        self._inputs, self._targets = inputs, targets
        self.task = "classification" if classify else "regression"
        self.classes: tuple[Any, ...] | None = None
        if classify and not is_integer(targets):
            try:
                names, indices = np.unique(targets, return_inverse=True)
            except TypeError:
                raise UsageError("the targets mix text with other values") from None
            self.classes, self._targets = tuple(names.tolist()), indices.reshape(targets.shape)
            if any(each != each for each in self.classes):
                raise UsageError("the targets hold NaN, which is no class")

    def __len__(self) -> int:
        return len(self._inputs)

    def features(self, format: object) -> Tensor:
        return rounded_rows(self._inputs, format, "inputs")

    def indices(self) -> Tensor:
        return self._inputs.astype(np.int64)

    def targets(self, format: object) -> Tensor:
        if self.task == "classification":
            return np.array(self._targets, np.int64)
        return rounded_rows(self._targets, format, "targets")


def wide_format(format: Format) -> Format:
    """The cheapest format that holds float64 and `format`. The data are standardised in it."""
    if holder := next((x for x in (FLOAT64, wider_than_a_double()) if x.contains(format)), None):
        return holder
    exponent = max(format.exponent_bits, FLOAT64.exponent_bits)
    return get_format(f"e{exponent}m{max(format.fraction_bits, FLOAT64.fraction_bits)}")


@dataclass(frozen=True, eq=False)
class Scaling:
    """(x − mean)/scale. Both are in `format`, and so is all that goes in or comes out."""

    format: Format
    mean: Tensor
    scale: Tensor

    @classmethod
    def fit(cls, rows: Tensor, format: Format) -> Self:
        """Each column of a table on its own; any higher rank as a whole. A constant becomes 0."""
        columns = rows if rows.ndim == 2 else rows.reshape(-1, 1)
        with _arithmetic(format), np.errstate(all="ignore"):
            low, high = columns.min(axis=0), columns.max(axis=0)
            is_constant, one = low == high, get_backend(format).tensor(1)
            # Dividing by the peak keeps the sums and squares in range.
            peak = np.where(is_constant, one, np.maximum(-low, high))
            unit = np.where(is_constant, 0 * one, columns) / peak
            mean = unit.sum(axis=0) / len(unit)
            unit -= mean
            unit *= unit
            scale = (unit.sum(axis=0) / len(unit)) ** (one / 2) * peak
            mean, scale = np.where(is_constant, low, mean * peak), np.where(scale > 0, scale, one)
        return cls(format, converted(mean, format), converted(scale, format))

    def apply(self, values: Tensor) -> Tensor:
        with _arithmetic(self.format), np.errstate(all="ignore"):
            return converted((values - self.mean) / self.scale, self.format)

    def undo(self, values: Tensor) -> Tensor:
        with _arithmetic(self.format), np.errstate(all="ignore"):
            return converted(values * self.scale + self.mean, self.format)


def _arithmetic(format: Format) -> AbstractContextManager[Any]:
    """Sets the precision for arrays of `mpfr`. Other arrays round to their own dtype."""
    context: AbstractContextManager[Any] = gmpy2.context(precision=format.precision)
    return context
