"""The counts of a survey, and its table of refusals."""

import re
from collections import Counter, defaultdict

from opinfo.findings import is_finding
from opinfo.survey import DTYPES, FAULT, PHASES

# The first that matches a refusal names its group.
_GROUPS = {
    "no floating input or result": "floating",
    "random numbers": "random numbers",
    "complex numbers and Fourier transforms": "complex|fft",
    "sparse tensors": "sparse|dense",
    "indices or branches that computed values decide": "computed value|indices of",
    "memory layouts, and writes that torch leaves undefined": "layout|as_strided|two writes",
    "factorisations and solvers": r"linalg|cholesky|lu_|qr|solve",
    "no primitive: inverse trigonometric, gamma, Bessel and the like": (
        r"special_|gamma|\.a(sin|cos|tan)|\.angle|\.i0|erfinv"
    ),
    "an attribute that the built-in op does not take": "must be",
    "no rule and no decomposition": "",
}


def unexpected(outcomes):
    return [
        x for x in outcomes if x.verdict == "error" or (x.verdict == "fail" and not is_finding(x))
    ]


def judged(outcomes):
    """For each operator, the dtypes and phases in which some sample passes or fails."""
    found = defaultdict(set)
    for each in outcomes:
        if each.verdict in ("pass", "fail"):
            found[each.operator].add((each.dtype, each.phase))
    return found


def report(names, outcomes):
    ways, verdicts = judged(outcomes), Counter(each.verdict for each in outcomes)
    whole = sum(len(each) == len(DTYPES) * len(PHASES) for each in ways.values())
    groups = defaultdict(dict)
    for each in outcomes:
        if each.verdict == "refused":
            cause = each.reason.partition(", at ")[0]
            group = next(key for key, pattern in _GROUPS.items() if re.search(pattern, cause))
            groups[group][each.operator] = "*" * (each.operator in ways)
    refused = {name for each in groups.values() for name in each} - {*ways}
    run = {each.operator for each in outcomes}
    planted = Counter(each.planted for each in outcomes if each.planted)
    found = dict.fromkeys(x.operator for x in outcomes if x.verdict == "fail" and is_finding(x))
    lines = [
        f"{len(names)} operators: {whole} judged forward and backward in both dtypes, "
        f"{len(ways) - whole} judged in part, {len(refused)} refused, "
        f"{len(run - {*ways} - refused)} undecided, {len({*names} - run)} with no sample to run.",
        f"Verdicts: {_counts(verdicts)}; {len(unexpected(outcomes))} unexpected.",
        f"The nonzero passes, with results {FAULT} times as large: {_counts(planted)}.",
        f"Findings: {_listed(found)}.",
        "",
        "| refused for | operators | which (* on some samples only) |",
        "|---|---|---|",
    ]
    for group in filter(groups.get, _GROUPS):
        own = [name + mark for name, mark in groups[group].items()]
        lines.append(f"| {group} | {len(own)} | {_listed(own)} |")
    return "\n".join(lines)


def _counts(counter):
    total = counter.total()
    return ", ".join(f"{n:,} {x} ({n / total:.1%})" for x, n in counter.most_common()) or "none"


def _listed(names):
    return ", ".join(sorted(each.removeprefix("nn.functional.") for each in names)) or "none"
