"""A user's function, bound to an op: its arguments, its hand-written VJP and its likely library."""

import inspect
import sys
from collections.abc import Callable, Collection, Container, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from importlib.util import find_spec
from inspect import Parameter
from types import CodeType, ModuleType
from typing import Any, NamedTuple, TypeVar

from truestep.adapters.binding import (
    annotation_of,
    named,
    require_complete,
    require_known,
    signature_of,
)
from truestep.adapters.limits import INTEGER, Limits, aspects_of
from truestep.adapters.loading import Origin, from_file, is_subclass, origin_of
from truestep.adapters.op_calls import LIBRARY_NAMES, CallSite, OpRequest, written_out
from truestep.adapters.transcript import Scope
from truestep.adapters.users.arguments import (
    OpArguments,
    Variable,
    bind_op_arguments,
    spellings,
)
from truestep.adapters.users.conventions import Convention
from truestep.core import families
from truestep.core.errors import UsageError, unknown
from truestep.core.op_table import NOT_IN_TORCH
from truestep.core.signatures import REQUIRED, OpSignature
from truestep.judge.failure import Refusal

# Names that a call or its reproduction uses for something else.
RESERVED = {
    "call",
    "copy",
    "cotangent",
    "grads",
    "jax",
    "jnp",
    "np",
    "output",
    "results",
    "torch",
    "wanted",
}

_COTANGENTS = {"cotangent", "ct", "dout", "dy", "g", "grad", "grad_out", "grad_output", "u"}
_SAVED = {"ans", "cache", "ctx", "out", "output", "res", "residuals", "result"}
_PACKAGES = {"torch": "torch", "jax": "jax", "jaxlib": "jax", "optax": "jax", "numpy": "numpy"}
_DEPTH = 3  # of helpers that call helpers


Bound = TypeVar("Bound")


class Backward(NamedTuple):
    name: str
    arguments: OpArguments
    lacking: Collection[str] = ()  # the extra arguments that only the function takes


class Callee:
    """What is common to a function and a module."""

    library: str | None = None  # if its type says so
    vjp: Backward | None = None  # a NumPy function's
    hides_by_true = False  # its boolean attn_mask is the opposite of the op's
    gives_more = False  # it returns a tuple, which starts with the op's one output
    is_in_place = False  # it writes to a torch tensor, which autograd forbids on a leaf

    def __init__(self, origin: Origin, request: OpRequest, convention: Convention) -> None:
        self.origin, self.request, self.op = origin, request, request.op
        self.convention = convention
        self.scope = Scope()
        self.name = hold(self.scope, origin, self.op.signature.parameters)
        self.bound: list[OpArguments] = []
        self.limits = Limits()

    def expression(self, site: CallSite) -> str:
        raise NotImplementedError

    @property
    def names(self) -> dict[str, str]:
        """Their name for each of ours."""
        return {ours: x for each in self.bound for ours, x in each.names.items()}

    def _values_of(self, site: CallSite) -> dict[str, Any]:
        copied = site.real if self.is_in_place and site.cotangent is not None else ()
        texts = {name: f"{x}.clone()" if name in copied else x for name, x in site.tensors.items()}
        if self.hides_by_true and "attn_mask" in {*site.present} - {*site.real}:
            texts["attn_mask"] = "~attn_mask"
        unused = {x.name: None for x in self.op.inputs if x.is_extra and x.name not in site.present}
        return written_out(site) | {name: Variable(text) for name, text in texts.items()} | unused

    @property
    def draws_dropout(self) -> bool:
        return self.op.family is families.ATTENTION and "dropout_mask" not in self.names

    @property
    def may_not_train(self) -> bool:
        """Whether it has a mode, or an argument for one, in which dropout is rightly off."""
        theirs = {name for each in self.bound for name in each.parameters}
        modes = {*spellings("training", {}), "deterministic", "module"}
        return not isinstance(self, FunctionCallee) or bool(theirs & modes)

    def _settle(self, held: Mapping[str, Any], varied: Collection[str] = ()) -> Limits:
        """Checks the binding, and gives the limits that follow from it.

        `held` attributes have one value in the target, and the `varied` are set in another way.
        """
        op, names, held = self.op, self.names, {**held, **self.request.held}
        self._require_used()
        absent = {each.name for each in op.inputs if each.name not in names}
        if any(each.name in absent and not each.optional for each in op.inputs):
            wanted = f"{op.name}({', '.join(x.name for x in op.inputs if not x.optional)})"
            raise UsageError(f"{self.origin.name} cannot be called as {wanted}")
        if "dropout_p" in (*names, *held):  # then it draws the mask, if it does not take it
            absent -= {"dropout_mask"}
        for each in self.bound:
            require_complete(self.origin.name, each, op.name)
        if op.family is families.BATCH_NORM and "running_mean" in absent:
            held.setdefault("training", True)
        unnamed = [name for name in op.attributes if name not in (*names, *held, *varied)]
        for name in (x for x in unnamed if op.attributes[x].default is REQUIRED):
            raise UsageError(
                f"{op.name} has no default {name}, and {self.origin.name} names none; give the "
                f"value that it has built in with --set {name}=VALUE, or --map {name}=THEIRS"
            )
        passed = [(x, each.parameter(x)) for each in self.bound for x in each.names]
        needed = {name for name, each in passed if each.default is each.empty}
        aspects = aspects_of(op)
        whole = [x for x, each in passed if x in aspects and annotation_of(each) == "int"]
        whole += ["normalized_shape"] * ("normalized_shape" in unnamed)
        return replace(
            self.request.limits,
            held=held,
            defaulted=frozenset(unnamed) - {"normalized_shape"},
            absent=frozenset(absent),
            required=frozenset(each.name for each in op.inputs if each.name in needed),
            forms={name: (INTEGER,) for name in whole if name not in held},
        )

    def _require_used(self) -> None:
        theirs = [name for each in self.bound for name in each.parameters]
        ours = [each.name for each in self.op.parameters]
        require_known(f"{self.op.name} argument", self.request.renames, ours)
        for name, target in self.request.renames.items():
            if not self._is_mapped(name):
                raise unknown(f"argument of {self.origin.name}", target, theirs)
        for name in (x for x in self.request.extra if all(x not in y.extra for y in self.bound)):
            known = dict.fromkeys([*self.op.attributes, *theirs])
            raise unknown(f"argument of {self.origin.name}", name, known)

    def _is_mapped(self, name: str) -> bool:
        return self.names.get(name) == self.request.renames[name]


class FunctionCallee(Callee):
    """A function, a callable object, or a subclass of `torch.autograd.Function`."""

    def __init__(self, origin: Origin, request: OpRequest, convention: Convention) -> None:
        super().__init__(origin, request, convention)
        if is_subclass(origin.value, "torch.autograd", "Function"):
            self.library, self.name = "torch", f"{self.name}.apply"
            signature = _apply_signature(origin.value)
        elif origin.is_class:
            raise UsageError(
                f"the class {origin.name} is no torch.nn.Module, torch.autograd.Function, flax "
                "module or pytree; give a function or a callable instance"
            )
        else:
            signature = _function_signature(origin.value, self.op)
        self.bound = [bind_op_arguments(signature, request, self.op.inputs)]
        self.limits = self._settle({})

    def expression(self, site: CallSite) -> str:
        values = self._values_of(site)
        if site.cotangent is not None and self.vjp:
            for name in (x for x in site.extras if x in self.vjp.lacking):
                raise Refusal(f"{self.vjp.name} has no {self.names[name]}")
            return self.vjp.arguments.write(self.vjp.name, values, self.scope, site.cotangent_text)
        return self.bound[0].write(self.name, values, self.scope)


def first_bound(guesses: Iterable[Callable[[], Bound]]) -> Bound:
    """The first guess that raises no UsageError. If all do, the likeliest's error stands."""
    errors = []
    for guess in guesses:
        try:
            return guess()
        except UsageError as error:
            errors.append(error)
    raise errors[0]


def hold(scope: Scope, origin: Origin, taken: Container[str]) -> str:
    """Puts a user's object in the scope, under a name that hides no other."""
    name, lines = origin.name.replace(".", "_"), list(origin.imports)
    if name in RESERVED or name in taken:
        name = f"my_{name}"
    scope.hold(name, origin.value, lines + [f"{name} = {origin.name}"] * (name != origin.name))
    return name


def _apply_signature(function: Any) -> Sequence[Parameter]:
    """`apply` hands its arguments to `forward` by position, after a context in the older style."""
    has_context = function.setup_context is sys.modules["torch.autograd"].Function.setup_context
    listed = signature_of(function.forward) or []
    return [
        each.replace(kind=each.POSITIONAL_ONLY) if each.kind is each.POSITIONAL_OR_KEYWORD else each
        for each in listed[has_context and bool(named(listed[:1])) :]
    ]


def _function_signature(function: Any, op: OpSignature) -> Sequence[Parameter]:
    """A built-in publishes none. One of torch's has the op's; any other gets the inputs alone."""
    if (signature := signature_of(function)) is not None:
        return signature
    if not str(getattr(function, "__module__", "")).startswith("torch"):
        return [Parameter("args", Parameter.VAR_POSITIONAL)]
    return [
        each.replace(default=each.empty) if name in op.attributes else each
        for name, each in op.signature.parameters.items()
        if name not in NOT_IN_TORCH
    ]


def _has_backward(origin: Origin) -> bool:
    return callable(getattr(origin.value, "vjp", None)) or _sibling(origin) is not None


def find_vjp(callee: Callee) -> Backward | None:
    """Its `.vjp`, or else `<name>_vjp` in the same module."""
    function = callee.origin.value
    if callable(vjp := getattr(function, "vjp", None)):
        text = f"{callee.name}.vjp"
    elif sibling := _sibling(callee.origin):
        vjp, text = sibling.value, hold(callee.scope, sibling, callee.op.signature.parameters)
    else:
        return None
    if (signature := signature_of(vjp)) is None:
        return Backward(text, callee.bound[0])
    _require_order(text, [each.name for each in signature], callee.bound[0])
    taken = {each.name for each in signature}
    extra = [x.name for x in callee.op.parameters if x.is_extra and x.name in callee.names]
    takes_any = any(each.kind is each.VAR_KEYWORD for each in signature)
    lacking = [name for name in extra if callee.names[name] not in taken and not takes_any]
    return Backward(text, _arguments(text, signature, callee), lacking)


def _require_order(text: str, names: Sequence[str], function: OpArguments) -> None:
    """In another order, or with the output for the input, the shapes could well agree."""
    own = {name for name in names[1:] if name not in function.parameters}
    first = names[0] if names else None
    is_late = first in function.parameters or (first not in _COTANGENTS and own & _COTANGENTS)
    # One `y` in place of the one argument is the output.
    if is_late or own & _SAVED or (own == {"y"} and len(names) == 2):
        raise UsageError(f"{text} must take the cotangent, then the arguments of the function")


def _arguments(text: str, signature: Sequence[Parameter], callee: Callee) -> OpArguments:
    """The function's, with each that the VJP names written out, since its default may differ."""
    function, named = callee.bound[0], {each.name for each in signature[1:]}
    takes_any = any(each.kind is each.VAR_KEYWORD for each in signature)
    for ours, theirs in function.names.items():
        attribute = callee.op.attributes.get(ours)
        is_varied = attribute and not attribute.is_extra and ours not in callee.limits.held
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


def likely_libraries(origin: Origin) -> list[str]:
    """Those that its type, its annotations, its code and its module point to; then the others."""
    function = origin.value
    annotations = str(getattr(_plain(function), "__annotations__", ""))
    signs: list[set[str | None]] = [
        {_library_of(function), _library_of(_plain(function))},
        {name for name in LIBRARY_NAMES if f"{name}." in annotations},
        set(_used(function, _DEPTH)),
        {"numpy" if _has_backward(origin) else None},
        {_library_of(x) for x in getattr(_plain(function), "__globals__", {}).values()},
    ]
    pointed = [name for found in signs for name in LIBRARY_NAMES if name in found]
    return list(dict.fromkeys([*pointed, *(x for x in reversed(LIBRARY_NAMES) if find_spec(x))]))


def _library_of(value: Any) -> str | None:
    is_module = isinstance(value, ModuleType)
    homes = [value.__name__] if is_module else [type(value).__module__]
    if inspect.isroutine(value) or isinstance(value, type):
        homes.append(getattr(value, "__module__", ""))
    packages = (str(each).partition(".")[0] for each in homes)
    return next((_PACKAGES[each] for each in packages if each in _PACKAGES), None)


def _plain(function: Any) -> Any:
    """The Python function inside a partial, a decorator or a callable object."""
    if isinstance(function, partial):
        return _plain(function.func)
    function = inspect.unwrap(function)
    return function if inspect.isroutine(function) else type(function).__call__


def _used(function: Any, depth: int) -> Iterator[str | None]:
    """The libraries of the globals that its code names, and of those of the helpers it calls."""
    function = _plain(function)
    if not isinstance(code := getattr(function, "__code__", None), CodeType):
        return
    names = set(_names(code))
    yield from (_PACKAGES.get(name) for name in names)  # an import inside the function
    for value in (function.__globals__[name] for name in names & set(function.__globals__)):
        yield _library_of(value)
        if depth and inspect.isfunction(value):
            yield from _used(value, depth - 1)


def _names(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            yield from _names(inner)
