"""Audits an optax transformation, from inside a compiled step too."""

import threading
from collections.abc import Collection, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import jax
import numpy as np
import optax

from truestep.adapters.optimizers import numbered
from truestep.auditing.audits import Audit
from truestep.auditing.optax_reading import OptaxReading
from truestep.auditing.reading import Names
from truestep.auditing.report import AuditReport
from truestep.auditing.settings import Settings
from truestep.auditing.views import Terms, Unjudged, View, Views, checked_view, or_reason
from truestep.spec.optim.rule import Rule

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
        self._optax = OptaxReading(optimizer, arguments, rule, names, ignored)
        super().__init__(self._optax.title, settings)
        self._lock = threading.RLock()

    def init(self, params: Any) -> Any:
        return self._optax.transformation.init(params)

    def update(self, updates: Any, state: Any, params: Any = None, **extra: Any) -> tuple[Any, Any]:
        changes, new_state = self._optax.transformation.update(updates, state, params, **extra)
        if self._recorder:
            with self._guarded():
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
            self._notes = [note]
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
        with self._lock, self._guarded():
            on_host = map(np.asarray, leaves)
            arrays, (params, grads, new_params), old, new = structure.unflatten(on_host)
            terms = or_reason(self._optax.terms, {**fixed, **arrays})

            def views(tensors: Mapping[str, Any], given: Mapping[str, Any], held: Any) -> Views:
                if isinstance(terms, str):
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

            self._begin(partial(views, params, grads, old))
            self._end(partial(views, new_params, {}, new))

    def _view(self, terms: Terms, param: Any, grad: Any, own: Any, shared: Any) -> View:
        reading = self._optax.reading
        keys, count = reading.state.buffers, reading.state.count
        for key, each in (*own.items(), *shared.items()):
            is_known = key in (*keys.values(), *reading.ignored)
            if not is_known and (each.size > 1 or key in own):
                raise Unjudged(f"its state {key!r} is no part of {terms.rule.name}")
        buffers = {name: own.get(key) for name, key in keys.items()}
        numbers = (
            {"step": shared[count.key] - count.offset} if count and count.key in shared else {}
        )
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
