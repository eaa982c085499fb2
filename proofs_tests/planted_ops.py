"""Ops with one fault each, in the forward or in the VJP."""

import math

import numpy as np
import torch
from torch.nn import functional


def with_vjp(forward):
    """A NumPy target of this forward, and the decorated VJP."""

    def attach(vjp):
        def target(*inputs, **attributes):
            return forward(*inputs, **attributes)

        target.__wrapped__, target.__name__, target.vjp = forward, vjp.__name__, vjp
        return target

    return attach


def _softmax(x, axis=-1):
    e = np.exp(x - x.max(axis, keepdims=True))
    return e / e.sum(axis, keepdims=True)


def _unbroadcast(gradient, like):
    padded = (1,) * (np.ndim(gradient) - like.ndim) + like.shape
    axes = tuple(axis for axis, size in enumerate(padded) if size == 1)
    return np.sum(gradient, axes).reshape(like.shape)


def _backward_of(value, surrogate):
    """`value`, with the gradient of `surrogate`."""
    return _Swap.apply(value.detach(), surrogate)


class _Swap(torch.autograd.Function):
    @staticmethod
    def forward(context, value, surrogate):
        return value.clone()

    @staticmethod
    def backward(context, cotangent):
        return None, cotangent


@with_vjp(lambda x: x.max())
def ties_each_get_all(u, x):
    return u * (x == x.max())


@with_vjp(lambda a, b: np.maximum(a, b))
def ties_get_nothing(u, a, b):
    return _unbroadcast(u * (a > b), a), _unbroadcast(u * (b > a), b)


@with_vjp(lambda a, b: a**b)
def power_at_zero(u, a, b):
    by_a = np.where(b == 0, 0 * u, u * b * a ** (b - 1))
    return _unbroadcast(by_a, a), _unbroadcast(u * a**b * np.log(a), b)


@with_vjp(lambda index, weight: weight[index])
def repeated_indices_overwrite(u, index, weight):
    gradient = np.zeros_like(weight)
    gradient[index] += u
    return None, gradient


@with_vjp(lambda a, b: a * b)
def broadcast_ignores_cotangent(u, a, b):
    by_b = u * a if b.shape == u.shape else np.broadcast_to(a, u.shape)
    return _unbroadcast(u * b, a), _unbroadcast(by_b, b)


def _row_losses(logits, labels):
    shifted = logits - logits.max(1, keepdims=True)
    return np.log(np.exp(shifted).sum(1)) - shifted[np.arange(len(labels)), labels]


@with_vjp(_row_losses)
def first_rows_cotangent_for_all(u, logits, labels):
    gradient = _softmax(logits)
    gradient[np.arange(len(labels)), labels] -= 1
    return gradient * u[:1, None], None


def one_pass_variance(x, eps=1e-5):
    mean = x.mean(-1, keepdims=True)
    variance = np.maximum((x * x).mean(-1, keepdims=True) - mean * mean, 0)
    return (x - mean) / np.sqrt(variance + eps)


@with_vjp(_softmax)
def backward_without_the_shift(u, x, axis=-1):
    y = np.exp(x) / np.exp(x).sum(axis, keepdims=True)
    return y * (u - (u * y).sum(axis, keepdims=True))


def logsumexp_without_the_shift(x, dim=-1):
    return x.exp().sum(dim).log()


def logarithm_of_softmax(x, dim=-1):
    return x.softmax(dim).log()


def softplus_as_written(x):
    return torch.log(1 + x.exp())


def sigmoid_as_a_quotient_of_exponentials(x):
    return x.exp() / (1 + x.exp())


def tanh_gelu_for_the_exact_one(x):
    return functional.gelu(x, approximate="tanh")


def gelu_with_a_short_constant(x):
    return 0.5 * x * (1 + torch.tanh(0.7978 * (x + 0.044715 * x**3)))


def silu_without_the_gates_slope(x):
    return x * x.sigmoid().detach()


def unbiased_variance(x, eps=1e-5):
    return (x - x.mean(-1, keepdim=True)) * (x.var(-1, keepdim=True) + eps).rsqrt()


def eps_outside_the_root(x, eps):
    return x / (x.square().mean(-1, keepdim=True).sqrt() + eps)


def squares_in_float16(x, eps):
    return x * (x.square().mean(-1, keepdim=True) + eps).rsqrt()


def statistics_held_constant(x, eps=1e-5):
    axes = (0, *range(2, x.ndim))
    variance, mean = torch.var_mean(x.detach(), axes, correction=0, keepdim=True)
    return (x - mean) * (variance + eps).rsqrt()


def dropout_without_the_scale_in_backward(x, mask, p=0.5):
    return _backward_of(x * mask * (p < 1 and 1 / (1 - p)), x * mask)


def mask_from_the_last_key(q, k, v, is_causal=False):
    queries, keys = q.shape[-2], k.shape[-2]
    visible = torch.ones(queries, keys, dtype=torch.bool).tril(max(keys - queries, 0))
    return functional.scaled_dot_product_attention(q, k, v, visible if is_causal else None)


def scale_from_the_values(q, k, v):
    return functional.scaled_dot_product_attention(q, k, v, scale=1 / math.sqrt(v.shape[-1]))


def scale_off_by_a_hundredth(q, k, v):
    return functional.scaled_dot_product_attention(q, k, v, scale=1.01 / math.sqrt(q.shape[-1]))


def mean_counts_ignored_rows(logits, target, ignore_index=-100):
    return functional.cross_entropy(
        logits, target, ignore_index=ignore_index, reduction="none"
    ).mean()


def smoothing_over_the_other_classes(logits, target, label_smoothing=0.0):
    classes = logits.shape[logits.ndim > 1]
    smoothing = min(label_smoothing * classes / max(classes - 1, 1), 1.0)
    return functional.cross_entropy(logits, target, label_smoothing=smoothing)


def loss_of_the_sigmoid(x, target):
    return functional.binary_cross_entropy(x.sigmoid(), target)


def flipped_kernel_in_backward(x, weight):
    return _backward_of(functional.conv2d(x, weight), functional.conv2d(x, weight.flip(2, 3)))


def padded_with_zeros(x, kernel_size, stride=None, padding=0):
    rows, columns = (padding, padding) if isinstance(padding, int) else padding
    padded = functional.pad(x, (columns, columns, rows, rows))
    return functional.max_pool2d(padded, kernel_size, stride)


def padding_always_counted(x, kernel_size, stride=None, padding=0, count_include_pad=True):
    return functional.avg_pool2d(x, kernel_size, stride, padding)


def last_block_dropped(a, b):
    inner = a.shape[-1] if a.shape[-1] < 64 else a.shape[-1] // 64 * 64
    return a[..., :inner] @ (b[:inner] if b.ndim == 1 else b[..., :inner, :])


def only_the_first_block(x, eps):
    return x * (x[..., :4096].square().sum(-1, keepdim=True) / x.shape[-1] + eps).rsqrt()


def maximum_starts_at_zero(x, dim=-1):
    e = (x - x.amax(dim, keepdim=True).clamp(min=0)).exp()
    return e / e.sum(dim, keepdim=True)


def maximum_of_the_first_block(x):
    e = (x - x[..., :64].amax(-1, keepdim=True)).exp()
    return e / e.sum(-1, keepdim=True)


def mask_by_the_row_in_its_block(q, k, v, is_causal=False):
    visible = torch.arange(q.shape[-2])[:, None] % 32 >= torch.arange(k.shape[-2])
    return functional.scaled_dot_product_attention(q, k, v, visible if is_causal else None)


def eps_has_a_floor(x, eps=1e-5):
    return functional.layer_norm(x, x.shape[-1:], eps=max(eps, 1e-5))


def sum_in_storage(x):
    return np.cumsum(np.append(x, x.dtype.type(0)), dtype=x.dtype)[-1]


def running_maximum_of_masks(x):
    """While all that it has seen is −∞, it takes ∞ from ∞."""
    top, total = x[..., 0].detach(), 0
    for block in x.split(2, -1):
        new = torch.maximum(top, block.detach().amax(-1))
        top, total = new, total * (top - new).exp() + (block - new[..., None]).exp().sum(-1)
    return top + total.log()


def smoothing_by_zero(logits, labels, label_smoothing=0.0):
    """The mean of masked logits is −∞, and 0 times that is NaN."""
    picked, logsumexp = logits.gather(1, labels[:, None])[:, 0], logits.logsumexp(1)
    flat = label_smoothing * (logsumexp - logits.mean(1))
    return ((1 - label_smoothing) * (logsumexp - picked) + flat).mean()


_TANH = {"options": {"approximate": "tanh"}}
# In 16 bits, these faults are smaller than the rounding of intermediates that is admitted.
_IN_FLOAT32 = {"profile": "compute=float32"}
_UNREDUCED = {"options": {"reduction": "none"}, "rank": 2}

# (target, op, the row that fails, dtype, further arguments of `check`)
FAULTS = [
    (ties_each_get_all, "max", "vjp", "float32", {}),
    (ties_get_nothing, "maximum", "vjp", "float32", {}),
    (power_at_zero, "power", "vjp", "float32", {}),
    (repeated_indices_overwrite, "embedding", "vjp", "float32", {}),
    (broadcast_ignores_cotangent, "multiply", "vjp", "float32", {}),
    (first_rows_cotangent_for_all, "cross_entropy", "vjp", "float32", _UNREDUCED),
    (one_pass_variance, "layer_norm", "forward", "float32", {}),
    (backward_without_the_shift, "softmax", "vjp", "float32", {}),
    (logsumexp_without_the_shift, "logsumexp", "forward", "float64", {}),
    (logarithm_of_softmax, "log_softmax", "forward", "float32", {}),
    (softplus_as_written, "softplus", "forward", "float32", {}),
    (sigmoid_as_a_quotient_of_exponentials, "sigmoid", "forward", "float32", {}),
    (tanh_gelu_for_the_exact_one, "gelu", "forward", "float32", {}),
    (tanh_gelu_for_the_exact_one, "gelu", "forward", "bfloat16", _IN_FLOAT32),
    (gelu_with_a_short_constant, "gelu", "forward", "float32", _TANH),
    (silu_without_the_gates_slope, "silu", "vjp", "bfloat16", {}),
    (unbiased_variance, "layer_norm", "forward", "bfloat16", {}),
    (eps_outside_the_root, "rms_norm", "forward", "bfloat16", {}),
    (squares_in_float16, "rms_norm", "forward", "float16", {}),
    (statistics_held_constant, "batch_norm", "vjp", "float32", {}),
    (dropout_without_the_scale_in_backward, "dropout", "vjp", "bfloat16", {}),
    (mask_from_the_last_key, "attention", "forward", "float32", {}),
    (scale_from_the_values, "attention", "forward", "float32", {}),
    (scale_off_by_a_hundredth, "attention", "forward", "bfloat16", _IN_FLOAT32),
    (mean_counts_ignored_rows, "cross_entropy", "forward", "float32", {}),
    (smoothing_over_the_other_classes, "cross_entropy", "forward", "float32", {}),
    (loss_of_the_sigmoid, "bce_with_logits", "forward", "float32", {}),
    (flipped_kernel_in_backward, "conv2d", "vjp", "bfloat16", {}),
    (padded_with_zeros, "max_pool2d", "forward", "float32", {}),
    (padding_always_counted, "avg_pool2d", "forward", "bfloat16", {}),
    (last_block_dropped, "matmul", "forward", "float32", {}),
    (last_block_dropped, "matmul", "vjp", "float32", {}),
    (only_the_first_block, "rms_norm", "forward", "float32", {}),
    (maximum_starts_at_zero, "softmax", "forward", "float64", {}),
    (maximum_of_the_first_block, "softmax", "forward", "float32", {"options": {"dim": -1}}),
    (mask_by_the_row_in_its_block, "attention", "forward", "float32", {}),
    (eps_has_a_floor, "layer_norm", "forward", "bfloat16", {}),
    (sum_in_storage, "sum", "forward", "float16", {}),
    (running_maximum_of_masks, "logsumexp", "forward", "float32", {"options": {"dim": -1}}),
    (smoothing_by_zero, "cross_entropy", "forward", "float32", {"rank": 2}),
]
