"""What a report says of how a user's op was bound."""

from collections.abc import Collection, Iterator

import numpy as np

from truestep.adapters.users.callee import Callee
from truestep.adapters.users.conventions import TORCH
from truestep.adapters.users.plain_call import PlainCall
from truestep.core.errors import UsageError
from truestep.judge.arrays import floats
from truestep.judge.failure import Failure, Refusal


def remarks_on(taken: PlainCall, judged: Collection[str]) -> list[str]:
    """Raises UsageError if a hand-written VJP cannot be called.

    `judged` names the arguments that are varied although the op lacks them.
    """
    callee = taken.callee
    unvaried = _unvaried(callee, judged)
    return [_binding_note(taken), *_convention(callee), *unvaried, *_gradient_notes(taken)]


def _convention(callee: Callee) -> list[str]:
    convention = callee.convention
    exact = "; only weights for which that sum is exact were tried" * convention.adds_one
    return [f"it has {convention.meaning}{exact}"] * (convention is not TORCH)


def _binding_note(taken: PlainCall) -> str:
    callee = taken.callee
    ours = [each.name for each in callee.op.parameters]
    renamed = [f"{x} is {callee.names[x]}" for x in ours if callee.names.get(x, x) != x]
    renamed += [f"the VJP is {callee.vjp.name}"] if callee.vjp else []
    return "; ".join([f"called on {taken.library}", *[", ".join(renamed)] * bool(renamed)])


def _unvaried(callee: Callee, judged: Collection[str]) -> Iterator[str]:
    unbound = [x for each in callee.bound for x in each.unbound if x.name not in judged]
    if unbound:
        yield f"not judged: any value of {', '.join(x.name for x in unbound)} but the default"
    numbers = [each.name for each in unbound if type(each.default) in (int, float, tuple)]
    if numbers and callee.limits.defaulted:
        yield f"it also takes {', '.join(numbers)}; if that is an attribute, give --map OURS=THEIRS"


def _gradient_notes(taken: PlainCall) -> list[str]:
    """A missing gradient fails its row. These say how to leave it out, if that was meant."""
    callee = taken.callee
    if not taken.target.has_vjp:
        return ["no VJP was found, so only the forward is judged"] * (
            "vjp" not in callee.limits.without
        )
    try:
        gradients = taken.run(is_vjp=True)
    except Refusal:
        return []
    except Failure as failure:
        if callee.vjp:
            raise UsageError(
                f"{callee.vjp.name}: {failure.problem}; it takes the cotangent and then the "
                "function's arguments, and --without NAME-gradient leaves one gradient out"
            ) from None
        return ["if it is meant to have no backward, give --without vjp"]
    pairs = zip(callee.op.inputs, gradients, strict=False)
    zero = [x.name for x, got in pairs if got is not None and not np.any(floats(got))]
    return [f"if {x} is meant to have no gradient, give --without {x}-gradient" for x in zero]
