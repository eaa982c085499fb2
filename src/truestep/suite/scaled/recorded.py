"""`check_op` and `check_call` for `quantize` and `scaled_matmul`."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from truestep.adapters.binding import named, signature_of
from truestep.bounds.verdict import Tally
from truestep.core.errors import UsageError
from truestep.core.formats import FLOAT32, format_of, get_format
from truestep.core.profiles import Assumptions, Profile, resolve_profile
from truestep.judge.arrays import Array, is_on_gpu, is_real
from truestep.judge.failure import Failure
from truestep.judge.results import Result, counterexample_of, result_of
from truestep.judge.scaled import (
    FACTORS,
    QUANTIZED,
    Convention,
    as_array,
    judge_product,
    judge_quantize,
    option_names,
    other_options,
)


def judge_scaled_call(
    kernel: Callable[..., Any],
    op: str,
    inputs: Sequence[Any],
    profile: Profile | str | None,
    attributes: Mapping[str, Any],
) -> Result:
    """Of the op's attributes, the kernel is given only those that it names."""
    ours = {name: x for name, x in attributes.items() if name in option_names(op)}
    theirs = named(signature_of(kernel) or ())
    given = {name: x for name, x in attributes.items() if name in theirs or name not in ours}
    return judge_scaled(op, inputs, lambda: kernel(*inputs, **given), profile, ours)


def judge_scaled(
    op: str,
    inputs: Sequence[Any],
    output: Callable[[], Any],
    profile: Profile | str | None,
    attributes: Mapping[str, Any],
) -> Result:
    """`output` is called once the inputs have been copied."""
    convention, names = Convention.read(op, attributes), FACTORS[: 1 if op == "quantize" else None]
    needed = min(len(names), 4)
    if not isinstance(inputs, tuple | list) or not needed <= len(inputs) <= len(names):
        raise UsageError(f"the inputs of {op} must be a tuple of {', '.join(names)}")
    arrays = [
        None if x is None and at >= needed else np.array(as_array(x, names[at]))
        for at, x in enumerate(inputs)
    ]
    x: Any = arrays[0]
    parts = returned if isinstance(returned := output(), tuple | list) else [returned]
    results = [as_array(each, "a result") for each in parts if each is not None]
    if not 1 <= len(results) <= (len(QUANTIZED) if op == "quantize" else 1):
        wanted = f"a tuple of {', '.join(QUANTIZED)}, or " * (op == "quantize")
        raise UsageError(f"the result of {op} must be {wanted}one array")
    if x.size:  # it has more codes than scales, in whatever order they come
        results.sort(key=lambda each: -each.size)
    if op == "quantize":
        format_of(x, "input")
    main = x if op == "quantize" else results[0]
    format = get_format(main.dtype) if is_real(main) and main.itemsize > 1 else FLOAT32
    assumed, tally, found = resolve_profile(profile, format, is_on_gpu(*inputs)), Tally(), None
    try:
        if op == "quantize":
            judge_quantize(x, results, convention, assumed, tally)
        else:
            judge_product(arrays, results[0], convention, assumed, tally)
    except Failure as failure:
        causes = _causes(x, results, attributes, assumed) if op == "quantize" else []
        shapes = [each.shape for each in arrays if each is not None]
        fields = {"options": [dict(attributes)], "causes": causes}
        found = counterexample_of(replace(failure, tensor=None), format, shapes, **fields)
    variant, notes = convention.scheme.short_name, convention.caveats
    return result_of(tally, assumed, found, subject=op, variant=variant, cases=1, notes=notes)


def _causes(
    x: Array, results: Sequence[Array], attributes: Mapping[str, Any], assumed: Assumptions
) -> list[str]:
    causes = []
    for name, value in other_options(x, results, Convention.read("quantize", attributes)):
        try:
            other = Convention.read("quantize", {**attributes, name: value})
            judge_quantize(x, results, other, assumed, Tally())
        except Failure:
            continue
        causes.append(f"it conforms with {name}={value!r}")
    return causes[:1] if causes and "min_" in causes[0] else [x for x in causes if "min_" not in x]
