"""Binds our names to the arguments of a user's class or function.

`bind_arguments` matches names, for every kind of subject. `bind_options` builds on it for a subject
with options, and `bind` on that for an update rule.
"""

import inspect
import re
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from inspect import Parameter
from numbers import Real
from typing import Any, Never

from truestep.adapters.loading import Origin
from truestep.core.errors import UsageError, unknown
from truestep.core.options import Options, RuleOptions, as_floats
from truestep.spec.optim.rule import Rule

# Their name for each of ours. A tuple may go to several arguments, as "b1,b2".
Names = Mapping[str, str]

# Other libraries' names, tried in this order where the signature lacks the option's own.
_OPTION_SYNONYMS = {
    "lr": "learning_rate",
    "eps": "epsilon",
    "alpha": "rho decay",
    "momentum": "beta",
    "weight_decay": "weight_decay_rate",
    "beta2_decay": "beta_2_decay decay_rate",
    "d": "clip_threshold clipping_threshold",
    "beta1": "momentum",
    "scale_parameter": "multiply_by_parameter_scale",
}
_TUPLE_SYNONYMS = {
    "betas": "b1,b2,b3 b1,b2 beta1,beta2,beta3 beta1,beta2 beta_1,beta_2",
    "etas": "eta_minus,eta_plus",
    "step_sizes": "min_step_size,max_step_size",
    "eps": "epsilon_1,epsilon_2",
    "ns_coefficients": "ns_coeffs muon_a,muon_b,muon_c",
}
_WINDOW = re.compile(r"\w*accum\w*(steps?|batches|iters?)|every_k(_schedule)?|window")


def signature_of(function: Callable[..., Any]) -> list[Parameter] | None:
    """None if it publishes none. A class's own may be hidden by a metaclass or a `__new__`."""
    try:
        listed = list(inspect.signature(function).parameters.values())
    except (TypeError, ValueError):
        listed = None
    given = function if isinstance(function, partial) else partial(function)
    init = given.func.__init__ if isinstance(given.func, type) else None  # type: ignore[misc]
    if inspect.isfunction(init) and not named(listed or ()):
        return signature_of(partial(init, None, *given.args, **given.keywords))
    return listed


def named(parameters: Iterable[Parameter]) -> dict[str, Parameter]:
    """All but `*args` and `**kwargs`."""
    return {x.name: x for x in parameters if x.kind not in (x.VAR_POSITIONAL, x.VAR_KEYWORD)}


def annotation_of(parameter: Parameter) -> str:
    return str(getattr(parameter.annotation, "__name__", parameter.annotation))


def as_mapping(value: Any, what: str) -> dict[str, Any]:
    if not isinstance(value, Mapping | None):
        raise UsageError(f"{what} must be a dict, not {type(value).__name__}")
    return dict(value or {})


def _takes_any(signature: Iterable[Parameter]) -> bool:
    return any(x.kind is x.VAR_KEYWORD and x.annotation is not Never for x in signature)


def spellings(name: str, renames: Names, synonyms: Names) -> list[str]:
    return [renames[name]] if name in renames else [name, *synonyms.get(name, "").split()]


def short_name(name: str) -> str:
    """A module's tensor may lie in a submodule."""
    return name.rpartition(".")[2].lower()


def match(
    candidates: Mapping[str, Iterable[str]], renames: Names, synonyms: Names
) -> dict[str, str]:
    """Their name for each of ours, from its candidates: as mapped, the same, or a synonym."""
    found: dict[str, str] = {}
    for is_exact in (True, False):
        left = [ours for ours in candidates if ours not in found]
        for ours in sorted(left, key=lambda name: name not in renames):
            taken = ",".join(found.values()).split(",")
            free = [each for each in candidates[ours] if each not in taken]
            for name in spellings(ours, renames, synonyms)[: 1 if is_exact else None]:
                hits = [name] if set(name.split(",")) <= set(free) else []
                if hits := hits or [each for each in free if short_name(each) == name]:
                    found[ours] = hits[0]
                    break
    return found


@dataclass(frozen=True)
class Arguments:
    """How one signature is filled."""

    parameters: Mapping[str, Parameter]
    names: Names  # of those that we pass
    extra: Mapping[str, Any]  # the other arguments that the user set

    @property
    def unbound(self) -> list[Parameter]:
        passed = {*",".join(self.names.values()).split(","), *self.extra}
        return [each for name, each in self.parameters.items() if name not in passed]


def bind_arguments(
    signature: Sequence[Parameter],
    candidates: Mapping[str, Iterable[str]],
    settings: Mapping[str, Any],
    renames: Names,
    synonyms: Names,
) -> Arguments:
    """Takes what it can of our names and of the settings. Another signature may take the rest."""
    parameters, takes_any = named(signature), _takes_any(signature)
    names = match(candidates, renames, synonyms)
    if takes_any:
        names = {ours: renames[ours] for ours in candidates if ours in renames} | names
    taken = (name for name in settings if name in parameters or takes_any)
    extra = {name: settings[name] for name in taken if name not in names.values()}
    return Arguments(parameters, names, extra)


def require_known(what: str, names: Iterable[str], known: Collection[str]) -> None:
    for name in (each for each in names if each not in known):
        raise unknown(what, name, known)


def require_complete(label: str, arguments: Arguments, subject: str, ours: str = "OURS") -> None:
    for name in (each.name for each in arguments.unbound if each.default is each.empty):
        raise UsageError(
            f"{label} needs the argument {name!r}, which {subject} does not have; "
            f"give --set {name}=VALUE or --map {ours}={name}"
        )


@dataclass(frozen=True)
class Interface:
    """How a subject with options is called."""

    subject: str
    leading: Sequence[str]  # the arguments that go by position
    options: Mapping[str, str | None]  # those that go by name, each with its kind if that is known
    read: Callable[[str, Any], Any] = lambda name, value: value  # in exact form, if it is valid
    optional: Collection[str] = ()  # given only if the target names them, and never held
    state: Collection[str] = ()  # what else `--map` may name
    # Which options that the signature does not name go into its `**kwargs`.
    through_kwargs: Collection[str] = ()
    lengths: Mapping[str, int] = field(default_factory=dict)  # of the options that are tuples
    negative: Collection[str] = ()  # the options whose default is below 0


def interface_of(options: RuleOptions, leading: Sequence[str], **fields: Any) -> Interface:
    kinds: dict[str, str | None] = {name: each.kind for name, each in options.options.items()}
    lengths = {name: len(x.default) for name, x in options.options.items() if x.kind == "tuple"}
    negative = [name for name, x in options.options.items() if x.kind == "real" and x.default < 0]
    read = partial(_read, options)
    return Interface(
        options.rule, leading, kinds, read, lengths=lengths, negative=negative, **fields
    )


def _read(options: RuleOptions, name: str, value: Any) -> Any:
    return options.option(name).read(name, value)


@dataclass(frozen=True)
class OptionBinding:
    origin: Origin
    # The target's argument for each option that is passed; a tuple may go to several.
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


def bind(
    origin: Origin, rule: Rule, settings: Options, renames: Names, is_factory: bool = False
) -> Binding:
    """Binds a class of `(params, ...)`, a function of `(param, grad, state, ...)`, or a factory.

    A factory, as in optax and Keras, takes the options alone.
    """
    is_function = not (is_factory or origin.is_class)
    interface = interface_of(
        rule.options,
        ("param", "grad", "state") if is_function else ("params",) * (not is_factory),
        state=[*rule.buffers, *rule.running, "step", "window"],
        # A class may hand its `**kwargs` on to a base that has defaults of its own.
        through_kwargs=rule.options.options if is_function else settings,
    )
    bound = bind_options(origin, interface, settings, renames)
    signature = _signature_after(origin, interface.leading)
    parameters = named(signature)
    taken = {each for names in bound.arguments.values() for each in names}
    others = (each for each in (*parameters, *bound.extra) if each not in taken)
    name = bound.state_names.get("window") or next(filter(_WINDOW.fullmatch, others), None)
    if name is None:
        return Binding(**vars(bound), rule=rule)
    if not _takes_any(signature):
        require_known(f"argument of {origin.name}", [name], parameters)
    value = bound.extra.get(name, parameters[name].default if name in parameters else None)
    window = max(value, 1) if isinstance(value, int) else 1
    # A function keeps its accumulator in the state, under any name.
    return Binding(**vars(bound), rule=rule, is_blind=True, window_argument=name, window=window)


def bind_options(
    origin: Origin, interface: Interface, settings: Options, renames: Names
) -> OptionBinding:
    kinds, ours = interface.options, [*interface.options, *interface.optional]
    what = f"{interface.subject} option{' or state' * bool(interface.state)}"
    require_known(what, renames, [*ours, *interface.state])
    signature = _signature_after(
        origin, interface.leading, ["**options"] if interface.state else kinds
    )
    bound = _matched(origin, interface, signature, settings, renames)
    our_name = {theirs: name for name, theirs in bound.names.items()}
    settings = {our_name.get(name, name): value for name, value in settings.items()}
    for name in (each for each in settings if each in interface.optional):
        raise UsageError(f"{name} differs from call to call, so it cannot be set")
    arguments, held, defaults = {}, {}, {}
    for name in (each for each in ours if each in bound.names or each in kinds):
        theirs = tuple(bound.names.get(name, name).split(","))
        found = [bound.parameters[each] for each in theirs if each in bound.parameters]
        if name not in bound.names:
            held[name] = "the signature does not name it"
            if _takes_any(signature) and name in interface.through_kwargs and not found:
                arguments[name] = theirs
        elif len(found) == len(theirs) == 1 and not _is_kind(interface, name, found[0]):
            held[name] = "the signature gives it another type"
        elif (
            name in interface.negative
            and theirs != (name,)
            and found
            and _is_positive(found[0].default)
        ):
            held[name] = "the signature gives it the other sign"
        else:
            arguments[name] = theirs
            defaults[name] = found[0].default if len(found) == 1 else [x.default for x in found]
    fixed = {name: interface.read(name, x) for name, x in settings.items() if name in kinds}
    others = (name for name in settings if name not in fixed and name not in bound.extra)
    require_known(f"option of {origin.name}", others, dict.fromkeys([*ours, *bound.parameters]))
    for name, theirs in arguments.items():
        for part in set(theirs) & set(bound.extra):
            raise UsageError(f"{part} is one part of {name}; give --set {name}=FIRST,SECOND")
    bound = replace(bound, names={name: ",".join(each) for name, each in arguments.items()})
    require_complete(origin.name, bound, interface.subject, "OPTION")
    return OptionBinding(
        origin,
        arguments,
        held | dict.fromkeys(fixed, "it was set"),
        _valid(interface.read, {name: x for name, x in defaults.items() if name in kinds}),
        as_floats(fixed),
        bound.extra,
        {name: theirs for name, theirs in renames.items() if name not in ours},
        _advice(bound.unbound, _takes_any(signature)) if set(held) - set(fixed) else None,
    )


def _matched(
    origin: Origin,
    interface: Interface,
    signature: Sequence[Parameter],
    settings: Options,
    renames: Names,
) -> Arguments:
    """Raises UsageError unless each argument that `renames` names is there."""
    kinds, parameters = interface.options, named(signature)
    candidates = dict.fromkeys([*kinds, *interface.optional], parameters)
    renames = {name: x.replace(" ", "") for name, x in renames.items() if name in candidates}
    for name, theirs in renames.items():
        if len(parts := theirs.split(",")) not in (1, interface.lengths.get(name)):
            raise UsageError(f"{name} cannot be mapped to {len(parts)} arguments")
        if not _takes_any(signature) and not set(parts) <= set(parameters):
            raise unknown(f"argument of {origin.name}", theirs, parameters)
        # The optional ones may share an argument, as a schedule's step and epoch do.
        if name in kinds and list(renames.values()).count(theirs) > 1:
            raise UsageError(f"more than one option is mapped to {theirs}")
    synonyms = {name: _OPTION_SYNONYMS.get(name, "") for name in kinds}
    for name, length in interface.lengths.items():
        known = _TUPLE_SYNONYMS.get(name, "").split()
        synonyms[name] = " ".join(x for x in known if x.count(",") in (0, length - 1))
    others = {name: value for name, value in settings.items() if name not in candidates}
    bound = bind_arguments(signature, candidates, others, renames, synonyms)
    return replace(bound, names={**bound.names, **renames})


def argument_names(origin: Origin, is_factory: bool = False) -> list[str]:
    """What an optimizer's class takes by name after its parameters, or all that a factory takes."""
    return list(named(_signature_after(origin, ("params",) * (not is_factory))))


def valid_options(declared: RuleOptions, values: Mapping[str, Any]) -> dict[str, Any]:
    """Those of a target's own `values` that are valid options of the rule."""
    return _valid(partial(_read, declared), values)


def _valid(read: Callable[[str, Any], Any], values: Mapping[str, Any]) -> dict[str, Any]:
    valid: dict[str, Any] = {}
    for name, value in values.items():
        with suppress(UsageError):
            valid |= as_floats({name: read(name, value)})
    return valid


def _signature_after(
    origin: Origin, leading: Sequence[str], options: Iterable[str] = ("**options",)
) -> list[Parameter]:
    """What is left of its signature once the `leading` arguments are given."""
    if (signature := signature_of(origin.value)) is not None:
        with suppress(TypeError):
            taken = inspect.Signature(signature).bind_partial(*leading).arguments
            return [each for each in signature if each.name not in taken]
    wanted = ", ".join([*leading, *options])
    raise UsageError(f"{origin.name} cannot be called as ({wanted})")


def _is_positive(default: Any) -> bool:
    return isinstance(default, float) and default > 0


def _is_kind(interface: Interface, name: str, parameter: Parameter) -> bool:
    """Judged by the default, or else by the annotation. With neither, the name is enough."""
    kind, default = interface.options.get(name), parameter.default
    if kind is None:
        return True
    if isinstance(default, bool):
        return kind == "flag"
    if isinstance(default, Real):
        return kind in ("real", "count")
    if isinstance(default, tuple | list):
        return len(default) == interface.lengths.get(name)
    if isinstance(default, str):
        return kind == "choice"
    annotation = annotation_of(parameter).lower()
    kinds = {"bool": "flag", "float": "real", "tuple": "tuple", "str": "choice"}
    return annotation not in kinds or kinds[annotation] == kind.replace("count", "real")


def _advice(unbound: list[Parameter], takes_any: bool) -> str | None:
    numbers = [each.name for each in unbound if type(each.default) in (int, float, tuple)]
    numbers = [each for each in numbers if not _WINDOW.fullmatch(each)]
    if numbers:
        listed = ", ".join(numbers)
        return f"the target also takes {listed}; if that is an option, give --map OPTION=NAME"
    return "to vary an option through **kwargs, give --map NAME=NAME" if takes_any else None
