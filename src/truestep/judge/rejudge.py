"""Judges the same results again under another standard, to look for the cause of a failure."""

from collections.abc import Callable, Iterator

from truestep.bounds.verdict import Tally
from truestep.core.errors import WorkLimitError
from truestep.core.formats import BFLOAT16, FLOAT32, FLOAT64, TF32
from truestep.core.profiles import DEFAULT_ULPS, Assumptions
from truestep.judge.failure import Failure, Refusal
from truestep.judge.steps import Oracle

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
