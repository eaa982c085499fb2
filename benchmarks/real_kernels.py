"""Prints the verdict of `check_call` on real kernels, against the plain function of each.

    python benchmarks/real_kernels.py GROUP [NAME ...] [DTYPE ...] [--verbose] [--wrong]

The groups are triton, liger, compile and pallas, and on a GPU also cublas, flash, scaled and aten.
The first two need triton, and liger-kernel. torch's kernels run on a GPU if there is one.
`--wrong` makes each result 5% too large, which must fail.
"""

import sys
import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np
import torch
from torch.nn import functional

import truestep

DTYPES = ("float32", "float16", "bfloat16")
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
# A name, the kernel, its reference or the name of its op, the inputs, and any attributes.
Cases = Iterator[tuple[Any, ...]]


def drawn(dtype: str, *shapes: tuple[int, ...], grad: bool = True) -> tuple[torch.Tensor, ...]:
    random = torch.Generator().manual_seed(0)
    values = (torch.randn(each, generator=random) for each in shapes)
    return tuple(each.to(DEVICE, getattr(torch, dtype)).requires_grad_(grad) for each in values)


def labels(count: int, classes: int) -> torch.Tensor:
    found = torch.randint(classes, (count,), generator=torch.Generator().manual_seed(0))
    return found.index_fill(0, torch.arange(0, count, 7), -100).to(DEVICE)


def softmax(x: Any) -> Any:
    return x.softmax(-1)


def layer_norm(x: Any, weight: Any, bias: Any) -> Any:
    return functional.layer_norm(x, weight.shape, weight, bias)


def rms_norm(x: Any, weight: Any) -> Any:
    wide = x.float()
    return weight * (wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + 1e-6)).to(x.dtype)


def group_norm(x: Any, weight: Any, bias: Any) -> Any:
    return functional.group_norm(x, 8, weight, bias)


def swiglu(gate: Any, up: Any) -> Any:
    return functional.silu(gate) * up


def geglu(gate: Any, up: Any) -> Any:
    return functional.gelu(gate, approximate="tanh") * up


def rope(query: Any, key: Any, cos: Any, sin: Any) -> Any:
    def turned(x: Any) -> Any:
        first, second = x.chunk(2, -1)
        return x * cos[:, None] + torch.cat([-second, first], -1) * sin[:, None]

    return turned(query), turned(key)


def rope_inputs(dtype: str) -> tuple[Any, ...]:
    angles = (torch.arange(128)[None, :, None] * 10000 ** -(torch.arange(32) / 32)).repeat(1, 1, 2)
    tables = (each.to(DEVICE, getattr(torch, dtype)) for each in (angles.cos(), angles.sin()))
    return *drawn(dtype, (1, 8, 128, 64), (1, 2, 128, 64)), *tables


def cross_entropy(logits: Any, target: Any) -> Any:
    return functional.cross_entropy(logits, target)


def linear_cross_entropy(x: Any, weight: Any, target: Any) -> Any:
    return functional.cross_entropy((x @ weight.T).float(), target)


def head_inputs(dtype: str) -> tuple[Any, ...]:
    x, weight = drawn(dtype, (64, 256), (2000, 256))
    return x, (weight / 16).detach().requires_grad_(), labels(64, 2000)


def attention(query: Any, key: Any, value: Any) -> Any:
    hidden = query.new_ones(query.shape[-2], key.shape[-2], dtype=torch.bool).triu(1)
    scores = query @ key.mT * query.shape[-1] ** -0.5
    return scores.masked_fill(hidden, -torch.inf).softmax(-1) @ value


def triton(dtype: str) -> Cases:
    import triton_kernels as ours

    yield "softmax", ours.softmax, softmax, drawn(dtype, (128, 3000), grad=False)
    inputs = drawn(dtype, (128, 2000), (2000,), (2000,))
    yield "layer_norm", ours.LayerNorm.apply, layer_norm, inputs
    yield "swiglu", ours.swiglu, swiglu, drawn(dtype, *[(128, 3000)] * 2, grad=False)
    inputs = drawn(dtype, (100, 4000), (4000, 130), grad=False)
    yield "matmul", ours.matmul, torch.matmul, inputs
    if dtype != "float32":
        yield "planted_narrow_sum", partial(ours.matmul, is_narrow=True), torch.matmul, inputs


def liger(dtype: str) -> Cases:
    import torch.distributed.tensor  # which liger-kernel takes to be loaded
    import triton_kernels  # noqa: F401
    from liger_kernel import ops

    def kl(log_q: Any, p: Any) -> Any:
        return functional.kl_div(log_q, p, reduction="batchmean")

    def jsd(log_q: Any, log_p: Any) -> Any:
        log_mean = ((log_p.exp() + log_q.exp()) / 2).log()
        return sum((x.exp() * (x - log_mean)).sum() for x in (log_p, log_q)) / 2 / len(log_p)

    def distributions(function: Callable[..., Any]) -> tuple[Any, Any]:
        first, second = drawn(dtype, *[(32, 4000)] * 2, grad=False)
        return first.log_softmax(-1).requires_grad_(), function(second, -1)

    def loss(function: Any, *others: Any) -> Callable[..., Any]:
        return lambda *inputs: function.apply(*inputs, *others)[0]

    rows, norm = (64, 3000), ((128, 2048), (2048,), (2048,))
    yield "swiglu", ops.LigerSiLUMulFunction.apply, swiglu, drawn(dtype, rows, rows)
    yield "geglu", ops.LigerGELUMulFunction.apply, geglu, drawn(dtype, rows, rows)
    yield "softmax", ops.LigerSoftmaxFunction.apply, softmax, drawn(dtype, rows)
    yield "rope", ops.LigerRopeFunction.apply, rope, rope_inputs(dtype)
    kernel = ops.LigerRMSNormFunction.apply
    yield "rms_norm", lambda *x: kernel(*x, 1e-6), rms_norm, drawn(dtype, *norm[:2])
    kernel = ops.LigerLayerNormFunction.apply
    yield "layer_norm", lambda *x: kernel(*x, 1e-5), layer_norm, drawn(dtype, *norm)
    if dtype != "bfloat16" or DEVICE == "cuda":  # which the interpreter cannot add atomically
        kernel, inputs = ops.LigerGroupNormFunction.apply, drawn(dtype, (4, 64, 256), (64,), (64,))
        yield "group_norm", lambda *x: kernel(*x, 64, 8, 1e-5), group_norm, inputs
    inputs = *drawn(dtype, (32, 32000)), labels(32, 32000)
    yield "cross_entropy", loss(ops.LigerCrossEntropyFunction, None), cross_entropy, inputs
    kernel = loss(ops.LigerFusedLinearCrossEntropyFunction)
    yield "linear_cross_entropy", kernel, linear_cross_entropy, head_inputs(dtype)
    yield "kl_div", ops.LigerKLDivLossFunction.apply, kl, distributions(torch.softmax)
    yield "jsd", ops.LigerJSDFunction.apply, jsd, distributions(torch.log_softmax)


def compiled(dtype: str) -> Cases:
    rows, norm = (128, 2048), ((512, 1024), (1024,), (1024,))
    for function, inputs in (
        (softmax, drawn(dtype, rows)),
        (swiglu, drawn(dtype, rows, rows)),
        (rms_norm, drawn(dtype, *norm[:2])),
        (layer_norm, drawn(dtype, *norm)),
        (rope, rope_inputs(dtype)),
        (linear_cross_entropy, head_inputs(dtype)),
        (attention, drawn(dtype, *[(1, 2, 256, 64)] * 3)),
    ):
        yield function.__name__, torch.compile(function, dynamic=False), function, inputs


def pallas(dtype: str) -> Cases:
    import jax
    import jax.numpy as jnp
    from jax.experimental.pallas import tpu
    from jax.experimental.pallas.ops.gpu import attention, decode_attention, layer_norm, rms_norm
    from jax.experimental.pallas.ops.gpu.softmax import softmax
    from jax.experimental.pallas.ops.tpu.flash_attention import flash_attention

    def arrays(*shapes: tuple[int, ...]) -> tuple[Any, ...]:
        random = np.random.default_rng(0)
        return tuple(jnp.asarray(random.normal(size=each), dtype) for each in shapes)

    def plain_rms_norm(x: Any, weight: Any, bias: Any) -> Any:
        return x * jax.lax.rsqrt(jnp.mean(x**2, -1, keepdims=True) + 1e-5) * weight + bias

    def plain_layer_norm(x: Any, weight: Any, bias: Any) -> Any:
        normal = (x - x.mean(-1, keepdims=True)) / jnp.sqrt(x.var(-1, keepdims=True) + 1e-5)
        return normal * weight + bias

    def on_a_tpu(*inputs: Any) -> Any:
        heads = (each.swapaxes(1, 2) for each in inputs)
        return flash_attention(*heads, causal=True, sm_scale=0.125).swapaxes(1, 2)

    def decoded(query: Any, key: Any, value: Any) -> Any:
        return jax.nn.dot_product_attention(query[:, None], key, value)[:, 0]

    causal = partial(jax.nn.dot_product_attention, is_causal=True, scale=0.125)
    yield "softmax", partial(softmax, interpret=True), jax.nn.softmax, arrays((64, 2000))
    inputs = arrays((2, 64, 1000), (1000,), (1000,))
    yield "layer_norm", partial(layer_norm.layer_norm, interpret=True), plain_layer_norm, inputs
    yield "rms_norm", partial(rms_norm.rms_norm, interpret=True), plain_rms_norm, inputs
    kernel = partial(attention.mha, segment_ids=None, sm_scale=0.125, causal=True, interpret=True)
    yield "mha", kernel, causal, arrays(*[(1, 256, 2, 64)] * 3)
    kernel = partial(decode_attention.gqa, k_splits=4, interpret=True)
    yield "decode_gqa", kernel, decoded, arrays((2, 8, 64), *[(2, 1024, 2, 64)] * 2)
    with tpu.force_tpu_interpret_mode():
        yield "tpu_flash_attention", on_a_tpu, causal, arrays(*[(1, 256, 2, 128)] * 3)


def cublas(dtype: str) -> Cases:
    """With torch's default flags. A long sum for a small result is where cuBLAS splits K."""
    for m, k, n in (512, 1024, 512), (16, 16384, 64), (128, 8192, 128), (1, 4096, 512):
        inputs = drawn(dtype, (m, k), (k, n))
        yield f"matmul_{m}x{k}x{n}", torch.matmul, torch.matmul, inputs
        inputs = tuple((x.detach().abs() / 4).requires_grad_() for x in inputs)
        yield f"positive_{m}x{k}x{n}", torch.matmul, torch.matmul, inputs
    for m, k, n in (8192, 64, 96), (333, 777, 555):
        inputs = drawn(dtype, (m, k), (n, k), (n,))
        yield f"linear_{m}x{k}x{n}", functional.linear, functional.linear, inputs
    yield "bmm", torch.bmm, torch.bmm, drawn(dtype, (8, 128, 512), (8, 512, 64))


def flash(dtype: str) -> Cases:
    from torch.nn.attention import SDPBackend, sdpa_kernel
    from torch.nn.attention.flex_attention import create_block_mask, flex_attention

    def using(backend: Any, plain: Callable[..., Any]) -> Callable[..., Any]:
        return sdpa_kernel(backend)(plain)

    full = functional.scaled_dot_product_attention
    causal, even = partial(full, is_causal=True), [(1, 2, 1024, 64)] * 3
    settings = {
        "causal": (causal, even),
        "peaked": (partial(causal, scale=0.5), even),
        "odd": (full, [(2, 2, 333, 128), *[(2, 2, 777, 128)] * 2]),
        "grouped": (partial(causal, enable_gqa=True), [(1, 4, 512, 64), *[(1, 2, 512, 64)] * 2]),
        "decoding": (full, [(2, 2, 1, 64), *[(2, 2, 4096, 64)] * 2]),
    }
    for name in ("efficient",) if dtype == "float32" else ("flash", "cudnn", "efficient"):
        backend = getattr(SDPBackend, f"{name.upper()}_ATTENTION")
        for setting, (plain, shapes) in settings.items():
            if (name, setting) not in (("efficient", "grouped"), ("cudnn", "decoding")):
                yield f"{name}_{setting}", using(backend, plain), plain, drawn(dtype, *shapes)
        if name != "flash":
            inputs = *drawn(dtype, *[(1, 2, 512, 64)] * 3), *drawn(dtype, (512, 512), grad=False)
            yield f"{name}_bias", using(backend, full), full, inputs
    mask = create_block_mask(lambda b, h, i, j: i >= j, None, None, 1024, 1024, DEVICE)
    kernel = partial(torch.compile(flex_attention, dynamic=False), block_mask=mask)
    yield "flex_causal", kernel, causal, drawn(dtype, *even)


def scaled(dtype: str) -> Cases:
    def quantized(x: torch.Tensor, rows: int, columns: int) -> tuple[Any, Any]:
        blocks = x.unflatten(1, (-1, columns)).unflatten(0, (-1, rows))
        scale = blocks.abs().amax((1, 3), keepdim=True) / 448
        return (blocks / scale).view_as(x).to(torch.float8_e4m3fn), scale[:, 0, :, 0].contiguous()

    def product(is_fast: bool, *inputs: Any) -> Any:
        return torch._scaled_mm(*inputs, out_dtype=getattr(torch, dtype), use_fast_accum=is_fast)

    for k in (512, 4096):
        a, b = drawn("float32", (256, k), (512, k), grad=False)
        for name, left, right in (
            ("tensorwise", a.shape, b.shape),
            ("rowwise", (1, k), (1, k)),
            ("blockwise", (1, 128), (128, 128)),
        ):
            (x, x_scale), (y, y_scale) = quantized(a, *left), quantized(b, *right)
            if name == "blockwise":  # cuBLAS takes these scales in column order
                x_scale = x_scale.T.contiguous().T
            inputs, scheme = (x, y.T, x_scale, y_scale.T), {"scheme": f"float8+{name}"}
            for is_fast in (False, True)[: 1 + (name != "blockwise")]:
                label = f"{name}_{k}{'_fast' * is_fast}"
                yield label, partial(product, is_fast), "scaled_matmul", inputs, scheme


def aten(dtype: str) -> Cases:
    def fused_rms_norm(x: Any, weight: Any) -> Any:
        return functional.rms_norm(x, weight.shape, weight, 1e-6)

    def batch_norm(x: Any, weight: Any, bias: Any) -> Any:
        return functional.batch_norm(x, None, None, weight, bias, training=True)

    def conv2d(x: Any, weight: Any, bias: Any) -> Any:
        return functional.conv2d(x, weight, bias, padding=1)

    def embedding(indices: Any, weight: Any) -> Any:
        return functional.embedding(indices, weight)

    rows, norm = (128, 4096), ((1024, 1024), (1024,), (1024,))
    images = (8, 32, 24, 24), (32,), (32,)
    for function, inputs in (
        (softmax, drawn(dtype, rows)),
        (geglu, drawn(dtype, rows, rows)),
        (swiglu, drawn(dtype, rows, rows)),
        (layer_norm, drawn(dtype, *norm)),
        (fused_rms_norm, drawn(dtype, *norm[:2])),
        (group_norm, drawn(dtype, *images)),
        (batch_norm, drawn(dtype, *images)),
        (conv2d, drawn(dtype, images[0], (32, 32, 3, 3), (32,))),
        (cross_entropy, (*drawn(dtype, (32, 32000)), labels(32, 32000))),
        (embedding, (labels(4096, 100).clamp(min=0), *drawn(dtype, (100, 256)))),
    ):
        yield function.__name__, function, function, inputs


GROUPS = {x.__name__: x for x in (triton, liger, pallas, cublas, flash, scaled, aten)}
GROUPS["compile"] = compiled


def too_large(kernel: Callable[..., Any], *inputs: Any) -> Any:
    result = kernel(*inputs)
    return tuple(x * 1.05 for x in result) if isinstance(result, tuple) else result * 1.05


def main(group: str, *words: str) -> None:
    names = {*words} - {*DTYPES, "--verbose", "--wrong"}
    for dtype in [each for each in DTYPES if each in words] or DTYPES:
        for name, kernel, reference, inputs, *attributes in GROUPS[group](dtype):
            if names and name not in names:
                continue
            start, label = time.perf_counter(), f"{name:26}{dtype:10}"
            kernel = partial(too_large, kernel) if "--wrong" in words else kernel
            try:
                report = truestep.check_call(kernel, reference, inputs, **dict(*attributes))
            except Exception as error:
                print(f"{label}raises {type(error).__name__}: {str(error)[:200]}", flush=True)
                continue
            verdicts = "".join(f"{x.variant}: {x.verdict:11}" for x in report.results)
            is_allowed = any("allow_" in x for each in report.results for x in each.hazards)
            seconds, flag = time.perf_counter() - start, "  by a flag of torch's" * is_allowed
            print(f"{label}{verdicts:37}{seconds:5.1f} s{flag}", flush=True)
            if "--verbose" in words and report.verdict != "pass":
                print(report)


if __name__ == "__main__":
    main(*sys.argv[1:])
