"""A target in the suite, with the plain reference and one ordinary example in place of the name."""

import inspect

import numpy as np
import torch
from power.judging import unexplained

import truestep
from by_reference.plain import OPS
from truestep.adapters.references.torch import from_numpy
from truestep.core.op_table import get_op
from truestep.judge.arrays import to_numpy

_POSITIVE = {"log": 0, "sqrt": 0, "power": 0, "kl_div": 1, "binary_cross_entropy_with_logits": 1}


def _parameters(target):
    function = target.function
    return inspect.signature(function.apply if isinstance(function, type) else function).parameters


def options_of(target, call):
    """Those of `call`, and the target's own defaults."""
    known = get_op(target.op).resolve(call.attributes)
    own = (x for x in _parameters(target).values() if x.name in known and x.default is not x.empty)
    return {each.name: each.default for each in own} | dict(call.attributes)


def example_of(target, call):
    """Normal values, for the inputs that `call` has."""
    op, shapes = get_op(target.op), OPS[target.op][1]
    generator, dtype, found = torch.Generator().manual_seed(0), getattr(torch, target.dtype), []
    for at, (declared, given, shape) in enumerate(
        zip(op.inputs, call.inputs, shapes, strict=False)
    ):
        x = torch.randn(shape, generator=generator)
        if given is None:
            x = None
        elif declared.role == "index":
            x = torch.arange(len(x)) % 5
            x[1] = options_of(target, call).get("ignore_index", 4)
        elif declared.role == "mask":
            x = x > 0
        else:
            x = (x.sigmoid() if _POSITIVE.get(op.name) == at else x).to(dtype)
            x.requires_grad_(declared.role == "real")
        found.append(x)
    return found


def _in_torch(function):
    """A NumPy target and its VJP."""

    def arrays(tensors):
        return [to_numpy(each, "an input") for each in tensors]

    class Wrapped(torch.autograd.Function):
        @staticmethod
        def forward(context, options, *inputs):
            context.save_for_backward(*inputs)
            context.options = options
            return from_numpy(np.array(function(*arrays(inputs), **options)))

        @staticmethod
        def backward(context, u):
            found = function.vjp(*arrays([u, *context.saved_tensors]), **context.options)
            found = found if isinstance(found, tuple) else [found]
            return None, *(x if x is None else from_numpy(np.array(x)) for x in found)

    return lambda *inputs, **options: Wrapped.apply(options, *inputs)


def kernel_of(target):
    """It takes the reference's arguments."""
    function = target.function
    function = function.apply if isinstance(function, type) else function
    names = _parameters(target)
    is_numpy = hasattr(function, "vjp") or function.__name__ in (
        "one_pass_variance",
        "sum_in_storage",
    )
    called = _in_torch(function) if is_numpy else function

    def kernel(*inputs, **options):
        given = [each for each in inputs if each is not None]
        if "num_groups" in options:
            given.insert(1, options.pop("num_groups"))
        return called(*given, **{name: x for name, x in options.items() if name in names})

    return kernel


def rows_of(target, call):
    """`call` is one that the suite made by the op's name. It lends its attributes."""
    with unexplained():
        return truestep.check(
            kernel_of(target),
            op=OPS[target.op][0],
            example=example_of(target, call),
            options=options_of(target, call),
            profile=target.arguments.get("profile"),
            without="vjp" if target.variant == "forward" else None,
        ).results
