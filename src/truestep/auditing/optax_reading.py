"""Which rule an optax transformation follows, and the values of its options in a step."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

import jax
import optax

from truestep.adapters.libraries import get_library
from truestep.adapters.probed import Count, StateMap
from truestep.auditing.probing import find_rule_and_state
from truestep.auditing.reading import NO_DEFAULT, Found, Names, Reading, arguments_of, reading_of
from truestep.auditing.views import Terms, Unjudged
from truestep.core.errors import UsageError, summarize
from truestep.core.options import as_floats
from truestep.spec.optim import get_rule
from truestep.spec.optim.rule import Rule

_OPTAX = get_library("optax")
_RULES = {get_rule(title).name: each.value for title, each in _OPTAX.optimizers.items()}
_OWN = {**{factory: name for name, factory in _RULES.items()}, optax.amsgrad: "adam"}
# The dtype of the state is seen in the state itself, and a mask is applied here.
_INERT = ("mu_dtype", "accumulator_dtype", "mask")


class OptaxReading:
    """`optimizer` is a factory, or a transformation that is said to have these `arguments`."""

    def __init__(
        self,
        optimizer: Any,
        arguments: Mapping[str, Any],
        rule: Rule | None,
        names: Names,
        ignored: Collection[str],
    ) -> None:
        self._given, self._ignored = dict(arguments), {*ignored, *_INERT}
        self._found: Reading | str
        if _is_transformation(optimizer):
            self.title, self.transformation = "a transformation", optimizer
            self._found = self._read_built(rule, names)
            return
        self.title = getattr(optimizer, "__name__", "a transformation")
        self.transformation = _built(optimizer, arguments)
        try:
            self._found = self._read_factory(optimizer, rule, names)
        except Unjudged as why:
            self._found = str(why)

    @property
    def reading(self) -> Reading:
        if isinstance(self._found, str):
            raise Unjudged(self._found)
        return self._found

    def values(self, counts: Sequence[Any], injected: Mapping[str, Any]) -> dict[str, Any]:
        """A schedule is asked at the last count in the state, which is its own."""
        values = {**self._given, **injected}
        modelled = () if isinstance(self._found, str) else self._found.places.values()
        for name in (each for names in modelled for each in names):
            if callable(values.get(name)) and counts:
                values[name] = values[name](counts[-1])
        return values

    def terms(self, values: Mapping[str, Any]) -> Terms:
        return self.reading.terms(values, values)

    def decayed(self, params: Any) -> list[bool]:
        """For each leaf, whether the mask leaves its weight decay on."""
        mask = self._given.get("mask")
        mask = True if mask is None else mask(params) if callable(mask) else mask
        spread = jax.tree.map(lambda x, part: jax.tree.map(lambda _: bool(x), part), mask, params)
        return list(jax.tree.leaves(spread))

    def _read_factory(self, factory: Any, rule: Rule | None, names: Names) -> Reading:
        arguments = arguments_of(factory)[0]
        defaults = {name: x for name, x in arguments.items() if x is not NO_DEFAULT}
        self._given = {**defaults, **self._given}
        if own := next((name for each, name in _OWN.items() if each is factory), None):
            self._given |= {"amsgrad": True} if factory is optax.amsgrad else {}
            rule = rule or get_rule(f"{own}@optax")
            found = Found(rule, _state_by_names(rule, names))
        else:
            found = find_rule_and_state(factory, rule, names, _state_by_names)
        arguments = dict.fromkeys(self._given, NO_DEFAULT) | arguments
        return reading_of(self.title, arguments, found, names, self._ignored)

    def _read_built(self, rule: Rule | None, names: Names) -> Reading:
        if rule is None:
            raise UsageError(
                "a transformation hides its options; pass its factory, as in "
                "audit_optax(optax.adam, learning_rate=1e-3), or give rule= and its arguments"
            )
        own = arguments_of(_RULES[rule.name])[0] if rule.name in _RULES else {}
        arguments = dict.fromkeys(self._given, NO_DEFAULT) | own
        found = Found(rule, _state_by_names(rule, names))
        reading = reading_of(self.title, arguments, found, names, self._ignored)
        for option, value in as_floats(rule.options.defaults).items():
            if option != "lr" and (places := reading.places.get(option)):
                parts = value if places[1:] else [value]
                self._given = dict(zip(places, parts, strict=True)) | self._given
        return reading


def _is_transformation(value: Any) -> bool:
    return all(callable(getattr(value, name, None)) for name in ("init", "update"))


def _built(factory: Any, arguments: Mapping[str, Any]) -> Any:
    try:
        built = factory(**arguments)
    except (TypeError, ValueError) as error:
        raise UsageError(f"the transformation cannot be built: {summarize(error)}") from None
    if not _is_transformation(built):
        raise UsageError(f"the factory gave a {type(built).__name__}, and no transformation")
    return built


def _state_by_names(rule: Rule, names: Names) -> StateMap:
    known = _OPTAX.state_map(rule) if rule.name in _RULES else None
    own = known.buffers if known else {}
    buffers = {name: names.get(name, own.get(name, name)) for name in rule.buffers}
    return StateMap(buffers, Count(names.get("step", "count"), shared=True))
