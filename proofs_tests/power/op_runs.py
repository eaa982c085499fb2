"""Calls an op: our array form, torch's own, or a torch function that is spelled out."""

import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from copy import deepcopy
from typing import Any
from unittest import mock

import torch

from power.trials import Outputs, Trial
from truestep.adapters.inputs.layouts import place
from truestep.adapters.torch import LIBRARY as TORCH
from truestep.adapters.torch import TorchOp
from truestep.core.signatures import OpSignature
from truestep.impl import ops
from truestep.judge.arrays import Array, to_numpy

Arrays = Sequence[Array | None]
Attributes = Mapping[str, Any]
# The output or, given a cotangent, each input's gradient.
Call = Callable[[Arrays, Array | None, Attributes], Arrays]


@contextmanager
def array_forms() -> Iterator[None]:
    """Inside, no op has a compiled kernel."""
    with mock.patch("truestep.impl.fused.table.fused_kernel", lambda call: None):
        yield


def run_call(call: Call, trial: Trial) -> Outputs:
    *inputs, cotangent = trial.arrays
    results = [*call(inputs, None, trial.options), *call(inputs, cotangent, trial.options)]
    names = ["output", *(f"gradient {at}" for at in range(len(results) - 1))]
    return {name: x for name, x in zip(names, results, strict=True) if x is not None}


def our_call(op: OpSignature) -> Call:
    def call(inputs: Arrays, cotangent: Array | None, attributes: Attributes) -> Arrays:
        keywords = op.keywords(deepcopy(inputs), attributes)  # a mutant may write to them
        if cotangent is None:
            return [getattr(ops, op.name)(**keywords)]
        return list(getattr(ops, f"{op.name}_vjp")(cotangent.copy(), **keywords))

    return call


def torchs_call(op: OpSignature) -> Call:
    target = TorchOp(op)

    def call(inputs: Arrays, cotangent: Array | None, attributes: Attributes) -> Arrays:
        *placed, seed = (None if each is None else place(each) for each in (*inputs, cotangent))
        return target.call(placed, seed, attributes)

    return call


def written_call(op: OpSignature, target: Any, built_in: Attributes) -> Call:
    """`target` takes the inputs that are present in order, and attributes by name."""
    is_class = isinstance(target, type)
    named = list(inspect.signature(target.forward if is_class else target).parameters)[is_class:]
    defaults = {name: each.default for name, each in op.attributes.items()}
    # A batch norm that takes no running statistics is in training.
    fixed = {k: x for k, x in {**defaults, "training": True, **built_in}.items() if k not in named}

    def call(inputs: Arrays, cotangent: Array | None, attributes: Attributes) -> Arrays:
        tensors = [None if each is None else TORCH.array(place(each)) for each in inputs]
        given = [each for each in tensors if each is not None]
        differs = any(x != fixed.get(name, x) for name, x in {**defaults, **attributes}.items())
        if differs or len(given) != len(set(named) - set(op.attributes)):
            raise NotImplementedError
        reals = [each.requires_grad_() for each in given if each.is_floating_point()]
        options = {name: x for name, x in attributes.items() if name in named}
        try:
            output = (target.apply if is_class else target)(*given, **options)
        except (RuntimeError, TypeError, IndexError) as error:  # a rank or a form that it lacks
            raise NotImplementedError from error
        if cotangent is not None:
            torch.autograd.backward(output, TORCH.array(place(cotangent)), inputs=reals)
        results = [output] if cotangent is None else [getattr(x, "grad", None) for x in tensors]
        return [None if each is None else to_numpy(each, "a result") for each in results]

    return call
