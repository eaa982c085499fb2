"""The inputs of a call, from its sizes and a kind of data."""

import torch

from tiled.calls import Call


def _sparse(x):
    return x * (torch.rand(x.shape) < 0.05)


# Each maps standard normal values. The first group acts on every input and on the cotangent.
_EVERYWHERE = {
    "normal": lambda x: x,
    "positive": torch.abs,
    "constant": lambda x: torch.full_like(x, x.flatten()[0]),
    "repeated": lambda x: x[..., :1, :].expand(x.shape).clone() if x.ndim > 1 else x,
    "sparse": _sparse,
    "heavy-tailed": lambda x: x * torch.randn(x.shape).exp(),
}
_FIRST_INPUT = {
    "large": lambda x: 100 * x,
    "small": lambda x: x / 300,
    "offset": lambda x: x + 30,
    "negative": lambda x: x - 120,
    "sloped": lambda x: x + torch.linspace(-2, 2, x.shape[-1]),
}
KINDS = (*_EVERYWHERE, *_FIRST_INPUT)


def shapes(op, sizes, attributes):
    """Those of the floating inputs, and then that of the output."""
    match op:
        case "attention":
            heads, queries, keys, width = sizes
            q, k = (1, heads, queries, width), (1, heads, keys, width)
            return q, k, k, q
        case "matmul":
            rows, terms, columns = sizes
            return (rows, terms), (terms, columns), (rows, columns)
        case "linear":
            rows, terms, columns = sizes
            return (rows, terms), (columns, terms), (columns,), (rows, columns)
        case "layer_norm":
            return sizes, sizes[1:], sizes[1:], sizes
        case "rms_norm":
            return sizes, sizes[1:], sizes
        case "cross_entropy":
            return sizes, sizes[:1] if attributes.get("reduction") == "none" else ()
        case "sum" | "mean" | "var" | "logsumexp":
            return sizes, (sizes[attributes["dim"] + 1 & 1],)
    return sizes, sizes


def _targets(rows, classes):
    """Spread evenly from the first class to the last, with one row in five ignored."""
    target = torch.linspace(0, classes - 1, rows).round().long()
    target[1:-1:5] = -100
    return target


def assemble(op, tensors, attributes, backward, target=None):
    """`tensors` are in the order of `shapes`."""
    *inputs, cotangent = tensors
    if op == "cross_entropy":
        inputs.append(_targets(*inputs[0].shape) if target is None else target)
    return Call(op, tuple(inputs), attributes, cotangent if backward else None)


def draw(op, sizes, attributes, backward, kind, seed=0):
    with torch.random.fork_rng():
        torch.manual_seed(seed)
        tensors = [torch.randn(shape) for shape in shapes(op, sizes, attributes)]
        if kind in _FIRST_INPUT:
            tensors[0] = _FIRST_INPUT[kind](tensors[0])
        else:
            # A scalar cotangent stays as it is, since a sparse one would be zero.
            tensors = [_EVERYWHERE[kind](x) if x.ndim else x for x in tensors]
    return assemble(op, tensors, attributes, backward)
