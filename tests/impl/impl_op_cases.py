"""Shapes and attributes for every op, and seeded inputs to match."""

import numpy as np
from impl_support import normal

PAIRS = [[(), ()], [(3,), (3,)], [(2, 1, 3), (4, 1)], [(), (2, 3)], [(0, 3), (1, 3)], [(1,), ()]]
PRODUCTS = [
    [(3,), (3,)], [(2, 3), (3,)], [(3,), (3, 4)], [(2, 3), (3, 4)], [(5, 2, 3), (3,)],
    [(3,), (5, 3, 4)], [(5, 2, 3), (3, 4)], [(2, 3), (5, 3, 4)], [(6, 1, 2, 3), (5, 3, 4)],
    [(2, 0), (0, 4)], [(0, 2, 3), (3, 4)], [(5, 2, 0), (0,)], [(1,), (1, 1, 1)],
]  # fmt: skip
AXES = [((), 0), ((0, 3), 1), ((2, 3, 4), (0, 1, 2)), ((2, 3, 4), 1), ((2, 3, 4), (-1, 0))]
REDUCED = [([x], {"dim": d, "keepdim": k}) for x, d in AXES for k in (False, True)]
SINGLE = [([shape], {}) for shape in [(), (0,), (3, 13)]]
ROWS = [([()], {"dim": 0}), ([(2, 0)], {"dim": 1}), *(([(2, 3, 9)], {"dim": d}) for d in (1, -1))]
POOLS = [
    {"kernel_size": 2},
    {"kernel_size": (3, 2), "stride": (2, 1), "padding": 1},
    {"kernel_size": 3, "stride": 2, "padding": (1, 0), "ceil_mode": True},
]
IMAGES, LOSS_SHAPES, REDUCTIONS = (2, 4, 6, 7), [(), (3, 5)], ("mean", "sum", "none")
LOSSES = [([shape, shape], {"reduction": r}) for shape in LOSS_SHAPES for r in REDUCTIONS]
LOGITS = [[(4,), ()], [(5, 11), (5,)], [(2, 3, 4), (2, 4)], [(5, 3), (5, 3)], [(3,), (3,)]]
GATES = [
    ([(), ()], {}),
    ([(3, 19)] * 2, {}),
    ([(2, 38)], {}),
    ([(2, 3, 4)], {"gate_half": "second"}),
]
TABLES = [((8,), (4,)), ((2, 3, 8), (3, 8)), ((2, 3, 2, 9), (3, 1, 3)), ((2, 3, 38), (2, 1, 19))]
BINARY = ("add", "subtract", "multiply", "divide", "power", "maximum")
UNARY = ("negate", "exp", "log", "sqrt", "abs", "relu", "tanh", "sigmoid", "silu")

# For each op, a list of (shapes, attributes).
CASES = {
    **{name: [(shapes, {}) for shapes in PAIRS] for name in BINARY},
    **dict.fromkeys(UNARY, SINGLE),
    "where": [([(), (), ()], {}), ([(4, 1), (3,), (2, 1, 1)], {})],
    "softplus": [*SINGLE, ([(9,)], {"beta": 0.75, "threshold": 0.25})],
    "gelu": [*SINGLE, ([(3, 13)], {"approximate": "tanh"})],
    "swiglu": GATES,
    "geglu": [*GATES, ([(3, 13), (3, 13)], {"approximate": "tanh"})],
    "dropout": [([shape, shape], {"p": p}) for shape in [(), (3, 4)] for p in (0.0, 0.1, 1.0)],
    "sum": [*REDUCED, ([(0, 3)], {"dim": 0})],
    **dict.fromkeys(("mean", "max", "logsumexp"), REDUCED),
    "var": [*REDUCED[4:], ([()], {"correction": 0})],
    **dict.fromkeys(("softmax", "log_softmax"), ROWS),
    "reshape": [([(2, 3, 4)], {"shape": (4, -1)}), ([()], {"shape": (1, 1)})],
    "transpose": [([(2, 3, 4)], {"dim0": 0, "dim1": -1}), ([()], {"dim0": 0, "dim1": -1})],
    "slice": [([(2, 7)], {"dim": -1, "start": 1, "end": -1, "step": 2}), ([(3,)], {"start": 5})],
    "concatenate": [([(2, 3)], {}), ([(2, 3), (2, 0), (2, 1)], {"dim": -1})],
    "gather": [([(3, 4), (2, 9)], {"dim": -1}), ([(3, 4), (0, 2)], {"dim": 0})],
    "embedding": [([(), (3, 2)], {}), ([(2, 5), (3, 4)], {"padding_idx": -1})],
    "matmul": [(shapes, {}) for shapes in PRODUCTS],
    "linear": [
        ([(3,), (4, 3), (4,)], {}),
        ([(2, 5, 3), (9, 3), (9,)], {}),
        ([(5, 3), (4, 3), None], {}),
        ([(2, 0), (4, 0), (4,)], {}),
        ([(0, 3), (4, 3), (4,)], {}),
    ],
    "conv2d": [
        ([IMAGES, (3, 4, 3, 3), (3,)], {"padding": 1}),
        ([IMAGES, (2, 4, 2, 4), None], {"padding": "same", "dilation": (1, 2)}),
        ([IMAGES, (6, 2, 2, 3), (6,)], {"stride": (3, 2), "padding": (2, 0), "groups": 2}),
        ([(0, 1, 2, 2), (1, 1, 1, 1), (1,)], {}),
    ],
    "max_pool2d": [([IMAGES], each) for each in [*POOLS, {"kernel_size": 2, "dilation": 2}]],
    "avg_pool2d": [
        ([IMAGES], {**each, "count_include_pad": flag}) for each in POOLS for flag in (False, True)
    ],
    "layer_norm": [
        ([(3, 19), (19,), (19,)], {"normalized_shape": (19,)}),
        ([(2, 3, 4), None, (3, 4)], {"normalized_shape": (3, 4), "eps": 0.5}),
        ([(5,), None, None], {"normalized_shape": (5,)}),
    ],
    "rms_norm": [
        ([(3, 19), (19,)], {"normalized_shape": (19,), "eps": 1e-6}),
        ([(2, 3, 4), None], {"normalized_shape": (3, 4), "eps": 0.5}),
    ],
    "batch_norm": [
        ([(5, 3), None, None, None, None], {"training": True}),
        ([(2, 3, 4), None, None, (3,), (3,)], {"training": True, "eps": 0.5}),
        ([(2, 3, 2, 2), (3,), (3,), (3,), (3,)], {}),
    ],
    "group_norm": [
        ([(3, 6), None, None], {"num_groups": 2}),
        ([(2, 6, 19), (6,), (6,)], {"num_groups": 3, "eps": 0.5}),
        ([(2, 4, 2, 3), (4,), None], {"num_groups": 1}),
    ],
    "rope": [
        *(([x, y, y], {"interleaved": flag}) for x, y in TABLES for flag in (False, True)),
        ([(3, 8), (3, 4), (3, 4)], {"repeated": True}),
    ],
    "scaled_dot_product_attention": [
        ([(2, 3, 4), (2, 5, 4), (2, 5, 2)], {}),
        ([(2, 2, 9, 3), (2, 2, 9, 3), (2, 2, 9, 2)], {"is_causal": True}),
        ([(4, 2), (2, 2), (2, 3)], {"is_causal": True, "scale": 0.25}),
        ([(2, 2), (4, 2), (4, 3)], {"is_causal": True}),
        ([(2, 4, 3, 2), (2, 2, 5, 2), (2, 2, 5, 3), (4, 1, 5)], {"enable_gqa": True}),
    ],
    **dict.fromkeys(("mse_loss", "binary_cross_entropy_with_logits"), LOSSES),
    "kl_div": [
        ([shape, shape], {"reduction": reduction, "log_target": flag})
        for shape in LOSS_SHAPES
        for reduction in (*REDUCTIONS, "batchmean")
        for flag in (False, True)
    ],
    "linear_cross_entropy": [
        ([(3,), (4, 3), ()], {}),
        *(([(9, 2), (3, 2), (9,), (3,)], {"ignore_index": 1, "reduction": x}) for x in REDUCTIONS),
        ([(2, 3, 4), (19, 4), (2, 3)], {"reduction": "none", "label_smoothing": 0.25}),
        ([(5, 3), (4, 3), (5,), (4,)], {"z_loss": 0.25, "softcap": 1.5, "ignore_index": 0}),
    ],
    "cross_entropy": [
        *(
            (shapes, {"reduction": reduction, "label_smoothing": smoothing})
            for shapes in LOGITS
            for reduction, smoothing in zip(REDUCTIONS, (0.0, 0.1, 0.25), strict=True)
        ),
        *(([(9, 3), (9,)], {"ignore_index": 1, "reduction": each}) for each in REDUCTIONS),
    ],
}


def shapes_of(inputs):
    return [None if each is None else each.shape for each in inputs]


def is_float(array):
    return array.dtype.kind not in "ib"


def draw(op, shapes, attributes, dtype):
    """Inputs and a cotangent."""
    inputs, resolved, shapes = [], op.resolve(attributes), op.complete(shapes)
    declared = zip(op.declared(len(shapes)), op.roles(shapes), shapes, strict=True)
    for seed, (input, role, shape) in enumerate(declared):
        values = None if shape is None else normal(seed, shape, "float64")
        if role == "index":
            limit = input.limit(shapes, resolved)
            values = np.asarray(np.random.default_rng(seed).integers(limit, size=shape))
        elif role == "mask":
            values = np.asarray(values > 0)
        elif role is not None:
            is_signed = input.domain in ("any", "exponent", "bias")
            values = np.asarray(values if is_signed else 1 / (1 + np.exp(values))).astype(dtype)
        inputs.append(values)
    return inputs, normal(9, op.output_shape(shapes, attributes), dtype)
