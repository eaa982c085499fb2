"""The cases that cross a kernel's tiles. Most are too large for bounds, and go by their noise."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any

from truestep.adapters.inputs.cases import OpCase
from truestep.core.formats import FLOAT32, Format
from truestep.core.shapes import Shape
from truestep.core.signatures import OpSignature
from truestep.suite.inputs.families import named_axes
from truestep.suite.inputs.families.transformers import head
from truestep.suite.inputs.op_cases import for_op
from truestep.suite.inputs.op_values import LONG_PERIOD

# Each passes two tiles and ends in a partial one: tiles of up to 256, of 64, and of 16.
_A, _B, _C = 515, 521, 523
_a, _b, _c = 131, 133, 135
_FEW = 35
_VOCABULARY = 50257
# Along a larger one, a bfloat16 sum of tiles stops growing and a float16 one overflows.
_LARGE_VOCABULARY = 200019


def _case(*shapes: Shape | None, values: str = "normal", **attributes: Any) -> OpCase:
    return OpCase(shapes, values, attributes, is_large=True)


_ramp, _positive, _edges = (partial(_case, values=x) for x in ("ramp", "positive", "edges"))


def _attention(heads: int, queries: int, keys: int, width: int) -> list[Shape]:
    return [(1, heads, each, width) for each in (queries, keys, keys)]


def _elementwise(shapes: list[Any]) -> list[OpCase]:
    """A short pattern fills the tiles, so each element gets its bound. A long one has the noise."""
    rows = (*[1] * (len(shapes[0]) - 1), 2 * LONG_PERIOD)
    return [OpCase(tuple(shapes), "normal"), _case(*[rows] * len(shapes))]


_ALONG_ROWS = [_case((_A, _B), dim=1), _ramp((_a, _b), dim=1), _ramp((_a, _b), dim=0)]
_NORMS = [_case((_A, _B), (_B,), (_B,)), _ramp((_a, _b), (_b,), (_b,))]
_TILED = {
    **dict.fromkeys(("reduction", "selection", "rowwise"), _ALONG_ROWS),
    "reshape": [_case((_a, _B), shape=(_B, -1))],
    "transpose": [_case((_A, _B), dim0=0, dim1=1)],
    "slice": [_case((_a, _B), dim=1, start=1)],
    "concatenate": [_case((_a, _B), (_a, _c), dim=1)],
    "gather": [_case((_a, _b), (_a, _c), dim=1)],
    "embedding": [_case((_A,), (_a, _b))],
    "matmul": [_case((_A, _B), (_B, _C)), _positive((3, _a, _b), (3, _b, _c))],
    "linear": [_case((_A, _B), (_C, _B), (_C,)), _positive((_a, _b), (_c, _b), (_c,))],
    "attention": [
        _case(*_attention(1, _A, _B, _FEW)),
        _case(*_attention(1, _A, _A, _FEW), is_causal=True),
        _case(*_attention(2, _a, _b, _c), is_causal=True),
        _ramp(*_attention(3, _a, _b, _FEW)),
    ],
    "convolution": [_case((2, _FEW, 11, 13), (37, _FEW, 3, 3), (37,))],
    "pooling": [_case((1, 3, _a, _c), kernel_size=2)],
    "norm": _NORMS,
    "batch_norm": [
        replace(x, shapes=(x.shapes[0], *x.shapes[1:] * 2), attributes={"training": True})
        for x in _NORMS
    ],
    "group_norm": [
        _case((2, 6, _a, _b), (6,), (6,), num_groups=3),
        _ramp((3, 2 * _a, _FEW), (2 * _a,), (2 * _a,), num_groups=2),
    ],
    "gated": [*_elementwise([(_A, _B)] * 2), _case((_a, 2 * _B), gate_half="second")],
    "rope": [
        _case((1, 2, _A, 2 * _a), *[(_A, _a)] * 2),
        _case((2, _FEW, _FEW, 2 * _FEW), *[(2, 1, _FEW, 2 * _FEW)] * 2, interleaved=True),
    ],
    "loss": [_case((_a, _B), (_a, _B)), _ramp((_a, _b), (_a, _b), reduction="none")],
    "cross_entropy": [
        _case((_A, _B), (_A,), ignore_index=-100),
        _ramp((_a, _b), (_a,), reduction="none", label_smoothing=0.25),
    ],
    "linear_cross_entropy": [
        _case(*head((_A,), _FEW, _B, True), values="logits", ignore_index=-100),
        _case(*head((_a,), _b, _c), values="logits", reduction="none", z_loss=0.125, softcap=2.0),
    ],
}

_LONG = 16411  # 256 tiles of 64, and a partial one: a 16-bit sum of so many stops growing
_LONG_ROWS = [_edges((9, _LONG // 4), dim=1), _positive((1, _VOCABULARY), dim=1)]
# A product's sizes are multiples of 64, since some libraries use tensor cores only for those.
_PROBES = {
    **dict.fromkeys(("reduction", "selection", "rowwise"), _LONG_ROWS),
    "norm": [
        _ramp((1, _VOCABULARY), (_VOCABULARY,), (_VOCABULARY,)),
        _case((_LONG, 3), (3,), (3,), values="alike"),
    ],
    "cross_entropy": [
        _ramp((2, _VOCABULARY), (2,), reduction="none"),
        _edges((9, _LONG // 4), (9,)),
    ],
    "group_norm": [_ramp((1, 2, _VOCABULARY), (2,), (2,), num_groups=1)],
    "linear_cross_entropy": [
        _case(*head((2,), 2, _VOCABULARY), values="logits", reduction="none"),
        _case(*head((_LONG,), 2, 3), values="alike", reduction="sum"),
    ],
    "matmul": [_case((128, 1024), (1024, 128))],
    "linear": [_case((128, 1024), (128, 1024), (128,))],
    "convolution": [_case((2, 64, 16, 16), (64, 64, 3, 3), (64,), padding=1)],
    "attention": [
        _case(*_attention(1, 1, 4 * _LONG, 2), values="alike"),
        _case(*_attention(1, 1, 4 * _LONG, 1), values="opposed"),
        _case(*_attention(1, 1, _LONG, 1), values="rising"),
        _case(*_attention(1, 4 * _LONG, 2, 2), values="alike"),
    ],
}


def tiled_cases(op: OpSignature) -> Iterator[OpCase]:
    """Long on every axis at once. The first is the largest."""
    if op.family.name in ("elementwise", "masked"):
        count = len(op.inputs)
        cases = _elementwise([(_A, _B)] * count) + [_positive(*[(_a, _b)] * (count - 1), (_b,))] * (
            count > 1
        )
    elif op.is_built_in:
        cases = _TILED[op.family.name]
    elif not (own := [replace(x, values="normal", is_large=True) for x in named_axes.tiled(op)]):
        cases = []
    elif op.is_elementwise(own[0].shapes, op.needed):
        cases = _elementwise(list(own[0].shapes))
    else:
        cases = [*own, replace(own[-1], values="ramp")]
    return filter(None, (for_op(each, op) for each in cases))


def probe_cases(op: OpSignature, format: Format) -> Iterator[OpCase]:
    """With sums so long that a correct kernel may refuse them."""
    cases = _PROBES.get(op.family.name, [])
    if format.precision < FLOAT32.precision and op.family.name in ("rowwise", "norm"):
        cases = [replace(x, shapes=tuple(map(_with_larger_vocabulary, x.shapes))) for x in cases]
    if not op.is_built_in:
        longest = named_axes.longest(op, _VOCABULARY)
        cases = [replace(x, values=y, is_large=True) for x in longest for y in ("normal", "alike")]
    return filter(None, (for_op(each, op) for each in cases))


def _with_larger_vocabulary(shape: Shape | None) -> Shape | None:
    return shape and tuple(_LARGE_VOCABULARY if each == _VOCABULARY else each for each in shape)
