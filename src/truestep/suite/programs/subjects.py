"""Matches what was asked for with what a program offers."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from truestep.adapters.base import OptimizerTarget
from truestep.core.errors import UsageError, unknown
from truestep.core.op_table import get_op
from truestep.core.signatures import OpSignature
from truestep.judge.failure import Refusal
from truestep.spec.optim import get_rule
from truestep.spec.optim.rule import Rule
from truestep.suite.programs.connection import Connection, connection_to
from truestep.suite.programs.ops import ProgramOp, ProgramOpPath
from truestep.suite.programs.program import Program, ProgramError
from truestep.suite.programs.steps import optimizer_of
from truestep.suite.request import NotOffered, Request, Target
from truestep.suite.row import RowTarget

# These differ in one switch, so either can be judged as the other.
_TWINS = {"adam": "adamw", "adamw": "adam"}


def program_targets(
    program: Program, rules: Sequence[Rule], ops: Sequence[OpSignature], request: Request
) -> list[Target]:
    """With no rule and no op, all that the program offers."""
    connection = _connect(program, request)
    found: list[Target] = []
    if not rules and not ops:
        known = {name: _known(name) for name in connection.hello.rules}
        rules = [each for each in known.values() if isinstance(each, Rule)]
        found += [NotOffered(why, name) for name, why in known.items() if isinstance(why, str)]
        ops = [get_op(name) for name in connection.hello.ops]
    require_taken(request.settings, rules, ops)
    for rule in rules:
        try:
            found.append(_optimizer(connection, rule, request, rule.name))
        except Refusal as why:
            found.append(NotOffered(str(why), rule.name))
    return [*found, *(each for op in ops for each in _paths(connection, op, request))]


def program_optimizer(program: Program, rule: Rule, request: Request) -> OptimizerTarget:
    """Raises Refusal unless the program offers this rule in any dialect, or its twin."""
    connection = _connect(program, request)
    require_taken(request.settings, [rule], [])
    try:
        return _optimizer(connection, rule, request, rule.name)
    except Refusal:
        if rule.name not in _TWINS:
            raise
    return _optimizer(connection, rule, request, _TWINS[rule.name])


def require_taken(
    settings: Iterable[str], rules: Sequence[Rule], ops: Sequence[OpSignature]
) -> None:
    """Each setting goes to the rules and ops that have it, and one of them must."""
    lists = [*(rule.options.options for rule in rules), *(op.attributes for op in ops)]
    taken = dict.fromkeys(name for each in lists for name in each)
    for name in (each for each in settings if each not in taken):
        raise unknown("option", name, taken)


def settings_of(rule: Rule, settings: Mapping[str, Any]) -> dict[str, Any]:
    return {name: x for name, x in settings.items() if name in rule.options.options}


def _connect(program: Program, request: Request) -> Connection:
    if request.renames or request.library:
        raise UsageError("--map and --library do not apply to a program: the protocol names all")
    return connection_to(program)


def _known(name: str) -> Rule | str:
    """The rule, or why there is none."""
    try:
        return get_rule(name)
    except UsageError as error:
        return f"{error}{' (a rule of your own needs --rule file.py:name)' * ('@' not in name)}"


def _optimizer(connection: Connection, rule: Rule, request: Request, stem: str) -> OptimizerTarget:
    offered = connection.hello.rules
    family = [name for name in offered if name.partition("@")[0] == stem]
    if not family:
        raise Refusal(f"the program does not offer {stem}")
    # A rule of the user's own may have the name of one of ours.
    known = {name: _known(name) if rule.choice else rule for name in family}
    name = min(family, key=lambda each: (known[each] is not rule, each != stem))
    if isinstance(own := known[name], str):
        raise Refusal(own)
    # A misspelt option would silently go unchecked.
    for option in (x for x in offered[name] if x not in own.options.options):
        mistake = unknown(f"{name} option", option, own.options.options)
        raise ProgramError(f"{connection.program} made a mistake ({mistake!s:.200}) at the hello")
    return optimizer_of(connection, name, own, rule, settings_of(rule, request.settings))


def _paths(connection: Connection, op: OpSignature, request: Request) -> Iterator[RowTarget]:
    hello = connection.hello
    for variant, offered in (("forward", hello.ops), ("vjp", hello.vjps)):
        if variant in request.without:
            continue
        if op.name in offered:
            yield ProgramOpPath(ProgramOp(connection, request.of(op)), op.name, variant)
        else:
            what = f"the VJP of {op.name}" if op.name in hello.ops else op.name
            yield NotOffered(f"the program does not offer {what}", op.name, variant)
