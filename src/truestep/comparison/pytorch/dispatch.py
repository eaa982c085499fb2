"""Calls of torch's kernels, as a dispatch mode sees them, and their random draws.

Every copy of a module gets the same random numbers, and the user's generators are left alone.
"""

import itertools
import random
import zlib
from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel


def tensors(value: Any) -> Iterator[torch.Tensor]:
    if isinstance(value, torch.Tensor):
        yield value
    elif isinstance(value, Mapping):
        yield from tensors(list(value.values()))
    elif isinstance(value, list | tuple):
        for each in value:
            yield from tensors(each)


def reals(value: Any) -> list[torch.Tensor]:
    return [each for each in tensors(value) if each.is_floating_point()]


def wrapped(tensor: Any) -> list[torch.Tensor]:
    """What a subclass such as torchao's float8 tensor holds. It has no memory of its own."""
    names = tensor.__tensor_flatten__()[0] if hasattr(tensor, "__tensor_flatten__") else ()
    return [getattr(tensor, name) for name in names]


def is_dense(tensor: torch.Tensor) -> bool:
    return tensor.layout == torch.strided and not tensor.is_nested and not wrapped(tensor)


def address(tensor: torch.Tensor) -> int:
    """The same for every view of a tensor."""
    return (is_dense(tensor) and tensor.untyped_storage().data_ptr()) or id(tensor)


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def _convert(value: Any, change: Callable[[Any], Any]) -> Any:
    """A kernel's argument or result, which is one thing or a list, with each thing changed."""
    return type(value)(map(change, value)) if isinstance(value, list | tuple) else change(value)


@dataclass(frozen=True)
class KernelCall:
    """One call of a kernel, with its arguments by name."""

    kernel: Any
    arguments: Mapping[str, Any]

    @classmethod
    def of(cls, kernel: Any, args: Sequence[Any], kwargs: Mapping[str, Any] | None) -> "KernelCall":
        names = (each.name for each in kernel._schema.arguments)
        return cls(kernel, {**dict(zip(names, args, strict=False)), **(kwargs or {})})

    @property
    def name(self) -> str:
        return str(self.kernel.overloadpacket.__name__)

    @property
    def is_random(self) -> bool:
        return torch.Tag.nondeterministic_seeded in self.kernel.tags

    @property
    def written_names(self) -> tuple[str, ...]:
        return _written_names(self.kernel)

    @property
    def written(self) -> list[torch.Tensor]:
        return list(tensors([self.arguments.get(name) for name in self.written_names]))

    def run(self) -> Any:
        given = dict(self.arguments)
        if self.name == "_grouped_mm" and given["self"].dtype == torch.float64:
            return grouped_product(torch.mm, given["self"], given["mat2"], given["offs"])
        positional = []
        for each in self.kernel._schema.arguments:
            if each.kwarg_only or each.name not in given:
                break
            positional.append(given.pop(each.name))
        return self.kernel(*positional, **given)

    def changed(
        self, change: Callable[[Any], Any], names: Container[str] | None = None
    ) -> "KernelCall":
        """The same call, with the named arguments changed, or all of them."""
        arguments = {
            name: _convert(value, change) if names is None or name in names else value
            for name, value in self.arguments.items()
        }
        return KernelCall(self.kernel, arguments)

    def in_float64(self) -> "KernelCall":
        """The same call on contiguous float64 copies of its real arguments."""
        wide = self.changed(_as_float64).changed(_copy_of_integers, self.written_names)
        if "dtype" in (x.name for x in self.kernel._schema.arguments) and self.real_dtype:
            return KernelCall(self.kernel, {**wide.arguments, "dtype": torch.float64})
        return wide

    @property
    def real_dtype(self) -> torch.dtype | None:
        """The real dtype that the call asks for, or that its first real argument has."""
        asked: torch.dtype | None = self.arguments.get("dtype")
        if asked is not None:
            return asked if asked.is_floating_point else None
        if given := list(tensors(self.arguments)):
            return next((each.dtype for each in reals(given)), None)
        return None if self.name in ("randint", "randperm") else torch.get_default_dtype()


@cache
def _written_names(kernel: Any) -> tuple[str, ...]:
    """Batch norm writes its running statistics without declaring it."""
    return tuple(
        each.name
        for each in kernel._schema.arguments
        if (each.alias_info and each.alias_info.is_write) or each.name.startswith("running_")
    )


def _as_float64(value: Any) -> Any:
    if isinstance(value, torch.dtype) and value.is_floating_point:
        return torch.float64
    if not reals(value):
        return value
    layout = torch.contiguous_format if is_dense(value) else torch.preserve_format
    return value.to(torch.float64, copy=True, memory_format=layout)


def _copy_of_integers(value: Any) -> Any:
    return value.clone() if isinstance(value, torch.Tensor) and not reals(value) else value


class FusedDropout(BaseException):
    """A kernel would draw a mask inside itself, where no other dtype can be given the same.

    It is no Exception, so that it passes the handlers that report a copy's failure.
    """


class LateDraw(BaseException):
    """A model that had drawn no random number did so in a step where no mode shared them."""


def seed_all(device: torch.device, *keys: int) -> None:
    """torch's, NumPy's and Python's global generators."""
    seed = zlib.crc32(repr(keys).encode())
    random.seed(seed)
    np.random.seed(seed)
    # torch.manual_seed would also reseed the devices that are not ours.
    generator_of(device).manual_seed(seed)
    torch.default_generator.manual_seed(seed)


def generator_of(device: torch.device) -> Any:
    if device.type == "cpu":
        return torch.default_generator
    module = getattr(torch, device.type)
    return module.default_generators[device.index or 0]


@contextmanager
def seeded(device: torch.device, *keys: int) -> Iterator[None]:
    """As `seed_all`, and it puts the generators back afterwards."""
    python_state, numpy_state = random.getstate(), np.random.get_state()
    with torch.random.fork_rng([] if device.type == "cpu" else [device], device_type=device.type):
        try:
            seed_all(device, *keys)
            yield
        finally:
            random.setstate(python_state)
            np.random.set_state(numpy_state)


def grouped_product(
    product: Callable[[Any, Any], Any], left: Any, right: Any, offs: Any, **rest: Any
) -> torch.Tensor:
    """torch's `grouped_mm`, which takes no float64, as a `product` for each group."""
    spans = [slice(*each) for each in itertools.pairwise([0, *offs.tolist()])]
    if right.ndim == 2:  # a weight's gradient, whose sums are cut into groups
        return torch.stack([product(left[:, each], right[each]) for each in spans])
    parts = [product(left[x], matrix) for x, matrix in zip(spans, right, strict=True)]
    return torch.cat([*parts, parts[0].new_zeros(len(left) - spans[-1].stop, right.shape[-1])])


@contextmanager
def unfused_dropout() -> Iterator[None]:
    """Attention and recurrent layers call the ordinary dropout, in place of their own."""
    was_enabled = torch.backends.cudnn.enabled
    try:
        torch.backends.cudnn.enabled = False
        with sdpa_kernel(SDPBackend.MATH):
            yield
    finally:
        torch.backends.cudnn.enabled = was_enabled


def draws(call: KernelCall) -> bool:
    """Whether the call draws. Attention and recurrent kernels are marked random, but may not be."""
    if not call.is_random:
        return False
    rates = {"dropout", "dropout_p"} & {each.name for each in call.kernel._schema.arguments}
    if any(call.arguments.get(name) for name in rates) and call.arguments.get("train", True):
        raise FusedDropout(call.name)
    return not rates


def draw(call: KernelCall) -> Any:
    """Draws in float64 and rounds: torch gives each dtype and layout numbers of its own."""
    dtype = call.real_dtype
    if dtype is None:
        return call.run()
    wide = call.in_float64()
    result = wide.run()
    for narrow, drawn in zip(call.written, wide.written, strict=True):
        narrow.copy_(drawn)
    originals = {id(x): narrow for x, narrow in zip(wide.written, call.written, strict=True)}
    result = _convert(result, lambda x: originals.get(id(x), x.to(dtype) if reals(x) else x))
    if call.name in ("rand", "rand_like", "uniform_") and call.arguments.get("to", 1) == 1:
        result.clamp_(max=1 - torch.finfo(dtype).eps / 2)  # rounding must not reach the open end
    return result
