"""`truestep.audit` and `truestep.audit_optax`."""

import sys
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any

from truestep.adapters.binding import as_mapping
from truestep.adapters.libraries import in_own_dialect
from truestep.adapters.loading import find_rule, is_subclass, require_installed
from truestep.auditing.audits import Audit
from truestep.auditing.settings import Settings
from truestep.core.errors import UsageError
from truestep.core.files import PathLike
from truestep.core.profiles import Profile
from truestep.spec.optim.rule import Rule

if TYPE_CHECKING:
    from truestep.auditing.optax_audit import OptaxAudit


def audit(
    optimizer: Any,
    *,
    model: Any = None,
    rule: str | Rule | None = None,
    names: Mapping[str, str] | None = None,
    ignore: str | Iterable[str] = (),
    every: int = 1,
    sample: int | None = None,
    seed: int = 0,
    profile: Profile | str | None = None,
    cases: PathLike | None = ".",
) -> Audit:
    """Judges each step that a torch or truestep optimizer takes from now on.

    model: a torch module, or a dict of named arrays. It names the tensors, and shows those that
        the optimizer does not cover.
    rule: what to hold it to. The default is the rule that it is found to follow.
    names: its own names for options and state, such as {"exp_avg": "m"}.
    ignore: options and state of its own that have no bearing on the result.
    every: audit the first step, and then one in so many.
    sample: judge so many elements of each tensor, which `seed` picks. The default is all.
    cases: the folder in which the case of a failure is saved, or None.
    """
    settings = Settings(every, sample, seed, profile, cases)
    chosen, renames = None if rule is None else find_rule(rule), _names(names)
    if is_subclass(type(optimizer), "torch.optim", "Optimizer"):
        from truestep.auditing.torch_audit import TorchAudit

        return TorchAudit(optimizer, settings, chosen, model, renames, _ignored(ignore))
    if is_subclass(type(optimizer), "truestep.impl.optim", "Optimizer"):
        from truestep.auditing.impl_audit import ImplAudit

        if renames or _ignored(ignore):
            raise UsageError("a truestep optimizer has the rule's own names and options")
        return ImplAudit(optimizer, settings, chosen, model)
    what = "a class" if isinstance(optimizer, type) else type(optimizer).__name__
    hint = "; for optax, use audit_optax" * ("optax" in sys.modules)
    raise UsageError(f"audit needs a torch or truestep optimizer, not {what}{hint}")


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
