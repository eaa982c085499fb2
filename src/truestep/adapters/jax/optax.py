"""Functions that return an optax `GradientTransformation`, run on the CPU under `jax.jit`."""

import inspect
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import lru_cache, partial
from typing import Any, ClassVar, Self

import jax
import numpy as np
import optax

from truestep.adapters.base import OptimizerTarget, require_hardware_format
from truestep.adapters.binding import Names, bind
from truestep.adapters.inputs.actions import Inject, Start
from truestep.adapters.inputs.layouts import GuardedArray, place
from truestep.adapters.jax import JaxLibrary, awaited, has_x64, on_cpu
from truestep.adapters.libraries import FactoryLibrary
from truestep.adapters.loading import Origin
from truestep.adapters.optimizers import Place, late_values, numbered, refusing, widest_dtype
from truestep.adapters.probed import ProbedRun, ProbedTarget
from truestep.adapters.transcript import Transcript, comment
from truestep.core.options import Options
from truestep.judge.arrays import Array, same_values
from truestep.judge.failure import REFUSALS, Failure, Refusal
from truestep.spec.optim.rule import Rule

_MOST_COMPILED = 64
_HELPERS = (
    "import optax",
    "from functools import partial",
    # Named as a model's parameters are, so that each one's state can be told by its path.
    'def tree(arrays): return {f"w{i}": x for i, x in enumerate(arrays)}',
    "def take_step(optimizer, params, grads, state):\n"
    "    updates, state = optimizer.update(grads, state, params)\n"
    "    return optax.apply_updates(params, updates), state",
)


class OptaxLibrary(FactoryLibrary, JaxLibrary):
    name, has_ops = "optax", False
    optimizer_module = ("optax", "optax", "import optax")
    submodules = ("contrib",)
    count_name = "count"
    state_names: ClassVar[Names] = {
        "momentum_buffer": "trace",
        "sum": "sum_of_squares",
        "exp_avg": "mu",
        "exp_avg_sq": "nu",
        "max_exp_avg_sq": "nu_max",
        "grad_avg": "mu",
        "square_avg": "nu",
    }

    def argument_names(self, rule: Rule) -> list[str]:
        return [*super().argument_names(rule), *["amsgrad"] * (rule.name == "adam")]

    def own_targets(
        self, rule: Rule, settings: Options, renames: Names
    ) -> Mapping[str, OptimizerTarget | str]:
        paths = {"": (self.optimizer(rule), settings)}
        if rule.name == "adam":  # AMSGrad is a factory of its own
            wanted = rule.options.option("amsgrad").read("amsgrad", settings.get("amsgrad", False))
            paths = {} if wanted else paths
            if wanted or "amsgrad" not in settings:
                paths["amsgrad"] = (self.member("amsgrad"), {**settings, "amsgrad": True})
        state = self.state_map(rule)
        return {
            path: OptaxTarget(self._bind_own(origin, rule, held, renames), path, state, True)
            for path, (origin, held) in paths.items()
        }

    def users_target(
        self, origin: Origin, rule: Rule, settings: Options, renames: Names
    ) -> OptimizerTarget:
        return OptaxTarget(bind(origin, rule, settings, renames, is_factory=True))


LIBRARY = OptaxLibrary()


@dataclass(frozen=True)
class OptaxTarget(ProbedTarget):
    is_optax_itself: bool = False
    multi_steps: int = 1  # above 1, it is wrapped in optax.MultiSteps
    # The latest transformations, each with its step and whether that is compiled. The copies of
    # this target that are held to other rules share them.
    built: dict[str, tuple[Any, Any, bool]] = field(default_factory=dict, compare=False, repr=False)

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

    def keywords(self, start: Start) -> dict[str, Any]:
        keywords = self.binding.all_keywords(start.groups[0].options)
        if self.is_optax_itself and keywords.get("momentum") == 0:
            keywords["momentum"] = None  # as users leave it; a zero would still keep a trace
        return keywords


class _OptaxRun(ProbedRun):
    def __init__(self, target: OptaxTarget, start: Start) -> None:
        super().__init__(target.state_map)
        self._target, self._keywords = target, target.keywords(start)
        self._dtype, self._tensors = widest_dtype(start), len(start.params)
        self.transcript = Transcript(LIBRARY)
        self.transcript.include(*_HELPERS)
        with on_cpu(self._dtype):
            self.transcript.prepare("params = tree($params)", params=start.params)
            self._build()
            self.transcript.run("state = optimizer.init(params)")

    def _build(self) -> None:
        """Defines `optimizer` and `train_step`. Those of an earlier run need not compile again."""
        transcript, target, dtype = self.transcript, self._target, self._dtype
        origin, window, names = target.binding.origin, target.multi_steps, transcript.names
        key = repr((id(origin.value), self._keywords, dtype, has_x64(dtype), window))
        built = target.built.pop(key, None)
        play = transcript.write if built else transcript.run
        with refusing(*REFUSALS):
            play("optimizer = $target(**$options)", target=origin, options=self._keywords)
        if window > 1:
            line = f"optimizer = optax.MultiSteps(optimizer, {window}, **$options)"
            play(line, options=_accumulator(dtype))
        if built is None:
            step, jit = partial(names["take_step"], names["optimizer"]), self._can_be_traced()
            built = names["optimizer"], awaited(step, jit), jit
        names["optimizer"], names["train_step"], jit = target.built[key] = built
        text = "partial(take_step, optimizer)"
        transcript.write(f"train_step = jax.jit({text})" if jit else f"train_step = {text}")
        if len(target.built) > _MOST_COMPILED:
            del target.built[next(iter(target.built))]

    def _can_be_traced(self) -> bool:
        arguments = "tree($ones), tree($ones), optimizer.init(tree($ones))"
        line = f"jax.eval_shape(partial(take_step, optimizer), {arguments})"
        try:
            # optax turns an ε down only when it sees the state's dtype, in the update.
            with refusing(AssertionError, ValueError):
                self.transcript.evaluate(line, ones=[place(np.ones((2, 3), self._dtype))])
        except Failure as failure:
            if isinstance(failure.__cause__, jax.errors.JAXTypeError | jax.errors.JAXIndexError):
                return False
            raise
        return True

    def _step(self, grads: Sequence[GuardedArray | None]) -> None:
        with on_cpu(self._dtype):
            line = "params, state = train_step(params, tree($grads), state)"
            self.transcript.run(line, grads=[each for each in grads if each is not None])

    def params(self) -> list[Array]:
        params = self.transcript.names["params"]
        return [np.asarray(params[f"w{index}"]) for index in range(self._tensors)]

    def _paths(self) -> dict[Place, str]:
        return _paths(jax.tree.structure(self.transcript.names["state"]), self._tensors)

    def _leaves(self) -> dict[Place, Any]:
        leaves, structure = jax.tree.flatten(self.transcript.names["state"])
        return dict(zip(_paths(structure, self._tensors), leaves, strict=True))

    def held(self, tensor: int, shared: bool = False) -> dict[Any, Array]:
        owner = None if shared else tensor
        every = ((name, _as_numpy(x)) for (at, name), x in self._leaves().items() if at == owner)
        return {name: each for name, each in every if each.dtype.kind not in "OSU"}

    def inject(self, late: Inject) -> None:
        leaves, new = self._leaves(), {}
        with on_cpu(self._dtype):
            for where, value in late_values(self._map, late, leaves).items():
                values = np.array(value.array if isinstance(value, GuardedArray) else value)
                new[where] = place(values.astype(jax.numpy.result_type(leaves[where])))
            self._replace(new)

    def _replace(self, leaves: Mapping[Place, GuardedArray | None]) -> None:
        """Sets leaves of the state. None stands for what a fresh state has."""
        transcript = self.transcript
        transcript.prepare("leaves, structure = jax.tree.flatten(state)")
        for at, (where, path) in enumerate(self._paths().items()):
            if where in leaves:
                value = (
                    "$leaf" if leaves[where] else f"jax.tree.leaves(optimizer.init(params))[{at}]"
                )
                transcript.run(
                    f"leaves[{at}] = {value}  # state{comment(path)}", leaf=leaves[where]
                )
        transcript.prepare("state = structure.unflatten(leaves)")

    def set_rate(self, rate: float) -> None:
        """The state goes on under a new transformation, but for a rate that is kept in it."""
        self._keywords |= self._target.binding.keywords({"lr": rate})
        with on_cpu(self._dtype):
            old = self.transcript.evaluate("optimizer.init(params)")
            self._build()
            new = self.transcript.evaluate("optimizer.init(params)")
            structure: Any = jax.tree.structure(self.transcript.names["state"])
            if any(jax.tree.structure(each) != structure for each in (old, new)):
                raise Refusal("the form of its state changes, so its rate cannot be changed")
            every = zip(self._paths(), jax.tree.leaves(old), jax.tree.leaves(new), strict=True)
            if changed := [at for at, *pair in every if not same_values(*map(_as_numpy, pair))]:
                self._replace(dict.fromkeys(changed))

    def zero_params(self) -> None:
        zeros = [place(np.zeros_like(each)) for each in self.params()]
        with on_cpu(self._dtype):
            self.transcript.prepare("params = tree($zeros)", zeros=zeros)

    def group_settings(self) -> Mapping[str, Any]:
        return self._keywords

    def _param_source(self, tensor: int) -> str:
        return f"params['w{tensor}']"

    def _state_source(self, tensor: int, name: str | None) -> str:
        return "state" + ("" if name is None else self._paths()[tensor, self._map.buffers[name]])


def _accumulator(dtype: Any) -> dict[str, str]:
    """What a user of float64 tells MultiSteps, which otherwise keeps its mean in float32."""
    can_be_told = "accumulator_dtype" in inspect.signature(optax.MultiSteps).parameters
    return {"accumulator_dtype": "float64"} if can_be_told and dtype.itemsize == 8 else {}


@lru_cache(maxsize=64)
def _paths(structure: Any, tensors: int) -> dict[Place, str]:
    """Each leaf's path, in order. Its name leaves out its position in a chain, which may vary."""
    indices = {f"w{index}": index for index in range(tensors)}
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
