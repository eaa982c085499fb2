"""What the tensors of a torch reference hold while it is traced.

Each storage has the graph of its elements, and a tensor is read from that through its strides. So
views and writes in place need no rules of their own.
"""

from collections.abc import Callable
from enum import Flag, auto
from functools import reduce
from operator import or_
from typing import Any
from weakref import WeakKeyDictionary, WeakSet

import numpy as np
import torch

from truestep.adapters.references import functions, graph
from truestep.adapters.references.graph import Tensor, Untraceable
from truestep.adapters.references.lowering import HELD
from truestep.adapters.references.recording import Recording
from truestep.judge.arrays import Array, to_numpy
from truestep.spec.arithmetic.expression import ordered


class Has(Flag):
    NOTHING = 0
    VARIABLES = auto()
    ROUNDINGS = auto()  # of values that depend on a variable
    GRADIENT = auto()


class Memory:
    def __init__(self, recording: Recording) -> None:
        self._recording = recording
        # In the order of its memory. None is for integers, which are read from the tensor itself.
        self._held = WeakKeyDictionary[Any, Tensor | None]()
        self._dtypes = WeakKeyDictionary[Any, torch.dtype]()
        self._later = WeakKeyDictionary[Any, Callable[[], Array]]()
        self._outside, self._blank, self._settled = WeakSet[Any](), WeakSet[Any](), WeakSet[Any]()
        self._detached: dict[int, torch.Tensor] = {}  # by id
        self._overwritten: dict[Any, Any] = {}
        self._has: dict[Tensor, Has] = {}

    # New tensors, each of which has a storage of its own

    def bind(self, tensor: torch.Tensor, value: Any, is_stopped: bool = False) -> None:
        """Integers that are known must be in the tensor already."""
        storage = tensor.untyped_storage()
        if tensor.is_complex():  # an input, which is held constant
            self.content(tensor)
        elif not isinstance(value, Tensor) and not tensor.is_floating_point():
            self._held[storage] = None
        else:
            own = graph.spread(graph.lift(value), tensor.shape)
            if _fills(tensor):
                own = graph.permute(
                    own, np.argsort(np.negative(tensor.stride()), kind="stable").tolist()
                )
            else:
                own = _replaced(graph.spread(graph.lift(0), _whole(tensor).shape), tensor, own)
            self._held[storage] = self.stopped(own) if is_stopped else own
            self._dtypes[storage] = tensor.dtype

    def bind_blank(self, tensor: torch.Tensor, value: float) -> None:
        """Its memory is cleared, so that a write that no operator makes will show."""
        self.bind(tensor, value)
        _whole(tensor).zero_()
        if tensor.is_floating_point():
            self._blank.add(tensor.untyped_storage())

    def bind_literal(self, tensor: torch.Tensor) -> None:
        """It is written in the source, and so exact. It may share a NumPy array's memory."""
        self.bind(tensor, to_numpy(tensor, "a tensor"))
        self._outside.add(tensor.untyped_storage())

    def bind_indices(self, tensor: torch.Tensor, indices: Array | Callable[[], Array]) -> None:
        """A function is called only if they are read."""
        self.bind(tensor, None)
        self._later[tensor.untyped_storage()] = indices if callable(indices) else lambda: indices

    def settle(self, tensor: torch.Tensor) -> None:
        self._settled.add(tensor.untyped_storage())

    def detach(self, tensor: torch.Tensor) -> None:
        self._detached[id(tensor)] = tensor

    # Reading

    def content(self, tensor: torch.Tensor) -> Tensor | None:
        if tensor.layout != torch.strided or tensor.is_nested or tensor.is_quantized:
            raise Untraceable("a sparse, nested or quantised tensor")
        if indices := self._later.pop(storage := tensor.untyped_storage(), None):
            with torch.inference_mode():
                _whole(tensor).copy_(torch.from_numpy(np.array(indices())).reshape(-1))
        if storage in self._blank and _whole(tensor).view(torch.uint8).any():
            raise Untraceable("memory that was written outside torch's operators")
        if storage not in self._held:
            self._outside.add(storage)
            self._held[storage] = None
            if tensor.is_floating_point() or tensor.is_complex():
                own = tensor if _fills(tensor) else _whole(tensor)
                own = torch.view_as_real(own) if own.is_complex() else own
                self.bind(own, self._recording.constant(np.array(to_numpy(own, "a tensor"))))
        if (held := self._held[storage]) is not None:
            if self._dtypes[storage] != tensor.dtype.to_real():
                raise Untraceable("the bits of real values as another dtype")
            if held.size * self._dtypes[storage].itemsize != storage.nbytes():
                raise Untraceable("a tensor that was resized")
        return held

    def read(self, tensor: torch.Tensor, stops: bool = True) -> Tensor | Array:
        """Without `stops`, it is for a result that gets no gradient anyway."""
        held = self.content(tensor)
        if tensor.is_complex() or tensor.is_neg():
            raise Untraceable("complex numbers")
        if held is None:
            return np.array(to_numpy(tensor, "a tensor"))
        is_stopped = held.op == "stop_gradient"
        value = _viewed(held.arguments[0] if is_stopped else held, tensor)
        return self.stopped(value) if stops and (is_stopped or self.is_detached(tensor)) else value

    def is_detached(self, tensor: torch.Tensor) -> bool:
        return id(tensor) in self._detached

    def is_settled(self, tensor: torch.Tensor) -> bool:
        """Whether no rounding bears on it, so that the tensor itself may be asked."""
        if (held := self.content(tensor)) is None or tensor.untyped_storage() in self._settled:
            return True
        return Has.ROUNDINGS not in self.has(held)

    def has(self, x: Tensor) -> Has:
        for each in ordered([x], lambda y: () if y in self._has else y.operands):
            found = reduce(or_, (self._has.get(y, Has.NOTHING) for y in each.operands), Has.NOTHING)
            if each.op == "variable":
                is_constant = each.detail[0].startswith(HELD)
                found = Has.VARIABLES if is_constant else Has.VARIABLES | Has.GRADIENT
            elif each.op == "stop_gradient":
                found &= ~Has.GRADIENT
            elif found and each.op not in graph.MOVES:
                found |= Has.ROUNDINGS
            self._has.setdefault(each, found)
        return self._has[x]

    def stopped(self, x: Tensor) -> Tensor:
        return functions.stop_gradient(x) if Has.GRADIENT in self.has(x) else x

    # Writing

    def write(self, tensor: torch.Tensor, source: torch.Tensor, is_stopped: bool = False) -> None:
        """As in torch, the gradient misses a write that `is_stopped` or is to a detached view."""
        old, value = self.content(tensor), self.read(source)
        is_settled = self.is_settled(tensor) and self.is_settled(source)
        if old is not None or isinstance(value, Tensor):
            value = graph.spread(graph.lift(value), tensor.shape)
            if self.is_detached(tensor) and not is_stopped and Has.GRADIENT in self.has(value):
                raise Untraceable("a value with a gradient that is written to a detached tensor")
            if is_stopped or self.is_detached(tensor):
                value = self.stopped(value)
                if old and tensor.is_floating_point() and Has.GRADIENT in self.has(old):
                    value = functions.with_vjp(value, _viewed(old, tensor))
            if _fills(tensor):
                self.bind(tensor, value)
            else:
                old = old or graph.lift(to_numpy(_whole(tensor), "a tensor"))
                self._held[tensor.untyped_storage()] = _replaced(old, tensor, value)
                self._dtypes[tensor.untyped_storage()] = tensor.dtype
        self._blank.discard(tensor.untyped_storage())
        self._settled.discard(tensor.untyped_storage())
        if is_settled and not tensor.is_floating_point():
            self.settle(tensor)
        self.keep(tensor)
        tensor.copy_(source)

    def keep(self, tensor: torch.Tensor) -> None:
        """Before it may be written. What the reference holds itself is put back at the end."""
        self.content(tensor)
        storage = tensor.untyped_storage()
        if storage in self._outside and storage not in self._overwritten:
            self._overwritten[storage] = storage.clone()  # type: ignore[no-untyped-call]

    def restore(self) -> None:
        for storage, copy in reversed(self._overwritten.items()):
            storage.copy_(copy)


def _viewed(held: Tensor, tensor: torch.Tensor) -> Tensor:
    return graph.strided(held, tensor.shape, tensor.stride(), int(tensor.storage_offset()))


def _replaced(held: Tensor, tensor: torch.Tensor, value: Tensor) -> Tensor:
    numbers, new = (each.ravel() for each in graph.numbered([held, value]))
    offset = int(tensor.storage_offset())
    numbers[graph.strided_positions(tensor.shape, tensor.stride(), offset).ravel()] = new
    return graph.moved([held, value], numbers.reshape(held.shape))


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
