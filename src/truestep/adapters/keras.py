"""Subclasses of `keras.optimizers.Optimizer`, run through `apply` on Keras's current backend."""

import copy
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import keras
import numpy as np

from truestep.adapters.base import Run, require_hardware_format
from truestep.adapters.binding import Binding
from truestep.adapters.inputs.actions import Inject, Start
from truestep.adapters.inputs.cases import FEATURES
from truestep.adapters.inputs.layouts import GuardedArray
from truestep.adapters.inputs.space import Space
from truestep.adapters.optimizers import (
    Place,
    constructing,
    construction_source,
    late_values,
    numbered,
    widest_dtype,
)
from truestep.adapters.probed import ProbedRun, ProbedTarget, StateMap
from truestep.adapters.transcript import Script, numpy_imports, numpy_source
from truestep.adapters.watching import target_code
from truestep.judge.arrays import Array, to_numpy
from truestep.judge.failure import Failure, Refusal

_HAS_X64_MODE = hasattr(keras.config, "set_x64_mode")


@dataclass(frozen=True)
class KerasTarget(ProbedTarget):
    @property
    def offers(self) -> frozenset[str]:
        return frozenset(FEATURES) - {"layouts", "groups", "modes"}

    @property
    def window_argument(self) -> str | None:
        """A class that does not name the base's argument may still hand it on."""
        return self.binding.window_argument or "gradient_accumulation_steps"

    @property
    def notes(self) -> Sequence[str]:
        backend = keras.config.backend()
        return [f"Keras ran on {backend}; it has no layouts or groups, so none was tried"]

    def start(self, start: Start) -> ProbedRun:
        require_hardware_format(start.params[0], "Keras")
        return _KerasRun(self, start)

    def script(self, space: Space) -> Script:
        return _KerasScript(self)


@contextmanager
def _scope(dtype: str) -> Iterator[None]:
    """On the CPU, and for float64 with the settings that a user of it would make."""
    with ExitStack() as stack:
        stack.enter_context(keras.device("cpu:0"))
        if dtype == "float64":
            stack.callback(keras.config.set_floatx, keras.config.floatx())
            keras.config.set_floatx(dtype)
            _allow_64_bits(stack)
        yield


def _allow_64_bits(stack: ExitStack) -> None:
    if _HAS_X64_MODE:
        stack.callback(keras.config.set_x64_mode, keras.config.x64_mode())
    if keras.config.backend() == "jax":
        import jax

        if _HAS_X64_MODE:  # Keras switches this flag on, and never off
            flag = "jax_explicit_x64_dtypes"
            stack.callback(jax.config.update, flag, getattr(jax.config, flag))
        else:
            stack.enter_context(jax.enable_x64(True))
    if _HAS_X64_MODE:
        keras.config.set_x64_mode("explicit_x64")


def _lines_for_64_bits() -> list[str]:
    lines = ['keras.config.set_floatx("float64")']
    if _HAS_X64_MODE:
        return [*lines, 'keras.config.set_x64_mode("explicit_x64")']
    on_jax = ["import jax", 'jax.config.update("jax_enable_x64", True)']
    return [*lines, *on_jax] if keras.config.backend() == "jax" else lines


def _has_config(binding: Binding) -> bool:
    """A class with no `get_config` of its own does not claim to save its options."""
    return binding.origin.unwrapped.get_config is not keras.optimizers.Optimizer.get_config


def _place(name: str) -> Place:
    """Keras names a variable after the parameter that it was made for, as in "w3_momentum"."""
    match = re.fullmatch(r"w(\d+)_(.*)", name)
    return (int(match[1]), match[2]) if match else (None, name)


class _KerasRun(ProbedRun):
    def __init__(self, target: KerasTarget, start: Start) -> None:
        super().__init__(target.state_map)
        self._binding, self._keywords = (
            target.binding,
            target.binding.all_keywords(start.groups[0].options),
        )
        self._dtype = str(widest_dtype(start))
        with _scope(self._dtype):
            self._params = [
                keras.Variable(
                    self._tensor(each.array), dtype=str(each.array.dtype), name=f"w{index}"
                )
                for index, each in enumerate(start.params)
            ]
            with constructing():
                self._optimizer = self._binding.origin.value(**self._keywords)
            self._build()

    def _build(self) -> None:
        with target_code():
            self._optimizer.build(self._params)
        self._find_variables()

    def _find_variables(self) -> None:
        every = self._optimizer.variables
        self.variables = dict(zip(numbered(_place(x.name) for x in every), every, strict=True))

    def _tensor(self, array: Array) -> Any:
        return keras.ops.convert_to_tensor(array.copy(), str(array.dtype))

    def _step(self, grads: Sequence[GuardedArray | None]) -> None:
        if all(each is None for each in grads):
            raise Refusal("Keras takes no step without a gradient")
        with _scope(self._dtype):
            given = [None if each is None else self._tensor(each.array) for each in grads]
            with target_code():
                self._optimizer.apply(given, self._params)
        self._find_variables()

    def params(self) -> list[Array]:
        return [to_numpy(each.value, "param") for each in self._params]

    def held(self, tensor: int, shared: bool = False) -> dict[Any, Array]:
        owner, every = None if shared else tensor, self.variables.items()
        return {name: to_numpy(x.value, name) for (at, name), x in every if at == owner}

    def inject(self, late: Inject) -> None:
        for place, value in late_values(self._map, late, self.variables).items():
            with _scope(self._dtype):
                new = self._tensor(value.array) if isinstance(value, GuardedArray) else value
                self.variables[place].assign(new)

    def set_rate(self, rate: float) -> None:
        with _scope(self._dtype), target_code():
            self._optimizer.learning_rate = rate

    def zero_params(self) -> None:
        with _scope(self._dtype):
            for each in self._params:
                each.assign(self._tensor(np.zeros(each.shape, each.dtype)))

    def group_settings(self) -> Mapping[str, Any]:
        return {**vars(self._optimizer), **self._keywords}

    def reloaded(self, space: Space) -> Run:
        """By the calls that Keras makes to save a model and to load it."""
        loaded, saved = copy.copy(self), self._optimizer
        store: dict[str, Any] = {}
        with _scope(self._dtype):
            with target_code():
                if _has_config(self._binding):
                    loaded._optimizer = type(saved).from_config(saved.get_config())
                else:
                    loaded._optimizer = self._binding.origin.value(**self._keywords)
            loaded._build()
            with target_code():
                saved.save_own_variables(store)
                loaded._optimizer.load_own_variables(store)
        return loaded


class _KerasScript(Script):
    def __init__(self, target: KerasTarget) -> None:
        self._target, self._map = target, target.state_map or StateMap({}, None)

    def start(self, start: Start) -> list[str]:
        binding, dtype = self._target.binding, str(widest_dtype(start))
        self._construction = construction_source(
            binding, binding.all_keywords(start.groups[0].options)
        )
        try:
            self._places = list(_KerasRun(self._target, start).variables)
        except Failure:
            self._places = []  # the script raises at the same place
        imports = [*numpy_imports(*start.params), "import keras", *binding.origin.imports]
        params = (
            f"keras.Variable(tensor({numpy_source(each)}), "
            f"dtype='{each.array.dtype}', name='w{index}')"
            for index, each in enumerate(start.params)
        )
        return [
            "import os",
            f'os.environ.setdefault("KERAS_BACKEND", "{keras.config.backend()}")',
            *dict.fromkeys(imports),
            *(_lines_for_64_bits() if dtype == "float64" else []),
            "def tensor(array): return keras.ops.convert_to_tensor(array, str(array.dtype))",
            f"weights = [{', '.join(params)}]",
            "params = [w.value for w in weights]",
            f"optimizer = {self._construction}",
            "optimizer.build(weights)",
        ]

    def step(self, grads: Sequence[GuardedArray | None]) -> list[str]:
        texts = ("None" if each is None else f"tensor({numpy_source(each)})" for each in grads)
        call = f"optimizer.apply([{', '.join(texts)}], weights)"
        return [call, "params = [w.value for w in weights]"]

    def inject(self, late: Inject) -> list[str]:
        return [
            f"{self._variable(place)}.assign("
            f"{f'tensor({numpy_source(x)})' if isinstance(x, GuardedArray) else x})  # {place[1]}"
            for place, x in late_values(self._map, late, self._places).items()
        ]

    def set_rate(self, rate: float) -> list[str]:
        return [f"optimizer.learning_rate = {rate}"]

    def zero_params(self) -> list[str]:
        return ["for w in weights: w.assign(keras.ops.zeros_like(w.value))"]

    def reload(self) -> list[str]:
        from_config = "type(optimizer).from_config(optimizer.get_config())"
        rebuilt = from_config if _has_config(self._target.binding) else self._construction
        return [
            "store = {}",
            "optimizer.save_own_variables(store)",
            f"optimizer = {rebuilt}",
            "optimizer.build(weights)",
            "optimizer.load_own_variables(store)",
        ]

    def state(self, tensor: int, name: str | None) -> str:
        place = (tensor, self._map.buffers.get(str(name), ""))
        return f"{self._variable(place)}.value" if place in self._places else "optimizer.variables"

    def _variable(self, place: Place) -> str:
        return f"optimizer.variables[{self._places.index(place)}]"
