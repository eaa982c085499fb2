"""The wire format that programs and files of vectors share: values, the hello and requests."""

import json
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from fractions import Fraction
from typing import Any

import gmpy2
import numpy as np

from truestep.adapters.binding import require_known
from truestep.bounds.interval import PRECISION
from truestep.core import families
from truestep.core.errors import UsageError
from truestep.core.formats import FLOAT64, Format, format_of, get_format
from truestep.core.op_table import get_op
from truestep.core.options import Options, with_epsilon
from truestep.core.shapes import Shape
from truestep.judge.arrays import Array, bits, is_discrete
from truestep.judge.failure import Refusal
from truestep.judge.ops import OpCall
from truestep.spec.optim.rule import Rule

PROTOCOL = 1
_KEYS = ("id", "protocol", "formats", "rules", "ops", "vjps")
# With no colon, a name can never send truestep to load a file.
_RULE_NAME = re.compile(r"[\w-]+(@[\w=,+-]+)?", re.ASCII)


def line_of(fields: Mapping[str, Any]) -> str:
    """With no space outside strings, so that a reader can find a key by searching for its text."""
    return json.dumps({key: _plain(x) for key, x in fields.items()}, separators=(",", ":"))


def _plain(value: Any) -> Any:
    if isinstance(value, float | Fraction):
        value = np.array(float(value))
    if not isinstance(value, np.ndarray):
        return value
    return value.astype(np.int64).ravel().tolist() if is_discrete(value) else patterns(value)


def patterns(array: Array) -> str:
    """The bits of each element in row-major order, as hexadecimal words."""
    return bits(array).astype(f">u{array.itemsize}").tobytes().hex(" ", array.itemsize)


def read_patterns(text: Any, format: Format, count: int) -> Array:
    """Raises ValueError, in words that follow the name of the field."""
    if not isinstance(text, str):
        raise ValueError("is not a string of bit patterns")
    words, size = text.split(), format.dtype.itemsize
    if len(words) != count:
        raise ValueError(f"has {len(words)} element(s), not {count}")
    try:
        values = np.frombuffer(bytes.fromhex(text), f">u{size}").astype(f"u{size}")
    except ValueError:
        values = None
    width = 1 + format.exponent_bits + format.fraction_bits
    if values is None or set(map(len, words)) - {2 * size} or int(values.max(initial=0)) >> width:
        raise ValueError(f"does not hold {format} patterns of {2 * size} hexadecimal digits each")
    return values.view(format.dtype)


class Breach(Exception):
    """What the program did wrong, in words that follow its name."""


@dataclass(frozen=True)
class Hello:
    """Each rule and op comes with the options that the program reads."""

    formats: Sequence[Format]
    rules: Mapping[str, Sequence[str]]
    ops: Mapping[str, Sequence[str]]
    vjps: Sequence[str]

    def require(self, format: Format) -> None:
        if format not in self.formats:
            raise Refusal(f"the program offers only {', '.join(map(str, self.formats))}")


def read_hello(reply: Mapping[str, Any]) -> Hello:
    """A misspelt name is an error, since it would silently leave something unchecked."""
    if (version := reply.get("protocol")) != PROTOCOL or type(version) is not int:
        raise Breach(f"stated protocol {version!r:.20}, where truestep speaks {PROTOCOL},")
    try:
        require_known("key", reply, _KEYS)
        hello = Hello(
            [get_format(each) for each in _names(reply.get("formats"), "formats")],
            _subjects(reply, "rules"),
            {get_op(name).name: each for name, each in _subjects(reply, "ops").items()},
            [get_op(each).name for each in _names(reply.get("vjps", []), "vjps")],
        )
        _check(hello)
    except UsageError as error:
        raise Breach(f"made a mistake ({error!s:.200})") from None
    return hello


def _check(hello: Hello) -> None:
    if not hello.formats or not (hello.rules or hello.ops):
        raise UsageError("it must offer a format, and a rule or an op")
    for name in (each for each in hello.rules if not _RULE_NAME.fullmatch(each)):
        raise UsageError(f"{name!r} is not the name of a rule")
    for name in (each for each in hello.vjps if each not in hello.ops):
        raise UsageError(f'{name} is in "vjps" but not in "ops"')
    for name, listed in hello.ops.items():
        known = [*get_op(name).attributes, *(x.name for x in get_op(name).inputs if x.is_extra)]
        require_known(f"{name} attribute", listed, known)


def _subjects(reply: Mapping[str, Any], key: str) -> dict[str, list[str]]:
    if not isinstance(subjects := reply.get(key, {}), dict):
        raise UsageError(f'"{key}" must be an object that gives each name a list of options')
    return {name: _names(each, name) for name, each in subjects.items()}


def _names(value: Any, key: str) -> list[str]:
    if not isinstance(value, list) or not all(isinstance(each, str) for each in value):
        raise UsageError(f'"{key}" must be a list of names')
    return value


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
    shapes = rule.buffer_shapes(param.shape, resolved)
    unused = set(rule.buffers) - set(shapes)
    buffers = {x: y for x, y in state.items() if x not in unused and not isinstance(y, int | float)}
    arrays = {"param": param, **buffers}
    running = {each: float(state.get(each, 0)) for each in rule.running}
    fields = {
        "kind": "step",
        "rule": name,
        "format": format.name,
        **{
            f"option.{key}": np.array(x, np.float64) if isinstance(x, tuple) else x
            for key, x in with_epsilon(resolved, 2 * format.roundoff).items()
        },
        "shape": param.shape,
        "grad": grad,
        **{step_key(key): x for key, x in {**arrays, **running, "step": state["step"]}.items()},
    }
    numbers = {step_key(each): (FLOAT64, ()) for each in running}
    answers = {
        step_key(each): (format, shapes.get(each, tuple(param.shape))) for each in arrays
    } | numbers
    title = f"a step of {name} in {format} with shape {param.shape}"
    return Message(title, fields, answers, frozenset(numbers))


def op_message(call: OpCall, wanted: Sequence[str]) -> Message:
    """`wanted` names the results that are judged."""
    op, format = call.op, format_of(next(iter(call.reals.values())), "an input")
    kind = "op" if call.cotangent is None else "vjp"
    fields = {"kind": kind, "op": op.name, "format": format.name}
    attributes = op.mentioned(op.resolve(call.attributes))
    if op.family is families.NORM:
        attributes["normalized_shape"] = families.normalized_shape(call.shapes, attributes)
    if attributes.get("dim") == ():
        attributes["dim"] = None
    output = op.output_shape(call.shapes, call.attributes)
    unused = {x.name for x in op.inputs if x.is_extra and x.name not in call.arrays}
    shapes = {x: y for x, y in zip(call.traced.names, call.shapes, strict=True) if x not in unused}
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
    roles = zip(call.traced.names, call.op.roles_of(call.inputs), strict=True)
    return [f"grad_{x}" for x, role in roles if role == "real" and f"{x}-gradient" not in without]


def allowed_ends(low: Any, high: Any, format: Format) -> tuple[Array, Array]:
    """The least and the greatest number of the format from `low` to `high`.

    At zero they are −0 and +0, so that both zeros lie between them in the order of bits too.
    """
    least, greatest = _rounded(low, format, gmpy2.ceil), _rounded(high, format, gmpy2.floor)
    ends = np.where(least == 0, -0.0, least), np.where(greatest == 0, 0.0, greatest)
    return ends[0].astype(format.dtype), ends[1].astype(format.dtype)


def nearest(values: Any, format: Format) -> Array:
    return np.asarray(_rounded(values, format, gmpy2.rint) + 0.0).astype(format.dtype)


def _rounded(values: Any, format: Format, to_integer: Callable[[Any], Any]) -> Array:
    """In float64, which holds the result exactly. A finite value gives a finite one."""
    largest = float(format.largest)

    def one(value: Any) -> float:
        value = gmpy2.mpfr(value)
        if not gmpy2.is_regular(value):
            return float(value)
        value = max(-largest, min(value, largest)) * gmpy2.mpfr(1)
        unit = max(gmpy2.get_exp(value) - 1, format.min_exponent) - format.fraction_bits
        scale = gmpy2.exp2(unit)
        return float(to_integer(value / scale) * scale)

    with gmpy2.context(precision=PRECISION), np.errstate(all="ignore"):
        return np.asarray(np.frompyfunc(one, 1, 1)(values), np.float64)
