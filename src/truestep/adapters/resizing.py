"""Changes a case's shapes to suit other attributes, one rank or fixed sizes.

A case that suits them already is not changed. The result may be invalid; the caller checks.
"""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

from truestep.adapters.inputs.cases import OpCase
from truestep.adapters.rotary import tables_of, with_tables
from truestep.core import families
from truestep.core.named_axes import BATCH
from truestep.core.shapes import Shape, broadcast, reduced_axes
from truestep.core.signatures import REQUIRED, OpSignature

Shapes = list[Any]


@dataclass(frozen=True)
class Frame:
    """What may not change. See `Limits`."""

    held: Mapping[str, Any]
    rank: int | None
    sizes: Mapping[str, Shape]
    absent: frozenset[str]
    required: frozenset[str]

    def admits(self, op: OpSignature, case: OpCase) -> bool:
        """Resizing can give a valid case that misses these, if the op allows no other."""
        shapes = dict(zip((each.name for each in op.inputs), case.shapes, strict=False))
        return (
            self.rank in (None, len(case.shapes[0] or ()))
            and all(shapes[name] in (None, shape) for name, shape in self.sizes.items())
            and all(case.attributes.get(name, REQUIRED) == x for name, x in self.held.items())
        )


@dataclass(frozen=True)
class _Draft:
    op: OpSignature
    shapes: Shapes
    old: Mapping[str, Any]  # the resolved attributes that the shapes were chosen for
    attributes: dict[str, Any]  # the new ones, which may be adjusted unless they are held
    frame: Frame

    @property
    def new(self) -> dict[str, Any]:
        return self.op.resolve(self.attributes)

    @property
    def rank(self) -> int:
        return len(self.shapes[0]) if self.frame.rank is None else self.frame.rank

    def adjust(self, name: str, value: Any) -> None:
        if name in self.attributes and name not in self.frame.held:
            self.attributes[name] = value


def resize(op: OpSignature, case: OpCase, attributes: Mapping[str, Any], frame: Frame) -> OpCase:
    draft = _Draft(op, list(case.shapes), op.resolve(case.attributes), dict(attributes), frame)
    shapes = _RULES.get(op.family.name, _each)(draft)
    needed = frame.required
    if op.family is families.BATCH_NORM and not draft.new["training"]:
        needed |= {"running_mean", "running_var"}
    if op.family is families.ATTENTION:
        needed |= {"dropout_mask"}  # its rule has said whether there is one
    for at, each in enumerate(op.inputs):
        is_given = case.shapes[at] is not None or each.name in needed
        if each.name in frame.absent or not is_given:
            shapes[at] = None
        elif each.may_be_boolean and case.shapes[at] is None:  # code that adds it takes these too
            case = replace(case, booleans=(at,))
    return replace(case, shapes=tuple(shapes), attributes=draft.attributes)


def with_rank(shape: Shape, rank: int) -> Shape:
    """With leading axes merged, or added."""
    if rank <= 0:
        return ()
    extra = len(shape) - rank
    return (math.prod(shape[: extra + 1]), *shape[extra + 1 :]) if extra > 0 else _pad(shape, rank)


def _pad(shape: Shape, rank: int) -> Shape:
    return (1,) * (rank - len(shape)) + shape


def _broadcasting(shapes: Shapes, rank: int) -> Shapes:
    """Shapes of one rank that still broadcast."""
    whole = broadcast(*shapes)
    merged = [with_rank(_pad(each, len(whole)), rank) for each in shapes]
    first = with_rank(whole, rank)[:1]
    return [each if each[:1] in ((), (1,)) else first + each[1:] for each in merged]


def _each(draft: _Draft) -> Shapes:
    rank = draft.frame.rank
    return draft.shapes if rank is None else [with_rank(each, rank) for each in draft.shapes]


def _named_axes(draft: _Draft) -> Shapes:
    """A tensor of fixed shape fixes its axes in the others. Only the batch can change rank."""
    axes = draft.op.family.axes
    assert axes is not None
    fixed = [draft.frame.sizes.get(name) for name in axes.patterns]
    sizes = axes.sizes(draft.shapes) | axes.sizes(fixed)
    if BATCH in sizes:
        rank = len(sizes[BATCH]) + draft.rank - len(draft.shapes[0])
        sizes[BATCH] = with_rank(sizes[BATCH], rank)
    return list(axes.shapes(sizes))


def _elementwise(draft: _Draft) -> Shapes:
    rank = draft.frame.rank
    return draft.shapes if rank is None else _broadcasting(draft.shapes, rank)


def _along(draft: _Draft) -> Shapes:
    """Moves the axes that the op works along to where `dim` now says."""
    old_rank, rank = len(draft.shapes[0]), draft.rank
    old = reduced_axes(old_rank, draft.old["dim"])
    dims = _as_tuple(draft.new["dim"])
    if rank != old_rank or dims != _as_tuple(draft.old["dim"]):
        is_free = "dim" in draft.attributes and "dim" not in draft.frame.held
        if is_free and draft.frame.rank is not None and not _are_distinct(dims, rank):
            dims = tuple(range(-min(len(dims), max(rank, 1)), 0))
            draft.adjust("dim", dims[0] if isinstance(draft.attributes["dim"], int) else dims)
        elif not _are_distinct(dims, rank):
            rank = _rank_for(dims)
    new = reduced_axes(rank, dims)
    if (rank, new) == (old_rank, old):
        return draft.shapes
    return [_moved(each, old, new, rank) for each in draft.shapes]


def _as_tuple(dim: Any) -> tuple[int, ...]:
    return (dim,) if isinstance(dim, int) else dim or ()


def _rank_for(dims: tuple[int, ...]) -> int:
    """A rank at which these name different axes."""
    return max((x + 1 for x in dims if x >= 0), default=0) - min((*dims, 0))


def _are_distinct(dims: tuple[int, ...], rank: int) -> bool:
    return len({each % rank for each in dims if -rank <= each < rank}) == len(dims)


def _moved(shape: Shape, old: tuple[int, ...], new: tuple[int, ...], rank: int) -> Shape:
    along = iter(with_rank(tuple(shape[at] for at in old), len(new)))
    others = tuple(size for at, size in enumerate(shape) if at not in old)
    across = iter(with_rank(others, rank - len(new)))
    return tuple(next(along if at in new else across) for at in range(rank))


def _transpose(draft: _Draft) -> Shapes:
    rank = draft.rank
    for name in ("dim0", "dim1"):
        dim = draft.new[name]
        if name in draft.frame.held and draft.frame.rank is None:
            rank = max(rank, _rank_for((dim,)))
        elif _rank_for((dim,)) > max(rank, 1):
            draft.adjust(name, dim % max(rank, 1))
    return [with_rank(draft.shapes[0], rank)]


def _embedding(draft: _Draft) -> Shapes:
    index, weight = draft.shapes
    return [with_rank(index, draft.rank), draft.frame.sizes.get("weight", weight)]


def _matmul(draft: _Draft) -> Shapes:
    (left, right), rank = draft.shapes, draft.frame.rank
    if rank is None:
        return draft.shapes
    if rank < 2:
        return [left[-1:], left[-1:]]
    left, right = _pad(left, 2), right if right[1:] else (*right, 1)
    batches = _broadcasting([left[:-2], right[:-2]], rank - 2)
    return [batches[0] + left[-2:], batches[1] + right[-2:]]


def _linear(draft: _Draft) -> Shapes:
    weight = draft.frame.sizes.get("weight", draft.shapes[1])
    return [with_rank(draft.shapes[0][:-1], draft.rank - 1) + weight[-1:], weight, weight[:1]]


def _convolution(draft: _Draft) -> Shapes:
    (input, weight, _), groups = draft.shapes, draft.new["groups"]
    weight = draft.frame.sizes.get("weight", (-(-weight[0] // groups) * groups, *weight[1:]))
    if draft.new["padding"] == "same" and draft.new["stride"] != (1, 1):
        draft.adjust("stride" if "padding" in draft.frame.held else "padding", 1)
    return [(input[0], weight[1] * groups, *_image(draft, weight[2:])), weight, weight[:1]]


def _pooling(draft: _Draft) -> Shapes:
    kernel = draft.new["kernel_size"]
    if any(2 * x > size for x, size in zip(draft.new["padding"], kernel, strict=True)):
        draft.adjust("padding", min(kernel) // 2)
    return [(*draft.shapes[0][:2], *_image(draft, kernel))]


def _image(draft: _Draft, kernel: Shape) -> Shape:
    """The height and the width, grown where the kernel would not fit."""
    new, sizes = draft.new, draft.shapes[0][2:]
    if new["padding"] == "same":
        return tuple(sizes)
    # A last window may hang over the end by less than a stride.
    strides = (new["stride"] or kernel) if new.get("ceil_mode") else (1, 1)
    axes = zip(sizes, kernel, new.get("dilation", (1, 1)), new["padding"], strides, strict=True)
    return tuple(
        size if size + 2 * padding + stride > (span := gap * (taps - 1) + 1) else span + 1
        for size, taps, gap, padding, stride in axes
    )


def _norm(draft: _Draft) -> Shapes:
    old = families.normalized_shape(draft.shapes, draft.old)
    fixed = [*draft.frame.sizes.values()]
    fixed += [draft.new["normalized_shape"]] * ("normalized_shape" in draft.frame.held)
    inner = next(filter(None, fixed), with_rank(old, min(len(old), max(draft.rank, 1))))
    if "normalized_shape" not in draft.frame.held and (inner != old or len(inner) > 1):
        # Said outright, since the weight that implied it may be left out.
        draft.attributes["normalized_shape"] = inner
    leading = draft.shapes[0][: -len(old)]
    if draft.frame.rank is not None:
        leading = with_rank(leading, draft.rank - len(inner))
    return [leading + inner] + [inner] * (len(draft.shapes) - 1)


def _batch_norm(draft: _Draft) -> Shapes:
    batch, channels, *rest = draft.shapes[0]
    channels = next(iter(draft.frame.sizes.values()), (channels,))[0]
    kept = with_rank(tuple(rest), draft.rank - 2)
    batch *= 1 if kept else math.prod(rest)
    if draft.new["training"] and batch * math.prod(kept) < 2:
        batch, kept = 2, tuple(max(size, 1) for size in kept)
    return [(batch, channels, *kept)] + [(channels,)] * 4


def _group_norm(draft: _Draft) -> Shapes:
    batch, channels, *rest = draft.shapes[0]
    if fixed := next(iter(draft.frame.sizes.values()), None):
        channels = fixed[0]
        draft.adjust("num_groups", math.gcd(channels, draft.new["num_groups"]))
    elif (groups := draft.new["num_groups"]) != draft.old["num_groups"]:
        channels = channels // draft.old["num_groups"] * groups
    kept = with_rank(tuple(rest), draft.rank - 2)
    batch *= 1 if kept else math.prod(rest)
    return [(batch, channels, *kept)] + [(channels,)] * 2


def _gated(draft: _Draft) -> Shapes:
    """Two inputs are packed, or one is split, where the target takes only the other."""
    result = with_rank(draft.op.output_shape(draft.shapes, draft.old), draft.rank)
    if "up" in draft.frame.required:
        draft.adjust("gate_half", "first")
    elif draft.shapes[1] is None or "up" in draft.frame.absent or draft.new["gate_half"] != "first":
        return [(*result[:-1], 2 * math.prod(result[-1:])), None]
    return [result, result]


def _rope(draft: _Draft) -> Shapes:
    input, table, _ = draft.shapes
    old = OpCase(tuple(draft.shapes), attributes=draft.old)
    if draft.rank != len(input):  # a table for each position fits any rank
        input = with_rank(input[:-1], draft.rank - 1) + input[-1:]
        table = input[-2:-1] + table[-1:]
    moved = replace(old, shapes=(input, table, table))
    return list(with_tables(moved, draft.new, tables_of(old)).shapes)


def _linear_cross_entropy(draft: _Draft) -> Shapes:
    weight = draft.frame.sizes.get("linear_weight", draft.shapes[1])
    rows = with_rank(draft.shapes[2], draft.rank - 1)
    return [rows + weight[-1:], weight, rows, weight[:1]]


def _attention(draft: _Draft) -> Shapes:
    query, key, value, mask, _ = draft.shapes
    is_grouped = draft.new["enable_gqa"]
    rank = max(draft.rank, 3) if is_grouped and draft.frame.rank is None else draft.rank
    if rank < 3:
        draft.adjust("enable_gqa", False)
    if "dropout_mask" in draft.frame.absent:
        draft.adjust("dropout_p", 0.0)
    if not is_grouped or rank < 3:
        key, value = (query[:-2] + each[-2:] for each in (key, value))
    tensors = [with_rank(each[:-2], rank - 2) + each[-2:] for each in (query, key, value)]
    scores = (*tensors[0][:-1], key[-2])
    has_dropout = draft.new["dropout_p"] or "dropout_mask" in draft.frame.required
    return with_masks_fitted(
        [*tensors, scores if mask is None else mask, scores if has_dropout else None]
    )


def with_masks_fitted(shapes: Shapes) -> Shapes:
    """Attention's masks follow the scores. One that is broadcast along an axis stays so."""
    query, key, value, mask, kept = shapes
    scores = (*query[:-1], key[-2])
    if mask is not None:
        sizes = zip(mask[::-1], scores[::-1], strict=False)
        mask = tuple(1 if own == 1 else size for own, size in sizes)[::-1]
    return [query, key, value, mask, None if kept is None else scores]


def _cross_entropy(draft: _Draft) -> Shapes:
    input, target = draft.shapes
    rows = with_rank(rows_of(input), draft.rank - 1)
    logits = (*rows[:1], input[families.class_axis(input)], *rows[1:])
    return [logits, logits if target == input and draft.new["ignore_index"] < 0 else rows]


def rows_of(logits: Shape) -> Shape:
    axis = families.class_axis(logits)
    return logits[:axis] + logits[axis + 1 :]


_RULES: dict[str, Callable[[_Draft], Shapes]] = {
    **dict.fromkeys(("reduction", "selection", "rowwise", "slice", "concatenate"), _along),
    "elementwise": _elementwise,
    "gather": _along,
    "transpose": _transpose,
    "embedding": _embedding,
    "matmul": _matmul,
    "linear": _linear,
    "convolution": _convolution,
    "pooling": _pooling,
    "norm": _norm,
    "batch_norm": _batch_norm,
    "group_norm": _group_norm,
    "gated": _gated,
    "rope": _rope,
    "linear_cross_entropy": _linear_cross_entropy,
    "attention": _attention,
    "cross_entropy": _cross_entropy,
    "named_axes": _named_axes,
}
