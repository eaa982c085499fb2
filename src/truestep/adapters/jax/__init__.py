"""jax, on the CPU: its arrays, its ops with their gradients by `jax.vjp`, and its modules."""

import sys
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from functools import lru_cache, partial
from inspect import Parameter
from typing import Any

import jax
import numpy as np

from truestep.adapters.base import OpTarget, Results, require_hardware_format, require_own
from truestep.adapters.inputs.layouts import GuardedArray
from truestep.adapters.jax.ops import JaxOp
from truestep.adapters.libraries import Example, HeldTensors, Library, ModuleKind, Texts
from truestep.adapters.limits import Limits
from truestep.adapters.loading import is_subclass
from truestep.adapters.op_calls import WrittenCall
from truestep.adapters.transcript import Scope, Transcript, array_source, call_source, dict_source
from truestep.core.shapes import Shape
from truestep.core.signatures import OpSignature

_LEAVES = (
    "import jax",
    "import jax.numpy as jnp",
    "def named(path):\n"
    "    return jax.tree_util.keystr(path, simple=True, separator='.').removesuffix('.value')",
    "def is_real(x): return isinstance(x, jax.Array) and jnp.issubdtype(x.dtype, jnp.floating)",
)


class JaxLibrary(Library):
    name, has_ops = "jax", True
    features = frozenset({"frozen-inputs"})  # its arrays have no strides

    def __init__(self, jit: bool = True) -> None:
        self._jit = jit

    def __str__(self) -> str:
        return f"jax arrays, {'under' if self._jit else 'without'} jit"

    def array_types(self) -> tuple[type, ...]:
        return (jax.Array,)

    def array(self, placed: GuardedArray) -> Any:
        """To be called within `on_cpu`."""
        return jax.device_put(placed.array.copy())

    def source(self, placed: GuardedArray) -> str:
        dtype = placed.array.dtype.name
        return array_source(
            "jnp.array", placed.array, "int" if dtype == "int64" else f"jnp.{dtype}"
        )

    def imports(self) -> tuple[str, ...]:
        return ("import jax", "import jax.numpy as jnp")

    def preamble(self, dtypes: Collection[np.dtype[Any]]) -> Sequence[str]:
        is_wide = any(has_x64(each) for each in dtypes if each.kind not in "iub")
        return [*self.imports(), *['jax.config.update("jax_enable_x64", True)'] * is_wide]

    def op(self, op: OpSignature, limits: Limits) -> OpTarget:
        return JaxOp(op, limits)

    def op_lines(self, call: WrittenCall) -> list[str]:
        names = ", ".join(call.site.arrays)
        definition = "@jax.jit\n" * self._jit + f"def call({names}): return {_body(call)}"
        if call.site.cotangent is None:
            return [definition, call.results_line(f"call({names})")]
        return [definition, f"grads = call({names})", call.spread_line()]

    def run_op(self, call: WrittenCall, scope: Scope) -> Results:
        site, transcript = call.site, Transcript(self, scope)
        require_hardware_format(site.example, "jax")
        transcript.names["call"] = _defined(scope, tuple(site.arrays), _body(call), self._jit)
        with on_cpu(site.example.array.dtype):
            transcript.names |= {name: self.array(x) for name, x in site.arrays.items()}
            transcript.run(self.op_lines(call)[1])
        if site.cotangent is None:
            return call.results(transcript.names["results"], (jax.Array,))
        grads = transcript.names["grads"]
        return call.spread([require_own("a gradient", each, (jax.Array,)) for each in grads])

    def without_jit(self) -> Library | None:
        return JaxLibrary(jit=False) if self._jit else None

    def module_kind(self, kind: type) -> ModuleKind | None:
        if is_subclass(kind, "flax.linen", "Module"):
            return _LinenModules()
        is_node = getattr(jax.tree_util, "is_tree_node", None)
        is_layer = "__call__" in dir(kind) and not issubclass(kind, partial)
        return _PytreeModules() if is_node and is_node(kind) and is_layer else None


LIBRARY = JaxLibrary()


def has_x64(dtype: np.dtype[Any]) -> bool:
    """Only where needed or asked for: it would turn a target's `jnp.ones(n)` into float64."""
    return dtype.itemsize == 8 or bool(jax.config.jax_enable_x64)  # type: ignore[attr-defined]


@contextmanager
def on_cpu(dtype: np.dtype[Any]) -> Iterator[None]:
    with jax.enable_x64(has_x64(dtype)), jax.default_device(jax.devices("cpu")[0]):
        yield


def awaited(function: Callable[..., Any], jit: bool) -> Callable[..., Any]:
    """The function, compiled if `jit`. A call waits for its results, and so raises its errors."""
    if jit:
        # Splitting the code of so small a program among threads only costs time.
        function = jax.jit(function, compiler_options={"xla_cpu_parallel_codegen_split_count": 1})
    return lambda *given: jax.block_until_ready(function(*given))  # type: ignore[no-untyped-call]


def _body(call: WrittenCall) -> str:
    if call.site.cotangent is None:
        return call.expression
    names = ", ".join(call.wanted)
    outputs = f"tuple({call.expression})" if call.site.op.outputs[1:] else call.expression
    return f"jax.vjp(lambda {names}: {outputs}, {names})[1]({call.site.cotangent_text})"


# jax keeps the compiled code of a function for as long as the function lives.
@lru_cache(maxsize=64)
def _defined(scope: Scope, names: tuple[str, ...], body: str, jit: bool) -> Callable[..., Any]:
    return awaited(Transcript(LIBRARY, scope).function(names, body), jit)


class _JaxModules(ModuleKind):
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
        return None if dtype is None else str(jax.numpy.dtype(dtype))


def _leaves(tree: Any, scope: Scope) -> dict[str, Shape]:
    text = "{named(p): x.shape for p, x in jax.tree.leaves_with_path(tree) if is_real(x)}"
    shapes: dict[str, Shape] = scope.function(["tree"], text)(tree)
    return shapes


class _PytreeModules(_JaxModules):
    """A callable pytree whose leaves are its tensors, as in `flax.nnx` and Equinox."""

    lines = (
        *_LEAVES,
        "def cast(module, dtype):\n"
        "    return jax.tree.map(lambda x: x.astype(dtype) if is_real(x) else x, module)",
        "def holding(module, held):\n"
        "    return jax.tree.map_with_path(lambda path, x: held.get(named(path), x), module)",
    )

    def held(self, module: Any, scope: Scope, example: Example) -> HeldTensors:
        shapes = _leaves(module, scope)
        return HeldTensors(shapes, shapes)

    def call(self, module: str, held: Texts, positional: Sequence[str], named: Texts) -> str:
        return call_source(f"holding({module}, {dict_source(held)})", positional, named)

    def converted(self, module: str, dtype: str, training: bool | None) -> str:
        return f"cast({module}, jnp.{dtype})"


class _LinenModules(_JaxModules):
    """`flax.linen`: `init` makes the tensors, and `apply` takes them."""

    lines = (*_LEAVES, "from flax.traverse_util import unflatten_dict")

    def held(self, module: Any, scope: Scope, example: Example) -> HeldTensors:
        shapes = _leaves(example(partial(module.init, jax.random.key(0))), scope)
        return HeldTensors(shapes, [name for name in shapes if name.startswith("params.")])

    def call(self, module: str, held: Texts, positional: Sequence[str], named: Texts) -> str:
        variables = f"unflatten_dict({dict_source(held)}, '.')"
        named = {**named, "mutable": "True"}  # a batch norm updates its statistics
        return f"{call_source(f'{module}.apply', [variables, *positional], named)}[0]"

    def converted(self, module: str, dtype: str, training: bool | None) -> str:
        return module
