"""What a target takes of an op's cases, and the fitting of any case to that.

An op's arguments come in several forms, of which a correct target may take only some.
"""

import math
from collections.abc import Callable, Container, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache
from typing import Any

from truestep.adapters import rotary
from truestep.adapters.attention import leaving_out
from truestep.adapters.inputs.cases import OpCase
from truestep.adapters.resizing import Frame, resize, rows_of, with_masks_fitted
from truestep.adapters.sizes import MOST_ELEMENTS, Sizes, at_sizes, has_sizes, in_words
from truestep.core import families
from truestep.core.errors import UsageError
from truestep.core.shapes import Shape, broadcast, with_size
from truestep.core.signatures import Attribute, OpSignature

# The exact side takes seconds over this many terms.
MOST_WORK = 2**16


@dataclass(frozen=True)
class Limits:
    held: Mapping[str, Any] = field(default_factory=dict)  # attributes with one value
    defaulted: frozenset[str] = frozenset()  # attributes that stay at the op's default
    ranks: tuple[int, ...] = ()  # of the first input; none means any
    sizes: Mapping[str, Shape] = field(default_factory=dict)  # inputs with one shape
    absent: frozenset[str] = frozenset()  # optional inputs that are never given
    required: frozenset[str] = frozenset()  # and those that always are
    forms: Mapping[str, Sequence[str]] = field(default_factory=dict)  # what is taken of an aspect
    without: frozenset[str] = frozenset()  # "vjp", or such as "target-gradient"
    lengths: Sizes = field(default_factory=dict)  # named axes that take only some

    def wanted(self, inputs: Sequence[str]) -> list[str]:
        return [name for name in inputs if f"{name}-gradient" not in self.without]

    def lacking(self, op: OpSignature, names: Container[str], library: str) -> "Limits":
        """With the attributes that a library has no argument for at their defaults."""
        lacked = [each for name, each in op.attributes.items() if name in names]
        for each in (x for x in lacked if x.name in op.mentioned(self.held)):
            raise UsageError(f"{library}'s {op.name} has no {each.name}")
        return replace(self, defaulted=self.defaulted | {each.name for each in lacked})

    def fit(self, op: OpSignature, case: OpCase) -> OpCase | None:
        """Keeps the length of a row and the kind of values wherever that is possible."""
        fitted = self._fit(op, case)
        is_attention = op.family is families.ATTENTION
        return leaving_out(fitted, self.without) if fitted and is_attention else fitted

    def _fit(self, op: OpSignature, case: OpCase) -> OpCase | None:
        forms = self._forms(op)
        if replace(self, without=frozenset(), forms=forms) == Limits():
            return case
        kept = {name: x for name, x in case.attributes.items() if name not in self.defaulted}
        own = len(case.shapes[0] or ())
        rank = min(self.ranks, key=lambda each: abs(each - own), default=None)
        frame = Frame(self.held, rank, self.sizes, self.absent, self.required)
        fitted = resize(op, case, kept | dict(self.held), frame)
        for name, aspect in aspects_of(op).items():
            if name in forms and aspect.form(fitted) not in forms[name]:
                fitted = aspect.convert(fitted, forms[name][0], frame)
        work = _work(op, fitted)
        if work is None or not frame.admits(op, fitted):
            return None
        is_costly = self.sizes and work > MOST_WORK and not case.is_sized
        affordable = _trimmed(op, fitted) if is_costly else fitted
        if affordable is None or not self.lengths:
            return affordable
        admitted = (x for x in at_sizes(op, affordable, self.lengths) if self.admits(op, x))
        return next((replace(each, is_sized=True) for each in admitted), None)

    def admits(self, op: OpSignature, case: OpCase) -> bool:
        """Whether a fitted case whose axes were given other lengths is still one to run."""
        held = {name: x for name, x in self.held.items() if name in case.attributes}
        taken = self._forms(op)
        aspects = [(x, taken[name]) for name, x in aspects_of(op).items() if name in taken]
        return (
            _work(op, case) is not None
            and Frame(held, None, self.sizes, self.absent, self.required).admits(op, case)
            and all(aspect.form(case) in forms for aspect, forms in aspects)
            and has_sizes(op, case, self.lengths)
            and all(math.prod(each) <= MOST_ELEMENTS for each in case.shapes if each)
        )

    def _forms(self, op: OpSignature) -> dict[str, Sequence[str]]:
        """`forms`, less those that are left out."""
        forms = dict(self.forms)
        for name, aspect in aspects_of(op).items():
            if left_out := [x for x, word in aspect.omissions.items() if word in self.without]:
                forms[name] = [x for x in aspect.forms if x not in left_out]
                if not forms[name]:
                    raise UsageError(f"--without leaves {op.name} no {name}")
        return forms

    def _fixed(self, op: OpSignature) -> list[str]:
        unnamed = [x for x in op.attributes.values() if x.name in self.defaulted]
        values = {each.name: each.default for each in unnamed} | dict(self.held)
        fixed = [f"{name}={value}" for name, value in values.items()]
        fixed += [f"{name} of shape {shape}" for name, shape in self.sizes.items()]
        fixed += [f"no {each.name}" for each in op.inputs if each.name in self.absent]
        return fixed + [f"rank {' or '.join(map(str, self.ranks))}"] * bool(self.ranks)

    def why_nothing_fits(self, op: OpSignature) -> str:
        fixed = f" with {', '.join(each)}" if (each := self._fixed(op)) else ""
        sized = f" in which {in_words(self.lengths)}, and no tensor has over 2²⁴ elements"
        return f"{op.name} has no case{fixed}{sized * bool(self.lengths)}"

    def describe(self, op: OpSignature) -> list[str]:
        notes = [f"not varied: {', '.join(fixed)}"] if (fixed := self._fixed(op)) else []
        if self.lengths:
            notes.append(f"never tried: any size but those where {in_words(self.lengths)}")
        taken = self._forms(op)
        for name, aspect in aspects_of(op).items():
            left = [each for each in aspect.forms if each not in taken.get(name, aspect.forms)]
            notes += [f"not taken: {name} {' or '.join(left)}"] if left else []
        return notes


def _work(op: OpSignature, case: OpCase) -> int | None:
    """None if it is no valid case."""
    try:
        return op.work(case.shapes, case.attributes)
    except UsageError:
        return None


def _trimmed(op: OpSignature, case: OpCase) -> OpCase | None:
    """With the first input's free axes halved until the case is affordable."""
    while (_work(op, case) or 0) > MOST_WORK:
        first, *others = case.shapes
        assert first is not None
        axes = sorted(range(len(first)), key=first.__getitem__, reverse=True)
        halved = (with_size(first, at, math.ceil(first[at] / 2)) for at in axes if first[at] > 1)
        smaller = (replace(case, shapes=(each, *others)) for each in halved)
        if (found := next((x for x in smaller if _work(op, x) is not None), None)) is None:
            return None
        case = found
    return case


INTEGER, TUPLE, NONE, TEXT = "as an integer", "as a tuple", "as None", "as text"
EQUAL, UNEQUAL = "that are equal", "that differ"
SQUARE, OBLONG = "that is square", "that is oblong"

_PAIRS = ("kernel_size", "stride", "padding", "dilation")


@dataclass(frozen=True)
class Aspect:
    forms: tuple[str, ...]  # the most usual first
    form: Callable[[OpCase], str]
    convert: Callable[[OpCase, str, Frame], OpCase]  # a case that has another form
    omissions: Mapping[str, str] = field(default_factory=dict)  # what `--without` calls a form


@cache
def aspects_of(op: OpSignature) -> dict[str, Aspect]:
    """An aspect of one attribute has that attribute's name."""
    aspects = {}
    for name, attribute in op.attributes.items():
        if name in _PAIRS and op.is_built_in:
            aspects[name] = _pair(op, attribute)
        elif isinstance(attribute.default, str) and attribute.tries:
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
    if op.family is families.ROPE:
        aspects |= {name: _tables(x, words) for x, (name, words) in rotary.ASPECTS.items()}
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
    return replace(case, shapes=tuple(with_masks_fitted(list(case.shapes))))


def _target(case: OpCase) -> str:
    return "as probabilities" if case.shapes[0] == case.shapes[1] else "as indices"


def _with_target(case: OpCase, form: str, frame: Frame) -> OpCase:
    logits = case.shapes[0] or ()
    if form == "as indices":
        return replace(case, shapes=(logits, rows_of(logits)))
    attributes = {name: x for name, x in case.attributes.items() if name != "ignore_index"}
    return replace(case, shapes=(logits, logits), attributes={**attributes, **frame.held})


def _tables(trait: str, words: Mapping[str, str]) -> Aspect:
    forms = tuple(words)

    def convert(case: OpCase, form: str, frame: Frame) -> OpCase:
        wanted = rotary.tables_of(case)._replace(**{trait: form == forms[1]})
        kept = {x: y for x, y in case.attributes.items() if x != "repeated" or wanted.is_full}
        return rotary.with_tables(case, {**kept, **frame.held}, wanted)

    def form(case: OpCase) -> str:
        return forms[bool(getattr(rotary.tables_of(case), trait))]

    return Aspect(forms, form, convert, {x: word for x, word in words.items() if word})
