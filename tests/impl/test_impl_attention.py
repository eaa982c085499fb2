"""Attention's masks, groups, windows, cap, dropout and logsumexp, against torch in float64."""

import numpy as np
import pytest
import torch
from impl_support import BFLOAT16, normal

from truestep.core.errors import UsageError
from truestep.core.formats import BINARY128, FLOAT32, get_format
from truestep.core.op_table import ATTENTION
from truestep.impl import ops
from truestep.impl.backend import backend_for
from truestep.impl.devices import get_device, to_host
from truestep.impl.fused import table

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")

attend, attend_vjp = ops.scaled_dot_product_attention, ops.scaled_dot_product_attention_vjp
LATE = {"alignment": "bottom_right"}
# The kind and the shape of a mask, in which "q" and "k" stand for the queries and the keys.
OPTIONS = {
    "grouped": {"enable_gqa": True},
    "causal": {"is_causal": True, **LATE},
    "window": {"window": 3},
    "late window": {"window": 2, **LATE},
    "causal window": {"is_causal": True, "window": 4, "enable_gqa": True},
    "huge window": {"window": 10**30},
    "cap": {"softcap": 0.75, "scale": 0.5},
    "padding": {"attn_mask": (bool, 2, 1, 1, "k"), "is_causal": True},
    "whole rows": {"attn_mask": (bool, "q", 1)},
    "bias": {"attn_mask": (float, 4, "q", "k")},
    "full bias": {"attn_mask": (float, 2, 4, "q", "k"), "window": 5},
    "dropout": {"dropout_p": 0.25},
    "all dropped": {"dropout_p": 1.0},
    "everything": {
        "attn_mask": (float, "q", "k"),
        "is_causal": True,
        "window": 9,
        **LATE,
        "enable_gqa": True,
        "softcap": 2.0,
        "dropout_p": 0.1,
        "return_lse": True,
    },
    "lse": {"return_lse": True, "attn_mask": (bool, "q", "k")},
}


def drawn(name, queries, keys, dtype="float64"):
    """A cotangent, and the arguments by name."""
    given, heads = dict(OPTIONS[name]), 2 if OPTIONS[name].get("enable_gqa") else 4
    shapes = {"query": (4, queries, 5), "key": (heads, keys, 5), "value": (heads, keys, 3)}
    given |= {name: normal(at, (2, *x), dtype) for at, (name, x) in enumerate(shapes.items())}
    if "attn_mask" in given:
        kind, *sizes = given["attn_mask"]
        values = normal(3, [{"q": queries, "k": keys}.get(x, x) for x in sizes], "float64")
        values[..., 1:2, :] = -np.inf
        bias = np.where(values < -0.5, -np.inf, values)
        given["attn_mask"] = np.isfinite(bias) if kind is bool else bias.astype(dtype)
    if "dropout_p" in given:
        given["dropout_mask"] = normal(4, (2, 4, queries, keys)) > -0.5
    u = normal(5, (2, 4, queries, 3), dtype)
    return (u, normal(6, u.shape[:-1], dtype)) if given.get("return_lse") else u, given


def plainly(query, key, value, attn_mask=None, dropout_mask=None, **given):
    key, value = (x.repeat_interleave(4 // x.shape[1], 1) for x in (key, value))
    queries, keys = query.shape[-2], key.shape[-2]
    scores = query @ key.mT * given.get("scale", 5**-0.5)
    if cap := given.get("softcap"):
        scores = cap * torch.tanh(scores / cap)
    own = torch.arange(queries)[:, None] + (keys - queries) * ("alignment" in given)
    ahead = torch.arange(keys) - own
    seen = (ahead.abs() < min(given.get("window", 999), 999)) & (
        (ahead <= 0) | (not given.get("is_causal"))
    )
    if attn_mask is not None and attn_mask.dtype == torch.bool:
        seen = seen & attn_mask
    elif attn_mask is not None:
        seen, scores = seen & attn_mask.isfinite(), scores + attn_mask
    is_blind = ~seen.any(-1, keepdim=True)
    scores = scores.masked_fill(~seen, -np.inf).masked_fill(is_blind, 0)
    weights = scores.softmax(-1) * seen
    if dropout_mask is not None:
        weights = weights * dropout_mask / (1 - given["dropout_p"] or np.inf)
    lse = scores.logsumexp(-1, keepdim=True).masked_fill(is_blind, -np.inf)[..., 0]
    return (weights @ value, lse)[: 1 + given.get("return_lse", False)]


def each_array(function, given):
    if isinstance(given, dict):
        return {name: each_array(function, each) for name, each in given.items()}
    if isinstance(given, tuple):
        return tuple(map(function, given))
    return function(given) if isinstance(given, np.ndarray) else given


def by_torch(u, given):
    def tensor(x):
        return torch.tensor(
            x if x.dtype == bool else x.astype(float), requires_grad=x.dtype != bool
        )

    tensors = each_array(tensor, given)
    outputs = plainly(**tensors)
    torch.autograd.backward(outputs, each_array(tensor, u))
    names = ["query", "key", "value", "attn_mask", "dropout_mask"]
    names = names[: max(at for at, name in enumerate(names, 1) if name in given)]
    found = [*outputs, *(tensors[name].grad if name in given else None for name in names)]
    return [None if each is None else each.detach().numpy() for each in found]


def ours(u, given, put=np.asarray):
    u, given = each_array(put, u), each_array(put, given)
    outputs = attend(**given) if given.get("return_lse") else [attend(**given)]
    return list(map(to_host, [*outputs, *attend_vjp(u, **given)]))


def assert_close(found, expected, tolerance=1e-12):
    for got, true in zip(found, expected, strict=True):
        assert (got is None) == (true is None)
        if got is not None:
            assert got.shape == true.shape
            np.testing.assert_allclose(got.astype(float), true, tolerance, tolerance)


@pytest.fixture(params=["fused", "array form"])
def either_form(request, monkeypatch):
    if request.param == "array form":
        monkeypatch.setattr(table, "fused_kernel", lambda call: None)


@pytest.mark.parametrize("name", OPTIONS)
def test_agrees_with_torch(name, either_form):
    for sizes in [(1, 1), (1, 19), (7, 4), (270, 9), (131, 150)]:  # the last two in several blocks
        u, given = drawn(name, *sizes)
        assert_close(ours(u, given), by_torch(u, given))


@pytest.mark.parametrize("name", OPTIONS)
def test_agrees_with_torch_on_a_gpu(name, device):
    u, given = drawn(name, 7, 6)
    assert_close(ours(u, given, device.put), by_torch(u, given))


@pytest.mark.parametrize("name", ["lse", "everything"])
def test_a_narrow_format_is_rounded_once(name):
    u, given = drawn(name, 7, 9, BFLOAT16)
    found = ours(u, given)
    assert {each.dtype for each in found if each is not None} == {BFLOAT16}
    assert_close(found, by_torch(u, given), 2**-8)


def with_a_spoilt_key(kind, special):
    """A call in which the first head of keys has one that is hidden, and its true results."""
    u, given = drawn("grouped", 5, 6)
    seen = (np.arange(6) != 2) | (np.arange(4) > 1)[:, None, None]
    given |= {"softcap": 3.0, "attn_mask": seen if kind is bool else np.where(seen, 0.0, -np.inf)}
    expected = by_torch(u, given)
    given["key"][:, 0, 2], given["value"][:, 0, 2] = special, special
    return u, given, expected


@pytest.mark.parametrize(("kind", "special"), [(bool, np.nan), (float, np.inf)])
def test_what_a_mask_hides_does_not_leak(kind, special, device):
    u, given, expected = with_a_spoilt_key(kind, special)
    for put in (np.asarray, device.put):
        assert_close(ours(u, given, put), expected)


def test_a_row_of_the_lowest_number_averages_the_values(either_form):
    _, given = drawn("grouped", 2, 6)
    result = attend(**given, attn_mask=np.full(6, np.finfo(float).min))
    np.testing.assert_allclose(result[:, ::2, 0], given["value"].mean(-2))


def test_nothing_waits_for_the_gpu():
    device = get_device("cuda-host")
    u, given = (each_array(device.put, each) for each in drawn("everything", 7, 6))
    before = device.xp.synchronizations()
    attend_vjp(u, **given)
    assert device.xp.synchronizations() == before


def test_a_bad_mask_or_cotangent_is_named():
    x = np.ones((2, 2))
    with pytest.raises(UsageError, match="attn_mask has float32"):
        attend(x, x, x, x.astype("float32"))
    with pytest.raises(UsageError, match="must be a tuple, for its outputs output, lse"):
        attend_vjp(x, x, x, x, return_lse=True)
    with pytest.raises(UsageError, match="cotangent_lse has shape"):
        attend_vjp((x, x), x, x, x, return_lse=True)


@pytest.mark.parametrize("format", [FLOAT32, get_format("bfloat16"), BINARY128], ids=str)
def test_a_graphs_kernel_tells_a_boolean_mask_from_a_bias_by_its_array(format):
    backend, (u, given) = backend_for(format), drawn("padding", 7, 6, BFLOAT16)
    inputs = [backend.tensor(given[x].astype(float)) for x in ("query", "key", "value")]
    shapes = [*(each.shape for each in inputs), given["attn_mask"].shape, None]
    attributes = ATTENTION.resolve({"is_causal": True})
    kernel = backend.kernel(ATTENTION, shapes, attributes, [True] * 3 + [False] * 2)
    bias = backend.tensor(np.zeros(shapes[3]))
    unmasked = {name: each for name, each in given.items() if name != "attn_mask"}
    for mask, same in ((given["attn_mask"], given), (bias, unmasked)):
        result = kernel.forward(*inputs, mask, None)
        gradients = kernel.backward(backend.tensor(u.astype(float)), *inputs, mask, None)
        assert_close([result, *gradients[:3]], by_torch(u, same)[:4], 2**-8)
