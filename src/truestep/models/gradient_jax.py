"""Runs a JAX loss for a check of its gradients, on a pytree of parameters or on an nnx module."""

import sys
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import ClosedJaxpr, Jaxpr, Literal

from truestep.core.errors import TruestepError, UsageError, summarize
from truestep.judge.arrays import Array
from truestep.judge.results import Report
from truestep.models.gradient_noise import Gradient, nudges
from truestep.models.gradient_step import (
    DTYPES,
    Ranks,
    Step,
    StepOptions,
    narrowest_of,
    random_scale,
    rows_of,
)
from truestep.models.gradient_verdict import report_on

_CALLS = (
    "jit",
    "closed_call",
    "checkpoint",
    "remat2",
    "custom_jvp_call",
    "custom_vjp_call",
)
_CHOICES = ("top_k", "sort", "argmax", "argmin", "select_and_scatter_add", "ge", "gt", "le", "lt")
_RANDOM = (
    "the loss draws random numbers, as dropout does, and the step's draws cannot be repeated; make "
    "it deterministic for the step and the check, or give micro_batches=1 if its key is the step's"
)


def check_function(
    function: Any, batch: Any, params: Any, grads: Any, options: StepOptions
) -> Report:
    return report_on(JaxStep(function, batch, params, grads, options))


def _is_array(value: Any) -> bool:
    return isinstance(value, jax.Array | np.ndarray)


def _is_real(value: Any) -> bool:
    return str(getattr(value, "dtype", "")) in DTYPES


def _named(tree: Any) -> dict[str, Any]:
    """An nnx variable holds its array as `value`, which is no part of its name."""
    found = {}
    for path, leaf in jax.tree.leaves_with_path(tree):
        kept = path[:-1] if path and path[-1] == jax.tree_util.GetAttrKey("value") else path
        found[jax.tree_util.keystr(kept, simple=True, separator=".") or "params"] = leaf
    return found


def _functional(function: Any, params: Any) -> tuple[Callable[[Any, Any], Any], Any]:
    """The loss as a function of a pytree, and that pytree. An nnx module is only read."""
    nnx, linen = sys.modules.get("flax.nnx"), sys.modules.get("flax.linen")
    if not callable(function) or any(x and isinstance(function, x.Module) for x in (nnx, linen)):
        raise UsageError(
            f"pass the function loss_fn(params, batch) that you differentiate, not a "
            f"{type(function).__name__}; an nnx module goes in params"
        )
    if not (nnx and isinstance(params, nnx.Module)):
        return function, params
    graph, state = nnx.split(params)
    return lambda state, batch: function(nnx.merge(graph, state), batch), state


class JaxStep(Step):
    def __init__(
        self, function: Any, batch: Any, params: Any, grads: Any, options: StepOptions
    ) -> None:
        super().__init__(options, Ranks())
        self._function, tree = _functional(function, params)
        self._has_own_keys = tree is not params  # which the step has advanced
        self._held, self._structure, given = _named(tree), jax.tree.structure(tree), _named(grads)
        leaves, self._batch_structure = jax.tree.flatten(batch)
        if any(isinstance(x, jax.core.Tracer) for x in (*given.values(), *self._held.values())):
            raise UsageError("call check_gradients outside jit, on the gradients that it returns")
        given = {name: each for name, each in given.items() if _is_real(each)}
        if not given.keys() & self._held.keys():  # linen's variables hold them under "params"
            given = {f"params.{name}": each for name, each in given.items()}
        for name, each in given.items():
            if not _is_real(self._held.get(name)):
                raise UsageError(f"grads has {name}, which is no real array of params")
            if each.shape != (shape := self._held[name].shape):
                raise UsageError(f"the gradient of {name} has shape {each.shape}, not {shape}")
        if not given:
            raise UsageError("grads holds no real array")
        if rest := [name for name, x in self._held.items() if _is_real(x) and name not in given]:
            self.notes.append(
                f"{len(rest)} array(s) with no gradient, such as {rest[0]}, not judged"
            )
        self.names, self.shapes = list(given), [each.shape for each in given.values()]
        self.got = Gradient([np.asarray(each).reshape(-1) for each in given.values()])
        self._trained = [jnp.asarray(self._held[name]) for name in given]
        self.stores = [
            narrowest_of(grad.dtype, each.dtype, options.reduce_dtype)
            for grad, each in zip(given.values(), self._trained, strict=True)
        ]
        self._leaves, self._arrays = leaves, [jnp.asarray(x) for x in leaves if _is_array(x)]
        self._others = [x for name, x in self._held.items() if name not in given and _is_array(x)]
        self.rows = rows_of([each.shape for each in self._arrays])
        # XLA may skip roundings, and a step that is compiled in other pieces skips others.
        every_rounding = {"xla_allow_excess_precision": False}
        self._compiled = jax.jit(jax.grad(self._loss), compiler_options=every_rounding)

    def _loss(self, trained: Any, others: Any, arrays: Any, scale: Any) -> Any:
        own, others, arrays = (
            dict(zip(self.names, trained, strict=True)),
            iter(others),
            iter(arrays),
        )
        held = (
            own[name] if name in own else next(others) if _is_array(each) else each
            for name, each in self._held.items()
        )
        batch = (next(arrays) if _is_array(each) else each for each in self._leaves)
        value = self._function(
            jax.tree.unflatten(self._structure, held),
            jax.tree.unflatten(self._batch_structure, batch),
        )
        value = value[0] if isinstance(value, tuple) and value else value  # as with has_aux
        if getattr(value, "shape", None) != () or not _is_real(value):
            kind = f"shape {value.shape}" if hasattr(value, "shape") else type(value).__name__
            raise UsageError(f"the loss must be one real number, not {kind}")
        return value * scale

    def _gradient(self, grads: Sequence[Any], scale: float, is_clipped: bool = True) -> Gradient:
        parts = [np.asarray(each, np.float64).reshape(-1) / scale for each in grads]
        norm = float(np.sqrt(sum(np.einsum("i,i", each, each) for each in parts)))
        if is_clipped and self.options.max_norm is not None:
            norm = float(_own_norm(grads, scale))
        factor = self.clip_factor(norm) if is_clipped else 1
        return Gradient(parts if factor == 1 else [each * factor for each in parts], norm)

    def _run(self, trained: Sequence[Any], scale: float = 1.0) -> Gradient:
        scale *= self.options.loss_scale
        return self._gradient(self._compiled(trained, self._others, self._arrays, scale), scale)

    def first_run(self) -> Gradient:
        try:
            traced = self._compiled.trace(self._trained, self._others, self._arrays, 1.0)
        except TruestepError:
            raise
        except Exception as error:
            raise UsageError(f"under jit, the loss raised {summarize(error)}") from error
        self._program: Any = traced.jaxpr
        equations = list(_equations(self._program.jaxpr))
        dtypes = (getattr(x.aval, "dtype", "") for each in equations for x in each.outvars)
        self.narrowest = narrowest_of(self._trained[0].dtype, *dtypes)
        self.mixes_rows = any(map(_is_batch_norm, equations))
        self.has_choices = any(
            each.primitive.name in _CHOICES and _is_real(each.invars[0].aval) for each in equations
        )
        draws = any(
            each.primitive.name in ("random_bits", "rng_bit_generator") for each in equations
        )
        if draws and (self.options.micro_batches != 1 or self._has_own_keys):
            self.randomness = _RANDOM
        return self._run(self._trained)

    def true(self) -> Gradient:
        operands = jax.tree.leaves((self._trained, self._others, self._arrays, np.float32(1)))
        with jax.enable_x64(True):
            return self._gradient(jax.jit(partial(_in_float64, self._program))(*operands), 1)

    def nudged(self, rng: np.random.Generator, is_loud: bool) -> Gradient:
        moved = []
        for each in map(np.asarray, self._trained):
            changes = np.resize(nudges(each.size, self.narrowest, rng, is_loud), each.shape)
            moved.append((each + each * changes).astype(each.dtype))
        return self._run(moved, random_scale(rng))

    def of_rows(self, rows: Array) -> Gradient:
        arrays = [x[rows] if x.shape[:1] == (self.rows,) else x for x in self._arrays]
        scale = self.options.loss_scale
        return self._gradient(
            self._compiled(self._trained, self._others, arrays, scale), scale, False
        )


@jax.jit
def _own_norm(grads: Sequence[Any], scale: float) -> Any:
    """As optax has it: in the gradients' own dtypes, which has errors of its own."""
    return jnp.sqrt(sum(jnp.sum(jnp.square(each / scale)) for each in grads))


def _bodies(equation: Any) -> Iterator[Any]:
    for value in equation.params.values():
        for each in value if isinstance(value, tuple) else (value,):
            if isinstance(each, ClosedJaxpr | Jaxpr):
                yield each


def _equations(jaxpr: Any) -> Iterator[Any]:
    for each in jaxpr.eqns:
        yield each
        for body in _bodies(each):
            yield from _equations(getattr(body, "jaxpr", body))


def _is_batch_norm(equation: Any) -> bool:
    """Flax's norms share one function for their statistics. Only this one sums over the rows."""
    if equation.primitive.name != "reduce_sum" or 0 not in equation.params["axes"]:
        return False
    frames = getattr(equation.source_info.traceback, "frames", ())
    is_forward = "transpose" not in str(equation.source_info.name_stack)
    return is_forward and any(each.function_name.endswith("_compute_stats") for each in frames)


def _in_float64(program: Any, *operands: Any) -> list[Any]:
    """Evaluates a jaxpr, whatever dtypes it names."""
    jaxpr, constants = getattr(program, "jaxpr", program), getattr(program, "consts", ())
    values = dict(zip((*jaxpr.constvars, *jaxpr.invars), (*constants, *operands), strict=True))

    def read(each: Any) -> Any:
        is_literal = isinstance(each, Literal)
        value = each.val if is_literal else values[each]
        if _is_real(each.aval):
            return jnp.asarray(value, np.float64)
        return np.asarray(value, each.aval.dtype) if is_literal else value

    for each in jaxpr.eqns:
        values.update(zip(each.outvars, _applied(each, list(map(read, each.invars))), strict=True))
    return list(map(read, jaxpr.outvars))


def _applied(equation: Any, operands: list[Any]) -> Sequence[Any]:
    primitive, params, bodies = equation.primitive, equation.params, list(_bodies(equation))
    if primitive.name in _CALLS:
        return _in_float64(bodies[0], *operands)
    if primitive.name == "cond":
        branches = [partial(_in_float64, each) for each in bodies]
        return list(jax.lax.switch(operands[0], branches, *operands[1:]))
    if primitive.name == "scan":
        return _scanned(operands, **params)
    if primitive.name == "reduce_precision":  # checkpointing adds it to pin a rounding
        return operands
    if primitive.name == "scatter-add":
        options = {name: x for name, x in params.items() if not name.startswith("update_")}
        return [jax.lax.scatter_add(*operands, **options)]
    if bodies or primitive.name.startswith(("bitcast", "scatter")):  # its dtypes are built into it
        pairs = zip(operands, equation.invars, strict=True)
        operands = [x.astype(each.aval.dtype) if _is_real(x) else x for x, each in pairs]
    else:
        wide = np.dtype(np.float64)
        params = {
            k: wide if isinstance(x, np.dtype) and x.name in DTYPES else x
            for k, x in params.items()
        }
    found = primitive.bind(*operands, **params)
    return list(found) if primitive.multiple_results else [found]


def _scanned(
    operands: list[Any], *, jaxpr: Any, num_consts: int, num_carry: int, **params: Any
) -> list[Any]:
    def step(carry: Any, row: Any) -> Any:
        found = _in_float64(jaxpr, *operands[:num_consts], *carry, *row)
        return found[:num_carry], found[num_carry:]

    start, rows = operands[num_consts:][:num_carry], operands[num_consts + num_carry :]
    carry, stacked = jax.lax.scan(step, start, rows, params["length"], params["reverse"])
    return [*carry, *stacked]
