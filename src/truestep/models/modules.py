"""Judges one recorded call of a module, forward and backward, on its own inputs and cotangents."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch

from truestep.adapters.references.torch import differentiated
from truestep.core.errors import TruestepError, UsageError
from truestep.core.profiles import Profile
from truestep.judge.arrays import Array, same_values, to_numpy
from truestep.judge.results import Result
from truestep.models.calls import Call, Module, Port
from truestep.models.own_code import OwnCode, Traced, Unlike
from truestep.suite.referenced import Referenced

Modules = Mapping[str, Sequence[Module]]  # by name: a wrapper, if there is one, and what it holds

STOPS = "it stops a gradient, by detach or no_grad, which is taken as intended"
_NO_REPEAT = (
    "it gave another result when it was run again, so it has state or randomness that the check "
    "cannot restore; pass that as an argument"
)
_OTHER_DRAWS = "it draws other random numbers than the reference; check it with dropout off"
_LEAK = (
    "a tensor with a gradient enters or leaves it through an attribute or an object; "
    "pass it as an argument, or return it"
)


@dataclass
class Judged:
    """`own` is the code that was traced, if any was. It `covers` the children if they ran too."""

    rows: list[Result] = field(default_factory=list)
    own: OwnCode | None = None
    covers: bool = False


class ModuleJudge:
    def __init__(
        self,
        step: Callable[[Any], torch.Tensor],
        model: Modules,
        reference: Modules | None,
        profile: Profile | str | None,
        seed: int,
    ) -> None:
        self._step, self._model, self._reference = step, model, reference
        self._profile, self._random = profile, np.random.default_rng(seed)

    def __call__(self, call: Call, is_covered: bool) -> Judged:
        """It `is_covered` if a module above it was held against the reference as a whole."""
        if call.is_relay:
            return Judged(_of_hooks(call))
        if call.problem or call.returned is None:
            return Judged([_unjudged(call, "forward", call.problem or "it raised an error")])
        try:
            traced, unlike = self._of_reference(call)
            rows = self._judged(traced or Traced(self._own(call, self._model)), bool(traced))
        except TruestepError as error:
            reason = str(error).partition(": ")[2] if "the reference " in str(error) else str(error)
            advice = "; give a plain model as the reference" * (self._reference is None)
            return Judged([_unjudged(call, "forward", reason + advice * ("trace" in reason))])
        if unlike and not is_covered:
            reason = f"only its own code was its spec, since the reference differs: {unlike}"
            rows = [_undecided(x, reason) if x.verdict == "pass" else x for x in rows]
        own = traced.own if traced else self._own(call, self._model)
        return Judged(rows, own, own.is_whole)

    def _own(self, call: Call, modules: Modules, is_whole: bool = False) -> OwnCode:
        code = self._step if call.module is None else modules[call.name][-1].forward
        return OwnCode(call, code, modules, is_whole)

    def _of_reference(self, call: Call) -> tuple[Traced | None, str]:
        """Or why there is none. Where the two call their children unlike, those run too."""
        if self._reference is None or call.module is None:
            return None, ""
        if call.name not in self._reference:
            return None, "it has no such module"
        for is_whole in (False, True)[: 1 + bool(call.children)]:
            try:
                return Traced(self._own(call, self._reference, is_whole)), ""
            except UsageError as error:
                if not (isinstance(error, Unlike) or "it raises" in str(error)):
                    raise
                reason = str(error).rpartition(": it ")[2]
        return None, f"it {reason.removeprefix('it ')}"

    def _judged(self, traced: Traced, is_of_reference: bool) -> list[Result]:
        if not traced.outputs:
            return []
        call, outputs = traced.own.call, {(x,): _array(y.value) for x, y in traced.outputs.items()}
        judge = Referenced(traced, outputs, self._profile)
        forward = judge.forward()
        if forward.verdict == "fail" and (doubt := self._doubt(traced, is_of_reference)):
            return [_named(_undecided(forward, doubt), call, "forward")]
        if traced.stops_a_gradient and not is_of_reference:
            forward = replace(forward, notes=[*forward.notes, STOPS])
        hazards = [f"it overwrites its input {x[1]}" for x in call.overwritten if _is_hidden(call)]
        rows = [_named(replace(forward, hazards=[*forward.hazards, *hazards]), call, "forward")]
        if judge.has_their_form and (backward := self._backward(judge, traced, is_of_reference)):
            rows.append(backward)
        return rows

    def _doubt(self, traced: Traced, is_of_reference: bool) -> str:
        """Why a wrong result may be no fault: the trace is of a second run of the code."""
        call, draws = traced.own.call, traced.recorded.recording.draws
        own = self._own(call, self._model, traced.own.is_whole)
        if draws and call.is_compiled:
            return "compiled code draws its own random numbers; check it with dropout off"
        if draws and is_of_reference:
            try:
                ours = Traced(own).recorded.recording.draws or []
            except TruestepError:
                return _OTHER_DRAWS
            if ours and not (len(ours) == len(draws) and all(map(np.array_equal, ours, draws))):
                return _OTHER_DRAWS
        if call.is_compiled:  # a second run would not be
            return ""
        found = _run(own, traced)[0]
        if all(same_values(found[x,], _array(y.value)) for x, y in traced.outputs.items()):
            return ""
        again = Referenced(traced, found, self._profile).forward()
        return "" if again.verdict == "fail" else _NO_REPEAT

    def _backward(self, judge: Referenced, traced: Traced, is_of_reference: bool) -> Result | None:
        own = traced.own
        wanted = {k for k, x in own.inputs.items() if x.requires_grad} - traced.handed_on
        reals = {k: x for k, x in traced.outputs.items() if x.value.is_floating_point()}
        seeds = {(k,): _array(x.cotangent) for k, x in reals.items() if x.cotangent is not None}
        if is_of_reference:
            seeds |= {(name,): self._drawn(reals[name]) for name in _cut_off(own, reals)}
        if not (own.call.has_grad and wanted and seeds):
            return None
        if own.has_leak:
            return _unjudged(own.call, "backward", _LEAK)
        zeros = {
            (k,): np.zeros_like(_array(x.value)) for k, x in reals.items() if (k,) not in seeds
        }
        gradients = [_gradient(x) if k in wanted else None for k, x in own.inputs.items()]
        pairs = zip(gradients, traced.example, strict=True)
        gradients = [x if x is None else x.reshape(like.shape) for x, like in pairs]
        result = _named(judge.vjp(seeds | zeros, gradients), own.call, "backward")
        is_suspect = result.verdict == "fail" and own.call.checkpointed_by is not None
        if own.call.is_compiled or not (is_suspect or result.verdict == "undecided"):
            return result
        # A gradient can be 0 by cancellation, as that of the keys' bias is. Then any kernel's
        # result is noise, and another cotangent shows whether the kernel is right.
        seeds = seeds if is_suspect else {path: self._drawn(reals[path[0]]) for path in seeds}
        pull = _run(self._own(own.call, self._model, own.is_whole), traced)[1]
        found = zip(own.inputs, pull(seeds), strict=True)
        other = judge.vjp(seeds | zeros, [x if name in wanted else None for name, x in found])
        if is_suspect:
            return result if other.verdict == "fail" else _of_checkpoint(result, own.call)
        note = f"judged on a random cotangent too, since with the real one {result.reason}"
        return (
            result
            if other.verdict == "undecided"
            else _named(replace(other, notes=[note]), own.call, "backward")
        )

    def _drawn(self, port: Port) -> Array:
        like = _array(port.value)
        return np.asarray(self._random.standard_normal(like.shape, np.float32), like.dtype)


def _run(own: OwnCode, traced: Traced) -> tuple[dict[Any, Array], Callable[..., Sequence[Any]]]:
    """The model's code again, with the outputs of `traced`, and its VJP."""
    shapes = dict(zip(traced.names, (each.shape for each in traced.example), strict=True))
    inputs = [
        x.value.reshape(shapes.get(name, x.value.shape)).clone().requires_grad_(x.requires_grad)
        for name, x in own.inputs.items()
    ]

    def call(*tensors: torch.Tensor) -> list[torch.Tensor]:
        found = own(**{name: x.clone() for name, x in zip(own.inputs, tensors, strict=True)})
        return [found[name] for name in traced.outputs]

    outputs, pull = differentiated(call, inputs, [])
    found = {(name,): _array(x) for name, x in zip(traced.outputs, outputs, strict=True)}
    return found, lambda seeds: pull([seeds.get(path) for path in found]) if pull else []


def _of_checkpoint(result: Result, call: Call) -> Result:
    """The module is right when it runs alone, so the fault is in how its forward was repeated."""
    assert call.checkpointed_by and result.counterexample
    problem = f"its checkpoint recomputes {call.name} with other values, so its {result.reason}"
    cause = "the checkpoint does not restore the random generators, or the forward has state"
    found = replace(result.counterexample, problem=problem, causes=[cause], looser_profile=None)
    return replace(result, subject=call.checkpointed_by.name, reason=problem, counterexample=found)


def _cut_off(own: OwnCode, reals: Mapping[str, Port]) -> list[str]:
    """Outputs that have no gradient in the model. The reference must give them none either.

    A result beside one that has a gradient is left alone: kernels return statistics that way.
    """
    assert own.call.returned
    results = own.call.returned.ports.values()
    beside = set(results) if any(each.requires_grad for each in results) else set()
    return [name for name, x in reals.items() if not x.requires_grad and x not in beside]


def _of_hooks(call: Call) -> list[Result]:
    """Hooks and wrappers cannot be run again, so it is only seen whether they change anything."""
    inner = [each for each in call.children if each.name == call.name]
    if len(inner) != 1 or not (call.returned and inner[0].returned):
        return [_unjudged(call, "forward", "its hooks or its wrapper do not call it once")]
    for outer, own in ((call.given, inner[0].given), (call.returned, inner[0].returned)):
        for path in outer.ports.keys() & own.ports.keys():
            first, second = outer.ports[path], own.ports[path]
            if not _is_same(first.value, second.value):
                return [_unjudged(call, "forward", "a hook changes a tensor; do that in a module")]
            if not (call.has_leak or _is_same(first.cotangent, second.cotangent)):
                return [_unjudged(call, "backward", "a hook changes a gradient")]
    return []


def _is_same(first: torch.Tensor | None, second: torch.Tensor | None) -> bool:
    """But for a cast, and with no gradient the same as zeros."""
    if first is None or second is None:
        return not any(each is not None and each.any() for each in (first, second))
    narrow = min(first.dtype, second.dtype, key=lambda each: each.itemsize)
    return same_values(_array(first.to(narrow)), _array(second.to(narrow)))


def _is_hidden(call: Call) -> bool:
    return not getattr(call.module, "inplace", False)


def _array(tensor: torch.Tensor) -> Array:
    return to_numpy(tensor, "a tensor of the model")


def _gradient(port: Port) -> Array:
    return _array(torch.zeros_like(port.value) if port.cotangent is None else port.cotangent)


def _named(result: Result, call: Call, phase: str) -> Result:
    """The notes of a single call say what was left out, which here is what has no gradient."""
    notes = [x for x in result.notes if not x.startswith(("formats: ", "not judged: grad_"))]
    return replace(result, subject=call.name, variant=phase, notes=notes)


def _undecided(result: Result, reason: str) -> Result:
    return replace(result, verdict="undecided", reason=reason, counterexample=None, resolution={})


def _unjudged(call: Call, phase: str, reason: str) -> Result:
    return Result(subject=call.name, variant=phase, dtype="", verdict="skip", reason=reason)
