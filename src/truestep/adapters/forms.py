"""The forms in which an op's arguments come, of which a correct target may take only some."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

from truestep.adapters.inputs.cases import OpCase
from truestep.adapters.resizing import Frame, resize, rows_of
from truestep.core import families
from truestep.core.shapes import broadcast, with_size
from truestep.core.signatures import Attribute, OpSignature

INTEGER, TUPLE, NONE, TEXT = "as an integer", "as a tuple", "as None", "as text"
EQUAL, UNEQUAL = "that are equal", "that differ"
SQUARE, OBLONG = "that is square", "that is oblong"

_PAIRS = ("kernel_size", "stride", "padding", "dilation")


@dataclass(frozen=True)
class Aspect:
    forms: tuple[str, ...]  # the most usual first
    form: Callable[[OpCase], str]
    convert: Callable[[OpCase, str, Frame], OpCase]  # a case that has another form


@cache
def aspects_of(op: OpSignature) -> dict[str, Aspect]:
    """An aspect of one attribute has that attribute's name."""
    aspects = {}
    for name, attribute in op.attributes.items():
        if name in _PAIRS:
            aspects[name] = _pair(op, attribute)
        elif isinstance(attribute.default, str):
            aspects[name] = _choice(attribute)
    if op.family in (families.REDUCTION, families.SELECTION):
        aspects["dim"] = _dims(op)
    if op.family is families.NORM:
        aspects["normalized_shape"] = _normalized(op)
    if op.family is families.ELEMENTWISE and len(op.inputs) > 1:
        aspects["shapes"] = Aspect((EQUAL, UNEQUAL), _same_shapes, _with_shapes)
    if op.family is families.CONVOLUTION:
        aspects["a kernel"] = _kernel(op)
    if op.family is families.ATTENTION:
        aspects["query and key lengths"] = _same_size(0, -2)
        aspects["value and key widths"] = _same_size(2, -1)
    if op.family is families.CROSS_ENTROPY:
        aspects["target"] = Aspect(("as indices", "as probabilities"), _target, _with_target)
    return aspects


def _kind(value: Any) -> str:
    if value is None or isinstance(value, str):
        return NONE if value is None else TEXT
    return TUPLE if isinstance(value, tuple | list) else INTEGER


def _holding(op: OpSignature, case: OpCase, frame: Frame, **values: Any) -> OpCase:
    frame = replace(frame, held={**frame.held, **values})
    return resize(op, case, {**case.attributes, **values}, frame)


def _kinds(attribute: Attribute) -> Callable[[OpCase], str]:
    return lambda case: _kind(case.attributes.get(attribute.name, attribute.default))


def _pair(op: OpSignature, attribute: Attribute) -> Aspect:
    name = attribute.name

    def convert(case: OpCase, form: str, frame: Frame) -> OpCase:
        resolved = op.resolve(case.attributes)
        pair = (1, 1) if resolved[name] == "same" else resolved[name] or resolved["kernel_size"]
        value = {INTEGER: min(pair), TUPLE: pair, NONE: None, TEXT: "same"}[form]
        return _holding(op, case, frame, **{name: value})

    others = [NONE] * (attribute.default is None)
    others += [TEXT] * (name == "padding" and op.family is families.CONVOLUTION)
    return Aspect((INTEGER, TUPLE, *others), _kinds(attribute), convert)


def _choice(attribute: Attribute) -> Aspect:
    name = attribute.name
    choices = {f"as {each!r}": each for each in (attribute.default, *attribute.tries)}
    return Aspect(
        tuple(choices),
        lambda case: f"as {case.attributes.get(name, attribute.default)!r}",
        lambda case, form, _: replace(case, attributes={**case.attributes, name: choices[form]}),
    )


def _dims(op: OpSignature) -> Aspect:
    def convert(case: OpCase, form: str, frame: Frame) -> OpCase:
        several = (-1,) if frame.rank == 1 else (0, -1)
        return _holding(op, case, frame, dim={INTEGER: -1, TUPLE: several, NONE: None}[form])

    return Aspect((INTEGER, TUPLE, NONE), _kinds(op.attributes["dim"]), convert)


def _normalized(op: OpSignature) -> Aspect:
    """Here an integer stands for one axis and a tuple for more, however the case writes them."""

    def inner(case: OpCase) -> tuple[int, ...]:
        return families.normalized_shape(case.shapes, op.resolve(case.attributes))

    def convert(case: OpCase, form: str, frame: Frame) -> OpCase:
        shape = (math.prod(inner(case)),) if form == INTEGER else (2, *inner(case))
        return _holding(op, case, frame, normalized_shape=shape)

    return Aspect((INTEGER, TUPLE), lambda case: TUPLE if inner(case)[1:] else INTEGER, convert)


def _same_shapes(case: OpCase) -> str:
    return EQUAL if len(set(case.shapes)) == 1 else UNEQUAL


def _with_shapes(case: OpCase, form: str, frame: Frame) -> OpCase:
    whole = broadcast(*(each or () for each in case.shapes))
    last = whole if form == EQUAL else (1,) * len(whole)
    return replace(case, shapes=(*[whole] * (len(case.shapes) - 1), last))


def _with_size(case: OpCase, input: int, axis: int, size: int) -> OpCase:
    shapes: list[Any] = list(case.shapes)
    shapes[input] = with_size(shapes[input], len(shapes[input]) + axis, size)
    return replace(case, shapes=tuple(shapes))


def _size(case: OpCase, input: int, axis: int) -> int:
    return (case.shapes[input] or ())[axis]


def _kernel(op: OpSignature) -> Aspect:
    def convert(case: OpCase, form: str, frame: Frame) -> OpCase:
        changed = _with_size(case, 1, -1, _size(case, 1, -2) + (form == OBLONG))
        return _holding(op, changed, frame)

    return Aspect(
        (SQUARE, OBLONG),
        lambda x: SQUARE if _size(x, 1, -1) == _size(x, 1, -2) else OBLONG,
        convert,
    )


def _same_size(input: int, axis: int) -> Aspect:
    """Whether an input has the key's size along an axis."""
    return Aspect(
        (EQUAL, UNEQUAL),
        lambda case: EQUAL if _size(case, input, axis) == _size(case, 1, axis) else UNEQUAL,
        lambda case, form, _: _equalized(case, input, axis, form),
    )


def _equalized(case: OpCase, input: int, axis: int, form: str) -> OpCase:
    """To the smaller of the two sizes, or a long key would make the case far more costly."""
    size = max(min(_size(case, input, axis), _size(case, 1, axis)), 1)
    for each in (0, 1, 2):
        case = _with_size(case, each, axis, size + (form == UNEQUAL and each == input))
    return case


def _target(case: OpCase) -> str:
    return "as probabilities" if case.shapes[0] == case.shapes[1] else "as indices"


def _with_target(case: OpCase, form: str, frame: Frame) -> OpCase:
    logits = case.shapes[0] or ()
    if form == "as indices":
        return replace(case, shapes=(logits, rows_of(logits)))
    attributes = {name: x for name, x in case.attributes.items() if name != "ignore_index"}
    return replace(case, shapes=(logits, logits), attributes={**attributes, **frame.held})
