"""A test subject: a kernel, its plain reference, its inputs and its faults.

A kernel's `body(m, *inputs, **attributes)` gets a `Machine` and its inputs in float32 registers.
It returns its outputs and a backward function, which maps the cotangents of the floating outputs
to the gradients of the leading inputs. Each result is rounded once, when it is stored.
A fault named `narrow-*` keeps a value in the inputs' dtype, so it changes nothing in float32.
"""

import inspect
import math
import random
from collections.abc import Callable
from dataclasses import dataclass

import torch
from tiled import activations, data
from tiled.kernels.machine import Machine


def as_tuple(x):
    return x if isinstance(x, tuple) else (x,)


def _load(x):
    return x.detach().float() if x.is_floating_point() else x


class _Launch(torch.autograd.Function):
    @staticmethod
    def forward(ctx, kernel, fault, attributes, *inputs):
        switch = (fault or "").removesuffix("-in-backward")
        m = Machine(inputs[0].dtype, rows=32, columns=128, switch=switch)
        outputs, ctx.vjp = kernel.body(m, *map(_load, inputs), **attributes)
        ctx.dtypes, dtype = [x.dtype for x in inputs], kernel.output_dtype or m.dtype
        stored = tuple(
            y.to(dtype, copy=True) if y.is_floating_point() else y.clone()
            for y in as_tuple(outputs)
        )
        return stored if isinstance(outputs, tuple) else stored[0]

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx, *cotangents):
        floating = [_load(dy) for dy in cotangents if dy is not None and dy.is_floating_point()]
        gradients = as_tuple(ctx.vjp(*floating))
        stored = [dx.to(dtype, copy=True) for dx, dtype in zip(gradients, ctx.dtypes, strict=False)]
        return None, None, None, *stored, *[None] * (len(ctx.dtypes) - len(stored))


@dataclass(frozen=True, eq=False)
class Kernel:
    name: str
    body: Callable
    reference: Callable
    draw: Callable
    faults: tuple
    attributes: dict
    output_dtype: torch.dtype | None
    resembles: str

    @property
    def sizes(self):
        """The defaults of the sizes that `inputs` takes."""
        _, *sizes = inspect.signature(self.draw).parameters.values()
        return {size.name: size.default for size in sizes}

    def inputs(self, dtype, kind="normal", seed=0, **sizes):
        """`kind` is one of `data.KINDS`, or "activations" for a first input from distilgpt2."""
        if kind not in (*data.KINDS, "activations"):
            raise ValueError(f"no kind of data is called {kind!r}")
        first = True

        def normal(*shape):
            nonlocal first
            x = torch.randn(shape)
            if kind in data._EVERYWHERE:
                x = data._EVERYWHERE[kind](x)
            elif first and kind == "activations":
                matrix = math.prod(shape[:-1]), shape[-1]
                call = activations.draw(self.resembles, matrix, {}, False, random.Random(seed))
                x = call.inputs[0].reshape(shape)
            elif first:
                x = data._FIRST_INPUT[kind](x)
            first = False
            return x.requires_grad_()

        with torch.random.fork_rng(), torch.enable_grad():
            torch.manual_seed(seed)
            tensors = self.draw(normal, **sizes)
        return tuple(
            x.detach().to(dtype).requires_grad_(x.requires_grad) if x.is_floating_point() else x
            for x in tensors
        )

    def kernel(self, fault=None):
        if fault is not None and fault not in self.faults:
            raise ValueError(f"{self.name} has no fault called {fault!r}")
        signature = inspect.signature(getattr(self.reference, "forward", self.reference))

        def launch(*args, **kwargs):
            bound = signature.bind(*args, **kwargs)
            bound.apply_defaults()
            inputs = [x for x in bound.arguments.values() if torch.is_tensor(x)]
            attributes = {name: x for name, x in bound.arguments.items() if not torch.is_tensor(x)}
            return _Launch.apply(self, fault, attributes, *inputs)

        launch.__name__, launch.__signature__ = self.name, signature
        return launch


def subject(reference, draw, forward, backward, output_dtype=None, resembles="rms_norm", **values):
    """Makes a `Kernel` of a body. `forward` and `backward` name the faults of each pass.

    `draw(normal, **sizes)` makes the inputs, and whatever it derives from `normal` has a gradient.
    The first input `resembles` that of this op of `tiled.activations`. `values` are attributes.
    """
    faults = (*forward.split(), *(f"{name}-in-backward" for name in backward.split()))
    return lambda body: Kernel(
        body.__name__, body, reference, draw, faults, values, output_dtype, resembles
    )
