"""The requests of the protocol, each with the arrays that answer it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from truestep.core import families
from truestep.core.formats import FLOAT64, Format, format_of
from truestep.core.options import Options
from truestep.core.shapes import Shape
from truestep.judge.arrays import Array
from truestep.judge.ops import OpCall
from truestep.spec.optim.rule import Rule
from truestep.suite.programs.wire import line_of


@dataclass(frozen=True)
class Message:
    title: str  # for an error
    fields: Mapping[str, Any]
    answers: Mapping[str, tuple[Format, Shape]]
    optional: frozenset[str] = frozenset()  # answers that a program may have no use for

    def line(self, id: int, **more: Any) -> str:
        return line_of({"id": id, **self.fields, **more})


def step_key(name: str) -> str:
    """The key of the parameter or of a part of the state."""
    return name if name == "param" else f"state.{name}"


def step_message(
    name: str, rule: Rule, param: Array, grad: Array, state: Mapping[str, Any], options: Options
) -> Message:
    """From the arguments of a plain function. `name` is what the program calls the rule."""
    format, resolved = format_of(param, "param"), rule.options.resolve(options)
    # The state may hold more than the rule's buffers, such as Kahan's compensation.
    unused = set(rule.buffers) - set(rule.buffers_in_use(resolved))
    buffers = {x: y for x, y in state.items() if x not in unused and not isinstance(y, int | float)}
    arrays = {"param": param, **buffers}
    running = {each: float(state.get(each, 0)) for each in rule.running}
    fields = {
        "kind": "step",
        "rule": name,
        "format": format.name,
        **{
            f"option.{key}": np.array(x, np.float64) if isinstance(x, tuple) else x
            for key, x in resolved.items()
        },
        "shape": param.shape,
        "grad": grad,
        **{step_key(key): x for key, x in {**arrays, **running, "step": state["step"]}.items()},
    }
    numbers = {step_key(each): (FLOAT64, ()) for each in running}
    answers = {step_key(each): (format, param.shape) for each in arrays} | numbers
    title = f"a step of {name} in {format} with shape {param.shape}"
    return Message(title, fields, answers, frozenset(numbers))


def op_message(call: OpCall, wanted: Sequence[str]) -> Message:
    """`wanted` names the results that are judged."""
    op, format = call.op, format_of(next(iter(call.reals.values())), "an input")
    kind = "op" if call.cotangent is None else "vjp"
    fields = {"kind": kind, "op": op.name, "format": format.name}
    attributes = op.resolve(call.attributes)
    if op.family is families.NORM:
        attributes["normalized_shape"] = families.normalized_shape(call.shapes, attributes)
    if attributes.get("dim") == ():
        attributes["dim"] = None
    output = op.output_shape(call.shapes, call.attributes)
    shapes = dict(zip(call.traced.names, call.shapes, strict=True))
    every = {
        **fields,
        **{f"option.{name}": x for name, x in attributes.items()},
        **{f"shape.{name}": x for name, x in (shapes | {"output": output}).items()},
        **dict.fromkeys(shapes),
        **call.arrays,
    }
    of_result = {"output": output} | {f"grad_{x}": y for x, y in shapes.items() if y is not None}
    answers = {name: (format, of_result[name]) for name in wanted}
    listed = ", ".join(str(each) for each in shapes.values() if each is not None)
    title = f"{'the VJP of ' * (kind == 'vjp')}{op.name} in {format} with shape {listed}"
    return Message(title, every, answers)


def judged_results(call: OpCall, without: frozenset[str]) -> list[str]:
    if call.cotangent is None:
        return ["output"]
    roles = zip(call.traced.names, call.op.roles(call.shapes), strict=True)
    return [f"grad_{x}" for x, role in roles if role == "real" and f"{x}-gradient" not in without]
