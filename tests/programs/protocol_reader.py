"""Reads requests as docs/formats.md describes them, with none of truestep's code for it.

As a script it is a program that answers from the spec. Its arguments are its hello, and perhaps
a rule as file.py:name.
"""

import json
import runpy
import sys

import ml_dtypes
import numpy as np

from truestep import spec
from truestep.core.op_table import get_op

NUMBERS = ("weight_sum", "lr_max")
OWN_RULES = {}


def dtype_of(name):
    return np.dtype(getattr(ml_dtypes, name, name))


def decode(text, format):
    dtype = dtype_of(format)
    return np.array([int(x, 16) for x in text.split()], f"u{dtype.itemsize}").view(dtype)


def encode(values, format):
    dtype = dtype_of(format)
    with np.errstate(all="ignore"):
        words = np.array(values, float).astype(dtype).view(f"u{dtype.itemsize}").ravel()
    return " ".join(f"{each:0{2 * dtype.itemsize}x}" for each in words)


def format_of(request, key):
    return "float64" if key.removeprefix("state.") in NUMBERS else request["format"]


def under(request, prefix):
    return {key.removeprefix(prefix): x for key, x in request.items() if key.startswith(prefix)}


def options_of(request):
    def option(name, value):
        if isinstance(value, str) and name not in ("reduction", "approximate", "padding"):
            reals = tuple(decode(value, "float64").tolist())
            return reals if reals[1:] else reals[0]
        return tuple(value) if isinstance(value, list) else value

    return {name: option(name, value) for name, value in under(request, "option.").items()}


def array(request, key, shape):
    value = request[key]
    if isinstance(value, list):
        return np.array(value, bool if key in ("mask", "condition") else np.int64).reshape(shape)
    return None if value is None else decode(value, request["format"]).reshape(shape)


def step_of(request):
    """The parameter, the gradient and the state."""
    state = {}
    for name, value in under(request, "state.").items():
        if name in NUMBERS:
            state[name] = decode(value, "float64").item()
        else:
            state[name] = value if name == "step" else array(request, f"state.{name}", -1)
    return array(request, "param", -1), array(request, "grad", -1), state


def inputs_of(request):
    shapes = {name: x for name, x in under(request, "shape.").items() if name != "output"}
    assert list(shapes) == [each.name for each in get_op(request["op"]).declared(len(shapes))]
    return {name: array(request, name, shape) for name, shape in shapes.items()}


def answer(request):
    options = {"arithmetic": spec.Rounded("float64"), **options_of(request)}
    if request["kind"] == "step":
        rule = OWN_RULES.get(request["rule"], request["rule"])
        param, state = spec.step(rule, *step_of(request), **options)
        return {"param": param, **{f"state.{x}": y for x, y in state.items() if x != "step"}}
    inputs = inputs_of(request)
    if request["kind"] == "op":
        return {"output": spec.forward(request["op"], list(inputs.values()), **options)}
    cotangent = array(request, "cotangent", request["shape.output"])
    gradients = spec.vjp(request["op"], list(inputs.values()), cotangent, **options)
    return {f"grad_{x}": y for x, y in zip(inputs, gradients, strict=True) if y is not None}


def reply(line):
    request = json.loads(line)
    if request["kind"] == "hello":
        fields = json.loads(sys.argv[1])
    elif len(line) > 8000:
        fields = {"refused": "too long"}
    elif request.get("option.maximize"):
        fields = {"refused": "it only descends"}
    else:
        fields = {key: encode(x, format_of(request, key)) for key, x in answer(request).items()}
    return json.dumps({"id": request["id"], **fields})


if __name__ == "__main__":
    for path, _, name in (each.rpartition(":") for each in sys.argv[2:]):
        OWN_RULES[name] = runpy.run_path(path)[name]
    for each in sys.stdin:
        print(reply(each), flush=True)
