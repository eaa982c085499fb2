"""`check_gradients` on Flax's two kinds of module."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import linen, nnx

from truestep import UsageError, check_gradients


class Block(linen.Module):
    dtype: object

    @linen.compact
    def __call__(self, x, _):
        normed = linen.LayerNorm(dtype=self.dtype)(x)
        return x + linen.gelu(linen.MultiHeadAttention(2, dtype=self.dtype)(normed)), None


class Transformer(linen.Module):
    dtype: object

    @linen.compact
    def __call__(self, tokens):
        words = linen.Embed(32, 16, dtype=self.dtype)
        axes = {"variable_axes": {"params": 0}, "split_rngs": {"params": True}, "length": 2}
        x, _ = linen.scan(linen.remat(Block), **axes)(self.dtype, name="blocks")(
            words(tokens), None
        )
        return words.attend(x)


class Classifier(nnx.Module):
    def __init__(self, rate=0.0):
        rngs = nnx.Rngs(0)
        self.first, self.last = nnx.Linear(6, 8, rngs=rngs), nnx.Linear(8, 3, rngs=rngs)
        self.norm, self.dropout = nnx.BatchNorm(8, rngs=rngs), nnx.Dropout(rate, rngs=rngs)

    def __call__(self, x):
        return self.last(self.dropout(nnx.relu(self.norm(self.first(x)))))


def entropy(logits, labels):
    logits = logits.astype(jnp.float32)
    return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()


def classified(model, batch):
    return entropy(model(batch["x"]), batch["y"])


def examples():
    rng = np.random.default_rng(0)
    return {"x": rng.standard_normal((8, 6), np.float32), "y": rng.integers(3, size=8)}


def halves(grad, params, batch):
    return [grad(params, jax.tree.map(lambda x, at=at: x[at : at + 4], batch)) for at in (0, 4)]


def mixed(parts, first, second):
    return jax.tree.map(lambda x, y: first * x + second * y, *parts)


@pytest.mark.full
@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
def test_a_linen_transformer(dtype):
    model, tokens = Transformer(dtype), np.random.default_rng(0).integers(32, size=(8, 7))
    params = jax.jit(model.init)(jax.random.key(0), tokens)["params"]

    def loss(params, tokens):
        return entropy(model.apply({"params": params}, tokens[:, :-1]), tokens[:, 1:])

    parts = halves(jax.jit(jax.grad(loss)), params, tokens)
    (found,) = check_gradients(loss, tokens, params=params, grads=mixed(parts, 0.5, 0.5)).results
    assert (found.verdict, found.dtype) == ("pass", dtype), found
    assert "held to its noise, in blocks.MultiHeadAttention_0.key.bias" in str(found)
    assert "does not run in float64" not in str(found)
    assert max(found.resolution.values()) < (0.2 if dtype == "bfloat16" else 1e-4)


def test_a_linen_and_an_nnx_layer():
    batch, dense, layer = examples(), linen.Dense(3), nnx.Linear(6, 3, rngs=nnx.Rngs(0))
    variables = {"params": nnx.to_pure_dict(nnx.state(layer))}

    def loss(variables, batch):
        return entropy(dense.apply(variables, batch["x"]), batch["y"])

    parts = halves(jax.jit(jax.grad(loss)), variables, batch)
    report = check_gradients(loss, batch, params=variables, grads=mixed(parts, 0.5, 0.5))
    assert report.verdict == "pass" and "params.kernel" in report.results[0].resolution
    report = check_gradients(classified, batch, params=layer, grads=mixed(parts, 0, 1)["params"])
    assert "micro-batch 2 of 2 (rows 4:8) alone" in str(report)


@pytest.mark.full
def test_an_nnx_module_with_batch_norm():
    model, batch, grad = Classifier(), examples(), nnx.jit(nnx.grad(classified))

    def said(grads, **options):
        return str(check_gradients(classified, batch, params=model, grads=grads, **options))

    whole, parts = grad(model, batch), halves(grad, model, batch)
    mean = np.array(model.norm.mean[...])
    assert ": pass\n  resolution: first.kernel" in said(whole)
    assert np.array_equal(mean, model.norm.mean[...])
    assert ": undecided" in (text := said(mixed(parts, 0.5, 0.5))) and "batch norm" in text
    model.eval()
    parts = halves(grad, model, batch)
    clipped, _ = optax.clip_by_global_norm(0.01).update(mixed(parts, 0.5, 0.5), None)
    assert ": pass" in said(clipped, max_norm=0.01)
    assert "micro-batch 2 of 2 (rows 4:8) alone" in said(mixed(parts, 0, 0.5))


@pytest.mark.full
def test_dropout_is_undecided():
    model = Classifier(0.1)
    grads = nnx.state(model, nnx.Param)
    report = check_gradients(classified, examples(), params=model, grads=grads)
    assert report.verdict == "undecided" and "dropout" in str(report)


def test_a_plain_function_is_held_to_float64():
    def loss(w, x):
        return (w.astype(jnp.bfloat16) * x).astype(jnp.float32).sum(), "aux"

    w, x = jnp.ones(1), jnp.array([[1.0], [2.0**-12]], jnp.bfloat16)
    found = check_gradients(loss, x, params=w, grads=2 * w).results[0].counterexample
    assert float(found.true) == pytest.approx(1 + 2**-12, abs=1e-8)
    assert "not divided by the count of 2" in str(found)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"model": linen.Dense(1)}, "pass the function"),
        ({"model": lambda params, x: params["w"]}, r"one real number, not shape \(2,\)"),
        ({"model": lambda params, x: 1 / 0}, "ZeroDivisionError"),
        ({"grads": {"w": np.ones(3, np.float32)}}, "has shape"),
        ({"grads": {"v": np.ones(2, np.float32)}}, "no real array of params"),
        ({"grads": None}, "grads="),
        ({"loss": sum}, "for torch"),
    ],
)
def test_a_wrong_call_is_refused(change, message):
    tree = {"w": np.ones(2, np.float32)}
    call = {"model": lambda params, x: params["w"].sum(), "params": tree, "grads": tree}
    with pytest.raises(UsageError, match=message):
        check_gradients(batch=None, **call | change)
