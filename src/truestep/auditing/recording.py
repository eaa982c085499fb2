"""What an audit sees of each tensor, whichever library holds it.

It copies the tensor, or a sample of it, before a step and pairs that with what is there after. It
also finds the parameters of a model whose changes the audit of its optimizer would not see.
"""

import hashlib
import math
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from fractions import Fraction
from typing import Any, Literal, TypeVar

import numpy as np

from truestep.core.errors import UsageError
from truestep.core.formats import FLOAT32, HARDWARE_FORMATS, Format, get_format
from truestep.core.options import Options, rational
from truestep.core.profiles import Assumptions, Profile, at_least, resolve_profile
from truestep.core.shapes import Shape
from truestep.impl.devices import CPU, device_of, to_host
from truestep.judge.arrays import Array, is_on_gpu, to_numpy
from truestep.judge.recorded_step import Moment, RecordedStep
from truestep.judge.rounded_stores import rule_under
from truestep.spec.optim.compensation import COMPENSATION
from truestep.spec.optim.rule import RANKED_SHAPES, Rule

T = TypeVar("T")


class Unjudged(Exception):
    """A tensor's step cannot be judged. The message says why."""


@dataclass(frozen=True)
class Terms:
    """What the tensors of a group are held to in one step. `options` are resolved."""

    rule: Rule
    options: Options
    # The formats of the arrays that hold options. Coefficients may be worked out in any of them.
    option_formats: tuple[Format, ...] = ()
    rounding: str | None = None  # how the parameter is stored, where that is known
    decays_apart: bool = False  # the parameter is known to be rounded once for the decay alone


@dataclass(frozen=True)
class View:
    """The library's own arrays: "param", "grad" if there is one, and the rule's buffers."""

    terms: Terms
    arrays: Mapping[str, Any]
    numbers: Mapping[str, Fraction]
    grad_scale: float | None = None  # what the step is to divide the gradient by
    shares_count: bool = False  # with other tensors, so that it rises without a gradient too
    unsharded: Shape | None = None  # the whole parameter's shape, if the arrays are a shard
    stored_numbers: tuple[str, ...] = ()  # running numbers that are held in the parameter's format

    @property
    def param_shape(self) -> Shape:
        return tuple(self.arrays["param"].shape) if self.unsharded is None else self.unsharded

    @property
    def couples(self) -> bool:
        """Whether this step needs the whole tensor. A user's rule may in some steps only."""
        steps_taken = int(self.numbers.get("step", 0))
        return self.terms.rule.couples(self.param_shape, self.terms.options, steps_taken)


# Each tensor by its name, with the reason in place of a view if it cannot be judged.
Views = Mapping[str, View | str]


def or_reason(make: Callable[..., T], *arguments: Any) -> T | str:
    try:
        return make(*arguments)
    except Unjudged as why:
        return str(why)


def checked_view(
    terms: Terms,
    param: Any,
    grad: Any,
    buffers: Mapping[str, Any],
    numbers: Mapping[str, Any],
    *,
    grad_scale: float | None = None,
    shares_count: bool = False,
) -> View:
    """Raises Unjudged unless the bounds hold for such arrays. Buffers not in use are dropped."""
    rule, format = terms.rule, _format(param, "it")
    if (rank := len(param.shape)) not in rule.ranks and rank < len(RANKED_SHAPES):
        raise Unjudged(f"{rule.name} is not defined for a rank of {rank}")
    arrays = {"param": param} if grad is None else {"param": param, "grad": grad}
    shapes = rule.buffer_shapes(tuple(param.shape), terms.options)
    unused = set(rule.buffers) - set(shapes)
    buffers = {name: np.array(x) if type(x) is float else x for name, x in buffers.items()}
    arrays |= {name: x for name, x in buffers.items() if name not in unused and x is not None}
    for name, each in arrays.items():
        what = "its gradient" if name == "grad" else f"its state {name}"
        if tuple(getattr(each, "shape", [None])) != (shape := shapes.get(name, tuple(param.shape))):
            wanted = (
                "the parameter's shape" if shape == tuple(param.shape) else f"the shape {shape}"
            )
            raise Unjudged(f"{what} is no array of {wanted}")
        if not (own := _format(each, what)).contains(format) and name != "grad":
            raise Unjudged(f"{what} is quantised to {own}, which no rule models")
    try:
        exact = {name: rational(x, f"its {name}") for name, x in numbers.items()}
    except UsageError as error:
        raise Unjudged(str(error)) from None
    if (count := exact.get("step", 0)) < 0 or count != math.floor(count):
        raise Unjudged("its step count is no whole number")
    return View(terms, arrays, exact, grad_scale, shares_count or rule.shares_count)


def hardware_format(value: Any) -> Format | None:
    try:
        format = get_format(value.dtype)
    except (AttributeError, UsageError):
        return None
    return format if format in HARDWARE_FORMATS else None


def _format(array: Any, what: str) -> Format:
    if format := hardware_format(array):
        return format
    dtype = str(array.dtype).removeprefix("torch.")
    raise Unjudged(f"{what} is {dtype if 'complex' in dtype else f'quantised to {dtype}'}")


# Of each tensor, this many elements are followed from step to step.
_MOST_FOLLOWED = 512


class Sampler:
    """It draws on no generator but its own."""

    def __init__(self, sample: int | None, seed: int) -> None:
        self._sample, self._seed = sample, seed
        self._followed: dict[tuple[str, int], Array] = {}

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
        if self._sample is None or self._sample >= size:
            return None
        followed = self.followed(name, size)
        drawn = self._generator(name, step).choice(size, self._sample, replace=False)
        others = drawn[~np.isin(drawn, followed)][: self._sample - len(followed)]
        return np.sort(np.concatenate([followed, others]))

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


def _is_flat_on_host(array: Any) -> bool:
    if hasattr(array, "detach"):
        return bool(array.device.type == "cpu" and array.is_contiguous())
    return isinstance(array, np.ndarray) and array.flags.c_contiguous


@dataclass(frozen=True)
class Begun:
    view: View
    positions: Array | None
    before: Moment


@dataclass(frozen=True)
class Seen:
    """One tensor's step, of all its elements or of those at `positions`."""

    name: str
    shape: Shape
    positions: Array | None
    step: RecordedStep

    def index(self, at: int, name: str) -> tuple[int, ...]:
        """In the real array of this name, of an element of the recorded one."""
        position = at if self.positions is None else self.positions[at]
        shape = self.step.rule.buffer_shapes(self.shape).get(name, self.shape)
        return tuple(map(int, np.unravel_index(position, shape)))


class Recorder:
    def __init__(self, sampler: Sampler, profile: Profile | str | None) -> None:
        self._sampler, self._profile, self._snapshots = sampler, profile, Snapshots()

    def begin(self, name: str, view: View, number: int) -> Begun:
        positions = self._sampler.positions(name, math.prod(view.arrays["param"].shape), number)
        if positions is not None and view.couples:
            positions = None
        arrays = {
            key: self._snapshots.copy((name, key), each, positions)
            for key, each in view.arrays.items()
        }
        if "grad" in arrays and view.grad_scale is not None:
            wide = at_least(get_format(arrays["grad"].dtype)).dtype
            arrays["grad"] = arrays["grad"].astype(wide, copy=False)
            arrays["grad"] /= np.array(view.grad_scale, wide)
        return Begun(view, positions, Moment(arrays, view.numbers))

    def end(self, name: str, begun: Begun, view: View | str) -> Seen:
        """Raises Unjudged."""
        if isinstance(view, str):
            raise Unjudged(view)
        terms, shape = begun.view.terms, tuple(begun.view.arrays["param"].shape)
        for option, value in terms.options.items():
            if view.terms.options.get(option) != value:
                raise Unjudged(f"the step changes its own option {option}")
        if tuple(view.arrays["param"].shape) != shape:
            raise Unjudged("the step changes its shape")
        assumed = self._assumptions(begun.view)
        rule = rule_under(terms.rule, assumed)
        is_idle = "grad" not in begun.before.arrays
        arrays = {
            key: self._snapshots.look((name, key, "new"), each, begun.positions)
            for key, each in view.arrays.items()
            if key != "grad"
        }
        if COMPENSATION in rule.buffers and terms.rounding == "nearest" and not is_idle:
            arrays[COMPENSATION] = np.zeros_like(arrays["param"])  # it is known to keep none
        counts = ["step"] * rule.uses_step(terms.options)
        in_use = rule.buffer_shapes(begun.view.param_shape, terms.options)
        for key in () if is_idle else (*in_use, *counts, *rule.running):
            if key not in arrays and key not in view.numbers:
                raise Unjudged(f"its state has no {key}; say where that is in names=")
        after = Moment(arrays, {} if is_idle and view.shares_count else view.numbers)
        step = RecordedStep(
            rule,
            assumed,
            terms.options,
            begun.before,
            after,
            begun.view.param_shape,
            begun.view.stored_numbers,
        )
        return Seen(name, shape, begun.positions, step)

    def _assumptions(self, view: View) -> Assumptions:
        """The user's profile, with what the optimizer's own settings call for."""
        param = view.arrays["param"]
        assumed = resolve_profile(self._profile, get_format(param.dtype), is_on_gpu(param))
        for format in view.terms.option_formats:
            if assumed.coefficient.contains(format):
                assumed = replace(assumed, coefficient=format)
        if (rounding := view.terms.rounding) not in (None, "nearest"):
            if assumed.storage.contains(FLOAT32):
                raise Unjudged(f"{rounding} rounding is modelled only in 16-bit formats")
            assumed = replace(assumed, rounding=str(rounding))
        return assumed


# "loose": it is meant to be trained, but the optimizer does not hold it.
Role = Literal["held", "loose", "frozen"]
Parameters = Callable[[], Iterable[tuple[str, Any, Role]]]


class Coverage:
    def __init__(self, parameters: Parameters, sampler: Sampler) -> None:
        self._parameters, self._sampler = parameters, sampler
        self._marks: dict[str, tuple[int, bytes]] = {}

    def uncovered(self, is_audited: bool) -> Iterator[tuple[str, str]]:
        """Before each step: the names of such parameters, each with its reason."""
        for name, array, role in self._parameters() if is_audited or self._marks else ():
            if role == "loose" and is_audited:
                yield name, "the optimizer does not hold it"
            elif (role == "frozen" and is_audited) or (role == "held" and name in self._marks):
                mark = self._fingerprint(name, array)
                if self._marks.pop(name, mark) != mark:
                    yield name, "it moved outside the optimizer's step"
                if role == "frozen":
                    self._marks[name] = mark

    def mark(self) -> None:
        """After an audited step."""
        for name, array, role in self._parameters():
            if role == "held":
                self._marks[name] = self._fingerprint(name, array)

    def _fingerprint(self, name: str, array: Any) -> tuple[int, bytes]:
        """A sum of the bits, which any one changed element changes. It needs no copy."""
        positions = self._sampler.positions(name, math.prod(array.shape), 0)
        values = to_numpy(array, name) if positions is None else gather(array, positions)
        data = np.ascontiguousarray(values).reshape(-1).view(np.uint8)
        whole = len(data) // 8 * 8
        return int(data[:whole].view(np.uint64).sum()), data[whole:].tobytes()
