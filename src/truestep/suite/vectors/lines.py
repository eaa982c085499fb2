"""The lines of a file of vectors."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

from truestep.adapters.op_request import OpRequest
from truestep.core import attributes as read
from truestep.core.errors import UsageError
from truestep.core.formats import Format
from truestep.core.profiles import Assumptions, resolve_profile
from truestep.core.signatures import OpSignature
from truestep.judge.environment import version
from truestep.spec.optim.rule import Rule
from truestep.suite.programs.subjects import require_taken, settings_of
from truestep.suite.programs.wire import PROTOCOL, line_of
from truestep.suite.vectors.ops import op_vectors
from truestep.suite.vectors.steps import step_vectors
from truestep.suite.vectors.vector import Vector

VECTORS = 1


def vector_lines(
    rules: Sequence[Rule],
    ops: Sequence[OpSignature],
    formats: Sequence[Format],
    settings: Mapping[str, Any],
    profile: str | None,
    seed: int,
    progress: Callable[[int, int, str], None] = lambda done, total, title: None,
) -> list[str]:
    """The header, and then one line for each case."""
    if not rules and not ops:
        raise UsageError("say which cases to write, with --rule or --op")
    read.at_least("the seed", seed, 0)
    for format in (each for each in formats if not each.has_dtype):
        raise UsageError(f"there are no vectors in {format}, since no array dtype stores it")
    require_taken(settings, rules, ops)
    profiles = [resolve_profile(profile, each) for each in formats]
    if rules and any(each.parameter_rounding != "nearest" for each in profiles):
        raise UsageError("intervals cannot judge Kahan or stochastic rounding; use check --exec")
    parts = [(*part, each) for part in _subjects(rules, ops, settings) for each in profiles]
    vectors: list[Vector] = []
    for done, (title, make, assumptions) in enumerate(parts):
        progress(done, len(parts), f"{title} {assumptions.storage}")
        vectors += (each for each in make(assumptions, seed) if each.can_fail)
    header = {
        "kind": "vectors",
        "vectors": VECTORS,
        "protocol": PROTOCOL,
        "cases": len(vectors),
        "seed": seed,
        "profile": profile or "default",
        "truestep": version("truestep"),
    }
    return [line_of(header), *(each.line(id) for id, each in enumerate(vectors, 1))]


def _subjects(
    rules: Sequence[Rule], ops: Sequence[OpSignature], settings: Mapping[str, Any]
) -> list[tuple[str, Callable[[Assumptions, int], list[Vector]]]]:
    steps = [(x.title, partial(step_vectors, x, settings_of(x, settings))) for x in rules]
    calls = [
        (op.name, partial(op_vectors, OpRequest(op, settings), is_vjp))
        for op in ops
        for is_vjp in (False, True)
    ]
    return [*steps, *calls]
