"""Finds a rule's optimizer in each library by the rule's name, and tells a user's by its kind."""

import importlib
from collections.abc import Mapping
from dataclasses import replace
from functools import cache, cached_property
from typing import Any

from truestep.adapters.base import OptimizerTarget
from truestep.adapters.binding import Binding, bind, named, signature_of
from truestep.adapters.devices import require_cpu
from truestep.adapters.loading import Origin, import_keras, is_subclass, require_installed
from truestep.adapters.numpy.optimizers import FunctionTarget, ImplTarget
from truestep.adapters.optimizers import bind_factory, factory_signature
from truestep.adapters.probed import Count, StateMap
from truestep.adapters.watching import Phase, timed
from truestep.core.errors import UsageError, unknown
from truestep.core.options import Options
from truestep.spec.optim import RULES, get_rule
from truestep.spec.optim.rule import Rule

Renames = Mapping[str, str]

_HOMES = {
    "numpy": ("truestep.impl.optim", "optim", "from truestep.impl import optim"),
    "torch": ("torch.optim", "torch.optim", "import torch"),
    "optax": ("optax", "optax", "import optax"),
    "keras": ("keras.optimizers", "keras.optimizers", "import keras"),
}
_STATE_NAMES = {
    "optax": {
        "exp_avg": "mu",
        "exp_avg_sq": "nu",
        "max_exp_avg_sq": "nu_max",
        "momentum_buffer": "trace",
        "sum": "sum_of_squares",
        "square_avg": "nu",
        "grad_avg": "mu",
    },
    "keras": {
        "exp_avg": "momentum",
        "exp_avg_sq": "velocity",
        "max_exp_avg_sq": "velocity_hat",
        "momentum_buffer": "momentum",
        "sum": "accumulator",
        "square_avg": "velocity",
        "grad_avg": "average_gradient",
    },
}


class Library:
    def __init__(self, name: str) -> None:
        self.name = name

    @cached_property
    def optimizers(self) -> dict[str, Origin]:
        """Its optimizer for each rule that it has, by the rule's title."""
        if self.name not in _HOMES:
            return {}
        home, prefix, line = _HOMES[self.name]
        module, found = importlib.import_module(home), {}
        spelled = {_plain(x): x for x in dir(module) if callable(getattr(module, x))}
        for rule in RULES:
            own = in_own_dialect(self.name, rule)
            for key in sorted((x for x in spelled if x.endswith(_plain(rule))), key=len):
                dialect, name = key.removesuffix(_plain(rule)), spelled[key]
                title = f"{rule}@{dialect}" if dialect else own
                if _is_rule(title) and (own != rule or self.name == "numpy"):
                    origin = Origin(getattr(module, name), f"{prefix}.{name}", (line,))
                    found[get_rule(title).title] = origin
        return found

    def optimizer(self, rule: Rule) -> Origin | None:
        """That for the rule's dialect, or else the first for the rule."""
        alike = (x for title, x in self.optimizers.items() if get_rule(title).name == rule.name)
        return self.optimizers.get(rule.title.partition("+")[0]) or next(alike, None)

    def state_map(self, rule: Rule) -> StateMap | None:
        """Where its own optimizer keeps the rule's state. None if that is left to probing."""
        if self.name == "torch":
            return StateMap({each: each for each in rule.buffers}, Count("step"))
        names = _STATE_NAMES[self.name]
        if any(each not in names for each in rule.buffers):
            return None
        count = Count("count" if self.name == "optax" else "iteration", shared=True)
        return StateMap({each: names[each] for each in rule.buffers}, count)


@cache
def get_library(name: str) -> Library:
    import_keras() if name == "keras" else require_installed(name, f"the {name} target")
    return Library(name)


def _plain(name: str) -> str:
    return name.replace("_", "").lower()


def _is_rule(title: str) -> bool:
    try:
        get_rule(title)
    except UsageError:
        return False
    return True


def in_own_dialect(library: str, name: Any) -> Any:
    """A library is held to its own dialect of a rule, unless one is named."""
    is_plain = isinstance(name, str) and name in RULES
    return f"{name}@{library}" if is_plain and _is_rule(f"{name}@{library}") else name


def library_targets(
    library: str, rule: Rule, settings: Options, renames: Renames
) -> list[OptimizerTarget]:
    own, known = get_library(library), library_arguments(library, rule)
    origin, found = own.optimizer(rule), own.state_map(rule)
    assert origin
    if library == "keras":
        from truestep.adapters.keras import KerasTarget

        return [KerasTarget(_bind_own(origin, known, rule, settings, renames), "", found)]
    from truestep.adapters.jax.optax import OptaxTarget

    paths = [("", origin, settings)]
    if rule.name == "adam":  # AMSGrad is a factory of its own
        wanted = rule.options.option("amsgrad").read("amsgrad", settings.get("amsgrad", False))
        paths = paths * (not wanted)
        if wanted or "amsgrad" not in settings:
            factory = Origin(
                importlib.import_module("optax").amsgrad, "optax.amsgrad", origin.imports
            )
            paths.append(("amsgrad", factory, {**settings, "amsgrad": True}))
    return [
        OptaxTarget(
            _bind_own(factory, known, rule, held, renames), path, found, is_optax_itself=True
        )
        for path, factory, held in paths
    ]


def library_arguments(library: str, rule: Rule) -> list[str]:
    """What the library's optimizer takes, under its names and under the rule's."""
    origin = get_library(library).optimizer(rule)
    assert origin
    names = list(named(factory_signature(origin)))
    names += bind_factory(origin, rule, {}, {}).arguments
    return [*names, "amsgrad"] if (library, rule.name) == ("optax", "adam") else names


def _bind_own(
    origin: Origin, known: list[str], rule: Rule, settings: Options, renames: Renames
) -> Binding:
    binding = bind_factory(origin, rule, settings, renames)
    # Keras's `**kwargs` only serve to turn a name down, and a library has no option built in.
    unpassed = [name for name in binding.fixed if name not in binding.arguments]
    for name in (*binding.extra, *binding.keywords(binding.fixed), *unpassed):
        if name not in known:
            raise unknown(f"option of {origin.name}", name, known)
    return replace(binding, advice=None)


# A step function's first three arguments have none of these names, and a factory's are likely to.
_OPTION_WORDS = ("lr", "rate", "step_size", "beta", "b1", "b2", "eps", "decay", "momentum")


def users_optimizer(
    origin: Origin, rule: Rule, settings: Options, renames: Renames
) -> OptimizerTarget:
    arguments = (origin, rule, settings, renames)
    if is_subclass(origin.unwrapped, "torch.optim", "Optimizer"):
        from truestep.adapters.torch.optimizers import TorchTarget, with_habits

        return with_habits(TorchTarget(bind(*arguments)))
    if is_subclass(origin.unwrapped, "truestep.impl.optim", "Optimizer"):
        return ImplTarget(bind(*arguments))
    if is_subclass(origin.unwrapped, "keras.optimizers", "Optimizer"):
        require_cpu("keras")
        from truestep.adapters.keras import KerasTarget

        return KerasTarget(bind_factory(*arguments))
    if origin.is_class:
        bases = "torch.optim.Optimizer or keras.optimizers.Optimizer"
        raise UsageError(f"the class {origin.name} must be a subclass of {bases}")
    if is_optax_factory(origin):
        require_cpu("optax")
        require_installed("optax", f"the factory {origin.name}")
        from truestep.adapters.jax.optax import OptaxTarget

        return OptaxTarget(bind_factory(*arguments))
    return FunctionTarget(bind(*arguments))


def is_optax_factory(origin: Origin) -> bool:
    """Found by a call, which a function that reads like `step(param, grad, state)` is spared."""
    if origin.is_class or (signature := signature_of(origin.value)) is None:
        return False
    needed = [x for x in named(signature).values() if x.default is x.empty]
    first = [each.name for each in needed if each.kind is not each.KEYWORD_ONLY][:3]
    if len(first) == 3 and not any(word in name for name in first for word in _OPTION_WORDS):
        return False
    options = {x.name: (0.5, 0.5) if x.name == "betas" else 0.5 for x in needed}
    try:
        with timed(Phase.CALL):
            made = origin.value(**options)
    except (Exception, SystemExit):
        # It may only have turned these values down.
        return "optax" in getattr(getattr(origin.unwrapped, "__code__", None), "co_names", ())
    return all(callable(getattr(made, name, None)) for name in ("init", "update"))
