"""Tells when a step of a torch optimizer is given a gradient that an earlier step has used.

It goes by values, since a gradient can be cleared in ways that leave no other trace. After a step,
some elements of each gradient are noted. If a backward pass finds them still there, it adds to the
old gradient. The next step then gets that sum, unless the loop clears or overwrites it first.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import Any

import numpy as np
import torch

from truestep.auditing.torch_tensors import is_capturing, local
from truestep.auditing.views import Unjudged
from truestep.judge.arrays import Array, floats, to_numpy

_NOTED = 32  # elements of each gradient
_untraced: Any = torch.compiler.disable


@dataclass(slots=True)
class _Residue:
    """Elements of a gradient that holds a used one. Some of them are not zero."""

    param: Any
    form: tuple[Any, ...]
    positions: Any
    values: Array
    identity: tuple[int, int]  # the gradient's id and version. A reference would keep it alive.
    is_from_backward: bool
    is_added_to: bool = False
    found_in: int | None = None  # the backward pass that found it still there, and is to add to it

    def now(self) -> Array | None:
        """The same elements of the gradient as it stands."""
        grad = _gradient(self.param)
        if grad is None or _form(grad) != self.form:
            return None
        return floats(to_numpy(grad.detach().take(self.positions), "a gradient"))

    def is_there(self) -> bool:
        return (now := self.now()) is not None and np.array_equal(now, self.values, equal_nan=True)

    def refresh(self) -> None:
        if (now := self.now()) is not None:
            self.values = now


class Clearing:
    """`guarded` keeps an error here from reaching the backward pass."""

    def __init__(self, guarded: Callable[[], AbstractContextManager[None]]) -> None:
        self._guarded = guarded
        self._hooks: dict[int, tuple[Any, ...]] = {}  # each with its parameter, whose id is the key
        self._residues: dict[int, _Residue] = {}
        self._reached: set[int] = set()  # by a backward pass, since the last step
        self._surveyed_in = self._refreshed_in = -1

    def watch(self, params: Iterable[Any]) -> None:
        for each in params:
            if id(each) not in self._hooks and each.requires_grad and each.is_leaf:
                arriving = torch.utils.hooks.unserializable_hook(  # type: ignore[no-untyped-call]
                    partial(_untraced(self._on_arrival), id(each))
                )
                self._hooks[id(each)] = (
                    each,
                    each.register_hook(arriving),
                    each.register_post_accumulate_grad_hook(_untraced(self._on_added)),
                )

    def close(self) -> None:
        for _, *handles in self._hooks.values():
            for each in handles:
                each.remove()
        self._hooks, self._residues = {}, {}

    def mark(self, params: Sequence[Any]) -> None:
        """After each step, with the parameters that the next is to be checked for."""
        self.watch(params)
        reached, self._reached, self._residues = self._reached, set(), {}
        alike = defaultdict(list)
        for each in params:
            if (grad := _gradient(each)) is not None:
                form = _form(grad)
                alike[form[1:]].append((each, grad, form, _spread(*form[:2])))
        for group in alike.values():
            with torch.no_grad():
                taken = torch.stack([grad.take(positions) for _, grad, _, positions in group])
            rows = floats(to_numpy(taken, "a gradient"))
            blank = set(np.flatnonzero(~rows.any(1)).tolist())
            for at, (each, grad, form, positions) in enumerate(group):
                identity, key = _identity(each.grad), id(each)
                residue = _Residue(each, form, positions, rows[at], identity, key in reached)
                if at in blank:  # as for an embedding, whose gradient is mostly zeros
                    if not len(others := grad.reshape(-1).nonzero()[:, 0]):
                        continue
                    residue.positions = others[_spread(len(others), grad.device)]
                    residue.refresh()
                self._residues[key] = residue

    def uncleared(self) -> tuple[list[Any], list[Any]]:
        """Before a step: the parameters whose gradients hold used ones, and those that may."""
        sure, changed = [], dict[int, tuple[Array, Array]]()
        for key, each in self._residues.items() if self._reached else ():
            if not each.is_added_to:  # no backward pass came here, though one came to others
                if each.is_from_backward and _identity(each.param.grad) == each.identity:
                    sure += [key] * each.is_there()
            elif (now := each.now()) is not None and now.any():
                if np.array_equal(now, each.values, equal_nan=True):
                    sure.append(key)
                else:
                    changed[key] = each.values, now
        sure += self._merely_scaled(changed)
        chosen = set(sure)
        return (
            [x.param for key, x in self._residues.items() if key in chosen],
            [self._residues[key].param for key in changed if key not in chosen],
        )

    def _merely_scaled(self, changed: Mapping[int, tuple[Array, Array]]) -> list[int]:
        """A tensor of few elements says too little, except beside others that were scaled alike."""
        if not changed:
            return []
        formats = (torch.finfo(self._residues[key].form[2]) for key in changed)
        coarsest = max(formats, key=lambda each: each.eps)
        old, new = map(np.concatenate, zip(*changed.values(), strict=True))
        if _is_scaled(old, new, coarsest, 2):
            return list(changed)
        return [key for key, pair in changed.items() if _is_scaled(*pair, coarsest, 4)]

    def _on_arrival(self, key: int, _: Any) -> None:
        """`torch.autograd.grad` calls it too, and then adds nothing."""
        if (residue := self._residues.get(key)) and residue.param.grad is not None:
            with self._guarded():
                _look_for(residue)

    def _on_added(self, param: Any) -> None:
        self._reached.add(key := id(param))
        if not (residue := self._residues.get(key)):
            return
        task = _backward_pass()
        if residue.found_in == task:
            residue.is_added_to = True
            with self._guarded():
                residue.refresh()
                if self._refreshed_in != task:
                    self._refreshed_in = task
                    # DDP's own last act, which stores the averages, is queued after this.
                    _at_end_of_backward(partial(_at_end_of_backward, self._refresh))
            return
        del self._residues[key]
        if self._surveyed_in != task and hasattr(param, "placements"):
            # FSDP adds gradients itself and announces none. Its first addition warns of the others.
            self._surveyed_in = task
            with self._guarded():
                for each in self._residues.values():
                    if not (each.is_added_to and each.found_in == task):
                        _look_for(each)

    def _refresh(self) -> None:
        with self._guarded():
            for each in self._residues.values():
                if each.is_added_to and each.found_in == self._refreshed_in:
                    each.refresh()


def _look_for(residue: _Residue) -> None:
    task = _backward_pass()
    residue.found_in = task if task >= 0 and not is_capturing() and residue.is_there() else None


def _is_scaled(old: Array, new: Array, format: torch.finfo, least: int) -> bool:
    """Whether clipping or unscaling makes `new` of `old`, which has at `least` so many sizes."""
    if len(np.unique(abs(old[old != 0]))) < least or not np.isfinite(old).all():
        return False
    most = abs(new).max()
    is_free = abs(new) < most
    if len(np.unique(abs(old[~is_free]))) < 2:  # no sign of a clamp
        is_free[:], most = True, np.inf
    if not old[is_free].any():
        return np.array_equal(np.sign(old), np.sign(new))
    at = np.argmax(abs(old) * is_free)
    factor = new[at] / old[at]
    error = abs(np.clip(old * factor, -most, most) - new)
    return bool(factor > 0 and (error <= 4 * format.eps * (abs(new) + format.tiny)).all())


def _gradient(param: Any) -> Any:
    """This rank's share, if there is one that can be read."""
    if (grad := param.grad) is not None:
        with suppress(Unjudged):
            if (grad := local(grad, "it", param)).is_floating_point() and grad.numel():
                return grad
    return None


def _form(grad: Any) -> tuple[Any, ...]:
    return grad.numel(), grad.device, grad.dtype


def _identity(grad: Any) -> tuple[int, int]:
    return id(grad), 0 if grad is None or grad.is_inference() else grad._version


@lru_cache(maxsize=1024)
def _spread(size: int, device: Any) -> Any:
    """Multiples of the golden ratio keep to no one row or column."""
    counts = np.arange(_NOTED)
    positions = counts % size if size <= _NOTED else counts * (5**0.5 - 1) / 2 % 1 * size
    return torch.from_numpy(positions.astype(np.int64)).to(device)


def _backward_pass() -> int:
    """The number of the one that is running, or −1."""
    return int(torch._C._current_graph_task_id())


def _at_end_of_backward(call: Callable[[], None]) -> None:
    torch.autograd.Variable._execution_engine.queue_callback(call)
