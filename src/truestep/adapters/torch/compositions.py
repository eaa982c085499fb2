"""The ops that are not one call of torch, as models write them: in the dtype of their inputs."""

from collections.abc import Callable

import torch

from truestep.adapters.op_calls import CallSite
from truestep.adapters.transcript import call_source, literal
from truestep.core.families import rotated_width
from truestep.judge.failure import Refusal

_FUNCTIONAL = "torch.nn.functional"


def _gated(site: CallSite) -> str:
    gate, up = "gate", "up"
    if "up" not in site.present:
        order = (0, 1) if site.attributes["gate_half"] == "first" else (1, 0)
        gate, up = (f"gate.tensor_split(2, -1)[{at}]" for at in order)
    if site.op.name == "swiglu":
        return f"{_FUNCTIONAL}.silu({gate}) * {up}"
    return f"{_FUNCTIONAL}.gelu({gate}, approximate={site.attributes['approximate']!r}) * {up}"


def _rope(site: CallSite) -> str:
    width = rotated_width(site.shapes, site.resolved)
    is_partial, is_full = width < site.shapes[0][-1], width == site.shapes[1][-1]
    if site.attributes["interleaved"]:
        other = f"torch.stack([-input[..., 1:{width}:2], input[..., :{width}:2]], -1).flatten(-2)"
        repeated = "{}.repeat_interleave(2, -1)"
    else:
        other = f"torch.cat([-input[..., {width // 2}:{width}], input[..., :{width // 2}]], -1)"
        repeated = "{}.tile(2)"
    cos, sin = (x if is_full else repeated.format(x) for x in ("cos", "sin"))
    if not is_partial:
        return f"input * {cos} + {other} * {sin}"
    return f"torch.cat([input[..., :{width}] * {cos} + {other} * {sin}, input[..., {width}:]], -1)"


def _linear_cross_entropy(site: CallSite) -> str:
    """torch's takes one axis of rows at most."""
    if not hasattr(torch.nn.functional, site.op.name):
        raise Refusal(f"torch {torch.__version__} has no {site.op.name}")
    is_flat = len(site.shapes[0]) <= 2
    rows, labels = ("input", "target") if is_flat else ("input.flatten(0, -2)", "target.flatten()")
    named = {
        x: literal(site.attributes[x]) for x in ("reduction", "ignore_index", "label_smoothing")
    }
    named["linear_bias"] = site.tensors["linear_bias"]
    call = call_source(f"torch.{site.op.torch_name}", [rows, "linear_weight", labels], named)
    return (
        call if is_flat or site.attributes["reduction"] != "none" else f"{call}.view(target.shape)"
    )


COMPOSED: dict[str, Callable[[CallSite], str]] = {
    "swiglu": _gated,
    "geglu": _gated,
    "rope": _rope,
    "linear_cross_entropy": _linear_cross_entropy,
}
