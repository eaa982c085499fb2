"""Finds the kernel and the layer in which a torch module overflowed, underflowed or made a NaN.

A dispatch mode sees every kernel. One with a suspect result runs again in float64.
"""

import bisect
import math
import re
import sys
import threading
from collections.abc import Iterator, Mapping, Set
from contextlib import contextmanager
from functools import cache, partial
from typing import Any, NamedTuple

import torch
from torch.nn.modules import module as hooks
from torch.utils._python_dispatch import TorchDispatchMode

from truestep.comparison.pytorch.dispatch import (
    KernelCall,
    address,
    draw,
    draws,
    dtype_name,
    is_dense,
    reals,
    tensors,
)
from truestep.comparison.results import EventKind, EventLog, Occurrence, StepPhase
from truestep.comparison.trials import layer_of
from truestep.core.errors import UsageError

# These compute nothing, and some leave their memory as they found it.
_NO_ARITHMETIC = re.compile(r"empty|zeros|ones|^(zero_|clone|resize_|set_|_unsafe_view)$")
# After their first result these return scratch space, which may hold anything.
_HAS_SCRATCH = re.compile(r"(ctc_loss|attention|rnn)(?!.*backward)")

_OutputEvent = tuple[EventKind, int]  # with the index of the kernel's result that has it


def run_watched(call: KernelCall, kinds: Set[EventKind]) -> tuple[Any, list[_OutputEvent]]:
    """The call's result, with the draws that all copies share, and its events among `kinds`."""
    is_drawn = draws(call)
    run = partial(draw, call) if is_drawn else call.run
    if not kinds or call.kernel.is_view or _NO_ARITHMETIC.search(call.name):
        return run(), []
    # A kernel that works in place destroys the evidence.
    saved = call.in_float64() if call.written else None
    result = run()
    outputs = _real_outputs(call, result)
    suspects = [
        (at, found) for at, x in enumerate(outputs) if (found := _possible_events(x) & kinds)
    ]
    if not suspects:
        return result, []
    wide = saved or call.in_float64()
    inputs = {kind for each in _numbers(wide) for kind in _possible_events(each)}
    true = [] if is_drawn else _true_outputs(wide)
    events = [
        (kind, at)
        for at, found in suspects
        for kind in sorted(found, key=("underflow", "overflow", "nan").index)
        if _is_made_here(kind, outputs[at], true[at] if len(true) == len(outputs) else None, inputs)
    ]
    return result, events


def _real_outputs(call: KernelCall, result: Any) -> list[torch.Tensor]:
    returned = reals(result)[: 1 if _HAS_SCRATCH.search(call.name) else None]
    return list({id(each): each for each in (*returned, *reals(call.written))}.values())


def _numbers(call: KernelCall) -> Iterator[torch.Tensor]:
    """The real arguments, with the scalars: filling a mask with -inf is no overflow."""
    yield from reals(call.arguments)
    for each in call.arguments.values():
        if isinstance(each, float):
            yield torch.tensor(each, dtype=torch.float64, device="cpu")


def _possible_events(tensor: torch.Tensor) -> set[EventKind]:
    """The events that a tensor with these values may have had."""
    if not (is_dense(tensor) and tensor.numel() and tensor.element_size() > 1):
        return set()
    least, most = map(float, tensor.detach().abs().aminmax())
    if has_nan := math.isnan(most):
        least, most = float(tensor.ne(0).all()), math.inf if tensor.isinf().any() else 0.0
    found: dict[EventKind, bool] = {
        "underflow": not least,
        "overflow": most == math.inf,
        "nan": has_nan,
    }
    return {kind for kind, is_found in found.items() if is_found}


def _true_outputs(wide: KernelCall) -> list[torch.Tensor]:
    """Empty for a kernel with no float64 form, and for a user's own, which may not check dtypes."""
    try:
        return _real_outputs(wide, wide.run()) if wide.kernel.namespace == "aten" else []
    except RuntimeError:
        return []


def _is_made_here(
    kind: EventKind, got: torch.Tensor, true: torch.Tensor | None, inputs: Set[EventKind]
) -> bool:
    if kind == "nan":
        return "nan" not in inputs
    if kind == "overflow" and not inputs & {"overflow", "nan"}:
        return True
    if true is None or true.shape != got.shape:
        return False
    if kind == "overflow":
        return bool((got.isinf() & true.isfinite()).any())
    # A zero from cancellation is no underflow: the true value has to be too small to store.
    return bool(((got == 0) & (true != 0) & (true.to(got.dtype) == 0)).any())


class Location(NamedTuple):
    phase: StepPhase
    op: str
    layer: str


class LocationTracker:
    """Knows which phase of one step, and which module, a kernel is running for.

    `modules` and `parameters` go by name.
    """

    def __init__(
        self, modules: Mapping[str, torch.nn.Module], parameters: Mapping[str, torch.Tensor]
    ) -> None:
        self.phase: StepPhase = "input"
        self.raised_in = ""  # the innermost module that an exception came from
        self._parameters = parameters
        self._names = {id(each): name for name, each in modules.items()}
        self._open: list[str] = []
        self._handled = sys.exception()
        # Autograd numbers a thread's nodes in order. Each module's first number is kept.
        self._starts, self._layers = [0], [""]
        self._thread = threading.get_ident()
        self._owners: dict[int, str] = {}
        self._updating = [""]

    @contextmanager
    def following_modules(self) -> Iterator[None]:
        def enter(module: torch.nn.Module, *_: Any) -> None:
            if id(module) in self._names:
                self._enter(self._names[id(module)])

        def leave(module: torch.nn.Module, *_: Any) -> None:
            if id(module) in self._names:
                self._leave()

        # Global hooks leave nothing on the modules for a later copy to inherit.
        with (
            hooks.register_module_forward_pre_hook(enter),
            hooks.register_module_forward_hook(leave, always_call=True),
        ):
            yield

    @contextmanager
    def inside(self, layer: str) -> Iterator[None]:
        self._enter(layer)
        try:
            yield
        finally:
            self._leave()

    def begin_update(self, optimizer: torch.optim.Optimizer) -> None:
        for name, each in self._parameters.items():
            for held in tensors([each, each.grad, optimizer.state.get(each)]):
                self._owners[address(held)] = layer_of(name)

    def see(self, call: KernelCall) -> None:
        """In an update, a kernel on temporaries works for the same parameters as the last one."""
        if self.phase == "update":
            for argument in call.arguments.values():
                owners = [self._owners.get(address(each)) for each in tensors(argument)]
                if owners and None not in owners:
                    self._updating = [each or "" for each in owners]
                    break

    def of(self, call: KernelCall, output: int) -> Location:
        """`output` counts the kernel's results, so that a list of tensors names the right one."""
        op, layer = call.name, self._open[-1] if self._open else ""
        if op == "_to_copy" and call.real_dtype is not None:
            op = f"cast to {dtype_name(call.real_dtype)}"
        node = torch._C._current_autograd_node()
        if self.phase == "update":
            layer = self._updating[output % len(self._updating)]
        elif self.phase == "backward" and node is not None and not self._open:
            layer = self._maker(node)
            if "backward" not in op:
                op = f"{op} ({node.name().rpartition('::')[2]})"
        return Location(self.phase, op, layer)

    def _maker(self, node: Any) -> str:
        if (leaf := getattr(node, "variable", None)) is not None:
            return next((layer_of(name) for name, x in self._parameters.items() if x is leaf), "")
        return self._layers[bisect.bisect_right(self._starts, node._sequence_nr()) - 1]

    def _enter(self, layer: str) -> None:
        self._open.append(layer)
        self._mark()

    def _leave(self) -> None:
        layer = self._open.pop()
        if sys.exception() is not self._handled:
            self.raised_in = self.raised_in or layer
        self._mark()

    def _mark(self) -> None:
        if threading.get_ident() == self._thread:
            self._starts.append(torch._C._autograd._get_sequence_nr())
            self._layers.append(self._open[-1] if self._open else "")


class WatchingMode(TorchDispatchMode):
    """Shares the random draws, records the first event of each kind in `watch`, and stops a
    kernel that would touch the `originals`, which are the addresses of the user's own tensors.

    With `is_float64`, what a model asks to have in float32, as by `x.float()`, stays in float64.
    With no `originals`, a kernel that needs none of this is run at once.
    """

    def __init__(
        self,
        step: int,
        locations: LocationTracker,
        watch: Set[EventKind],
        originals: Set[int],
        is_float64: bool,
    ) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.locations, self.log = locations, EventLog(step, watch)
        self.narrowed_by: Location | None = (
            None  # the first kernel to take a float64 run below that
        )
        self._originals, self._is_float64, self.has_drawn = originals, is_float64, False

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if types and any(hasattr(each, "__tensor_flatten__") for each in types):
            return NotImplemented  # the subclass then calls kernels on what it holds
        if not self._originals and not _is_special(func):
            given = (*args, *kwargs.values()) if kwargs else args
            if not (self._is_float64 and _has_float32(given)):
                return func(*args, **(kwargs or {}))
        call = KernelCall.of(func, args, kwargs)
        self.has_drawn |= call.is_random and draws(call)
        if any(address(each) in self._originals for each in tensors(call.arguments)):
            raise UsageError(
                "the loss, a hook or a closure uses the module that you passed, and not its copy; "
                "make it a method of the module, or a torch.nn.Module that holds the module"
            )
        # Fused optimizers need their step counts in float32.
        if self._is_float64 and self.locations.phase != "update" and not func.is_view:
            call = call.changed(_promoted, call.arguments.keys() - call.written_names)
        if self.log.watch:
            self.locations.see(call)
        result, events = run_watched(call, self.log.watch)
        self.log.add(Occurrence(kind, *self.locations.of(call, output)) for kind, output in events)
        if self._is_float64 and self.narrowed_by is None and _narrows(call, result):
            self.narrowed_by = self.locations.of(call, 0)
        return result


@cache
def _is_special(kernel: Any) -> bool:
    call = KernelCall(kernel, {})
    return call.is_random or call.name == "_grouped_mm"


def _has_float32(values: Any) -> bool:
    for each in values:
        if each is torch.float32 or getattr(each, "dtype", None) is torch.float32:
            return True
        if type(each) is list and _has_float32(each):
            return True
    return False


def _promoted(value: Any) -> Any:
    if isinstance(value, torch.Tensor) and value.dtype == torch.float32:
        return value.double()
    return torch.float64 if value is torch.float32 else value


def _narrows(call: KernelCall, result: Any) -> bool:
    wide = any(each.dtype == torch.float64 for each in tensors(call.arguments))
    return wide and any(each.dtype != torch.float64 for each in reals(result))
