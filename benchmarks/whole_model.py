"""`check_model` on distilgpt2 with 256 tokens, beside a plain forward and backward."""

import resource
import statistics
import time

import torch
import transformers

import truestep


def seconds(run):
    began = time.perf_counter()
    result = run()
    return time.perf_counter() - began, result


def main():
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2").train()
    tokenizer = transformers.AutoTokenizer.from_pretrained("distilbert/distilgpt2")
    with open(statistics.__file__, encoding="utf-8") as text:
        tokens = tokenizer(text.read(3000), return_tensors="pt").input_ids[:, :256]
    batch = {"input_ids": tokens, "labels": tokens}

    def step():
        model(**batch).loss.backward()
        model.zero_grad()

    plain = statistics.median(seconds(step)[0] for _ in range(5))
    taken, report = seconds(lambda: truestep.check_model(model, batch, cases=None))
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
    print(report)
    print(f"{taken:.1f} s, {taken / plain:.1f} times a plain step of {plain:.2f} s; {peak:.1f} GiB")


if __name__ == "__main__":
    main()
