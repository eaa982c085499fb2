"""Matches the names of an op's arguments with those that a user chose."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

from truestep.adapters.op_request import OpRequest

# `input` has none: in `matmul(w, x)`, the position is what counts.
_SYNONYMS = {
    "weight": "w gamma g gain scale kernel weights table embeddings",
    "bias": "b beta offset shift",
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
    "is_causal": "causal",
    "scale": "sm_scale softmax_scale",
    "label_smoothing": "smoothing",
    # What a module's constructor needs to know of the shapes.
    "features": "hidden_size num_features dim d_model hidden_dim n_embd ndim size channels d",
    "out_features": "features units",
    "embedding_dim": "features",
    "in_channels": "in_features",
    "out_channels": "out_features features filters",
}
_OPPOSITES = ("use_running_average", "inference")  # of `training`


def spellings(name: str, renames: Mapping[str, str]) -> list[str]:
    return [renames[name]] if name in renames else [name, *_SYNONYMS.get(name, "").split()]


def as_meant(theirs: str, value: Any) -> Any:
    """Our value for theirs, or theirs for ours."""
    return not value if theirs in _OPPOSITES and isinstance(value, bool) else value


def is_telling(ours: str, theirs: str, renames: Mapping[str, str]) -> bool:
    """Whether their name says that it is this argument. A `y` may be a prediction too."""
    return ours in renames or _short(theirs) in set(spellings(ours, renames)) - {"y"}


def match(
    candidates: Mapping[str, Iterable[str]], renames: Mapping[str, str], taken: Iterable[str] = ()
) -> dict[str, str]:
    """Their name for each of ours, from its candidates: as mapped, the same, or a synonym."""
    found: dict[str, str] = {}
    for is_exact in (True, False):
        for ours in sorted(candidates, key=lambda name: name not in renames):
            free = [x for x in candidates[ours] if x not in (*found.values(), *taken)]
            wanted = spellings(ours, renames)[: 1 if is_exact else None]
            hits = [x for name in wanted for x in free if name in (x, _short(x))]
            if hits and ours not in found:
                found[ours] = hits[0]
    return found


def _short(name: str) -> str:
    """A module's tensor may lie in a submodule."""
    return name.rpartition(".")[2].lower()


def under_our_names(request: OpRequest) -> OpRequest:
    """So that `--set axis=0` holds `dim`."""
    names = match(dict.fromkeys(request.op.attributes, request.settings), request.renames)
    ours = {theirs: name for name, theirs in names.items()}
    return replace(request, settings={ours.get(x, x): y for x, y in request.settings.items()})
