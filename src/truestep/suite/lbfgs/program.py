"""A case as source text. The row runs this very text, so a reproduction cannot differ from it."""

import inspect
import itertools
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from truestep.adapters.inputs.layouts import GuardedArray, place
from truestep.adapters.inputs.values import stored
from truestep.adapters.scripts import (
    moved_source,
    numpy_imports,
    numpy_source,
    torch_source,
)
from truestep.core.formats import Format
from truestep.suite.lbfgs.cases import Case
from truestep.suite.lbfgs.objectives import OBJECTIVES


@dataclass(frozen=True)
class Library:
    """Source text for one kind of array."""

    imports: Callable[[GuardedArray], list[str]]
    param: Callable[[GuardedArray], str]
    module: str
    state: str  # where `optimizer` keeps its state
    rounded: str  # the list `values`, rounded to the format
    # The end of the closure. Like autograd, it writes each gradient over the last.
    hand_over: Callable[[], tuple[str, ...]]


NUMPY = Library(
    numpy_imports,
    numpy_source,
    "np",
    'optimizer.state_dict()["state"]',
    "np.array(values).astype(params[0].dtype).astype(float).tolist()",
    lambda: (
        "for g, part in zip(grads, parts):",
        f"    if g is not None: g[...] = {moved_source('np.array(grad[part], g.dtype)')}"
        ".reshape(g.shape)",
        "return loss, grads",
    ),
)
TORCH = Library(
    lambda example: ["import torch"],
    lambda placed: f"{torch_source(placed)}.requires_grad_()",
    "torch",
    "optimizer.state[params[0]]",
    "torch.tensor(values, dtype=torch.float64).to(params[0].dtype).tolist()",
    lambda: (
        "for p, g, part in zip(params, grads, parts):",
        "    if g is not None: p.grad = g.copy_(p.new_tensor(grad[part]).view(p.shape))",
        "return params[0].new_tensor(loss)",
    ),
)


def setup_source(case: Case, library: Library, format: Format) -> list[str]:
    """Defines `params`, `point()`, `closure()`, and `evaluations`, which the closure adds to."""
    parts = list(itertools.starmap(slice, itertools.pairwise(np.cumsum([0, *case.sizes]).tolist())))
    flat = np.resize(case.start, sum(case.sizes)) * _scale(case.start_scale, format)
    params = [
        place(stored(flat[part], format).reshape(shape), case.layout)
        for part, shape in zip(parts, case.shapes, strict=True)
    ]
    grads = (
        "None" if index == case.unused else f"{library.module}.zeros_like(params[{index}])"
        for index in range(len(params))
    )
    return [
        *library.imports(params[0]),
        *inspect.getsource(OBJECTIVES[case.objective]).splitlines(),
        f"params = [{', '.join(map(library.param, params))}]",
        f"grads, evaluations = [{', '.join(grads)}], []",
        f"parts = [{', '.join(f'slice({x.start}, {x.stop})' for x in parts)}]",
        "def point(): return [float(v) for p in params for v in p.reshape(-1).tolist()]",
        "def closure():",
        *(f"    {each}" for each in _closure(case, library, format, parts)),
    ]


def _closure(case: Case, library: Library, format: Format, parts: list[slice]) -> list[str]:
    lines = ["x = point()", f"loss, grad = {case.objective}(x)"]
    if case.unused is not None:
        start, stop = parts[case.unused].start, parts[case.unused].stop
        lines[1] = f"loss, grad = {case.objective}(x[:{start}] + x[{stop}:])"
        lines.append(f"grad[{start}:{start}] = [0.0] * {stop - start}")
    return [
        *lines,
        f"values = [{_scale(case.loss_scale, format)!r} * v for v in (loss, *grad)]",
        f"loss, *grad = {library.rounded}",
        "evaluations.append((x, loss, grad))",
        *library.hand_over(),
    ]


def _scale(exponent: int, format: Format) -> float:
    """A power of two, of which the format holds the cube."""
    most = format.max_exponent // 3
    return 2.0 ** max(-most, min(exponent, most))


def calls_source(construction: str, calls: int) -> list[str]:
    return [
        f"optimizer = {construction}",
        f"for _ in range({calls}):",
        "    evaluations.clear()",
        "    returned = optimizer.step(closure)",
    ]
