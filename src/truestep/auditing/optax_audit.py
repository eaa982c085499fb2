"""Audits an optax transformation, from inside a compiled step too."""

import threading
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import jax
import numpy as np
import optax

from truestep.adapters.libraries import get_library
from truestep.adapters.optimizers import numbered
from truestep.adapters.probed import Count, StateMap
from truestep.auditing.audits import Audit, Course, Settings
from truestep.auditing.reading import (
    NO_DEFAULT,
    Found,
    Names,
    Reading,
    arguments_of,
    find_rule_and_state,
    reading_of,
)
from truestep.auditing.report import AuditReport
from truestep.auditing.views import Terms, Unjudged, View, Views, checked_view, or_reason
from truestep.core.errors import UsageError, summarize
from truestep.core.options import as_floats
from truestep.spec.optim import get_rule
from truestep.spec.optim.rule import Rule

_OPTAX = get_library("optax")
_RULES = {get_rule(title).name: each.value for title, each in _OPTAX.optimizers.items()}
_OWN = {**{factory: name for name, factory in _RULES.items()}, optax.amsgrad: "adam"}
# The dtype of the state is seen in the state itself, and a mask is applied here.
_INERT = ("mu_dtype", "accumulator_dtype", "mask")


class _OptaxReading:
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
        self._found: Reading | Unjudged
        if _is_transformation(optimizer):
            self.title, self.transformation = "a transformation", optimizer
            self._found = self._read_built(rule, names)
            return
        self.title = getattr(optimizer, "__name__", "a transformation")
        self.transformation = _built(optimizer, arguments)
        self._found = or_reason(self._read_factory, optimizer, rule, names)

    @property
    def reading(self) -> Reading:
        if isinstance(self._found, Unjudged):
            raise Unjudged(*self._found.args)
        return self._found

    def values(self, counts: Sequence[Any], injected: Mapping[str, Any]) -> dict[str, Any]:
        """A schedule is asked at the last count in the state, which is its own."""
        values = {**self._given, **injected}
        modelled = () if isinstance(self._found, Unjudged) else self._found.places.values()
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
    running = {name: names.get(name, name) for name in rule.running}
    return StateMap(buffers, Count(names.get("step", "count"), shared=True), running=running)


# For each tensor's name, or for None if they are shared: the leaves of state by their names.
Leaves = dict[str | None, dict[str, Any]]


class OptaxAudit(Audit):
    """Use it in place of the transformation: it has `init` and `update`, and the same state."""

    def __init__(
        self,
        optimizer: Any,
        arguments: Mapping[str, Any],
        settings: Settings,
        rule: Rule | None,
        names: Names,
        ignored: Collection[str],
    ) -> None:
        self._optax = _OptaxReading(optimizer, arguments, rule, names, ignored)
        super().__init__(self._optax.title, settings)
        self._course, self._lock = Course(self._auditor), threading.RLock()

    def init(self, params: Any) -> Any:
        return self._optax.transformation.init(params)

    def update(self, updates: Any, state: Any, params: Any = None, **extra: Any) -> tuple[Any, Any]:
        changes, new_state = self._optax.transformation.update(updates, state, params, **extra)
        if self._auditor.recorder:
            with self._auditor.guarded():
                self._send(updates, state, params, changes, new_state)
        return changes, new_state

    @property
    def report(self) -> AuditReport:
        jax.effects_barrier()  # type: ignore[no-untyped-call]
        with self._lock:
            return super().report

    def close(self) -> None:
        jax.effects_barrier()  # type: ignore[no-untyped-call]
        super().close()

    def _send(self, grads: Any, state: Any, params: Any, changes: Any, new_state: Any) -> None:
        """Runs when the step is traced, and has `_receive` called whenever it is taken."""
        if params is None:
            params = jax.tree.map(jax.numpy.zeros_like, grads)
            note = "update was given no parameters, so it was judged as a step from zero"
            self._auditor.findings.notes = [note]
        paths = {path: _name(path) for path, _ in jax.tree_util.tree_leaves_with_path(params)}
        old, new = _leaves(state, paths), _leaves(new_state, paths)
        counts = [x for name, x in old[None].items() if name.partition("#")[0] == "count"]
        values = self._optax.values(counts, getattr(new_state, "hyperparams", {}))
        arrays = {name: x for name, x in values.items() if isinstance(x, jax.Array)}
        # The caller's own sum, so that the compiler fuses the step as it would without an audit.
        trees = (params, grads, optax.apply_updates(params, changes))
        tensors = [dict(zip(paths.values(), jax.tree.leaves(x), strict=True)) for x in trees]
        decayed = dict(zip(paths.values(), self._optax.decayed(params), strict=True))
        fixed = {name: x for name, x in values.items() if name not in arrays}
        leaves, structure = jax.tree.flatten((arrays, tensors, [*old.values()], [*new.values()]))
        receive = partial(self._receive, structure, [*old], fixed, decayed)
        jax.debug.callback(receive, *map(_plain, leaves))

    def _receive(
        self, structure: Any, owners: Any, fixed: Any, decayed: Mapping[str, bool], *leaves: Any
    ) -> None:
        with self._lock, self._auditor.guarded():
            on_host = map(np.asarray, leaves)
            arrays, (params, grads, new_params), old, new = structure.unflatten(on_host)
            terms = or_reason(self._optax.terms, {**fixed, **arrays})

            def views(tensors: Mapping[str, Any], given: Mapping[str, Any], held: Any) -> Views:
                if isinstance(terms, Unjudged):
                    return dict.fromkeys(decayed, terms)
                state = dict(zip(owners, held, strict=True))
                undecayed = replace(terms, options={**terms.options, "weight_decay": 0})
                return {
                    name: or_reason(
                        self._view,
                        terms if has_decay else undecayed,
                        tensors[name],
                        given.get(name),
                        state[name],
                        state[None],
                    )
                    for name, has_decay in decayed.items()
                }

            self._course.begin(partial(views, params, grads, old))
            self._course.end(partial(views, new_params, {}, new))

    def _view(self, terms: Terms, param: Any, grad: Any, own: Any, shared: Any) -> View:
        reading = self._optax.reading
        keys, count = reading.state.buffers, reading.state.count
        for key, each in (*own.items(), *shared.items()):
            is_known = key in (*keys.values(), *reading.state.running.values(), *reading.ignored)
            if not is_known and (each.size > 1 or key in own):
                raise Unjudged.of_state(key, terms.rule)
        buffers = {name: own.get(key) for name, key in keys.items()}
        held = {**shared, **own}
        numbers = {name: held[key] for name, key in reading.state.running.items() if key in held}
        if count and count.key in shared:
            numbers["step"] = shared[count.key] - count.offset
        return checked_view(terms, param, grad, buffers, numbers)


def _name(path: tuple[Any, ...]) -> str:
    return jax.tree_util.keystr(path) or "param"


def _plain(leaf: Any) -> Any:
    is_key = isinstance(leaf, jax.Array) and jax.numpy.issubdtype(leaf.dtype, jax.dtypes.prng_key)
    return jax.random.key_data(leaf) if is_key else leaf


def _leaves(state: Any, paths: Mapping[tuple[Any, ...], str]) -> Leaves:
    """A leaf is a tensor's if its path ends in the tensor's. It is named by what comes before."""
    places, values = [], []
    for path, leaf in jax.tree_util.tree_leaves_with_path(state):
        words = [getattr(each, "name", getattr(each, "key", None)) for each in path]
        if words and str(words[0]).startswith("hyperparams"):
            continue
        cut = next((at for at in range(1, len(path) + 1) if path[at:] in paths), None)
        if np.ndim(leaf) == 0 and jax.numpy.issubdtype(jax.numpy.result_type(leaf), np.integer):
            cut = None
        names = [each for each in words[:cut] if isinstance(each, str)]
        places.append((None if cut is None else paths[path[cut:]], names[-1] if names else "leaf"))
        values.append(leaf)
    found: Leaves = {owner: {} for owner in (None, *paths.values())}
    for (owner, name), leaf in zip(numbered(places), values, strict=True):  # type: ignore[arg-type]
        found[owner][name] = leaf  # type: ignore[index]
    return found
