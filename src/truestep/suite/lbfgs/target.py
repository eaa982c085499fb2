"""Runs a case on an optimizer class, and records each evaluation."""

import inspect
import itertools
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

import numpy as np

from truestep.adapters.binding import OptionBinding, valid_options
from truestep.adapters.devices import current_device
from truestep.adapters.inputs.layouts import place
from truestep.adapters.inputs.values import stored
from truestep.adapters.libraries import get_library
from truestep.adapters.optimizers import refusing
from truestep.adapters.transcript import Transcript
from truestep.bounds.expected import Floats
from truestep.core.formats import Format
from truestep.core.options import Options
from truestep.judge.arrays import floats, to_numpy
from truestep.judge.failure import REFUSALS, Failure
from truestep.spec.optim.lbfgs import LBFGS, evaluation_budget
from truestep.suite.lbfgs.cases import OBJECTIVES, LbfgsCase
from truestep.suite.lbfgs.record import (
    HISTORY_NAMES,
    SCALAR_NAMES,
    STATE_NAMES,
    Evaluation,
    ShownState,
    StepRecord,
    check_count,
    most_evaluations,
)


def _set_up(transcript: Transcript, case: LbfgsCase, format: Format) -> None:
    """Defines `params`, `point()`, `closure()`, and `evaluations`, which the closure adds to."""
    is_torch = transcript.library.name == "torch"
    parts = list(itertools.starmap(slice, itertools.pairwise(np.cumsum([0, *case.sizes]).tolist())))
    flat = np.resize(case.start, sum(case.sizes)) * _scale(case.start_scale, format)
    params = [
        place(stored(flat[part], format).reshape(shape), case.layout)
        for part, shape in zip(parts, case.shapes, strict=True)
    ]
    grads = (
        "None"
        if index == case.unused
        else f"{'torch' if is_torch else 'np'}.zeros_like(params[{index}])"
        for index in range(len(params))
    )
    transcript.include(_source_of(case.objective))
    line = "params = [p.requires_grad_() for p in $params]" if is_torch else "params = $params"
    transcript.prepare(line, params=params)
    for line in (
        f"grads, evaluations = [{', '.join(grads)}], []",
        f"parts = [{', '.join(f'slice({x.start}, {x.stop})' for x in parts)}]",
        "def point(): return [float(v) for p in params for v in p.reshape(-1).tolist()]",
        "\n    ".join(["def closure():", *_closure(case, format, parts), *_hand_over(is_torch)]),
    ):
        transcript.prepare(line)


@cache
def _source_of(objective: str) -> str:
    return inspect.getsource(OBJECTIVES[objective]).rstrip()


def _hand_over(is_torch: bool) -> list[str]:
    """The end of the closure. Like autograd, it writes each gradient over the last."""
    if is_torch:
        return [
            "loss, *grad = torch.tensor(values, dtype=torch.float64).to(params[0].dtype).tolist()",
            "evaluations.append((x, loss, grad))",
            "for p, g, part in zip(params, grads, parts):",
            "    if g is not None: p.grad = g.copy_(p.new_tensor(grad[part]).view(p.shape))",
            "return params[0].new_tensor(loss)",
        ]
    part = "np.array(grad[part], g.dtype)"
    moved = part if current_device() == "cpu" else f"cupy.asarray({part})"
    return [
        "loss, *grad = np.array(values).astype(params[0].dtype).astype(float).tolist()",
        "evaluations.append((x, loss, grad))",
        "for g, part in zip(grads, parts):",
        f"    if g is not None: g[...] = {moved}.reshape(g.shape)",
        "return loss, grads",
    ]


def _closure(case: LbfgsCase, format: Format, parts: list[slice]) -> list[str]:
    lines = ["x = point()", f"loss, grad = {case.objective}(x)"]
    if case.unused is not None:
        start, stop = parts[case.unused].start, parts[case.unused].stop
        lines[1] = f"loss, grad = {case.objective}(x[:{start}] + x[{stop}:])"
        lines.append(f"grad[{start}:{start}] = [0.0] * {stop - start}")
    return [*lines, f"values = [{_scale(case.loss_scale, format)!r} * v for v in (loss, *grad)]"]


def _scale(exponent: int, format: Format) -> float:
    """A power of two, of which the format holds the cube."""
    most = format.max_exponent // 3
    return 2.0 ** max(-most, min(exponent, most))


@dataclass(frozen=True)
class LbfgsClass:
    name: str  # of the rule that it is held to, with its dialect
    binding: OptionBinding
    library: str  # "numpy" or "torch": whose arrays it takes
    is_users: bool

    def keywords(self, case: LbfgsCase) -> dict[str, Any]:
        """A class whose `max_eval` defaults to a number is not asked to take None."""
        options = {**case.options, **self.binding.fixed}
        if options.get("max_eval", 0) is None and self.binding.own_defaults.get("max_eval"):
            options["max_eval"] = evaluation_budget(LBFGS.resolve(options))
        return self.binding.all_keywords(options)

    def state_key(self, name: str) -> str:
        return self.binding.state_names.get(name, name)

    @property
    def state(self) -> str:
        """Where `optimizer` keeps its state."""
        is_torch = self.library == "torch"
        return "optimizer.state[params[0]]" if is_torch else 'optimizer.state_dict()["state"]'

    def state_source(self, name: str) -> str:
        return f"{self.state}[{self.state_key(name)!r}]"


class LbfgsRun:
    """A live optimizer on a case's objective."""

    def __init__(self, target: LbfgsClass, case: LbfgsCase, format: Format) -> None:
        self._target, self._case, self._format = target, case, format
        self._transcript = transcript = Transcript(get_library(target.library))
        _set_up(transcript, case, format)
        self._scope, keywords = transcript.names, target.keywords(case)
        self._scope["closure"] = partial(self._bounded, self._scope["closure"])
        with refusing(*REFUSALS):
            line = "optimizer = $target(params, **$options)"
            transcript.run(line, target=target.binding.origin, options=keywords)
        self._optimizer = self._scope["optimizer"]
        self._ends: list[int] = []  # of each call, in the transcript
        self.options = self._options(keywords)
        self._most = most_evaluations(target.name, self.options)

    def _options(self, keywords: Mapping[str, Any]) -> Options:
        """What was passed or set; else the signature's default, the group's, or the rule's."""
        binding = self._target.binding
        group = valid_options(LBFGS, getattr(self._optimizer, "defaults", {}))
        passed = {name: keywords[x] for name, (x,) in binding.arguments.items() if x in keywords}
        return LBFGS.resolve({**group, **binding.own_defaults, **binding.fixed, **passed})

    @property
    def evaluations(self) -> list[Evaluation]:
        """Of the last call, even if it raised."""
        return [Evaluation(np.array(x), f, np.array(g)) for x, f, g in self._scope["evaluations"]]

    def calls(self, reads_state: bool) -> Iterator[StepRecord]:
        for _ in range(self._case.calls):
            start = self._point()
            self._transcript.prepare("evaluations.clear()")
            try:
                self._transcript.run("returned = optimizer.step(closure)")
            finally:
                self._ends.append(len(self._transcript.lines))
                check_count(len(self._scope["evaluations"]), self._most)
            reason = getattr(self._optimizer, "stop_reason", None)
            state = self._state(len(start)) if reads_state else None
            yield StepRecord(
                start,
                self.evaluations,
                self._point(),
                _number(self._scope["returned"]),
                bool(reason),
                state,
            )

    def reproduction(self, failure: Failure) -> str:
        """A run is read only once it has ended, so the calls after the one at fault are cut."""
        del self._transcript.lines[self._ends[max(failure.calls, 1) - 1] :]
        return self._transcript.reproduction(failure, failure.shown or "point()", self._format)

    def _bounded(self, closure: Callable[[], Any]) -> Any:
        if len(self._scope["evaluations"]) > self._most:
            raise RuntimeError("too many evaluations")  # so that an endless search ends
        return closure()

    def _point(self) -> Floats:
        return np.array(self._scope["point"]())

    def _state(self, size: int) -> ShownState | None:
        """None unless it has all of torch's names, with values of the right kinds and sizes."""
        try:
            held = self._transcript.function((), self._target.state)()
            values = {name: held[self._target.state_key(name)] for name in STATE_NAMES}
            state = {
                name: [*map(_flat, x if name in HISTORY_NAMES else [x])]
                for name, x in values.items()
            }
        except (AttributeError, LookupError, TypeError, ValueError):
            return None
        sizes = {name: 1 if name in SCALAR_NAMES else size for name in state}
        return state if all(x.size == sizes[name] for name in state for x in state[name]) else None


def _flat(value: Any) -> Floats:
    array = np.array(value) if isinstance(value, int | float) else to_numpy(value, "the state")
    return floats(array).flatten()


def _number(value: Any) -> float | None:
    try:
        return float(_flat(value).item())
    except (TypeError, ValueError):
        return None
