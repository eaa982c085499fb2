"""Calls that are cut from one forward and backward pass of distilgpt2."""

from functools import cache

import torch

from tiled import data

MODEL = "distilbert/distilgpt2"
_TEXT = """The harbour master kept two ledgers. In the first she wrote down every boat that came in,
with its draught, its cargo and the hour of the tide; in the second she wrote what the skippers
claimed. By March the two differed by 412 barrels of herring, three anchors and a piano.

"Nobody loses a piano," said the inspector, who had come up from the capital on the night train.
She agreed that it was unusual, and asked whether he took milk.

def balance(rows):
    total = 0.0
    for name, count, price in rows:
        total += count * price
    return round(total, 2)

Bread needs only flour, water, salt and time. Mix 500 g of flour with 350 ml of water, leave it
overnight, fold it twice in the morning, and bake it at 240 degrees until it sounds hollow. A cold
kitchen slows the yeast, which improves the flavour but tries the patience of the household.

Glaciers move because ice, under its own weight, behaves like a very stiff liquid. The middle of
the stream travels faster than the edges, so a straight line of stakes becomes a curve within one
summer. Where the bed steepens, the surface cracks, and meltwater pours down to the rock below.

Q: When does the last ferry leave? A: At 9:45 on weekdays, and not at all in January. Yes, yes,
yes, yes, we know. Tickets are sold on board, and bicycles, dogs and small children travel free."""


@cache
def _record():
    """The next tokens, and by name each module with its input, its output and their gradients."""
    from transformers import AutoModelForCausalLM, AutoTokenizer

    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32).eval()
    tokens = AutoTokenizer.from_pretrained(MODEL)(_TEXT, return_tensors="pt").input_ids[0]
    seen = {}
    for name, module in model.named_modules():
        if name.endswith(("ln_1", "ln_2", "c_attn", "c_proj", "c_fc", "act", "lm_head")):
            module.register_forward_hook(
                lambda module, inputs, y, name=name: seen.update({name: (module, inputs[0], y)})
            )
    logits = model(tokens[None, :-1]).logits[0]
    loss = torch.nn.functional.cross_entropy(logits, tokens[1:], reduction="sum")
    gradients = iter(torch.autograd.grad(loss, [x for _, *pair in seen.values() for x in pair]))
    return tokens[1:], {
        name: (module, x.detach()[0], y.detach()[0], next(gradients)[0], next(gradients)[0])
        for name, (module, x, y) in seen.items()
    }


def _heads(x, first):
    return x.unflatten(1, (12, 64)).transpose(0, 1).roll(-first, 0)[None]


def _crop(x, shape):
    """It starts again wherever `x` is too short."""
    for dim, size in enumerate(shape):
        x = x.index_select(dim, torch.arange(size) % x.shape[dim])
    return x.detach()


def draw(op, sizes, attributes, backward, rng):
    tokens, record = _record()
    layer, shapes = f"transformer.h.{rng.randrange(6)}.", data.shapes(op, sizes, attributes)
    # The first token's activations are far the largest, so half of the slices hold it.
    start = rng.choice([0, rng.randrange(len(tokens) // 2)])

    def at(*names):
        module, *tensors = record[rng.choice([layer + name for name in names] or ["lm_head"])]
        return module, *(x[start:] for x in tensors)

    noise = torch.randn(shapes[-1], generator=torch.Generator().manual_seed(rng.getrandbits(32)))
    if op == "attention":
        head, mixed, dy = rng.randrange(12), at("attn.c_attn")[2], at("attn.c_proj")[3]
        tensors = [_heads(x, head) for x in (*mixed.chunk(3, 1), dy)]
    elif op in ("matmul", "linear"):
        module, x, _, _, dy = at("attn.c_attn", "attn.c_proj", "mlp.c_fc", "mlp.c_proj")
        weights = [module.weight] if op == "matmul" else [module.weight.T, module.bias]
        tensors = [x, *weights, dy]
    elif op in ("layer_norm", "rms_norm"):
        module, x, _, _, dy = at("ln_1", "ln_2")
        tensors = [x, module.weight, *[module.bias] * (op == "layer_norm"), dy]
    elif op in ("gelu", "silu"):
        _, x, _, _, dy = at("mlp.act")
        tensors = [x, dy]
    elif op in ("sum", "mean", "var"):
        tensors = [at("ln_1", "ln_2")[1], noise]
    else:
        tensors = [at()[2], noise]
    tensors = [_crop(x, shape) for x, shape in zip(tensors, shapes, strict=True)]
    target = _crop(tokens[start:], sizes[:1]) % sizes[-1]
    return data.assemble(op, tensors, attributes, backward, target)
