"""Traces a jax reference, by interpreting its jaxpr."""

import inspect
import sys
import traceback
import warnings
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from types import SimpleNamespace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import ClosedJaxpr, Jaxpr, Literal

from truestep.adapters.references import functions, graph, lax
from truestep.adapters.references.graph import Tensor, Untraceable
from truestep.adapters.references.recording import Pull, Recording, refusal
from truestep.core.errors import UsageError
from truestep.judge.arrays import Array, is_real, to_numpy

Value = Tensor | Array

_CALLS = ("jit", "closed_call", "checkpoint", "remat2", "custom_vmap_call")
_CUSTOM = ("custom_jvp_call", "custom_vjp_call")
# jax has no VJP for these, and they are how a kernel or a loop of unknown length is called.
_OPAQUE = ("pallas_call", "pure_callback", "io_callback", "ffi_call", "triton_kernel_call", "while")
_READS = (
    jax.errors.ConcretizationTypeError,
    jax.errors.TracerArrayConversionError,
    jax.errors.TracerIntegerConversionError,
    jax.errors.NonConcreteBooleanIndexError,
)


def from_numpy(values: Array, like: Any = None) -> Any:
    with jax.enable_x64(jax.config.jax_enable_x64 or values.dtype == np.float64):  # type: ignore[attr-defined]
        return jnp.array(values)


def trace(
    function: Callable[..., Sequence[Any]],
    inputs: Sequence[Value],
    tensors: Sequence[Any],
    recording: Recording,
) -> list[Value]:
    """`tensors` stand for the `inputs`. Integers keep their values, so Python may read them."""
    real = [at for at, each in enumerate(inputs) if isinstance(each, Tensor)]

    def staged(dtypes: Sequence[Any]) -> ClosedJaxpr:
        def call(*reals: Any) -> Sequence[Any]:  # new each time, since jax caches by function
            return function(
                *(dict(enumerate(tensors)) | dict(zip(real, reals, strict=True))).values()
            )

        with jax.enable_x64(jax.config.jax_enable_x64 or np.float64 in dtypes):  # type: ignore[attr-defined]
            return jax.make_jaxpr(call)(
                *map(jax.ShapeDtypeStruct, (inputs[at].shape for at in real), dtypes)
            )

    try:
        program = staged(own := [tensors[at].dtype for at in real])
    except _READS as error:
        frames = [*traceback.walk_tb(error.__traceback__)][::-1]
        found = refusal("a real value that Python or NumPy reads", frames, graph.Escaped)
        raise found.with_traceback(error.__traceback__) from None
    written = defaultdict[Hashable, set[float]](set)
    for wide in map(np.dtype, (np.float64, np.float32)):
        if not written and any(each.itemsize < wide.itemsize for each in own):
            with (
                suppress(Exception),
                warnings.catch_warnings(action="ignore"),
            ):  # it may fix a dtype
                for place, value in _literals(staged([wide] * len(real)).jaxpr):
                    written[place].add(value)
    return _Interpreter(recording, written).run(program, [inputs[at] for at in real])


def _bodies(equation: Any) -> Iterator[Jaxpr]:
    for each in equation.params.values():
        for inner in each if isinstance(each, tuple) else [each]:
            if isinstance(inner, Jaxpr | ClosedJaxpr):
                yield inner if isinstance(inner, Jaxpr) else inner.jaxpr


def _literals(jaxpr: Jaxpr) -> Iterator[tuple[Hashable, float]]:
    for equation in jaxpr.eqns:
        for at, each in enumerate(equation.invars):
            if isinstance(each, Literal) and _is_floating(each) and not np.shape(each.val):
                yield (equation.primitive.name, at), float(each.val)
        for body in _bodies(equation):
            yield from _literals(body)


def _is_floating(variable: Any) -> bool:
    return bool(jnp.issubdtype(getattr(variable.aval, "dtype", bool), jnp.floating))


class _Interpreter:
    """jax rounds a number in the source to the dtype that it meets, so 0.1 may arrive as 0.1001.

    `written` has the numbers of a trace on wider inputs, by primitive and place in it.
    """

    def __init__(self, recording: Recording, written: dict[Hashable, set[float]]) -> None:
        self._recording, self._written = recording, written
        self._constants: dict[int, Value] = {}

    def run(self, program: Any, operands: Sequence[Value]) -> list[Value]:
        jaxpr = getattr(program, "jaxpr", program)
        constants = map(self._constant, getattr(program, "consts", ()))
        values = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*constants, *operands], strict=True))

        def read(each: Any, place: Hashable = None) -> Value:
            return self._literal(each, place) if isinstance(each, Literal) else values[each]

        for equation in _needed(jaxpr):
            name = equation.primitive.name
            try:
                given = [read(each, (name, at)) for at, each in enumerate(equation.invars)]
                results = self._applied(equation, given)
                values |= zip(
                    equation.outvars, map(_fitted, results, equation.outvars), strict=True
                )
            except Untraceable as error:
                # The lines in one of jax's own functions are of the call that it was cached for.
                if str(error).startswith("cannot trace") or _is_jaxs(jaxpr):
                    raise
                raise refusal(error, _frames(equation)) from None
        return list(map(read, jaxpr.outvars))

    def _constant(self, value: Any) -> Value:
        if id(value) not in self._constants:
            if jnp.issubdtype(value.dtype, jax.dtypes.prng_key):
                raise Untraceable("random numbers")
            array = np.array(to_numpy(value, "a constant"))
            is_exact = array.dtype.kind in "biu"
            self._constants[id(value)] = array if is_exact else self._recording.constant(array)
        return self._constants[id(value)]

    def _literal(self, literal: Any, place: Hashable) -> Value:
        if np.shape(literal.val):
            return self._constant(literal.val)
        value = np.asarray(literal.val, literal.aval.dtype)
        if not _is_floating(literal):
            return value
        with np.errstate(over="ignore"):
            found = [x for x in self._written.get(place, ()) if np.array(x, value.dtype) == value]
        return graph.lift(found[0] if len(found) == 1 else value)

    def _applied(self, equation: Any, operands: list[Any]) -> Sequence[Any]:
        name, params = equation.primitive.name, equation.params
        if name in (*_CALLS, *_CUSTOM):
            body = next(params[key] for key in ("jaxpr", "call_jaxpr", "call") if key in params)
            own = getattr(body, "jaxpr", body)
            is_known = name in _CUSTOM and _is_jaxs(own) and all(map(_is_floating, own.invars))
            rule = lax.FUNCTIONS.get(own.debug_info.func_name) if is_known else None
            return [rule(*operands)] if rule else self.run(body, operands)
        if name in ("scan", "while", "cond"):
            return getattr(self, f"_{name}")(operands, **params)  # type: ignore[no-any-return]
        try:
            return self._plain(equation, operands)
        except Untraceable as error:
            raise Untraceable(f"{name} ({error})" if str(error) else name) from None

    def _plain(self, equation: Any, operands: list[Any]) -> Sequence[Any]:
        primitive, params, name = equation.primitive, equation.params, equation.primitive.name
        variables = [*equation.invars, *equation.outvars]
        if name.startswith(("random_", "threefry", "rng_")):
            raise Untraceable("random numbers")
        if any(jnp.issubdtype(each.aval.dtype, jnp.complexfloating) for each in variables):
            raise Untraceable("complex numbers")
        is_known = not any(isinstance(each, Tensor) for each in operands)
        if name in _OPAQUE or equation.effects:
            raise Untraceable("")
        if is_known and not any(map(_is_floating, variables)) and name != "broadcast_in_dim":
            results = _evaluated(primitive, operands, params)
        elif name in lax.MOVES:
            results = _moved(primitive, operands, params)
        else:
            results = self._by_rule(equation, operands)
        return results if primitive.multiple_results else [results]

    def _by_rule(self, equation: Any, operands: list[Any]) -> Any:
        name, dtypes = equation.primitive.name, [each.aval.dtype for each in equation.invars]
        if (rule := lax.RULES.get(name)) is None:
            raise Untraceable("")
        if name in lax.NOT_ON_INTEGERS and jnp.issubdtype(dtypes[0], jnp.integer):
            raise Untraceable("on integers that real values decide")
        params = equation.params | {"operand_dtype": dtypes and dtypes[0]}
        named = {key: params[key] for key in _keywords(rule) if key in params}
        return rule(*[self._recording] * (name in lax.CHOICES), *operands, **named)

    def _scan(
        self,
        operands: list[Any],
        *,
        jaxpr: Any,
        length: int,
        num_consts: int,
        num_carry: int,
        reverse: bool,
        **_: Any,
    ) -> list[Any]:
        end = num_consts + num_carry
        held, carry, steps = operands[:num_consts], operands[num_consts:end], list[Any]()
        rows = [
            lax.RULES["unstack"](x, axis=0) if isinstance(x, Tensor) else x for x in operands[end:]
        ]
        for at in range(length)[:: -1 if reverse else 1]:
            results = self.run(jaxpr, [*held, *carry, *(each[at] for each in rows)])
            carry, steps = results[:num_carry], [*steps, results[num_carry:]]
        columns = zip(*steps[:: -1 if reverse else 1], strict=True)
        stacked = (
            map(functions.stack, columns) if length else [0] * len(jaxpr.out_avals[num_carry:])
        )
        return [*carry, *stacked]

    def _while(
        self,
        operands: list[Any],
        *,
        cond_jaxpr: Any,
        body_jaxpr: Any,
        cond_nconsts: int,
        body_nconsts: int,
    ) -> list[Any]:
        end = cond_nconsts + body_nconsts
        carry = operands[end:]
        while _decided(self.run(cond_jaxpr, [*operands[:cond_nconsts], *carry])[0]):
            carry = self.run(body_jaxpr, [*operands[cond_nconsts:end], *carry])
        return carry

    def _cond(self, operands: list[Any], *, branches: Any, **others: Any) -> list[Value]:
        if others.get("branches_platforms"):
            raise Untraceable("a branch for each platform")
        return self.run(branches[_decided(operands[0])], operands[1:])


def _decided(value: Value) -> int:
    if isinstance(value, Tensor) or value.shape:
        raise Untraceable("a branch or a loop that real values decide")
    return int(value)


def _needed(jaxpr: Jaxpr) -> list[Any]:
    """An unused argmax would count as a choice."""
    used, found = set(map(id, jaxpr.outvars)), []
    for equation in reversed(jaxpr.eqns):
        if used.intersection(map(id, equation.outvars)):
            used.update(map(id, equation.invars))
            found.append(equation)
    return found[::-1]


def _fitted(value: Any, variable: Any) -> Value:
    """A floating value is a tensor, and an integer is an array if it is known."""
    aval = variable.aval
    if isinstance(value, Tensor) or _is_floating(variable):
        value = graph.spread(graph.lift(value), aval.shape)
        if _is_floating(variable) or (known := graph.values_of(graph.unspread(value))) is None:
            return value  # type: ignore[no-any-return]
        value = known
    return np.broadcast_to(np.asarray(value, aval.dtype), aval.shape)


def _evaluated(primitive: Any, operands: Sequence[Array], params: dict[str, Any]) -> Any:
    with jax.enable_x64(True):  # so that each operand keeps its dtype
        return primitive.bind(*map(jnp.asarray, operands), **params)


def _moved(primitive: Any, operands: list[Any], params: dict[str, Any]) -> Tensor:
    """It is run on the numbers of the elements, to see where each goes."""
    places = lax.MOVES[primitive.name] or range(len(operands))
    sources = [graph.lift(operands[at]) for at in places]
    if (fill := params.get("fill_value")) is not None:
        params = params | {"fill_value": 1 + sum(each.size for each in sources)}
        sources.append(graph.lift(np.asarray(fill)))
    numbers = dict(zip(places, graph.numbered(sources), strict=False))
    given = [
        numbers[at] if at in numbers else functions.known_index(x) for at, x in enumerate(operands)
    ]
    return graph.moved(sources, _evaluated(primitive, given, params))


@cache
def _keywords(rule: Callable[..., Any]) -> list[str]:
    parameters = inspect.signature(rule).parameters.values()
    return [each.name for each in parameters if each.kind is each.KEYWORD_ONLY]


def _is_jaxs(jaxpr: Jaxpr) -> bool:
    return (jaxpr.debug_info.func_filename or "").startswith(jax.__path__[0])


def _frames(equation: Any) -> list[tuple[Any, int]]:
    """jax keeps the code of each frame that made an equation, but not its module."""
    spaces = (getattr(each, "__dict__", {}) for each in list(sys.modules.values()))
    by_file = {each.get("__file__"): each for each in spaces}
    stack = equation.source_info.traceback
    return [
        (
            SimpleNamespace(
                f_globals=by_file.get(each.file_name, {}),
                f_code=SimpleNamespace(co_filename=each.file_name, co_name=each.function_name),
            ),
            each.line_num,
        )
        for each in (stack.frames if stack else ())
    ]


def parameters(reference: Any) -> dict[str, Any]:
    """None: in jax they are arguments, and what a module holds is a constant."""
    return {}


def differentiated(
    function: Callable[..., Sequence[Any]], tensors: Sequence[Any], held: Sequence[Any]
) -> tuple[Sequence[Any], Pull | None]:
    """The outputs, and their VJP by each floating tensor."""
    real = {at: x for at, x in enumerate(tensors) if is_real(x)}
    if any(x.dtype != jax.dtypes.canonicalize_dtype(x.dtype) for x in real.values()):
        raise UsageError(
            "jax would narrow a float64 input to float32; set jax_enable_x64, or cast it first"
        )
    return function(*tensors), _Pull(function, tensors, real) if real else None


@dataclass(eq=False)
class _Pull:
    """It gives no gradients if jax has none. `outputs` are those of the forward that it ran."""

    function: Callable[..., Sequence[Any]]
    tensors: Sequence[Any]
    real: dict[int, Any]
    outputs: Sequence[Any] = ()

    def _call(self, real: dict[int, Any]) -> tuple[dict[int, Any], list[Any]]:
        results = self.function(*(dict(enumerate(self.tensors)) | real).values())
        return {at: each for at, each in enumerate(results) if is_real(each)}, [*results]

    def __call__(self, cotangents: Sequence[Array | None]) -> list[Any]:
        try:
            results, back, self.outputs = jax.vjp(self._call, self.real, has_aux=True)
            (found,) = back({at: jnp.asarray(cotangents[at], y.dtype) for at, y in results.items()})
        except Exception as error:
            if not self.outputs and isinstance(error, _READS):  # the kernel is not written in jax
                return []
            with suppress(*_READS):
                if _lacks_a_vjp(jax.make_jaxpr(self._call)(self.real).jaxpr):
                    return []
            raise
        return [found.get(at) for at in range(len(self.tensors))]


def _lacks_a_vjp(jaxpr: Jaxpr) -> bool:
    """Whether a gradient would have to pass through a call that has no rule for it."""
    varying = {id(each) for each in jaxpr.invars if _is_floating(each)}
    for equation in jaxpr.eqns:
        name = equation.primitive.name
        if name != "stop_gradient" and varying.intersection(map(id, equation.invars)):
            if name in _OPAQUE or (
                name not in _CUSTOM and any(map(_lacks_a_vjp, _bodies(equation)))
            ):
                return True
            varying |= {id(each) for each in equation.outvars if _is_floating(each)}
    return False
