"""jax's ops and optax's losses, each as a user would write it, at its default settings."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from truestep.adapters.attention import EMPTY_ROWS
from truestep.adapters.base import Attributes, Cotangent, Inputs, Results
from truestep.adapters.libraries import get_library
from truestep.adapters.limits import EQUAL, Limits
from truestep.adapters.loading import require_installed
from truestep.adapters.op_calls import CallSite, WrittenOp, refusing_unsupported_formats
from truestep.adapters.transcript import Scope
from truestep.core import families
from truestep.core.errors import UsageError
from truestep.core.shapes import axis_of, reduced_axes
from truestep.core.signatures import OpSignature
from truestep.core.windows import sweeps
from truestep.judge.arrays import is_discrete
from truestep.judge.failure import Refusal


@dataclass(frozen=True)
class _Spelling:
    """`source` is a template over the attributes and `axes`, or else it writes the text."""

    source: str | Callable[[CallSite], str]
    held: Mapping[str, Any] = field(default_factory=dict)  # what jax has no argument for
    forms: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    is_composed: bool = False  # jax has no such function
    needs_optax: bool = False
    lacks: tuple[str, ...] = ()  # attributes that stay at their defaults
    without: Mapping[str, str] = field(default_factory=dict)  # kinds of case, each in words

    def write(self, site: CallSite) -> str:
        if callable(self.source):
            return self.source(site)
        return self.source.format(**site.attributes, axes=_axes(site))


def _axes(site: CallSite) -> Any:
    """Unlike torch, jax gives a scalar no axis, and reduces nothing over an empty tuple."""
    rank = len(site.shapes[0])
    dim = site.attributes.get("dim")
    return dim if rank and isinstance(dim, int) else reduced_axes(rank, dim)


def _carefully(site: CallSite, expression: str, *names: str) -> str:
    """A composition of ours works in float32, so that its own rounding is not blamed on jax."""
    if site.example.array.itemsize >= 4:
        return expression.format(*names)
    # Each is cast once, or its gradients would meet in 16 bits.
    wide = ", ".join(f"{name}.astype(jnp.float32)" for name in names)
    return f"(lambda {', '.join(names)}: {expression.format(*names)})({wide}).astype(input.dtype)"


def _dropout(site: CallSite) -> str:
    p = site.attributes["p"]
    return _carefully(site, f"jnp.where(mask, {{}} * {0.0 if p == 1 else 1 / (1 - p)}, 0)", "input")


def _transpose(site: CallSite) -> str:
    dims = "{dim0}, {dim1}".format(**site.attributes)
    return f"jnp.swapaxes(input, {dims})" if site.shapes[0] else "jnp.transpose(input)"


def _slice(site: CallSite) -> str:
    given = site.attributes
    cut = ":".join("" if given[x] is None else str(given[x]) for x in ("start", "end", "step"))
    return f"input[{':, ' * axis_of(len(site.shapes[0]), given['dim'])}{cut}]"


def _gather(site: CallSite) -> str:
    input, index = site.shapes
    axis = axis_of(len(input), site.attributes["dim"])
    # Where torch lets the index be shorter than the input, jax would broadcast it.
    cuts = [":" if at == axis or n == input[at] else f":{n}" for at, n in enumerate(index)]
    cut = "" if set(cuts) == {":"} else f"[{', '.join(cuts)}]"
    return f"jnp.take_along_axis(input{cut}, index, {axis})"


def _affine(site: CallSite, text: str, trailing: int = 0, weight: bool = True) -> str:
    """With the weight and the bias, which lie along the axis before the `trailing` last."""
    for name, sign in (("weight", "*"), ("bias", "+"))[not weight :]:
        text += f" {sign} {_lined_up(name, trailing)}" if name in site.present else ""
    return text


def _lined_up(name: str, trailing: int) -> str:
    return f"{name}[:{', None' * trailing}]" if trailing else name


def _convolution(site: CallSite) -> str:
    given = site.resolved
    padding = "SAME" if given["padding"] == "same" else [(x, x) for x in given["padding"]]
    rest = f"rhs_dilation={given['dilation']}, feature_group_count={given['groups']}"
    call = f"jax.lax.conv_general_dilated(input, weight, {given['stride']}, {padding!r}, {rest})"
    return _affine(site, call, 2, weight=False)


def _windows(site: CallSite) -> str:
    """The arguments of `reduce_window`. It has no `ceil_mode`, so the overhang is padded."""
    both = sweeps(site.shapes[0], site.resolved["kernel_size"], site.resolved)
    reach = [(x.count - 1) * x.stride + x.dilation * (x.kernel - 1) + 1 - x.size for x in both]
    padding = [(x.before, max(x.after, n - x.before)) for x, n in zip(both, reach, strict=True)]
    kernel, stride, dilation = (
        (1, 1, *(getattr(x, name) for x in both)) for name in ("kernel", "stride", "dilation")
    )
    text = f"{kernel}, {stride}, {[(0, 0), (0, 0), *padding]}"
    return text if max(dilation) == 1 else f"{text}, window_dilation={dilation}"


def _max_pool(site: CallSite) -> str:
    if site.cotangent is not None and site.resolved["dilation"] != (1, 1):
        raise Refusal("jax has no VJP of a dilated maximum")
    return f"jax.lax.reduce_window(input, -jnp.inf, jax.lax.max, {_windows(site)})"


def _avg_pool(site: CallSite) -> str:
    total = f"jax.lax.reduce_window({{}}, 0.0, jax.lax.add, {_windows(site)})"
    count = total.format("jnp.ones_like({0})")
    if site.resolved["count_include_pad"]:
        count = str(math.prod(site.resolved["kernel_size"]))
    return _carefully(site, f"{total.format('{0}')} / {count}", "input")


def _normalized(site: CallSite) -> tuple[int, ...]:
    return tuple(range(-len(families.normalized_shape(site.shapes, site.resolved)), 0))


def _layer_norm(site: CallSite) -> str:
    eps = site.attributes["eps"]
    return _affine(site, f"jax.nn.standardize(input, {_normalized(site)}, epsilon={eps})")


def _rms_norm(site: CallSite) -> str:
    square = f"jnp.mean(jnp.square({{0}}), {_normalized(site)}, keepdims=True)"
    text = f"{{0}} * jax.lax.rsqrt({square} + {site.attributes['eps']})"
    return _carefully(site, text + " * {1}" * ("weight" in site.present), *site.present)


def _batch_norm(site: CallSite) -> str:
    trailing = len(site.shapes[0]) - 2
    arguments = [str((0, *range(2, 2 + trailing)))]
    if not site.attributes["training"]:
        arguments += [_lined_up(name, trailing) for name in ("running_mean", "running_var")]
    call = f"jax.nn.standardize(input, {', '.join(arguments)}, epsilon={site.attributes['eps']})"
    return _affine(site, call, trailing)


def _group_norm(site: CallSite) -> str:
    shape, groups = site.shapes[0], site.attributes["num_groups"]
    grouped = f"input.reshape{shape[0], groups, math.prod(shape[1:]) // groups}"
    call = f"jax.nn.standardize({grouped}, epsilon={site.attributes['eps']}).reshape(input.shape)"
    return _affine(site, call, len(shape) - 2)


def _attention(site: CallSite) -> str:
    """jax has the heads after the positions. Unless they are grouped, they join its batch."""
    query, key = site.shapes[:2]
    count = 3 if query[:-2] != key[:-2] else 2  # of the axes that are not its batch

    def four_axes(shape: Any) -> Any:
        return math.prod(shape[:-count]), math.prod(shape[-count:-2]), *shape[-2:]

    tensors = zip(("query", "key", "value"), site.shapes, strict=False)
    arguments = [f"{name}.reshape{four_axes(shape)}.swapaxes(1, 2)" for name, shape in tensors]
    if mask := site.present.get("attn_mask"):
        scores, name = (*query[:-1], key[-2]), "mask" if is_discrete(mask.array) else "bias"
        arguments.append(f"{name}=jnp.broadcast_to(attn_mask, {scores}).reshape{four_axes(scores)}")
    if window := site.attributes["window"]:
        arguments.append(f"local_window_size={window - 1}")
    arguments.append("scale={scale}, is_causal={is_causal}".format(**site.attributes))
    call = f"jax.nn.dot_product_attention({', '.join(arguments)})"
    return f"{call}.swapaxes(1, 2).reshape(query.shape)"


def _reduced(site: CallSite, losses: str, where: str = "") -> str:
    reduction = site.attributes["reduction"]
    if reduction == "none":
        return f"jnp.where({where}, {losses}, 0)" if where else losses
    return f"{losses}.{reduction}({f'where={where}' if where else ''})"


def _cross_entropy(site: CallSite) -> str:
    input, target = site.shapes
    axis, smoothing = families.class_axis(input), site.attributes["label_smoothing"]
    counted = "" if target == input else f"target != {site.attributes['ignore_index']}"
    if counted and not smoothing:
        losses = f"optax.softmax_cross_entropy_with_integer_labels(input, target, {axis})"
        return _reduced(site, losses, counted)
    labels = "target"
    if counted:
        labels = f"jax.nn.one_hot(target, {input[axis]}, dtype=input.dtype, axis={axis})"
    if smoothing:
        labels = f"optax.smooth_labels({labels}, {smoothing}, axis={axis})"
    return _reduced(site, f"optax.softmax_cross_entropy(input, {labels}, {axis})", counted)


def _kl_div(site: CallSite) -> str:
    """optax adds up the last axis, so each element is given one of its own."""
    name = "kl_divergence" + "_with_log_targets" * site.attributes["log_target"]
    losses = f"optax.losses.{name}(input[..., None], target[..., None])"
    if site.attributes["reduction"] == "batchmean":
        return f"{losses}.sum() / {math.prod(site.shapes[0][:1])}"
    return _reduced(site, losses)


def _loss(function: str) -> _Spelling:
    return _Spelling(
        lambda site: _reduced(site, f"optax.{function}(input, target)"), needs_optax=True
    )


_BINARY = ("add", "subtract", "multiply", "divide", "maximum", "matmul")
_TABLE = {
    **{name: _Spelling(f"jnp.{name}(input, other)") for name in _BINARY},
    **{name: _Spelling(f"jnp.{name}(input)") for name in ("exp", "log", "sqrt", "abs", "tanh")},
    **{name: _Spelling(f"jax.nn.{name}(input)") for name in ("relu", "sigmoid", "silu")},
    "negate": _Spelling("jnp.negative(input)"),
    "power": _Spelling("jnp.power(input, exponent)"),
    "where": _Spelling("jnp.where(condition, input, other)"),
    "softplus": _Spelling("jax.nn.softplus(input)", {"beta": 1.0, "threshold": None}),
    "gelu": _Spelling(lambda x: f"jax.nn.gelu(input, {x.attributes['approximate'] == 'tanh'})"),
    "dropout": _Spelling(_dropout, is_composed=True),
    "sum": _Spelling("jnp.sum(input, {axes}, keepdims={keepdim})"),
    "mean": _Spelling("jnp.mean(input, {axes}, keepdims={keepdim})"),
    "var": _Spelling("jnp.var(input, {axes}, ddof={correction}, keepdims={keepdim})"),
    "max": _Spelling("jnp.max(input, {axes}, keepdims={keepdim})"),
    "logsumexp": _Spelling("jax.nn.logsumexp(input, {axes}, keepdims={keepdim})"),
    "softmax": _Spelling("jax.nn.softmax(input, {axes})"),
    "log_softmax": _Spelling("jax.nn.log_softmax(input, {axes})"),
    "reshape": _Spelling("jnp.reshape(input, {shape})"),
    "transpose": _Spelling(_transpose),
    "slice": _Spelling(_slice),
    "concatenate": _Spelling(lambda x: f"jnp.concatenate({x.tensors['tensors']}, {_axes(x)})"),
    "gather": _Spelling(_gather),
    "embedding": _Spelling("jnp.take(weight, input, axis=0)", {"padding_idx": None}),
    "linear": _Spelling(lambda site: _affine(site, "input @ weight.T", weight=False)),
    "conv2d": _Spelling(_convolution),
    "max_pool2d": _Spelling(_max_pool),
    "avg_pool2d": _Spelling(_avg_pool, {"ceil_mode": False}, is_composed=True),
    "layer_norm": _Spelling(_layer_norm),
    "rms_norm": _Spelling(_rms_norm, is_composed=True),
    "batch_norm": _Spelling(_batch_norm),
    "group_norm": _Spelling(_group_norm),
    "scaled_dot_product_attention": _Spelling(
        _attention,
        forms={"value and key widths": (EQUAL,)},
        lacks=("dropout_p", "alignment", "softcap"),
        without={EMPTY_ROWS: "a query that sees no key, to which jax gives no zeros"},
    ),
    "mse_loss": _loss("squared_error"),
    "binary_cross_entropy_with_logits": _loss("sigmoid_binary_cross_entropy"),
    "cross_entropy": _Spelling(_cross_entropy, needs_optax=True),
    "kl_div": _Spelling(_kl_div, needs_optax=True),
}


def _not_listed(site: CallSite) -> str:
    raise Refusal(f"truestep knows no jax function for {site.op.name}")


class JaxOp(WrittenOp):
    def __init__(self, op: OpSignature, limits: Limits | None = None) -> None:
        self._entry = entry = _TABLE.get(op.name, _Spelling(_not_listed))
        scope = Scope()
        if entry.needs_optax:
            require_installed("optax", f"{op.name} in jax")
            scope.include("import optax")
        super().__init__(op, get_library("jax"), scope, _narrowed(op, limits or Limits(), entry))
        self.notes = [*self.notes, *(f"not judged: {each}" for each in entry.without.values())]
        if entry.is_composed:
            self.notes = [*self.notes, "jax has no such function, so this is a composition"]

    def call(self, inputs: Inputs, cotangent: Cotangent, attributes: Attributes) -> Results:
        return refusing_unsupported_formats(self, super().call, inputs, cotangent, attributes)

    def _expression(self, site: CallSite) -> str:
        return self._entry.write(site)


def _narrowed(op: OpSignature, limits: Limits, entry: _Spelling) -> Limits:
    for name, value in entry.held.items():
        read = op.attributes[name].read
        if read(name, limits.held.get(name, value)) != read(name, value):
            raise UsageError(f"jax's {op.name} has no {name}; it behaves as with {name}={value}")
    held, without = {**limits.held, **entry.held}, limits.without.union(entry.without)
    limits = limits.lacking(op, entry.lacks, "jax")
    return replace(limits, held=held, forms=entry.forms, without=without)
