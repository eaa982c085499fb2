"""Finds the backward of a user's NumPy function."""

import inspect
import sys

from truestep.conformance.targets.binding import Origin
from truestep.conformance.targets.loading import from_file, origin_of
from truestep.conformance.targets.users.arguments import signature_of
from truestep.conformance.targets.users.callee import Callee, hold
from truestep.core.errors import UsageError


def has_backward(origin: Origin) -> bool:
    return callable(getattr(origin.value, "vjp", None)) or _sibling(origin) is not None


def find_vjp(callee: Callee) -> str | None:
    """Source text for its `.vjp`, or else for `<name>_vjp` in the same module."""
    function = callee.origin.value
    if callable(vjp := getattr(function, "vjp", None)):
        text = f"{callee.name}.vjp"
    elif sibling := _sibling(callee.origin):
        vjp, text = sibling.value, hold(callee.scope, sibling, callee.op)
    else:
        return None
    # With the cotangent last, the shapes could well agree, and the verdict would be wrong.
    first = [each.name for each in signature_of(vjp) or ()][:1]
    if first and first[0] in callee.bound[0].parameters:
        raise UsageError(f"{text} must take the cotangent, then the arguments of the function")
    return text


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
