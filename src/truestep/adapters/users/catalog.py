"""Binds a user's op: as which kind of callable, on whose arrays, and in whose convention."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

from truestep.adapters.forms import TUPLE
from truestep.adapters.op_request import OpRequest
from truestep.adapters.origin import Origin
from truestep.adapters.users.attention_arguments import rewritten_calls
from truestep.adapters.users.callee import Callee, FunctionCallee, first_bound
from truestep.adapters.users.capabilities import Capabilities, first_taken, probe_capabilities
from truestep.adapters.users.conventions import (
    TORCH,
    Convention,
    named_convention,
    other_convention,
)
from truestep.adapters.users.frameworks import framework_of
from truestep.adapters.users.library_choice import likely_libraries
from truestep.adapters.users.module_class import ModuleClass
from truestep.adapters.users.module_instance import ModuleInstance
from truestep.adapters.users.names import under_our_names
from truestep.adapters.users.plain_call import PlainCall
from truestep.adapters.users.readings import check_reading, conforms, is_for_one_axis
from truestep.adapters.users.remarks import remarks_on
from truestep.adapters.users.target import UsersOp
from truestep.core.errors import UsageError


def users_op(origin: Origin, request: OpRequest) -> UsersOp:
    """Raises UsageError unless some plain call gives a result of the right shape."""
    settings = dict(under_our_names(request).settings)
    named = settings.pop("convention", None)
    taken_as = partial(_taken, origin, replace(request, settings=settings))
    if named is not None or (other := other_convention(request.op)) is None:
        return _target(
            probe_capabilities(taken_as(named_convention(request.op, named or TORCH.name)))
        )
    # Where the shapes rule torch's order out, nothing else can be meant. Values may be a fault.
    possible = [TORCH, *[other] * bool(other.orders)]
    found = probe_capabilities(first_bound(partial(taken_as, each) for each in possible))
    if found.taken.callee.convention is TORCH and not conforms(found.calls):
        _refuse_if_conforming(partial(taken_as, other))
    return _target(found)


def _taken(origin: Origin, request: OpRequest, convention: Convention) -> PlainCall:
    callee = _callee(origin, request, convention)
    if request.library and callee.library not in (None, request.library):
        raise UsageError(f"{origin.name} is a {callee.library} class or module")
    named = request.library or callee.library
    libraries = [named] if named else likely_libraries(origin)
    return first_bound(partial(first_taken, callee, each) for each in libraries)


def _callee(origin: Origin, request: OpRequest, convention: Convention) -> Callee:
    if (framework := framework_of(origin)) is None:
        return FunctionCallee(origin, request, convention)
    kind = ModuleClass if origin.is_class else ModuleInstance
    return kind(origin, request, convention, framework)


def _refuse_if_conforming(take: Callable[[], PlainCall]) -> None:
    try:
        found = probe_capabilities(take())
    except UsageError:
        return
    if conforms(found.calls):
        callee = found.taken.callee
        raise UsageError(
            f"{callee.origin.name} acts as {callee.op.name} with {callee.convention.meaning}; "
            f"give --set convention={callee.convention.name} if that is meant, "
            f"or else --set convention={TORCH.name}"
        )


def _target(found: Capabilities) -> UsersOp:
    taken, case = found.taken, found.taken.case
    assert case is not None
    causes = check_reading(found.calls)
    rewritten = dict(rewritten_calls(taken, found.limits))
    notes = remarks_on(taken, rewritten)
    if TUPLE in found.limits.forms.get("normalized_shape", ()) and is_for_one_axis(taken):
        notes.append("if it is meant for the last axis alone, annotate normalized_shape: int")
    target = UsersOp(taken.callee, taken.library, found.limits, case, notes, causes)
    target.rewritten = rewritten
    return target
