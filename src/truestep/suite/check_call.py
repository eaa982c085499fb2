"""`truestep.check_call`: runs a kernel once, and judges its outputs and its gradients."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from truestep.adapters.references.arguments import Arguments, Path, is_array, leaves
from truestep.adapters.references.op import Reference, is_reference, library_of, tracer_of
from truestep.core.attributes import at_least
from truestep.core.errors import UsageError
from truestep.core.op_table import get_op, with_outputs
from truestep.core.profiles import Profile
from truestep.core.schemes import is_scaled
from truestep.core.signatures import OpSignature
from truestep.judge.arrays import Array, is_real, same_values, to_numpy
from truestep.judge.results import Report, Result, environment
from truestep.suite.check_op import judge_call
from truestep.suite.referenced import Referenced
from truestep.suite.scaled.recorded import judge_scaled_call


def check_call(
    kernel: Callable[..., Any],
    op: str | OpSignature | Callable[..., Any],
    inputs: Sequence[Any],
    *,
    profile: Profile | str | None = None,
    seed: int = 0,
    **attributes: Any,
) -> Report:
    """Calls `kernel(*inputs, **attributes)`, and judges what it returns.

    `op` is a plain function or module that takes the same arguments, or a built-in op's name.
    In torch, the gradient of each input that requires one is judged too, and of each parameter
    that both modules have. In jax, that of each floating input is. `seed` draws the cotangent.
    """
    if not callable(kernel):
        raise UsageError(f"the kernel must be callable, not {type(kernel).__name__}")
    if is_scaled(op):
        result = judge_scaled_call(kernel, op, inputs, profile, attributes)
        return Report(results=[result], seed=seed, environment=environment())
    random = np.random.default_rng(at_least("the seed", seed, 0))
    arguments = Arguments(op if is_reference(op) else kernel, inputs, attributes)
    library = tracer_of(library_of(arguments.tensors))
    ours, theirs = library.parameters(op), library.parameters(kernel)
    shared = {x: each for x, each in ours.items() if x in theirs and theirs[x].shape == each.shape}
    reference = Reference(op, arguments, shared) if is_reference(op) else None
    # It is traced first, since the kernel may change a buffer that both read.
    before = reference.example if reference and reference.recorded else _copies(arguments.tensors)
    paths = list[Path]()

    def call(*tensors: Any) -> list[Any]:
        args, kwargs = arguments.filled(tensors)
        found = dict(leaves(kernel(*args, **kwargs)))
        paths[:] = found
        return list(found.values())

    tensors, pull = library.differentiated(call, arguments.tensors, [theirs[x] for x in shared])
    outputs = dict(zip(paths, _copies(tensors), strict=True))
    # An output that is marked as having no gradient gets no cotangent, unless all are so.
    is_seeded = [getattr(x, "requires_grad", True) for x in tensors]
    cotangents = {
        path: np.asarray(random.standard_normal(x.shape, np.float32), x.dtype)
        for (path, x), has_one in zip(outputs.items(), is_seeded, strict=True)
        if is_real(x) and (has_one or not any(is_seeded))
    }
    gradients = pull([cotangents.get(each) for each in paths]) if pull else None
    hazards = [
        f"the call overwrites {name}"
        for name, old, new in zip(arguments.names, before, arguments.tensors, strict=False)
        if not same_values(old, to_numpy(new, "an input"))
    ]

    def judged(outputs: dict[Path, Array], gradients: Sequence[Any] | None) -> list[Result]:
        if not reference:
            return _by_name(op, arguments, before, outputs, cotangents, gradients, profile)
        judge = Referenced(reference, outputs, profile)
        has_vjp = gradients and judge.has_their_form
        return [judge.forward(), *([judge.vjp(cotangents, gradients or ())] if has_vjp else [])]

    results = judged(outputs, gradients)
    # In jax a custom VJP has a forward of its own, and that is the one that training runs.
    again = _copies(getattr(pull, "outputs", ()))
    if results[0].verdict != "fail" and not all(map(same_values, outputs.values(), again)):
        (other,) = judged(dict(zip(paths, again, strict=True)), None)
        if other.verdict != "pass":
            results[0] = replace(other, notes=[*other.notes, "of the forward that jax.vjp runs"])
    notes = [
        f"not judged: the gradient of {x}, which the kernel lacks" for x in ours if x not in shared
    ]
    if any(x.__module__.startswith("flax") for x in type(op).__mro__):
        notes.append("not judged: the gradient of any tensor that the module holds")
    notes = notes if results[1:] else ["not judged: the gradients"]
    results[-1] = replace(results[-1], notes=[*results[-1].notes, *notes])
    results[0] = replace(results[0], hazards=[*results[0].hazards, *hazards])
    return Report(results=results, seed=seed, environment=environment())


def _copies(tensors: Sequence[Any]) -> list[Array]:
    """A kernel may overwrite its inputs, and its backward its outputs."""
    return [np.array(to_numpy(each, "a tensor")) for each in tensors]


def _by_name(
    op: Any,
    arguments: Arguments,
    before: Sequence[Array],
    outputs: dict[Path, Array],
    cotangents: dict[Path, Array],
    gradients: Sequence[Any] | None,
    profile: Profile | str | None,
) -> list[Result]:
    args, kwargs = arguments.filled(before)
    signature, kwargs = with_outputs(get_op(op), kwargs)
    # The inputs may come one after another, as `check_op` takes them, or else as torch does.
    are_inputs = all(x is None or is_array(x) for x in args) and not any(
        map(is_array, kwargs.values())
    )
    inputs, attributes = (args, kwargs) if are_inputs else signature.split(args, kwargs)
    inputs = signature.complete(inputs)
    judge = partial(
        judge_call,
        signature,
        inputs,
        profile=profile,
        attributes=attributes,
        given=arguments.tensors,
    )
    results = [judge(None, [*outputs.values()])]
    shapes = signature.output_shapes([getattr(x, "shape", None) for x in inputs], attributes)
    if gradients and shapes == tuple(each.shape for each in outputs.values()):
        seeds = signature.packed([cotangents.get(x, np.zeros_like(y)) for x, y in outputs.items()])
        by_input = dict(zip(map(id, before), gradients, strict=True))
        results.append(judge(seeds, [by_input.get(id(each)) for each in inputs]))
    return results
