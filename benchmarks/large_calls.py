"""Times the verdict on a bfloat16 op and its VJP, beside plain float64 torch for the same."""

import statistics
import time
import tracemalloc
from collections.abc import Callable
from typing import Any

import torch
from timing import processor
from torch.nn import functional

import truestep

ROUNDS = 3


def attention(query: Any, key: Any, value: Any) -> Any:
    hidden = torch.ones(query.shape[-2], key.shape[-2], dtype=torch.bool).triu(1)
    scores = query @ key.mT * query.shape[-1] ** -0.5
    return scores.masked_fill(hidden, -torch.inf).softmax(-1) @ value


def flash(*inputs: Any) -> Any:
    return functional.scaled_dot_product_attention(*inputs, is_causal=True)


def layer_norm(x: Any, weight: Any, bias: Any) -> Any:
    return functional.layer_norm(x, weight.shape, weight, bias)


def rms_norm(x: Any, weight: Any) -> Any:
    return functional.rms_norm(x, weight.shape, weight, 1e-5)


def in_float32(function: Callable[..., Any]) -> Callable[..., Any]:
    """For ops whose bfloat16 kernel in torch is very slow, or sums in 16 bits."""
    return lambda *inputs: function(*(each.float() for each in inputs)).bfloat16()


def both_ways(function: Callable[..., Any], inputs: list[Any], cotangent: Any) -> tuple[Any, Any]:
    output = function(*inputs)
    reals = [each for each in inputs if each.requires_grad]
    return output, [*torch.autograd.grad(output, reals, cotangent), None][: len(inputs)]


def seconds(call: Callable[[], object]) -> float:
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


def measure(op: str, kernel: Any, peers: list[Any], inputs: list[Any], **attributes: Any) -> None:
    def leaves(dtype: torch.dtype) -> list[Any]:
        return [
            x.to(dtype).detach().requires_grad_() if x.is_floating_point() else x for x in inputs
        ]

    inputs = leaves(torch.bfloat16)
    cotangent = torch.randn_like(kernel(*inputs))
    output, gradients = both_ways(kernel, inputs, cotangent)
    doubles, double = leaves(torch.float64), cotangent.double()

    def judge() -> None:
        truestep.check_op(op, inputs, output, **attributes).assert_passed()
        truestep.check_vjp(op, inputs, cotangent, gradients, **attributes).assert_passed()

    first = seconds(judge)
    rivals = [judge, *(lambda x=each: both_ways(x, doubles, double) for each in peers)]
    rounds = [[seconds(each) for each in rivals] for _ in range(ROUNDS)]
    ours, *theirs = map(statistics.median, zip(*rounds, strict=True))
    tracemalloc.start()
    judge()
    megabytes = tracemalloc.get_traced_memory()[1] / 2**20
    tracemalloc.stop()
    against = "".join(f"{each:8.2f}{ours / each:6.1f}x" for each in theirs)
    shape = "x".join(map(str, inputs[0].shape))
    print(f"{op:14}{shape:15}{first:7.2f}{ours:7.2f}{megabytes:6.0f}{against}", flush=True)


def main() -> None:
    torch.manual_seed(0)
    print(f"{processor()}, {torch.get_num_threads()} threads, torch {torch.__version__}")
    print("Seconds for the first verdict and later ones, MB beyond the tensors, and float64 torch")
    print("(for attention: written out, and then its fused kernel)")
    heads = [torch.randn(1, 12, 1024, 64) for _ in range(3)]
    measure("attention", flash, [attention, flash], heads, is_causal=True)
    square, vectors = torch.randn(4096, 4096), list(torch.randn(2, 4096))
    measure("matmul", in_float32(torch.matmul), [torch.matmul], [square, torch.randn_like(square)])
    measure("layer_norm", in_float32(layer_norm), [layer_norm], [square, *vectors])
    measure("rms_norm", rms_norm, [rms_norm], [square, vectors[0]], eps=1e-5)
    logits = [torch.randn(1024, 50257), torch.randint(50257, (1024,))]
    measure("cross_entropy", functional.cross_entropy, [functional.cross_entropy], logits)


if __name__ == "__main__":
    main()
