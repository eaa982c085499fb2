"""Finds the backward of a user's NumPy function."""

import inspect
import sys
from collections.abc import Sequence
from dataclasses import replace
from inspect import Parameter

from truestep.adapters.loading import from_file, origin_of
from truestep.adapters.origin import Origin
from truestep.adapters.signatures import signature_of
from truestep.adapters.users.arguments import Arguments
from truestep.adapters.users.callee import Backward, Callee, hold
from truestep.core.errors import UsageError

_COTANGENTS = {"cotangent", "ct", "dout", "dy", "g", "grad", "grad_out", "grad_output", "u"}
_SAVED = {"ans", "cache", "ctx", "out", "output", "res", "residuals", "result"}


def has_backward(origin: Origin) -> bool:
    return callable(getattr(origin.value, "vjp", None)) or _sibling(origin) is not None


def find_vjp(callee: Callee) -> Backward | None:
    """Its `.vjp`, or else `<name>_vjp` in the same module."""
    function = callee.origin.value
    if callable(vjp := getattr(function, "vjp", None)):
        text = f"{callee.name}.vjp"
    elif sibling := _sibling(callee.origin):
        vjp, text = sibling.value, hold(callee.scope, sibling, callee.op)
    else:
        return None
    if (signature := signature_of(vjp)) is None:
        return Backward(text, callee.bound[0])
    _require_order(text, [each.name for each in signature], callee.bound[0])
    return Backward(text, _arguments(text, signature, callee))


def _require_order(text: str, names: Sequence[str], function: Arguments) -> None:
    """In another order, or with the output for the input, the shapes could well agree."""
    own = {name for name in names[1:] if name not in function.parameters}
    first = names[0] if names else None
    is_late = first in function.parameters or (first not in _COTANGENTS and own & _COTANGENTS)
    # One `y` in place of the one argument is the output.
    if is_late or own & _SAVED or (own == {"y"} and len(names) == 2):
        raise UsageError(f"{text} must take the cotangent, then the arguments of the function")


def _arguments(text: str, signature: Sequence[Parameter], callee: Callee) -> Arguments:
    """The function's, with each that the VJP names written out, since its default may differ."""
    function, named = callee.bound[0], {each.name for each in signature[1:]}
    takes_any = any(each.kind is each.VAR_KEYWORD for each in signature)
    for ours, theirs in function.names.items():
        is_varied = ours in callee.op.attributes and ours not in callee.limits.held
        by_name = function.parameters[theirs].kind is not Parameter.POSITIONAL_ONLY
        if is_varied and by_name and theirs not in named and not takes_any:
            raise UsageError(
                f"{text} lacks the argument {theirs!r} of {callee.name}; add it, or hold it at "
                f"its default with --set {theirs}=VALUE"
            )
    stated = named & {*function.names.values(), *function.extra}
    parameters = {
        name: each.replace(default=each.empty) if name in stated else each
        for name, each in function.parameters.items()
    }
    return replace(function, parameters=parameters)


def _sibling(origin: Origin) -> Origin | None:
    function, name = inspect.unwrap(origin.value), f"{origin.name}_vjp"
    module = sys.modules.get(getattr(function, "__module__", ""))
    home = getattr(function, "__globals__", vars(module) if module else {})
    # A local function has no sibling among the globals.
    if home.get(origin.name) is not origin.value or not callable(home.get(name)):
        return None
    return from_file(home[name], name, origin.file) if origin.file else origin_of(home[name])


def gradient_order(callee: Callee) -> list[str] | None:
    """The inputs in the order of the function's own arguments."""
    if callee.op.takes_list:
        return None
    theirs = list(callee.bound[0].parameters)
    taken = [each.name for each in callee.op.inputs if each.name in callee.names]
    return sorted(taken, key=lambda name: theirs.index(callee.names[name]))
