"""optax's and Keras's own optimizers as targets."""

from collections.abc import Mapping
from dataclasses import replace

from truestep.adapters.base import OptimizerTarget
from truestep.adapters.binding import Binding
from truestep.adapters.factories import bind_factory, factory_signature
from truestep.adapters.keras_import import import_keras
from truestep.adapters.loading import require_installed
from truestep.adapters.origin import Origin
from truestep.adapters.probed import Count, StateMap
from truestep.adapters.signatures import named
from truestep.core.errors import unknown
from truestep.core.options import Options
from truestep.spec.optim import get_rule
from truestep.spec.optim.rule import Rule

Renames = Mapping[str, str]

# For each rule that a library has: what builds it, and that library's name for each buffer.
_OPTAX_ADAM = {"exp_avg": "mu", "exp_avg_sq": "nu", "max_exp_avg_sq": "nu_max"}
_KERAS_ADAM = {"exp_avg": "momentum", "exp_avg_sq": "velocity", "max_exp_avg_sq": "velocity_hat"}
_OPTIMIZERS = {
    "optax": {
        "sgd": ("sgd", {"momentum_buffer": "trace"}),
        "adagrad": ("adagrad", {"sum": "sum_of_squares"}),
        "adam": ("adam", _OPTAX_ADAM),
        "adamw": ("adamw", _OPTAX_ADAM),
        "rmsprop": ("rmsprop", {"square_avg": "nu", "grad_avg": "mu", "momentum_buffer": "trace"}),
    },
    "keras": {
        "sgd": ("SGD", {"momentum_buffer": "momentum"}),
        "adagrad": ("Adagrad", {"sum": "accumulator"}),
        "adam": ("Adam", _KERAS_ADAM),
        "adamw": ("AdamW", _KERAS_ADAM),
        "rmsprop": (
            "RMSprop",
            {
                "square_avg": "velocity",
                "grad_avg": "average_gradient",
                "momentum_buffer": "momentum",
            },
        ),
    },
}
LIBRARY_RULES = {library: tuple(rules) for library, rules in _OPTIMIZERS.items()}


def library_targets(
    library: str, rule: Rule, settings: Options, renames: Renames
) -> list[OptimizerTarget]:
    """The library's own optimizers for a rule. The place of their state is known."""
    origin, known = _origin(library, rule.name), library_arguments(library, rule.name)
    buffers = _OPTIMIZERS[library][rule.name][1]
    if library == "keras":
        from truestep.adapters.keras_optimizer import KerasTarget

        binding = _bind_own(origin, known, rule, settings, renames)
        return [KerasTarget(binding, "", StateMap(buffers, Count("iteration", shared=True)))]
    from truestep.adapters.optax_optimizer import OptaxTarget

    found = StateMap(buffers, Count("count", shared=True))
    paths = [("", origin, settings)]
    if rule.name == "adam":  # AMSGrad is a factory of its own
        wanted = rule.options.option("amsgrad").read("amsgrad", settings.get("amsgrad", False))
        paths = paths * (not wanted)
        if wanted or "amsgrad" not in settings:
            paths.append(("amsgrad", _optax_factory("amsgrad"), {**settings, "amsgrad": True}))
    return [
        OptaxTarget(
            _bind_own(factory, known, rule, held, renames), path, found, is_optax_itself=True
        )
        for path, factory, held in paths
    ]


def library_arguments(library: str, rule_name: str) -> list[str]:
    """What the library's optimizer takes, under its names and under the rule's."""
    origin = _origin(library, rule_name)
    names = list(named(factory_signature(origin)))
    names += bind_factory(origin, get_rule(rule_name), {}, {}).arguments
    return [*names, "amsgrad"] if (library, rule_name) == ("optax", "adam") else names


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


def _origin(library: str, rule_name: str) -> Origin:
    if rule_name not in _OPTIMIZERS[library]:
        raise unknown(f"{library} rule", rule_name, _OPTIMIZERS[library])
    name = _OPTIMIZERS[library][rule_name][0]
    if library == "optax":
        return _optax_factory(name)
    value = getattr(import_keras().optimizers, name)
    return Origin(value, f"keras.optimizers.{name}", ("import keras",))


def _optax_factory(name: str) -> Origin:
    optax = require_installed("optax", "the optax target")
    return Origin(getattr(optax, name), f"optax.{name}", ("import optax",))
