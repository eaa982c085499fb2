"""The calls that the suite makes of a target by the op's name, judged again by the reference."""

from contextlib import contextmanager
from typing import Any, NamedTuple
from unittest import mock

import op_rewritings
import planted_ops
import test_llm_op_faults as llm_ops
from power.judging import unexplained

import truestep
from by_reference.plain import OPS
from truestep.adapters.references.torch import from_numpy
from truestep.core.op_table import get_op
from truestep.judge.failure import Failure
from truestep.suite.op_row import OpRow


class Target(NamedTuple):
    """`variant` is the row that must fail, if it is a fault."""

    name: str
    function: Any
    op: str
    dtype: str
    arguments: dict
    variant: str | None = None


FAULTS = [
    Target(f"{x.__name__}-{variant}-{dtype}", x, get_op(op).name, dtype, more, variant)
    for x, op, variant, dtype, more in planted_ops.FAULTS
] + [
    Target(f"{x.__name__}: {fault}", x(fault), x.__name__, dtype, {}, variant)
    for x, fault, variant, dtype in llm_ops.FAULTS
]
REWRITINGS = [
    Target(f"{x.__name__}-{dtype}", x, get_op(op).name, dtype, more)
    for x, op, more in op_rewritings.REWRITINGS
    for dtype in ("float32", "bfloat16")
] + [Target(x.__name__, x(None), x.__name__, "bfloat16", {}) for x in llm_ops.KERNELS]
OURS = [Target(f"numpy {op}", "numpy", op, "float32", {}) for op in OPS]


@contextmanager
def _recording(calls):
    judge = OpRow._judge

    def recorded(row, call, results, *others):
        try:
            judge(row, call, results, *others)
        except Failure:
            calls.append((call, results, True))
            raise
        calls.append((call, results, False))

    with mock.patch.object(OpRow, "_judge", recorded), unexplained():
        yield


def calls_of(target, count=12):
    """Of a fault, the first and the smallest that failed. Of right code, so many of all kinds."""
    calls, arguments = [], {"dtype": target.dtype, **target.arguments}
    arguments |= {"without": "vjp"} if target.variant == "forward" else {}
    arguments |= {} if target.variant else {"budget": 0}
    with _recording(calls):
        truestep.check(target.function, op=target.op, **arguments)
    if target.variant:
        failed = [
            x[:2] for x in calls if x[2] and (x[0].cotangent is None) == (target.variant != "vjp")
        ]
        return [failed[0], failed[-1]]
    calls = [x[:2] for x in calls if all(each.size for each in x[0].arrays.values())]
    return calls[:: -(-len(calls) // count)]


def verdicts(target, call, results):
    """By the op's name, and by its reference."""
    inputs = [x if x is None else from_numpy(x) for x in call.inputs]
    while inputs[-1] is None:
        inputs.pop()
    more = {"profile": target.arguments.get("profile"), **call.attributes}

    def judged(op):
        if call.cotangent is None:
            return truestep.check_op(op, inputs, results[0], **more)
        return truestep.check_vjp(op, inputs, call.cotangent, results[: len(inputs)], **more)

    return judged(target.op).results[0], judged(OPS[target.op][0]).results[0]
