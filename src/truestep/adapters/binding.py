"""Binds a rule's options to the arguments of a user's class or function, by name."""

import inspect
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from inspect import Parameter
from numbers import Real
from typing import Any, Never

from truestep.adapters.loading import Origin
from truestep.core.errors import UsageError, unknown
from truestep.core.options import Option, Options, RuleOptions, as_floats
from truestep.spec.optim.rule import Rule

# Other libraries' names, tried in this order where the signature lacks the rule's own.
_SYNONYMS = {
    "lr": ("learning_rate",),
    "betas": ("b1,b2", "beta1,beta2", "beta_1,beta_2"),
    "eps": ("epsilon",),
    "alpha": ("rho", "decay"),
    "momentum": ("beta",),
}
_WINDOW = re.compile(r"\w*accum\w*(steps?|batches|iters?)|every_k(_schedule)?|window")


@dataclass(frozen=True)
class OptionBinding:
    origin: Origin
    # The target's argument for each option that is passed; a pair may go to two arguments.
    arguments: Mapping[str, tuple[str, ...]]
    held: Mapping[str, str]  # the reason for each option that is not varied
    own_defaults: Options
    fixed: Options  # options that the user set
    extra: Mapping[str, Any]  # other arguments that the user set
    state_names: Mapping[str, str]  # the user's word on what the state is called
    advice: str | None  # how the options that the signature does not name might be reached

    @property
    def free(self) -> list[str]:
        """The options that may be varied."""
        return [name for name in self.arguments if name not in self.held]

    def keywords(self, options: Options) -> dict[str, Any]:
        """Those of `options` that the target takes, under its names."""
        keywords: dict[str, Any] = {}
        for name, arguments in self.arguments.items():
            if name in options:
                values = options[name] if len(arguments) > 1 else (options[name],)
                keywords.update(zip(arguments, values, strict=True))
        return keywords

    def all_keywords(self, options: Options) -> dict[str, Any]:
        return {**self.keywords(options), **self.extra}


@dataclass(frozen=True)
class Binding(OptionBinding):
    rule: Rule
    is_blind: bool = False  # no one looks at the state, so a function may name it as it likes
    # The argument, if any, by which it accumulates the gradients of so many calls for one step.
    window_argument: str | None = None
    window: int = 1  # that argument's value, or its default


def bind(origin: Origin, rule: Rule, settings: Options, renames: Mapping[str, str]) -> Binding:
    """Binds a class, called as `(params, ...)`, or a function of `(param, grad, state, ...)`."""
    state = [*rule.buffers, *rule.running, "step", "window"]
    bound = bind_options(origin, rule.options, state, settings, renames)
    parameters, takes_any = _parameters(origin)
    taken = {each for names in bound.arguments.values() for each in names}
    others = (each for each in (*parameters, *bound.extra) if each not in taken)
    name = bound.state_names.get("window") or next(filter(_WINDOW.fullmatch, others), None)
    if name is None:
        return Binding(**vars(bound), rule=rule)
    if name not in parameters and not takes_any:
        raise unknown(f"argument of {origin.name}", name, parameters)
    value = bound.extra.get(name, parameters[name].default if name in parameters else None)
    window = max(value, 1) if isinstance(value, int) else 1
    # A function keeps its accumulator in the state, under any name.
    return Binding(**vars(bound), rule=rule, is_blind=True, window_argument=name, window=window)


def bind_options(
    origin: Origin,
    options: RuleOptions,
    state: Iterable[str],
    settings: Options,
    renames: Mapping[str, str],
) -> OptionBinding:
    """`state` has the names that `renames` may hold beside those of the options."""
    declared, known = options.options, [*options.options, *state]
    for name in (each for each in renames if each not in known):
        raise unknown(f"{options.rule} option or state", name, known)
    parameters, takes_any = _parameters(origin)
    renames = {**_synonyms(declared, parameters, renames), **renames}
    ours = {theirs: name for name, theirs in renames.items() if name in declared}
    settings = {ours.get(name, name): value for name, value in settings.items()}
    arguments, held, defaults = {}, {}, {}
    for name, option in declared.items():
        theirs = _their_names(name, option, renames)
        found = [parameters[each] for each in theirs if each in parameters]
        if name in renames and len(found) < len(theirs) and not takes_any:
            raise unknown(f"argument of {origin.name}", renames[name], parameters)
        if len(found) == len(theirs) == 1 and not _is_kind(option, found[0]):
            held[name] = "the signature gives it another type"
        elif found or name in renames:
            arguments[name] = theirs
            defaults[name] = found[0].default if len(found) == 1 else [x.default for x in found]
        else:
            held[name] = "the signature does not name it"
            # A class may hand its `**kwargs` on to a base that has defaults of its own.
            if takes_any and (name in settings or not origin.is_class):
                arguments[name] = theirs
    fixed = {name: declared[name].read(name, x) for name, x in settings.items() if name in declared}
    extra = {name: value for name, value in settings.items() if name not in declared}
    passed = {*extra, *(each for names in arguments.values() for each in names)}
    unbound = [each for name, each in parameters.items() if name not in passed]
    for name in extra:
        if name not in parameters and not takes_any:
            raise unknown(f"option of {origin.name}", name, dict.fromkeys([*declared, *parameters]))
    for name, theirs in arguments.items():
        for half in set(theirs) & set(extra):
            raise UsageError(f"{half} is one half of {name}; give --set {name}=FIRST,SECOND")
    _require_defaults(origin, unbound)
    return OptionBinding(
        origin,
        arguments,
        held | dict.fromkeys(fixed, "it was set"),
        valid_options(options, defaults),
        as_floats(fixed),
        extra,
        {name: theirs for name, theirs in renames.items() if name not in declared},
        _advice(unbound, takes_any) if set(held) - set(fixed) else None,
    )


def _synonyms(
    declared: Mapping[str, Option],
    parameters: Mapping[str, inspect.Parameter],
    renames: Mapping[str, str],
) -> dict[str, str]:
    free = set(parameters) - {*declared, *",".join(renames.values()).split(",")}
    found = {}
    for name in (each for each in declared if each not in parameters):
        for theirs in reversed(_SYNONYMS.get(name, ())):
            if set(theirs.split(",")) <= free and ("," in theirs) == (
                declared[name].kind == "pair"
            ):
                found[name] = theirs
    return found


def _their_names(name: str, option: Option, renames: Mapping[str, str]) -> tuple[str, ...]:
    theirs = tuple(each.strip() for each in renames.get(name, name).split(","))
    if len(theirs) > (2 if option.kind == "pair" else 1):
        raise UsageError(f"{name} cannot be mapped to {len(theirs)} arguments")
    return theirs


def argument_names(origin: Origin) -> list[str]:
    """What an optimizer class takes by name, after its parameters."""
    return list(_parameters(origin)[0])


def valid_options(declared: RuleOptions, values: Mapping[str, Any]) -> dict[str, Any]:
    """Those of a target's own `values` that are valid options of the rule."""
    valid: dict[str, Any] = {}
    for name, value in values.items():
        try:
            valid |= as_floats({name: declared.options[name].read(name, value)})
        except (KeyError, UsageError):
            continue
    return valid


def _parameters(origin: Origin) -> tuple[dict[str, inspect.Parameter], bool]:
    leading = ("params",) if origin.is_class else ("param", "grad", "state")
    return parameters_after(origin, leading, ["**options"])


def parameters_after(
    origin: Origin, leading: Sequence[str], others: Sequence[str]
) -> tuple[dict[str, inspect.Parameter], bool]:
    """The arguments that can be passed by name, and whether any other name is taken too.

    An error shows the call with `others` after the `leading` arguments.
    """
    try:
        signature = inspect.signature(origin.value)
        taken = signature.bind_partial(*leading).arguments
    except (TypeError, ValueError):
        wanted = ", ".join([*leading, *others])
        raise UsageError(f"{origin.name} cannot be called as ({wanted})") from None
    rest = [each for each in signature.parameters.values() if each.name not in taken]
    return named(rest), any(x.kind is x.VAR_KEYWORD and x.annotation is not Never for x in rest)


def _is_kind(option: Option, parameter: inspect.Parameter) -> bool:
    """Judged by the default, or else by the annotation. With neither, the name is enough."""
    default = parameter.default
    if isinstance(default, bool):
        return option.kind == "flag"
    if isinstance(default, Real):
        return option.kind in ("real", "count")
    if isinstance(default, tuple | list):
        return option.kind == "pair" and len(default) == 2
    if isinstance(default, str):
        return option.kind == "choice"
    annotation = annotation_of(parameter).lower()
    kinds = {"bool": "flag", "float": "real", "tuple": "pair", "str": "choice"}
    return annotation not in kinds or kinds[annotation] == option.kind.replace("count", "real")


def _require_defaults(origin: Origin, unbound: list[inspect.Parameter]) -> None:
    for name in (each.name for each in unbound if each.default is each.empty):
        raise UsageError(
            f"{origin.name} needs the argument {name!r}, which the rule does not have; "
            f"give --set {name}=VALUE or --map OPTION={name}"
        )


def _advice(unbound: list[inspect.Parameter], takes_any: bool) -> str | None:
    numbers = [each.name for each in unbound if type(each.default) in (int, float, tuple)]
    numbers = [each for each in numbers if not _WINDOW.fullmatch(each)]
    if numbers:
        listed = ", ".join(numbers)
        return f"the target also takes {listed}; if that is an option, give --map OPTION=NAME"
    return "to vary an option through **kwargs, give --map NAME=NAME" if takes_any else None


def signature_of(function: Callable[..., Any]) -> list[Parameter] | None:
    """None if it publishes none. A class's own may be hidden by a metaclass or a `__new__`."""
    given = function if isinstance(function, partial) else partial(function)
    kind: Any = given.func
    if isinstance(kind, type) and inspect.isfunction(kind.__init__):  # type: ignore[misc]
        function = partial(kind.__init__, None, *given.args, **given.keywords)  # type: ignore[misc]
    try:
        return list(inspect.signature(function).parameters.values())
    except (TypeError, ValueError):
        return None


def named(parameters: Iterable[Parameter]) -> dict[str, Parameter]:
    """All but `*args` and `**kwargs`."""
    return {x.name: x for x in parameters if x.kind not in (x.VAR_POSITIONAL, x.VAR_KEYWORD)}


def annotation_of(parameter: Parameter) -> str:
    return str(getattr(parameter.annotation, "__name__", parameter.annotation))


def as_mapping(value: Any, what: str) -> dict[str, Any]:
    if not isinstance(value, Mapping | None):
        raise UsageError(f"{what} must be a dict, not {type(value).__name__}")
    return dict(value or {})
