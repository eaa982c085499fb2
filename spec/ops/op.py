"""An op as a value: its signature and its equations, and how one call of it is traced."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from fractions import Fraction
from typing import Any, NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

from truestep.core.errors import UsageError
from truestep.core.families import ELEMENTWISE
from truestep.core.shapes import Shape
from truestep.core.signatures import OpSignature
from truestep.spec.arithmetic.derivatives import derive
from truestep.spec.arithmetic.expression import Composite, Expression, lift, variable
from truestep.spec.arithmetic.forms import in_own_range
from truestep.spec.arithmetic.tensors import Positions, select

# Masks and indices are known when an op is traced.
Mask = NDArray[np.bool_]
Index = NDArray[Any]
Optional = Expression | None
# One for each input, with None where the input is absent or has no gradient.
Gradients = tuple[Optional, ...]


class Bias(NamedTuple):
    """What an input that `may_be_boolean` stands for: finite terms, and where it is not −∞."""

    added: Optional = None
    visible: Mask | None = None


Function = Callable[..., Any]
Stated = TypeVar("Stated", bound=Function)


@dataclass
class Equations:
    """Each takes the inputs in order and the attributes by name. A VJP takes a cotangent first."""

    definition: Function
    forms: Function | None = None
    vjp: Function | None = None
    contenders: Function | None = None


@dataclass(frozen=True, eq=False, repr=False)
class Op(OpSignature):
    """What `define_op` makes. Inside another definition, it is called as its function would be."""

    equations: Equations = field(kw_only=True)

    def __repr__(self) -> str:
        return f"<op {self.name}{self.signature}>"

    def trace(self, inputs: Sequence[Any], attributes: Mapping[str, Any]) -> "Trace":
        return Trace(self, inputs, attributes)

    def define_forms(self, forms: Stated) -> Stated:
        """Decorates the same function again, with all the ways in which it may be evaluated."""
        self.equations.forms = forms
        return forms

    def define_vjp(self, vjp: Stated) -> Stated:
        """Decorates `vjp(cotangent, *inputs, **attributes)`, which returns each input's gradient.

        It replaces the derived VJP. An op with several outputs gives it a tuple of cotangents.
        """
        self.equations.vjp = vjp
        return vjp

    def define_contenders(self, contenders: Stated) -> Stated:
        """For an op whose results are each the greatest of some inputs: see `choices`."""
        self.equations.contenders = contenders
        return contenders

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if "axis" in kwargs and "axis" not in self.attributes:  # as `total` and `mean` name it
            kwargs["dim"] = kwargs.pop("axis")
        given, attributes = self.split(args, kwargs)
        inputs = [
            np.asarray(x) if role in ("index", "mask") else role and lift(x)
            for x, role in zip(given, self.roles_of(given), strict=True)
        ]
        return self.packed(embedded(self, inputs, attributes))


class Trace:
    """One call of an op, as expressions over variables that are named as its real inputs.

    `inputs` are arrays, expressions or None. Of a real array only the shape is read, and
    where it hides a score. For an expression, `visible` says that.
    """

    def __init__(
        self,
        op: Op,
        inputs: Sequence[Any],
        attributes: Mapping[str, Any],
        visible: Mask | None = None,
    ) -> None:
        inputs = op.complete(inputs)
        shapes = [None if each is None else each.shape for each in inputs]
        # No reader can judge a coefficient that is still to be worked out.
        computed = {name: x for name, x in attributes.items() if isinstance(x, Expression)}
        numbers = {name: x.attribute if _is_number(x) else 1 for name, x in computed.items()}
        resolved = op.resolve({**attributes, **numbers})
        self._shapes = op.output_shapes(shapes, resolved)
        self.names = [each.name for each in op.declared(len(inputs))]
        self.reals: dict[str, Any] = {}
        self._op, self._roles = op, op.roles_of(inputs)
        self._attributes = lifted(resolved) | {
            k: x for k, x in computed.items() if not _is_number(x)
        }
        self._arguments: list[Any] = list(inputs)
        for at, (name, role) in enumerate(zip(self.names, self._roles, strict=True)):
            if role in ("index", "mask"):
                self._arguments[at] = op.discrete(at, inputs[at], shapes, resolved)
            elif role and not isinstance(inputs[at], Expression):
                self.reals[name] = inputs[at]
                self._arguments[at] = variable(name, shapes[at] or ())
        self._given = list(self._arguments)
        for at in (at for at, each in enumerate(op.inputs) if each.may_be_boolean):
            self._arguments[at] = _bias(
                self._arguments[at], visible_in(inputs[at] if visible is None else visible)
            )

    def forward(self) -> dict[str, Expression]:
        equations = self._op.equations
        result = self._call(equations.forms or equations.definition)
        return dict(zip(self._op.outputs, several(result), strict=True))

    def infinite(self) -> dict[str, Mask]:
        """Where an output is −∞, and `forward` gives 0 in its place."""
        return {}

    def vjp(self, *cotangents: Shape) -> dict[str, Expression]:
        """The "grad_<input>" of each input that has one. Each cotangent is a variable too."""
        self._op.check_cotangents(cotangents, self._shapes)
        gradients = self.gradients([*map(variable, self._op.cotangents, cotangents)])
        pairs = zip(self.names, gradients, strict=True)
        return {f"grad_{name}": each for name, each in pairs if each is not None}

    def gradients(self, cotangents: Sequence[Expression]) -> Gradients:
        real = [at for at, role in enumerate(self._roles) if role == "real"]
        if vjp := self._op.equations.vjp:
            return tuple(self._call(vjp, self._op.packed(cotangents)))
        inputs = [self._given[at] for at in real]
        found = dict(zip(real, derive([*self.forward().values()], cotangents, inputs), strict=True))
        return tuple(map(found.get, range(len(self.names))))

    def contenders(self) -> Positions | None:
        listed = self._op.equations.contenders
        return self._call(listed) if listed else None

    def _call(self, function: Function, *leading: Any) -> Any:
        return function(*leading, *self._arguments, **self._attributes)


def visible_in(mask: Any) -> Mask | None:
    """Where booleans are true, or reals are not −∞. None stands for everywhere."""
    if not isinstance(mask, np.ndarray):
        return None
    with np.errstate(invalid="ignore"):
        visible = mask if mask.dtype == bool else np.asarray(mask != -np.inf)
    return None if visible.all() else visible


def _bias(argument: Any, visible: Mask | None) -> Bias:
    if not isinstance(argument, Expression):
        return Bias(None, visible)
    return Bias(argument if visible is None else select(visible, argument, 0), visible)


def lifted(resolved: Mapping[str, Any]) -> dict[str, Any]:
    """Attributes as a definition gets them, with each real number a constant."""
    return {name: lift(x) if isinstance(x, Fraction) else x for name, x in resolved.items()}


def several(result: Any) -> tuple[Any, ...]:
    return tuple(result) if isinstance(result, tuple | list) else (result,)


def _is_number(value: Expression) -> bool:
    if not value.is_coefficient:
        raise UsageError("an attribute cannot be a tensor")
    return value.primitive == "constant"


def embedded(
    op: Op, inputs: Sequence[Any], attributes: Mapping[str, Any], visible: Mask | None = None
) -> list[Expression]:
    """The outputs of a call inside another definition, each marked with the op's own VJP."""
    if op.equations.vjp is None:
        return list(Trace(op, inputs, attributes).forward().values())
    # Other built-in ops work in the accumulator's range, which must not extend to their inputs.
    is_open = op.family is ELEMENTWISE or not op.is_built_in
    places = [at for at, each in enumerate(inputs) if isinstance(each, Expression)]

    def entering(values: Sequence[Expression]) -> tuple[Expression, ...]:
        return tuple(values if is_open else map(in_own_range, values))

    def traced(arguments: Sequence[Expression]) -> Trace:
        given = dict(zip(places, arguments, strict=True))
        return Trace(
            op, [given.get(at, each) for at, each in enumerate(inputs)], attributes, visible
        )

    def vjp(cotangents: Sequence[Expression], kept: Sequence[Expression]) -> list[Optional]:
        gradients = traced(kept).gradients(entering(cotangents))
        return [gradients[at] for at in places]

    arguments = entering([inputs[at] for at in places])
    outputs = traced(arguments).forward().values()
    call = Composite(arguments, tuple(x.shape for x in outputs), vjp, op.family is ELEMENTWISE)
    passed_on = set(arguments) if op.is_built_in else ()  # a user's may reverse their gradients
    return [
        x if x.is_coefficient or x in passed_on else replace(x, output_of=(call, at))
        for at, x in enumerate(outputs)
    ]
