"""The shapes and attributes of the trials of each op. They share nothing with the suite's."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any

from power.trials import combinations
from truestep.core.errors import UsageError
from truestep.core.shapes import Shape
from truestep.core.signatures import OpSignature

Shapes = Sequence[Shape | None]
Structure = tuple[Shapes, dict[str, Any]]
Table = dict[str, list[Structure]]


def _of(*shapes: Shape | None, **choices: Sequence[Any]) -> list[Structure]:
    return [(shapes, each) for each in combinations(**choices)]


# For any op that has the attribute.
_OPTIONS: dict[str, Sequence[Any]] = {
    "beta": (1.0, 2.0),
    "threshold": (20.0, 2.0),
    "approximate": ("none", "tanh"),
    "p": (0.5, 0.1),
    "keepdim": (False, True),
    "correction": (1, 0),
    "padding_idx": (None, 1),
    "ceil_mode": (False, True),
    "count_include_pad": (True, False),
    "eps": (1e-5, 0.1),
    "is_causal": (False, True),
    "scale": (None, 0.3),
    "reduction": ("mean", "sum", "none"),
    "label_smoothing": (0.0, 0.1),
    "log_target": (False, True),
    "interleaved": (False, True),
}
_USUAL: Table = {
    "elementwise": [
        *_of(*[(3, 11)] * 3),
        *_of((2, 3, 4), (4,), (3, 1)),
        *_of((3, 1), (1, 5), (3, 5)),
    ],
    "reduction": _of((2, 3, 4), dim=(None, 0, -1, (0, 2))),
    "rowwise": _of((2, 3, 4), dim=(-1, 0, 1)) + _of((2, 17), dim=(-1,)),
    "reshape": _of((2, 3, 4), shape=((6, 4), (-1,))),
    "transpose": _of((2, 3, 4), dim0=(0, 1), dim1=(1, -1)),
    "slice": _of((4, 7), dim=(0, -1), start=(None, 1), end=(None, -1), step=(1, 2)),
    "concatenate": _of((2, 3), (4, 3), (1, 3)) + _of((2, 1, 3), (2, 3, 3), dim=(1, -2)),
    "gather": _of((4, 3), (3, 3), dim=(0, 1)) + _of((2, 3, 4), (2, 2, 6), dim=(-1,)),
    "embedding": _of((2, 5), (4, 3)) + _of((7,), (5, 2)),
    "matmul": [
        *_of((3, 5), (5, 4)),
        *_of((2, 3, 4), (2, 4, 2)),
        *_of((2, 3, 4), (4, 2)),
        *_of((2, 1, 2, 3), (3, 3, 2)),
        *_of((4,), (4, 3)),
        *_of((3, 4), (4,)),
    ],
    "linear": _of((3, 5), (4, 5), (4,)) + _of((2, 3, 4), (3, 4)) + _of((4,), (2, 4), (2,)),
    "convolution": [
        *_of((2, 2, 4, 5), (3, 2, 2, 3), (3,)),
        *_of((1, 1, 5, 6), (2, 1, 3, 2), stride=(1, 2), padding=(0, 1), dilation=(1, 2)),
        *_of((1, 4, 3, 3), (4, 2, 2, 2), (4,), groups=(2,), padding=("same",)),
    ],
    "pooling": [
        *_of((2, 2, 4, 5), kernel_size=(2,)),
        *_of((1, 1, 6, 5), kernel_size=(3,), stride=(2,), padding=(0, 1)),
        *_of((1, 1, 5, 6), kernel_size=((2, 3),), stride=(1,), dilation=(2,)),
    ],
    "norm": [
        *_of((3, 8), (8,), (8,)),
        *_of((2, 2, 5)),
        *_of((2, 2, 3), (2, 3), (2, 3), normalized_shape=((2, 3),)),
    ],
    "batch_norm": [
        *_of((3, 2, 2, 3), None, None, (2,), (2,), training=(True,)),
        *_of((5, 3), training=(True,)),
        *_of((2, 3, 4), (3,), (3,), (3,), (3,)),
    ],
    "attention": _of(*[(1, 2, 3, 4)] * 3) + _of((2, 3, 2), (2, 5, 2), (2, 5, 3)),
    "group_norm": _of((2, 6, 3), (6,), (6,), num_groups=(2, 3)) + _of((3, 8), num_groups=(2,)),
    "gated": _of((3, 11), (3, 11)) + _of((3, 10), gate_half=("first", "second")),
    "rope": [
        *_of((2, 3, 8), (3, 4), (3, 4), repeated=(False, True)),
        *_of((2, 3, 6), (2, 1, 6), (2, 1, 6)),
    ],
    "linear_cross_entropy": [
        *_of((5, 3), (4, 3), (5,), (4,), ignore_index=(-100, 1)),
        *_of((2, 2, 3), (4, 3), (2, 2), z_loss=(0.1,), softcap=(None, 2.0)),
    ],
    "loss": _of((3, 7), (3, 7)),
    "cross_entropy": [
        *_of((6, 4), (6,), ignore_index=(-100, 1)),
        *_of((2, 3, 4), (2, 4)),
        *_of((3, 5), (3, 5)),
    ],
}
_RARE: Table = {
    "elementwise": _of((), (), ()) + _of((0, 3), (1,), (3,)) + _of((2, 3), (), (1, 1)),
    "masked": _of((9,), (9,), p=(0.0, 1.0)),
    "reduction": _of(()) + _of((1, 3), dim=(0,)) + _of((0, 2), dim=(0,)) + _of((40,)),
    "rowwise": _of(()) + _of((3, 1)) + _of((2,)),
    "transpose": _of((), dim0=(0,), dim1=(-1,)) + _of((3, 3), dim0=(0,), dim1=(1,)),
    "concatenate": _of((3,)) + _of((2, 2), (0, 2), (2, 2)),
    "gather": _of((3,), (5,), dim=(0,)),
    "embedding": _of((), (2, 2)),
    "matmul": _of((3,), (3,)) + _of((2, 0), (0, 2)) + _of((2,), (2, 2, 2)) + _of((3, 3), (3, 3)),
    "linear": _of((3, 3), (3, 3), (3,)) + _of((2, 0), (1, 0), (1,)),
    "convolution": _of((1, 1, 1, 1), (1, 1, 1, 1), padding=(0, 2)),
    "pooling": _of((1, 1, 1, 3), kernel_size=(1, (1, 3))),
    "norm": _of((2, 1), (1,), (1,)) + _of((2,)) + _of((2, 2), None, (2,)) + _of((2, 2), (2,)),
    "batch_norm": _of((2, 2), (2,), (2,), training=(False, True)),
    "attention": _of((1, 1), (1, 1), (1, 1)) + _of((4, 2), (2, 2), (2, 1)),
    "loss": _of((), ()) + _of((0,), (0,)),
    "cross_entropy": _of((3,), ()) + _of((3,), (3,)) + _of((2, 1), (2,)),
}
_LIKE = {"masked": "elementwise", "selection": "reduction"}


def usual_structures(op: OpSignature) -> list[Structure]:
    return _fitted(op, _USUAL)


def rare_structures(op: OpSignature) -> list[Structure]:
    return _fitted(op, _RARE)


def _fitted(op: OpSignature, table: Table) -> list[Structure]:
    """Those of its family that the op takes, each with every combination of its options."""
    name = op.family.name
    listed = [*table.get(name, ()), *table.get(_LIKE.get(name, ""), ())]
    return list({repr(x): x for each in listed for x in _with_options(op, *each)}.values())


def _with_options(op: OpSignature, shapes: Shapes, given: dict[str, Any]) -> Iterator[Structure]:
    taken = op.complete(shapes if op.takes_list else shapes[: len(op.inputs)])
    for options in combinations(**{k: x for k, x in _OPTIONS.items() if k in op.attributes}):
        attributes = options | {name: x for name, x in given.items() if name in op.attributes}
        with suppress(UsageError):
            op.output_shape(taken, attributes)
            yield taken, attributes
