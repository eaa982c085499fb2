"""Gates, rope, group norm and the losses: right code passes, and each fault planted in it fails."""

import pytest
import torch
from planted_ops import _backward_of
from power.judging import unexplained
from torch.nn import functional

import truestep


def scaled_gradient(x, factor):
    return _backward_of(x, x * factor)


def widened(*tensors):
    return [x if x is None else x.float() for x in tensors]


def swiglu(fault):
    def kernel(gate, up=None, *, gate_half="first"):
        if up is None:
            is_first = (gate_half == "first") != (fault == "swapped halves")
            halves = gate.unflatten(-1, (-1, 2)).unbind(-1) if fault == "even and odd" else None
            gate, up = (halves or gate.tensor_split(2, -1))[:: 1 if is_first else -1]
        x = scaled_gradient(gate.float(), 1.05 if fault == "gradient 5% off" else 1)
        share = x.sigmoid().detach() if fault == "sigmoid held constant" else x.sigmoid()
        return (x * share).to(up.dtype) * up

    return kernel


def geglu(fault):
    def kernel(gate, up, approximate="none"):
        x = gate.float()
        active = functional.gelu(x, approximate="tanh" if fault == "tanh" else approximate)
        if fault == "tanh's slope":
            active = _backward_of(active, functional.gelu(x, approximate="tanh"))
        if fault == "sigmoid":
            active = x * (1.702 * x).sigmoid()
        factor = 1.05 if fault == "gradient 5% off" else 1
        return (active * scaled_gradient(up.float(), factor)).to(up.dtype)

    return kernel


def group_norm(fault):
    def kernel(input, num_groups, weight, bias, eps=1e-5):
        x, weight, bias = widened(input, weight, bias)
        x, width = x.unsqueeze(-1).flatten(2), x.shape[1] // num_groups
        if fault == "strided groups":
            x, axes = x.unflatten(1, (width, num_groups)), (1, 3)
        else:
            x, axes = x.unflatten(1, (num_groups, width)), (2, 3)
        centre = x.mean(axes, keepdim=True)
        x = x - (centre.detach() if fault == "mean held constant" else centre)
        count = width * x.shape[-1]
        variance = x.square().sum(axes, keepdim=True) / max(count - (fault == "unbiased"), 1)
        weight = scaled_gradient(weight, 1.05 if fault == "gradient 5% off" else 1)
        y = (x * (variance + eps).rsqrt()).flatten(1, 2) * weight[:, None] + bias[:, None]
        return y.view(input.shape).to(input.dtype)

    return kernel


def rope(fault):
    def kernel(input, cos, sin, interleaved=False):
        x, cos, sin = widened(input, cos, sin)
        x, rest = x.tensor_split([2 * cos.shape[-1]], -1)
        is_adjacent = interleaved != (fault == "wrong pairing")
        a, b = x.unflatten(-1, (-1, 2)).unbind(-1) if is_adjacent else x.tensor_split(2, -1)

        def turned(sin):
            pairs = [a * cos - b * sin, b * cos + a * sin]
            is_stacked = is_adjacent and fault != "written in halves"
            return torch.stack(pairs, -1).flatten(-2) if is_stacked else torch.cat(pairs, -1)

        y = _backward_of(turned(sin), turned(-sin if fault == "gradient turned forward" else sin))
        y = scaled_gradient(y, 1.05 if fault == "gradient 5% off" else 1)
        rest = scaled_gradient(rest, fault != "no gradient past the tables")
        return torch.cat([y, rest], -1).to(input.dtype)

    return kernel


def kl_div(fault):
    def kernel(input, target, *, reduction="mean", log_target=False):
        x, t = widened(input, target)
        x = scaled_gradient(x, 1.05 if fault == "gradient 5% off" else 1)
        if log_target:
            p = t.exp().detach() if fault == "p held constant" else t.exp()
            losses = p * (t - x)
        else:
            losses = (t * t.log() if fault == "NaN at p = 0" else t.xlogy(t)) - t * x
        if reduction == "batchmean" and fault != "mean for batchmean":
            losses = losses.sum() / (len(x) if x.ndim else 1)
        elif reduction != "none":
            losses = losses.sum() if reduction == "sum" else losses.mean()
        return losses.to(input.dtype)

    return kernel


def linear_cross_entropy(fault):
    def kernel(
        input, weight, target, bias=None, reduction="mean", ignore_index=-100, z_loss=0.0, softcap=0
    ):
        x, weight, bias = widened(input, weight, bias)
        weight = scaled_gradient(weight, 1.05 if fault == "gradient 5% off" else 1)
        logits = functional.linear(x, weight, bias).to(input.dtype).float()
        logits, labels = logits.view(-1, len(weight)), target.flatten()
        if softcap:
            capped = softcap * (logits / softcap).tanh()
            logits = _backward_of(capped, logits) if fault == "no slope of the cap" else capped
        counts, z = labels != ignore_index, z_loss * logits.logsumexp(1).square()
        z = z.detach() if fault == "no z-loss in the gradient" else z
        losses = functional.cross_entropy(logits, labels, None, None, ignore_index, None, "none")
        losses = losses + (z if fault == "z-loss of ignored rows" else z * counts)
        if reduction == "none":
            return losses.view(target.shape)
        count = len(labels) if fault == "mean counts ignored rows" else counts.sum()
        return losses.sum() / (count if reduction == "mean" else 1)

    return kernel


FAULTS = [
    (swiglu, "swapped halves", "forward", "bfloat16"),
    (swiglu, "even and odd", "forward", "bfloat16"),
    (swiglu, "sigmoid held constant", "vjp", "bfloat16"),
    (geglu, "tanh", "forward", "float32"),
    (geglu, "tanh's slope", "vjp", "float32"),
    (geglu, "sigmoid", "forward", "bfloat16"),
    (group_norm, "strided groups", "forward", "bfloat16"),
    (group_norm, "unbiased", "forward", "bfloat16"),
    (group_norm, "mean held constant", "vjp", "bfloat16"),
    (rope, "wrong pairing", "forward", "bfloat16"),
    (rope, "written in halves", "forward", "bfloat16"),
    (rope, "gradient turned forward", "vjp", "bfloat16"),
    (rope, "no gradient past the tables", "vjp", "bfloat16"),
    (kl_div, "mean for batchmean", "forward", "bfloat16"),
    (kl_div, "NaN at p = 0", "forward", "bfloat16"),
    (kl_div, "p held constant", "vjp", "bfloat16"),
    (linear_cross_entropy, "no z-loss in the gradient", "vjp", "bfloat16"),
    (linear_cross_entropy, "no slope of the cap", "vjp", "bfloat16"),
    (linear_cross_entropy, "z-loss of ignored rows", "forward", "bfloat16"),
    (linear_cross_entropy, "mean counts ignored rows", "forward", "bfloat16"),
]
KERNELS = list(dict.fromkeys(each[0] for each in FAULTS))
FAULTS += [(each, "gradient 5% off", "vjp", "bfloat16") for each in KERNELS]


def name_of(value):
    return getattr(value, "__name__", value)


def rows_of(kernel, fault, dtype, **more):
    with unexplained():
        return truestep.check(kernel(fault), op=kernel.__name__, dtype=dtype, **more).results


@pytest.mark.sampled(2)
@pytest.mark.parametrize("kernel", KERNELS, ids=name_of)
def test_without_its_fault_a_kernel_passes(kernel):
    assert [each.verdict for each in rows_of(kernel, None, "bfloat16", budget=0)] == ["pass"] * 2


@pytest.mark.sampled(2)
@pytest.mark.parametrize(("kernel", "fault", "variant", "dtype"), FAULTS, ids=name_of)
def test_the_suite_catches_a_fault(kernel, fault, variant, dtype):
    row = rows_of(kernel, fault, dtype, without="vjp" if variant == "forward" else None)[-1]
    assert (row.variant, row.verdict) == (variant, "fail")
    assert row.counterexample.got is not None  # a wrong value, and not an exception


def in_chunks(rows, accumulator):
    """As a fused kernel: both gradients are formed in the forward pass, for a cotangent of 1."""

    class Chunked(torch.autograd.Function):
        @staticmethod
        def forward(ctx, input, weight, target):
            count, loss = (target != -100).sum(), torch.zeros(())
            by_input, by_weight = [], torch.zeros_like(weight, dtype=accumulator)
            for x, labels in zip(input.split(rows), target.split(rows), strict=True):
                logits = (x.float() @ weight.float().T).to(x.dtype).float()
                loss += functional.cross_entropy(logits, labels, reduction="sum")
                gaps = logits.softmax(1) - (torch.arange(len(weight)) == labels[:, None]).float()
                stored = (gaps * (labels != -100)[:, None] / count).to(x.dtype).float()
                by_input.append(stored @ weight.float())
                by_weight += stored.T @ x.float()
            ctx.save_for_backward(torch.cat(by_input).to(x.dtype), by_weight.to(x.dtype))
            return (loss / count).to(x.dtype)

        @staticmethod
        def backward(ctx, cotangent):
            return *(cotangent * each for each in ctx.saved_tensors), None

    return Chunked


@pytest.mark.parametrize(
    ("dtype", "accumulator", "verdict"),
    [
        (torch.float16, torch.float32, "pass"),  # the stored gradients underflow
        (torch.bfloat16, torch.float32, "pass"),
        (torch.bfloat16, torch.bfloat16, "fail"),
    ],
)
def test_chunks_may_be_stored_in_16_bits_but_not_added_up_in_them(dtype, accumulator, verdict):
    generator = torch.Generator().manual_seed(0)
    x, weight = (torch.rand(rows, 4, generator=generator).to(dtype) for rows in (2048, 16))
    inputs = [x.requires_grad_(), weight.requires_grad_(), torch.arange(2048) % 2]
    scale = torch.tensor(1024, dtype=dtype)
    found = torch.autograd.grad(in_chunks(8, accumulator).apply(*inputs), inputs[:2], scale)
    with unexplained():
        report = truestep.check_vjp("linear_cross_entropy", inputs, scale, [*found, None, None])
    assert report.verdict == verdict
