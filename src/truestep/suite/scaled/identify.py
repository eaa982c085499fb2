"""Says which scale rule a quantiser follows, with its format, its blocks and its convention."""

import math
import warnings
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import product
from typing import Any

import numpy as np

from truestep.adapters.identification.search import Identity
from truestep.adapters.libraries import is_optax_factory
from truestep.adapters.loading import Origin
from truestep.core.errors import UsageError
from truestep.core.formats import BFLOAT16, FLOAT32, get_format
from truestep.core.profiles import Profile, resolve_profile
from truestep.core.schemes import ELEMENTS, SCALE_RULES, SCHEMES, WHOLE, Scheme
from truestep.impl import scaled as ours
from truestep.judge.arrays import Array, is_real
from truestep.judge.failure import Failure, Refusal
from truestep.suite.request import Request
from truestep.suite.row import Setup
from truestep.suite.scaled.cases import Case
from truestep.suite.scaled.catalog import unprobed
from truestep.suite.scaled.rows import QuantizeRow, ScaledTarget

_FORMATS = FLOAT32, BFLOAT16
_PROBE = 256, 384
_USUAL_BLOCKS = [(32,), (16,), (128,), (), (WHOLE,), (WHOLE, 1), (128, 128)]


@dataclass(frozen=True, kw_only=True)
class QuantizerIdentity(Identity):
    """`rule` is a scale rule, and `assumed` has the options that `check` needs."""

    @property
    def headline(self) -> str:
        if self.rule:
            return f"{self.target} follows the scale rule {self.rule}"
        return f"{self.target} gives codes and scales, and fits no known scale rule"

    def _facts(self) -> Iterator[tuple[str, str]]:
        yield from (("difference", each) for each in self.differences)
        flags = [
            f"--set {k}={str(x).replace(' ', '').strip('(,)') or '()'}"
            for k, x in self.assumed.items()
        ]
        yield "check with", " ".join(["--op quantize", *flags]) * bool(flags)


def quantizer_identity(
    name: str, origin: Origin, request: Request, profile: Profile | str | None
) -> Identity | None:
    """None unless it takes one tensor, and gives codes and scales or their product."""
    request = replace(request, settings={"scheme": "float8+tensorwise", **request.settings})
    try:
        targets = list(unprobed(origin, "quantize", request))
    except UsageError:
        return None
    with warnings.catch_warnings(action="ignore"), np.errstate(all="ignore"):
        for target, format in product([] if is_optax_factory(origin) else targets, _FORMATS):
            setup = Setup(resolve_profile(profile, format), 0, frozenset(), False)
            try:
                x, results = QuantizeRow(target, setup).results(Case(_PROBE, "spread"))
            except Failure:
                continue
            if len(results) > 1:
                return _identity(name, target, setup, _candidates(results))
            found = _identity(name, target, setup, _likeliest(x, results[0]))
            return found if found.rule else None
    return None


def _likeliest(x: Array, got: Array) -> list[dict[str, Any]]:
    """With no scales to go by, our own quantiser says which candidates are worth judging."""

    def agreement(options: dict[str, Any]) -> float:
        own = {name: value for name, value in options.items() if name != "one_level"}
        made = ours.quantize(x, tensor_scale=1 if "one_level" in options else None, **own)
        values = ours.dequantize(*made, **own)
        return float(np.mean(abs(values - got) <= abs(values) / 64) + np.mean(values == got) / 4)

    if got.shape != x.shape or not is_real(got):
        return []
    got = got.astype(np.float32)
    scored = [(agreement(each), each) for each in _candidates([got])]
    return [each for score, each in sorted(scored, key=lambda pair: -pair[0]) if score > 0.75]


def _identity(
    name: str, target: ScaledTarget, setup: Setup, candidates: Iterable[dict[str, Any]]
) -> Identity:
    found = QuantizerIdentity(target=name, dtype=setup.assumptions.storage.name)
    for options in candidates:
        # It is held to these options, and given only those that the user set.
        row = QuantizeRow(replace(target, options=options, given=target.options), setup)
        with suppress(Refusal):
            faults = row.faulty_outputs(Case(_PROBE))
            if not faults or (faults == {"codes"} and not found.rule):
                wrong = ["its codes are not the input over that scale, rounded to nearest even"]
                rule = row.convention.scheme.scale_rule
                found = replace(found, rule=rule, assumed=options, differences=wrong * len(faults))
            if not faults:
                return _with_floor(found, row)
    return found


def _with_floor(found: QuantizerIdentity, row: QuantizeRow) -> Identity:
    if row.conforms_with({}):
        return found
    if floor := next(filter(row.conforms_with, row.floors()), None):
        return replace(found, assumed={**found.assumed, **floor})
    return replace(found, differences=["it departs from that on some inputs, which check shows"])


def _candidates(results: Sequence[Array]) -> Iterator[dict[str, Any]]:
    """The options that the results' shapes and dtypes leave open."""
    codes, formats = results[0], sorted(ELEMENTS.values(), key=lambda each: each.largest)
    blocks, flags = _USUAL_BLOCKS, ["", "one_level"]
    if len(results) > 1:
        blocks, flags = _blocks(results[1]), ["", "reciprocal"]
    if 2 * codes.size == math.prod(_PROBE):
        formats, flags = [ELEMENTS["e2m1"]], [*flags, "high_first"]
    elif is_real(codes) and codes.itemsize == 1:
        own = get_format(codes.dtype)
        formats = [own, *(x for x in formats if x != own and own.contains(x))]
    for flag, block, format, rule in product(flags, blocks, formats, SCALE_RULES[:-1]):
        if flag != "one_level" or rule == "nvfp4":
            wanted = replace(SCHEMES["nvfp4"], block=block, format=format, scale_rule=rule)
            yield _as_options(wanted) | ({flag: True} if flag else {})


def _as_options(wanted: Scheme) -> dict[str, Any]:
    """The nearest scheme, and what differs from it."""

    def likeness(x: Scheme) -> tuple[bool, ...]:
        is_as_nvfp4 = (x.scale_rule == "nvfp4") == (wanted.scale_rule == "nvfp4")
        return is_as_nvfp4, x.block[-1:] == wanted.block[-1:], x.bits == wanted.bits

    nearest = max(SCHEMES.values(), key=likeness)
    parts = {"block": wanted.block, "format": wanted.format.name, "scale_rule": wanted.scale_rule}
    changed = {k: x for k, x in parts.items() if getattr(nearest, k) != getattr(wanted, k)}
    return {"scheme": nearest.name, **changed}


def _blocks(scale: Array) -> list[tuple[int, ...]]:
    """The one that gives so many scales, if any does. Flat ones are taken to run along rows."""
    rows, columns = _PROBE
    if scale.size in (1, rows, columns):
        return [{1: (), rows: (WHOLE,), columns: (WHOLE, 1)}[scale.size]]
    down = len(scale) if scale.ndim > 1 else rows
    if not scale.size or rows % down or scale.size % down or columns % (scale.size // down):
        return []
    return [(rows // down, columns * down // scale.size)[down == rows :]]
