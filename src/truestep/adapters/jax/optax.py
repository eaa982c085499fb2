"""Functions that return an optax `GradientTransformation`, run on the CPU under `jax.jit`."""

import inspect
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import lru_cache
from typing import Any, Self

import jax
import numpy as np
import optax

from truestep.adapters.base import require_hardware_format
from truestep.adapters.inputs.actions import Inject, Start
from truestep.adapters.inputs.layouts import GuardedArray
from truestep.adapters.inputs.space import Space
from truestep.adapters.jax import has_x64, jitted, on_cpu, x64_lines
from truestep.adapters.optimizers import (
    Place,
    constructing,
    construction_source,
    late_values,
    numbered,
    refusing,
    widest_dtype,
)
from truestep.adapters.probed import ProbedRun, ProbedTarget, StateMap
from truestep.adapters.transcript import Script, jax_source, keywords_source
from truestep.adapters.watching import target_code
from truestep.judge.arrays import Array, same_values
from truestep.judge.failure import Failure, Refusal

_MOST_COMPILED = 64


@dataclass(frozen=True)
class OptaxTarget(ProbedTarget):
    is_optax_itself: bool = False
    multi_steps: int = 1  # above 1, it is wrapped in optax.MultiSteps
    # Shared with the copies of this target that are held to other rules.
    _built: dict[str, "_Optimizer"] = field(default_factory=dict, compare=False, repr=False)

    @property
    def offers(self) -> frozenset[str]:
        return frozenset({"rate-changes", "late-states", "mixed-dtypes", "accumulation"})

    @property
    def notes(self) -> Sequence[str]:
        notes = ["optax has no layouts, groups, absent gradients or loading, so none was tried"]
        if most := self.most_generated:
            notes.append(f"each case compiles, so only {most} generated ones follow the fixed ones")
        return notes

    @property
    def most_generated(self) -> int | None:
        return 8 if self.is_optax_itself else None

    def accumulating(self, window: int) -> Self | None:
        if self.is_optax_itself:
            return replace(self, multi_steps=window)
        return super().accumulating(window)

    def start(self, start: Start) -> ProbedRun:
        require_hardware_format(start.params[0], "jax")
        return _OptaxRun(self, start)

    def script(self, space: Space) -> Script:
        return _OptaxScript(self)

    def keywords(self, start: Start) -> dict[str, Any]:
        keywords = self.binding.all_keywords(start.groups[0].options)
        if self.is_optax_itself and keywords.get("momentum") == 0:
            keywords["momentum"] = None  # as users leave it; a zero would still keep a trace
        return keywords

    def build(self, keywords: Mapping[str, Any], dtype: np.dtype[Any]) -> "_Optimizer":
        """The latest are kept, and with them their compiled steps."""
        key = repr(
            (id(self.binding.origin.value), keywords, dtype, has_x64(dtype), self.multi_steps)
        )
        built = self._built.pop(key, None) or _Optimizer(self, keywords, dtype)
        self._built[key] = built
        if len(self._built) > _MOST_COMPILED:
            del self._built[next(iter(self._built))]
        return built


class _Optimizer:
    """One transformation, and the training step that a user would write around it."""

    def __init__(self, target: OptaxTarget, keywords: Mapping[str, Any], dtype: Any) -> None:
        with on_cpu(dtype):
            with constructing():
                self._transformation = target.binding.origin.value(**keywords)
            if target.multi_steps > 1:
                self._transformation = optax.MultiSteps(
                    self._transformation, target.multi_steps, **_accumulator(dtype)
                )
            # optax turns an ε down only when it sees the state's dtype, in the update.
            with refusing(AssertionError, ValueError):
                self.is_jitted = self._can_be_traced(_tree([np.ones((2, 3), dtype)]))
        self.step = jitted(self._step) if self.is_jitted else self._step

    def init(self, params: Mapping[str, Any]) -> Any:
        return self._transformation.init(params)

    def _step(self, params: Any, grads: Any, state: Any) -> tuple[Any, Any]:
        updates, state = self._transformation.update(grads, state, params)
        return optax.apply_updates(params, updates), state

    def _can_be_traced(self, params: Mapping[str, Any]) -> bool:
        try:
            jax.eval_shape(self._step, params, params, self.init(jax.device_put(params)))
        except (jax.errors.JAXTypeError, jax.errors.JAXIndexError):
            return False
        return True


def _accumulator(dtype: Any) -> dict[str, str]:
    """What a user of float64 tells MultiSteps, which otherwise keeps its mean in float32."""
    can_be_told = "accumulator_dtype" in inspect.signature(optax.MultiSteps).parameters
    return {"accumulator_dtype": "float64"} if can_be_told and dtype.itemsize == 8 else {}


def _tree(arrays: Sequence[Any]) -> dict[str, Any]:
    """Named as a model's parameters are, so that each one's state can be told by its path."""
    return {f"w{index}": each for index, each in enumerate(arrays)}


@lru_cache(maxsize=64)
def _paths(structure: Any, tensors: int) -> dict[Place, str]:
    """Each leaf's path, in order. Its name leaves out its position in a chain, which may vary."""
    indices = _tree(range(tensors))
    outline = structure.unflatten(range(structure.num_leaves))
    paths = [path for path, _ in jax.tree_util.tree_leaves_with_path(outline)]
    places = []
    for path in paths:
        words = [getattr(each, "name", getattr(each, "key", None)) for each in path]
        names = [each for each in words if isinstance(each, str) and each not in indices]
        tensor = next((indices[each] for each in words if each in indices), None)
        places.append((tensor, names[-1] if names else "leaf"))
    return dict(zip(numbered(places), map(jax.tree_util.keystr, paths), strict=True))


def _as_numpy(leaf: Any) -> Array:
    is_key = isinstance(leaf, jax.Array) and jax.numpy.issubdtype(leaf.dtype, jax.dtypes.prng_key)
    return np.asarray(jax.random.key_data(leaf) if is_key else leaf)


class _OptaxRun(ProbedRun):
    def __init__(self, target: OptaxTarget, start: Start) -> None:
        super().__init__(target.state_map)
        self._target, self._keywords = target, target.keywords(start)
        self._dtype = widest_dtype(start)
        self._optimizer = target.build(self._keywords, self._dtype)
        with on_cpu(self._dtype):
            self._params = self._on_device([each.array for each in start.params])
            with target_code():
                self._keep(self._optimizer.init(self._params))

    def _on_device(self, arrays: Sequence[Array]) -> Any:
        return _tree(jax.device_put([each.copy() for each in arrays]))

    def _keep(self, state: Any) -> None:
        self._state_tree = state
        self._structure: Any = jax.tree.structure(state)
        leaves = jax.tree.leaves(state)
        self._leaves = dict(zip(_paths(self._structure, len(self._params)), leaves, strict=True))

    def _step(self, grads: Sequence[GuardedArray | None]) -> None:
        with on_cpu(self._dtype):
            given = self._on_device([each.array for each in grads if each is not None])
            with target_code():
                result = self._optimizer.step(self._params, given, self._state_tree)
                self._params, state = jax.block_until_ready(result)  # type: ignore[no-untyped-call]
        self._keep(state)

    def params(self) -> list[Array]:
        return [np.asarray(self._params[name]) for name in _tree(range(len(self._params)))]

    def held(self, tensor: int, shared: bool = False) -> dict[Any, Array]:
        owner = None if shared else tensor
        every = ((name, _as_numpy(x)) for (at, name), x in self._leaves.items() if at == owner)
        return {name: each for name, each in every if each.dtype.kind not in "OSU"}

    def inject(self, late: Inject) -> None:
        leaves = dict(self._leaves)
        for place, value in late_values(self._map, late, leaves).items():
            values = np.array(value.array if isinstance(value, GuardedArray) else value)
            with on_cpu(self._dtype):
                leaves[place] = jax.device_put(values.astype(jax.numpy.result_type(leaves[place])))
        self._keep(self._structure.unflatten(leaves.values()))

    def set_rate(self, rate: float) -> None:
        """The state goes on under a new transformation, but for a rate that is kept in it."""
        self._keywords |= self._target.binding.keywords({"lr": rate})
        old, self._optimizer = self._optimizer, self._target.build(self._keywords, self._dtype)

        def kept(now: Any, old: Any, new: Any) -> Any:
            return now if same_values(_as_numpy(old), _as_numpy(new)) else new

        with on_cpu(self._dtype), target_code():
            fresh = [each.init(self._params) for each in (old, self._optimizer)]
        if any(jax.tree.structure(each) != self._structure for each in fresh):
            raise Refusal("the form of its state changes, so its rate cannot be changed")
        self._keep(jax.tree.map(kept, self._state_tree, *fresh))

    def zero_params(self) -> None:
        with on_cpu(self._dtype):
            self._params = self._on_device([np.zeros_like(each) for each in self.params()])

    def group_settings(self) -> Mapping[str, Any]:
        return self._keywords


class _OptaxScript(Script):
    def __init__(self, target: OptaxTarget) -> None:
        self._target, self._map = target, target.state_map or StateMap({}, None)

    def start(self, start: Start) -> list[str]:
        self._keywords, dtype = self._target.keywords(start), widest_dtype(start)
        self._jit, self._paths, self._accumulator = "jax.jit", {}, _accumulator(dtype)
        try:
            built = self._target.build(self._keywords, dtype)
            with on_cpu(dtype), target_code():
                state = built.init(jax.device_put(_tree([each.array for each in start.params])))
            self._jit = "jax.jit" if built.is_jitted else ""
            self._paths = _paths(jax.tree.structure(state), len(start.params))
        except Failure:
            pass  # the script raises at the same place
        imports = ["import jax", "import jax.numpy as jnp", "import optax"]
        return [
            *dict.fromkeys([*imports, *self._target.binding.origin.imports]),
            *x64_lines(dtype),
            'def tree(arrays): return {f"w{i}": x for i, x in enumerate(arrays)}',
            "def take_step(params, grads, state):",
            "    updates, state = optimizer.update(tree(grads), state, tree(params))",
            "    return optax.apply_updates(params, [updates[w] for w in tree(params)]), state",
            f"params = [{', '.join(map(jax_source, start.params))}]",
            self._construction(),
            "state = optimizer.init(tree(params))",
        ]

    def _construction(self) -> str:
        made = construction_source(self._target.binding, self._keywords)
        if (window := self._target.multi_steps) > 1:
            made = f"optax.MultiSteps({made}, {window}{keywords_source(self._accumulator)})"
        return f"optimizer = {made}"

    def step(self, grads: Sequence[GuardedArray | None]) -> list[str]:
        texts = ", ".join(jax_source(each) for each in grads if each is not None)
        # A new lambda, since jax would reuse code that was compiled for an earlier rate.
        call = f"{self._jit}(lambda *x: take_step(*x))" if self._jit else "take_step"
        return [f"params, state = {call}(params, [{texts}], state)"]

    def inject(self, late: Inject) -> list[str]:
        values = (
            f"{self._paths[place]!r}: {jax_source(x) if isinstance(x, GuardedArray) else x}"
            for place, x in late_values(self._map, late, self._paths).items()
        )
        return [
            f"late = {{{', '.join(values)}}}",
            "def setting(path, x):",
            "    return jnp.array(late.get(jax.tree_util.keystr(path), x), jnp.result_type(x))",
            "state = jax.tree_util.tree_map_with_path(setting, state)",
        ]

    def set_rate(self, rate: float) -> list[str]:
        self._keywords |= self._target.binding.keywords({"lr": rate})
        return [
            "old = optimizer.init(tree(params))",
            self._construction(),
            "def kept(now, old, new): return now if jnp.all(old == new) else new",
            "state = jax.tree.map(kept, state, old, optimizer.init(tree(params)))",
        ]

    def zero_params(self) -> list[str]:
        return ["params = [jnp.zeros_like(p) for p in params]"]

    def state(self, tensor: int, name: str | None) -> str:
        return "state" + ("" if name is None else self._paths[tensor, self._map.buffers[name]])
