"""Binds an op's inputs and attributes to one signature, by name and then by position, and writes
the call.
"""

import ast
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from inspect import Parameter
from numbers import Real
from typing import Any

from truestep.adapters import binding
from truestep.adapters.binding import Arguments, Names, annotation_of, named, short_name
from truestep.adapters.op_calls import OpRequest
from truestep.adapters.transcript import Scope, call_source, literal
from truestep.core.signatures import Attribute, Input

_POSITIONAL = (Parameter.POSITIONAL_ONLY, Parameter.POSITIONAL_OR_KEYWORD)
# `input` has none: in `matmul(w, x)`, the position is what counts.
_SYNONYMS = {
    "weight": "w gamma g gain scale kernel weights table embeddings",
    "bias": "b beta offset shift",
    "linear_weight": "weight w lin_weight classifier",
    "linear_bias": "bias b",
    "gate": "gates gate_up",
    "running_mean": "mean moving_mean",
    "running_var": "var variance moving_var moving_variance",
    "query": "q",
    "key": "k",
    "value": "v",
    "target": "targets labels label t y_true y",
    "index": "indices idx",
    "condition": "cond mask",
    "dim": "axis dims axes",
    "dim0": "axis1",
    "dim1": "axis2",
    "keepdim": "keepdims keep_dims",
    "correction": "ddof",
    "eps": "epsilon variance_epsilon",
    "p": "rate drop_prob",
    "end": "stop",
    "kernel_size": "kernel window window_size k size",
    "stride": "strides",
    "padding": "pad",
    "training": "train is_training use_running_average inference",
    "dilation": "kernel_dilation",
    "groups": "feature_group_count",
    "num_groups": "groups n_groups",
    "interleaved": "interleave rotary_interleaved",
    "z_loss": "lse_square_scale z_loss_scale z_loss_weight z_loss_coef",
    "is_causal": "causal",
    "attn_mask": "mask attention_mask attn_bias bias",
    "dropout_p": "dropout dropout_rate",
    "window": "window_size sliding_window local_window_size",
    "softcap": "soft_cap logit_cap logits_soft_cap attn_logit_softcapping",
    "scale": "sm_scale softmax_scale",
    "label_smoothing": "smoothing",
    # What a module's constructor needs to know of the shapes.
    "features": "hidden_size num_features dim d_model hidden_dim n_embd ndim size channels d "
    "num_channels",
    "out_features": "features units",
    "embedding_dim": "features",
    "in_channels": "in_features",
    "out_channels": "out_features features filters",
}
# How code says that it has no window, no cap or no dropout.
_UNUSED = (None, 0, -1, (-1, -1), (None, None))
_OPPOSITES = ("use_running_average", "inference")  # of `training`


@dataclass(frozen=True)
class Variable:
    """An argument that is source text already."""

    text: str


@dataclass(frozen=True)
class OpArguments(Arguments):
    def parameter(self, ours: str) -> Parameter:
        return self.parameters[self.names[ours]]

    def write(self, function: str, values: Mapping[str, Any], scope: Scope, *leading: str) -> str:
        positional, by_name = self.texts(values, scope)
        return call_source(function, [*leading, *positional], by_name)

    def texts(self, values: Mapping[str, Any], scope: Scope) -> tuple[list[str], dict[str, str]]:
        """`values` are under our names. A value that is the default anyway is left out."""
        given = {x: _as_taken(self.parameters[x], ours, values) for ours, x in self.names.items()}
        given |= self.extra
        listed = list(self.parameters.values())
        given = {
            x.name: given[x.name]
            for x in listed
            if x.name in given
            and (x.kind is x.POSITIONAL_ONLY or not _is_default(x, given[x.name]))
        }
        count = _positional_count(listed, given)
        positional = [_text(x.name, given.pop(x.name, x.default), scope) for x in listed[:count]]
        return positional, {name: _text(name, value, scope) for name, value in given.items()}


def _as_taken(parameter: Parameter, ours: str, values: Mapping[str, Any]) -> Any:
    value = values[ours]
    if ours in ("window", "softcap") and ("is_causal" in values or "z_loss" in values):
        if value is None and parameter.default in _UNUSED:
            return parameter.default
        is_pair = isinstance(parameter.default, tuple) or parameter.name == "local_window_size"
        if value and ours == "window" and is_pair:
            return value - 1, 0 if values["is_causal"] else value - 1  # the keys on either side
    if ours == "approximate" and _kind(parameter) is bool:
        return value == "tanh"
    is_single = isinstance(value, tuple) and len(value) == 1
    return (
        value[0]
        if is_single and annotation_of(parameter) == "int"
        else as_meant(parameter.name, value)
    )


def _positional_count(listed: Sequence[Parameter], given: Mapping[str, Any]) -> int:
    """The leading tensors go by position, as does whatever cannot go by name."""
    count = 0
    for at, each in enumerate(listed):
        leads = at == count and isinstance(given.get(each.name), Variable)
        if each.name in given and each.kind in _POSITIONAL[: 1 + leads]:
            count = at + 1
    return count


def _is_default(parameter: Parameter, value: Any) -> bool:
    default = parameter.default
    return _is_literal(default) and type(default) is type(value) and default == value


def _is_literal(value: Any) -> bool:
    try:
        return type(value) is float or type(ast.literal_eval(repr(value))) is type(value)
    except (SyntaxError, ValueError):
        return False


def _text(name: str, value: Any, scope: Scope) -> str:
    if isinstance(value, Variable):
        return value.text
    if _is_literal(value):
        return literal(value)
    scope.hold(f"given_{name}", value, [f"# with given_{name} as it was passed for {name}"])
    return f"given_{name}"


def bind_op_arguments(
    signature: Sequence[Parameter],
    request: OpRequest,
    inputs: Sequence[Input] = (),
    sizes: Sequence[str] = (),
) -> OpArguments:
    """Takes what it can of the attributes, the settings, `inputs`, and a constructor's `sizes`."""
    parameters, renames = named(signature), request.renames
    tensors = [name for name, each in parameters.items() if _kind(each) is None]
    candidates = {each.name: tensors for each in inputs} | {x: [*parameters] for x in sizes}
    for name, attribute in request.op.attributes.items():
        candidates[name] = [x for x, each in parameters.items() if _takes(each, attribute)]
    candidates |= {name: [*parameters] for name in candidates if name in renames}
    unset = {ours: [x for x in each if x not in request.extra] for ours, each in candidates.items()}
    bound = binding.bind_arguments(signature, unset, request.extra, renames, _SYNONYMS)
    free, extra = [x for x in bound.unbound if x.kind in _POSITIONAL], bound.extra
    names = {**bound.names, **_by_position(free, inputs, sizes, bound.names)}
    for each in inputs if any(x.kind is x.VAR_POSITIONAL for x in signature) else ():
        if each.name not in names and not each.optional:
            names[each.name] = each.name
            parameters = _with_positional(parameters, each.name)
    for name in (x for x in (*names.values(), *extra) if x not in parameters):
        parameters[name] = Parameter(name, Parameter.KEYWORD_ONLY)
    return OpArguments(parameters, names, extra)


def _by_position(
    free: Sequence[Parameter],
    inputs: Sequence[Input],
    sizes: Sequence[str],
    done: Mapping[str, str],
) -> dict[str, str]:
    needed = [x.name for x in inputs if not x.optional and x.name not in done]
    slots = [each for each in free if _kind(each) is None]
    found = dict(zip(needed, (each.name for each in slots), strict=False))
    # What has a default may be anything else, such as a residual.
    left = [x for x in (free if sizes else slots) if x.name not in found.values()]
    rest = [each.name for each in left if each.default is each.empty]
    optional = [x for x in inputs if x.optional and not x.is_extra and x.name not in done]
    if len(rest) < len(optional):
        optional = [each for each in optional if each.role != "statistic"]
    wanted = [*(x for x in sizes if x not in done), *(each.name for each in optional)]
    return found | dict(zip(wanted, rest, strict=False))


def _with_positional(parameters: Mapping[str, Parameter], name: str) -> dict[str, Parameter]:
    """With one more argument, which goes into `*args`."""
    listed = [*parameters.values(), Parameter(name, Parameter.POSITIONAL_ONLY)]
    return {x.name: x for x in sorted(listed, key=lambda x: x.kind is x.KEYWORD_ONLY)}


def _kind(parameter: Parameter) -> type | None:
    """bool, str or Real, by the default or else the annotation. None if it may be a tensor."""
    for kind in (bool, str, Real):
        if isinstance(parameter.default, kind):
            return kind
    return {"bool": bool, "str": str, "int": Real, "float": Real}.get(annotation_of(parameter))


def _takes(parameter: Parameter, attribute: Attribute) -> bool:
    """A flag of the same name would take any text for true."""
    ours = Parameter("ours", Parameter.KEYWORD_ONLY, default=attribute.default)
    if _kind(parameter) is None or attribute.name == "approximate":
        return True
    return (_kind(parameter) is bool) == (_kind(ours) is bool)


def spellings(name: str, renames: Names) -> list[str]:
    return binding.spellings(name, renames, _SYNONYMS)


def match(candidates: Mapping[str, Iterable[str]], renames: Names) -> dict[str, str]:
    return binding.match(candidates, renames, _SYNONYMS)


def as_meant(theirs: str, value: Any) -> Any:
    """Our value for theirs, or theirs for ours."""
    return not value if theirs in _OPPOSITES and isinstance(value, bool) else value


def is_telling(ours: str, theirs: str, renames: Mapping[str, str]) -> bool:
    """Whether their name says that it is this argument. A `y` may be a prediction too."""
    return ours in renames or short_name(theirs) in set(spellings(ours, renames)) - {"y"}


def under_our_names(request: OpRequest) -> OpRequest:
    """So that `--set axis=0` holds `dim`."""
    # An extra attribute may have another unit under their name, as a window has.
    usual = [name for name, each in request.op.attributes.items() if not each.is_extra]
    names = match(dict.fromkeys(usual, request.settings), request.renames)
    ours = {theirs: name for name, theirs in names.items()}
    return replace(request, settings={ours.get(x, x): y for x, y in request.settings.items()})
