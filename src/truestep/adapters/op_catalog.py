"""The op targets that a request asks for."""

from collections.abc import Callable, Sequence

from truestep.adapters.base import OpTarget
from truestep.adapters.limits import Limits
from truestep.adapters.loading import require_installed
from truestep.adapters.numpy import ImplOp
from truestep.adapters.op_calls import OpRequest, plain_case
from truestep.core.errors import UsageError
from truestep.core.signatures import OpSignature


def _torch_op(op: OpSignature, limits: Limits) -> OpTarget:
    require_installed("torch", "the torch target")
    from truestep.adapters.torch import TorchOp

    return TorchOp(op, limits)


def _jax_op(op: OpSignature, limits: Limits) -> OpTarget:
    require_installed("jax", "the jax target")
    from truestep.adapters.jax.ops import JaxOp

    return JaxOp(op, limits)


OP_LIBRARIES: dict[str, Callable[[OpSignature, Limits], OpTarget]] = {
    "numpy": ImplOp,
    "torch": _torch_op,
    "jax": _jax_op,
}


def library_ops(library: str, requests: Sequence[OpRequest], are_named: bool) -> list[OpTarget]:
    """An op with no case of the rank that was asked for is an error only if it was named."""
    found = []
    for request in requests:
        op, limits = request.op, request.limits
        if limits.fit(op, plain_case(op)) is not None:
            found.append(OP_LIBRARIES[library](op, limits))
        elif are_named:
            raise UsageError(limits.why_nothing_fits(op))
    return found
