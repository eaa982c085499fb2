"""The targets of a library that is named: ours, torch, jax, optax or Keras."""

from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import Any

from truestep.adapters.binding import argument_names, bind
from truestep.adapters.devices import OURS, current_device, require_cpu
from truestep.adapters.impl_optimizer import ImplTarget
from truestep.adapters.libraries import LIBRARY_RULES, library_arguments, library_targets
from truestep.adapters.loading import require_installed
from truestep.adapters.op_catalog import OP_LIBRARIES, library_ops
from truestep.adapters.origin import Origin
from truestep.adapters.probed import Count, StateMap
from truestep.adapters.torch_paths import PATH_FLAGS, chosen_paths
from truestep.core.errors import UsageError, unknown
from truestep.core.op_table import OPS
from truestep.core.signatures import OpSignature
from truestep.impl.devices import get_device
from truestep.spec.optim import get_rule
from truestep.spec.optim.rule import Rule
from truestep.suite.request import NotOffered, Request, Target
from truestep.suite.rule_catalog import Subject, subjects_of

LIBRARIES = tuple(dict.fromkeys([*OURS, *OP_LIBRARIES, *LIBRARY_RULES]))

_IN_TORCH = {
    "sgd": "SGD",
    "adagrad": "Adagrad",
    "adam": "Adam",
    "adamw": "AdamW",
    "rmsprop": "RMSprop",
}
_CLASSES = {
    "torch": _IN_TORCH,
    "numpy": {
        **_IN_TORCH,
        "schedule_free_sgd": "ScheduleFreeSGD",
        "schedule_free_sgd@cortex": "CortexScheduleFreeSGD",
        "schedule_free_adamw": "ScheduleFreeAdamW",
    },
}

Rules = Sequence[Rule | Subject]


def built_in(
    target: str, rules: Rules, ops: Sequence[OpSignature], request: Request
) -> list[Target]:
    if request.library or (request.renames and not rules):
        raise UsageError(f"--map and --library are for your own target, not for {target}")
    library = "numpy" if target in OURS else target  # ours differ only in their device
    _require_device(library)
    if rules and not _rules_of(library):
        raise UsageError(f"the {library} target has ops only; leave out --rule, or check optax")
    if ops and library not in OP_LIBRARIES:
        raise UsageError(f"the {library} target has optimizers only; leave out --op")
    are_named = bool(rules or ops)
    if not are_named:
        rules, ops = _subjects_taking(library, request)
    taken = dict.fromkeys(name for op in ops for name in op.attributes)
    for name in () if rules else request.settings:
        if name not in taken:
            raise unknown("attribute", name, taken)
    found: list[Target] = []
    for rule in rules:
        if not _is_offered(library, rule):
            found.append(NotOffered(f"{target} has no {rule.name}", rule.name))
            continue
        only_ops = set(taken) - set(_arguments(library, rule))
        settings = {name: x for name, x in request.settings.items() if name not in only_ops}
        found += _paths(library, rule, replace(request, settings=settings))
    return [*found, *library_ops(library, [request.of(op) for op in ops], are_named)]


def _require_device(library: str) -> None:
    if library == "numpy":
        get_device(current_device())
    elif library == "torch":
        require_installed("torch", "the torch target")
        from truestep.adapters.torch_arrays import require_device

        require_device()
    else:
        require_cpu(library)


def in_own_dialect(library: str, name: Any) -> Any:
    """A library is held to its own dialect, unless one is named."""
    return f"{name}@{library}" if name in LIBRARY_RULES.get(library, ()) else name


def _rules_of(library: str) -> Rules:
    names = [in_own_dialect(library, x) for x in {**_CLASSES, **LIBRARY_RULES}.get(library, ())]
    return [*map(get_rule, names), *subjects_of(library)]


def _is_offered(library: str, rule: Rule | Subject) -> bool:
    if isinstance(rule, Rule) and rule.choice is None:
        raise UsageError(f"a rule of your own needs a target of your own, and not {library}")
    return any(each.name == rule.name for each in _rules_of(library))


def _subjects_taking(library: str, request: Request) -> tuple[Rules, list[OpSignature]]:
    """With no rule or op named, those that have every argument that was set."""
    takes = {x: _arguments(library, x) for x in _rules_of(library) if request.rank is None}
    all_ops = list(OPS.values()) if library in OP_LIBRARIES else []
    listed = (*takes.values(), *(op.attributes for op in all_ops))
    every = dict.fromkeys(name for names in listed for name in names)
    for name in request.settings:
        if name not in every:
            raise unknown("option", name, every)
    wanted = set(request.settings)

    def takes_all(rule: Rule | Subject) -> bool:
        flags = PATH_FLAGS if isinstance(rule, Rule) else ()  # a missing path is a skipped row
        return wanted <= {*takes[rule], *flags}

    rules, ops = list(filter(takes_all, takes)), [x for x in all_ops if wanted <= set(x.attributes)]
    if not rules and not ops:
        raise UsageError(f"no one rule or op has all of the options {', '.join(request.settings)}")
    return rules, ops


def _arguments(library: str, rule: Rule | Subject) -> Collection[str]:
    if isinstance(rule, Subject):
        return rule.package.option_names(rule.name)
    if library in LIBRARY_RULES:
        return library_arguments(library, rule.name)
    return argument_names(_class_of(library, rule))


def _class_of(library: str, rule: Rule) -> Origin:
    classes = _CLASSES[library]
    name = classes.get(rule.title.partition("+")[0], classes[rule.name])
    if library == "torch":
        torch = require_installed("torch", "the torch target")
        return Origin(getattr(torch.optim, name), f"torch.optim.{name}", ("import torch",))
    from truestep.impl import optim

    return Origin(getattr(optim, name), f"optim.{name}", ("from truestep.impl import optim",))


def _paths(library: str, rule: Rule | Subject, request: Request) -> Sequence[Target]:
    settings, renames = request.settings, request.renames
    if isinstance(rule, Subject):
        return rule.package.targets(library, rule.title, settings, renames)
    if library in LIBRARY_RULES:
        return library_targets(library, rule, settings, renames)
    origin = _class_of(library, rule)
    if library == "torch":
        return _torch_paths(origin, rule, request)
    return [ImplTarget(replace(bind(origin, rule, settings, renames), advice=None))]


def _torch_paths(origin: Origin, rule: Rule, request: Request) -> list[Target]:
    from truestep.adapters.torch_optimizer import TorchTarget

    state_map = StateMap({each: each for each in rule.buffers}, Count("step"))
    settings = {key: x for key, x in request.settings.items() if key not in PATH_FLAGS}
    found: list[Target] = []
    for path, flags in chosen_paths(request.settings).items():
        if flags["fused"] and "fused" not in argument_names(origin):
            bind(origin, rule, settings, request.renames)  # a bad setting is still an error
            found.append(NotOffered(f"{origin.name} has no fused path", rule.name, path))
        else:
            chosen = {"fused": True} if flags["fused"] else {"foreach": flags["foreach"]}
            binding = bind(origin, rule, settings | chosen, request.renames)
            found.append(TorchTarget(binding, path, state_map))
    return found
