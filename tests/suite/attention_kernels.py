"""Attention with every argument, in plain torch, and the faults that can be planted in it."""

import math

import torch


def attention(
    query,
    key,
    value,
    attn_mask=None,
    dropout_p=0.0,
    is_causal=False,
    *,
    scale=None,
    enable_gqa=False,
    alignment="top_left",
    window=None,
    softcap=None,
    dropout_mask=None,
    fault=None,
    return_lse=False,
):
    dtype, (queries, features), keys = query.dtype, query.shape[-2:], key.shape[-2]
    wide = torch.promote_types(dtype, torch.float32)
    query, key, value = (x.to(wide) for x in (query, key, value))
    if enable_gqa and key.shape[-3]:
        heads = torch.arange(query.shape[-3])
        group = len(heads) // key.shape[-3]
        heads = heads % key.shape[-3] if fault == "tiled heads" else heads // group
        key, value = key[..., heads, :, :], value[..., heads, :, :]
    scores = query @ key.mT * (scale or features**-0.5)

    def capped(x):
        if fault == "straight through the cap":
            return x + (softcap * torch.tanh(x / softcap) - x).detach()
        return softcap * torch.tanh(x / softcap)

    if softcap and fault not in ("no softcap", "cap after the mask"):
        scores = capped(scores)
    shift = (keys - queries) * (alignment == "bottom_right" and fault != "no alignment")
    ahead = torch.arange(keys) - torch.arange(queries)[:, None] - shift
    seen = (ahead <= 0) | (not is_causal)
    if window and fault != "no window":
        seen = seen & (ahead.abs() < window + (fault == "one more in the window"))
    if attn_mask is not None and attn_mask.dtype == torch.bool:
        seen = seen & (attn_mask | (fault == "no boolean mask"))
    elif attn_mask is not None and fault != "no additive mask":
        is_hidden = attn_mask == -math.inf
        added = attn_mask.to(wide).masked_fill(is_hidden, 0)
        scores = scores + added * (fault != "only the mask's infinities")
        seen = seen & ~is_hidden
    if softcap and fault == "cap after the mask":
        scores = capped(scores)
    is_empty = ~seen.any(-1, keepdim=True)
    scores = scores.masked_fill(~seen & ~is_empty, -math.inf)
    weights = scores.softmax(-1) * (~is_empty | (fault == "an empty row averages"))
    if dropout_p:
        p = {"no dropout": 0, "p is what is kept": 1 - dropout_p}.get(fault, dropout_p)
        kept = torch.rand(weights.shape) >= p if dropout_mask is None else dropout_mask
        weights = weights * kept / (1 if fault == "no rescaling" else 1 - dropout_p)
    output = (weights @ value).to(dtype)
    lse = scores.logsumexp(-1).masked_fill(is_empty[..., 0], -math.inf)
    lse = lse / math.log(2) if fault == "lse in base 2" else lse
    return (output, lse) if return_lse else output
