"""Plain calls that show what a target takes, before anything is judged."""

import warnings
from collections.abc import Callable
from typing import Any

import numpy as np

from truestep.adapters.base import Attributes, Inputs, OpTarget, Results
from truestep.adapters.inputs.cases import OpCase
from truestep.adapters.inputs.layouts import GuardedArray, place
from truestep.core.signatures import REQUIRED, OpSignature
from truestep.judge.arrays import is_discrete
from truestep.judge.failure import Failure, Refusal, require_form

Caller = Callable[[Inputs, GuardedArray | None, Attributes], Results]

# The sizes differ, so that a target with its axes in another order does not take them by chance.
# Lower ranks come from merging the leading axes.
_ROWS = (2, 3, 4, 8)
_PLAIN: dict[str, tuple[tuple[Any, ...], Attributes]] = {
    "reshape": ((_ROWS,), {"shape": (12, 16)}),
    "transpose": ((_ROWS,), {"dim0": 0, "dim1": -1}),
    "concatenate": ((_ROWS, _ROWS), {}),
    "gather": ((_ROWS, (2, 3, 4, 5)), {"dim": -1}),
    "embedding": (((2, 3, 1, 5), (4, 8)), {}),
    "matmul": ((_ROWS, (2, 3, 8, 5)), {}),
    "linear": ((_ROWS, (5, 8), (5,)), {}),
    "convolution": (((2, 4, 7, 8), (6, 4, 3, 3), (6,)), {}),
    "pooling": (((2, 3, 6, 8),), {"kernel_size": 2}),
    "norm": ((_ROWS, (8,), (8,)), {}),
    "batch_norm": (((2, 8, 3, 4), *[(8,)] * 4), {}),
    "cross_entropy": (((2, 8, 3, 4), (2, 3, 4)), {}),
}


def plain_case(op: OpSignature) -> OpCase:
    shapes, given = _PLAIN.get(op.family.name, ((_ROWS,) * len(op.inputs), {}))
    shapes = shapes if op.takes_list else shapes[: len(op.inputs)]
    needed = {name: x for name, x in op.attributes.items() if x.default is REQUIRED}
    attributes = {name: x.tries[0] for name, x in needed.items() if name not in given}
    return OpCase(shapes, attributes={**attributes, **given})


def plain_arrays(op: OpSignature, case: OpCase, dtype: Any) -> tuple[Inputs, GuardedArray]:
    """Inputs and a cotangent with values from 1/4 to 3/4, which lie in every domain."""
    random = np.random.default_rng(0)

    def array(shape: Any, role: str | None) -> GuardedArray:
        values = np.asarray(random.uniform(0.25, 0.75, shape))
        if role == "mask":
            return place(np.asarray(values < 0.5))
        return place(values.astype(np.int64 if role == "index" else dtype))

    pairs = zip(case.shapes, op.roles(case.shapes), strict=True)
    inputs = [None if shape is None else array(shape, role) for shape, role in pairs]
    return inputs, array(op.output_shape(case.shapes, case.attributes), "real")


def probe(op: OpSignature, call: Caller, case: OpCase, dtype: Any, is_vjp: bool = False) -> Results:
    """Raises Refusal, or Failure if the call raises or its result has the wrong shape."""
    inputs, cotangent = plain_arrays(op, case, dtype)
    with warnings.catch_warnings(), np.errstate(all="ignore"):
        warnings.simplefilter("ignore")
        if is_vjp and (output := call(inputs, None, case.attributes)[0]) is not None:
            cotangent = place(cotangent.array.astype(output.dtype))
        results = call(inputs, cotangent if is_vjp else None, case.attributes)
    if not is_vjp and results[0] is not None:
        require_form("the result", results[0], cotangent.array.shape, None)
    return results


def problem_of(attempt: Callable[[], object]) -> Failure | None:
    try:
        attempt()
    except Refusal as refusal:
        return Failure("raised", str(refusal))
    except Failure as failure:
        return failure
    return None


def refusing_unsupported_formats(
    target: OpTarget,
    call: Caller,
    inputs: Inputs,
    cotangent: GuardedArray | None,
    attributes: Attributes,
    plain: OpCase | None = None,
) -> Results:
    """Makes the call. If even the plain case raises in this format, that is not offered."""
    try:
        return call(inputs, cotangent, attributes)
    except Failure as failure:
        case = plain or target.fit(plain_case(target.op))
        if failure.kind != "raised" or case is None:
            raise
        dtype = next(x.array.dtype for x in inputs if x and not is_discrete(x.array))
        here = problem_of(lambda: probe(target.op, call, case, dtype))
        if here is not None and here.kind == "raised":
            raise Refusal(f"it does not take {dtype}: {here.problem}") from None
        raise
