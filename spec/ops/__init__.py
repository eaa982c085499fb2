"""Traces an op of `truestep.core.signatures.OPS`. Each is stated as `<name>` and `<name>_vjp`."""

from collections.abc import Mapping, Sequence
from typing import Any

from truestep.core.shapes import Shape
from truestep.core.signatures import OpSignature
from truestep.spec.arithmetic.expression import Expression, variable
from truestep.spec.ops import elementwise, linear, reductions

_FAMILIES = {"elementwise": elementwise, "reduction": reductions, "matmul": linear}


def trace_forward(
    op: OpSignature, shapes: Sequence[Shape], attributes: Mapping[str, Any]
) -> dict[str, Expression]:
    """The "output", over variables named as the op's inputs."""
    op.output_shape(shapes, attributes)
    forward = getattr(_FAMILIES[op.family], op.name)
    return {"output": forward(*map(variable, op.inputs, shapes), **op.resolve(attributes))}


def trace_vjp(
    op: OpSignature, shapes: Sequence[Shape], cotangent: Shape, attributes: Mapping[str, Any]
) -> dict[str, Expression]:
    """The "grad_<input>" of each input, over those variables and "cotangent"."""
    op.check_cotangent(cotangent, shapes, attributes)
    vjp = getattr(_FAMILIES[op.family], f"{op.name}_vjp")
    inputs = map(variable, op.inputs, shapes)
    gradients = vjp(variable("cotangent", cotangent), *inputs, **op.resolve(attributes))
    return {f"grad_{name}": each for name, each in zip(op.inputs, gradients, strict=True)}
