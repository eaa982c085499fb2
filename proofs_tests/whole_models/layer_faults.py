"""Faults that fused, patched and ported layers ship with, and patches that are right."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint
from transformers.modeling_outputs import CausalLMOutput

from whole_models import kernels
from whole_models.kernels import Pointwise, rotate_half, wide
from whole_models.models import IGNORED


def nothing(model):
    pass


@dataclass(frozen=True)
class Patch:
    name: str
    model: str
    module: str  # the only one that `plant` changes; "" is the model itself
    phase: str
    needs_reference: bool
    plant: Callable
    prepare: Callable = nothing  # before `plant`, and for the reference too


def patch(phase, needs_reference, name, where, forward, prepare=nothing, **options):
    """Gives the module at `where`, "model:qualified.name", a subclass with this `forward`."""
    key, path = where.split(":")

    def method(self, *args, **kwargs):
        return forward(self, *args, **options, **kwargs)

    def plant(model):
        module = model.get_submodule(path)
        base = type(module)
        members = {"forward": method, "__module__": __name__}
        module.__class__ = type(f"Patched{base.__name__}", (base,), members)

    return Patch(name, key, path, phase, needs_reference, plant, prepare)


formula = partial(patch, "forward", True)
kernel = partial(patch, "forward", False)
backward = partial(patch, "backward", False)
correct = partial(patch, "forward", False)


def plain(self, *args, **kwargs):
    return super(type(self), self).forward(*args, **kwargs)


def dropout_on(model):
    for module in model.modules():
        if isinstance(module, torch.nn.Dropout):
            module.p = 0.1


def pointwise(self, x, f, slope=None):
    return f(x) if slope is None else Pointwise.apply(x, f, slope)


def dispatched(self, x, fast):
    """A kernel for the types that it was compiled for, and the plain code for the others."""
    return plain(self, x) if x.dtype == torch.float64 else fast(self, x)


def fused_rms(self, x, form=None):
    gemma = hasattr(self, "eps")
    eps = self.eps if gemma else self.variance_epsilon
    return kernels.RMSNorm.apply(x, self.weight, eps, int(gemma), form)


def rms(self, x, eps=1e-6, columns=None, detach=False):
    square = wide(x)[..., :columns].square().mean(-1, keepdim=True)
    root = (square + eps).sqrt()
    return self.weight * (x / (root.detach() if detach else root)).to(x.dtype)


def fused_layer_norm(self, x, form=None):
    unit = kernels.CentredNorm.apply(x, -1, self.eps, form)
    return (unit * self.weight + self.bias).to(x.dtype)


def unbiased_layer_norm(self, x):
    variance, mean = torch.var_mean(wide(x), -1, keepdim=True)
    return ((x - mean) * (variance + self.eps).rsqrt() * self.weight + self.bias).to(x.dtype)


def fused_batch_norm(self, x, form=None):
    with torch.no_grad():
        plain(self, x)  # for the running statistics
    unit = kernels.CentredNorm.apply(x, (0, 2, 3), self.eps, form)
    return (unit * self.weight[:, None, None] + self.bias[:, None, None]).to(x.dtype)


def frozen_batch_norm(self, x):
    return F.batch_norm(x, self.running_mean, self.running_var, self.weight, self.bias)


def sharded_batch_norm(self, x):
    return torch.cat([plain(self, half) for half in x.chunk(2)])


def swiglu(self, x, form=None):
    return self.down_proj(kernels.SwiGLU.apply(self.gate_proj(x), self.up_proj(x), form))


def swapped_glu(self, x):
    return self.down_proj(self.act_fn(self.up_proj(x)) * self.gate_proj(x))


def rotary_table(self, x, position_ids, theta):
    half = len(self.inv_freq)
    angles = position_ids[..., None] * theta ** -(torch.arange(half, device=x.device) / half)
    angles = torch.cat((angles, angles), -1)
    return angles.cos().to(x.dtype), angles.sin().to(x.dtype)


def attention(self, hidden_states, position_embeddings, attention_mask, form=None, **_):
    """Eager attention for llama, gemma2 and mixtral."""
    q, k, v = (
        project(hidden_states).unflatten(-1, (-1, self.head_dim)).transpose(1, 2)
        for project in (self.q_proj, self.k_proj, self.v_proj)
    )
    cos, sin = (each[:, None] for each in position_embeddings)
    if form == "neighbours":
        q, k = (torch.cat((x[..., ::2], x[..., 1::2]), -1) for x in (q, k))
    if form in ("fused rotary", "same direction"):
        q, k = (kernels.Rotary.apply(x, cos, sin, form) for x in (q, k))
    else:
        q, k = (x * cos + rotate_half(x) * sin for x in (q, k))
    groups = self.num_key_value_groups
    if form == "tiled heads":
        k, v = (x.repeat(1, groups, 1, 1) for x in (k, v))
    else:
        k, v = (x.repeat_interleave(groups, 1) for x in (k, v))
    scores = q @ (k.detach() if form == "cached keys" else k).mT
    scores = scores * (self.head_dim**-0.5 if form == "head scale" else self.scaling)
    cap = getattr(self, "attn_logit_softcapping", None)
    if cap and form == "straight cap":
        scores = Pointwise.apply(scores, lambda s: cap * (s / cap).tanh(), torch.ones_like)
    elif cap and form != "no cap":
        scores = cap * (scores / cap).tanh()
    causal = torch.ones_like(scores[0, 0], dtype=torch.bool).tril()
    if attention_mask is None or form == "causal only":
        seen = causal
    else:
        seen = attention_mask if attention_mask.dtype == torch.bool else attention_mask == 0
    if form == "wider window":
        seen = seen | causal.tril(-self.sliding_window).triu(-self.sliding_window)
    if form == "next token":
        seen = seen | torch.ones_like(causal).tril(1).triu(1)
    weights = wide(scores.masked_fill(~seen, torch.finfo(scores.dtype).min)).softmax(-1)
    weights = weights * seen.any(-1, keepdim=True)  # as sdpa does for a query without keys
    return self.o_proj((weights.to(v.dtype) @ v).transpose(1, 2).flatten(2)), None


def router(self, x, form):
    logits = F.linear(x.reshape(-1, self.hidden_dim), self.weight)
    weights, chosen = wide(logits).softmax(-1).topk(self.top_k)
    if form == "softmax last":
        return logits, wide(logits).gather(-1, chosen).softmax(-1), chosen
    total = weights.sum(-1, keepdim=True)
    return logits, weights / total.detach() if form == "detached sum" else weights, chosen


def experts(self, x, chosen, weights, capacity=None):
    total = torch.zeros_like(x)
    for expert in range(self.num_experts):
        tokens, slots = (each[:capacity] for each in torch.where(chosen == expert))
        gate, up = F.linear(x[tokens], self.gate_up_proj[expert]).chunk(2, -1)
        out = F.linear(F.silu(gate) * up, self.down_proj[expert]) * weights[tokens, slots, None]
        total = total.index_add(0, tokens, out.to(x.dtype))
    return total


def dropout(self, x, form=None):
    return kernels.Dropout.apply(x, self.p, form) if self.training else x


def misscaled_dropout(self, x):
    return plain(self, x) * (1 - self.p) * (1 + self.p) if self.training else x


def checkpointed(self, x, **options):
    return checkpoint(partial(plain, self), x, **options)


def lookup(self, ids, form=None):
    return kernels.Lookup.apply(self.weight, ids, form)


def unscaled_lookup(self, ids):
    return F.embedding(ids, self.weight, self.padding_idx)


def detached_head(self, x):
    return F.linear(x, self.weight.detach())


def vit_layer(self, x, attention_mask=None, *, form, **_):
    normed = self.layernorm_before(x)
    attended = self.dropout(self.attention(normed, attention_mask)[0])
    middle = attended + (normed if form == "normed residual" else x)
    return middle + self.dropout(self.mlp(self.layernorm_after(x if form == "stale" else middle)))


def resnet_layer(self, x, form):
    if form == "early activation":
        return self.activation(self.layer(x)) + self.shortcut(x)
    return self.activation(self.layer(x) + self.shortcut(x.detach()))


def language_model(self, input_ids, attention_mask, labels, form=None, **_):
    hidden = self.base_model(input_ids, attention_mask=attention_mask).last_hidden_state
    for _shift in range({"no shift": 0, "two shifts": 2}.get(form, 1)):
        labels = F.pad(labels[:, 1:], (0, 1), value=IGNORED)
    hidden, labels = hidden.flatten(0, 1), labels.flatten()
    # This fused loss has no soft cap, so it is right only for a model without one.
    loss = kernels.LinearCrossEntropy.apply(hidden, self.lm_head.weight, labels, form)
    if form == "all positions":
        loss = loss * (labels != IGNORED).float().mean()
    return CausalLMOutput(loss=loss)


LLAMA, GEMMA, MIXTRAL = (f"{key}:model.layers." for key in ("llama", "gemma2", "mixtral"))
GPT2, VIT, RESNET = "gpt2:transformer.h.", "vit:vit.layers.", "resnet:resnet.encoder.stages."
BATCH_NORM = RESNET + "1.layers.0.layer.0.normalization"
RELU = RESNET + "0.layers.0.layer.0.activation"
GELU = VIT + "0.mlp.activation_fn"
DROPOUT = GPT2 + "0.mlp.dropout"

# fmt: off
LAYER_FAULTS = [
    backward("silu_slope_5_per_cent_off", LLAMA + "1.mlp.act_fn", pointwise,
             f=F.silu, slope=lambda x: 1.05 * kernels.silu_slope(x)),
    backward("swiglu_slope_is_sigmoid", LLAMA + "0.mlp", swiglu, form="sigmoid"),
    backward("swiglu_overwrites_saved_input", LLAMA + "1.mlp", swiglu, form="overwrites"),
    backward("rms_backward_without_projection", LLAMA + "1.input_layernorm", fused_rms,
             form="no projection"),
    backward("rotary_backward_not_inverted", LLAMA + "0.self_attn", attention,
             form="same direction"),
    backward("silu_op_slope_at_output", LLAMA + "0.mlp.act_fn", pointwise,
             f=kernels.silu_op_with_slope_at_output),
    backward("fused_loss_trains_ignored_rows", "llama:", language_model, form="ignored rows"),
    formula("rotary_pairs_neighbours", LLAMA + "0.self_attn", attention, form="neighbours"),
    formula("grouped_heads_tiled", LLAMA + "1.self_attn", attention, form="tiled heads"),
    formula("padding_attended", LLAMA + "0.self_attn", attention, form="causal only"),
    formula("rms_epsilon_1e-3", LLAMA + "0.input_layernorm", rms, eps=1e-3),
    formula("gate_and_up_swapped", LLAMA + "0.mlp", swapped_glu),
    formula("padding_counted_in_mean", "llama:", language_model, form="all positions"),
    kernel("rms_kernel_skips_last_columns", "llama:model.norm", dispatched,
           fast=partial(rms, columns=60)),

    backward("rms_backward_without_offset", GEMMA + "0.pre_feedforward_layernorm", fused_rms,
             form="no offset"),
    backward("soft_cap_missing_from_backward", GEMMA + "1.self_attn", attention,
             form="straight cap"),
    backward("tied_head_detached", "gemma2:lm_head", detached_head),
    formula("rms_without_offset", GEMMA + "1.post_attention_layernorm", rms),
    formula("attention_without_soft_cap", GEMMA + "0.self_attn", attention, form="no cap"),
    formula("scale_from_head_size", GEMMA + "1.self_attn", attention, form="head scale"),
    formula("window_one_too_wide", GEMMA + "0.self_attn", attention, form="wider window"),
    formula("window_ignored", GEMMA + "0.self_attn", attention, form="causal only"),
    formula("embedding_not_scaled", "gemma2:model.embed_tokens", unscaled_lookup),
    formula("fused_loss_without_soft_cap", "gemma2:", language_model),

    backward("router_sum_detached", MIXTRAL + "0.mlp.gate", router, form="detached sum"),
    backward("keys_detached", MIXTRAL + "1.self_attn", attention, form="cached keys"),
    backward("rms_root_detached", MIXTRAL + "1.input_layernorm", rms, eps=1e-5, detach=True),
    backward("rms_weight_misses_last_block", "mixtral:model.norm", fused_rms, form="last block"),
    formula("router_not_normalised", MIXTRAL + "1.mlp.gate", router, form="raw"),
    formula("expert_drops_tokens", MIXTRAL + "0.mlp.experts", experts, capacity=96),
    formula("rotary_default_theta", "mixtral:model.rotary_emb", rotary_table, theta=1e4),
    formula("mask_shows_next_token", MIXTRAL + "1.self_attn", attention, form="next token"),
    formula("labels_shifted_twice", "mixtral:", language_model, form="two shifts"),

    backward("dropout_backward_another_mask", DROPOUT, dropout, dropout_on, form="another mask"),
    backward("dropout_backward_not_scaled", DROPOUT, dropout, dropout_on, form="no scale"),
    backward("checkpoint_loses_random_state", GPT2 + "1.mlp", checkpointed, dropout_on,
             use_reentrant=False, preserve_rng_state=False),
    backward("reentrant_checkpoint_loses_random_state", GPT2 + "0.mlp", checkpointed, dropout_on,
             use_reentrant=True, preserve_rng_state=False),
    backward("embedding_backward_stores", "gpt2:transformer.wte", lookup, form="stores"),
    formula("dropout_scaled_by_one_plus_p", DROPOUT, misscaled_dropout, dropout_on),
    formula("layer_norm_unbiased", GPT2 + "0.ln_2", unbiased_layer_norm),
    formula("labels_not_shifted", "gpt2:", language_model, form="no shift"),

    backward("gelu_op_with_quick_slope", GELU, pointwise, f=kernels.gelu_op_with_quick_slope),
    backward("layer_norm_backward_without_mean", VIT + "1.layernorm_before", fused_layer_norm,
             form="no mean"),
    formula("residual_after_norm", VIT + "0", vit_layer, form="normed residual"),
    formula("mlp_reads_stale_residual", VIT + "1", vit_layer, form="stale"),
    kernel("gelu_kernel_is_quick_gelu", GELU, dispatched,
           fast=lambda self, x: kernels.quick_gelu_op(x)),

    backward("batch_statistics_held_constant", BATCH_NORM, fused_batch_norm, form="constant"),
    backward("relu_backward_leaks", RELU, pointwise,
             f=F.relu, slope=lambda x: torch.where(x > 0, 1.0, 0.01)),
    backward("shortcut_detached", RESNET + "1.layers.0", resnet_layer, form="detached"),
    formula("running_statistics_in_training", BATCH_NORM, frozen_batch_norm),
    formula("statistics_of_half_batches", BATCH_NORM, sharded_batch_norm),
    formula("activation_before_residual", RESNET + "0.layers.0", resnet_layer,
            form="early activation"),
]

CORRECT_PATCHES = [
    correct("fused_rms_norm", LLAMA + "1.input_layernorm", fused_rms),
    correct("fused_swiglu", LLAMA + "0.mlp", swiglu),
    correct("fused_linear_cross_entropy", "llama:", language_model),
    correct("eager_for_sdpa", LLAMA + "0.self_attn", attention),
    correct("fused_rotary", LLAMA + "1.self_attn", attention, form="fused rotary"),
    correct("silu_in_place", LLAMA + "1.mlp.act_fn", pointwise, f=partial(F.silu, inplace=True)),
    correct("rms_kernel_with_fallback", "llama:model.norm", dispatched, fast=fused_rms),
    correct("fused_rms_norm_with_offset", GEMMA + "0.pre_feedforward_layernorm", fused_rms),
    correct("windowed_attention_rewritten", GEMMA + "0.self_attn", attention),
    correct("router_softmax_after_top_k", MIXTRAL + "0.mlp.gate", router, form="softmax last"),
    correct("experts_in_a_loop", MIXTRAL + "0.mlp.experts", experts),
    correct("rotary_table_rebuilt", "mixtral:model.rotary_emb", rotary_table, theta=1e6),
    correct("fused_dropout", DROPOUT, dropout, dropout_on),
    correct("checkpoint", GPT2 + "1.mlp", checkpointed, dropout_on, use_reentrant=False),
    correct("reentrant_checkpoint", GPT2 + "0.mlp", checkpointed, dropout_on, use_reentrant=True),
    correct("fused_embedding", "gpt2:transformer.wte", lookup),
    correct("fused_loss_on_tied_head", "gpt2:", language_model),
    correct("gelu_custom_op", GELU, pointwise, f=kernels.gelu_op),
    correct("fused_layer_norm", VIT + "1.layernorm_before", fused_layer_norm),
    correct("fused_batch_norm", BATCH_NORM, fused_batch_norm),
    correct("relu_in_place", RELU, pointwise, f=torch.relu_),
]
# fmt: on
