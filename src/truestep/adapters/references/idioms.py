"""Finds the built-in ops that a reference writes out, so that they get those ops' admitted forms.

A reference says what is computed, and not how. Each idiom gives an equal value or None.
"""

import math
import operator
from collections.abc import Callable, Hashable, Iterator, Sequence
from fractions import Fraction
from functools import reduce
from itertools import permutations
from typing import Any, NamedTuple

import numpy as np

from truestep.adapters.references import functions
from truestep.adapters.references.graph import (
    Labels,
    Tensor,
    arranged,
    built_in,
    contract,
    elementwise,
    is_number,
    lift,
    node,
    number_in,
    permute,
    positions_in,
    reshape,
    restored,
    select,
    sizes_of,
    spread,
    unspread,
)
from truestep.adapters.references.masks import Masks
from truestep.core.op_table import ATTENTION
from truestep.spec.arithmetic.expression import ordered

Axes = tuple[int, ...]
Factor = tuple[Tensor, Fraction]  # and its exponent

_ONE, _ROOT = Fraction(1), Fraction(1, 2)
_REDUCTIONS = ("sum", "mean", "var", "max", "logsumexp")
_ON_EACH = ("negate", "add", "multiply", "divide", "power", "log", "stop_gradient", "maximum")
_ON_SCORES = ("add", "multiply", "divide", "tanh")
_HALVES = ((lift(_ROOT), _ONE), (lift(2), -_ONE))
# For the function in a gate of GELU: its count of terms, its name, and the polynomial inside.
_GATES = {
    "erf": (2, "none", [0, 0.5**0.5]),
    "erfc": (1, "none", [0, -(0.5**0.5)]),
    "tanh": (2, "tanh", [each * (2 / math.pi) ** 0.5 for each in (0, 1, 0, 0.044715)]),
}


def recognised(outputs: Sequence[Tensor], masks: Masks) -> list[Tensor]:
    new: dict[Any, Any] = {}
    for old in ordered(outputs, lambda each: each.operands):
        arguments = [new.get(each, each) for each in old.arguments]
        new[old] = _rewritten(_rebuilt(old, arguments), masks)
    return [new[each] for each in outputs]


def _rewritten(x: Tensor, masks: Masks) -> Tensor:
    if x.op == "reshape" and x.arguments[0].op in _ON_EACH:
        return reshape(_rewritten(x.arguments[0], masks), x.shape)
    if x.op == "contract":
        return _attention(_with_sinks(x) or x, masks) or x
    found = next(filter(None, (idiom(x) for idiom in _IDIOMS.get(x.op, ()))), None)
    if found is None and x.op in ("multiply", "divide"):
        found = _gelu(x, 2 * min(float(masks.storage.roundoff), 2**-24))
    if found is None and x.op in ("multiply", "divide") and (found := _late_division(x)):
        found = _attention(found, masks)
    return _rewritten(spread(found, x.shape), masks) if found else x


def _rebuilt(old: Tensor, arguments: list[Any]) -> Tensor:
    """A function of reductions is moved to where their axes are still kept."""
    if old.op == "reshape":
        return reshape(arguments[0], old.shape)
    if old.op == "permute":
        return permute(arguments[0], old.detail)
    if old.op not in _ON_EACH:
        return node(old.op, arguments, old.detail, old.shape)
    inner = [x.arguments[0] if x.op == "reshape" else x for x in arguments]
    shapes = {(x.shape, y.shape) for x, y in zip(arguments, inner, strict=True) if y.shape}
    if len(shapes) == 1 and all(map(_is_reduced, inner)):
        return reshape(elementwise(old.op, *inner), old.shape)
    return spread(elementwise(old.op, *arguments), old.shape)


def _is_reduced(x: Tensor, depth: int = 6) -> bool:
    if x.op in _ON_EACH:
        return bool(depth) and all(_is_reduced(each, depth - 1) for each in x.arguments)
    return x.op in (*_REDUCTIONS, "number")


def _terms(x: Tensor) -> list[Tensor]:
    return [y for each in x.arguments for y in _terms(each)] if x.op == "add" else [x]


def _factors(x: Tensor, exponent: Fraction = _ONE, depth: int = 6) -> list[Factor]:
    if x.op in ("multiply", "divide") and depth and abs(exponent) == 1:
        left, right = x.arguments
        sign = 1 if x.op == "multiply" else -1
        return _factors(left, exponent, depth - 1) + _factors(right, sign * exponent, depth - 1)
    if x.op == "power" and isinstance(power := number_in(x.arguments[1]), Fraction):
        is_open = abs(exponent) == 1 and power in (-1, _ROOT, -_ROOT)
        return _factors(x.arguments[0], exponent * power, depth) if is_open else [(x, exponent)]
    return [(x, exponent)]


def _pairs(x: Tensor) -> Iterator[tuple[Tensor, Tensor, Fraction, list[Factor]]]:
    """Each factor, with each divisor and its exponent, and the other factors."""
    factors = _factors(x)
    for above in (x for x in range(len(factors)) if factors[x][1] == 1):
        for below in (x for x in range(len(factors)) if factors[x][1] < 0):
            rest = [each for at, each in enumerate(factors) if at not in (above, below)]
            yield factors[above][0], *factors[below], rest


def _times(x: Tensor, factors: Sequence[Factor]) -> Tensor:
    for each, exponent in factors:
        x = x / each if exponent == -1 else x * each**exponent
    return x


def _axes(x: Tensor) -> Axes:
    dim = x.attributes["dim"]
    return dim if isinstance(dim, tuple) else (dim,)


def _reduces(x: Tensor, op: str, values: Tensor) -> bool:
    return x.op == op and x.arguments[0] is values


def _less(x: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
    """The ways to read it as a difference."""
    for left, right in (x.arguments, x.arguments[::-1]) if x.op == "add" else ():
        if right.op == "negate":
            yield left, right.arguments[0]


def _over(x: Tensor, axes: Axes, function: Callable[[Tensor, int], Tensor]) -> Tensor:
    """A function of rows along one axis, on rows that may run along several."""
    if len(axes) == 1:
        return function(x, axes[0])
    order = [*(at for at in range(x.ndim) if at not in axes), *axes]
    moved, kept = permute(x, order), x.ndim - len(axes)
    rows = function(reshape(moved, (*moved.shape[:kept], math.prod(moved.shape[kept:]))), kept)
    return permute(reshape(rows, moved.shape), np.argsort(order).tolist())


# Softmax


def _shift(x: Tensor, axes: Axes) -> tuple[Tensor, Tensor | None]:
    """Without the greatest value that is taken from each row, which the built-in ops do too."""
    for values, shift in _less(x):
        top = shift.arguments[0] if shift.op == "stop_gradient" else shift
        if _reduces(top, "max", values) and _axes(top) == axes:
            return values, shift
    return x, None


def _rows(x: Tensor, axes: Axes, name: str) -> Tensor:
    return _over(_shift(x, axes)[0], axes, lambda rows, at: functions.softmax(rows, at, name))


def _softmax(x: Tensor) -> Tensor | None:
    for above, below, exponent, rest in _pairs(x):
        if above.op == "exp" and exponent == -1 and _reduces(below, "sum", above):
            return _times(_rows(above.arguments[0], _axes(below), "softmax"), rest)
    return None


def _exp_of_log_softmax(x: Tensor) -> Tensor | None:
    (inner,) = x.arguments
    return _rows(inner.arguments[0], _axes(inner), "softmax") if inner.op == "log_softmax" else None


def _logsumexp(x: Tensor) -> Tensor | None:
    match x.arguments[0]:
        case Tensor("sum", (Tensor("exp", (values,)),)) as total:
            return functions.logsumexp(values, _axes(total), True)
    return None


def _shifted_back(x: Tensor) -> Tensor | None:
    for found, other in (x.arguments, x.arguments[::-1]):
        if found.op == "logsumexp":
            values, shift = _shift(found.arguments[0], _axes(found))
            if shift is other:
                return functions.logsumexp(values, _axes(found), True)
    return None


def _log_softmax(x: Tensor) -> Tensor | None:
    for values, shift in _less(x):
        if _reduces(shift, "logsumexp", values):
            return _rows(values, _axes(shift), "log_softmax")
    return None


def _unshifted(x: Tensor) -> Tensor | None:
    values, shift = _shift(x.arguments[0], _axes(x))
    return shift and functions.softmax(values, _axes(x)[0], x.op)


# Activations


def _sigmoid(x: Tensor) -> Tensor | None:
    for at, (below, exponent) in enumerate(factors := _factors(x)):
        terms = {each.op: each for each in below.arguments} if below.op == "add" else {}
        if exponent == -1 and "exp" in terms and is_number(terms.get("number"), 1):
            (power,) = terms["exp"].arguments
            rest = [*factors[:at], *factors[at + 1 :]]
            if (terms["exp"], _ONE) in rest:
                rest.remove((terms["exp"], _ONE))
                return _times(functions.sigmoid(power), rest)
            negated = power.arguments[0] if power.op == "negate" else -power
            return _times(functions.sigmoid(negated), rest)
    return None


def _silu(x: Tensor) -> Tensor | None:
    factors = _factors(x)
    for gate in (each for each, exponent in factors if each.op == "sigmoid" and exponent == 1):
        if (gate.arguments[0], _ONE) in factors:
            factors.remove((gate, _ONE))
            factors.remove((gate.arguments[0], _ONE))
            return _times(functions.silu(gate.arguments[0]), factors)
    return None


def _gelu(x: Tensor, tolerance: float) -> Tensor | None:
    """Its constants have no exact spelling, so each may be off by the relative `tolerance`."""
    factors = _factors(x)
    for gate, value in permutations([each for each, exponent in factors if exponent == 1], 2):
        terms = [each for each in _terms(gate) if not is_number(each, 1)]
        if len(terms) != 1 or terms[0].op not in _GATES:
            continue
        count, approximate, wanted = _GATES[terms[0].op]
        found = _polynomial(terms[0].arguments[0], value)
        if len(_terms(gate)) != count or found is None or len(found) != len(wanted):
            continue
        if np.allclose(found.coef, wanted, tolerance, 0):
            factors.remove((gate, _ONE))
            factors.remove((value, _ONE))
            halves = [each for each in factors if each in _HALVES][:1]
            for each in halves:
                factors.remove(each)
            result = functions.gelu(value, approximate=approximate)
            return _times(result if halves else 2 * result, factors)
    return None


def _polynomial(x: Tensor, value: Tensor, depth: int = 6) -> Any:
    """`x` as a polynomial in `value`, or None."""
    if x is value or x.op == "number":
        return np.polynomial.Polynomial([0, 1] if x is value else [float(x.detail)])
    if x.op not in ("negate", "add", "multiply", "divide", "power") or not depth:
        return None
    first, *others = parts = [_polynomial(each, value, depth - 1) for each in x.arguments]
    if any(each is None for each in parts):
        return None
    if x.op in ("negate", "add", "multiply"):
        return -first if not others else first + others[0] if x.op == "add" else first * others[0]
    if others[0].degree() or not (number := others[0].coef[0]):
        return None
    if x.op == "divide":
        return first / number
    if not first.degree() and first.coef[0] > 0 and abs(number) <= 1:
        return np.polynomial.Polynomial(first.coef**number)
    return first ** int(number) if number in (2, 3) else None


def _softplus(x: Tensor) -> Tensor | None:
    (inner,) = x.arguments
    return functions.softplus(inner.arguments[0], threshold=None) if inner.op == "exp" else None


# Norms


def _mean(x: Tensor) -> Tensor | None:
    total, count = x.arguments
    if total.op != "sum" or not total.size:
        return None
    length = Fraction(total.arguments[0].size, total.size)
    is_mean = length and is_number(count, length if x.op == "divide" else 1 / length)
    return functions.mean(total.arguments[0], _axes(total), True) if is_mean else None


def _squared(x: Tensor) -> Tensor | None:
    match x:
        case Tensor("multiply", (left, right)) if left is right:
            return left  # type: ignore[no-any-return]
        case Tensor("power", (base, exponent)) if is_number(exponent, 2):
            return base  # type: ignore[no-any-return]
    return None


def _centred(x: Tensor | None, axes: Axes) -> Tensor | None:
    """What it is the deviations of."""
    pairs = _less(x) if x else ()
    return next((y for y, mean in pairs if _reduces(mean, "mean", y) and _axes(mean) == axes), None)


def _variance(x: Tensor) -> Tensor | None:
    values = _centred(_squared(x.arguments[0]), _axes(x))
    return values and functions.var(values, _axes(x), True, correction=0)


def _norm(x: Tensor) -> Tensor | None:
    for above, below, exponent, rest in _pairs(x):
        terms = sorted(_terms(below), key=lambda each: each.op == "number")
        spread_, eps = terms[0], sum(x.detail if x.op == "number" else math.nan for x in terms[1:])
        if exponent != -_ROOT or spread_.op not in ("mean", "var") or not 0 <= eps < math.inf:
            continue
        axes, (inner,) = _axes(spread_), spread_.arguments
        if spread_.op == "mean" and _squared(inner) is above:
            name = "rms_norm"
        elif spread_.attributes.get("correction") == 0 and _centred(above, axes) is inner:
            name = "layer_norm"
        else:
            continue
        if axes:
            return _times(
                _normalised(name, above if name == "rms_norm" else inner, axes, eps), rest
            )
    return None


def _normalised(name: str, x: Tensor, axes: Axes, eps: Any) -> Tensor:
    order = [*(at for at in range(x.ndim) if at not in axes), *axes]
    rows = built_in(name, permute(x, order), normalized_shape=[x.shape[at] for at in axes], eps=eps)
    return permute(rows, np.argsort(order).tolist())


def _affine(x: Tensor) -> Tensor | None:
    """A norm takes in the weight that follows it, and then the bias."""
    at = 1 if x.op == "multiply" else 2
    for norm, other in (x.arguments, x.arguments[::-1]):
        if norm.op in ("layer_norm", "rms_norm") and at < len(given := [*norm.arguments]):
            shape = norm.attributes["normalized_shape"] or norm.shape[-1:]
            fits = other.shape[-len(shape) :] == shape and other.size == math.prod(shape)
            if fits and not any(given[at:]):
                given[at] = reshape(other, shape)
                return built_in(norm.op, *given, **norm.attributes)
    return None


# Attention


class _Scaled(NamedTuple):
    value: Tensor
    scale: Fraction


def _scaled(x: Tensor) -> _Scaled:
    """Apart from its positive constant factor."""
    factors = _factors(x)
    numbers = [(y.detail, power) for y, power in factors if y.op == "number"]
    rest = [each for each in factors if each[0].op != "number"]
    are_plain = all(0 < y < math.inf and abs(power) in (1, _ROOT) for y, power in numbers)
    if len(rest) != 1 or rest[0][1] != 1 or not are_plain:
        return _Scaled(x, _ONE)
    return _Scaled(rest[0][0], Fraction(math.prod(y**power for y, power in numbers)))


def _late_division(x: Tensor) -> Tensor | None:
    """(eˣ·V)/Σeˣ, as softmax(x)·V."""
    for above, below, exponent, rest in _pairs(x):
        if above.op == "contract" and exponent == -1 and not rest:
            weights, values = above.arguments
            if weights.op == "exp" and _reduces(below, "sum", weights):
                labels, (at, *others) = above.detail, _axes(below)
                kept = zip(labels[0][::-1], labels[2][::-1], below.shape[::-1], strict=False)
                is_aligned = below.ndim == above.ndim and all(n == 1 or a == b for a, b, n in kept)
                if is_aligned and not others and labels[0][at] not in labels[2]:
                    return contract(_rows(weights.arguments[0], (at,), "softmax"), values, labels)
    return None


def _with_sinks(x: Tensor) -> Tensor | None:
    """The last weights of a softmax that are left out of a product weigh values of 0."""
    (part, values), (own, its, result) = x.arguments, x.detail
    if (
        part.op != "strided"
        or (whole := part.arguments[0]).op != "softmax"
        or whole.ndim != part.ndim
    ):
        return None
    (at,), numbers = _axes(whole), np.arange(whole.size).reshape(whole.shape)
    is_start = np.array_equal(
        positions_in(part), numbers.take(range(part.shape[at]), at, mode="clip")
    )
    if not is_start or own[at] in (None, *result):
        return None
    padding = [(0, (whole.shape[at] - part.shape[at]) * (each == own[at])) for each in its]
    return contract(whole, functions.rearranged(lambda y: np.pad(y, padding), values), x.detail)


def _attention(x: Tensor, masks: Masks) -> Tensor | None:
    """Any softmax that weighs values. What is no product of queries and keys becomes the mask."""
    at = next((at for at, each in enumerate(x.arguments) if each.op == "softmax"), None)
    if at is None or not x.size:
        return None
    weights, values, own, its = x.arguments[at], x.arguments[1 - at], x.detail[at], x.detail[1 - at]
    key = own[_axes(weights)[0]] if own else None
    if key is None or {y for y in own if y not in x.detail[2]} - {None} != {key}:
        return None
    scores, hidden, level = masks.split(weights.arguments[0])
    batch = [each for each in own if each in its and each not in (None, key)]
    queries = [each for each in own if each not in (None, *its)]
    features = [each for each in its if each not in (None, *own)]
    if hidden is not None and np.broadcast_to(hidden, scores.shape).all(_axes(weights)).any():
        return None
    sizes, heads = sizes_of(weights, own) | sizes_of(values, its), [[each] for each in batch]

    def laid(y: Tensor) -> Tensor:
        """What broadcasts to the scores, on the axes (batch..., query, key)."""
        padded = (1,) * (len(own) - (y := unspread(y)).ndim) + y.shape
        is_long = any(n != 1 for name, n in zip(own, padded, strict=True) if name in queries)
        full = [
            sizes[x] if is_long and x in queries else n for x, n in zip(own, padded, strict=True)
        ]
        names = tuple(None if n == 1 else name for name, n in zip(own, full, strict=True))
        return arranged(spread(y, full), names, [*heads, queries, [key]])

    terms, attributes = _terms(_unmoved(scores)), {"scale": _ONE}
    for term in terms:
        if found := _scores(term, own, heads, queries, key):
            terms.remove(term)
            operands, attributes = found
            break
    else:
        lengths = [math.prod(sizes[each] for each in group) for group in (queries, [key])]
        operands = [spread(lift(0), (*map(sizes.get, batch), each, 1)) for each in lengths]  # type: ignore[arg-type]
    bias = reduce(operator.add, terms) if terms else lift(0)
    bias = bias if hidden is None else select(hidden, level, bias)
    v = arranged(values, its, [*heads, [key], features])
    result = built_in(ATTENTION.name, *operands, v, laid(bias), **attributes)
    result = node("attention", [*result.arguments[:4], None], result.detail, result.shape)
    return restored(result, [*batch, *queries, *features], x.detail[2], sizes)


def _unmoved(x: Tensor, depth: int = 6) -> Tensor:
    """A product of matrices gives its axes in any order itself, as `vmap` may want them."""
    if x.op in _ON_SCORES and depth:
        parts = [_unmoved(each, depth - 1) for each in x.arguments]
        return node(x.op, parts, x.detail, x.shape)
    if x.op not in ("permute", "reshape") or not depth:
        return x
    inner = _unmoved(x.arguments[0], depth - 1)
    long = [at for at, length in enumerate(inner.shape) if length != 1]
    order = [at for at in x.detail if at in long] if x.op == "permute" else long
    if [inner.shape[at] for at in order] != [length for length in x.shape if length != 1]:
        return x
    if inner.op == "contract":
        labels = iter(inner.detail[2][at] for at in order)
        result = [None if length == 1 else next(labels) for length in x.shape]
        return contract(inner.arguments[0], inner.arguments[1], (*inner.detail[:2], result))
    if inner.op not in _ON_SCORES:
        return x

    def moved(y: Tensor) -> Tensor:
        padded = reshape(y, (1,) * (inner.ndim - y.ndim) + y.shape)
        lengths = iter(padded.shape[at] for at in order)
        shape = [1 if length == 1 else next(lengths) for length in x.shape]
        y = permute(padded, [*order, *(at for at in range(inner.ndim) if at not in order)])
        return reshape(y, shape)

    parts = [_unmoved(moved(y), depth - 1) if y.shape else y for y in inner.arguments]
    return node(inner.op, parts, inner.detail, x.shape)


def _scores(
    x: Tensor, own: Labels, heads: list[list[Hashable]], queries: list[Hashable], key: Hashable
) -> tuple[list[Tensor], dict[str, Any]] | None:
    """The queries and the keys, with the scale and the cap."""
    (x, scale), cap = _scaled(x), None
    if x.op == "tanh":
        cap, (x, inner) = scale, _scaled(x.arguments[0])
        scale *= inner
    if x.op != "contract" or [y is None for y in x.detail[2]] != [y is None for y in own]:
        return None
    renamed = dict(zip(own, x.detail[2], strict=True))
    summed = [each for each in x.detail[0] if each not in (None, *x.detail[2])]
    sides = sorted(
        zip(x.arguments, x.detail, strict=False), key=lambda each: renamed[key] in each[1]
    )
    operands = []
    for (operand, labels), lengths in zip(sides, (queries, [key]), strict=True):
        groups = [[renamed[each] for each in group] for group in (*heads, lengths)]
        if {*labels} - {None} != {*summed, *(each for group in groups for each in group)}:
            return None
        operand, factor = _scaled(operand)
        scale *= factor
        operands.append(arranged(operand, labels, [*groups, summed]))
    return operands, {"scale": scale, "softcap": cap}


_PRODUCTS = (_mean, _softmax, _sigmoid, _norm)
_IDIOMS: dict[str, Sequence[Callable[[Tensor], Tensor | None]]] = {
    "multiply": (*_PRODUCTS, _silu, _affine),
    "divide": _PRODUCTS,
    "add": (_shifted_back, _log_softmax, _affine),
    "exp": (_exp_of_log_softmax,),
    "log": (_logsumexp,),
    "log1p": (_softplus,),
    "mean": (_variance,),
    "softmax": (_unshifted,),
    "log_softmax": (_unshifted,),
}
