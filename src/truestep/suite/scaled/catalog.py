"""The targets of `quantize` and `scaled_matmul`: ours, or a user's function."""

import warnings
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from truestep.adapters.binding import Interface, Names, OptionBinding, bind_options
from truestep.adapters.loading import Origin
from truestep.adapters.users.callee import likely_libraries
from truestep.core import attributes as read
from truestep.core.errors import UsageError
from truestep.core.formats import BFLOAT16, FLOAT16, FLOAT32
from truestep.core.profiles import resolve_profile
from truestep.core.schemes import POWER_RULES, SCHEME_OPTIONS, SCHEMES, WHOLE, read_scheme
from truestep.impl import scaled as ours
from truestep.judge.failure import Failure, Refusal
from truestep.judge.scaled import FACTORS, Convention, option_names
from truestep.suite.request import Request
from truestep.suite.row import Setup
from truestep.suite.scaled.rows import ProductRow, QuantizeRow, ScaledRow, ScaledTarget

_ROWS: dict[str, type[ScaledRow]] = {"quantize": QuantizeRow, "scaled_matmul": ProductRow}
_FORMS = read.one_of("dtype", "floats", "bytes")
# What our own quantiser is tried on, beside each scheme as it stands.
_RULES = [{"scale_rule": each} for each in POWER_RULES[1:]]
_VARIATIONS: dict[str, list[dict[str, Any]]] = {
    "float8+tensorwise": [{"format": "e5m2"}, {"min_amax": 1e-12}],
    "float8+rowwise": [{"scale_rule": "rceil"}, {"block": (WHOLE, 1)}],
    "float8+blockwise": [{"block": (128, 128)}, {"scale_rule": "rceil"}],
    "mxfp8": [*_RULES, {"format": "e5m2"}],
    "mxfp6": [*_RULES, {"format": "e2m3"}],
    "mxfp4": [*_RULES, {"block": (32, 1)}],
    "nvfp4": [{"block": (16, 16)}, {"min_scale": 2.0**-9}],
}


def our_targets(op: str, settings: Mapping[str, Any]) -> Iterator[ScaledTarget]:
    """One for each scheme, unless one is set."""
    origin = Origin(getattr(ours, op), f"scaled.{op}", ("from truestep.impl import scaled",))
    names = ("scheme", *SCHEME_OPTIONS[op])
    binding = _bound(origin, op, dict.fromkeys(names), {}, {name: name for name in names})
    for name in [settings["scheme"]] if "scheme" in settings else SCHEMES:
        options = {"scheme": name, **settings}
        if (scheme := read_scheme(op, options)).scale_rule == "any":
            raise UsageError('our own quantize has no scale rule "any"')
        tried = _VARIATIONS[name] if op == "quantize" and len(options) == 1 else []
        yield ScaledTarget(
            op,
            _ROWS[op],
            binding,
            variant=scheme.short_name,
            formats=(FLOAT32, BFLOAT16),
            options=options,
            held_as={"codes": "floats", "scales": "floats"} if op != "quantize" else {},
            variations=[{}, *tried],
            is_ours=True,
        )


def users_target(origin: Origin, op: str, request: Request) -> ScaledTarget:
    """Raises UsageError unless a plain call gives results of the right form."""
    problems, wrong_forms = [], []
    for target in unprobed(origin, op, request):
        for format in target.formats or ():
            setup = Setup(resolve_profile(None, format), 0, frozenset(), False)
            row = _ROWS[op](target, setup)
            try:
                with warnings.catch_warnings(action="ignore"), np.errstate(all="ignore"):
                    row.try_out(row.plain)
            except Refusal as refusal:
                problems.append(f"on {target.library} arrays, {refusal}")
                continue
            except Failure as failure:
                if failure.kind == "form":  # as when jax code is given NumPy arrays
                    wrong_forms.append(failure.problem)
                    break
            return target
    if wrong_forms:
        raise UsageError(f"{origin.name}: {wrong_forms[0]}")
    raise UsageError(f"{origin.name} cannot be called as {op}: {problems[0]}")


def unprobed(origin: Origin, op: str, request: Request) -> Iterator[ScaledTarget]:
    """One for each library that the function may be written for."""
    if origin.is_class:
        raise UsageError(f"{op} needs a function, and {origin.name} is a class")
    theirs = dict(request.settings)
    options = {name: theirs.pop(name) for name in option_names(op) if name in theirs}
    convention, held_as = Convention.read(op, options), dict[str, str]()
    if op == "scaled_matmul":
        held_as = _held_as(convention, theirs.pop("codes", None), theirs.pop("scales", "floats"))
    binding = _bound(origin, op, options, theirs, request.renames)
    for library in [request.library] if request.library else likely_libraries(origin):
        target = ScaledTarget(op, _ROWS[op], binding, library, convention.scheme.short_name)
        formats = FLOAT32, FLOAT16, BFLOAT16
        yield replace(target, formats=formats, options=options, held_as=held_as)


def _held_as(convention: Convention, codes: Any, scales: Any) -> dict[str, str]:
    rule, usual = convention.scheme.scale_rule, "dtype" if convention.scheme.bits == 8 else "floats"
    forms = {"codes": _FORMS("codes", codes or usual), "scales": _FORMS("scales", scales)}
    if forms["scales"] != "floats" and (
        rule == "amax" or convention.reciprocal > (rule == "nvfp4")
    ):
        raise UsageError("only the scales of the MX formats and NVFP4 have a dtype or bytes")
    return forms


def _bound(
    origin: Origin, op: str, options: Mapping[str, Any], extra: Mapping[str, Any], renames: Names
) -> OptionBinding:
    """The function is given those of the `options` that it names."""
    if op == "quantize":
        return bind_options(origin, Interface(op, ("input",), {}, optional=options), extra, renames)
    optional = [*options, *FACTORS[4:], "out_dtype"]
    return bind_options(origin, Interface(op, FACTORS[:4], {}, optional=optional), extra, renames)
