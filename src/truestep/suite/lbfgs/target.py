"""A case as source text. The row runs this very text, so a reproduction cannot differ from it."""

import inspect
import itertools
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from truestep.adapters.binding import OptionBinding, valid_options
from truestep.adapters.inputs.layouts import GuardedArray, place
from truestep.adapters.inputs.values import stored
from truestep.adapters.optimizers import constructing
from truestep.adapters.transcript import (
    keywords_source,
    moved_source,
    numpy_imports,
    numpy_source,
    torch_source,
)
from truestep.adapters.watching import target_code
from truestep.bounds.verdict import Floats
from truestep.core.formats import Format
from truestep.core.options import LBFGS, Options
from truestep.judge.arrays import floats, to_numpy
from truestep.spec.optim.lbfgs import evaluation_budget
from truestep.suite.lbfgs.cases import OBJECTIVES, Case
from truestep.suite.lbfgs.record import (
    HISTORY_NAMES,
    SCALAR_NAMES,
    STATE_NAMES,
    Call,
    Evaluation,
    State,
    check_count,
    most_evaluations,
)


@dataclass(frozen=True)
class Library:
    """Source text for one kind of array."""

    imports: Callable[[GuardedArray], list[str]]
    param: Callable[[GuardedArray], str]
    module: str
    state: str  # where `optimizer` keeps its state
    rounded: str  # the list `values`, rounded to the format
    # The end of the closure. Like autograd, it writes each gradient over the last.
    hand_over: Callable[[], tuple[str, ...]]


NUMPY = Library(
    numpy_imports,
    numpy_source,
    "np",
    'optimizer.state_dict()["state"]',
    "np.array(values).astype(params[0].dtype).astype(float).tolist()",
    lambda: (
        "for g, part in zip(grads, parts):",
        f"    if g is not None: g[...] = {moved_source('np.array(grad[part], g.dtype)')}"
        ".reshape(g.shape)",
        "return loss, grads",
    ),
)
TORCH = Library(
    lambda example: ["import torch"],
    lambda placed: f"{torch_source(placed)}.requires_grad_()",
    "torch",
    "optimizer.state[params[0]]",
    "torch.tensor(values, dtype=torch.float64).to(params[0].dtype).tolist()",
    lambda: (
        "for p, g, part in zip(params, grads, parts):",
        "    if g is not None: p.grad = g.copy_(p.new_tensor(grad[part]).view(p.shape))",
        "return params[0].new_tensor(loss)",
    ),
)


def setup_source(case: Case, library: Library, format: Format) -> list[str]:
    """Defines `params`, `point()`, `closure()`, and `evaluations`, which the closure adds to."""
    parts = list(itertools.starmap(slice, itertools.pairwise(np.cumsum([0, *case.sizes]).tolist())))
    flat = np.resize(case.start, sum(case.sizes)) * _scale(case.start_scale, format)
    params = [
        place(stored(flat[part], format).reshape(shape), case.layout)
        for part, shape in zip(parts, case.shapes, strict=True)
    ]
    grads = (
        "None" if index == case.unused else f"{library.module}.zeros_like(params[{index}])"
        for index in range(len(params))
    )
    return [
        *library.imports(params[0]),
        *inspect.getsource(OBJECTIVES[case.objective]).splitlines(),
        f"params = [{', '.join(map(library.param, params))}]",
        f"grads, evaluations = [{', '.join(grads)}], []",
        f"parts = [{', '.join(f'slice({x.start}, {x.stop})' for x in parts)}]",
        "def point(): return [float(v) for p in params for v in p.reshape(-1).tolist()]",
        "def closure():",
        *(f"    {each}" for each in _closure(case, library, format, parts)),
    ]


def _closure(case: Case, library: Library, format: Format, parts: list[slice]) -> list[str]:
    lines = ["x = point()", f"loss, grad = {case.objective}(x)"]
    if case.unused is not None:
        start, stop = parts[case.unused].start, parts[case.unused].stop
        lines[1] = f"loss, grad = {case.objective}(x[:{start}] + x[{stop}:])"
        lines.append(f"grad[{start}:{start}] = [0.0] * {stop - start}")
    return [
        *lines,
        f"values = [{_scale(case.loss_scale, format)!r} * v for v in (loss, *grad)]",
        f"loss, *grad = {library.rounded}",
        "evaluations.append((x, loss, grad))",
        *library.hand_over(),
    ]


def _scale(exponent: int, format: Format) -> float:
    """A power of two, of which the format holds the cube."""
    most = format.max_exponent // 3
    return 2.0 ** max(-most, min(exponent, most))


def calls_source(construction: str, calls: int) -> list[str]:
    return [
        f"optimizer = {construction}",
        f"for _ in range({calls}):",
        "    evaluations.clear()",
        "    returned = optimizer.step(closure)",
    ]


@dataclass(frozen=True)
class Target:
    name: str  # of the rule that it is held to, with its dialect
    binding: OptionBinding
    library: Library
    is_users: bool

    def keywords(self, case: Case) -> dict[str, Any]:
        """A class whose `max_eval` defaults to a number is not asked to take None."""
        options = {**case.options, **self.binding.fixed}
        if options.get("max_eval", 0) is None and self.binding.own_defaults.get("max_eval"):
            options["max_eval"] = evaluation_budget(LBFGS.resolve(options))
        return self.binding.all_keywords(options)

    def state_key(self, name: str) -> str:
        return self.binding.state_names.get(name, name)

    def source(self, case: Case, format: Format, calls: int) -> list[str]:
        origin = self.binding.origin
        setup = setup_source(case, self.library, format)
        construction = f"{origin.name}(params{keywords_source(self.keywords(case))})"
        imports = [each for each in origin.imports if each not in setup]
        return [*imports, *setup, *calls_source(construction, calls)]

    def state_source(self, name: str) -> str:
        return f"{self.library.state}[{self.state_key(name)!r}]"


class Session:
    """A live optimizer on a case's objective."""

    def __init__(self, target: Target, case: Case, format: Format) -> None:
        self._target, self._case = target, case
        self._scope: dict[str, Any] = {}
        exec("\n".join(setup_source(case, target.library, format)), self._scope)
        keywords = target.keywords(case)
        with constructing():
            self._optimizer = target.binding.origin.value(self._scope["params"], **keywords)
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

    def calls(self, reads_state: bool) -> Iterator[Call]:
        for _ in range(self._case.calls):
            start = self._point()
            self._scope["evaluations"].clear()
            try:
                with target_code():
                    returned = self._optimizer.step(self._closure)
            finally:
                check_count(len(self._scope["evaluations"]), self._most)
            reason = getattr(self._optimizer, "stop_reason", None)
            state = self._state(len(start)) if reads_state else None
            yield Call(
                start, self.evaluations, self._point(), _number(returned), bool(reason), state
            )

    def _closure(self) -> Any:
        if len(self._scope["evaluations"]) > self._most:
            raise RuntimeError("too many evaluations")  # so that an endless search ends
        return self._scope["closure"]()

    def _point(self) -> Floats:
        return np.array(self._scope["point"]())

    def _state(self, size: int) -> State | None:
        """None unless it has all of torch's names, with values of the right kinds and sizes."""
        try:
            held = eval(self._target.library.state, self._scope | {"optimizer": self._optimizer})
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
