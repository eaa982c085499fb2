"""Traces a torch reference, by watching the ATen operators that it runs.

Each storage has the graph of what it holds, and a tensor is read from that through its strides. So
views and writes in place need no rules of their own.
"""

import inspect
import sys
import traceback
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import cache, partial
from typing import Any
from weakref import WeakKeyDictionary, WeakSet

import numpy as np
import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

from truestep.adapters.references import aten, functions, graph
from truestep.adapters.references.graph import Tensor, Untraceable
from truestep.adapters.references.recording import Pull, Recording, refusal
from truestep.core.formats import get_format
from truestep.judge.arrays import Array, to_numpy

_PLACING = ("dtype", "layout", "device", "pin_memory", "memory_format", "non_blocking", "out_dtype")
_ALIASES = ("_unsafe_view", "lift_fresh", "_reshape_alias")
_signature = cache(inspect.signature)


def from_numpy(values: Array, like: Any = None) -> torch.Tensor:
    """A copy, on the device of `like`."""
    bits = torch.from_numpy(np.array(values, order="C").reshape(-1).view(np.uint8))
    dtype, device = getattr(torch, values.dtype.name), getattr(like, "device", "cpu")
    return (bits.view(dtype) if values.size else bits.to(dtype)).reshape(values.shape).to(device)


def trace(
    function: Callable[..., Sequence[Any]],
    inputs: Sequence[Tensor | Array],
    tensors: Sequence[torch.Tensor],
    recording: Recording,
) -> list[Tensor | Array]:
    """`tensors` are ours to overwrite, and stand for the `inputs`."""
    recorder = _Recorder(recording)
    for tensor, value in zip(tensors, inputs, strict=True):
        recorder.bind(tensor, value)
    try:
        # Below autograd, operators such as linear and cross_entropy arrive whole.
        with _eagerly(), torch.inference_mode(), torch.enable_grad(), _Guard(recorder), recorder:
            outputs = function(*tensors)
        return list(map(recorder.read, outputs))
    finally:
        recorder.restore()


def _eagerly() -> AbstractContextManager[Any]:
    is_used = "torch._dynamo" in sys.modules  # which takes long to import
    return torch.compiler.set_stance("force_eager") if is_used else nullcontext()


class _Guard(TorchFunctionMode):
    """These read a tensor's memory with no operator, and so would go unseen."""

    _READS = ("numpy", "tolist", "data_ptr", "__array__", "__dlpack__")

    def __init__(self, recorder: "_Recorder") -> None:
        self._recorder = recorder

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        name = getattr(function, "__name__", "")
        if name in self._READS and not self._recorder.is_running:
            with _disable_current_modes():
                if self._recorder.content(args[0]) is not None:
                    raise refusal(
                        f"{name}(), which takes real values out of torch", kind=graph.Escaped
                    )
        return function(*args, **kwargs or {})


class _Recorder(TorchDispatchMode):
    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False

    def __init__(self, recording: Recording) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._recording = recording
        # In the order of its memory. None is for integers, which are read from the tensor itself.
        self._held = WeakKeyDictionary[Any, Tensor | None]()
        self._later = WeakKeyDictionary[Any, Callable[[], object]]()  # what fills in some indices
        self._detached = WeakSet[Any]()
        self._outside = WeakSet[Any]()
        self._overwritten: list[tuple[Any, Any]] = []
        self._open: list[Any] = []  # the operators that are being decomposed

    @property
    def is_running(self) -> bool:
        return bool(self._open)

    def bind(self, tensor: torch.Tensor, value: Any) -> None:
        """For a new tensor, which fills its storage."""
        if tensor.is_complex():  # an input, which is held constant
            self.content(tensor)
        elif not isinstance(value, Tensor) and not tensor.is_floating_point():
            self._held[tensor.untyped_storage()] = None
        elif _fills(tensor):
            order = sorted(range(tensor.ndim), key=lambda at: -tensor.stride()[at])
            own = graph.spread(graph.lift(value), tensor.shape)
            self._held[tensor.untyped_storage()] = graph.permute(own, order)
        else:
            self._held[tensor.untyped_storage()] = graph.spread(graph.lift(0), _whole(tensor).shape)
            self._write(tensor, value)

    def read(self, tensor: torch.Tensor) -> Tensor | Array:
        if tensor.layout != torch.strided or tensor.is_complex() or tensor.is_neg():
            raise Untraceable(f"a tensor of {tensor.dtype} and {tensor.layout}")
        if (held := self.content(tensor)) is None:
            return np.array(to_numpy(tensor, "a tensor"))
        return graph.strided(held, tensor.shape, tensor.stride(), int(tensor.storage_offset()))

    def content(self, tensor: torch.Tensor) -> Tensor | None:
        if fill := self._later.pop(storage := tensor.untyped_storage(), None):
            fill()
        if storage not in self._held:
            self._outside.add(storage)
            self._held[storage] = None
            if tensor.is_floating_point() or tensor.is_complex():
                own = tensor if _fills(tensor) else _whole(tensor)
                own = torch.view_as_real(own) if own.is_complex() else own
                self.bind(own, self._recording.constant(np.array(to_numpy(own, "a tensor"))))
        return self._held[storage]

    def _write(self, tensor: torch.Tensor, value: Any) -> None:
        if tensor.untyped_storage() in self._detached:
            raise Untraceable("a write to a detached tensor")
        old = self.content(tensor)
        if old is None and not isinstance(value, Tensor):
            return
        if _fills(tensor):
            return self.bind(tensor, graph.lift(value))
        sources = [
            old or graph.lift(to_numpy(_whole(tensor), "a tensor")),
            graph.spread(graph.lift(value), tensor.shape),
        ]
        numbers, new = (each.ravel() for each in graph.numbered(sources))
        offset = int(tensor.storage_offset())
        numbers[graph.strided_positions(tensor.shape, tensor.stride(), offset).ravel()] = new
        self._held[tensor.untyped_storage()] = graph.moved(
            sources, numbers.reshape(sources[0].shape)
        )

    def restore(self) -> None:
        """What the reference changed of its own, such as running statistics, is put back."""
        for storage, copy in reversed(self._overwritten):
            storage.copy_(copy)

    def _keep(self, tensors: Sequence[torch.Tensor]) -> None:
        for each in tensors:
            self.content(each)
            if (storage := each.untyped_storage()) in self._outside:
                self._overwritten.append((storage, storage.clone()))  # type: ignore[no-untyped-call]

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        is_outermost = not self._open
        self._open.append(op)
        try:
            return self._run(op, args, kwargs or {})
        except Untraceable as error:
            if not is_outermost:
                raise
            inner = "" if str(error) == str(op) else f" ({error})"
            raise refusal(f"{op}{inner}") from None
        finally:
            self._open.pop()

    def _run(self, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        name = op.overloadpacket.__name__
        tensors = [x for x in tree_leaves((args, kwargs)) if isinstance(x, torch.Tensor)]
        if name == "lift_fresh":  # written in the source, and so exact
            self.bind(args[0], to_numpy(args[0], "a tensor"))
        if name in _ALIASES or (op.is_view and not _is_composite(op) and name != "detach"):
            return self._viewed(op, args, kwargs)
        if name in ("polar", "complex") or any(each.is_complex() for each in tensors):
            return self._on_pairs(op, name, args, kwargs)
        if name in aten.FACTORIES:
            return self._made(op, args, kwargs)
        is_known = all(self.content(each) is None for each in tensors)
        if op._schema.is_mutable or name in aten.WITH_STATISTICS:
            self._keep(tensors)
        if "out" in kwargs or (op._schema.is_mutable and name.endswith("_")):
            return op(*args, **kwargs) if is_known else self._in_place(op, args, kwargs)
        if is_known and torch.Tag.nondeterministic_seeded not in op.tags and not _is_composite(op):
            results = op(*args, **kwargs)
            found = [x for x in tree_leaves(results) if isinstance(x, torch.Tensor)]
            if not any(each.is_floating_point() for each in found):
                for each in found:
                    self._held.setdefault(each.untyped_storage(), None)
                return results
        elif is_known and _is_composite(op):
            return self._decomposed(op, args, kwargs)
        values = self._by_rule(op, name, args, kwargs)
        if values is NotImplemented:
            return self._decomposed(op, args, kwargs)
        return self._results(op, name, args, kwargs, values)

    def _on_pairs(self, op: Any, name: str, args: Any, kwargs: dict[str, Any]) -> Any:
        """Complex numbers may only be made and multiplied, as in a rotary embedding."""
        if _is_composite(op):
            return self._decomposed(op, args, kwargs)
        with self:
            if name in ("clone", "_to_copy") and (kwargs.get("dtype") or args[0].dtype).is_complex:
                parts = args[0].real, args[0].imag
            elif name == "polar":
                parts = args[0] * args[1].cos(), args[0] * args[1].sin()
            elif name == "mul" and all(torch.is_tensor(x) and x.is_complex() for x in args):
                (a, b), (c, d) = ((each.real, each.imag) for each in args)
                parts = a * c - b * d, a * d + b * c
            elif name == "complex":
                parts = args
            else:
                raise Untraceable("complex numbers")
            return torch.view_as_complex(torch.stack(torch.broadcast_tensors(*parts), -1))  # type: ignore[no-untyped-call]

    def _viewed(self, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        held, results = self.content(args[0]), op(*args, **kwargs)
        if held is not None and any(
            x.dtype.to_real() != args[0].dtype.to_real() for x in tree_leaves(results)
        ):
            raise Untraceable("its bits as another dtype")
        return results

    def _made(self, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """Its values are taken in float64, since a dtype means nothing here."""
        if any(isinstance(x, torch.Tensor) and self.content(x) for x in args[1:]):
            raise Untraceable(str(op))
        result = op(*args, **kwargs)
        if "empty" in op.__name__:
            self.bind(result.zero_(), np.nan)
        elif result.is_floating_point():
            exact = op(*args, **kwargs | {"dtype": torch.float64})
            self.bind(result, to_numpy(exact, "a tensor"))
        else:
            self.bind(result, None)
        return result

    def _in_place(self, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if torch.Tag.inplace_view in op.tags:
            return op(*args, **kwargs)
        target = kwargs.pop("out", None) if "out" in kwargs else args[0]
        plain = getattr(torch.ops.aten, op.overloadpacket.__name__.removesuffix("_"), None)
        if plain is None or not isinstance(target, torch.Tensor):
            raise Untraceable(str(op))
        with self:
            result = plain(*args, **kwargs).to(target.dtype)
        if result.shape != target.shape:
            raise Untraceable(f"a result of shape {result.shape} in one of {target.shape}")
        self._write(target, self.read(result))
        return target.copy_(result)

    def _by_rule(self, op: Any, name: str, args: Any, kwargs: dict[str, Any]) -> Any:
        if op.namespace != "aten":
            return NotImplemented
        if name in aten.MOVES:
            return self._moved(op, args, kwargs)
        rule = aten.RULES.get(op.__name__) or aten.RULES.get(name)
        if rule is None or any(isinstance(x, complex) for x in args):
            return NotImplemented
        given = [each for each in args if not isinstance(each, torch.dtype)]
        named = {key: x for key, x in kwargs.items() if key not in _PLACING}
        given = [self._recording, *given] if name in aten.CHOICES else given
        try:
            _signature(rule).bind(*given, **named)
        except TypeError:
            return NotImplemented
        given, named = tree_map_only(torch.Tensor, self.read, (given, named))
        return rule(*given, **named)

    def _moved(self, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """It is run on the numbers of the elements, to see where each goes."""
        names = [each.name for each in op._schema.arguments]
        given = dict(zip(names, args, strict=False)) | kwargs
        if given.get("reduce") or given.get("accumulate"):
            return aten.added_at(
                op.overloadpacket.__name__, tree_map_only(torch.Tensor, self.read, given)
            )
        sources: list[Tensor] = []

        def numbers(value: Any) -> torch.Tensor:
            sources.append(graph.lift(self.read(value) if torch.is_tensor(value) else value))
            start = 1 + sum(each.size for each in sources[:-1])
            found = torch.arange(start, start + sources[-1].size, dtype=torch.float64)
            return found.reshape(sources[-1].shape) if torch.is_tensor(value) else start  # type: ignore[return-value]

        def known(value: Any) -> Any:
            if torch.is_tensor(value) and self.content(value) is not None:
                raise Untraceable("an index or a mask that real values decide")
            return value.cpu() if torch.is_tensor(value) else value

        def laid(name: str, value: Any) -> Any:
            if name == "value" and value is not None:
                return numbers(value)
            if name in ("index", "indices", "mask", "repeats", "condition"):
                return tree_map(known, value)
            return tree_map_only(torch.Tensor, numbers, value)

        results = op(*map(laid, names, args), **{name: laid(name, x) for name, x in kwargs.items()})
        return tree_map(lambda each: graph.moved(sources, each.numpy()), results)

    def _results(self, op: Any, name: str, args: Any, kwargs: dict[str, Any], values: Any) -> Any:
        """Real tensors in the shapes and layouts that the reference expects."""
        if name in aten.COSTLY:  # no real value is ever read from these
            blanks = tree_map_only(torch.Tensor, lambda x: x.to("meta"), (args, kwargs))
            like = op(*blanks[0], **blanks[1])
            device = tree_leaves(args[1:] if name == "einsum" else args)[0].device
            results = torch.zeros_like(like, device=device)
        else:
            results = op(*args, **kwargs)
        storages = {x.untyped_storage() for x in tree_leaves(args) if torch.is_tensor(x)}
        results = tree_map(lambda x: x.clone() if x.untyped_storage() in storages else x, results)
        is_stopped = name == "detach" or not (torch.is_grad_enabled() or _is_in_a_function())
        for result, value in zip(
            tree_leaves(results),
            tree_leaves(values, lambda x: isinstance(x, Tensor | np.ndarray)),
            strict=True,
        ):
            if name in ("_to_copy", "copy"):
                value = _cast(value, args[name == "copy"].dtype, result.dtype)
            if callable(value):
                self._later[result.untyped_storage()] = partial(_fill, result, value)
            elif isinstance(value, np.ndarray) and not result.is_floating_point():
                _fill(result, value)
            elif is_stopped:
                value = functions.stop_gradient(value)
            self.bind(result, value)
            if name == "detach":
                self._detached.add(result.untyped_storage())
        return results

    def _decomposed(self, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """Into other operators, as torch itself defines it."""
        if self._open.count(op) > 3:
            raise Untraceable(str(self._open[0]) if op.namespace == "prims" else str(op))
        if _is_composite(op):
            parts = op.decompose
        elif (
            torch.Tag.nondeterministic_seeded in op.tags
            or torch.Tag.data_dependent_output in op.tags
        ):
            is_random = torch.Tag.nondeterministic_seeded in op.tags
            raise Untraceable("random numbers" if is_random else "a real value that Python reads")
        else:
            from torch._decomp import decomposition_table  # it takes long to import

            parts = getattr(op, "impl_aten", None) or decomposition_table.get(op)
        if parts is not None:
            with self:
                if (results := parts(*args, **kwargs)) is not NotImplemented:
                    return results
        raise Untraceable(str(op))


def parameters(reference: Any) -> dict[str, torch.Tensor]:
    """Those that have a gradient, by name. A compiled module has the names of the plain one."""
    named = reference.named_parameters() if isinstance(reference, torch.nn.Module) else ()
    return {name.replace("_orig_mod.", ""): x for name, x in named if x.requires_grad}


def with_parameters(module: Any, values: dict[str, torch.Tensor], args: Any, kwargs: Any) -> Any:
    return torch.func.functional_call(module, values, args, kwargs)


def differentiated(
    function: Callable[..., Sequence[Any]], tensors: Sequence[Any], held: Sequence[Any]
) -> tuple[Sequence[Any], Pull | None]:
    """The outputs, and their VJP by `tensors` and then by those that the function `held`."""
    with torch.enable_grad():
        # A tensor that is given twice has two gradients.
        own = [
            x.view_as(x) if x.requires_grad and any(x is y for y in tensors[:at]) else x
            for at, x in enumerate(tensors)
        ]
        outputs = function(*own)
    wanted = {at: x for at, x in enumerate([*own, *held]) if x.requires_grad}

    def pull(cotangents: Sequence[Array | None]) -> list[Any]:
        pairs = [
            (y, u)
            for y, u in zip(outputs, cotangents, strict=True)
            if u is not None and y.requires_grad
        ]
        seeds = [from_numpy(u, y) for y, u in pairs]
        found = (
            torch.autograd.grad(
                [y for y, _ in pairs], [*wanted.values()], seeds, materialize_grads=True
            )
            if pairs
            else map(torch.zeros_like, wanted.values())
        )
        by_place = dict(zip(wanted, found, strict=True))
        return [by_place.get(at) for at in range(len(own) + len(held))]

    return outputs, pull if wanted else None


@cache
def _is_composite(op: Any) -> bool:
    key = torch._C.DispatchKey.CompositeImplicitAutograd
    return bool(torch._C._dispatch_has_kernel_for_dispatch_key(op.name(), key))


def _is_in_a_function() -> bool:
    """The forward of a custom autograd function runs without gradients, and yet has one."""
    apply = torch.autograd.Function.apply.__code__
    return any(frame.f_code is apply for frame, _ in traceback.walk_stack(None))


def _cast(value: Any, source: torch.dtype, target: torch.dtype) -> Any:
    """One between floating dtypes means nothing, unless it quantises."""
    if target.is_complex:
        raise Untraceable(f"a tensor of {target}")
    if not isinstance(value, Tensor) or source == target:
        return value
    if target == torch.bool:
        return functions.truth(value)
    if not target.is_floating_point:
        return functions.quantized(value, None, "zero") if source.is_floating_point else value
    name = str(target).removeprefix("torch.")
    return functions.quantized(value, get_format(name)) if target.itemsize == 1 else value


def _fill(tensor: torch.Tensor, values: Any) -> None:
    array = np.array(values() if callable(values) else values)
    with torch.inference_mode():
        tensor.copy_(
            torch.from_numpy(array).expand(tensor.shape)
            if array.size != tensor.numel()
            else torch.from_numpy(array).reshape(tensor.shape)
        )


def _fills(tensor: torch.Tensor) -> bool:
    """Whether it holds each element of its storage once."""
    length = 1
    for stride, size in sorted(zip(tensor.stride(), tensor.shape, strict=True)):
        if size != 1 and stride != length:
            return False
        length *= size
    return length * tensor.element_size() == tensor.untyped_storage().nbytes()


def _whole(tensor: torch.Tensor) -> torch.Tensor:
    length = tensor.untyped_storage().nbytes() // tensor.element_size()
    return tensor.as_strided((length,), (1,), 0)
