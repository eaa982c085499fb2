"""How a user's function or module is bound to an op. torch's own op is the reference."""

import copy
import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import torch
from flax import linen, nnx
from torch import nn
from torch.nn import functional

import truestep
from truestep.adapters.op_calls import plain_arrays, plain_case
from truestep.adapters.torch import TorchOp
from truestep.judge.arrays import to_numpy
from truestep.suite.catalog import find_targets
from truestep.suite.request import Request


def bound(target, op, options=None, names=None, **rest):
    return find_targets(target, Request([], [op], options or {}, names or {}, **rest))[1][0]


class LlamaNorm(nn.Module):
    def __init__(self, hidden_size, eps=1e-6):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(hidden_size))
        self.variance_epsilon = eps

    def forward(self, hidden_states):
        variance = hidden_states.pow(2).mean(-1, keepdim=True)
        return self.weight * hidden_states * torch.rsqrt(variance + self.variance_epsilon)


class Wrapped(nn.Module):
    def __init__(self, n_in, n_out):
        super().__init__()
        self.inner = nn.Linear(n_in, n_out)

    def forward(self, x):
        return self.inner(x)


class Product(torch.autograd.Function):
    @staticmethod
    def forward(a, b):
        return a * b

    @staticmethod
    def setup_context(ctx, inputs, output):
        ctx.save_for_backward(*inputs)

    @staticmethod
    def backward(ctx, grad):
        a, b = ctx.saved_tensors
        return grad * b, grad * a


class Softplus(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, verbose=False, beta=1.0):
        ctx.slope = torch.sigmoid(beta * x)
        return functional.softplus(x, beta)

    @staticmethod
    def backward(ctx, grad):
        return grad * ctx.slope, None, None


@functools.partial(jax.custom_vjp, nondiff_argnums=(1,))
def jax_softmax(x, axis):
    return jax.nn.softmax(x, axis)


jax_softmax.defvjp(
    lambda x, axis: (jax.nn.softmax(x, axis),) * 2,
    lambda axis, y, u: (y * (u - (u * y).sum(axis, keepdims=True)),),
)


@jax.custom_jvp
def jax_exp(x):
    return jnp.exp(x)


jax_exp.defjvps(lambda tangent, y, x: tangent * y)


def branching(x):
    return jnp.sqrt(x) if x.min() >= 0 else x * jnp.nan


def affine(w, x, b):
    return x @ w.T + b


def affine_vjp(u, w, x, b):
    rows = u.reshape(-1, len(w))
    return rows.T @ x.reshape(-1, x.shape[-1]), u @ w, rows.sum(0)


def numpy_tanh(x):
    return np.tanh(x)


numpy_tanh.vjp = lambda u, x: u / np.cosh(x) ** 2


def numpy_softmax(x, axis=-1):
    return np.exp(x) / np.exp(x).sum(axis, keepdims=True)


def numpy_softmax_vjp(u, x, axis=0):  # its default is not the function's
    y = numpy_softmax(x, axis)
    return y * (u - (u * y).sum(axis, keepdims=True))


def rms(x, g, epsilon=1e-6):
    return g * x * torch.rsqrt(x.square().mean(-1, keepdim=True) + epsilon)


def batch_first(x, gamma, beta, eps=1e-5):
    batch, _ = x.shape
    return (x - x.sum(0) / batch) / torch.sqrt(x.var(0, correction=0) + eps) * gamma + beta


def nll(labels, logits):
    return -logits.log_softmax(1).gather(1, labels[:, None]).mean()


def self_attention(q, k, v, causal=True):
    scores = q @ k.mT / q.shape[-1] ** 0.5
    mask = torch.ones(q.shape[-2], q.shape[-2], dtype=bool).triu(1) & causal
    return scores.masked_fill(mask, -torch.inf).softmax(-1) @ v


class OutputsFirst(nn.Module):
    def __init__(self, nf, nx):
        super().__init__()
        self.weight, self.bias = nn.Parameter(torch.ones(nx, nf)), nn.Parameter(torch.ones(nf))

    def forward(self, x):
        return (x.view(-1, x.shape[-1]) @ self.weight + self.bias).view(*x.shape[:-1], -1)


@jax.tree_util.register_pytree_with_keys_class
class TreeNorm:
    def __init__(self, size, eps=1e-6, *, key):
        self.gain, self.eps = jax.random.normal(key, (size,)), eps

    def __call__(self, x):
        return self.gain * x / jnp.sqrt((x * x).mean(-1, keepdims=True) + self.eps)

    def tree_flatten_with_keys(self):
        return [(jax.tree_util.GetAttrKey("gain"), self.gain)], self.eps

    @classmethod
    def tree_unflatten(cls, eps, leaves):
        new = object.__new__(cls)
        (new.gain,), new.eps = leaves, eps
        return new


def one_plus(x, w, eps=1e-6):
    return rms(x, 1 + w, eps)


def in_out(x, w):
    return np.matmul(x, w)


def in_out_vjp(u, x, w):
    return u @ w.T, x.reshape(-1, len(w)).T @ u.reshape(-1, w.shape[1])


def positions_first(q, k, v):
    heads_first = (each.transpose(-2, -3) for each in (q, k, v))
    return functional.scaled_dot_product_attention(*heads_first).transpose(-2, -3)


def classes_last(logits, target):
    return -(target * logits.log_softmax(-1)).sum(-1).mean()


def pool_last(x, k):
    return functional.avg_pool2d(x.movedim(-1, 1), k).movedim(1, -1)


def convention(name):
    return {"options": {"convention": name}}


BINDINGS = [
    (OutputsFirst, "linear", {}, "a weight of shape (in, out)"),
    (OutputsFirst(3, 4), "linear", {}, "weight of shape (3, 4)"),
    (OutputsFirst(4, 4), "linear", convention("in-out"), "(in, out)"),
    (in_out, "linear", {}, "the VJP is in_out_vjp"),
    (one_plus, "rms_norm", convention("one-plus-weight"), "1 + weight"),
    (positions_first, "attention", {}, "the positions before the heads"),
    (classes_last, "cross_entropy", convention("channels-last"), "the classes last"),
    (pool_last, "avg_pool2d", {}, "the channels last"),
    (TreeNorm, "rms_norm", {}, "weight is gain"),
    (TreeNorm(3, 0.5, key=jax.random.key(0)), "rms_norm", {}, "eps=0.5"),
    (nnx.BatchNorm, "batch_norm", {}, "training is use_running_average"),
    (linen.Conv, "conv2d", {"options": {"stride": 1, "padding": 0, "dilation": 1}}, "(height,"),
    (linen.Dense(3), "linear", {}, "weight is params.kernel"),
    (nn.LayerNorm, "layer_norm", {}, "torch"),
    (nn.LayerNorm((2, 3), eps=0.5, bias=False), "layer_norm", {}, "eps=0.5"),
    (nn.LayerNorm(5, elementwise_affine=False), "layer_norm", {}, "normalized_shape=(5,)"),
    (nn.RMSNorm, "rms_norm", {}, "torch"),
    (nn.RMSNorm(6), "rms_norm", {}, "weight of shape (6,)"),
    (LlamaNorm, "rms_norm", {}, "normalized_shape as a tuple"),
    (LlamaNorm(4096), "rms_norm", {}, "eps=1e-06"),
    (LlamaNorm(4), "rms_norm", {"options": {"eps": 0.5}}, "eps=0.5"),
    (nn.Linear, "linear", {"options": {"bias": False}}, "no bias"),
    (nn.Linear(100, 100), "linear", {}, "weight of shape (100, 100)"),
    (Wrapped, "linear", {}, "weight is inner.weight"),
    (nn.Conv2d, "conv2d", {}, "torch"),
    (nn.Conv2d(4, 2, (3, 9), 2, 1, groups=2), "conv2d", {}, "groups=2"),
    (nn.Softmax, "softmax", {}, "torch"),
    (nn.Softmax(0), "softmax", {}, "dim=0"),
    (nn.GELU, "gelu", {"options": {"approximate": "tanh"}}, "approximate=tanh"),
    (nn.GELU("tanh"), "gelu", {}, "approximate=tanh"),
    (nn.CrossEntropyLoss, "cross_entropy", {}, "torch"),
    (nn.CrossEntropyLoss(label_smoothing=0.1), "cross_entropy", {}, "label_smoothing=0.1"),
    (nn.BatchNorm1d, "batch_norm", {}, "rank 2 or 3"),
    (nn.BatchNorm2d(3), "batch_norm", {}, "rank 4"),
    (nn.BatchNorm1d(3, track_running_stats=False), "batch_norm", {}, "training=True"),
    (nn.Embedding, "embedding", {}, "torch"),
    (nn.MaxPool2d, "max_pool2d", {}, "torch"),
    (Product, "multiply", {}, "input is a, other is b"),
    (Softplus, "softplus", {"options": {"beta": 0.75}}, "threshold=20.0"),
    (functional.layer_norm, "layer_norm", {}, "torch"),
    (functional.conv2d, "conv2d", {}, "torch"),
    (torch.logsumexp, "logsumexp", {}, "dim as None"),
    (torch.cat, "concatenate", {}, "torch"),
    (rms, "rms_norm", {}, "weight is g, eps is epsilon"),
    (functools.partial(rms, epsilon=0.5), "rms_norm", {"rank": 3}, "rank 3"),
    (batch_first, "batch_norm", {}, "rank 2"),
    (nll, "cross_entropy", {}, "target as probabilities"),
    (self_attention, "attention", {}, "query and key lengths that differ"),
    (lambda x: x.logsumexp(0), "logsumexp", {"options": {"axis": 0}}, "dim=0"),
    (lambda x, along: x.softmax(along), "softmax", {"names": {"dim": "along"}}, "dim is along"),
    (lambda x, **k: x.softmax(**k), "softmax", {"names": {"dim": "dim"}}, "torch"),
    (lambda x, f: f(x), "exp", {"options": {"f": torch.exp}, "library": "torch"}, "torch"),
    (lambda w, x: w @ x, "matmul", {"library": "numpy"}, "input is w, other is x"),
    (jax_softmax, "softmax", {}, "dim is axis"),
    (jax_exp, "exp", {}, "jax arrays, under jit"),
    (branching, "sqrt", {}, "jax arrays, without jit"),
    (jax.nn.gelu, "gelu", {}, "jax"),
    (
        optax.sigmoid_binary_cross_entropy,
        "bce_with_logits",
        {"options": {"reduction": None}},
        "jax",
    ),
    (affine, "linear", {}, "the VJP is affine_vjp"),
    (numpy_tanh, "tanh", {}, "the VJP is numpy_tanh.vjp"),
    (numpy_softmax, "softmax", {}, "the VJP is numpy_softmax_vjp"),
    (np.var, "var", {}, "no VJP was found"),
    (np.where, "where", {}, "numpy"),
]


def name_of(row):
    return f"{getattr(row[0], '__name__', type(row[0]).__name__ + '()')}-{row[1]}"


@pytest.mark.sampled(2)
@pytest.mark.parametrize(("user", "op", "arguments", "note"), BINDINGS, ids=map(name_of, BINDINGS))
def test_a_bound_target_and_its_source_give_what_torch_gives(user, op, arguments, note):
    target = bound(user, op, **arguments)
    assert note in "\n".join(target.notes)
    case = target.fit(plain_case(target.op))
    inputs, cotangent = plain_arrays(target.op, case, np.float64)
    for seed in (None, cotangent)[: 1 + target.has_vjp]:
        wanted = TorchOp(target.op).call(inputs, seed, case.attributes)
        names = dict.fromkeys(("module", "target", getattr(user, "__name__", "")), user)
        names["given_f"] = torch.exp
        source = [x for x in target.source(inputs, seed, case.attributes) if "config" not in x]
        with jax.enable_x64(True):
            exec("\n".join(source), names)
        for got in (target.call(inputs, seed, case.attributes), names["results"]):
            assert [x is None for x in got] == [x is None for x in wanted]
            for x, y in zip(got, wanted, strict=True):
                assert x is None or np.allclose(to_numpy(x, "it"), y, rtol=1e-9, atol=1e-12)


def test_an_instance_and_the_random_state_are_left_as_they_were():
    module = nn.BatchNorm1d(3)
    before, random = copy.deepcopy(module.state_dict()), torch.get_rng_state()
    for target, op in ((module, "batch_norm"), (nn.Linear, "linear")):
        truestep.check(target, op=op, dtype="bfloat16", budget=0)
    assert module.training and module.weight.grad is None
    assert torch.equal(random, torch.get_rng_state())
    torch.testing.assert_close(module.state_dict(), before, rtol=0, atol=0)


def with_vjp(function, vjp):
    function.vjp = vjp
    return function


def norm_with(eps):
    return lambda x: functional.layer_norm(x, x.shape[-1:], eps=eps)


def bias_first(x, o, s):
    return functional.layer_norm(x, s.shape, s, o)


def y_is_the_prediction(y, truth):
    return functional.binary_cross_entropy_with_logits(y, truth)


@pytest.mark.parametrize(
    ("user", "op", "arguments", "message"),
    [
        (
            one_plus,
            "rms_norm",
            {},
            "give options={'convention': 'one-plus-weight'} if that is meant",
        ),
        (
            OutputsFirst(4, 4),
            "linear",
            {},
            "give options={'convention': 'in-out'} if that is meant",
        ),
        (classes_last, "cross_entropy", {}, "give options={'convention': 'channels-last'}"),
        (in_out, "linear", convention("in_out"), "did you mean 'in-out'"),
        (numpy_tanh, "tanh", convention("in-out"), "unknown convention of tanh"),
        (lambda x: x, "add", {}, "cannot be called as add(input, other)"),
        (lambda x, w: x * w, "rms_norm", {}, "options={'eps': VALUE}"),
        (lambda x, along: x, "softmax", {}, "names={'OURS': 'along'}"),
        (lambda x: x.sum(-1), "sum", {}, "options={'dim': -1}"),
        (lambda x, w: x * w, "linear", {}, "It must act as linear(input, weight, bias=None)"),
        (lambda x: (x, x), "relu", {}, "of type tuple"),
        (
            jax.nn.dot_product_attention,
            "attention",
            convention("torch"),
            "positions before the heads",
        ),
        (lambda x, t: (x - t) ** 2, "mse", {}, "options={'reduction': 'none'}"),
        (rms, "rms_norm", {"names": {"eps": "epsilom"}}, "did you mean 'epsilon'"),
        (rms, "rms_norm", {"names": {"epz": "epsilon"}}, "did you mean 'eps'"),
        (rms, "rms_norm", {"options": {"epz": 1}}, "did you mean 'eps'"),
        (rms, "rms_norm", {"options": {"eps": -1}}, "at least 0"),
        (rms, "rms_norm", {"library": "numpy"}, "on numpy arrays"),
        (rms, "rms_norm", {"without": "bias-gradient"}, "unknown kind of input"),
        (nn.Linear(512, 512), "linear", {}, "the class or a smaller instance"),
        (nn.PReLU, "relu", {}, "holds 'weight'"),
        (nn.CrossEntropyLoss(torch.ones(8)), "cross_entropy", {}, "holds 'weight'"),
        (nn.Conv2d, "conv2d", {"rank": 2}, "conv2d has no case with rank 2"),
        (nn.Linear, "linear", {"library": "jax"}, "is a torch class"),
        (nn.Linear, "softmax", {}, "options={'in_features': VALUE}"),
        (dict, "relu", {}, "is no torch.nn.Module"),
        (with_vjp(lambda x: np.exp(x), lambda x, u: u), "exp", {}, "must take the cotangent"),
        (with_vjp(lambda x: np.exp(x), lambda z, dy: z), "exp", {}, "must take the cotangent"),
        (with_vjp(lambda x: np.exp(x), lambda u, out: u), "exp", {}, "must take the cotangent"),
        (with_vjp(lambda x, axis=-1: np.exp(x), lambda u, x: u), "softmax", {}, "lacks the"),
        (with_vjp(lambda a, b: a + b, lambda u, a, b: (u, None)), "add", {}, "NAME-gradient"),
        (lambda x: x.softmax(1), "softmax", {}, "give options={'dim': 1} if that is meant"),
        (norm_with(1e-12), "layer_norm", {}, "options={'eps': 1e-12} if that is meant, or else"),
        (nn.Sequential(nn.BatchNorm1d(3, 1e-3)), "batch_norm", {}, "options={'eps': 0.001}"),
        (lambda q, k, v: self_attention(q, k, v), "attention", {}, "options={'is_causal': True}"),
        (lambda a, b: (a - b).square().sum(), "mse", {}, "options={'reduction': 'sum'}"),
        (lambda x: np.var(x), "var", {}, "options={'correction': 0}"),
        (bias_first, "layer_norm", {}, "give names={'weight': 's', 'bias': 'o'}"),
        (
            y_is_the_prediction,
            "bce_with_logits",
            {},
            "give names={'input': 'y', 'target': 'truth'}",
        ),
    ],
)
def test_a_mistake_in_binding_is_no_failure(user, op, arguments, message):
    with pytest.raises(truestep.UsageError) as error:
        truestep.check(user, op=op, **arguments)
    assert message in str(error.value)
