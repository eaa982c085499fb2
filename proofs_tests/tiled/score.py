"""Three judges side by side, on each fault and on the correct kernel of each case."""

import time
from collections import Counter, defaultdict

import torch
from rich.table import Table

from tiled import plain, suite
from tiled.calls import DTYPES, check, errors, excess
from tiled.faults import correct, faulty


def _assert_close(call, results, exact):
    try:
        torch.testing.assert_close(results, tuple(x.to(call.dtype) for x in exact))
    except AssertionError:
        return "fail"
    return "pass"


def _twice_eager(call, results, exact):
    """The rule of flash-attention's own tests."""
    (_, largest), (_, eager) = errors(results, exact), errors(plain.run(call), exact)
    return "fail" if (largest > 2 * eager).any() else "pass"


JUDGES = {
    "truestep": lambda call, results, exact: check(call, results).verdict,
    "assert_close": _assert_close,
    "twice eager's error": _twice_eager,
}
_BOTH = "truestep, and then its suite"


def score(faults, dtype, console):
    """Prints the table of one format, and returns truestep's alarms on correct kernels."""
    cases = defaultdict(list)
    for fault in faults:
        cases[fault.case].append(fault)
    caught, alarms, seconds, count, lines = Counter(), Counter(), Counter(), 0, []
    survivors = []
    for case, group in cases.items():
        call, right = correct(case, DTYPES[dtype])
        start = time.perf_counter()
        exact = plain.exact(call)
        reference = time.perf_counter() - start
        for fault in (None, *group):
            if not (results := faulty(fault, call.dtype) if fault else right):
                continue
            verdicts = {}
            for name, judge in JUDGES.items():
                start = time.perf_counter()
                verdicts[name] = judge(call, results, exact)
                seconds[name] += time.perf_counter() - start + reference * (name != "truestep")
                (caught if fault else alarms)[name] += verdicts[name] == "fail"
            count += bool(fault)
            verdict = verdicts.pop("truestep")
            if not fault and verdict == "fail":
                lines.append(f"FALSE ALARM on {case.name}")
            elif fault and verdict != "fail":
                rms, largest = excess(results, right, exact)
                others = " and ".join(name for name in verdicts if verdicts[name] == "fail")
                line = f"{verdict:9}  rms {rms:7.3g}x  max {largest:7.3g}x  {fault.name}"
                survivors.append((fault, line + f"  (caught by {others})" * bool(others)))
    start = time.perf_counter()
    caught[_BOTH], alarms[_BOTH] = caught["truestep"], alarms["truestep"]
    for fault, line in survivors:
        case = fault.case._replace(kind="normal", sizes=(), attributes=())
        right = suite.of_correct(case, DTYPES[dtype])
        is_caught = right.verdict != "fail" and suite.catches(fault, DTYPES[dtype])
        caught[_BOTH] += is_caught
        lines.append(f"{'suite' if is_caught else 'SURVIVES':9}  {line}")
        if right.verdict == "fail" and (alarm := f"FALSE ALARM: {right}") not in lines:
            lines.append(alarm)
            alarms[_BOTH] += 1
    seconds[_BOTH] = seconds["truestep"] + time.perf_counter() - start
    table = Table("judge", "faults caught", "alarms on correct kernels", "seconds", title=dtype)
    for name in (*JUDGES, _BOTH):
        counts = f"{caught[name]} of {count}", f"{alarms[name]} of {len(cases)}"
        table.add_row(name, *counts, f"{seconds[name]:.1f}")
    console.print(table)
    if lines:
        console.print(
            "What one call of truestep got wrong, with errors relative to the correct kernel's:"
        )
        console.print("\n".join(lines))
    return alarms[_BOTH]
