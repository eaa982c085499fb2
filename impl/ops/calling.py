"""Makes an op's two public functions from its array form. They check a call, and run its kernel."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from fractions import Fraction
from functools import wraps
from typing import Any, Concatenate, ParamSpec

import numpy as np

from truestep.core.errors import UsageError
from truestep.core.op_table import OPS, with_outputs
from truestep.core.signatures import OpSignature
from truestep.impl.devices import CPU, common_device, device_of
from truestep.impl.numbers import Array, float_array, not_an_array
from truestep.impl.ops.kernels import ARRAY_FORMS, KernelCall, Linearized, checked, kernel

Arguments = ParamSpec("Arguments")

Real = float | Fraction
Sizes = int | Sequence[int]
Gradients = tuple[Array | Any, ...]  # Any is None, spelt so that users need not rule it out


def op(form: Callable[Arguments, Linearized]) -> Callable[Arguments, Array]:
    """The public function of the op that `form` is named after."""
    ARRAY_FORMS[form.__name__] = form

    @wraps(form)
    def forward(*args: Any, **kwargs: Any) -> Any:
        signature, kwargs = with_outputs(OPS[form.__name__], kwargs)
        call, inputs = _read(signature, args, kwargs)
        with call.device.current():
            result = kernel(call).forward(*inputs)
            if signature.outputs[1:]:
                return result[..., :-1].copy(), result[..., -1].copy()
            return _owned(result, inputs)

    return _declared(forward, list(inspect.signature(form).parameters.values()), Array)


def vjp(forward: Callable[Arguments, Array]) -> Callable[Concatenate[Array, Arguments], Gradients]:
    """The VJP of a function that `op` made."""
    name = forward.__name__

    def backward(cotangent: Any = None, *args: Any, **kwargs: Any) -> Gradients:
        signature, kwargs = with_outputs(OPS[name], kwargs)
        given = zip(signature.cotangents, signature.per_output(cotangent, "cotangent"), strict=True)
        call, inputs = _read(signature, args, kwargs, **(cotangents := dict(given)))
        arrays = [_cotangent(call, *each) for each in cotangents.items()]
        outputs = signature.output_shapes(call.shapes, call.attributes)
        signature.check_cotangents([each.shape for each in arrays], outputs)
        running, results = kernel(call), list[Array | None]()
        with call.device.current():
            cotangent, *columns = arrays
            if columns:
                cotangent = np.concatenate([cotangent, *(x[..., None] for x in columns)], -1)
            running.forward(*inputs)
            for each in running.backward(cotangent, *inputs):
                taken = [cotangent, *inputs, *results]
                results.append(None if each is None else _owned(each, taken))
        return tuple(results[: signature.count_mentioned(inputs)])

    backward.__name__ = backward.__qualname__ = f"{name}_vjp"
    backward.__module__ = forward.__module__
    backward.__doc__ = f"The gradient of each input of `{name}`, or None where it has none."
    first = inspect.Parameter(
        "cotangent", inspect.Parameter.POSITIONAL_OR_KEYWORD, annotation=Array
    )
    return _declared(backward, [first, *inspect.signature(forward).parameters.values()], Gradients)


def _declared(
    function: Any, parameters: list[inspect.Parameter], returns: Any
) -> Callable[..., Any]:
    function.__signature__ = inspect.Signature(parameters, return_annotation=returns)
    function.__annotations__ = {**{x.name: x.annotation for x in parameters}, "return": returns}
    return function  # type: ignore[no-any-return]


def _read(
    op: OpSignature, args: Sequence[Any], kwargs: Mapping[str, Any], **cotangent: Any
) -> tuple[KernelCall, list[Array | None]]:
    """A checked call, and its inputs as plain arrays. That of a VJP comes with its cotangent."""
    given, attributes = op.split(args, kwargs)
    names = [each.name for each in op.declared(len(given))]
    for name, value in zip(names, given, strict=True):
        if value is not None and device_of(value) is None:
            raise not_an_array(value, f"{op.name}: {name}")
    try:
        device = common_device([*zip(names, given, strict=True), *cotangent.items()])
    except UsageError as error:
        raise UsageError(f"{op.name}{'_vjp' * bool(cotangent)}: {error}") from None
    shapes = [None if each is None else each.shape for each in given]
    booleans = [at for at, each in enumerate(given) if each is not None and each.dtype == bool]
    resolved, roles = op.resolve(attributes), op.roles(shapes, booleans)
    op.output_shape(shapes, resolved)
    reals: dict[str, Array] = {}
    for at, (name, role) in enumerate(zip(names, roles, strict=True)):
        if role in ("index", "mask"):
            # The kernel checks the range too, and a GPU is not to be waited for twice.
            if device is CPU or given[at].dtype != (bool if role == "mask" else np.int64):
                with device.current():
                    given[at] = checked(op, at, given[at], shapes, resolved)
        elif role is not None:
            given[at] = reals[name] = float_array(given[at], f"{op.name}: {name}")
    wanted = [bool(cotangent) and role == "real" for role in roles]
    return KernelCall(op, shapes, resolved, wanted, _common_dtype(op, reals), device), given


def _cotangent(call: KernelCall, name: str, given: Any) -> Array:
    array = float_array(given, f"{call.op.name}_vjp: {name}")
    if array.dtype != call.dtype:
        raise UsageError(
            f"{call.op.name}_vjp: {name} has dtype {array.dtype}, "
            f"but the result of {call.op.name} has {call.dtype}"
        )
    return array


def _common_dtype(op: OpSignature, reals: Mapping[str, Array]) -> np.dtype[Any]:
    (first, array), *others = reals.items()
    for name, other in others:
        if other.dtype != array.dtype:
            raise UsageError(
                f"{op.name}: {first} has dtype {array.dtype}, but {name} has {other.dtype}"
            )
    return array.dtype


def _owned(result: Array, taken: Sequence[Array | None]) -> Array:
    """`result` as a writable array that shares no memory with those in `taken`."""
    is_shared = any(x is result or np.may_share_memory(result, x) for x in taken if x is not None)
    # CuPy has no read-only arrays, so one that is broadcast is known by its strides.
    is_writable = result.flags.writeable if type(result) is np.ndarray else all(result.strides)
    return result if is_writable and not is_shared else result.copy()
