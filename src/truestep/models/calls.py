"""Records one real forward and backward of a torch model, as the calls of its modules.

Each tensor that enters or leaves a module passes a tap, which shares its memory and sees its
cotangent. The autograd nodes between taps belong to the call that made them. So a call's share of
a tied parameter's gradient is known, and so is a gradient that goes round the taps.
"""

import bisect
import copy
import dataclasses
import sys
import threading
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, MutableMapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial, wraps
from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from truestep.adapters.references.arguments import Path, positional_names
from truestep.adapters.torch.batches import is_dtensor

Module = torch.nn.Module
Slot = tuple[str, str]  # the name of a module, and of a parameter in it

LOSS = "(loss)"
# These only hand a call on, to the child of this name.
_WRAPPERS = {
    "OptimizedModule": "_orig_mod",
    "DistributedDataParallel": "module",
    "DataParallel": "module",
    "CheckpointWrapper": "_checkpoint_wrapped_module",
}
_COMPILED = ("_compiled_call_impl", "_orig_mod")
_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
# An older torch lacks it. A fault of a checkpoint is then named for the module inside.
_saving_hooks = getattr(torch._C._autograd, "_top_saved_tensors_default_hooks", lambda _: None)


@dataclass(eq=False)
class Port:
    """A tensor as it crossed the edge of a module."""

    value: torch.Tensor
    requires_grad: bool
    is_handed_on: bool = False  # unchanged since it last crossed one
    is_foreign: bool = False  # and it came round the taps, as what a hook has collected does
    cotangent: torch.Tensor | None = None
    parameter: torch.Tensor | None = None
    slots: list[Slot] = field(default_factory=list)  # where the model holds that parameter

    def add(self, gradient: torch.Tensor) -> None:
        """It is copied, since a kernel, an accumulation or a reduction may overwrite it."""
        own = gradient.detach().to_dense()
        self.cotangent = own.clone() if self.cotangent is None else self.cotangent + own


@dataclass(eq=False)
class Crossing:
    """The arguments or the result of a call. `tree` is a copy that holds the ports' values."""

    ports: dict[Path, Port]
    tree: Any
    held: list[Any]  # what a copy of the tree shares with it
    random: list[torch.Tensor]  # the generators' states

    def filled(self, tensors: Mapping[Port, torch.Tensor]) -> Any:
        shared = {id(x): x for x in self.held}
        return copy.deepcopy(
            self.tree, shared | {id(x.value): tensors[x] for x in self.ports.values()}
        )


@dataclass(eq=False)
class Call:
    """A relay stands for a module's hooks or its wrapper, and has the real call as its child."""

    name: str
    module: Module | None  # None for the loss
    argument_names: list[str]  # of those that may come by position
    is_relay: bool
    autocast: dict[str, torch.dtype]
    has_grad: bool
    is_compiled: bool
    saving: Any  # the hooks that tensors are saved through, as under a checkpoint
    checkpointed_by: "Call | None" = None
    given: Crossing = field(init=False)
    returned: Crossing | None = None  # None if it raised
    children: list["Call"] = field(default_factory=list)
    parameters: list[Port] = field(default_factory=list)
    functions: list[type] = field(default_factory=list)  # its custom autograd functions
    overwritten: list[Path] = field(default_factory=list)
    has_leak: bool = False  # a gradient enters or leaves it by no tap
    problem: str = ""  # why it cannot be run again

    def descendants(self) -> Iterator["Call"]:
        """Itself and all below, in the order in which they began."""
        yield self
        for each in self.children:
            yield from each.descendants()


def named_modules(module: Module, name: str = "") -> Iterator[tuple[str, Module]]:
    """Under each of their names. What a wrapper holds has the wrapper's name, and comes later."""
    yield name, module
    for key, child in module._modules.items():
        if child is not None:
            is_wrapped = key == _wrapped_by(module)
            yield from named_modules(child, name if is_wrapped else f"{name}.{key}".lstrip("."))


def _wrapped_by(module: Module) -> str | None:
    return next(filter(None, (_WRAPPERS.get(x.__name__) for x in type(module).__mro__)), None)


def _has_wrapping(module: Any) -> bool:
    return bool(_wrapped_by(module)) or any(getattr(module, each) for each in _HOOKS)


def mapped(tree: Any, change: Callable[[Path, torch.Tensor], Any], path: Path = ()) -> Any:
    """A container that can change does so in place, since the code may hold on to it."""
    if isinstance(tree, torch.Tensor):
        return change(path, tree)
    if isinstance(tree, tuple):
        parts = [mapped(each, change, (*path, at)) for at, each in enumerate(tree)]
        if all(x is y for x, y in zip(parts, tree, strict=True)):
            return tree
        return type(tree)(*parts) if hasattr(tree, "_fields") else type(tree)(parts)
    if isinstance(tree, list | MutableMapping):
        items, put = enumerate(tree) if isinstance(tree, list) else tree.items(), tree.__setitem__
    elif dataclasses.is_dataclass(tree) and not isinstance(tree, type):
        items, put = getattr(tree, "__dict__", {}).items(), partial(object.__setattr__, tree)
    else:
        return tree
    for key, old in list(items):
        if (new := mapped(old, change, (*path, key))) is not old:
            put(key, new)
    return tree


def tensors_in(tree: Any) -> dict[Path, torch.Tensor]:
    found: dict[Path, torch.Tensor] = {}
    mapped(tree, found.setdefault)
    return found


def random_states() -> list[torch.Tensor]:
    on_gpu = torch.cuda.get_rng_state_all() if torch.cuda.is_initialized() else []  # type: ignore[no-untyped-call]
    return [torch.get_rng_state(), *on_gpu]


def set_random_states(states: list[torch.Tensor]) -> None:
    torch.set_rng_state(states[0])
    if states[1:]:
        torch.cuda.set_rng_state_all(states[1:])


@contextmanager
def replaced(table: MutableMapping[str, Any], values: Mapping[str, Any]) -> Iterator[None]:
    before = {key: table[key] for key in values if key in table}
    table.update(values)
    try:
        yield
    finally:
        for key in values.keys() - before.keys():
            table.pop(key, None)
        table.update(before)


@contextmanager
def without_autocast() -> Iterator[None]:
    """For a backward, which a training loop runs outside it."""
    with torch.autocast("cpu", enabled=False), torch.autocast("cuda", enabled=False):
        yield


def entry_of(module: Module) -> str:
    """The attribute that runs a module with its hooks."""
    return "_compiled_call_impl" if module._compiled_call_impl else "_call_impl"


def _as_it_is(function: Any, recursive: bool = True) -> Any:
    return function


class _Tap(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: torch.Tensor, port: Port, reader: Call | None) -> torch.Tensor:
        ctx.port, ctx.reader = port, reader
        ctx.set_materialize_grads(False)
        return tensor.detach()  # no view, so it may be written in place

    @staticmethod
    def backward(ctx: Any, cotangent: torch.Tensor | None) -> tuple[Any, ...]:
        if cotangent is not None:
            ctx.port.add(cotangent)
        return cotangent, None, None


class _Sharing(TorchFunctionMode):
    """Under it, a deep copy shares the tensors inside other objects, such as a cache of keys."""

    def __init__(self, held: list[Any]) -> None:
        self._held = held

    def __torch_function__(self, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is not torch.Tensor.__deepcopy__:
            return function(*args, **kwargs or {})
        self._held.append(args[0].detach())
        return self._held[-1]


class Recorder:
    def __init__(self, model: Module) -> None:
        self._model, self._names = model, dict[Module, str]()
        for name, module in named_modules(model):
            self._names.setdefault(module, name)
        self._modules = {id(each): each for each in self._names}
        # FSDP frees a parameter's memory after each call.
        self._is_sharded = any(map(is_dtensor, model.parameters()))
        self._stack: list[Call] = []
        self._is_in_backward = False
        self._unseen = defaultdict[tuple[Module, bool], list[Call]](list)  # made with no graph
        self._turns = defaultdict[int, list[tuple[int, Call | None]]](list)  # for each thread
        self._claimed: set[Any] = set()
        self._edges = defaultdict[Call, dict[Any, Port]](dict)  # by parameter
        self._versions = WeakIdKeyDictionary()

    def run(self, step: Callable[[Any], torch.Tensor], batch: Any) -> Call:
        """`step` gives the loss. Its call is returned, with the model's as its child."""
        with ExitStack() as undo:
            for module in self._names:
                own = {
                    entry_of(module): True,
                    **({} if _wrapped_by(module) else {"forward": False}),
                }
                watched = {x: self._watching(module, getattr(module, x), own[x]) for x in own}
                undo.enter_context(replaced(vars(module), watched))
            call, arguments, before = self._enter(None, False, (batch,), {})
            assert call
            loss = self._leave(call, step(*arguments[0]), arguments, before)
            self._is_in_backward = True
            if loss.requires_grad:
                leaves = {x: x.grad for each in self._edges.values() for x in each}
                for each in leaves:  # some may be no part of the model
                    each.grad = None
                    undo.callback(setattr, each, "grad", leaves[each])
                with without_autocast():
                    loss.backward()
        if any(each.is_compiled for each in call.descendants()):
            torch.compiler.reset()  # else the compiler would go on cutting it at each module
        return call

    def _watching(self, module: Module, run: Callable[..., Any], is_relay: bool) -> Any:
        """Compiled code is cut here, and what lies between the cuts is still compiled."""
        # Without the compiler, which takes long to import, nothing is compiled.
        uncompiled: Any = torch.compiler.disable if "torch._dynamo" in sys.modules else _as_it_is
        enter, leave = uncompiled(self._enter), uncompiled(self._leave)

        @wraps(run)
        def watched(*args: Any, **kwargs: Any) -> Any:
            call, arguments, before = enter(module, is_relay, args, kwargs)
            if call is None:
                return run(*args, **kwargs)
            try:
                result = run(*arguments[0], **arguments[1])
            except BaseException:
                self._stack.pop()
                raise
            return leave(call, result, arguments, before)

        return uncompiled(watched, recursive=False)

    def _enter(
        self, module: Module | None, is_relay: bool, args: Any, kwargs: Any
    ) -> tuple[Call | None, Any, dict[Path, tuple[torch.Tensor, int]]]:
        parent, before = self._stack[-1] if self._stack else None, tensors_in((args, kwargs))
        is_compiled = any(getattr(module, x, None) is not None for x in _COMPILED)
        if is_relay and not (is_compiled or _has_wrapping(module)):
            return None, None, {}
        if module is not None and self._is_in_backward:
            if (call := self._recomputed(module, is_relay, before)) is None:
                return None, None, {}
        else:
            devices = filter(torch.is_autocast_enabled, ("cpu", "cuda"))
            call = Call(
                LOSS if module is None else self._names[module],
                module,
                ["batch"] if module is None else positional_names(module, 0),
                is_relay,
                {each: torch.get_autocast_dtype(each) for each in devices},
                torch.is_grad_enabled(),
                is_compiled or bool(parent and parent.is_compiled),
                _saving_hooks(True),
            )
            call.given = self._crossing(call, (args, kwargs))
            if parent:
                parent.children.append(call)
                is_first = (call.saving, call.has_grad) != (parent.saving, parent.has_grad)
                call.checkpointed_by = parent if is_first else parent.checkpointed_by
            if module is not None and not call.has_grad:
                self._unseen[module, is_relay].append(call)
        arguments = self._tapped((args, kwargs), call.given, parent, call)
        self._turn_to([*self._stack, call])
        return call, arguments, {path: (x, x._version) for path, x in before.items()}

    def _leave(
        self, call: Call, result: Any, arguments: Any, before: dict[Path, tuple[torch.Tensor, int]]
    ) -> Any:
        """The caller gets its own tensors back, in the containers that it passed."""
        if call.returned is None:
            call.returned = self._crossing(call, result)
            call.overwritten = [path for path, (x, old) in before.items() if x._version != old]
        taps = {id(x): x for x in tensors_in(arguments).values() if self._is_tap(x, call)}
        result = self._tapped(result, call.returned, call, next(iter(self._stack[-2:-1]), None))
        mapped(arguments, lambda path, x: before.get(path, [x])[0] if id(x) in taps else x)
        self._note_parameters(call)
        self._turn_to(self._stack[:-1])
        return result

    def _is_tap(self, tensor: torch.Tensor, reader: Call) -> bool:
        return getattr(tensor.grad_fn, "reader", None) is reader

    def _recomputed(
        self, module: Module, is_relay: bool, given: dict[Path, torch.Tensor]
    ) -> Call | None:
        """A reentrant checkpoint makes its graph only now. The first call gets those cotangents."""
        calls = self._unseen[module, is_relay]
        fitting = [each for each in calls if each.given.ports.keys() == given.keys()]
        if not (fitting and torch.is_grad_enabled()):
            return None
        same = [
            x for x in fitting if all(y.value.equal(given[at]) for at, y in x.given.ports.items())
        ]
        calls.remove(call := (same or fitting)[-1])
        call.has_grad = True
        return call

    def _crossing(self, call: Call, tree: Any) -> Crossing:
        tensors = tensors_in(tree)
        ports = {
            id(x): Port(x.detach().clone(), False, self._versions.get(x) == x._version)  # type: ignore[no-untyped-call]
            for x in {id(each): each for each in tensors.values()}.values()
        }
        memo, held = self._modules | {key: x.value for key, x in ports.items()}, list[Any]()
        try:
            with _Sharing(held):
                own = copy.deepcopy(tree, memo)
        except Exception as error:
            own, call.problem = None, f"an object in its call cannot be copied ({error})"
        by_path = {path: ports[id(x)] for path, x in tensors.items()}
        return Crossing(by_path, own, [*held, *self._modules.values()], random_states())

    def _tapped(self, tree: Any, at: Crossing, writer: Call | None, reader: Call | None) -> Any:
        taps: dict[Port, torch.Tensor] = {}

        def tapped(path: Path, tensor: torch.Tensor) -> torch.Tensor:
            if (port := at.ports.get(path)) is None:
                return tensor
            if port not in taps and tensor.requires_grad and torch.is_grad_enabled():
                port.requires_grad = True
                taps[port] = _Tap.apply(tensor, port, reader)  # type: ignore[no-untyped-call]
                self._claim(writer, taps[port].grad_fn)
            self._versions[taps.setdefault(port, tensor)] = tensor._version
            return taps[port]

        return mapped(tree, tapped)

    def _turn_to(self, stack: list[Call]) -> None:
        torch.clear_autocast_cache()  # else two calls would share the cast of a weight
        self._stack = stack
        turn = torch._C._autograd._get_sequence_nr(), stack[-1] if stack else None
        self._turns[threading.get_ident()].append(turn)

    def _maker_of(self, node: Any) -> Call | None:
        turns = self._turns[threading.get_ident()]
        at = bisect.bisect_right(turns, node._sequence_nr(), key=lambda each: each[0])
        return turns[at - 1][1] if at else None

    def _claim(self, call: Call | None, last: Any) -> None:
        """Walks back from the node `last`, through those that the call made."""
        pending = [last]
        while call and pending:
            node = pending.pop()
            if hasattr(node, "_forward_cls") and not hasattr(node, "port"):
                call.functions.append(node._forward_cls)
            if hasattr(node, "run_function"):
                node.run_function = partial(self._recomputing, call, node.run_function)
            for at, (source, _) in enumerate(node.next_functions):
                if hasattr(source, "variable"):
                    self._watch_edge(call, node, at, source.variable)
                elif source is not None:
                    is_tap = hasattr(source, "port")
                    if (owner := source.reader if is_tap else self._maker_of(source)) is not call:
                        if hasattr(node, "port") and node.port.is_handed_on:
                            node.port.is_foreign = True
                        else:
                            call.has_leak = True
                        if owner:
                            owner.has_leak = True
                    elif not is_tap and source not in self._claimed:
                        self._claimed.add(source)
                        pending.append(source)

    def _recomputing(self, call: Call, run: Callable[..., Any], *args: Any) -> Any:
        outer = self._stack
        self._turn_to([call])
        results = mapped(run(*args), lambda path, x: x.view_as(x))  # so each has a new node
        for each in (x for x in tensors_in(results).values() if x.grad_fn):
            self._claim(call, each.grad_fn)
        self._note_parameters(call)
        self._turn_to(outer)
        return results

    def _watch_edge(self, call: Call, node: Any, at: int, leaf: torch.Tensor) -> None:
        port = self._port_of(call, leaf)

        def seen(gradients: Any, _: Any) -> None:
            if gradients[at] is not None:
                port.add(gradients[at])

        node.register_hook(seen)

    def _port_of(self, call: Call, parameter: torch.Tensor) -> Port:
        if parameter not in self._edges[call]:
            is_freed = self._is_sharded and not call.is_relay
            value = parameter.detach().clone() if is_freed else parameter.detach()
            self._edges[call][parameter] = Port(value, parameter.requires_grad, parameter=parameter)
        return self._edges[call][parameter]

    def _note_parameters(self, call: Call) -> None:
        """Those that its graph reaches, and those of its modules that it has not called."""
        if call.is_relay:
            return
        called = {
            x for each in call.children if each.module is not None for x in each.module.modules()
        }
        own = [] if call.module is None else [x for x in call.module.modules() if x not in called]
        reached = self._edges[call]
        for module in own:
            for each in filter(torch.is_tensor, module._parameters.values()):
                self._port_of(call, each)
        below = self._model if call.module is None else call.module
        for top in (below, self._model) if reached else ():
            for name, module in named_modules(top, self._names[top]):
                for key, each in module._parameters.items():
                    if each in reached and (name, key) not in reached[each].slots:
                        reached[each].slots.append((name, key))
            if all(each.slots for each in reached.values()):
                break
        call.parameters = [y for x, y in reached.items() if isinstance(x, torch.nn.Parameter)]
