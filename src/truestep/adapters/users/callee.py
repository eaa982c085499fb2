"""A user's function, bound to an op."""

import sys
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from inspect import Parameter
from typing import Any, NamedTuple, TypeVar

from truestep.adapters.forms import INTEGER, aspects_of
from truestep.adapters.limits import Limits
from truestep.adapters.loading import is_subclass
from truestep.adapters.op_request import OpRequest
from truestep.adapters.origin import Origin
from truestep.adapters.signatures import annotation_of, named, signature_of
from truestep.adapters.users.arguments import (
    Arguments,
    Variable,
    bind_arguments,
    require_complete,
)
from truestep.adapters.users.conventions import Convention
from truestep.adapters.written_op import Scope, Site, written_out
from truestep.core import families
from truestep.core.errors import UsageError, unknown
from truestep.core.signatures import REQUIRED, OpSignature

# Names that a call or its reproduction uses for something else.
_RESERVED = {"call", "copy", "cotangent", "grads", "jax", "jnp", "np", "output", "results", "torch"}

Bound = TypeVar("Bound")


class Backward(NamedTuple):
    name: str
    arguments: Arguments


class Callee:
    """What is common to a function and a module."""

    library: str | None = None  # if its type says so
    vjp: Backward | None = None  # a NumPy function's
    is_in_place = False  # it writes to a torch tensor, which autograd forbids on a leaf

    def __init__(self, origin: Origin, request: OpRequest, convention: Convention) -> None:
        self.origin, self.request, self.op = origin, request, request.op
        self.convention = convention
        self.scope = Scope()
        self.name = hold(self.scope, origin, self.op)
        self.bound: list[Arguments] = []
        self.limits = Limits()

    def expression(self, site: Site) -> str:
        raise NotImplementedError

    @property
    def names(self) -> dict[str, str]:
        """Their name for each of ours."""
        return {ours: x for each in self.bound for ours, x in each.names.items()}

    def _values_of(self, site: Site) -> dict[str, Any]:
        copied = site.real if self.is_in_place and site.cotangent is not None else ()
        texts = {name: f"{x}.clone()" if name in copied else x for name, x in site.tensors.items()}
        return written_out(site) | {name: Variable(text) for name, text in texts.items()}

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
        for name, target in self.request.renames.items():
            if name not in ours:
                raise unknown(f"{self.op.name} argument", name, ours)
            if not self._is_mapped(name):
                raise unknown(f"argument of {self.origin.name}", target, theirs)
        for name in self.request.extra:
            if not any(name in each.extra for each in self.bound):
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
        self.bound = [bind_arguments(signature, request, self.op.inputs)]
        self.limits = self._settle({})

    def expression(self, site: Site) -> str:
        values = self._values_of(site)
        if site.cotangent is not None and self.vjp:
            return self.vjp.arguments.write(self.vjp.name, values, self.scope, "cotangent")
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


def hold(scope: Scope, origin: Origin, op: OpSignature) -> str:
    """Puts a user's object in the scope, under a name that hides no other."""
    name, lines = origin.name.replace(".", "_"), list(origin.imports)
    if name in _RESERVED or name in op.signature.parameters:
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
    ]
