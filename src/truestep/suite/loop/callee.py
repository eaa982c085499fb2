"""Binds a subject's options to the arguments of a function or a class, by name."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from truestep.adapters.binding import parameters_after
from truestep.adapters.loading import Origin
from truestep.core.errors import UsageError, unknown
from truestep.core.options import Options, as_floats


@dataclass(frozen=True)
class Interface:
    """How a subject is called."""

    subject: str
    leading: Sequence[str]  # the arguments that go by position
    options: Sequence[str] = ()  # those that go by name
    read: Callable[[str, Any], Any] = lambda name, value: value  # in exact form, if it is valid
    defaults: Options = field(default_factory=dict)  # assumed where the target names no such option
    optional: Collection[str] = ()  # given only if the target names them, and never held


@dataclass(frozen=True)
class Callee:
    origin: Origin
    arguments: Mapping[str, str]  # the target's name for each option that it is given
    held: Options  # the value of each option that is not varied
    reasons: Mapping[str, str]  # and why
    extra: Mapping[str, Any]  # other arguments that the user set

    def keywords(self, options: Options) -> dict[str, Any]:
        return {theirs: options[ours] for ours, theirs in self.arguments.items()} | dict(self.extra)

    def holding(self, name: str, value: Any) -> "Callee":
        held, reasons = {**self.held, name: value}, {**self.reasons, name: "it was set"}
        return replace(self, held=as_floats(held), reasons=reasons)

    def describe(self) -> dict[str, Any]:
        """For `Result.options`."""
        return {
            "varied": [name for name in self.arguments if name not in self.held],
            "not_varied": {
                x: {"value": self.held[x], "reason": self.reasons[x]} for x in self.held
            },
            "refused": {},
        }


def bind(
    origin: Origin, interface: Interface, settings: Options, renames: Mapping[str, str]
) -> Callee:
    known = [*interface.options, *interface.optional]
    parameters, takes_any = parameters_after(origin, interface.leading, interface.options)
    for name, theirs in renames.items():
        if name not in known:
            raise unknown(f"{interface.subject} option", name, known)
        if theirs not in parameters and not takes_any:
            raise unknown(f"argument of {origin.name}", theirs, parameters)
    taken = [renames[name] for name in interface.options if name in renames]
    for theirs in (each for each in taken if list(renames.values()).count(each) > 1):
        raise UsageError(f"more than one option is mapped to {theirs}")
    named = [x for x in known if x in parameters and x not in renames.values()]
    arguments = {name: renames.get(name, name) for name in known if name in (*named, *renames)}
    ours = {theirs: name for name, theirs in arguments.items()}
    settings = {ours.get(name, name): value for name, value in settings.items()}
    fixed = {x: interface.read(x, settings[x]) for x in interface.options if x in settings}
    extra = {name: value for name, value in settings.items() if name not in fixed}
    for name in extra:
        if name in interface.optional:
            raise UsageError(f"{name} differs from call to call, so it cannot be set")
        if name not in parameters and not takes_any:
            raise unknown(f"option of {origin.name}", name, dict.fromkeys([*known, *parameters]))
    for name, each in parameters.items():
        if each.default is each.empty and name not in (*ours, *extra):
            raise UsageError(
                f"{origin.name} needs the argument {name!r}, which {interface.subject} does not "
                f"have; give --set {name}=VALUE or --map OPTION={name}"
            )
    unnamed = [x for x in interface.options if x not in arguments and x not in fixed]
    assumed = {name: _default(origin, interface, name) for name in unnamed}
    reasons = dict.fromkeys(assumed, "the signature does not name it")
    reasons |= dict.fromkeys(fixed, "it was set")
    return Callee(origin, arguments, as_floats(assumed | fixed), reasons, extra)


def _default(origin: Origin, interface: Interface, name: str) -> Any:
    if name not in interface.defaults:
        raise UsageError(
            f"{origin.name} has no argument {name!r}; give --map {name}=NAME, "
            f"or --set {name}=VALUE if the value is built in"
        )
    return interface.defaults[name]


def require_methods(origin: Origin, *methods: str) -> None:
    """A class must have these."""
    for name in methods if origin.is_class else ():
        if not callable(getattr(origin.unwrapped, name, None)):
            raise UsageError(f"the class {origin.name} has no method {name}")
