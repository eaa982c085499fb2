"""Traces the ops of `truestep.core.op_table`. Each is stated as `<name>` and `<name>_vjp`."""

from collections.abc import Callable, Mapping, Sequence
from fractions import Fraction
from typing import Any

from truestep.core.shapes import Shape
from truestep.core.signatures import OpSignature
from truestep.spec.arithmetic.expression import Expression, lift, variable
from truestep.spec.arithmetic.tensors import Positions
from truestep.spec.ops import (
    activations,
    attention,
    choices,
    elementwise,
    linear,
    losses,
    norms,
    reductions,
    shaping,
    softmax,
    windows,
)

_FILES = [activations, attention, choices, elementwise, linear, losses]
_FILES += [norms, reductions, shaping, softmax, windows]
_STATED: dict[str, Callable[..., Any]] = {
    name: function
    for file in _FILES
    for name, function in vars(file).items()
    if getattr(function, "__module__", None) == file.__name__
}


class Traced:
    """One call of an op, as expressions over variables that are named as its real inputs.

    `inputs` are arrays, or None. Of the real ones only the shapes are read.
    """

    def __init__(
        self, op: OpSignature, inputs: Sequence[Any], attributes: Mapping[str, Any]
    ) -> None:
        inputs = op.complete(inputs)
        shapes = [None if each is None else each.shape for each in inputs]
        self._op, self._shapes = op, shapes
        op.output_shape(shapes, attributes)
        self.names = [each.name for each in op.declared(len(inputs))]
        resolved = self._resolved = op.resolve(attributes)
        self._attributes = {
            name: lift(value) if isinstance(value, Fraction) else value
            for name, value in resolved.items()
        }
        self._arguments: list[Any] = [None] * len(inputs)
        self.reals: dict[str, Any] = {}
        for at, (name, role) in enumerate(zip(self.names, op.roles(shapes), strict=True)):
            if role in ("index", "mask"):
                self._arguments[at] = op.discrete(at, inputs[at], shapes, resolved)
            elif role:
                self.reals[name] = inputs[at]
                self._arguments[at] = variable(name, shapes[at] or ())

    def forward(self) -> dict[str, Expression]:
        return {"output": self._call(self._op.name)}

    def vjp(self, cotangent: Shape) -> dict[str, Expression]:
        """The "grad_<input>" of each input that has one. "cotangent" is a variable too."""
        self._op.check_cotangent(cotangent, self._shapes, self._resolved)
        gradients = self._call(f"{self._op.name}_vjp", variable("cotangent", cotangent))
        pairs = zip(self.names, gradients, strict=True)
        return {f"grad_{name}": each for name, each in pairs if each is not None}

    def contenders(self) -> Positions | None:
        """For an op that chooses the greatest of its inputs: see `choices`."""
        name = f"{self._op.name}_contenders"
        return self._call(name) if name in _STATED else None

    def _call(self, name: str, *leading: Expression) -> Any:
        return _STATED[name](*leading, *self._arguments, **self._attributes)
