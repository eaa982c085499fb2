"""Copies each tensor, or a sample of it, before a step, and pairs that with what is there after.

Small tensors of one kind are joined into one vector, so that a step's cost does not grow much with
their number.
"""

import hashlib
import math
from collections import defaultdict
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from truestep.auditing.views import OWN_RULE, PLAIN_TENSORS, Unjudged, View, Views
from truestep.core.formats import FLOAT32, get_format
from truestep.core.profiles import Assumptions, Profile, at_least, resolve_profile
from truestep.core.shapes import Shape
from truestep.impl.devices import CPU, device_of, to_host
from truestep.judge.arrays import Array, is_on_gpu, to_numpy
from truestep.judge.recorded_step import Moment, RecordedStep
from truestep.judge.rounded_stores import rule_under
from truestep.spec.optim.compensation import COMPENSATION

_MOST_JOINED = 2**15  # the elements of a tensor that is joined with others
# Of each tensor, this many elements are followed from step to step.
_MOST_FOLLOWED = 512


class Sampler:
    """It draws on no generator but its own."""

    def __init__(self, sample: int | None, seed: int) -> None:
        self._sample, self._seed = sample, seed
        self._followed: dict[tuple[str, int], Array] = {}

    def takes_all(self, size: int) -> bool:
        return self._sample is None or self._sample >= size

    def followed(self, name: str, size: int) -> Array:
        """The same positions at every step, in order."""
        if (name, size) not in self._followed:
            sample = self._sample
            most = size if sample is None or sample >= size else (sample + 1) // 2
            drawn = self._generator(name, 0).choice(size, min(most, _MOST_FOLLOWED), replace=False)
            self._followed[name, size] = np.sort(drawn)
        return self._followed[name, size]

    def positions(self, name: str, size: int, step: int) -> Array | None:
        """The followed positions and new ones, in order. None stands for all."""
        if self._sample is None or self.takes_all(size):
            return None
        followed = self.followed(name, size)
        drawn = self._generator(name, step).choice(size, self._sample, replace=False)
        others = drawn[~np.isin(drawn, followed)][: self._sample - len(followed)]
        return np.sort(np.concatenate([followed, others]))

    def with_blocks(self, name: str, positions: Array, size: int, block: int, step: int) -> Array:
        """With as many more elements in whole blocks, and at least one, since a scale needs all."""
        count = -(-size // block)
        wanted = min(max(len(positions) // block, 1), count)
        starts = (
            self._generator(f"{name} blocks", step).choice(count, wanted, replace=False) * block
        )
        whole = np.add.outer(starts, np.arange(min(block, size))).reshape(-1)
        return np.union1d(positions, whole[whole < size])

    def with_stored(self, name: str, positions: Array, stored: Array, step: int) -> Array:
        """With as many more of those that a sparse gradient has, which chance would miss."""
        wanted = min(len(positions), len(stored))
        drawn = self._generator(f"{name} stored", step).choice(stored, wanted, replace=False)
        return np.union1d(positions, drawn)

    def _generator(self, name: str, step: int) -> np.random.Generator:
        digest = hashlib.sha256(ascii(name).encode()).digest()
        return np.random.default_rng([self._seed, step, *digest[:8]])


class Snapshots:
    def __init__(self) -> None:
        self._memory: dict[Hashable, Array] = {}

    def copy(self, key: Hashable, array: Any, positions: Array | None) -> Array:
        """The next copy under the same `key` overwrites this one."""
        if positions is not None:
            return gather(array, positions)
        dtype, size = get_format(array.dtype).dtype, math.prod(array.shape)
        flat = self._memory.get(key)
        if flat is None or (flat.dtype, flat.size) != (dtype, size):
            flat = self._memory[key] = np.empty(size, dtype)
        if hasattr(array, "detach"):
            import torch

            memory = torch.from_numpy(flat.view(f"i{dtype.itemsize}")).view(array.dtype)
            memory.view(array.shape).copy_(array.detach())
        else:
            flat.reshape(array.shape)[...] = to_host(array)
        return flat

    def look(self, key: Hashable, array: Any, positions: Array | None) -> Array:
        """As `copy`, but in the array's own memory where that will do."""
        if positions is None and _is_flat_on_host(array):
            return to_numpy(array, "a tensor").reshape(-1)
        return self.copy(key, array, positions)


def gather(array: Any, positions: Array) -> Array:
    """Only these elements leave the device."""
    if hasattr(array, "detach"):
        import torch

        index = torch.from_numpy(positions).to(array.device)
        return to_numpy(array.detach().take(index), "a tensor")
    device = device_of(array) or CPU
    if device is CPU:
        return np.asarray(array.flat[positions])
    with device.current():
        return np.asarray(to_host(array.reshape(-1)[device.put(positions)]))


def _joined(arrays: Sequence[Any]) -> Array:
    """A flat copy of arrays of one dtype, which leaves their device in one piece."""
    if not hasattr(arrays[0], "detach"):
        return np.concatenate([np.ravel(to_host(each)) for each in arrays])
    import torch

    flatten: Any = torch._utils._flatten_dense_tensors
    with torch.no_grad():
        return to_numpy(flatten(arrays), "a tensor")


def _is_flat_on_host(array: Any) -> bool:
    if hasattr(array, "detach"):
        return bool(array.device.type == "cpu" and array.is_contiguous())
    return isinstance(array, np.ndarray) and array.flags.c_contiguous


@dataclass(frozen=True)
class Begun:
    """One tensor before its step, or several that are joined."""

    views: Mapping[str, View]
    positions: Array | None
    before: Moment

    def apart(self) -> Iterator["Begun"]:
        for name, view, part in _parts(self.views):
            yield Begun({name: view}, None, self.before.take(part))


def _parts(views: Mapping[str, View]) -> Iterator[tuple[str, View, slice]]:
    end = 0
    for name, view in views.items():
        yield name, view, slice(end, end := end + math.prod(view.shape))


@dataclass(frozen=True)
class Seen:
    """The step of what was `Begun`, of all its elements or of those at `positions`."""

    views: Mapping[str, View]  # from before the step
    positions: Array | None
    step: RecordedStep

    @property
    def name(self) -> str:
        return next(iter(self.views))

    @property
    def view(self) -> View:
        return self.views[self.name]

    @property
    def shape(self) -> Shape:
        return self.view.shape

    def apart(self) -> list["Seen"]:
        """One for each tensor."""
        if len(self.views) == 1:
            return [self]
        return [
            Seen({name: view}, None, replace(self.step.take(part), whole=view.param_shape))
            for name, view, part in _parts(self.views)
        ]

    def index(self, at: int, name: str) -> tuple[int, ...]:
        """In the real array of this name, of an element of the recorded one."""
        position = at if self.positions is None else self.positions[at]
        shape = self.step.rule.buffer_shapes(self.shape).get(name, self.shape)
        return tuple(map(int, np.unravel_index(position, shape)))


def _moment(
    view: View, arrays: Mapping[str, Array], numbers: Mapping[str, Any], positions: Array | None
) -> Moment:
    encoded = {name: each.read(positions) for name, each in view.quantised.items()}
    return Moment(arrays, numbers, encoded).with_decoded() if encoded else Moment(arrays, numbers)


_LEFT = Unjudged("it left the optimizer", "change the optimizer's groups between steps")


class Recorder:
    def __init__(self, sampler: Sampler, profile: Profile | str | None) -> None:
        self._sampler, self._profile, self._snapshots = sampler, profile, Snapshots()

    def begin(self, views: Mapping[str, View], number: int) -> list[Begun]:
        """`number` is the step's."""
        kinds: defaultdict[Hashable, dict[str, View]] = defaultdict(dict)
        for name, view in views.items():
            if size := math.prod(view.shape):
                is_small = size <= _MOST_JOINED and self._sampler.takes_all(size)
                joins = is_small and view.is_plain and not view.terms.rule.may_read_shape
                kinds[view.kind if joins else name][name] = view
        return [self._begin(each, number) for each in kinds.values()]

    def _begin(self, views: Mapping[str, View], number: int) -> Begun:
        name, view = next(iter(views.items()))
        positions = self._sampler.positions(name, size := math.prod(view.shape), number)
        if positions is not None and view.couples:
            positions = None
        if positions is not None and (grad := view.sparse.get("grad")):
            positions = self._sampler.with_stored(name, positions, grad.stored(), number)
        if positions is not None and view.quantised:
            block = math.lcm(*(each.block for each in view.quantised.values()))
            positions = self._sampler.with_blocks(name, positions, size, block, number)
        arrays = {
            key: _joined([x.arrays[key] for x in views.values()])
            if len(views) > 1
            else self._snapshots.copy((name, key), each, positions)
            for key, each in view.arrays.items()
        }
        for key, terms in view.sparse.items():
            arrays |= terms.dense(key, positions)
        if "grad" in arrays and view.grad_scale is not None:
            wide = at_least(get_format(arrays["grad"].dtype)).dtype
            arrays["grad"] = arrays["grad"].astype(wide, copy=False)
            arrays["grad"] /= np.array(view.grad_scale, wide)
        return Begun(views, positions, _moment(view, arrays, view.numbers, positions))

    def end(self, begun: Begun, views: Views) -> Iterator[Seen | tuple[str, Unjudged]]:
        """`views` are from after the step. Tensors that it treated unalike are taken apart."""
        try:
            yield self._end(begun, [views.get(name, _LEFT) for name in begun.views])
        except Unjudged as why:
            if len(begun.views) == 1:
                yield next(iter(begun.views)), why.with_traceback(None)
            else:
                yield from (x for each in begun.apart() for x in self.end(each, views))

    def _end(self, begun: Begun, found: Sequence[View | Unjudged]) -> Seen:
        (name, old), views = next(iter(begun.views.items())), list[View]()
        for each, before in zip(found, begun.views.values(), strict=True):
            if isinstance(each, Unjudged):
                raise Unjudged(*each.args)
            views.append(each)
            if len(found) > 1 and not each.is_plain:
                raise Unjudged("", "")  # joined before it had any state, and now to be taken apart
            if each.shape != before.shape or each.kind != views[0].kind:
                raise Unjudged("the step changes its shape", "resize it between steps")
        terms, view = old.terms, views[0]
        for option, value in terms.options.items():
            if view.terms.options.get(option) != value:
                remedy = f"set it between steps, as a scheduler does, or {OWN_RULE}"
                raise Unjudged(f"the step changes its own option {option}", remedy)
        assumed = self._assumptions(old)
        rule = rule_under(terms.rule, assumed)
        is_idle = "grad" not in begun.before.arrays
        arrays = {
            key: _joined([x.arrays[key] for x in views])
            if len(views) > 1
            else self._snapshots.look((name, key, "new"), each, begun.positions)
            for key, each in view.arrays.items()
            if key != "grad"
        }
        arrays |= {key: x.dense(key, begun.positions)[key] for key, x in view.sparse.items()}
        if old.sparse and assumed.parameter_rounding != "nearest":
            reason = f"{assumed.rounding} rounding is not modelled for a sparse gradient"
            raise Unjudged(reason, PLAIN_TENSORS)
        if COMPENSATION in rule.buffers and terms.rounding == "nearest" and not is_idle:
            arrays[COMPENSATION] = np.zeros_like(arrays["param"])  # it is known to keep none
        counts = ["step"] * rule.uses_step(terms.options)
        in_use = rule.buffer_shapes(old.param_shape, terms.options)
        for key in () if is_idle else (*in_use, *counts, *rule.running):
            if not any(key in each for each in (arrays, view.numbers, view.quantised)):
                remedy = f"give your key for it, as in names={{{key!r}: KEY}}"
                raise Unjudged(f"its state has no {key}", remedy)
        numbers = {} if is_idle and view.shares_count else view.numbers
        shown = view if terms.judges_codes else view._replace(quantised={})
        after = _moment(shown, arrays, numbers, begun.positions)
        whole = arrays["param"].shape if len(views) > 1 else old.param_shape
        step = RecordedStep(
            rule, assumed, terms.options, begun.before, after, whole, old.stored_numbers
        )
        return Seen(begun.views, begun.positions, step)

    def _assumptions(self, view: View) -> Assumptions:
        """The user's profile, with what the optimizer's own settings call for."""
        param = view.arrays["param"]
        assumed = resolve_profile(self._profile, get_format(param.dtype), is_on_gpu(param))
        for format in view.terms.option_formats:
            if assumed.coefficient.contains(format):
                assumed = replace(assumed, coefficient=format)
        if (rounding := view.terms.rounding) not in (None, "nearest"):
            if assumed.storage.contains(FLOAT32):
                reason = f"{rounding} rounding is modelled only in 16-bit formats"
                raise Unjudged(reason, "round wider parameters to nearest")
            assumed = replace(assumed, rounding=str(rounding))
        return assumed
