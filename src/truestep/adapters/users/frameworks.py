"""The kinds of module, and for each how to find its tensors and to call it with others."""

import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from inspect import Parameter
from typing import Any, NamedTuple

from truestep.adapters.devices import current_device
from truestep.adapters.loading import Origin, is_subclass
from truestep.adapters.op_calls import Scope
from truestep.adapters.transcript import call_source
from truestep.core.errors import UsageError
from truestep.core.shapes import Shape

Texts = Mapping[str, str]
# Calls a function with the arguments of a plain forward call.
Example = Callable[[Callable[..., Any]], Any]


class Held(NamedTuple):
    shapes: Mapping[str, Shape]  # of each tensor, by its dotted name
    parameters: Collection[str]


class Framework(ABC):
    """Its methods that return text write source, in which `lines` have been run."""

    library: str
    lines: Sequence[str]
    forward: str  # the method whose signature a call has
    modes: Sequence[str] = ()  # the attributes that `converted` sets

    @abstractmethod
    def held(self, module: Any, scope: Scope, example: Example) -> Held: ...

    @abstractmethod
    def call(self, module: str, held: Texts, positional: Sequence[str], named: Texts) -> str: ...

    @abstractmethod
    def converted(self, module: str, dtype: str, training: bool | None) -> str:
        """A module that is ours to change, in this format and mode."""

    def supplied(self, signature: Sequence[Parameter], dtype: str, scope: Scope) -> Texts:
        """The arguments of a constructor that only say how to fill its tensors."""
        return {}

    def building(self) -> AbstractContextManager[Any]:
        return nullcontext()

    def only_format(self, instance: Any) -> str | None:
        """The format that it computes in, whatever its tensors are."""
        return None


def _as_dict(texts: Texts) -> str:
    return f"{{{', '.join(f'{name!r}: {text}' for name, text in texts.items())}}}"


class TorchModules(Framework):
    library, forward = "torch", "forward"
    lines = ("import torch",)
    modes = ("training",)

    def held(self, module: Any, scope: Scope, example: Example) -> Held:
        parameters = dict(module.named_parameters())
        tensors = parameters | dict(module.named_buffers())
        if any(map(sys.modules["torch"].nn.parameter.is_lazy, tensors.values())):
            raise UsageError(
                f"{type(module).__name__} is lazy; give an instance that has been called"
            )
        return Held({name: tuple(x.shape) for name, x in tensors.items()}, parameters)

    def call(self, module: str, held: Texts, positional: Sequence[str], named: Texts) -> str:
        if not held:
            return call_source(module, positional, named)
        arguments = [module, _as_dict(held), f"({''.join(f'{x},' for x in positional)})"]
        arguments += [call_source("dict", [], named)] * bool(named)
        return call_source("torch.func.functional_call", arguments, {})

    def converted(self, module: str, dtype: str, training: bool | None) -> str:
        mode = "" if training is None else f".train({training})"
        return f"{module}.to({current_device()!r}, torch.{dtype}){mode}"

    def building(self) -> AbstractContextManager[Any]:
        return sys.modules["torch"].random.fork_rng(devices=[])  # type: ignore[no-any-return]


class _JaxModules(Framework):
    library, forward = "jax", "__call__"

    def supplied(self, signature: Sequence[Parameter], dtype: str, scope: Scope) -> Texts:
        is_needed = {each.name: each.default is each.empty for each in signature}
        formats = [name for name in ("param_dtype", "dtype") if name in is_needed][:1]
        found: dict[str, str] = dict.fromkeys(formats, f"jnp.{dtype}")
        if is_needed.get("key"):
            found["key"] = "jax.random.key(0)"
        if is_needed.get("rngs") and (nnx := sys.modules.get("flax.nnx")):
            scope.hold("nnx", nnx, ["from flax import nnx"])
            found["rngs"] = "nnx.Rngs(0)"
        return found

    def only_format(self, instance: Any) -> str | None:
        dtype = getattr(instance, "dtype", None)
        return None if dtype is None else str(sys.modules["jax"].numpy.dtype(dtype))


_LEAVES = (
    "import jax",
    "import jax.numpy as jnp",
    "def named(path):\n"
    "    return jax.tree_util.keystr(path, simple=True, separator='.').removesuffix('.value')",
    "def is_real(x): return isinstance(x, jax.Array) and jnp.issubdtype(x.dtype, jnp.floating)",
)


def _leaves(tree: Any, scope: Scope) -> dict[str, Shape]:
    text = "{named(p): x.shape for p, x in jax.tree.leaves_with_path(tree) if is_real(x)}"
    shapes: dict[str, Shape] = scope.function(["tree"], text)(tree)
    return shapes


class PytreeModules(_JaxModules):
    """A callable pytree whose leaves are its tensors, as in `flax.nnx` and Equinox."""

    lines = (
        *_LEAVES,
        "def cast(module, dtype):\n"
        "    return jax.tree.map(lambda x: x.astype(dtype) if is_real(x) else x, module)",
        "def holding(module, held):\n"
        "    return jax.tree.map_with_path(lambda path, x: held.get(named(path), x), module)",
    )

    def held(self, module: Any, scope: Scope, example: Example) -> Held:
        shapes = _leaves(module, scope)
        return Held(shapes, shapes)

    def call(self, module: str, held: Texts, positional: Sequence[str], named: Texts) -> str:
        return call_source(f"holding({module}, {_as_dict(held)})", positional, named)

    def converted(self, module: str, dtype: str, training: bool | None) -> str:
        return f"cast({module}, jnp.{dtype})"


class LinenModules(_JaxModules):
    """`flax.linen`: `init` makes the tensors, and `apply` takes them."""

    lines = (*_LEAVES, "from flax.traverse_util import unflatten_dict")

    def held(self, module: Any, scope: Scope, example: Example) -> Held:
        shapes = _leaves(example(partial(module.init, sys.modules["jax"].random.key(0))), scope)
        return Held(shapes, [name for name in shapes if name.startswith("params.")])

    def call(self, module: str, held: Texts, positional: Sequence[str], named: Texts) -> str:
        variables = f"unflatten_dict({_as_dict(held)}, '.')"
        named = {**named, "mutable": "True"}  # a batch norm updates its statistics
        return f"{call_source(f'{module}.apply', [variables, *positional], named)}[0]"

    def converted(self, module: str, dtype: str, training: bool | None) -> str:
        return module


def framework_of(origin: Origin) -> Framework | None:
    """None if the target is no module, as a class or an instance."""
    kind = origin.unwrapped if origin.is_class else type(origin.value)
    if is_subclass(kind, "torch.nn", "Module"):
        return TorchModules()
    if is_subclass(kind, "flax.linen", "Module"):
        return LinenModules()
    is_node = getattr(sys.modules.get("jax.tree_util"), "is_tree_node", None)
    is_layer = "__call__" in dir(kind) and not issubclass(kind, partial)
    return PytreeModules() if is_node and is_node(kind) and is_layer else None
