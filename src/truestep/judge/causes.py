"""Looks for the cause of a failure, by judging the same results again under other assumptions.

Those are a looser profile, one of torch's flags, or a known variant of the rule.
"""

import sys
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

from truestep.bounds.verdict import Tally
from truestep.core.errors import WorkLimitError
from truestep.core.formats import BFLOAT16, FLOAT16, FLOAT32, FLOAT64, TF32, Format
from truestep.core.profiles import DEFAULT_ULPS, Assumptions
from truestep.core.signatures import OpSignature
from truestep.judge.failure import Failure, Refusal
from truestep.judge.steps import Oracle, StepQuery
from truestep.spec.optim.compensation import COMPENSATION
from truestep.spec.optim.option_values import dyadic, zero
from truestep.spec.optim.rule import Rule

Judge = Callable[[Oracle, Tally], None]


def tally_under(judge: Judge, oracle: Oracle) -> tuple[Tally, bool]:
    """And whether it came to its end with no failure."""
    tally = Tally()
    try:
        judge(oracle, tally)
    except (Failure, Refusal, WorkLimitError):
        return tally, False
    return tally, True


def conforming(judge: Judge, oracle: Oracle, undecided: float = 1) -> Tally | None:
    """The tally, if nothing fails and no more than that share of the elements is undecided."""
    tally, is_clean = tally_under(judge, oracle)
    has_bounds = tally.has_bounds() and tally.undecided_share() <= undecided
    return tally if is_clean and has_bounds else None


def conforms(judge: Judge, oracle: Oracle, undecided: float = 1) -> bool:
    return conforming(judge, oracle, undecided) is not None


def looser_profile(
    assumptions: Assumptions, retry: Callable[[Oracle], Tally | None], has_products: bool
) -> str | None:
    """The mildest setting of the profile that explains a failure. `retry` is as `conforming`.

    The bounds of a short format hold many a wrong formula too, so results that were computed in one
    must show it: they are numbers of that format, or matrix products as TF32 gives them.
    """
    for setting in _looser_settings(assumptions, has_products):
        looser = assumptions.changed(setting)
        if looser == assumptions and looser.ulps == assumptions.ulps:
            continue
        if (tally := retry(Oracle(looser))) is None:
            continue
        compute = looser.compute
        is_short = compute != assumptions.compute and compute.precision < FLOAT32.precision
        unused = (1 << (FLOAT64.precision - compute.precision)) - 1 if is_short else 0
        if not tally.result_bits & unused or (has_products and compute == TF32):
            return setting
    return None


def _looser_settings(assumptions: Assumptions, has_products: bool) -> Iterator[str]:
    storage = assumptions.storage
    # In float16, flushing makes bounds so wide that it would seem to explain other faults.
    yield from ["flush_to_zero=true"] * (
        storage.exponent_bits >= 8 and not assumptions.flushes(storage)
    )
    yield from ["divide=2.5"] * (assumptions.compute == FLOAT32)
    yield ",".join(f"{name}=64" for name in DEFAULT_ULPS)
    if has_products and storage.precision < FLOAT32.precision:
        yield from ("tensor_cores=true", f"partial_sums={storage}")
    narrower = {
        "coefficient": (FLOAT32, storage),
        "accumulator": (FLOAT32, storage),
        "compute": dict.fromkeys((storage, FLOAT32, BFLOAT16, TF32)),
    }
    for role, formats in narrower.items():
        now = getattr(assumptions, role)
        yield from (f"{role}={each}" for each in formats if each != now and now.contains(each))
    yield from ["compute=tf32,tensor_cores=true"] * (has_products and storage == FLOAT32)


Vary = Callable[[StepQuery], StepQuery]
Conforms = Callable[[Oracle], bool]


class _Variant(NamedTuple):
    """The rule itself, asked a changed question."""

    text: str
    vary: Vary
    option: str | None = None  # the one that it leaves out


def fitting_variants(
    rule: Rule,
    assumptions: Assumptions,
    conforms: Conforms,
    ignores: Callable[[str], bool] = lambda option: False,
) -> list[str]:
    """`ignores` runs the target with an option changed. Results alone cannot show that."""
    return [
        f"{option} is ignored" if option and ignores(option) else text
        for text, vary, option in _variants(rule)
        if conforms(Oracle(assumptions, vary))
    ]


def without_refuted(
    causes: Iterable[str], rule: Rule, assumptions: Assumptions, conforms: Conforms
) -> list[str]:
    """Drops the variants that fitted a part of the results, and do not fit the whole."""
    known = {text: Oracle(assumptions, vary) for text, vary, _ in _variants(rule)}
    return [each for each in causes if each not in known or conforms(known[each])]


def _variants(rule: Rule) -> Iterator[_Variant]:
    for name in rule.options.options:
        option = rule.options.options[name]
        if name not in ("lr", "alpha") and option.kind not in ("tuple", "choice"):
            text = f"it steps as if {name} were {'off' if option.kind == 'flag' else 0}"
            yield _Variant(text, _setting(name, option.read(name, zero(rule, name))), name)
    if "maximize" in rule.options.options and "weight_decay" in rule.options.options:
        yield _Variant("maximize negates the weight decay too", _negated_decay)
    if rule.uses_step(dyadic(rule)):
        yield _Variant(
            "the step count is one too high", lambda q: replace(q, steps_taken=q.steps_taken + 1)
        )
    summed = "it sums the gradients of a window, and the rule takes their mean"
    yield _Variant(summed, partial(replace, sums_window=True))
    if COMPENSATION not in rule.buffers:
        for other in rule.neighbours(1):
            (name,) = (name for name, x in other.switches.items() if x != rule.switches[name])
            yield _Variant(other.meaning(name), partial(replace, rule=other))


def _changed(query: StepQuery, **options: Any) -> StepQuery:
    return replace(query, options={**query.options, **options})


def _setting(name: str, value: Any) -> Vary:
    return lambda query: _changed(query, **{name: value})


def _negated_decay(query: StepQuery) -> StepQuery:
    sign = -1 if query.options["maximize"] else 1
    return _changed(query, weight_decay=sign * query.options["weight_decay"])


_SPLITTING = {
    FLOAT16: "allow_fp16_reduced_precision_reduction",
    BFLOAT16: "allow_bf16_reduced_precision_reduction",
}


class Flag(NamedTuple):
    owner: str  # below `torch.backends`
    name: str
    setting: str  # of the profile that admits it
    effect: str

    def __str__(self) -> str:
        return f"{self.effect}, as torch.backends.{self.owner}.{self.name} = True allows on CUDA"

    def is_on(self) -> bool:
        backends = sys.modules["torch"].backends
        owner: Any = backends.cudnn if self.owner == "cudnn" else backends.cuda.matmul
        # torch raises on the older name, once its newer `fp32_precision` was set.
        precision = getattr(getattr(owner, "conv", owner), "fp32_precision", None)
        if self.name == "allow_tf32" and precision is not None:
            return bool(precision == "tf32")
        return bool(getattr(owner, self.name))


def flag_for(op: OpSignature, format: Format) -> Flag | None:
    """The one that bears on this op in this format, whether it is on or not."""
    owner = dict.fromkeys(("matmul", "linear", "linear_cross_entropy"), "cuda.matmul")
    owner["convolution"] = "cudnn"
    if (family := op.family.name) not in owner:
        return None
    if format == FLOAT32:
        setting = "compute=tf32,tensor_cores=true"
        return Flag(owner[family], "allow_tf32", setting, "the operands are cut to TF32")
    if format not in _SPLITTING or family == "convolution":
        return None
    effect = f"the sum is split into parts that are rounded to {format}"
    return Flag(owner[family], _SPLITTING[format], f"partial_sums={format}", effect)


def causes_of(op: OpSignature, format: Format, looser_profile: str | None) -> list[str]:
    """The flag, if its setting is the one that explains a failure."""
    flag = flag_for(op, format)
    is_cause = flag and looser_profile and flag.setting.startswith(looser_profile)
    return [f"{flag}; set it to False"] if is_cause else []
