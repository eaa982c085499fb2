"""truestep's verdict on one call of a fused kernel."""

import torch

import truestep
from fused.kernel import as_tuple


def _inputs(subject, dtype, kind="normal", seed=0, is_small=False):
    """A small call has at most 67 tokens, which pass a chunk of 64 and end in a partial one."""
    sizes = {x: min(n, 67) for x, n in subject.sizes.items() if is_small and x == "tokens"}
    return subject.inputs(dtype, kind, seed, **sizes)


def verdict_of(subject, fault, dtype, kind="normal", seed=0, is_small=False):
    inputs = _inputs(subject, dtype, kind, seed, is_small)
    kernel = subject.kernel(fault)
    return truestep.check_call(kernel, subject.reference, inputs, seed=seed, **subject.attributes)


def is_fault(subject, fault, dtype):
    """Whether it changes any bit of the results in this format."""
    inputs, found = _inputs(subject, dtype), []
    for each in (None, fault):
        outputs = as_tuple(subject.kernel(each)(*inputs, **subject.attributes))
        reals, random = [y for y in outputs if y.requires_grad], torch.Generator().manual_seed(0)
        seeds = [torch.randn(y.shape, generator=random).to(y.dtype) for y in reals]
        wanted = [x for x in inputs if x.requires_grad]
        found.append([*outputs, *torch.autograd.grad(reals, wanted, seeds)])
    return not all(map(torch.equal, *found))
