"""Plain jax functions as the specs of kernels."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from flax import linen
from jax import lax

import truestep
from truestep.adapters.references.arguments import Arguments
from truestep.adapters.references.idioms import recognised
from truestep.adapters.references.masks import Masks
from truestep.adapters.references.op import Reference
from truestep.core.errors import UsageError
from truestep.spec.arithmetic.expression import ordered

TABLE = np.random.default_rng(1).standard_normal((24, 16)).astype(np.float32)
LABELS = np.arange(24) * 5 % 16


def drawn(dtype=jnp.float32):
    return tuple(jnp.asarray(x, dtype) for x in np.random.default_rng(0).normal(size=(2, 24, 16)))


def heads(x, count=2):
    return x.reshape(1, 24, -1, 8)[:, :, :count]


def attention(x, y):
    scores = jnp.einsum("td,sd->ts", x, y) / jnp.sqrt(x.shape[-1])
    return jax.nn.softmax(jnp.where(jnp.tril(jnp.ones((24, 24), bool)), scores, -jnp.inf)) @ y


def grouped_attention(x, y, count=1):
    return jax.nn.dot_product_attention(heads(x), *[heads(y, count)] * 2, is_causal=True)


def flax_attention(x, y):
    mask = linen.make_causal_mask(np.ones((1, 24)))
    return linen.dot_product_attention(heads(x), heads(y), heads(y), mask=mask)


def flax_norm(module, x, y):
    names = {"scale": y[0], "bias": y[1]}
    return module.apply({"params": names}, x)


def rope(x, y):
    angles = jnp.arange(24)[:, None] * 10000.0 ** -(jnp.arange(8) / 8)
    first, second = jnp.split(x, 2, -1)
    cos, sin = jnp.cos(angles), jnp.sin(angles)
    return jnp.concatenate([first * cos - second * sin, second * cos + first * sin], -1)


def cross_entropy(x, y):
    return -jnp.take_along_axis(jax.nn.log_softmax(x), LABELS[:, None], 1)


def residual_block(x, y):
    images, filters = x.reshape(2, 8, 6, 4), y[:9].reshape(3, 3, 4, 4)
    layout = "NHWC", "HWIO", "NHWC"
    found = lax.conv_general_dilated(images, filters, (2, 2), "SAME", dimension_numbers=layout)
    return found + linen.max_pool(images, (3, 3), (2, 2), "SAME")


def scanned(x, y):
    def step(state, row):
        state = state * jax.nn.sigmoid(row[1]) + row[0]
        return state, state

    return lax.scan(step, jnp.zeros(16, x.dtype), (x[:5], y[:5]), reverse=True)[1]


def looped(x, y):
    def step(at, out):
        row = lax.cond(at % 2, jnp.sin, jnp.tanh, lax.dynamic_slice(x, (8 * at + 2, 0), (8, 16)))
        return lax.dynamic_update_slice(out, row, (at * 6, 0))

    return lax.fori_loop(0, 3, step, y)


def routed(x, y):
    weights, experts = lax.top_k(x, 2)
    return (jax.nn.softmax(weights)[..., None] * y[experts]).sum(1)


@jax.custom_vjp
def doubled(x):
    return 2 * x


doubled.defvjp(lambda x: (2 * x, None), lambda _, u: (2 * u,))

# With the built-in op that each must be recognised as.
LAYERS = {
    "softmax": (lambda x, y: jax.nn.softmax(x, 0), "softmax"),
    "attention": (attention, "attention"),
    "grouped_attention": (grouped_attention, "attention"),
    "jax_attention": (partial(grouped_attention, count=2), "attention"),
    "flax_attention": (flax_attention, "attention"),
    "log_softmax": (cross_entropy, "log_softmax"),
    "logsumexp": (lambda x, y: jax.nn.logsumexp(x, -1), "logsumexp"),
    "swiglu": (lambda x, y: jax.nn.silu(x) * y, "silu"),
    "softplus": (lambda x, y: jax.nn.softplus(x), "softplus"),
    "gelu": (lambda x, y: jax.nn.gelu(x, approximate=False), "gelu"),
    "gelu_tanh": (lambda x, y: jax.nn.gelu(x), "gelu"),
    "rms_norm": (partial(flax_norm, linen.RMSNorm()), "rms_norm"),
    "layer_norm": (partial(flax_norm, linen.LayerNorm(use_fast_variance=False)), "layer_norm"),
    "one_pass_norm": (partial(flax_norm, linen.LayerNorm()), "mean"),
    "written_norm": (
        lambda x, y: (x - x.mean(-1, keepdims=True)) * lax.rsqrt(x.var(-1, keepdims=True) + 1e-5),
        "layer_norm",
    ),
    "residual_block": (residual_block, "conv2d"),
    "rope": (rope, "sin"),
}
FUNCTIONS = {
    "captured": lambda x, y: x * TABLE + jnp.asarray(TABLE) @ y[:16],
    "activations": lambda x, y: jax.nn.elu(x) * jax.nn.relu6(y) + jax.nn.log_sigmoid(x),
    "clamped": lambda x, y: lax.clamp(-0.5, x, 1.0) + jnp.where(jnp.isnan(y) | (x > y), 0, y),
    "stopped": lambda x, y: x * lax.stop_gradient(y) + y**3,
    "straight": lambda x, y: x + lax.stop_gradient(jnp.round(x * 4) / 4 - x),
    "integers": lambda x, y: (x * 90).astype(jnp.int8).astype(x.dtype) * y,
    "fp8": lambda x, y: lax.stop_gradient(x.astype(jnp.float8_e4m3fn)).astype(x.dtype) * y,
    "wrapped": lambda x, y: jax.checkpoint(jax.jit(doubled))(x) * jax.vmap(jnp.vdot)(x, y)[:, None],
    "moved": lambda x, y: jnp.pad(jnp.stack([x[::-2], jnp.roll(y, 3)[1::2]]), 1, constant_values=2),
    "gathered": lambda x, y: x.at[LABELS * 2].get(mode="fill", fill_value=3) * y[LABELS],
    "scattered": lambda x, y: x.at[LABELS * 2].add(y).at[np.arange(3), 2].set(y[0, :3]),
    "segments": lambda x, y: jax.ops.segment_sum(x, LABELS, 16) * jax.nn.one_hot(LABELS[:16], 16),
    "running": lambda x, y: jnp.cumsum(x, 1) + lax.cumsum(y, 0, reverse=True),
    "scans": lambda x, y: lax.cummax(x, 1) + jnp.cumprod(y[:, :4], 1).sum(),
    "masked_softmax": lambda x, y: jax.nn.softmax(x, where=TABLE > -0.5),
    "sorted": lambda x, y: jnp.sort(x) + jnp.take_along_axis(y, jnp.argsort(x, 0), 0),
    "argmax": lambda x, y: y[jnp.arange(24), x.argmax(-1)] * x.min(1),
    "average_pool": lambda x, y: linen.avg_pool(x.reshape(2, 8, 6, 4), (3, 2), (2, 1), "SAME"),
    "transposed_conv": lambda x, y: lax.conv_transpose(
        x[None], y[:6].reshape(3, 16, 2), [2], "SAME"
    ),
    "depthwise_conv": lambda x, y: lax.conv_general_dilated(
        x[None], y[:, None, :3], [1], [(2, 2)], rhs_dilation=[2], feature_group_count=24
    ),
    **{each.__name__: each for each in (scanned, looped, routed)},
}
EVERY = {name: each for name, (each, _) in LAYERS.items()} | FUNCTIONS


def assert_tells_right_from_wrong(function, dtype, error):
    inputs = drawn(dtype)

    @jax.jit
    def run(*inputs):
        output, back = jax.vjp(lambda *x: function(*x).astype(dtype), *inputs)
        cotangent = np.random.default_rng(2).normal(size=output.shape).astype(dtype)
        return output, cotangent, back(cotangent)

    output, cotangent, gradients = jax.device_get(run(*inputs))
    for scale, verdict in ((1, "pass"), (error, "fail")):
        got = [(each.astype(float) * scale).astype(dtype) for each in (output, *gradients)]
        for report in (
            truestep.check_op(function, inputs, got[0]),
            truestep.check_vjp(function, inputs, cotangent, got[1:]),
        ):
            assert report.verdict == verdict, str(report)


@pytest.mark.sampled(7)
@pytest.mark.parametrize("name", EVERY)
def test_a_function_and_its_vjp_mean_what_jax_computes(name):
    assert_tells_right_from_wrong(EVERY[name], jnp.float32, 1.001)


@pytest.mark.sampled(9)
@pytest.mark.parametrize("name", LAYERS)
def test_a_layer_is_judged_in_bfloat16(name):
    assert_tells_right_from_wrong(EVERY[name], jnp.bfloat16, 1.2)


def graph_of(function, inputs):
    reference = Reference(function, Arguments(function, inputs, {}), {})
    recorded = reference.record(reference.example)
    return recognised([*recorded.outputs.values()], Masks(recorded.recording.storage))[0]


@pytest.mark.parametrize("name", LAYERS)
def test_a_layer_is_recognised(name):
    function, op = LAYERS[name]
    nodes = ordered([graph_of(function, drawn(jnp.bfloat16))], lambda x: x.operands)
    ops = {each.op for each in nodes}
    assert op in ops and not ops & {"exp", "tanh", "erfc"}
    assert op != "attention" or "contract" not in ops


def test_a_function_has_one_graph_in_each_library():
    """jax rounds 0.3 and ε to bfloat16, and the others do not."""

    def function(xp, x, y):
        x = x / xp.sqrt((x * x).mean(-1)[:, None] + 1e-5) * y
        weights = xp.exp(x * 0.3)
        return weights / weights.sum(-1)[:, None]

    inputs = drawn(jnp.bfloat16)
    tensors = [torch.tensor(np.float32(each)).bfloat16() for each in inputs]
    graphs = {
        graph_of(partial(function, xp), given)
        for xp, given in ((jnp, inputs), (np, [*map(np.array, inputs)]), (torch, tensors))
    }
    assert [each.op for each in graphs] == ["softmax"]


@pytest.mark.parametrize("xp", [np, jnp])
def test_a_reference_may_be_in_another_library_than_the_kernel(xp):
    x = torch.tensor(TABLE, requires_grad=True)
    report = truestep.check_call(torch.tanh, lambda x: xp.tanh(x), (x,))
    assert [each.verdict for each in report.results] == ["pass", "pass"]
    with pytest.raises(UsageError, match=r"cannot trace (arctan|atan), at"):
        truestep.check_call(torch.atan, lambda x: xp.arctan(xp.tanh(x)), (x,))


def test_a_float32_mask_is_judged_in_float16():
    def kernel(x, y):
        return grouped_attention(x.astype(jnp.float32), y.astype(jnp.float32)).astype(x.dtype)

    inputs = drawn(jnp.float16)
    assert truestep.check_op(grouped_attention, inputs, jax.jit(kernel)(*inputs)).verdict == "pass"


def test_a_closure_is_read_anew_at_each_call():
    def reference(x):
        return x * scale

    x = drawn()[0]
    for scale in (2.0, 3.0):
        assert truestep.check_op(reference, (x,), x * scale).verdict == "pass"


def test_float64_is_not_narrowed():
    def reference(x):
        return jnp.exp(x * 0.1)

    wide = TABLE.astype(float)
    with jax.enable_x64(True):
        x = jnp.asarray(wide)
        assert truestep.check_call(reference, reference, (x,)).verdict == "pass"
    assert truestep.check_op(reference, (x,), np.exp(wide * 0.1)).verdict == "pass"
    assert truestep.check_op(reference, (x,), np.exp(wide * np.float32(0.1))).verdict == "fail"
    with pytest.raises(UsageError, match="narrow a float64"):
        truestep.check_call(reference, reference, (x,))


def with_backward(backward, forward=jnp.sin):
    kernel = jax.custom_vjp(jnp.sin)
    kernel.defvjp(lambda x: (forward(x), x), lambda x, u: (backward(x, u),))
    return kernel


def test_a_custom_backward_is_judged():
    report = truestep.check_call(with_backward(lambda x, u: u * jnp.sin(x)), jnp.sin, drawn()[:1])
    assert [each.verdict for each in report.results] == ["pass", "fail"]


def test_the_forward_of_a_custom_vjp_is_judged_too():
    kernel = with_backward(lambda x, u: u * jnp.cos(x), forward=jnp.tanh)
    forward, vjp = truestep.check_call(kernel, jnp.sin, drawn()[:1]).results
    assert (forward.verdict, vjp.verdict) == ("fail", "pass")
    assert "of the forward that jax.vjp runs" in forward.notes


def test_an_error_in_a_backward_is_not_swallowed():
    def backward(x, u):
        raise NotImplementedError("no backward yet")

    def kernel(x):
        steps = lax.while_loop(lambda n: n < 1, lambda n: n + 1, 0.0)
        return with_backward(backward)(x) * steps

    with pytest.raises(NotImplementedError, match="no backward yet"):
        truestep.check_call(kernel, jnp.sin, drawn()[:1])


@pytest.mark.parametrize(
    "kernel",
    [
        lambda x: jnp.asarray(np.sin(np.asarray(x))),
        lambda x: jax.pure_callback(np.sin, x, x),
        lambda x: lax.while_loop(lambda c: c[0] < 1, lambda c: (1, jnp.sin(c[1])), (0, x))[1],
    ],
)
def test_a_kernel_without_a_vjp_is_judged_forward(kernel):
    (result,) = truestep.check_call(kernel, jnp.sin, drawn()[:1]).results
    assert result.verdict == "pass"
    assert "not judged: the gradients" in result.notes


@jax.jit
def inner(x):
    return jnp.linalg.cholesky(x.T @ x)


@pytest.mark.parametrize(
    ("function", "words", "line"),
    [
        (lambda x: inner(x) + 1, "cholesky", "return jnp.linalg.cholesky"),
        (lambda x: jnp.arctan(x), "atan", "x: jnp.arctan(x)"),
        (lambda x: 2 * jnp.arctan(x), "atan", "2 * jnp.arctan(x)"),
        (lambda x: jnp.sin(x) * jax.random.normal(jax.random.key(0)), "random", "normal"),
        (lambda x: x if x.sum() > 0 else -x, "Python", "x.sum() > 0"),
        (lambda x: lax.cond(x.sum() > 0, jnp.sin, jnp.cos, x), "real values decide", "lax.cond"),
        (lambda x: x[x[:, 0].astype(int)], "real values decide", "astype(int)"),
        (lambda x: x * (x.astype(int) & 2), "on integers", "& 2"),
        (lambda x: jnp.fft.fft(x).real, "complex", "fft"),
    ],
)
def test_a_refusal_names_the_cause_and_the_line(function, words, line):
    x = drawn()[0]
    with pytest.raises(UsageError) as caught:
        truestep.check_op(function, (x,), x)
    cause, _, place = str(caught.value).partition(__file__)
    assert "cannot trace" in cause and words in cause
    assert line in place
