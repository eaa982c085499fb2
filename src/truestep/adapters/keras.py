"""Subclasses of `keras.optimizers.Optimizer`, run through `apply` on Keras's current backend."""

import copy
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any, ClassVar

import keras
import numpy as np

from truestep.adapters.base import OptimizerTarget, Run, require_hardware_format
from truestep.adapters.binding import Binding, Names, bind
from truestep.adapters.inputs.actions import Inject, Start
from truestep.adapters.inputs.cases import FEATURES
from truestep.adapters.inputs.layouts import GuardedArray
from truestep.adapters.inputs.space import Space
from truestep.adapters.libraries import FactoryLibrary, get_library
from truestep.adapters.loading import Origin
from truestep.adapters.optimizers import Place, late_values, numbered, refusing, widest_dtype
from truestep.adapters.probed import ProbedRun, ProbedTarget
from truestep.adapters.transcript import Transcript, comment
from truestep.core.options import Options
from truestep.judge.arrays import Array, to_numpy
from truestep.judge.failure import REFUSALS, Refusal
from truestep.spec.optim.rule import Rule

_HAS_X64_MODE = hasattr(keras.config, "set_x64_mode")


class KerasLibrary(FactoryLibrary):
    name = "keras"
    optimizer_module = ("keras.optimizers", "keras.optimizers", "import keras")
    count_name = "iteration"
    state_names: ClassVar[Names] = {
        "momentum_buffer": "momentum",
        "sum": "accumulator",
        "exp_avg": "momentum",
        "exp_avg_sq": "velocity",
        "max_exp_avg_sq": "velocity_hat",
        "grad_avg": "average_gradient",
        "square_avg": "velocity",
    }

    def array(self, placed: GuardedArray) -> Any:
        """To be called within `_scope`."""
        return keras.ops.convert_to_tensor(placed.array.copy(), str(placed.array.dtype))

    def source(self, placed: GuardedArray) -> str:
        return f"tensor({get_library('numpy').source(placed)})"

    def imports(self) -> tuple[str, ...]:
        return ("import keras",)

    def preamble(self, dtypes: Collection[np.dtype[Any]]) -> Sequence[str]:
        return [
            "import os",
            f'os.environ.setdefault("KERAS_BACKEND", "{keras.config.backend()}")',
            *get_library("numpy").preamble(dtypes),
            *self.imports(),
            *(_lines_for_64_bits() if np.dtype(np.float64) in dtypes else []),
            "def tensor(array): return keras.ops.convert_to_tensor(array, str(array.dtype))",
        ]

    def own_targets(
        self, rule: Rule, settings: Options, renames: Names
    ) -> Mapping[str, OptimizerTarget | str]:
        binding = self._bind_own(self.optimizer(rule), rule, settings, renames)
        return {"": KerasTarget(binding, "", self.state_map(rule))}

    def users_target(
        self, origin: Origin, rule: Rule, settings: Options, renames: Names
    ) -> OptimizerTarget:
        return KerasTarget(bind(origin, rule, settings, renames, is_factory=True))


LIBRARY = KerasLibrary()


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
        self._binding, self._dtype = target.binding, str(widest_dtype(start))
        self._keywords = target.binding.all_keywords(start.groups[0].options)
        self.transcript = Transcript(LIBRARY)
        values = {f"w{index}": each for index, each in enumerate(start.params)}
        variables = (
            f"keras.Variable(${name}, dtype='{each.array.dtype}', name='{name}')"
            for name, each in values.items()
        )
        with _scope(self._dtype):
            self.transcript.prepare(f"params = [{', '.join(variables)}]", **values)
            with refusing(*REFUSALS):
                self._construct()
            self._build()

    def _construct(self) -> None:
        line = "optimizer = $target(**$options)"
        self.transcript.run(line, target=self._binding.origin, options=self._keywords)

    def _build(self) -> None:
        self.transcript.run("optimizer.build(params)")
        self._optimizer = self.transcript.names["optimizer"]
        self._find_variables()

    def _find_variables(self) -> None:
        every = self._optimizer.variables
        self._variables = dict(zip(numbered(_place(x.name) for x in every), every, strict=True))

    def _step(self, grads: Sequence[GuardedArray | None]) -> None:
        if all(each is None for each in grads):
            raise Refusal("Keras takes no step without a gradient")
        with _scope(self._dtype):
            self.transcript.run("optimizer.apply($grads, params)", grads=list(grads))
        self._find_variables()

    def params(self) -> list[Array]:
        return [to_numpy(each.value, "param") for each in self.transcript.names["params"]]

    def held(self, tensor: int, shared: bool = False) -> dict[Any, Array]:
        owner, every = None if shared else tensor, self._variables.items()
        return {name: to_numpy(x.value, name) for (at, name), x in every if at == owner}

    def inject(self, late: Inject) -> None:
        with _scope(self._dtype):
            for place, value in late_values(self._map, late, self._variables).items():
                line = f"{self._variable_source(place)}.assign($value)  # {comment(place[1])}"
                self.transcript.prepare(line, value=value)

    def set_rate(self, rate: float) -> None:
        with _scope(self._dtype):
            self.transcript.run("optimizer.learning_rate = $rate", rate=rate)

    def zero_params(self) -> None:
        with _scope(self._dtype):
            self.transcript.prepare("for p in params: p.assign(keras.ops.zeros(p.shape, p.dtype))")

    def group_settings(self) -> Mapping[str, Any]:
        return {**vars(self._optimizer), **self._keywords}

    def reloaded(self, space: Space) -> Run:
        """By the calls that Keras makes to save a model and to load it."""
        loaded, transcript = copy.copy(self), self.transcript
        with _scope(self._dtype):
            transcript.prepare("source, store = optimizer, {}")
            if _has_config(self._binding):
                transcript.run("optimizer = type(source).from_config(source.get_config())")
            else:
                loaded._construct()
            loaded._build()
            transcript.run("source.save_own_variables(store)")
            transcript.run("optimizer.load_own_variables(store)")
        return loaded

    def _param_source(self, tensor: int) -> str:
        return f"params[{tensor}].value"

    def _state_source(self, tensor: int, name: str | None) -> str:
        if (place := (tensor, self._map.buffers.get(str(name), ""))) in self._variables:
            return f"{self._variable_source(place)}.value"
        return "optimizer.variables"

    def _variable_source(self, place: Place) -> str:
        return f"optimizer.variables[{list(self._variables).index(place)}]"
