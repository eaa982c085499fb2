"""The numbers of a model, apart from its graph, and plain gradient descent on them."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from truestep.core import attributes as read
from truestep.core.backend import Backend, Tensor
from truestep.core.errors import UsageError, WorkLimitError, unknown
from truestep.core.formats import FLOAT64, Format
from truestep.core.op_table import OPS
from truestep.core.recipes import working_format
from truestep.graph.layouts import Layout, device_context, gpu_of, on_host, owned_copy, to_device
from truestep.graph.nodes import Entry, EntryRole
from truestep.graph.reading import Seed, read_input, read_seed, read_tensor, shape_of

_UNCHANGED: Any = ...

_WIDEST = 2.0**-53  # relative to the number, or to 1 if that is greater


class State(Mapping[str, Tensor]):
    """Named arrays in one format, from `Graph.init`. A graph never writes to them.

    Each method returns a new state with arrays of its own.
    """

    __slots__ = ("_arrays", "_layout")

    def __init__(self, layout: Layout, arrays: Sequence[Tensor]) -> None:
        self._layout, self._arrays = layout, arrays

    def __getitem__(self, name: str) -> Tensor:
        array = self._arrays[self._layout.positions[name]]
        if array.dtype == np.float64 and self.format != FLOAT64:
            # An optimizer would take it for float64, and leave numbers that the format lacks.
            array = array.view()
            array.flags.writeable = False
        return array

    def __iter__(self) -> Iterator[str]:
        return iter(self._layout.positions)

    def __len__(self) -> int:
        return len(self._arrays)

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, State):
            return NotImplemented
        same = map(np.array_equal, map(on_host, self._arrays), map(on_host, other._arrays))
        return self._layout == other._layout and all(same)

    def __reduce__(self) -> tuple[Any, ...]:
        # CuPy would unpickle its arrays on whichever GPU is current.
        return _restored, (self._layout, list(map(on_host, self._arrays)))

    def __repr__(self) -> str:
        entries = (f"{x.name!r}: {x.role} {x.shape}" for x in self._layout.entries)
        place = "" if self.device == "cpu" else f" on {self.device}"
        return f"<State in {self.format or 'exact numbers'}{place} {{{', '.join(entries)}}}>"

    @property
    def format(self) -> Format | None:
        """None if the numbers are exact."""
        return self._layout.backend.format

    @property
    def accumulator(self) -> Format | None:
        """The format of the partial sums in a run on this state. None if they are exact."""
        return self._layout.backend.accumulator

    @property
    def device(self) -> str:
        """The name of the device that holds the arrays, and that runs on this state use."""
        return self._layout.device

    @property
    def trainable(self) -> dict[str, Tensor]:
        """The entries that have gradients, in the order of `Run.grads`."""
        return {name: self[name] for name in self._layout.names("trainable")}

    @property
    def frozen(self) -> dict[str, Tensor]:
        return {name: self[name] for name in self._layout.names("frozen")}

    @property
    def statistics(self) -> dict[str, Tensor]:
        return {name: self[name] for name in self._layout.names("statistic")}

    def copy(self) -> "State":
        return self.replace({})

    def replace(self, values: Mapping[str, Any]) -> "State":
        """With new values for some entries, each rounded once. One number fills its entry."""
        if not isinstance(values, Mapping):
            raise UsageError(f"replace takes a dict of entries, not {type(values).__name__}")
        for name in values:
            if name not in self._layout.positions:
                raise unknown("entry", name, self)
        with device_context(backend := self._layout.backend):
            arrays = [
                _filled(backend, x, values[x.name]) if x.name in values else array.copy()
                for x, array in zip(self._layout.entries, self._arrays, strict=True)
            ]
        return State(self._layout, arrays)

    def to(
        self, format: object = _UNCHANGED, *, accumulator: object = None, device: object = None
    ) -> "State":
        """In another format, or "exact", with each number rounded once; or on another device."""
        old = self._layout
        if format is _UNCHANGED:
            format, accumulator = self.format, accumulator or self.accumulator
        device = self.device if device is None else device
        new = Layout(old.backends, format, old.entries, accumulator, device)
        # Any backend reads NumPy's own floats, and a fast one any fast one's. Others go exactly.
        is_plain = all(x and working_format(x) for x in (self.format, new.backend.format))
        values = (
            x if is_plain or x.dtype.kind == "f" else old.backend.rationals(x) for x in self._arrays
        )
        if self.format is None and new.backend.format is not None:
            host = old.backends(format)
            values = (_rounded(host, *x) for x in zip(old.entries, values, strict=True))
        return build_state(new, values)

    def freeze(self, *names: str) -> "State":
        """With these entries frozen. The name of a layer stands for all of its parameters."""
        return self._with_role(names, "frozen")

    def unfreeze(self, *names: str) -> "State":
        return self._with_role(names, "trainable")

    def _with_role(self, names: Sequence[str], role: EntryRole) -> "State":
        old, chosen = self._layout, set()
        parameters = [entry.name for entry in old.entries if entry.role != "statistic"]
        if not names:
            raise UsageError("name at least one parameter or layer")
        for name in names:
            if not (found := [x for x in parameters if f"{x}.".startswith(f"{name}.")]):
                raise unknown("parameter or layer", name, parameters)
            chosen.update(found)
        entries = (replace(x, role=role) if x.name in chosen else x for x in old.entries)
        new = Layout(old.backends, self.format, entries, self.accumulator, self.device)
        return State(new, self.copy()._arrays)


def build_state(layout: Layout, values: Iterable[Any]) -> State:
    """A state from the values of each entry in turn."""
    layout.backend.admit(layout.size)
    pairs = zip(layout.entries, values, strict=True)
    with device_context(layout.backend):
        return State(layout, [_filled(layout.backend, entry, each) for entry, each in pairs])


def initial_values(initializers: Mapping[Entry, Any], seed: Seed) -> Iterator[Any]:
    """An entry's draws depend on the seed and its name alone: not on the format or other layers."""
    root = int(read_seed(seed).integers(1 << 63))

    def draw(entry: Entry, init: Any) -> Any:
        generator = np.random.default_rng([root, *map(ord, entry.name)])
        return init(generator, entry.shape)

    return (draw(entry, init) if callable(init) else init for entry, init in initializers.items())


def check_state(state: Any) -> None:
    if not isinstance(state, State):
        raise UsageError(f"the state comes first, from graph.init(), not {type(state).__name__}")


def _restored(layout: Layout, arrays: Sequence[Tensor]) -> State:
    return State(layout, [to_device(layout.backend, each) for each in arrays])


def _rounded(backend: Backend, entry: Entry, exact: Tensor) -> Tensor:
    """An enclosure is rounded if both of its ends round to one number."""
    ends = ([getattr(each, end, each) for each in exact.flat] for end in ("low", "high"))
    low, high = map(backend.tensor, ends)
    if np.any((low != high) & ((low == low) | (high == high))):  # two NaNs agree
        raise UsageError(
            f"the entry {entry.name!r} holds an enclosure too wide to round to {backend.format}"
        )
    return low.reshape(entry.shape)


def _filled(backend: Backend, entry: Entry, values: Any) -> Tensor:
    what = f"the entry {entry.name!r}"
    values = values if gpu_of(backend) else on_host(values)
    shape = entry.shape if shape_of(values, what) else ()
    return np.broadcast_to(read_tensor(backend, values, shape, "real", what), entry.shape).copy()


def sgd_step(state: State, grads: Mapping[str, Any], lr: Any) -> State:
    """A new state, with p − lr·g for each trainable p. The rate, lr·g and p are each rounded once.

    A model with running statistics is refused, since this step would leave them stale.
    """
    check_state(state)
    if statistics := state.statistics:
        raise UsageError(
            f"sgd_step cannot train a model with running statistics, such as "
            f"{next(iter(statistics))!r}; use truestep.impl.optim.SGD, and keep each run.state"
        )
    trainable, backend = state.trainable, state._layout.backend
    _check_names(state, grads)
    rate = backend.tensor(read.not_negative("lr", lr))
    backend.admit(2 * sum(each.size for each in trainable.values()))

    def stepped(name: str, value: Tensor) -> Tensor:
        grad = read_input(backend, grads[name], value.shape, "real", f"the gradient of {name!r}")
        new = _apply_op(backend, "subtract", value, _apply_op(backend, "multiply", rate, grad))
        if backend.format is None:
            _require_narrow(name, new)
        return new

    pairs = zip(state, state._arrays, strict=True)
    arrays = (stepped(name, x) if name in trainable else x for name, x in pairs)
    with device_context(backend):
        return State(state._layout, list(map(owned_copy, arrays)))


def _check_names(state: State, grads: Any) -> None:
    if not isinstance(grads, Mapping):
        raise UsageError(f"grads must be a dict, such as run.grads, not {type(grads).__name__}")
    for name in grads:
        if name not in state:
            raise unknown("entry", name, state)
    for name in state.trainable:
        if name not in grads:
            raise UsageError(f"grads has no gradient for {name!r}")


def _require_narrow(name: str, exact: Tensor) -> None:
    """Enclosures widen with each step. They stay true, but would soon say nothing."""
    for each in (x for x in exact.flat if hasattr(x, "low")):
        if (width := each.high - each.low) > _WIDEST * max(1, min(abs(each.low), abs(each.high))):
            raise WorkLimitError(
                f"this exact step leaves {name!r} in an enclosure {width:.1e} wide, which says "
                "less than a double; use binary128 or float64, which have no limit"
            )


def _apply_op(backend: Backend, name: str, left: Tensor, right: Tensor) -> Tensor:
    kernel = backend.kernel(OPS[name], [left.shape, right.shape], {}, [False, False])
    return kernel.forward(left, right)
