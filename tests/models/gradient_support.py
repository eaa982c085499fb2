"""Tiny models from transformers, and a correct loop that accumulates their gradients."""

import torch
import transformers

_SIZES = {
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
}
_DECODER = _SIZES | {"vocab_size": 64, "num_key_value_heads": 2, "head_dim": 8, "use_cache": False}
_GPT2 = {"n_embd": 32, "n_layer": 2, "n_head": 4, "vocab_size": 64, "n_positions": 16}
MODELS = {
    "LlamaForCausalLM": _DECODER,
    "Gemma2ForCausalLM": _DECODER | {"sliding_window": 4, "query_pre_attn_scalar": 8},
    "MixtralForCausalLM": _DECODER | {"num_local_experts": 4},
    "GPT2LMHeadModel": _GPT2 | {"resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0},
    "ViTForImageClassification": _SIZES | {"image_size": 16, "patch_size": 8, "num_labels": 5},
    "ResNetForImageClassification": {
        "embedding_size": 8,
        "hidden_sizes": [16],
        "depths": [1],
        "num_labels": 5,
    },
}
# The dtype of the parameters, and that of autocast.
RECIPES = {
    "float32": (torch.float32, None),
    "bfloat16": (torch.bfloat16, None),
    "autocast": (torch.float32, torch.bfloat16),
}


def loss_of(output):
    return output.loss


def built(name, dtype=torch.float32, seed=0, rows=8, **settings):
    """A model and a batch. Odd seeds move the parameters far from where training starts."""
    torch.manual_seed(seed)
    kind, spread = getattr(transformers, name), 0.2 if seed % 2 else 0.02
    model = kind(kind.config_class(**MODELS[name] | settings, initializer_range=spread)).train()
    for each in model.parameters():
        each.data = (each + 0.1 * (seed % 2) * torch.randn_like(each)).detach().to(dtype)
    if "Image" in name:
        pixels = torch.randn(rows, 3, 16, 16).to(dtype)
        return model.to(dtype), {"pixel_values": pixels, "labels": torch.randint(5, (rows,))}
    tokens = torch.randint(1, 64, (rows, 8))
    return model, {"input_ids": tokens, "labels": tokens.clone()}


def split(batch, count):
    parts = zip(*(each.chunk(count) for each in batch.values()), strict=True)
    return [dict(zip(batch, each, strict=True)) for each in parts]


def accumulate(model, batch, count=1, autocast=None, weights=None):
    for at, part in enumerate(split(batch, count)):
        with torch.autocast("cpu", autocast, enabled=autocast is not None):
            loss = model(**part).loss
        (loss / count if weights is None else loss * weights[at]).backward()


def small():
    torch.manual_seed(0)
    layers = torch.nn.Linear(6, 16), torch.nn.Tanh(), torch.nn.Linear(16, 3)
    return torch.nn.Sequential(*layers), (torch.randn(8, 6), torch.randint(3, (8,)))
