"""One call of an op or of its VJP, and truestep's result for it."""

from typing import NamedTuple

import torch

import truestep

DTYPES = {name: getattr(torch, name) for name in ("float32", "float16", "bfloat16")}


class Call(NamedTuple):
    """Its results are a tuple: the output, or the gradient of each input that has one."""

    op: str
    inputs: tuple
    attributes: dict
    cotangent: torch.Tensor | None = None

    @property
    def dtype(self):
        return self.inputs[0].dtype

    def to(self, dtype):
        inputs = tuple(x.to(dtype) if x.is_floating_point() else x for x in self.inputs)
        cotangent = None if self.cotangent is None else self.cotangent.to(dtype)
        return self._replace(inputs=inputs, cotangent=cotangent)


def autograd(function, call):
    inputs = [x.detach().requires_grad_(x.is_floating_point()) for x in call.inputs]
    output = function(*inputs, **call.attributes)
    if call.cotangent is None:
        return (output.detach(),)
    return torch.autograd.grad(output, [x for x in inputs if x.requires_grad], call.cotangent)


def check(call, results, profile=None):
    settings = {"profile": profile, **call.attributes}
    if call.cotangent is None:
        report = truestep.check_op(call.op, call.inputs, *results, **settings)
    else:
        gradients = (*results, *[None] * (len(call.inputs) - len(results)))
        report = truestep.check_vjp(call.op, call.inputs, call.cotangent, gradients, **settings)
    (result,) = report.results
    return result


def errors(results, exact):
    """The rms and the largest error of each result, as two rows. A NaN is an infinite error."""
    gaps = [(x.double() - y).abs() for x, y in zip(results, exact, strict=True)]
    sizes = torch.tensor([[gap.square().mean().sqrt(), gap.max()] for gap in gaps], dtype=float)
    return sizes.nan_to_num(torch.inf, torch.inf).T


def excess(results, baseline, exact):
    """How many times the baseline's rms and largest error the worst of the results has."""
    ratios = errors(results, exact) / errors(baseline, exact)
    return ratios.nan_to_num(1, torch.inf).amax(1).tolist()
