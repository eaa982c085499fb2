"""The table of ops. Names, order and defaults of the arguments are torch's."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from truestep.core import attributes as read
from truestep.core import families
from truestep.core.errors import UsageError, unknown
from truestep.core.families import Family, class_axis
from truestep.core.schemes import SCALED_OPS, is_scaled
from truestep.core.signatures import Attribute, Input, OpSignature


def _op(
    name: str, torch_name: str, family: Family, *parameters: Input | Attribute, **rest: Any
) -> OpSignature:
    """A `torch_name` that starts with a dot is in torch.nn.functional. An empty one is none."""
    path = f"nn.functional{torch_name}" if torch_name.startswith(".") else torch_name
    return OpSignature(name, path, family, parameters, **rest)


def _keyword(attribute: Attribute) -> Attribute:
    """For one that comes, in torch, after an argument that we lack."""
    return replace(attribute, keyword_only=True)


def _extra(name: str, reader: read.Reader, default: Any) -> Attribute:
    return Attribute(name, reader, default, keyword_only=True, is_extra=True)


def _ignored(name: str, value: Any) -> int:
    """torch spells the default of `linear_cross_entropy` as None."""
    return -100 if value is None else read.integer(name, value)


_INPUT, _OTHER, _WEIGHT = Input("input"), Input("other"), Input("weight")
_POSITIVE = Input("input", domain="positive")
_GAIN, _BIAS = Input("weight", optional=True), Input("bias", optional=True)
_DIMS = Attribute("dim", read.or_none(read.integers), None)
_KEEPDIM = Attribute("keepdim", read.flag, False)
_REDUCED = (_INPUT, _DIMS, _KEEPDIM)
_ROW = Attribute("dim", read.integer, -1)
_POOLED = (
    _INPUT,
    Attribute("kernel_size", read.pair(1)),
    Attribute("stride", read.or_none(read.pair(1)), None),
    Attribute("padding", read.pair(0), 0),
)
_DILATION = Attribute("dilation", read.pair(1), 1)
_CEIL_MODE = Attribute("ceil_mode", read.flag, False)
_NORMALIZED = Attribute("normalized_shape", read.or_none(read.integers), None)
_EPS = Attribute("eps", read.not_negative, 1e-5, (0.5, 2.0**-20))
_REDUCTION = Attribute("reduction", read.one_of("mean", "sum", "none"), "mean", ("none", "sum"))
_SMOOTHING = Attribute("label_smoothing", read.probability, 0.0, (0.25, 0.1), keyword_only=True)
_SOFTCAP = _extra(
    "softcap", lambda name, x: None if x in (None, 0) else read.positive(name, x), None
)
_APPROXIMATE = Attribute("approximate", read.one_of("none", "tanh"), "none", ("tanh",))
_GATE, _UP = Input("gate"), Input("up", optional=True)
_GATE_HALF = _extra("gate_half", read.one_of("first", "second"), "first")

_ELEMENTWISE = (
    ("add", "add", _INPUT, _OTHER),
    ("subtract", "sub", _INPUT, _OTHER),
    ("multiply", "mul", _INPUT, _OTHER),
    ("divide", "div", _INPUT, _OTHER),
    ("negate", "neg", _INPUT),
    ("power", "pow", _POSITIVE, Input("exponent", domain="exponent")),
    ("exp", "exp", _INPUT),
    ("log", "log", _POSITIVE),
    ("sqrt", "sqrt", _POSITIVE),
    ("abs", "abs", _INPUT),
    ("maximum", "maximum", _INPUT, _OTHER),
    ("where", "where", Input("condition", "mask"), _INPUT, _OTHER),
    ("relu", "relu", _INPUT),
    ("tanh", "tanh", _INPUT),
    ("sigmoid", "sigmoid", _INPUT),
    (
        "softplus",
        ".softplus",
        _INPUT,
        Attribute("beta", read.positive, 1.0, (0.75,)),
        Attribute("threshold", read.limit, 20.0, (1.0,)),
    ),
    ("gelu", ".gelu", _INPUT, _APPROXIMATE),
    ("silu", ".silu", _INPUT),
)

_TABLE = (
    *(_op(name, path, families.ELEMENTWISE, *rest) for name, path, *rest in _ELEMENTWISE),
    # torch draws its own mask. The op that its backward pass uses takes one, and 1/(1−p).
    _op(
        "dropout",
        "ops.aten.native_dropout_backward",
        families.MASKED,
        _INPUT,
        Input("mask", "mask"),
        Attribute("p", read.probability, 0.5, (0.25, 0.1, 0.0, 1.0)),
    ),
    _op("swiglu", "", families.GATED, _GATE, _UP, _GATE_HALF),
    _op("geglu", "", families.GATED, _GATE, _UP, _APPROXIMATE, _GATE_HALF),
    _op("sum", "sum", families.REDUCTION, *_REDUCED),
    _op("mean", "mean", families.REDUCTION, *_REDUCED),
    _op(
        "var",
        "var",
        families.REDUCTION,
        _INPUT,
        _DIMS,
        _keyword(Attribute("correction", read.integer, 1, (0,))),
        _keyword(_KEEPDIM),
    ),
    _op("max", "amax", families.SELECTION, *_REDUCED),
    _op("logsumexp", "logsumexp", families.SELECTION, *_REDUCED),
    _op("softmax", "softmax", families.ROWWISE, _INPUT, _ROW),
    _op("log_softmax", "log_softmax", families.ROWWISE, _INPUT, _ROW),
    _op("reshape", "reshape", families.RESHAPE, _INPUT, Attribute("shape", read.integers)),
    _op(
        "transpose",
        "transpose",
        families.TRANSPOSE,
        _INPUT,
        Attribute("dim0", read.integer),
        Attribute("dim1", read.integer),
    ),
    _op(
        "slice",
        "ops.aten.slice",
        families.SLICE,
        _INPUT,
        Attribute("dim", read.integer, 0),
        Attribute("start", read.or_none(read.integer), None),
        Attribute("end", read.or_none(read.integer), None),
        Attribute("step", read.count, 1),
    ),
    _op(
        "concatenate",
        "cat",
        families.CONCATENATE,
        Input("tensors"),
        Attribute("dim", read.integer, 0),
        takes_list=True,
    ),
    _op(
        "gather",
        "gather",
        families.GATHER,
        _INPUT,
        Attribute("dim", read.integer),
        Input("index", "index", limit=lambda shapes, given: shapes[0][given["dim"]]),
    ),
    _op(
        "embedding",
        ".embedding",
        families.EMBEDDING,
        Input("input", "index", limit=lambda shapes, given: shapes[1][0]),
        _WEIGHT,
        Attribute("padding_idx", read.or_none(read.integer), None, (0, -1)),
    ),
    _op("matmul", "matmul", families.MATMUL, _INPUT, _OTHER),
    _op("linear", ".linear", families.LINEAR, _INPUT, _WEIGHT, _BIAS),
    _op(
        "conv2d",
        ".conv2d",
        families.CONVOLUTION,
        _INPUT,
        _WEIGHT,
        _BIAS,
        Attribute("stride", read.pair(1), 1),
        Attribute("padding", read.padding, 0),
        _DILATION,
        Attribute("groups", read.count, 1),
    ),
    _op("max_pool2d", ".max_pool2d", families.POOLING, *_POOLED, _DILATION, _CEIL_MODE),
    _op(
        "avg_pool2d",
        ".avg_pool2d",
        families.POOLING,
        *_POOLED,
        _CEIL_MODE,
        Attribute("count_include_pad", read.flag, True),
    ),
    _op("layer_norm", ".layer_norm", families.NORM, _INPUT, _NORMALIZED, _GAIN, _BIAS, _EPS),
    # torch's default ε depends on the dtype and other libraries' differ, so it must be given.
    _op(
        "rms_norm",
        ".rms_norm",
        families.NORM,
        _INPUT,
        _NORMALIZED,
        _GAIN,
        _keyword(Attribute("eps", read.not_negative, tries=(1e-6, 0.5, 2.0**-20))),
    ),
    _op(
        "batch_norm",
        ".batch_norm",
        families.BATCH_NORM,
        _INPUT,
        Input("running_mean", "statistic", optional=True),
        Input("running_var", "statistic", optional=True, domain="variance"),
        _GAIN,
        _BIAS,
        Attribute("training", read.flag, False),
        _keyword(_EPS),
    ),
    _op(
        "group_norm",
        ".group_norm",
        families.GROUP_NORM,
        _INPUT,
        Attribute("num_groups", read.count),
        _GAIN,
        _BIAS,
        _EPS,
    ),
    _op(
        "rope",
        "",
        families.ROPE,
        _INPUT,
        Input("cos", "statistic", domain="table"),
        Input("sin", "statistic", domain="table"),
        Attribute("interleaved", read.flag, False, (True,)),
        _extra("repeated", read.flag, False),
    ),
    _op(
        "scaled_dot_product_attention",
        ".scaled_dot_product_attention",
        families.ATTENTION,
        Input("query"),
        Input("key"),
        Input("value"),
        Input("attn_mask", optional=True, domain="bias", may_be_boolean=True, is_extra=True),
        Attribute("dropout_p", read.probability, 0.0, is_extra=True),
        Attribute("is_causal", read.flag, False, (True,)),
        _keyword(Attribute("scale", read.or_none(read.positive), None, (0.25,))),
        _extra("enable_gqa", read.flag, False),
        _extra("alignment", read.one_of("top_left", "bottom_right"), "top_left"),
        _extra("window", read.or_none(read.count), None),
        _SOFTCAP,
        Input("dropout_mask", "mask", optional=True, keyword_only=True, is_extra=True),
        aliases=("attention", "sdpa"),
    ),
    _op(
        "mse_loss",
        ".mse_loss",
        families.LOSS,
        _INPUT,
        Input("target"),
        _keyword(_REDUCTION),
        aliases=("mse",),
    ),
    _op(
        "cross_entropy",
        ".cross_entropy",
        families.CROSS_ENTROPY,
        _INPUT,
        Input(
            "target",
            "index",
            domain="distribution",
            limit=lambda shapes, given: shapes[0][class_axis(shapes[0])],
            may_be_soft=True,
        ),
        _keyword(Attribute("ignore_index", read.integer, -100)),
        _keyword(_REDUCTION),
        _SMOOTHING,
    ),
    _op(
        "linear_cross_entropy",
        ".linear_cross_entropy",
        families.LINEAR_CROSS_ENTROPY,
        _INPUT,
        Input("linear_weight"),
        Input("target", "index", limit=lambda shapes, given: shapes[1][0]),
        Input("linear_bias", optional=True, keyword_only=True),
        _keyword(_REDUCTION),
        _keyword(Attribute("ignore_index", _ignored, -100)),
        _SMOOTHING,
        _extra("z_loss", read.not_negative, 0.0),
        _SOFTCAP,
    ),
    _op(
        "kl_div",
        ".kl_div",
        families.LOSS,
        _INPUT,
        Input("target", domain="share"),
        Attribute(
            "reduction",
            read.one_of("mean", "sum", "none", "batchmean"),
            "mean",
            ("none", "sum", "batchmean"),
            keyword_only=True,
        ),
        _keyword(Attribute("log_target", read.flag, False, (True,))),
    ),
    _op(
        "binary_cross_entropy_with_logits",
        ".binary_cross_entropy_with_logits",
        families.LOSS,
        _INPUT,
        Input("target", domain="probability"),
        _keyword(_REDUCTION),
        aliases=("bce_with_logits",),
    ),
)
OPS = {each.name: each for each in _TABLE}

ATTENTION = OPS["scaled_dot_product_attention"]
# What `return_lse=True` makes of it. The second output is the logsumexp of each row of scores.
ATTENTION_WITH_LSE = replace(ATTENTION, name="attention_with_lse", outputs=("output", "lse"))
NOT_IN_TORCH = frozenset({"alignment", "window", "softcap", "dropout_mask", "z_loss"})

_BY_ANY_NAME = {
    name: op
    for op in _TABLE
    for name in (op.name, op.torch_name.removeprefix("nn.functional."), *op.aliases)
    if name
}


def get_op(name: object) -> OpSignature:
    """By its name here or in torch. An op is returned as it is."""
    if isinstance(name, OpSignature):
        return name
    if callable(name):
        raise UsageError("an op of your own must be decorated with define_op")
    if is_scaled(name):
        raise UsageError(
            f"{name} works on codes and scales, which only check, check_op and check_call take"
        )
    if not isinstance(name, str) or name not in _BY_ANY_NAME:
        raise unknown("op", name, [*OPS, *SCALED_OPS])
    return _BY_ANY_NAME[name]


def with_outputs(
    op: OpSignature, attributes: Mapping[str, Any]
) -> tuple[OpSignature, dict[str, Any]]:
    """The op that gives the outputs that `return_lse` asks for, and the other attributes."""
    rest = dict(attributes)
    is_attention = op.family is families.ATTENTION
    if is_attention and read.flag("return_lse", rest.pop("return_lse", False)):
        return ATTENTION_WITH_LSE, rest
    return op, rest
