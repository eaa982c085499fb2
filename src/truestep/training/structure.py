"""What a traced model computes, as data that a file can hold, and where two models differ."""

from collections.abc import Mapping, Sequence
from fractions import Fraction
from itertools import zip_longest
from typing import Any

import numpy as np

from truestep.core.errors import UsageError
from truestep.core.signatures import REQUIRED, Attribute
from truestep.graph.nodes import Node, Program, where
from truestep.training.arrays import doubles

# A table of sines differs in its last bits from one machine to the next.
_TABLE_TOLERANCE = 1e-6

Structure = Mapping[str, Any]


def structure(program: Program, start: int = 0) -> Structure:
    """Of the nodes from `start` on."""
    nodes = {at: _described(node) for at, node in enumerate(program.nodes) if at >= start}
    return {"nodes": nodes, "outputs": list(program.outputs)}


def op_names(program: Program) -> list[str]:
    return [node.name for node in program.nodes if node.op]


def require_same_ops(saved: Sequence[str], current: Sequence[str]) -> None:
    for at, (was, now) in enumerate(zip_longest(saved, current, fillvalue="absent")):
        if was != now:
            raise UsageError(
                f"the list of the model's ops has changed: op {at + 1} was {was}, but is now {now}"
            )


def require_same_structure(saved: Structure, current: Structure) -> None:
    absent = {"name": "absent", "scope": ""}
    for at in {**saved["nodes"], **current["nodes"]}:
        was, now = (each["nodes"].get(at, absent) for each in (saved, current))
        place = where(at, now["name"], now["scope"])
        if was["name"] != now["name"]:
            raise UsageError(f"{place} was {was['name']}")
        for name in {**was["attributes"], **now["attributes"]}:
            old, new = (each["attributes"].get(name, "the default") for each in (was, now))
            if old != new:
                raise UsageError(f"{name} of {place} was {old}, but is now {new}")
        if was["inputs"] != now["inputs"]:
            raise UsageError(f"{place} has other inputs than it had")
        if was["table"] is not None and not _is_close(was["table"], now["table"]):
            raise UsageError(f"{place} has other values than it had")
    if saved["outputs"] != current["outputs"]:
        raise UsageError("the model returns another of its values than it did")


def _described(node: Node) -> dict[str, Any]:
    """Defaults and absent inputs are left out, so that an op can gain one and still match."""
    declared = node.op.attributes if node.op else {}
    attributes = {
        name: value
        for name, value in node.attributes.items()
        if name not in declared or not _is_default(declared[name], value)
    }
    table = None
    if node.name == "state":
        attributes["the entry"] = node.label
    elif node.name == "constant":
        values = doubles(node.data) if node.type.kind == "real" else node.data
        attributes["the shape"] = values.shape
        if values.ndim:
            table = values
        else:
            attributes["the value"] = values.item()
    return {
        "name": node.name,
        "scope": node.scope,
        "inputs": {at: each for at, each in enumerate(node.inputs) if each is not None},
        "attributes": {name: _text(value) for name, value in attributes.items()},
        "table": table,
    }


def _is_default(attribute: Attribute, value: Any) -> bool:
    default = attribute.default
    return default is not REQUIRED and bool(value == attribute.read(attribute.name, default))


def _text(value: Any) -> str:
    """0.1 and 1/10 are one setting."""
    is_double = isinstance(value, Fraction) and 1e-300 < abs(value) < 1e300
    return str(float(value) if is_double else value)


def _is_close(saved: Any, current: Any) -> bool:
    if saved.dtype.kind != "f":
        return bool(np.array_equal(saved, current))
    sizes = np.abs(saved[np.isfinite(saved)])
    floor = _TABLE_TOLERANCE * min(1, np.median(sizes)) if sizes.size else 0
    return bool(np.allclose(current, saved, _TABLE_TOLERANCE, floor, equal_nan=True))
