"""`define_op`, which makes an op of a function of expressions."""

import inspect
import math
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, fields, replace
from functools import lru_cache, partial
from itertools import cycle
from numbers import Real
from typing import Any, overload

import numpy as np

from truestep.core import attributes as read
from truestep.core.errors import UsageError, summarize, unknown
from truestep.core.families import Attributes, Family, Shapes
from truestep.core.named_axes import BATCH, NamedAxes, read_pattern
from truestep.core.shapes import Shape
from truestep.core.signatures import REQUIRED, Attribute, Input, OpSignature, Role
from truestep.spec.arithmetic.derivatives import elementwise_form
from truestep.spec.arithmetic.expression import Expression, lift, nodes_of, variable
from truestep.spec.arithmetic.tensors import broadcast_to
from truestep.spec.ops.op import Equations, Function, Gradients, Op, Stated, Trace, lifted, several

_Items = tuple[tuple[str, Any], ...]

# What may stand before a colon in an input's pattern: its role, and the suite's domain for it.
_KINDS: dict[str, tuple[Role, str]] = {
    "": ("real", "any"),
    "positive": ("real", "variance"),
    "probability": ("real", "probability"),
    "constant": ("statistic", "any"),
    "mask": ("mask", "any"),
    "index < AXIS": ("index", "any"),
}
_INDEX = re.compile(r"index\s*<\s*(\w+)")
# The sizes differ, so that a target with its axes in another order does not take them by chance.
_BATCHES, _LENGTHS = ((2, 3, 4), (2, 3), (3,), ()), (8, 6, 10, 12, 14, 16)
_FLAT = (1009, 1013)  # two lengths, since a definition may read the length


@overload
def define_op(subject: Function, /) -> Op: ...
@overload
def define_op(
    subject: OpSignature | None = None, /, **described: Any
) -> Callable[[Function], Op]: ...
def define_op(subject: Any = None, /, *, outputs: Sequence[str] = (), **described: Any) -> Any:
    """Decorates a function of expressions, which returns one or a tuple of them.

    Its inputs are the positional arguments that have no default, or None. The rest are attributes.
    A keyword gives the axes of an input, as in `x="... k", weight="n k"`, or the values to test an
    attribute at, as in `eps=(1e-6, 0.5)`. With no axes given, all inputs have one shape.
    `outputs` names the results. The VJP is derived, unless `define_vjp` gives one.

    A built-in op passes its signature instead, which `truestep.impl` and the graphs share.
    """
    if isinstance(subject, OpSignature) and not isinstance(subject, Op):
        known = {each.name: getattr(subject, each.name) for each in fields(subject)}
        return lambda definition: Op(**known, equations=Equations(definition))
    if subject is None:
        return partial(_own_op, outputs=several(outputs), described=described)
    if not inspect.isfunction(subject):
        raise UsageError('define_op decorates a function, and takes keywords such as x="... d"')
    return _own_op(subject, outputs=several(outputs), described=described)


@dataclass(frozen=True, eq=False, repr=False)
class _OwnOp(Op):
    """Its functions are the user's, so each is called in its own order and its result checked."""

    def define_forms(self, forms: Stated) -> Stated:
        raise UsageError(f"state the forms of {self.name} with any_of, inside its definition")

    def define_vjp(self, vjp: Stated) -> Stated:
        def checked(cotangent: Any, *inputs: Any, **attributes: Any) -> Gradients:
            found = several(_called(vjp, self.signature, inputs, attributes, cotangent))
            if len(found) != len(inputs):
                raise TypeError(f"it must return a gradient or None for {len(inputs)} input(s)")
            return tuple(map(_gradient, self.inputs, inputs, found))

        stated = replace(self.equations, vjp=_reporting(checked, f"the VJP of {self.name}"))
        for shapes, attributes in _examples(self):
            _blank_trace(replace(self, equations=stated), shapes, attributes, is_vjp=True)
        self.equations.vjp = stated.vjp
        return vjp


def _own_op(function: Function, outputs: Sequence[str], described: Mapping[str, Any]) -> Op:
    name, signature = function.__name__, inspect.signature(function)
    for each in (x for x in described if x not in signature.parameters):
        raise unknown(f"argument of {name}", each, signature.parameters)
    inputs = [x.name for x in signature.parameters.values() if _is_input(name, x, described)]
    texts = _patterns(name, inputs, described)
    patterns = {x: read_pattern(x, text.rpartition(":")[2]) for x, text in texts.items()}
    axes = NamedAxes(patterns, {})
    parameters = tuple(
        _input(each, texts[x], axes) if x in inputs else _attribute(each, described.get(x))
        for x, each in signature.parameters.items()
    )
    tensors = [each for each in parameters if isinstance(each, Input)]
    if all(each.role != "real" for each in tensors) or tensors[0].optional:
        raise UsageError(f"{name} must have a real input, and a first input with no default")

    def definition(*inputs: Any, **attributes: Any) -> tuple[Expression, ...]:
        results = several(_called(function, signature, inputs, attributes))
        if not results or not all(isinstance(each, Expression) for each in results):
            raise TypeError("it must return an expression, or a tuple of them")
        return tuple(broadcast_to(each, each.shape) for each in results)

    equations = Equations(_reporting(definition, "its definition"))
    draft = _OwnOp(name, "", Family(name, lambda *_: ()), parameters, equations=equations)
    return _TracedRules(draft, axes, outputs).op


def _is_input(op: str, parameter: inspect.Parameter, described: Mapping[str, Any]) -> bool:
    name = parameter.name
    if parameter.kind not in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY):
        raise UsageError(f"{op} must take each argument by name, which {parameter} does not")
    if name.startswith("cotangent"):
        raise UsageError(f"{op}: an argument cannot be named {name!r}")
    may_be = parameter.kind is not parameter.KEYWORD_ONLY and parameter.default in (None, REQUIRED)
    if isinstance(described.get(name), str) and not may_be:
        raise UsageError(f"{op}: {name} is an attribute; give its test values as a tuple")
    return may_be and isinstance(described.get(name, ""), str)


def _patterns(op: str, inputs: Sequence[str], described: Mapping[str, Any]) -> dict[str, str]:
    missing = [name for name in inputs if name not in described]
    if missing and any(
        described[x].split(":")[-1].strip() != BATCH for x in {*inputs} - {*missing}
    ):
        raise UsageError(f'{op}: give the axes of {missing[0]} too, as in {missing[0]}="... d"')
    return {name: described.get(name, BATCH) for name in inputs}


def _input(parameter: inspect.Parameter, text: str, axes: NamedAxes) -> Input:
    kind, limit = text.rpartition(":")[0].strip(), None
    if index := _INDEX.fullmatch(kind):
        if index[1] not in axes.names:
            raise unknown("axis", index[1], axes.names)
        kind, limit = "index < AXIS", lambda shapes, _: axes.sizes(shapes).get(index[1], 0)
    if kind not in _KINDS:
        raise unknown("kind of input", kind, filter(None, _KINDS))
    role, domain = _KINDS[kind]
    return Input(parameter.name, role, parameter.default is None, domain, limit)


def _attribute(parameter: inspect.Parameter, given: Any) -> Attribute:
    """With no test values given, a flag is tried both ways, and a float at a second value."""
    name, default = parameter.name, parameter.default
    if given is not None:
        tries = several(given)
    elif isinstance(default, bool | float):
        tries = (not default if isinstance(default, bool) else 0.25 if default == 0.5 else 0.5,)
    else:
        tries = ()
    values = [each for each in (default, *tries) if each is not None and each is not REQUIRED]
    readers: dict[Callable[[Any], bool], read.Reader] = {
        lambda x: isinstance(x, bool): read.flag,
        lambda x: isinstance(x, str): read.one_of(*dict.fromkeys(values)),
        read.is_integer: read.integer,
        lambda x: isinstance(x, Real): read.real,
        lambda x: isinstance(x, tuple): read.integers,
    }
    reader = next((x for fits, x in readers.items() if values and all(map(fits, values))), None)
    if reader is None:
        raise UsageError(
            f"the attribute {name} needs a default or test values of one kind: "
            "numbers, flags, texts or tuples of integers"
        )
    reader = read.or_none(reader) if None in (default, *tries) else reader
    others = tuple(each for each in tries if each != default)
    return Attribute(name, reader, default, others, parameter.kind is parameter.KEYWORD_ONLY)


def _called(
    function: Function,
    signature: inspect.Signature,
    inputs: Sequence[Any],
    attributes: Mapping[str, Any],
    *leading: Any,
) -> Any:
    names = (each for each in signature.parameters if each not in attributes)
    bound = signature.bind(**dict(zip(names, inputs, strict=True)), **attributes)
    return function(*leading, *bound.args, **bound.kwargs)


def _gradient(declared: Input, input: Any, gradient: Any) -> Expression | None:
    if input is None or declared.role != "real":
        return None
    if gradient is None:
        raise TypeError(f'it has no gradient of {declared.name}; declare that "constant: ..."')
    if not (gradient := lift(gradient)).is_coefficient and gradient.shape != input.shape:
        raise ValueError(f"its gradient of {declared.name} has shape {gradient.shape}")
    return broadcast_to(gradient, input.shape)


def _reporting(function: Function, what: str) -> Function:
    def reporting(*arguments: Any, **attributes: Any) -> Any:
        try:
            return function(*arguments, **attributes)
        except Exception as error:
            shapes = ", ".join(str(x.shape) for x in arguments if hasattr(x, "shape"))
            problem = f"cannot be traced for the shapes {shapes}: {summarize(error)}"
            raise UsageError(f"{what} {problem}") from error

    return reporting


@dataclass(frozen=True)
class _Outline:
    """What a trace of one call shows."""

    shapes: tuple[Shape, ...]
    work: int
    has_products: bool


class _TracedRules:
    """Makes `op`, with a family of its own whose rules are read from its traces."""

    def __init__(self, draft: Op, axes: NamedAxes, outputs: Sequence[str]) -> None:
        self.op, self._axes = draft, axes
        self._outlined = lru_cache(1024)(self._trace_outline)
        self._is_uniform = lru_cache(1024)(self._traces_alike)
        axes, usual = self._example()
        family = Family(
            "named_axes",
            lambda *call: self._shapes(*call)[0],
            self._terms,
            lambda *call: self._shapes(*call)[1:],
            self._is_elementwise,
            usual.has_products,
            axes,
        )
        self.op = replace(draft, family=family, outputs=_output_names(outputs, len(usual.shapes)))
        for call in _examples(self.op):
            self.op.output_shapes(*call)

    def _example(self) -> tuple[NamedAxes, _Outline]:
        """A definition may be written for some ranks only."""
        problems, needed = [], self.op.resolve(self.op.needed)
        lengths = dict(zip(self._axes.names, cycle(_LENGTHS)))
        for axes in (replace(self._axes, example={BATCH: x, **lengths}) for x in _BATCHES):
            try:
                return axes, self._outline(axes.shapes({}), needed)
            except UsageError as error:
                problems.append(error)
        raise UsageError(f"{self.op.name}: {problems[0]}") from problems[0].__cause__

    def _outline(self, shapes: Shapes, attributes: Attributes) -> _Outline:
        return self._outlined(tuple(shapes), tuple(attributes.items()))

    def _trace_outline(self, shapes: Shapes, attributes: _Items) -> _Outline:
        self._axes.sizes(shapes)
        pairs = zip(self.op.inputs, _blanks(self.op, shapes), strict=True)
        given = [
            variable(x.name, y.shape) if y is not None and _is_real(x) else y for x, y in pairs
        ]
        results = self.op.equations.definition(*given, **lifted(dict(attributes)))
        nodes = nodes_of(results)
        dots = (each.arguments[:2] for each in nodes if each.primitive == "dot")
        work = max(math.prod(each.shape) for each in nodes)
        return _Outline(tuple(x.shape for x in results), work, any(x is not y for x, y in dots))

    def _shapes(self, shapes: Shapes, attributes: Attributes) -> tuple[Shape, ...]:
        if len(found := self._outline(shapes, attributes).shapes) != len(self.op.outputs):
            raise UsageError(f"it gives {len(found)} result(s), for {', '.join(self.op.outputs)}")
        return found

    def _terms(self, shapes: Shapes, attributes: Attributes) -> int:
        found = self._outline(shapes, attributes)
        return -(-found.work // max(math.prod(found.shapes[0]), 1))

    def _is_elementwise(self, shapes: Shapes, attributes: Attributes) -> bool:
        is_stated = self.op.equations.vjp is not None
        are_real = all(map(_is_real, self.op.inputs))
        return are_real and self._is_uniform(shapes[0], tuple(attributes.items()), is_stated)

    def _traces_alike(self, shape: Shape, attributes: _Items, with_vjp: bool) -> bool:
        """Whether it is the same elementwise function at this shape as on long vectors."""

        def form(shape: Shape) -> Any:
            call = self.op, [shape] * len(self.op.inputs), dict(attributes)
            gradients = _blank_trace(*call, is_vjp=True) if with_vjp else []
            return elementwise_form([*_blank_trace(*call), *gradients])

        try:
            return (own := form(shape)) is not None and all(own == form((x,)) for x in _FLAT)
        except UsageError:
            return False


def _output_names(given: Sequence[str], count: int) -> tuple[str, ...]:
    if not given:
        return ("output",) if count == 1 else tuple(f"output_{at}" for at in range(count))
    if not all(isinstance(x, str) and x.isidentifier() for x in given) or len({*given}) < len(
        given
    ):
        raise UsageError(f"outputs must be distinct names, not {given!r}")
    return tuple(given)


def _examples(op: Op) -> Iterator[tuple[Shapes, Attributes]]:
    """Calls that must trace. The suite would take a slip in one for a case that is not meant."""
    assert op.family.axes is not None
    shapes = op.family.axes.shapes({})
    yield shapes, op.needed
    yield [None if x.optional else y for x, y in zip(op.inputs, shapes, strict=True)], op.needed
    for name, attribute in op.attributes.items():
        yield from ((shapes, {**op.needed, name: value}) for value in attribute.tries)


def _is_real(declared: Input) -> bool:
    return declared.role in ("real", "statistic")


def _blanks(op: Op, shapes: Shapes) -> list[Any]:
    """Inputs that take no memory. No shape of a result depends on an index or a mask."""
    zeros = (np.array(False if each.role == "mask" else 0) for each in op.inputs)
    return [y if y is None else np.broadcast_to(x, y) for x, y in zip(zeros, shapes, strict=True)]


def _blank_trace(
    op: Op, shapes: Shapes, attributes: Attributes, is_vjp: bool = False
) -> list[Expression]:
    trace = Trace(op, _blanks(op, shapes), attributes)
    found = trace.vjp(*op.output_shapes(shapes, attributes)) if is_vjp else trace.forward()
    return list(found.values())
