"""Judges the samples of one operator, as they are and with their results made wrong."""

import re
import traceback
import warnings
from typing import NamedTuple

import torch
from torch.testing._internal.common_methods_invocations import op_db
from torch.utils._pytree import tree_leaves, tree_map_only

from truestep import check_call
from truestep.adapters.references.graph import Untraceable
from truestep.core.errors import UsageError, WorkLimitError

OPERATORS = {
    x.full_name: x for x in op_db if not x.name.startswith("jiterator")
}  # those need a GPU
DTYPES = ("float32", "bfloat16")
PHASES = ("forward", "vjp")
FAULT = 1.25
_UNSUITED = "must return a tensor of a floating dtype|must be a dense tensor|has dtype complex32"


class Outcome(NamedTuple):
    operator: str
    dtype: str
    sample: int
    phase: str
    verdict: str  # or "refused", or "error" for an exception that is no clear refusal
    reason: str
    planted: str | None = None  # after a pass, the verdict on results that are FAULT times as large
    widened: str | None = None  # after a failure, the verdict on torch's float32 kernel, rounded


def samples(operator, dtype, most):
    """At most so many, evenly spread. Empty ones are left out, as they have nothing to judge."""
    if dtype not in operator.supported_dtypes("cpu"):
        return []
    has_vjp = operator.supports_autograd and dtype in operator.supported_backward_dtypes("cpu")
    every = enumerate(operator.sample_inputs("cpu", dtype, requires_grad=has_vjp))
    calls = [(at, (each.input, each.args, each.kwargs)) for at, each in every]
    calls = [(at, call) for at, call in calls if all(x.numel() for x in _tensors(call))]
    count = min(most, len(calls))
    return [calls[(at + 1) * len(calls) // count - 1] for at in range(count)]


def outcomes(name, most):
    """The fault is planted until it has met a pass in each dtype and phase."""

    def function(x, args, kwargs):
        return OPERATORS[name](x, *args, **kwargs)

    found = []
    with warnings.catch_warnings(action="ignore"):
        for dtype in DTYPES:
            unplanted = {*PHASES}
            for at, call in samples(OPERATORS[name], getattr(torch, dtype), most):
                found += [Outcome(name, dtype, at, *x) for x in _judged(function, call, unplanted)]
    return found


def _judged(function, call, unplanted):
    def wrong(*call):
        return tree_map_only(torch.Tensor, _scaled, function(*call))

    def widened(*call):
        found = function(*_cast(call, torch.bfloat16, torch.float32))
        return _cast(found, torch.float32, torch.bfloat16)

    if not any(each.is_floating_point() for each in _tensors(call)):
        return [("forward", "refused", "no floating input or result")]
    try:
        nonzero = _nonzero_phases(function, call)
    except (RuntimeError, TypeError):  # torch does not run it here, or has no gradient for it
        return []
    try:
        results = check_call(function, function, call).results
        wanted = {each.variant for each in results if each.verdict == "pass"} & nonzero & unplanted
        faulty = check_call(wrong, function, call).results if wanted else []
        has_failed = any(each.verdict == "fail" for each in results)
        wide = check_call(widened, function, call).results if has_failed else []
    except (Untraceable, WorkLimitError) as error:
        return [("forward", "refused", str(error))]
    except Exception as error:
        if isinstance(error, UsageError) and re.search(_UNSUITED, str(error)):
            return [("forward", "refused", str(error))]
        return [("forward", "error", "".join(traceback.format_exception(error, limit=-4)))]
    unplanted -= wanted
    planted = {each.variant: each.verdict for each in faulty if each.variant in wanted}
    retried = {each.variant: each.verdict for each in wide}
    return [
        (x.variant, x.verdict, x.reason, planted.get(x.variant), retried.get(x.variant))
        for x in results
    ]


def _cast(tree, source, target):
    return tree_map_only(torch.Tensor, lambda x: x.to(target) if x.dtype == source else x, tree)


def _scaled(x):
    return x * FAULT if x.is_floating_point() else x


def _tensors(tree):
    return [each for each in tree_leaves(tree) if torch.is_tensor(each)]


def _copied(call):
    """A few operators write to their inputs."""

    def copy(x):
        return x.detach().clone().requires_grad_(x.requires_grad)

    return tree_map_only(torch.Tensor, copy, call)


def _nonzero_phases(function, call):
    """A multiple of zero is no fault."""
    call = _copied(call)
    outputs = [each for each in _tensors(function(*call)) if each.is_floating_point()]
    inputs, ends = ([x for x in each if x.requires_grad] for each in (_tensors(call), outputs))
    torch.manual_seed(0)
    seeds = [torch.randn_like(each) for each in ends]
    gradients = (
        torch.autograd.grad(ends, inputs, seeds, allow_unused=True) if ends and inputs else ()
    )
    return {
        phase
        for phase, found in zip(PHASES, (outputs, gradients), strict=True)
        if any(x.to_dense().nan_to_num(0, 0, 0).any() for x in _tensors(found))
    }
