"""Finds where a step on a graph first overflowed, underflowed or made a NaN.

It reads a run that kept every node, and then the update. Where a result is zero or not finite, it
is computed again from the same inputs in a wider format, to see what it should have been.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence, Set
from fractions import Fraction
from functools import cache, partial
from itertools import compress
from typing import Any, NamedTuple

import gmpy2
import numpy as np

from truestep.backends import get_backend
from truestep.comparison.errors import Array, doubles, is_finite, magnitude
from truestep.comparison.graphs.exact_steps import RuleState, exact_step, rule_state
from truestep.comparison.results import EVENT_KINDS, EventKind, Occurrence
from truestep.comparison.trials import NamedArrays, layer_of
from truestep.core.backend import Backend, Kernel
from truestep.core.formats import (
    BINARY128,
    FLOAT32,
    FLOAT64,
    MAX_EXPONENT_BITS,
    Format,
    get_format,
    wider_than_a_double,
)
from truestep.core.options import with_epsilon
from truestep.core.recipes import Recipe
from truestep.graph.nodes import Node
from truestep.graph.runs import KeptNodes
from truestep.impl.holding import arithmetic_for, converted
from truestep.impl.optim import OPTIMIZERS
from truestep.impl.optim.combined import saved_alone
from truestep.impl.optim.first_order import FirstOrder
from truestep.training.learner import StepGradients

# Each result of these is an input or zero, though a gradient may be a sum of them.
_SELECTING_OPS = {"relu", "abs", "negate", "where", "reshape", "transpose", "slice", "concatenate"}
# These hold an exponential, which leaves a double's range from inputs that are not large.
_EXPONENTIAL_OPS = {
    *("exp", "power", "tanh", "sigmoid", "softplus", "gelu", "silu", "logsumexp", "softmax"),
    *("log_softmax", "cross_entropy", "binary_cross_entropy_with_logits"),
    "scaled_dot_product_attention",
}
_MODERATE, _MODERATE_IF_EXPONENTIAL = 2.0**100, 16.0

# At most so many suspect elements of each weight and buffer are stepped exactly.
_SUSPECTS = 64


class _RoundedResults:
    """Results in a format, and which of them call for a look at their true values."""

    def __init__(self, values: Any, format: Format) -> None:
        self._values, self._format = np.asarray(values), format
        with np.errstate(all="ignore"):
            self.is_zero = np.asarray(self._values == 0)
            sizes = np.abs(doubles(self._values))
            self._is_nan, self._is_infinite = np.isnan(sizes), np.isinf(sizes)
            if self._is_infinite.any():  # it may only be too large for a double
                self._is_infinite = _log_sizes(self._values) == math.inf
        self.is_extreme = self._is_nan | self._is_infinite
        if format.specials == "finite":
            self.is_extreme |= sizes == float(format.largest)

    def events(
        self,
        watch: Set[EventKind],
        true: Callable[[], Any],
        has_finite_inputs: Callable[[], bool] = lambda: False,
        floor: Fraction | None = None,
    ) -> list[EventKind]:
        """`true` gives the same results in a wider format. `floor` is the least nonzero result."""
        found = set()
        if "nan" in watch and self._is_nan.any():
            found.add("nan")
        if "overflow" in watch and self.is_extreme.any():
            sizes = _log_sizes(true())
            is_beyond = self._is_infinite | (sizes > _log2(self._format.largest))
            is_new = np.isfinite(sizes) | ((sizes == math.inf) & has_finite_inputs())
            if (self.is_extreme & is_beyond & is_new).any():
                found.add("overflow")
        if "underflow" in watch and self.is_zero.any():
            sizes = _log_sizes(np.asarray(true())[self.is_zero])
            least = _log2(floor or self._format.smallest_subnormal)
            if (np.isfinite(sizes) & (sizes < least)).any():
                found.add("underflow")
        return [kind for kind in EVENT_KINDS if kind in found]


def _log_sizes(values: Any) -> Array:
    """log2|x| as doubles, which have the range of every format."""
    array = np.asarray(values)
    with np.errstate(all="ignore"):
        if array.dtype == object:
            sizes = [float(gmpy2.log2(magnitude(each))) for each in array.flat]
            return np.array(sizes).reshape(array.shape)
        return doubles(np.log2(np.abs(array if array.itemsize > 8 else doubles(array))))


def _log2(number: Fraction) -> float:
    return math.log2(number.numerator) - math.log2(number.denominator)


class _NodeCall(NamedTuple):
    """An op on the run's own inputs, and on its cotangent if this is the backward pass."""

    node: Node
    inputs: Sequence[Array | None]
    reals: Sequence[bool]
    cotangent: Array | None = None
    wanted: Sequence[bool] = ()

    @property
    def operands(self) -> list[Array]:
        pairs = zip([*self.inputs, self.cotangent], [*self.reals, True], strict=True)
        return [each for each, is_real in pairs if is_real and each is not None]

    @property
    def is_moderate(self) -> bool:
        """Whether its inputs are far from any that take a result out of a double's range."""
        most = _MODERATE_IF_EXPONENTIAL if self.node.name in _EXPONENTIAL_OPS else _MODERATE
        for each in self.operands:
            sizes = np.abs(doubles(each))
            is_small = (sizes < 1 / _MODERATE) & (each != 0)
            if (is_small | ((sizes > most) & (sizes < np.inf))).any():
                return False
        return True


class GraphWatcher:
    """Finds the events in the forward and backward passes of one recipe's runs."""

    def __init__(self, format: Format, accumulator: Format | None) -> None:
        self._format, self._own = format, get_backend(format, accumulator)
        self._floor = max(x.smallest_subnormal for x in (format, accumulator or format))
        self._kernels: dict[tuple[Any, ...], tuple[Node, Kernel]] = {}

    def forward(
        self,
        run: KeptNodes,
        inputs: Sequence[Any],
        state: Mapping[str, Array],
        watch: Set[EventKind],
    ) -> Iterator[Occurrence]:
        """`inputs` and `state` are the run's, unrounded. `watch` may shrink meanwhile."""
        program = run.program
        given = {index: ("input", "", x) for index, x in zip(program.inputs, inputs, strict=True)}
        given |= {index: ("parameter", layer_of(x), state[x]) for x, index in program.reads.items()}
        for index, (value, _) in run.copies.items():
            node = program.nodes[index]
            if node.type.kind != "real":
                continue
            if node.op is not None:
                kinds = self._events_of(self._call(run, node), [value], watch)
                yield from (Occurrence(kind, "forward", node.name, node.scope) for kind in kinds)
            elif not node.inputs:
                op, layer, unrounded = given.get(index, ("constant", node.scope, node.data))
                kinds = _RoundedResults(value, self._format).events(
                    watch, partial(_exactly, unrounded)
                )
                yield from (Occurrence(kind, "input", op, layer) for kind in kinds)

    def backward(self, run: KeptNodes, scale: float, watch: Set[EventKind]) -> Iterator[Occurrence]:
        """`scale` is the loss's cotangent before its rounding."""
        nodes = run.program.nodes
        grads = {index: grad for index, (_, grad) in run.copies.items() if grad is not None}
        if (seed := grads.get(run.program.outputs[0])) is not None:
            kinds = _RoundedResults(seed, self._format).events(watch, lambda: scale)
            yield from (Occurrence(kind, "input", "loss scale", "") for kind in kinds)
        uses = Counter(each for index in grads for each in nodes[index].sources(run.training))
        parts: dict[int | None, list[Array]] = defaultdict(list)
        for index, grad in reversed(grads.items()):
            node = nodes[index]
            if len(terms := parts.pop(index, [])) > 1:
                layer = layer_of(node.label or "") if node.name == "state" else node.scope
                for kind in self._summed(terms, grad, watch):
                    yield Occurrence(kind, "backward", "sum of gradients", layer)
            if node.name == "by_mode":
                parts[node.sources(run.training)[0]].append(grad)
            if node.op is None:
                continue
            call = self._call(run, node, grad)
            targets = [each for each in compress(node.inputs, call.wanted) if each is not None]
            results = [grads[each] for each in targets]
            if any(uses[each] > 1 for each in targets):  # the run kept only their sums
                results = self._evaluated(call, self._own)
            for kind in self._events_of(call, results, watch):
                yield Occurrence(kind, "backward", node.name, node.scope)
            for target, result in zip(targets, results, strict=True):
                parts[target].append(result)

    def _call(self, run: KeptNodes, node: Node, cotangent: Array | None = None) -> _NodeCall:
        assert node.op is not None
        copies = [(None, None) if x is None else run.copies[x] for x in node.inputs]
        inputs = [value for value, _ in copies]
        roles = node.op.roles_of(inputs)
        reals = [role in ("real", "statistic") for role in roles]
        pairs = zip(roles, copies, strict=True)
        wanted = [cotangent is not None and x == "real" and y[1] is not None for x, y in pairs]
        return _NodeCall(node, inputs, reals, cotangent, wanted)

    def _events_of(
        self, call: _NodeCall, results: Sequence[Array], watch: Set[EventKind]
    ) -> list[EventKind]:
        is_moderate = cache(lambda: call.is_moderate)
        true = cache(lambda: self._true(call, is_moderate()))
        found: list[EventKind] = []
        for at, each in enumerate(results):
            stored, wanted = _RoundedResults(each, self._format), set(watch)
            if "underflow" in watch and stored.is_zero.any():
                has_room = self._floor <= FLOAT64.smallest_subnormal and is_moderate()
                if call.node.name in _SELECTING_OPS or has_room:
                    wanted.remove("underflow")
            kinds = stored.events(
                wanted,
                partial(lambda at: true()[at], at),
                lambda: all(map(is_finite, call.operands)),
                self._floor,
            )
            if "underflow" in kinds and self._is_noise(call, at, stored, true()[at]):
                kinds.remove("underflow")
            found += kinds
        return found

    def _true(self, call: _NodeCall, is_moderate: bool) -> list[Array]:
        """The results in the cheapest format that has room for them."""
        is_narrow = FLOAT64.contains(self._format) and self._format != FLOAT64
        wider = FLOAT64 if is_narrow and is_moderate else _wider_format(self._format)
        return self._evaluated(call, get_backend(wider))

    def _is_noise(self, call: _NodeCall, at: int, stored: _RoundedResults, true: Array) -> bool:
        """Terms that cancel leave a trace where the true result is zero. It differs by format."""
        if true.dtype == object:  # from the spec, which rounds the true result
            return False
        other = FLOAT64 if true.itemsize > 8 else wider_than_a_double()
        again = self._evaluated(call, get_backend(other))[at]
        first, second = (_log_sizes(each[stored.is_zero]) for each in (true, again))
        with np.errstate(invalid="ignore"):
            is_confirmed = (np.abs(first - second) < 1) | (first < FLOAT64.min_exponent)
        is_tiny = np.isfinite(first) & (first < _log_sizes(np.array(self._floor)))
        return not (is_confirmed & is_tiny).any()

    def _summed(
        self, terms: Sequence[Array], total: Array, watch: Set[EventKind]
    ) -> list[EventKind]:
        def true() -> Any:
            with np.errstate(all="ignore"):
                return sum(converted(each, _wider_format(self._format)) for each in terms)

        return _RoundedResults(total, self._format).events(watch - {"underflow"}, true)

    def _evaluated(self, call: _NodeCall, backend: Backend) -> list[Array]:
        node, format = call.node, backend.format
        assert node.op is not None
        assert format is not None
        key = id(node), format, tuple(call.wanted)
        if key not in self._kernels:  # the entry holds the node, so that its id stays its own
            shapes = [None if each is None else each.shape for each in call.inputs]
            self._kernels[key] = node, backend.kernel(node.op, shapes, node.attributes, call.wanted)
        kernel = self._kernels[key][1]
        pairs = zip(call.inputs, call.reals, strict=True)
        inputs = [x if x is None or not y else converted(x, format) for x, y in pairs]
        results: Sequence[Array | None] = [kernel.forward(*inputs)]
        if call.cotangent is not None:
            results = kernel.backward(converted(call.cotangent, format), *inputs)
        return [np.array(each) for each in results if each is not None]


def _wider_format(format: Format) -> Format:
    """A format with every number of `format`, and with more range if there is any."""
    if BINARY128.contains(format) and format.exponent_bits < BINARY128.exponent_bits:
        return wider_than_a_double()
    return get_format(f"e{MAX_EXPONENT_BITS}m{format.fraction_bits}")


def _exactly(values: Any) -> Array:
    """An array of the true values. A constant may have been given as text or as a ratio."""
    array = np.asarray(values)
    return get_backend("exact").tensor(array) if array.dtype.kind in "OU" else array


class Snapshot(NamedTuple):
    """The stored weights, and the optimizer's `state_dict`."""

    weights: NamedArrays
    optimizer: Mapping[str, Any]


def averaging_events(
    gradients: StepGradients, scale: float, compute: Format, format: Format, watch: Set[EventKind]
) -> Iterator[Occurrence]:
    """Events in averaging the micro-batches' gradients and unscaling them, into `format`."""
    wider = FLOAT64 if FLOAT32.contains(compute) else _wider_format(compute)

    def true(name: str) -> Array:
        pairs = zip(gradients.runs, gradients.counts, strict=True)
        with np.errstate(all="ignore"):
            total = sum(converted(run.grads[name], wider) * n for run, n in pairs)
            return np.asarray(total / (sum(gradients.counts) * scale))

    if len(gradients.runs) > 1 or scale != 1:
        op = "accumulation" if len(gradients.runs) > 1 else "unscaling"
        for name, mean in gradients.arrays.items():
            kinds = _RoundedResults(mean, format).events(watch, partial(true, name))
            yield from (Occurrence(kind, "update", op, layer_of(name)) for kind in kinds)


def clipping_events(before: NamedArrays, after: NamedArrays) -> Iterator[Occurrence]:
    """Clipping only shrinks, by a factor that is not zero, so any new zero is an underflow."""
    for name, gradient in before.items():
        if np.count_nonzero(after[name]) < np.count_nonzero(gradient):
            yield Occurrence("underflow", "update", "clipping", layer_of(name))


def optimizer_events(
    before: Snapshot, gradients: NamedArrays, after: Snapshot, recipe: Recipe, watch: Set[EventKind]
) -> Iterator[Occurrence]:
    """The op is the rule and the buffer, as in "adamw.exp_avg_sq", or the rule for the weight."""
    for at, (name, weight) in enumerate(before.weights.items()):
        old, new = (rule_state(each.optimizer, at) for each in (before, after))
        stored = {x: (y, recipe.state) for x, y in new.items() if isinstance(y, np.ndarray)}
        stored[""] = after.weights[name], recipe.storage
        results = {key: _RoundedResults(*each) for key, each in stored.items()}
        saved = saved_alone(after.optimizer, at)
        kind = OPTIMIZERS[rule := saved["rule"]]
        if issubclass(kind, FirstOrder) and not kind.is_elementwise():
            saved["state"] = {0: old}
            true = cache(partial(_wider_step, saved, weight, gradients[name], recipe))
        else:  # only a few elements need the exact step
            buffers = [each for each in old.values() if isinstance(each, np.ndarray)]
            chosen = _suspects(results, [weight, gradients[name], *buffers], watch)
            if not chosen.size:
                continue
            operands = _picked(weight, chosen), _picked(gradients[name], chosen)
            state = {key: _picked(each, chosen) for key, each in old.items()}
            true = cache(partial(exact_step, saved, *operands, state))
            results = {k: _RoundedResults(_picked(x, chosen), y) for k, (x, y) in stored.items()}
        for key, each in results.items():
            kinds = each.events(watch, partial(_part, true, key))
            op = f"{rule}.{key}" if key else rule
            yield from (Occurrence(kind, "update", op, layer_of(name)) for kind in kinds)


def _picked(values: Any, chosen: Array) -> Any:
    return values.ravel()[chosen] if isinstance(values, np.ndarray) else values


def _wider_step(
    saved: dict[str, Any], weight: Array, gradient: Array, recipe: Recipe
) -> tuple[Array, RuleState]:
    """The step of one whole tensor, from its own state dict, in a format with more range."""
    own = arithmetic_for(recipe.storage, recipe.state)
    is_narrow = FLOAT32.contains(recipe.storage) and FLOAT32.contains(recipe.state)
    format = FLOAT64 if is_narrow else _wider_format(own)
    param = np.array(converted(weight, format))
    optimizer = OPTIMIZERS[saved["rule"]]([param], format=format)
    group = with_epsilon(saved["param_groups"][0], 2 * recipe.storage.roundoff)
    optimizer.load_state_dict(saved | {"param_groups": [group], "rounding": "nearest"})
    optimizer.step([gradient])
    return param, optimizer.state_dict()["state"][0]


def _suspects(
    results: Mapping[str, _RoundedResults], inputs: Sequence[Array], watch: Set[EventKind]
) -> Array:
    """Positions of results that are extreme, or zero though the gradient or a buffer was not."""
    masks = [each.is_extreme for each in results.values() if watch - {"underflow"}]
    if "underflow" in watch and any(each.is_zero.any() for each in results.values()):
        weight, *others = (np.asarray(each != 0) for each in inputs)
        is_live = np.any(others, axis=0)
        masks += [x.is_zero & (is_live if key else is_live | weight) for key, x in results.items()]
    found = [np.flatnonzero(each)[:_SUSPECTS] for each in masks]
    return np.unique(np.concatenate([np.zeros(0, int), *found]))


def _part(true: Any, key: str) -> Any:
    weight, state = true()
    return state[key] if key else weight
