"""The shape rule of each family of ops. An absent input has the shape None."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from truestep.core.errors import UsageError
from truestep.core.named_axes import NamedAxes
from truestep.core.shapes import (
    Shape,
    axis_of,
    broadcast,
    kept_shape,
    reduced_axes,
    spreads,
    with_size,
)
from truestep.core.windows import sweeps

Attributes = Mapping[str, Any]
Shapes = Sequence[Any]


@dataclass(frozen=True)
class Family:
    """The name also picks the shapes that the suite generates."""

    name: str
    shape: Callable[[Shapes, Attributes], Shape]
    # For an op that sums products or windows: how many terms go into each element of the result.
    terms: Callable[[Shapes, Attributes], int] = lambda shapes, attributes: 1
    # Of the outputs after the first, for an op that has them.
    further_shapes: Callable[[Shapes, Attributes], tuple[Shape, ...]] = lambda *_: ()
    # Whether, with all inputs in one shape, the call is one function at each element.
    is_elementwise: Callable[[Shapes, Attributes], bool] = lambda *_: False
    has_products: bool = False  # matrix products, which tensor cores may work out
    axes: NamedAxes | None = None  # for a user's op, which is a family by itself


def _require(name: str, shape: Shape | None, wanted: Shape, input: Shape) -> None:
    if shape is not None and shape != wanted:
        raise UsageError(f"{name} has shape {shape}, but an input of shape {input} needs {wanted}")


def _require_rank(name: str, shape: Shape, least: int, most: float = math.inf) -> None:
    if not least <= len(shape) <= most:
        wanted = least if least == most else f"at least {least}"
        raise UsageError(f"{name} has shape {shape}, but its rank must be {wanted}")


def _require_bias(bias: Shape | None, weight: Shape) -> None:
    if bias not in (None, weight[:1]):
        raise UsageError(f"a bias of shape {bias} does not fit a weight of shape {weight}")


def _masked(shapes: Shapes, attributes: Attributes) -> Shape:
    input, mask = shapes
    _require("mask", mask, input, input)
    return tuple(input)


def _reduction(shapes: Shapes, attributes: Attributes) -> Shape:
    axes = reduced_axes(len(shapes[0]), attributes["dim"])
    if attributes["keepdim"]:
        return kept_shape(shapes[0], axes)
    return tuple(size for axis, size in enumerate(shapes[0]) if axis not in axes)


def _selection(shapes: Shapes, attributes: Attributes) -> Shape:
    if any(not shapes[0][axis] for axis in reduced_axes(len(shapes[0]), attributes["dim"])):
        raise UsageError(f"an input of shape {shapes[0]} has no element to choose")
    return _reduction(shapes, attributes)


def _rowwise(shapes: Shapes, attributes: Attributes) -> Shape:
    axis_of(len(shapes[0]), attributes["dim"])
    return tuple(shapes[0])


def _reshape(shapes: Shapes, attributes: Attributes) -> Shape:
    size, wanted = math.prod(shapes[0]), attributes["shape"]
    known = math.prod(each for each in wanted if each != -1)
    can_infer = wanted.count(-1) == 1 and known
    result = tuple(size // known if each == -1 and can_infer else each for each in wanted)
    if math.prod(result) != size or any(each < 0 for each in result):
        raise UsageError(f"the shape {shapes[0]} cannot become {wanted}")
    return result


def _transpose(shapes: Shapes, attributes: Attributes) -> Shape:
    (shape,) = shapes
    first, second = (axis_of(len(shape), attributes[each]) for each in ("dim0", "dim1"))
    return tuple(shape[{first: second, second: first}.get(at, at)] for at in range(len(shape)))


def _slice(shapes: Shapes, attributes: Attributes) -> Shape:
    (shape,) = shapes
    _require_rank("input", shape, 1)
    axis = axis_of(len(shape), attributes["dim"])
    kept = range(shape[axis])[attributes["start"] : attributes["end"] : attributes["step"]]
    return with_size(shape, axis, len(kept))


def _concatenate(shapes: Shapes, attributes: Attributes) -> Shape:
    first = shapes[0]
    _require_rank("an input", first, 1)
    axis = axis_of(len(first), attributes["dim"])
    for other in shapes:
        if len(other) != len(first) or with_size(other, axis, first[axis]) != first:
            raise UsageError(f"the shapes {first} and {other} do not join along axis {axis}")
    return with_size(first, axis, sum(each[axis] for each in shapes))


def _gather(shapes: Shapes, attributes: Attributes) -> Shape:
    input, index = shapes
    _require_rank("input", input, 1)
    axis = axis_of(len(input), attributes["dim"])
    if len(index) != len(input) or any(
        index[at] > size for at, size in enumerate(input) if at != axis
    ):
        raise UsageError(f"an index of shape {index} does not fit an input of shape {input}")
    return tuple(index)


def _embedding(shapes: Shapes, attributes: Attributes) -> Shape:
    index, weight = shapes
    _require_rank("weight", weight, 2, 2)
    if (row := attributes["padding_idx"]) is not None and not -weight[0] <= row < weight[0]:
        raise UsageError(f"padding_idx {row} is no row of a weight of shape {weight}")
    return (*index, weight[1])


def _matmul(shapes: Shapes, attributes: Attributes) -> Shape:
    left, right = shapes
    inner = left and right and left[-1] == right[-2 if len(right) > 1 else 0]
    batches = zip(left[-3::-1], right[-3::-1], strict=False)
    if not inner or any(a != b and 1 not in (a, b) for a, b in batches):
        raise UsageError(f"the shapes {left} and {right} do not multiply")
    columns = right[-1:] if len(right) > 1 else ()
    return (*broadcast(left[:-2], right[:-2]), *left[-2:-1], *columns)


def _linear(shapes: Shapes, attributes: Attributes) -> Shape:
    input, weight, bias = shapes
    if not input or len(weight) != 2 or input[-1] != weight[1]:
        raise UsageError(f"an input of shape {input} does not fit a weight of shape {weight}")
    _require_bias(bias, weight)
    return (*input[:-1], weight[0])


def _convolution(shapes: Shapes, attributes: Attributes) -> Shape:
    (input, weight, bias), groups = shapes, attributes["groups"]
    _require_rank("input", input, 4, 4)
    if len(weight) != 4 or 0 in weight or input[1] != weight[1] * groups or weight[0] % groups:
        raise UsageError(
            f"an input of shape {input} does not fit a weight of shape {weight} "
            f"in {groups} group(s)"
        )
    _require_bias(bias, weight)
    return (input[0], weight[0], *(each.count for each in sweeps(input, weight[2:], attributes)))


def _pooling(shapes: Shapes, attributes: Attributes) -> Shape:
    (input,) = shapes
    _require_rank("input", input, 4, 4)
    if not input[1]:
        raise UsageError(f"an input of shape {input} has no channel")
    both = sweeps(input, attributes["kernel_size"], attributes)
    for each in both:
        if 2 * each.before > each.kernel:
            raise UsageError(f"a padding of {each.before} is over half the kernel, {each.kernel}")
        # Only a dilated window can step over the whole input.
        if each.before and each.dilation > each.size:
            raise UsageError(f"a dilation of {each.dilation} steps over an input of shape {input}")
    return (*input[:2], *(each.count for each in both))


def normalized_shape(shapes: Shapes, attributes: Attributes) -> Shape:
    """The trailing axes of a norm: those given, else the weight's or the bias's, else the last."""
    named = (attributes["normalized_shape"], *shapes[1:], shapes[0][-1:])
    return tuple(next(each for each in named if each is not None))


def _norm(shapes: Shapes, attributes: Attributes) -> Shape:
    input, inner = shapes[0], normalized_shape(shapes, attributes)
    if not inner or input[-len(inner) :] != inner:
        raise UsageError(f"an input of shape {input} does not end in the normalized shape {inner}")
    for name, shape in zip(("weight", "bias"), shapes[1:], strict=False):
        _require(name, shape, inner, input)
    return tuple(input)


def _batch_norm(shapes: Shapes, attributes: Attributes) -> Shape:
    input, *others = shapes
    _require_rank("input", input, 2)
    for name, shape in zip(("running_mean", "running_var", "weight", "bias"), others, strict=True):
        _require(name, shape, input[1:2], input)
    if not attributes["training"] and None in others[:2]:
        raise UsageError("outside training, running_mean and running_var are needed")
    if attributes["training"] and input[0] * math.prod(input[2:]) < 2:
        raise UsageError(f"training needs two values in a channel; the input has shape {input}")
    return tuple(input)


def _group_norm(shapes: Shapes, attributes: Attributes) -> Shape:
    (input, *affine), groups = shapes, attributes["num_groups"]
    _require_rank("input", input, 2)
    if input[1] % groups:
        raise UsageError(f"an input of shape {input} has no {groups} equal groups of channels")
    if math.prod(input) == groups:
        raise UsageError(f"an input of shape {input} has only one value for each of its groups")
    for name, shape in zip(("weight", "bias"), affine, strict=True):
        _require(name, shape, input[1:2], input)
    return tuple(input)


def _gated(shapes: Shapes, attributes: Attributes) -> Shape:
    gate, up = shapes
    if up is not None:
        if up != gate:
            raise UsageError(f"gate has shape {gate}, but up has {up}")
        if attributes["gate_half"] != "first":
            raise UsageError("gate_half is for one packed input, but up was given too")
        return tuple(gate)
    if not gate or gate[-1] % 2:
        raise UsageError(f"with no up, the last axis must have two halves; the shape is {gate}")
    return (*gate[:-1], gate[-1] // 2)


def rotated_width(shapes: Shapes, attributes: Attributes) -> int:
    """How many features rope turns: two for each column of a table, unless it is repeated."""
    features, columns = shapes[0][-1], shapes[1][-1]
    return int(columns if attributes["repeated"] or 2 * columns > features else 2 * columns)


def _rope(shapes: Shapes, attributes: Attributes) -> Shape:
    input, cos, sin = shapes
    _require_rank("input", input, 1)
    _require_rank("cos", cos, 1)
    if sin != cos:
        raise UsageError(f"cos has shape {cos}, but sin has {sin}")
    misfit = f"tables of shape {cos} do not fit an input of shape {input}"
    if not spreads(cos[:-1], input[:-1]):
        raise UsageError(f"{misfit}: all their axes but the last must broadcast to the input's")
    if not 0 < (width := rotated_width(shapes, attributes)) <= input[-1] or width % 2:
        raise UsageError(f"{misfit}: they need one column, or two, for each pair that is turned")
    return tuple(input)


def _attention(shapes: Shapes, attributes: Attributes) -> Shape:
    query, key, value, mask, kept = shapes
    for name, shape in zip(("query", "key", "value"), shapes, strict=False):
        _require_rank(name, shape, 2 + attributes["enable_gqa"])
    misfit = f"a query of shape {query} does not fit a key of shape {key}"
    if len(query) != len(key) or query[:-3] != key[:-3] or query[-1] != key[-1] or 0 in key[-2:]:
        raise UsageError(misfit)
    if query[:-2] != key[:-2]:
        if not query[-3] or not key[-3] or query[-3] % key[-3]:
            raise UsageError(f"{misfit}: {query[-3]} heads are no multiple of {key[-3]}")
        if not attributes["enable_gqa"]:
            raise UsageError(f"{misfit}; if its heads are grouped, give enable_gqa=True")
    if key[:-1] != value[:-1]:
        raise UsageError(f"a key of shape {key} does not fit a value of shape {value}")
    scores = (*query[:-1], key[-2])
    if mask is not None and not spreads(mask, scores):
        raise UsageError(f"attn_mask has shape {mask}, which does not broadcast to {scores}")
    if kept not in (None, scores):
        raise UsageError(f"dropout_mask has shape {kept}, but the scores have {scores}")
    if attributes["dropout_p"] and kept is None:
        raise UsageError("a dropout_p above 0 needs dropout_mask, which says what is kept")
    return (*query[:-1], value[-1])


def _attention_terms(shapes: Shapes, attributes: Attributes) -> int:
    _, key, value, *_ = shapes
    return int(key[-2] * -(-(key[-1] + value[-1]) // max(value[-1], 1)))


def _loss(shapes: Shapes, attributes: Attributes) -> Shape:
    input, target = shapes
    _require("target", target, input, input)
    return tuple(input) if attributes["reduction"] == "none" else ()


def class_axis(input: Shape) -> int:
    """The logits of a cross-entropy are (C,) or (N, C, ...)."""
    return min(len(input) - 1, 1)


def _cross_entropy(shapes: Shapes, attributes: Attributes) -> Shape:
    input, target = shapes
    _require_rank("input", input, 1)
    axis = class_axis(input)
    if not input[axis]:
        raise UsageError(f"an input of shape {input} has no class")
    rows = (*input[:axis], *input[axis + 1 :])
    if target != input:
        _require("target", target, rows, input)
    elif attributes["ignore_index"] >= 0:
        raise UsageError("ignore_index needs class indices, but the target holds probabilities")
    return rows if attributes["reduction"] == "none" else ()


def _linear_cross_entropy(shapes: Shapes, attributes: Attributes) -> Shape:
    input, weight, target, bias = shapes
    *rows, classes = _linear([input, weight, bias], attributes)
    if not classes:
        raise UsageError(f"a weight of shape {weight} has no class")
    _require("target", target, tuple(rows), input)
    return tuple(rows) if attributes["reduction"] == "none" else ()


def _logit_terms(shapes: Shapes, attributes: Attributes) -> int:
    rows = 1 if attributes["reduction"] == "none" else math.prod(shapes[2])
    return int(rows * math.prod(shapes[1]))


_pointwise = partial(Family, is_elementwise=lambda *_: True)
_product = partial(Family, has_products=True)

ELEMENTWISE = _pointwise("elementwise", lambda shapes, attributes: broadcast(*shapes))
MASKED = _pointwise("masked", _masked)
REDUCTION = Family("reduction", _reduction)
SELECTION = Family("selection", _selection)
ROWWISE = Family("rowwise", _rowwise)
RESHAPE = Family("reshape", _reshape)
TRANSPOSE = Family("transpose", _transpose)
SLICE = Family("slice", _slice)
CONCATENATE = Family("concatenate", _concatenate)
GATHER = Family("gather", _gather)
EMBEDDING = Family("embedding", _embedding)
MATMUL = _product("matmul", _matmul, lambda shapes, attributes: shapes[0][-1])
LINEAR = _product("linear", _linear, lambda shapes, attributes: shapes[0][-1])
CONVOLUTION = _product("convolution", _convolution, lambda shapes, _: math.prod(shapes[1][1:]))
POOLING = Family("pooling", _pooling, lambda _, attributes: math.prod(attributes["kernel_size"]))
NORM = Family("norm", _norm)
BATCH_NORM = Family("batch_norm", _batch_norm)
GROUP_NORM = Family("group_norm", _group_norm)
GATED = _pointwise("gated", _gated)
ROPE = Family("rope", _rope)
ATTENTION = _product("attention", _attention, _attention_terms, lambda x, _: (x[0][:-1],))
LOSS = Family("loss", _loss)
CROSS_ENTROPY = Family("cross_entropy", _cross_entropy)
LINEAR_CROSS_ENTROPY = _product("linear_cross_entropy", _linear_cross_entropy, _logit_terms)
