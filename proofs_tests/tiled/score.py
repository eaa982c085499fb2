"""Three judges side by side, on each fault and on the correct kernel of each case."""

import time
from collections import Counter, defaultdict

import torch
from rich.table import Table

from tiled import plain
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


def score(faults, dtype, console):
    """Prints the table of one format, and returns truestep's alarms on correct kernels."""
    cases = defaultdict(list)
    for fault in faults:
        cases[fault.case].append(fault)
    caught, alarms, seconds, count, lines = Counter(), Counter(), Counter(), 0, []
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
                lines.append(
                    f"{verdict:9}  rms {rms:7.3g}x  max {largest:7.3g}x  {fault.name}"
                    + f"  (caught by {others})" * bool(others)
                )
    table = Table("judge", "faults caught", "alarms on correct kernels", "seconds", title=dtype)
    for name in JUDGES:
        counts = f"{caught[name]} of {count}", f"{alarms[name]} of {len(cases)}"
        table.add_row(name, *counts, f"{seconds[name]:.1f}")
    console.print(table)
    if lines:
        console.print("What truestep got wrong, with errors relative to the correct kernel's:")
        console.print("\n".join(lines))
    return alarms["truestep"]
