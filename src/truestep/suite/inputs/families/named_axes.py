"""The cases of a user's op, which follow from the names of its axes."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import combinations, islice
from typing import Any

from truestep.adapters.inputs.cases import OpCase
from truestep.core.errors import UsageError
from truestep.core.named_axes import BATCH, NamedAxes
from truestep.core.signatures import OpSignature
from truestep.suite.inputs.families.parts import LONG, Cases, Draw, Structure
from truestep.suite.inputs.op_values import PERIOD
from truestep.suite.inputs.smaller import smaller_numbers, smaller_shapes
from truestep.suite.inputs.strategies import any_shapes, short_shapes, sides

# The terms that a case may have, since a definition may be quadratic in the length of an axis.
_MOST_WORK, _MOST_TILED_WORK = 4 * LONG, 2**22
_USUAL = (5, 4, 3, 2)
_BATCHES = ((), (1,), (0,), (2, 3), (2, 1, 2), (17,), (131,))
_LENGTHS = (0, 1, 2, 8, 17, 33, 131)
_TILED = (515, 131, 67, 35, 19)  # two tiles and a partial one


def fixed(op: OpSignature, is_vjp: bool) -> Cases:
    """Each axis in turn is short, past a block and long, while the others are short."""
    axes = _axes(op)
    usual = {name: _USUAL[at % len(_USUAL)] for at, name in enumerate(axes.names)}
    batches = ((3,) if axes.names else (5, 7), (2, 3), axes.example[BATCH])
    # If no small call will do, the example must, whatever it costs.
    candidates = ({BATCH: batch, **sizes} for sizes in (usual, {}) for batch in batches)
    first = next(iter(_cases(op, candidates)), OpCase(axes.shapes({})))
    short = {**axes.sizes(first.shapes), **dict.fromkeys(axes.names, 2)}
    ones = _uniform(first, axes, 1)

    def along(lengths: Iterable[int]) -> list[OpCase]:
        varied = [{**ones, name: x} for name in axes.names for x in lengths]
        rest = ones.get(BATCH, ())[1:]
        return _cases(
            op, [*varied, *({**ones, BATCH: (*rest, x)} for x in lengths if BATCH in ones)]
        )

    sizes = [{**short, name: length} for name in axes.names for length in _LENGTHS]
    sizes += [{**short, BATCH: batch} for batch in _BATCHES]
    others = _cases(op, [*sizes, ones, _uniform(first, axes, 3)])
    if op.is_elementwise(first.shapes, op.needed):
        others += [OpCase(axes.shapes({BATCH: (x,)})) for x in (15, 16, 33, 2**16 + 5)]
        others.append(OpCase(axes.shapes({BATCH: (PERIOD,)}), "near_one"))
        return Cases([first], [*others, replace(first, values="positive")])
    for at in (at for at, each in enumerate(op.inputs) if each.optional):
        others.append(OpCase(tuple(None if k == at else x for k, x in enumerate(first.shapes))))
    # Little cancels in these, so that each output has a sharp bound in 16 bits, on any seed.
    sharp = [first, *_cases(op, [short, ones])]
    others += [replace(case, values=kind) for case in sharp for kind in ("positive", "opposed")]
    has_logits = any(each.domain == "logits" for each in op.inputs)
    masked = [first, *_cases(op, [{**short, x: 259} for x in axes.names])] * has_logits
    return Cases([first], others, along([259]), along([LONG]), masked)


def drawn(draw: Draw, op: OpSignature) -> Structure:
    axes = _axes(op)
    sizes: dict[str, Any] = {name: draw.of(sides) for name in axes.names}
    is_cheap = op.is_elementwise(axes.shapes({}), op.needed)
    sizes[BATCH] = draw.of(any_shapes if is_cheap else short_shapes(3 - bool(axes.names)))
    if draw.pick(False, False, True):  # a rank that it is known to take
        sizes[BATCH] = tuple(draw.size(2) for _ in axes.example[BATCH])
    shapes = zip(op.inputs, axes.shapes(sizes), strict=True)
    return [draw.maybe(x or ()) if each.optional else x for each, x in shapes], {}


def tiled(op: OpSignature) -> list[OpCase]:
    """The two largest that can be afforded, as long on every axis at once. The lengths differ.

    If those cross no tiles, each pair of axes does so in turn. A large example is run too.
    """
    axes, rank = _axes(op), len(_axes(op).example[BATCH])
    batches = [(1,) * x for x in range(rank)] if axes.names else [(131,)]

    def sizes(length: int, leading: tuple[int, ...]) -> dict[str, Any]:
        named = {name: length + 2 * at for at, name in enumerate(axes.names, 1)}
        return {**named, BATCH: (*leading, length)}

    def first(length: int) -> OpCase | None:
        every = (sizes(length, leading) for leading in batches or [()])
        return next((x for each in every for x in _cases(op, [each], _MOST_TILED_WORK)), None)

    found = dict(islice(((x, each) for x in _TILED if (each := first(x))), 2))
    short = {BATCH: (2,) * rank, **dict.fromkeys(axes.names, 2)}
    pairs = combinations(axes.names, 2) if max(found, default=0) < _TILED[1] else ()
    crossing = ({**short, x: _TILED[1], y: _TILED[1] + 2} for x, y in pairs)
    example = [] if _cases(op, [{}]) else [OpCase(axes.shapes({}))]
    return [*example, *found.values(), *_cases(op, crossing, _MOST_TILED_WORK)]


def longest(op: OpSignature, length: int) -> list[OpCase]:
    """With each named axis in turn so long, and the others short."""
    axes = _axes(op)
    short = {BATCH: (2,) * len(axes.example[BATCH]), **dict.fromkeys(axes.names, 2)}
    return _cases(op, [{**short, name: length} for name in axes.names], 16 * length)


def smaller(op: OpSignature, case: OpCase) -> Iterator[OpCase]:
    """With one axis shorter in every input that has it."""
    axes = _axes(op)
    sizes = axes.sizes(case.shapes)
    for name, size in sizes.items():
        for less in smaller_shapes(size) if name == BATCH else smaller_numbers(size)[1:]:
            yield replace(case, shapes=axes.shapes({**sizes, name: less}, case.shapes))


def _axes(op: OpSignature) -> NamedAxes:
    assert op.family.axes is not None
    return op.family.axes


def _uniform(case: OpCase, axes: NamedAxes, length: int) -> dict[str, Any]:
    """The sizes of `case`, with this length on every axis."""
    sizes = axes.sizes(case.shapes).items()
    return {name: (length,) * len(x) if name == BATCH else length for name, x in sizes}


def _cases(
    op: OpSignature, sizes: Iterable[dict[str, Any]], most_work: int = _MOST_WORK
) -> list[OpCase]:
    """Those that the op takes and that can be afforded, each once."""

    def is_affordable(shapes: Any) -> bool:
        try:
            return op.work(shapes, op.needed) <= most_work
        except UsageError:
            return False

    return [*map(OpCase, filter(is_affordable, dict.fromkeys(map(_axes(op).shapes, sizes))))]
