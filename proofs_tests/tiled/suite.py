"""`truestep.check` on a kernel, which chooses its own inputs."""

from functools import cache

import torch

import truestep
from tiled import kernels
from tiled.calls import Call

# A signature for each op, with the attributes that the kernels have.
_SIGNATURES = {
    "attention": lambda run: (
        lambda q, k, v, is_causal=False, scale=None: run(q, k, v, is_causal=is_causal, scale=scale)
    ),
    "matmul": lambda run: lambda a, b: run(a, b),
    "linear": lambda run: lambda x, weight, bias: run(x, weight, bias),
    "layer_norm": lambda run: lambda x, weight, bias, eps=1e-5: run(x, weight, bias, eps=eps),
    "rms_norm": lambda run: lambda x, weight, eps=1e-5: run(x, weight, eps=eps),
    **dict.fromkeys(("softmax", "log_softmax", "logsumexp"), lambda run: lambda x: run(x, dim=-1)),
    "cross_entropy": lambda run: (
        lambda x, target, reduction="mean", label_smoothing=0.0: run(
            x, target, reduction=reduction, label_smoothing=label_smoothing
        )
    ),
}


def _function(case, dtype, fault):
    def results(inputs, attributes, cotangent=None):
        is_at_fault = fault and case.backward == (cotangent is not None)
        switch = {"switch": fault.switch, "site": fault.site} if is_at_fault else {}
        call = Call(case.op, inputs, attributes, cotangent)
        return kernels.run(case.machine(dtype, **switch), call)

    class Kernel(torch.autograd.Function):
        @staticmethod
        def forward(context, attributes, *inputs):
            context.given = inputs, attributes
            return results(inputs, attributes)[0]

        @staticmethod
        def backward(context, cotangent):
            found = results(*context.given, cotangent)
            return None, *found, *[None] * (len(context.given[0]) - len(found))

    def run(*inputs, **attributes):
        is_soft = case.op == "cross_entropy" and inputs[1].is_floating_point()
        is_wide = case.op == "attention" and inputs[0].shape[-1] != inputs[2].shape[-1]
        if is_soft or is_wide or not all(each.numel() for each in inputs):
            raise NotImplementedError
        return Kernel.apply(attributes, *inputs)

    return _SIGNATURES[case.op](run)


def _verdict(case, dtype, fault, budget):
    report = truestep.check(
        _function(case, dtype, fault),
        op=case.op,
        dtype=str(dtype).removeprefix("torch."),
        options={"dim": -1} if case.op.endswith(("softmax", "logsumexp")) else {},
        rank=3 if case.op == "attention" else 2,
        library="torch",
        without=() if case.backward else "vjp",
        budget=budget,
    )
    return next(x for x in report.results if (x.variant == "vjp") == case.backward)


@cache
def of_correct(case, dtype):
    """The row's result for the kernel without a fault."""
    return _verdict(case, dtype, None, None)


def catches(fault, dtype):
    """Only a wrong value counts. The cases that a budget of 0 leaves are tried first."""
    found = (_verdict(fault.case, dtype, fault, each).counterexample for each in (0, None))
    return any(each and each.kind == "wrong value" for each in found)
