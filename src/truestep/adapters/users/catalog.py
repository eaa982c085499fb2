"""Binds a user's op: as which kind of callable, on whose arrays, and in whose convention.

Plain calls then show which sizes, ranks and forms of argument it takes. Only a forward call that
raises narrows what is checked; a wrong result never does. The report says how it was bound.
"""

import itertools
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from truestep.adapters.axes import axis_names
from truestep.adapters.libraries import Library, get_library, module_kind_of
from truestep.adapters.limits import TUPLE, Limits, aspects_of
from truestep.adapters.loading import Origin
from truestep.adapters.op_calls import OpRequest, plain_arrays, plain_case, problem_of
from truestep.adapters.sizes import Sizes, as_flags
from truestep.adapters.users.arguments import under_our_names
from truestep.adapters.users.attention_probes import Findings, probe_attention, with_lse
from truestep.adapters.users.callee import (
    Callee,
    FunctionCallee,
    find_vjp,
    first_bound,
    likely_libraries,
)
from truestep.adapters.users.conventions import (
    TORCH,
    Convention,
    named_convention,
    other_convention,
)
from truestep.adapters.users.modules import ModuleClass, ModuleInstance
from truestep.adapters.users.readings import check_reading, conforms, is_for_one_axis
from truestep.adapters.users.size_probes import found_sizes, round_sizes
from truestep.adapters.users.target import PlainCall, UsersOp
from truestep.adapters.watching import FATAL_KINDS
from truestep.core import families
from truestep.core.errors import UsageError
from truestep.core.formats import get_format
from truestep.core.shapes import Shape
from truestep.judge.arrays import floats
from truestep.judge.failure import Failure, Refusal

_RANKS = (2, 3, 4, 1)
_DTYPES = [get_format(each).dtype for each in ("float32", "float64", "bfloat16", "float16")]
# Attributes whose built-in value would explain a result of another shape.
_SHAPING = {
    "dim": "if it works along one axis, give that as in --set dim=-1",
    "reduction": "if it returns each loss, give --set reduction=none",
}


@dataclass(frozen=True)
class _Capabilities:
    taken: PlainCall
    calls: Sequence[PlainCall]  # one for each rank that it takes
    limits: Limits


def users_op(origin: Origin, request: OpRequest) -> UsersOp:
    """Raises UsageError unless some plain call gives a result of the right shape."""
    settings = dict(under_our_names(request).settings)
    named = settings.pop("convention", None)
    taken_as = partial(_taken_at_its_sizes, origin, replace(request, settings=settings))
    if named is not None or (other := other_convention(request.op)) is None:
        only = named_convention(request.op, named or TORCH.name)
        return _target(_probe_capabilities(taken_as(only)), request)
    # Where the shapes rule torch's order out, nothing else can be meant. Values may be a fault.
    possible = [TORCH, *[other] * bool(other.orders)]
    found = _probe_capabilities(taken_as(*possible))
    if found.taken.callee.convention is TORCH and not conforms(found.calls):
        _refuse_if_conforming(partial(taken_as, other))
    return _target(found, request)


def _taken_at_its_sizes(origin: Origin, request: OpRequest, *conventions: Convention) -> PlainCall:
    """Unless the sizes were stated, they are sought if a call at small ones raises."""

    def usual(convention: Convention) -> PlainCall:
        taken = _taken(origin, request, convention)
        with suppress(UsageError):  # then its rows will show what it raises on
            if not request.sizes and (sizes := found_sizes(taken)):
                return _taken(origin, replace(request, sizes=sizes), convention)
        return taken

    def from_guess(convention: Convention, guess: Sizes) -> PlainCall:
        taken = _taken(origin, replace(request, sizes=guess), convention, is_brief=True)
        return _taken(origin, replace(request, sizes=found_sizes(taken)), convention)

    guesses = itertools.product(conventions, [] if request.sizes else round_sizes(request.op))
    return first_bound(
        [*(partial(usual, x) for x in conventions), *(partial(from_guess, *x) for x in guesses)]
    )


def _taken(
    origin: Origin, request: OpRequest, convention: Convention, is_brief: bool = False
) -> PlainCall:
    callee = _callee(origin, request, convention)
    if request.library and callee.library not in (None, request.library):
        raise UsageError(f"{origin.name} is a {callee.library} class or module")
    named = request.library or callee.library
    libraries = [named] if named else likely_libraries(origin)
    return first_bound(partial(_first_taken, callee, each, is_brief) for each in libraries)


def _callee(origin: Origin, request: OpRequest, convention: Convention) -> Callee:
    if (kind := module_kind_of(origin)) is None:
        return FunctionCallee(origin, request, convention)
    return (ModuleClass if origin.is_class else ModuleInstance)(origin, request, convention, kind)


def _refuse_if_conforming(take: Callable[[], PlainCall]) -> None:
    try:
        found = _probe_capabilities(take())
    except UsageError:
        return
    if conforms(found.calls):
        callee = found.taken.callee
        raise UsageError(
            f"{callee.origin.name} acts as {callee.op.name} with {callee.convention.meaning}; "
            f"give --set convention={callee.convention.name} if that is meant, "
            f"or else --set convention={TORCH.name}"
        )


def _target(found: _Capabilities, request: OpRequest) -> UsersOp:
    taken, case = found.taken, found.taken.case
    assert case is not None
    causes = check_reading(found.calls)
    is_attention = taken.callee.op.family is families.ATTENTION
    more = probe_attention(taken, found.limits) if is_attention else Findings(found.limits)
    taken.callee.limits = replace(taken.callee.limits, without=more.limits.without)
    notes, causes = [*_remarks_on(taken), *more.notes], [*causes, *more.causes]
    if (sizes := found.limits.lengths) and not request.sizes:
        notes.append(f"its forward raises at other sizes; to state them, give {as_flags(sizes)}")
    if TUPLE in found.limits.forms.get("normalized_shape", ()) and is_for_one_axis(taken):
        notes.append("if it is meant for the last axis alone, annotate normalized_shape: int")
    target = partial(UsersOp, library=taken.library, limits=more.limits, plain=case, causes=causes)
    if not taken.callee.gives_more:
        return target(taken.callee, notes=notes)
    if (both := with_lse(taken)) is None:
        return target(taken.callee, notes=[*notes, "not judged: any result but the first"])
    forward = target(both, notes=notes)
    forward.backward = target(taken.callee, notes=[*notes, "not judged: a gradient through lse"])
    return forward


def _open_aspects(callee: Callee) -> dict[str, Sequence[str]]:
    """The forms that are still in question, for each aspect."""
    limits = callee.limits
    closed = {*limits.held, *limits.defaulted}
    closed |= {"a kernel", "normalized_shape"} if limits.sizes else set()
    aspects = aspects_of(callee.op).items()
    return {name: limits.forms.get(name, x.forms) for name, x in aspects if name not in closed}


def _ranks(callee: Callee) -> Sequence[int]:
    own = len(plain_case(callee.op).shapes[0] or ())
    return callee.limits.ranks or [*dict.fromkeys((*_RANKS, own))]


def _probes(callee: Callee, library: Library, is_brief: bool) -> Iterator[PlainCall]:
    """A brief search has only the most usual form of each aspect."""
    aspects = {name: x[:1] if is_brief else x for name, x in _open_aspects(callee).items()}
    # A function that branches on its values cannot be traced.
    ways = [library, *filter(None, [library.without_jit()])]
    for dtype, way, rank in itertools.product(_DTYPES, ways, _ranks(callee)):
        for forms in itertools.product(*aspects.values()):
            yield PlainCall(callee, way, dtype, rank, dict(zip(aspects, forms, strict=True)))


def _first_taken(callee: Callee, name: str, is_brief: bool) -> PlainCall:
    """Raises UsageError unless some plain call gives a result of the right shape."""
    library, first = get_library(name, f"--library {name}"), None
    if name == "jax":
        library.require_device()
    for each in (x for x in _probes(callee, library, is_brief) if x.case is not None):
        problem = problem_of(each.run)
        if problem and callee.op.family is families.ATTENTION and "type tuple" in problem.problem:
            callee.gives_more = True
            problem = problem_of(each.run)
        if problem is None or problem.kind in FATAL_KINDS:
            _require_heads_first(each)
            return each
        if problem.kind != "raised":
            raise _misbound(each, problem)
        first = first or _misbound(each, problem)
    raise first or UsageError(callee.limits.why_nothing_fits(callee.op))


def _misbound(tried: PlainCall, problem: Failure) -> UsageError:
    op = tried.callee.op
    advice = "--map names an argument and --set fixes one"
    if problem.kind == "raised" and axis_names(op):
        advice += f"; --sizes limits the axes {', '.join(axis_names(op))}"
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
    eager = taken.library.without_jit()
    if eager and taken.target.has_vjp and taken.raises(is_vjp=True):
        return replace(taken, library=eager)
    if taken.library.name == "torch" and taken.target.has_vjp and taken.raises(is_vjp=True):
        callee.is_in_place = True
        callee.is_in_place = not taken.raises(is_vjp=True)  # only if that is what it took
    return taken


def _probe_capabilities(taken: PlainCall) -> _Capabilities:
    taken, callee = _with_backward(taken), taken.callee
    forms = {
        name: [x for x in all if _is_taken(replace(taken, forms={**taken.forms, name: x}), taken)]
        for name, all in _open_aspects(callee).items()
    }
    ranks = callee.limits.ranks
    tried = [x for x in (replace(taken, rank=rank) for rank in _ranks(callee)) if x.case]
    if len(kept := [each for each in tried if _is_taken(each, taken)]) < len(tried):
        ranks = tuple(sorted(each.rank for each in kept))
    return _Capabilities(taken, kept, replace(callee.limits, forms=forms, ranks=ranks))


def _require_heads_first(taken: PlainCall) -> None:
    """The two orders of attention's axes give the same shapes where the lengths are equal."""
    op, case = taken.callee.op, taken.case
    assert case is not None

    def takes(*shapes: Shape) -> bool:
        widened = ((*each, (case.shapes[0] or ())[-1]) for each in shapes)
        query, key = (
            plain_arrays(op, replace(case, shapes=(x,) * 3), taken.dtype)[0] for x in widened
        )
        call = partial(taken.target.call, [query[0], *key[1:]], None, case.attributes)
        return problem_of(call) is None

    is_in_doubt = op.family is families.ATTENTION and taken.callee.convention is TORCH
    if is_in_doubt and takes((2, 5, 4), (2, 3, 4)) and not takes((2, 3, 5), (2, 3, 4)):
        raise UsageError(f"{taken.callee.origin.name} has the positions before the heads")


def _is_taken(other: PlainCall, taken: PlainCall) -> bool:
    return other == taken or other.case is None or not other.raises()


def _remarks_on(taken: PlainCall) -> list[str]:
    """Raises UsageError if a hand-written VJP cannot be called."""
    callee = taken.callee
    return [_binding_note(taken), *_convention(callee), *_unvaried(callee), *_gradient_notes(taken)]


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


def _unvaried(callee: Callee) -> Iterator[str]:
    unbound = [x for each in callee.bound for x in each.unbound]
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
