"""What `truestep.compare` costs on a torch module for each recipe, in plain float32 runs of it."""

import copy
import itertools
import sys
import time
from pathlib import Path

import torch
import transformers
from torch import nn

import truestep

STEPS = 300  # the default
QUANTISED = "float8+tensorwise,float8+rowwise,float8+blockwise,mxfp8,mxfp4,nvfp4"
USUAL = "float32,bfloat16+mixed,bfloat16,bfloat16+kahan,bfloat16+stochastic"


def mlp(rows, *widths):
    pairs = itertools.pairwise(widths)
    model = nn.Sequential(*(x for pair in pairs for x in (nn.Linear(*pair), nn.ReLU())))[:-1]
    inputs, mixing = torch.randn(STEPS, rows, widths[0]), torch.randn(widths[0], widths[-1])
    return model, [(x, (x @ mixing).argmax(1)) for x in inputs], nn.CrossEntropyLoss()


def llama():
    """It learns the bytes of a page of the manual, 8 stretches of 64 at a time."""
    sizes = {"hidden_size": 128, "intermediate_size": 256, "num_attention_heads": 4}
    config = transformers.LlamaConfig(vocab_size=256, num_hidden_layers=2, **sizes)
    text = torch.tensor(list((Path(__file__).parents[1] / "docs" / "check.md").read_bytes()))
    tokens = text[torch.randint(len(text) - 64, (STEPS, 8, 1)) + torch.arange(64)]
    batches = [{"input_ids": each, "labels": each} for each in tokens]
    return transformers.LlamaForCausalLM(config), batches, lambda output: output.loss


CASES = {
    "llama": (llama, QUANTISED),
    "llama-usual": (llama, USUAL),
    "mlp": (lambda: mlp(128, 784, 512, 10), USUAL),
    "small-mlp": (lambda: mlp(32, 64, 128, 64, 10), USUAL),
}


def seconds(work):
    start = time.perf_counter()
    result = work()
    return time.perf_counter() - start, result


def train(model, batches, loss):
    optimizer = torch.optim.AdamW(model.parameters())
    for batch in batches:
        optimizer.zero_grad()
        value = loss(model(**batch)) if isinstance(batch, dict) else loss(model(batch[0]), batch[1])
        value.backward()
        optimizer.step()


def measure(name, make, formats):
    torch.manual_seed(0)
    model, batches, loss = make()
    given = {"loss": loss, "optimizer": torch.optim.AdamW, "formats": formats}
    truestep.compare(model, batches, steps=1, **given)  # much is loaded on first use
    plain, _ = seconds(lambda: train(copy.deepcopy(model), batches, loss))
    compared, report = seconds(lambda: truestep.compare(model, batches, steps=STEPS, **given))
    asked, searches = formats.count(",") + 1, sum(x.remedy is not None for x in report.recipes)
    print(f"{name}: {compared:.1f} s for {asked} recipes, and {plain:.2f} s for a plain run")
    print(
        f"  {compared / plain / asked:.1f} runs each, with {searches} searches for layers to keep"
    )
    return report


if __name__ == "__main__":
    for name in sys.argv[1:] or CASES:
        measure(name, *CASES[name])
