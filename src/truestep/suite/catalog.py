"""Turns a target's name or object into the adapters that the suite runs."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from truestep.adapters.base import OptimizerTarget
from truestep.adapters.devices import require_cpu
from truestep.adapters.inputs.cases import FEATURES
from truestep.adapters.keras_import import import_keras
from truestep.adapters.loading import load, origin_of
from truestep.adapters.op_request import omissions
from truestep.adapters.origin import Origin
from truestep.adapters.users.catalog import users_op
from truestep.adapters.users_optimizers import users_optimizer
from truestep.core.errors import UsageError, unknown
from truestep.core.op_table import OPS, get_op
from truestep.core.signatures import OpSignature
from truestep.spec.optim.rule import Rule
from truestep.suite.built_in import LIBRARIES, Rules, built_in, in_own_dialect
from truestep.suite.programs import Program, program_optimizer, program_targets
from truestep.suite.request import Request, Target
from truestep.suite.row import RowTarget
from truestep.suite.rule_catalog import (
    OMISSIONS,
    Subject,
    find_rule,
    find_subject,
    subjects_like,
)


@dataclass(frozen=True)
class BlackBox:
    """An optimizer that can be run as any rule. `target` raises if it does not bind."""

    name: str
    target: Callable[[Rule], OptimizerTarget]
    without: frozenset[str]
    # The subjects with rows of their own that it may be, the likeliest first.
    subjects: Mapping[str, Callable[[], Sequence[RowTarget]]] = field(default_factory=dict)


def is_library(target: Any) -> bool:
    return isinstance(target, str) and target in LIBRARIES


def find_targets(target: Any, request: Request) -> tuple[str, list[Target]]:
    """The target's name, and one adapter for each rule, path and op that is asked for."""
    ops = list(dict.fromkeys(map(get_op, request.ops)))
    _check_request(request, ops)
    if isinstance(target, Program):
        require_cpu("a program, which picks its own device,")
        own = list(dict.fromkeys(map(find_rule, request.rules)))
        return str(target), program_targets(target, own, ops, request)
    names = [in_own_dialect(target, x) if is_library(target) else x for x in request.rules]
    rules = list(dict.fromkeys(map(find_subject, names)))
    if is_library(target):
        return target, built_in(target, rules, ops, request)
    name, origin = _named_origin(target)
    return name, _users(origin, rules, ops, request)


def black_box(target: Any, request: Request) -> BlackBox:
    if isinstance(target, Program):
        return BlackBox(
            str(target), lambda x: program_optimizer(target, x, request), request.without
        )
    if is_library(target):
        raise UsageError("name one optimizer, as in torch.optim:AdamW or optax:adam")
    name, origin = _named_origin(target)
    said = (request.settings, request.renames)
    rows = {
        x.title: partial(x.package.targets, origin, x.title, *said) for x in subjects_like(origin)
    }
    return BlackBox(name, partial(users_optimizer, origin, request=request), request.without, rows)


def _check_request(request: Request, ops: Sequence[OpSignature]) -> None:
    if request.rules and not ops and (request.rank is not None or request.library):
        raise UsageError("--rank and --library apply to ops, and only rules were asked for")
    of_ops = (x for op in ops or OPS.values() for x in omissions(op) if ops or not request.rules)
    known = dict.fromkeys([*FEATURES, *OMISSIONS, *of_ops])
    for each in sorted(request.without - set(known), key=str):
        raise unknown("kind of input", each, known)


def _named_origin(target: Any) -> tuple[str, Origin]:
    if not isinstance(target, str):
        origin = origin_of(target)
        return origin.name, origin
    if ":" not in target and not target.endswith(".py"):
        raise unknown("target", target, [*LIBRARIES, "file.py:name", "module:name"])
    if target.startswith(("keras:", "keras.")):
        import_keras()  # a bare import may pick a backend that is not installed
    return target, load(target)


def _users(
    origin: Origin, rules: Rules, ops: Sequence[OpSignature], request: Request
) -> list[Target]:
    if bool(rules) == bool(ops):
        raise UsageError(f"say what {origin.name} should be with either --rule or --op")
    found: list[Target] = []
    for rule in rules:
        if isinstance(rule, Subject):
            found += rule.package.targets(origin, rule.title, request.settings, request.renames)
        else:
            found.append(users_optimizer(origin, rule, request))
    return [*found, *(users_op(origin, request.of(op)) for op in ops)]
