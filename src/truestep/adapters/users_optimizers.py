"""Tells what kind of optimizer a user's class or function is, and binds it."""

from truestep.adapters.base import OptimizerTarget
from truestep.adapters.binding import bind
from truestep.adapters.devices import require_cpu
from truestep.adapters.factories import bind_factory
from truestep.adapters.function import FunctionTarget
from truestep.adapters.impl_optimizer import ImplTarget
from truestep.adapters.loading import is_subclass, require_installed
from truestep.adapters.origin import Origin
from truestep.adapters.signatures import named, signature_of
from truestep.adapters.watching import Phase, timed
from truestep.core.errors import UsageError
from truestep.spec.optim.rule import Rule
from truestep.suite.request import Request

# A step function's first three arguments have none of these names, and a factory's are likely to.
_OPTION_WORDS = ("lr", "rate", "step_size", "beta", "b1", "b2", "eps", "decay", "momentum")


def users_optimizer(origin: Origin, rule: Rule, request: Request) -> OptimizerTarget:
    arguments = (origin, rule, request.settings, request.renames)
    if is_subclass(origin.unwrapped, "torch.optim", "Optimizer"):
        from truestep.adapters.torch_optimizer import TorchTarget
        from truestep.adapters.torch_trial import with_habits

        return with_habits(TorchTarget(bind(*arguments)))
    if is_subclass(origin.unwrapped, "truestep.impl.optim", "Optimizer"):
        return ImplTarget(bind(*arguments))
    if is_subclass(origin.unwrapped, "keras.optimizers", "Optimizer"):
        require_cpu("keras")
        from truestep.adapters.keras_optimizer import KerasTarget

        return KerasTarget(bind_factory(*arguments))
    if origin.is_class:
        bases = "torch.optim.Optimizer or keras.optimizers.Optimizer"
        raise UsageError(f"the class {origin.name} must be a subclass of {bases}")
    if is_optax_factory(origin):
        require_cpu("optax")
        require_installed("optax", f"the factory {origin.name}")
        from truestep.adapters.optax_optimizer import OptaxTarget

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
