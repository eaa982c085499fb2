"""The layers of transformers' models, each against its own traced forward."""

import copy
from functools import cache
from itertools import product

import pytest

from truestep import check_call

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")

_SIZES = {
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 1,
    "num_attention_heads": 4,
}
_DECODER = _SIZES | {"vocab_size": 64, "num_key_value_heads": 2, "head_dim": 8, "use_cache": False}
_NO_DROPOUT = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
_CAPS = {"attn_logit_softcapping": 2.0, "final_logit_softcapping": 3.0, "query_pre_attn_scalar": 8}
MODELS = {
    "LlamaForCausalLM": _DECODER,
    "Gemma2ForCausalLM": _DECODER | _CAPS | {"sliding_window": 4},
    "MixtralForCausalLM": _DECODER | {"num_local_experts": 4},
    "GPT2LMHeadModel": {
        "n_embd": 32,
        "n_layer": 1,
        "n_head": 4,
        "vocab_size": 64,
        "n_positions": 16,
    }
    | {"resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0, "use_cache": False},
    "BertForMaskedLM": _SIZES | _NO_DROPOUT | {"vocab_size": 64, "max_position_embeddings": 16},
    "ViTForImageClassification": _SIZES | {"image_size": 16, "patch_size": 8, "num_labels": 5},
    "ResNetForImageClassification": {
        "embedding_size": 8,
        "hidden_sizes": [16],
        "depths": [1],
        "num_labels": 5,
    },
}


@cache
def built(name, attention, is_training, dtype):
    """The model, a batch with labels, and the first call of each kind of layer in it."""
    torch.manual_seed(0)
    kind = getattr(transformers, name)
    config = kind.config_class(**MODELS[name], initializer_range=0.2, attn_implementation=attention)
    model = kind(config).train(is_training)
    for each in model.parameters():  # as `from_pretrained` does, it leaves the rotary angles wide
        each.data = (each + 0.1 * torch.randn_like(each)).detach().to(dtype)
    if "Image" in name:
        model.to(dtype)
        batch = {"pixel_values": torch.randn(4, 3, 16, 16).to(dtype), "labels": torch.arange(4)}
    else:
        tokens, mask = torch.randint(1, 64, (2, 8)), torch.ones(2, 8, dtype=torch.long)
        mask[1, 6:] = 0
        batch = {"input_ids": tokens, "attention_mask": mask, "labels": tokens}
    calls = {}

    def note(layer, args, kwargs):
        calls.setdefault(type(layer).__name__, (layer, *_leaves((args, kwargs))))

    hooks = [x.register_forward_pre_hook(note, with_kwargs=True) for x in model.modules()]
    model(**batch)
    for each in hooks:
        each.remove()
    return model, batch, calls


def _leaves(tree):
    def leaf(x):
        return x.detach().clone().requires_grad_(x.requires_grad)

    return torch.utils._pytree.tree_map_only(torch.Tensor, leaf, tree)


def frozen(layer, is_frozen):
    layer = copy.deepcopy(layer)
    for path, module in layer.named_modules():
        for name, each in module.named_parameters(recurse=False):
            each.requires_grad_(not is_frozen(module, f"{path}.{name}"))
    return layer


def each_model(*quick):
    """The models whose names start as in `quick` have one form among the quick tests."""
    cases = []
    for at, name in enumerate(MODELS):
        # transformers has no sdpa for these two.
        kinds = ["eager"] if name.startswith(("Gemma2", "ResNet")) else ["eager", "sdpa"]
        forms = [*product(kinds, (False, True), (torch.float32, torch.bfloat16))]
        for form in forms:
            is_quick = name.startswith(quick) and form == forms[(3 * at + 1) % len(forms)]
            label = f"{name}-{form[0]}-{'train' if form[1] else 'eval'}-{form[2].itemsize * 8}"
            cases.append(
                pytest.param(name, *form, marks=() if is_quick else pytest.mark.full, id=label)
            )
    return pytest.mark.parametrize(("name", "attention", "is_training", "dtype"), cases)


# On a CPU, torch adds up their gradients in 16 bits: see docs/findings.md.
_SHORT_SUMS = torch.nn.LayerNorm, torch.nn.Embedding, torch.nn.Conv2d, torch.nn.MaxPool2d
# A softmax ignores what is added to every key, so their true gradient is a zero by cancellation.
_KEY_BIASES = "key.bias", "k_proj.bias", "c_attn.bias"


@each_model(*MODELS)
def test_a_whole_model_passes_forward(name, attention, is_training, dtype):
    model, batch, _ = built(name, attention, is_training, dtype)
    model = frozen(model, lambda *_: True)
    assert [each.verdict for each in check_call(model, model, (), **batch).results] == ["pass"]


@each_model("Llama", "Mixtral")
def test_each_kind_of_layer_passes_both_ways(name, attention, is_training, dtype):
    def is_frozen(module, path):
        return path.endswith(_KEY_BIASES) or (is_narrow and isinstance(module, _SHORT_SUMS))

    def may_be(kind, layer):
        """In bfloat16, the gradient of the input of a ResNet's layer may meet those sums too."""
        if is_narrow and any(isinstance(x, _SHORT_SUMS[2:]) for x in layer.modules()):
            return "pass", "undecided", "fail"
        return ("pass", "undecided") if is_narrow and kind == "MixtralDecoderLayer" else ("pass",)

    is_narrow = dtype == torch.bfloat16
    for kind, (layer, args, kwargs) in built(name, attention, is_training, dtype)[2].items():
        if not isinstance(layer, transformers.PreTrainedModel):
            layer = frozen(layer, is_frozen)
            forward, *backward = check_call(layer, layer, args, **kwargs).results
            assert forward.verdict == "pass", (kind, forward.reason)
            for each in backward:
                assert each.verdict in may_be(kind, layer), (kind, each.reason)


def test_attention_with_a_wrong_scale_fails():
    layer, args, kwargs = built("LlamaForCausalLM", "eager", False, torch.bfloat16)[2][
        "LlamaAttention"
    ]
    wrong = copy.deepcopy(layer)
    wrong.scaling *= 1.25
    assert [x.verdict for x in check_call(wrong, layer, args, **kwargs).results] == ["fail"] * 2
