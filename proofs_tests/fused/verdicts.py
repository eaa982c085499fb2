"""truestep's verdict on one call of a fused kernel."""

from functools import cache
from unittest import mock

import torch
from power.judging import unexplained

import truestep
from fused.kernel import as_tuple
from truestep.judge import recorded_op


def _inputs(subject, dtype, kind="normal", seed=0, is_small=False):
    """A small call has at most 67 tokens, which pass a chunk of 64 and end in a partial one."""
    sizes = {x: min(n, 67) for x, n in subject.sizes.items() if is_small and x == "tokens"}
    return subject.inputs(dtype, kind, seed, **sizes)


def verdict_of(subject, fault, dtype, kind="normal", seed=0, is_small=False):
    inputs = _inputs(subject, dtype, kind, seed, is_small)
    kernel = subject.kernel(fault)
    return truestep.check_call(kernel, subject.reference, inputs, seed=seed, **subject.attributes)


def catcher_of(subject, fault, dtype):
    """Which first fails it: "one call", "the suite" from that call as its example, or "nothing"."""
    with (
        mock.patch.object(recorded_op, "locate", lambda *x: (x[-1], {"causes": []})),
        mock.patch.object(recorded_op, "_looser_profile", return_value=None),
    ):
        if verdict_of(subject, fault, dtype).verdict == "fail":
            return "one call"
    rows = zip(*(suite_of(subject, x, dtype).results for x in (fault, None)), strict=True)
    return "the suite" if any(x.verdict == "fail" != y.verdict for x, y in rows) else "nothing"


@cache
def suite_of(subject, fault, dtype):
    example = _inputs(subject, dtype, is_small=True)
    with unexplained():
        return truestep.check(
            subject.kernel(fault), op=subject.reference, example=example, options=subject.attributes
        )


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
