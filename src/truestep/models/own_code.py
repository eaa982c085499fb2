"""A module's own code, as a function that can be traced and run again.

Its inputs are the call's arguments, its parameters, and what its children returned. Its outputs are
its result, and what it gave its children. So a fault in a child is no fault of the parent.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from itertools import pairwise
from typing import Any
from unittest import mock

import numpy as np
import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._pytree import tree_map_only
from torch.utils.checkpoint import CheckpointFunction

from truestep.adapters.references import graph
from truestep.adapters.references.arguments import Arguments, Path, identifier
from truestep.adapters.references.op import Recorded, Reference
from truestep.core.errors import UsageError
from truestep.core.shapes import Shape
from truestep.judge.arrays import Array, is_real, same_values, to_numpy
from truestep.models.calls import (
    Call,
    Crossing,
    Module,
    Port,
    entry_of,
    random_states,
    replaced,
    set_random_states,
    tensors_in,
)
from truestep.spec.arithmetic.expression import ordered

_SPARE = "spare"  # an input and an output, for code that has no real tensor among its own
_FEWEST_UNPACKED = 2**16  # elements
_FLAGS = (bool, int, float, str)


class Unlike(UsageError):
    """The code does not make the calls that were recorded."""


class OwnCode:
    """`code` stands in for the call's own, and `modules` for the model's, by their names.

    If it `is_whole`, the children run too.
    """

    def __init__(
        self,
        call: Call,
        code: Callable[..., Any],
        modules: Mapping[str, Sequence[Module]],
        is_whole: bool = False,
    ) -> None:
        assert call.returned
        self.call, self._code, self._modules, self.is_whole = call, code, modules, is_whole
        self._children = [] if is_whole else call.children
        self.inputs: dict[str, Port] = {}
        self.outputs: dict[str, Port] = {}
        self._names: dict[tuple[Crossing, str], str] = {}  # by its name in that call
        self._parameters = _joined(call.descendants() if is_whole else [call])
        self.has_leak = any(x.has_leak for x in (call.descendants() if is_whole else [call]))
        self._add(self.inputs, call.given, partial(_argument_name, call))
        for port in self._parameters:
            name = ".".join(port.slots[0]).lstrip(".") if port.slots else "parameter"
            self.inputs[_unused(self.inputs, self._relative(name))] = port
        for child in self._children:
            if child.returned is None or child.problem:
                raise UsageError(child.problem or f"it catches an error of {child.name}")
            name = self._relative(child.name) or "model"
            self._add(self.outputs, child.given, partial(_argument_name, child), name)
            self._add(self.inputs, child.returned, _output_name, name)
        self._add(self.outputs, call.returned, _output_name)
        if not any(each.value.is_floating_point() for each in self.inputs.values()):
            reals = [x.value for x in self.outputs.values() if x.value.is_floating_point()]
            dtype = min((x.dtype for x in reals), key=lambda x: x.itemsize, default=torch.float32)
            self.inputs[_SPARE] = Port(torch.ones((), dtype=dtype), False)

    def _relative(self, name: str) -> str:
        return name.removeprefix(f"{self.call.name}.")

    def _add(
        self, ports: dict[str, Port], at: Crossing, name: Callable[[Path], str], owner: str = ""
    ) -> None:
        named: dict[Port, str] = {}
        for path, port in at.ports.items():
            own = _unused(ports, f"{owner}.{name(path)}".lstrip("."))
            # A tensor that enters twice is one input. One that leaves twice may be wrong once.
            is_new = named.setdefault(port, own) == own
            if is_new or ports is self.outputs:
                ports[own] = port if is_new else Port(port.value, True, is_handed_on=True)
            self._names[at, name(path)] = own

    def __call__(self, **given: torch.Tensor) -> dict[str, torch.Tensor]:
        tensors = {port: _laid_like(given[name], port.value) for name, port in self.inputs.items()}
        found, waiting = {_SPARE: torch.ones(())}, defaultdict[str, list[Call]](list)
        for each in self._children:
            waiting[each.name].append(each)

        def keep(at: Crossing, tree: Any, name_of: Callable[[Path], str]) -> None:
            for path, each in tensors_in(tree).items():
                if name := self._names.get((at, name_of(path))):
                    found[name] = each.clone()  # as it is now

        def stub(name: str, *args: Any, **kwargs: Any) -> Any:
            if not waiting[name]:
                raise Unlike(f"it calls {name} more often")
            child = waiting[name].pop(0)
            _require_alike(child, (args, kwargs))
            keep(child.given, (args, kwargs), partial(_argument_name, child))
            assert child.returned
            _draw_from(child.returned.random)
            return child.returned.filled(tensors)

        with self._staged(tensors, {name: partial(stub, name) for name in waiting}):
            args, kwargs = self.call.given.filled(tensors)
            assert self.call.returned
            keep(self.call.returned, self._code(*args, **kwargs), _output_name)
        if missed := [name for name, calls in waiting.items() if calls]:
            raise Unlike(f"it does not call {missed[0]}")
        return found

    @contextmanager
    def _staged(
        self, tensors: Mapping[Port, torch.Tensor], stubs: Mapping[str, Callable[..., Any]]
    ) -> Iterator[None]:
        """As the call found things. What the code assigns to its module is undone."""
        with ExitStack() as undo:
            for module in self._modules.get(self.call.name, ()):
                for table in (vars(module), module._buffers):
                    undo.callback(table.update, table.copy())
                    undo.callback(table.clear)
            for name, stub in stubs.items():
                if name not in self._modules:
                    raise Unlike(f"it has no module {name}")
                for each in self._modules[name]:
                    own = dict.fromkeys((entry_of(each), "forward"), stub)
                    undo.enter_context(replaced(vars(each), own))
            for port in self._parameters:
                holders = [
                    (module, key)
                    for name, key in port.slots
                    for module in self._modules.get(name, ())
                    if getattr(module._parameters.get(key), "shape", None) == port.value.shape
                ]
                if not holders and self.call.module not in self._modules.get(
                    self.call.name, [None]
                ):
                    raise Unlike(
                        "it lacks one of the module's parameters, or has it in another shape"
                    )
                for each, key in holders:
                    undo.enter_context(replaced(each._parameters, {key: tensors[port]}))
            if self._parameters:
                undo.enter_context(
                    _Substituting({x.parameter: tensors[x] for x in self._parameters})
                )
            for device in ("cpu", "cuda"):
                dtype = self.call.autocast.get(device)
                undo.enter_context(torch.autocast(device, dtype, dtype is not None, False))
            undo.enter_context(mock.patch.object(CheckpointFunction, "apply", _at_once))
            with _disable_current_modes():
                undo.callback(_draw_from, random_states())
            _draw_from(self.call.given.random)
            yield


class Traced(Reference):
    """Leaves out each output that the code only hands on, and that came out as it went in."""

    draws_random_numbers = True

    def __init__(self, own: OwnCode) -> None:
        self.own = own
        self._trace({name: each.value for name, each in own.inputs.items()})
        if shapes := _unpacked(self._whole, own.inputs):
            self._trace(
                {k: x.value.reshape(shapes.get(k, x.value.shape)) for k, x in own.inputs.items()}
            )
        found = {path[0]: x for path, x in self._whole.results.items() if path != (_SPARE,)}
        for name, port in own.outputs.items():
            is_idle = port.is_handed_on and port.cotangent is None
            if name not in found and not (is_idle or port.is_foreign):
                raise Unlike(f"it has no {name}")
        read = [x for each in found.values() for x in _read(each)]
        self.outputs = {x: own.outputs[x] for x in found if not self._is_plain(x, found[x], read)}
        left_out = (x for x in own.outputs if x not in self.outputs)
        self.handed_on = {  # the inputs whose whole gradient is that of such an output
            each
            for name in left_out
            if own.outputs[name].cotangent is not None and name in found
            for each in _read(found[name])
        }

    def _trace(self, values: Mapping[str, torch.Tensor]) -> None:
        super().__init__(self.own, Arguments(self.own, (), values), {})
        self.name, self._libraries = self.own.call.name or "the model", ["torch"]
        self._whole = super().record(self.example)

    @property
    def stops_a_gradient(self) -> bool:
        every = ordered([*self.recorded.outputs.values()], lambda each: each.operands)
        stopped = (x for each in every if each.op == "stop_gradient" for x in _read(each))
        return any(self.own.inputs[x].requires_grad for x in stopped if x in self.own.inputs)

    def _is_plain(self, name: str, value: graph.Tensor | Array, read: list[str]) -> bool:
        port = self.own.outputs[name]
        got = to_numpy(port.value, name)
        if not isinstance(value, graph.Tensor):
            return not self._whole.recording.choices and np.array_equal(got, value)
        if value.op != "variable" or value.detail[0] not in self.own.inputs:
            known = graph.values_of(value)
            return known is not None and port.cotangent is None and np.array_equal(got, known)
        source = self.own.inputs[value.detail[0]]
        if not (is_real(got) and same_values(got, to_numpy(source.value, name))):
            return False
        if port.cotangent is None:
            return port.requires_grad or not source.requires_grad
        is_alone = read.count(value.detail[0]) == 1 and source.cotangent is not None
        return is_alone and torch.equal(port.cotangent, source.cotangent)  # type: ignore[arg-type]

    def record(self, inputs: Sequence[Array], made: Mapping[int, Array] | None = None) -> Recorded:
        whole = super().record(inputs, made) if made else self._whole
        return replace(whole, results={(x,): whole.results[x,] for x in self.outputs})


def _read(value: graph.Tensor | Array) -> set[str]:
    every = ordered([value], lambda each: each.operands) if isinstance(value, graph.Tensor) else []
    return {each.detail[0] for each in every if each.op == "variable"}


def _unpacked(recorded: Recorded, inputs: Mapping[str, Port]) -> dict[str, Shape]:
    """For each large input that packs several tensors, a shape with an axis for each and its heads.

    Its gradient can then be cut into tiles, and no row of that mixes queries with values.
    """
    steps = defaultdict[str, set[int]](set)
    for each in ordered([*recorded.outputs.values()], lambda x: x.operands):
        if each.op == "strided" and (source := each.arguments[0]).op == "variable":
            steps[source.detail[0]] |= {*each.detail[0], each.detail[1]}
    shapes: dict[str, Shape] = {}
    for name in steps.keys() & inputs.keys():
        if (value := inputs[name].value).numel() >= _FEWEST_UNPACKED and value.is_contiguous():
            chain = [1]
            for step in sorted(steps[name] - {0}):
                chain += [step] * (
                    step > chain[-1] and step % chain[-1] == value.shape[-1] % step == 0
                )
            sizes = [y // x for x, y in pairwise(sorted({*chain, value.shape[-1]}))][::-1]
            shapes |= {name: (*value.shape[:-1], *sizes)} if sizes[1:] else {}
    return shapes


def _joined(calls: Iterator[Call] | Sequence[Call]) -> list[Port]:
    """The parameters of several calls, each with the sum of their shares of its gradient."""
    found: dict[Any, Port] = {}
    for port in (x for call in calls for x in call.parameters):
        joint = found.setdefault(port.parameter, replace(port, cotangent=None))
        joint.slots = list(dict.fromkeys([*joint.slots, *port.slots]))
        if port.cotangent is not None:
            joint.add(port.cotangent)
    return list(found.values())


class _Substituting(TorchFunctionMode):
    """A list or a closure may hold a parameter too, where no module's entry can be replaced."""

    def __init__(self, tensors: Mapping[Any, torch.Tensor]) -> None:
        self._change = partial(tree_map_only, torch.nn.Parameter, lambda x: tensors.get(x, x))

    def __torch_function__(self, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        return function(*self._change(args), **self._change(kwargs or {}))


def _require_alike(child: Call, arguments: Any) -> None:
    """An argument may come by position or by name, and a flag may be left at its default."""
    name, both = partial(_argument_name, child), (arguments, child.given.tree)
    shapes = [{name(path): x.shape for path, x in tensors_in(each).items()} for each in both]
    given, recorded = (
        {
            name((at, key)): x
            for at, part in enumerate((enumerate(args), kwargs.items()))
            for key, x in part
            if isinstance(x, _FLAGS)
        }
        for args, kwargs in both
    )
    if shapes[0] != shapes[1] or any(recorded.get(key, x) != x for key, x in given.items()):
        raise Unlike(f"it gives {child.name} other arguments")


def _argument_name(call: Call, path: Path) -> str:
    is_named, key, *rest = path
    if not is_named:
        key = call.argument_names[key] if key < len(call.argument_names) else f"input_{key}"
    return ".".join(map(str, (key, *rest)))


def _output_name(path: Path) -> str:
    return ".".join(map(str, ("output", *path)))


def _unused(names: Mapping[str, Any], wanted: str) -> str:
    name, count = identifier(wanted), 1
    while name in names or name in (_SPARE, "self"):
        name = identifier(wanted, count := count + 1)
    return name


def _laid_like(tensor: torch.Tensor, like: torch.Tensor) -> torch.Tensor:
    """A view, and the order of dropout's draws, may depend on the layout."""
    if like.is_contiguous():
        return tensor.view(like.shape)
    order = np.argsort(np.negative(like.stride()), kind="stable")
    return tensor.permute(*order.tolist()).contiguous().permute(*np.argsort(order).tolist())


def _draw_from(states: list[torch.Tensor]) -> None:
    with _disable_current_modes():
        set_random_states(states)


def _at_once(run: Callable[..., Any], keeps_random_state: bool, *args: Any) -> Any:
    return run(*args)
