"""What each step does to the arrays of one tile.

An array has the step's rank and a first axis for the runs. Along any axis, it may have one entry
that stands for all.
"""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import reduce
from typing import Any, TypeAlias

import numpy as np

from truestep.bounds.noise.steps import Grid, Step
from truestep.bounds.noise.tiles import Box, Tile, Tiling
from truestep.core.formats import FLOAT32, FLOAT64
from truestep.core.shapes import Shape
from truestep.spec.arithmetic.tensors import NOWHERE

Array: TypeAlias = np.ndarray[Any, Any]

# A choice may go either way if its test is within so many times the largest error of the runs.
_IN_DOUBT = 6
PILOT_RUNS = 2  # which choose the forms of a glance
_EXTREME = 2.0**250
_TO_INTEGER = {"nearest": np.rint, "down": np.floor, "up": np.ceil, "zero": np.trunc}


@dataclass
class Place:
    """One tile, in one batch of runs. A `thorough` one follows overflow and underflow too."""

    inputs: Mapping[str, Array]
    tiling: Tiling
    tile: Tile
    dtype: Any
    is_thorough: bool
    draws: Mapping[Step, Array]  # one number from [0, 1) for each run
    choices: dict[Any, int]  # of each set of forms, the one that was the noisiest

    def box(self, step: Step) -> Box:
        return self.tiling.box(step, self.tile)

    def shape(self, step: Step) -> Shape:
        return tuple(each.stop - each.start for each in self.box(step))

    def full(self, step: Step, values: Array) -> Array:
        return np.broadcast_to(values, (len(values), *self.shape(step)))

    def draw(self, step: Step, rank: int) -> Array:
        return self.draws[step].astype(self.dtype).reshape(-1, *[1] * (rank - 1))

    def cut(self, step: Step, array: Array) -> Array:
        """This tile of an array that broadcasts to the step."""
        array = array.reshape((1,) * (len(step.shape) - array.ndim) + array.shape)
        sides = zip(self.box(step), array.shape, strict=True)
        return array[(None, *(side if length > 1 else slice(None) for side, length in sides))]


def ranked(values: Array, rank: int) -> Array:
    return values[(slice(None), *[None] * (rank - values.ndim))] if values.ndim < rank else values


def _round(place: Place, step: Step, values: Array) -> Array:
    """round(x·c)/c, with one c for each step and run. Equal values so get equal errors."""
    grid: Grid = step.detail
    info, scale = np.finfo(place.dtype), 2 ** (place.draw(step, values.ndim) - 0.5)
    has_underflow = grid.spacing > (0 if place.is_thorough else info.smallest_normal * 4)
    if grid.bits is None and not ((abs(values) < grid.spacing * 2**24) & (values != 0)).any():
        return _within(values, grid.largest)
    result = values * scale
    if has_underflow:
        shifter = place.dtype(1.5 * grid.spacing * 2.0**info.nmant)
        result += shifter
        result -= shifter
    if grid.bits is not None and (dropped := info.nmant + 1 - grid.bits) > 0:
        bits = result.view(f"i{result.itemsize}")
        bits += 1 << (dropped - 1)
        bits &= -(1 << dropped)
    result *= 1 / scale
    if not place.is_thorough:
        return result
    # Wider arithmetic carries what underflows here on to a later rounding. Every second run does.
    if not result[1::2].all() and (is_lost := (result == 0) & (values != 0))[1::2].any():
        is_lost[::2] = False
        result = np.where(is_lost, values * (1 + _jitter(place, step, values) / 2), result)
    return _within(result, grid.largest)


def _within(values: Array, largest: float, sizes: Array | None = None) -> Array:
    is_outside = abs(values if sizes is None else sizes) > largest
    return np.where(is_outside, np.nan, values) if is_outside.any() else values


def _regrouped(place: Place, step: Step, product: Array, *factors: Array) -> Array:
    """In another order, some of the factors may underflow or overflow before the rest apply."""
    grid: Grid = step.detail
    most = math.prod(float(np.fmax.reduce(abs(x), None, initial=1)) for x in factors)
    least = np.min(abs(product), initial=np.inf, where=product != 0)
    if most <= grid.largest and most * grid.spacing * 2.0 ** (grid.bits or 0) < least:
        return product
    reach = reduce(np.multiply, (np.maximum(abs(each), 1) for each in factors))
    lost = np.minimum(abs(product), grid.spacing * reach)
    return _within(product + lost * _jitter(place, step, product) * 0.3, grid.largest, reach)


def _absorbed(place: Place, step: Step, value: Array, shared: Array, *terms: Array) -> Array:
    """The first term has the factor `shared`. What is lost of it is alike wherever that is."""
    most = abs(sum(terms[2:], terms[1])) * (float(step.detail.roundoff) / 3)
    return np.asarray(value + np.clip(terms[0], -most, most) * _jitter(place, step, shared))


def _again(place: Place, step: Step, values: Array) -> Array:
    """Half of the runs take the value of another run."""
    half = len(values) // 2
    return np.concatenate([values[:half], np.roll(values, 1, 0)[half:]]) if half else values


def jitter(draws: Array, keys: Array, dtype: Any = float) -> Array:
    """For each run's draw, numbers of mean 0 and variance 1 that are equal where the keys are."""
    width = 8 * keys.itemsize
    odd = (draws * 2.0 ** (width - 2)).astype(f"i{keys.itemsize}") | 1
    mixed = np.ascontiguousarray(keys).view(odd.dtype) * odd.reshape(-1, *[1] * (keys.ndim - 1))
    mixed ^= mixed >> width // 2
    mixed *= odd[0]
    return np.asarray(mixed.astype(keys.dtype) * dtype(3**0.5 * 2.0 ** (1 - width)))


def _jitter(place: Place, step: Step, keys: Array) -> Array:
    return jitter(place.draws[step], keys, place.dtype)


def _input(place: Place, step: Step) -> Array:
    """Products of extreme doubles leave the runs' own range. A mask is far below 0, and stays."""
    values = place.cut(step, place.inputs[step.detail]).astype(place.dtype)
    if not place.is_thorough:
        return values
    is_usual = (
        (values > -np.inf) & (values < _EXTREME) & ((abs(values) > 1 / _EXTREME) | (values == 0))
    )
    return values if is_usual.all() else np.where(is_usual, values, np.nan)


def _number(place: Place, step: Step) -> Array:
    _, rounded, doubt = step.detail
    off = doubt * (place.draw(step, 1) - 0.5) * 2 if doubt else 0
    return np.atleast_1d(rounded + off).astype(place.dtype)


def contract(shape: Shape, axes: tuple[int, ...], *factors: Array) -> Array:
    """The sum along `axes` of one array or of the products of two. `shape` is that of the terms."""
    kept = [at + 1 for at in axes]
    repeats = math.prod(shape[at - 1] for at in kept if all(x.shape[at] == 1 for x in factors))
    if len(factors) == 1:
        result = factors[0].sum(tuple(kept), keepdims=True)
    else:
        inner = [at for at in kept if factors[0].shape[at] == factors[1].shape[at]]
        alone = [tuple(at for at in kept if x.shape[at] != 1 and at not in inner) for x in factors]
        x, y = (
            x.sum(own, keepdims=True) if own else x for x, own in zip(factors, alone, strict=True)
        )
        result = _product(x, y, inner)
    return np.asarray(result * result.dtype.type(repeats) if repeats != 1 else result)


def _product(x: Array, y: Array, inner: list[int]) -> Array:
    free = [at for at in range(x.ndim) if at not in inner]
    rows, columns = (
        [at for at in free if a.shape[at] != 1 == b.shape[at]] for a, b in ((x, y), (y, x))
    )
    if not (rows and columns):
        every = list(range(x.ndim))
        return np.expand_dims(np.einsum(x, every, y, every, free), inner)
    batch = [at for at in free if at not in rows + columns]

    def matrix(array: Array, *groups: list[int]) -> Array:
        order = [at for each in groups for at in each]
        sizes = [math.prod(array.shape[at] for at in each) for each in groups]
        return array.transpose(*order, *(set(free) - set(order))).reshape(sizes)

    product = matrix(x, batch, rows, inner) @ matrix(y, batch, inner, columns)
    order = [*batch, *rows, *columns, *inner]
    sizes = [1 if at in inner else (y if at in columns else x).shape[at] for at in order]
    return np.asarray(product.reshape(sizes).transpose(np.argsort(order)))


def _reduced(step: Step, values: Array) -> Array:
    """Without the leading axes that the step's shape leaves out."""
    return values.reshape(len(values), *values.shape[values.ndim - len(step.shape) :])


def _sum(place: Place, step: Step, *factors: Array) -> Array:
    return _reduced(step, contract(place.shape(step.arguments[0]), step.axes, *factors))


def _size(place: Place, step: Step, *factors: Array) -> Array:
    """The sum of the terms' magnitudes, where no factor but 0 counts as less than the detail."""
    least = step.detail
    sizes = [np.where(x == 0, x, np.maximum(abs(x), least)) if least else abs(x) for x in factors]
    return _sum(place, step, *sizes)


def _in_rows(place: Place, step: Step, terms: Array) -> tuple[Array, float]:
    """With a last axis along the step's sum; and how many such parts the whole sum has."""
    whole, shape = step.arguments[0].shape, place.shape(step.arguments[0])
    length, part = (math.prod(each[at] for at in step.axes) for each in (whole, shape))
    axes = [at + 1 for at in step.axes]
    spread = [shape[at - 1] if at in axes else size for at, size in enumerate(terms.shape)]
    rows = np.moveaxis(np.broadcast_to(terms, spread), axes, range(-len(axes), 0))
    return rows.reshape(*rows.shape[: rows.ndim - len(axes)], part), length / max(part, 1)


def _from_rows(step: Step, values: Array) -> Array:
    return _reduced(step, np.expand_dims(values, [at + 1 for at in step.axes]))


def _bias(place: Place, step: Step, *factors: Array) -> Array:
    """The relative error of really adding up each factor's magnitudes, in index order.

    Terms that repeat, or that are too small to move the sum, make it grow as their count does.
    """
    accumulator, errors = step.detail.accumulator, np.zeros((1,) * (len(step.shape) + 1))
    for each in factors if accumulator.contains(FLOAT32) and step.arguments[0].size else ():
        rows, parts = _in_rows(place, step, abs(each))
        rows = rows / np.maximum(rows.max(-1, keepdims=True), np.finfo(rows.dtype).tiny)
        terms = rows * (1 + place.draw(step, rows.ndim))
        # In C order NumPy adds in pairs, so that `exact` is far nearer the truth in float64 too.
        terms = terms.astype(np.float64 if accumulator.contains(FLOAT64) else np.float32, "C")
        terms[..., 0] += terms.sum(-1) * ((parts - 1) / 2)  # it goes on from the tiles before it
        exact = terms.sum(-1, np.float64)
        error = (terms.cumsum(-1)[..., -1] - exact) / np.where(exact > 0, exact, 1)
        errors = errors + _from_rows(step, error * (1 + 1 / parts) / 2)
    return errors


def _lag(place: Place, step: Step, terms: Array) -> Array:
    """What a running mean loses as its updates are rounded. On a trend they all round alike."""
    rows, parts = _in_rows(place, step, terms)
    length = rows.shape[-1]
    means = rows.cumsum(-1) / np.arange(1, length + 1)
    gaps = rows[..., 1:] - means[..., :-1]
    counts = np.arange(2, length + 1) + (parts - 1) / 2 * length
    ulps = abs(means[..., 1:]) * (counts * float(step.detail.roundoff)) + np.finfo(float).tiny
    ulps = ulps * (1 + place.draw(step, rows.ndim))
    lost = np.nan_to_num(gaps - np.rint(gaps / ulps) * ulps, nan=0, posinf=0, neginf=0)
    return _from_rows(step, lost.sum(-1) / (length * parts))


def _scattered(place: Place, step: Step, value: Array, squares: Array) -> Array:
    """Equal terms may be rounded unlike, as in tiles that each have their own maximum."""
    return np.asarray(value + np.sqrt(squares) * step.detail * _jitter(place, step, squares))


def _drift(place: Place, step: Step, value: Array, size: Array, *bias: Array) -> Array:
    """A sum, off by what the worst order of its additions gives."""
    usual, _, underflow, largest = step.detail
    reach = size + abs(value)  # twice the largest partial sum of any order
    error = reach * (np.maximum(abs(bias[0]), usual) / 2 if bias else usual / 2)
    if place.is_thorough:
        error = _within(error + np.minimum(size, underflow), largest, size)
    return np.asarray(value + error * _jitter(place, step, size))


def _running_squares(place: Place, step: Step, plain: Array, values: Array) -> Array:
    """In one pass, each deviation is taken from a mean that is off as a long sum is."""
    shape = place.shape(step.arguments[1])
    count = math.prod(shape[at] for at in step.axes)
    slip = _reduced(step, contract(shape, step.axes, abs(values))) * (step.detail.usual / count)
    error = slip * (np.sqrt(count * abs(plain)) + count * slip)
    return np.asarray(plain + error * _jitter(place, step, plain))


def _noisiest(place: Place, step: Step, true: Array, *forms: Array) -> Array:
    """For each element, the form whose runs are farthest from the truth."""
    spreads = [abs(each - true).sum(0, keepdims=True) for each in forms]
    result, most = forms[0], spreads[0]
    for form, spread in zip(forms[1:], spreads[1:], strict=True):
        result = np.where((spread > most) | np.isnan(spread), form, result)
        most = np.maximum(most, spread)
    if len(place.draws[step]) == PILOT_RUNS:
        merits = [_merit(each / most) for each in spreads]
        # A later form costs more, so it must be clearly the better.
        place.choices[step.detail] = next(k for k, x in enumerate(merits) if x >= 0.9 * max(merits))
    return result


def _merit(shares: Array) -> float:
    """Of a form for the glances, which cannot accept where it is far quieter than another."""
    return float(np.nan_to_num(shares).sum() / (1 + 64 * np.mean(shares < 1 / 32)))


def _doubt(values: Array, true: Array) -> Array:
    return np.asarray(_IN_DOUBT * abs(values - true).max(0, keepdims=True))


def _doubted(place: Place, step: Step, values: Array, true: Array) -> Array:
    """Where a function is far from linear over its argument's errors, a few runs miss the worst.

    Near a pole the result is undecided. Elsewhere the errors are made larger.
    """
    doubt = _doubt(values, true)
    if not (is_curved := doubt > (abs(true) if step.detail else 1.5)).any():
        return values
    return np.where(is_curved, np.nan if step.detail else true + 3 * (values - true), values)


def _turns(place: Place, step: Step, shape: Shape, count: int) -> Array:
    """Numbers below `count`, at random. The first few runs give each of them to all elements."""
    draws = place.draws[step]
    rng = np.random.default_rng(int(draws[0] * 2**32))
    turns = rng.integers(0, count, (len(draws), *shape[1:]), np.int8)
    turns[:count] = ranked(rng.permutation(count)[: len(turns)], len(shape))
    return turns


def _between(place: Place, step: Step, *values: Array) -> Array:
    turns = _turns(place, step, np.broadcast_shapes(*(x.shape for x in values)), len(values))
    return np.asarray(np.choose(turns, values))


def _by_sign(place: Place, step: Step, test: Array, *others: Array) -> Array:
    """Given the true test too, the runs take any branch where it is in doubt."""
    negative, zero, positive, *true = others
    if true and (is_in_doubt := abs(true[0]) < _doubt(test, true[0])).any():
        test = np.where(is_in_doubt, _turns(place, step, is_in_doubt.shape, 3) - 1.0, test)
    rest = zero if zero is positive else np.where(test > 0, positive, zero)
    result = np.where(test < 0, negative, rest)
    return np.where(np.isnan(test), np.nan, result) if np.isnan(test).any() else result


def _quantized(place: Place, step: Step, values: Array, *true: Array) -> Array:
    """Given the true values too, the runs take the code on each side of a boundary in doubt."""
    grid, direction = step.detail

    def spacing(x: Array) -> Any:
        if grid is None:
            return 1.0
        exponents = np.where(x == 0, grid.min_exponent, np.frexp(x)[1] - 1)
        return np.ldexp(1.0, np.maximum(exponents, grid.min_exponent) - grid.fraction_bits)

    x = values.astype(float)
    if true and (doubt := _doubt(values, true[0])).any():
        x = x + np.minimum(doubt, spacing(x)) * (2 * _turns(place, step, x.shape, 2) - 1)
    if grid is not None:
        largest = float(min(grid.largest, FLOAT64.largest))
        x = np.clip(x, -largest, largest)
    unit = np.maximum(spacing(x), np.finfo(float).smallest_subnormal)
    return np.asarray((_TO_INTEGER[direction](x / unit) * unit).astype(place.dtype))


def _shares(place: Place, step: Step, values: Array, *true: Array) -> Array:
    """Given the true values too, each that may be the greatest wins in some runs."""
    present, to_first = step.detail.attribute
    own = np.where(place.cut(step, present), place.full(step, true[0] if true else values), -np.inf)
    doubt = _doubt(values, true[0]).max(-1, keepdims=True) if true else 0
    wins = own + 2 * doubt >= own.max(-1, keepdims=True, initial=-np.inf)
    wins = wins & (wins.cumsum(-1) == 1) if to_first and not true else wins
    count = wins.sum(-1, keepdims=True).astype(place.dtype)
    if not true:
        return np.asarray(wins / count)
    turns = _turns(place, step, wins.shape, 2)
    return np.asarray(wins * np.where(count == 1, 1, turns) + 0 / count)


def _take(place: Place, step: Step, *sources: Array) -> Array:
    positions, runs = place.cut(step, step.detail)[0, ...], max(map(len, sources), default=1)
    if any(place.shape(each) != each.shape for each in step.arguments):
        whole, positions, start, before = positions, np.full(positions.shape, NOWHERE), 0, 0
        for source, shape in ((each, place.shape(each)) for each in step.arguments):
            is_own = (start <= whole) & (whole < start + source.size)
            indices = np.unravel_index(whole[is_own] - start, source.shape) if shape else ()
            own = [x - side.start for x, side in zip(indices, place.box(source), strict=True)]
            positions[is_own] = before + (np.ravel_multi_index(own, shape) if shape else 0)
            start, before = start + source.size, before + math.prod(shape)
    pairs = zip(step.arguments, sources, strict=True)
    flat = [np.broadcast_to(x, (runs, *place.shape(each))).reshape(runs, -1) for each, x in pairs]
    return np.concatenate([*flat, np.zeros((runs, 1), place.dtype)], 1).take(positions, 1)


def _select(place: Place, step: Step, chosen: Array, other: Array) -> Array:
    return np.where(place.cut(step, step.detail.mask), chosen, other)


def _guard(place: Place, step: Step, value: Array, *witnesses: Array) -> Array:
    for each in (x for x in witnesses if not np.isfinite(x).all()):
        value = np.where(np.isfinite(each), value, np.nan)
    return value


def _greatest(place: Place, step: Step, values: Array) -> Array:
    return _reduced(step, values.max(tuple(at + 1 for at in step.axes), keepdims=True))


def _special(name: str) -> Callable[..., Array]:
    def apply(place: Place, step: Step, values: Array) -> Array:
        from scipy import special  # it takes long to import

        return np.asarray(getattr(special, name)(values))

    return apply


def _plain(function: Callable[..., Any]) -> Callable[..., Array]:
    return lambda place, step, *arrays: function(*arrays)


_UFUNCS = "add multiply negative reciprocal absolute maximum sqrt power exp log log1p tanh cos sin"

OPERATIONS: dict[str, Callable[..., Array]] = {
    **{name: _plain(getattr(np, name)) for name in _UFUNCS.split()},
    **{name: _special(name) for name in ("erf", "erfc")},
    "integer_power": lambda place, step, x: x**step.detail,
    "input": _input,
    "number": _number,
    "true number": lambda place, step: np.array([step.detail.true], place.dtype),
    "round": _round,
    "flush": _round,
    "regrouped": _regrouped,
    "absorbed": _absorbed,
    "again": _again,
    "guard": _guard,
    "doubted": _doubted,
    "noisiest": _noisiest,
    "between": _between,
    "by_sign": _by_sign,
    "quantized": _quantized,
    "shares": _shares,
    "broadcast": _plain(lambda x: x),
    "reshape": lambda place, step, x: place.full(step.arguments[0], x).reshape(
        len(x), *place.shape(step)
    ),
    "select": _select,
    "take": _take,
    "greatest": _greatest,
    "sum": _sum,
    "size": _size,
    "bias": _bias,
    "lag": _lag,
    "squares": lambda place, step, *factors: _sum(place, step, *map(np.square, factors)),
    "scattered": _scattered,
    "lagging": _plain(np.subtract),
    "drift": _drift,
    "running_squares": _running_squares,
}
