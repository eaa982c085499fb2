"""One call of a reference as a tracer records it, and what it then means as expressions."""

import inspect
import math
import sys
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from truestep.adapters.references import graph
from truestep.adapters.references.functions import rearranged
from truestep.adapters.references.graph import Tensor, Untraceable
from truestep.adapters.references.idioms import recognised
from truestep.adapters.references.lowering import HELD, Lowering
from truestep.adapters.references.masks import Masks, zeroed
from truestep.bounds.expected import expect
from truestep.core.errors import UsageError
from truestep.core.formats import FLOAT32, Format, get_format
from truestep.core.profiles import resolve_profile, storage_for
from truestep.core.shapes import Shape
from truestep.judge.arrays import Array, floats, is_real
from truestep.judge.large_tensors import held_by
from truestep.judge.noise import truth_and_noise
from truestep.spec.arithmetic.derivatives import derive
from truestep.spec.arithmetic.expression import Expression, nodes_of, ordered, variable
from truestep.spec.arithmetic.forms import undecided_unless

_LIBRARIES = (
    *("torch", "jax", "jaxlib", "flax", "optax", "numpy", "scipy", "einops"),
    *("truestep", "contextlib", "functools"),
)
_MOST_SMALL = 2**22  # elements, in all the nodes of a graph
_EXACT = ("variable", "take", "reshape", "broadcast", "negate", "any_of", "constant")

# From a cotangent or None for each output: a gradient or None for each input.
Pull = Callable[[Sequence[Array | None]], Sequence[Any]]
_Shapes = tuple[tuple[str, Shape], ...]


class Choice(NamedTuple):
    """The `indices` of the greatest of each row of `scores`, in order. Rows run along `axis`."""

    scores: Array
    noise: Array  # how far rounding may move each
    indices: Array
    axis: int
    is_sorted: bool


@dataclass
class Recording:
    """`made` holds the indices that a choice takes in place of the true ones, by its number."""

    made: Mapping[int, Array] = field(default_factory=dict)
    values: dict[str, Array] = field(default_factory=dict)  # of the variables
    choices: list[Choice] = field(default_factory=list)
    # The random numbers that it drew, which are then constants. With None, it may draw none.
    draws: list[Array] | None = None
    autocast: Format | None = None  # to which the library narrowed an operation by itself

    def input(self, name: str, values: Array) -> Tensor | Array:
        if not is_real(values):
            return values
        self.values[name] = values
        return graph.variable(name, values)

    def constant(self, values: Array) -> Tensor:
        """A tensor that the reference holds, such as a module's buffer. It has no gradient."""
        if not is_real(values) or not values.shape:
            return graph.lift(values)
        return graph.lift(self.input(f"{HELD}{len(self.values)}", values))

    @property
    def storage(self) -> Format:
        if not self.values:
            raise UsageError("a reference needs an input of a floating dtype")
        formats = [get_format(each.dtype) for each in self.values.values()]
        return storage_for([*formats, *filter(None, [self.autocast])])

    def meaning(self, outputs: tuple[Tensor, ...], inputs: _Shapes = ()) -> "Meaning":
        """Autocast narrows what is worked out from wide values alone, so it leaves no tables."""
        return meaning_of(outputs, self.storage, inputs, self.autocast is None)

    def ranked(
        self, x: Tensor, axis: int, count: int, largest: bool = True, is_sorted: bool = True
    ) -> tuple[Tensor, Array]:
        """The first `count` of each sorted row, and their indices. Ties keep their order."""
        finite, hidden, _ = Masks(self.storage).split(x if largest else -x)
        meaning, assumed = self.meaning((finite,)), resolve_profile(None, self.storage)
        with deep_recursion():
            scores, noise = truth_and_noise(meaning.forward[0], meaning.reals(self.values), assumed)
        if any(each.primitive not in _EXACT for each in meaning.nodes):
            noise = np.hypot(noise, scores * float(self.storage.roundoff) / 2)  # its own store
        scores = scores if hidden is None else np.where(hidden, -np.inf, scores)
        true = np.argsort(-scores, axis, kind="stable").take(range(count), axis)
        indices = self.made.get(len(self.choices), true)
        self.choices.append(Choice(scores, noise, indices, axis, is_sorted))
        return rearranged(lambda each: np.take_along_axis(each, indices, axis), x), indices


class Meaning:
    """The expressions of some outputs, and of their gradients by `inputs`, with their shapes."""

    def __init__(
        self, outputs: Sequence[Tensor], storage: Format, inputs: _Shapes, has_tables: bool
    ) -> None:
        masks, names = Masks(storage), dict[Tensor, str]()
        self._inputs, self._gradients = inputs, dict[Any, dict[str, Expression]]()
        with deep_recursion():
            self._outputs = recognised(outputs, masks)
            self._lowerings = [Lowering(has_tables, masks, names)]
            self.forward = self._lowerings[0].outputs(self._outputs)
            # `finite` has 0 for each mask in an output, and `infinite` says where one is −∞.
            self.finite, self.infinite = [*self.forward], dict[int, Array]()
            for at, (rest, hidden, level) in enumerate(map(masks.split, self._outputs)):
                if hidden is not None:
                    (self.finite[at],) = self._lowerings[0].outputs([zeroed(rest, hidden)])
                    if level == -math.inf:
                        self.infinite[at] = np.broadcast_to(hidden, rest.shape)
            # A table has no derivative, so the gradients of what it depends on do without it.
            self._tabled = self._lowerings[0].tabled() & {name for name, _ in inputs}
            if self._tabled:
                self._lowerings.append(Lowering(has_tables, masks, names, self._tabled))
                self._lowerings[1].outputs(self._outputs)
        every = ordered(outputs, lambda x: x.operands)
        self._has_masks = any(each.op == "variable" and each.detail[2] for each in every)
        self.nodes = nodes_of(self.forward)
        # A loop has many nodes, each of them small.
        self.work = max(held_by(self.forward) // 64, *(math.prod(x.shape) for x in self.nodes))
        self.has_products = any(
            len({*x.arguments[:2]}) > 1 for x in self.nodes if x.primitive == "dot"
        )

    def gradients(self, cotangents: tuple[str, ...]) -> dict[str, Expression]:
        if cotangents not in self._gradients:
            seeds = [variable(x, y.shape) for x, y in zip(cotangents, self._outputs, strict=True)]
            if self._has_masks:  # a gradient that a mask cuts off is undefined where its output is
                seeds = list(map(undecided_unless, seeds, self.finite))
            found = dict[str, Expression]()
            for is_tabled, lowering in enumerate(self._lowerings):
                own = {
                    name: lowering.variables.get(name, variable(name, shape))
                    for name, shape in self._inputs
                    if (name in self._tabled) == is_tabled
                }
                with deep_recursion():
                    gradients = derive(lowering.outputs(self._outputs), seeds, [*own.values()])
                found |= dict(zip(own, gradients, strict=True))
            self._gradients[cotangents] = {name: found[name] for name, _ in self._inputs}
        return self._gradients[cotangents]

    def reals(self, values: Mapping[str, Array]) -> dict[str, Array]:
        """With the arrays that its expressions read beside the inputs."""
        found, tables = dict(values), dict[str, Tensor]()
        for lowering in self._lowerings:
            found, tables = found | lowering.known, tables | lowering.tables
        if tables:
            wide = meaning_of(tuple(tables.values()), FLOAT32)
            used = {x.attribute for x in wide.nodes if x.primitive == "variable"}
            given = {name: floats(x) for name, x in wide.reals(values).items() if name in used}
            outputs = dict(zip(tables, wide.forward, strict=True))
            for name, each in expect(outputs, given, resolve_profile(None, FLOAT32, True)).items():
                found |= dict(
                    zip((name, f"{name} low", f"{name} high"), each.doubles(), strict=True)
                )
        return found


_small, _large = lru_cache(64)(Meaning), lru_cache(2)(Meaning)


def meaning_of(
    outputs: tuple[Tensor, ...], storage: Format, inputs: _Shapes = (), has_tables: bool = True
) -> Meaning:
    """Few large ones are kept, since each may list a position for every element that it moves."""
    size = sum(each.size for each in ordered(outputs, lambda x: x.operands))
    return (_small if size <= _MOST_SMALL else _large)(outputs, storage, inputs, has_tables)


@contextmanager
def deep_recursion() -> Iterator[None]:
    """A loop in a reference makes a long chain, and the engines follow it by recursion."""
    usual = sys.getrecursionlimit()
    sys.setrecursionlimit(max(usual, 20_000))
    try:
        yield
    finally:
        sys.setrecursionlimit(usual)


def is_users(frame: Any) -> bool:
    module = frame.f_globals.get("__name__") or ""
    return module.partition(".")[0] not in _LIBRARIES or (
        module.startswith("torch.nn.modules.") and frame.f_code.co_name == "forward"
    )


def refusal(what: object, frames: Any = None, kind: type[Untraceable] = Untraceable) -> Untraceable:
    """It names the innermost line that is not a library's. `frames` are as `walk_stack` gives."""
    for frame, line in frames or traceback.walk_stack(inspect.currentframe()):
        if is_users(frame):
            source = traceback.FrameSummary(frame.f_code.co_filename, line, "")
            return kind(f"cannot trace {what}, at {source.filename}:{line}: {source.line}")
    return kind(f"cannot trace {what}")
