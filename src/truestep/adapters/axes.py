"""Plain names for the axes of an op's inputs, and a case with other lengths along them."""

import math
from collections.abc import Mapping
from dataclasses import replace
from fractions import Fraction
from typing import Any, NamedTuple

from truestep.adapters.inputs.cases import OpCase
from truestep.core import families
from truestep.core.named_axes import Axis, NamedAxes
from truestep.core.shapes import Shape, reduced_axes
from truestep.core.signatures import OpSignature

_IMAGE = "batch channels height width"
_ROWS = ("rows features",)
# By family, the names of each input's last axes. The first name also covers any further axes, and
# the last text any further inputs. Several axes of one name count as their product.
_NAMES = {
    **dict.fromkeys(("elementwise", "masked", "gated", "loss"), _ROWS),
    **dict.fromkeys(("reduction", "selection", "rowwise", "norm"), _ROWS),
    "embedding": ("tokens", "vocabulary features"),
    "matmul": ("batch m k", "batch k n"),
    "linear": ("m k", "n k", "n"),
    "convolution": (_IMAGE, "filters channels _ _", "filters"),
    "pooling": (_IMAGE,),
    **dict.fromkeys(("batch_norm", "group_norm"), ("batch channels", "channels")),
    "rope": ("batch heads positions head_dim",),
    "linear_cross_entropy": ("rows features", "classes features", "rows", "classes"),
    "cross_entropy": ("rows classes",),
    "attention": (
        "batch heads queries head_dim",
        "batch heads keys head_dim",
        "batch heads keys value_dim",
        "batch heads queries keys",
    ),
}
_SYNONYMS = {
    "m": ("M", "rows", "tokens"),
    "n": ("N", "columns", "out_features"),
    "k": ("K", "inner", "in_features"),
    "rows": ("batch", "tokens"),
    "features": ("columns", "hidden_size", "last", "embedding_dim"),
    "classes": ("vocabulary", "features"),
    "channels": ("in_channels", "features"),
    "positions": ("tokens", "seq_len"),
    "filters": ("out_channels",),
    "vocabulary": ("num_embeddings",),
}
# A target may need these to be equal, as in self-attention.
_TWINS = {"attention": (("queries", "keys"), ("head_dim", "value_dim"))}
# Those that a kernel seldom tiles.
OUTER = ("batch", "heads", "height", "width")


class _Place(NamedTuple):
    """The product of these axes of one input is `times` the length that has the name."""

    input: int
    axes: tuple[int, ...]
    times: Fraction

    def length(self, case: OpCase) -> int:
        shape = case.shapes[self.input] or ()
        return int(math.prod(shape[at] for at in self.axes) / self.times)


def axis_names(op: OpSignature) -> list[str]:
    if axes := op.family.axes:
        return [*axes.names, *dict.fromkeys(_batch_names(axes))]
    words = (word for text in _NAMES.get(op.family.name, ()) for word in text.split())
    return [word for word in dict.fromkeys(words) if word != "_"]


def axis_called(op: OpSignature, word: str) -> str | None:
    names = axis_names(op)
    meant = (x for x in names if op.is_built_in and word in _SYNONYMS.get(x, ()))
    return word if word in names else next(meant, None)


def twins_of(op: OpSignature) -> tuple[tuple[str, str], ...]:
    return _TWINS.get(op.family.name, ())


def twin_of(op: OpSignature, name: str) -> str | None:
    return next((pair[pair[0] == name] for pair in twins_of(op) if name in pair), None)


def lengths_of(op: OpSignature, case: OpCase) -> dict[str, int]:
    """An axis that the case lacks has the length 1."""
    return {name: _length(case, places) for name, places in _places(op, case).items()}


def with_lengths(op: OpSignature, case: OpCase, lengths: Mapping[str, int]) -> OpCase:
    """An axis that the case lacks is not added. The result may be invalid; the caller checks."""
    shapes: list[Any] = [each and list(each) for each in case.shapes]
    every = _places(op, case)
    for name, new in lengths.items():
        old = _length(case, every[name])
        for place in every[name] if new != old else ():
            own = place.length(case)
            if own != old and own and new % own == 0:  # it is broadcast, or shared by a group
                continue
            for at in place.axes:
                shapes[place.input][at] = int(new * place.times) if at == place.axes[-1] else 1
    attributes = dict(case.attributes)
    if op.family is families.NORM and attributes.get("normalized_shape") is not None:
        inner = tuple(shapes[0][at] for at in every["features"][0].axes)
        is_integer = isinstance(attributes["normalized_shape"], int)
        attributes["normalized_shape"] = inner[0] if is_integer else inner
    return replace(case, shapes=tuple(x and tuple(x) for x in shapes), attributes=attributes)


def _length(case: OpCase, places: list[_Place]) -> int:
    return max((each.length(case) for each in places), key=lambda x: (x != 1, x), default=1)


def _places(op: OpSignature, case: OpCase) -> dict[str, list[_Place]]:
    places: dict[str, list[_Place]] = {name: [] for name in axis_names(op)}
    for input, shape in enumerate(case.shapes if places else ()):
        labels = [] if shape is None else _labels(op, case, input, shape)
        for name, times in dict.fromkeys(each for each in labels if each.name in places):
            axes = tuple(at for at, each in enumerate(labels) if each == (name, times))
            scale = times * _scale(op, case, input, str(name))
            # A user's op may repeat a name, as in "n n".
            is_repeated = op.family.axes is not None and name in op.family.axes.names
            groups = [(at,) for at in axes] if is_repeated else [axes]
            places[str(name)] += [_Place(input, each, scale) for each in groups]
    return places


def _scale(op: OpSignature, case: OpCase, input: int, name: str) -> Fraction:
    """How long an input's axis is beside the length that has its name."""
    shapes: Any = case.shapes
    match op.family.name, name:
        case "convolution", "channels" if input == 1:
            return Fraction(1, op.resolve(case.attributes)["groups"])
        case "gated", "features" if shapes[1] is None:
            return Fraction(2)
        case "rope", "head_dim" if shapes[0][-1] and shapes[input][-1]:
            return Fraction(shapes[input][-1], shapes[0][-1])
    return Fraction(1)


def _labels(op: OpSignature, case: OpCase, input: int, shape: Shape) -> list[Axis]:
    if (axes := op.family.axes) is None:
        return [Axis(name, 1) for name in _built_in_labels(op, case, input, len(shape))]
    own = list(axes.patterns.values())[input].axes
    batch = _aligned(_batch_names(axes) or ["_"], len(shape) - len(own))
    return [*(Axis(name, 1) for name in batch), *own]


def _batch_names(axes: NamedAxes) -> list[str]:
    """For the "..." of a user's op."""
    names = ["batch"] if axes.names else ["rows", "features"]
    return [each for each in names if axes.has_batch and each not in axes.names]


def _built_in_labels(op: OpSignature, case: OpCase, input: int, rank: int) -> list[str]:
    texts = _NAMES[op.family.name]
    names, first = texts[min(input, len(texts) - 1)].split(), case.shapes[0] or ()
    match op.family.name:
        case "reduction" | "selection" | "rowwise":
            along = reduced_axes(rank, op.resolve(case.attributes)["dim"])
            return [names[at in along] for at in range(rank)]
        case "norm":
            inner = len(families.normalized_shape(case.shapes, op.resolve(case.attributes)))
            return [names[at >= rank - inner] for at in range(rank)]
        case "cross_entropy":
            classes = families.class_axis(first) if rank == len(first) else None
            return [names[at == classes] for at in range(rank)]
        case "batch_norm" | "group_norm":
            return names + ["_"] * (rank - len(names))
        case "matmul" if rank == 1:
            return ["k"]
    return _aligned(names, rank)


def _aligned(names: list[str], rank: int) -> list[str]:
    return (names[:1] * rank + names[1:])[-rank:] if rank else []
