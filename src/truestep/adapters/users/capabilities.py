"""Probes a user's op: which library it is for, and which ranks and forms of argument it takes.

Only a forward call that raises narrows what is checked. A wrong result never does.
"""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial

from truestep.adapters.devices import require_cpu
from truestep.adapters.forms import aspects_of
from truestep.adapters.limits import Limits
from truestep.adapters.loading import require_installed
from truestep.adapters.numpy_library import NumpyLibrary
from truestep.adapters.probing import plain_arrays, problem_of
from truestep.adapters.users.callee import Callee
from truestep.adapters.users.conventions import TORCH
from truestep.adapters.users.numpy_vjp import find_vjp, gradient_order
from truestep.adapters.users.plain_call import PlainCall
from truestep.adapters.watching import FATAL_KINDS
from truestep.adapters.written_op import Library
from truestep.core import families
from truestep.core.errors import UsageError
from truestep.core.formats import get_format
from truestep.core.shapes import Shape
from truestep.judge.failure import Failure

_RANKS = (2, 3, 4, 1)
_DTYPES = [get_format(each).dtype for each in ("float32", "float64", "bfloat16", "float16")]
# Attributes whose built-in value would explain a result of another shape.
_SHAPING = {
    "dim": "if it works along one axis, give that as in --set dim=-1",
    "reduction": "if it returns each loss, give --set reduction=none",
}


@dataclass(frozen=True)
class Capabilities:
    taken: PlainCall
    calls: Sequence[PlainCall]  # one for each rank that it takes
    limits: Limits


def _library(name: str, callee: Callee, jit: bool = True) -> Library:
    require_installed(name, f"--library {name}")
    if name == "torch":
        from truestep.adapters.torch_library import TorchLibrary

        return TorchLibrary()
    if name == "jax":
        require_cpu("jax")
        from truestep.adapters.jax_library import JaxLibrary

        return JaxLibrary(jit)
    return NumpyLibrary(gradient_order(callee))


def _open_aspects(callee: Callee) -> dict[str, Sequence[str]]:
    """The forms that are still in question, for each aspect."""
    limits = callee.limits
    closed = {*limits.held, *limits.defaulted}
    closed |= {"a kernel", "normalized_shape"} if limits.sizes else set()
    aspects = aspects_of(callee.op).items()
    return {name: limits.forms.get(name, x.forms) for name, x in aspects if name not in closed}


def _probes(callee: Callee, library: Library) -> Iterator[PlainCall]:
    aspects = _open_aspects(callee)
    # A function that branches on its values cannot be traced.
    ways = [library, *([_library("jax", callee, jit=False)] if library.name == "jax" else [])]
    for dtype, way, rank in itertools.product(_DTYPES, ways, callee.limits.ranks or _RANKS):
        for forms in itertools.product(*aspects.values()):
            yield PlainCall(callee, way, dtype, rank, dict(zip(aspects, forms, strict=True)))


def first_taken(callee: Callee, library: str) -> PlainCall:
    """Raises UsageError unless some plain call gives a result of the right shape."""
    first = None
    for each in (x for x in _probes(callee, _library(library, callee)) if x.case is not None):
        if (problem := problem_of(each.run)) is None or problem.kind in FATAL_KINDS:
            _require_heads_first(each)
            return each
        if problem.kind != "raised":
            raise _misbound(each, problem)
        first = first or _misbound(each, problem)
    raise first or UsageError(callee.limits.why_nothing_fits(callee.op))


def _misbound(tried: PlainCall, problem: Failure) -> UsageError:
    op = tried.callee.op
    advice = "--map names an argument and --set fixes one"
    if problem.kind != "raised":
        unnamed = (text for name, text in _SHAPING.items() if name in tried.callee.limits.defaulted)
        advice = next(unnamed, advice)
    return UsageError(
        f"{tried}: {problem.problem}. It must act as {op.name}{op.signature}; {advice}"
    )


def _with_backward(taken: PlainCall) -> PlainCall:
    callee = taken.callee
    if taken.library.name == "numpy" and "vjp" not in callee.limits.without:
        callee.vjp = find_vjp(callee)
    if taken.library.name == "jax" and taken.target.has_vjp and taken.raises(is_vjp=True):
        return replace(taken, library=_library("jax", callee, jit=False))
    if taken.library.name == "torch" and taken.target.has_vjp and taken.raises(is_vjp=True):
        callee.is_in_place = True
        callee.is_in_place = not taken.raises(is_vjp=True)  # only if that is what it took
    return taken


def probe_capabilities(taken: PlainCall) -> Capabilities:
    taken, callee = _with_backward(taken), taken.callee
    forms = {
        name: [x for x in all if _is_taken(replace(taken, forms={**taken.forms, name: x}), taken)]
        for name, all in _open_aspects(callee).items()
    }
    ranks = callee.limits.ranks
    tried = [x for x in (replace(taken, rank=rank) for rank in ranks or _RANKS) if x.case]
    if len(kept := [each for each in tried if _is_taken(each, taken)]) < len(tried):
        ranks = tuple(sorted(each.rank for each in kept))
    return Capabilities(taken, kept, replace(callee.limits, forms=forms, ranks=ranks))


def _require_heads_first(taken: PlainCall) -> None:
    """The two orders of attention's axes give the same shapes where the lengths are equal."""
    op, case = taken.callee.op, taken.case
    assert case is not None

    def takes(*shapes: Shape) -> bool:
        query, key = (
            plain_arrays(op, replace(case, shapes=(x,) * 3), taken.dtype)[0] for x in shapes
        )
        call = partial(taken.target.call, [query[0], *key[1:]], None, case.attributes)
        return problem_of(call) is None

    is_in_doubt = op.family is families.ATTENTION and taken.callee.convention is TORCH
    if is_in_doubt and takes((2, 5, 4, 8), (2, 3, 4, 8)) and not takes((2, 3, 5, 8), (2, 3, 4, 8)):
        raise UsageError(f"{taken.callee.origin.name} has the positions before the heads")


def _is_taken(other: PlainCall, taken: PlainCall) -> bool:
    return other == taken or other.case is None or not other.raises()
