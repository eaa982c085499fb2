"""Six small models, each with a batch for which `model(**batch).loss` is the loss."""

from contextlib import nullcontext
from functools import partial

import torch
import transformers as hf

ROWS, TOKENS, VOCABULARY, CLASSES = 8, 24, 96, 10
IGNORED = -100
# Shorter than gemma2's window, so that only padding on the left leaves a query without keys.
PADDING = (0, 1, 0, 3, 7, 2, 6, 5)
PROMPTS = (1, 2, 4, 3, 9, 6, 13, 11)

TEXT = {"vocab_size": VOCABULARY, "bos_token_id": 1, "eos_token_id": 2, "use_cache": False}
WIDTHS = {"hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4}
DECODER = {**TEXT, **WIDTHS, "num_key_value_heads": 2, "head_dim": 16, "intermediate_size": 96}


def text(left=False):
    """Rows of a prompt, whose labels are ignored, and an answer."""
    positions, padding = torch.arange(TOKENS), torch.tensor(PADDING)[:, None]
    start = padding if left else 0
    real = (positions >= start) & (positions < start + TOKENS - padding)
    answer = real & (positions >= start + torch.tensor(PROMPTS)[:, None])
    ids = torch.randint(3, VOCABULARY, (ROWS, TOKENS)) * real
    return {"input_ids": ids, "attention_mask": real.long(), "labels": ids.where(answer, IGNORED)}


def images(size):
    pixels = torch.randn(ROWS, 3, size, size)
    return {"pixel_values": pixels, "labels": torch.randint(CLASSES, (ROWS,))}


def llama():
    return hf.LlamaForCausalLM(hf.LlamaConfig(**DECODER)), text(left=True)


def gemma2():
    config = hf.Gemma2Config(
        **DECODER,
        sliding_window=8,
        query_pre_attn_scalar=18,
        attn_logit_softcapping=5.0,
        final_logit_softcapping=8.0,
        attn_implementation="eager",  # sdpa has no soft cap
    )
    return hf.Gemma2ForCausalLM(config), text()


def mixtral():
    config = hf.MixtralConfig(**DECODER, num_local_experts=4, num_experts_per_tok=2)
    return hf.MixtralForCausalLM(config), text()


def gpt2():
    dropouts = {"attn_pdrop": 0.0, "embd_pdrop": 0.0, "resid_pdrop": 0.0}
    config = hf.GPT2Config(**TEXT, **dropouts, n_embd=64, n_layer=2, n_head=4, n_positions=32)
    model = hf.GPT2LMHeadModel(config)
    model.loss_type = "ForCausalLM"  # the default, which otherwise comes with a warning
    return model, text()


def vit():
    sizes = {"intermediate_size": 96, "image_size": 16, "patch_size": 4, "num_labels": CLASSES}
    return hf.ViTForImageClassification(hf.ViTConfig(**WIDTHS, **sizes)), images(16)


def resnet():
    sizes = {"embedding_size": 16, "hidden_sizes": [16, 32], "num_labels": CLASSES}
    config = hf.ResNetConfig(**sizes, depths=[1, 1], layer_type="basic")
    return hf.ResNetForImageClassification(config), images(24)


@torch.no_grad()
def spread(model):
    """Fresh weights hide faults: attention is uniform, activations linear, norms the identity."""
    for name, parameter in model.named_parameters():
        owner = model.get_submodule(name.rpartition(".")[0])
        noise = torch.randn_like(parameter)
        if parameter.ndim == 1:
            parameter += 0.2 * noise
        elif isinstance(owner, torch.nn.Embedding) or name.endswith(("embeddings", "cls_token")):
            parameter.copy_(0.2 * noise)
        else:
            transposed = isinstance(owner, hf.pytorch_utils.Conv1D)
            fan_in = parameter[0].numel() if parameter.ndim == 4 else parameter.shape[-1]
            parameter.copy_(1.3 * noise / (len(parameter) if transposed else fan_in) ** 0.5)


def make(build, seed=0):
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        model, batch = build()
        spread(model)
    return model.train(), batch


MODELS = {f.__name__: partial(make, f) for f in (llama, gemma2, mixtral, gpt2, vit, resnet)}


def in_mode(model, batch, mode):
    """The model (converted in place), the batch, and a context for the forward pass."""
    if mode == "float32":
        return model, batch, nullcontext()
    if mode == "autocast":
        return model, batch, torch.autocast(model.device.type, torch.bfloat16)
    if mode != "bfloat16":
        raise ValueError(f"unknown mode {mode!r}")
    # As `from_pretrained` does, keep the rotary frequencies in float32.
    kept = {name: each for name, each in model.named_buffers() if name.endswith("inv_freq")}
    model.bfloat16()
    for name, buffer in kept.items():
        owner, _, attribute = name.rpartition(".")
        setattr(model.get_submodule(owner), attribute, buffer)
    batch = {key: x.bfloat16() if x.is_floating_point() else x for key, x in batch.items()}
    return model, batch, nullcontext()
