"""`truestep.audit` and `truestep.audit_optax`."""

import sys
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from truestep.adapters.binding import as_mapping
from truestep.adapters.libraries import in_own_dialect
from truestep.adapters.loading import find_rule, is_subclass, require_installed
from truestep.auditing.audits import Audit, Settings
from truestep.core.errors import UsageError
from truestep.core.files import PathLike
from truestep.core.profiles import Profile
from truestep.spec.optim.rule import Rule

if TYPE_CHECKING:
    from truestep.auditing.optax_audit import OptaxAudit


# Classes that pass each step on to the torch optimizer in their attribute `optimizer`.
_WRAPPERS = (
    ("accelerate.optimizer", "AcceleratedOptimizer"),
    ("lightning.pytorch.core.optimizer", "LightningOptimizer"),
    ("pytorch_lightning.core.optimizer", "LightningOptimizer"),
    ("lightning.fabric.wrappers", "_FabricOptimizer"),
    ("lightning_fabric.wrappers", "_FabricOptimizer"),
)


def audit(
    optimizer: Any,
    *,
    model: Any = None,
    rule: str | Rule | Sequence[str | Rule | None] | None = None,
    names: Mapping[str, str] | Sequence[Mapping[str, str] | None] | None = None,
    ignore: str | Iterable[str] = (),
    every: int = 1,
    sample: int | None = None,
    seed: int = 0,
    profile: Profile | str | None = None,
    cases: PathLike | None = ".",
) -> Audit:
    """Judges each step that a torch or truestep optimizer, or each in a list, takes from now on.

    model: a torch module, or a dict of named arrays. It names the tensors, and shows those that
        no optimizer covers.
    rule: what to hold it to. The default is the rule that it is found to follow.
    names: its own names for options and state, such as {"exp_avg": "m"}. This and `rule` may be
        lists, with an entry for each optimizer.
    ignore: options and state of its own that have no bearing on the result. "zero_grad" allows
        gradients that are not cleared, "replicas" allows ranks that differ, and "encodings" leaves
        out the new codes and scales of quantised state.
    every: audit the first step, and then one in so many.
    sample: judge so many elements of each tensor, which `seed` picks. The default is all.
    cases: the folder in which the case of a failure is saved, or None.
    """
    settings, ignored = Settings(every, sample, seed, profile, cases), _ignored(ignore)
    # An optax transformation is a named tuple.
    given = optimizer if type(optimizer) in (list, tuple) else [optimizer]
    optimizers = list(map(_unwrapped, given))
    if not optimizers or len(set(map(id, optimizers))) < len(optimizers):
        raise UsageError("a list of optimizers must hold at least one, and each only once")
    rules = [None if x is None else find_rule(x) for x in _for_each(given, rule, "rule")]
    renames = list(map(_names, _for_each(given, names, "names")))
    libraries = set(map(_library, optimizers))
    if libraries == {"torch.optim"}:
        from truestep.auditing.torch_audit import TorchAudit

        each = list(zip(optimizers, rules, renames, strict=True))
        return TorchAudit(each, settings, model, ignored)
    if len(libraries) > 1:
        raise UsageError("one audit takes torch's optimizers or truestep's, and not both")
    from truestep.auditing.impl_audit import ImplAudit

    if any(renames) or ignored:
        raise UsageError("a truestep optimizer has the rule's own names and options")
    return ImplAudit(list(zip(optimizers, rules, strict=True)), settings, model)


def _unwrapped(optimizer: Any) -> Any:
    while any(is_subclass(type(optimizer), *each) for each in _WRAPPERS):
        optimizer = optimizer.optimizer
    return optimizer


def _library(optimizer: Any) -> str:
    for module in ("torch.optim", "truestep.impl.optim"):
        if is_subclass(type(optimizer), module, "Optimizer"):
            return module
    what = "a class" if isinstance(optimizer, type) else type(optimizer).__name__
    hint = "; for optax, use audit_optax" * ("optax" in sys.modules)
    raise UsageError(f"audit needs a torch or truestep optimizer, not {what}{hint}")


def _for_each(optimizers: Sequence[Any], value: Any, what: str) -> Sequence[Any]:
    if not isinstance(value, list | tuple):
        return [value] * len(optimizers)
    if len(value) != len(optimizers):
        raise UsageError(f"a list in {what}= needs one entry for each optimizer")
    return value


def audit_optax(
    optimizer: Any,
    /,
    *,
    rule: str | Rule | None = None,
    names: Mapping[str, str] | None = None,
    ignore: str | Iterable[str] = (),
    every: int = 1,
    sample: int | None = None,
    seed: int = 0,
    profile: Profile | str | None = None,
    cases: PathLike | None = ".",
    **arguments: Any,
) -> "OptaxAudit":
    """The transformation `optimizer(**arguments)`, with each of its updates judged.

    `optimizer` may be a transformation too. Then `rule` and `arguments` say what it should be.
    The other arguments are those of `audit`.
    """
    settings = Settings(every, sample, seed, profile, cases)
    require_installed("optax", "audit_optax")
    from truestep.auditing.optax_audit import OptaxAudit

    chosen = None if rule is None else find_rule(in_own_dialect("optax", rule))
    return OptaxAudit(optimizer, arguments, settings, chosen, _names(names), _ignored(ignore))


def _names(names: Any) -> dict[str, str]:
    given = as_mapping(names, "names")
    if not all(isinstance(each, str) for each in (*given, *given.values())):
        raise UsageError(f"names must map text to text, not {given!r}")
    return given


def _ignored(ignore: Any) -> list[str]:
    given = (
        list(ignore) if isinstance(ignore, Iterable) and not isinstance(ignore, str) else [ignore]
    )
    if not all(isinstance(each, str) for each in given):
        raise UsageError(f"ignore must be a name or a list of names, not {ignore!r}")
    return given
