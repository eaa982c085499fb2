"""Calls on jax arrays, on the CPU, with their gradients by `jax.vjp`."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import lru_cache
from typing import Any

import jax
import numpy as np

from truestep.adapters.base import Results, require_hardware_format, require_own
from truestep.adapters.op_calls import Call, Library, Scope, Site
from truestep.adapters.transcript import jax_source
from truestep.adapters.watching import target_code


class JaxLibrary(Library):
    name = "jax"
    features = frozenset({"frozen-inputs"})  # its arrays have no strides

    def __init__(self, jit: bool = True) -> None:
        self._jit = jit

    def __str__(self) -> str:
        return f"jax arrays, {'under' if self._jit else 'without'} jit"

    def run(self, call: Call, scope: Scope) -> Results:
        site = call.site
        require_hardware_format(site.example, "jax")
        arguments = site.arrays
        function = _function(scope, tuple(arguments), _body(call), self._jit)
        with on_cpu(site.example.array.dtype):
            arrays = [jax.device_put(each.array.copy()) for each in arguments.values()]
            with target_code():
                result = function(*arrays)
                jax.block_until_ready(result)  # type: ignore[no-untyped-call]
        if site.cotangent is None:
            return [require_own("the result", result, (jax.Array,))]
        return call.spread([require_own("a gradient", each, (jax.Array,)) for each in result])

    def imports(self, site: Site) -> list[str]:
        return ["import jax", "import jax.numpy as jnp", *x64_lines(site.example.array.dtype)]

    def lines(self, call: Call) -> list[str]:
        arguments = call.site.arrays
        lines = [f"{name} = {jax_source(each)}" for name, each in arguments.items()]
        names = ", ".join(arguments)
        lines.append(f"def call({names}): return {_body(call)}")
        made = f"{'jax.jit(call)' if self._jit else 'call'}({names})"
        if call.site.cotangent is None:
            return [*lines, f"results = [{made}]"]
        return [*lines, *call.results_source(made)]


def has_x64(dtype: np.dtype[Any]) -> bool:
    """Only where needed or asked for: it would turn a target's `jnp.ones(n)` into float64."""
    return dtype.itemsize == 8 or bool(jax.config.jax_enable_x64)  # type: ignore[attr-defined]


def x64_lines(dtype: np.dtype[Any]) -> list[str]:
    return ['jax.config.update("jax_enable_x64", True)'] * has_x64(dtype)


@contextmanager
def on_cpu(dtype: np.dtype[Any]) -> Iterator[None]:
    with jax.enable_x64(has_x64(dtype)), jax.default_device(jax.devices("cpu")[0]):
        yield


def jitted(function: Callable[..., Any]) -> Callable[..., Any]:
    # Splitting the code of so small a program among threads only costs time.
    return jax.jit(function, compiler_options={"xla_cpu_parallel_codegen_split_count": 1})


def _body(call: Call) -> str:
    if call.site.cotangent is None:
        return call.expression
    names = ", ".join(call.wanted)
    return f"jax.vjp(lambda {names}: {call.expression}, {names})[1](cotangent)"


# jax keeps the compiled code of a function for as long as the function lives.
@lru_cache(maxsize=64)
def _function(scope: Scope, names: tuple[str, ...], body: str, jit: bool) -> Callable[..., Any]:
    scope.hold("jax", jax, ())
    function = scope.function(names, body)
    return jitted(function) if jit else function
