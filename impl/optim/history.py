"""What L-BFGS remembers, under torch's names, and the direction that follows from it."""

from copy import deepcopy
from typing import Any, NamedTuple

import numpy as np

from truestep.core.errors import UsageError, unknown
from truestep.impl.devices import to_host
from truestep.impl.holding import FORMAT_OF_DTYPE, converted
from truestep.impl.numbers import Array
from truestep.impl.optim.checks import field, read_count, real_array
from truestep.impl.optim.vectors import Number, Space, all_finite, dot, times

_COUNTS = ("n_iter", "func_evals")
_NUMBERS = ("t", "ro", "H_diag", "prev_loss")
_LISTS = ("old_dirs", "old_stps", "ro")


class History(NamedTuple):
    """Nothing in it is ever changed in place, so one assignment commits an iteration."""

    n_iter: int = 0
    func_evals: int = 0
    d: Any = None
    t: Number = None
    old_dirs: tuple[Array, ...] = ()  # each y, the change in the gradient; oldest first
    old_stps: tuple[Array, ...] = ()  # each s, the move
    ro: tuple[Number, ...] = ()
    H_diag: Number = None
    prev_flat_grad: Any = None
    prev_loss: Number = None
    prev_flat_params: Any = None  # kept only while the point after them is not evaluated

    def learning_from(self, grad: Array, least_curvature: Number, size: int) -> "History":
        """With the pair of the last move, if it curves upwards enough, and `size` pairs at most."""
        y, s = grad - self.prev_flat_grad, times(self.t, self.d)
        curvature = dot(y, s)
        new, scale = self, curvature / dot(y, y)
        if curvature > least_curvature and 0 < scale < np.inf:
            new = self._replace(
                old_dirs=(*self.old_dirs, y),
                old_stps=(*self.old_stps, s),
                ro=(*self.ro, 1 / curvature),
                H_diag=scale,
            )
        return new._replace(**{name: getattr(new, name)[-size:] for name in _LISTS})

    def direction(self, grad: Array) -> Array:
        pairs = list(zip(self.old_dirs, self.old_stps, self.ro, strict=True))
        q, weights = -grad, []
        for y, s, ro in reversed(pairs):
            weights.append(ro * dot(s, q))
            q -= times(weights[-1], y)
        d = times(self.H_diag, q)
        for y, s, ro in pairs:
            d += times(weights.pop() - ro * dot(y, d), s)
        return d


def save_history(history: History) -> dict[str, Any]:
    def plain(value: Any) -> Any:
        if isinstance(value, tuple):
            return [plain(each) for each in value]
        return float(value) if isinstance(value, float) else deepcopy(value)

    return {name: plain(value) for name, value in history._asdict().items()}


def read_history(saved: Any, space: Space) -> History:
    """A copy of `saved`, if all of it fits."""
    values: dict[str, Any] = {}
    for name in History._fields:
        what = f"{name!r} in the saved state"
        optional = name == "prev_flat_params"
        value = saved.get(name) if optional else field(saved, name, "the saved state")
        if name in _COUNTS:
            values[name] = read_count(value, what)
        elif name in _LISTS:
            if not isinstance(value, list | tuple):
                raise UsageError(f"{what} must be a list, not {type(value).__name__}")
            values[name] = tuple(_read_value(name, each, what, space) for each in value)
        elif value is not None or (values["n_iter"] and not optional):
            values[name] = _read_value(name, value, what, space)
    for name in saved.keys() - set(History._fields):
        raise unknown("lbfgs state entry", name, History._fields)
    if len({len(values[name]) for name in _LISTS}) > 1:
        raise UsageError("'old_dirs', 'old_stps' and 'ro' in the saved state differ in length")
    if not values["n_iter"]:  # the first iteration starts afresh
        return History(func_evals=values["func_evals"])
    return History(**values)


def _read_value(name: str, value: object, what: str, space: Space) -> Any:
    result = space.read_number(value, what) if name in _NUMBERS else _vector(value, what, space)
    if not all_finite(result):
        raise UsageError(f"{what} is not finite")
    return result


def _vector(value: object, what: str, space: Space) -> Array:
    array = real_array(value, what)
    if array.shape != (space.size,):
        raise UsageError(f"{what} has shape {array.shape}; it must have {(space.size,)}")
    format, saved = FORMAT_OF_DTYPE[space.dtype], FORMAT_OF_DTYPE.get(array.dtype)
    if saved is None or not format.contains(saved):
        raise UsageError(f"{what} has dtype {array.dtype}; it must be {space.dtype}")
    copy: Array = space.device.put(converted(to_host(array), format).copy())
    return copy
