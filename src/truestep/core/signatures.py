"""The table of ops: each one's inputs, attributes and shape rule, all as in torch."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from numbers import Integral
from typing import Any, Literal

import numpy as np

from truestep.core.errors import UsageError, unknown

Shape = tuple[int, ...]


def broadcast(op: str, *shapes: Shape) -> Shape:
    try:
        return np.broadcast_shapes(*shapes)
    except ValueError:
        listed = " and ".join(map(str, shapes))
        raise UsageError(f"{op}: the shapes {listed} do not broadcast") from None


def reduced_axes(rank: int, dim: Any) -> tuple[int, ...]:
    """The sorted axes that `dim` names. As in torch, none means all, and a scalar takes 0 or -1."""
    dims = [] if dim is None else list(dim) if isinstance(dim, tuple | list) else [dim]
    span = max(rank, 1)
    for each in dims:
        if isinstance(each, bool) or not isinstance(each, Integral):
            raise UsageError(f"dim must be an integer or a tuple of integers, not {dim!r}")
        if not -span <= int(each) < span:
            raise UsageError(f"dim {each} is out of range for an input of rank {rank}")
    axes = sorted({int(each) % span for each in dims})
    if len(axes) < len(dims):
        raise UsageError(f"dim {dim!r} names an axis twice")
    return tuple(axes) if axes and rank else tuple(range(rank))


def _reduction_shape(shape: Shape, dim: Any, keepdim: Any) -> Shape:
    if not isinstance(keepdim, bool | np.bool_):
        raise UsageError(f"keepdim must be true or false, not {keepdim!r}")
    axes = reduced_axes(len(shape), dim)
    if keepdim:
        return tuple(1 if axis in axes else size for axis, size in enumerate(shape))
    return tuple(size for axis, size in enumerate(shape) if axis not in axes)


def _matmul_shape(left: Shape, right: Shape) -> Shape:
    if not left or not right or left[-1] != right[-2 if len(right) > 1 else 0]:
        raise UsageError(f"matmul: the shapes {left} and {right} do not multiply")
    columns = right[-1:] if len(right) > 1 else ()
    return (*broadcast("matmul", left[:-2], right[:-2]), *left[-2:-1], *columns)


@dataclass(frozen=True, eq=False)
class OpSignature:
    """`family` picks the shape rule and the generated shapes; `domain` the generated values."""

    name: str
    inputs: tuple[str, ...]
    family: Literal["elementwise", "reduction", "matmul"]
    torch_name: str
    attributes: Mapping[str, Any] = field(default_factory=dict)
    domain: Literal["any", "power"] = "any"

    def resolve(self, given: Mapping[str, Any]) -> dict[str, Any]:
        """Every attribute: `given` where it speaks, the default elsewhere."""
        for name in given:
            if name not in self.attributes:
                raise unknown(f"{self.name} attribute", name, self.attributes)
        return {**self.attributes, **given}

    def output_shape(self, shapes: Sequence[Shape], attributes: Mapping[str, Any]) -> Shape:
        """The result's shape, or an error that names the shapes at fault."""
        if len(shapes) != len(self.inputs):
            raise UsageError(
                f"{self.name} takes {len(self.inputs)} input(s) ({', '.join(self.inputs)}), "
                f"not {len(shapes)}"
            )
        resolved = self.resolve(attributes)
        if self.family == "reduction":
            return _reduction_shape(shapes[0], **resolved)
        if self.family == "matmul":
            return _matmul_shape(*shapes)
        return broadcast(self.name, *shapes)

    def check_cotangent(
        self, cotangent: Shape, shapes: Sequence[Shape], attributes: Mapping[str, Any]
    ) -> None:
        output = self.output_shape(shapes, attributes)
        if cotangent != output:
            raise UsageError(
                f"{self.name}_vjp: the cotangent has shape {cotangent}, "
                f"but the result of {self.name} has {output}"
            )


_ONE = ("input",)
_TWO = ("input", "other")
OPS = {
    each.name: each
    for each in (
        OpSignature("add", _TWO, "elementwise", "add"),
        OpSignature("subtract", _TWO, "elementwise", "sub"),
        OpSignature("multiply", _TWO, "elementwise", "mul"),
        OpSignature("divide", _TWO, "elementwise", "div"),
        OpSignature("negate", _ONE, "elementwise", "neg"),
        OpSignature("power", ("input", "exponent"), "elementwise", "pow", domain="power"),
        OpSignature("relu", _ONE, "elementwise", "relu"),
        OpSignature("sum", _ONE, "reduction", "sum", {"dim": None, "keepdim": False}),
        OpSignature("matmul", _TWO, "matmul", "matmul"),
    )
}


def get_op(name: str) -> OpSignature:
    """By its name here or in torch."""
    for op in OPS.values():
        if isinstance(name, str) and name in (op.name, op.torch_name):
            return op
    raise unknown("op", name, OPS)
