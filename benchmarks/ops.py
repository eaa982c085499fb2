"""Times each op that does arithmetic, with its VJP, in float32 on the CPU, beside torch's.

Ours is bound once, as in a graph. Run it with `make benchmark`, or with the names of some ops.
"""

import statistics
import sys
from functools import reduce
from typing import Any, NamedTuple

import llvmlite
import numpy as np
import torch
from timing import Step, processor, time_round
from torch.nn import functional

from truestep.backends import get_backend
from truestep.core.op_table import OPS
from truestep.impl.cpu.threads import thread_limit

ROUNDS, REPEATS = 5, 7
REST = 0.03  # seconds; neither side's threads spin for longer

ROWS, LOGITS, IMAGES = (512, 1024), (512, 1000), (32, 32, 28, 28)
HEADS = (4, 8, 256, 64)


class Case(NamedTuple):
    op: str
    shapes: list[tuple[int, ...] | None]
    attributes: dict[str, Any] = {}  # noqa: RUF012  (never changed)
    variant: str = ""


_UNARY = "negate exp log sqrt abs relu tanh sigmoid softplus gelu silu"
_BINARY = "add subtract multiply divide power maximum mse_loss binary_cross_entropy_with_logits"
CASES = [
    *(Case(op, [ROWS]) for op in _UNARY.split()),
    *(Case(op, [ROWS, ROWS]) for op in _BINARY.split()),
    Case("gelu", [ROWS], {"approximate": "tanh"}, "tanh"),
    Case("multiply", [ROWS, ROWS[1:]], variant="by a row"),
    Case("multiply", [ROWS, ()], variant="by a number"),
    Case("add", [IMAGES, (32, 1, 1)], variant="by channel"),
    Case("power", [ROWS, ()], variant="by a number"),
    Case("where", [ROWS] * 3),
    Case("dropout", [ROWS, ROWS], {"p": 0.1}),
    *(Case(op, [ROWS], {"dim": -1}) for op in ("sum", "mean", "var", "max", "logsumexp")),
    *(Case(op, [IMAGES], {"dim": (0, 2, 3)}, "by channel") for op in ("mean", "var")),
    *(Case(op, [ROWS], {"dim": -1}) for op in ("softmax", "log_softmax")),
    Case("softmax", [IMAGES], {"dim": 1}, "of channels"),
    Case("sum", [ROWS], {"dim": 0}, "of columns"),
    Case("gather", [ROWS, (512, 256)], {"dim": 1}),
    Case("embedding", [(8, 256), (8000, 256)]),
    Case("matmul", [(16, 128, 128), (16, 128, 128)]),
    Case("linear", [(128, 784), (512, 784), (512,)]),
    *(
        Case("conv2d", [(batch, x, side, side), (y, x, 3, 3), (y,)], {"padding": 1}, f"{x} to {y}")
        for batch, x, y, side in [
            (16, 3, 32, 32),
            (16, 32, 32, 28),
            (8, 128, 128, 14),
            (8, 256, 512, 7),
        ]
    ),
    Case("conv2d", [IMAGES, (32, 1, 3, 3), (32,)], {"padding": 1, "groups": 32}, "depthwise"),
    *(Case(op, [IMAGES], {"kernel_size": 2}) for op in ("max_pool2d", "avg_pool2d")),
    Case("layer_norm", [ROWS, ROWS[1:], ROWS[1:]], {"normalized_shape": ROWS[1:]}),
    Case("rms_norm", [ROWS, ROWS[1:]], {"normalized_shape": ROWS[1:], "eps": 1e-6}),
    Case("batch_norm", [IMAGES, None, None, (32,), (32,)], {"training": True}),
    Case("scaled_dot_product_attention", [(4, 4, 128, 64)] * 3 + [None] * 2, {"is_causal": True}),
    Case("cross_entropy", [LOGITS, LOGITS[:1]]),
    *(Case(op, [ROWS, ROWS]) for op in ("swiglu", "geglu")),
    Case("swiglu", [ROWS, None], variant="packed"),
    Case("group_norm", [IMAGES, (32,), (32,)], {"num_groups": 8}),
    Case("rope", [HEADS, *[(256, 32)] * 2]),
    Case("rope", [HEADS, *[(256, 32)] * 2], {"interleaved": True}, "interleaved"),
    Case("kl_div", [LOGITS, LOGITS], {"reduction": "batchmean"}),
    Case("linear_cross_entropy", [(256, 256), (8000, 256), (256,), None]),
]


def draw(case: Case, generator: np.random.Generator) -> list[Any]:
    op, inputs = OPS[case.op], []
    for input, role, shape in zip(op.inputs, op.roles(case.shapes), case.shapes, strict=True):
        if role is None:
            inputs.append(None)
        elif role == "index":
            inputs.append(generator.integers(input.limit(case.shapes, case.attributes), size=shape))
        elif role == "mask":
            inputs.append(generator.random(shape) > 0.1)
        elif input.domain in ("any", "exponent"):
            inputs.append(generator.standard_normal(shape, np.float32))
        else:
            inputs.append(generator.uniform(0.01, 1, shape).astype(np.float32))
    return inputs


def rope(input: Any, cos: Any, sin: Any, interleaved: bool = False) -> torch.Tensor:
    x, y = input.unflatten(-1, (-1, 2)).unbind(-1) if interleaved else input.chunk(2, -1)
    turned = [x * cos - y * sin, y * cos + x * sin]
    return torch.stack(turned, -1).flatten(-2) if interleaved else torch.cat(turned, -1)


def by_torch(case: Case, tensors: list[Any]) -> torch.Tensor:
    op = OPS[case.op]
    if case.op == "rope":
        return rope(*tensors, **case.attributes)
    if case.op in ("swiglu", "geglu"):
        gate, up = tensors[0].chunk(2, -1) if tensors[1] is None else tensors
        return (functional.silu if case.op == "swiglu" else functional.gelu)(gate) * up
    function = reduce(getattr, op.torch_name.split("."), torch)
    if case.op == "dropout":
        return function(*tensors, 1 / (1 - case.attributes["p"]))
    return function(**op.keywords(tensors, case.attributes))


def rivals(case: Case) -> list[Step]:
    """Ours and torch's, once they are seen to agree."""
    op, generator = OPS[case.op], np.random.default_rng(0)
    arrays, wanted = draw(case, generator), [x == "real" for x in op.roles(case.shapes)]
    kernel = get_backend("float32").kernel(op, case.shapes, op.resolve(case.attributes), wanted)
    given = generator.standard_normal(op.output_shape(case.shapes, case.attributes), np.float32)
    pairs = zip(arrays, wanted, strict=True)
    tensors = [x if x is None else torch.tensor(x, requires_grad=flag) for x, flag in pairs]
    reals, cotangent = (
        [x for x in tensors if x is not None and x.requires_grad],
        torch.tensor(given),
    )

    def ours() -> list[Any]:
        return [kernel.forward(*arrays), *kernel.backward(given, *arrays)]

    def theirs() -> list[Any]:
        result = by_torch(case, tensors)
        return [result, *torch.autograd.grad(result, reals, cotangent)]

    for got, other in zip([x for x in ours() if x is not None], theirs(), strict=True):
        other = other.detach().numpy()
        np.testing.assert_allclose(got, other, 0, 1e-4 * np.abs(other).max(), err_msg=case.op)
    return [ours, theirs]


def main() -> None:
    threads = thread_limit()
    torch.set_num_threads(threads)
    print(f"{processor()}, {torch.backends.cpu.get_cpu_capability()}, {threads} thread(s) each")
    print(", ".join(f"{each.__name__} {each.__version__}" for each in (np, llvmlite, torch)))
    print(f"Each op with its VJP in float32: medians of {ROUNDS} alternating rounds\n")
    print(f"{'op':34}{'first input':20}{'truestep':>12}{'torch':>12}   speed ratio")
    for case in (x for x in CASES if x.op in (sys.argv[1:] or OPS)):
        steps = rivals(case)
        rounds = [[time_round(step, REPEATS, REST) for step in steps] for _ in range(ROUNDS)]
        ours, theirs = np.transpose(rounds)
        title, ratios = ", ".join(filter(None, (case.op, case.variant))), theirs / ours
        times = "".join(f"{statistics.median(each) * 1e6:9.0f} us" for each in (ours, theirs))
        print(
            f"{title:34}{'x'.join(map(str, case.shapes[0])):20}{times}   "
            f"{statistics.median(ratios):5.2f} ({min(ratios):.2f}-{max(ratios):.2f})",
            flush=True,
        )


if __name__ == "__main__":
    main()
