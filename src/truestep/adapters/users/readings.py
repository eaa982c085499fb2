"""Finds a target that is right, but was bound on a wrong guess.

Two things are guessed: that an attribute which it does not name has the op's default, and that
tensors with unknown names come in the op's order.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from truestep.adapters.base import Results
from truestep.adapters.inputs.layouts import place
from truestep.adapters.limits import TUPLE
from truestep.adapters.op_calls import plain_arrays
from truestep.adapters.users.arguments import is_telling
from truestep.adapters.users.callee import Callee
from truestep.adapters.users.target import PlainCall
from truestep.bounds.verdict import Tally
from truestep.core.errors import UsageError
from truestep.core.formats import get_format
from truestep.core.profiles import resolve_profile
from truestep.judge.arrays import Array, floats
from truestep.judge.failure import Failure, Refusal
from truestep.judge.ops import OpCall, judge_op

# Values that code has built in on purpose. No ε at all, or no scale in attention, is a fault.
_USUAL: dict[str, Sequence[Any]] = {
    "dim": (-1, 0, 1, -2, 2),
    "eps": (1e-3, 1e-4, 1e-6, 1e-7, 1e-8, 1e-12),
    "is_causal": (True,),
    "reduction": ("sum", "batchmean"),
    "log_target": (True,),
    "interleaved": (True,),
    "repeated": (True,),
    "gate_half": ("second",),
    "correction": (0,),
    "label_smoothing": (0.05, 0.1, 0.2),
    "approximate": ("tanh",),
}
_PAIRS = (
    ("input", "target"),
    ("weight", "bias"),
    ("running_mean", "running_var"),
    ("gate", "up"),
    ("cos", "sin"),
)
# With a variance this small, each usual ε gives another result.
_SCALES = {"input": 2.0**-14, "running_mean": 2.0**-14, "running_var": 2.0**-28}


@dataclass(frozen=True)
class _Reading:
    attributes: Mapping[str, Any] = field(default_factory=dict)
    exchanged: Mapping[str, str] = field(default_factory=dict)


class _Outcome:
    """What one plain call gave."""

    def __init__(self, call: PlainCall) -> None:
        assert call.case is not None
        self._op, self._attributes = call.callee.op, call.case.attributes
        self._assumptions = resolve_profile(None, get_format(call.dtype))
        self._inputs = _inputs(call)
        given = [None if each is None else place(each) for each in self._inputs.values()]
        self._results: Results = call.target.call(given, None, self._attributes)

    def fits(self, reading: _Reading) -> bool:
        inputs = [self._inputs[reading.exchanged.get(name, name)] for name in self._inputs]
        call = OpCall(self._op, inputs, {**self._attributes, **reading.attributes})
        try:
            judge_op(call, self._results, self._assumptions, tally := Tally(), 1)
        except (Failure, UsageError):
            return False
        return tally.has_bounds()


def check_reading(calls: Sequence[PlainCall]) -> list[str]:
    """Raises UsageError if the calls conform only under another guess. Otherwise gives causes."""
    callee = calls[0].callee
    if not (others := [*_built_in(callee), *_exchanges(callee)]):
        return []
    try:
        outcomes = [_Outcome(each) for each in calls]
    except (Failure, Refusal):
        return []
    fitting = (x for x in (_Reading(), *others) if all(each.fits(x) for each in outcomes))
    if (reading := next(fitting, _Reading())) == _Reading():
        return []
    # An approximation in place of the op is the very thing to catch, so that stays a failure.
    if "approximate" in reading.attributes:
        return ["it is the tanh form; if that is meant, give --set approximate=tanh"]
    raise UsageError(f"{callee.origin.name} acts as {callee.op.name} {_explained(reading, callee)}")


def conforms(calls: Sequence[PlainCall]) -> bool:
    try:
        return all(_Outcome(each).fits(_Reading()) for each in calls)
    except (Failure, Refusal):
        return False


def is_for_one_axis(call: PlainCall) -> bool:
    """Whether a norm conforms over the last axis, and gives a wrong result over several."""
    several = replace(call, forms={**call.forms, "normalized_shape": TUPLE})
    return several.case is not None and conforms([call]) and not conforms([several])


def _inputs(call: PlainCall) -> dict[str, Array | None]:
    assert call.case is not None
    op = call.callee.op
    placed, _ = plain_arrays(op, call.case, call.dtype)
    values = call.target.fit_values([None if each is None else each.array for each in placed])
    names = [each.name for each in op.declared(len(placed))]
    arrays = dict(zip(names, values, strict=True))
    for name, scale in _SCALES.items() if "eps" in call.callee.limits.defaulted else ():
        if (array := arrays.get(name)) is not None:
            arrays[name] = (floats(array) * scale).astype(call.dtype)
    return arrays


def _built_in(callee: Callee) -> Iterator[_Reading]:
    for name in (each for each in _USUAL if each in callee.limits.defaulted):
        yield from (_Reading({name: value}) for value in _USUAL[name])


def _exchanges(callee: Callee) -> Iterator[_Reading]:
    names, renames = callee.names, callee.request.renames
    for first, second in _PAIRS:
        if all(x in names and not is_telling(x, names[x], renames) for x in (first, second)):
            yield _Reading(exchanged={first: second, second: first})


def _explained(reading: _Reading, callee: Callee) -> str:
    for name, value in reading.attributes.items():
        return (
            f"with {name}={value}; give --set {name}={value} if that is meant, "
            f"or else --set {name}={callee.op.attributes[name].default}"
        )
    maps = (f"--map {ours}={callee.names[other]}" for ours, other in reading.exchanged.items())
    return f"with {' and '.join(reading.exchanged)} the other way round; give {' '.join(maps)}"
